"""A session's calls on streams. The rights to a stream are those to a queue of its name."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Final, Protocol

from msgspec import Struct

from broker.model.effective import check_equivalent
from broker.model.errors import Inequivalent, Reason, Refused
from broker.model.identity import Right
from broker.model.message import Message
from broker.model.settings import Conflict
from broker.model.stream_settings import MAX_NAME_BYTES, STREAM, Start, StreamEntry, StreamSettings, name_fault
from broker.queues.subscription import UNLIMITED, CancelReason, ConsumeOptions, Outcome
from broker.routing.exchange import Exchange, Route
from broker.routing.publish import ROUTED, PublishResult
from broker.routing.vhost import Vhost
from broker.runtime.context import Context
from broker.runtime.trace_log import CONSUMED
from broker.session.login import Login
from broker.store.dedup import Seen
from broker.streams.offsets import MAX_OFFSET_NAME_BYTES
from broker.streams.reader import StreamConsumer, StreamReader
from broker.streams.search import KeyFilter
from broker.streams.stream import Stream

MAX_CONFIG_BYTES: Final = 1 << 20
# Of all of a session's readers. The site keeps a number for each, and no message.
MAX_UNSETTLED: Final = 100_000


class Receipt(Struct, frozen=True, gc=False):
    """What a stream did with a message."""

    outcome: PublishResult
    sequence: int = 0  # for a duplicate, the original's


class Streams:
    """One session's calls on streams, and its readers."""

    def __init__(self, context: Context, vhost: Vhost, login: Login, let_in: Callable[[Message], Exchange]) -> None:
        self.cursors = vhost.cursors  # for links
        self.turn = asyncio.Lock()  # its readers read one at a time, so that together they hold one batch
        self.next_reader: StreamReader | None = None  # the one that is given a batch even if it has been paused since
        self._unsettled = 0
        self._context = context
        self._vhost = vhost
        self._login = login
        self._authorizer = login._authorizer
        self._let_in = let_in
        self._readers: dict[StreamReader, StreamConsumer] = {}

    # Definitions

    def has(self, name: str) -> bool:
        return name in self._vhost.streams

    def declare(self, name: str, settings: StreamSettings, config: bytes = b"") -> Stream:
        self._authorizer.check_queue(Right.CONFIGURE, name)
        if (stream := self._vhost.streams.get(name)) is not None:
            check_equivalent(self._describe(name), settings, stream.given, stream.is_from_file)
            return stream
        if (queue := self._vhost.queues.get(name)) is not None:
            raise Inequivalent(f"queue {name!r} in vhost {self._vhost.name!r}", "kind", STREAM, queue.settings.kind)
        if fault := name_fault(name):
            raise Refused(Reason.DENIED, f"cannot declare {self._describe(name[:MAX_NAME_BYTES])}: {fault}")
        return self._vhost.set_stream(name, settings, _checked(config))

    def ensure(self, name: str) -> Stream:
        """Create it without limits, or use it as it is."""
        return self.find(name) if self.has(name) else self.declare(name, StreamSettings())

    def update(self, name: str, settings: StreamSettings, config: bytes | None = None) -> Stream:
        self._changeable(name)
        return self._vhost.set_stream(name, settings, None if config is None else _checked(config))

    def delete(self, name: str) -> int:
        self._authorizer.check_queue(Right.CONFIGURE, name)
        return self._vhost.delete_stream(self._changeable(name)) if self.has(name) else 0

    def find(self, name: str) -> Stream:
        return self._stream(name, None)

    def all(self) -> list[Stream]:
        return [
            stream for name, stream in sorted(self._vhost.streams.items()) if self._authorizer.may_use_queue(None, name)
        ]

    # Removing. Reading a queue empties it, but a stream is shared, so here the right to read is not enough.

    async def purge(self, name: str, before: int | None = None, keep: int = 0, keys: KeyFilter | None = None) -> int:
        return await self._stream(name, Right.CONFIGURE).purge(before, keep, keys)

    async def remove(self, name: str, sequence: int) -> bool:
        return await self._stream(name, Right.CONFIGURE).remove(sequence)

    # Publishing

    def receivers(self, message: Message) -> list[Stream]:
        if not self._vhost.streams:
            return []
        return self._route(message).streams

    def is_sole_receiver(self, message: Message) -> bool:
        """Whether publishing it would reach nothing but streams."""
        return self._route(message).has_only_streams()

    def repeats(self, message: Message, stream: Stream) -> int:
        """The sequence number of the message that the stream's dedup takes this for, or 0. It changes nothing."""
        window = stream.dedup
        if window is None or not (mark := window.mark(message, message.origin or self._context.site)):
            return 0
        seen = window.check(mark)
        if seen in (Seen.NEW, Seen.UNKNOWN) or (seen is Seen.CONFLICT and window.settings.conflict is Conflict.PASS):
            return 0
        return window.number_of(mark)

    def publish(self, message: Message, stream: Stream) -> Receipt:
        """To `message.exchange`, and into all its queues and streams or none. It tells what `stream` did."""
        exchange, before = self._let_in(message), stream.last
        route = exchange.routes.get(message.key)
        if route is not None and self._vhost.pipeline.append_new(route, stream, message):
            return Receipt(ROUTED, stream.last)
        original = self.repeats(message, stream)
        outcome = self._vhost.pipeline.publish(exchange, message, True, True)
        if outcome is PublishResult.REFUSED or outcome is PublishResult.UNROUTABLE:
            self._context.drops.count(outcome.value)
        return _receipt(outcome, stream, before, original)

    def append(self, name: str, message: Message, is_sent_again: bool = False) -> Receipt:
        """Into this stream alone. A refusal is a drop, unless the message `is_sent_again`, as by a link."""
        stream = self._stream(name, Right.WRITE)
        self._let_into(stream, message)
        before, original = stream.last, self.repeats(message, stream)
        outcome = self._vhost.pipeline.enqueue(stream, message, True, True)
        if outcome is PublishResult.REFUSED and not is_sent_again:
            self._context.drops.count(outcome.value)
        return _receipt(outcome, stream, before, original)

    def open_to_write(self, name: str, producer: str = "") -> Stream:
        _check_mark_name(producer)
        return self._stream(name, Right.WRITE)

    def produce(self, stream: Stream, messages: list[Message], producer: str, number: int) -> PublishResult:
        """Append all or none. With a producer's name, they are a repeat unless `number` is its highest yet."""
        self._authorizer.check_queue(Right.WRITE, stream.name)
        for message in messages:
            self._let_into(stream, message)
        if producer and stream.producers.is_repeat(producer, number):
            self._context.drops.count(PublishResult.DUPLICATE.value, number=len(messages))
            return PublishResult.DUPLICATE
        pipeline = self._vhost.pipeline
        is_undecided = stream.dedup is not None and any(pipeline.is_undecided(each, stream) for each in messages)
        if is_undecided or not stream.has_room_for_all(messages):
            return PublishResult.REFUSED
        for message in messages:
            if pipeline.enqueue(stream, message, True, True) is PublishResult.REFUSED:
                return PublishResult.REFUSED  # dedup has let go of its answer; it stops the repeats of the others
        if producer:
            stream.producers.note_taken(producer, number)
        return ROUTED

    def note_refused(self, stream: Stream, producer: str, number: int) -> None:
        """So that a second try is not taken for a repeat."""
        if producer and self._authorizer.may_use_queue(Right.WRITE, stream.name):
            stream.producers.note_refused(producer, number)

    def _let_into(self, stream: Stream, message: Message) -> None:
        self._authorizer.check_reply_address(message)
        size, limit = len(message.body), self._context.limits.message_size
        if size > limit:
            raise Refused(Reason.TOO_LARGE, f"message size {size} is larger than configured max size {limit}")
        if stream.is_too_large(message):
            raise Refused(Reason.TOO_LARGE, f"message size {size} is larger than {stream.place} allows")
        self._login.let_in(message)

    # Reading

    def open(self, name: str) -> Stream:
        self._login.check_current()
        return self._stream(name, Right.READ)

    def read(
        self, name: str, start: Start, consumer: StreamConsumer, kind: str, label: str = "", credit: int = UNLIMITED
    ) -> StreamReader:
        """Deliveries start in a later step of the loop, never within this call."""
        label = label or self._authorizer.client or self._authorizer.user
        reader = StreamReader(self._context, self, self.open(name), consumer, start, credit, kind, label)
        self._readers[reader] = consumer
        return reader

    def store_position(self, name: str, reader: str, position: int) -> None:
        """Keep a number for a reader, in `stream.positions`."""
        _check_mark_name(reader)
        self.open(name).positions.put(reader, position)

    def room(self, wake: Callable[[], None]) -> int:
        """How many messages the session may be given now. When its delivery rate allows more, `wake` is called."""
        room, bucket = MAX_UNSETTLED - self._unsettled, self._login.delivery
        return room if bucket is None else min(room, bucket.share(wake))

    def count_unsettled(self, change: int) -> None:
        was_full = self._unsettled >= MAX_UNSETTLED
        self._unsettled += change
        if was_full and change:
            for reader in self._readers:
                reader.grant(0)

    def given(self, entries: list[StreamEntry], stream: str = "") -> None:
        """With the stream's name, the deliveries are traced too."""
        if stream and (ids := [name for entry in entries if (name := entry.message.id or entry.message.minted)]):
            self._context.trace.note(CONSUMED, self._vhost.name, ids, queue=stream, user=self._authorizer.user)
        if self._login.delivery is not None:
            self._login.delivery.spend(len(entries), sum([len(entry.message.body) for entry in entries]))
        if self._authorizer.is_restricted:
            for entry in entries:
                self._authorizer.note_given(entry.message)

    def forget(self, reader: StreamReader) -> None:
        self._readers.pop(reader, None)

    def check_readers(self) -> None:
        """Under a newer login."""
        for reader in self._readers:
            self._authorizer.check_queue(Right.READ, reader.stream.name)

    def close(self) -> None:
        for reader in list(self._readers):
            reader.close()

    def _route(self, message: Message) -> Route:
        exchange = self._vhost.exchanges.get(message.exchange)
        return Route([]) if exchange is None else self._vhost.router.route_of(exchange, message)

    def _stream(self, name: str, right: Right | None) -> Stream:
        if not self._authorizer.is_operator:  # saves a call for each acknowledgement
            self._authorizer.check_queue(right, name)
        stream = self._vhost.streams.get(name)
        if stream is None:
            hint = "; a queue has that name" if name in self._vhost.queues else ""
            raise Refused(Reason.NOT_FOUND, f"no {self._describe(name)}{hint}")
        return stream

    def _changeable(self, name: str) -> Stream:
        stream = self._stream(name, Right.CONFIGURE)
        if stream.is_from_file:
            raise Refused(Reason.DENIED, f"{self._describe(name)} is declared in the route file")
        return stream

    def _describe(self, name: str) -> str:
        return f"stream {name!r} in vhost {self._vhost.name!r}"


def _receipt(outcome: PublishResult, stream: Stream, before: int, original: int) -> Receipt:
    if outcome is PublishResult.REFUSED:
        return Receipt(outcome)
    if original:
        return Receipt(PublishResult.DUPLICATE, original)
    if stream.last > before:
        return Receipt(ROUTED, stream.last)
    return Receipt(PublishResult.UNROUTABLE if outcome is ROUTED else outcome)


def _check_mark_name(name: str) -> None:
    if len(name.encode()) > MAX_OFFSET_NAME_BYTES:
        raise Refused(Reason.PRECONDITION, f"the name of a producer or reader may have {MAX_OFFSET_NAME_BYTES} bytes")


def _checked(config: bytes) -> bytes:
    if len(config) > MAX_CONFIG_BYTES:
        raise Refused(Reason.TOO_LARGE, f"a stream's configuration may have {MAX_CONFIG_BYTES} bytes")
    return config


class StreamSubscriber(Protocol):
    """A consumer that can be served by a stream. The same object may also be a queue's `Consumer`."""

    def deliver_from_stream(self, entries: list[StreamEntry]) -> None: ...
    def ended(self, why: CancelReason) -> None: ...


class StreamSubscription:
    """A stream reader under a prefetch and a credit. Its serials are sequence numbers, and it keeps no message.

    Settling removes nothing from the stream, and only makes room under the prefetch.
    """

    def __init__(
        self, streams: Streams, name: str, consumer: StreamSubscriber, options: ConsumeOptions, start: Start, kind: str
    ) -> None:
        self.options = options  # only `prefetch` and `tag` have an effect
        self.held: dict[int, None] = {}  # unsettled, in order of delivery
        self.credit = UNLIMITED
        self.counts_deliveries = False
        self.ack_timeout_ms: int | None = None
        self._streams = streams
        self._consumer = consumer
        self.reader = streams.read(name, start, self, kind, options.tag, credit=options.prefetch)

    @property
    def is_active(self) -> bool:
        return self.reader.is_open

    def settle(self, serials: Iterable[int], how: Outcome = Outcome.ACCEPTED) -> None:
        """However it is settled, a message does not come again. Serials that are not held are ignored."""
        held, before = self.held, len(self.held)
        for serial in serials:
            held.pop(serial, None)
        self.reader.unacknowledged = len(held)
        self._streams.count_unsettled(len(held) - before)
        self.set_credit(self.credit)

    def set_credit(self, credit: int) -> None:
        self.credit, self.reader.credit = credit, 0
        self.reader.grant(min(credit, self.options.prefetch - len(self.held)))

    def pause(self) -> None:
        self.reader.pause()

    def resume(self) -> None:
        self.reader.resume()

    def cancel(self) -> None:
        """Deliver no more. What is held may still be settled."""
        self.reader.close()

    def close(self) -> None:
        """Cancel, and forget what is held."""
        self.cancel()
        self.settle(list(self.held))

    # For the reader

    def deliver(self, entries: list[StreamEntry]) -> None:
        held = self.held
        for entry in entries:
            held[entry.sequence] = None
        if self.credit < UNLIMITED:
            self.credit -= len(entries)
        self.reader.unacknowledged = len(held)
        self._streams.count_unsettled(len(entries))
        try:
            self._consumer.deliver_from_stream(entries)
        except Exception:
            self.settle([entry.sequence for entry in entries])
            raise

    def ended(self, why: CancelReason) -> None:
        self._consumer.ended(why)
