"""A link on which the client publishes: transfers, credit and outcomes."""

from functools import partial
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.context import AmqpLink, SessionContext
from adapters.amqp10.frames import SERIAL, AmqpError, ahead, encode_error
from adapters.amqp10_format.convert import parse_address, read_message
from adapters.amqp10_format.decode import Malformed, field, number
from adapters.amqp10_format.encode import TRUE, composite, uint
from adapters.amqp10_format.sections import MAX_METADATA
from broker.api import PublishResult
from broker.model.errors import Refused
from broker.model.memory_cost import memory_cost
from broker.model.message import Message

_CREDIT: Final = 1024
_ACCEPTED: Final = composite(frames.ACCEPTED)
_RELEASED: Final = composite(frames.RELEASED)
_FULL: Final = "a queue on the message's way is full"


class PublisherLink(AmqpLink):
    """A link on which the client sends."""

    def __init__(self, context: SessionContext, handle: int, place: tuple[str, bytes] | None, count: int) -> None:
        """Without a place, each message names its own."""
        super().__init__(context, handle)
        self.count = count
        self.max_size = context.client.session.max_message_size + MAX_METADATA
        self._place = place
        self._session = context.client.session
        self._delivery = -1  # the one under way
        self._is_settled = False
        self._partial = bytearray()
        self._postponed = 0
        self._uncommitted = 0
        self._finished = 0  # since the last wait for a commit
        self._outcomes: list[tuple[int, int, bytes]] = []  # runs of delivery ids, each with its state

    def take_flow(self, fields: list[Any]) -> None:
        used = ahead(number(fields, 5, self.count), self.count)
        if used > 0 and self._delivery < 0:  # the client gave credit back
            self.count, self.credit = (self.count + used) & SERIAL, max(self.credit - used, 0)
            self.refresh()
        if field(fields, 9, bool):
            self.send_flow()

    def refresh(self) -> None:
        outstanding = self.credit + self._uncommitted
        if self.is_open and outstanding <= _CREDIT // 2 and not self.context.client.backpressure.blocked:
            self.credit = _CREDIT - self._uncommitted
            self.send_flow()

    def take_transfer(self, fields: list[Any], payload: bytes) -> None:
        if self._delivery < 0:
            self._begin(fields)
        elif number(fields, 1, self._delivery) != self._delivery:  # or two messages would be accepted as one
            raise AmqpError("invalid-field", f"another delivery began before delivery {self._delivery} was complete")
        self._is_settled = self._is_settled or field(fields, 4, bool, False)
        if field(fields, 9, bool):  # aborted
            self._finish()
            self._finished += 1
            return
        if len(self._partial) + len(payload) > self.max_size:
            limit = self._session.max_message_size
            raise AmqpError("link:message-size-exceeded", f"a message is larger than the limit of {limit} bytes")
        more = field(fields, 5, bool)
        if more or self._partial:
            self.context.client.hold(len(payload))
            self._partial += payload
            if more:
                return
            payload = bytes(self._partial)
        delivery = -1 if self._is_settled else self._delivery
        self._finish()
        try:
            message, to = read_message(payload, "", b"", self._session.identity.user)
            message.exchange, message.key = self._place or place_of(to, "the message's `to`")
        except (AmqpError, Malformed, Refused) as error:
            self._refuse(delivery, error)
            return
        connection = self.context.client.connection
        if connection.must_postpone and connection.must_wait(partial(self._session.obstacle, message)):
            self._postponed += 1
            connection.postpone(partial(self._publish_postponed, delivery, message), memory_cost(message))
        else:
            self._publish(delivery, message)

    def settle_after_commit(self) -> None:
        """For all that was published since the last call."""
        if self._finished:
            outcomes, finished, self._outcomes, self._finished = self._outcomes, self._finished, [], 0
            self._session.after_commit(partial(self._committed, outcomes, finished))

    def release(self) -> None:
        self._finish()
        super().release()

    def _begin(self, fields: list[Any]) -> None:
        if self.credit <= 0:
            raise AmqpError("link:transfer-limit-exceeded", "a transfer came without link credit")
        if number(fields, 3, 0):
            raise AmqpError("not-implemented", "only message format 0 is supported")
        if field(fields, 8, bool) or (len(fields) > 7 and frames.unpack(fields[7])[0] > frames.MODIFIED):
            raise AmqpError("not-implemented", "transactions and resumed deliveries are not supported")
        self._delivery, self._is_settled = number(fields, 1), False
        self.count, self.credit = (self.count + 1) & SERIAL, self.credit - 1
        self._uncommitted += 1

    def _finish(self) -> None:
        self._delivery = -1
        if self._partial:
            self.context.client.hold(-len(self._partial))
            self._partial = bytearray()

    def _publish(self, delivery: int, message: Message) -> None:
        try:
            outcome = self._session.publish(message)
        except Refused as error:
            self._refuse(delivery, error)
        else:
            state = _RELEASED if outcome is PublishResult.UNROUTABLE else _ACCEPTED
            if outcome is PublishResult.REFUSED:
                cause = AmqpError("resource-limit-exceeded", self._session.why_refused(_FULL))
                state = composite(frames.REJECTED, encode_error(cause))
            self._add_outcome(delivery, state)

    def _publish_postponed(self, delivery: int, message: Message) -> None:
        self._postponed -= 1
        if self._session.is_closed:
            self.context.client.connection.count_abandoned()
            return
        self._publish(delivery, message)
        if not self._postponed:
            self.settle_after_commit()

    def _refuse(self, delivery: int, error: Exception) -> None:
        if delivery < 0:  # no outcome can tell the client
            self.detach(error)
        else:
            self._add_outcome(delivery, composite(frames.REJECTED, encode_error(error)))

    def _add_outcome(self, delivery: int, state: bytes) -> None:
        self._finished += 1
        outcomes = self._outcomes
        if delivery < 0:
            return
        if outcomes and outcomes[-1][1] == delivery - 1 and outcomes[-1][2] is state:
            outcomes[-1] = (outcomes[-1][0], delivery, state)
        else:
            outcomes.append((delivery, delivery, state))

    def _committed(self, outcomes: list[tuple[int, int, bytes]], finished: int) -> None:
        for first, last, state in outcomes:
            self.context.send(frames.DISPOSITION, TRUE, uint(first), uint(last), TRUE, state)
        self._uncommitted -= finished
        self.refresh()


def place_of(address: str, what: str) -> tuple[str, bytes]:
    if address == "/management":
        raise AmqpError("not-implemented", "there is no management node; declare in the route file or over HTTP")
    place = parse_address(address)
    if place is None:
        raise AmqpError("invalid-field", f"{what} must be /queues/NAME or /exchanges/NAME/KEY, not {address[:100]!r}")
    return place
