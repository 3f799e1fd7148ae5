"""The WebSocket under a connection that this site dials.

It is that of `websockets`, which takes a tenth of the memory of a whole HTTP client.
"""

import asyncio
import re
import socket
from contextlib import suppress
from typing import Final

from aiohappyeyeballs import start_connection
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, InvalidURI, WebSocketException

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.site.codec import PACKET_BYTES
from adapters.site.connection import BinarySocket
from adapters.site.frames import PATH
from adapters.site.remote.descriptor import SiteOptions
from adapters.transport.client import CONNECTION_LOST, cause_of, tls_context

CLOSE_SECONDS: Final = 0.5
_NEXT_ADDRESS_SECONDS: Final = 0.25  # as RFC 8305 has it, so that a dead IPv6 route does not hide IPv4
_MOST_UNREAD: Final = 4  # packets
_REDIRECTS: Final = (301, 302, 303, 307, 308)
_OLD_STATUS_LINE: Final = re.compile(r"HTTP/1\.0 (\d{3})")  # as some proxies answer, and `websockets` only quotes
_PART_OF_A_LINE: Final = re.compile(r"status line: stream ends after [1-9]")  # as an AMQP port answers
_LISTENER: Final = "is this a site's `http` listener"


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """None is followed. It could lead the hello, and so the password, to another host or out of TLS."""
        return exc


async def dial(remote: Remote, url: RemoteUrl) -> BinarySocket:
    tls, headers = tls_context(remote, url), dict(SiteOptions.of(remote).headers)
    host = next((headers.pop(name) for name in list(headers) if name.lower() == "host"), url.address)
    try:
        addresses = await asyncio.get_running_loop().getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
        connected = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
        try:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            opening = _Connect(
                f"{'wss' if tls else 'ws'}://{host}{PATH}",
                sock=connected,
                ssl=tls,
                server_hostname=url.host if tls else None,
                additional_headers=headers,
                user_agent_header="crossdock",
                compression=None,
                open_timeout=None,
                ping_interval=None,
                max_size=PACKET_BYTES,
                max_queue=_MOST_UNREAD,
            )
        except BaseException:
            connected.close()
            raise
        return _DialledSocket(await opening)
    except (OSError, ValueError, WebSocketException) as error:
        raise LinkError(_cause(error)) from None


def _cause(error: Exception) -> str:
    old_answer = _OLD_STATUS_LINE.search(str(error.__cause__))
    if status := error.response.status_code if isinstance(error, InvalidStatus) else old_answer and int(old_answer[1]):
        advice = "redirects are not followed, so give the remote the site's own address"
        return f"HTTP {status} at {PATH}; " + (advice if status in _REDIRECTS else f"{_LISTENER} that serves `links`?")
    if isinstance(error, InvalidURI):
        return "the `Host` under its `headers` is not a host's name"
    cause = error.__cause__
    is_cut = isinstance(cause, EOFError | OSError) and not _PART_OF_A_LINE.search(f"{cause}: {cause.__cause__}")
    if is_cut or isinstance(error, OSError | ConnectionClosed):
        return cause_of(error)
    if isinstance(error, UnicodeError):
        return "the host name cannot be resolved"
    return f"the answer is not {'HTTP' if isinstance(error, InvalidMessage) else 'a WebSocket'}; {_LISTENER}?"


class _DialledSocket:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def send(self, data: bytes) -> None:
        try:
            await self._connection.send(data)
        except ConnectionClosed:
            raise LinkError(CONNECTION_LOST) from None

    async def receive(self) -> bytes:
        with suppress(ConnectionClosed):
            if isinstance(data := await self._connection.recv(), bytes):
                return data
        raise LinkError(CONNECTION_LOST)

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._connection.close()
        finally:
            self._connection.transport.abort()
