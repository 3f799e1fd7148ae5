"""A channel's consumers: consume, get, cancel, prefetch and direct replies."""

import secrets
import struct
from datetime import datetime
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp.content import HEADERS, join_properties, split_properties
from adapters.amqp.convert import from_message
from adapters.amqp.errors import AmqpError, Code, not_for_streams, precondition_failed
from adapters.amqp.methods import Method
from adapters.amqp.server import federation_upstream
from adapters.amqp.server.context import ChannelContext
from adapters.amqp.server.topology import TopologyMethods
from adapters.amqp.server.unacked import Holder, Unacked
from adapters.amqp.tables import MAX_SHORT, encode_value, join_table, short, split_table, utf8
from broker.api import (
    ACK_TIMEOUT_MS,
    LARGE_BODY,
    UNLIMITED,
    CancelReason,
    ConsumeOptions,
    Entry,
    LiveSubscription,
    SharedWindow,
    StreamSubscription,
)
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.properties import AMQP
from broker.model.reply_addresses import DIRECT_REPLY
from broker.model.stream_settings import Start, StartAt, StreamEntry, at_offset, relative_start
from broker.model.x_arguments import STREAM_OFFSET, Arguments

_DELIVER: Final = Method.BASIC_DELIVER.to_bytes(4)
_TAG_AND_REDELIVERED: Final = struct.Struct(">Q?")
_OFFSET: Final = STREAM_OFFSET.encode()
_OFFSET_NAME: Final = short(_OFFSET)
_ROOM_FOR_OFFSET: Final = 4 + len(_OFFSET_NAME) + 9  # with the length of a table that was not there


class Consumer:
    """Writes the deliveries of one subscription, to a queue or to a stream."""

    subscription: Holder

    def __init__(self, context: ChannelContext, unacked: Unacked, tag: bytes, active: dict[bytes, Holder]) -> None:
        self.is_federation_link = False  # it is RabbitMQ's federation plugin, reading one of its buffers
        self._context = context
        self._unacked = unacked
        self._tag = tag
        self._active = active
        # The method frame around the delivery tag, for as long as exchange and key stay the same.
        self._exchange = ""
        self._key: bytes | None = None
        self._before_tag = self._after_tag = b""

    def deliver(self, entries: list[Entry]) -> None:
        context, tag = self._context, self._unacked.last_tag
        number, frame_max, room = context.number, context.client.frame_max, context.client.room_for_properties
        shows_count = self.subscription.counts_deliveries
        parts: list[bytes] = []
        for entry in entries:
            message = entry.message
            if self.is_federation_link:
                message = federation_upstream.leaving(message, context.client.site, context.session.vhost_name)
            key, properties = message.key, message.properties
            is_as_published = message.format == AMQP and not message.amended and not (shows_count and entry.count)
            if not is_as_published or len(key) > MAX_SHORT or not 0 < len(properties) <= room:
                key, properties = from_message(message, room, entry.count if shows_count else 0)
            if key != self._key or message.exchange != self._exchange:
                self._address(message.exchange, key)
            tag += 1
            parts += (self._before_tag, _TAG_AND_REDELIVERED.pack(tag, entry.redelivered), self._after_tag)
            if len(message.body) < LARGE_BODY:
                frames.add_content(parts, number, properties, message.body, frame_max)
            else:
                context.send_large(parts, properties, message.body)
                parts = []
        self._unacked.add(self.subscription, entries)
        if parts:
            context.connection.send(b"".join(parts))
        context.connection.flush_burst()
        if context.connection.is_closed and self.subscription.options.auto_ack:
            context.client.drops.count("subscriber left", number=len(entries))

    def deliver_from_stream(self, entries: list[StreamEntry]) -> None:
        context, tag = self._context, self._unacked.last_tag
        number, frame_max, room = context.number, context.client.frame_max, context.client.room_for_properties
        parts: list[bytes] = []
        for entry in entries:
            message = entry.message
            key, properties = _with_offset(message, entry.sequence - 1, room)
            if key != self._key or message.exchange != self._exchange:
                self._address(message.exchange, key)
            tag += 1
            parts += (self._before_tag, _TAG_AND_REDELIVERED.pack(tag, False), self._after_tag)
            if len(message.body) < LARGE_BODY:
                frames.add_content(parts, number, properties, message.body, frame_max)
            else:
                context.send_large(parts, properties, message.body)
                parts = []
        self._unacked.add_serials(self.subscription, [entry.sequence for entry in entries])
        if parts:
            context.connection.send(b"".join(parts))
        context.connection.flush_burst()

    def ended(self, why: CancelReason) -> None:
        context = self._context
        if why is CancelReason.ACK_TIMEOUT:
            timeout = self.subscription.ack_timeout_ms
            text = f"delivery acknowledgement on channel {context.number} timed out after {timeout} ms"
            context.fail(precondition_failed(text))
        elif why is CancelReason.FAILED:
            context.fail(AmqpError(Code.INTERNAL_ERROR, why.value))
        elif self._active.pop(self._tag, None) and context.client.hears_of_cancels:
            context.send(Method.BASIC_CANCEL, self._tag, True)

    def _address(self, exchange: str, key: bytes) -> None:
        before, after = _DELIVER + short(self._tag), short(utf8(exchange)) + short(key)
        size = len(before) + _TAG_AND_REDELIVERED.size + len(after)
        self._before_tag = frames.START.pack(frames.METHOD, self._context.number, size) + before
        self._exchange, self._key, self._after_tag = exchange, key, after + frames.END


class Consuming:
    """Serves a channel's methods for consuming."""

    def __init__(self, context: ChannelContext, topology: TopologyMethods, unacked: Unacked) -> None:
        self.replies: LiveSubscription | None = None
        self._context = context
        self._session = context.session
        self._topology = topology
        self._unacked = unacked
        self._active: dict[bytes, Holder] = {}
        self._reply_tag = b""
        self._prefetch = UNLIMITED
        self._window = SharedWindow()
        self._asked = {False: 0, True: 0}  # the prefetch counts as the client gave them, by its global flag

    def set_prefetch(self, size: int, count: int, is_global: bool) -> None:
        if size:
            raise AmqpError(Code.NOT_IMPLEMENTED, f"prefetch_size!=0 ({size})")
        self._asked[is_global] = count
        if is_global or self._context.client.prefetch_is_channel_wide:
            self._window.set_limit(count or UNLIMITED)
        else:
            self._prefetch = count or UNLIMITED
        self._context.send(Method.BASIC_QOS_OK)

    def consume(
        self, queue: str, tag: bytes, _local: bool, no_ack: bool, exclusive: bool, no_wait: bool, table: dict[str, Any]
    ) -> None:
        tag = tag or f"amq.ctag-{secrets.token_urlsafe(16)}".encode()
        if tag in self._active or tag == self._reply_tag:
            raise AmqpError(Code.NOT_ALLOWED, f"attempt to reuse consumer tag {tag.decode(errors='replace')!r}")
        if queue == DIRECT_REPLY:
            self._consume_replies(tag, no_ack)
        else:
            queue = self._topology.queue_named(queue)
            consumer, name = Consumer(self._context, self._unacked, tag, self._active), tag.decode(errors="replace")
            if self._session.streams.has(queue):
                consumer.subscription = self._read_stream(queue, consumer, name, no_ack, table)
            else:
                priority = federation_upstream.consumer_priority(tag, self._read_arguments(queue, table))
                options = ConsumeOptions(
                    self._prefetch, no_ack, priority, exclusive, self._window, ACK_TIMEOUT_MS, tag=name
                )
                consumer.is_federation_link = federation_upstream.is_buffer(queue)
                consumer.subscription = self._session.subscribe(queue, consumer, options)
            self._active[tag] = consumer.subscription
            if self._context.connection.is_congested:
                consumer.subscription.pause()
        if not no_wait:
            self._context.send(Method.BASIC_CONSUME_OK, tag)

    def cancel(self, tag: bytes, no_wait: bool) -> None:
        if tag in self._active:
            self._active.pop(tag).cancel()
        elif tag == self._reply_tag:
            self._stop_replies()
        if not no_wait:
            self._context.send(Method.BASIC_CANCEL_OK, tag)

    def get(self, queue: str, no_ack: bool) -> None:
        self._topology.refuse_for_a_stream(self._topology.queue_named(queue), "basic.get")
        allowance = self._context.client.backpressure.consumer_allowance()
        if not no_ack and self._session.got_cost >= allowance:
            text = f"unacknowledged messages from basic.get take more than {allowance} bytes; acknowledge them sooner"
            raise AmqpError(Code.RESOURCE_ERROR, text)
        self._context.connection.hold(self._get(self._topology.queue_named(queue), no_ack))

    def recover(self, requeue: bool) -> None:
        self.recover_silently(requeue)
        self._context.send(Method.BASIC_RECOVER_OK)

    def recover_silently(self, requeue: bool) -> None:
        if not requeue:
            raise AmqpError(Code.NOT_IMPLEMENTED, "requeue=false")
        self._unacked.requeue_all()

    def set_paused(self, paused: bool) -> None:
        for subscription in self._active.values():
            subscription.pause() if paused else subscription.resume()

    def close(self) -> None:
        self._stop_replies()
        self._unacked.flush()
        while self._active:
            self._active.popitem()[1].cancel()
        self._unacked.roll_back()
        self._unacked.requeue_all()

    def _read_arguments(self, queue: str, table: dict[str, Any]) -> int:
        """Checks the arguments of a queue's consumer, and returns the priority that they ask for."""
        arguments = Arguments(table, self._session.describe("queue", queue))
        if STREAM_OFFSET in table:  # the client means to replay, and would empty the queue
            self._session.inspect_queue(queue)
            raise arguments.invalid(STREAM_OFFSET, "the queue is not a stream")
        return arguments.number("x-priority", -(1 << 63)) or 0

    def _read_stream(
        self, name: str, consumer: Consumer, tag: str, no_ack: bool, table: dict[str, Any]
    ) -> StreamSubscription:
        streams, what, prefetch = self._session.streams, self._session.describe("queue", name), self._asked[False]
        streams.open(name)
        if no_ack:
            raise not_for_streams("automatic acknowledgement", what)
        if not prefetch:
            raise precondition_failed(f"consumer prefetch count is not set for stream {what}")
        if self._asked[True]:
            raise not_for_streams("global qos", what)
        options = ConsumeOptions(prefetch, tag=tag)
        return StreamSubscription(streams, name, consumer, options, _start_in(table, what), "amqp")

    async def _get(self, queue: str, no_ack: bool) -> None:
        context = self._context
        if not await context.connection.wait_for_room() or not context.is_open:
            return
        holder = Consumer(context, self._unacked, b"", {})
        try:
            options = ConsumeOptions(auto_ack=no_ack, ack_timeout_ms=ACK_TIMEOUT_MS)
            subscription, entries, waiting = await self._session.get(queue, options, holder=holder)
        except Refused as error:
            context.fail(error, Method.BASIC_GET)
            return
        holder.subscription = subscription
        if not context.is_open or context.connection.is_closed:
            subscription.close()
            if no_ack and entries:
                context.client.drops.count("subscriber left")
        elif not entries:
            context.send(Method.BASIC_GET_EMPTY, b"")
        else:
            entry, message = entries[0], entries[0].message
            count = entry.count if subscription.counts_deliveries else 0
            key, properties = from_message(message, context.client.room_for_properties, count)
            self._unacked.add(subscription, entries)
            context.send(Method.BASIC_GET_OK, self._unacked.last_tag, entry.redelivered, message.exchange, key, waiting)
            context.send_content(properties, message.body)

    def _consume_replies(self, tag: bytes, no_ack: bool) -> None:
        if self.replies is not None:
            raise precondition_failed("reply consumer already set")
        if not no_ack:
            raise precondition_failed("reply consumer cannot acknowledge")
        self.replies, self._reply_tag = self._session.open_reply(self._deliver_reply), tag

    def _deliver_reply(self, message: Message) -> bool:
        context = self._context
        if context.connection.is_overflowing(message.body):
            context.client.drops.count("slow subscriber", "a consumer of direct replies")
            return False
        key, properties = from_message(message, context.client.room_for_properties)
        self._unacked.last_tag += 1
        context.send(Method.BASIC_DELIVER, self._reply_tag, self._unacked.last_tag, False, message.exchange, key)
        context.send_content(properties, message.body)
        return True

    def _stop_replies(self) -> None:
        if self.replies is not None:
            self.replies.close()
        self.replies, self._reply_tag = None, b""


def _start_in(table: dict[str, Any], what: str) -> Start:
    value = table.get(STREAM_OFFSET, "next")
    if isinstance(value, datetime):
        return Start(StartAt.TIME, int(value.timestamp()) * 1_000_000)
    if isinstance(value, int) and not isinstance(value, bool):
        return at_offset(value)
    if isinstance(value, str) and (start := relative_start(value)) is not None:
        return start
    forms = "first, last, next, a number, a timestamp or an interval such as '10m'"
    raise Arguments(table, what).invalid(STREAM_OFFSET, f"expected {forms}, not {value!r:.100}")


def _with_offset(message: Message, offset: int, room: int) -> tuple[bytes, bytes]:
    """As `from_message`. An offset that the message brought from another stream gives way."""
    key, properties, room = message.key, message.properties, room - _ROOM_FOR_OFFSET
    is_as_published = message.format == AMQP and not message.amended and not message.origin
    if not is_as_published or len(key) > MAX_SHORT or not 0 < len(properties) <= room:
        key, properties = from_message(message, room)
    fields = split_properties(properties)
    table = fields.get(HEADERS, b"")
    if _OFFSET in table:
        table = join_table([header for header in split_table(table) if header[0] != _OFFSET])
    fields[HEADERS] = table + _OFFSET_NAME + encode_value(offset)
    return key, join_properties(fields)
