"""Things by the point at which each next needs a look, so that the others cost nothing until then."""

from heapq import heapify, heappop, heappush
from typing import Any, Final, Generic, TypeVar

T = TypeVar("T")

_SPARE: Final = 64


class Agenda(Generic[T]):
    """A point is a time or a sequence number. Each item has at most one."""

    def __init__(self) -> None:
        self._entries: dict[T, list[Any]] = {}  # a point, a ticket that breaks ties, and the item
        self._heap: list[list[Any]] = []  # also of entries that are gone, which have lost their item
        self._tickets = 0

    def add(self, item: T, point: int) -> None:
        """An earlier point is left to come, which spares the heap a change for each message."""
        entry = self._entries.get(item)
        if entry is None or point < entry[0]:
            self.discard(item)
            self._tickets += 1
            entry = self._entries[item] = [point, self._tickets, item]
            heappush(self._heap, entry)

    def discard(self, item: T) -> None:
        if item in self._entries:
            self._entries.pop(item).pop()
            if len(self._heap) > 2 * len(self._entries) + _SPARE:
                self._heap = list(self._entries.values())
                heapify(self._heap)

    def first(self) -> int | None:
        """No item has an earlier point. None if there is no item."""
        return int(self._heap[0][0]) if self._entries else None

    def take_before(self, end: int, most: int = 1 << 60) -> list[T]:
        due: list[T] = []
        while self._heap and self._heap[0][0] < end and len(due) < most:
            for item in heappop(self._heap)[2:]:
                del self._entries[item]
                due.append(item)
        return due
