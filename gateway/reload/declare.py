"""What route files declare in the core, and what has left the file and still exists. Only `prune` deletes that."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Final, NamedTuple, Self

from msgspec import msgpack

from broker.api import Broker
from broker.inspect import views
from broker.inspect.queue_scans import Mark, filled_queues, mark_now, marks
from broker.inspect.turns import VIEWED, gathered, sorted_in_turns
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


class LinkNeeds(NamedTuple):
    """The queues and streams that the links of a route file use, each by its vhost and name."""

    parking: set[tuple[str, str]]
    ends: set[tuple[str, str]]

    @classmethod
    def of(cls, plan: LinkPlan) -> Self:
        shovels = plan.shovels
        parking = {(s.vhost, name) for s in shovels for name in (s.name + PARKED_SUFFIX, replay_queue(s))}
        ends = (end for shovel in shovels for end in (shovel.source, shovel.destination))
        here = {(end.vhost, end.queue or end.stream or "") for end in ends if end.remote is None}
        pulling = [shovel for shovel in shovels if shovel.source.remote is not None]
        here |= {(s.vhost, name) for s in pulling for name in (buffer_name("", s.name), held_name(s.name))}
        return cls(parking, here)


class Leftovers:
    """Remembers what route files have declared, and finds and deletes what is left of that."""

    def __init__(self, broker: Broker, plan: LinkPlan) -> None:
        self._broker = broker
        self.needs = LinkNeeds.of(plan)  # a reload sets it in the step that changes the topology
        stored = broker.recall(_KIND).get(b"")
        self._declared: set[Mark] = msgpack.decode(stored, type=set[Mark]) if stored else set()

    async def follow(self) -> None:
        """Call once the routes are applied."""
        declared: set[Mark] = set()
        former: set[Mark] = set()
        async for some in marks(self._broker):
            declared.update([mark for mark, is_from_file in some if is_from_file])
            former.update([mark for mark, _ in some if mark in self._declared])
        declared |= former & self._declared  # without what was pruned meanwhile
        # A link makes its parking queue when it first needs it.
        declared |= {(vhost, "parking", name, "") for vhost, name in self.needs.parking}
        # A queue of the file with such a name looks like one once it has left.
        declared |= {
            (vhost, "parking", name, "") for vhost, kind, name, _ in declared if kind == "queue" and is_parking(name)
        }
        self._keep(declared)

    async def find(self) -> list[Leftover]:
        """At a large site that takes several turns, so ask `as_it_is` before deleting one."""
        found: list[Leftover] = []
        async for some in marks(self._broker):
            suspects = [mark for mark, is_from_file in some if not is_from_file and self._may_be_left(mark)]
            found += await gathered(map(self._leftover, suspects), VIEWED)
        return await sorted_in_turns(found, attrgetter("vhost", "kind", "name"))

    def as_it_is(self, leftover: Leftover) -> Leftover | None:
        """None if it is a leftover no more."""
        found = mark_now(self._broker, leftover.vhost, leftover.kind, leftover.name)
        return self._leftover(found) if found is not None and self._may_be_left(found) else None

    async def buffers_of_other_sites(self) -> list[Leftover]:
        """Those that `find` would give and that hold messages. They are quicker to find."""
        return [
            Leftover(queue.vhost, "buffer", queue.name, queue.messages, "")
            for queue in await filled_queues(self._broker, SITE_BUFFERS)
            if (queue.vhost, queue.name) not in self.needs.ends and self._is_idle(queue)
        ]

    def delete(self, leftovers: list[Leftover]) -> None:
        """Deletes some of those that `as_it_is` has just returned."""
        for leftover in leftovers:
            self._broker.admin(leftover.vhost).prune(leftover.name, leftover.kind == "exchange")
        # Or what a client later declares under such a name would count as the file's.
        gone = {(each.vhost, each.kind, each.name) for each in leftovers}
        self._keep({mark for mark in self._declared if mark[:3] not in gone})

    def _keep(self, declared: set[Mark]) -> None:
        if declared != self._declared:
            self._declared = declared
            self._broker.remember(_KIND, b"", lambda: msgpack.encode(declared))

    def _may_be_left(self, mark: Mark) -> bool:
        """Of what the route file does not declare."""
        vhost, kind, name, _ = mark
        if kind != "buffer" and mark not in self._declared:
            return False
        return (vhost, name) not in (self.needs.parking if kind == "parking" else self.needs.ends)

    def _leftover(self, mark: Mark) -> Leftover | None:
        vhost, kind, name, _ = mark
        if kind == "exchange":
            exchange = views.exchange(self._broker, vhost, name)
            return Leftover(vhost, kind, name, 0, "it has bindings" if exchange and exchange.is_in_use else "")
        queue = views.queue_or_stream(self._broker, vhost, name)
        if queue is None or not (mark in self._declared or self._is_idle(queue)):
            return None
        return Leftover(vhost, kind, name, queue.messages, self._use_of(queue))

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
