"""Group commit: all that changed since the last commit is one transaction, and its end releases the confirms."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, TypeVar

from msgspec import msgpack

from broker.model.clock import Clock
from broker.store import Store, StoreError, StoreFull, rows
from broker.store.header import StoreHeader
from broker.store.tail import Changes, Tail
from broker.store.thread import StoreThread

log = logging.getLogger("crossdock.store")

T = TypeVar("T")
Callback = Callable[[], None]

_FULL_RETRY_SECONDS: Final = 0.25
_WRITERS_PER_TURN: Final = 500
_ROWS_PER_TURN: Final = 20_000
_RIDE_SECONDS: Final = 0.05
_WORTH_FOLDING_BYTES: Final = 2 << 20


class Journal:
    def __init__(self, store: Store, clock: Clock, site: str) -> None:
        self.store = store
        self.clock = clock
        self.pending_bytes = 0  # the cost of messages that wait for a commit
        self.full = False  # the last commit found no space, and is being tried again
        self.is_short_of_disk = False
        self.rows_written = 0
        self.freed_bytes = 0  # roughly, by what was deleted since the last fold
        self.tail = Tail()
        self.on_room_changed: Callback = lambda: None  # the disk is full, or `bytes_per_look` more have been written
        self.bytes_per_look = 1 << 20
        self._bytes_since_look = 0
        self.on_write: set[Callable[[dict[int, bytes | None]], None]] = set()  # told of each commit before it is made
        self._loop = asyncio.get_running_loop()
        # Set when a commit fails. Memory is then ahead of the store, so nothing more is confirmed and the process ends.
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        self._thread = StoreThread(self._loop) if store.waits_for_disk else None
        self._changes: dict[int, bytes | None] = {}
        self._writing: dict[int, bytes | None] = {}  # the changes of the commit under way
        self._writers: deque[Callback] = deque()
        self._last_writers: deque[Callback] = deque()
        self._holds = 0
        self._end_holds: Callback | None = None
        self._waiting: list[Callback] = []
        self._committing: list[Callback] | None = None  # who waits for the commit under way
        self._task: asyncio.Task[None] | None = None
        self._is_due = False  # something calls for a commit, and does not only ride with the next
        self._ride_timer: asyncio.TimerHandle | None = None
        self._state_changed = False
        self._must_fold = True
        self._has_warned_of_one_copy = False
        self.state = self._load_state(site)
        self.serial_before_run = self.state.last_serial
        self.state.begin_run()
        self.committed_serial = self.state.last_serial
        self.durable_commits = self.state.commits

    def _load_state(self, site: str) -> StoreHeader:
        for _, payload in self.scan(rows.STATE):
            if payload is None:
                raise StoreError("the store's header row is damaged; restore the store from a backup")
            self.tail.load(self.store, msgpack.decode(payload, type=StoreHeader).commits)
            latest = rows.unseal(rows.STATE, self.tail.rows.get(rows.STATE) or b"")
            state = msgpack.decode(latest or payload, type=StoreHeader)
            self.clock.resume(state.now, state.wall)
            return state
        # Starting afresh would hand out the numbers of the rows that are there.
        if any(True for _ in self.store.scan(rows.RECORD, rows.BLOCK - 1)):
            raise StoreError("the store's header row is missing; restore the store from a backup")
        return StoreHeader(secrets.token_hex(8), site, self.clock.now(), self.clock.wall(), secrets.randbits(63))

    def scan(self, kind: int) -> Iterator[tuple[int, bytes | None]]:
        """Every row of one kind by number, None where it is damaged. It blocks, so it is for start-up."""
        last, in_tail = kind + rows.LAST_NUMBER, self.tail.rows.copy()
        newer = sorted([(row, new) for row, new in in_tail.items() if kind <= row <= last and new is not None])[::-1]
        for row, data in self.store.scan(kind, last):
            while newer and newer[-1][0] < row:
                yield newer[-1][0] - kind, rows.unseal(*newer.pop())
            if row not in in_tail:
                yield row - kind, rows.unseal(row, data)
        for row, data in reversed(newer):
            yield row - kind, rows.unseal(row, data)

    async def read(self, kind: int, numbers: list[int]) -> dict[int, bytes]:
        """Rows by number as they were last put, leaving out the missing and the damaged."""
        unsaved, wanted = self._unsaved(kind, numbers)
        return _payloads(kind, await self.on_store_thread(partial(self.store.read, wanted)), unsaved)

    def read_at_start(self, kind: int, numbers: list[int]) -> dict[int, bytes]:
        """Likewise, before the first commit. It blocks."""
        unsaved, wanted = self._unsaved(kind, numbers)
        return _payloads(kind, self.store.read(wanted), unsaved)

    def read_now(self, kind: int, numbers: list[int], seconds: float) -> dict[int, bytes] | None:
        """Likewise, for what cannot be put off. It holds the loop, and gives None if that takes too long."""
        unsaved, wanted = self._unsaved(kind, numbers)
        if not wanted:
            return _payloads(kind, {}, unsaved)
        try:
            read = partial(self.store.read, wanted)
            found = read() if self._thread is None else self._thread.run_now(read, seconds)
        except StoreError as error:
            self.fail(error)
            return None
        return None if found is None else _payloads(kind, found, unsaved)

    def _unsaved(self, kind: int, numbers: list[int]) -> tuple[Changes, list[int]]:
        """Those rows that the store does not have as they are, and the others. A read can overtake a failed commit."""
        wanted, layers = [kind + number for number in numbers], (self.tail.rows, self._writing, self._changes)
        unsaved = {row: some[row] for some in layers for row in wanted if row in some}
        return unsaved, [row for row in wanted if row not in unsaved]

    async def on_store_thread(self, work: Callable[[], T]) -> T:
        if self._thread is None:
            await asyncio.sleep(0)
            return work()
        return await self._thread.run(work)

    def new_number(self, count: int = 1) -> int:
        """The first of so many."""
        self.state.last_row += count
        return self.state.last_row - count + 1

    def put(self, kind: int, number: int, payload: bytes | None) -> None:
        """Write a row in the next commit, or delete it."""
        row = kind + number
        self._changes[row] = None if payload is None else rows.seal(row, payload)
        self._schedule()

    def defer(self, writer: Callback, last: bool = False) -> None:
        """Call `writer` just before the next commit, so that a row that changes often is encoded once."""
        (self._last_writers if last else self._writers).append(writer)
        self._schedule()

    def ride(self, writer: Callback) -> None:
        """Likewise, but it starts no commit for a moment. Settlements then share one with the next message."""
        self._writers.append(writer)
        if self._ride_timer is None:
            self._ride_timer = self._loop.call_later(_RIDE_SECONDS, self._end_ride)

    def hold(self) -> None:
        """Gather no commit until `release`, for a change that takes several turns of the loop. It may not wait."""
        self._holds += 1
        self._schedule()

    def release(self) -> None:
        self._holds -= 1

    def hurry(self, end_holds: Callback) -> None:
        """Gather the commit in one turn, right after `end_holds`, so that no new hold can come between."""
        self._end_holds = end_holds

    def save_state(self) -> None:
        self._state_changed = True
        self._schedule()

    def fold(self) -> None:
        """The next commit leaves no tail."""
        self._must_fold = True
        self.save_state()

    def fold_if_worthwhile(self) -> None:
        """The store can give space back only for what has been folded."""
        if self.tail.size and (self.tail.size + self.freed_bytes > _WORTH_FOLDING_BYTES or self.is_short_of_disk):
            self.fold()

    def after_commit(self, callback: Callback) -> None:
        """Call back, in order and never from within this call, once every change made so far is durable."""
        if self._committing is not None and not self._has_changes() and not self._waiting:
            self._committing.append(callback)
        else:
            self._waiting.append(callback)
            self._schedule()

    async def committed(self) -> None:
        done: asyncio.Future[None] = self._loop.create_future()
        self.after_commit(lambda: None if done.done() else done.set_result(None))
        await done

    def expect_replication(self, queue: str) -> None:
        if not self._has_warned_of_one_copy and not (status := self.store.status()).is_replicated:
            self._has_warned_of_one_copy = True
            log.warning("%r is a quorum queue, but the store is not replicated: %s", queue, status.text)

    def fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    async def close(self) -> None:
        """Commit what is left, unless the disk is full or the store has failed."""
        self.state.stopped_cleanly = True
        self.fold()
        while self._task is not None:
            was_full = self.full
            await asyncio.wait([self._task], timeout=2 * _FULL_RETRY_SECONDS)
            if was_full and self.full:
                break
        self.fail(StoreError("the store is closed"))
        if self._task is not None:
            self._task.cancel()
        await self.on_store_thread(self.store.close)
        if self._thread is not None:
            self._thread.stop()
        self._let_go()

    def _let_go(self) -> None:
        """Entries lead here unseen by the collector, so what leads back would keep a deposed broker in memory."""
        self.on_room_changed = lambda: None
        if self._ride_timer is not None:
            self._ride_timer.cancel()
        for held in (self.on_write, self._writers, self._last_writers, self._waiting):
            held.clear()
        self._changes, self._writing, self._committing, self._end_holds = {}, {}, None, None
        self.tail.folded()
        self.failure = self._loop.create_future()  # the first has a traceback
        self.fail(StoreError("the store is closed"))

    def _has_changes(self) -> bool:
        return bool(self._changes or self._writers or self._last_writers or self._state_changed or self._holds)

    def _end_ride(self) -> None:
        self._ride_timer = None
        if self._has_changes():
            self._schedule()

    def _schedule(self) -> None:
        self._is_due = True
        if self._task is None and not self.failure.done():
            self._task = self._loop.create_task(self._commit_all())

    async def _commit_all(self) -> None:
        try:
            await asyncio.sleep(0)  # what was just routed is written to its consumers first
            while self._is_due and not self.failure.done():
                await self._commit_one()
                # Let those just answered act first: what they change then shares the next commit.
                await asyncio.sleep(0)
        except Exception as error:
            self.fail(error)
        finally:
            self._task = None

    async def _work_ahead(self) -> None:
        """What changes between these turns is written again. Only the last one must leave nothing out."""
        turns = 3 * (len(self._writers) // _WRITERS_PER_TURN)  # a queue's writer adds its page's
        while (self._holds or (turns and self._writers)) and not self.failure.done():
            if self._end_holds is not None:
                self._end_holds()
                return
            if self._holds:
                turns = 3 * (len(self._writers) // _WRITERS_PER_TURN)
            else:
                turns -= 1
                for _ in range(min(len(self._writers), _WRITERS_PER_TURN)):
                    self._writers.popleft()()
            await asyncio.sleep(0)

    async def _commit_one(self) -> None:
        if self._holds or len(self._writers) >= _WRITERS_PER_TURN:
            await self._work_ahead()
            if self.failure.done():
                return
        while self._writers or self._last_writers:
            (self._writers or self._last_writers).popleft()()
        self._end_holds = None
        state, cost, serial = self.state, self.pending_bytes, self.state.last_serial
        if self._changes or self._state_changed:
            state.commits += 1
            state.now, state.wall = self.clock.now(), self.clock.wall()
            self.put(rows.STATE, 0, msgpack.encode(state))
        changes, self._changes, self._state_changed = self._changes, {}, False
        callbacks, self._waiting, self._is_due = self._waiting, [], False
        if changes and not await self._write(changes, callbacks):
            return
        self.store.check()  # a deposed node confirms nothing, not even what needed no write
        self.pending_bytes -= cost
        self.committed_serial, self.durable_commits = serial, state.commits
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.exception("a step that waited for a commit failed")
        if self._bytes_since_look >= self.bytes_per_look:
            self._bytes_since_look = 0
            self.on_room_changed()
        while len(changes) > _ROWS_PER_TURN:  # even freeing so many would hold the loop
            await asyncio.sleep(0)
            for _ in range(_ROWS_PER_TURN):
                changes.popitem()

    async def _write(self, changes: Changes, callbacks: list[Callback]) -> bool:
        # A copy that is being taken should not have to follow a tail.
        room = 0 if self._must_fold or self.on_write or self.is_short_of_disk else self.store.tail_room()
        appended = self.tail.append(self.state.commits, changes, room) if room else None
        written, self._must_fold = appended or self.tail.fold(changes), False
        for tell in self.on_write:
            tell(written)
        self._writing, self._committing = changes, callbacks
        try:
            await self.on_store_thread(partial(self.store.commit, written))
        except StoreFull as error:
            # It is tried again together with what has changed since, as settlements may free the room it needs.
            self._changes, self._waiting = changes | self._changes, callbacks + self._waiting
            self._writing, self._committing, self._must_fold = {}, None, True
            self.state.commits -= 1
            self._is_due = True
            if self.full:
                await asyncio.sleep(_FULL_RETRY_SECONDS)
            else:
                log.error("%s; no message is taken until there is room", error)
                self.full = True
                self.on_room_changed()
            return False
        if appended:
            self.tail.appended(appended, changes)
        else:
            self.tail.folded()
            self.freed_bytes = 0
        self._writing, self._committing, self.full = {}, None, False
        self.rows_written += len(changes)
        self._bytes_since_look += sum([len(data) for data in changes.values() if data])
        return True


def _payloads(kind: int, found: dict[int, bytes], unsaved: Changes) -> dict[int, bytes]:
    payloads = {row - kind: rows.unseal(row, data) for row, data in (found | unsaved).items() if data is not None}
    return {number: payload for number, payload in payloads.items() if payload is not None}
