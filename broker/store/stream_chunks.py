"""A stream on disk.

A chunk is a run of consecutive messages of one stream, stored as three rows of one number: a block with the messages,
an index with their keys, sizes and times, and a small summary. Only the summaries stay in memory.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Final, Generic, TypeVar

from msgspec import Raw, Struct, msgpack

from broker.model.stream_settings import StreamLimits
from broker.store import rows
from broker.store.blocks import ERASED, MAX_BLOCK_BYTES, split_block
from broker.store.journal import Journal

log = logging.getLogger("crossdock.store")

T = TypeVar("T")

_ITEM_BYTES: Final = 100  # the objects around one decoded message or key


class Chunk(Struct, array_like=True, gc=False):
    """The summary of one chunk."""

    number: int
    stream: int
    first: int  # the sequence number of its first place, whether or not that message is still there
    skew_us: int  # the wall clock's lead over site time while it was written
    oldest_us: int  # of the first message that is still there
    newest_us: int
    span: int = 0
    live: int = 0
    size: int = 0  # of the live messages
    dead: bytes = b""  # a bit for each place, little-endian
    reach_us: int = 0  # the latest time up to here, which rises even where the wall clock went back

    def holds(self, at: int) -> bool:
        return self.live > 0 and not (at >> 3 < len(self.dead) and self.dead[at >> 3] >> (at & 7) & 1)

    def places(self, first: int, last: int) -> list[int]:
        """Those that hold a message, between two sequence numbers."""
        places = range(max(first - self.first, 0), min(last + 1 - self.first, self.span))
        return list(places) if self.live == self.span else [at for at in places if self.holds(at)]

    def oldest(self) -> int:
        mask = int.from_bytes(self.dead, "little")
        return self.first + (~mask & (mask + 1)).bit_length() - 1


class ChunkIndex(Struct, array_like=True, gc=False):
    """The keys, sizes and times of one chunk's messages, from which a damaged summary is made anew."""

    stream: int
    first: int
    skew_us: int
    base_us: int
    keys: list[bytes] = []
    sizes: list[int] = []
    delays: list[int] = []  # microseconds after `base_us`


class ChunkRows(Generic[T]):
    """The rows of one kind, with those that were used last kept decoded."""

    def __init__(
        self, journal: Journal, loads: asyncio.Semaphore, kind: int, decode: Callable[[bytes], T], cache_bytes: int
    ) -> None:
        self._journal = journal
        self._loads = loads
        self._kind = kind
        self._decode = decode
        self.cache: rows.RowCache[T] = rows.RowCache(cache_bytes)

    async def load(self, chunks: list[Chunk]) -> dict[int, T]:
        """By number, leaving out the damaged. It does not suspend if all are in memory."""
        found = {chunk.number: value for chunk in chunks if (value := self.cache.get(chunk.number)) is not None}
        if wanted := [chunk for chunk in chunks if chunk.number not in found]:
            async with self._loads:
                payloads = await self._journal.read(self._kind, [chunk.number for chunk in wanted])
            for chunk in wanted:
                if (payload := payloads.get(chunk.number)) is not None:
                    found[chunk.number] = value = self._decode(payload)
                    self.cache.put(chunk.number, value, len(payload) + _ITEM_BYTES * chunk.span)
        return found

    def put(self, chunk: Chunk, value: T, is_final: bool = True) -> None:
        payload = msgpack.encode(value)
        self._journal.put(self._kind, chunk.number, payload)
        if is_final:
            self.cache.put(chunk.number, value, len(payload) + _ITEM_BYTES * chunk.span)

    def delete(self, number: int) -> None:
        self._journal.put(self._kind, number, None)
        self.cache.remove(number)


class ChunkStore:
    """Stores and deletes the chunks of all streams."""

    def __init__(self, journal: Journal, loads: asyncio.Semaphore, limits: StreamLimits) -> None:
        self.blocks: ChunkRows[list[Raw]] = ChunkRows(journal, loads, rows.BLOCK, split_block, limits.cache_bytes)
        self.indexes: ChunkRows[ChunkIndex] = ChunkRows(
            journal, loads, rows.CHUNK_INDEX, msgpack.Decoder(ChunkIndex).decode, limits.cache_bytes
        )
        self._journal = journal
        self._garbage: deque[int | Callable[[], None]] = deque()
        self._is_sweeping = False
        self._swept_per_commit = limits.swept_per_commit

    def save(self, chunk: Chunk) -> None:
        self._journal.put(rows.CHUNK_SUMMARY, chunk.number, msgpack.encode(chunk))

    def delete(self, number: int, keep_block: bool = False) -> None:
        self._journal.put(rows.CHUNK_SUMMARY, number, None)
        self.indexes.delete(number)
        if not keep_block:
            self.blocks.delete(number)
            self._journal.freed_bytes += MAX_BLOCK_BYTES

    def sweep(self, chunks: list[Chunk], then: Callable[[], None] | None = None) -> None:
        """Delete them over the next commits. The caller stores what tells the next start that they are gone."""
        self._journal.freed_bytes += sum([chunk.size for chunk in chunks])
        self._garbage.extend([chunk.number for chunk in chunks])
        if then is not None:
            self._garbage.append(then)
        if self._garbage and not self._is_sweeping:
            self._is_sweeping = True
            self._journal.defer(self._sweep_some)

    async def recover(self) -> dict[int, list[Chunk]]:
        """Every stream's chunks in order, by the stream's number."""
        decode = msgpack.Decoder(Chunk).decode
        scanned = self._journal.scan(rows.CHUNK_SUMMARY)
        summaries = {number: None if payload is None else decode(payload) for number, payload in scanned}
        by_stream: dict[int, list[Chunk]] = {}
        for number, summary in summaries.items():
            if (chunk := summary or await self._rebuild(number)) is not None:
                by_stream.setdefault(chunk.stream, []).append(chunk)
        return {stream: sorted(chunks, key=lambda chunk: chunk.first) for stream, chunks in by_stream.items()}

    async def _rebuild(self, number: int) -> Chunk | None:
        payload = (await self._journal.read(rows.CHUNK_INDEX, [number])).get(number)
        if payload is None:
            log.error("the summary and the index of a stream's chunk %d in the store are damaged", number)
            self.delete(number, keep_block=True)
            return None
        index = msgpack.decode(payload, type=ChunkIndex)
        chunk = Chunk(number, index.stream, index.first, index.skew_us, index.base_us, index.base_us + index.delays[-1])
        chunk.span = chunk.live = len(index.keys)
        chunk.size = sum(index.sizes)
        block = (await self.blocks.load([chunk])).get(number, [])
        strike(chunk, index, [at for at, raw in enumerate(block) if raw == ERASED])
        self.save(chunk)
        log.error("the summary of a stream's chunk %d in the store was damaged, and is made anew", number)
        return chunk

    def _sweep_some(self) -> None:
        for _ in range(min(len(self._garbage), self._swept_per_commit)):
            item = self._garbage.popleft()
            if isinstance(item, int):
                self.delete(item)
            else:
                item()
        self._is_sweeping = bool(self._garbage)
        if self._garbage:
            self._journal.after_commit(lambda: self._journal.defer(self._sweep_some))


def strike(chunk: Chunk, index: ChunkIndex, places: list[int]) -> None:
    """Mark these places as empty. Each must hold a message."""
    mask = int.from_bytes(chunk.dead, "little")
    for at in places:
        mask |= 1 << at
        chunk.size -= index.sizes[at]
    chunk.live -= len(places)
    chunk.dead = mask.to_bytes((mask.bit_length() + 7) // 8, "little")
    if chunk.live:
        chunk.oldest_us = index.base_us + index.delays[chunk.oldest() - chunk.first]
