"""Reading a stream's messages: those from a sequence number on, or some that are named."""

from bisect import bisect_left
from typing import Final

from msgspec import Raw

from broker.model.stream_settings import StreamBatch, StreamEntry
from broker.store.blocks import decode_message
from broker.store.stream_chunks import Chunk, ChunkIndex
from broker.streams.log import Log
from broker.streams.search import KeyFilter, matching

_CHUNKS_PER_READ: Final = 32
_BLOCK_BYTES_PER_READ: Final = 2 << 20


async def read_batch(log: Log, sequence: int, limit: int, keys: KeyFilter | None, max_bytes: int) -> StreamBatch:
    committed = log.committed
    chunks = _chunks_for(log, sequence, committed, limit if keys is None else 1 << 62, max_bytes if keys is None else 0)
    indexes = await log.indexes(chunks)
    picked: list[tuple[Chunk, list[int]]] = []
    end, block_bytes = sequence if chunks else committed + 1, 0
    for chunk in chunks:
        end = min(chunk.first + chunk.span, committed + 1)
        if not chunk.live:
            continue
        index = indexes[chunk.number]
        places = matching(keys, index, chunk.places(sequence, committed if keys else _reach(chunk, sequence, limit)))
        places = [at for at in places if chunk.first + at <= committed]
        taken, max_bytes = _fitting(index.sizes, places, limit, max_bytes, not picked)
        limit -= taken
        if taken:
            picked.append((chunk, places[:taken]))
            block_bytes += chunk.size
        if taken and not limit:
            end = chunk.first + places[taken - 1] + 1
        elif taken < len(places):
            end = chunk.first + places[taken]
        if not limit or taken < len(places) or block_bytes > _BLOCK_BYTES_PER_READ:
            break
    entries = await _entries(log, picked, indexes)
    oldest = min(log.first, committed + 1)
    return StreamBatch(entries, max(end, oldest, sequence), max(oldest - sequence, 0))


async def read_these(log: Log, sequences: list[int], max_bytes: int) -> tuple[list[StreamEntry], int]:
    picked: list[tuple[Chunk, list[int]]] = []
    done = block_bytes = 0
    while done < len(sequences) and len(picked) < _CHUNKS_PER_READ and block_bytes < max_bytes:
        position = log.position_of(sequences[done])
        if position == len(log.chunks):
            done = len(sequences)
            break
        chunk = log.chunks[position]
        start, done = bisect_left(sequences, chunk.first, done), bisect_left(sequences, chunk.first + chunk.span, done)
        if start < done:
            picked.append((chunk, [sequence - chunk.first for sequence in sequences[start:done]]))
            block_bytes += chunk.size
    indexes = await log.indexes([chunk for chunk, _ in picked])
    return await _entries(log, picked, indexes), sequences[done - 1] + 1


async def _entries(
    log: Log, picked: list[tuple[Chunk, list[int]]], indexes: dict[int, ChunkIndex]
) -> list[StreamEntry]:
    """The messages that are still at these places."""
    blocks = await log.blocks([chunk for chunk, _ in picked])
    entries: list[StreamEntry] = []
    for chunk, places in picked:
        if chunk.live:
            entries += _decoded(chunk, indexes[chunk.number], blocks[chunk.number], places)
    return entries


def _decoded(chunk: Chunk, index: ChunkIndex, block: list[Raw], places: list[int]) -> list[StreamEntry]:
    first, base_us, delays, entries = chunk.first, index.base_us, index.delays, list[StreamEntry]()
    for at in places if chunk.live == chunk.span else [at for at in places if chunk.holds(at)]:
        if (message := decode_message(block[at])) is not None:
            entries.append(StreamEntry(first + at, base_us + delays[at], message))
    return entries


def _fitting(sizes: list[int], places: list[int], limit: int, max_bytes: int, is_first: bool) -> tuple[int, int]:
    """How many of these fit, and the bytes that are then left. The first of a batch always does."""
    taken = 0
    while taken < len(places) and taken < limit and (sizes[places[taken]] <= max_bytes or (is_first and not taken)):
        max_bytes -= sizes[places[taken]]
        taken += 1
    return taken, max_bytes


def _reach(chunk: Chunk, sequence: int, limit: int) -> int:
    """A sequence number by which there are `limit` messages, if the chunk has so many."""
    return max(sequence, chunk.first) + limit + chunk.span - chunk.live


def _chunks_for(log: Log, sequence: int, last: int, limit: int, max_bytes: int) -> list[Chunk]:
    """Enough of them for so many messages or, unless it is 0, bytes."""
    position, chunks, size = log.position_of(sequence), list[Chunk](), 0
    for chunk in log.chunks[position : position + _CHUNKS_PER_READ] if sequence <= last else ():
        if chunk.first > last or limit <= 0 or size > max_bytes > 0:
            break
        skipped = max(sequence - chunk.first, 0)
        limit -= max(chunk.live - skipped, 0)
        size += 0 if skipped else chunk.size
        chunks.append(chunk)
    return chunks
