"""Which of a sender's messages the receiver has already, by its position."""

from itertools import chain

from adapters.site.codec import serials_from
from adapters.site.frames import Position
from broker.model.history import History, Span


class AlreadyReceived:
    """What one receiver said that it has, when a session began."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self.receipts: dict[int, int] = {}  # by serial, its position
        for before, steps in position.receipts:
            self.receipts.update(zip(serials_from(steps), range(before + 1, before + len(steps) + 1), strict=True))
        self._spans: list[Span] = []
        self._refused = set(position.refused)
        self._is_passed = False  # by the source, which does not go back within a session

    def __bool__(self) -> bool:
        return bool(self.receipts or self._spans)

    def trust_floors(self, history: History) -> None:
        """For a sender that has gone backwards, and so holds messages whose receipts are gone."""
        floors = self._position.floors
        if floors.source == history.source:
            ends = dict(floors.spans)
            self._spans = [(first, min(last, ends[first])) for first, last in history.runs if first in ends]

    def has(self, serial: int) -> bool:
        if serial in self.receipts:
            return True
        for first, last in self._spans:
            if first <= serial <= last:
                return not self.may_have_refused(serial)
        return False

    def may_have_refused(self, serial: int) -> bool:
        doubtful = self._position.doubtful
        return serial in self._refused or (doubtful is not None and doubtful[0] <= serial <= doubtful[1])

    def is_ahead_of(self, history: History) -> bool:
        """Whether it has any that the source may still hold."""
        if not self._is_passed:
            self._is_passed = not any(map(history.may_bring, chain([last for _, last in self._spans], self.receipts)))
        return not self._is_passed
