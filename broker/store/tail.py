"""The latest commits, each stored as one row of what it changed, until they are folded into the rows themselves.

A row that grows with every commit is then written only in its new part, and one that is soon deleted is never written.
"""

import logging
from typing import Final

from msgspec import msgpack

from broker.store import Store, rows

log = logging.getLogger("crossdock.store")

Changes = dict[int, bytes | None]
# A row, its new start, up to where it then stays as it was, and its new end. Without an end it is deleted.
Patch = tuple[int, bytes, int, bytes | None]

PAGE_BYTES: Final = 4096  # a disk writes no less
_MOST_COMMITS: Final = 1024
_MOST_ROWS: Final = 8192  # of one commit; looking at more would hold the loop
_START_BYTES: Final = 128  # a row's checksum and lengths are in here
_ROW_COST: Final = 128
# Where most of a tail lives on, it has only been written twice. Large commits then go past it for a while.
_LARGE_BYTES: Final = 64 << 10
_BYPASS_FACTOR: Final = 16

_encode: Final = msgpack.Encoder().encode
_decode: Final = msgpack.Decoder(list[Patch]).decode


class Tail:
    """What the store's tail rows say, and whether the next commit joins them or folds them."""

    def __init__(self) -> None:
        self.rows: Changes = {}  # each as last committed; the store has it otherwise
        self.most_held = 4 << 20
        self.size = 0  # of the tail rows
        self._held = 0  # the memory of `rows`
        self._stored: list[int] = []  # the tail rows
        self._room_taken = 0
        self._bypass_bytes = 0

    def load(self, store: Store, commits: int) -> None:
        """`commits` is the count in the store's own header. After a damaged commit, none can be applied."""
        found = 0
        for row, data in store.scan(rows.TAIL, rows.TAIL + rows.LAST_NUMBER):
            self._stored.append(row)
            payload = rows.unseal(row, data)
            if payload is not None and row == rows.TAIL + commits + found + 1:
                found += 1
                for changed, start, kept, end in _decode(payload):
                    old = self.rows.get(changed) or b""
                    self.rows[changed] = None if end is None else start + old[len(start) : kept] + end
        if found < len(self._stored):
            lost = self._stored[-1] - rows.TAIL - commits - found
            log.error("the store's tail is damaged: its last %d commits are lost, with the messages in them", lost)

    def append(self, number: int, changes: Changes, room: int) -> Changes | None:
        """What to give the store for the commit of this number, or None if it should fold the tail."""
        if len(self._stored) >= _MOST_COMMITS or len(changes) > _MOST_ROWS:
            return None
        patches: list[Patch] = []
        size = 0
        for row, data in changes.items():
            old = self.rows.get(row)
            if data is not None and old is not None and _only_grows(old, data):
                patches.append((row, data[:_START_BYTES], len(old), data[len(old) :]))
                size += len(data) - len(old) + _START_BYTES
            else:
                patches.append((row, b"", 0, data))
                size += _ROW_COST if data is None else len(data)
        if size >= _LARGE_BYTES and self._bypass_bytes > 0:
            self._bypass_bytes -= size
            return None
        if self._room_taken + size + PAGE_BYTES > room or self._held + size > self.most_held:
            if 2 * self._held > self.size:
                self._bypass_bytes = _BYPASS_FACTOR * self.size
            return None
        return {rows.TAIL + number: rows.seal(rows.TAIL + number, _encode(patches))}

    def appended(self, written: Changes, changes: Changes) -> None:
        for row, data in written.items():
            self._stored.append(row)
            self.size += len(data or b"")
            self._room_taken += (len(data or b"") // PAGE_BYTES + 1) * PAGE_BYTES
        for row, data in changes.items():
            self._held += len(data or b"") - (len(self.rows[row] or b"") if row in self.rows else -_ROW_COST)
            self.rows[row] = data

    def fold(self, changes: Changes) -> Changes:
        """What to give the store for a commit that also ends the tail."""
        return dict.fromkeys(self._stored) | self.rows | changes if self._stored else changes

    def folded(self) -> None:
        self.rows, self._stored = {}, []
        self.size = self._held = self._room_taken = 0


def _only_grows(old: bytes, new: bytes) -> bool:
    return len(old) > 2 * _START_BYTES and new.startswith(memoryview(old)[_START_BYTES:], _START_BYTES)
