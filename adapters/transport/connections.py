"""What all client connections share: one flush a turn, one heartbeat sweep, and the limits on their sum."""

import asyncio
import logging
import resource
from collections.abc import Callable, Coroutine
from contextlib import suppress
from enum import Enum
from typing import Any, Final, Protocol

from adapters.transport.input_room import MOST_READ, InputRoom
from adapters.transport.log_limit import LimitedLog
from broker.api import Broker

STALLED: Final = "stalled while others waited for memory"  # a cause of drops

_CONNECTION_BYTES: Final = 16 << 10  # roughly
_SHORT_SWEEPS: Final = 4  # a burst may fill the room for output for a moment, and that closes nobody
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
    STALLED = "it made no progress with a message, and held memory that others were waiting for"
    SHUTDOWN = "the site is shutting down"


class Member(Protocol):
    """A connection, as `Connections` sees it."""

    def flush(self) -> None: ...
    def backpressure_changed(self) -> None: ...
    def sweep(self, now: float) -> None: ...
    def wind_down(self) -> None: ...
    def expel(self, reason: CloseReason) -> None: ...


class OutputHolder(Protocol):
    """A connection whose socket is full."""

    def stalled_output(self) -> int:
        """What waits for it, if it has taken nothing for `Connections.stall_seconds`. Else 0."""

    def cut_off(self) -> None:
        """Close at once, and give the room back."""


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
        self.output = broker.backpressure.output
        self.input = InputRoom(broker)
        self.read_buffer = memoryview(bytearray(MOST_READ))  # each read is copied out at once
        self.output_holders: set[OutputHolder] = set()
        self.stall_seconds = 15.0  # without progress, after which a peer must give up room that others wait for
        self.is_input_wanted = False
        self._short_sweeps = 0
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

    def has_memory_for(self, address: str) -> bool:
        """For a new client. While connections are few, they are not the cause, and one of them may be the cure."""
        limit = self.broker.limits.memory
        if len(self.all) * _CONNECTION_BYTES < limit // 8 or not self.broker.backpressure.overhead.is_crowding(limit):
            return True
        cause = f"with {len(self.all) - 1} connections, the site has reached `limits.memory`"
        self.strangers.warn(address, f"refused a connection from {address}: {cause}")
        return False

    def is_crowded(self) -> bool:
        return self.postponed_bytes > self.input.size() // 2

    def set_full(self, holder: OutputHolder, on: bool) -> None:
        self.output_holders.add(holder) if on else self.output_holders.discard(holder)
        self.output.congested = len(self.output_holders)

    def count_stalled(self, address: str) -> None:
        self.broker.drops.count(STALLED, f"the client at {address}")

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

    def sweep(self, now: float) -> None:
        self.is_input_wanted, self.input.was_refused = bool(self.input.waiting) or self.input.was_refused, False
        for connection in list(self.all):
            connection.sweep(now)
        self._free_output()
        # Someone who was woken may have had no use for the room, or a reload may have added some.
        self.output.wake()
        self.input.wake()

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
            self.sweep(self.now())

    def _free_output(self) -> None:
        """Cut off those who have stopped reading, the largest first, until what has waited would fit."""
        output = self.output
        self._short_sweeps = self._short_sweeps + 1 if output.waiting else 0
        costs = [cost + 1 for cost, _ in output.waiting.values()] if self._short_sweeps >= _SHORT_SWEEPS else []
        costs, output.refused = costs + [output.refused] * bool(output.refused), 0
        wanted = min(sum(costs), output.size // 2)
        if not costs or output.fits(wanted):
            return
        stalled = [(size, holder) for holder in self.output_holders if (size := holder.stalled_output())]
        if output.fits(min(costs) - sum([size for size, _ in stalled])):  # else it is slow lines that hold the room
            for _, holder in sorted(stalled, key=lambda each: -each[0]):
                if not output.fits(wanted):
                    holder.cut_off()
