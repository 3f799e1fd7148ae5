"""An operator's order to replay or to drop messages, as the API takes it. The core carries it out."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from broker.api import Broker, Parking, ReplayLink, ReplayOptions, Selection
from broker.inspect.scope import Scope
from gateway.links.manager import Links
from gateway.links.replays import direction_of, replay_queue
from gateway.parking.edit import Change, corrected
from gateway.parking.inspect import Filter, Text, case_of

Serial = Annotated[int, Meta(ge=0)]


class Choice(Filter, kw_only=True):
    """Which messages of which queue an order is for."""

    queue: Text
    vhost: str = "/"
    serials: Annotated[list[Serial], Meta(min_length=1, max_length=10_000)] | None = None
    all: bool = False
    up_to: Serial | None = None
    dry_run: bool = False

    def selection(self, broker: Broker, queue: Parking) -> Selection:
        return Selection(
            self.serials, lambda entry: self.matches(case_of(broker, queue, entry)), self.up_to, self.dry_run
        )


class ReplayChoice(Choice, kw_only=True):
    to_queue: Text | None = None
    change: Change | None = None

    def options(self, links: Links, scope: Scope) -> ReplayOptions:
        correct = None if self.change is None else partial(corrected, change=self.change, user=scope.who.user)
        return ReplayOptions(scope, partial(self._links, links), self.to_queue, correct)

    def _links(self, links: Links) -> list[ReplayLink]:
        """Those whose parking queue it is."""
        owner = self.queue.rpartition(".")[0], self.vhost or "/"
        return [
            ReplayLink(direction_of(link.shovel), replay_queue(link.shovel), link.take_replays)
            for named in links.by_name.values()
            for link in named
            if (link.name, link.shovel.vhost) == owner
        ]
