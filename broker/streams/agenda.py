"""Things by the point at which each next needs a look, so that the others cost nothing until then."""

from heapq import heapify, heappop, heappush
from typing import Final, Generic, TypeVar

T = TypeVar("T")

_SPARE: Final = 64


class Agenda(Generic[T]):
    """A point is a time or a sequence number. Each item has at most one."""

    def __init__(self) -> None:
        self._entries: dict[T, tuple[int, int]] = {}  # a point, and a ticket
        self._by_ticket: dict[int, T] = {}
        self._heap: list[tuple[int, int]] = []  # also of entries that are gone
        self._tickets = 0

    def add(self, item: T, point: int) -> None:
        """An earlier point is left to come, which spares the heap a change for each message."""
        entry = self._entries.get(item)
        if entry is None or point < entry[0]:
            self.discard(item)
            self._tickets += 1
            self._entries[item], self._by_ticket[self._tickets] = (point, self._tickets), item
            heappush(self._heap, (point, self._tickets))

    def discard(self, item: T) -> None:
        if item in self._entries:
            del self._by_ticket[self._entries.pop(item)[1]]
            if len(self._heap) > 2 * len(self._entries) + _SPARE:
                self._heap = list(self._entries.values())
                heapify(self._heap)

    def take_before(self, end: int) -> list[T]:
        due: list[T] = []
        while self._heap and self._heap[0][0] < end:
            ticket = heappop(self._heap)[1]
            if ticket in self._by_ticket:
                due.append(self._by_ticket.pop(ticket))
                del self._entries[due[-1]]
        return due
