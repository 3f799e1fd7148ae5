"""The site's own work in a vhost: applying the route file, renaming links, and what an operator orders."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from broker.access.authorizer import Authorizer, UserState
from broker.model.identity import Identity
from broker.model.settings import BUILT_IN_EXCHANGES, Binding, ExchangeSettings, QueueSettings, Use
from broker.model.stream_settings import StreamSettings
from broker.routing.vhost import Vhost, identity
from broker.runtime.context import Context
from broker.runtime.workload import PER_STEP
from broker.session.declare import TopologySession
from broker.session.parking import Parking


class AdminSession(TopologySession):
    """The site's own session in one vhost. It has every right and holds no messages, so it is never closed."""

    def __init__(self, context: Context, vhost: Vhost) -> None:
        super().__init__(context, vhost, Authorizer(vhost, UserState(), Identity(""), "", False))

    # The route file. Each call makes it so, whatever it was before, and keeps clients from changing or deleting it.

    def declare_exchange_from_file(self, name: str, settings: ExchangeSettings) -> None:
        exchange = self._exchanges.get(name)
        if exchange is None or exchange.given != settings:
            exchange = self._vhost.set_exchange(name, settings)
        exchange.is_from_file = True

    def declare_queue_from_file(self, name: str, settings: QueueSettings) -> None:
        """A client that has asked for a quorum queue still has that."""
        queue = self._vhost.queues.get(name)
        given = replace(settings, asked_for_quorum=queue is not None and queue.given.asked_for_quorum)
        if queue is None or (queue.given, queue.use) != (given, Use.ROUTE_FILE):
            queue = self._vhost.set_queue(name, given, Use.ROUTE_FILE)
        queue.is_from_file = True

    def declare_stream_from_file(self, name: str, settings: StreamSettings) -> None:
        stream = self._vhost.streams.get(name)
        if stream is None or stream.given != settings or stream.config:
            stream = self._vhost.set_stream(name, settings, b"")
        stream.is_from_file = True

    def bind_from_file(self, binding: Binding) -> None:
        self._vhost.bind_from_file(binding)

    @contextmanager
    def replacing_file(self) -> Iterator[None]:
        """What the block does not declare again is the file's no more, and its bindings go. It must not wait."""
        former = self._vhost.forget_file()
        yield
        for edge in former:
            source = self._exchanges.get(edge.binding.source)
            is_bound = source is not None and source.bindings.get(identity(edge.binding)) is edge
            if is_bound and not edge.is_from_file and not edge.is_stored:
                self._vhost.unbind(edge)

    # An operator's orders

    def define(self, name: str, settings: ExchangeSettings | QueueSettings | StreamSettings) -> None:
        """Declare without a check, so that a set of declarations which were all checked first cannot fail halfway."""
        vhost = self._vhost
        if isinstance(settings, ExchangeSettings):
            vhost.set_exchange(name, settings)
        elif isinstance(settings, StreamSettings):
            vhost.set_stream(name, settings)
        elif name not in vhost.queues or vhost.queues[name].given != settings:
            vhost.set_queue(name, settings)

    def parking(self, queue: str, user: str) -> Parking:
        """For a queue that exists. The trace names `user` for what is replayed or dropped."""
        return Parking(self._context, self._vhost, self._vhost.queues[queue], user)

    def prune(self, name: str, is_exchange: bool) -> None:
        """Delete what has left the route file. A queue's dead letters that still wait go on without it."""
        vhost = self._vhost
        if is_exchange:
            if name in vhost.exchanges:  # else it was auto-deleted with a queue
                vhost.delete_exchange(vhost.exchanges[name])
        elif name in vhost.streams:
            vhost.delete_stream(vhost.streams[name])
        else:
            vhost.delete_queue(vhost.queues[name])

    async def clear(self) -> int:
        """Delete its queues, streams and exchanges, since the vhost is deleted. Returns how many messages that was."""
        counts: list[int] = []
        await self._context.workload.finish(self._clear(counts))
        return sum(counts)

    def _clear(self, counts: list[int]) -> Iterator[None]:
        vhost = self._vhost
        for buffer in self.federated_buffers():
            self.close_downstream(buffer)
        vhost.delivered.clear()
        for done, queue in enumerate(list(vhost.queues.values()), 1):
            if not queue.is_deleted:
                counts.append(vhost.delete_queue(queue))
            if not done % PER_STEP:
                yield None
        counts += [vhost.delete_stream(stream) for stream in list(vhost.streams.values())]
        for exchange in list(vhost.exchanges.values()):
            for edge in list(exchange.bindings.values()):
                vhost.unbind(edge)
            if exchange.name not in BUILT_IN_EXCHANGES:
                vhost.delete_exchange(exchange)

    async def clear_retained(self) -> int:
        """Likewise for its retained values, which may be too many for one step."""
        return await self._vhost.retained.clear()

    # What links keep here

    def federated_buffers(self) -> list[str]:
        return list(self._vhost.federation.downstreams)

    def close_downstream(self, buffer: str) -> None:
        """The federated buffer collects no more, and keeps its messages."""
        self._vhost.federation.close_downstream(buffer)

    def rename_queue(self, old: str, new: str) -> None:
        """With its messages, its stored bindings and another site's interest, if it exists and no stream is in the way.

        A queue that has the new name is deleted, so merge it first.
        """
        vhost, federation = self._vhost, self._vhost.federation
        if old not in vhost.queues or new in vhost.streams:
            return
        if new in vhost.queues:
            federation.close_downstream(new)
            vhost.delete_queue(vhost.queues[new])
        queue = vhost.queues[new] = vhost.queues.pop(old)
        vhost.erase_queue(queue)
        queue.name = new
        vhost.save_queue(queue)
        for edge in vhost.edges_to(queue):
            if edge.is_stored:  # the route file's are declared anew
                vhost.bind(replace(edge.binding, destination=new))
                vhost.unbind(edge)
        if (downstream := federation.downstreams.get(old)) is not None:
            interest = dict(downstream.selectors)
            federation.close_downstream(new)
            downstream = federation.add_downstream(new, downstream.record)
            downstream.federated.save(downstream)
            downstream.federated.set_interest(downstream, interest)
            federation.close_downstream(old)
        for addresses in (federation.returns, federation.asked):
            addresses.rename(old, new)
        vhost.router.changed()

    def rename_claimant(self, old: str, new: str) -> None:
        """For claimants that are away."""
        for queue in self._vhost.queues.values():
            names = queue.claimants
            if old in names:
                # The two change places, since an entry knows its claimant by that one's position.
                queue.claimants = tuple([new if name == old else old if name == new else name for name in names])
                self._vhost.save_queue(queue)
        self._vhost.cursors.rename(old, new)
