"""The SQLite file: locking, creating and opening it, and salvaging one whose own structure is damaged."""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from broker.store import FORMAT_VERSION, StoreError, StoreInUse, check_format, rows

log = logging.getLogger("crossdock.store")

DATABASE_NAME: Final = "store.db"
TAIL_NAME: Final = f"{DATABASE_NAME}-tail"
LOG_NAMES: Final = (f"{DATABASE_NAME}-wal", TAIL_NAME)  # what a crash leaves beside it
DAMAGED_NAME: Final = "damaged.db"
SALVAGE_DRAFT_NAME: Final = "salvaged.db"
REWRITE_DRAFT_NAME: Final = "rewritten.db"
PAGE_SIZE: Final = 16_384
_APPLICATION_ID: Final = 0x43524F53  # "CROS"

# Damage can change a value's type as well.
SELECT_ROWS: Final = "SELECT id, coalesce(CAST(data AS BLOB), x'') FROM rows WHERE id"

# Each statement has to win the GIL back from a busy event loop. Through this view, one statement both writes and
# deletes rows, so that most commits are a single statement.
_CHANGES_VIEW: Final = """
CREATE TEMP VIEW changes (id, data) AS SELECT NULL, NULL;
CREATE TEMP TRIGGER apply INSTEAD OF INSERT ON changes BEGIN
    DELETE FROM rows WHERE id = NEW.id AND NEW.data IS NULL;
    INSERT OR REPLACE INTO rows SELECT NEW.id, NEW.data WHERE NEW.data IS NOT NULL;
END;
"""

# A summary and what it can be rebuilt from must not be lost with one page of the file, or nothing would miss them. So
# between the two kinds lies a row that fills a page by itself.
SPACERS: Final = (rows.PAGE_ENTRIES, rows.CHUNK_INDEX)
SPACER_BYTES: Final = PAGE_SIZE - 50

Row = tuple[int, bytes]


def code_of(error: sqlite3.Error) -> int:
    """The primary result code. Errors raised by Python's wrapper itself carry none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def lock_folder(folder: Path) -> int:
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
        raise StoreInUse(f"the store in {folder} is in use by another process (pid {holder})") from error
    except OSError as error:
        os.close(lock)
        raise StoreError(f"cannot lock the store in {folder}: {error.strerror}") from error
    with suppress(OSError):  # a full disk must not keep the site from starting and draining
        os.pwrite(lock, b"%-19d\n" % os.getpid(), 0)
    return lock


def make_private(paths: Iterable[Path]) -> None:
    """A copy or a restored backup may have come with wider permissions."""
    for path in paths:
        with suppress(OSError):  # it is not there, or its file system knows no owners
            mode = path.stat().st_mode
            if mode & 0o077:
                path.chmod(mode & 0o700)


def remove_database(path: Path) -> None:
    for ending in ("", "-wal", "-journal"):
        path.with_name(path.name + ending).unlink(missing_ok=True)


@contextmanager
def drafting(path: Path) -> Iterator[sqlite3.Connection]:
    """A new database, filled in one transaction. Afterwards it is one file, and on the disk."""
    remove_database(path)
    with closing(connect(path)) as draft:
        draft.execute("PRAGMA journal_mode = DELETE")
        draft.execute("BEGIN")
        yield draft
        draft.execute("COMMIT")


def connect(path: Path) -> sqlite3.Connection:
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
            "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -2048; PRAGMA wal_autocheckpoint = 512;"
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
        f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL; BEGIN;"
        "CREATE TABLE rows (id INTEGER PRIMARY KEY, data BLOB NOT NULL);"
        f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
    )
    # SQLite syncs the store's folder, but not the entry that names that folder.
    with suppress(OSError):  # the folder above may be one that this user can only pass through
        sync_folder(path.resolve().parent.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise StoreError(f"{path} is a database, but not a crossdock store")
    check_format(db.execute("PRAGMA user_version").fetchone()[0], path)


def salvage(db: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    """A damaged file takes no more writes, so replace it in one step by a copy. Returns the connection to that."""
    draft, kept = path.with_name(SALVAGE_DRAFT_NAME), path.with_name(DAMAGED_NAME)
    log.error("%s is damaged; copying what can be read to a new file", path)
    try:
        with drafting(draft) as copy:
            _copy(db, copy)
        # Nothing may be left in either log, as only the files themselves change places.
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        db.close()
        with suppress(OSError):  # not every file system has links
            kept.unlink(missing_ok=True)
            os.link(path, kept)
        draft.replace(path)
        sync_folder(path.parent)
    except (OSError, sqlite3.Error) as error:
        with suppress(OSError):
            remove_database(draft)
        raise StoreError(f"the store {path} is damaged, and copying what is left of it failed: {error}") from error
    log.error("the copy is in use, and each loss is reported as it is found; %s may be deleted", kept)
    return connect(path)


def _copy(db: sqlite3.Connection, copy: sqlite3.Connection) -> None:
    copy.executemany("INSERT INTO rows VALUES (?, ?)", _sound_rows(db))
    # A summary that is damaged is rebuilt from its entries, whereas one that is missing would never be missed.
    copy.executemany(
        "INSERT OR IGNORE INTO rows SELECT id - ?1 + ?2, x'' FROM rows WHERE id BETWEEN ?1 + 1 AND ?1 + ?3",
        [
            (rows.PAGE_ENTRIES, rows.PAGE_SUMMARY, rows.LAST_NUMBER),
            (rows.CHUNK_INDEX, rows.CHUNK_SUMMARY, rows.LAST_NUMBER),
        ],
    )


def _sound_rows(db: sqlite3.Connection) -> Iterator[Row]:
    start = 0
    while start < rows.LAST_ROW:
        found = _first_from(db, start)
        if found is None:
            start = _end_of_damage(db, start)
        elif not found:
            return
        else:
            yield found[0]
            start = found[0][0] + 1


def _first_from(db: sqlite3.Connection, start: int) -> list[Row] | None:
    """The next row if there is one, or None if the way to it is damaged."""
    try:
        found: list[Row] = db.execute(f"{SELECT_ROWS} >= ? ORDER BY id LIMIT 1", (start,)).fetchall()
    except sqlite3.Error as error:
        if code_of(error) != sqlite3.SQLITE_CORRUPT:
            raise
        return None
    return found if all(row >= start and rows.protection_of(row, data) is not None for row, data in found) else None


def _end_of_damage(db: sqlite3.Connection, bad: int) -> int:
    """Row numbers lie far apart, so leap ahead to one that can be reached, then close in."""
    step = 1
    while bad + step < rows.LAST_ROW and _first_from(db, bad + step) is None:
        bad, step = bad + step, step * 2
    good = min(bad + step, rows.LAST_ROW)
    while good - bad > 1:
        middle = (bad + good) // 2
        bad, good = (middle, good) if _first_from(db, middle) is None else (bad, middle)
    return good
