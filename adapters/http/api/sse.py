"""A response of Server-Sent Events: its keep-alives, and its end with the client, the login or the site."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from typing import Final

from fastapi import Response
from msgspec import json
from starlette.types import Receive, Scope, Send

from adapters.http.server.limits import RequestLimits
from adapters.link.specs import join_address
from adapters.transport.connections import CloseReason
from broker.api import Peer, Session

KEEP_ALIVE_SECONDS: Final = 10.0
BYTES_PER_WRITE: Final = 256 << 10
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
        self._opening = b""  # fields that go out with the headers
        self._is_finished = False  # what is due is the last
        self._spoke, self._spoke_at = True, 0.0
        self._owes_keep_alive = False
        session.login.on_expiry = self._wake.set

    def _chunks(self) -> Iterator[bytes]:
        """What is due. Each is asked for once the client has room for it."""
        raise NotImplementedError

    def _ended(self) -> None:
        """The response is over, however it ended."""

    def _pieces(self, due: bytes) -> Iterator[bytes]:
        """The transport would take any amount at once, out of sight of any limit."""
        due = due or (b": keep-alive\n\n" if self._owes_keep_alive else b"")
        for start in range(0, len(due), BYTES_PER_WRITE):
            self._spoke, self._owes_keep_alive = True, False
            yield due[start : start + BYTES_PER_WRITE]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connections.all.add(self)
        login = self._session.login
        login.introduce(Peer("http", address_of(scope), scope["scheme"] == "https"))
        try:
            with closing(self._session), self._limits.watch(receive, self._wake) as has_left:
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await _write(send, b"retry: 1000\n%b\n" % self._opening)
                while not has_left():
                    self._wake.clear()
                    is_last = self._limits.is_stopping or self._is_finished
                    if login.has_expired:
                        error = event({"error": login.ending, "code": "login"}, b"error")
                        await send({"type": "http.response.body", "body": error})
                        return
                    for number, chunk in enumerate(self._chunks()):
                        if number:  # there may be very many, and others need their turn
                            await asyncio.sleep(0)
                            if has_left():
                                return
                        await _write(send, chunk)
                    if is_last:
                        await send({"type": "http.response.body"})
                        return
                    await self._wake.wait()
        finally:
            self._connections.all.discard(self)
            self._ended()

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


async def _write(send: Send, chunk: bytes) -> None:
    await send({"type": "http.response.body", "body": chunk, "more_body": True})
