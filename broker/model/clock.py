"""Site time, in milliseconds that pass steadily whatever happens to the wall clock, and a timer on it."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final

log = logging.getLogger("crossdock.clock")

# A longer gap between two runs is more likely a wrong clock than a real pause, and trusting it would expire everything.
LONGEST_DOWNTIME_MS: Final = 30 * 86_400_000


class Clock:
    """Site time in milliseconds, which goes on from where the last run left it."""

    def __init__(self, wall: Callable[[], float] | None = None) -> None:
        self._wall = wall or time.time
        self._loop = asyncio.get_running_loop()
        self._steady = self._loop.time
        self._offset = 0
        self._offset = self.wall() - self.now()

    def now(self) -> int:
        return int(self._steady() * 1000) + self._offset

    def wall(self) -> int:
        return int(self._wall() * 1000)

    def wall_us(self) -> int:
        return int(self._wall() * 1_000_000)

    def resume(self, stored_now: int, stored_wall: int) -> None:
        """Go on from the last stored reading, counting the downtime if the wall clock's account of it is believable."""
        downtime = self.wall() - stored_wall
        if not 0 <= downtime <= LONGEST_DOWNTIME_MS:
            log.warning("the clock moved by %d s since the last run; that time expires no message", downtime // 1000)
            downtime = 0
        self._offset += stored_now + downtime - self.now()

    def call_at(self, moment: int, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return self._loop.call_later(max(moment - self.now(), 1) / 1000, callback)


class Timer:
    """Calls back once at a moment of site time."""

    __slots__ = ("_at", "_clock", "_ring", "_timer")

    def __init__(self, clock: Clock, ring: Callable[[], None]) -> None:
        self._clock = clock
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._at = 0

    def set(self, at: int) -> None:
        """An earlier time is left to come, which spares a new timer for each message."""
        if self._timer is None or at < self._at:
            self.cancel()
            self._timer, self._at = self._clock.call_at(at, self._fired), at

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _fired(self) -> None:
        self._timer = None
        self._ring()
