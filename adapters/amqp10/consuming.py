"""Links on which the client consumes, from a queue or a stream: credit, drain and settlement."""

import asyncio
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.context import AmqpLink, SessionContext
from adapters.amqp10.frames import SERIAL, AmqpError, ahead
from adapters.amqp10_format.convert import from_message
from adapters.amqp10_format.decode import field, number
from adapters.transport.text import bytes_text
from broker.api import (
    ACK_TIMEOUT_MS,
    UNLIMITED,
    CancelReason,
    ConsumeOptions,
    Entry,
    Outcome,
    StreamSubscription,
    Subscription,
)
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.stream_settings import Start, StartAt, StreamEntry

_DRAIN_SECONDS: Final = 0.02
# Messages may wait that this link will not get soon, such as those of another, single active consumer.
_DRAIN_TRIES: Final = 50
_MOST_UNWRITTEN: Final = 16 << 20
_OUTCOMES: Final = {
    0: None,
    frames.RECEIVED: None,
    frames.ACCEPTED: Outcome.ACCEPTED,
    frames.REJECTED: Outcome.REJECTED,
    frames.RELEASED: Outcome.RELEASED,
}
_CONDITIONS: Final = {
    CancelReason.QUEUE_DELETED: "resource-deleted",
    CancelReason.ACK_TIMEOUT: "precondition-failed",
    CancelReason.FAILED: "internal-error",
}


class ConsumerLink(AmqpLink):
    """A link on which the client receives, from a queue or a stream."""

    subscription: Subscription | StreamSubscription

    def __init__(self, context: SessionContext, handle: int, is_settled: bool, max_size: int) -> None:
        super().__init__(context, handle)
        self.default_outcome = Outcome.MODIFIED  # for a delivery that is settled without one
        self._queue = ""
        self._is_settled = is_settled
        self._max_size = max_size
        self._unwritten = 0
        self._sent_settled: list[int] = []
        self._too_large = 0
        self._is_draining = self._owes_flow = False
        self._tries = 0
        self._timer: asyncio.Handle | None = None

    def subscribe(self, queue: str, name: str, priority: int) -> None:
        options = ConsumeOptions(priority=priority, ack_timeout_ms=ACK_TIMEOUT_MS, tag=name)
        self._queue, self.subscription = queue, self.context.client.session.subscribe(queue, self, options)
        self.refresh()

    def read_stream(self, stream: str, name: str, sequence: int) -> None:
        streams, start = self.context.client.session.streams, Start(StartAt.SEQUENCE, sequence)
        self.subscription = StreamSubscription(streams, stream, self, ConsumeOptions(tag=name), start, "amqp10")
        self.subscription.reader.position = sequence  # or a drain could end before the reader has begun
        self.refresh()

    def deliver(self, entries: list[Entry]) -> None:
        for entry in entries:
            message = entry.message
            self._add(
                entry.serial, from_message(message, _route(message), entry.count, not entry.redelivered), message.body
            )
        self._write()

    def deliver_from_stream(self, entries: list[StreamEntry]) -> None:
        for entry in entries:
            annotations = _route(entry.message)
            annotations["x-stream-offset"] = entry.sequence - 1
            self._add(entry.sequence, from_message(entry.message, annotations), entry.message.body)
        self._write()

    def refresh(self) -> None:
        if not self.is_open:
            return
        subscription = self.subscription
        if room := self._room():
            subscription.set_credit(room)
            subscription.resume()
        else:  # it keeps its credit, since a stream's reader may have one more turn after a pause
            subscription.set_credit(min(subscription.credit, self.credit))
            subscription.pause()

    def take_flow(self, fields: list[Any]) -> None:
        in_flight = max(ahead(self.count, number(fields, 5, 0)), 0)
        if len(fields) > 6 and fields[6] is not None:
            self.credit = max(number(fields, 6) - in_flight, 0)
        self._is_draining, self._tries = field(fields, 8, bool, False), 0
        self._owes_flow = self._owes_flow or field(fields, 9, bool, False)
        self.refresh()
        if self._is_draining or self._owes_flow:
            self._follow_up_soon()

    def written(self, delivery_id: int, serial: int) -> None:
        self._unwritten -= 1
        if self._is_settled:
            self._sent_settled.append(serial)
        else:
            self.context.unsettled[delivery_id] = self, serial
        if self._is_settled or self._is_draining or self._owes_flow:
            self._follow_up_soon()

    def ended(self, why: CancelReason) -> None:
        self.detach(AmqpError(_CONDITIONS[why], why.value))

    def release(self) -> None:
        self.is_open = False
        if self._timer is not None:
            self._timer.cancel()
        self._settle_sent()
        self.context.forget(self)
        self.subscription.close()
        super().release()

    def _write(self) -> None:
        self.context.write()
        self.context.client.connection.flush_burst()
        self.refresh()

    def _has_more(self) -> bool:
        subscription = self.subscription
        if isinstance(subscription, StreamSubscription):
            return subscription.reader.position <= subscription.reader.stream.committed
        return self.context.client.session.inspect_queue(self._queue).messages > 0

    def _room(self) -> int:
        is_stuck = self.context.is_full or self._too_large or self.context.client.unwritten > _MOST_UNWRITTEN
        if self.credit and not self.context.is_full and is_stuck:  # nothing tells this link when another session moves
            self._follow_up_soon(_DRAIN_SECONDS * 10)
        # No more than the session's window at a time, or the other links would wait behind all of this one's credit.
        return 0 if is_stuck else min(self.credit, self.context.room, UNLIMITED - 1)

    def _add(self, serial: int, payload: bytes, body: bytes) -> None:
        if self._too_large or 0 < self._max_size < len(payload):
            self._too_large = self._too_large or len(payload)
            self._follow_up_soon()
            return
        self.count, self.credit = (self.count + 1) & SERIAL, max(self.credit - 1, 0)
        self._unwritten, self._tries = self._unwritten + 1, 0
        self.context.add(self, serial, payload, self._is_settled, body)

    def _settle_sent(self) -> None:
        if self._sent_settled:
            serials, self._sent_settled = self._sent_settled, []
            self.subscription.settle(serials)

    def _follow_up_soon(self, seconds: float = 0) -> None:
        """For what may not be done within a delivery. One call serves a whole batch."""
        if self._timer is None and self.is_open:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._follow_up)

    def _follow_up(self) -> None:
        self._timer = None
        self._settle_sent()
        if self._too_large:
            text = f"a message of {self._too_large} bytes is larger than the link's max-message-size"
            self.detach(AmqpError("link:message-size-exceeded", text))
            return
        try:
            is_waiting = self._is_draining and self.credit > 0 and self._has_more() and self._tries < _DRAIN_TRIES
        except Refused as error:
            self.detach(error)
            return
        if self._unwritten or not self.is_open:  # the count in a flow frame must not overtake transfers
            return
        if is_waiting:
            self._tries += not self.context.is_full
            self._follow_up_soon(_DRAIN_SECONDS)
        elif self._is_draining:
            self.count, self.credit = (self.count + self.credit) & SERIAL, 0
            self._is_draining = self._owes_flow = False
            self.send_flow(drain=True)
        if self._owes_flow:
            self._owes_flow = False
            self.send_flow(self._is_draining)
        self.refresh()


def _route(message: Message) -> dict[str, Any]:
    return {"x-exchange": message.exchange, "x-routing-key": bytes_text(message.key)}


def outcome_of(state: Any) -> Outcome | None:
    """None for a state that is not an outcome."""
    code, fields = frames.unpack(state)
    if code == frames.MODIFIED:
        if field(fields, 1, bool):  # undeliverable here
            return Outcome.REJECTED
        return Outcome.MODIFIED if field(fields, 0, bool) else Outcome.RELEASED
    if code not in _OUTCOMES:
        raise AmqpError("not-implemented", "transactions and other delivery states are not supported")
    return _OUTCOMES[code]
