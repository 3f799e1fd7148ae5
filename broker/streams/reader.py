"""A reader: follows a stream from a start, as far as its credit goes, and ends with its session."""

import asyncio
import logging
from collections.abc import Callable
from typing import Final, Protocol

from broker.model.stream_settings import MISSED, ReaderInfo, Start, StartAt, StreamEntry
from broker.queues.subscription import UNLIMITED, CancelReason
from broker.runtime.context import Context
from broker.runtime.fair_share import moment
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.broker")

_PER_TURN: Final = 1024
_BYTES_PER_TURN: Final = 256 << 10


class StreamConsumer(Protocol):
    def deliver(self, entries: list[StreamEntry]) -> None:
        """Only buffers: it may `pause` or `close` its reader."""

    def ended(self, why: CancelReason) -> None:
        """The core has closed the reader."""


class ReaderHost(Protocol):
    """The session, as its readers see it."""

    turn: asyncio.Lock
    next_reader: "StreamReader | None"

    def room(self, wake: Callable[[], None]) -> int: ...
    def given(self, entries: list[StreamEntry], stream: str) -> None: ...
    def forget(self, reader: "StreamReader") -> None: ...


class StreamReader:
    """Hands a stream's messages to one client, in order and without acknowledgements."""

    def __init__(
        self,
        context: Context,
        host: ReaderHost,
        stream: Stream,
        consumer: StreamConsumer,
        start: Start,
        credit: int,
        kind: str,
        label: str,
    ) -> None:
        self.stream = stream
        self.position = stream.last + 1  # for any start but `next`, this is so only until the seek is done
        self.credit = credit
        self.missed = 0
        self.unacknowledged = 0  # the adapter's to set
        # Told where a gap begins, and its length. If it is set at once, a start that has been removed is a gap too.
        self.on_missed: Callable[[int, int], None] | None = None
        # Asked how many of a batch the consumer takes now, at least one. The rest are read again.
        self.fit: Callable[[list[StreamEntry]], int] | None = None
        self.is_open = True
        self._per_turn = _PER_TURN
        self._drops = context.drops
        self._output = context.backpressure.output
        self._host = host
        self._consumer = consumer
        self._kind = kind
        self._label = label
        self._is_paused = False
        self._resumed = context.resumed
        self._served_at = moment()
        self._woken = asyncio.Event()
        stream.deletion_watchers.add(self._woken.set)
        stream.readers.add(self._describe)
        context.spawn(self._follow(start))

    def grant(self, credit: int) -> None:
        self.credit = min(self.credit + credit, UNLIMITED)
        self._woken.set()

    def pause(self) -> None:
        self._is_paused = True

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._resumed.wait(self._take_turn, self._served_at)
            self._resumed.deal_soon()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.stream.watchers.discard(self._woken.set)
            self.stream.deletion_watchers.discard(self._woken.set)
            self.stream.readers.discard(self._describe)
            self._output.waiting.pop(self._woken.set, None)
            self._host.forget(self)
            self._end_turn()
            self._woken.set()

    async def _follow(self, start: Start) -> None:
        stream = self.stream
        if start.at is not StartAt.NEXT:
            position = await stream.resolve(start)
            self.position = position if self.on_missed else max(position, stream.first)
        while self.is_open:
            self._woken.clear()
            if stream.is_deleted:
                self._end(CancelReason.QUEUE_DELETED)
            elif self.position <= stream.committed and self._room():
                async with self._host.turn:
                    if room := self._room():
                        await self._read(room)
                await asyncio.sleep(0)  # what is in memory is read without a wait, and must starve nobody
            else:
                self._end_turn()
                if self.position > stream.committed:
                    stream.watchers.add(self._woken.set)
                else:  # it waits for room, which no commit brings
                    stream.watchers.discard(self._woken.set)
                await self._woken.wait()

    def _take_turn(self) -> None:
        """Reading takes time, in which a queue may fill the socket again. So one reader keeps its turn past a pause."""
        if self.is_open and not self._is_paused and self._host.next_reader is None:
            self._host.next_reader = self
        self._woken.set()

    def _end_turn(self) -> None:
        if self._host.next_reader is self:
            self._host.next_reader = None

    def _must_wait(self) -> bool:
        return self._is_paused and self._host.next_reader is not self

    def _room(self) -> int:
        if self._must_wait() or self.credit <= 0 or not self.is_open or self._woken.set in self._output.waiting:
            return 0
        return min(self.credit, self._host.room(self._woken.set), self._per_turn)

    async def _read(self, room: int) -> None:
        batch = await self.stream.read(self.position, room, max_bytes=min(self._output.batch(), _BYTES_PER_TURN))
        if not self.is_open or self.stream.is_deleted or self._must_wait() or self.credit < len(batch.entries):
            return
        if batch.entries and self._output.must_wait(batch.entries[0].message.body, self._woken.set):
            return
        self._end_turn()
        self._served_at = moment()
        position, self.position = self.position, batch.next
        if batch.missed:
            self.missed += batch.missed
            self._drops.count(MISSED, f"a reader of {self.stream.place}", batch.missed)
            if self.on_missed is not None:
                self.on_missed(position, batch.missed)
        if not batch.entries:
            return
        try:
            entries = self._fitted(batch.entries)
            if self.credit < UNLIMITED:
                self.credit -= len(entries)
            self._host.given(entries, self.stream.name)
            self._consumer.deliver(entries)
        except Exception:
            log.exception("a delivery failed")
            self._end(CancelReason.FAILED)

    def _fitted(self, entries: list[StreamEntry]) -> list[StreamEntry]:
        if self.fit is None or (taken := self.fit(entries)) == len(entries):
            self._per_turn = min(self._per_turn * 2, _PER_TURN)
            return entries
        self.position, self._per_turn = entries[taken].sequence, taken
        return entries[:taken]

    def _end(self, why: CancelReason) -> None:
        self.close()
        try:
            self._consumer.ended(why)
        except Exception:
            log.exception("ending a reader failed")

    def _describe(self) -> ReaderInfo:
        lag = self.stream.count_from(self.position)
        return ReaderInfo(self._label, self._kind, self.position, lag, self.unacknowledged, False, self.missed)
