"""What one client is sent: PUBLISH packets within the limits that it has set, and packets that wait for a commit."""

from typing import Final

from adapters.mqtt import properties
from adapters.mqtt.codec import Connect, encode_publish
from adapters.mqtt.codes import MAX_PACKET_ID, MAX_VARINT, PUBLISH, V5
from adapters.mqtt.convert import properties_for
from adapters.mqtt.fields import varint
from adapters.mqtt.properties import encode_number
from adapters.mqtt.server.filters import Grant
from adapters.mqtt.server.registry import SessionRegistry
from adapters.mqtt.topics import topic_field
from adapters.transport.connection import Connection
from adapters.transport.outbox import Sliced
from broker.api import LARGE_BODY, Broker
from broker.model.message import Message

MAX_ALIASES: Final = 64

_FIRST: Final = PUBLISH << 4
_ALIASED_TOPIC: Final = b"\0\0"
_MOST_PENDING_BYTES: Final = 8 << 20
_FRAMING_BYTES: Final = 16  # no packet needs more around its fields


class PendingAcks:
    """Packets that wait for a commit, and those behind them, in order. It asks for one callback a batch."""

    __slots__ = ("_broker", "_connection", "_open", "_sealed", "size")

    def __init__(self, connection: Connection, broker: Broker) -> None:
        self.size = 0  # of all that waits
        self._connection = connection
        self._broker = broker
        self._open: list[bytes | Sliced] = []
        self._sealed: list[list[bytes | Sliced]] = []

    def add(self, packet: bytes | Sliced) -> None:
        """Send once all that is done before the next `seal` is durable."""
        self._open.append(packet)
        self._count(packet)

    def follow(self, packet: bytes | Sliced) -> None:
        """Send as soon as the earlier packets have gone."""
        if self.size:
            (self._open or self._sealed[-1]).append(packet)
            self._count(packet)
        elif isinstance(packet, bytes):
            self._connection.send(packet)
        else:
            self._connection.send_sliced(packet)

    def seal(self) -> None:
        if self._open:
            self._sealed.append(self._open)
            self._open = []
            self._broker.after_commit(self._release)

    def _release(self) -> None:
        self.size -= self._connection.send_counted(self._sealed.pop(0))

    def _count(self, packet: bytes | Sliced) -> None:
        if isinstance(packet, bytes):
            self.size += len(packet)
            self._connection.output_room.used += len(packet)
        else:
            self.size += packet.size


class ClientLimits:
    """What a client's CONNECT asks of the packets that it gets."""

    def __init__(self, connect: Connect) -> None:
        numbers = connect.properties.numbers
        self.level = connect.level
        self.is_bridge = connect.is_bridge
        self.receive_maximum = numbers.get(properties.RECEIVE_MAXIMUM, MAX_PACKET_ID)
        self.packet_size = min(numbers.get(properties.MAXIMUM_PACKET_SIZE, MAX_VARINT), MAX_VARINT)
        self.aliases = min(numbers.get(properties.TOPIC_ALIAS_MAXIMUM, 0), MAX_ALIASES)
        self._wants_problems = bool(numbers.get(properties.REQUEST_PROBLEM_INFORMATION, 1))

    def fitting(self, reason: str, other_bytes: int = 0) -> str:
        """The reason, unless it would make its packet too large."""
        return reason if len(reason.encode()) + other_bytes + _FRAMING_BYTES <= self.packet_size else ""

    def problem(self, reason: str, other_bytes: int = 0) -> str:
        """Likewise for an acknowledgement, where a client may also decline reasons."""
        return self.fitting(reason, other_bytes) if self._wants_problems else ""


class PublishWriter:
    """Writes one client's PUBLISH packets, with its topic aliases."""

    __slots__ = ("_aliases", "_is_v5", "_name", "_packet_size", "connection", "limits", "pending", "registry")

    def __init__(self, connection: Connection, registry: SessionRegistry, limits: ClientLimits, name: str) -> None:
        # Every PUBLISH passes here, as one that sets an alias must not be overtaken.
        self.pending = PendingAcks(connection, registry.broker)
        self.limits = limits
        self.connection = connection
        self.registry = registry
        self._name = name
        self._is_v5 = limits.level == V5
        self._packet_size = limits.packet_size
        self._aliases: dict[bytes, int] = {}

    def send_at_most_once(self, message: Message, grant: Grant) -> None:
        if self.connection.is_overflowing(message.body) or self.pending.size > _MOST_PENDING_BYTES:
            self.drop("it reads too slowly")
        elif packet := self.encode(message, grant, 0, 0, message.ttl_ms):
            self.pending.follow(packet)

    def encode(self, message: Message, grant: Grant, flags: int, packet_id: int, ttl_ms: int) -> bytes | Sliced:
        """Empty, and counted as dropped, if the client cannot take a packet so large. Any other must be sent."""
        if message.retain and grant.keeps_retain:
            flags |= 1
        key, new_alias = message.key, 0
        head = topic_field(key)
        tail = packet_id.to_bytes(2) if packet_id else b""
        if self._is_v5:
            raw = properties_for(message)
            if ttl_ms >= 0:
                raw += encode_number(properties.MESSAGE_EXPIRY, max(-(-ttl_ms // 1000), 1))
            for identifier in grant.identifiers:
                raw += encode_number(properties.SUBSCRIPTION_ID, identifier)
            if key in self._aliases:
                head = _ALIASED_TOPIC
                raw += encode_number(properties.TOPIC_ALIAS, self._aliases[key])
            elif len(self._aliases) < self.limits.aliases and self._has_room_for_alias(head, raw, message):
                new_alias = len(self._aliases) + 1
                raw += encode_number(properties.TOPIC_ALIAS, new_alias)
            tail += varint(len(raw)) + raw
        body = message.body
        is_large = len(body) >= LARGE_BODY
        if is_large:
            packet = bytes([_FIRST | flags]) + varint(min(len(head) + len(tail) + len(body), MAX_VARINT)) + head + tail
        else:
            packet = encode_publish(_FIRST | flags, head + tail, body)
        if len(packet) + (len(body) if is_large else 0) > self._packet_size:
            self.drop("larger than its Maximum Packet Size")
            return b""
        if new_alias:
            self._aliases[key] = new_alias
        self.registry.sent += 1
        return Sliced(self.connection.output_room, packet, body) if is_large else packet

    def drop(self, cause: str, number: int = 1) -> None:
        self.registry.broker.drops.count(cause, f"MQTT session {self._name!r}", number)

    def _has_room_for_alias(self, topic: bytes, raw: bytes, message: Message) -> bool:
        return len(topic) + len(raw) + len(message.body) + _FRAMING_BYTES <= self._packet_size
