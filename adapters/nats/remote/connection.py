"""One connection to a NATS server: nats-py logs in and parses, and we take its messages raw.

Its public calls would lose repeated headers, die on a subject that is not UTF-8, drop on overflow, hang on a full
buffer, and let a PING overtake publishes. So its subscriptions and its write queue are left unused.
"""

import asyncio
import re
import secrets
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, Protocol

from nats import errors
from nats.aio.client import Client
from nats.aio.transport import TcpTransport
from nats.protocol import parser

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.nats.codec import PING, PONG, Publish
from adapters.transport.client import CONNECTION_LOST, _unsent, cause_of, peer_text, tls_context, verifying_context
from adapters.transport.heartbeat import Heartbeat

INBOX_PREFIX: Final = b"_INBOX.crossdock."
_NEVER: Final = 10**9
_GOODBYE_SECONDS: Final = 1.0
_NOT_TLS: Final = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # OpenSSL's reasons for an answer in the clear
_find_denied: Final = re.compile(r'permissions violation for (?:publish|subscription) to "(.*)"', re.DOTALL).search

# The server lets a subject hold a form feed, which these would take for its end, at every redelivery.
parser.MSG_RE = re.compile(parser.MSG_RE.pattern.replace(rb"[^\s]", rb"[^ \t\r\n]"))
parser.HMSG_RE = re.compile(parser.HMSG_RE.pattern.replace(rb"[^\s]", rb"[^ \t\r\n]"))


class Broken(LinkError):
    """The connection ended in a way that something we sent could have caused."""


class NoGreeting(LinkError):
    """The server took the connection and sent no INFO. It may want the TLS handshake at another moment."""


class Owner(Protocol):
    def read_ended(self) -> None:
        """Every message of one read has been handed over."""

    def progressed(self) -> None: ...
    def denied(self, subject: str, error: LinkError) -> None:
        """The connection stays open. `subject` is in lower case, and may hold escapes."""

    def lost(self, error: LinkError) -> None: ...


def publish_bytes(subject: bytes, reply: bytes = b"", block: bytes = b"", body: bytes = b"") -> bytes:
    if reply:
        subject += b" " + reply
    if not block:
        return b"PUB %b %d\r\n%b\r\n" % (subject, len(body), body)
    return b"HPUB %b %d %d\r\n%b%b\r\n" % (subject, len(block), len(block) + len(body), block, body)


class NatsClient:
    _transport: asyncio.WriteTransport
    _backlog = 0

    def __init__(self, remote: Remote, owner: Owner, goodbyes: set[asyncio.Task[None]]) -> None:
        self.remote = remote
        self.inbox = INBOX_PREFIX + secrets.token_hex(11).encode()
        self.received_bytes = 0
        # Made when the connection ends, for those who wait for an answer.
        self.failure: asyncio.Future[LinkError] = asyncio.get_running_loop().create_future()
        self._owner = owner
        self._goodbyes = goodbyes
        self._client = _Client(self)
        self._handlers: list[Callable[[Publish], None]] = []
        self._pongs: deque[Callable[[], None] | None] = deque()
        self._heartbeat: Heartbeat | None = None
        self._connect_error: Exception | None = None

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def is_silent(self) -> bool:
        return self._heartbeat is not None and self._heartbeat.is_silent

    async def connect(self, url: RemoteUrl, name: str, tls_first: set[RemoteUrl]) -> "NatsClient":
        """A server with `handshake_first` is silent before TLS, so no greeting makes the next try go the other way."""
        is_tls_first = url in tls_first
        try:
            await self._log_in(url, name, is_tls_first)
            if type(self.max_payload) is not int:  # the library passes on whatever the server said
                raise LinkError("the server's `max_payload` is not a whole number")
        except BaseException as error:
            self._end(LinkError("closed"), flush=False)
            is_waiting = isinstance(error, asyncio.CancelledError) and url.is_secure and self._client.awaits_greeting
            if is_waiting or isinstance(error, NoGreeting):
                (tls_first.discard if is_tls_first else tls_first.add)(url)
            raise
        transport, reader = self._client.socket_transport(), self._client._reading_task
        assert transport is not None and reader is not None
        self._transport = transport
        self._heartbeat, seconds = Heartbeat(self.ping, self._went_silent, self._check_backlog), self.remote.heartbeat
        self._heartbeat.start(beat_every=seconds / 2, silent_after=2 * seconds, dead_after=3 * seconds)
        # The reader can die without telling anyone.
        reader.add_done_callback(lambda _: self.fail(Broken(CONNECTION_LOST)))
        return self

    def subscribe(self, subject: bytes, handler: Callable[[Publish], None]) -> None:
        self.write(b"SUB %b %d\r\n" % (subject, len(self._handlers)))
        self._handlers.append(handler)

    def write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def ping(self, then: Callable[[], None] | None = None) -> None:
        """`then` is called once the server has dealt with all that was written before."""
        self._pongs.append(then)
        self.write(PING)

    async def flush(self) -> None:
        """Raises LinkError."""
        done = asyncio.get_running_loop().create_future()
        self.ping(lambda: done.set_result(None))
        await self.wait_for(done)

    async def wait_for(self, answer: asyncio.Future[Any]) -> None:
        """Raises LinkError. The timeout starts anew while messages arrive, since the answer may be behind them."""
        while not answer.done():
            before, timeout = self.received_bytes, self.remote.timeout
            await asyncio.wait([answer, self.failure], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if self.failure.done():
                raise self.failure.result()
            if not answer.done() and self.received_bytes - before < 1024 * timeout:
                raise LinkError(f"no answer within {timeout:g} s")

    def fail(self, error: LinkError) -> None:
        if self._end(error, flush=not isinstance(error, Broken) and not self.is_silent):
            self._owner.lost(error)

    def close(self) -> None:
        self._end(LinkError("closed"), flush=True)

    # From the library

    def take(self, sid: int, publish: Publish) -> None:
        if 0 <= sid < len(self._handlers) and not self.failure.done():
            self._handlers[sid](publish)

    def take_read(self, size: int) -> None:
        self.received_bytes += size
        if self._heartbeat is not None and not self.failure.done():
            self._heartbeat.has_heard = True
            self._owner.read_ended()

    def take_pong(self) -> None:
        if self._pongs and (then := self._pongs.popleft()) is not None:
            then()

    def take_error(self, text: str) -> None:
        cause = "the server says: " + peer_text(text.strip("'").replace(self.inbox.decode(), "_INBOX.crossdock"))
        if denied := _find_denied(text):
            if not self.failure.done():
                self._owner.denied(denied[1], LinkError(cause))
        else:
            self.fail(Broken(cause) if "maximum" in text or "parser" in text else LinkError(cause))

    async def _log_in(self, url: RemoteUrl, name: str, is_tls_first: bool) -> None:
        async def note(error: Exception) -> None:
            self._connect_error = error

        try:
            await self._client.connect(
                f"nats://{url.address}",
                name=name,
                user=url.user,
                password=url.password,
                token=url.user if url.password is None else None,
                tls=tls_context(self.remote, url),
                tls_handshake_first=is_tls_first,
                error_cb=note,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # else the first connection is tried for minutes
                reconnect_time_wait=0,
                # The caller has a deadline. With any of its own, Python 3.11's `wait_for` can swallow a cancellation.
                connect_timeout=None,  # type: ignore[arg-type]
                ping_interval=_NEVER,  # its own check hangs on a full buffer
            )
        except errors.NoServersError:
            raise LinkError(cause_of(self._connect_error or OSError())) from None
        except errors.SecureConnWantedError:
            raise LinkError("the server does not offer TLS") from None
        except OSError as error:  # a bad certificate is a ValueError too
            is_about_tls = isinstance(error, ssl.SSLError) and getattr(error, "reason", None) not in _NOT_TLS
            if self._client.awaits_greeting and (is_tls_first or url.is_secure) and not is_about_tls:
                raise NoGreeting(cause_of(error)) from None
            raise
        except (errors.Error, ValueError) as error:
            raise (NoGreeting if self._client.awaits_greeting else LinkError)(_login_failure(str(error))) from None
        if not self._client.is_connected:
            raise LinkError(CONNECTION_LOST)

    def _check_backlog(self) -> bool:
        before, self._backlog = self._backlog, _unsent(self._transport)
        if self._backlog < before:
            self._owner.progressed()
        return self._backlog < before

    def _went_silent(self, cause: str) -> None:
        self.fail(LinkError(cause))

    def _end(self, error: LinkError, flush: bool) -> bool:
        if self.failure.done():
            return False
        self.failure.set_result(error)
        self._pongs = deque([None] * len(self._pongs))
        if self._heartbeat is not None:
            self._heartbeat.stop()
        task = asyncio.get_running_loop().create_task(self._say_goodbye(flush and self._heartbeat is not None))
        self._goodbyes.add(task)
        task.add_done_callback(self._goodbyes.discard)
        return True

    async def _say_goodbye(self, flush: bool) -> None:
        try:
            if flush:  # for the last acknowledgements
                done = asyncio.Event()
                self.ping(done.set)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_GOODBYE_SECONDS):
                        await done.wait()
        finally:
            if (transport := self._client.socket_transport()) is not None:
                transport.abort()
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self._client.close()


def _login_failure(text: str) -> str:
    if "authorization violation" in text.lower():
        return "the login was refused"
    if "empty response" in text:
        return "it closed the connection, or is no NATS server"
    return "the server says: " + peer_text(text.removeprefix("nats: ").strip("'"))


class _Parser(parser.Parser):
    def __init__(self, client: Client, connection: NatsClient) -> None:
        super().__init__(client)
        self._connection = connection

    async def parse(self, data: bytes = b"") -> None:
        await super().parse(data)
        self._connection.take_read(len(data))


class _Client(Client):
    def __init__(self, connection: NatsClient) -> None:
        super().__init__()
        self._connection = connection
        self._ps = _Parser(self, connection)
        self._has_dialled = False

    @property
    def awaits_greeting(self) -> bool:
        return self._has_dialled and not self._server_info

    @property
    def ssl_context(self) -> ssl.SSLContext:
        """Also for a `nats://` URL, where the server asks for TLS."""
        return self.options.get("tls") or verifying_context(self._connection.remote.tls)

    def socket_transport(self) -> asyncio.WriteTransport | None:
        writer = self._transport._io_writer if isinstance(self._transport, TcpTransport) else None
        return None if writer is None else writer.transport

    async def _process_connect_init(self) -> None:
        self._has_dialled = True
        if (transport := self.socket_transport()) is None or transport.is_closing():
            raise ConnectionResetError  # uvloop would log a traceback on starting TLS
        await super()._process_connect_init()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self._connection.take(sid, Publish(bytes(subject), bytes(reply), headers or b"", data))

    async def _process_ping(self) -> None:
        self._connection.write(PONG)

    async def _process_pong(self) -> None:
        self._connection.take_pong()

    async def _process_err(self, err_msg: str) -> None:
        self._connection.take_error(err_msg)

    async def _process_op_err(self, e: Exception) -> None:
        is_garbage = isinstance(e, errors.ProtocolError)
        self._connection.fail(LinkError("the server broke the protocol") if is_garbage else Broken(CONNECTION_LOST))
