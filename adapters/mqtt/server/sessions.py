"""What a client's session holds between connections, how it is stored, and the queues in which its messages wait."""

import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple, Protocol
from urllib.parse import quote, unquote

from msgspec import Struct, field, msgpack

from adapters.mqtt.server.filters import SHARE_PREFIX, SessionFilter, SessionFilters
from broker.api import Broker, LinkSession, Session
from broker.model.message import Message
from broker.model.names import MQTT_SESSIONS, MQTT_SHARES
from broker.model.settings import TOPIC_EXCHANGE, Binding, QueueSettings

SESSION_RECORD: Final = "mqtt session"
# Apart from the rest, as they change with every QoS 2 message.
IN_FLIGHT_RECORD: Final = "mqtt flights"
RELEASED: Final = 0
SHARE_RECORD: Final = "mqtt share"


class Will(Struct, frozen=True):
    message: Message
    delay: int = 0  # seconds


class Lifetime(Struct, frozen=True, omit_defaults=True):
    """A session's expiry and will, which change as its client comes and goes."""

    expiry: int = 0  # seconds
    will: Will | None = None
    away_since: int = 0  # site time; 0 while connected, and where nothing depends on it


class FilterRecord(Struct, array_like=True):
    text: bytes
    qos: int
    no_local: bool
    keeps_retain: bool
    identifier: int


class SessionRecord(Struct, omit_defaults=True):
    lifetime: Lifetime = field(name="standing")
    is_persistent: bool = False
    has_queue: bool = False
    filters: list[FilterRecord] = []


class InFlightRecord(Struct, array_like=True):
    """The stored packet ids of a session's unfinished QoS 2 messages."""

    received: set[int]
    sent_qos_2: dict[int, int]


_decode_key: Final = msgpack.Decoder(tuple[str, str]).decode
_decode_session: Final = msgpack.Decoder(SessionRecord).decode
_decode_in_flight: Final = msgpack.Decoder(InFlightRecord).decode


class SessionConnection(Protocol):
    """The client's connection, as its session sees it."""

    def end(self, code: int, reason: str) -> None:
        """Leave the session at once, and close."""


def session_name(user: str, client_id: str) -> str:
    """Two users cannot reach each other's sessions, whatever client ids they choose."""
    return f"{quote(user, safe='')}/{client_id}"


def key_of(vhost: str, name: str) -> bytes:
    """Of its records."""
    return _fitted(msgpack.encode((vhost, name)))


def user_of(key: bytes) -> str:
    return unquote(_decode_key(key)[1].partition("/")[0])


def _fitted(encoded: bytes) -> bytes:
    """A copy, as the encoder's result keeps the room that it might have needed."""
    return bytes(memoryview(encoded))


class ClientSession:
    """An MQTT session: its filters, its queue and its unfinished messages, whether its client is connected or not."""

    __slots__ = (
        "_broker", "connection", "filters", "has_ended", "is_persistent", "key", "lifetime", "name", "queue",
        "received", "sent_qos_2", "unacknowledged", "vhost",
    )  # fmt: skip

    def __init__(self, broker: Broker, vhost: str, name: str, is_persistent: bool) -> None:
        self.vhost = vhost
        self.name = name
        self.is_persistent = is_persistent  # it can outlive a connection
        self.lifetime = Lifetime()
        self.filters = SessionFilters(name)
        self.queue = ""  # made for the first subscription above QoS 0
        self.received: set[int] = set()  # the ids of the client's QoS 2 messages, until it releases them
        self.sent_qos_2: dict[int, int] = {}  # the ids of ours, each with its serial or RELEASED
        self.unacknowledged: dict[int, int] = {}  # the id of each serial that was out at QoS 1 when the client left
        self.connection: SessionConnection | None = None
        self.has_ended = False
        self._broker = broker
        self.key = key_of(vhost, name)

    def durable_queue_name(self) -> str:
        return MQTT_SESSIONS + self.name

    def set_lifetime(self, lifetime: Lifetime) -> None:
        before, self.lifetime = self.lifetime, lifetime
        # Even a session that ends with its connection stores its will, or a crash would swallow it.
        if lifetime != before and (self.is_persistent or lifetime.will is not None or before.will is not None):
            self._broker.remember(SESSION_RECORD, self.key, self.encode)

    def save(self) -> None:
        if self.is_persistent:
            self._broker.remember(SESSION_RECORD, self.key, self.encode)

    def save_in_flight(self) -> None:
        if self.is_persistent:
            self._broker.remember(IN_FLIGHT_RECORD, self.key, self._encode_in_flight)

    def erase(self) -> None:
        self.has_ended = True
        self.set_lifetime(Lifetime())
        self.save()
        self.save_in_flight()

    def encode(self) -> bytes | None:
        if self.has_ended or not (self.is_persistent or self.lifetime.will is not None):
            return None
        if not self.is_persistent:
            return msgpack.encode(SessionRecord(self.lifetime))
        filters = [
            FilterRecord(each.text, each.grant.qos, each.no_local, each.grant.keeps_retain, sum(each.grant.identifiers))
            for each in self.filters.by_text.values()
        ]
        return _fitted(msgpack.encode(SessionRecord(self.lifetime, True, bool(self.queue), filters)))

    def _encode_in_flight(self) -> bytes | None:
        if self.has_ended or not (self.received or self.sent_qos_2):
            return None
        return msgpack.encode(InFlightRecord(self.received, self.sent_qos_2))


def _revive(broker: Broker, key: bytes, record: SessionRecord) -> ClientSession:
    session = ClientSession(broker, *_decode_key(key), record.is_persistent)
    session.key, session.lifetime = key, record.lifetime
    session.queue = session.durable_queue_name() if record.has_queue else ""
    for each in record.filters:
        session.filters.add(SessionFilter(each.text, each.qos, each.no_local, each.keeps_retain, each.identifier))
    return session


class Sessions:
    """One vhost's sessions. One whose client is away, with no message under way, is dormant: it is only its record."""

    def __init__(self, broker: Broker, vhost: str) -> None:
        self.awake: dict[bytes, ClientSession] = {}  # by key, as is the next
        self._dormant: dict[bytes, bytes] = {}
        self._dormant_filters = 0
        self._broker = broker
        self._vhost = vhost

    def __contains__(self, name: str) -> bool:
        key = key_of(self._vhost, name)
        return key in self.awake or key in self._dormant

    def __len__(self) -> int:
        return len(self.awake) + len(self._dormant)

    def all_keys(self) -> set[bytes]:
        return {*self.awake, *self._dormant}

    def filter_count(self) -> int:
        return self._dormant_filters + sum([len(session.filters.by_text) for session in self.awake.values()])

    def restore(self, key: bytes, value: bytes, record: SessionRecord) -> None:
        self._dormant[key] = value
        self._dormant_filters += len(record.filters)

    def wake(self, key: bytes) -> ClientSession | None:
        if (value := self._dormant.pop(key, None)) is not None:
            record = _decode_session(value)
            self._dormant_filters -= len(record.filters)
            self.awake[key] = _revive(self._broker, key, record)
        return self.awake.get(key)

    def rest(self, session: ClientSession) -> None:
        """For one whose client is away. It becomes dormant if it can."""
        is_busy = session.received or session.sent_qos_2 or session.unacknowledged
        if session.is_persistent and not is_busy and (value := session.encode()) is not None:
            del self.awake[session.key]
            self._dormant[session.key] = value
            self._dormant_filters += len(session.filters.by_text)


class Recalled(NamedTuple):
    """A session of the last run."""

    vhost: str
    key: bytes
    value: bytes
    record: SessionRecord
    in_flight: InFlightRecord | None


def recall_sessions(broker: Broker) -> Iterator[Recalled]:
    records = broker.recall(IN_FLIGHT_RECORD)
    for key, value in broker.recall(SESSION_RECORD).items():
        in_flight = _decode_in_flight(records.pop(key)) if key in records else None
        yield Recalled(_decode_key(key)[0], key, value, _decode_session(value), in_flight)
    # Left by a damaged session record. A later session of that name would take new messages for repeats.
    for key in records:
        broker.remember(IN_FLIGHT_RECORD, key, lambda: None)


def share_queue(shared: SessionFilter | FilterRecord) -> str:
    return MQTT_SHARES + shared.text.decode().partition("/")[2]


def binding_of(subscribed: SessionFilter, queue: str) -> Binding:
    return Binding(TOPIC_EXCHANGE, queue, subscribed.pattern)


class SessionQueues:
    """Makes, limits and deletes the queues of one vhost's sessions and shared subscriptions."""

    def __init__(self, broker: Broker, site: LinkSession) -> None:
        self._broker = broker
        self._site = site
        self._members: Counter[str] = Counter()  # the sessions, connected or not, that have each shared subscription

    def open(self, session: ClientSession, core: Session) -> None:
        if session.is_persistent:
            self._site.set_buffer(session.durable_queue_name(), QueueSettings(), [])
            session.queue = session.durable_queue_name()
            core.adopt(session.queue, TOPIC_EXCHANGE)
        else:
            name = f"mqtt.{session.name}.{secrets.token_hex(4)}"
            core.adopt(name, TOPIC_EXCHANGE)
            settings = QueueSettings(durable=False, exclusive=True, max_bytes=self._broker.limits.buffer)
            session.queue = core.declare_queue(name, settings).name

    def is_lost(self, session: ClientSession) -> bool:
        """Someone has deleted the session's queue."""
        return bool(session.queue) and not self._site.has_queue(session.queue)

    def restore(self, record: SessionRecord) -> None:
        for each in record.filters:
            if each.text.startswith(SHARE_PREFIX):
                self._members[share_queue(each)] += 1

    def restore_share(self, queue: str) -> None:
        """After all sessions."""
        if not self._members[queue]:
            self._delete_share(queue)

    def discard(self, session: ClientSession) -> None:
        if session.is_persistent and session.queue:
            self._site.delete_queue(session.queue)
        for each in session.filters.by_text.values():
            if each.is_shared:
                self.leave_share(each)

    def open_share(self, shared: SessionFilter, core: Session) -> str:
        queue = share_queue(shared)
        if not self._site.has_queue(queue):
            self._site.set_buffer(queue, QueueSettings(), [])
            self._broker.remember(SHARE_RECORD, self._key(queue), lambda: b"")
        core.adopt(queue, TOPIC_EXCHANGE)
        core.bind(binding_of(shared, queue))
        return queue

    def join_share(self, shared: SessionFilter) -> None:
        self._members[share_queue(shared)] += 1

    def leave_share(self, shared: SessionFilter) -> None:
        queue = share_queue(shared)
        self._members[queue] -= 1
        if not self._members[queue]:
            del self._members[queue]
            self._delete_share(queue)

    def _delete_share(self, queue: str) -> None:
        self._site.delete_queue(queue)
        self._broker.remember(SHARE_RECORD, self._key(queue), lambda: None)

    def _key(self, queue: str) -> bytes:
        return msgpack.encode((self._site.vhost_name, queue))
