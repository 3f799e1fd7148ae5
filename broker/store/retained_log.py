"""How the index of retained values is stored: each commit's changes go into a log, and from there into the leaves.

A start applies the whole log to the leaves. That does no harm where a leaf has a change already, so a leaf may be
written at any time, and a log row may go once every leaf that it changed has been. Both are done a little with each
commit, so that none writes much more than it changed.
"""

from collections import deque
from operator import attrgetter
from typing import Final

from msgspec import msgpack

from broker.store import rows
from broker.store.journal import Journal
from broker.store.retained_index import Account, Index, Leaf, Leaves, Slot

# The leaves are written once the log has grown by so much for each, within these bounds. A start applies the log.
_LEAST_LOG_BYTES: Final = 32 << 10
_MOST_LOG_BYTES: Final = 1 << 20
_LOG_BYTES_PER_LEAF: Final = 256
_SPARE_DELETIONS: Final = 4
SORTED_AT_ONCE: Final = 40_000  # slots; in the order of their keys, each leaf is opened once

_decode_leaf: Final = msgpack.Decoder(Leaf).decode
_decode_changes: Final = msgpack.Decoder(tuple[int, dict[str, list[Slot]]]).decode


class IndexLog:
    """All vhosts' indexes, and their rows."""

    def __init__(self, journal: Journal, account: Account) -> None:
        self.indexes: dict[str, Index] = {}
        self._journal = journal
        self._leaves = Leaves(account, journal.new_number)
        self._changes: dict[str, dict[bytes, Slot]] = {}  # since the last commit
        self._is_due = False
        self._log: deque[int] = deque()  # the rows' numbers
        self._log_bytes = 0  # since the last round of writing leaves began
        self._round: list[Leaf] = []  # those that this round has yet to write
        self._covered = 0  # the log rows below this number are not needed after the round

    def index(self, vhost: str) -> Index:
        if vhost not in self.indexes:
            self.indexes[vhost] = Index(self._leaves, vhost)
        return self.indexes[vhost]

    def put(self, index: Index, slot: Slot) -> None:
        index.put(slot)
        self._changes.setdefault(index.vhost, {})[slot.key] = slot
        self._write_soon()

    def read(self) -> bool:
        """False if rows are damaged or missing, or there are none. The indexes are then empty."""
        stored: dict[str, list[Leaf]] = {}
        damaged: list[int] = []
        for number, payload in self._journal.scan(rows.RETAINED_LEAF):
            if payload is None:
                damaged.append(number)
            else:
                leaf = _decode_leaf(payload)
                stored.setdefault(leaf.vhost, []).append(leaf)
        for vhost, leaves in stored.items():
            self.index(vhost).restore(sorted(leaves, key=attrgetter("first")))
        is_whole = not damaged and all(any(not leaf.first for leaf in leaves) for leaves in stored.values())
        if self._replay(is_whole):
            return True
        for index in self.indexes.values():
            index.forget()
        self._leaves.reshaped.update(dict.fromkeys(damaged))
        while self._log:
            self._journal.put(rows.RETAINED_LOG, self._log.pop(), None)
        if self._leaves.reshaped:
            self._write_soon()
        return False

    def write_whole(self) -> None:
        """After changes that were made to the indexes directly."""
        self._leaves.reshaped.update((leaf.number, leaf) for leaf in self._leaves.dirty)
        self._write_soon()

    def _replay(self, is_whole: bool) -> bool:
        latest: dict[tuple[str, bytes], Slot] = {}
        total = -1
        for number, payload in self._journal.scan(rows.RETAINED_LOG):
            self._log.append(number)
            is_whole = is_whole and payload is not None
            if is_whole and payload is not None:
                self._log_bytes += len(payload)
                total, changes = _decode_changes(payload)
                latest.update(((vhost, slot.key), slot) for vhost, slots in changes.items() for slot in slots)
                if len(latest) >= SORTED_AT_ONCE:
                    self._apply(latest)
        self._apply(latest)
        return is_whole and total == self._total()

    def _apply(self, latest: dict[tuple[str, bytes], Slot]) -> None:
        for name in sorted(latest):
            self.index(name[0]).put(latest[name])
        latest.clear()

    def _total(self) -> int:
        return sum(index.count for index in self.indexes.values())

    def _write_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._journal.defer(self._write)

    def _write(self) -> None:
        journal, leaves = self._journal, self._leaves
        changes = {vhost: list(slots.values()) for vhost, slots in self._changes.items()}
        self._changes, self._is_due = {}, False
        # By the total, a start can tell that rows are missing. So the newest log row always stays.
        payload, count = msgpack.encode((self._total(), changes)), sum(map(len, changes.values()))
        self._log.append(journal.new_number())
        journal.put(rows.RETAINED_LOG, self._log[-1], payload)
        self._log_bytes += len(payload)
        reshaped, leaves.reshaped = leaves.reshaped, {}
        for number, leaf in reshaped.items():
            if leaf is None:
                journal.put(rows.RETAINED_LEAF, number, None)
            else:
                self._write_leaf(leaf)
        self._advance_round(count)

    def _advance_round(self, changes: int) -> None:
        """Faster than the log grows, so that a start has little to apply."""
        dirty = self._leaves.dirty
        is_over = not self._round and self._log[0] >= self._covered
        due_at = min(max(_LEAST_LOG_BYTES, _LOG_BYTES_PER_LEAF * len(dirty)), _MOST_LOG_BYTES)
        if is_over and self._log_bytes >= due_at:
            self._round = sorted(dirty, key=attrgetter("number"))  # neighbours share the store's pages
            self._covered, self._log_bytes = self._log[-1], 0
        allowed = changes
        while self._round and allowed:
            if (leaf := self._round.pop()) in dirty:
                self._write_leaf(leaf)
                allowed -= 1
        for _ in range(0 if self._round else changes + _SPARE_DELETIONS):
            if self._log[0] >= self._covered:
                break
            self._journal.put(rows.RETAINED_LOG, self._log.popleft(), None)

    def _write_leaf(self, leaf: Leaf) -> None:
        self._leaves.pack(leaf)
        self._leaves.dirty.pop(leaf, None)
        self._journal.put(rows.RETAINED_LEAF, leaf.number, msgpack.encode(leaf))
