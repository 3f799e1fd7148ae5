"""Keeps each turn of the loop short. A few bytes of input can make work for each of thousands of queues."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from broker.store.journal import Journal

_COPIES_PER_TURN: Final = 8192
PER_STEP: Final = 250  # so many queues can be made or deleted in a step
# A round is the chores that wait at its start. After so many, one long turn is better than no commit.
_MOST_ROUNDS: Final = 4


class Workload:
    """Counts the copies of messages that went to several places, and does long work in steps.

    Whoever publishes must stop once `is_heavy`, and wait for the commit.
    """

    def __init__(
        self, journal: Journal, soon: Callable[[Callable[[], None]], None], check_memory: Callable[[], None]
    ) -> None:
        self.is_heavy = False
        self.on_heavy: Callable[[], None] | None = None  # stops whoever is publishing now; it is called once
        self._journal = journal
        self._soon = soon
        self._check_memory = check_memory
        self._copies = 0
        self._chores: deque[Iterator[None]] = deque()
        self._is_stepping = False
        self._rounds = 0  # that the next commit has waited for
        self._left_in_round = 0

    def add(self, copies: int) -> None:
        if not self._copies:
            self._soon(self._end_turn)
        self._copies += copies
        if self._copies >= _COPIES_PER_TURN:
            self.is_heavy = True
            stop, self.on_heavy = self.on_heavy, None
            if stop is not None:
                stop()

    def fill(self) -> None:
        """There is enough to do, however few copies were made."""
        self.add(_COPIES_PER_TURN)

    def in_steps(self, chore: Iterator[None]) -> None:
        """Take one step of it in each turn, after earlier chores. The next commit waits, so it is all in that one."""
        if not self._is_stepping:
            self._is_stepping = True
            self._soon(self._step)
        self._chores.append(chore)
        self._journal.hold()

    def begin(self, chore: Iterator[None]) -> bool:
        """Likewise, but with the first step at once. True if that was all."""
        for _ in chore:
            self.in_steps(chore)
            return False
        return True

    async def finish(self, chore: Iterator[None]) -> None:
        """Likewise, and wait for its last step. It goes on if the caller is cancelled."""
        if not self.begin(chore):
            done = asyncio.Event()
            self.in_steps(_setting(done))
            await done.wait()

    def _step(self) -> None:
        if self._chores:
            self._advance()
        self._is_stepping = bool(self._chores) and not self._journal.failure.done()
        if self._is_stepping:
            # Behind the work that this step has made.
            asyncio.get_running_loop().call_soon(self._step)

    def _advance(self) -> None:
        if not self._left_in_round:
            self._begin_round()
        try:
            for _ in self._chores[0]:
                return
            self._chores.popleft()
            self._left_in_round -= 1
            self._journal.release()
        except Exception as error:
            self._journal.fail(error)

    def _begin_round(self) -> None:
        if not self._rounds:
            self._journal.defer(self._gathered, last=True)
        self._rounds, self._left_in_round = self._rounds + 1, len(self._chores)
        if self._rounds > _MOST_ROUNDS:
            self._journal.hurry(self._finish_all)

    def _finish_all(self) -> None:
        while self._chores and not self._journal.failure.done():
            self._advance()

    def _gathered(self) -> None:
        self._rounds = 0

    def _end_turn(self) -> None:
        was_heavy, self.is_heavy, self._copies = self.is_heavy, False, 0
        if was_heavy:
            self._check_memory()


def _setting(done: asyncio.Event) -> Iterator[None]:
    yield None
    done.set()
