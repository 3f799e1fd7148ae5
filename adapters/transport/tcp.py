"""Listening on TCP."""

import asyncio
import socket
from collections.abc import Callable
from typing import Final, Protocol, cast

from adapters.transport.wire import Handler, Wire
from adapters.transport.wires import Wires

_BACKLOG: Final = 4096
_CONGESTED_BYTES: Final = 256 << 10


class Server(Protocol):
    """One protocol's server. The site makes one from the broker, also when nothing listens for it."""

    def accept(self, wire: Wire, vhost: str) -> Handler:
        """`vhost` is the listener's."""

    def close(self) -> None:
        """Called at shutdown, after the connections have closed and before the last commit."""


def bind(host: str, port: int) -> socket.socket:
    """Raises OSError. The socket listens already, so clients wait in its queue until it is served."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


async def serve(listening: socket.socket, wires: Wires, accept: Callable[[Wire], Handler]) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: _TcpCarrier(wires, accept), sock=listening, backlog=_BACKLOG)


class _TcpCarrier(asyncio.Protocol):
    def __init__(self, wires: Wires, accept: Callable[[Wire], Handler]) -> None:
        self._wires = wires
        self._accept = accept

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_CONGESTED_BYTES)
        peer = transport.get_extra_info("peername") or ("unknown", 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._wire = Wire(self._wires, self, f"{peer[0]}:{peer[1]}")
        self._wire.handler = self._accept(self._wire)

    def data_received(self, data: bytes) -> None:
        self._wire.received(data)

    def eof_received(self) -> bool:
        self._wire.input_ended()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._wire.lost()

    def pause_writing(self) -> None:
        self._wire.set_congested(True)

    def resume_writing(self) -> None:
        self._wire.set_congested(False)

    def write_all(self, parts: list[bytes]) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(parts))

    def unsent(self) -> int:
        return self._transport.get_write_buffer_size()

    def set_reading(self, on: bool) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading() if on else self._transport.pause_reading()

    def close(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()
