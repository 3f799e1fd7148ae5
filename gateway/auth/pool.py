"""Slow checks, away from the event loop: few at a time, each address in its turn, and none twice."""

import asyncio
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from broker.model.identity import Identity
from gateway.auth.errors import Unavailable

LONGEST_WAIT_SECONDS: Final = 30.0
_MOST_REMEMBERED: Final = 20_000


@dataclass(slots=True)
class _Check:
    key: bytes
    work: Callable[[], Identity]
    outcome: asyncio.Future[Identity | Exception]
    since: float


class CheckPool:
    """Runs slow login checks on threads, and remembers those that passed."""

    def __init__(self, threads: int, remember_seconds: float, most_waiting: int = 1024) -> None:
        self._most_waiting = most_waiting
        self._idle_threads = threads
        self._remember_seconds = remember_seconds
        self._passed: OrderedDict[bytes, tuple[Identity, float]] = OrderedDict()  # the longest unused first
        self._unfinished: dict[bytes, _Check] = {}
        self._waiting: dict[str, deque[_Check]] = {}  # by origin, the next in turn first

    async def check(self, key: bytes, origin: str, work: Callable[[], Identity]) -> Identity:
        """`key` stands for the login, and `work` raises Rejected. Only a success is remembered."""
        if (known := self.recall(key)) is not None:
            return known
        if (check := self._unfinished.get(key)) is None:
            check = _Check(key, work, asyncio.get_running_loop().create_future(), time.monotonic())
            self._unfinished[key] = check
            self._waiting.setdefault(origin, deque()).append(check)
            if len(self._unfinished) > self._most_waiting:
                self._shed_one(origin)
            self._start_next()
        outcome = await asyncio.shield(check.outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def recall(self, key: bytes) -> Identity | None:
        if (passed := self._passed.get(key)) is None or time.monotonic() >= passed[1]:
            return None
        self._passed.move_to_end(key)
        return passed[0]

    def forget(self) -> None:
        self._passed.clear()

    def _shed_one(self, newest: str) -> None:
        """The origin with the most waiting loses its last, so that one cannot crowd out the others."""
        origin = max([newest, *self._waiting], key=lambda each: len(self._waiting[each]))
        check = self._waiting[origin].pop()
        if not self._waiting[origin]:
            del self._waiting[origin]
        self._settle(check, Unavailable(f"{self._most_waiting} logins are waiting already"))

    def _start_next(self) -> None:
        while self._idle_threads and self._waiting:
            origin = next(iter(self._waiting))
            checks = self._waiting.pop(origin)
            check = checks.popleft()
            if checks:
                self._waiting[origin] = checks
            if time.monotonic() - check.since > LONGEST_WAIT_SECONDS:
                self._settle(check, Unavailable(f"it waited for {LONGEST_WAIT_SECONDS:g} s behind other logins"))
            else:
                self._idle_threads -= 1
                # Not an executor's thread, which the process would wait for at its exit.
                threading.Thread(target=self._run, args=(check,), name="login", daemon=True).start()

    def _run(self, check: _Check) -> None:
        outcome: Identity | Exception
        try:
            outcome = check.work()
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the site has stopped
            check.outcome.get_loop().call_soon_threadsafe(self._finish, check, outcome)

    def _finish(self, check: _Check, outcome: Identity | Exception) -> None:
        self._idle_threads += 1
        if isinstance(outcome, Identity):
            left = float("inf") if outcome.expires_ms is None else outcome.expires_ms / 1000 - time.time()
            self._passed[check.key] = outcome, time.monotonic() + min(left, self._remember_seconds)
            if len(self._passed) > _MOST_REMEMBERED:
                self._passed.popitem(last=False)
        self._settle(check, outcome)
        self._start_next()

    def _settle(self, check: _Check, outcome: Identity | Exception) -> None:
        del self._unfinished[check.key]
        check.outcome.set_result(outcome)
