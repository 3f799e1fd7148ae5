"""One connection's subscriptions to queues and streams: MESSAGE frames out, ACK and NACK in."""

import re
from collections.abc import Callable
from typing import Final

from msgspec import Struct

from adapters.stomp.codec import V1_2, Frame, StompError, header_lines, is_number, number, shown, signed_number
from adapters.stomp.convert import message_lines
from adapters.stomp.destinations import TEMP_QUEUE, Kind, format_destination, parse_destination, reply_destination
from adapters.stomp.server.declarations import flag, is_durable, lasting_queue, queue_to_consume
from adapters.transport.connection import Connection
from broker.api import (
    ACK_TIMEOUT_MS,
    LARGE_BODY,
    UNLIMITED,
    CancelReason,
    ConsumeOptions,
    Entry,
    Outcome,
    Session,
    StreamSubscription,
    Subscription,
)
from broker.model.drops import Drops
from broker.model.message import Message
from broker.model.settings import QueueSettings
from broker.model.stream_settings import Start, StartAt, StreamEntry, at_offset, parse_start
from broker.model.x_arguments import STREAM_OFFSET, is_stream

MAX_SUBSCRIPTIONS: Final = 10_000
MAX_PATTERN_BYTES: Final = 1 << 20  # of all of one connection's together
_ACK_MODES: Final = ("auto", "client", "client-individual")
_REPLY_QUEUE: Final = QueueSettings(durable=False, exclusive=True, auto_delete=True)
_MESSAGE: Final = b"MESSAGE\n%b%bmessage-id:%b\n%bredelivered:%b\n%bcontent-length:%d\n\n%b\0"


class Consumer:
    """Writes the MESSAGE frames of one subscription, to a queue or to a stream."""

    subscription: Subscription | StreamSubscription

    def __init__(self, owner: "Subscriptions", name: str, tag: str, queue: str, mode: str, is_named: bool) -> None:
        self.name = name
        self.tag = tag
        self.queue = queue
        self.has_own_queue = False  # declared for this subscription, and bound to an exchange
        self.pattern_bytes = 0
        self.is_auto = mode == "auto"
        self.is_cumulative = mode == "client"
        self._owner = owner
        self._id_prefix = f"{tag}.".encode()
        self._subscription_line = header_lines({"subscription": name}, owner.version) if is_named else b""
        self._shows_ack = mode != "auto" and owner.version == V1_2
        self._exchange = ""
        self._key = b""
        self._destination_line = b""

    def deliver(self, entries: list[Entry]) -> None:
        shows_count = self.subscription.counts_deliveries
        for entry in entries:
            redelivered = b"true" if entry.redelivered else b"false"
            if shows_count and entry.count:
                redelivered += b"\nx-delivery-count:%d" % entry.count
            self._send(entry.message, entry.serial, redelivered)
        self._owner.delivered(self, len(entries))

    def deliver_from_stream(self, entries: list[StreamEntry]) -> None:
        for entry in entries:
            self._send(entry.message, entry.sequence, b"false\nx-stream-offset:%d" % (entry.sequence - 1))
        self._owner.delivered(self, len(entries))

    def ended(self, why: CancelReason) -> None:
        self._owner.ended(self.name, why)

    def _send(self, message: Message, serial: int, redelivered: bytes) -> None:
        """`redelivered` may go on with more lines. They come before the message's own, and so count."""
        version = self._owner.version
        if message.key != self._key or message.exchange != self._exchange or not self._destination_line:
            self._exchange, self._key = message.exchange, message.key
            destination = format_destination(message.exchange, message.key)
            self._destination_line = header_lines({"destination": destination}, version)
        delivery = b"%b%d" % (self._id_prefix, serial)
        body = message.body
        is_large = len(body) >= LARGE_BODY
        frame = _MESSAGE % (
            self._subscription_line,
            self._destination_line,
            delivery,
            b"ack:%b\n" % delivery if self._shows_ack else b"",
            redelivered,
            message_lines(message, version),
            len(body),
            b"" if is_large else body,
        )
        if is_large:
            self._owner.connection.send_large(frame[:-1], body, frame[-1:])
        else:
            self._owner.connection.send(frame)


class Ack(Struct, gc=False):
    """An ACK or NACK, which a transaction may put off."""

    tag: str
    serial: int
    how: Outcome


class Subscriptions:
    """A connection's subscriptions.

    A delivery is known as SESSION.SUBSCRIPTION.SERIAL, so nothing is kept here for each message.
    """

    def __init__(
        self,
        connection: Connection,
        session: Session,
        session_id: str,
        version: str,
        ended: Callable[[str, CancelReason], None],
        drops: Drops,
    ) -> None:
        self.connection = connection
        self.version = version
        self.ended = ended
        self._drops = drops
        self._session = session
        self._tag_prefix = f"{session_id}."
        self._made = 0
        self._pattern_bytes = 0
        self._by_name: dict[str, Consumer] = {}
        self._by_tag: dict[str, Consumer] = {}  # also those that were cancelled while they held messages

    def subscribe(self, frame: Frame) -> None:
        headers, text = frame.headers, frame.required("destination")
        destination, name, mode = parse_destination(text), headers.get("id", text), headers.get("ack", "auto")
        if destination.kind is Kind.TEMP_QUEUE or name.startswith(TEMP_QUEUE):
            raise StompError(f"{TEMP_QUEUE} is only for 'reply-to'; its replies arrive without a SUBSCRIBE")
        if name in self._by_name:
            raise StompError(f"the subscription {shown(name)} already exists")
        if mode not in _ACK_MODES:
            raise StompError(f"the header 'ack' must be one of {', '.join(_ACK_MODES)}, not {shown(mode)}")
        options = ConsumeOptions(
            prefetch=number("prefetch-count", headers.get("prefetch-count", "0"), UNLIMITED) or UNLIMITED,
            auto_ack=mode == "auto",
            priority=signed_number("x-priority", headers.get("x-priority", "0")),
            ack_timeout_ms=ACK_TIMEOUT_MS,
            tag=name,
        )
        self._check_room()
        pattern_bytes = 0 if destination.queue else len(destination.key)
        if self._pattern_bytes + pattern_bytes > MAX_PATTERN_BYTES:
            raise StompError(f"a connection's subscriptions may have at most {MAX_PATTERN_BYTES} bytes of patterns")
        start = self._stream_start(destination.queue or headers.get("x-queue-name", ""), headers, options)
        queue = queue_to_consume(self._session, destination, headers, options.auto_ack)
        consumer = self._start(name, queue, mode, options, "id" in headers, start)
        consumer.has_own_queue, consumer.pattern_bytes = not destination.queue, pattern_bytes
        self._pattern_bytes += pattern_bytes

    def unsubscribe(self, frame: Frame) -> None:
        """What the subscription holds may still be acknowledged."""
        headers = frame.headers
        name = headers["destination"] if "destination" in headers and "id" not in headers else frame.required("id")
        consumer = self._by_name.get(name)
        doomed = self._durable_queue(consumer, headers) if is_durable(headers) else ""
        if consumer is not None:
            del self._by_name[name]
            self._pattern_bytes -= consumer.pattern_bytes
            if isinstance(consumer.subscription, StreamSubscription):  # an ACK could earn it nothing now
                consumer.subscription.close()
            else:
                consumer.subscription.cancel()
            self._forget_if_done(consumer)
        elif not doomed:
            raise StompError(f"there is no subscription {shown(name)}")
        if doomed:
            self._session.delete_queue(doomed)

    def reply_address(self, temp_queue: str) -> str:
        """Where others can reach this connection's temporary queue, which is made at first use."""
        consumer = self._by_name.get(temp_queue)
        if consumer is None:
            self._check_room()
            queue = self._session.declare_queue("", _REPLY_QUEUE).name
            consumer = self._start(temp_queue, queue, "auto", ConsumeOptions(auto_ack=True), True)
        return reply_destination(consumer.queue)

    def read_ack(self, frame: Frame) -> Ack:
        headers = frame.headers
        usual, other = ("id", "message-id") if self.version == V1_2 else ("message-id", "id")
        delivery = headers.get(usual) or headers.get(other) or frame.required(usual)
        tag, _, serial = delivery.rpartition(".")
        if not tag.startswith(self._tag_prefix) or not is_number(serial):
            raise StompError(f"{frame.command} names {shown(delivery)}, which was not delivered on this connection")
        if frame.command == "ACK":
            return Ack(tag, int(serial), Outcome.ACCEPTED)
        return Ack(tag, int(serial), Outcome.MODIFIED if flag(headers, "requeue", True) else Outcome.REJECTED)

    def settle(self, ack: Ack) -> None:
        """A delivery that is already settled is passed over."""
        consumer = self._by_tag.get(ack.tag)
        if consumer is None or ack.serial not in consumer.subscription.held:
            return
        serials = [ack.serial]
        if consumer.is_cumulative:
            serials = []
            for serial in consumer.subscription.held:
                serials.append(serial)
                if serial == ack.serial:
                    break
        consumer.subscription.settle(serials, ack.how)
        if not consumer.subscription.is_active:
            self._forget_if_done(consumer)

    def delivered(self, consumer: Consumer, count: int) -> None:
        connection = self.connection
        if connection.is_closed and consumer.is_auto:
            self._drops.count("subscriber left", number=count)
        connection.flush_burst()
        if connection.is_congested and self._by_name.get(consumer.name) is consumer:
            # It resumes last, so a backlog starves no other.
            self._by_name[consumer.name] = self._by_name.pop(consumer.name)

    def set_paused(self, on: bool) -> None:
        for consumer in self._by_name.values():
            consumer.subscription.pause() if on else consumer.subscription.resume()

    def _stream_start(self, queue: str, headers: dict[str, str], options: ConsumeOptions) -> Start | None:
        """None for a queue. It is asked before anything is declared, so that a refusal leaves nothing behind."""
        streams = self._session.streams
        if streams.has(queue):
            streams.open(queue)  # a stranger learns nothing of what exists
        elif not is_stream(headers):
            if STREAM_OFFSET in headers:  # the client means to replay, and would empty a queue or create one
                if queue:
                    streams.open(queue)
                raise StompError(f"the header {STREAM_OFFSET!r} is only for a stream")
            return None
        if options.auto_ack:
            raise StompError("automatic acknowledgement not supported by stream queues: use ack:client")
        if options.prefetch == UNLIMITED:
            raise StompError("consumer prefetch count is not set: a subscription to a stream needs 'prefetch-count'")
        return _start_in(headers)

    def _start(
        self, name: str, queue: str, mode: str, options: ConsumeOptions, is_named: bool, start: Start | None = None
    ) -> Consumer:
        self._made += 1
        tag = f"{self._tag_prefix}{self._made}"
        consumer = Consumer(self, name, tag, queue, mode, is_named)
        if start is None:
            consumer.subscription = self._session.subscribe(queue, consumer, options)
        else:
            consumer.subscription = StreamSubscription(self._session.streams, queue, consumer, options, start, "stomp")
        if self.connection.is_congested:
            consumer.subscription.pause()
        self._by_name[name] = self._by_tag[tag] = consumer
        return consumer

    def _check_room(self) -> None:
        if len(self._by_tag) >= MAX_SUBSCRIPTIONS:
            raise StompError(f"a connection may have at most {MAX_SUBSCRIPTIONS} subscriptions and temporary queues")

    def _forget_if_done(self, consumer: Consumer) -> None:
        if not consumer.subscription.held:
            del self._by_tag[consumer.tag]

    def _durable_queue(self, consumer: Consumer | None, headers: dict[str, str]) -> str:
        """Never a queue that the destination itself names: only a subscription's own may be deleted."""
        if consumer is not None:
            return consumer.queue if consumer.has_own_queue else ""
        if "destination" not in headers:
            return ""
        destination = parse_destination(headers["destination"])
        return "" if destination.queue else lasting_queue(self._session, destination, headers)


def _start_in(headers: dict[str, str]) -> Start:
    text = headers.get(STREAM_OFFSET, "next")
    if found := re.fullmatch(r"(?:offset=)?([0-9]{1,18})", text):
        return at_offset(int(found[1]))
    if found := re.fullmatch(r"timestamp=([0-9]{1,12})", text):
        return Start(StartAt.TIME, int(found[1]) * 1_000_000)
    try:
        return parse_start(text)
    except ValueError:
        forms = (
            "first, last, next, offset=N, timestamp=SECONDS, a time such as 2030-01-31T08:00:00Z or a span such as 10m"
        )
        raise StompError(f"the header {STREAM_OFFSET!r} must be {forms}, not {shown(text)}") from None
