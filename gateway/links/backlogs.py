"""What waits for many links together. It is asked every second, so a link with empty queues is not touched."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from adapters.link.contract import SourceReport
from broker.api import Broker
from broker.inspect import views
from broker.model.names import PARKED_SUFFIX
from gateway.links.factory import buffer_of, buffer_vhost
from gateway.links.runner import Link


class Backlogs:
    """The backlogs of the links in `waiting`, and the parked messages of those in `parking`."""

    def __init__(self, broker: Broker, waiting: Iterable[Link], parking: Iterable[Link]) -> None:
        self._broker = broker
        # Each by vhost, and then by queue.
        self._readers: dict[str, dict[str, list[Link]]] = defaultdict(dict)
        self._parking: dict[str, dict[str, Link]] = defaultdict(dict)
        self._others: list[Link] = []  # whose source is a stream, or at a remote
        for link in waiting:
            shovel = link.shovel
            if shovel.source.remote is None and (queue := buffer_of(shovel) or shovel.source.queue):
                self._readers[buffer_vhost(shovel)].setdefault(queue, []).append(link)
            else:
                self._others.append(link)
        for link in parking:
            self._parking[link.shovel.vhost][link.name + PARKED_SUFFIX] = link

    def reports(self) -> Iterator[SourceReport]:
        """Of the links for which something may wait."""
        for vhost, readers in self._readers.items():
            for queue in views.with_messages(self._broker, vhost, readers):
                yield from map(Link.report, readers[queue])
        yield from (link.report() for link in self._others if not link.is_resting or link.is_paused)

    def parked(self) -> int:
        return sum(
            links[queue].link_state.in_parking()
            for vhost, links in self._parking.items()
            for queue in views.with_messages(self._broker, vhost, links)
        )
