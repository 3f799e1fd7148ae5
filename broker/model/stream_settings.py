"""What a stream is declared with, where a reader starts, and what it is given."""

import re
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Final

from msgspec import Struct

from broker.model.message import Message
from broker.model.names import PARKED_SUFFIX, RESERVED, SITE_BUFFERS, STOMP_SUBSCRIPTIONS, is_parking
from broker.model.settings import Declaration, DedupSettings

STREAM: Final = "stream"  # as a queue's type
MISSED: Final = "removed before it was read"  # as the cause of a drop
MAX_NAME_BYTES: Final = 255
MAX_CONSUMERS: Final = 20_000
# The site makes queues of such names by itself, and a stream must not be in their way.
_RESERVED: Final = (RESERVED, SITE_BUFFERS, STOMP_SUBSCRIPTIONS)


class StreamSettings(Struct, frozen=True, omit_defaults=True):
    """Stored as it is, so a field may be added but never renamed."""

    max_age_ms: int | None = None
    max_length: int | None = None
    max_bytes: int | None = None  # of bodies, keys and properties
    discard_new: bool = False  # when full, refuse new messages instead of removing the oldest
    dedup: DedupSettings | None = None
    max_message_size: int | None = None  # a larger body is refused
    declared: Declaration | None = None  # None unless it was declared with RabbitMQ's arguments


class StreamLimits(Struct, frozen=True):
    """The sizes by which a site's streams work. No route file changes them."""

    chunk_messages: int = 1024
    cache_bytes: int = 4 << 20  # of the chunks' blocks, and as much again of their indexes
    swept_per_commit: int = 256  # chunks; deleting gigabytes in one commit would hold up every confirm
    key_table_bytes: int = 18 << 20  # for the newest message of each key, in one stream
    consumers: int = MAX_CONSUMERS  # of one protocol, as are the next two
    consumer_settings_bytes: int = 64 << 20
    in_flight: int = 500_000  # past this, a consumer gets new messages only while it has few in flight itself


class StartAt(Enum):
    FIRST = "first"
    LAST = "last"
    NEXT = "next"
    SEQUENCE = "sequence"
    TIME = "time"  # microseconds since 1970
    AGO = "ago"  # milliseconds back from now


class Start(Struct, frozen=True):
    at: StartAt = StartAt.NEXT
    value: int = 0

    @classmethod
    def from_ms(cls, at: StartAt, value: int) -> "Start":
        """With a time in milliseconds, as the route file and the site protocol count it."""
        return cls(at, value * 1000 if at is StartAt.TIME else value)

    @property
    def value_ms(self) -> int:
        """The value as `from_ms` takes it."""
        return self.value // 1000 if self.at is StartAt.TIME else self.value


class StreamEntry(Struct, gc=False):
    sequence: int
    time_us: int  # by the wall clock, when the stream took it
    message: Message


class StreamBatch(Struct, frozen=True):
    entries: list[StreamEntry]
    next: int  # where to read on
    missed: int = 0  # sequence numbers from where the read began that retention or a purge had removed


class ReaderInfo(Struct, frozen=True):
    name: str
    kind: str  # "amqp", "jetstream", "shovel" and so on
    position: int  # the next sequence number that it is to be given
    lag: int  # messages from there on
    unacknowledged: int = 0
    is_durable: bool = False
    missed: int = 0


class StreamInfo(Struct, frozen=True):
    name: str
    id: str  # differs for a stream that was deleted and made anew
    settings: StreamSettings
    messages: int
    bytes: int
    first: int  # one more than `last` while it is empty
    last: int  # 0 before the first message
    first_time_us: int  # 0 while it is empty
    last_time_us: int  # 0 before the first message
    created_us: int
    is_from_file: bool
    readers: list[ReaderInfo]
    removed: dict[str, int]  # since the site started, by cause


def name_fault(name: str) -> str:
    """Why no stream may have this name, or ""."""
    if not 0 < len(name.encode(errors="replace")) <= MAX_NAME_BYTES:
        return f"a stream's name has 1 to {MAX_NAME_BYTES} bytes"
    for prefix in _RESERVED:
        if name.startswith(prefix):
            return f"names that start with `{prefix}` are reserved"
    return f"names that end in `{PARKED_SUFFIX}` are for parked messages" if is_parking(name) else ""


_DAY_MS: Final = 86_400_000
# `Y`, `M` and `D` are RabbitMQ's.
_MILLISECONDS: Final = {
    "Y": 365 * _DAY_MS, "M": 31 * _DAY_MS, "D": _DAY_MS, "d": _DAY_MS, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1,
}  # fmt: skip
_PART: Final = r"([0-9]{1,12})(ms|[YMDdhms])"
_LONGEST_TEXT: Final = 64
_LONGEST_SPAN_MS: Final = 36_500 * _DAY_MS
_EPOCH: Final = datetime.fromtimestamp(0, UTC)


def parse_span(text: str) -> int | None:
    """The milliseconds of a text such as `10m` or `1h30m`, or None if it is none. A century is the most."""
    if len(text) > _LONGEST_TEXT or not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return min(sum([int(number) * _MILLISECONDS[unit] for number, unit in re.findall(_PART, text)]), _LONGEST_SPAN_MS)


def span_text(milliseconds: int) -> str:
    """In the largest unit, up to days, that gives it exactly."""
    unit = next(unit for unit in ("D", "h", "m", "s", "ms") if not milliseconds % _MILLISECONDS[unit])
    return f"{milliseconds // _MILLISECONDS[unit]}{unit}"


def at_offset(offset: int) -> Start:
    """RabbitMQ's offsets count from 0."""
    return Start(StartAt.SEQUENCE, max(offset, 0) + 1)


def relative_start(text: str) -> Start | None:
    """An end of the stream, or a span back from now."""
    if text in ("first", "last", "next"):
        return Start(StartAt(text))
    return None if (span := parse_span(text)) is None else Start(StartAt.AGO, span)


def parse_start(text: str) -> Start:
    if re.fullmatch(r"[0-9]{1,18}", text):
        return Start(StartAt.SEQUENCE, int(text))
    if (start := relative_start(text)) is not None:
        return start
    try:
        moment = datetime.fromisoformat(text[:_LONGEST_TEXT].upper())
    except ValueError:
        raise ValueError(
            f"{text[:_LONGEST_TEXT]!r} is not first, last, next, a sequence number, "
            "a time such as 2030-01-31T08:00:00Z or a span such as 10m"
        ) from None
    if moment.tzinfo is None:
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} has no time zone; write it as in 2030-01-31T08:00:00Z")
    return Start(StartAt.TIME, (moment - _EPOCH) // timedelta(microseconds=1))
