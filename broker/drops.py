"""Every message that the site lets go of without delivering it is counted here."""

import logging
from collections import Counter
from typing import Final

log = logging.getLogger("crossdock.drops")

_PLACES_IN_LOG: Final = 20


class Drops:
    def __init__(self) -> None:
        self.by_cause: Counter[str] = Counter()
        self._unreported: Counter[tuple[str, str]] = Counter()

    def count(self, cause: str, place: str = "", number: int = 1) -> None:
        """Give a place, such as "queue 'orders'", for a drop that belongs in the log."""
        self.by_cause[cause] += number
        if place:
            is_listed = len(self._unreported) < _PLACES_IN_LOG or (cause, place) in self._unreported
            self._unreported[cause, place if is_listed else "other places"] += number

    def report(self) -> None:
        for (cause, place), number in self._unreported.items():
            log.warning("%s dropped %d message%s: %s", place, number, "" if number == 1 else "s", cause)
        self._unreported.clear()
