"""What JetStream sends: answers, and a consumer's messages to pull requests and to a deliver subject's subscribers."""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from typing import Final, Protocol

from adapters.nats import codec, headers
from adapters.nats.codec import Publish, digits_of
from adapters.nats.convert import from_message
from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.consumer_config import SHORTEST_HEARTBEAT, stored_config
from adapters.nats.jetstream.wire_format import PullRequest, milliseconds, shown_name
from adapters.nats.subscriptions import Subscription, Subscriptions
from adapters.transport.connection import Connection
from adapters.transport.outbox import Sliced
from broker.api import BATCH, LARGE_BODY, NEVER, Acks, ConsumerGroup, GroupDelivery, Session
from broker.model.errors import Refused

# Past this, deliveries wait and the connection is not read. It is about 10,000 acknowledgements of publishes.
MAX_WAITING_BYTES: Final = 1 << 20
MAX_PULLS: Final = 10_000  # of one connection
# A client is asked to answer after half a window, and gets no more after a whole one. Each answer doubles it.
_FIRST_WINDOW: Final = 2 << 20
_LARGEST_WINDOW: Final = 32 << 20
_CARRIAGE_RETURN: Final = 13


class Receiver(Protocol):
    """A pull request or a push member, which ends with the subscriptions that it delivers to."""

    def lost(self, subscription: Subscription) -> None: ...


class ReplyWriter:
    """Sends answers and deliveries to one connection, in order, and only once the store has what they tell of."""

    def __init__(self, connection: Connection, session: Session, subscriptions: Subscriptions) -> None:
        self.session = session
        self.waiting_bytes = 0
        self.pulls = 0  # that are open
        self.receivers: dict[Subscription, dict[Receiver, None]] = {}
        self._connection = connection
        self.subscriptions = subscriptions
        self._gathered: list[bytes | Sliced] = []
        self._wakes: dict[Callable[[], None], None] = {}

    def answer(self, reply: bytes, body: bytes, headers: bytes = b"") -> None:
        """Only the connection that asked hears it, so a reply subject cannot be used to write anywhere."""
        for subscription in self.subscriptions.matching(reply) if reply else ():
            self.send(subscription, reply, b"", headers, body, True)

    def send(self, to: Subscription, subject: bytes, reply: bytes, headers: bytes, body: bytes, waits: bool) -> None:
        """`waits` for the commit of all that was done in this turn of the loop."""
        if len(body) >= LARGE_BODY:
            self._send_large(self.subscriptions.slice_for(to, subject, reply, headers, body), waits)
            return
        frame = self.subscriptions.encode_for(to, subject, reply, headers, body)
        if not (waits or self.waiting_bytes):
            self._connection.send(frame)
        elif frame:
            self._gather(frame, len(frame))
            self._connection.output_room.used += len(frame)

    def _send_large(self, message: Sliced | None, waits: bool) -> None:
        if message is not None and (waits or self.waiting_bytes):
            self._gather(message, message.size)
        elif message is not None:
            self._connection.send_sliced(message)

    def _gather(self, frame: bytes | Sliced, size: int) -> None:
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._seal)
        self._gathered.append(frame)
        self.waiting_bytes += size

    def has_room(self, wake: Callable[[], None], body: bytes = b"") -> bool:
        """If not, `wake` is called when that may have changed."""
        connection, bucket = self._connection, self.session.login.delivery
        room = connection.output_room
        if room.is_tight() and (wake in room.waiting or connection.must_wait_to_send(body, wake)):
            return False
        is_waiting = self.waiting_bytes > 0 and self.waiting_bytes > min(MAX_WAITING_BYTES, 4 * room.batch())
        if connection.is_overflowing() or connection.is_congested or is_waiting:
            self._wakes[wake] = None
            return False
        return bucket is None or bucket.share(wake) > 0

    @property
    def is_congested(self) -> bool:
        return self._connection.is_congested or self.waiting_bytes > MAX_WAITING_BYTES

    def spend(self, size: int) -> None:
        if (bucket := self.session.login.delivery) is not None:
            bucket.spend(1, size)

    def may_read(self, stream: str) -> bool:
        try:
            self.session.streams.open(stream)
        except Refused:
            return False
        return True

    def depend(self, subscription: Subscription, receiver: Receiver) -> None:
        self.receivers.setdefault(subscription, {})[receiver] = None

    def release(self, subscription: Subscription, receiver: Receiver) -> None:
        self.receivers.get(subscription, {}).pop(receiver, None)

    def wake(self) -> None:
        wakes, self._wakes = self._wakes, {}
        for wake in wakes:
            wake()

    def _seal(self) -> None:
        frames, self._gathered = self._gathered, []
        self.session.after_commit(partial(self._flush, frames))

    def _flush(self, frames: list[bytes | Sliced]) -> None:
        self.waiting_bytes -= self._connection.send_counted(frames)
        self.wake()


def status(text: str, *headers: tuple[bytes, object]) -> bytes:
    lines = [b"%b %b" % (codec.HEADER_VERSION, " ".join(text.split()).encode(errors="replace"))]
    lines += [b"%b: %b" % (name, value if isinstance(value, bytes) else str(value).encode()) for name, value in headers]
    return b"\r\n".join([*lines, b"", b""])


class DeliveryEncoder:
    """Encodes one consumer's deliveries and heartbeats."""

    def __init__(self, consumer: ConsumerGroup) -> None:
        self.consumer = consumer
        self.tokens = f"{shown_name(consumer.stream.name)}.{consumer.name}".encode()
        self.refresh()

    def refresh(self) -> None:
        settings = self.consumer.settings
        self.config = stored_config(settings.config)
        self._is_headers_only = self.config.headers_only
        # Without acknowledgements, a crash between the commit and the delivery would lose the message.
        self.waits = settings.is_durable and settings.acks is not Acks.NONE

    def encode(self, delivery: GroupDelivery) -> Publish:
        entry = delivery.entry
        out = from_message(entry.message)
        out.reply = b"$JS.ACK.%b.%b.%b.%b.%b000.%b" % (
            self.tokens, digits_of(delivery.count), digits_of(entry.sequence), digits_of(delivery.number),
            digits_of(entry.time_us), digits_of(delivery.lag),
        )  # fmt: skip
        # Clients would take a publisher's status line for the server's.
        if out.headers and out.headers[8] != _CARRIAGE_RETURN:
            out.headers = headers.without_status(out.headers)
        if self._is_headers_only:
            out.headers, out.body = headers.extend(out.headers, [(b"Nats-Msg-Size", b"%d" % len(out.body))]), b""
        return out

    def heartbeat(self, *more: tuple[bytes, object]) -> bytes:
        consumer = self.consumer
        last = (b"Nats-Last-Consumer", consumer.deliveries), (b"Nats-Last-Stream", consumer.position() - 1)
        return status("100 Idle Heartbeat", *last, *more)


def start_pull(encoder: DeliveryEncoder, replies: ReplyWriter, reply: bytes, body: bytes, now: int) -> None:
    """Raises ApiError for a request that cannot be read."""
    request = wire_format.read_request(b'{"batch":%b}' % body if body.strip().isdigit() else body, PullRequest)
    if objection := _objection(encoder, replies, request):
        replies.answer(reply, b"", status(objection))
    elif to := replies.subscriptions.matching(reply):
        encoder.consumer.join(Pull(encoder, replies, to, reply, request, now))


def _objection(encoder: DeliveryEncoder, replies: ReplyWriter, request: PullRequest) -> str:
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
        request: PullRequest,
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
        if not replies.has_room(self._consumer.wake, delivery.entry.message.body):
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
            if replies.has_room(self._consumer.wake, delivery.entry.message.body):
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
