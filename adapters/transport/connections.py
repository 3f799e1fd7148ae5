"""What all client connections share: one flush a turn, one heartbeat sweep, and the limits on their sum."""

import asyncio
import logging
import resource
from collections.abc import Callable, Coroutine
from contextlib import suppress
from enum import Enum
from typing import Any, Final, Protocol

from adapters.transport.log_limit import LimitedLog
from broker.api import Broker

_MOST_UNSENT_EACH: Final = 8 << 20
_LEAST_UNSENT_EACH: Final = 256 << 10
_FLUSHES_PER_TURN: Final = 500
_SPARE_DESCRIPTORS: Final = 32  # for the store, the links and the operator
_LAST_COMMIT_SECONDS: Final = 0.6
_GOODBYE_SECONDS: Final = 1.0


class CloseReason(Enum):
    """Why the site ends a client's connection."""

    SILENT = "it sent nothing for too long"
    EXPIRED = "the login has expired"
    REVOKED = "the login is no longer valid"
    DISMISSED = "the site has ended the connection"
    SHUTDOWN = "the site is shutting down"


class Member(Protocol):
    """A connection, as `Connections` sees it."""

    def flush(self) -> None: ...
    def backpressure_changed(self) -> None: ...
    def sweep(self, now: float) -> None: ...
    def wind_down(self) -> None: ...
    def expel(self, reason: CloseReason) -> None: ...


class Connections:
    """All inbound connections of a site."""

    SWEEP_SECONDS: Final = 0.25

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.all: set[Member] = set()
        self.postponed_bytes = 0
        self.is_closing = False
        self.lacked_descriptors = 0  # connections that were refused for that
        self.strangers = LimitedLog(logging.getLogger("crossdock.clients"), "connections were refused", 100, 200)
        self.unsent_limit = 0  # for each connection
        self._unsent = 0
        self.count_unsent(0)
        self._loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = self._loop.time
        self._unflushed: list[Member] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._sweeper = self._loop.create_task(self._sweep())
        broker.backpressure.watchers.add(self._backpressure_changed)

    def has_descriptor_for(self, descriptor: int, address: str) -> bool:
        """For a new client. It got the lowest free number, so all below are in use."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY or descriptor < limit - min(_SPARE_DESCRIPTORS, limit // 8):
            return True
        self.lacked_descriptors += 1
        self.strangers.warn(address, f"refused a connection from {address}: the site's {limit} descriptors are in use")
        return False

    def is_crowded(self) -> bool:
        return self.postponed_bytes > self.broker.limits.memory // 16

    def count_unsent(self, change: int) -> None:
        """Each may take half of the room that is left, so those that stop reading leave some for the rest."""
        self._unsent += change
        room = self.broker.limits.memory // 8 - self._unsent
        self.unsent_limit = max(_LEAST_UNSENT_EACH, min(_MOST_UNSENT_EACH, room // 2))

    def flush_soon(self, connection: Member) -> None:
        if not self._unflushed:
            self._loop.call_soon(self._flush)
        self._unflushed.append(connection)

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon(callback)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """What the last commit stores is confirmed before the goodbye, or clients would send it again."""
        self.is_closing = True
        for connection in list(self.all):
            connection.wind_down()
        await asyncio.sleep(0)  # work that was just spawned asks for its commit first
        if not self.broker.failure.done():
            await self.wait_for_last_commit()
        for connection in list(self.all):
            connection.expel(CloseReason.SHUTDOWN)
        deadline = self.now() + _GOODBYE_SECONDS
        while self.all and self.now() < deadline:
            await asyncio.sleep(0.01)
        tasks = [self._sweeper, *self._tasks]
        await asyncio.sleep(0)  # lets work that was just spawned begin, so that it can be cancelled cleanly
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def wait_for_last_commit(self) -> None:
        """Only briefly, since a full disk would hold it back for good."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_COMMIT_SECONDS):
                await self.broker.stored()

    def _flush(self) -> None:
        connections, self._unflushed = self._unflushed[:_FLUSHES_PER_TURN], self._unflushed[_FLUSHES_PER_TURN:]
        if self._unflushed:
            self._loop.call_soon(self._flush)
        for connection in connections:
            connection.flush()

    def _backpressure_changed(self) -> None:
        for connection in list(self.all):
            connection.backpressure_changed()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self.SWEEP_SECONDS)
            now = self.now()
            for connection in list(self.all):
                connection.sweep(now)
