"""A bad line on loopback: a TCP proxy that can be cut, stalled, delayed and throttled, and that keeps a bill."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any, Literal, Self

from tests.support.ports import free_port, release_port

Direction = Literal["to_target", "from_target"]
TO_TARGET: Direction = "to_target"
FROM_TARGET: Direction = "from_target"

LARGE_BUFFER = 4 << 20
HEADER_BYTES = 52  # of a segment: IPv4, TCP and its timestamp option
SEGMENT_BYTES = 1448  # the payload of a packet of 1,500 bytes
_TIMESTAMP_BYTES = 12
_MODEM_BUFFER = 4096
_SEGMENT_COUNTS = struct.Struct("136xII")  # Linux's tcp_info, as far as tcpi_segs_out and tcpi_segs_in
_BURST_SECONDS = 0.02


class _Ending(Enum):
    CLOSE = "close"
    RESET = "reset"


def _on_own_thread(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a coroutine method on the line's thread and wait, so that a fault is in force when the call returns."""

    @functools.wraps(method)
    def call(line: Line, *args: Any, **kwargs: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(method(line, *args, **kwargs), line._loop).result(30)

    return call


class Line:
    """Carries connections from `port` to the port `target`.

    `delay` is one way, in seconds. `bandwidth` is in bytes a second, each way. Both may be changed while it runs.
    `bytes` counts what was passed on in each direction, and `connections` all that were ever accepted.

    A line that is made with a `bandwidth` is like a modem: its segments are small, and it holds about 16 KiB beyond
    what is under way, so a sender soon feels its pace. `buffer` is how much it takes in each way instead, as a proxy
    may. Any other line takes in `LARGE_BUFFER`. `cut_every` resets the open connections at that interval, in seconds,
    and `cuts` counts the times that there were any.
    """

    def __init__(
        self,
        target: int,
        *,
        delay: float = 0,
        bandwidth: float | None = None,
        buffer: int | None = None,
        cut_every: float | None = None,
    ) -> None:
        self.port = free_port()
        self.target = target
        self.delay = delay
        self.bandwidth = bandwidth
        self.bytes = {TO_TARGET: 0, FROM_TARGET: 0}
        self.connections = 0
        self.cuts = 0
        self._is_modem = bool(bandwidth)
        self._buffer = buffer or (None if bandwidth else LARGE_BUFFER)
        self._past_segments = 0
        self._open: set[_Connection] = set()
        self._held: set[Direction] = set()
        self._stalls_new = False
        self._busy_until = {TO_TARGET: 0.0, FROM_TARGET: 0.0}
        self._listener: socket.socket | None = None
        self._loop = asyncio.SelectorEventLoop()
        if cut_every:
            self._loop.call_later(cut_every, self._cut_regularly, cut_every)
        self._thread = threading.Thread(target=self._loop.run_forever, name=f"line-{self.port}", daemon=True)
        self._thread.start()
        self.restore()

    @property
    def open_connections(self) -> int:
        """Connections of which at least one side is still open."""
        return len(self._open)

    @property
    def billed(self) -> int:
        """What a carrier would charge the dialler: the payload both ways, and the headers of every segment."""
        assert hasattr(socket, "TCP_INFO"), "counting segments needs Linux"
        return self._bill() if self._loop.is_closed() else self._bill_on_own_thread()

    def waiting(self, direction: Direction) -> int:
        """Bytes that were taken from one side and not yet passed to the other."""
        return sum(connection.ends[direction].waiting for connection in self._open.copy())

    @_on_own_thread
    async def cut(self) -> None:
        """Reset the open connections, losing what is in flight, and refuse new ones until `restore`."""
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        await self._reset_all()

    @_on_own_thread
    async def reset(self) -> None:
        """Reset the open connections, losing what is in flight."""
        await self._reset_all()

    @_on_own_thread
    async def restore(self) -> None:
        """End every cut, stall and hold. What waited on a connection that is still open arrives now."""
        if not self._listener:
            self._listener = self._new_socket()
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind(("127.0.0.1", self.port))
            self._listener.listen(1024)
            self._loop.add_reader(self._listener, self._accept)
        self._stalls_new = False
        self._held.clear()
        for connection in self._open:
            connection.is_stalled = False
        self._pump_all()

    @_on_own_thread
    async def stall(self, new: bool = False) -> None:
        """Pass nothing on the open connections, not even a close; with `new`, nor on later ones."""
        self._stalls_new = new
        for connection in self._open:
            connection.is_stalled = True

    @_on_own_thread
    async def hold(self, direction: Direction) -> None:
        """Withhold one direction, on open and later connections, until `release` or `restore`."""
        assert direction in self.bytes, f"the directions are {list(self.bytes)}"
        self._held.add(direction)

    @_on_own_thread
    async def release(self, direction: Direction | None = None) -> None:
        self._held -= {direction} if direction else {TO_TARGET, FROM_TARGET}
        self._pump_all()

    @_on_own_thread
    async def drop_near_side(self) -> None:
        """Reset the dialler's side of the open connections. The target's side stays open and hears nothing more."""
        for connection in self._open.copy():
            connection.is_severed = True
            connection.ends[TO_TARGET].reset()
        await asyncio.sleep(0)

    def close(self) -> None:
        if not self._loop.is_closed():
            self.cut()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            release_port(self.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_socket(self) -> socket.socket:
        new = socket.socket(proto=socket.IPPROTO_TCP)  # With the protocol named, asyncio turns Nagle's delay off.
        new.setblocking(False)
        if self._is_modem:
            # Both must precede the handshake. Loopback's own segments have 64 KiB, and its buffers grow to megabytes.
            new.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES + _TIMESTAMP_BYTES)
            new.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * _MODEM_BUFFER)
        return new

    @property
    def _piece(self) -> int:
        """The bytes that a throttled line passes on at once: whole segments."""
        return max(1, int(self.bandwidth * _BURST_SECONDS / SEGMENT_BYTES)) * SEGMENT_BYTES

    @property
    def _room(self) -> float:
        """The bytes that each direction of a connection takes in before it stops reading."""
        if self._buffer or not self.bandwidth:
            return self._buffer or LARGE_BUFFER
        return self.bandwidth * self.delay + max(_MODEM_BUFFER, 2 * self._piece)

    def _bill(self) -> int:
        segments = self._past_segments + sum(connection.segments() for connection in self._open)
        return sum(self.bytes.values()) + HEADER_BYTES * segments

    @_on_own_thread
    async def _bill_on_own_thread(self) -> int:
        return self._bill()

    def _cut_regularly(self, interval: float) -> None:
        self._loop.call_later(interval, self._cut_regularly, interval)
        self.cuts += bool(self._open)
        for connection in self._open.copy():
            connection.reset()

    def _accept(self) -> None:
        # Accepting by hand leaves no moment in which a connection exists and a fault would miss it.
        with contextlib.suppress(OSError):
            dialler, _ = self._listener.accept()
            self._open.add(_Connection(self, dialler))
            self.connections += 1

    async def _reset_all(self) -> None:
        connections = self._open.copy()
        for connection in connections:
            connection.reset()
        await asyncio.gather(*(connection.opening for connection in connections))
        await asyncio.sleep(0)  # A transport closes its socket on the next turn.

    def _pump_all(self) -> None:
        for connection in self._open.copy():
            for end in connection.ends.values():
                end.pump()


class _Connection:
    def __init__(self, line: Line, dialler: socket.socket) -> None:
        self.line = line
        self.is_stalled = line._stalls_new
        self.is_severed = False
        near, far = _End(self, TO_TARGET), _End(self, FROM_TARGET)
        near.other, far.other = far, near
        self.ends = {TO_TARGET: near, FROM_TARGET: far}
        dialler.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.dialler = dialler
        self.opening = line._loop.create_task(self._open())

    async def _open(self) -> None:
        loop, far = self.line._loop, self.ends[FROM_TARGET]
        await loop.connect_accepted_socket(lambda: self.ends[TO_TARGET], self.dialler)
        onward = self.line._new_socket()
        try:
            await asyncio.wait_for(loop.sock_connect(onward, ("127.0.0.1", self.line.target)), 10)
            await loop.create_connection(lambda: far, sock=onward)
        except OSError as error:
            onward.close()
            far.connection_lost(error)

    def segments(self) -> int:
        """Those sent and received on the dialler's side, for as long as that is open."""
        if self.ends[TO_TARGET].is_closed or not hasattr(socket, "TCP_INFO"):
            return 0
        info = self.dialler.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SEGMENT_COUNTS.size)
        return sum(_SEGMENT_COUNTS.unpack(info))

    def reset(self) -> None:
        self.is_severed = True
        for end in self.ends.values():
            end.reset()


class _End(asyncio.Protocol):
    """One socket of a connection, with what was read from it and is on its way to the other."""

    other: _End

    def __init__(self, connection: _Connection, direction: Direction) -> None:
        self.connection = connection
        self.line = connection.line
        self.direction = direction
        self.transport: asyncio.Transport | None = None
        self.in_flight: deque[tuple[float, bytes | _Ending]] = deque()
        self.waiting = 0
        self.is_writable = False
        self.is_reset = False
        self.is_closed = False
        self.has_passed_close = False
        self.first_crossed_at: float | None = None
        self.timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        if self.line._is_modem and self.line.bandwidth:
            transport.max_size = self.line._piece  # of one read, which would otherwise overfill the buffer
        if self.is_reset:
            self.reset()
        else:
            self.resume_writing()

    def data_received(self, data: bytes) -> None:
        step = self.line._piece if self.line.bandwidth else len(data)
        for start in range(0, len(data), step):
            self._send(data[start : start + step])

    def eof_received(self) -> bool:
        self._send(_Ending.CLOSE)
        return not self.connection.is_severed

    def connection_lost(self, error: Exception | None) -> None:
        if self.direction == TO_TARGET:
            self.line._past_segments += self.connection.segments()
        self.is_closed = True
        self.is_writable = False
        if error:
            self._send(_Ending.RESET)
        if self.other.is_closed:
            self.line._open.discard(self.connection)

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        self.other.pump()

    def reset(self) -> None:
        self.is_reset = True
        if self.transport and not self.is_closed:
            with contextlib.suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.transport.abort()

    def _send(self, item: bytes | _Ending) -> None:
        if not self.connection.is_severed:
            self.in_flight.append((self.line._loop.time() + self.line.delay, item))
            self.waiting += len(item) if isinstance(item, bytes) else 0
            self.pump()

    def pump(self) -> None:
        line, connection = self.line, self.connection
        if self.timer:
            self.timer.cancel()
        is_blocked = connection.is_stalled or connection.is_severed or self.direction in line._held
        while self.in_flight and self.other.is_writable and not is_blocked:
            due = self._first_due()
            if due > line._loop.time():
                self.timer = line._loop.call_at(due, self.pump)
                break
            self.first_crossed_at = None
            self._pass_on(self.in_flight.popleft()[1])
        if self.transport:
            is_full = self.waiting >= line._room
            (self.transport.pause_reading if is_full else self.transport.resume_reading)()

    def _first_due(self) -> float:
        """When the first item arrives. After its delay it books the line, so that connections take turns."""
        line, now = self.line, self.line._loop.time()
        delayed, item = self.in_flight[0]
        if delayed > now or not line.bandwidth or not isinstance(item, bytes):
            return delayed
        if self.first_crossed_at is None:
            start = max(line._busy_until[self.direction], delayed, now - _BURST_SECONDS)
            self.first_crossed_at = line._busy_until[self.direction] = start + len(item) / line.bandwidth
        return self.first_crossed_at

    def _pass_on(self, item: bytes | _Ending) -> None:
        line, other = self.line, self.other
        if isinstance(item, bytes):
            self.waiting -= len(item)
            line.bytes[self.direction] += len(item)
            if not other.transport.is_closing():
                other.transport.write(item)
        elif item is _Ending.RESET:
            other.reset()
        elif other.has_passed_close:
            other.transport.close()
            self.transport.close()
        else:
            self.has_passed_close = True
            with contextlib.suppress(OSError):
                other.transport.write_eof()
