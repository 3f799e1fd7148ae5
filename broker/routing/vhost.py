"""One vhost's exchanges, queues, streams and bindings, and the records that keep the durable ones."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from msgspec import msgpack

from broker.model.effective import effective, redeclared
from broker.model.errors import Reason, Refused
from broker.model.groups import Groups
from broker.model.message import Message
from broker.model.names import is_parking
from broker.model.settings import BUILT_IN_EXCHANGES, QUORUM, Binding, ExchangeSettings, QueueSettings, Use
from broker.model.stream_settings import StreamSettings
from broker.queues.delivered import DeliveredLogs
from broker.queues.fan_out import FanOuts
from broker.queues.queue import Queue
from broker.queues.record import QueueRecord
from broker.routing.dead_lettering import DeadLettering
from broker.routing.exchange import Edge, Exchange, LiveSubscription, Place, takes_anything
from broker.routing.federate import VhostFederation
from broker.routing.publish import PublishPipeline
from broker.routing.retained import Retained
from broker.routing.retained_copies import RetainedCopies
from broker.routing.router import Router
from broker.runtime.agenda import Agenda
from broker.runtime.alarms import Alarms
from broker.runtime.context import Context
from broker.runtime.workload import PER_STEP
from broker.streams.link_cursors import LinkCursors
from broker.streams.records import STREAM_RECORD, StreamRecord
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.broker")

EXCHANGE_RECORD: Final = "exchange"
QUEUE_RECORD: Final = "queue"
BINDING_RECORD: Final = "binding"

EDGES_PER_STEP: Final = 1000
_LEAST_LOOK_MS: Final = 250  # at a queue that would expire but for its consumers


def identity(binding: Binding) -> bytes:
    encoded = msgpack.encode(binding, order="deterministic")
    return encoded[:1] + encoded[1:]  # a copy, as the encoder's result keeps the room that it might have needed


class Vhost:
    """One vhost's topology. It checks nothing: the session decides what is allowed."""

    def __init__(self, context: Context, name: str) -> None:
        self.name = name
        self.version = 0  # rises whenever an exchange, a queue, a stream or a binding changes
        self.router = Router()
        self.exchanges = self.router.exchanges
        self.queues = self.router.queues
        self.streams = self.router.streams
        self.cursors = LinkCursors(context, name)
        self.delivered = DeliveredLogs(context, name)
        self.retained = Retained(context, name)
        self.federation = VhostFederation(context, name, self.router, self.retained)
        self.fan_outs = FanOuts(context)
        self.pipeline = PublishPipeline(
            context, self.router, self.fan_outs, self.retained, self.federation, self.ensure_queue, self.dead_letter
        )
        self.retained_copies = RetainedCopies(context, self.retained, self.pipeline)
        self.dead_letters = DeadLettering(context, self)
        self._context = context
        self._inbound: Groups[Place | Exchange, Edge] = Groups()
        self._orphans: list[set[Edge]] = []  # of exchanges that are deleted, until they have left `_inbound`
        self._deduplicating_queues: set[Queue] = set()
        self._unused: Alarms[Queue] = Alarms(context.clock, self._delete_if_unused, context.is_busy)
        self._unstored: deque[set[str]] = deque()  # for each commit to come, the names whose definitions it changes
        self._is_gathering = False  # the last of those
        self._falling_back: dict[str, set[Exchange]] = {}  # by the name of their alternate, which need not exist
        self._deduplicating: set[Exchange] = set()
        self.exchange_watchers: dict[str, dict[Callable[[], None], None]] = {}  # told when one of that name is made
        self._stream_times: Agenda[Stream] = Agenda()
        self._file_bindings: dict[str, list[Binding]] = {}  # by source, which may come and go
        for exchange_name, kind in BUILT_IN_EXCHANGES.items():
            self.exchanges[exchange_name] = Exchange(exchange_name, ExchangeSettings(kind))

    def set_exchange(self, name: str, given: ExchangeSettings, save: bool = True) -> Exchange:
        exchange = self.exchanges.get(name)
        if exchange is None:
            exchange = self.exchanges[name] = Exchange(name, given)
            exchange.federated = self.federation.federated_exchanges.get(name)
            for other in self._falling_back.get(name, ()):
                self.router.cache.forget_exchange(other)
            for watcher in self.exchange_watchers.get(name, ()):
                self._context.soon(watcher)
        before = exchange.settings
        self._unlist(exchange)
        exchange.configure(given, self._context.limits)
        owner = f"exchange {len(self.name)} {self.name}{name}"
        exchange.dedup = self._context.dedup.change(exchange.dedup, owner, exchange.settings.dedup)
        if exchange.settings.alternate is not None:
            self._falling_back.setdefault(exchange.settings.alternate, set()).add(exchange)
        if exchange.dedup is not None:
            self._deduplicating.add(exchange)
        if exchange.settings != before:
            self.router.cache.forget_exchange(exchange)
        if save and given.durable and name not in BUILT_IN_EXCHANGES:
            self._store(name, EXCHANGE_RECORD, name, msgpack.encode(given))
        for binding in self._file_bindings.get(name, ()):
            self.bind(binding, save=False).is_from_file = True
        self.version += 1
        return exchange

    def delete_exchange(self, exchange: Exchange) -> None:
        doomed = [exchange]
        while doomed:  # one auto-delete exchange can take another with it
            exchange = doomed.pop()
            if self.exchanges.pop(exchange.name, None) is None:
                continue
            self._unlist(exchange)
            self.router.cache.forget_exchange(exchange)
            if len(exchange.bindings) > EDGES_PER_STEP:
                self._orphans.append(set(exchange.bindings.values()))
                self._context.workload.in_steps(self._dismantle(exchange))
            else:
                for edge in [*exchange.bindings.values()]:
                    self._remove(exchange, edge)
                exchange.leave_federated()
            doomed += self._remove_inbound(exchange)
            self._context.dedup.change(exchange.dedup, "", None)
            if exchange.settings.durable:
                self._store(exchange.name, EXCHANGE_RECORD, exchange.name, None)
        self.version += 1

    def _dismantle(self, exchange: Exchange) -> Iterator[None]:
        for count, edge in enumerate([*exchange.bindings.values()], 1):
            self._remove(exchange, edge)
            self._orphans[0].remove(edge)
            if not count % EDGES_PER_STEP:
                yield None
        exchange.leave_federated()
        del self._orphans[0]

    def set_queue(self, name: str, given: QueueSettings, use: Use | None = None, number: int = 0) -> Queue:
        """Without `use`, a queue that exists keeps its own. `number` is for one that is read back from the store."""
        queue = self.queues.get(name)
        if queue is None:
            if name in self.streams:
                raise Refused(Reason.PRECONDITION, f"{self.streams[name].place} exists, so no queue can have its name")
            queue = Queue(
                self._context, self, name, number or self._context.journal.new_number(), given, use or Use.NONE
            )
            self.queues[name] = queue
            self.router.name_changed(name)
        else:
            was_durable, took_anything = queue.is_durable, takes_anything(queue)
            queue.configure(given, queue.use if use is None else use)
            if takes_anything(queue) != took_anything:
                self._forget_routes_to(queue)
            queue.wake()
            if queue.is_durable and not was_durable:
                queue.owner = None
                for edge in self.edges_to(queue):
                    self.bind(edge.binding, save=not edge.is_from_file)
        if not number:
            self.save_queue(queue)
        settings = queue.settings
        if settings.kind == QUORUM:
            self._context.journal.expect_replication(name)
        if settings.dedup is not None:
            self._deduplicating_queues.add(queue)
        if settings.unused_ms is not None:
            self._unused.set(queue, queue.last_used + settings.unused_ms)
        self.version += 1
        self.dead_letters.queue_set(queue, bool(number))
        return queue

    def redeclare_queue(self, queue: Queue, received: QueueSettings) -> None:
        """For a declaration that was found to be equivalent."""
        if (given := redeclared(queue.given, received)) != queue.given:
            self.set_queue(queue.name, given)

    def ensure_queue(self, name: str) -> Queue:
        """For the site's own use. A parking queue loses any setting by which a client could make it drop messages."""
        queue = self.queues.get(name) or self.set_queue(name, QueueSettings())
        if not queue.is_from_file and is_parking(name) and self._add_use(queue, Use.PARKING):
            log.warning("%s holds parked messages, so it is now durable and has no limits", queue.place)
        return queue

    def make_lasting(self, queue: Queue) -> None:
        """For a queue that holds the only copy of what the site itself put there, such as a link's destination."""
        if self._add_use(queue, Use.DESTINATION):
            log.warning("the site puts messages in %s, so it is now durable and never deletes itself", queue.place)

    def _add_use(self, queue: Queue, use: Use) -> bool:
        """Says whether that changes what the queue does."""
        before = queue.settings
        if use not in queue.use:
            self.set_queue(queue.name, queue.given, queue.use | use)
        return queue.settings != before

    def reapply_settings(self) -> None:
        """After a change to a site-wide input of `effective`."""
        limits = self._context.limits
        self._context.workload.begin(self._reapply_to_queues())
        for stream in list(self.streams.values()):
            if effective(stream.given, limits=limits) != stream.settings:
                self.set_stream(stream.name, stream.given)
        for exchange in list(self.exchanges.values()):
            if effective(exchange.given, limits=limits) != exchange.settings:
                self.set_exchange(exchange.name, exchange.given)

    def _reapply_to_queues(self) -> Iterator[None]:
        for count, queue in enumerate(list(self.queues.values()), 1):
            if not queue.is_deleted and effective(queue.given, queue.use, self._context.limits) != queue.settings:
                self.set_queue(queue.name, queue.given)
            if not count % PER_STEP:
                yield None

    def save_queue(self, queue: Queue) -> None:
        if queue.is_durable:
            record = QueueRecord(queue.number, queue.given, queue.claimants, queue.use)
            queue.row = self._store_row(queue.row, queue.name, QUEUE_RECORD, queue.name, msgpack.encode(record))

    def erase_queue(self, queue: Queue) -> None:
        """Only its record."""
        if queue.row:
            queue.row = self._store_row(queue.row, queue.name, QUEUE_RECORD, queue.name, None)

    def delete_queue(self, queue: Queue) -> int:
        """Returns how many messages waited in it."""
        queue.finish_settling()
        del self.queues[queue.name]
        self.router.name_changed(queue.name)
        self._deduplicating_queues.discard(queue)
        self._unused.cancel(queue)
        for exchange in self._remove_inbound(queue):
            self.delete_exchange(exchange)
        self.erase_queue(queue)
        self.version += 1
        self.dead_letters.queue_deleted(queue)
        count = queue.destroy()
        queue.end_subscriptions()
        return count

    def set_stream(self, name: str, given: StreamSettings, config: bytes | None = None) -> Stream:
        stream, context = self.streams.get(name), self._context
        if stream is None:
            if name in self.queues:
                raise Refused(Reason.PRECONDITION, f"{self.queues[name].place} exists, so no stream can have its name")
            record = StreamRecord(context.journal.new_number(), secrets.token_hex(8), context.clock.wall_us(), given)
            stream = self.add_stream(name, record)
        if config is not None:
            stream.config = config
        took_anything = takes_anything(stream)
        stream.configure(given)
        if takes_anything(stream) != took_anything:
            self._forget_routes_to(stream)
        stream.trim()
        self._store(name, STREAM_RECORD, name, msgpack.encode(stream.record()))
        self.version += 1
        return stream

    def add_stream(self, name: str, record: StreamRecord) -> Stream:
        stream = self.streams[name] = Stream(self._context, self.name, name, record, self._stream_times)
        self.router.name_changed(name)
        return stream

    def delete_stream(self, stream: Stream) -> int:
        """Returns how many messages it held."""
        del self.streams[stream.name]
        self.router.name_changed(stream.name)
        for exchange in self._remove_inbound(stream):
            self.delete_exchange(exchange)
        self._store(stream.name, STREAM_RECORD, stream.name, None)
        self.version += 1
        return stream.destroy()

    def place(self, name: str) -> Place:
        return self.queues.get(name) or self.streams[name]

    def places(self) -> list[Place]:
        return [*self.queues.values(), *self.streams.values()]

    def bind(self, binding: Binding, save: bool = True) -> Edge:
        source, key = self.exchanges[binding.source], identity(binding)
        target = self.exchanges[binding.destination] if binding.to_exchange else self.place(binding.destination)
        edge = source.bindings.get(key)
        if edge is None:
            edge = source.bindings[key] = Edge(binding, target)
            source.add(edge)
            self._inbound.add(target, edge)
            self.router.cache.forget_edge(source, edge)
            edge.pack(key)
            self.version += 1
        is_durable = target.settings.durable if isinstance(target, Exchange) else target.is_durable
        if save and is_durable and source.settings.durable and not edge.is_stored:
            edge.row = self._store_row(0, target.name, BINDING_RECORD, key, b"")
        return edge

    def bind_from_file(self, binding: Binding) -> None:
        """Bind whenever the source exists. It is not stored, so it ends when the route file drops it."""
        self._file_bindings.setdefault(binding.source, []).append(binding)
        if binding.source in self.exchanges:
            self.bind(binding, save=False).is_from_file = True

    def forget_file(self) -> list[Edge]:
        """Nothing is the route file's now. Returns its bindings, which go on routing until they are unbound."""
        sources = [self.exchanges[name] for name in self._file_bindings if name in self.exchanges]
        found = [source.bindings.get(identity(each)) for source in sources for each in self._file_bindings[source.name]]
        edges = [edge for edge in dict.fromkeys(found) if edge is not None and edge.is_from_file]
        self._file_bindings.clear()
        for edge in edges:
            edge.is_from_file = False
        for exchange in self.exchanges.values():
            exchange.is_from_file = False
        for place in self.places():
            place.is_from_file = False
        return edges

    def unbind(self, edge: Edge) -> None:
        source = self.exchanges[edge.binding.source]
        self._remove(source, edge)
        if source.settings.auto_delete and not source.bindings:
            self.delete_exchange(source)

    def edges_to(self, target: Place | Exchange) -> list[Edge]:
        edges = self._inbound.of(target)
        for orphans in self._orphans:
            edges = [edge for edge in edges if edge not in orphans]
        return edges

    def replace_live_edges(self, exchange: Exchange, old: list[Edge], new: list[Edge]) -> None:
        for edge in old:
            exchange.remove(edge)
        for edge in new:
            exchange.add(edge)
        for edge in (*old, *new):
            self.router.cache.forget_edge(exchange, edge)

    def dead_letter(self, queue: Queue, message: Message, keep: bool, reason: str) -> None:
        self.dead_letters.bury(queue, message, keep, reason)

    def pass_time(self, now: int, elapsed_ms: int) -> None:
        self.federation.pass_time(now)
        self.dead_letters.pass_time()
        self.delivered.trim()
        for exchange in self._deduplicating:
            if exchange.dedup is not None:
                exchange.dedup.age(elapsed_ms)
        for stream in self._stream_times.take_before(now + 1):
            stream.pass_time()
        for queue in self._deduplicating_queues:
            if queue.dedup is not None:
                queue.dedup.age(elapsed_ms)

    def is_unstored(self, name: str) -> bool:
        """A change to the definition of something by this name, or to a binding to it, waits for its commit."""
        return any(name in names for names in self._unstored)

    def close(self) -> None:
        self._unused.close()

    def _delete_if_unused(self, queue: Queue) -> None:
        now, unused_ms = self._context.clock.now(), queue.settings.unused_ms
        if unused_ms is None:
            return
        if queue.consumers.members or not self._context.has_started:
            self._unused.set(queue, now + max(unused_ms, _LEAST_LOOK_MS))
        elif now - queue.last_used < unused_ms:
            self._unused.set(queue, queue.last_used + unused_ms)
        else:
            self.delete_queue(queue)

    def _remove_inbound(self, target: Place | Exchange) -> list[Exchange]:
        """Returns the auto-delete exchanges that this leaves without a binding."""
        sources = []
        for edge in self.edges_to(target):
            source = self.exchanges[edge.binding.source]
            self._remove(source, edge)
            if source.settings.auto_delete and not source.bindings:
                sources.append(source)
        return sources

    def _remove(self, source: Exchange, edge: Edge) -> None:
        key, target = identity(edge.binding), edge.target
        assert not isinstance(target, LiveSubscription)
        del source.bindings[key]
        source.remove(edge)
        self._inbound.remove(target, edge)
        if isinstance(target, Queue) and not self._inbound.has(target):
            target.tell_watchers()
        if edge.is_stored:
            self._store_row(edge.row, target.name, BINDING_RECORD, key, None)
        self.router.cache.forget_edge(source, edge)
        self.version += 1

    def _forget_routes_to(self, place: Place) -> None:
        self.router.name_changed(place.name)
        for edge in self.edges_to(place):
            self.router.cache.forget_edge(self.exchanges[edge.binding.source], edge)

    def _unlist(self, exchange: Exchange) -> None:
        self._deduplicating.discard(exchange)
        if (alternate := exchange.settings.alternate) is not None and alternate in self._falling_back:
            self._falling_back[alternate].discard(exchange)
            if not self._falling_back[alternate]:
                del self._falling_back[alternate]

    def _store(self, name: str, kind: str, key: str | bytes, value: bytes | None) -> None:
        self._context.records.put(kind, msgpack.encode((self.name, key)), value)
        self._note_unstored(name)

    def _store_row(self, row: int, name: str, kind: str, key: str | bytes, value: bytes | None) -> int:
        row = self._context.records.put_row(row, kind, msgpack.encode((self.name, key)), value)
        self._note_unstored(name)
        return row

    def _note_unstored(self, name: str) -> None:
        if not self._is_gathering:
            self._is_gathering = True
            self._unstored.append(set())
            self._context.journal.defer(self._gathered, last=True)
            self._context.journal.after_commit(self._stored)
        self._unstored[-1].add(name)

    def _gathered(self) -> None:
        self._is_gathering = False

    def _stored(self) -> None:
        self._unstored.popleft()
