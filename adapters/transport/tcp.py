"""Listening on TCP."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, Protocol, cast

from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import Connections
from adapters.transport.tls import CERTIFICATE_NAME, TlsAcceptor, peer_address

_BACKLOG: Final = 4096
_CONGESTED_BYTES: Final = 256 << 10
# After a read this large the loop would read on, up to 32 times, before it turned to anyone else.
_TURN_BYTES: Final = 200 << 10


class Server(Protocol):
    """One protocol's server. The site makes one from the broker, also when nothing listens for it."""

    def accept(self, wire: Connection, vhost: str) -> Handler:
        """`vhost` is the listener's."""

    def close(self) -> None:
        """Called at shutdown, after the connections have closed and before the last commit."""


class Accept(Protocol):
    def __call__(self, wire: Connection, vhost: str) -> Handler: ...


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
    wires: Connections,
    accept: Callable[[Connection], Handler],
    tls: TlsAcceptor | None = None,
    greet: Callable[[str], bytes] | None = None,
) -> asyncio.Server:
    carrier = partial(TcpTransport, wires, accept)
    protocol = carrier if tls is None else partial(tls.admit, carrier, greet)
    return await asyncio.get_running_loop().create_server(protocol, sock=listening, backlog=_BACKLOG)


class TcpTransport(asyncio.Protocol):
    """A carrier with framing of its own overrides `_make_wire`, `_take` and `write_all`."""

    def __init__(self, wires: Connections, accept: Callable[[Connection], Handler]) -> None:
        self._wires = wires
        self._accept = accept
        self._is_reading = True
        self._is_lingering = False
        self._has_input_ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_CONGESTED_BYTES)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._wire = self._make_wire(peer_address(transport))
        self._wire.certificate = transport.get_extra_info(CERTIFICATE_NAME)
        self._wire.is_tls = transport.get_extra_info("sslcontext") is not None
        self._wire.own_address = (transport.get_extra_info("sockname") or ("", 0))[:2]
        self._wire.handler = self._accept(self._wire)
        if not self._wires.has_descriptor_for(transport.get_extra_info("socket").fileno(), self._wire.address):
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._take(data)
        if len(data) > _TURN_BYTES and self._is_reading and not self._transport.is_closing():
            self._transport.pause_reading()
            self._wires.call_soon(lambda: self.set_reading(self._is_reading))

    def eof_received(self) -> bool:
        self._has_input_ended = True
        if self._is_lingering:
            return False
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
        self._is_reading = on
        if not self._transport.is_closing() and not self._has_input_ended:
            self._transport.resume_reading() if on else self._transport.pause_reading()

    def close(self) -> None:
        transport = self._transport
        if self._has_input_ended or self._wires.is_closing or transport.is_closing() or not transport.can_write_eof():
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

    def _make_wire(self, address: str) -> Connection:
        return Connection(self._wires, self, address)

    def _take(self, data: bytes) -> None:
        self._wire.received(data)
