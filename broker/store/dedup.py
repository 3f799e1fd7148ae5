"""Which message ids have passed lately, as packed digests, and how a repeat is told from a conflict.

The newest are in memory, and stored in generations. Once they are many, they move into a segment on disk, behind an
index. When memory is short, ids move on into the archive, which needs little or none. None is forgotten for that.
"""

import asyncio
import logging
import struct
from collections import deque
from collections.abc import Callable
from enum import Enum
from heapq import heapify, heappop, heapreplace
from typing import Final

from msgspec import msgpack
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from broker.model.message import Message
from broker.model.properties import NATS, properties_of
from broker.model.settings import Compare, Conflict, DedupSettings
from broker.store import rows
from broker.store.dedup_archive import Archive, Archivist, filter_cost, save_segment
from broker.store.dedup_reader import RECORD_BYTES, IdReader, Spawn, report_damage
from broker.store.dedup_segments import BUCKETS, MOST_SEGMENTS, Segments, index_cost
from broker.store.dedup_summary import ARCHIVED, Segment
from broker.store.fingerprint import header_fingerprint
from broker.store.journal import Journal
from broker.store.records import Records

log = logging.getLogger("crossdock.store")

_FORGOTTEN_RECORD: Final = "forgotten"
_ORDINAL: Final = struct.Struct("<Q")
_IDS_PER_GENERATION: Final = 256
# A generation spans at most this share of the window, which is how much longer than the window an id may be held.
_GENERATIONS_PER_WINDOW: Final = 32
# Stale records go only when their bucket is next added to, so there are never more buckets than there have been ids.
_FEWEST_BUCKETS: Final = 16
_GROWTH: Final = 16
_RECENT_ID_BYTES: Final = 40  # with its share of the objects around it
_SMALLEST_SEGMENT: Final = 16_384
_ROOM_PER_SEGMENT_ID: Final = 1000  # so that the room runs out before the tags do
_WORTH_AN_INDEX: Final = 131_072  # ids; an empty index takes as much memory as half their filters
_FEWEST_ARCHIVED: Final = 32
_MOVED_PER_TURN: Final = 8192  # ids, to make room
_MOST_RETURNING: Final = 16_384
_NO_BOUND: Final = 1 << 60
_FIRST_ATTEMPT: Final = [b"0 %d " % length for length in range(256)]  # the start of an identity, by its id's length


class Seen(Enum):
    """What a dedup window says of a message."""

    NEW = "new"
    REPEAT = "repeat"
    CONFLICT = "conflict"  # the same id with other content, or from another site
    UNKNOWN = "unknown"  # the answer is being read, so the message must come again


NEW: Final = Seen.NEW


class Generation:
    """A run of ids that is forgotten together. `number` is that of its row, and 0 once it is in a segment."""

    def __init__(self, number: int, first: int, time: int) -> None:
        self.number = number
        self.first = first  # the ordinal of its first id
        self.began = time
        self.time = time  # of its newest id
        self.count = 0  # of its ids that are among the recent


class DedupWindow:
    """The ids that have lately passed one exchange, queue, stream or link."""

    def __init__(self, windows: "DedupWindows", owner: str) -> None:
        self.configure(DedupSettings())
        # A JetStream publisher knows that its id alone decides. Any other may reuse one, and must lose nothing by it.
        self.is_jetstreams = False
        self.is_patient = owner.startswith("link ")  # it can wait for a read, so none holds the loop
        self.memory = 0
        self._windows = windows
        self._journal = windows.journal
        self._owner = owner
        # The seed is never shown to clients, so nobody can craft an id that collides with another's.
        self._seed = self._journal.state.dedup_seed
        self._site_seeds: dict[str, int] = {}
        self._elapsed = 0  # this window's own time, which only `age` moves
        self._buckets = [b""] * _FEWEST_BUCKETS
        self._recent = 0  # how many ids those hold
        self._segments: Segments | None = None
        self._archive: Archive | None = None  # its ids are older than those in the index
        self._generations: deque[Generation] = deque()
        self._open: list[bytes] = []  # the records of the newest generation, while it may grow
        self._forgotten: list[tuple[int, int]] = []  # ranges of ordinals, in order
        self._dirty = False
        self._next = 0
        self._oldest = 0
        # An id that `max_ids` has pushed out, and that passes again, pushes out no other. Else in a replay each would
        # push out the next. So as many again are kept to tell them by.
        self._returning: set[bytes] = set()
        self._returned = 0
        self._returned_until = 0  # the ordinal from which they count like any other

    def configure(self, settings: DedupSettings) -> None:
        self.settings = settings
        # These are read for each message.
        self._is_by_id_and_key = settings.by == ("id", "key")
        self._is_by_id = settings.by == ("id",)
        self._compares_headers = settings.compare is Compare.MESSAGE
        self._passes_conflicts = settings.conflict is Conflict.PASS
        self._max_ids = settings.max_ids or _NO_BOUND

    def when_read(self, callback: Callable[[], None]) -> None:
        """Call back once it is worth checking again what was unknown."""
        self._windows.reader.when_read(callback)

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
        elif self._is_by_id:
            if not message.id:
                return b""
            identity = msgpack.encode((message.attempt, (message.id,)))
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
        """For an id that may be on disk it waits a moment, unless it `is_patient`."""
        seen = self._look_up(mark)
        if self._passes_conflicts and seen is not Seen.REPEAT:
            apart = self._look_up(self._apart(mark))
            if apart is Seen.REPEAT or apart is Seen.UNKNOWN:
                return apart
        return seen

    def add(self, mark: bytes) -> None:
        """Remember an id, in the same commit as whatever else happens in this loop turn."""
        if self._returning or self._returned:
            self._count_return(mark)
        if self._passes_conflicts and self._may_know_id(mark):
            mark = self._apart(mark)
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
        for wanted in (mark, self._apart(mark), mark[:8]):
            records = self._records_near(wanted) or b""
            if self._holds(records, at := records.rfind(wanted)):
                return _ordinal_at(records, at)
        return 0

    def age(self, milliseconds: int) -> None:
        self._elapsed += milliseconds
        self._evict()

    def held_ms(self) -> int:
        """How far back the ids reach."""
        began, first = -1, self._first_held()
        for generation in self._generations:
            if began >= 0 and generation.first > first:
                break
            began = generation.began
        return max(self._elapsed - began, 1) if began >= 0 else 0

    @property
    def is_cut_short(self) -> bool:
        """Whether `max_ids` makes it forget ids that are still within the window."""
        return self._next - self._oldest >= self._max_ids and self.held_ms() < self.settings.window_ms

    def restore(self, segments: list[Segment], generations: list[tuple[int, int, bytes]], forgotten: bytes) -> None:
        if archived := [each for each in segments if each.tag == ARCHIVED]:
            self._open_archive().load(archived)
        if len(archived) < len(segments):
            self._segments = Segments(self._windows.archivist)
            self._segments.load(segments[len(archived) :])
        if segments:
            self._generations.extend([Generation(0, first, time) for each in segments for first, time in each.spans])
            self._next = segments[-1].end
        for number, time, records in generations:
            self._generations.append(generation := Generation(number, _ordinal_at(records, 0), time))
            generation.count = len(records) // RECORD_BYTES
            self._next = _ordinal_at(records, len(records) - RECORD_BYTES) + 1
            for start in range(0, len(records), RECORD_BYTES):
                self._index(records[start : start + RECORD_BYTES])
        self._oldest, self._elapsed = self._generations[0].first, self._generations[-1].time
        self._forgotten = msgpack.decode(forgotten, type=list[tuple[int, int]]) if forgotten else []
        self._account()

    def forget(self, count: int, newer: int) -> None:
        """So many ids, which were added just before the `newer` newest. Not for a stream, whose ordinals have gaps."""
        end = self._back_from(self._next, newer)
        start = max(self._back_from(end, count), self._oldest)
        if start < end:
            before = [(first, min(last, start)) for first, last in self._forgotten if first < start]
            after = [(max(first, end), last) for first, last in self._forgotten if last > end]
            self._set_forgotten([*before, (start, end), *after])

    def forget_all(self) -> None:
        while self._generations:
            self._drop_oldest()
        self._account()

    def shed(self) -> int:
        """Free some memory, in the way that costs the fewest reads. Returns about how many ids that has moved, or 0."""
        recent, segments, archive = self._recent, self._segments, self._archive
        is_mostly_recent = 2 * _RECENT_ID_BYTES * recent > self.memory
        if self._may_move(_SMALLEST_SEGMENT) or (
            is_mostly_recent and self._may_move(_FEWEST_ARCHIVED if segments is None else _SMALLEST_SEGMENT // 4)
        ):
            self._move_recent()
            moved = recent
        elif archive is not None and archive.filter_memory:
            archive.drop_filter()
            moved = _FEWEST_ARCHIVED
        elif segments is not None and segments.can_release:
            self._archive_oldest_segment(segments)
            moved = _MOVED_PER_TURN // 8
        else:
            moved = 0
        self._account()
        return moved

    def _apart(self, mark: bytes) -> bytes:
        """What a conflict that passes is known by. Else a device with one id for all would fill one bucket."""
        return xxh3_64_digest(mark, self._seed + 1) + mark[8:]

    def _look_up(self, mark: bytes) -> Seen:
        records = self._records_near(mark)
        if records is None:
            return Seen.UNKNOWN
        if records.find(mark[:8]) < 0:
            return NEW
        if self._holds(records, records.rfind(mark)):
            return Seen.REPEAT
        at = records.rfind(mark[:8])
        if self._holds(records, at):
            return Seen.CONFLICT
        if not at % RECORD_BYTES and self._oldest <= _ordinal_at(records, at) < self._first_held():
            if len(self._returning) >= _MOST_RETURNING:  # they never came to be added
                self._returning.clear()
            self._returning.add(mark[:8])
        return NEW

    def _count_return(self, mark: bytes) -> None:
        if mark[:8] in self._returning:
            self._returning.remove(mark[:8])
            if not self._returned:
                self._returned_until = self._next + self._max_ids
            if self._returned < self._max_ids:
                self._returned, self._returned_until = self._returned + 1, self._returned_until + 1
        elif self._next >= self._returned_until:
            self._returned = 0

    def _first_held(self) -> int:
        return max(self._oldest, self._next - self._max_ids - self._returned)

    def _may_know_id(self, mark: bytes) -> bool:
        """If in doubt, it does."""
        records = self._records_near(mark)
        return records is None or records.find(mark[:8]) >= 0

    def _records_near(self, mark: bytes) -> bytes | None:
        """Records among which are all that have this mark's id, the oldest first. None while they are being read."""
        records, segments, archive = self._buckets[self._place_of(mark)], self._segments, self._archive
        if segments is not None:
            numbers, records = segments.parts_with(mark), segments.unwritten_near(mark) + records
            if archive is not None:
                numbers = archive.parts_with(mark) + numbers
        elif archive is not None:
            numbers = archive.parts_with(mark)
        else:
            return records
        if not numbers:
            return records
        older = self._windows.reader.find(mark[:8], numbers, not self.is_patient)
        return None if older is None else older + records

    def _holds(self, records: bytes, at: int) -> bool:
        if at < 0 or at % RECORD_BYTES:
            return False
        ordinal = _ordinal_at(records, at)
        for start, end in self._forgotten:
            if start <= ordinal < end:
                return False
        return ordinal >= self._first_held()

    def _back_from(self, ordinal: int, count: int) -> int:
        """The ordinal of the id that is so many before this one, among those that are not forgotten."""
        for start, end in reversed(self._forgotten):
            if start < ordinal and count > ordinal - end:
                count, ordinal = count - max(ordinal - end, 0), start
        return ordinal - count

    def _set_forgotten(self, ranges: list[tuple[int, int]]) -> None:
        self._forgotten = ranges
        self._windows.records.put(_FORGOTTEN_RECORD, self._owner.encode(), msgpack.encode(ranges) if ranges else None)

    def _index(self, record: bytes) -> None:
        self._recent += 1
        if len(self._buckets) < BUCKETS and self._recent > _GROWTH * len(self._buckets):
            self._spread()
        place = self._place_of(record)
        bucket = self._buckets[place]
        # Trimming at every fourth length spreads its cost, and leaves a bucket few stale records.
        if self._oldest and not len(bucket) % (4 * RECORD_BYTES):
            start = 0
            while start < len(bucket) and _ordinal_at(bucket, start) < self._oldest:
                start += RECORD_BYTES
            bucket = bucket[start:]
        self._buckets[place] = bucket + record

    def _spread(self) -> None:
        crowded, self._buckets = self._buckets, [b""] * (len(self._buckets) * _GROWTH)
        for bucket in crowded:
            for start in range(0, len(bucket), RECORD_BYTES):
                record = bucket[start : start + RECORD_BYTES]
                self._buckets[self._place_of(record)] += record

    def _place_of(self, mark: bytes) -> int:
        return (mark[0] << 8 | mark[1]) % len(self._buckets)

    def _write(self) -> None:
        self._save_open()
        self._evict()
        if self._may_move(self._windows.segment_ids(0 if self._segments is None else self._segments.count)):
            self._move_recent()
        self._account()
        self._windows.make_room()

    def _save_open(self) -> None:
        if self._dirty and self._open:
            generation = self._generations[-1]
            generation.time, generation.count = self._elapsed, len(self._open)
            row = msgpack.encode((self._owner, generation.time, b"".join(self._open)))
            self._journal.put(rows.DEDUP, generation.number, row)
            if generation.count >= _IDS_PER_GENERATION:
                self._open = []
        self._dirty = False

    def _may_move(self, least: int) -> bool:
        return self._recent >= least and not (self._segments is not None and self._segments.is_busy)

    def _move_recent(self) -> None:
        """To the disk. While memory is in demand, only a large window gets an index."""
        self._save_open()
        is_small = self._recent < 2 * _SMALLEST_SEGMENT and (
            self._recent < _SMALLEST_SEGMENT or self._archive is None or self._archive.count < _WORTH_AN_INDEX
        )
        if self._segments is None and is_small and self._windows.is_in_demand:
            spans = self._join_generations(0, self._next, True)
            self._open_archive().add(self._owner, b"".join(self._buckets), self._next, spans)
        else:
            while len(self._buckets) < BUCKETS:
                self._spread()
            if self._segments is None:
                self._segments = Segments(self._windows.archivist)
            self._segments.add(self._owner, self._buckets, self._next, self._recent, self._end_segment)
            if len(self._segments.all) > MOST_SEGMENTS:
                self._archive_oldest_segment(self._segments)
        self._buckets = [b""] * (BUCKETS if self._recent > BUCKETS else _FEWEST_BUCKETS)
        self._recent, self._open = 0, []
        for generation in self._generations:
            generation.count = 0

    def _open_archive(self) -> Archive:
        if self._archive is None:
            self._archive = Archive(self._windows.archivist, self._end_merge)
        return self._archive

    def _archive_oldest_segment(self, segments: Segments) -> None:
        self._open_archive().adopt(segments.release_oldest())
        if not segments.all:
            self._segments = None

    def _end_segment(self, segment: Segment) -> None:
        """Its generations' rows go in the commit that makes it whole."""
        segment.spans = self._join_generations(0, segment.end, True)
        save_segment(self._journal, segment)

    def _end_merge(self, segment: Segment, first: int) -> None:
        segment.spans = self._join_generations(first, segment.end, False)

    def _join_generations(self, first: int, end: int, have_rows: bool) -> list[tuple[int, int]]:
        """Of those that are now in one segment, all that are close in time become one. Returns its spans."""
        kept: deque[Generation] = deque()
        spans: list[Generation] = []
        close = self.settings.window_ms // _GENERATIONS_PER_WINDOW + 1
        for generation in self._generations:
            if bool(generation.number) == have_rows and first <= generation.first < end:
                if have_rows:
                    self._journal.put(rows.DEDUP, generation.number, None)
                    generation.number = 0
                if spans and generation.time // close == spans[-1].time // close:
                    spans[-1].time = generation.time
                    continue
                spans.append(generation)
            kept.append(generation)
        self._generations = kept
        return [(span.first, span.time) for span in spans]

    def _evict(self) -> None:
        if self._dirty:
            return
        generations, window_ms = self._generations, self.settings.window_ms
        if generations and self._elapsed - generations[-1].began > window_ms // _GENERATIONS_PER_WINDOW:
            self._open = []
        while generations and (
            self._elapsed - generations[0].time > window_ms
            or (len(generations) > 1 and self._first_held() - generations[1].first >= self._max_ids)
        ):
            self._drop_oldest()
            self._account()

    def _drop_oldest(self) -> None:
        generation = self._generations.popleft()
        if generation.number:
            self._journal.put(rows.DEDUP, generation.number, None)
        self._recent -= generation.count
        self._oldest = self._generations[0].first if self._generations else self._next
        if self._forgotten and self._forgotten[0][1] <= self._oldest:
            self._set_forgotten([each for each in self._forgotten if each[1] > self._oldest])
        if self._segments is not None:
            self._segments.drop_before(self._oldest)
            if not self._segments.all:
                self._segments = None
        if self._archive is not None:
            self._archive.drop_before(self._oldest)
            if not self._archive.all:
                self._archive = None
        if not self._generations:
            self._buckets, self._open, self._recent = [b""] * _FEWEST_BUCKETS, [], 0

    def _account(self) -> None:
        memory = _RECENT_ID_BYTES * self._recent + (0 if self._segments is None else self._segments.memory)
        if self._archive is not None:
            memory += self._archive.memory
        self._windows.memory += memory - self.memory
        self.memory = memory
        if not self.is_patient:
            is_on_disk = self._segments is not None or self._archive is not None
            self._windows.note_reads(self, is_on_disk, self._archive is not None and self._archive.needs_reads)


def _ordinal_at(records: bytes, at: int) -> int:
    ordinal: int = _ORDINAL.unpack_from(records, at + 16)[0]
    return ordinal


def _memory_for(segment: Segment) -> int:
    return index_cost(segment) if segment.tag != ARCHIVED else filter_cost(segment) if segment.has_filter else 0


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
    """Hands each exchange, queue and link what it stored, and keeps them all within their share of the memory."""

    def __init__(
        self,
        journal: Journal,
        records: Records,
        room: Callable[[], int],
        spawn: Spawn,
        fill_turn: Callable[[], None],
        on_reading: Callable[[bool], None],
    ) -> None:
        """`on_reading` is told whether a publisher's message may well need a read."""
        self.journal = journal
        self.records = records
        self.reader = IdReader(journal, spawn, fill_turn, self._tell_reading)
        self.archivist = Archivist(journal, spawn)
        self.memory = 0
        self.largest_segment = _NO_BOUND
        self._room = room
        self._on_reading = on_reading
        self._loop = asyncio.get_running_loop()
        self._is_making_room = False
        self.on_disk: set[DedupWindow] = set()  # those with ids there that publishers may wait for
        self._reading: set[DedupWindow] = set()  # those of them that read even for a new id
        self._all: dict[DedupWindow, None] = {}
        self._unopened: dict[str, DedupWindow] = {}
        segments, generations, forgotten = (
            self._scan_segments(),
            self._scan_generations(),
            records.take(_FORGOTTEN_RECORD),
        )
        self._fit(list(segments.values()))
        for owner in {**segments, **generations}:
            window = self._unopened[owner] = DedupWindow(self, owner)
            window.restore(segments.get(owner, []), generations.get(owner, []), forgotten.pop(owner.encode(), b""))
        for key in forgotten:
            records.put(_FORGOTTEN_RECORD, key, None)

    @property
    def is_in_demand(self) -> bool:
        """Their share of the memory."""
        return self.memory > self._room() // 4

    def note_reads(self, window: DedupWindow, is_on_disk: bool, needs_reads: bool) -> None:
        if is_on_disk != (window in self.on_disk):
            self.on_disk ^= {window}
        if needs_reads != (window in self._reading):
            self._reading ^= {window}
            self._loop.call_soon(self._tell_reading)

    def segment_ids(self, on_disk: int) -> int:
        """How many recent ids make a segment, for a window with so many in segments. Fewer once memory is in demand."""
        wanted = max(self._room() // _ROOM_PER_SEGMENT_ID, _SMALLEST_SEGMENT)
        if self.is_in_demand:
            wanted = min(wanted, max(on_disk // 8, _SMALLEST_SEGMENT))
        return min(wanted, self.largest_segment)

    def change(self, window: DedupWindow | None, owner: str, settings: DedupSettings | None) -> DedupWindow | None:
        """The window to use from now on, keeping its ids where dedup stays on."""
        if settings is None:
            if window is not None:
                window.forget_all()
                self._all.pop(window, None)
            return None
        window = window or self._unopened.pop(owner, None) or DedupWindow(self, owner)
        window.configure(settings)
        self._all[window] = None
        return window

    def drop_unopened(self) -> None:
        for window in self._unopened.values():
            window.forget_all()
        self._unopened.clear()

    def make_room(self) -> None:
        if self.memory > self._room() and not self._is_making_room:
            self._is_making_room = True
            self._loop.call_soon(self._shed)

    def _shed(self) -> None:
        """The largest windows give way. They go a little below the share, so that this is seldom needed."""
        room, moved = self._room(), 0
        windows = [window for window in self._all if window.memory]
        largest = [(-window.memory, at) for at, window in enumerate(windows)]
        heapify(largest)
        while self.memory > room - room // 32 and largest and moved < _MOVED_PER_TURN:
            at = largest[0][1]
            if more := windows[at].shed():
                moved += more
                heapreplace(largest, (-windows[at].memory, at))
            elif windows[at].memory > self.memory - room:
                break  # it is writing a segment, and can then give way itself
            else:
                heappop(largest)
        self._is_making_room = moved >= _MOVED_PER_TURN
        if self._is_making_room:
            self._loop.call_soon(self._shed)

    def _tell_reading(self) -> None:
        self._on_reading(self.journal.store.waits_for_disk and (bool(self._reading) or self.reader.has_blocked_lately))

    def _fit(self, windows: list[list[Segment]]) -> None:
        """The share may have shrunk since the last start. Each window then loads only the newest of its indexes."""
        costs = [[_memory_for(segment) for segment in segments] for segments in windows]
        total, room = sum(map(sum, costs)), self._room()
        for segments, each_cost in zip(windows, costs, strict=True):
            excess = sum(each_cost) * (total - room) // max(total, 1)
            for segment, cost in zip(segments, each_cost, strict=True):
                if excess > 0 and cost:
                    self.archivist.delete_index(segment)
                    save_segment(self.journal, segment)
                    excess -= cost

    def _scan_segments(self) -> dict[str, list[Segment]]:
        found: dict[str, list[Segment]] = {}
        for number, payload in self.journal.scan(rows.DEDUP_SEGMENT):
            segment = None if payload is None else msgpack.decode(payload, type=Segment)
            if segment is None:
                log.error("dedup segment %d in the store is damaged; repeats of the ids that it held will pass", number)
            if segment is None or not segment.spans:  # the ids of one that was not finished are still where they were
                self.archivist.delete(segment or Segment(number, "", 0, 0, 0))
            else:
                found.setdefault(segment.owner, []).append(segment)
        return {owner: sorted(segments, key=lambda each: each.end) for owner, segments in found.items()}

    def _scan_generations(self) -> dict[str, list[tuple[int, int, bytes]]]:
        found: dict[str, list[tuple[int, int, bytes]]] = {}
        decode = msgpack.Decoder(tuple[str, int, bytes]).decode
        for number, payload in self.journal.scan(rows.DEDUP):
            if payload is None:
                report_damage(number)
                self.journal.put(rows.DEDUP, number, None)
            else:
                owner, time, records = decode(payload)
                found.setdefault(owner, []).append((number, time, records))
        return found
