"""The chunks of one stream: appending to the last, removing from any, and storing what changed."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from typing import Final, TypeVar

from msgspec import Raw, msgpack

from broker.model.errors import Reason, Refused
from broker.model.message import Message, size_of
from broker.runtime.context import Context
from broker.store import StoreError
from broker.store.blocks import ERASED, MAX_BLOCK_BYTES, MIN_BLOCK_BYTES, decode_message
from broker.store.stream_chunks import Chunk, ChunkIndex, ChunkRows, strike
from broker.streams.records import BOUNDS_RECORD, LogBounds

log = logging.getLogger("crossdock.store")

T = TypeVar("T")

_CLOCK_STEP_US: Final = 1_000_000
_PLACE_BYTES: Final = 200  # the objects around one message of the open chunk

_encode: Final = msgpack.Encoder().encode


class Log:
    """The messages of one stream, as a list of chunks."""

    def __init__(self, context: Context, number: int, place: str, changed: Callable[[], None]) -> None:
        self.chunks: list[Chunk] = []  # none of them empty
        self.first = 1
        self.last = 0
        self.committed = 0
        self.count = 0
        self.size = 0
        self.last_us = 0
        self.last_id = b""
        self.damaged = 0
        self.has_new_holes = False  # the latest commit removed messages after the first; its followers reset this
        self._context = context
        self._chunk_store = context.chunk_store
        self._max_span = context.stream_limits.chunk_messages
        self._number = number
        self._place = place
        self._changed = changed  # called after each commit that changed it
        self._open: Chunk | None = None
        self._index = ChunkIndex(0, 0, 0, 0)  # these three are the open chunk's
        self._block: list[Raw] = []
        self._block_bytes = 0
        self._is_open_unsaved = False
        self._resident = 0
        self._skew_us = 0
        self._next_us = 0
        self._unsaved: dict[int, Chunk] = {}
        self._has_unwritten_holes = False
        self._is_dirty = False
        self._is_deleted = False
        self._written = 0

    def restore(self, chunks: list[Chunk], bounds: LogBounds | None) -> None:
        stored = bounds or LogBounds()
        gone = [chunk for chunk in chunks if not chunk.live or chunk.first + chunk.span <= stored.first]
        self._chunk_store.sweep(gone)
        self.chunks = [chunk for chunk in chunks if chunk.live and chunk.first + chunk.span > stored.first]
        self.last = max(stored.last, chunks[-1].first + chunks[-1].span - 1 if chunks else 0)
        self.committed = self._written = self.last
        self.last_us, self.last_id = stored.last_us, stored.last_id
        self.count = sum([chunk.live for chunk in self.chunks])
        self.size = sum([chunk.size for chunk in self.chunks])
        self._find_first()
        self.measure_reach()
        if stored.count > self.count:
            self._report_damage(stored.count - self.count, "")
            self._touch()

    # Appending

    def read_clock(self) -> None:
        """Before the appends of one loop turn. Where the wall clock was set, a new chunk begins."""
        clock = self._context.clock
        wall_us = clock.wall_us()
        self._skew_us = wall_us - clock.now() * 1000
        went_back = self.last_us - wall_us > _CLOCK_STEP_US
        if self._open is not None and (went_back or abs(self._skew_us - self._open.skew_us) > _CLOCK_STEP_US):
            self._seal()
        self._next_us = wall_us if went_back else max(wall_us, self.last_us + 1)

    def append(self, message: Message) -> None:
        encoded: bytes = _encode(message)
        key, chunk, time_us = message.key, self._open, self._next_us
        size = len(message.body) + len(key) + len(message.properties)  # `size_of`, which is not compiled
        if chunk is None or self._block_bytes + len(encoded) > MAX_BLOCK_BYTES or len(self._block) >= self._max_span:
            chunk = self._open_next()
        self.last_us = chunk.newest_us = time_us
        self._next_us = time_us + 1  # so that a time names one message
        if time_us > chunk.reach_us:
            chunk.reach_us = time_us
        index = self._index
        index.keys.append(key)
        index.sizes.append(size)
        index.delays.append(time_us - index.base_us)
        self._block.append(Raw(encoded))
        self._block_bytes += len(encoded)
        chunk.span = len(self._block)
        chunk.live += 1
        chunk.size += size
        self.last += 1
        self.count += 1
        self.size += size
        self.last_id = message.id
        self._is_open_unsaved = True
        if not self._is_dirty:
            self._touch()

    # Finding

    def position_of(self, sequence: int) -> int:
        """Where in `chunks` the first one is that ends at this sequence number or later."""
        return bisect_right(self.chunks, sequence, key=lambda chunk: chunk.first + chunk.span)

    def holds(self, sequence: int) -> bool:
        if not self.first <= sequence <= self.last or (position := self.position_of(sequence)) == len(self.chunks):
            return False
        chunk = self.chunks[position]
        return sequence >= chunk.first and chunk.holds(sequence - chunk.first)

    def count_between(self, first: int, last: int) -> int:
        first, last = max(first, self.first), min(last, self.last)
        if first > last or self.count == self.last + 1 - self.first:
            return max(last + 1 - first, 0)
        chunks = self.chunks[self.position_of(first) : self.position_of(last) + 1]
        at_the_ends = [len(chunk.places(first, last)) for chunk in chunks[:1] + chunks[1:][-1:]]
        return sum(at_the_ends) + sum([chunk.live for chunk in chunks[1:-1]])

    def holes(self) -> list[int]:
        """The sequence numbers between the first and the last whose messages were removed."""
        found: list[int] = []
        start = self.first
        for chunk in self.chunks:
            found += range(start, chunk.first)
            if chunk.live < chunk.span:
                places = range(max(start - chunk.first, 0), chunk.span)
                found += [chunk.first + at for at in places if not chunk.holds(at)]
            start = chunk.first + chunk.span
        return [*found, *range(start, self.last + 1)]

    def measure_reach(self) -> None:
        reach_us = 0
        for chunk in self.chunks:
            reach_us = chunk.reach_us = max(reach_us, chunk.newest_us)

    def index_in_memory(self, chunk: Chunk) -> ChunkIndex | None:
        return self._index if chunk is self._open else self._chunk_store.indexes.cache.get(chunk.number)

    async def indexes(self, chunks: list[Chunk]) -> dict[int, ChunkIndex]:
        """By number, for all that still hold a message afterwards. Likewise `blocks`."""
        found = {chunk.number: self._index for chunk in chunks if chunk is self._open}
        found |= await self._load(self._chunk_store.indexes, [chunk for chunk in chunks if chunk.number not in found])
        for chunk in chunks:
            if chunk.live and chunk.number not in found and (block := (await self.blocks([chunk])).get(chunk.number)):
                found[chunk.number] = self._rebuild_index(chunk, block)
        return found

    async def blocks(self, chunks: list[Chunk]) -> dict[int, list[Raw]]:
        found = {chunk.number: self._block for chunk in chunks if chunk is self._open}
        found |= await self._load(self._chunk_store.blocks, [chunk for chunk in chunks if chunk.number not in found])
        for chunk in chunks:
            if chunk.live and chunk.number not in found:
                self._report_damage(chunk.live, f", from sequence number {chunk.oldest()} on")
                self.count -= chunk.live
                self.size -= chunk.size
                # The damaged row stays: most of what it held can still be picked out by hand.
                self._drop(chunk, keep_block=True)
        return found

    async def _load(self, rows: ChunkRows[T], chunks: list[Chunk]) -> dict[int, T]:
        """A read can be the first to find that the store is lost. The site then stops serving, whoever asked."""
        try:
            return await rows.load(chunks)
        except StoreError as error:
            self._context.journal.fail(error)
            raise Refused(Reason.BUSY, "this node can no longer read its store") from None

    # Removing

    def drop_oldest(self, count: int) -> None:
        """So many whole chunks."""
        gone = self.chunks[:count]
        del self.chunks[:count]
        for chunk in gone:
            self.count -= chunk.live
            self.size -= chunk.size
            self._let_go(chunk)
        self._chunk_store.sweep(gone)
        self._find_first()
        self._touch()

    def remove(self, chunk: Chunk, index: ChunkIndex, places: list[int]) -> None:
        before = chunk.size
        strike(chunk, index, places)
        self.count -= len(places)
        self.size -= before - chunk.size
        if chunk.live:
            self._unsaved[chunk.number] = chunk
            self._find_first()
            self._has_unwritten_holes |= bool(places) and chunk.first + places[-1] > self.first
            self._touch()
        else:
            self._drop(chunk)

    async def erase(self, chunk: Chunk) -> None:
        """Store the block again without what was removed from it."""
        block = (await self.blocks([chunk])).get(chunk.number) if chunk.live else None
        if block is not None and chunk.live:
            block[:] = [raw if chunk.holds(at) else ERASED for at, raw in enumerate(block)]
            self._chunk_store.blocks.put(chunk, block, chunk is not self._open)

    def destroy(self) -> None:
        self._is_deleted = True
        self.drop_oldest(len(self.chunks))
        self._write()
        self._context.backpressure.sheddable.pop(self, None)
        forget_when_swept(self._context, self._number, [])

    def _drop(self, chunk: Chunk, keep_block: bool = False) -> None:
        del self.chunks[self.position_of(chunk.first)]
        self._let_go(chunk)
        self._chunk_store.delete(chunk.number, keep_block)
        self._find_first()
        self._has_unwritten_holes |= chunk.first > self.first
        self._touch()

    def _let_go(self, chunk: Chunk) -> None:
        chunk.live = 0
        self._unsaved.pop(chunk.number, None)
        if chunk is self._open:
            self._close()

    def _find_first(self) -> None:
        self.first = self.chunks[0].oldest() if self.chunks else self.last + 1

    # Storing

    def _open_next(self) -> Chunk:
        self._seal()
        number, time_us = self._context.journal.new_number(), self._next_us
        chunk = self._open = Chunk(number, self._number, self.last + 1, self._skew_us, time_us, time_us)
        chunk.reach_us = self.chunks[-1].reach_us if self.chunks else 0
        self._index = ChunkIndex(self._number, chunk.first, chunk.skew_us, time_us)
        self.chunks.append(chunk)
        return chunk

    def _seal(self) -> bool:
        if self._is_open_unsaved:
            self._write_open(True)
        self._close()
        return True

    def _close(self) -> None:
        self._open, self._index, self._block, self._block_bytes = None, ChunkIndex(0, 0, 0, 0), [], 0
        self._is_open_unsaved = False
        self._count_memory()

    def _write_open(self, is_final: bool) -> None:
        assert self._open is not None
        self._chunk_store.blocks.put(self._open, self._block, is_final)
        self._chunk_store.indexes.put(self._open, self._index, is_final)
        self._chunk_store.save(self._open)
        self._is_open_unsaved = False

    def _count_memory(self) -> None:
        backpressure, resident = self._context.backpressure, self._block_bytes + _PLACE_BYTES * len(self._block)
        backpressure.resident += resident - self._resident
        self._resident = resident
        if resident:
            backpressure.sheddable[self] = self._seal

    def _touch(self) -> None:
        if not self._is_dirty:
            self._is_dirty = True
            self._context.journal.defer(self._write)
            self._context.journal.after_commit(self._committed)

    def _write(self) -> None:
        if not self._is_dirty:
            return
        self._is_dirty, self._written = False, self.last
        self.has_new_holes, self._has_unwritten_holes = self.has_new_holes or self._has_unwritten_holes, False
        if self._block_bytes >= MIN_BLOCK_BYTES:
            self._seal()
        elif self._is_open_unsaved:
            self._write_open(False)
            self._count_memory()
        for chunk in self._unsaved.values():
            self._chunk_store.save(chunk)
        self._unsaved.clear()
        bounds = LogBounds(self.first, self.last, self.count, self.last_us, self.last_id, self._is_deleted)
        self._context.records.put(BOUNDS_RECORD, b"%d" % self._number, msgpack.encode(bounds))

    def _committed(self) -> None:
        self.committed = self._written
        if not self._is_deleted:
            self._changed()

    # Damage

    def _rebuild_index(self, chunk: Chunk, block: list[Raw]) -> ChunkIndex:
        """The exact times are lost, so they are spread evenly."""
        messages = [decode_message(raw) for raw in block]
        index = ChunkIndex(self._number, chunk.first, chunk.skew_us, chunk.oldest_us)
        index.keys = [b"" if message is None else message.key for message in messages]
        index.sizes = [0 if message is None else size_of(message) for message in messages]
        lasted_us = chunk.newest_us - chunk.oldest_us
        index.delays = [lasted_us * at // max(len(block) - 1, 1) for at in range(len(block))]
        if chunk.live:
            self._chunk_store.indexes.put(chunk, index)
            log.error("an index of %s in the store was damaged; the times of its messages are estimates", self._place)
        return index

    def _report_damage(self, count: int, where: str) -> None:
        self.damaged += count
        self._context.drops.count("damaged", number=count)
        log.error("a damaged chunk in the store held %d messages of %s%s", count, self._place, where)


def forget_when_swept(context: Context, number: int, chunks: list[Chunk]) -> None:
    """For a deleted stream."""
    context.chunk_store.sweep(chunks, lambda: context.records.put(BOUNDS_RECORD, b"%d" % number, None))
