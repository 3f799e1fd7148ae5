"""What has left the route file and still exists. Only `prune` deletes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from msgspec import msgpack

from adapters.link.holding import held_name
from broker.api import Broker, Place, Queue, Vhost
from broker.model.names import BUFFER_SUFFIX, PARKED_SUFFIX, SITE_BUFFERS, buffer_name, is_parking
from broker.model.settings import BUILT_IN_EXCHANGES
from gateway.links.plan import LinkPlan
from gateway.links.replays import replay_queue
from gateway.routes.model import Routes

_KIND: Final = "declared"

# A vhost, a kind, a name, and what tells it from a later one of that name.
_Mark = tuple[str, str, str, str]


@dataclass(frozen=True, slots=True)
class Leftover:
    """A queue, a stream or an exchange that has left the route file and still exists."""

    vhost: str
    kind: str  # queue, buffer, parking, stream or exchange
    name: str
    messages: int
    in_use: str  # why it is not pruned, or ""


class Leftovers:
    """Remembers what route files have declared, and finds and deletes what is left of that."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        stored = broker.recall(_KIND).get(b"")
        self._declared: set[_Mark] = msgpack.decode(stored, type=set[_Mark]) if stored else set()
        self._parking: set[tuple[str, str]] = set()  # of the links in the file
        self._needed: set[tuple[str, str]] = set()  # the queues and streams at the ends of those

    def follow(self, routes: Routes) -> None:
        """Call once the routes are applied."""
        shovels = LinkPlan(routes).shovels
        self._parking = {(s.vhost, name) for s in shovels for name in (s.name + PARKED_SUFFIX, replay_queue(s))}
        ends = (end for shovel in shovels for end in (shovel.source, shovel.destination))
        self._needed = {(end.vhost, end.queue or end.stream or "") for end in ends if end.remote is None}
        pulling = [shovel for shovel in shovels if shovel.source.remote is not None]
        self._needed |= {(s.vhost, name) for s in pulling for name in (buffer_name("", s.name), held_name(s.name))}
        present = {mark: is_from_file for vhost in self._broker.vhosts.values() for mark, is_from_file in _marks(vhost)}
        declared = {mark for mark, is_from_file in present.items() if is_from_file or mark in self._declared}
        # A link makes its parking queue when it first needs it.
        declared |= {(vhost, "parking", name, "") for vhost, name in self._parking}
        # A queue of the file with such a name looks like one once it has left.
        declared |= {
            (vhost, "parking", name, "") for vhost, kind, name, _ in declared if kind == "queue" and is_parking(name)
        }
        self._keep(declared)

    def find(self) -> list[Leftover]:
        found = [leftover for vhost in self._broker.vhosts.values() for leftover in self._find_in(vhost)]
        return sorted(found, key=lambda each: (each.vhost, each.kind, each.name))

    def buffers_of_other_sites(self) -> list[Leftover]:
        """The part of `find` that is quick to find."""
        return [
            Leftover(vhost.name, "buffer", name, queue.backlog.count + queue.unsettled, "")
            for vhost in self._broker.vhosts.values()
            for name, queue in vhost.queues.items()
            if name.startswith(SITE_BUFFERS)
            and (vhost.name, name) not in self._needed
            and _is_idle_buffer(vhost, queue)
        ]

    def delete(self, leftovers: list[Leftover]) -> None:
        """Deletes some of those that `find` has just returned."""
        for leftover in leftovers:
            self._delete(leftover)
        # Or what a client later declares under such a name would count as the file's.
        gone = {(each.vhost, each.kind, each.name) for each in leftovers}
        self._keep({mark for mark in self._declared if mark[:3] not in gone})

    def _keep(self, declared: set[_Mark]) -> None:
        if declared != self._declared:
            self._declared = declared
            self._broker.remember(_KIND, b"", lambda: msgpack.encode(declared))

    def _delete(self, leftover: Leftover) -> None:
        vhost = self._broker.vhosts[leftover.vhost]
        if leftover.kind == "exchange":
            if leftover.name in vhost.exchanges:  # else it was auto-deleted with a queue
                vhost.delete_exchange(vhost.exchanges[leftover.name])
        elif leftover.kind == "stream":
            vhost.delete_stream(vhost.streams[leftover.name])
        else:
            vhost.delete_queue(vhost.queues[leftover.name])

    def _find_in(self, vhost: Vhost) -> Iterator[Leftover]:
        for mark, is_from_file in _marks(vhost):
            _, kind, name, _ = mark
            if is_from_file or (vhost.name, name) in (self._parking if kind == "parking" else self._needed):
                continue
            if mark not in self._declared and not (kind == "buffer" and _is_idle_buffer(vhost, vhost.queues[name])):
                continue
            if kind == "exchange":
                exchange = vhost.exchanges[name]
                is_used = (
                    exchange.bindings
                    or vhost.edges_to(exchange)
                    or (exchange.federated and exchange.federated.downstreams)
                )
                yield Leftover(vhost.name, kind, name, 0, "it has bindings" if is_used else "")
            elif kind == "stream":
                stream = vhost.streams[name]
                in_use = "it has readers" if stream.readers else self._kept_by_bindings(vhost, stream)
                yield Leftover(vhost.name, kind, name, stream.count, in_use)
            else:
                queue = vhost.queues[name]
                in_use = "it has consumers" if queue.consumers.members else self._kept_by_bindings(vhost, queue)
                yield Leftover(vhost.name, kind, name, queue.backlog.count + queue.unsettled, in_use)

    def _kept_by_bindings(self, vhost: Vhost, place: Place) -> str:
        """In a vhost that has gone, nobody could publish to it, or remove the binding."""
        return "it has bindings" if vhost.name in self._broker.served and vhost.edges_to(place) else ""


def _marks(vhost: Vhost) -> Iterator[tuple[_Mark, bool]]:
    """Everything in the vhost, each with whether the route file declares it."""
    for name, exchange in vhost.exchanges.items():
        if name not in BUILT_IN_EXCHANGES:
            yield (vhost.name, "exchange", name, ""), exchange.is_from_file
    for name, stream in vhost.streams.items():
        yield (vhost.name, "stream", name, stream.id), stream.is_from_file
    for name, queue in vhost.queues.items():
        if is_parking(name) and not queue.is_from_file:
            yield (vhost.name, "parking", name, ""), False
        else:
            is_buffer = queue.settings.keep_all and (name.endswith(BUFFER_SUFFIX) or name.startswith(SITE_BUFFERS))
            yield (vhost.name, "buffer" if is_buffer else "queue", name, str(queue.number)), queue.is_from_file


def _is_idle_buffer(vhost: Vhost, queue: Queue) -> bool:
    """One that collects nothing, as when another site has dropped the link that it was kept for."""
    return not (vhost.edges_to(queue) or queue.name in vhost.federation.downstreams or queue.consumers.members)
