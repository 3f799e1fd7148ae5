"""Finding a stream's messages by key, time or sequence number. It reads only the indexes."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Final

from broker.model.errors import Reason, Refused
from broker.model.topics import TopicTrie
from broker.store.stream_chunks import Chunk, ChunkIndex
from broker.streams.log import Log

MOST_KEYS: Final = 100_000
_KEY_BYTES: Final = 100  # the objects around a key in a dict
_VERDICT_BYTES: Final = 8 << 20
_TALLY_BYTES: Final = 32 << 20
_INDEXES_PER_READ: Final = 32


# A chunk, its index, and the places in a range that hold a message.
Visited = tuple[Chunk, ChunkIndex, list[int]]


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
    if not places:
        return []
    wanted = {key for key in set(index.keys[places[0] : places[-1] + 1]) if keys.matches(key)}
    return [at for at in places if index.keys[at] in wanted] if wanted else []


async def visit(log: Log, first: int, last: int, backwards: bool = False) -> AsyncGenerator[Visited]:
    """Go through the indexes of a range of sequence numbers. No body is read. To stop early, use `aclosing`."""
    most = 1  # many visits end at the first chunk
    while first <= last:
        start, end = log.position_of(first), log.position_of(last) + 1
        end -= end > len(log.chunks) or log.chunks[end - 1].first > last
        if start >= end:
            return
        chunks = log.chunks[max(start, end - most) : end] if backwards else log.chunks[start : start + most]
        chunks = chunks[::-1] if backwards else chunks[: end - start]
        indexes = await log.indexes(chunks)
        for chunk in chunks:
            if chunk.live:
                yield chunk, indexes[chunk.number], chunk.places(first, last)
        first, last = (first, chunks[-1].first - 1) if backwards else (chunks[-1].first + chunks[-1].span, last)
        most = min(most * 4, _INDEXES_PER_READ)


async def nth_newest(log: Log, keys: KeyFilter | None, nth: int, last: int) -> int:
    """The sequence number of the `nth` matching message, counting back from `last` and from 1. 0 if there are fewer."""
    async with aclosing(visit(log, log.first, last, backwards=True)) as visited:
        async for chunk, index, places in visited:
            places = matching(keys, index, places)
            if len(places) >= nth:
                return chunk.first + places[-nth]
            nth -= len(places)
    return 0


async def tally(log: Log, keys: KeyFilter | None) -> dict[bytes, tuple[int, int]]:
    """By key, how many committed messages have it, and the sequence number of the last."""
    found: dict[bytes, tuple[int, int]] = {}
    cost = 0
    async for chunk, index, places in visit(log, log.first, log.committed):
        for at in matching(keys, index, places):
            key = index.keys[at]
            before = found.get(key)
            if before is None:
                cost += len(key) + _KEY_BYTES
            found[key] = (1 if before is None else before[0] + 1), chunk.first + at
        if len(found) > MOST_KEYS or cost > _TALLY_BYTES:
            raise Refused(
                Reason.TOO_LARGE, f"more than {MOST_KEYS:,} keys, or 32 MiB of them, match; narrow the filter"
            )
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
        known, since = self._known, self._since
        async with aclosing(visit(self._log, self._log.first, since - 1, backwards=True)) as visited:
            async for chunk, index, places in visited:
                if self._known is not known or self._since != since:  # it began anew, or another has looked back
                    return
                for at in reversed(places):
                    if index.keys[at] not in known:
                        known[index.keys[at]] = chunk.first + at
                        self._bytes += len(index.keys[at]) + _KEY_BYTES
                self._since = since = chunk.first
                if wanted in known or self._bytes >= self._filled_bytes:
                    return
        if self._known is known and self._since == since and wanted not in known and self._bytes < self._filled_bytes:
            self._since = 0

    async def _search(self, key: bytes) -> int:
        """It catches up with what is appended meanwhile, which is in memory and so takes no further wait."""
        log, found, searched = self._log, 0, 0
        while searched < log.last:
            first, searched = searched + 1, log.last
            async with aclosing(visit(log, first, searched, backwards=True)) as visited:
                async for chunk, index, places in visited:
                    if key in index.keys and (places := [at for at in places if index.keys[at] == key]):
                        found = chunk.first + places[-1]
                        break
            if found and not log.holds(found):
                found = searched = 0
        return found


async def first_since(log: Log, time_us: int, is_site_time: bool) -> int:
    """The first message of this time or later, else the next to come. Site time is blind to steps of the wall clock."""
    if is_site_time:
        position = bisect_left(log.chunks, time_us, key=lambda chunk: chunk.newest_us - chunk.skew_us)
    else:
        position = bisect_left(log.chunks, time_us, key=lambda chunk: chunk.reach_us)
        if position < len(log.chunks) and log.chunks[position].newest_us < time_us:
            log.measure_reach()  # what was written while the clock ran ahead has since been removed
            position = bisect_left(log.chunks, time_us, key=lambda chunk: chunk.reach_us)
    last = log.last
    if position < len(log.chunks):
        async with aclosing(visit(log, log.chunks[position].first, last)) as visited:
            async for chunk, index, _ in visited:
                at = bisect_left(index.delays, time_us + (chunk.skew_us if is_site_time else 0) - index.base_us)
                if places := chunk.places(chunk.first + at, last):
                    return chunk.first + places[0]
    return last + 1
