"""Reading a stream's log: seeking by time, and batches of messages."""

from bisect import bisect_left
from typing import Final

from broker.model.stream_settings import StreamBatch, StreamEntry
from broker.store.blocks import decode_message
from broker.store.stream_chunks import Chunk, ChunkIndex
from broker.streams.key_index import KeyFilter, matching
from broker.streams.log import Log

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
        taken = 0
        while taken < len(places) and limit > 0 and (index.sizes[places[taken]] <= max_bytes or not (picked or taken)):
            max_bytes -= index.sizes[places[taken]]
            limit, taken = limit - 1, taken + 1
        if taken:
            picked.append((chunk, places[:taken]))
            block_bytes += chunk.size
        if taken and not limit:
            end = chunk.first + places[taken - 1] + 1
        elif taken < len(places):
            end = chunk.first + places[taken]
        if not limit or taken < len(places) or block_bytes > _BLOCK_BYTES_PER_READ:
            break
    blocks = await log.blocks([chunk for chunk, _ in picked])
    entries: list[StreamEntry] = []
    for chunk, places in picked:
        if chunk.live:
            block, first, index = blocks[chunk.number], chunk.first, indexes[chunk.number]
            for at in places if chunk.live == chunk.span else [at for at in places if chunk.holds(at)]:
                if (message := decode_message(block[at])) is not None:
                    entries.append(StreamEntry(first + at, index.base_us + index.delays[at], message))
    oldest = min(log.first, committed + 1)
    return StreamBatch(entries, max(end, oldest, sequence), max(oldest - sequence, 0))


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


async def first_since(log: Log, time_us: int, is_site_time: bool) -> int:
    """The first message of this time or later, else the next to come. Site time is blind to steps of the wall clock."""
    if is_site_time:
        position = bisect_left(log.chunks, time_us, key=lambda chunk: chunk.newest_us - chunk.skew_us)
    else:
        position = bisect_left(log.chunks, time_us, key=lambda chunk: chunk.reach_us)
        if position < len(log.chunks) and log.chunks[position].newest_us < time_us:
            log.measure_reach()  # what was written while the clock ran ahead has since been removed
            position = bisect_left(log.chunks, time_us, key=lambda chunk: chunk.reach_us)
    found = [log.last + 1]

    def look(chunk: Chunk, index: ChunkIndex, _: list[int]) -> bool:
        at = bisect_left(index.delays, time_us + (chunk.skew_us if is_site_time else 0) - index.base_us)
        places = chunk.places(chunk.first + at, found[0] - 1)
        if places:
            found[0] = chunk.first + places[0]
        return not places

    if position < len(log.chunks):
        await log.visit(log.chunks[position].first, log.last, look)
    return found[0]
