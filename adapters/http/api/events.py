"""Subscribing with Server-Sent Events. There is no queue between, so each message comes at most once."""

from collections.abc import Iterator
from typing import Final

from fastapi import Request, Response

from adapters.http.api.sse import BYTES_PER_WRITE, EventResponse, event
from adapters.http.convert import to_delivery
from adapters.http.errors import invalid, shown
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.urls import QueryOptions, name_in, topic_pattern
from adapters.transport.text import text_bytes
from broker.api import Session
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE, ExchangeType

MAX_PATTERN: Final = 4096


class Subscribing:
    """The handlers of the routes that listen to topics and exchanges."""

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
        return self._open(session, TOPIC_EXCHANGE, pattern, hidden, wants_retained)

    async def to_exchange(self, request: Request) -> Response:
        options = QueryOptions(request, ("key", "vhost"))
        exchange, key = name_in(request, "exchange"), options.text("key")
        session = await self._logins.connect(request, options.text("vhost"))
        return self._open(session, exchange, None if key is None else text_bytes(key), (), False)

    def _open(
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
            retained = session.retained(pattern) if wants_retained else []
            stream = _LiveEvents(self._limits, session, self._encoder, hidden, retained)
            session.subscribe_live(exchange, pattern, stream.hear)
        except BaseException:
            session.close()
            raise
        return stream


class _Encoder:
    """Encodes a message once for all who hear it."""

    def __init__(self) -> None:
        self._message: Message | None = None
        self._event = b""

    def encode(self, message: Message) -> bytes:
        if message is not self._message:
            self._event, self._message = event(to_delivery(message)), message
        return self._event

    def forget(self) -> None:
        self._message, self._event = None, b""


class _LiveEvents(EventResponse):
    """The events of a live subscription. It shares the limit of `Connections` on what all slow readers may cost."""

    def __init__(
        self,
        limits: RequestLimits,
        session: Session,
        encoder: _Encoder,
        hidden: tuple[bytes, ...],
        retained: list[Message],
    ) -> None:
        super().__init__(limits, session)
        self._encoder = encoder
        self._hidden = hidden
        self._retained = [message for message in reversed(retained) if not message.key.startswith(hidden)]
        self._events: list[bytes] = []
        self._waiting_bytes = self._sending_bytes = 0
        self._dropped = 0

    def hear(self, message: Message) -> bool:
        if message.key.startswith(self._hidden):
            return False
        # Once dropping, go on until the reader has been told, so that the notice stands where the gap is.
        if self._dropped or self._waiting_bytes + self._sending_bytes > self._connections.unsent_limit:
            self._dropped += 1
            self._limits.broker.drops.count("slow subscriber", "an HTTP subscriber")
        else:
            encoded = self._encoder.encode(message)
            self._events.append(encoded)
            self._waiting_bytes += len(encoded)
        self._wake.set()
        return True

    def _ended(self) -> None:
        self._encoder.forget()
        if self._events:
            self._limits.broker.drops.count("subscriber left", number=len(self._events))

    def _chunks(self) -> Iterator[bytes]:
        while self._retained and not (self._limits.is_stopping or self._session.is_closed):
            chunk = bytearray()
            while self._retained and len(chunk) < BYTES_PER_WRITE:
                delivery = to_delivery(self._retained.pop())
                delivery.retained = True
                chunk += event(delivery)
            yield bytes(chunk)
        if self._session.is_closed:
            return
        if self._dropped:
            self._events.append(event({"count": self._dropped}, b"dropped"))
        due = b"".join(self._events)
        self._events, self._dropped, self._waiting_bytes, self._sending_bytes = [], 0, 0, len(due)
        self._encoder.forget()
        for piece in self._pieces(due):
            yield piece
            self._sending_bytes = max(self._sending_bytes - len(piece), 0)
