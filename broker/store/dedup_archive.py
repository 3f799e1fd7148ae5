"""The dedup ids that have no place in an index: those of small windows, and the oldest once memory is short.

An archived segment shares its records out among any number of parts, by the start of their marks. So an id can be in
only one row of each. A small segment has a filter in memory, with four bytes of each id, which spares a new id that
read. Segments of like size are merged in the background, so that their number grows only logarithmically.
"""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Final

from msgspec import msgpack

from broker.store import rows
from broker.store.dedup_reader import RECORD_BYTES, Spawn, report_damage
from broker.store.dedup_summary import ARCHIVED, PARTS, Segment
from broker.store.journal import Journal

_IDS_PER_PART: Final = 128
_FILTER_BYTES: Final = 4
_PART_COST: Final = 48
_SEGMENT_COST: Final = 600  # with its spans
_MOST_FILTERED: Final = 65_536  # ids in one segment, whose filter is one row
_FEWEST_MERGED: Final = 4
_MOST_MERGED: Final = 16
_PARTS_PER_STEP: Final = 32
_PARTS_PER_COMMIT: Final = 128
_DELETIONS_PER_COMMIT: Final = 1024
_PART_BYTES: Final = _IDS_PER_PART * RECORD_BYTES

_split: Final = msgpack.Decoder(list[bytes]).decode


def save_segment(journal: Journal, segment: Segment) -> None:
    journal.put(rows.DEDUP_SEGMENT, segment.number, msgpack.encode(segment))


def trim_spans(journal: Journal, segment: Segment, ordinal: int) -> None:
    """So that a start does not bring back the ids before this one."""
    if len(spans := segment.spans) > 1 and spans[0][0] < ordinal:
        segment.spans = [span for span in spans if span[0] >= ordinal]
        save_segment(journal, segment)


def _position(records: bytes, at: int) -> int:
    return records[at] << 24 | records[at + 1] << 16 | records[at + 2] << 8 | records[at + 3]


def _share_out(records: bytes, parts: int, first: int, into: list[list[bytes]]) -> None:
    """`into` is for the parts from `first` on. Records of other parts are left out."""
    for at in range(0, len(records), RECORD_BYTES):
        place = (_position(records, at) * parts >> 32) - first
        if 0 <= place < len(into):
            into[place].append(records[at : at + RECORD_BYTES])


class Archive:
    """One window's archived segments, oldest first. `merged` must give a new segment its spans."""

    def __init__(self, archivist: "Archivist", merged: Callable[[Segment, int], None]) -> None:
        self.all: list[Segment] = []
        self.count = 0  # of their ids
        self.filter_memory = 0
        self._archivist = archivist
        self._journal = archivist.journal
        self._merged = merged
        self._filters: dict[int, list[bytes]] = {}  # by segment, and then by part
        self._merges: dict[int, Merge] = {}  # by each segment that is being merged

    @property
    def memory(self) -> int:
        return self.filter_memory + _SEGMENT_COST * len(self.all)

    @property
    def needs_reads(self) -> bool:
        """Even for a new id."""
        return len(self._filters) < len(self.all)

    def load(self, segments: list[Segment]) -> None:
        """It blocks, so it is for start-up."""
        for segment in segments:
            found = self._journal.read_at_start(rows.DEDUP_INDEX, [segment.number]) if segment.has_filter else {}
            self._insert(len(self.all), segment, _split(found[segment.number]) if found else [])
        self._plan()

    def parts_with(self, mark: bytes) -> list[int]:
        """The rows that may have this mark's id, the oldest first."""
        position, wanted = _position(mark, 0), mark[4:8]
        found: list[int] = []
        for segment in self.all:
            part, known = position * segment.parts >> 32, self._filters.get(segment.number)
            if known is None or known[part].find(wanted) >= 0:
                found.append(segment.number + part)
        return found

    def add(self, owner: str, records: bytes, end: int, spans: list[tuple[int, int]]) -> None:
        """All in the next commit, so it is for a few."""
        segment = self._archivist.new_segment(owner, end, len(records) // RECORD_BYTES)
        parts: list[list[bytes]] = [[] for _ in range(segment.parts)]
        _share_out(records, segment.parts, 0, parts)
        segment.spans, segment.has_filter = spans, True
        self._store(len(self.all), segment, self._archivist.write(segment, 0, parts))

    def adopt(self, segment: Segment) -> None:
        """One that has left the index. Its records stay where they are."""
        self._store(len(self.all), segment, [])

    def drop_filter(self) -> None:
        """The oldest."""
        segment = next(each for each in self.all if each.number in self._filters)
        self._forget_filter(segment)
        self._archivist.delete_index(segment)
        save_segment(self._journal, segment)
        self._plan()

    def drop_before(self, ordinal: int) -> None:
        while self.all and self.all[0].end <= ordinal:
            if (merge := self._merges.get(self.all[0].number)) is not None:
                self._end(merge)
                self._archivist.delete(merge.whole)
            self._remove(self.all[0])
        if self.all:
            trim_spans(self._journal, self.all[0], ordinal)

    def complete(self, merge: "Merge") -> None:
        self._end(merge)
        at, first = self.all.index(merge.inputs[0]), merge.inputs[0].spans[0][0]
        has_filter = all(each.number in self._filters for each in merge.inputs)
        for segment in merge.inputs:
            self._remove(segment)
        self._merged(merge.whole, first)
        self._store(at, merge.whole, merge.filter if has_filter else [])

    def _store(self, at: int, segment: Segment, known: list[bytes]) -> None:
        self._insert(at, segment, known)
        if known:
            self._journal.put(rows.DEDUP_INDEX, segment.number, msgpack.encode(known))
        save_segment(self._journal, segment)
        self._plan()

    def _insert(self, at: int, segment: Segment, known: list[bytes]) -> None:
        self.all.insert(at, segment)
        self.count += segment.count
        segment.has_filter = bool(known)
        if known:
            self._filters[segment.number] = known
            self.filter_memory += filter_cost(segment)

    def _remove(self, segment: Segment) -> None:
        self.all.remove(segment)
        self.count -= segment.count
        self._forget_filter(segment)
        self._archivist.delete(segment)

    def _forget_filter(self, segment: Segment) -> None:
        if self._filters.pop(segment.number, None) is not None:
            self.filter_memory -= filter_cost(segment)

    def _end(self, merge: "Merge") -> None:
        merge.is_over = True
        for segment in merge.inputs:
            del self._merges[segment.number]

    def _plan(self) -> None:
        end = len(self.all)
        while end >= _FEWEST_MERGED:
            inputs = self._mergeable_before(end)
            if len(inputs) < _FEWEST_MERGED:
                end -= 1
                continue
            merge = self._archivist.merge(self, inputs)
            for segment in inputs:
                self._merges[segment.number] = merge
            end -= len(inputs)

    def _mergeable_before(self, end: int) -> list[Segment]:
        """Neighbours, each not much larger than all the newer ones together."""
        start, count, has_filter = end, 0, self.all[end - 1].has_filter
        while start and end - start < _MOST_MERGED:
            older = self.all[start - 1]
            if older.number in self._merges or older.has_filter != has_filter or 0 < 3 * count < 2 * older.count:
                break
            if has_filter and count + older.count > _MOST_FILTERED:
                break
            start, count = start - 1, count + older.count
        # The oldest is left to age out, or ids would be carried along for ever.
        return self.all[max(start, 1) : end]


def filter_cost(segment: Segment) -> int:
    return _FILTER_BYTES * segment.count + _PART_COST * segment.parts


class Merge:
    """Some neighbouring segments on their way into one."""

    def __init__(self, archive: Archive, inputs: list[Segment], whole: Segment) -> None:
        self.archive = archive
        self.inputs = inputs
        self.whole = whole
        self.filter: list[bytes] = []
        self.written = 0  # parts
        self.is_over = False


class Archivist:
    """Merges and deletes the segments of all windows, a little for each commit."""

    def __init__(self, journal: Journal, spawn: Spawn) -> None:
        self.journal = journal
        self.is_busy = False
        self._spawn = spawn
        self._merges: list[tuple[int, int, Merge]] = []  # a heap, so that a long one holds up no short one
        self._doomed: list[Segment] = []

    def new_segment(self, owner: str, end: int, count: int) -> Segment:
        parts = count // _IDS_PER_PART + 1
        # If its summary is damaged, the usual number of parts is deleted, and those must be no other's.
        return Segment(self.journal.new_number(max(parts, PARTS)), owner, ARCHIVED, end, count, [], parts)

    def write(self, segment: Segment, first: int, parts: list[list[bytes]]) -> list[bytes]:
        """Returns the filter of these parts, if the segment is to have one."""
        for at, records in enumerate(parts):
            self.journal.put(rows.DEDUP_RECORDS, segment.number + first + at, b"".join(records))
        return [b"".join([record[4:8] for record in records]) for records in parts] if segment.has_filter else []

    def merge(self, archive: Archive, inputs: list[Segment]) -> Merge:
        whole = self.new_segment(inputs[0].owner, inputs[-1].end, sum([each.count for each in inputs]))
        whole.has_filter = inputs[0].has_filter
        merge = Merge(archive, inputs, whole)
        heappush(self._merges, (whole.count, whole.number, merge))
        self._begin()
        return merge

    def delete_index(self, segment: Segment) -> None:
        """Or its filter."""
        for part in range(int(segment.has_filter) if segment.tag == ARCHIVED else PARTS):
            self.journal.put(rows.DEDUP_INDEX, segment.number + part, None)
        segment.tag, segment.has_filter = ARCHIVED, False

    def delete(self, segment: Segment) -> None:
        self.delete_index(segment)
        segment.spans = []
        if segment.parts <= PARTS:
            self._delete_parts(segment)
        else:
            save_segment(self.journal, segment)  # a start goes on with it
            self._doomed.append(segment)
            self._begin()

    def _delete_parts(self, segment: Segment) -> None:
        """The last ones."""
        left = max(segment.parts - _DELETIONS_PER_COMMIT, 0)
        for part in range(left, segment.parts):
            self.journal.put(rows.DEDUP_RECORDS, segment.number + part, None)
        self.journal.freed_bytes += (segment.parts - left) * _PART_BYTES
        segment.parts = left
        self.journal.put(rows.DEDUP_SEGMENT, segment.number, msgpack.encode(segment) if left else None)

    def _begin(self) -> None:
        if not self.is_busy:
            self.is_busy = True
            self._spawn(self._work())

    async def _work(self) -> None:
        while self._merges or self._doomed:
            if self._doomed:
                self._delete_parts(self._doomed[-1])
                if not self._doomed[-1].parts:
                    self._doomed.pop()
            written = 0
            while self._merges and written < _PARTS_PER_COMMIT and not self.journal.is_short_of_disk:
                entry = heappop(self._merges)
                written += await self._step(entry[2])
                if not entry[2].is_over:
                    heappush(self._merges, entry)
            if self.journal.is_short_of_disk and not self._doomed:  # a merge needs room for a copy
                await asyncio.sleep(1)
            await self.journal.committed()
        self.is_busy = False

    async def _step(self, merge: Merge) -> int:
        """Returns how many parts it has written."""
        if merge.is_over:
            return 0
        whole, first = merge.whole, merge.written
        end = min(first + _PARTS_PER_STEP, whole.parts)
        numbers = [
            each.number + part
            for each in merge.inputs
            for part in range(first * each.parts // whole.parts, -(-end * each.parts // whole.parts))
        ]
        found: dict[int, bytes] = {}
        for at in range(0, len(numbers), PARTS):
            found |= await self.journal.read(rows.DEDUP_RECORDS, numbers[at : at + PARTS])
        if merge.is_over:
            return 0
        if not first:
            save_segment(self.journal, whole)  # so that a start after a crash can delete its rows
        parts: list[list[bytes]] = [[] for _ in range(first, end)]
        for number in numbers:
            if number in found:
                _share_out(found[number], whole.parts, first, parts)
            else:
                report_damage(number)
        merge.filter += self.write(whole, first, parts)
        merge.written = end
        if end == whole.parts:
            merge.archive.complete(merge)
        return end - first
