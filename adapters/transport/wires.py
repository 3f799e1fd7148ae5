"""What all client connections share: one flush a turn, one heartbeat sweep, and the limits on their sum."""

import asyncio
from collections.abc import Callable, Coroutine
from enum import Enum
from typing import Any, Final, Protocol

from broker.core import Broker

_UNSENT_EACH: Final = 8 << 20
_UNSENT_EACH_WHEN_CROWDED: Final = 256 << 10
_GOODBYE_SECONDS: Final = 1.0


class Expulsion(Enum):
    SILENT = "it sent nothing for too long"
    SHUTDOWN = "the site is shutting down"


class Member(Protocol):
    def flush(self) -> None: ...
    def unsent(self) -> int: ...
    def flow_changed(self) -> None: ...
    def sweep(self, now: float) -> None: ...
    def expel(self, reason: Expulsion) -> None: ...


class Wires:
    SWEEP_SECONDS: Final = 0.25

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.all: set[Member] = set()
        self.postponed_bytes = 0
        self.unsent_limit = _UNSENT_EACH
        self._share = broker.limits.memory // 16
        self._loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = self._loop.time
        self._unflushed: list[Member] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._sweeper = self._loop.create_task(self._sweep())
        broker.flow.watchers.add(self._flow_changed)

    def is_crowded(self) -> bool:
        return self.postponed_bytes > self._share

    def flush_soon(self, wire: Member) -> None:
        if not self._unflushed:
            self._loop.call_soon(self._flush)
        self._unflushed.append(wire)

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon(callback)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for wire in list(self.all):
            wire.expel(Expulsion.SHUTDOWN)
        deadline = self.now() + _GOODBYE_SECONDS
        while self.all and self.now() < deadline:
            await asyncio.sleep(0.01)
        for task in (self._sweeper, *self._tasks):
            task.cancel()
        await asyncio.gather(self._sweeper, *self._tasks, return_exceptions=True)

    def _flush(self) -> None:
        wires, self._unflushed = self._unflushed, []
        for wire in wires:
            wire.flush()

    def _flow_changed(self) -> None:
        for wire in list(self.all):
            wire.flow_changed()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self.SWEEP_SECONDS)
            now, unsent = self.now(), 0
            for wire in list(self.all):
                wire.sweep(now)
                unsent += wire.unsent()
            self.unsent_limit = _UNSENT_EACH if unsent < self._share else _UNSENT_EACH_WHEN_CROWDED
