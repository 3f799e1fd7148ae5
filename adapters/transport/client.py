"""Outbound connections: a remote's URLs in turn, TLS, the base of every client, and what to say of a fault."""

import asyncio
import fcntl
import os
import socket
import ssl
import struct
import termios
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final, Generic, Protocol, Self, TypeVar, cast

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteTls, RemoteUrl
from adapters.transport.heartbeat import Heartbeat

CONNECTION_LOST: Final = "the connection was lost"
GOODBYE_SECONDS: Final = 1.0
_TEXT_LIMIT: Final = 500
# A backlog counts only above this, or our own heartbeats, which a frozen peer's kernel takes, would pass for one.
_HEARTBEAT_BYTES: Final = 256


class Broken(LinkError):
    """The connection ended in a way that something we sent could have caused, such as without a word."""


class Owner(Protocol):
    """Whoever uses a `ClientConnection`. Each protocol adds the calls that hand over what was read."""

    def progressed(self) -> None:
        """A backlog of written bytes is getting through. An owner that does not care inherits this."""
        return

    def lost(self, error: LinkError) -> None:
        """The last call. It is made once, and never after `close`."""


T = TypeVar("T")
OwnerT = TypeVar("OwnerT", bound=Owner)


class Failover:
    """A remote's URLs, which are tried in turn."""

    def __init__(self, remote: Remote) -> None:
        self._urls = list(remote.urls)  # the one that worked last comes first
        self._timeout = remote.timeout

    async def first_working(self, connect: Callable[[RemoteUrl], Awaitable[T]]) -> T:
        """`connect` raises LinkError or OSError, and is cancelled at the remote's timeout. Raises LinkError."""
        urls, causes = self._urls, []
        for position, url in enumerate(urls):
            try:
                async with asyncio.timeout(self._timeout):
                    connection = await connect(url)
            except TimeoutError:
                causes.append(f"{url}: no answer within {self._timeout:g} s")
            except (LinkError, OSError) as error:
                causes.append(f"{url}: {cause_of(error)}")
            else:
                self._urls = urls[position:] + urls[:position]
                return connection
        raise LinkError("; ".join(causes))

    def put_last(self, url: RemoteUrl) -> None:
        """For a URL that connects but does not work."""
        after = self._urls.index(url) + 1
        self._urls = self._urls[after:] + self._urls[:after]


class Goodbyes:
    """The connections to one remote that are still saying goodbye, for which a connector waits when it closes."""

    def __init__(self) -> None:
        self._pending: set[asyncio.Future[Any]] = set()

    def add(self, done: asyncio.Future[Any]) -> None:
        self._pending.add(done)
        done.add_done_callback(self._pending.discard)

    async def wait(self) -> None:
        if self._pending:
            await asyncio.wait(self._pending, timeout=1.5 * GOODBYE_SECONDS)


class ClientConnection(asyncio.Protocol, ABC, Generic[OwnerT]):
    """One connection to another broker: dialling, heartbeats, paused reading, and an end that comes exactly once.

    A protocol's client fills in the abstract methods. Its user awaits `open`, and then sets `owner`.
    """

    _transport: asyncio.Transport | None = None

    def __init__(self, remote: Remote, url: RemoteUrl, goodbyes: Goodbyes) -> None:
        self.remote = remote
        self.url = url
        self.owner: OwnerT | None = None  # None again once it has ended
        self.error: LinkError | None = None  # why it ended
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._gone: asyncio.Future[None] = self._loop.create_future()  # the socket is closed too
        self._goodbyes = goodbyes
        self._heartbeat = Heartbeat(self._beat, lambda cause: self.fail(LinkError(cause)), self._check_backlog)
        self._is_logged_in = False
        self._backlog = 0  # unsent at the last tick
        self._written = 0  # since then

    @property
    def is_silent(self) -> bool:
        return self._heartbeat.is_silent

    async def open(self) -> Self:
        """Raises LinkError or OSError. It has no deadline: `Failover.first_working` cancels it."""
        try:
            await open_transport(self.url, self, self._tls_at_start())
            await self._log_in()
            self.check()
        except BaseException:
            self.fail(LinkError("closed"))
            raise
        self._is_logged_in = True
        return self

    def check(self) -> None:
        """Raises why the connection ended, if it has."""
        if self.error is not None:
            raise self.error

    async def wait_for(self, answer: asyncio.Future[T], seconds: float | None = None) -> T:
        """Raises LinkError if the connection ends, or `seconds` pass. It does not cancel `answer`."""
        either: list[asyncio.Future[Any]] = [answer, self.ended]
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        self.check()
        if not answer.done():
            raise LinkError(f"no answer within {seconds:g} s")
        return answer.result()

    def write(self, data: bytes) -> None:
        transport = self._transport
        if data and transport is not None and not transport.is_closing():
            transport.write(data)
            self._written += len(data)

    def set_reading(self, on: bool) -> None:
        """Silence is not counted while reading is off. An ended connection reads on, for the peer's goodbye."""
        transport, heartbeat, on = self._transport, self._heartbeat, on or self.error is not None
        if on != heartbeat.is_listening and transport is not None and not transport.is_closing():
            heartbeat.is_listening, heartbeat.has_heard = on, True
            transport.resume_reading() if on else transport.pause_reading()

    def fail(self, error: LinkError, *, politely: bool = False) -> None:
        """End the connection, unless it has ended, and tell the owner.

        `politely` says goodbye in the background, so that the last acknowledgements count.
        """
        if self.error is not None:
            return
        politely = politely and self._is_logged_in and not self._gone.done()
        owner, self.owner, self.error = self.owner, None, error
        self.ended.set_result(None)
        self._heartbeat.stop()
        self._on_end()
        if politely:
            deadline = self._loop.call_later(GOODBYE_SECONDS, self._hang_up)
            self._gone.add_done_callback(lambda _: deadline.cancel())
            self._goodbyes.add(self._gone)
            self.set_reading(True)
            self._say_goodbye()
        else:
            self._hang_up()
        if owner is not None:
            owner.lost(error)

    def close(self) -> None:
        """End the connection politely. The owner hears nothing."""
        self.owner = None
        self.fail(LinkError("closed"), politely=True)

    # For each protocol to fill in

    @abstractmethod
    async def _log_in(self) -> None:
        """Shake hands on the open socket, and start `_heartbeat`. Raises LinkError or OSError."""

    @abstractmethod
    def _read(self, data: bytes) -> None:
        """Take the bytes of one read. It is also called during the goodbye."""

    @abstractmethod
    def _beat(self) -> None:
        """Send a heartbeat."""

    @abstractmethod
    def _say_goodbye(self) -> None:
        """Write the goodbye. The socket stays open until the peer closes it, `_hang_up` is called, or time is up."""

    def _on_end(self) -> None:
        """Release what waits on the connection. It is called once, before any goodbye, and before the owner hears."""

    def _explain_loss(self, cause: Exception | None) -> LinkError:
        """The error for a socket that closed under us."""
        return Broken(CONNECTION_LOST)

    def _tls_at_start(self) -> ssl.SSLContext | None:
        """None for a protocol that begins in the clear, and turns to TLS later."""
        return tls_context(self.remote, self.url)

    # From the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._heartbeat.has_heard = True
        self._read(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._gone.done():
            self._gone.set_result(None)
        self.fail(self._explain_loss(exc))

    def _hang_up(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def _check_backlog(self) -> bool:
        """Whether a backlog has drained since the last tick, however much was written behind it. The owner is told."""
        before, written = self._backlog, self._written
        self._backlog, self._written = _unsent(self._transport), 0
        is_draining = min(before, before + written - self._backlog) > _HEARTBEAT_BYTES
        if is_draining and self.owner is not None:
            self.owner.progressed()
        return is_draining


async def open_transport(url: RemoteUrl, protocol: asyncio.Protocol, tls: ssl.SSLContext | None) -> asyncio.Transport:
    """Every socket that we open to a remote ourselves is opened here, so this is the place for a proxy."""
    transport, _ = await asyncio.get_running_loop().create_connection(lambda: protocol, url.host, url.port, ssl=tls)
    return transport


def tls_context(remote: Remote, url: RemoteUrl) -> ssl.SSLContext | None:
    """None for a URL in the clear. The files are read anew for each connection, so renewed ones take effect."""
    if not url.is_secure:
        return None
    try:
        return verifying_context(remote.tls)
    except OSError as error:
        raise LinkError(f"the files under `tls` cannot be used: {cause_of(error)}") from None


def verifying_context(tls: RemoteTls) -> ssl.SSLContext:
    """Raises OSError."""
    context = client_context(tls.ca)
    if tls.cert is not None:
        context.load_cert_chain(tls.cert, tls.key, password=b"")
    return context


def client_context(ca: Path | None = None, *, pem: str | None = None) -> ssl.SSLContext:
    """Trusts the certificates in `ca` or `pem`, or else the system's authorities. Raises OSError."""
    context = ssl.create_default_context(cafile=ca, cadata=pem)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Python's own flags differ by version. From 3.13 they refuse an authority made by a plain `openssl req -x509`, and
    # before that they did not let an intermediate authority be trusted by itself.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def cause_of(error: BaseException) -> str:
    """The same few words for the same fault, whichever library met it, so that a failing link logs it once."""
    if isinstance(error, LinkError):
        return str(error)
    found: BaseException | None = error
    while found is not None:
        if isinstance(found, ssl.SSLCertVerificationError) and hasattr(found, "verify_message"):
            return f"its certificate is not trusted: {found.verify_message}"
        if isinstance(found, ssl.SSLError) and getattr(found, "reason", None):
            return f"TLS failed: {found.reason.lower().replace('_', ' ')}"
        if isinstance(found, socket.gaierror):
            return "the host name cannot be resolved"
        if found.__cause__ is None and isinstance(found, OSError) and (found.errno or 0) > 0:
            return CONNECTION_LOST if isinstance(found, ssl.SSLError) else os.strerror(found.errno or 0).lower()
        found = found.__cause__
    return CONNECTION_LOST


def peer_text(text: str) -> str:
    """What a peer wrote, fit for one line of our log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:_TEXT_LIMIT])


def _unsent(transport: asyncio.WriteTransport | None) -> int:
    """With what the kernel holds, where it tells: that can be megabytes."""
    if transport is None or transport.is_closing():
        return 0
    try:
        answer = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except (OSError, ValueError):
        answer = bytes(4)
    return transport.get_write_buffer_size() + int(struct.unpack("i", answer)[0])
