"""What a client's session holds between connections, and how it is stored."""

import asyncio
from typing import Final, Protocol
from urllib.parse import quote

from msgspec import Struct, msgpack

from adapters.mqtt.server.filters import Filter, Filters
from broker.api import Broker
from broker.model.message import Message

SESSION_RECORD: Final = "mqtt session"
# Apart from the rest, as they change with every QoS 2 message.
FLIGHTS_RECORD: Final = "mqtt flights"
RELEASED: Final = 0

_QUEUE_PREFIX: Final = "amq.mqtt."  # clients cannot declare such a name


class Will(Struct, frozen=True):
    message: Message
    delay: int = 0  # seconds


class Standing(Struct, frozen=True, omit_defaults=True):
    """What changes as the client comes and goes."""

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
    standing: Standing
    is_persistent: bool = False
    has_queue: bool = False
    filters: list[FilterRecord] = []


class FlightsRecord(Struct, array_like=True):
    received: set[int]
    exact: dict[int, int]


_decode_key: Final = msgpack.Decoder(tuple[str, str]).decode
_decode_session: Final = msgpack.Decoder(SessionRecord).decode
_decode_flights: Final = msgpack.Decoder(FlightsRecord).decode


class Occupant(Protocol):
    """The connection, as its session sees it."""

    def end(self, code: int, reason: str) -> None:
        """Leave the session at once, and close."""


def session_name(user: str, client_id: str) -> str:
    """Two users cannot reach each other's sessions, whatever client ids they choose."""
    return f"{quote(user, safe='')}/{client_id}"


class ClientSession:
    __slots__ = (
        "_broker", "_key", "exact", "filters", "has_ended", "is_persistent", "name", "occupant", "queue", "received",
        "standing", "timer", "unacknowledged", "vhost",
    )  # fmt: skip

    def __init__(self, broker: Broker, vhost: str, name: str, is_persistent: bool) -> None:
        self.vhost = vhost
        self.name = name
        self.is_persistent = is_persistent  # it can outlive a connection
        self.standing = Standing()
        self.filters = Filters(name)
        self.queue = ""  # made for the first subscription above QoS 0
        self.received: set[int] = set()  # the ids of the client's QoS 2 messages, until it releases them
        self.exact: dict[int, int] = {}  # the ids of ours, each with its serial or RELEASED
        self.unacknowledged: dict[int, int] = {}  # the id of each serial that was out at QoS 1 when the client left
        self.occupant: Occupant | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.has_ended = False
        self._broker = broker
        self._key = msgpack.encode((vhost, name))

    def durable_queue_name(self) -> str:
        return _QUEUE_PREFIX + self.name

    def set_standing(self, standing: Standing) -> None:
        before, self.standing = self.standing, standing
        # Even a session that ends with its connection stores its will, or a crash would swallow it.
        if standing != before and (self.is_persistent or standing.will is not None or before.will is not None):
            self._broker.remember(SESSION_RECORD, self._key, self._encode)

    def save(self) -> None:
        if self.is_persistent:
            self._broker.remember(SESSION_RECORD, self._key, self._encode)

    def save_flights(self) -> None:
        if self.is_persistent:
            self._broker.remember(FLIGHTS_RECORD, self._key, self._encode_flights)

    def erase(self) -> None:
        self.has_ended = True
        self.set_standing(Standing())
        self.save()
        self.save_flights()

    def _encode(self) -> bytes | None:
        if self.has_ended or not (self.is_persistent or self.standing.will is not None):
            return None
        if not self.is_persistent:
            return msgpack.encode(SessionRecord(self.standing))
        filters = [
            FilterRecord(each.text, each.grant.qos, each.no_local, each.grant.keeps_retain, sum(each.grant.identifiers))
            for each in self.filters.by_text.values()
        ]
        return msgpack.encode(SessionRecord(self.standing, True, bool(self.queue), filters))

    def _encode_flights(self) -> bytes | None:
        if self.has_ended or not (self.received or self.exact):
            return None
        return msgpack.encode(FlightsRecord(self.received, self.exact))


def recall_sessions(broker: Broker) -> list[ClientSession]:
    sessions: list[ClientSession] = []
    flights = broker.recall(FLIGHTS_RECORD)
    for key, value in broker.recall(SESSION_RECORD).items():
        (vhost, name), record = _decode_key(key), _decode_session(value)
        session = ClientSession(broker, vhost, name, record.is_persistent)
        session.standing = record.standing
        session.queue = session.durable_queue_name() if record.has_queue else ""
        for each in record.filters:
            session.filters.add(Filter(each.text, each.qos, each.no_local, each.keeps_retain, each.identifier))
        if key in flights:
            in_flight = _decode_flights(flights.pop(key))
            session.received, session.exact = in_flight.received, in_flight.exact
        sessions.append(session)
    # Left by a damaged session record. A later session of that name would take new messages for repeats.
    for key in flights:
        broker.remember(FLIGHTS_RECORD, key, lambda: None)
    return sessions
