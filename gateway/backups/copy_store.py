"""Copying a stopped site's rows into an empty store of either kind. They go as they are, so no key is needed."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from broker.store import StoreError, rows
from broker.store.postgres.settings import Database, PostgresServer, schema_of
from broker.store.sqlite.file import DATABASE_NAME
from broker.store.sqlite.store import SqliteStore
from gateway.routes import loader
from gateway.routes.problems import BadValue
from gateway.routes.schema.store import is_url, schema_name, server_url

if TYPE_CHECKING:
    from broker.store.postgres.store import PostgresStore

Row = tuple[int, bytes]


@dataclass(frozen=True, slots=True)
class Copied:
    """What a copy of a store held."""

    rows: int
    bytes: int
    sha256: str  # of every row's number, length and data


class _Checksum:
    def __init__(self) -> None:
        self._rows = self._bytes = 0
        self._digest = hashlib.sha256()

    def add(self, row: Row) -> Row:
        number, data = row
        self._rows, self._bytes = self._rows + 1, self._bytes + len(data)
        self._digest.update(struct.pack(">qq", number, len(data)))
        self._digest.update(data)
        return row

    def total(self) -> Copied:
        return Copied(self._rows, self._bytes, self._digest.hexdigest())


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


def copy_store(source: Path | Database, target: Path | Database) -> Copied:
    """Both are held meanwhile, so no node can start on either."""
    if source == target:
        raise StoreError("the source and the target are the same store")
    with closing(hold(source, may_create=False)) as store:
        if not _has_rows(store):
            raise StoreError(f"the store {source} is empty")
        return copy_into(_all_rows(store), target)


def copy_into(source: Iterable[Row], target: Path | Database) -> Copied:
    """All of the rows, which come in order, or none. They are read back and compared."""
    with closing(hold(target, may_create=True)) as store:
        if _has_rows(store):
            raise StoreError(f"the store {target} has been used; copy only into a new folder or schema")
        sent, found = _Checksum(), _Checksum()
        store.replace(map(sent.add, source))
        for row in _all_rows(store):
            found.add(row)
        if found.total() != sent.total():
            with suppress(StoreError):
                store.replace(())
            raise StoreError(f"what was read back from {target} differs from the source; do not use that copy")
        return sent.total()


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


def _has_rows(store: "SqliteStore | PostgresStore") -> bool:
    return any(True for _ in _all_rows(store))
