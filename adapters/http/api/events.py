"""Server-Sent Events: a response of them, which ends with the client, the login or the site, and live subscriptions."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from typing import Final

from fastapi import Request, Response
from msgspec import json
from starlette.types import Receive, Scope, Send

from adapters.http.api.answers import delivery_of, encode, write
from adapters.http.errors import invalid, shown
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.server.server import OUTBOXES
from adapters.http.urls import QueryOptions, name_in, topic_pattern
from adapters.link.specs import join_address
from adapters.transport.connections import CloseReason
from adapters.transport.outbox import Outbox, Sliced
from adapters.transport.text import text_bytes
from broker.api import OutputRoom, Peer, RetainedSearch, Session
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE, ExchangeType

MAX_PATTERN: Final = 4096
KEEP_ALIVE_SECONDS: Final = 10.0
_PART_BYTES: Final = 512 << 10  # what a search for retained values gives at a time, unless one is larger
_HEADERS: Final = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def event(data: object, kind: bytes = b"") -> bytes:
    """JSON escapes every line break, so no message can start a field or an event of its own."""
    return b"%bdata: %b\n\n" % (b"event: %b\n" % kind if kind else b"", json.encode(data))


def address_of(scope: Scope) -> str:
    return join_address(*scope["client"]) if scope.get("client") else "unknown"


class EventResponse(Response):
    """A response that sends events, and then closes its session. It is a member of `Connections`, for the sweep."""

    def __init__(self, limits: RequestLimits, session: Session) -> None:
        super().__init__()
        self._limits = limits
        self._connections = limits.connections
        self._session = session
        self._wake = asyncio.Event()
        self._outbox = Outbox(limits.connections.output)
        self._outboxes = [self._outbox]
        self._is_writing = False  # others see this only while the socket is full
        self._opening = b""  # fields that go out with the headers
        self._is_finished = False  # what is due is the last
        self._spoke, self._spoke_at = True, 0.0
        self._owes_keep_alive = False
        session.login.on_expiry = self._wake.set

    def _chunks(self) -> Iterator[bytes]:
        """What is due. Each is asked for once the client has room for it."""
        raise NotImplementedError

    async def _load(self) -> None:
        """Read what `_chunks` needs from the store."""

    def _ended(self) -> None:
        """The response is over, however it ended."""

    def _pieces(self) -> Iterator[bytes]:
        """What is in the outbox. The transport would take any amount at once."""
        if self._owes_keep_alive and not self._outbox.items:
            self._outbox.add(b": keep-alive\n\n")
        due = len(self._outbox.items)  # what is added meanwhile waits for the next round, as the login may end
        while due > 0 and self._outbox.items:
            self._spoke, self._owes_keep_alive, before = True, False, len(self._outbox.items)
            piece = [self._outbox.take()]
            due -= before - len(self._outbox.items)
            yield piece.pop()  # so that it is not kept here, uncounted

    async def _write(self, send: Send, chunk: bytes) -> None:
        self._is_writing = True
        await write(send, self._connections.output, chunk)
        self._is_writing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connections.all.add(self)
        scope[OUTBOXES] = self._outboxes
        login = self._session.login
        login.introduce(Peer("http", address_of(scope), scope["scheme"] == "https"))
        try:
            with closing(self._session), self._limits.watch(receive, self._wake) as has_left:
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await self._write(send, b"retry: 1000\n%b\n" % self._opening)
                while not has_left():
                    self._wake.clear()
                    await self._load()
                    is_last = self._limits.is_stopping or self._is_finished
                    if login.has_expired:
                        error = event({"error": login.ending, "code": "login"}, b"error")
                        await send({"type": "http.response.body", "body": error})
                        return
                    for chunk in self._chunks():
                        await self._write(send, chunk)
                        del chunk
                        if self._outbox.items:  # there may be very many, and others need their turn
                            await asyncio.sleep(0)
                            if has_left():
                                return
                    if is_last:
                        await send({"type": "http.response.body"})
                        return
                    await self._wake.wait()
        finally:
            self._connections.all.discard(self)
            self._connections.output.waiting.pop(self._wake.set, None)
            self._ended()
            self._outbox.clear()

    # For `Connections`

    def sweep(self, now: float) -> None:
        if self._spoke:
            self._spoke, self._spoke_at = False, now
        elif now - self._spoke_at >= KEEP_ALIVE_SECONDS:
            self._owes_keep_alive = True
            self._wake.set()

    def expel(self, reason: CloseReason) -> None:
        """`RequestLimits` ends the response. The shutdown need not wait here for a reader that may be stuck."""
        self._connections.all.discard(self)

    def wind_down(self) -> None: ...
    def flush(self) -> None: ...
    def backpressure_changed(self) -> None: ...


class Subscribing:
    """The handlers of the routes that listen to topics and exchanges. With no queue, a message comes at most once."""

    def __init__(self, limits: RequestLimits, logins: HttpLogins) -> None:
        self._limits = limits
        self._logins = logins
        self._encoder = _Encoder()

    async def to_topics(self, request: Request) -> Response:
        options = QueryOptions(request, ("retained", "vhost"))
        pattern, wants_retained = topic_pattern(name_in(request, "topic")), options.flag("retained", True)
        # As in MQTT, a leading wildcard does not match the site's own topics.
        hidden = (b"$",) if name_in(request, "topic")[0] in "+#" else ()
        session = await self._logins.connect(request, options.text("vhost"))
        return await self._open(session, TOPIC_EXCHANGE, pattern, hidden, wants_retained)

    async def to_exchange(self, request: Request) -> Response:
        options = QueryOptions(request, ("key", "vhost"))
        exchange, key = name_in(request, "exchange"), options.text("key")
        session = await self._logins.connect(request, options.text("vhost"))
        return await self._open(session, exchange, None if key is None else text_bytes(key), (), False)

    async def _open(
        self, session: Session, exchange: str, pattern: bytes | None, hidden: tuple[bytes, ...], wants_retained: bool
    ) -> Response:
        try:
            self._limits.check_running()
            if pattern is None and session.inspect_exchange(exchange).type is ExchangeType.DIRECT:
                raise invalid(f"{shown(exchange)} is a direct exchange, so `key` must say what to listen for")
            pattern = b"#" if pattern is None else pattern
            if len(pattern) > MAX_PATTERN:
                raise invalid(f"the pattern is longer than the limit of {MAX_PATTERN} bytes")
            session.check_subscribe(exchange, pattern)
            stream = _LiveEvents(self._limits, session, self._encoder, hidden)
            if wants_retained and not session.has_retained_at_hand([pattern]):
                await session.load_retained([pattern])
            session.subscribe_live(exchange, pattern, stream.hear)
            if wants_retained:
                stream.begin_with(session.search_retained([pattern], stream.shows, is_subscriber=False))
        except BaseException:
            session.close()
            raise
        return stream


def _retained_event(room: OutputRoom, message: Message) -> bytes | Sliced:
    delivery = delivery_of(message)
    delivery.retained = True
    return encode(room, b"data: ", delivery, message.body, b"\n\n")


class _Encoder:
    """Encodes a small message once for all who hear it."""

    def __init__(self) -> None:
        self._message: Message | None = None
        self._event = b""

    def encode(self, room: OutputRoom, message: Message) -> bytes | Sliced:
        if message is self._message:
            return self._event
        encoded = encode(room, b"data: ", delivery_of(message), message.body, b"\n\n")
        if isinstance(encoded, bytes):
            self._event, self._message = encoded, message
        return encoded

    def forget(self) -> None:
        self._message, self._event = None, b""


class _LiveEvents(EventResponse):
    """The events of a live subscription. What a slow reader has no room for is dropped."""

    def __init__(self, limits: RequestLimits, session: Session, encoder: _Encoder, hidden: tuple[bytes, ...]) -> None:
        super().__init__(limits, session)
        self._encoder = encoder
        self._hidden = hidden
        self._search: RetainedSearch | None = None  # all its values go ahead of the live messages
        self._early = Outbox(limits.connections.output)  # live messages that wait for the retained ones
        self._outboxes.append(self._early)
        self._dropped = 0

    def shows(self, key: bytes) -> bool:
        return not key.startswith(self._hidden)

    def begin_with(self, search: RetainedSearch) -> None:
        self._search = search
        if not self._connections.output.is_tight():
            self._take_retained(search)

    def hear(self, message: Message) -> bool:
        if not self.shows(message.key):
            return False
        room, waiting = self._connections.output, self._outbox.size + self._early.size
        is_behind = self._is_writing or self._search is not None
        # Once dropping, go on until the reader has been told, so that the notice stands where the gap is.
        if self._dropped or (is_behind and waiting > room.backlog_limit()) or room.refuses(message.body):
            self._dropped += 1
            self._limits.broker.drops.count("slow subscriber", "an HTTP subscriber")
        else:
            (self._outbox if self._search is None else self._early).add(self._encoder.encode(room, message))
        self._wake.set()
        return True

    def _take_retained(self, search: RetainedSearch) -> None:
        for message in search.take():
            self._outbox.add(_retained_event(self._connections.output, message))

    async def _load(self) -> None:
        search = self._search
        if search is not None and not search.is_done and not self._outbox.items:
            if self._connections.output.must_wait_for(_PART_BYTES, self._wake.set):
                return
            await search.load()
            self._take_retained(search)

    def _ended(self) -> None:
        self._encoder.forget()
        if self._search is not None:
            self._search.close()
        if unsent := len((self._outbox if self._search is None else self._early).items):
            self._limits.broker.drops.count("subscriber left", number=unsent)
        self._early.clear()

    def _chunks(self) -> Iterator[bytes]:
        if self._session.is_closed:
            return
        yield from self._pieces()
        if self._search is not None:
            if not self._search.is_done and not self._limits.is_stopping:
                if self._wake.set not in self._connections.output.waiting:
                    self._wake.set()
                return
            self._search.close()
            self._search, self._outbox, self._early = None, self._early, self._outbox
        if self._session.is_closed:
            return
        if self._dropped:
            self._outbox.add(event({"count": self._dropped}, b"dropped"))
        self._dropped = 0
        self._encoder.forget()
        yield from self._pieces()
