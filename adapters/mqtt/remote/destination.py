"""What the links to an MQTT remote publish over their one connection, and what the answers mean."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import (
    Delivery,
    Destination,
    DestinationInfo,
    DestinationListener,
    EndLocation,
    LinkError,
    Nack,
    NackReason,
    PoisonSuspected,
    Pushback,
    SeveralSuspected,
)
from adapters.link.specs import DestinationSpec
from adapters.mqtt import codes
from adapters.mqtt.fields import shown, varint
from adapters.mqtt.remote.connection import HungUp, MqttClient, reason_text
from adapters.mqtt.remote.convert import properties_field
from adapters.mqtt.remote.descriptor import MqttEndOptions
from adapters.mqtt.topics import topic_field
from broker.model.message import Message

_IMPLEMENTATION_SPECIFIC: Final = 0x83  # RabbitMQ's answer for a full queue
_UNSPECIFIED: Final = (codes.FAILURE, _IMPLEMENTATION_SPECIFIC)
_SERVER_BUSY: Final = 0x89
_RATE_TOO_HIGH: Final = 0x96
_OVERLOADS: Final = (codes.QUOTA_EXCEEDED, codes.RECEIVE_MAXIMUM_EXCEEDED, _SERVER_BUSY, _RATE_TOO_HIGH)
_INVALID_PAYLOAD: Final = 0x99
_FAULTS_OF_THE_MESSAGE: Final = (codes.INVALID_TOPIC, codes.TOO_LARGE, _INVALID_PAYLOAD)
_SUSPICIOUS_ENDINGS: Final = (None, codes.MALFORMED, codes.PROTOCOL_ERROR, *_UNSPECIFIED, *_FAULTS_OF_THE_MESSAGE)
_MAX_IN_FLIGHT: Final = 16_384  # well below the number of packet ids
# A broker works in order, so the message that it hung up on is among the first that have no answer.
_SUSPECTS: Final = 16
_TURN_BYTES: Final = 256 << 10
_NO_RETAIN: Final = "the remote keeps no retained messages, so they go without the flag"


class Outbox:
    """Publishes for all destinations on one connection in turn, within the broker's window."""

    def __init__(self, connection: MqttClient, on_sent: Callable[[], None]) -> None:
        self.in_flight: dict[int, tuple[MqttDestination, Delivery]] = {}
        self.is_held = False  # nothing more is sent
        self.keeps_retain = bool(connection.connack("RetainAvailable", 1))
        self.connection = connection
        self._on_sent = on_sent
        self._loop = asyncio.get_running_loop()
        self.senders: deque[MqttDestination] = deque()
        self._window = min(connection.connack("ReceiveMaximum", _MAX_IN_FLIGHT), _MAX_IN_FLIGHT)
        self._max_packet = connection.connack("MaximumPacketSize", codes.MAX_VARINT)
        self._is_exclusive = False
        self._is_pump_due = False
        self._progressed_at = 0.0

    def pump_soon(self) -> None:
        if not self._is_pump_due:
            self._is_pump_due = True
            self._loop.call_soon(self._pump)

    def take_acks(self, acks: list[tuple[int, int]]) -> None:
        self._progressed_at = self._loop.time()
        for packet_id, code in acks:
            flight = self.in_flight.pop(packet_id, None)
            if flight is None:
                continue
            sender, delivery = flight
            sender.in_flight -= 1
            if code:
                self._judge(sender, delivery, code)
            else:
                sender.taken.append(delivery.serial)
        self._answer()
        self.pump_soon()

    def progressed(self) -> None:
        self._progressed_at = self._loop.time()
        for sender in list(self.senders):
            sender.listener.progressed()

    def check_answers(self) -> None:
        """A broker that answers pings but not publishes would keep its window shut for good."""
        patience = self.connection.patience
        if self.in_flight and self._loop.time() - self._progressed_at > patience:
            self.connection.fail(LinkError(f"no answer for {patience:g} s"))

    def fail(self, error: LinkError) -> None:
        flights, self.in_flight = list(self.in_flight.values()), {}
        if isinstance(error, HungUp) and error.code in _OVERLOADS:
            for sender in self.senders:
                sender.was_too_fast()
        elif isinstance(error, HungUp) and error.code in _SUSPICIOUS_ENDINGS:
            if len(flights) == 1:
                sender, delivery = flights[0]
                if error.code in _FAULTS_OF_THE_MESSAGE:
                    self._judge(sender, delivery, error.code)
                else:
                    sender.error = sender.error or PoisonSuspected(str(error), delivery.serial)
            else:
                for sender, count in Counter(sender for sender, _ in flights[:_SUSPECTS]).items():
                    sender.error = sender.error or SeveralSuspected(str(error), count)
        for sender in self.senders:
            sender.error, sender.in_flight = sender.error or LinkError(str(error)), 0
        self._answer()

    def _pump(self) -> None:
        self._is_pump_due = False
        connection, senders = self.connection, self.senders
        if connection.error is not None or self.is_held or not connection.is_writable:
            return
        if not self.in_flight:
            self._is_exclusive, self._progressed_at = False, self._loop.time()
        for _ in range(len(senders)):
            sender = senders[0]
            if len(self.in_flight) >= self._window or self._is_exclusive:
                break
            if sender.is_alone and sender.waiting and self.in_flight:
                break  # it keeps its turn, so the others run dry
            senders.rotate(-1)
            self._publish(sender)
            if connection.error is not None:
                return
        connection.flush()
        self._answer()
        self._on_sent()

    def _publish(self, sender: "MqttDestination") -> None:
        connection, waiting, in_flight, qos = self.connection, sender.waiting, self.in_flight, sender.qos
        budget = _TURN_BYTES
        while waiting and len(in_flight) < self._window and sender.error is None:
            if budget <= 0:
                self.pump_soon()
                return
            delivery = waiting.popleft()
            message = delivery.message
            topic = topic_field(message.key)
            properties = properties_field(message) if connection.is_v5 else b""
            size = len(topic) + 2 * qos + len(properties) + len(message.body)
            budget -= size
            if size + 5 > self._max_packet and (whole := size + 1 + len(varint(size))) > self._max_packet:
                reason = f"too large: a packet of {whole} bytes, where {self._max_packet} are allowed"
                sender.nacks.append(Nack(delivery.serial, NackReason.REFUSED, reason))
                continue
            packet_id = connection.publish(topic[2:], message.body, qos, self._is_retained(message), properties)
            if not qos:
                sender.taken.append(delivery.serial)
            elif packet_id in in_flight:
                connection.fail(LinkError("a message got no answer while all other packet ids were used"))
                return
            else:
                in_flight[packet_id] = sender, delivery
                sender.in_flight += 1
                self._is_exclusive = sender.is_alone

    def _is_retained(self, message: Message) -> bool:
        return message.retain and self.keeps_retain

    def _judge(self, sender: "MqttDestination", delivery: Delivery, code: int) -> None:
        topic = topic_field(delivery.message.key)[2:]
        if code == codes.NO_MATCHING_SUBSCRIBERS and not self._is_retained(delivery.message):
            reason = f"unroutable: nobody at the remote subscribes to {shown(topic)}"
            if sender.waits_for_route:
                sender.error = LinkError(reason)
            else:
                sender.nacks.append(Nack(delivery.serial, NackReason.UNROUTABLE, reason))
            return
        if code < codes.FAILURE:
            sender.taken.append(delivery.serial)
            return
        reason = f"the remote refused a message to {shown(topic)}: {reason_text(code)}"
        # Brokers keep the topics under `$` to themselves, so no grant will come.
        if code in _FAULTS_OF_THE_MESSAGE or (code == codes.NOT_AUTHORIZED and topic.startswith(b"$")):
            sender.nacks.append(Nack(delivery.serial, NackReason.REFUSED, reason))
            return
        if code in _OVERLOADS or code == _IMPLEMENTATION_SPECIFIC:
            sender.was_too_fast()
        if sender.error is None:
            sender.error = PoisonSuspected(reason, delivery.serial) if code in _UNSPECIFIED else LinkError(reason)

    def _answer(self) -> None:
        for sender in list(self.senders):
            taken, nacks = sender.taken, sender.nacks
            if taken or nacks:
                sender.taken, sender.nacks = [], []
                sender.listener.answered(taken, nacks)
            if sender.error is not None and not sender.in_flight and sender in self.senders:
                sender.close()
                sender.listener.failed(sender.error)


class MqttDestination(Destination):
    """One link's destination. The outbox takes its waiting messages, and fills in their answers."""

    listener: DestinationListener
    _outbox: Outbox | None = None  # while it is open

    def __init__(self, connect: Callable[[], Awaitable[Outbox]], spec: DestinationSpec, place: EndLocation) -> None:
        self.qos = MqttEndOptions.of(spec).qos
        self.waits_for_route = spec.waits_for_route
        self.waiting: deque[Delivery] = deque()
        self.in_flight = 0
        self.is_alone = False  # what waits must have the connection to itself
        self.taken: list[int] = []
        self.nacks: list[Nack] = []
        self.error: LinkError | None = None  # it sends no more, and fails once all that is in flight has an answer
        self._place = place
        self._connect = connect

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        outbox = await self._connect()
        if self.qos and not outbox.connection.connack("MaximumQoS", 1):
            raise LinkError("the remote takes only QoS 0, which confirms nothing; `qos: 0` accepts that")
        self.listener, self._outbox = listener, outbox
        outbox.senders.append(self)
        info = DestinationInfo(self._place, warning=outbox.connection.warning if outbox.keeps_retain else _NO_RETAIN)
        if not self.qos:  # nothing is ever refused, or in flight
            return info
        at_once = 1 if self.waits_for_route else None
        return replace(info, at_once=at_once, has_quota=True, send_alone=partial(self.send, is_alone=True))

    def send(self, deliveries: list[Delivery], is_alone: bool = False) -> None:
        if self._outbox is not None:
            self.is_alone = is_alone
            self.waiting.extend(deliveries)
            self._outbox.pump_soon()

    def was_too_fast(self) -> None:
        if self.qos and self._outbox is not None:
            self.listener.pushed_back(Pushback.TOO_FAST)

    def close(self) -> None:
        if self._outbox is not None:
            self._outbox.senders.remove(self)
            self._outbox.pump_soon()
            self._outbox = None
            self.waiting.clear()
