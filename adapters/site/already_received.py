"""Which of a sender's messages the receiver has already, by its position."""

from itertools import chain

from adapters.site.codec import serials_from
from adapters.site.frames import Position
from adapters.site.parked import ParkedSerials
from broker.model.history import History, Span


class AlreadyReceived:
    """What one receiver said that it has, when a session began."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self.receipts: dict[int, int] = {}  # by serial, its position
        for before, steps in position.receipts:
            self.receipts.update(zip(serials_from(steps), range(before + 1, before + len(steps) + 1), strict=True))
        self._spans: list[Span] = []
        self.parked = ParkedSerials(position.parked)
        self._offered = serials_from(position.uncovered)
        self._uncovered: set[int] = set()  # those, once they are trusted
        self._is_passed = False  # by the source, which does not go back within a session

    def __bool__(self) -> bool:
        return bool(self.receipts or self._spans or self._uncovered)

    def trust_floors(self, history: History) -> None:
        """For a sender that may have gone backwards, and so hold messages whose receipts are gone."""
        floors = self._position.floors
        if floors.source == history.source:
            ends = dict(floors.spans)
            self._spans = [(first, min(last, ends[first])) for first, last in history.runs if first in ends]
            self._uncovered = set(self._offered)

    def has(self, serial: int) -> bool:
        if serial in self.receipts or serial in self._uncovered:
            return True
        for first, last in self._spans:
            if first <= serial <= last:
                return not self.parked.may_have(serial)
        return False

    def is_ahead_of(self, history: History) -> bool:
        """Whether it has any that the source may still hold."""
        if not self._is_passed:
            serials = chain([last for _, last in self._spans], self.receipts, self._uncovered)
            self._is_passed = not any(map(history.may_bring, serials))
        return not self._is_passed
