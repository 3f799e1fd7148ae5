"""What one connection publishes, and the answers that follow the commit."""

from functools import partial
from typing import Final

from adapters.mqtt import codes, properties
from adapters.mqtt.codec import Publish, encode_ack
from adapters.mqtt.codes import V5, ProtocolError
from adapters.mqtt.convert import to_message
from adapters.mqtt.properties import decode_properties
from adapters.mqtt.server.sessions import ClientSession
from adapters.mqtt.server.writer import MAX_ALIASES, PendingAcks, PublishWriter
from adapters.mqtt.topics import is_system, key_of
from broker.api import ROUTED, PublishResult, Session
from broker.model.errors import Reason, Refused
from broker.model.memory_cost import memory_cost
from broker.model.message import Message

RECEIVE_MAXIMUM: Final = 1024
RESERVED_TOPIC: Final = "only the site publishes under $SYS"

_FULL: Final = "a queue that the message is bound for is full, or the room for retained messages is"


class Publishing:
    """Takes one connection's PUBLISH and PUBREL packets, and answers them."""

    def __init__(self, core: Session, session: ClientSession, writer: PublishWriter) -> None:
        self.pending = PendingAcks(writer.connection, writer.registry.broker)
        self._connection = writer.connection
        self._registry = writer.registry
        self._core = core
        self._session = session
        self._limits = writer.limits
        self._is_v5 = writer.limits.level == V5
        self._aliases: dict[int, bytes] = {}
        self._in_flight_changed = False

    def receive(self, publish: Publish) -> None:
        """`flush` must follow before the loop's turn ends, as after `release`."""
        self._registry.received += 1
        if publish.properties:
            given = decode_properties(publish.properties, properties.OF_PUBLISH)
            alias = given.take(properties.TOPIC_ALIAS)
            key = self._resolve(alias, publish.topic) if alias else key_of(publish.topic)
            message = to_message(publish, key, self._session.name, given)
        else:
            message = to_message(publish, key_of(publish.topic), self._session.name, None)
        if self._connection.must_postpone and self._connection.must_wait(partial(self._core.obstacle, message)):
            self._connection.postpone(
                partial(self._publish_late, message, publish.qos, publish.packet_id), memory_cost(message)
            )
        else:
            self._publish(message, publish.qos, publish.packet_id)

    def release(self, packet_id: int) -> None:
        received = self._session.received
        code = codes.PACKET_ID_NOT_FOUND if self._is_v5 and packet_id not in received else codes.SUCCESS
        received.discard(packet_id)
        self._in_flight_changed = True
        # The client may use the id again once it has this, and a crash must not make that message look like a repeat.
        self.pending.add(encode_ack(codes.PUBCOMP, packet_id, code))

    def flush(self) -> None:
        if self._in_flight_changed:
            self._in_flight_changed = False
            self._session.save_in_flight()
        self.pending.seal()

    def _resolve(self, alias: int, topic: bytes) -> bytes:
        if alias > MAX_ALIASES:
            raise ProtocolError(codes.INVALID_TOPIC_ALIAS, f"the topic alias {alias} is above {MAX_ALIASES}")
        if topic:
            self._aliases[alias] = key_of(topic)
        elif alias not in self._aliases:
            raise ProtocolError(codes.PROTOCOL_ERROR, f"the topic alias {alias} was never set")
        return self._aliases[alias]

    def _publish_late(self, message: Message, qos: int, packet_id: int) -> None:
        current = self._session.connection
        if self._core.is_closed or current is None:
            self._connection.count_abandoned()
            return
        try:
            self._publish(message, qos, packet_id)
        except ProtocolError as error:
            current.end(error.code, error.text)
        self.flush()

    def _publish(self, message: Message, qos: int, packet_id: int) -> None:
        if message.key.startswith(b"$") and is_system(message.key):
            self._deny(qos, packet_id, RESERVED_TOPIC)
            return
        try:
            outcome = self._publish_once(message, packet_id) if qos == 2 else self._core.publish(message)
        except Refused as refusal:
            if refusal.reason is Reason.TOO_LARGE:
                raise ProtocolError(codes.TOO_LARGE, refusal.text) from None
            self._deny(qos, packet_id, refusal.text)
            return
        if not qos:
            return
        kind = codes.PUBACK if qos == 1 else codes.PUBREC
        if outcome is ROUTED:
            self.pending.add(encode_ack(kind, packet_id))
        elif outcome is PublishResult.REFUSED:
            self._refuse(qos, packet_id, codes.QUOTA_EXCEEDED, self._core.why_refused(_FULL))
        else:
            is_unheard = self._is_v5 and outcome is PublishResult.UNROUTABLE
            self.pending.add(
                encode_ack(kind, packet_id, codes.NO_MATCHING_SUBSCRIBERS if is_unheard else codes.SUCCESS)
            )

    def _publish_once(self, message: Message, packet_id: int) -> PublishResult:
        received, broker = self._session.received, self._registry.broker
        if packet_id in received:
            return PublishResult.DUPLICATE
        if self._is_v5 and len(received) >= RECEIVE_MAXIMUM:
            problem = f"more than {RECEIVE_MAXIMUM} QoS 2 messages await their PUBREL"
            raise ProtocolError(codes.RECEIVE_MAXIMUM_EXCEEDED, problem)
        # Like a link's message it enters all its queues or none, unseen until the commit, so no retry can repeat it.
        outcome = self._core.publish_whole(message)
        if outcome is PublishResult.REFUSED or outcome is PublishResult.UNROUTABLE:
            broker.drops.count(outcome.value)
        if outcome is not PublishResult.REFUSED:
            received.add(packet_id)
            self._in_flight_changed = True
        return outcome

    def _deny(self, qos: int, packet_id: int, reason: str) -> None:
        self._registry.broker.drops.count("not authorized", f"MQTT session {self._session.name!r}")
        if qos:
            self._refuse(qos, packet_id, codes.NOT_AUTHORIZED, reason)

    def _refuse(self, qos: int, packet_id: int, code: int, reason: str) -> None:
        if not self._is_v5:  # any answer would mean success
            raise ProtocolError(code, reason)
        kind = codes.PUBACK if qos == 1 else codes.PUBREC
        self.pending.add(encode_ack(kind, packet_id, code, self._limits.problem(reason)))
