"""A dedup window's older ids: in segments on disk, behind an index of five bytes for each.

A record is a mark and its ordinal. The first byte of the mark picks a segment's part, which is two rows: the records,
and their index entries by the second byte. An entry is the next four bytes and the segment's tag. So a new id almost
never costs a read, and a start loads the index without looking at any id.
"""

import logging
from array import array
from collections.abc import Callable
from itertools import accumulate
from operator import add
from typing import Final

from msgspec import msgpack

from broker.store import rows
from broker.store.dedup_archive import Archivist, save_segment, trim_spans
from broker.store.dedup_reader import RECORD_BYTES
from broker.store.dedup_summary import PARTS, Segment

log = logging.getLogger("crossdock.store")

BUCKETS: Final = 1 << 16
MOST_SEGMENTS: Final = 250  # a tag is one byte, and is used again only long after its entries have gone
_PER_PART: Final = BUCKETS // PARTS
_ENTRY_BYTES: Final = 5
_BUCKET_BYTES: Final = 5
_PARTS_PER_COMMIT: Final = 8

_split: Final = msgpack.Decoder(list[bytes]).decode


def index_cost(segment: Segment) -> int:
    return _ENTRY_BYTES * segment.count


class Segments:
    """One window's segments, oldest first, as far as they are in its index."""

    def __init__(self, archivist: Archivist) -> None:
        self.all: list[Segment] = []
        self.count = 0  # of their ids
        self._archivist = archivist
        self._journal = archivist.journal
        # For each part, the entries of all its buckets, and where each bucket begins.
        self._entries = [b""] * PARTS
        self._starts = [array("I", [0] * (_PER_PART + 1))] * PARTS
        self._by_tag: dict[int, Segment] = {}
        self._last_tag = 0
        self._has_stale = False  # entries of segments that have gone
        # A pass through the parts writes a new segment, if there is one, and takes stale entries out.
        self._next_part = PARTS
        self._is_trimming = False
        self._new: Segment | None = None
        self._unwritten: list[bytes] = []  # its records, by bucket
        self._written: Callable[[Segment], None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._next_part < PARTS

    @property
    def memory(self) -> int:
        return BUCKETS * _BUCKET_BYTES + _ENTRY_BYTES * self.count

    def load(self, segments: list[Segment]) -> None:
        """It blocks, so it is for start-up."""
        self.all, self._by_tag, self._last_tag = segments, {each.tag: each for each in segments}, segments[-1].tag
        self.count = sum([segment.count for segment in segments])
        for part in range(PARTS):
            numbers = [segment.number + part for segment in segments]
            found = self._journal.read_at_start(rows.DEDUP_INDEX, numbers)
            if len(found) < len(numbers):
                log.error("a dedup index in the store is damaged; repeats of the ids that it held will pass")
            if found:
                columns = [_split(found[number]) for number in numbers if number in found]
                self._set_part(part, list(map(b"".join, zip(*columns, strict=True))))

    def parts_with(self, mark: bytes) -> list[int]:
        """The rows that may have this mark's id, the oldest first. As a rule there are none."""
        part, bucket = mark[0], mark[1]
        entries, starts, wanted = self._entries[part], self._starts[part], mark[2:6]
        found: list[int] = []
        end = starts[bucket + 1]
        at = entries.find(wanted, starts[bucket], end)
        while at >= 0:
            segment = None if at % _ENTRY_BYTES else self._by_tag.get(entries[at + 4])
            if segment is not None and segment.number + part not in found:
                found.append(segment.number + part)
            at = entries.find(wanted, at + 1, end)
        return found

    def unwritten_near(self, mark: bytes) -> bytes:
        """The records of this mark's bucket that the newest segment has yet to write."""
        return self._unwritten[mark[0] * _PER_PART + mark[1]] if self._unwritten else b""

    def add(self, owner: str, buckets: list[bytes], end: int, count: int, written: Callable[[Segment], None]) -> None:
        """Not while `is_busy`. The rows take several commits, and `written` is called in the last."""
        self._last_tag = (self._last_tag + 1) % 256
        segment = self._new = Segment(self._journal.new_number(PARTS), owner, self._last_tag, end, count)
        self.all.append(segment)
        self.count += count
        self._by_tag[segment.tag], self._unwritten, self._written = segment, buckets, written
        save_segment(self._journal, segment)  # so that a start after a crash can delete its rows
        self._begin_pass()

    @property
    def can_release(self) -> bool:
        return self.all[0] is not self._new

    def release_oldest(self) -> Segment:
        """It leaves the index, and keeps its records."""
        segment = self._take_oldest()
        self._archivist.delete_index(segment)
        self.drop_before(0)
        return segment

    def drop_before(self, ordinal: int) -> None:
        while self.all and self.all[0].end <= ordinal:
            self._archivist.delete(self._take_oldest())
        if self.all:
            trim_spans(self._journal, self.all[0], ordinal)
        if self._has_stale and self.all and not self.is_busy:
            self._begin_pass()

    def _take_oldest(self) -> Segment:
        segment = self.all.pop(0)
        self.count -= segment.count
        del self._by_tag[segment.tag]
        if segment is self._new:
            self._new, self._unwritten = None, []
        self._has_stale = True
        return segment

    def _begin_pass(self) -> None:
        self._next_part, self._is_trimming, self._has_stale = 0, self._has_stale, False
        self._journal.defer(self._go_on)

    def _go_on(self) -> None:
        for part in range(self._next_part, self._next_part + _PARTS_PER_COMMIT):
            buckets = self._buckets_of(part)
            if self._new is not None:
                buckets = list(map(add, buckets, self._write(self._new, part)))
            self._set_part(part, buckets)
        self._next_part = self._next_part + _PARTS_PER_COMMIT if self.all else PARTS
        if self.is_busy:
            self._journal.after_commit(lambda: self._journal.defer(self._go_on))
            return
        segment, self._new, self._unwritten = self._new, None, []
        if segment is not None and self._written is not None:
            self._written(segment)
        self.drop_before(0)

    def _buckets_of(self, part: int) -> list[bytes]:
        entries, starts = self._entries[part], self._starts[part].tolist()
        buckets: list[bytes] = []
        for at in range(_PER_PART):
            start, end = starts[at], starts[at + 1]
            while self._is_trimming and start < end and entries[start + 4] not in self._by_tag:
                start += _ENTRY_BYTES
            buckets.append(entries[start:end])
        return buckets

    def _set_part(self, part: int, buckets: list[bytes]) -> None:
        self._entries[part], self._starts[part] = (
            b"".join(buckets),
            array("I", accumulate(map(len, buckets), initial=0)),
        )

    def _write(self, segment: Segment, part: int) -> list[bytes]:
        """Returns the entries by bucket."""
        start, tag = part * _PER_PART, bytes([segment.tag])
        buckets = self._unwritten[start : start + _PER_PART]
        entries = [
            b"".join([bucket[at + 2 : at + 6] + tag for at in range(0, len(bucket), RECORD_BYTES)])
            for bucket in buckets
        ]
        self._journal.put(rows.DEDUP_RECORDS, segment.number + part, b"".join(buckets))
        self._journal.put(rows.DEDUP_INDEX, segment.number + part, msgpack.encode(entries))
        self._unwritten[start : start + _PER_PART] = [b""] * _PER_PART
        return entries
