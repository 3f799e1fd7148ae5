"""The default store: one SQLite file in a folder that one process holds at a time."""

import errno
import heapq
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from broker.store import FORMAT_VERSION, Store, StoreError, StoreFull, StoreStatus
from broker.store.rows import LAST_NUMBER, LAST_ROW, RECORD, STATE, TAIL, seal
from broker.store.sqlite.file import (
    DAMAGED_NAME,
    DATABASE_NAME,
    LOG_NAMES,
    PAGE_SIZE,
    REWRITE_DRAFT_NAME,
    SALVAGE_DRAFT_NAME,
    SELECT_ROWS,
    SPACER_BYTES,
    SPACERS,
    code_of,
    connect,
    drafting,
    lock_folder,
    make_private,
    remove_database,
    salvage,
    sync_folder,
)
from broker.store.sqlite.reserve import RESERVE_NAME, Reserve
from broker.store.sqlite.tail_file import TailFile

log = logging.getLogger("crossdock.store")

_LARGE_ROW_BYTES: Final = 512 << 10
_ROWS_PER_STATEMENT: Final = 256
_SHRINK_PAGES: Final = 256
_TAIL_BYTES: Final = 16 << 20
_TAIL_SHARE: Final = 64  # of the free disk, since a fold needs as much again
_UNLIMITED_PAGES: Final = 0xFFFF_FFFE


class SqliteStore(Store):
    waits_for_disk = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reserve = Reserve(folder)
        self._is_capped = False
        self._is_tidy = False
        self._is_marked = False
        self._lock = lock_folder(folder)
        try:
            self._db = connect(folder / DATABASE_NAME)
        except BaseException:
            os.close(self._lock)
            raise
        try:
            self._tail = TailFile(folder, self._read([STATE]).get(STATE, b""))
        except (OSError, StoreError) as error:
            self._db.close()
            os.close(self._lock)
            raise error if isinstance(error, StoreError) else self._error("open", error) from None
        self._tail_room = self._room_for_tail()

    def scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        in_file = [row for row in sorted(self._tail.places) if first <= row <= last]
        found = self._scan(first, last)
        return heapq.merge(found, ((row, self._read_tail(row)) for row in in_file)) if in_file else found

    def read(self, rows: list[int]) -> dict[int, bytes]:
        return self._read(rows) | {row: self._read_tail(row) for row in rows if row in self._tail.places}

    def _scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        for is_last_try in (first == STATE, True):  # without its header, a copy would be of no use
            try:
                for found in self._db.execute(f"{SELECT_ROWS} BETWEEN ? AND ? ORDER BY id", (first, last)):
                    if found[0] not in SPACERS:
                        yield found
                    first = found[0] + 1
                return
            except sqlite3.Error as error:
                if code_of(error) != sqlite3.SQLITE_CORRUPT or is_last_try:
                    raise self._error("read", error) from error
            self._salvage()

    def _read(self, rows: list[int]) -> dict[int, bytes]:
        try:
            return dict(self._db.execute(f"{SELECT_ROWS} IN ({','.join('?' * len(rows))})", rows))
        except sqlite3.Error as error:
            if code_of(error) != sqlite3.SQLITE_CORRUPT:
                raise self._error("read", error) from error
        if len(rows) == 1:
            return {}
        return {row: data for one in rows for row, data in self._read([one]).items()}

    def _read_tail(self, row: int) -> bytes:
        try:
            return self._tail.read(row)
        except OSError as error:
            raise self._error("read", error) from error

    def commit(self, changes: dict[int, bytes | None]) -> None:
        if not self._is_tidy:
            self._tidy()
        row, data = next(iter(changes.items()), (STATE, None))
        places = self._tail.places
        if len(changes) == 1 and data is not None and row & ~LAST_NUMBER == TAIL:
            self._append(row, data)
        elif STATE in changes:  # that ends the records in the tail's file, so any that stay must move
            moved = {row: self._read_tail(row) for row in places if row not in changes}
            self._commit(moved | {row: data for row, data in changes.items() if data is not None or row not in places})
            self._tail.begin(changes[STATE] or b"")
        else:
            self._commit(changes)

    def _append(self, row: int, data: bytes) -> None:
        try:
            self._tail.append(row, data)
        except OSError as error:
            raise self._full() if error.errno == errno.ENOSPC else self._error("write", error) from error

    def _commit(self, changes: dict[int, bytes | None]) -> None:
        # Deletions go first, so that the rest can use the room that they free.
        deleted = [(row, None) for row, data in changes.items() if data is None]
        written = [(row, data) for row, data in changes.items() if data is not None]
        try:
            self._cap_growth()
            if not self._is_marked:  # with what is written now, a version that knows only an older format must stop
                if self._number("user_version") < FORMAT_VERSION:
                    self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                if len(self._read(list(SPACERS))) < len(SPACERS):
                    written += [(row, seal(row, bytes(SPACER_BYTES))) for row in SPACERS]
                self._is_marked = True
            try:
                self._apply([*deleted, *written])
            except sqlite3.Error as error:
                if code_of(error) != sqlite3.SQLITE_CORRUPT:
                    raise
                self._salvage()
                self._apply([*deleted, *written])
        except sqlite3.Error as error:
            if code_of(error) != sqlite3.SQLITE_FULL:
                raise self._error("write", error) from error
            raise self._full() from error

    def _full(self) -> StoreFull:
        self._reserve.spend()
        self._tail_room = 0
        return StoreFull(f"the disk that holds {self._folder} is full")

    def rewrite(self, convert: Callable[[int, bytes], bytes]) -> None:
        parts = ((STATE, RECORD - 1), (RECORD, LAST_ROW))  # only the second scan may salvage
        self.replace((row, convert(row, data)) for part in parts for row, data in self.scan(*part))

    def replace(self, new_rows: Iterable[tuple[int, bytes]]) -> None:
        """Hold these rows and no others, all or none."""
        # Only a new file is sure to hold nothing of the old rows, in a free page or between the cells of a used one.
        path, draft = self._folder / DATABASE_NAME, self._folder / REWRITE_DRAFT_NAME
        self._remove_drafts()
        try:
            self._check_room_for_copy()
            with drafting(draft) as copy:
                copy.executemany("INSERT INTO rows VALUES (?, ?)", new_rows)
            # The old log must not meet the new file.
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._db.close()
            draft.replace(path)
            sync_folder(self._folder)
            self._tail.begin(b"")
            self._tail.remove_if_unused()
        except (OSError, sqlite3.Error) as error:
            raise self._error("rewrite", error) from error
        finally:
            with suppress(OSError):
                remove_database(draft)
        self._db = connect(path)
        self._tail.begin(self._read([STATE]).get(STATE, b""))

    def shrink(self, spare_bytes: int) -> bool:
        try:
            if self._vacuum(spare_bytes):
                return True
            self._reserve.tend((self._folder / DATABASE_NAME).stat().st_size)
            self._tail_room = self._room_for_tail()
            self._tail.shrink(min(self._tail_room, max(spare_bytes // 2, self._tail.trickle_bytes)))
        except OSError as error:
            # The open file would go on taking commits that no later run could find.
            raise self._error("find", error) from error
        return False

    def tail_room(self) -> int:
        return self._tail_room

    def free_bytes(self) -> int | None:
        return 0 if self._reserve.is_spent else self._free_on_disk()

    def status(self) -> StoreStatus:
        return StoreStatus(
            "sqlite", "a confirmed message is on this machine's disk, and on no other", str(self._folder)
        )

    def close(self) -> None:
        self._db.close()
        with suppress(OSError):
            self._tail.close()
            if self._is_tidy:
                self._tail.remove_if_unused()
        os.close(self._lock)

    def _room_for_tail(self) -> int:
        return min((self.free_bytes() or 0) // _TAIL_SHARE, _TAIL_BYTES)

    def _tidy(self) -> None:
        """Not on opening, as a start that is refused must change nothing."""
        self._is_tidy = True
        names = (DATABASE_NAME, *LOG_NAMES, DAMAGED_NAME, RESERVE_NAME, "lock")
        make_private(self._folder / name for name in names)
        self._remove_drafts()
        with suppress(OSError):
            self._tail.remove_if_unused()
        if (kept := self._folder / DAMAGED_NAME).exists():
            log.warning("%s holds old messages that no change of key reaches; delete it when you can", kept)

    def _remove_drafts(self) -> None:
        for name in (SALVAGE_DRAFT_NAME, REWRITE_DRAFT_NAME):  # left by a crash
            with suppress(OSError):
                remove_database(self._folder / name)

    def _check_room_for_copy(self) -> None:
        needed, free = (self._number("page_count") - self._number("freelist_count")) * PAGE_SIZE, self._free_on_disk()
        if free is not None and free < needed:
            raise StoreError(
                f"cannot rewrite the store in {self._folder}: a copy needs {needed:,} bytes, and {free:,} are free; "
                "make room, or start with `encrypt` as it was and let the queues drain"
            )

    def _apply(self, changes: list[tuple[int, bytes | None]]) -> None:
        large = [(row, data) for row, data in changes if data is not None and len(data) > _LARGE_ROW_BYTES]
        if large:
            changes = [(row, data) for row, data in changes if data is None or len(data) <= _LARGE_ROW_BYTES]
        is_long = len(changes) > _ROWS_PER_STATEMENT or bool(large)
        try:
            if is_long:
                self._db.execute("BEGIN")
            for start in range(0, len(changes), _ROWS_PER_STATEMENT):
                part = changes[start : start + _ROWS_PER_STATEMENT]
                values = [value for change in part for value in change]
                self._db.execute("INSERT INTO changes VALUES " + ",".join(["(?,?)"] * len(part)), values)
            for row, data in large:  # SQLite would hold several copies of a value that a statement binds
                self._db.execute("INSERT OR REPLACE INTO rows VALUES (?, zeroblob(?))", (row, len(data)))
                with self._db.blobopen("rows", "data", row) as blob:
                    blob.write(data)
            if is_long:
                self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def _vacuum(self, spare_bytes: int) -> bool:
        reserve = self._reserve
        try:
            excess = self._number("freelist_count") - (0 if reserve.is_spent else spare_bytes // PAGE_SIZE)
            if excess > 0:
                self._cap_growth()
                self._db.executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
                if excess > _SHRINK_PAGES:
                    return True
            # On a full disk the log keeps its space, which is all that the next commit may find.
            if reserve.is_within_reach(self._log_bytes()) if reserve.is_spent else excess > 0:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            if code_of(error) == sqlite3.SQLITE_CORRUPT:
                self._salvage()
            elif code_of(error) == sqlite3.SQLITE_FULL:
                reserve.spend()
            else:
                raise self._error("shrink", error) from error
        return False

    def _cap_growth(self) -> None:
        """Keep out of the log what the file has no room for: such a log can never be emptied, not even by deleting."""
        if self._reserve.is_spent:
            try:
                self._db.execute("PRAGMA wal_checkpoint")
            except sqlite3.Error as error:
                if code_of(error) != sqlite3.SQLITE_FULL:
                    raise
            room = (self._free_on_disk() or 0) // 3 // PAGE_SIZE
            self._db.execute(f"PRAGMA max_page_count = {self._number('page_count') + room}")
            self._is_capped = True
        elif self._is_capped:
            self._db.execute(f"PRAGMA max_page_count = {_UNLIMITED_PAGES}")
            self._is_capped = False

    def _number(self, pragma: str) -> int:
        return int(self._db.execute(f"PRAGMA {pragma}").fetchone()[0])

    def _free_on_disk(self) -> int | None:
        try:
            return shutil.disk_usage(self._folder).free
        except OSError:
            return None

    def _log_bytes(self) -> int:
        try:
            return (self._folder / f"{DATABASE_NAME}-wal").stat().st_size
        except OSError:
            return 0

    def _salvage(self) -> None:
        self._db = salvage(self._db, self._folder / DATABASE_NAME)

    def _error(self, action: str, error: Exception) -> StoreError:
        return StoreError(f"cannot {action} the store in {self._folder}: {error}")
