"""A consistent copy of a store that goes on committing.

The rows are read in slices, each between two commits. Those that changed behind the reader are read again, until one
slice holds all that is left. Applied in order, the slices give the store as it was at that last one. So no commit waits
for more than a slice, and nothing is kept for the copy but the numbers of the changed rows.
"""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Final

from broker.store import Store, StoreError
from broker.store.encryption.store import EncryptedStore
from broker.store.journal import Journal
from broker.store.rows import LAST_ROW

Slice = dict[int, bytes | None]  # None deletes a row of an earlier slice

_ROW_COST: Final = 256  # so that a slice of small rows takes no longer than one of large rows
_ROWS_PER_READ: Final = 500
_MOST_CHANGED_ROWS: Final = 500_000


class Snapshot:
    """Rows are given as they are stored, and so encrypted if the store is."""

    def __init__(
        self, journal: Journal, largest_slice: int, usual_slice: int = 1 << 20, spare_bytes: int = 1 << 30
    ) -> None:
        """The copy gives up once it has read twice the store again, and `spare_bytes` more."""
        self._usual_slice = usual_slice
        self._spare_bytes = spare_bytes
        self._journal = journal
        self._store: Store = journal.store.inner if isinstance(journal.store, EncryptedStore) else journal.store
        self._largest_slice = max(largest_slice, usual_slice)
        self._recent: dict[int, int] = {}  # the cost of each row that was written since the last slice
        self._stale: dict[int, int] = {}
        self._is_outrun = False

    async def slices(self) -> AsyncGenerator[Slice]:
        """Raises StoreError, also if the store changes faster than the slices are taken."""
        self._journal.on_write.add(self._note)
        if self._journal.tail.size:
            self._journal.fold()
        try:
            next_row, first_pass = 0, 0
            while next_row <= LAST_ROW:
                work = partial(self._scan, next_row, self._plan(next_row))
                found, next_row = await self._journal.on_store_thread(work)
                first_pass += sum(map(_cost, found.values()))
                yield found
            patience = 2 * first_pass + self._spare_bytes
            while True:
                rows = self._take_stale(self._plan(next_row))
                is_last = not self._stale
                found = await self._journal.on_store_thread(partial(self._read, rows))
                yield found
                if is_last:
                    return
                patience -= sum(map(_cost, found.values()))
                self._is_outrun |= patience < 0
        finally:
            self._journal.on_write.discard(self._note)

    def _note(self, changes: Slice) -> None:
        """Called as a commit is handed to the store's thread, so any slice that is planned later sees it."""
        if len(self._recent) + len(self._stale) > _MOST_CHANGED_ROWS:
            self._is_outrun = True
        else:
            self._recent.update((row, _cost(data)) for row, data in changes.items())

    def _plan(self, next_row: int) -> int:
        """The cost of the next slice: more than was written meanwhile, so that the copy gains on the store."""
        if self._is_outrun:
            raise StoreError(
                "the store changes faster than its copy is taken; take it on the site's machine, or at a quieter time"
            )
        recent, self._recent = self._recent, {}
        self._stale.update((row, cost) for row, cost in recent.items() if row < next_row)
        return min(self._usual_slice + 2 * sum(recent.values()), self._largest_slice)

    def _take_stale(self, room: int) -> list[int]:
        rows = []
        while self._stale and room > 0:
            row, cost = self._stale.popitem()
            rows.append(row)
            room -= cost
        return rows

    def _scan(self, first: int, room: int) -> tuple[Slice, int]:
        found: Slice = {}
        for row, data in self._store.scan(first, LAST_ROW):
            found[row] = data
            room -= _cost(data)
            if room <= 0:
                return found, row + 1
        return found, LAST_ROW + 1

    def _read(self, rows: list[int]) -> Slice:
        found: Slice = dict.fromkeys(rows)
        for start in range(0, len(rows), _ROWS_PER_READ):
            found.update(self._store.read(rows[start : start + _ROWS_PER_READ]))
        return found


def _cost(data: bytes | None) -> int:
    return _ROW_COST + len(data or b"")
