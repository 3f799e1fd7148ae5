"""How much one turn of the loop has copied. A few bytes of input can make a copy for each of thousands of queues."""

from collections.abc import Callable
from typing import Final

_USUAL_COPIES: Final = 16_384
# Each queue costs a commit as much as many copies, so a few messages to very many queues go together.
_FEWEST_MESSAGES: Final = 8
_MOST_COPIES: Final = 65_536


class Workload:
    """Counts the copies of messages that went to several places. Whoever publishes must stop once `is_heavy`."""

    def __init__(self, soon: Callable[[Callable[[], None]], None], check_memory: Callable[[], None]) -> None:
        self.is_heavy = False
        self.on_heavy: Callable[[], None] | None = None  # stops whoever is publishing now; it is called once
        self._soon = soon
        self._check_memory = check_memory
        self._copies = 0

    def add(self, copies: int) -> None:
        if not self._copies:
            self._soon(self._end_turn)
        self._copies += copies
        if self._copies >= min(max(_USUAL_COPIES, _FEWEST_MESSAGES * copies), _MOST_COPIES):
            self.is_heavy = True
            stop, self.on_heavy = self.on_heavy, None
            if stop is not None:
                stop()

    def fill(self) -> None:
        """For other work that has taken as long."""
        self.add(_MOST_COPIES)

    def _end_turn(self) -> None:
        was_heavy, self.is_heavy, self._copies = self.is_heavy, False, 0
        if was_heavy:
            self._check_memory()
