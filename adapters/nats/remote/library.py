"""Logging in with nats-py, on a socket of ours. This is the only file that reaches inside that library.

The library has no public way to take a socket, so `LoginClient` replaces `_connect_to_server`, which sets `_transport`.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from typing import Final

from nats import errors
from nats.aio.client import Client, Srv
from nats.aio.transport import TcpTransport

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.transport.client import CONNECTION_LOST, cause_of, peer_text, tls_context, verifying_context

_NOT_TLS: Final = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # OpenSSL's reasons for an answer in the clear


class NoGreeting(LinkError):
    """The server took the connection and sent no INFO. It may want the TLS handshake at another moment."""


class LoginSocket(TcpTransport):
    """What the library takes for its socket. The connection feeds `reader`."""

    def __init__(self, write: Callable[[bytes], None], start_tls: Callable[[ssl.SSLContext], Awaitable[None]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reader = asyncio.StreamReader()
        self.has_greeting = False
        self._write = write
        self._start_tls = start_tls

    def __bool__(self) -> bool:
        """It is connected from the start."""
        return True

    async def connect_tls(self, uri: object, ssl_context: ssl.SSLContext, *_: object, **__: object) -> None:
        self.reader = asyncio.StreamReader()  # what came in the clear must not pass for what came over TLS
        await self._start_tls(ssl_context)

    async def readline(self) -> bytes:
        line = await self.reader.readline()
        self.has_greeting = self.has_greeting or line.startswith(b"INFO {")
        return line

    def write(self, payload: bytes) -> None:
        self._write(payload)

    async def drain(self) -> None:
        """A login is too short to wait for room."""


class LoginClient(Client):
    """A nats-py client that is used for the login alone."""

    def __init__(self, remote: Remote, login_socket: LoginSocket) -> None:
        super().__init__()
        self._remote = remote
        self._login_socket = login_socket

    @property
    def ssl_context(self) -> ssl.SSLContext:
        """Also for a `nats://` URL, where the server asks for TLS."""
        return self.options.get("tls") or verifying_context(self._remote.tls)

    async def _connect_to_server(self, s: Srv) -> None:
        self._transport = self._login_socket

    async def run(self, url: RemoteUrl, name: str, is_tls_first: bool) -> int:
        """Returns the server's `max_payload`. Raises LinkError or OSError."""
        try:
            await self.connect(
                f"nats://{url.address}",
                name=name,
                user=url.user,
                password=url.password,
                token=url.user if url.password is None else None,
                tls=tls_context(self._remote, url),
                tls_handshake_first=is_tls_first,
                error_cb=_ignore,
                allow_reconnect=False,
                # The caller has a deadline. With any of its own, Python 3.11's `wait_for` can swallow a cancellation.
                connect_timeout=None,  # type: ignore[arg-type]
            )
        except errors.SecureConnWantedError:
            raise LinkError("the server does not offer TLS") from None
        except OSError as error:  # a bad certificate is a ValueError too
            is_about_tls = isinstance(error, ssl.SSLError) and getattr(error, "reason", None) not in _NOT_TLS
            if not self._login_socket.has_greeting and (is_tls_first or url.is_secure) and not is_about_tls:
                raise NoGreeting(cause_of(error)) from None
            raise
        except (errors.Error, ValueError) as error:
            raise (LinkError if self._login_socket.has_greeting else NoGreeting)(_failure_text(str(error))) from None
        is_connected = self.is_connected
        await self.close()  # ends the library's tasks before they begin, and leaves the socket open
        if not is_connected:
            raise LinkError(CONNECTION_LOST)
        if type(self.max_payload) is not int:  # the library passes on whatever the server said
            raise LinkError("the server's `max_payload` is not a whole number")
        return self.max_payload


async def _ignore(error: Exception) -> None:
    """The library raises the error too, and would otherwise log it with a traceback."""


def _failure_text(text: str) -> str:
    if "authorization violation" in text.lower():
        return "the login was refused"
    if "empty response" in text:
        return "it closed the connection, or is no NATS server"
    return "the server says: " + peer_text(text.removeprefix("nats: ").strip("'"))
