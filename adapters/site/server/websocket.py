"""The WebSocket under a connection that another site has dialled, which is the HTTP listener's."""

import asyncio
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from adapters.link.contract import LinkError
from adapters.link.specs import join_address
from adapters.site.server.server import SiteServer
from adapters.site.websocket import CLOSE_SECONDS
from adapters.transport.client import CONNECTION_LOST


async def accept(server: SiteServer, socket: WebSocket) -> None:
    # Only browsers send an origin, and no page has any business here: on an open site it would need no password.
    if "origin" in socket.headers:
        await socket.close()
        return
    await socket.accept()
    address = join_address(*socket.client) if socket.client else "unknown"
    certificate = socket.scope.get("state", {}).get("certificate")
    await server.serve(_AcceptedSocket(socket), address, certificate, socket.scope["scheme"] == "wss")


class _AcceptedSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError):
            raise LinkError(CONNECTION_LOST) from None

    async def receive(self) -> bytes:
        event = await self._socket.receive()
        if event["type"] != "websocket.receive":
            raise LinkError(CONNECTION_LOST)
        data: bytes = event.get("bytes") or b""
        return data

    async def close(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._socket.close()
