"""Messages on their way into very many queues, which get them over several turns of the loop.

Messages for the same queues go together, so that each queue is visited once for them all. The commit waits for the last
queue. A queue that is used before its turn takes what it is owed first, so nobody can tell that it came late.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Final, Protocol

from broker.model.message import Message
from broker.runtime.context import Context
from broker.store.pages import MAX_ENTRIES, MIN_ENTRIES_WHEN_DEEP, PACKED, Entry, Run

WIDE: Final = 128  # fewer queues get a message at once
_RUN_ENTRIES: Final = MAX_ENTRIES - MIN_ENTRIES_WHEN_DEEP  # so many fit into any open page
# The work of a step, and of a visit to a queue, in entries made.
_WORK_PER_STEP: Final = 2048
_WORK_PER_VISIT: Final = 8
# The memory that is taken until the commit: by a copy for a consumer, and by a visit.
_ENTRY_BYTES: Final = 200
_VISIT_BYTES: Final = 100
_COMMITS_OF_MEMORY: Final = 3  # a visit costs as much as many copies, so these commits are larger than others
_MOST_PENDING: Final = 64


class Copy:
    """The arguments of `Queue.put`."""

    __slots__ = ("cost", "gated", "keep", "message", "serial")

    def __init__(self, message: Message, serial: int, cost: int, keep: bool, gated: bool) -> None:
        self.message = message
        self.serial = serial
        self.cost = cost
        self.keep = keep
        self.gated = gated


class Target(Protocol):
    """A queue, as a fan-out sees it."""

    def has_consumers(self) -> bool: ...
    def take_copies(self, fan_out: "FanOut", start: int) -> int: ...


class FanOut:
    """Some messages, and the queues that are owed them."""

    def __init__(self, context: Context, queues: Sequence[Target]) -> None:
        self.queues = queues
        self.copies: list[Copy] = []
        self.owed = dict.fromkeys(queues, 0)  # each with how many of the copies it has
        self.has_priorities = False
        self.has_begun = False  # so no message may join it
        served = len([queue for queue in queues if queue.has_consumers()])
        self.bytes_per_message = PACKED.size * len(queues) + _ENTRY_BYTES * served
        self._context = context
        self._runs: dict[tuple[int, int, bool, bool], list[Run]] = {}

    def add(self, copy: Copy) -> None:
        self.copies.append(copy)
        self.has_priorities = self.has_priorities or copy.message.priority > 0
        self._runs.clear()

    def runs(self, start: int, ttl_ms: int, is_durable: bool, keeps_all: bool) -> list[Run]:
        """The copies from `start` on as a page has them, which is the same for all queues with these settings."""
        runs = self._runs.get((start, ttl_ms, is_durable, keeps_all))
        if runs is None:
            entries, now = [], self._context.clock.now()
            for copy in self.copies[start:]:
                durable = is_durable and (copy.keep or keeps_all)
                entries.append(entry := Entry(copy.message, copy.serial, now, copy.cost, durable, copy.gated))
                entry.expire_after(ttl_ms)
            blocks = self._context.pages.blocks
            runs = [Run(blocks, entries[at : at + _RUN_ENTRIES]) for at in range(0, len(entries), _RUN_ENTRIES)]
            self._runs[start, ttl_ms, is_durable, keeps_all] = runs
        return runs


class FanOuts:
    """Those of one vhost, oldest first."""

    def __init__(self, context: Context) -> None:
        self.pending: deque[FanOut] = deque()
        self.is_pending = False
        self.is_overloaded = False  # so even a queue with consumers should keep no copy in memory
        self._context = context
        self._is_commit_waiting = False  # for one that has begun; more messages could keep it waiting for long
        self._bytes = 0  # that they take until their commit
        self._uncommitted: deque[int] = deque()  # the same for each

    def add(self, queues: Sequence[Target], copy: Copy) -> None:
        """`queues` must not change afterwards."""
        context, size = self._context, copy.cost
        fan_out = self.pending[-1] if self.pending else None
        if fan_out is None or fan_out.has_begun or (fan_out.queues is not queues and fan_out.queues != queues):
            fan_out = FanOut(context, queues)
            self.pending.append(fan_out)
            self.is_pending = True
            context.workload.in_steps(self._spread(fan_out))
            context.workload.add(len(queues) // _WORK_PER_VISIT)
            context.journal.pending_bytes += _VISIT_BYTES * len(queues)
        fan_out.add(copy)
        size += fan_out.bytes_per_message
        if len(fan_out.copies) == 1:
            self._uncommitted.append(0)
            context.journal.after_commit(self._committed)
        self._uncommitted[-1] += size
        self._bytes += size
        context.journal.pending_bytes += copy.cost + PACKED.size * len(queues)
        context.backpressure.resident += size
        room = _COMMITS_OF_MEMORY * context.backpressure.commit_bytes
        self.is_overloaded = self._bytes > 2 * room
        is_full = self._bytes >= room or len(self.pending) >= _MOST_PENDING or len(fan_out.copies) >= _WORK_PER_STEP
        if is_full or self._is_commit_waiting:
            context.workload.fill()

    def catch_up(self, queue: Target) -> None:
        for fan_out in self.pending:
            start = fan_out.owed.get(queue, -1)
            if 0 <= start < len(fan_out.copies):
                fan_out.owed[queue] = len(fan_out.copies)
                queue.take_copies(fan_out, start)

    def _spread(self, fan_out: FanOut) -> Iterator[None]:
        fan_out.has_begun, work = True, 0
        if not self._is_commit_waiting:
            self._is_commit_waiting = True
            self._context.journal.defer(self._gathered, last=True)
        for queue in fan_out.queues:
            start = fan_out.owed.pop(queue, len(fan_out.copies))
            if start < len(fan_out.copies):
                work += _WORK_PER_VISIT + queue.take_copies(fan_out, start)
            if work >= _WORK_PER_STEP:
                work = 0
                yield None
        self.pending.popleft()
        self.is_pending = bool(self.pending)

    def _gathered(self) -> None:
        self._is_commit_waiting = False

    def _committed(self) -> None:
        size = self._uncommitted.popleft()
        self._bytes -= size
        self._context.backpressure.resident -= size
