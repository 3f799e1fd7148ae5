"""Where a consumer stands among the messages that it has not had yet, and how many of them it wants."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Final

from broker.model.clock import Clock
from broker.model.stream_settings import StreamEntry
from broker.streams.search import KeyFilter
from broker.streams.stream import Stream

BATCH: Final = 512

_COUNTED_AT_ONCE: Final = 100_000
# Retention can outdate a count at every commit. Counting anew then takes at most this share of the time.
_RECOUNT_SHARE: Final = 20


class Cursor:
    def __init__(self, stream: Stream, clock: Clock, position: int, picks: list[int], picks_end: int) -> None:
        """Before `picks_end`, only the sequence numbers in `picks` are wanted."""
        self.position = position
        self.picks = picks
        self.picks_end = picks_end
        self.missed = 0  # sequence numbers that were removed before it came to them
        self._stream = stream
        self._clock = clock
        self._keys: KeyFilter | None = None
        self._matches = 0  # from `_start()` up to `_counted_end`
        self._counted_end = 0
        self._is_outdated = False
        self._counting_ms = 0
        self._counted_at = 0
        # How many before `_owed_end` were once counted and are yet to come. A new count that finds fewer shows a loss.
        self._owed = self._owed_end = 0
        self._lost = 0
        self._patterns: Sequence[bytes] = ()

    def set_filter(self, patterns: Sequence[bytes]) -> None:
        self._keys = KeyFilter(patterns) if patterns else None
        self._forget_count()
        if patterns != self._patterns:
            self._patterns, self._owed, self._owed_end = patterns, 0, 0

    def take_lost(self) -> int:
        """How many messages that match its filter were found to be gone, since the last call."""
        lost, self._lost = self._lost, 0
        return lost

    def is_at_end(self) -> bool:
        return self.position > self._stream.committed

    async def read(self, limit: int) -> tuple[list[StreamEntry], int]:
        """The next messages, and the position after them."""
        if self.position < self.picks_end:
            at = bisect_left(self.picks, self.position)
            picks = self.picks[at : at + limit]
            return await read_some(self._stream, picks) if picks else ([], self.picks_end)
        keys = self._keys
        batch = await self._stream.read(self.position, limit, keys)
        if keys is not self._keys:
            return [], self.position
        if batch.next > self._stream.committed:  # a consumer that keeps up needs no counting
            left = [entry.sequence for entry in batch.entries if entry.sequence >= self.position]
            self._matches, self._counted_end = len(left), batch.next
            if keys is not None:
                self._check_owed(bisect_left(left, self._owed_end))
        elif self.needs_counting():
            await self.count_some()
        return (batch.entries, batch.next) if keys is self._keys else ([], self.position)

    def pass_over(self, sequence: int) -> None:
        """A message that it wanted."""
        self.position = sequence + 1
        if self._matches and self.picks_end <= sequence < self._counted_end:
            self._matches -= 1
        if self._owed and self.picks_end <= sequence < self._owed_end:
            self._owed -= 1

    def skip_to(self, position: int) -> None:
        """Nothing before there is wanted."""
        self.position = max(self.position, position)
        if self.picks and self.position >= self.picks_end:
            self.picks = []

    def note_removal(self, has_holes: bool) -> None:
        first = self._stream.first
        self._is_outdated = self._is_outdated or has_holes or first > self.position
        if first > self.position:
            self.missed += first - self.position
            self.skip_to(first)
        if has_holes and self.picks:
            self.picks = [sequence for sequence in self.picks if self._stream.holds(sequence)]

    def lag(self) -> int:
        """What is not yet counted is taken to match."""
        stream, start = self._stream, self._start()
        lag = stream.count_from(start)
        if self._keys is not None and self._counted_end > start:
            lag = min(lag, self._matches + stream.count_from(self._counted_end))
        return lag + len(self.picks) - bisect_left(self.picks, self.position)

    def needs_counting(self) -> bool:
        is_short = max(self._counted_end, self._start()) <= self._stream.committed
        return self._keys is not None and (is_short or self._is_outdated)

    async def count_some(self, is_urgent: bool = False) -> bool:
        """True if more is left. It must not overlap with itself, `read` or `pass_over`."""
        keys, began = self._keys, self._clock.now()
        if self._is_outdated and (is_urgent or began >= self._counted_at + self._counting_ms * _RECOUNT_SHARE):
            self._forget_count()
        if self._counted_end <= self._start():
            self._matches, self._counted_end = 0, self._start()
        first, committed = self._counted_end, self._stream.committed
        self._check_owed(self._matches)
        last = min(first + _COUNTED_AT_ONCE, committed, self._owed_end - 1 if first < self._owed_end else committed)
        if keys is None or first > last:
            return False
        matches = await self._stream.count_matching(keys, first, last)
        if keys is self._keys:
            self._matches += matches
            self._counted_end = last + 1
            self._check_owed(self._matches)
        if last - first >= BATCH:
            self._counted_at = self._clock.now()
            self._counting_ms += self._counted_at - began
        return last < committed

    def _check_owed(self, found: int) -> None:
        """`found` is how many the present count has before `_owed_end`."""
        if self._counted_end >= self._owed_end:
            self._lost += max(self._owed - found, 0)
            self._owed, self._owed_end = self._matches, self._counted_end

    def _start(self) -> int:
        return max(self.position, self.picks_end)

    def _forget_count(self) -> None:
        self._matches = self._counted_end = self._counting_ms = 0
        self._is_outdated = False


async def read_some(stream: Stream, sequences: list[int]) -> tuple[list[StreamEntry], int]:
    """The first few of these, which are in order, and how far it looked. Those that it passed over are gone."""
    near = sequences[: bisect_left(sequences, sequences[0] + BATCH)]
    batch, wanted = await stream.read(near[0], near[-1] - near[0] + 1), set(near)
    return [entry for entry in batch.entries if entry.sequence in wanted], min(batch.next, near[-1] + 1)
