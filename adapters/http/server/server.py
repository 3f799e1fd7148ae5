"""Runs an ASGI app on uvicorn, in the site's own event loop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Final, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from adapters.http.server.connection import HttpConnection
from adapters.transport.tls import CERTIFICATE_NAME, TlsAcceptor
from adapters.transport.websocket import HANDOVER

_GOODBYE_SECONDS: Final = 1
_ASGI_MESSAGE_BYTES: Final = 2 << 20  # for WebSockets that are not handed over


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.told_to_stop = asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn would wake ten times a second to see if it should stop. Once is enough to renew the Date header."""
        while not self.told_to_stop.is_set():
            await self.on_tick(0)
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.told_to_stop.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The site owns the signals."""
        yield


class _HandedOver(asyncio.Transport):
    def close(self) -> None:
        """uvicorn closes the transport when the application returns."""


class _WebSocket(WebSocketsSansIOProtocol):
    """Lets the application take the transport, since ASGI costs a task switch for each message and hides congestion."""

    def data_received(self, data: bytes) -> None:
        if self.handshake_initiated and not self.handshake_complete:
            # RFC 6455 forbids this. uvicorn would lose the bytes at the handover, or fail on a broken frame.
            self.transport.close()
        else:
            super().data_received(data)

    async def run_asgi(self) -> None:
        self.scope["extensions"][HANDOVER] = {"take": self._hand_over}
        await super().run_asgi()

    def _hand_over(self) -> asyncio.Transport | None:
        self.handshake_complete = True
        if self.transport.is_closing():
            return None
        self.connections.discard(self)
        transport, self.transport = self.transport, _HandedOver()
        return transport


class _SecureConnection(HttpConnection):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"certificate": transport.get_extra_info(CERTIFICATE_NAME)}  # each request's `state`


def _behind(tls: TlsAcceptor) -> type[asyncio.Protocol]:
    """uvicorn asks for a class, and only calls it."""

    def make(**arguments: Any) -> asyncio.Protocol:
        return tls.admit(partial(_SecureConnection, **arguments))

    return cast(type[asyncio.Protocol], make)


class HttpServer:
    def __init__(self, app: ASGIApp, tls: TlsAcceptor | None = None) -> None:
        config = uvicorn.Config(
            app,
            http=HttpConnection if tls is None else _behind(tls),
            ws=_WebSocket,
            ws_max_size=_ASGI_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=None,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_GOODBYE_SECONDS,
        )
        self._server = _Uvicorn(config)
        self._serving: asyncio.Task[None] | None = None

    async def start(self, listening: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listening]))
        while not self._server.started and not self._serving.done():
            await asyncio.sleep(0.002)
        if self._serving.done():
            self._serving.result()

    def stop_accepting(self) -> None:
        for server in self._server.servers if self._server.started else ():
            server.close()

    async def close(self) -> None:
        self._server.should_exit = True
        self._server.told_to_stop.set()
        if self._serving is not None:
            await self._serving
