"""Copying what can be read out of a SQLite file whose own structure is damaged, as such a file takes no more writes."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from broker.store import StoreError, rows
from broker.store.sqlite.file import (
    DAMAGED_NAME,
    SALVAGE_DRAFT_NAME,
    SELECT_ROWS,
    code_of,
    connect,
    drafting,
    remove_database,
    sync_folder,
)

log = logging.getLogger("crossdock.store")

_END: Final = rows.LAST_ROW
Row = tuple[int, bytes]


def salvage(db: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    """Replace the file, in one step, by a sound one. Returns the connection to use from now on."""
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
        "INSERT OR IGNORE INTO rows SELECT id - ?1 + ?2, x'' FROM rows WHERE id BETWEEN ?1 AND ?1 + ?3",
        [
            (rows.PAGE_ENTRIES, rows.PAGE_SUMMARY, rows.LAST_NUMBER),
            (rows.CHUNK_INDEX, rows.CHUNK_SUMMARY, rows.LAST_NUMBER),
        ],
    )


def _sound_rows(db: sqlite3.Connection) -> Iterator[Row]:
    start = 0
    while start < _END:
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
    while bad + step < _END and _first_from(db, bad + step) is None:
        bad, step = bad + step, step * 2
    good = min(bad + step, _END)
    while good - bad > 1:
        middle = (bad + good) // 2
        bad, good = (middle, good) if _first_from(db, middle) is None else (bad, middle)
    return good
