"""Every message that the site lets go of without delivering it is counted here."""

import logging
from collections import Counter
from typing import Final

log = logging.getLogger("crossdock.drops")

_PLACES_IN_LOG: Final = 20
_PLACES_OF_A_CAUSE: Final = 3


class Drops:
    def __init__(self) -> None:
        self.by_cause: Counter[str] = Counter()
        self._unreported: Counter[tuple[str, str]] = Counter()
        self._places: dict[str, list[str]] = {}

    def count(self, cause: str, place: str = "", number: int = 1) -> None:
        """Give a place, such as "queue 'orders'", for a drop that belongs in the log."""
        if not number:
            return
        self.by_cause[cause] += number
        if place:
            places = self._places.setdefault(cause, [])
            if len(places) < _PLACES_OF_A_CAUSE and place not in places:
                places.append(place)
            is_listed = len(self._unreported) < _PLACES_IN_LOG or (cause, place) in self._unreported
            self._unreported[cause, place if is_listed else "other places"] += number

    def take_places(self, cause: str) -> list[str]:
        """Some of those where it has dropped messages since the last call."""
        return self._places.pop(cause, [])

    def report(self) -> None:
        for (cause, place), number in self._unreported.items():
            log.warning("%s dropped %d message%s: %s", place, number, "" if number == 1 else "s", cause)
        self._unreported.clear()
