"""A destination on a STOMP broker. Only a receipt confirms a message."""

import asyncio
import re
from typing import Final

from adapters.link.contract import (
    Delivery,
    Destination,
    DestinationInfo,
    DestinationListener,
    HungUpOn,
    LinkError,
    Nack,
    NackReason,
    PoisonSuspected,
)
from adapters.link.specs import DestinationSpec
from adapters.stomp.codec import Frame
from adapters.stomp.destinations import DestinationType, Kind
from adapters.stomp.remote.artemis import ROUTING_TYPES, SETTLE_IT
from adapters.stomp.remote.connection import error_text
from adapters.stomp.remote.dialects import key_of
from adapters.stomp.remote.end import ReconnectState, StompEnd
from adapters.stomp.remote.rabbitmq import queue_exists
from adapters.transport.client import Broken
from broker.model.memory_cost import memory_cost

_RABBITMQ_FRAME: Final = 4 << 20  # its default limit
_RECHECK_SECONDS: Final = 300.0  # between checks that a queue at RabbitMQ still exists
_UNCHECKED: Final = "RabbitMQ confirms a STOMP message that reaches no queue; an amqp:// remote would notice"
_PROCESSING_ERROR: Final = "Processing error"  # all that RabbitMQ says of any crash in its STOMP plugin
_NO_CAUSE: Final = "Error sending message"

# STOMP has no error codes. These are the words of RabbitMQ, ActiveMQ and crossdock.
_find_too_large: Final = re.compile(
    r"larger than|too large|maximum (?:data|header|frame)|maximum number of headers|max(?:imum)? ?frame ?size", re.I
).search
_find_obstacle: Final = re.compile(
    r"access.refused|not authori[sz]ed|permission|not.found|no (?:exchange|queue)|does not exist|inequivalent|locked"
    r"|\bfull\b|usage manager|memory limit|resource|shut(?:ting)? ?down|stopp(?:ed|ing)|connection.forced",
    re.IGNORECASE,
).search
_NAMES: Final = re.compile(r"'[^']*'|(?:queue|topic)://\S*")  # a key could hold any of those words


class StompDestination(StompEnd, Destination):
    """Sends each message with a receipt, and works out from an ERROR whether a message was the cause."""

    _listener: DestinationListener

    def __init__(self, state: ReconnectState, spec: DestinationSpec) -> None:
        super().__init__(state, spec)
        self._unanswered: dict[str, int] = {}  # serials, by receipt
        self._varies = spec.address_varies
        self._last_cost = 0
        self._may_return = False
        self._prefix = ""
        self._routing: dict[str, str] = {}
        self._queue = ""  # at RabbitMQ, if it can be checked
        self._unchecked = 0  # receipts since the queue was last seen
        self._is_rechecking = False

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        await self.connect()
        self._may_return = self.state.has_topic_sources(self.dialect)
        self._prefix = self.dialect.prefix_for(self.destination, self.type)
        if self.dialect.is_artemis:
            await self._prepare_artemis()
        elif self.dialect.is_rabbitmq:
            await self._prepare_rabbitmq()
        self.opened(listener)
        return DestinationInfo(self.place, warning=self.warning)

    def send(self, deliveries: list[Delivery]) -> None:
        refused = []
        for delivery in deliveries:
            message, receipt = delivery.message, str(delivery.serial)
            address = self._prefix + delivery.address.decode(errors="replace")
            headers = self._routing | self.dialect.headers_of(message)
            if fault := self.dialect.fault_in(address, headers):
                refused.append(Nack(delivery.serial, NackReason.REFUSED, fault))
                continue
            headers["receipt"] = receipt
            self._last_cost = memory_cost(message)
            self._unanswered[receipt] = delivery.serial
            self.connection.send(address, headers, message.body)
            if self._may_return:
                self.state.echoes.sent(message.id, key_of(address), message)
        self.connection.flush()
        if refused:
            self._listener.answered([], refused)

    def read(self, frames: list[Frame]) -> None:
        taken: list[int] = []
        error = None
        for frame in frames:
            if frame.command == "ERROR":
                error = frame
                break
            if (receipt := frame.headers.get("receipt-id", "")) in self._unanswered:
                taken.append(self._unanswered.pop(receipt))
        if taken:
            self.state.processing_errors.discard(self.name)
            self._unchecked += len(taken)
            if self._queue and not self._is_rechecking:
                self._is_rechecking = True
                self.in_background(self._check_again())
        # Judged before the listener can send more, which cannot be the cause.
        verdict = None if error is None else self._judge(error)
        if taken or isinstance(verdict, Nack):
            self._listener.answered(taken, [verdict] if isinstance(verdict, Nack) else [])
        if verdict is not None:
            self.connection.fail(LinkError(verdict.text) if isinstance(verdict, Nack) else verdict)

    def progressed(self) -> None:
        if self.is_open:
            self._listener.progressed()

    def lost(self, error: LinkError) -> None:
        if isinstance(error, Broken) and self._unanswered:
            error = self._judge_hang_up(str(error))
        super().lost(error)

    async def _prepare_artemis(self) -> None:
        """Unless told otherwise, it takes a new name for a topic, and drops what is sent there."""
        if self.type is None and "::" not in self.destination:
            if self._varies:
                raise LinkError(f"at Artemis {self.destination!r} could name queues or topics; {SETTLE_IT}")
            await self.start_management()
            await self.find_type(is_source=False)
        if self.type is not None:
            self._routing = {"destination-type": ROUTING_TYPES[self.type]}
        elif "::" not in self.destination:  # it has subscribers, so a copy must not go back there
            self.type = DestinationType.TOPIC

    async def _prepare_rabbitmq(self) -> None:
        """It declares a `/queue/` at a connection's first message, and an `/amq/queue/` never."""
        if self.type is not DestinationType.TOPIC and not self._varies:
            self._queue = self.destination.rpartition("/")[2]
        if self.destination.startswith((Kind.EXCHANGE.value, Kind.EXISTING_QUEUE.value)):
            exists = await self.prepare(queue_exists(self.state, self._queue)) if self._queue else None
            if exists is None:
                self._queue, self.warning = "", _UNCHECKED
            elif not exists:
                raise LinkError(f"there is no queue {self._queue!r}, and RabbitMQ would drop what is sent to it")

    async def _check_again(self) -> None:
        """Or a queue that is deleted under the link would swallow messages for as long as the connection lasts."""
        while self._unchecked:
            await asyncio.sleep(_RECHECK_SECONDS)
            covered = self._unchecked
            try:
                exists = await queue_exists(self.state, self._queue)
            except LinkError:
                continue
            if exists is None:  # the login may not ask, now or later
                return
            if not exists:
                drops = self.state.local_site.drops
                drops.count("perhaps sent to a deleted queue", f"queue {self._queue!r}", self._unchecked)
                raise LinkError(f"the queue {self._queue!r} has been deleted")
            self._unchecked -= covered
        self._is_rechecking = False

    def _judge_hang_up(self, cause: str) -> LinkError:
        if len(self._unanswered) == 1 and self.dialect.is_rabbitmq and self._last_cost < _RABBITMQ_FRAME:
            return LinkError(f"{cause}; RabbitMQ also closes it when a queue is full")
        return HungUpOn(cause)

    def _judge(self, error: Frame) -> Nack | LinkError:
        """An ERROR need not name its frame, and then any that has no receipt may be the one."""
        text = error_text(error)
        cause, words = f"the broker says: {text}", _NAMES.sub("", text)
        if text.endswith(_NO_CAUSE):
            cause += "; Artemis names no cause, so check the permission `send` and the address's limits"
        serial = self._unanswered.get(error.headers.get("receipt-id", ""))
        if serial is None and len(self._unanswered) == 1:
            [serial] = self._unanswered.values()
        if _find_too_large(words):
            return PoisonSuspected(cause) if serial is None else Nack(serial, NackReason.REFUSED, f"too large: {cause}")
        # It also comes, rarely, when the channel behind the connection closes. A message's fault would come again.
        if text == _PROCESSING_ERROR and self.name not in self.state.processing_errors:
            self.state.processing_errors.add(self.name)
            return LinkError(cause)
        is_misnamed = "destination" in words and not self._varies
        return LinkError(cause) if is_misnamed or _find_obstacle(words) else PoisonSuspected(cause, serial)
