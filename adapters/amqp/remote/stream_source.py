"""Reading a RabbitMQ stream. The broker keeps no position for an AMQP consumer, so a checkpoint here does."""

import asyncio
import secrets
import time
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, Final

from msgspec import Struct, msgpack
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from adapters.amqp.methods import Method
from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import AmqpClient, AmqpOwner, Content, Incoming, ReconnectState
from adapters.amqp.remote.convert import incoming, take_offset
from adapters.amqp.remote.source import MAX_PREFETCH, AmqpConsumer
from adapters.link.contract import Delivery, LinkError, SourceInfo, SourceListener, SourceReport
from adapters.link.specs import SourceSpec
from broker.model.stream_settings import MISSED, Start, StartAt

_OLDEST: Final = "first"


class _Position(Struct):
    """The checkpoint: how far the link has read."""

    epoch: bytes  # in the ids that are made from offsets; new with each stream of this name
    start: str | int = _OLDEST  # until the first message: one of the broker's words, or seconds since 1970
    offset: int | None = None  # of the first message that is not settled
    oldest: tuple[int, int] | None = None  # the offset and a hash of the stream's oldest message, as last seen
    missed: int = 0


class StreamSource(AmqpConsumer):
    """Reads a stream there from its checkpoint, and counts what retention removed before it was read."""

    _position: _Position
    _checkpoint: str

    def __init__(self, state: ReconnectState, spec: SourceSpec) -> None:
        super().__init__(state, spec)
        self._checkpoints = state.local_site.checkpoints
        self._offsets: dict[int, int] = {}  # by serial, of the unsettled
        self._next = 0
        self._harmless_gap = 0  # the broker's own records take offsets too, and gaps up to this are put down to them
        self._checking = asyncio.Lock()
        self._early: list[Delivery] = []  # came without credit, or before the stream was recognised
        self._has_credit = False
        self._is_recognised = False

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self._connect(listener)
        connection, remote = self.connection, self._state.remote.name
        self._checkpoint = f"amqp stream {remote} {connection.url.vhost} {self._spec.lasting_name} {self._queue}"
        stored = self._checkpoints.get(self._checkpoint)
        start: Any
        if await topology.ensure_queue(connection, self._queue, topology.STREAM):
            self._position, start = _Position(_new_epoch()), _OLDEST
            self._new_queue.record_made()
        elif stored is None:
            self._position = _first_position(self._spec.start)
            start = "next" if self._spec.start.at is StartAt.NEXT else _start_of(self._position)
        else:
            self._position = msgpack.decode(stored, type=_Position)
            start = _start_of(self._position)
        await _consume(connection, self._queue, start, min(self._spec.window, MAX_PREFETCH))
        self._save()
        self.in_background(self._recognise())
        return SourceInfo(connection.location_of(self._spec))

    def set_credit(self, window: int) -> None:
        self._has_credit = window > 0
        self._pass_on()

    def settle(self, serials: list[int]) -> None:
        if self.is_open and serials:
            self._release(serials)
            self._acknowledge()
            for serial in serials:
                del self._offsets[serial]
            self._position.offset = next(iter(self._offsets.values()), self._next)
            self._save()

    def report(self) -> SourceReport:
        return replace(super().report(), dropped=self._position.missed)

    def _take(self, contents: list[Content]) -> None:
        position = self._position
        for tag, exchange, key, properties, body in contents:
            offset, properties = take_offset(properties)
            if offset is None:
                self.lost(LinkError(f"{self._queue!r} is not a stream: take from it with `queue`"))
                return
            if position.offset is None:
                position.offset = offset
                self._save()
            if self._next and offset - self._next > self._harmless_gap:
                self.in_background(self._check_gap(self._next, offset))
            message = incoming(exchange, key, properties, body)
            if not message.id:
                message.id, message.amended = b"%b-%d" % (position.epoch, offset), True
            self._offsets[self._base + tag], self._next = offset, offset + 1
            self._early.append(Delivery(self._base + tag, message))
        self._pass_on()

    def _pass_on(self) -> None:
        if self._early and self._has_credit and self._is_recognised and self.is_open:
            early, self._early = self._early, []
            self._listener.arrived(early)

    async def _recognise(self) -> None:
        """A stream that was made anew counts from 0 again, and the broker would skip all up to our old position."""
        position, oldest = self._position, await self._oldest()
        if position.oldest is not None and oldest != position.oldest and oldest[0] <= position.oldest[0]:
            self._position = _Position(_new_epoch())
            self._save()
            raise LinkError(f"the stream {self._queue!r} was made anew, and will be read from its beginning")
        if position.oldest is not None and position.offset is not None and oldest[0] > position.offset:
            # At most so many: the broker's own records take offsets too.
            missed = next(iter(self._offsets.values()), oldest[0]) - position.offset
            position.offset += missed
            self._count_missed(missed)
        position.oldest, self._is_recognised = oldest, True
        self._save()
        self._pass_on()

    async def _check_gap(self, first: int, end: int) -> None:
        """The broker skips, without a word, what retention has removed ahead of a slow reader."""
        async with self._checking:
            if end - first <= self._harmless_gap:
                return
            if (await self._oldest())[0] >= end:
                self._count_missed(end - first)
            else:
                self._harmless_gap = 2 * (end - first)

    async def _oldest(self) -> tuple[int, int]:
        """The offset and a hash of the stream's oldest message. It waits for as long as the stream is empty."""
        with closing(await self._state.connect(f"{self.link} check")) as connection:
            first = connection.owner = _FirstDelivery()
            await _consume(connection, self._queue, _OLDEST, 1)
            _, _, _, properties, body = await connection.wait_for(first.content)
        offset, properties = take_offset(properties)
        return offset or 0, xxh3_64_intdigest(properties + body)

    def _count_missed(self, missed: int) -> None:
        if missed > 0:
            self._state.local_site.drops.count(MISSED, f"stream {self._queue!r} at {self._state.remote.name}", missed)
            self._position.missed += missed
            self._save()

    def _save(self) -> None:
        self._checkpoints.set(self._checkpoint, msgpack.encode(self._position))


class _FirstDelivery(AmqpOwner):
    """Owns a connection of which only one message is wanted."""

    def __init__(self) -> None:
        self.content: asyncio.Future[Content] = asyncio.get_running_loop().create_future()

    def received(self, batch: Incoming) -> None:
        if batch.contents and not self.content.done():
            self.content.set_result(batch.contents[0])

    def lost(self, error: LinkError) -> None:
        """The connection's `wait_for` raises it."""


async def _consume(connection: AmqpClient, stream: str, start: Any, prefetch: int) -> None:
    await connection.call(Method.BASIC_QOS, 0, prefetch, False)
    flags = (False, False, False, False)
    await connection.call(Method.BASIC_CONSUME, stream, b"crossdock", *flags, {"x-stream-offset": start})


def _first_position(start: Start) -> _Position:
    """`next` and a duration become a time, so that a cut before the first message moves nothing."""
    if start.at is StartAt.SEQUENCE:
        return _Position(_new_epoch(), offset=start.value)
    if start.at is StartAt.TIME:
        return _Position(_new_epoch(), max(start.value_ms // 1000, 0))
    if start.at in (StartAt.NEXT, StartAt.AGO):
        return _Position(_new_epoch(), max(int(time.time() - start.value / 1000), 0))
    return _Position(_new_epoch(), start.at.value)


def _start_of(position: _Position) -> int | str | datetime:
    if position.offset is not None:
        return position.offset
    return position.start if isinstance(position.start, str) else datetime.fromtimestamp(position.start, UTC)


def _new_epoch() -> bytes:
    return secrets.token_hex(8).encode()
