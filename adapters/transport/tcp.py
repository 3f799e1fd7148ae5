"""Listening on TCP."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, Protocol, cast

from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import Connections
from adapters.transport.outbox import Sliced
from adapters.transport.stalls import limit_unsent, unreceived
from adapters.transport.tls import CERTIFICATE_NAME, TlsAcceptor, peer_address

_BACKLOG: Final = 4096
# After a read that fills its buffer the loop would read on, up to 32 times, before it turned to anyone else.
_TURN_BYTES: Final = 200 << 10


class Server(Protocol):
    """One protocol's server. The site makes one from the broker, also when nothing listens for it."""

    def accept(self, connection: Connection, vhost: str) -> Handler:
        """`vhost` is the listener's."""

    def close(self) -> None:
        """Called at shutdown, after the connections have closed and before the last commit."""


class Accept(Protocol):
    """A `Server`'s `accept`."""

    def __call__(self, connection: Connection, vhost: str) -> Handler: ...


def bind(host: str, port: int, beside: Sequence[socket.socket] = ()) -> socket.socket:
    """Raises OSError. The socket listens already, so clients wait in its queue until it is served.

    `beside` are our own sockets on that port, which it may overlap, as `0.0.0.0` does `127.0.0.1`.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sharing = list(beside)
    try:
        _share_port(sharing, True)
        sharing.append(socket.create_server((host, port), family=family, backlog=_BACKLOG, reuse_port=bool(beside)))
        return sharing[-1]
    finally:
        _share_port(sharing, False)


def _share_port(sockets: Sequence[socket.socket], on: bool) -> None:
    for each in sockets:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, on)


async def serve(
    listening: socket.socket,
    connections: Connections,
    accept: Callable[[Connection], Handler],
    tls: TlsAcceptor | None = None,
    greet: Callable[[str], bytes] | None = None,
) -> asyncio.Server:
    transport = partial(TcpTransport, connections, accept)
    protocol = transport if tls is None else partial(tls.admit, transport, greet)
    return await asyncio.get_running_loop().create_server(protocol, sock=listening, backlog=_BACKLOG)


class TcpTransport(asyncio.BufferedProtocol):
    """The socket under a `Connection`. One with framing overrides `_make_connection`, `_take` and the writes."""

    def __init__(self, connections: Connections, accept: Callable[[Connection], Handler]) -> None:
        self._connections = connections
        self._accept = accept
        self._is_reading = True
        self._offered = 0
        self._read_bytes = 0  # since it last let others have a turn
        self._is_lingering = False
        self._has_input_ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        limit_unsent(self._transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connection = self._make_connection(peer_address(transport))
        self._connection.certificate = transport.get_extra_info(CERTIFICATE_NAME)
        self._connection.is_tls = transport.get_extra_info("sslcontext") is not None
        self._connection.own_address = (transport.get_extra_info("sockname") or ("", 0))[:2]
        self._connection.handler = self._accept(self._connection)
        descriptor, address = transport.get_extra_info("socket").fileno(), self._connection.address
        connections = self._connections
        if not connections.has_descriptor_for(descriptor, address) or not connections.has_memory_for(address):
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        self._offered = self._connection.read_bytes()
        return self._connections.read_buffer[: self._offered]

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._connections.read_buffer[:nbytes]))

    def data_received(self, data: bytes) -> None:
        self._take(data)
        self._read_bytes = self._read_bytes + len(data) if len(data) * 2 > self._offered else 0
        if self._read_bytes > _TURN_BYTES and self._is_reading and not self._transport.is_closing():
            self._read_bytes = 0
            self._transport.pause_reading()
            self._connections.call_soon(lambda: self.set_reading(self._is_reading))

    def note_sealed(self, size: int) -> None:
        self._connection.received_sealed(size)

    def eof_received(self) -> bool:
        self._has_input_ended = True
        if self._is_lingering:
            return False
        self._connection.input_ended()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.lost()

    def pause_writing(self) -> None:
        self._connection.set_congested(True)

    def resume_writing(self) -> None:
        self._connection.set_congested(False)

    def write_all(self, parts: list[bytes]) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(parts))

    def write_slice(self, data: bytes, message: Sliced, is_first: bool) -> None:
        self.write_all([data])

    def unreceived(self) -> int:
        return unreceived(self._transport)

    def set_reading(self, on: bool) -> None:
        self._is_reading = on
        if not self._transport.is_closing() and not self._has_input_ended:
            self._transport.resume_reading() if on else self._transport.pause_reading()

    def close(self) -> None:
        transport = self._transport
        if (
            self._has_input_ended
            or self._connections.is_closing
            or transport.is_closing()
            or not transport.can_write_eof()
        ):
            transport.close()
            return
        # Closing on unread input resets the connection, and a peer that is still sending would never see our error.
        self._is_lingering = True
        self.set_reading(True)
        try:
            transport.write_eof()
        except OSError:
            transport.abort()

    def abort(self) -> None:
        self._transport.abort()

    def _make_connection(self, address: str) -> Connection:
        return Connection(self._connections, self, address)

    def _take(self, data: bytes) -> None:
        self._connection.received(data)
