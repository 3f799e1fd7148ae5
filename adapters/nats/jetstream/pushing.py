"""The subscribers to a push consumer's deliver subject, with their heartbeats and flow control."""

import secrets
from typing import Final

from adapters.nats.jetstream.delivering import Form
from adapters.nats.jetstream.replies import Outbox, status
from adapters.nats.jetstream.wire_format import milliseconds
from adapters.nats.subscriptions import Subscription
from broker.api import BATCH, NEVER, GroupDelivery

# A client is asked to answer after half a window, and gets no more after a whole one. Each answer doubles it.
_FIRST_WINDOW: Final = 2 << 20
_LARGEST_WINDOW: Final = 32 << 20


class Push:
    """One member of a deliver group, or else all subscribers, each of which gets a copy."""

    def __init__(self, form: Form, now: int) -> None:
        self.question = b""  # the subject on which flow control awaits its answer
        self._form = form
        self._consumer = form.consumer
        self._subject = form.config.deliver_subject.encode()
        self._to: list[tuple[Subscription, Outbox]] = []
        self._beat_ms = milliseconds(form.config.idle_heartbeat) or NEVER
        self._spoke_at = now
        self._window = _FIRST_WINDOW
        self._unanswered_bytes = self._asked_at_bytes = 0

    def add(self, subscription: Subscription, outbox: Outbox) -> None:
        self._to = [*self._to, (subscription, outbox)]
        outbox.depend(subscription, self)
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
        for subscription, outbox in self._to:
            if not outbox.may_read(self._consumer.stream.name):
                self.lost(subscription)
        wake = self._consumer.wake
        return BATCH if not self._is_stalled() and any(outbox.has_room(wake) for _, outbox in self._to) else 0

    def take(self, delivery: GroupDelivery) -> bool:
        if self._is_stalled():
            return False
        form, out, passed_over = self._form, None, 0
        for subscription, outbox in self._to:
            if outbox.has_room(self._consumer.wake):
                out = out or form.encode(delivery)
                outbox.send(subscription, out.subject, out.reply, out.headers, out.body, form.waits)
                outbox.spend(len(out.body))
            else:
                passed_over += 1
        if out is None:
            return False
        if passed_over:
            self._consumer.count_drop("slow subscriber", passed_over)
        self._spoke_at = delivery.now
        if form.config.flow_control:
            self._unanswered_bytes += len(out.subject) + len(out.reply) + len(out.headers) + len(out.body)
            if not self.question and self._unanswered_bytes > self._window // 2:
                self.question = b"$JS.FC.%b.%b" % (form.tokens, secrets.token_hex(4).encode())
                self._asked_at_bytes = self._unanswered_bytes
                self._tell(status("100 FlowControl Request"), self.question)
        return True

    def caught_up(self) -> None:
        """It waits for more."""

    def pass_time(self, now: int) -> int:
        if now >= self._spoke_at + self._beat_ms:
            self._spoke_at = now
            stalled = [(b"Nats-Consumer-Stalled", self.question)] if self.question else []
            if not all(outbox.is_congested for _, outbox in self._to):
                self._tell(self._form.heartbeat(*stalled))
        return self._spoke_at + self._beat_ms

    def ended(self) -> None:
        """Subscribers learn of it by the heartbeats that they miss."""
        for subscription, _ in self._to:
            self.lost(subscription)

    def lost(self, subscription: Subscription) -> None:
        for other, outbox in self._to:
            if other is subscription:
                outbox.release(subscription, self)
                self._to = [each for each in self._to if each[0] is not subscription]
                if not self._to:
                    self._consumer.leave(self)

    def _is_stalled(self) -> bool:
        return bool(self.question) and self._unanswered_bytes > self._window

    def _tell(self, headers: bytes, reply: bytes = b"") -> None:
        for subscription, outbox in self._to:
            outbox.send(subscription, self._subject, reply, headers, b"", False)
