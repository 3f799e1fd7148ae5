"""What route files declare in the core, and what has left the file and still exists. Only `prune` deletes that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from msgspec import msgpack

from broker.api import Broker
from broker.inspect import views
from broker.inspect.queue_scans import Mark, marks
from broker.inspect.views import QueueView
from broker.model.names import PARKED_SUFFIX, SITE_BUFFERS, buffer_name, held_name, is_parking
from gateway.links.plan import LinkPlan
from gateway.links.replays import replay_queue
from gateway.routes.model import Routes

_KIND: Final = "declared"


def declare(broker: Broker, routes: Routes) -> None:
    """Applies a route file's exchanges, queues and bindings to the core."""
    for vhost, declared in routes.vhosts.items():
        admin = broker.admin(vhost)
        for name, exchange in declared.exchanges.items():
            admin.declare_exchange_from_file(name, exchange)
        for name, queue in declared.queues.items():
            admin.declare_queue_from_file(name, queue)
        for name, stream in declared.streams.items():
            admin.declare_stream_from_file(name, stream)
        for binding in declared.bindings:
            admin.bind_from_file(binding)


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
        self._declared: set[Mark] = msgpack.decode(stored, type=set[Mark]) if stored else set()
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
        declared = {mark for mark, is_from_file in marks(self._broker) if is_from_file or mark in self._declared}
        # A link makes its parking queue when it first needs it.
        declared |= {(vhost, "parking", name, "") for vhost, name in self._parking}
        # A queue of the file with such a name looks like one once it has left.
        declared |= {
            (vhost, "parking", name, "") for vhost, kind, name, _ in declared if kind == "queue" and is_parking(name)
        }
        self._keep(declared)

    def find(self) -> list[Leftover]:
        return sorted(self._find(), key=lambda each: (each.vhost, each.kind, each.name))

    def buffers_of_other_sites(self) -> list[Leftover]:
        """The part of `find` that is quick to find."""
        return [
            Leftover(queue.vhost, "buffer", queue.name, queue.messages, "")
            for queue in views.queues(self._broker, prefix=SITE_BUFFERS)
            if (queue.vhost, queue.name) not in self._needed and self._is_idle(queue)
        ]

    def delete(self, leftovers: list[Leftover]) -> None:
        """Deletes some of those that `find` has just returned."""
        for leftover in leftovers:
            self._broker.admin(leftover.vhost).prune(leftover.name, leftover.kind == "exchange")
        # Or what a client later declares under such a name would count as the file's.
        gone = {(each.vhost, each.kind, each.name) for each in leftovers}
        self._keep({mark for mark in self._declared if mark[:3] not in gone})

    def _keep(self, declared: set[Mark]) -> None:
        if declared != self._declared:
            self._declared = declared
            self._broker.remember(_KIND, b"", lambda: msgpack.encode(declared))

    def _find(self) -> Iterator[Leftover]:
        for mark, is_from_file in marks(self._broker):
            vhost, kind, name, _ = mark
            is_wanted = is_from_file or (vhost, name) in (self._parking if kind == "parking" else self._needed)
            if is_wanted or (mark not in self._declared and kind != "buffer"):
                continue
            if kind == "exchange":
                exchange = views.exchange(self._broker, vhost, name)
                yield Leftover(vhost, kind, name, 0, "it has bindings" if exchange and exchange.is_in_use else "")
            elif (queue := views.queue_or_stream(self._broker, vhost, name)) and (
                mark in self._declared or self._is_idle(queue)
            ):
                yield Leftover(vhost, kind, name, queue.messages, self._use_of(queue))

    def _use_of(self, queue: QueueView) -> str:
        if queue.consumers:
            return "it has readers" if queue.stream else "it has consumers"
        # In a vhost that has gone, nobody could publish to it, or remove the binding.
        return "it has bindings" if queue.vhost in self._broker.served and self._is_bound(queue) else ""

    def _is_idle(self, buffer: QueueView) -> bool:
        """It collects nothing, as when another site has dropped the link that it was kept for."""
        return not (buffer.consumers or buffer.is_federated or self._is_bound(buffer))

    def _is_bound(self, queue: QueueView) -> bool:
        return bool(views.bindings_to(self._broker, queue.vhost, queue.name))
