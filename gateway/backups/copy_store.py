"""Copying rows into a stopped site's store of either kind, from another store or from a backup.

Rows go as they are, so a copy needs no key.
"""

import hashlib
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from broker.store import StoreError, StoreInUse, rows
from broker.store.encryption.store import unlock
from broker.store.memory import MemoryStore
from broker.store.postgres.settings import Database, PostgresServer, schema_of
from broker.store.sqlite.file import DATABASE_NAME, LOG_NAMES, connect, lock_folder, sync_folder
from broker.store.sqlite.store import SqliteStore
from gateway.backups.formats import Backup
from gateway.routes import loader
from gateway.routes.model import Routes
from gateway.routes.problems import BadValue
from gateway.routes.schema.store import is_url, schema_name, server_url

if TYPE_CHECKING:
    from broker.store.postgres.store import PostgresStore

Row = tuple[int, bytes]


class Checksum:
    """What a copy of a store holds."""

    def __init__(self) -> None:
        self.rows = self.bytes = 0
        self.sha256 = hashlib.sha256()  # of every row's number, length and data

    def add(self, row: Row) -> Row:
        number, data = row
        self.rows, self.bytes = self.rows + 1, self.bytes + len(data)
        self.sha256.update(struct.pack(">qq", number, len(data)))
        self.sha256.update(data)
        return row


def locate(source: str, target: str, site: str | None) -> tuple[Path | Database, Path | Database]:
    """The stores that a route file, a folder or a URL each names."""
    (source_place, source_site), (target_place, target_site) = _locate(source), _locate(target)
    site = site or source_site or target_site
    return _with_schema(source_place, site), _with_schema(target_place, site)


def _locate(text: str) -> tuple[Path | Database | PostgresServer, str | None]:
    """The store, and its site if a route file names it."""
    if is_url(text):
        return server_url(text), None
    path = Path(text)
    if not path.is_file() and path.suffix not in (".yaml", ".yml"):
        return path.resolve(), None
    routes = loader.load(path)
    if routes.store is None:
        raise BadValue(f"{path} has the `memory` store, which ends with its process")
    return routes.store, routes.site


def _with_schema(place: Path | Database | PostgresServer, site: str | None) -> Path | Database:
    if not isinstance(place, PostgresServer):
        return place
    if site is None:
        raise BadValue("each site has a schema of its own in PostgreSQL; name the site with --site")
    return Database(place, schema_name(schema_of(site)))


def copy_store(source: Path | Database, target: Path | Database) -> Checksum:
    """Both are held meanwhile, so no node can start on either."""
    if source == target:
        raise StoreError("the source and the target are the same store")
    with closing(hold(source, may_create=False)) as store:
        if not any(_all_rows(store)):
            raise StoreError(f"the store {source} is empty")
        return copy_into(_all_rows(store), target)


def copy_into(source: Iterable[Row], target: Path | Database) -> Checksum:
    """All of the rows, which come in order, or none. They are read back and compared."""
    with closing(hold(target, may_create=True)) as store:
        if any(_all_rows(store)):
            raise StoreError(f"the store {target} has been used; copy only into a new folder or schema")
        sent, found = Checksum(), Checksum()
        store.replace(map(sent.add, source))
        for row in _all_rows(store):
            found.add(row)
        if found.sha256.digest() != sent.sha256.digest():
            with suppress(StoreError):
                store.replace(())
            raise StoreError(f"what was read back from {target} differs from the source; do not use that copy")
        return sent


def hold(place: Path | Database, may_create: bool) -> "SqliteStore | PostgresStore":
    """Raises `StoreInUse` if a node has it."""
    if isinstance(place, Path):
        if not may_create and not (place / DATABASE_NAME).is_file():
            raise StoreError(f"there is no store in {place}")
        return SqliteStore(place)
    from broker.store.postgres.election import PostgresCandidate, node_name

    with closing(PostgresCandidate(place, f"a copy on {node_name()}", may_create=may_create)) as candidate:
        candidate.look()
        return candidate.take()


def _all_rows(store: "SqliteStore | PostgresStore") -> Iterator[Row]:
    return store.scan(rows.STATE, rows.LAST_ROW)


def restore(backup: Backup, routes: Routes, agree_to_replace: Callable[[], None]) -> Path | None:
    """Returns the folder that the former store was moved to, if there was one. Raises StoreError."""
    if routes.store is None:
        raise StoreError("the route file has the `memory` store, which starts empty; give it a folder or a database")
    backup.verify()
    _check_key(backup, routes)
    if not isinstance(routes.store, Path):
        copy_into(backup.scan(), routes.store)
        return None
    folder, draft = routes.store, routes.store / "restoring"
    try:
        lock = lock_folder(folder)
    except StoreInUse as error:
        raise StoreError(f"{error}; stop the site first") from None
    try:
        if has_store := (folder / DATABASE_NAME).exists():
            agree_to_replace()
        shutil.rmtree(draft, ignore_errors=True)  # left by a crash
        copy_into(backup.scan(), draft)
        aside = _set_aside(folder) if has_store else None
        # A log that has lost its file must not meet the new one.
        for name in LOG_NAMES:
            (folder / name).unlink(missing_ok=True)
        (draft / DATABASE_NAME).replace(folder / DATABASE_NAME)
        _give_to_owner_of(folder)
        sync_folder(folder)
        return aside
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        os.close(lock)


def _check_key(backup: Backup, routes: Routes) -> None:
    """As the start will, but on the header alone."""
    header = MemoryStore()
    header.commit(dict(backup.scan(rows.STATE, rows.STATE)))
    unlock(header, routes.encryption)


def _set_aside(folder: Path) -> Path:
    """The file keeps its name too, until the new one takes it: after a crash in between, the site would start empty."""
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-%H%M%S-"), dir=folder))
    with suppress(StoreError):  # it may be damaged
        connect(folder / DATABASE_NAME).close()  # takes in its log
    for name in (DATABASE_NAME, *LOG_NAMES):
        if (folder / name).exists():
            try:
                os.link(folder / name, aside / name)
            except OSError:
                shutil.copy2(folder / name, aside / name)
    sync_folder(aside)
    return aside


def _give_to_owner_of(folder: Path) -> None:
    """Root restores, but the site runs as a user of its own."""
    if os.geteuid() == 0:
        owner = folder.stat()
        for name in (DATABASE_NAME, "lock"):
            with suppress(OSError):
                os.chown(folder / name, owner.st_uid, owner.st_gid, follow_symlinks=False)
