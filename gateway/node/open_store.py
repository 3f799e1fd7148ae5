"""Getting the site's store without leaving a former one behind, and waiting for it as a standby."""

import asyncio
import functools
import logging
import os
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Final, TypeVar

from adapters.link.waiting import is_set_within
from broker.store import Deposed, Store, StoreError, StoreInUse
from broker.store.encryption.store import unlock
from broker.store.memory import MemoryStore
from broker.store.postgres.settings import Database
from broker.store.sqlite.file import DATABASE_NAME
from broker.store.sqlite.store import SqliteStore
from gateway.listeners.sockets import CannotListen, PendingListeners, bind, describe
from gateway.routes.model import Listener, Protocol, Routes

if TYPE_CHECKING:
    from adapters.http.server.server import HttpServer

_OWNER: Final = "route-file"  # its path as seen from the store's folder, so that the two can move together
log = logging.getLogger("crossdock.store")
T = TypeVar("T")
_POLL_SECONDS: Final = 0.2


@dataclass(frozen=True, slots=True)
class RunOptions:
    """The arguments of `crossdock run`."""

    file: Path
    rename: bool = False
    watch: bool = False
    standby: bool = False
    new_store: bool = False


def _check_for_former_store(routes: Routes, options: RunOptions) -> None:
    """Raises StoreError if a start would leave the site's former store behind, unless `new_store` allows that."""
    file = options.file
    folder = routes.store if isinstance(routes.store, Path) else None
    if folder is not None and os.path.exists(folder / DATABASE_NAME):
        return
    former = list(dict.fromkeys(_former_stores(routes.site, folder, file)))
    if options.new_store:
        for each in former:
            disown(each)
    if options.new_store or not former:
        return
    shown = " or ".join(map(str, former[:5]))
    if folder is None:
        raise StoreError(
            f"{file.name} now names another kind of store, and would leave the one in {shown} behind. Copy it to a "
            "database with `crossdock copy-store`, or to go on without it, run once with --new-store"
        )
    if options.rename:
        raise StoreError(f"{folder} holds no store to rename; first move the site's own there from {shown}")
    raise StoreError(
        f"site {routes.site} would start with an empty store, and leave the one in {shown} behind. To keep it, move "
        f"it to {folder}, and for a new site name run once with --rename-site. To start empty, run once with "
        "--new-store"
    )


def mark_owner(folder: Path, file: Path) -> None:
    """Records which route file an open store belongs to. A full disk must not stop the start."""
    with suppress(OSError):
        if _read(folder / _OWNER) != (owner := _seen_from(folder, file)):
            (folder / _OWNER).write_bytes(owner)
        (folder / _OWNER).chmod(0o600)  # like all in the folder
    with suppress(OSError):  # the file's folder is often read-only
        if folder.parent.resolve() != _default_place(file) and _read(_pointer_of(file)) != os.fsencode(folder):
            _pointer_of(file).write_bytes(os.fsencode(folder))


def disown(folder: Path) -> None:
    """Marks a store as no route file's, so that no start minds leaving it behind."""
    with suppress(OSError):
        (folder / _OWNER).write_bytes(b"none")


def _former_stores(site: str, folder: Path | None, file: Path) -> Iterator[Path]:
    places = dict.fromkeys([_default_place(file), *([folder.parent] if folder else [])])
    found = [path.parent for place in places for path in sorted(place.glob(f"*/{DATABASE_NAME}"))]
    if pointer := _read(_pointer_of(file)):
        found += [path for path in [Path(os.fsdecode(pointer))] if os.path.exists(path / DATABASE_NAME)]
    for each in found:
        if owner := _read(each / _OWNER):
            is_ours = owner == _seen_from(each, file)
        else:  # a store that names no route file is judged by its place
            is_ours = folder is not None and (folder.parent.name == "data" or each.name == site) and _is_idle(each)
        if is_ours:
            yield each


def _default_place(file: Path) -> Path:
    return file.absolute().parent.resolve() / "data"


def _pointer_of(file: Path) -> Path:
    """It names a store that lies elsewhere."""
    return file.with_name(f".{file.name}.store")


def _read(marker: Path) -> bytes:
    try:
        return marker.read_bytes()
    except OSError:
        return b""


def _seen_from(folder: Path, file: Path) -> bytes:
    """The file itself may be a link whose target changes, as in a mounted ConfigMap."""
    return os.fsencode(os.path.relpath(file.absolute().parent.resolve() / file.name, folder.resolve()))


def _is_idle(folder: Path) -> bool:
    """By the process that last held it. Trying the lock could refuse the start of the site that it belongs to."""
    try:
        holder = int((folder / "lock").read_bytes())
    except (OSError, ValueError):
        return True
    return holder == os.getpid() or not os.path.exists(f"/proc/{holder}")  # in a container, each run has the same pid


async def acquire(pending: PendingListeners, options: RunOptions, stop: asyncio.Event) -> Store | None:
    """The store, unlocked, or None if `stop` was set first. Raises `StoreError` or `CannotListen`.

    A node that may have to wait binds its ports before it takes the store, and leaves the sockets in `pending`.
    """
    routes = pending.routes
    _check_for_former_store(routes, options)

    def unlocked(store: Store) -> Store:
        try:
            return unlock(store, routes.encryption, None if options.rename else routes.site)
        except BaseException:
            store.close()
            raise

    if isinstance(routes.store, Database):
        from broker.store.postgres.election import Ownership, PostgresCandidate, node_name

        ownership = Ownership(options.file, options.new_store)
        with closing(PostgresCandidate(routes.store, node_name(), stop.is_set, ownership=ownership)) as candidate:
            return await _wait(pending, stop, lambda: unlocked(candidate.take()), candidate.look)
    folder = routes.store
    if not options.standby:
        return unlocked(MemoryStore() if folder is None else SqliteStore(folder))
    if folder is None:
        raise StoreError("a standby needs a store that it can share, and the `memory` store ends with its process")
    # Only taking a folder's lock shows whether it is free, so there is nothing to look at first.
    return await _wait(pending, stop, lambda: unlocked(SqliteStore(folder)), lambda: None)


async def _wait(
    pending: PendingListeners, stop: asyncio.Event, take: Callable[[], Store], look: Callable[[], None]
) -> Store | None:
    """Stands by until `take` gives the store. `look` returns if it seems free. Both raise while the node must wait."""
    forget_earlier_routes()
    ports, told = StandbyPorts(pending), ""
    try:
        while not stop.is_set():
            try:
                await ports.answering_during(look)
                # A node that could not serve leaves the store to one that can.
                if taken := ports.take_all():
                    raise StoreInUse(f"another process holds the port for {taken}")
                return await ports.answering_during(take)
            except (StoreInUse, Deposed) as reason:
                await ports.stand_by()
                if str(reason) != told and not stop.is_set():
                    told = str(reason)
                    log.info("this node of site %s stands by: %s", pending.routes.site, told)
            await is_set_within(stop, _POLL_SECONDS)
    finally:
        await ports.stop_answering()
    return None


class StandbyPorts:
    """The ports of a node that waits for the store. They answer the probes, and nothing else.

    It binds into `pending`, from where the site takes the sockets, so that no other node can get a port in between.
    """

    def __init__(self, pending: PendingListeners) -> None:
        self._listeners = pending.routes.listeners
        self._web = [listener for listener in self._listeners if listener.protocol is Protocol.HTTP]
        self._acceptors = pending.acceptors
        self._bound = pending.sockets
        self._servers: list[HttpServer] = []

    def take_all(self) -> str:
        """Which port another process holds, if any."""
        return self._bind(self._listeners)

    async def stand_by(self) -> None:
        """Clients are refused at once, so that they try their next address."""
        self._unbind(listener for listener in self._listeners if listener not in self._web)
        await self._answer_probes()

    async def answering_during(self, work: Callable[[], T]) -> T:
        """A slow database or a change of key must not make the node look dead."""
        task = asyncio.create_task(asyncio.to_thread(work))
        if not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
            with suppress(CannotListen):  # it is reported by the next step
                await self._answer_probes()
        return await task

    async def _answer_probes(self) -> None:
        if self._servers or self._bind(self._web):
            return
        for listener in self._web:
            from gateway.node.standby_app import standby_server  # only a site that serves HTTP loads FastAPI

            self._servers.append(standby_server(self._acceptors.get(listener)))
            await self._servers[-1].start(self._bound[listener].dup())

    async def stop_answering(self) -> None:
        servers, self._servers = self._servers, []
        await asyncio.gather(*(server.close() for server in servers))

    def _bind(self, listeners: Iterable[Listener]) -> str:
        """All or none, or two nodes on one machine could each keep a port that the other needs."""
        new = [listener for listener in listeners if listener not in self._bound]
        for listener in new:
            try:
                self._bound[listener] = bind(listener)
            except CannotListen as error:
                self._unbind(new)
                if not error.is_taken:  # no wait would help
                    raise
                return describe(listener)
        return ""

    def _unbind(self, listeners: Iterable[Listener]) -> None:
        for listener in listeners:
            if listener in self._bound:
                self._bound.pop(listener).close()


def forget_earlier_routes() -> None:
    """The caches of FastAPI and `typing` hold on to handlers, and so to all the memory of a run that was deposed."""
    cache_type = type(functools.cache(len))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "fastapi":
            for cache in [each for each in vars(module).values() if type(each) is cache_type]:
                cache.cache_clear()
    for clear in vars(typing)["_cleanups"]:  # it has no public way
        clear()
