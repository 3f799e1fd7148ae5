"""Finding a stream's messages by key, time or sequence number. Only `read_batch` reads more than the indexes."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Final

from broker.model.errors import Reason, Refused
from broker.model.stream_settings import StreamBatch, StreamEntry
from broker.model.topics import TopicTrie
from broker.store.blocks import decode_message
from broker.store.stream_chunks import Chunk, ChunkIndex
from broker.streams.log import Log

MOST_KEYS: Final = 100_000
_KEY_BYTES: Final = 100  # the objects around a key in a dict
_VERDICT_BYTES: Final = 8 << 20
_TALLY_BYTES: Final = 32 << 20
_CHUNKS_PER_READ: Final = 32
_BLOCK_BYTES_PER_READ: Final = 2 << 20


class MatchCache:
    """What key filters remember of keys. They share one allowance, as a site may have thousands of them."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._tables: list[dict[bytes, bool]] = []  # those that are not empty
        self._bytes = 0

    def keep(self, table: dict[bytes, bool], key: bytes, verdict: bool) -> None:
        if self._bytes > self._most_bytes:
            while self._tables:
                self._tables.pop().clear()
            self._bytes = 0
        if not table:
            self._tables.append(table)
            self._bytes += 2 * _KEY_BYTES
        table[key] = verdict
        self._bytes += len(key) + _KEY_BYTES


_SHARED_CACHE: Final = MatchCache(_VERDICT_BYTES)


class KeyFilter:
    """Matches a key that any of its topic patterns does."""

    def __init__(self, patterns: Sequence[bytes], cache: MatchCache = _SHARED_CACHE) -> None:
        self._cache = cache
        self.patterns = tuple(patterns)
        self._trie: TopicTrie[bool] = TopicTrie()
        self._known: dict[bytes, bool] = {}
        for pattern in patterns:
            self._trie.add(pattern, True)

    def matches(self, key: bytes) -> bool:
        verdict = self._known.get(key)
        if verdict is None:
            verdict = bool(self._trie.match(key))
            self._cache.keep(self._known, key, verdict)
        return verdict


def matching(keys: KeyFilter | None, index: ChunkIndex, places: list[int]) -> list[int]:
    if keys is None:
        return places
    wanted = {key for key in set(index.keys) if keys.matches(key)}
    return [at for at in places if index.keys[at] in wanted] if wanted else []


async def count_matching(log: Log, keys: KeyFilter, first: int, last: int) -> int:
    counts = [0]

    def count(_: Chunk, index: ChunkIndex, places: list[int]) -> bool:
        counts[0] += len(matching(keys, index, places))
        return True

    await log.visit(first, last, count)
    return counts[0]


async def nth_newest(log: Log, keys: KeyFilter | None, nth: int, last: int) -> int:
    """The sequence number of the `nth` matching message, counting back from `last` and from 1. 0 if there are fewer."""
    left, found = [nth], [0]

    def look(chunk: Chunk, index: ChunkIndex, places: list[int]) -> bool:
        places = matching(keys, index, places)
        if len(places) >= left[0]:
            found[0] = chunk.first + places[-left[0]]
        left[0] -= len(places)
        return not found[0]

    await log.visit(log.first, last, look, backwards=True)
    return found[0]


async def tally(log: Log, keys: KeyFilter | None) -> dict[bytes, tuple[int, int]]:
    """By key, how many committed messages have it, and the sequence number of the last."""
    found: dict[bytes, tuple[int, int]] = {}
    cost = [0]

    def note(chunk: Chunk, index: ChunkIndex, places: list[int]) -> bool:
        for at in matching(keys, index, places):
            key = index.keys[at]
            before = found.get(key)
            if before is None:
                cost[0] += len(key) + _KEY_BYTES
            found[key] = (1 if before is None else before[0] + 1), chunk.first + at
        if len(found) > MOST_KEYS or cost[0] > _TALLY_BYTES:
            raise Refused(
                Reason.TOO_LARGE, f"more than {MOST_KEYS:,} keys, or 32 MiB of them, match; narrow the filter"
            )
        return True

    await log.visit(log.first, log.committed, note)
    return found


class LastByKey:
    """The newest message of each key, as far back as a bounded table reaches. Beyond that it searches."""

    def __init__(self, log: Log, table_bytes: int) -> None:
        self._log = log
        # Looking back fills the table up to the first, and appends up to the second, where it begins anew.
        self._filled_bytes, self._table_bytes = table_bytes * 2 // 3, table_bytes
        self._known: dict[bytes, int] = {}
        self._bytes = 0
        self._since = log.last + 1  # every key that came from here on is known

    def note(self, key: bytes, sequence: int) -> None:
        if key not in self._known:
            if self._bytes > self._table_bytes:
                self._known, self._bytes, self._since = {}, 0, sequence
            self._bytes += len(key) + _KEY_BYTES
        self._known[key] = sequence

    async def find(self, key: bytes) -> int:
        log = self._log
        while key not in self._known and self._since > log.first and self._bytes < self._filled_bytes:
            await self._look_further_back(key)
        sequence = self._known.get(key, 0)
        if log.holds(sequence):
            return sequence
        if (sequence or self._since - 1) < log.first:
            return 0
        return await self._search(key)

    async def _look_further_back(self, wanted: bytes) -> None:
        known, since = self._known, [self._since]

        def is_undisturbed() -> bool:
            return self._known is known and self._since == since[0]

        def learn(chunk: Chunk, index: ChunkIndex, places: list[int]) -> bool:
            if not is_undisturbed():
                return False
            for at in reversed(places):
                if index.keys[at] not in known:
                    known[index.keys[at]] = chunk.first + at
                    self._bytes += len(index.keys[at]) + _KEY_BYTES
            self._since = since[0] = chunk.first
            return wanted not in known and self._bytes < self._filled_bytes

        await self._log.visit(self._log.first, self._since - 1, learn, backwards=True)
        if is_undisturbed() and wanted not in known and self._bytes < self._filled_bytes:
            self._since = 0

    async def _search(self, key: bytes) -> int:
        """It catches up with what is appended meanwhile, which is in memory and so takes no further wait."""
        log, found, searched = self._log, [0], 0

        def look(chunk: Chunk, index: ChunkIndex, places: list[int]) -> bool:
            places = [at for at in places if index.keys[at] == key] if key in index.keys else []
            if places:
                found[0] = chunk.first + places[-1]
            return not places

        while searched < log.last:
            first, searched = searched + 1, log.last
            await log.visit(first, searched, look, backwards=True)
            if found[0] and not log.holds(found[0]):
                found[0] = searched = 0
        return found[0]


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
