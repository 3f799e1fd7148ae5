"""Spreads a step that thousands of links may take at one moment over several turns of the loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Final

_PER_TURN: Final = 32


class Turnstile:
    """Lets only so many through in each turn, in the order in which they came. Unless many come, none waits."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._passed = 0
        self._waiting: deque[Callable[[], object]] = deque()

    def run(self, step: Callable[[], object]) -> None:
        if self._may_pass():
            step()
        else:
            self._waiting.append(step)

    async def wait(self) -> None:
        if not self._may_pass():
            turn = asyncio.Event()
            self._waiting.append(turn.set)
            await turn.wait()

    def _may_pass(self) -> bool:
        if not self._passed:
            self._loop.call_soon(self._next_turn)
        if self._passed >= _PER_TURN or self._waiting:
            return False
        self._passed += 1
        return True

    def _next_turn(self) -> None:
        self._passed = min(len(self._waiting), _PER_TURN)
        for _ in range(self._passed):
            self._loop.call_soon(self._waiting.popleft())
        if self._passed:
            self._loop.call_soon(self._next_turn)
