"""The default store: one SQLite file in a folder that one process holds at a time."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from broker.store import FORMAT_VERSION, StoreError, StoreFull

DATABASE_NAME: Final = "store.db"
_APPLICATION_ID: Final = 0x43524F53  # "CROS"
_PAGE_SIZE: Final = 16_384
_ROWS_PER_STATEMENT: Final = 256
_SHRINK_PAGES: Final = 512
_SPARE_PAGES: Final = 256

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
        self._lock = _lock(folder)
        try:
            self._db = _connect(folder / DATABASE_NAME)
        except BaseException:
            os.close(self._lock)
            raise

    def scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        try:
            yield from self._db.execute("SELECT id, data FROM rows WHERE id BETWEEN ? AND ? ORDER BY id", (first, last))
        except sqlite3.Error as error:
            raise StoreError(f"cannot read the store in {self._folder}: {error}") from error

    def read(self, rows: list[int]) -> dict[int, bytes]:
        try:
            return dict(self._db.execute(f"SELECT id, data FROM rows WHERE id IN ({','.join('?' * len(rows))})", rows))
        except sqlite3.Error as error:
            if _code(error) != sqlite3.SQLITE_CORRUPT:
                raise StoreError(f"cannot read the store in {self._folder}: {error}") from error
        if len(rows) == 1:
            return {}
        return {row: data for one in rows for row, data in self.read([one]).items()}

    def commit(self, changes: dict[int, bytes | None]) -> None:
        values = [value for change in changes.items() for value in change]
        step = 2 * _ROWS_PER_STATEMENT
        try:
            if len(values) > step:
                self._db.execute("BEGIN")
            for start in range(0, len(values), step):
                part = values[start : start + step]
                self._db.execute("INSERT INTO changes VALUES " + ",".join(["(?,?)"] * (len(part) // 2)), part)
            if len(values) > step:
                self._db.execute("COMMIT")
        except sqlite3.Error as error:
            if _code(error) != sqlite3.SQLITE_FULL:
                raise StoreError(f"cannot write the store in {self._folder}: {error}") from error
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")
            raise StoreFull(f"the disk that holds {self._folder} is full") from error

    def shrink(self) -> bool:
        try:
            (free,) = self._db.execute("PRAGMA freelist_count").fetchone()
            if free <= _SPARE_PAGES:
                return False
            self._db.executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
            if free - _SHRINK_PAGES > _SPARE_PAGES:
                return True
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            if _code(error) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_CORRUPT):
                raise StoreError(f"cannot shrink the store in {self._folder}: {error}") from error
        return False

    def free_bytes(self) -> int | None:
        try:
            return shutil.disk_usage(self._folder).free
        except OSError:
            return None

    def memory_bytes(self) -> int:
        return 0

    def close(self) -> None:
        self._db.close()
        os.close(self._lock)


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
    except OSError as error:
        holder = os.read(lock, 20).decode(errors="replace").strip() or "unknown"
        os.close(lock)
        raise StoreError(f"the store in {folder} is in use by another process (pid {holder})") from error
    try:
        os.pwrite(lock, b"%-19d\n" % os.getpid(), 0)
    except OSError:
        os.ftruncate(lock, 0)  # a full disk must not keep the site from starting and draining
    return lock


def _connect(path: Path) -> sqlite3.Connection:
    try:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=1)
    except (OSError, sqlite3.Error) as error:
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
