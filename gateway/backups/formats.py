"""A backup on its way, and on disk.

On its way it is changes to rows and then a closing record, without which it is incomplete. On disk it is a store's
SQLite file, with one more table that says what it must hold.
"""

import os
import sqlite3
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from msgspec import DecodeError, Struct, json
from xxhash import xxh3_64

from broker.store import FORMAT_VERSION, StoreError, rows
from broker.store.sqlite.file import SELECT_ROWS, drafting, remove_database, sync_folder

MEDIA_TYPE: Final = "application/vnd.crossdock.backup"
OPENING: Final = b"crossdock backup, store format %d\n" % FORMAT_VERSION
_HEAD: Final = struct.Struct(">qi")  # a row and its length
_PIECE: Final = 1 << 20
_DELETED: Final = -1  # as a length
_CLOSING: Final = -1  # as a row


class Closing(Struct):
    """The last record of a backup stream."""

    site: str = ""
    taken_at: str = ""
    digest: str = ""  # of all that came before it
    error: str = ""


class Writer:
    """Encodes a backup stream at the site."""

    def __init__(self) -> None:
        self._digest = xxh3_64()

    def rows(self, changes: dict[int, bytes | None]) -> bytes:
        parts = []
        for row, data in changes.items():
            parts += [_HEAD.pack(row, _DELETED if data is None else len(data)), data or b""]
        encoded = b"".join(parts)
        self._digest.update(encoded)
        return encoded

    def close(self, site: str, taken_at: str, error: str) -> bytes:
        closing = json.encode(Closing(site, taken_at, self._digest.hexdigest(), error))
        return _HEAD.pack(_CLOSING, len(closing)) + closing


class Reader:
    """Decodes and checks a backup stream at the command."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.closing = Closing()
        self._read = read

    def changes(self) -> Iterator[tuple[int, bytes | None]]:
        """Raises StoreError unless they were all there, and as they were sent."""
        if self._read(len(OPENING)) != OPENING:
            raise StoreError("the answer is no backup that this crossdock can read; use the site's own version")
        digest = xxh3_64()
        while True:
            head = self._exactly(_HEAD.size)
            row, length = _HEAD.unpack(head)
            data = self._exactly(max(length, 0))
            if row == _CLOSING:
                break
            digest.update(head)
            digest.update(data)
            yield row, None if length == _DELETED else data
        with suppress(DecodeError, UnicodeDecodeError, RecursionError):  # then it has no digest
            self.closing = json.decode(data, type=Closing)
        if self.closing.error or self.closing.digest != digest.hexdigest():
            raise StoreError(self.closing.error or "the backup was changed on its way")

    def _exactly(self, count: int) -> bytes:
        """In pieces, since a read takes its memory at once, and the count may be damaged."""
        pieces = []
        for start in range(0, count, _PIECE):
            wanted = min(_PIECE, count - start)
            pieces.append(self._read(wanted))
            if len(pieces[-1]) < wanted:
                raise StoreError("the backup was cut off on its way")
        return b"".join(pieces)


class Contents(Struct, frozen=True):
    """What a backup's rows add up to, by which it is verified."""

    rows: int
    bytes: int
    damaged: int  # rows that were so in the site's store
    encrypted: bool
    digest: str


class Manifest(Struct, frozen=True):
    """Whose backup it is, when it was taken, and what it must hold."""

    site: str
    taken_at: str
    contents: Contents


class Backup:
    """An open backup file. It only reads, so the file may be on a medium that cannot be written."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'backup'").fetchone():
            raise StoreError(f"{path} was not made by `crossdock backup`")
        if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise StoreError(f"{path} is from a newer crossdock; upgrade crossdock")
        [manifest] = db.execute("SELECT CAST(manifest AS BLOB) FROM backup").fetchone() or [None]
        self.manifest = json.decode(manifest or b"", type=Manifest)

    def scan(self, first: int = rows.STATE, last: int = rows.LAST_ROW) -> Iterator[tuple[int, bytes]]:
        return self._db.execute(f"{SELECT_ROWS} BETWEEN ? AND ? ORDER BY id", (first, last))

    def verify(self) -> None:
        is_sound = self._db.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok"
        if not is_sound or _contents(self.scan()) != self.manifest.contents:
            raise StoreError(f"{self._path} is damaged: it does not hold what was backed up")


@contextmanager
def opened(path: Path) -> Iterator[Backup]:
    """Raises StoreError."""
    if not path.is_file():
        raise StoreError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as db:
            yield Backup(db, path)
    except (sqlite3.Error, DecodeError, UnicodeDecodeError) as error:
        raise StoreError(f"{path} is damaged, or is no backup: {error}") from None


def save(reader: Reader, path: Path) -> Manifest:
    """The file gets its name once it is whole, on the disk, and has been read back. Raises StoreError."""
    draft = path.with_name(f".{path.name[:40]}.{os.getpid()}.partial")
    try:
        with drafting(draft) as db:
            db.executemany("INSERT INTO changes VALUES (?, ?)", reader.changes())
            contents = _contents(db.execute(f"{SELECT_ROWS} >= 0 ORDER BY id"))
            manifest = Manifest(reader.closing.site, reader.closing.taken_at, contents)
            db.execute("CREATE TABLE backup (manifest BLOB NOT NULL)")
            db.execute("INSERT INTO backup VALUES (?)", [json.encode(manifest)])
        with opened(draft) as written:
            written.verify()
        draft.replace(path)
    except sqlite3.Error as error:
        raise StoreError(f"cannot write {path}: {error}") from None
    finally:
        with suppress(OSError):
            remove_database(draft)
    with suppress(OSError):  # some network file systems cannot
        sync_folder(path.parent)
    return manifest


def _contents(found: Iterable[tuple[int, bytes]]) -> Contents:
    digest, count, size, damaged, header = xxh3_64(), 0, 0, 0, None
    for row, data in found:
        protection = rows.protection_of(row, data)
        digest.update(b"%d %d " % (row, len(data)))
        digest.update(data)
        count, size, damaged = count + 1, size + len(data), damaged + (protection is None)
        if row == rows.STATE:
            header = protection
    if header is None:
        raise StoreError("the backup's header row is missing or damaged, so no site could start from it")
    return Contents(count, size, damaged, header != rows.PLAIN, digest.hexdigest())
