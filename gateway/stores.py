"""Getting the site's store, and waiting for it as a standby while another node has it."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Final, Protocol, TypeVar

from adapters.transport.tls import TlsDoor
from broker.store import Deposed, Store, StoreError, StoreInUse
from broker.store.encryption.store import unlock
from broker.store.memory import MemoryStore
from broker.store.postgres.settings import Database
from broker.store.sqlite.store import SqliteStore
from gateway.listening import CannotListen
from gateway.routes.model import Listener, Routes
from gateway.standby import Ports, forget_earlier_routes

log = logging.getLogger("crossdock.store")

T = TypeVar("T")

_POLL_SECONDS: Final = 0.2


class Candidate(Protocol):
    """A node's way to the store. Both calls raise `StoreInUse` or `Deposed` for as long as it should wait."""

    def look(self) -> None:
        """Return if the store seems free."""

    def take(self) -> Store: ...
    def close(self) -> None: ...


class _FolderCandidate:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def look(self) -> None:
        """Only taking the lock shows whether it is free."""

    def take(self) -> Store:
        return SqliteStore(self._folder)

    def close(self) -> None:
        """It keeps nothing open."""


def node_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


async def acquire(
    routes: Routes,
    file: Path,
    rename: bool,
    new_store: bool,
    standby: bool,
    stop: asyncio.Event,
    doors: Mapping[Listener, TlsDoor],
    bound: dict[Listener, socket.socket],
) -> Store | None:
    """The store, unlocked, or None if `stop` was set first. Raises `StoreError` or `CannotListen`.

    A node that may have to wait binds its ports before it takes the store, and leaves the sockets in `bound`.
    """

    def unlocked(store: Store) -> Store:
        try:
            return unlock(store, routes.encryption, None if rename else routes.site)
        except BaseException:
            store.close()
            raise

    candidate: Candidate
    if isinstance(routes.store, Database):
        from broker.store.postgres.election import PostgresCandidate
        from broker.store.postgres.former import Ownership

        candidate = PostgresCandidate(routes.store, node_name(), stop.is_set, ownership=Ownership(file, new_store))
    elif not standby:
        return unlocked(MemoryStore() if routes.store is None else SqliteStore(routes.store))
    elif routes.store is None:
        raise StoreError("a standby needs a store that it can share, and the `memory` store ends with its process")
    else:
        candidate = _FolderCandidate(routes.store)
    forget_earlier_routes()
    ports, store = Ports(routes.listeners, doors, bound), None
    try:
        with closing(candidate):
            store = await _wait(routes.site, candidate, unlocked, ports, stop)
    finally:
        await ports.stop_answering()
        if store is None:
            ports.release()
    return store


async def _wait(
    site: str, candidate: Candidate, unlocked: Callable[[Store], Store], ports: Ports, stop: asyncio.Event
) -> Store | None:
    told = ""
    while not stop.is_set():
        try:
            await _answering_meanwhile(candidate.look, ports)
            # A node that could not serve leaves the store to one that can.
            if taken := ports.take_all():
                raise StoreInUse(f"another process holds the port for {taken}")
            return await _answering_meanwhile(lambda: unlocked(candidate.take()), ports)
        except (StoreInUse, Deposed) as reason:
            await ports.stand_by()
            if str(reason) != told and not stop.is_set():
                told = str(reason)
                log.info("this node of site %s stands by: %s", site, told)
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await stop.wait()
    return None


async def _answering_meanwhile(work: Callable[[], T], ports: Ports) -> T:
    """A slow database or a change of key must not make the node look dead."""
    task = asyncio.create_task(asyncio.to_thread(work))
    if not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
        with suppress(CannotListen):  # it is reported by the next step
            await ports.answer_probes()
    return await task
