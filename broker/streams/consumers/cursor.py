"""Where a consumer stands among the messages that it has not had yet, and how many of them it wants."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Final

from broker.model.clock import Clock
from broker.model.stream_settings import StreamEntry
from broker.streams.consumers.model import NEVER
from broker.streams.search import KeyFilter
from broker.streams.stream import Stream

BATCH: Final = 512

_COUNTED_AT_ONCE: Final = 100_000
# Retention can outdate a count at every commit. Counting anew then takes at most this share of the time.
_RECOUNT_SHARE: Final = 20


class ListRoom:
    """How many sequence numbers cursors may list, at 8 bytes each."""

    def __init__(self, left: int = 1_000_000, most: int = 16_384, fewest: int = 32) -> None:
        self.left = left  # for all together
        self.most = most
        self.fewest = fewest  # so that those who are behind do not slow those who keep up

    def allows(self, listed: int, more: int) -> bool:
        return listed + more <= self.fewest or (more <= self.left and listed + more <= self.most)


class Cursor:
    """With a filter, it counts its matches by searching the stream's indexes.

    Once the count is current, the stream tells it of each further match, and other messages cost it nothing. While the
    matches are few it also lists them, and then needs no search to read them or to know what retention has taken.
    """

    def __init__(
        self, stream: Stream, clock: Clock, room: ListRoom, position: int, picks: list[int], picks_end: int
    ) -> None:
        """Before `picks_end`, only the sequence numbers in `picks` are wanted."""
        self.position = position
        self.picks = picks
        self.picks_end = picks_end
        self.missed = 0  # sequence numbers that were removed before it came to them
        self._stream = stream
        self._clock = clock
        self._room = room
        self._keys: KeyFilter | None = None
        self._matches = 0  # from `_start()` up to `_counted_end`
        self._counted_end = 0
        self._is_current = False  # the count reaches the stream's end, and stands in for `_counted_end` and `_owed`
        self._listed: array[int] | None = None  # the matches that are counted, and perhaps some before `position`
        self._is_outdated = False
        self._counting_ms = 0
        self._counted_at = 0
        # How many before `_owed_end` were once counted and are yet to come. A new count that finds fewer shows a loss.
        self._owed = self._owed_end = 0
        self._lost = 0
        self._patterns: Sequence[bytes] = ()

    def set_filter(self, patterns: Sequence[bytes]) -> None:
        if patterns != self._patterns:
            self._forget_count()
            self._keys = KeyFilter(patterns) if patterns else None
            self._patterns, self._owed, self._owed_end = patterns, 0, 0

    def close(self) -> None:
        self._forget_count()
        self._room = ListRoom(0, 0, 0)  # a count may still be under way

    def take_lost(self) -> int:
        """How many messages that match its filter were found to be gone, since the last call."""
        lost, self._lost = self._lost, 0
        return lost

    def next_wanted(self) -> int:
        """It wants nothing before this sequence number. NEVER if it wants nothing that the stream has committed."""
        listed = self._listed
        if listed is None or not self._is_current or self.position < self.picks_end:
            return self.position
        at = bisect_left(listed, self.position)
        return listed[at] if at < len(listed) else NEVER

    def is_at_end(self) -> bool:
        return self.next_wanted() > self._stream.committed

    def skip_unwanted(self) -> None:
        self.skip_to(min(self.next_wanted(), self._stream.committed + 1))

    def arrived(self, sequences: list[int]) -> None:
        if self._is_current:
            self._count_in(sequences[bisect_left(sequences, self._start()) :])

    async def read(self, limit: int) -> tuple[list[StreamEntry], int]:
        """The next messages, and the position after them."""
        if self.position < self.picks_end:
            at = bisect_left(self.picks, self.position)
            picks = self.picks[at : at + limit]
            return await self._stream.read_these(picks) if picks else ([], self.picks_end)
        keys = self._keys
        if self._is_current and self._listed is not None:
            entries, end = await self._read_listed(self._listed, limit)
            return (entries, end) if keys is self._keys else ([], self.position)
        batch = await self._stream.read(self.position, limit, keys)
        if keys is not self._keys:
            return [], self.position
        if keys is not None and batch.next > self._stream.committed:  # a consumer that keeps up needs no counting
            left = [entry.sequence for entry in batch.entries if entry.sequence >= self.position]
            self._begin_count()
            self._count_in(left)
            self._counted_end = batch.next
            self._check_owed(bisect_left(left, self._owed_end))
            self._is_current = True
        elif self.needs_counting():
            await self.count_some()
        return (batch.entries, batch.next) if keys is self._keys else ([], self.position)

    def pass_over(self, sequence: int) -> None:
        """A message that it wanted."""
        self.position = sequence + 1
        if self._matches and self.picks_end <= sequence and (self._is_current or sequence < self._counted_end):
            self._matches -= 1
        if self._owed and self.picks_end <= sequence < self._owed_end:
            self._owed -= 1

    def skip_to(self, position: int) -> None:
        """Nothing before there is wanted."""
        self.position = max(self.position, position)
        if self.picks and self.position >= self.picks_end:
            self.picks = []

    def note_removal(self, has_holes: bool) -> None:
        stream, first, listed = self._stream, self._stream.first, self._listed
        if self._is_current and listed is not None:
            self._unlist_before(self.position)
            if has_holes:
                self._strike({sequence for sequence in listed if not stream.holds(sequence)})
            else:
                self._lose(self._unlist_before(first))
            self.missed += max(min(first, self.picks_end) - self.position, 0)
        elif has_holes or first > self.position:
            self._stop_following()
            self._is_outdated = True
            self.missed += max(first - self.position, 0)
        self.skip_to(first)
        if has_holes and self.picks:
            self.picks = [sequence for sequence in self.picks if stream.holds(sequence)]

    def lag(self) -> int:
        """What is not yet counted is taken to match."""
        stream, start = self._stream, self._start()
        lag = stream.count_from(start)
        if self._is_current:
            listed = self._listed
            lag = min(lag, self._matches if listed is None else len(listed) - bisect_left(listed, self.position))
        elif self._keys is not None and self._counted_end > start:
            lag = min(lag, self._matches + stream.count_from(self._counted_end))
        return lag + len(self.picks) - bisect_left(self.picks, self.position)

    def needs_counting(self) -> bool:
        return self._keys is not None and not self._is_current

    async def count_some(self, is_urgent: bool = False) -> bool:
        """True if more is left. It must not overlap with itself, `read` or `pass_over`."""
        keys, began = self._keys, self._clock.now()
        if keys is None or self._is_current:
            return False
        if self._is_outdated and (is_urgent or began >= self._counted_at + self._counting_ms * _RECOUNT_SHARE):
            self._forget_count()
        if self._counted_end <= self._start():
            self._begin_count()
        first, committed = self._counted_end, self._stream.committed
        self._check_owed(self._matches)
        last = min(first + _COUNTED_AT_ONCE, committed, self._owed_end - 1 if first < self._owed_end else committed)
        if first <= last:
            matches = await self._stream.find_matching(keys, first, last)
            if keys is not self._keys:
                return True
            self._count_in(matches)
            self._counted_end = last + 1
            self._check_owed(self._matches)
        if last - first >= BATCH:
            self._counted_at = self._clock.now()
            self._counting_ms += self._counted_at - began
        is_short = self._counted_end <= self._stream.committed
        self._is_current = not is_short and not self._is_outdated
        return is_short

    def _check_owed(self, found: int) -> None:
        """`found` is how many the present count has before `_owed_end`."""
        if self._counted_end >= self._owed_end:
            self._lost += max(self._owed - found, 0)
            self._owed, self._owed_end = self._matches, self._counted_end

    def _start(self) -> int:
        return max(self.position, self.picks_end)

    def _begin_count(self) -> None:
        self._stop_following()
        self._drop_list()
        self._matches, self._counted_end, self._listed, self._is_outdated = 0, self._start(), array("q"), False

    def _count_in(self, sequences: list[int]) -> None:
        self._matches += len(sequences)
        self._unlist_before(self.position)
        if self._listed is not None and self._room.allows(len(self._listed), len(sequences)):
            self._listed.extend(sequences)
            self._room.left -= len(sequences)
        elif sequences:
            self._drop_list(sequences[0])

    def _stop_following(self) -> None:
        if self._is_current:
            self._is_current = False
            self._owed, self._owed_end = self._matches, max(self._stream.committed + 1, self._start())
            self._counted_end = self._owed_end

    def _forget_count(self) -> None:
        self._drop_list()
        self._stop_following()
        self._matches = self._counted_end = self._counting_ms = 0
        self._is_outdated = False

    # The list

    async def _read_listed(self, listed: "array[int]", limit: int) -> tuple[list[StreamEntry], int]:
        self._unlist_before(self.position)
        wanted = listed[:limit].tolist()
        if not wanted:
            return [], self._stream.committed + 1
        entries, end = await self._stream.read_these(wanted)
        if len(entries) < bisect_left(wanted, end):
            gone = set(wanted[: bisect_left(wanted, end)]).difference([entry.sequence for entry in entries])
            if self._listed is listed:
                self._strike(gone)
            else:
                self.note_removal(True)
        return entries, end

    def _unlist_before(self, end: int) -> int:
        count = 0 if self._listed is None else bisect_left(self._listed, end)
        if self._listed is not None and count:
            del self._listed[:count]
            self._room.left += count
        return count

    def _strike(self, gone: set[int]) -> None:
        if gone and (listed := self._listed) is not None:
            count = len(listed)
            listed[:] = array("q", [sequence for sequence in listed if sequence not in gone])
            self._room.left += count - len(listed)
            self._lose(count - len(listed))

    def _lose(self, count: int) -> None:
        self._matches = max(self._matches - count, 0)
        self._lost += count
        self.missed += count

    def _drop_list(self, unlisted: int = NEVER) -> None:
        """`unlisted` is the first match that the list lacks."""
        if self._listed is not None:
            if self._is_current:  # what retention has taken before its matches was no loss
                self.skip_to(min(self.next_wanted(), unlisted, self._stream.first))
            self._room.left += len(self._listed)
            self._listed = None
