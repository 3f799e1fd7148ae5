"""The WebSockets under a site connection: aiohttp's when this site dials, the HTTP listener's when it is dialled."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from starlette.websockets import WebSocket, WebSocketDisconnect

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl, join_address
from adapters.site.codec import PACKET_BYTES
from adapters.site.connection import BinarySocket
from adapters.site.frames import PATH
from adapters.site.remote.descriptor import SiteOptions
from adapters.site.server.server import SiteServer
from adapters.transport.client import CONNECTION_LOST, cause_of, tls_context

if TYPE_CHECKING:
    import aiohttp

_CLOSE_SECONDS: Final = 0.5


async def accept(server: SiteServer, socket: WebSocket) -> None:
    # Only browsers send an origin, and no page has any business here: on an open site it would need no password.
    if "origin" in socket.headers:
        await socket.close()
        return
    await socket.accept()
    address = join_address(*socket.client) if socket.client else "unknown"
    certificate = socket.scope.get("state", {}).get("certificate")
    await server.serve(_AcceptedSocket(socket), address, certificate, socket.scope["scheme"] == "wss")


async def dial(remote: Remote, url: RemoteUrl) -> BinarySocket:
    import aiohttp

    tls = tls_context(remote, url)
    trace = aiohttp.TraceConfig()
    trace.on_request_redirect.append(_refuse_redirect)
    headers = SiteOptions.of(remote).headers
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), headers=headers, trace_configs=[trace])
    try:
        try:
            address = f"{'wss' if tls else 'ws'}://{url.address}{PATH}"
            return _DialledSocket(
                session, await session.ws_connect(address, ssl=tls or True, max_msg_size=PACKET_BYTES)
            )
        except aiohttp.WSServerHandshakeError as error:
            hint = "is this a site's `http` listener that serves `links`?"
            raise LinkError(f"HTTP {error.status} at {PATH}; {hint}") from None
        except aiohttp.ClientResponseError:
            raise LinkError("the answer is not HTTP; is this a site's `http` listener?") from None
        except aiohttp.ClientError as error:
            raise LinkError(cause_of(error)) from None
    except BaseException:
        await session.close()
        raise


async def _refuse_redirect(_session: object, _context: object, redirect: "aiohttp.TraceRequestRedirectParams") -> None:
    """It could lead the hello, and so the password, to another host or out of TLS."""
    redirect.response.close()
    status = redirect.response.status
    raise LinkError(f"HTTP {status} at {PATH}; redirects are not followed, so give the remote the site's own address")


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
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._socket.close()


class _DialledSocket:
    def __init__(self, session: "aiohttp.ClientSession", socket: "aiohttp.ClientWebSocketResponse") -> None:
        self._session = session
        self._socket = socket

    async def send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(data)
        except OSError:
            raise LinkError(CONNECTION_LOST) from None

    async def receive(self) -> bytes:
        data = (await self._socket.receive()).data
        if not isinstance(data, bytes):
            raise LinkError(CONNECTION_LOST)
        return data

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._socket.close()
        finally:
            await self._session.close()
