"""Bytes that wait in the store only for lack of memory. A start deletes what the last run has left."""

from collections.abc import Callable
from typing import Final

from broker.store import rows
from broker.store.journal import Journal

_ROW_BYTES: Final = 256 << 10
_SMALLEST_ROW: Final = 8 << 10  # so that a slow line does not cost a commit for each packet
_BYTES_PER_READ: Final = 1 << 20


def delete_scratch(journal: Journal) -> None:
    for number, _ in journal.scan(rows.SCRATCH):
        journal.put(rows.SCRATCH, number, None)


class Scratch:
    """One sequence of bytes."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._rows: list[tuple[int, int]] = []  # the number and size of each
        self._rest = b""

    def append(self, data: bytes | bytearray) -> None:
        journal = self._journal
        for at in range(0, len(data), _ROW_BYTES):
            self._rest += data[at : at + _ROW_BYTES]
            if len(self._rest) >= _SMALLEST_ROW:
                self._rows.append((journal.new_number(), len(self._rest)))
                journal.put(rows.SCRATCH, self._rows[-1][0], self._rest)
                journal.pending_bytes += len(self._rest)
                self._rest = b""

    async def read(self, take: Callable[[bytes], object]) -> None:
        """In order. It leaves out what is damaged, or is deleted meanwhile."""
        left = self._rows[::-1]
        while left:
            numbers, size = list[int](), 0
            while left and size < _BYTES_PER_READ:
                numbers.append(left[-1][0])
                size += left.pop()[1]
            found = await self._journal.read(rows.SCRATCH, numbers)
            for number in numbers:
                take(found.get(number, b""))
        take(self._rest)

    def delete(self) -> None:
        for number, size in self._rows:
            self._journal.put(rows.SCRATCH, number, None)
            self._journal.freed_bytes += size
        self._rows, self._rest = [], b""
