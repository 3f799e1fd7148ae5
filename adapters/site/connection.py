"""One connection between two sites: the greeting, packets, and signs of life.

Credit throttles each link, and the congestion window all of them together. Reading waits only for this site's store.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Final, Protocol, cast

from adapters.link.contract import LinkError
from adapters.link.specs import USUAL_PRIORITY
from adapters.site import codec
from adapters.site.channel import MOST_STREAMS, Channel, Outbox
from adapters.site.congestion import CongestionWindow
from adapters.site.frames import Frame, Goodbye, Greeting, Unstream, Welcome
from adapters.site.room import SiteRoom
from adapters.transport.client import peer_text
from adapters.transport.heartbeat import Heartbeat
from broker.api import TokenBucket
from broker.model.settings import Rate

MAX_LINKS: Final = 4096
FIRST_LINK_CHANNEL: Final = 2  # after the connection's own, and that of traces

# What a packet asks of its reader: nothing, to confirm it within a heartbeat, or at once.
_NO_HURRY: Final = 0
_SOON: Final = 1
_NOW: Final = 2
# In heartbeats
_DELAY: Final = 0.75  # of what can wait. A tick adds up to a quarter.
_PROBE_AFTER: Final = 1.5
_OVERDUE: Final = 2
_IDLE_DIALLER: Final = 10
_IDLE_LISTENER: Final = 12  # so that on a working line only the dialler pings
_PROMPT_EVERY: Final = 2
_PROMPT_BURST: Final = 8

_DRAIN_SECONDS: Final = 0.2
_GOODBYE_SECONDS: Final = 0.5
_SPARE_BYTES: Final = 2 << 10
_SHORT_PACKET: Final = 512  # is read however far the store is behind
# Credit bounds the batches. These bound what a peer costs that sends but never reads, or never ends its frames.
_MOST_UNSENT: Final = 200_000
_MOST_UNSENT_BYTES: Final = 128 << 20
_MOST_UNFINISHED: Final = 64 << 20

Step = Callable[[], None]
Handle = Callable[[Channel, Frame], Awaitable[None]]


class BinarySocket(Protocol):
    """A WebSocket that carries bytes. `send` and `receive` raise LinkError once it has ended."""

    async def send(self, data: bytes) -> None: ...
    async def receive(self) -> bytes: ...
    async def close(self) -> None: ...


class Farewell(LinkError):
    """The other site has said goodbye."""

    def __init__(self, goodbye: Goodbye) -> None:
        super().__init__(peer_text(goodbye.reason))
        self.code = goodbye.code


class SiteConnection:
    """Sends and receives the frames of many channels over one WebSocket, at either site."""

    _prompt: TokenBucket

    def __init__(self, socket: BinarySocket, room: SiteRoom, is_dialler: bool) -> None:
        self.window = CongestionWindow()
        self.farewell_code = ""  # of the other site's goodbye
        self.was_cut = False
        self.heartbeat_seconds = 1.0
        self.awaiting: set[object] = set()  # whoever expects something from the other site, and so needs probes
        self.watchers: dict[Step, None] = {}  # called a few times a heartbeat, unless the line is overdue
        self.heard_at = asyncio.get_running_loop().time()
        self.packets_confirmed = 0
        self._socket = socket
        self._room = room
        self._is_dialler = is_dialler
        self._is_reading = True
        self._loop = asyncio.get_running_loop()
        self._has_output = asyncio.Event()
        self._outbox = Outbox(self._has_output.set, self._forget, room)
        self.own = Channel(self._outbox, 0, 10)
        self.traces = Channel(self._outbox, 1, USUAL_PRIORITY)
        self._channels = {channel.number: channel for channel in (self.own, self.traces)}
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._goodbye: Goodbye | None = None
        self._is_greeted = False
        self._welcomed: Callable[[Greeting], None] | None = None
        self._heartbeat = Heartbeat(self._tick, self._cut)
        self._packets_sent = self._last_asked = 0
        self._ask = _NO_HURRY  # at least, in the next packet
        self._is_due = False  # a packet must go, even without pieces
        self._due_at = math.inf
        self._probed_at = self._piece_at = -math.inf
        self._along: dict[Step, None] = {}
        self._received = 0  # since the last packet that said so
        self._began = self._loop.time()
        self._reported_arrival_ms = self._their_arrival_ms = 0
        self._max_frame = self._unfinished = self._streams_in = 0

    @property
    def is_open(self) -> bool:
        return not self._ended.done()

    @property
    def ending(self) -> str:
        """Why it is no longer open."""
        return self._ended.result()

    @property
    def is_silent(self) -> bool:
        return self._heartbeat.is_silent

    @property
    def is_receiving(self) -> bool:
        """Whether frames, or pieces of them, have come in lately."""
        return self._loop.time() - self._piece_at < self.heartbeat_seconds

    @property
    def is_busy(self) -> bool:
        """Whether the line works, and has frames to carry in either direction."""
        return self.is_receiving or (bool(self._outbox) and self._heartbeat.seconds < self.heartbeat_seconds)

    @property
    def next_window(self) -> int:
        """With which the next connection to the same site begins."""
        return self.window.next_size(self._loop.time() - _OVERDUE * self.heartbeat_seconds)

    def open_channel(self, number: int, priority: int) -> Channel:
        channel = self._channels[number] = Channel(self._outbox, number, priority, self._is_dialler)
        return channel

    def send(self, frame: Frame) -> None:
        self.own.send(frame)

    def along(self, step: Step) -> None:
        """Run it just before the next packet, so that what it sends costs none of its own."""
        self._along[step] = None

    def soon(self, step: Step) -> None:
        """Run it now if that is seldom asked for, and else within a heartbeat."""
        if self._prompt.wait():
            self._along[step] = None
            self._plan_packet()
        else:
            self._prompt.spend(1, 0)
            step()

    async def greet(self, frame: Greeting) -> None:
        self._is_greeted |= isinstance(frame, Welcome)
        await self._socket.send(codec.encode_greeting(frame))

    async def greeting(self) -> Greeting:
        try:
            frame = codec.decode_greeting(await self._socket.receive())
        except codec.FrameError as error:
            self.end(str(error), says_why=True)
            raise LinkError(str(error)) from None
        if isinstance(frame, Goodbye):
            raise Farewell(frame)
        self._is_greeted |= self._is_dialler
        return frame

    def go_ahead(self, welcomed: Callable[[Greeting], None]) -> None:
        """After the hello, send packets without waiting for the answer. `welcomed` gets that, or raises LinkError."""
        self._welcomed, self._is_greeted = welcomed, True

    async def run(self, handle: Handle, message_size: int, heartbeat: float, timeout: float) -> str:
        """Returns why the connection ended. `handle` may wait only within `waiting_for_store`."""
        self._max_frame, self.heartbeat_seconds = message_size + codec.FRAME_SLACK, heartbeat
        self._prompt = TokenBucket(Rate(1 / (_PROMPT_EVERY * heartbeat)), _PROMPT_BURST * _PROMPT_EVERY * heartbeat)
        self.heard_at, dead_after = self._loop.time(), max(timeout, 3 * heartbeat)
        beat_every = min(heartbeat / 4, 0.5)
        self._heartbeat.start(beat_every=beat_every, silent_after=_OVERDUE * heartbeat, dead_after=dead_after)
        tasks = [self._loop.create_task(work) for work in (self._read_all(handle), self._write_all())]
        endings: list[asyncio.Future[Any]] = [*tasks, self._ended]
        try:
            done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except codec.FrameError as error:
            self.end(str(error), says_why=True)
        except Farewell as error:
            self.end(str(error))
        except LinkError as error:
            self._cut(str(error))
        finally:
            self._heartbeat.stop()
            self.end("the connection was closed")
            self.give_room_back()
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        return self._ended.result()

    def end(self, reason: str, says_why: bool = False, code: str = "") -> None:
        """From now on no frame is handled. With `says_why`, the other site gets the reason in a goodbye."""
        if self.is_open:
            self._goodbye = Goodbye(reason, code) if says_why else None
            self._ended.set_result(reason)

    @asynccontextmanager
    async def waiting_for_store(self) -> AsyncIterator[None]:
        """For the reader, in turn with those of all other sites. No link and no consumer can prolong that wait."""
        self._is_reading = False
        try:
            async with self._room.turn:
                yield
        finally:
            self._is_reading = True

    async def drain(self) -> None:
        """Give what waits to be sent a moment to leave."""
        self._send_along()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._outbox and self.is_open:
                    await asyncio.sleep(0.005)

    async def close(self) -> None:
        self.end("the connection was closed")
        with suppress(LinkError, TimeoutError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                if self._goodbye is not None and not self._is_greeted:
                    await self.greet(self._goodbye)
                elif self._goodbye is not None and not self.own.is_in_frame:
                    await self._socket.send(codec.encode_packet(_NO_HURRY, [(codec.RAW, codec.encode(self._goodbye))]))
        await self._socket.close()

    def _cut(self, reason: str) -> None:
        """The line has ended it, and neither site."""
        self.was_cut |= self.is_open
        self.end(reason)

    async def _read_all(self, handle: Handle) -> None:
        if self._welcomed is not None:
            self._welcomed(await self.greeting())
            self._heartbeat.has_heard = True
        while self.is_open:
            await self._read_packet(await self._socket.receive(), handle)
            await asyncio.sleep(0)

    async def _read_packet(self, message: bytes, handle: Handle) -> None:
        for header, piece in self._pieces_in(message):
            if len(message) > _SHORT_PACKET and self._room.is_backed_up():
                async with self.waiting_for_store():
                    await self._room.catch_up()
            if not self.is_open:
                return
            if await self._read_piece(header, piece, handle):
                # A socket with frames waiting never yields, and commits and clients need their turns.
                await asyncio.sleep(0)

    async def _read_piece(self, header: int, piece: memoryview, handle: Handle) -> bool:
        """True if it has ended a frame. This is a call of its own, so that no wait keeps that frame in memory."""
        number = header >> codec.CHANNEL_SHIFT
        if header & codec.OPENS:
            self._admit(number)
        # One that is unknown has been closed here, and the other site is yet to learn of that.
        channel = self._channels.get(number)
        if channel is None or (frame := self._assemble(channel, header, piece)) is None or not self.is_open:
            return False
        if isinstance(frame, Goodbye):
            self.farewell_code = frame.code
            raise Farewell(frame)
        if isinstance(frame, Unstream):
            self._end_stream(channel, frame)
        else:
            await handle(channel, frame)
        return True

    def _pieces_in(self, message: bytes) -> Sequence[tuple[int, memoryview]]:
        packet, now = codec.decode_packet(message), self._loop.time()
        self._heartbeat.has_heard, self.heard_at = True, now
        self._received += 1
        if packet.received:
            self._their_arrival_ms += packet.arrival_ms
            self.window.confirmed(packet.received, self._their_arrival_ms / 1000, now)
            self.packets_confirmed += packet.received
            if self._outbox:
                self._has_output.set()
        if packet.ask == _NOW:
            self._make_due()
        elif packet.ask == _SOON:
            self._plan_packet()
        if packet.pieces:
            self._piece_at = now
        return packet.pieces

    def _admit(self, number: int) -> None:
        if self._is_dialler or number in self._channels:
            raise codec.FrameError("a link needs a new channel, which only the dialler can open")
        if len(self._channels) > 2 * MAX_LINKS:
            raise codec.FrameError("too many channels are open")
        self.open_channel(number, USUAL_PRIORITY)

    def _assemble(self, channel: Channel, flags: int, piece: memoryview) -> Frame | None:
        assembler, room = channel.assembler, self._room
        unfinished, had_stream = len(assembler.unfinished), assembler.stream is not None
        try:
            frame = assembler.feed(flags, piece, self._max_frame)
        finally:
            more, has_begun = len(assembler.unfinished) - unfinished, assembler.stream is not None and not had_stream
            if more or has_begun:
                self._count_input(more, has_begun)
        # The other site may have closed a channel, and begun another's stream, before we learn of the first.
        if self._streams_in > 2 * MOST_STREAMS or self._unfinished > self._max_frame + _MOST_UNFINISHED:
            raise codec.FrameError("too many frames or compressed streams are unfinished")
        if has_begun and room.streams > room.most_streams:
            channel.send(Unstream())
        while more > 0 and room.unfinished.total > self._max_frame + room.most_unfinished:
            largest = cast(SiteConnection, room.unfinished.largest())
            largest.end("too many frames of other sites are unfinished, and most of all of this one", says_why=True)
            largest.give_room_back()
        return frame

    def _end_stream(self, channel: Channel, frame: Unstream) -> None:
        if not frame.is_done:
            channel.end_stream()
            channel.send(Unstream(True))
        elif channel.assembler.stream is not None:
            channel.assembler.stream = None
            self._count_input(0, -1)

    def _count_input(self, unfinished: int, streams: int) -> None:
        self._unfinished += unfinished
        self._streams_in += streams
        self._room.streams += streams
        self._room.unfinished.set(self, self._unfinished)

    def give_room_back(self) -> None:
        """Once it has ended."""
        for channel in self._channels.values():
            channel.end_stream()
            if channel.assembler.unfinished or channel.assembler.stream is not None:
                channel.assembler = codec.Assembler()
        self._count_input(-self._unfinished, -self._streams_in)
        self._room.unsent.set(self, 0)

    def _forget(self, channel: Channel) -> None:
        if self._channels.get(channel.number) is channel:  # else it was closed before, and its number is in use again
            del self._channels[channel.number]
            self._count_input(-len(channel.assembler.unfinished), -(channel.assembler.stream is not None))
            channel.assembler = codec.Assembler()

    async def _write_all(self) -> None:
        while True:
            await self._has_output.wait()
            while (packet := self._next_packet()) is not None:
                await self._socket.send(packet)
                if self._outbox:
                    await asyncio.sleep(0)
            self._has_output.clear()

    def _next_packet(self) -> bytes | None:
        window, outbox, now = self.window, self._outbox, self._loop.time()
        if not (outbox or self._is_due) or not self.is_open:
            return None
        room = window.room(now)
        if self._along and (room > 0 or self._is_due):
            self._send_along()
        pieces = outbox.take(self._packets_sent + 1, room, max(window.limit // 2, _SPARE_BYTES), window.piece)
        ask = _NOW if window.should_ask(sum([len(piece[1]) for piece in pieces]), bool(outbox)) else self._ask
        if not (pieces or self._is_due or (outbox and ask == _NOW)):
            return None
        if pieces and outbox.is_awaited:
            ask, outbox.is_awaited = max(ask, _SOON), False
        arrival_ms = int((self.heard_at - self._began) * 1000) if self._received else self._reported_arrival_ms
        packet = codec.encode_packet(ask, pieces, self._received, arrival_ms - self._reported_arrival_ms)
        self._received, self._reported_arrival_ms, self._ask, self._is_due = 0, arrival_ms, _NO_HURRY, False
        if not self._along:
            self._due_at = math.inf
        window.sent(len(packet), ask == _NOW, now)
        self._packets_sent += 1
        if ask:
            self._last_asked = self._packets_sent
        return packet

    def _send_along(self) -> None:
        steps, self._along = self._along, {}
        for step in steps:
            step()

    def _plan_packet(self) -> None:
        if self._due_at == math.inf:
            self._due_at = self._loop.time() + _DELAY * self.heartbeat_seconds

    def _make_due(self) -> None:
        self._is_due = True
        self._has_output.set()

    def _tick(self) -> None:
        heartbeat, now, beat = self._heartbeat, self._loop.time(), self.heartbeat_seconds
        outbox = self._outbox
        if outbox.unsent + len(self.window.packets) > _MOST_UNSENT or outbox.unsent_bytes > _MOST_UNSENT_BYTES:
            self.end("the other site reads nothing")
        self._room.unsent.set(self, outbox.unsent_bytes)
        if self._room.unsent.total > self._room.most_unsent and self._room.unsent.largest() is self:
            self.end("too much waits to be sent to other sites, and most of all to this one")
        if not self._is_reading:  # its silence proves nothing, and ours must not be taken for a cut
            heartbeat.has_heard = True
            self._plan_packet()
        heartbeat.is_listening = self._last_asked > self.packets_confirmed or bool(self.awaiting)
        if heartbeat.is_listening:
            must_probe = heartbeat.seconds >= _PROBE_AFTER * beat and self._probed_at <= self.heard_at
        else:
            must_probe = now - self.heard_at >= (_IDLE_DIALLER if self._is_dialler else _IDLE_LISTENER) * beat
        if must_probe:
            self._ask, self._probed_at = _NOW, now
        if must_probe or now >= self._due_at:
            self._make_due()
        if heartbeat.seconds < beat:
            for step in list(self.watchers):
                step()
