"""A pull request: a member of its consumer until it is filled or expires."""

from typing import Final

from msgspec import Struct

from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.consumer_config import SHORTEST_HEARTBEAT
from adapters.nats.jetstream.delivering import Form
from adapters.nats.jetstream.errors import ApiError
from adapters.nats.jetstream.replies import Outbox, status
from adapters.nats.jetstream.wire_format import Count, Nanoseconds, milliseconds
from adapters.nats.subscriptions import Subscription
from broker.api import NEVER, GroupDelivery

MAX_PULLS: Final = 10_000  # of one connection


class _Request(Struct):
    batch: Count = 1
    max_bytes: Count = 0
    expires: Nanoseconds = 0
    idle_heartbeat: Nanoseconds = 0
    no_wait: bool = False


def start_pull(form: Form, outbox: Outbox, to: list[Subscription], reply: bytes, body: bytes, now: int) -> None:
    try:
        body = b'{"batch":%b}' % body if body.strip().isdigit() else body
        request = wire_format.read_request(body, _Request)
    except ApiError as error:
        outbox.answer(reply, b"", status(f"400 Bad Request - {error.description}"))
        return
    if objection := _objection(form, outbox, request):
        outbox.answer(reply, b"", status(objection))
    elif to:
        form.consumer.join(Pull(form, outbox, to, reply, request, now))


def _objection(form: Form, outbox: Outbox, request: _Request) -> str:
    config = form.config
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
    if len(form.consumer.members) >= config.max_waiting or outbox.pulls >= MAX_PULLS:
        return "409 Exceeded MaxWaiting"
    return ""


class Pull:
    def __init__(
        self, form: Form, outbox: Outbox, to: list[Subscription], reply: bytes, request: _Request, now: int
    ) -> None:
        self._form = form
        self._consumer = form.consumer
        self._outbox = outbox
        self._to = to
        self._reply = reply
        self._request = request
        self._left = request.batch or 1
        self._bytes_left = request.max_bytes
        self._has_taken = self._is_over = False
        self._expires_at = now + milliseconds(request.expires) if request.expires else NEVER
        self._beat_ms = milliseconds(request.idle_heartbeat) or NEVER
        self._spoke_at = now
        outbox.pulls += 1
        for subscription in to:
            outbox.depend(subscription, self)

    def room(self) -> int:
        if not self._outbox.may_read(self._consumer.stream.name):
            self._end(status("403 Permissions Violation"))
            return 0
        return self._left if self._outbox.has_room(self._consumer.wake) else 0

    def take(self, delivery: GroupDelivery) -> bool:
        outbox = self._outbox
        if not outbox.has_room(self._consumer.wake):
            return False
        out = self._form.encode(delivery)
        if self._request.max_bytes:
            size = len(out.subject) + len(out.reply) + len(out.headers) + len(out.body)
            if size > self._bytes_left:
                self._end_unfilled("409 Message Size Exceeds MaxBytes")
                return False
            self._bytes_left -= size
        self._left -= 1
        self._has_taken, self._spoke_at = True, delivery.now
        for subscription in self._to:
            outbox.send(subscription, out.subject, out.reply, out.headers, out.body, self._form.waits)
        outbox.spend(len(out.body))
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
        if now >= self._spoke_at + self._beat_ms:
            self._spoke_at = now
            if not self._outbox.is_congested:
                self._tell(self._form.heartbeat())
        return min(self._expires_at, self._spoke_at + self._beat_ms)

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
        self._outbox.pulls -= 1
        self._consumer.leave(self)
        for subscription in self._to:
            self._outbox.release(subscription, self)
        if last_words:
            self._tell(last_words)

    def _tell(self, headers: bytes) -> None:
        for subscription in self._to:
            self._outbox.send(subscription, self._reply, b"", headers, b"", False)
