"""Looks for dedup ids in the store's rows: in the background, or at once for as long as the loop can spare."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Final

from broker.store import rows
from broker.store.journal import Journal

log = logging.getLogger("crossdock.store")

RECORD_BYTES: Final = 24
READING_IDS: Final = "dedup waits for the store to tell whether the message is a repeat"

_MOST_ASKED: Final = 4096  # and at least so many of the latest answers are kept
_CACHE_BYTES: Final = 1 << 20
_ROW_COST: Final = 128
_ROWS_PER_READ: Final = 128
# Of one turn of the loop: after so long whoever publishes is stopped, and after so long nobody waits any more.
_USUAL_SECONDS: Final = 0.01
_MOST_SECONDS: Final = 0.025
_LATELY_SECONDS: Final = 10.0

Spawn = Callable[[Coroutine[Any, Any, None]], object]
# An id's digest, and the rows to search. A row never changes, so an answer stays true.
Question = tuple[bytes, tuple[int, ...]]


def report_damage(number: int) -> None:
    log.error("dedup row %d in the store is damaged; repeats of the ids that it held will pass", number)


def first_obstacle(obstacles: Iterable[str]) -> str:
    """It goes on past READING_IDS, so that all those ids are read together."""
    found = ""
    for obstacle in obstacles:
        if obstacle and obstacle != READING_IDS:
            return obstacle
        found = found or obstacle
    return found


class IdReader:
    """`fill_turn` stops whoever is publishing. `on_change` is called when `has_blocked_lately` has changed."""

    def __init__(
        self, journal: Journal, spawn: Spawn, fill_turn: Callable[[], None], on_change: Callable[[], None]
    ) -> None:
        self.has_blocked_lately = False
        self._journal = journal
        self._spawn = spawn
        self._fill_turn = fill_turn
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._cache: rows.RowCache[bytes] = rows.RowCache(_CACHE_BYTES)
        # The records that were found, and a row that was not. The older half goes when the newer is full.
        self._answers: dict[Question, tuple[bytes, int]] = {}
        self._older: dict[Question, tuple[bytes, int]] = {}
        self._asked: dict[Question, None] = {}
        self._waiting: list[Callable[[], None]] = []
        self._is_reading = False
        self._blocked_seconds = 0.0  # in this turn
        self._blocked_at = 0.0
        self._most_asked, self._raised_at = _MOST_ASKED, 0.0

    def find(self, digest: bytes, numbers: list[int], may_block: bool) -> bytes | None:
        """The records of this id in these rows, in their order. After None, ask again from `when_read`."""
        question = digest, tuple(numbers)
        answer = self._answers.get(question) or self._older.get(question)
        if answer is None:
            if (found := self._read_now(numbers, may_block)) is None:
                self._ask(question)
                return None
            answer = self._answer(question, found)
        if answer[1]:  # only now is it sure that the row had not just been deleted
            report_damage(answer[1])
        return answer[0]

    def expect(self, count: int) -> None:
        """For a transaction, which needs so many answers at once."""
        if 2 * count >= self._most_asked:
            self._most_asked, self._raised_at = 2 * count, self._loop.time()

    def when_read(self, callback: Callable[[], None]) -> None:
        """Call back once all that was asked so far has been read."""
        self._waiting.append(callback)
        self._begin()

    async def caught_up(self) -> None:
        done = asyncio.Event()
        self.when_read(done.set)
        await done.wait()

    def _read_now(self, numbers: list[int], may_block: bool) -> dict[int, bytes] | None:
        found: dict[int, bytes] = {}
        missing: list[int] = []
        for number in numbers:
            if (records := self._cache.get(number)) is None:
                missing.append(number)
            else:
                found[number] = records
        if not missing:
            return found
        if not self._journal.store.waits_for_disk:
            return self._journal.read_now(rows.DEDUP_RECORDS, numbers, 0)
        if not may_block or (read := self._block_for(missing)) is None:
            return None
        self._keep(read)
        return found | read

    def _block_for(self, numbers: list[int]) -> dict[int, bytes] | None:
        if self._blocked_seconds >= _MOST_SECONDS:
            return None
        if not self._blocked_seconds:
            self._loop.call_soon(self._end_turn)
        began = time.perf_counter()
        found = self._journal.read_now(rows.DEDUP_RECORDS, numbers, _MOST_SECONDS - self._blocked_seconds)
        self._blocked_seconds += time.perf_counter() - began
        if self._blocked_seconds >= _USUAL_SECONDS:
            self._fill_turn()
        return found

    def _end_turn(self) -> None:
        self._blocked_seconds, self._blocked_at = 0.0, self._loop.time()
        if not self.has_blocked_lately:
            self._look_back()

    def _look_back(self) -> None:
        left = self._blocked_at + _LATELY_SECONDS - self._loop.time()
        if left > 0:
            self._loop.call_later(left + 1, self._look_back)
        self.has_blocked_lately = left > 0
        self._on_change()

    def _keep(self, found: dict[int, bytes]) -> None:
        for number, records in found.items():
            self._cache.put(number, records, len(records) + _ROW_COST)

    def _answer(self, question: Question, found: dict[int, bytes]) -> tuple[bytes, int]:
        digest, matches, lost = question[0], b"", 0
        for number in question[1]:
            if (records := found.get(number)) is None:
                lost = number
                continue
            at = records.find(digest)
            while at >= 0:
                if not at % RECORD_BYTES:
                    matches += records[at : at + RECORD_BYTES]
                at = records.find(digest, at + 1)
        if len(self._answers) >= self._most_asked:
            self._older, self._answers = self._answers, {}
            if self._loop.time() - self._raised_at > _LATELY_SECONDS:
                self._most_asked = _MOST_ASKED
        answer = self._answers[question] = matches, lost
        return answer

    def _ask(self, question: Question) -> None:
        if len(self._asked) < self._most_asked:  # the others will be asked again
            self._asked[question] = None
            self._begin()

    def _begin(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._spawn(self._read_all())

    async def _read_all(self) -> None:
        while self._asked or self._waiting:
            asked, self._asked = list(self._asked), {}
            waiting, self._waiting = self._waiting, []
            while asked:
                some: list[Question] = []
                numbers: set[int] = set()
                while asked and len(numbers) < _ROWS_PER_READ:
                    some.append(asked.pop())
                    numbers.update(some[-1][1])
                found = await self._journal.read(rows.DEDUP_RECORDS, list(numbers))
                self._keep(found)
                for question in some:
                    self._answer(question, found)
            for callback in waiting:
                self._loop.call_soon(callback)
        self._is_reading = False
