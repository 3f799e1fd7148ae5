"""Delivering a consumer's messages, to pull requests and to the subscribers of a deliver subject."""

import secrets
from typing import Final

from msgspec import Struct

from adapters.nats import headers
from adapters.nats.codec import Publish
from adapters.nats.convert import from_message
from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.consumer_config import SHORTEST_HEARTBEAT, stored_config
from adapters.nats.jetstream.replies import ReplyWriter, status
from adapters.nats.jetstream.wire_format import Count, Nanoseconds, milliseconds, shown_name
from adapters.nats.subscriptions import Subscription
from broker.api import BATCH, NEVER, Acks, ConsumerGroup, GroupDelivery

MAX_PULLS: Final = 10_000  # of one connection
# A client is asked to answer after half a window, and gets no more after a whole one. Each answer doubles it.
_FIRST_WINDOW: Final = 2 << 20
_LARGEST_WINDOW: Final = 32 << 20
_CARRIAGE_RETURN: Final = 13


class DeliveryEncoder:
    """Encodes one consumer's deliveries and heartbeats."""

    def __init__(self, consumer: ConsumerGroup) -> None:
        self.consumer = consumer
        self.tokens = f"{shown_name(consumer.stream.name)}.{consumer.name}".encode()
        self.refresh()

    def refresh(self) -> None:
        settings = self.consumer.settings
        self.config = stored_config(settings.config)
        # Without acknowledgements, a crash between the commit and the delivery would lose the message.
        self.waits = settings.is_durable and settings.acks is not Acks.NONE

    def encode(self, delivery: GroupDelivery) -> Publish:
        entry = delivery.entry
        out = from_message(entry.message)
        out.reply = b"$JS.ACK.%b.%d.%d.%d.%d000.%d" % (
            self.tokens, delivery.count, entry.sequence, delivery.number, entry.time_us, delivery.lag,
        )  # fmt: skip
        # Clients would take a publisher's status line for the server's.
        if out.headers and out.headers[8] != _CARRIAGE_RETURN:
            out.headers = headers.without_status(out.headers)
        if self.config.headers_only:
            out.headers, out.body = headers.extend(out.headers, [(b"Nats-Msg-Size", b"%d" % len(out.body))]), b""
        return out

    def heartbeat(self, *more: tuple[bytes, object]) -> bytes:
        consumer = self.consumer
        last = (b"Nats-Last-Consumer", consumer.deliveries), (b"Nats-Last-Stream", consumer.cursor.position - 1)
        return status("100 Idle Heartbeat", *last, *more)


class _Request(Struct):
    batch: Count = 1
    max_bytes: Count = 0
    expires: Nanoseconds = 0
    idle_heartbeat: Nanoseconds = 0
    no_wait: bool = False


def start_pull(encoder: DeliveryEncoder, replies: ReplyWriter, reply: bytes, body: bytes, now: int) -> None:
    """Raises ApiError for a request that cannot be read."""
    request = wire_format.read_request(b'{"batch":%b}' % body if body.strip().isdigit() else body, _Request)
    if objection := _objection(encoder, replies, request):
        replies.answer(reply, b"", status(objection))
    elif to := replies.subscriptions.matching(reply):
        encoder.consumer.join(Pull(encoder, replies, to, reply, request, now))


def _objection(encoder: DeliveryEncoder, replies: ReplyWriter, request: _Request) -> str:
    config = encoder.config
    if config.deliver_subject:
        return "409 Consumer is push based"
    if request.idle_heartbeat * 2 > request.expires:
        return "400 Bad Request - heartbeat value too large"
    if 0 < request.idle_heartbeat < SHORTEST_HEARTBEAT:
        return "400 Bad Request - idle_heartbeat needs to be >= 100ms"
    if 0 < config.max_batch < request.batch:
        return f"409 Exceeded MaxRequestBatch of {config.max_batch}"
    if 0 < config.max_expires < request.expires:
        return f"409 Exceeded MaxRequestExpires of {config.max_expires / wire_format.SECOND:g}s"
    if 0 < config.max_bytes < request.max_bytes:
        return f"409 Exceeded MaxRequestMaxBytes of {config.max_bytes}"
    if len(encoder.consumer.members) >= config.max_waiting or replies.pulls >= MAX_PULLS:
        return "409 Exceeded MaxWaiting"
    return ""


class Pull:
    """A pull request: a member of its consumer until it is filled or expires."""

    def __init__(
        self,
        encoder: DeliveryEncoder,
        replies: ReplyWriter,
        to: list[Subscription],
        reply: bytes,
        request: _Request,
        now: int,
    ) -> None:
        self._encoder = encoder
        self._consumer = encoder.consumer
        self._replies = replies
        self._to = to
        self._reply = reply
        self._request = request
        self._left = request.batch or 1
        self._bytes_left = request.max_bytes
        self._has_taken = self._is_over = False
        self._expires_at = now + milliseconds(request.expires) if request.expires else NEVER
        self._heartbeat_ms = milliseconds(request.idle_heartbeat) or NEVER
        self._spoke_at = now
        replies.pulls += 1
        for subscription in to:
            replies.depend(subscription, self)

    def room(self) -> int:
        if not self._replies.may_read(self._consumer.stream.name):
            self._end(status("403 Permissions Violation"))
            return 0
        return self._left if self._replies.has_room(self._consumer.wake) else 0

    def take(self, delivery: GroupDelivery) -> bool:
        replies = self._replies
        if not replies.has_room(self._consumer.wake):
            return False
        out = self._encoder.encode(delivery)
        if self._request.max_bytes:
            size = len(out.subject) + len(out.reply) + len(out.headers) + len(out.body)
            if size > self._bytes_left:
                self._end_unfilled("409 Message Size Exceeds MaxBytes")
                return False
            self._bytes_left -= size
        self._left -= 1
        self._has_taken, self._spoke_at = True, delivery.now
        for subscription in self._to:
            replies.send(subscription, out.subject, out.reply, out.headers, out.body, self._encoder.waits)
        replies.spend(len(out.body))
        if self._request.max_bytes and not self._bytes_left:
            self._end_unfilled("409 Message Size Exceeds MaxBytes") if self._left else self._end(b"")
        elif not self._left:
            self._end_unfilled("409 Batch Completed") if self._bytes_left else self._end(b"")
        return True

    def caught_up(self) -> None:
        if self._request.no_wait and self._has_taken:
            self._end_unfilled("408 Request Timeout")
        elif self._request.no_wait and not self._request.expires:
            self._end(status("404 No Messages"))

    def pass_time(self, now: int) -> int:
        if now >= self._expires_at:
            self._end_unfilled("408 Request Timeout")
            return NEVER
        if now >= self._spoke_at + self._heartbeat_ms:
            self._spoke_at = now
            if not self._replies.is_congested:
                self._tell(self._encoder.heartbeat())
        return min(self._expires_at, self._spoke_at + self._heartbeat_ms)

    def ended(self) -> None:
        self._end(status("409 Consumer Deleted"))

    def lost(self, subscription: Subscription) -> None:
        self._to = [other for other in self._to if other is not subscription]
        if not self._to:
            self._end(b"")

    def _end_unfilled(self, text: str) -> None:
        self._end(status(text, (b"Nats-Pending-Messages", self._left), (b"Nats-Pending-Bytes", self._bytes_left)))

    def _end(self, last_words: bytes) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._replies.pulls -= 1
        self._consumer.leave(self)
        for subscription in self._to:
            self._replies.release(subscription, self)
        if last_words:
            self._tell(last_words)

    def _tell(self, headers: bytes) -> None:
        for subscription in self._to:
            self._replies.send(subscription, self._reply, b"", headers, b"", False)


class Push:
    """A push consumer's subscribers, with their heartbeats and flow control.

    It is one member of a deliver group, or else all subscribers, each of which gets a copy.
    """

    def __init__(self, encoder: DeliveryEncoder, now: int) -> None:
        self.question = b""  # the subject on which flow control awaits its answer
        self._encoder = encoder
        self._consumer = encoder.consumer
        self._subject = encoder.config.deliver_subject.encode()
        self._to: list[tuple[Subscription, ReplyWriter]] = []
        self._heartbeat_ms = milliseconds(encoder.config.idle_heartbeat) or NEVER
        self._spoke_at = now
        self._window = _FIRST_WINDOW
        self._unanswered_bytes = self._asked_at_bytes = 0

    def add(self, subscription: Subscription, replies: ReplyWriter) -> None:
        self._to = [*self._to, (subscription, replies)]
        replies.depend(subscription, self)
        if len(self._to) == 1:
            self._consumer.join(self)
        else:
            self.answered()  # the question may have gone to a connection that is dead

    def answered(self) -> None:
        if self.question:
            self._unanswered_bytes -= self._asked_at_bytes
            self.question, self._window = b"", min(2 * self._window, _LARGEST_WINDOW)
        self._consumer.wake()

    def room(self) -> int:
        for subscription, replies in self._to:
            if not replies.may_read(self._consumer.stream.name):
                self.lost(subscription)
        wake = self._consumer.wake
        return BATCH if not self._is_stalled() and any(replies.has_room(wake) for _, replies in self._to) else 0

    def take(self, delivery: GroupDelivery) -> bool:
        if self._is_stalled():
            return False
        encoder, out, passed_over = self._encoder, None, 0
        for subscription, replies in self._to:
            if replies.has_room(self._consumer.wake):
                out = out or encoder.encode(delivery)
                replies.send(subscription, out.subject, out.reply, out.headers, out.body, encoder.waits)
                replies.spend(len(out.body))
            else:
                passed_over += 1
        if out is None:
            return False
        if passed_over:
            self._consumer.count_drop("slow subscriber", passed_over)
        self._spoke_at = delivery.now
        if encoder.config.flow_control:
            self._unanswered_bytes += len(out.subject) + len(out.reply) + len(out.headers) + len(out.body)
            if not self.question and self._unanswered_bytes > self._window // 2:
                self.question = b"$JS.FC.%b.%b" % (encoder.tokens, secrets.token_hex(4).encode())
                self._asked_at_bytes = self._unanswered_bytes
                self._tell(status("100 FlowControl Request"), self.question)
        return True

    def caught_up(self) -> None:
        """It waits for more."""

    def pass_time(self, now: int) -> int:
        if now >= self._spoke_at + self._heartbeat_ms:
            self._spoke_at = now
            stalled = [(b"Nats-Consumer-Stalled", self.question)] if self.question else []
            if not all(replies.is_congested for _, replies in self._to):
                self._tell(self._encoder.heartbeat(*stalled))
        return self._spoke_at + self._heartbeat_ms

    def ended(self) -> None:
        """Subscribers learn of it by the heartbeats that they miss."""
        for subscription, _ in self._to:
            self.lost(subscription)

    def lost(self, subscription: Subscription) -> None:
        for other, replies in self._to:
            if other is subscription:
                replies.release(subscription, self)
                self._to = [each for each in self._to if each[0] is not subscription]
                if not self._to:
                    self._consumer.leave(self)

    def _is_stalled(self) -> bool:
        return bool(self.question) and self._unanswered_bytes > self._window

    def _tell(self, headers: bytes, reply: bytes = b"") -> None:
        for subscription, replies in self._to:
            replies.send(subscription, self._subject, reply, headers, b"", False)
