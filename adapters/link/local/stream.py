"""A link's ends in a stream at this site, whichever site's route file names the link."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final

from adapters.link.contract import (
    Delivery,
    EndLocation,
    SourceInfo,
    SourceListener,
    SourceReport,
    as_link_error,
)
from adapters.link.local.queue import BYTES_IN_FLIGHT, ClaimingSource, LocalDestination
from adapters.link.specs import SourceSpec
from adapters.link.waiting import is_set_within
from broker.api import IN_ITS_STREAM, Broker, InFlightShare, LinkCursor, LinkSession, PublishResult, Stream
from broker.model.errors import Reason, Refused
from broker.model.history import History
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.names import claimant_name
from broker.model.stream_settings import StreamEntry

_PER_TURN: Final = 1024
_LOOK_AGAIN_SECONDS: Final = 0.25


def stream_place(site: str, vhost: str, stream: str) -> EndLocation:
    """A stream is a place that a copy must not come back to, as an exchange is."""
    return EndLocation(site, vhost, f"stream:{stream}")


class LocalStreamSource(ClaimingSource):
    """Reads a stream, and stays open while the stream is missing."""

    _cursor: LinkCursor

    def __init__(self, broker: Broker, session: LinkSession, spec: SourceSpec, site: str, same_store: bool) -> None:
        super().__init__(broker, session, spec, site, same_store)
        self._name = spec.stream or ""
        self._stream: Stream | None = None
        self._inherited: deque[int] = deque()  # the sequence numbers that an earlier source claimed
        self._sent: dict[int, int] = {}  # by serial, the cost of each that is not settled
        self._cost = 0
        self._numbering: Stream | None = None  # the stream that was read last, whose serials are in use
        self._window = 0
        self._woken = asyncio.Event()
        self._share = InFlightShare(broker.backpressure.in_flight, self._woken.set)
        self._urgent = 0  # the sequence number of one that the link can do nothing without
        self._round = 0  # what an earlier one left on its way is not passed on
        self._task: asyncio.Task[None] | None = None

    async def open(self, listener: SourceListener) -> SourceInfo:
        stream = self._find()
        self._cursor = self._session.streams.cursors.of(claimant_name(self._site, self._spec.link))
        if self._cursor.stream_name != self._name:
            sequence = 1 if stream is None else await stream.resolve(self._spec.start)
            self._cursor.begin(self._name, stream, sequence)
        self._follow()
        self._listener, self._is_open = listener, True
        self._inherited = deque(self._cursor.claimed)
        unsettled = self._serials(self._inherited)
        # Until its commit, an earlier settlement could still be undone, and so its receipt must stay.
        await self._broker.stored()
        await self._broker.turnstile.wait()
        if self._is_open:
            self._task = asyncio.create_task(self._serve())
        place = stream_place(self._broker.site, self._session.vhost_name, self._name)
        return SourceInfo(place, self._broker.store_id, unsettled)

    def set_credit(self, window: int) -> None:
        self._window = window
        if not window and self._site:
            self._share.close()  # the other site has them, and may hold them for long
        self._woken.set()

    def page_out(self) -> None:
        """As for a `LocalSource`, and so is `put_first`."""
        self._inherited = deque(sorted(self._sequences(self._sent) + list(self._inherited)))
        self._sent, self._cost, self._window, self._urgent = {}, 0, 0, 0
        self._round += 1
        self._share.close()

    def put_first(self, serial: int) -> None:
        if serial in self._serials(self._inherited):
            self._urgent = self._sequences([serial])[0]

    def history(self) -> History | None:
        return None if self._stream is None else self._cursor.history_in(self._stream)

    async def read_again(self, serial: int) -> Message | None:
        stream = self._stream
        if stream is None or stream.serial_of(stream.sequence_of(serial)) != serial:
            return None
        entry = await stream.get(stream.sequence_of(serial))
        return None if entry is None else entry.message

    def settle(self, serials: list[int]) -> None:
        if not self._is_open:
            return
        known = [serial for serial in serials if serial in self._sent]
        freed = sum([self._sent.pop(serial, 0) for serial in known])
        self._cost -= freed
        self._broker.after_commit(lambda: self._share.release(freed))
        self._cursor.settle(self._sequences(known))
        self._woken.set()

    def report(self) -> SourceReport:
        cursor, stream = self._cursor, self._stream
        if stream is None:
            trouble = f"no {self._session.describe('stream', self._name)}"
            return SourceReport(len(self._sent), 0, cursor.missed, trouble)
        backlog, oldest_ms = cursor.backlog_in(stream)
        return SourceReport(backlog, oldest_ms, cursor.missed, notice=cursor.notice())

    def close(self) -> None:
        self._is_open = False
        self._share.close()
        if self._stream is not None:
            self._stream.watchers.discard(self._woken.set)
        if self._task is not None:
            self._task.cancel()

    def _watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        assert self._stream is not None  # else its report has trouble
        self._stream.watchers.add(changed)
        return partial(self._stream.watchers.discard, changed)

    async def _serve(self) -> None:
        try:
            while True:
                self._woken.clear()
                if (stream := self._follow()) is None:
                    await is_set_within(self._woken, _LOOK_AGAIN_SECONDS)
                elif (self._inherited or self._cursor.next <= stream.committed) and (room := self._room()) > 0:
                    await (self._send_again(stream, room) if self._inherited else self._send_new(stream, room))
                    await asyncio.sleep(0)
                else:
                    if not self._share.is_waiting:
                        self._share.stop_waiting()
                    await self._woken.wait()
        except Exception as error:
            self.close()
            self._listener.failed(as_link_error(error, self._spec.link))

    def _find(self) -> Stream | None:
        try:
            return self._session.streams.open(self._name)
        except Refused as refusal:
            if refusal.reason is not Reason.NOT_FOUND or self._session.has_queue(self._name):
                raise
        return None

    def _follow(self) -> Stream | None:
        stream = self._find()
        if not self._cursor.follow(stream) and self._inherited:
            self._lose(self._serials(self._inherited))
            self._inherited.clear()
            self._urgent = 0
        if stream is not None and stream is not self._stream:
            self._numbering = stream
            stream.watchers.add(self._woken.set)
        self._stream = stream
        return stream

    def _serials(self, sequences: Iterable[int]) -> list[int]:
        return [] if self._numbering is None else list(map(self._numbering.serial_of, sequences))

    def _sequences(self, serials: Iterable[int]) -> list[int]:
        """Those of an earlier stream of the same name are left out."""
        stream = self._numbering
        if stream is None:
            return []
        return [at for serial in serials if stream.serial_of(at := stream.sequence_of(serial)) == serial]

    def _room(self) -> int:
        room = min(self._window - len(self._sent), _PER_TURN) if self._cost < BYTES_IN_FLIGHT else 0
        room = 0 if self._share.is_waiting else room
        return min(room, self._session.streams.room(self._woken.set)) if room > 0 else 0

    async def _send_new(self, stream: Stream, room: int) -> None:
        number, batch = self._round, await stream.read(self._cursor.next, room)
        if self._follow() is stream and number == self._round:
            self._cursor.claim([entry.sequence for entry in batch.entries], batch.next)
            self._send(batch.entries)

    async def _send_again(self, stream: Stream, room: int) -> None:
        number, first = self._round, self._urgent or self._inherited[0]
        batch = await stream.read(first, 1 if self._urgent else room)
        if self._follow() is not stream or number != self._round:
            return
        wanted = {sequence for sequence in self._inherited if first <= sequence < batch.next}
        self._inherited = deque([sequence for sequence in self._inherited if sequence not in wanted])
        entries = [entry for entry in batch.entries if entry.sequence in wanted]
        if gone := list(wanted.difference([entry.sequence for entry in entries])):
            self._cursor.give_up(gone)
            self._lose(self._serials(gone))
        self._send(entries)

    def _send(self, entries: list[StreamEntry]) -> None:
        """They are claimed. What the link has no room for yet is read again."""
        costs, is_urgent, self._urgent = [memory_cost(entry.message) for entry in entries], bool(self._urgent), 0
        count = self._share.take(costs, is_urgent)
        self._inherited.extendleft([entry.sequence for entry in reversed(entries[count:])])
        entries, number = entries[:count], self._round
        if not entries:
            return
        self._session.streams.given(entries)
        serials = self._serials([entry.sequence for entry in entries])
        deliveries = [Delivery(serials[at], entries[at].message, 0, b"", b"", IN_ITS_STREAM) for at in range(count)]
        self._sent.update(zip(serials, costs, strict=False))
        self._cost += sum(costs[:count])
        self._later(lambda: self._listener.arrived(deliveries) if self._is_open and number == self._round else None)


class LocalStreamDestination(LocalDestination):
    """Appends to a stream."""

    def _prepare(self) -> EndLocation:
        name = self._spec.stream or ""
        self._session.streams.ensure(name)
        return stream_place(self._broker.site, self._session.vhost_name, name)

    def _readdress(self, messages: list[Message]) -> None:
        """They keep their exchange, so that a mirror's readers see what the original's do."""
        for message in messages:
            message.federation_header = message.version = None

    def _publish(self, messages: list[Message], which: range) -> list[PublishResult]:
        return [self._session.append_inbound(messages[which.start], self._spec.stream or "")]
