"""The default store: one SQLite file in a folder that one process holds at a time."""

import fcntl
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from broker.store import FORMAT_VERSION, StoreError, StoreFull
from broker.store.reserve import Reserve
from broker.store.rows import BLOCK

log = logging.getLogger("crossdock.store")

DATABASE_NAME: Final = "store.db"
_APPLICATION_ID: Final = 0x43524F53  # "CROS"
_PAGE_SIZE: Final = 16_384
_ROWS_PER_STATEMENT: Final = 256
_SHRINK_PAGES: Final = 256
_UNLIMITED_PAGES: Final = 0xFFFF_FFFE
# Damage can change a value's type as well.
_SELECT: Final = "SELECT id, coalesce(CAST(data AS BLOB), x'') FROM rows WHERE id"

# Each statement has to win the GIL back from a busy event loop. Through this view, one statement both writes and
# deletes rows, so that most commits are a single statement.
_CHANGES_VIEW: Final = """
CREATE TEMP VIEW changes (id, data) AS SELECT NULL, NULL;
CREATE TEMP TRIGGER apply INSTEAD OF INSERT ON changes BEGIN
    DELETE FROM rows WHERE id = NEW.id AND NEW.data IS NULL;
    INSERT OR REPLACE INTO rows SELECT NEW.id, NEW.data WHERE NEW.data IS NOT NULL;
END;
"""


class SqliteStore:
    waits_for_disk = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reserve = Reserve(folder)
        self._is_capped = False
        self._has_reported_damage = False
        self._lock = _lock(folder)
        try:
            self._db = _connect(folder / DATABASE_NAME)
        except BaseException:
            os.close(self._lock)
            raise

    def scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        try:
            yield from self._db.execute(f"{_SELECT} BETWEEN ? AND ? ORDER BY id", (first, last))
        except sqlite3.Error as error:
            raise self._error("read", error) from error

    def read(self, rows: list[int]) -> dict[int, bytes]:
        try:
            return dict(self._db.execute(f"{_SELECT} IN ({','.join('?' * len(rows))})", rows))
        except sqlite3.Error as error:
            if _code(error) != sqlite3.SQLITE_CORRUPT:
                raise self._error("read", error) from error
        if len(rows) == 1:
            return {}
        return {row: data for one in rows for row, data in self.read([one]).items()}

    def commit(self, changes: dict[int, bytes | None]) -> None:
        # Deletions go first, so that the rest can use the room that they free.
        deleted = [(row, None) for row, data in changes.items() if data is None]
        written = [(row, data) for row, data in changes.items() if data is not None]
        try:
            self._cap_growth()
            try:
                self._apply([*deleted, *written])
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_CORRUPT:
                    raise
                # SQLite cannot delete a row in or beside a damaged part of its file. A dead block can do no harm.
                self._apply([*(change for change in deleted if change[0] < BLOCK), *written])
                self._report_damage()
        except sqlite3.Error as error:
            if _code(error) != sqlite3.SQLITE_FULL:
                raise self._error("write", error) from error
            self._reserve.spend()
            raise StoreFull(f"the disk that holds {self._folder} is full") from error

    def shrink(self, spare_bytes: int) -> bool:
        reserve = self._reserve
        try:
            excess = self._number("freelist_count") - (0 if reserve.is_spent else spare_bytes // _PAGE_SIZE)
            if excess > 0:
                self._cap_growth()
                self._db.executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
                if excess > _SHRINK_PAGES:
                    return True
            # On a full disk the log keeps its space, which is all that the next commit may find.
            if reserve.is_within_reach(self._log_bytes()) if reserve.is_spent else excess > 0:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            if _code(error) == sqlite3.SQLITE_CORRUPT:
                self._report_damage()
            elif _code(error) == sqlite3.SQLITE_FULL:
                reserve.spend()
            else:
                raise self._error("shrink", error) from error
        except OSError as error:
            raise self._error("shrink", error) from error
        try:
            reserve.tend((self._folder / DATABASE_NAME).stat().st_size)
        except OSError as error:
            # The open file would take commits that no later run could find.
            raise self._error("find", error) from error
        return False

    def free_bytes(self) -> int | None:
        return 0 if self._reserve.is_spent else self._free_on_disk()

    def memory_bytes(self) -> int:
        return 0

    def close(self) -> None:
        self._db.close()
        os.close(self._lock)

    def _apply(self, changes: list[tuple[int, bytes | None]]) -> None:
        is_long = len(changes) > _ROWS_PER_STATEMENT
        try:
            if is_long:
                self._db.execute("BEGIN")
            for start in range(0, len(changes), _ROWS_PER_STATEMENT):
                part = changes[start : start + _ROWS_PER_STATEMENT]
                values = [value for change in part for value in change]
                self._db.execute("INSERT INTO changes VALUES " + ",".join(["(?,?)"] * len(part)), values)
            if is_long:
                self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def _cap_growth(self) -> None:
        """Keep out of the log what the file has no room for: such a log can never be emptied, not even by deleting."""
        if self._reserve.is_spent:
            try:
                self._db.execute("PRAGMA wal_checkpoint")
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_FULL:
                    raise
            room = (self._free_on_disk() or 0) // 3 // _PAGE_SIZE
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

    def _report_damage(self) -> None:
        if not self._has_reported_damage:
            self._has_reported_damage = True
            log.error("the store in %s is damaged, so some of its space cannot be freed", self._folder)

    def _error(self, action: str, error: Exception) -> StoreError:
        return StoreError(f"cannot {action} the store in {self._folder}: {error}")


def _code(error: sqlite3.Error) -> int:
    """The primary result code. Errors raised by Python's wrapper itself carry none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StoreError(f"cannot use {folder} as the store's folder: {error.strerror}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        holder = os.read(lock, 20).decode(errors="replace").strip() or "unknown"
        os.close(lock)
        raise StoreError(f"the store in {folder} is in use by another process (pid {holder})") from error
    except OSError as error:
        os.close(lock)
        raise StoreError(f"cannot lock the store in {folder}: {error.strerror}") from error
    with suppress(OSError):  # a full disk must not keep the site from starting and draining
        os.pwrite(lock, b"%-19d\n" % os.getpid(), 0)
    return lock


def _connect(path: Path) -> sqlite3.Connection:
    try:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        # A cached statement would keep a copy of the last rows that it wrote.
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=1, cached_statements=0)
    except OSError as error:
        raise StoreError(f"cannot open the store {path}: {error.strerror}") from error
    except sqlite3.Error as error:
        raise StoreError(f"cannot open the store {path}: {error}") from error
    try:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] == 0:
            _create(db, path)
        _check_format(db, path)
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF;"
            "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -8192; PRAGMA wal_autocheckpoint = 512;"
            "PRAGMA journal_size_limit = 16777216;" + _CHANGES_VIEW
        )
    except sqlite3.Error as error:
        db.close()
        raise StoreError(f"cannot open the store {path}: {error}") from error
    except StoreError:
        db.close()
        raise
    return db


def _create(db: sqlite3.Connection, path: Path) -> None:
    db.executescript(
        f"PRAGMA page_size = {_PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL; BEGIN;"
        "CREATE TABLE rows (id INTEGER PRIMARY KEY, data BLOB NOT NULL);"
        f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
    )
    # SQLite syncs the store's folder, but not the entry that names that folder.
    with suppress(OSError):  # the folder above may be one that this user can only pass through
        parent = os.open(path.resolve().parent.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise StoreError(f"{path} is a database, but not a crossdock store")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the store {path} has format {version}, newer than format {FORMAT_VERSION} that this crossdock reads; "
            "upgrade crossdock"
        )
