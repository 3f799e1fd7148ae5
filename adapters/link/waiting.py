"""Waiting for an event, but not for ever, and for a turn of the loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final
from weakref import WeakKeyDictionary

_PER_TURN: Final = 32
_TURNS_OF_AN_ANSWER: Final = 4


async def is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class _Turnstile:
    """Lets only so many through in each turn of the loop, in the order in which they came."""

    def __init__(self) -> None:
        self.passed = 0
        self.waiting: deque[Callable[[], object]] = deque()

    def may_pass(self) -> bool:
        if not self.passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        if self.passed >= _PER_TURN or self.waiting:
            return False
        self.passed += 1
        return True

    def _next_turn(self) -> None:
        loop, self.passed = asyncio.get_running_loop(), min(len(self.waiting), _PER_TURN)
        for _ in range(self.passed):
            loop.call_soon(self.waiting.popleft())
        if self.passed:
            loop.call_soon(self._next_turn)


_turnstiles: Final = WeakKeyDictionary[asyncio.AbstractEventLoop, _Turnstile]()


def _turnstile() -> _Turnstile:
    loop = asyncio.get_running_loop()
    return _turnstiles.get(loop) or _turnstiles.setdefault(loop, _Turnstile())


def in_turn(step: Callable[[], object]) -> None:
    """For a step that thousands of links may take at one moment. Unless many do, it is taken at once."""
    if (turnstile := _turnstile()).may_pass():
        step()
    else:
        turnstile.waiting.append(step)


async def take_turn() -> None:
    """Likewise, for what follows."""
    if not (turnstile := _turnstile()).may_pass():
        turn = asyncio.Event()
        turnstile.waiting.append(turn.set)
        await turn.wait()


async def serve_clients() -> None:
    """Between two long steps. A client's answer takes a few turns, so after just one it would wait for both steps."""
    for _ in range(_TURNS_OF_AN_ANSWER):
        await asyncio.sleep(0)
