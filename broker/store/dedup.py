"""Which message ids have passed lately, as packed digests, and how a repeat is told from a conflict."""

import json
import logging
import re
import struct
from collections import deque
from enum import Enum
from functools import lru_cache
from heapq import nlargest
from itertools import chain
from typing import Final

from msgspec import msgpack
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from broker.model.message import Message
from broker.model.properties import AMQP10, NATS, NEUTRAL, properties_of
from broker.model.settings import Compare, DedupSettings
from broker.store import rows
from broker.store.journal import Journal

# These differ between two sendings of one message. Names are compared in lower case.
_OF_TRACING: Final = (
    r"traceparent|tracestate|baggage|b3|x-b3-.*|uber-trace-id|uberctx-.*|ot-tracer-.*|ot-baggage-.*|sentry-trace"
    r"|x-amzn-trace-id|awstraceheader|x-cloud-trace-context|grpc-trace-bin|diagnostic-id|x-request-id|x-datadog-.*"
    r"|dd-pathway-ctx.*|newrelic|elastic-apm-traceparent|sw8(-.*)?|x[-_]instana[-_].*|x-dynatrace|dtdtracetaginfo"
)
_OF_BROKERS: Final = (
    r"x-delivery-count|x-acquired-count|x-received-from|x-shovelled.*|x-routed-by|timestamp_in_ms|x-stream-offset"
    r"|x-routing-key|x-exchange|x-parked-.*|x-crossdock-.*|jmsxdeliverycount|redelivered|redelivery-counter|expires"
    r"|_amq_.*|x-opt-(enqueued-time|ingress-time|sequence-number|offset|locked-until|lock-token)"
    r"|nats-(expected-.*|trace-.*|stream|stream-source|subject|sequence|last-sequence|time-stamp|pin-id)"
)
_is_incidental: Final = re.compile(f"{_OF_TRACING}|{_OF_BROKERS}", re.IGNORECASE).fullmatch
_LONGEST_CACHED: Final = 1024


class _Shape:
    """The properties that were last fingerprinted, around their id."""

    def __init__(self) -> None:
        self.format = self.length = -1
        self.before = self.after = self.fingerprint = b""


_last: Final = _Shape()


def header_fingerprint(message: Message) -> bytes:
    """Empty for a message without such headers."""
    raw = message.properties
    if not raw:
        return b""
    format, message_id = message.format, message.id
    if len(raw) > _LONGEST_CACHED:
        return _fingerprint(format, raw)
    # A publisher's messages mostly differ only in their ids. With the id blanked, one decoding serves them all.
    # The formats left out may hold the id in another form or not at all, so a match there could be something else.
    if not message_id or format in (NEUTRAL, AMQP10) or raw.count(message_id) != 1:
        return _cached(format, raw)
    if format == _last.format and len(message_id) == _last.length and raw == _last.before + message_id + _last.after:
        return _last.fingerprint
    before, _, after = raw.partition(message_id)
    fingerprint = _cached(format, before + b"0" * len(message_id) + after)
    _last.format, _last.length, _last.fingerprint = format, len(message_id), fingerprint
    _last.before, _last.after = before, after
    return fingerprint


def _fingerprint(format: int, raw: bytes) -> bytes:
    properties = properties_of(Message("", b"", b"", format, raw))
    kept = {name: value for name, value in properties.headers.items() if not _is_incidental(name)}
    # These two say what the message is and what it answers. Some protocols carry them as headers.
    content = [kept, properties.type, properties.correlation_id]
    return json.dumps(content, sort_keys=True, default=repr).encode() if any(content) else b""


_cached: Final = lru_cache(maxsize=256)(_fingerprint)


log = logging.getLogger("crossdock.store")

_ORDINAL: Final = struct.Struct("<Q")
_RECORD_BYTES: Final = 24
_ORDINAL_OF_RECORD: Final = struct.Struct("<16xQ")
_GENERATION_BYTES: Final = 256 * _RECORD_BYTES
# A generation spans at most this share of the window, which is how much longer than the window an id may be held.
_GENERATIONS_PER_WINDOW: Final = 32
# Stale records go only when their bucket is next added to, so there are never more buckets than there have been ids.
_FEWEST_BUCKETS: Final = 16
_MOST_BUCKETS: Final = 1 << 16
_GROWTH: Final = 16
_FIRST_ATTEMPT: Final = [
    b"0 %d " % length for length in range(256)
]  # the start of an identity, by the length of its id


class Seen(Enum):
    """What a dedup window says of a message."""

    NEW = "new"
    REPEAT = "repeat"
    CONFLICT = "conflict"  # the same id with other content, or from another site


NEW: Final = Seen.NEW


class Generation:
    """A run of ids that is stored as one row and forgotten together."""

    def __init__(self, number: int, first: int, time: int) -> None:
        self.number = number
        self.first = first  # the ordinal of its first id
        self.began = time
        self.time = time  # of its newest id


class DedupWindow:
    """The ids that have lately passed one exchange, queue, stream or link."""

    def __init__(self, journal: Journal, owner: str, settings: DedupSettings) -> None:
        self.configure(settings)
        # A JetStream publisher knows that its id alone decides. Any other may reuse one, and must lose nothing by it.
        self.is_jetstreams = False
        self._journal = journal
        self._owner = owner
        # The seed is never shown to clients, so nobody can craft an id that collides with another's.
        self._seed = journal.state.dedup_seed
        self._site_seeds: dict[str, int] = {}
        self._elapsed = 0  # this window's own time, which only `age` moves
        self._buckets = [b""] * _FEWEST_BUCKETS
        self._generations: deque[Generation] = deque()
        self._open: list[bytes] = []  # the records of the newest generation, while it may grow
        self._dirty = False
        self._next = 0
        self._oldest = 0

    def configure(self, settings: DedupSettings) -> None:
        self.settings = settings
        # These are read for each message.
        self._is_by_id_and_key = settings.by == ("id", "key")
        self._compares_headers = settings.compare is Compare.MESSAGE
        self._max_ids = settings.max_ids

    def mark(self, message: Message, site: str) -> bytes:
        """What to `check` and `add` for this message, or b"" if it lacks a part of its identity."""
        if self._is_by_id_and_key:
            message_id, attempt = message.id, message.attempt
            if not message_id:
                return b""
            if attempt or len(message_id) >= len(_FIRST_ATTEMPT):
                identity = b"%d %d %b%b" % (attempt, len(message_id), message_id, message.key)
            else:
                identity = _FIRST_ATTEMPT[len(message_id)] + message_id + message.key
        else:
            parts = [_part(message, name, site) for name in self.settings.by]
            if None in parts:
                return b""
            identity = msgpack.encode((message.attempt, parts))
        site_seed = self._site_seeds.get(site)
        if site_seed is None:
            if len(self._site_seeds) > 4096:
                self._site_seeds.clear()
            site_seed = self._site_seeds[site] = xxh3_64_intdigest(site.encode(), self._seed)
        if self._compares_headers and (headers := header_fingerprint(message)):
            site_seed = xxh3_64_intdigest(headers, site_seed)
        if self.is_jetstreams:
            site_seed = xxh3_64_intdigest(message.key, site_seed)
        mark = xxh3_64_digest(identity, self._seed) + xxh3_64_digest(message.body, site_seed)
        if self.is_jetstreams and message.format != NATS and self.check(mark) is Seen.CONFLICT:
            return xxh3_64_digest(mark, self._seed) + mark[8:]
        return mark

    def check(self, mark: bytes) -> Seen:
        bucket = self._buckets[self._place_of(mark)]
        if bucket.find(mark[:8]) < 0:
            return NEW
        if self._holds(bucket, bucket.rfind(mark)):
            return Seen.REPEAT
        return Seen.CONFLICT if self._holds(bucket, bucket.rfind(mark[:8])) else NEW

    def add(self, mark: bytes) -> None:
        """Remember an id, in the same commit as whatever else happens in this loop turn."""
        if not self._open:
            self._generations.append(Generation(self._journal.new_number(), self._next, self._elapsed))
        record = mark + _ORDINAL.pack(self._next)
        self._next += 1
        self._open.append(record)
        self._index(record)
        if not self._dirty:
            self._dirty = True
            self._journal.ride(self._write)

    def number_next(self, ordinal: int) -> None:
        """A stream numbers each id by its message, so `max_ids` counts its messages without an id too."""
        self._next = ordinal

    def number_of(self, mark: bytes) -> int:
        """For an id that `check` knows."""
        bucket = self._buckets[self._place_of(mark)]
        at = bucket.rfind(mark)
        ordinal: int = _ORDINAL.unpack_from(bucket, (at if self._holds(bucket, at) else bucket.rfind(mark[:8])) + 16)[0]
        return ordinal

    def age(self, milliseconds: int) -> None:
        self._elapsed += milliseconds
        self._evict()

    def held_ms(self) -> int:
        """How far back the ids reach. Less than the window, on a busy link, means that `max_ids` cuts it short."""
        return max(self._elapsed - self._generations[0].began, 1) if self._generations else 0

    @property
    def is_cut_short(self) -> bool:
        """Whether `max_ids` makes it forget ids that are still within the window."""
        return self._next - self._oldest >= self.settings.max_ids and self.held_ms() < self.settings.window_ms

    def restore(self, number: int, time: int, records: bytes) -> None:
        first = _ORDINAL.unpack_from(records, 16)[0]
        self._generations.append(Generation(number, first, time))
        self._oldest = self._generations[0].first
        self._next, self._elapsed = _ORDINAL.unpack_from(records, len(records) - 8)[0] + 1, time
        for start in range(0, len(records), _RECORD_BYTES):
            self._index(records[start : start + _RECORD_BYTES])

    def forget(self, count: int, newer: int) -> None:
        """So many ids, which were added just before the `newer` newest."""
        self._write()
        self._open, generations = [], list(self._generations)
        # Ids that were forgotten before have left gaps among the ordinals.
        every = chain.from_iterable(chain.from_iterable(map(_ORDINAL_OF_RECORD.iter_unpack, self._buckets)))
        lost: list[int] = nlargest(count + newer, every)[newer:]
        if not lost:
            return
        start, end = lost[-1], lost[0] + 1
        ends = [generation.first for generation in generations[1:]] + [self._next]
        hit = [each for at, each in enumerate(generations) if each.first < end and ends[at] > start]
        if not hit:
            return
        first, last = hit[0].first, ends[generations.index(hit[-1])]
        spared: dict[int, bytes] = {}  # by ordinal, the others of those generations
        for place, bucket in enumerate(self._buckets):
            kept: list[bytes] = []
            for at in range(0, len(bucket), _RECORD_BYTES):
                ordinal: int = _ORDINAL.unpack_from(bucket, at + 16)[0]
                if not start <= ordinal < end:
                    kept.append(bucket[at : at + _RECORD_BYTES])
                    if first <= ordinal < last:
                        spared[ordinal] = kept[-1]
            self._buckets[place] = b"".join(kept)
        for at, each in enumerate(generations):
            if first <= each.first < last:
                records = b"".join([spared[ordinal] for ordinal in sorted(spared) if each.first <= ordinal < ends[at]])
                row = msgpack.encode((self._owner, each.time, records)) if records else None
                self._journal.put(rows.DEDUP, each.number, row)

    def forget_all(self) -> None:
        while self._generations:
            self._drop_oldest()

    def _holds(self, bucket: bytes, at: int) -> bool:
        if at < 0 or at % _RECORD_BYTES:
            return False
        ordinal: int = _ORDINAL.unpack_from(bucket, at + 16)[0]
        return ordinal >= max(self._oldest, self._next - self._max_ids)

    def _index(self, record: bytes) -> None:
        if len(self._buckets) < _MOST_BUCKETS and self._next - self._oldest > _GROWTH * len(self._buckets):
            self._spread()
        place = self._place_of(record)
        bucket = self._buckets[place]
        # Trimming at every fourth length spreads its cost, and leaves a bucket few stale records.
        if self._oldest and not len(bucket) % (4 * _RECORD_BYTES):
            start = 0
            while start < len(bucket) and not self._holds(bucket, start):
                start += _RECORD_BYTES
            bucket = bucket[start:]
        self._buckets[place] = bucket + record

    def _spread(self) -> None:
        crowded, self._buckets = self._buckets, [b""] * (len(self._buckets) * _GROWTH)
        for bucket in crowded:
            for start in range(0, len(bucket), _RECORD_BYTES):
                record = bucket[start : start + _RECORD_BYTES]
                self._buckets[self._place_of(record)] += record

    def _place_of(self, mark: bytes) -> int:
        return (mark[0] << 8 | mark[1]) % len(self._buckets)

    def _write(self) -> None:
        self._dirty = False
        if self._open:
            generation, records = self._generations[-1], b"".join(self._open)
            generation.time = self._elapsed
            self._journal.put(rows.DEDUP, generation.number, msgpack.encode((self._owner, generation.time, records)))
            if len(records) >= _GENERATION_BYTES:
                self._open = []
        self._evict()

    def _evict(self) -> None:
        if self._dirty:
            return
        generations, settings = self._generations, self.settings
        if generations and self._elapsed - generations[-1].began > settings.window_ms // _GENERATIONS_PER_WINDOW:
            self._open = []
        while generations and (
            self._elapsed - generations[0].time > settings.window_ms
            or (len(generations) > 1 and self._next - generations[1].first >= settings.max_ids)
        ):
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._journal.put(rows.DEDUP, self._generations.popleft().number, None)
        self._oldest = self._generations[0].first if self._generations else self._next
        if not self._generations:
            self._buckets, self._open = [b""] * _FEWEST_BUCKETS, []


def _part(message: Message, name: str, site: str) -> object:
    if name == "id":
        return message.id or None
    if name == "key":
        return message.key
    if name == "site":
        return site
    value = properties_of(message).headers.get(name.removeprefix("header:"))
    return value.encode(errors="replace") if isinstance(value, str) else value


class DedupWindows:
    """Hands each exchange, queue and link what it stored."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._stored: dict[str, list[tuple[int, int, bytes]]] = {}
        decode = msgpack.Decoder(tuple[str, int, bytes]).decode
        for number, payload in journal.scan(rows.DEDUP):
            if payload is None:
                log.error("dedup row %d in the store is damaged; repeats of the ids that it held will pass", number)
                journal.put(rows.DEDUP, number, None)
            else:
                owner, time, records = decode(payload)
                self._stored.setdefault(owner, []).append((number, time, records))

    def change(self, window: DedupWindow | None, owner: str, settings: DedupSettings | None) -> DedupWindow | None:
        """The window to use from now on, keeping its ids where dedup stays on."""
        if settings is None:
            if window is not None:
                window.forget_all()
            return None
        if window is None:
            window = DedupWindow(self._journal, owner, settings)
            for generation in self._stored.pop(owner, []):
                window.restore(*generation)
        window.configure(settings)
        return window

    def drop_unopened(self) -> None:
        for generations in self._stored.values():
            for number, _, _ in generations:
                self._journal.put(rows.DEDUP, number, None)
        self._stored.clear()
