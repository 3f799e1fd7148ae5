"""One timer for very many things. Those that fall due together are dealt with over several turns of the loop."""

from collections.abc import Callable
from typing import Final, Generic, TypeVar

from broker.model.clock import Clock, Timer
from broker.runtime.agenda import Agenda

T = TypeVar("T")

PER_TURN: Final = 100


class Alarms(Generic[T]):
    """Calls `ring` with each item at its moment of site time, or later while `is_busy`."""

    def __init__(self, clock: Clock, ring: Callable[[T], None], is_busy: Callable[[], bool]) -> None:
        self._clock = clock
        self._ring = ring
        self._is_busy = is_busy
        self._agenda: Agenda[T] = Agenda()
        self._timer = Timer(clock, self._ring_due)

    def set(self, item: T, at: int) -> None:
        """An earlier moment is left to come."""
        self._agenda.add(item, at)
        self._timer.set(at)

    def cancel(self, item: T) -> None:
        self._agenda.discard(item)

    def close(self) -> None:
        self._agenda = Agenda()
        self._timer.cancel()

    def _ring_due(self) -> None:
        try:
            for _ in range(PER_TURN):
                due = [] if self._is_busy() else self._agenda.take_before(self._clock.now() + 1, 1)
                if not due:
                    break
                self._ring(due[0])
        finally:
            if (at := self._agenda.first()) is not None:
                self._timer.set(at)
