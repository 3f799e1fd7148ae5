"""Notices a half-open connection, without mistaking a slow line or our own pause for one."""

import asyncio
import math
from collections.abc import Callable
from typing import Final

_LONGEST_TICK_SECONDS: Final = 0.5
_ROUNDING: Final = 1e-6


class Silence:
    """How long a peer has given no sign of life. It has no timer, so that one sweep can serve many."""

    __slots__ = ("has_heard", "seconds")

    def __init__(self) -> None:
        self.has_heard = False  # the connection sets it at each read
        self.seconds = 0.0

    def advance(self, seconds: float, is_listening: bool, is_draining: bool) -> bool:
        """Count `seconds` more, or start anew and return True if there was a sign of life.

        Silence proves nothing while we do not listen. A backlog of ours that drains is a sign of life, since the
        peer's answer to a heartbeat waits behind it. Leave a stall of our own loop out of `seconds`.
        """
        if self.has_heard or is_draining or not is_listening:
            self.has_heard, self.seconds = False, 0.0
            return True
        self.seconds += seconds
        return False


class Heartbeat(Silence):
    """A `Silence` with its own timer, which also sends the beats. It counts ticks, so a stall of our loop is left out.

    `died` is called once, with the cause. `check_backlog` is called at each tick, and says whether a backlog drains.
    """

    def __init__(
        self, beat: Callable[[], None], died: Callable[[str], None], check_backlog: Callable[[], bool] = bool
    ) -> None:
        super().__init__()
        self.is_listening = True  # False while the connection does not read
        self._beat = beat
        self._died = died
        self._check_backlog = check_backlog
        self._timer: asyncio.TimerHandle | None = None
        self._silent_after = self._dead_after = self._tick_seconds = 0.0
        self._ticks = self._ticks_per_beat = 0

    @property
    def is_silent(self) -> bool:
        """Whether the peer's heartbeats are overdue."""
        return self.is_listening and not self.has_heard and 0 < self._silent_after <= self.seconds + _ROUNDING

    def start(self, *, beat_every: float, silent_after: float, dead_after: float) -> None:
        """All are in seconds."""
        self._silent_after, self._dead_after = silent_after, dead_after
        self._ticks_per_beat = math.ceil(beat_every / _LONGEST_TICK_SECONDS)
        self._tick_seconds = beat_every / self._ticks_per_beat
        self._schedule()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    def _tick(self) -> None:
        self._schedule()
        self._ticks += 1
        self.advance(self._tick_seconds, self.is_listening, self._check_backlog())
        if self.seconds + _ROUNDING >= self._dead_after:
            self.stop()
            self._died(f"no heartbeat for {self._dead_after:g} s")
        elif self._timer is not None and self._ticks % self._ticks_per_beat == 0:
            self._beat()
