"""What can be declared. These are stored as they are, so a field may be added but never renamed or reordered."""

from collections.abc import Mapping
from enum import Enum, Flag
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from broker.model.errors import Reason, Refused

DEFAULT_VHOST: Final = "/"
_MOST_LEVELS: Final = 201  # of a pattern, as in MQTT; each costs a node in its exchange's trie
TOPIC_EXCHANGE: Final = "amq.topic"
# Values of `QueueSettings.kind`.
CLASSIC: Final = "classic"
QUORUM: Final = "quorum"
# A value of `max_deliveries` that lifts a quorum queue's default.
NO_DELIVERY_LIMIT: Final = 1 << 30


class ExchangeType(Enum):
    DIRECT = "direct"
    TOPIC = "topic"
    FANOUT = "fanout"
    HEADERS = "headers"


BUILT_IN_EXCHANGES: Final[Mapping[str, ExchangeType]] = {
    "": ExchangeType.DIRECT,
    "amq.direct": ExchangeType.DIRECT,
    TOPIC_EXCHANGE: ExchangeType.TOPIC,
    "amq.fanout": ExchangeType.FANOUT,
    "amq.headers": ExchangeType.HEADERS,
    "amq.match": ExchangeType.HEADERS,
}


class Overflow(Enum):
    DROP_OLDEST = "drop-oldest"
    REJECT = "reject"
    REJECT_AND_DEAD_LETTER = "reject-and-dead-letter"


class Conflict(Enum):
    """What to do with a repeated id that has other content or comes from another site."""

    PARK = "park"
    DROP = "drop"
    PASS = "pass"


class Compare(Enum):
    """What must be equal for a known id to be a repeat, and not a conflict."""

    MESSAGE = "message"  # the body and the publisher's headers, less those for tracing
    BODY = "body"


class Rate(Struct, frozen=True):
    """How many messages, or bytes of their bodies, may pass in a second."""

    per_second: float
    counts_bytes: bool = False


class DedupSettings(Struct, frozen=True, omit_defaults=True):
    window_ms: int = 3_600_000
    by: tuple[str, ...] = ("id", "key")
    max_ids: int | None = None
    conflict: Conflict = Conflict.PARK
    compare: Compare = Compare.MESSAGE


class KeepDelivered(Struct, frozen=True, array_like=True):
    """Bounds on what a link's sender keeps after delivery, to refill a site that was restored."""

    max_age_ms: Annotated[int, Meta(ge=0, le=1 << 48)] = 86_400_000
    max_bytes: Annotated[int, Meta(ge=0, le=1 << 60)] = 256 << 20


class Declaration(Struct, frozen=True, omit_defaults=True):
    """The arguments and flags that a client declared something with, exactly as it gave them."""

    arguments: dict[str, Any] = {}
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False


class ExchangeSettings(Struct, frozen=True, omit_defaults=True):
    type: ExchangeType
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    alternate: str | None = None
    dedup: DedupSettings | None = None
    declared: Declaration | None = None  # None if no client made it, or release 0.1.0 stored it

    def check_depth(self, pattern: bytes) -> None:
        if self.type is ExchangeType.TOPIC and pattern.count(b".") >= _MOST_LEVELS:
            raise Refused(Reason.TOO_LARGE, f"the pattern has more than {_MOST_LEVELS} levels")


class QueueSettings(Struct, frozen=True, omit_defaults=True):
    """What a queue is asked to do, or does; see broker.model.effective."""

    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False
    kind: str = CLASSIC  # QUORUM brings RabbitMQ's defaults for such queues: a delivery limit and two priorities
    keep_all: bool = False  # store transient messages too
    ttl_ms: int | None = None
    unused_ms: int | None = None  # delete the queue after this long without use
    max_length: int | None = None
    max_bytes: int | None = None
    overflow: Overflow = Overflow.DROP_OLDEST
    max_priority: int | None = None
    single_consumer: bool = False
    max_deliveries: int | None = None  # a message that comes back after this many deliveries is dead-lettered
    dead_letter_exchange: str | None = None
    dead_letter_key: bytes | None = None
    ack_timeout_ms: int | None = None
    dedup: DedupSettings | None = None
    at_least_once: bool = False  # a dead letter that cannot go on waits until it can
    asked_for_quorum: bool = False  # by a client, so it keeps all whatever the route file says
    declared: Declaration | None = None  # None if no client made it, or release 0.1.0 stored it
    link_max_bytes: int | None = None  # only in older records, see broker.restore: what a buffer's link asked for


class Use(Flag):
    """What the site itself does with a queue. It is stored, and outlasts the link or the entry that it came from."""

    NONE = 0
    ROUTE_FILE = 1  # its settings were written there
    DESTINATION = 2  # it holds the only copy of what a link has moved
    PARKING = 4  # it holds parked messages, or replayed ones that wait for their link
    BUFFER = 8  # it collects for another site or for an MQTT client


class Binding(Struct, frozen=True, omit_defaults=True):
    source: str
    destination: str
    key: bytes = b""
    to_exchange: bool = False
    arguments: dict[str, Any] = {}  # for a headers exchange: the headers to match, and `x-match`
    every: bool = False  # matches every message, whatever the exchange's type
    by_topic: bool = False  # the key is a topic pattern, whatever the exchange's type

    def check_not_default(self) -> None:
        if not self.source or (self.to_exchange and not self.destination):
            raise Refused(Reason.DENIED, "operation not permitted on the default exchange")


_MIB: Final = 1 << 20
_IDLE_MEMORY: Final = 80 * _MIB
_MEMORY_PER_MESSAGE: Final = 24  # for each byte of the largest


class Limits(Struct, frozen=True):
    message_size: int = 16 << 20
    memory: int = 512 << 20
    disk_free: int = 256 << 20
    buffer: int | None = None  # bytes, for each buffer of another site and each MQTT session
    connections: int | None = None
    mqtt_sessions: int = 100_000  # stored ones, in each vhost
    trace: int = 8 << 20  # the record of recent messages


def usual_message_size(memory: int) -> int:
    """The default for so much memory. A message is in memory several times over on its way to the store."""
    return min(max((memory - _IDLE_MEMORY) // _MEMORY_PER_MESSAGE // _MIB, 1) * _MIB, Limits().message_size)


def memory_for_messages_of(size: int) -> int:
    return _IDLE_MEMORY + size * _MEMORY_PER_MESSAGE


def usual_trace(memory: int) -> int:
    return min(memory // 64, Limits().trace)


class Federating(Struct, frozen=True, omit_defaults=True):
    """What makes one direction of a link a federation, not a shovel."""

    # Binding keys, of which a message must match one if there are any.
    patterns: Annotated[tuple[Annotated[bytes, Meta(max_length=1024)], ...], Meta(max_length=10_000)] = ()
    max_hops: Annotated[int, Meta(ge=1)] | None = None
    only_replies: bool = False  # the way back of a link that runs in one direction
