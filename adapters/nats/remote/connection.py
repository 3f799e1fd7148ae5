"""One connection to a NATS server. nats-py logs in, and from then on we read and write its lines ourselves.

The library's public calls would lose repeated headers, die on a subject that is not UTF-8 or holds a form feed, drop on
overflow, hang on a full buffer, and let a PING overtake publishes.
"""

import asyncio
import re
import secrets
import ssl
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.nats.codec import PING, PONG, Publish
from adapters.nats.remote.library import LoginClient, LoginSocket, NoGreeting
from adapters.transport.client import Broken, ClientConnection, Goodbyes, Owner, peer_text

INBOX_PREFIX: Final = b"_INBOX.crossdock."
_LONGEST_LINE: Final = 1 << 20  # a server's own limit can be raised, and an INFO lists its whole cluster
_BEYOND_MAX_PAYLOAD: Final = 512 << 20  # a stream can hold messages from when the server allowed more
_LEAST_BYTES_A_SECOND: Final = 1024  # below this, arriving messages are no excuse for a late answer
_match_message: Final = re.compile(
    rb"(H)?MSG[ \t]+([^ \t\r\n]+)[ \t]+(\d{1,18})[ \t]+(?:([^ \t\r\n]+)[ \t]+)?(?(1)(\d{1,18})[ \t]+)(\d{1,18})\r\n"
).match
_find_denied: Final = re.compile(r'permissions violation for (?:publish|subscription) to "(.*)"', re.DOTALL).search


class _NotNats(Exception):
    """The server sent what the protocol does not allow."""


class NatsOwner(Owner, Protocol):
    def read_ended(self) -> None:
        """Every message of one read has been handed over."""

    def denied(self, subject: str, error: LinkError) -> None:
        """The connection stays open. `subject` is in lower case, and may hold escapes."""


def publish_bytes(subject: bytes, reply: bytes = b"", block: bytes = b"", body: bytes = b"") -> bytes:
    if reply:
        subject += b" " + reply
    if not block:
        return b"PUB %b %d\r\n%b\r\n" % (subject, len(body), body)
    return b"HPUB %b %d %d\r\n%b%b\r\n" % (subject, len(block), len(block) + len(body), block, body)


class NatsClient(ClientConnection[NatsOwner]):
    """One connection to a NATS server. `tls_first` has the URLs that greet only after the TLS handshake."""

    def __init__(
        self, remote: Remote, url: RemoteUrl, goodbyes: Goodbyes, name: str, tls_first: set[RemoteUrl]
    ) -> None:
        super().__init__(remote, url, goodbyes)
        self.inbox = INBOX_PREFIX + secrets.token_hex(11).encode()
        self.max_payload = 0
        self._name = name
        self._tls_first = tls_first
        self._login_socket: LoginSocket | None = LoginSocket(self.write, self._start_tls)  # until the login is done
        self._handlers: list[Callable[[Publish], None]] = []  # by subscription id
        self._pongs: deque[Callable[[], None] | None] = deque()
        self._chunks: list[bytes] = []
        self._missing = 0  # bytes of the message that the chunks begin
        self._received_bytes = 0

    def subscribe(self, subject: bytes, handler: Callable[[Publish], None]) -> None:
        self.write(b"SUB %b %d\r\n" % (subject, len(self._handlers)))
        self._handlers.append(handler)

    def ping(self, then: Callable[[], None] | None = None) -> None:
        """`then` is called once the server has dealt with all that was written before."""
        self._pongs.append(then)
        self.write(PING)

    async def flush(self) -> None:
        """Raises LinkError."""
        done = self._loop.create_future()
        self.ping(lambda: done.set_result(None))
        await self.wait_behind_messages(done)

    async def wait_behind_messages(self, answer: asyncio.Future[Any]) -> None:
        """Raises LinkError. The timeout starts anew while messages arrive, since the answer may be behind them."""
        timeout = self.remote.timeout
        while not answer.done():
            before = self._received_bytes
            try:
                await self.wait_for(answer, timeout)
            except LinkError:
                if self.error is not None or self._received_bytes - before < _LEAST_BYTES_A_SECOND * timeout:
                    raise

    def fail(self, error: LinkError, *, politely: bool = False) -> None:
        """Politely as a rule, since most failures are an end's own verdict on a connection that still works."""
        super().fail(error, politely=politely or not (isinstance(error, Broken) or self.is_silent))

    def _tls_at_start(self) -> None:
        """A NATS server greets in the clear, as a rule."""

    async def _start_tls(self, context: ssl.SSLContext) -> None:
        if self._transport is None or self._transport.is_closing():
            raise ConnectionResetError  # uvloop would log a traceback
        self._transport = await self._loop.start_tls(self._transport, self, context, server_hostname=self.url.host)

    async def _log_in(self) -> None:
        """A server with `handshake_first` is silent before TLS, so no greeting makes the next try go the other way."""
        url, login_socket, heartbeat = self.url, self._login_socket, self.remote.heartbeat
        assert login_socket is not None
        is_tls_first = url in self._tls_first
        try:
            self.max_payload = await LoginClient(self.remote, login_socket).run(url, self._name, is_tls_first)
        except (NoGreeting, asyncio.CancelledError) as error:
            if isinstance(error, NoGreeting) or (url.is_secure and not login_socket.has_greeting):
                (self._tls_first.discard if is_tls_first else self._tls_first.add)(url)
            raise
        self.check()
        self._heartbeat.start(beat_every=heartbeat / 2, silent_after=2 * heartbeat, dead_after=3 * heartbeat)
        self._login_socket = None
        login_socket.reader.feed_eof()
        self._read(await login_socket.reader.read())

    def connection_lost(self, exc: Exception | None) -> None:
        if self._login_socket is not None:
            self._login_socket.reader.feed_eof() if exc is None else self._login_socket.reader.set_exception(exc)
        super().connection_lost(exc)

    def _read(self, data: bytes) -> None:
        if self._login_socket is not None:
            self._login_socket.reader.feed_data(data)
            return
        self._received_bytes += len(data)
        self._chunks.append(data)
        self._missing -= len(data)
        if self._missing <= 0:
            data = b"".join(self._chunks)
            try:
                used, needed = self._parse(data)
            except _NotNats:
                used = needed = len(data)
                self.fail(LinkError("the server broke the protocol"))
            self._chunks, self._missing = [data[used:]] if used < len(data) else [], needed - len(data)
        if self.owner is not None:
            self.owner.read_ended()

    def _parse(self, data: bytes) -> tuple[int, int]:
        """Acts on the whole commands in `data`. Returns where they end, and how long it must be for the next."""
        at, size, handlers = 0, len(data), self._handlers
        while at < size:
            if found := _match_message(data, at):
                _, subject, sid, reply, header_size, total = found.groups(b"")
                start = found.end()
                body, end, number = start + int(header_size or 0), start + int(total), int(sid)
                if end + 2 > size:
                    if end - start > self.max_payload + _BEYOND_MAX_PAYLOAD:
                        raise _NotNats
                    return at, end + 2
                if body > end or data[end] != 13:  # a size is wrong
                    raise _NotNats
                if number < len(handlers) and self.error is None:
                    handlers[number](Publish(subject, reply, data[start:body], data[body:end]))
                at = end + 2
                continue
            end = data.find(b"\r\n", at)
            if end < 0 and size - at <= _LONGEST_LINE:
                break
            if end < 0:
                raise _NotNats
            self._take_line(data[at:end])
            at = end + 2
        return at, 0

    def _take_line(self, line: bytes) -> None:
        verb, _, rest = line.partition(b" ")
        if verb == b"PING":
            self.write(PONG)
        elif verb == b"PONG":
            if self._pongs and (then := self._pongs.popleft()) is not None:
                then()
        elif verb == b"-ERR":
            self._take_error(rest.decode(errors="replace").strip().lower())
        elif verb not in (b"+OK", b"INFO"):
            raise _NotNats

    def _take_error(self, text: str) -> None:
        cause = "the server says: " + peer_text(
            text.strip("'").replace(self.inbox.decode().lower(), "_INBOX.crossdock")
        )
        if denied := _find_denied(text):
            if self.owner is not None:
                self.owner.denied(denied[1], LinkError(cause))
        else:
            self.fail(Broken(cause) if "maximum" in text or "parser" in text else LinkError(cause))

    def _beat(self) -> None:
        self.ping()

    def _say_goodbye(self) -> None:
        """NATS has none, but a PONG shows that the last acknowledgements were read."""
        self.ping(self._hang_up)

    def _on_end(self) -> None:
        """Those who waited for a PONG hear nothing more."""
        self._pongs = deque([None] * len(self._pongs))
