"""One connection between two sites: frames in order, and heartbeats. It is always read; credit does the throttling."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, Protocol

from adapters.link.contract import LinkError
from adapters.site import codec
from adapters.site.frames import Beat, Frame, Goodbye
from adapters.transport.client import peer_text
from adapters.transport.heartbeat import Heartbeat

_DRAIN_SECONDS: Final = 0.2
_GOODBYE_SECONDS: Final = 0.5
# Credit bounds the batches. This bounds the answers to a peer that sends but never reads.
_UNSENT_FRAMES: Final = 200_000


class BinarySocket(Protocol):
    """A WebSocket that carries bytes. `send` and `receive` raise LinkError once it has ended."""

    async def send(self, data: bytes) -> None: ...
    async def receive(self) -> bytes: ...
    async def close(self) -> None: ...


class SiteConnection:
    """Sends and receives frames over one WebSocket, at either site."""

    def __init__(self, socket: BinarySocket) -> None:
        self._socket = socket
        self._loop = asyncio.get_running_loop()
        self._assembler = codec.Assembler()
        self._outbox: deque[bytes] = deque()
        self._has_output = asyncio.Event()
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._farewell = ""
        self._heartbeat = Heartbeat(lambda: self.send(Beat(self._assembler.long_chunks)), self.end)

    @property
    def is_open(self) -> bool:
        return not self._ended.done()

    @property
    def is_silent(self) -> bool:
        return self._heartbeat.is_silent

    def send(self, frame: Frame) -> None:
        self.send_encoded(codec.encode(frame))

    def send_encoded(self, frame: bytes) -> None:
        if len(self._outbox) >= _UNSENT_FRAMES:
            self.end("the other site reads nothing")
        if self.is_open:
            self._outbox.append(frame)
            self._has_output.set()

    async def send_now(self, frame: Frame) -> None:
        """Only while `run` is not running."""
        await self._write(codec.encode(frame))

    async def receive(self) -> Frame:
        while True:
            chunk = await self._socket.receive()
            self._heartbeat.has_heard = True
            try:
                frame = self._assembler.feed(chunk)
            except codec.FrameError as error:
                self.end(str(error), says_why=True)
                raise LinkError(str(error)) from None
            if isinstance(frame, Goodbye):
                raise LinkError(peer_text(frame.reason))
            if frame is not None:
                return frame

    async def run(
        self, handle: Callable[[Frame], Awaitable[None]], message_size: int, heartbeat: float, timeout: float
    ) -> str:
        """Returns why the connection ended. `handle` must not wait for anything."""
        self._assembler.max_frame = message_size + codec.FRAME_SLACK
        self._heartbeat.start(beat_every=heartbeat, silent_after=2 * heartbeat, dead_after=max(timeout, 3 * heartbeat))
        tasks = [self._loop.create_task(work) for work in (self._read_all(handle), self._write_all())]
        endings: list[asyncio.Future[Any]] = [*tasks, self._ended]
        try:
            done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except LinkError as error:
            self.end(str(error))
        finally:
            self._heartbeat.stop()
            self.end("the connection was closed")
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        return self._ended.result()

    def end(self, reason: str, says_why: bool = False) -> None:
        """From now on no frame is handled. With `says_why`, the other site gets the reason in a goodbye."""
        if self.is_open:
            self._farewell = reason if says_why else ""
            self._ended.set_result(reason)

    async def drain(self) -> None:
        """Give what waits to be sent a moment to leave."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._outbox and self.is_open:
                    await asyncio.sleep(0.005)

    async def close(self) -> None:
        self.end("the connection was closed")
        with suppress(LinkError, TimeoutError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                if self._farewell and not self._outbox:  # else it could land in the middle of a frame
                    await self.send_now(Goodbye(self._farewell))
        await self._socket.close()

    async def _read_all(self, handle: Callable[[Frame], Awaitable[None]]) -> None:
        while True:
            frame = await self.receive()
            if not self.is_open:
                return
            await handle(frame)
            # A socket with frames waiting never yields, and commits and clients need their turns.
            await asyncio.sleep(0)

    async def _write_all(self) -> None:
        while True:
            await self._has_output.wait()
            self._has_output.clear()
            while self._outbox:
                await self._write(self._outbox[0])
                self._outbox.popleft()

    async def _write(self, frame: bytes) -> None:
        for chunk in codec.chunks(frame):
            await self._socket.send(chunk)
