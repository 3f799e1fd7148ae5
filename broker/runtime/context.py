"""What every part of one broker shares."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Final, Protocol

from msgspec.structs import replace

from broker.model.clock import Clock
from broker.model.drops import Drops
from broker.model.effective import SharedSettings
from broker.model.settings import Limits
from broker.model.stream_settings import StreamLimits
from broker.runtime.alarms import Alarms
from broker.runtime.backpressure import Backpressure
from broker.runtime.fair_share import FairShare
from broker.runtime.trace_log import TraceLog
from broker.runtime.workload import Workload
from broker.store import Store
from broker.store.dedup import DedupWindows
from broker.store.journal import Journal
from broker.store.pages import Pages
from broker.store.records import Records
from broker.store.retained_values import RetainedValues
from broker.store.runs import record_run
from broker.store.stream_chunks import ChunkStore

_LOADS_AT_ONCE: Final = 4
_DUE_PER_TURN: Final = 500
_CACHES_IN_MEMORY: Final = 128
_MOST_CACHED: Final = 4 << 20
_MOST_READING: Final = 128


class Alarmed(Protocol):
    def ring(self) -> None: ...


class Context:
    """The store, clock, budgets and scheduling that all queues and streams of one broker share."""

    def __init__(self, store: Store, site: str, limits: Limits, clock: Clock, stream_limits: StreamLimits) -> None:
        self.site = site
        self.limits = limits
        self.stream_limits = stream_limits
        self.clock = clock
        self.journal = Journal(store, clock, site)
        self.records = Records(self.journal)
        self.runs = record_run(self.journal, self.records)
        cache_bytes = min(limits.memory // _CACHES_IN_MEMORY, _MOST_CACHED)
        self.pages = Pages(self.journal, cache_bytes)
        self.backpressure = Backpressure(limits, self.journal)
        self.drops = Drops()
        self.queue_settings = SharedSettings()
        self.retained = RetainedValues(self.journal, self.backpressure, self.drops, self.spawn)
        self.resumed = FairShare(sys.maxsize)  # the subscriptions whose pause has just ended
        self.loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        self.chunk_store = ChunkStore(
            self.journal, self.loads, replace(stream_limits, cache_bytes=min(stream_limits.cache_bytes, cache_bytes))
        )
        self._loop = asyncio.get_running_loop()
        self._due: list[Callable[[], None]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.workload = Workload(self.journal, self.soon, self.backpressure.check)
        flow = self.backpressure
        self.dedup = DedupWindows(
            self.journal, self.records, lambda: flow.dedup_room, self.spawn, self.workload.fill, flow.set_reading_ids
        )
        self.has_started = False
        self.reading = 0  # the queues that wait for their messages to be read back
        self.alarms: Alarms[Alarmed] = Alarms(clock, lambda each: each.ring(), self.is_busy)
        self.trace = TraceLog(clock, self.soon, lambda: self.limits.trace)

    def soon(self, work: Callable[[], None]) -> None:
        """Do this after the input of the current loop turn has been read."""
        if not self._due:
            self._loop.call_soon(self._run_due)
        self._due.append(work)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run work whose failure leaves the core in doubt, and so ends the process."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def is_busy(self) -> bool:
        """What only time has made due can wait, and would take memory meanwhile."""
        return self.reading >= _MOST_READING or self.workload.is_heavy

    async def close(self) -> None:
        self.alarms.close()
        await self._cancel_tasks()
        await self.journal.close()
        await self._cancel_tasks()  # those that the last commit gave rise to

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _run_due(self) -> None:
        due, self._due = self._due[:_DUE_PER_TURN], self._due[_DUE_PER_TURN:]
        if self._due:
            self._loop.call_soon(self._run_due)
        try:
            for work in due:
                work()
        except Exception as error:
            self.journal.fail(error)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.journal.fail(error)
