"""Runs an ASGI app on uvicorn, in the site's own event loop. All that reaches into uvicorn is here."""

import asyncio
import logging
import socket
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import Any, Final, cast

import httptools
import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from adapters.http.errors import Failure, invalid
from adapters.link.waiting import is_set_within
from adapters.transport.connections import CloseReason, Connections
from adapters.transport.outbox import Outbox
from adapters.transport.stalls import limit_unsent, unlimit_unsent, unreceived
from adapters.transport.tls import CERTIFICATE_NAME, TlsAcceptor, peer_address
from adapters.transport.websocket import HANDOVER

log = logging.getLogger("crossdock.clients")

OUTBOXES: Final = "crossdock.outboxes"  # in a request's scope, what its response has yet to send
HEAD_BYTES: Final = 64 << 10
HEAD_SECONDS: Final = 10.0
BODY_PAUSE_SECONDS: Final = 15.0
BODY_BYTES_PER_SECOND: Final = 100
IDLE_SECONDS: Final = 75  # longer than proxies keep a connection, so that they close it and not we
UNREAD_SECONDS: Final = 60.0
_LINGER_SECONDS: Final = 2.0
_CHECK_SECONDS: Final = 1.0
_GOODBYE_SECONDS: Final = 0.7  # before uvicorn cancels what still runs
_SHUTDOWN_SECONDS: Final = 1
_ASGI_MESSAGE_BYTES: Final = 2 << 20  # for WebSockets that are not handed over
_JOINED_BYTES: Final = 64 << 10
_PLAIN_HEADERS: Final = [b"content-length", b"content-type"]
_NEVER: Final = float("inf")


class _Reading(Enum):
    NOTHING = "nothing"
    HEAD = "head"
    BODY = "body"
    UPGRADE = "upgrade"  # a head that offers another protocol
    REFUSED = "refused"


class _Flow(FlowControl):
    """Reads no more while pipelined requests wait. uvicorn would read on after each answer, and queue without end."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _Config(uvicorn.Config):
    site_connections: Connections | None = None  # a standby has none


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 connection, with the limits of time and size that it lacks."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        limit_unsent(transport)
        self._site_connections = cast(_Config, self.config).site_connections
        self._counted = 0  # in the site's room for output
        self.flow = _Flow(transport, self.pipeline)
        self.timeout_keep_alive = IDLE_SECONDS
        self._reading = _Reading.NOTHING
        self._running: RequestResponseCycle | None = None
        self._closes_after_body = False
        self._framing_bytes = 0  # read since the parser last gave us anything of use
        self._unsent, self._stalled_seconds = 0, 0.0
        self._expires = self.loop.time() + HEAD_SECONDS
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unset_keepalive_if_required()
        self._abandon_request()
        self._count_unsent(0)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data and self._reading is not _Reading.REFUSED:
            data = self._parse(data)

    def pause_writing(self) -> None:
        self._count_unsent(self.transport.get_write_buffer_size())
        super().pause_writing()

    def resume_writing(self) -> None:
        self._unsent, self._stalled_seconds = 0, 0.0
        self._count_unsent(0)
        super().resume_writing()

    def stalled_output(self) -> int:
        connections = self._site_connections
        if connections is None or self._stalled_seconds < connections.stall_seconds:
            return 0
        return self._counted + sum([outbox.size for outbox in self._outboxes()])

    def cut_off(self) -> None:
        if self._site_connections is not None:
            address = peer_address(self.transport)
            self._site_connections.count_stalled(address)
            log.warning("closed the connection from %s: %s", address, CloseReason.STALLED.value)
        for outbox in self._outboxes():
            outbox.clear()
        self._count_unsent(0)
        self.transport.abort()

    def shutdown(self) -> None:
        self._timer.cancel()
        if self.flow.write_paused or self._reading is _Reading.BODY:
            self.transport.abort()
        else:
            super().shutdown()
            self._timer = self.loop.call_later(_GOODBYE_SECONDS, self.transport.abort)

    # The parser's calls

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._reading, self._expires = _Reading.HEAD, self.loop.time() + HEAD_SECONDS

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._reading is _Reading.HEAD:  # a trailer must not pass for a header
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers]) > HEAD_BYTES:
            raise _head_too_large()
        if self.parser.should_upgrade():
            self._reading = _Reading.UPGRADE
            if self._should_upgrade():
                super().on_headers_complete()
            return
        super().on_headers_complete()
        self._reading, self._expires, self._framing_bytes = _Reading.BODY, self.loop.time() + BODY_PAUSE_SECONDS, 0
        # Closing on a client that still sends would reset the connection, and it would never see our early refusal.
        self._closes_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if not self.cycle.response_complete:
            earned = self._expires + len(body) / BODY_BYTES_PER_SECOND
            self._expires = min(earned, self.loop.time() + BODY_PAUSE_SECONDS)
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if self._reading is _Reading.UPGRADE:
            return
        super().on_message_complete()
        self._reading = _Reading.NOTHING
        self._expires = self.loop.time() + IDLE_SECONDS if self.cycle.response_complete else _NEVER
        if self._closes_after_body:
            self.cycle.keep_alive = False
            if self.cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        if self._reading is not _Reading.NOTHING or self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # `_check` ends an idle connection, so uvicorn need set no timer for it
            self._expires = self.loop.time() + IDLE_SECONDS
            self.flow.resume_reading()
        if self.cycle.response_complete:  # or an idle connection would keep its last request's body
            self.cycle.body = bytearray()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        self._framing_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._upgrade(data[cast(int, upgrade.args[0]) :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, Failure) else invalid(f"this is not valid HTTP: {cause or error}"))
        else:
            if self._framing_bytes > HEAD_BYTES:
                self._refuse(_head_too_large())
        return b""

    def _upgrade(self, rest: bytes) -> bytes:
        method = self.parser.get_method()
        if method == b"CONNECT" or (self._should_upgrade() and self._is_answering()):
            self._refuse(invalid("this connection cannot change its protocol"))
            return b""
        if self._should_upgrade():
            self._timer.cancel()
            self._count_unsent(0)
            unlimit_unsent(self.transport)
            self.handle_websocket_upgrade()
            return b""
        # Java's client and `curl --http2` offer h2c. The parser then skips the body, and we would publish an empty
        # message, so the request is parsed again without the offer.
        head = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        head += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([*head, b"", rest])

    def _check(self) -> None:
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
        now, before = self.loop.time(), self._unsent
        self._unsent = unreceived(self.transport) if self.transport.get_write_buffer_size() else 0
        self._stalled_seconds = self._stalled_seconds + _CHECK_SECONDS if 0 < self._unsent == before else 0.0
        if self._stalled_seconds > UNREAD_SECONDS:
            self.transport.abort()
        elif self.flow.read_paused and self._reading is not _Reading.REFUSED:
            self._expires = max(self._expires, now + HEAD_SECONDS)  # silence proves nothing while we do not read
        elif now > self._expires:
            if self._reading in (_Reading.HEAD, _Reading.BODY):
                self._refuse(Failure(408, "timeout", f"the request's {self._reading.value} did not arrive in time"))
            else:
                self.transport.close()

    def _refuse(self, failure: Failure) -> None:
        """Answer if no other answer is in the way. Then close, once the client has had time to read it."""
        if self.transport.is_closing():
            return
        is_this_request = self._reading is _Reading.BODY and self._running is self.cycle
        if not (self.cycle.response_started if is_this_request else self._is_answering()):
            response = failure.response({"connection": "close"})
            headers = [b"%b: %b\r\n" % header for header in response.raw_headers]
            self.transport.write(b"".join([STATUS_LINE[failure.status], *headers, b"\r\n", response.body]))
        self._abandon_request()
        self._reading, self._expires = _Reading.REFUSED, self.loop.time() + _LINGER_SECONDS
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _outboxes(self) -> Sequence[Outbox]:
        return cast(Sequence[Outbox], () if self._running is None else self._running.scope.get(OUTBOXES, ()))

    def _count_unsent(self, size: int) -> None:
        connections = self._site_connections
        if connections is not None and size != self._counted:
            connections.output.give_back(self._counted - size)
            connections.set_full(self, size > 0)
            self._counted = size

    def _is_answering(self) -> bool:
        return self._running is not None and not self._running.response_complete

    def _abandon_request(self) -> None:
        """uvicorn tells only the last request that it parsed, which after pipelining is not the one that runs."""
        self.pipeline.clear()
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()


def send_at_once(send: Send, response: Response) -> bool:
    """Sends a short, plain answer in one write, where ASGI takes two, and so two packets. False leaves it to ASGI.

    So it does where a middleware has wrapped `send` to add headers, or the connection is congested or about to close.
    """
    cycle = getattr(send, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle) or type(response) is not Response or cycle.scope["method"] == "HEAD":
        return False
    if len(response.body) > _JOINED_BYTES or [name for name, _ in response.raw_headers] != _PLAIN_HEADERS:
        return False
    if not cycle.keep_alive or cycle.disconnected or cycle.response_started or cycle.flow.write_paused:
        return False
    headers = [b"%b: %b\r\n" % header for header in (*cycle.default_headers, *response.raw_headers)]
    cycle.transport.write(b"".join([STATUS_LINE[response.status_code], *headers, b"\r\n", response.body]))
    cycle.response_started = cycle.response_complete = True
    cycle.waiting_for_100_continue = False
    cycle.message_event.set()
    cycle.on_response()
    return True


def _head_too_large() -> Failure:
    return Failure(431, "too_large", f"the URL and headers are larger than the limit of {HEAD_BYTES} bytes")


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.told_to_stop = asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn would wake ten times a second to see if it should stop. Once is enough to renew the Date header."""
        while not self.told_to_stop.is_set():
            await self.on_tick(0)
            await is_set_within(self.told_to_stop, 1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The site owns the signals."""
        yield


class _HandedOver(asyncio.Transport):
    def close(self) -> None:
        """uvicorn closes the transport when the application returns."""


class _WebSocket(WebSocketsSansIOProtocol):
    """Lets the application take the transport, since ASGI costs a task switch for each message and hides congestion."""

    def data_received(self, data: bytes) -> None:
        if self.handshake_initiated and not self.handshake_complete:
            # RFC 6455 forbids this. uvicorn would lose the bytes at the handover, or fail on a broken frame.
            self.transport.close()
        else:
            super().data_received(data)

    async def run_asgi(self) -> None:
        self.scope["extensions"][HANDOVER] = {"take": self._hand_over}
        await super().run_asgi()

    def _hand_over(self) -> asyncio.Transport | None:
        self.handshake_complete = True
        if self.transport.is_closing():
            return None
        self.connections.discard(self)
        transport, self.transport = self.transport, _HandedOver()
        return transport


class _SecureConnection(HttpConnection):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"certificate": transport.get_extra_info(CERTIFICATE_NAME)}  # each request's `state`


def _behind(tls: TlsAcceptor) -> type[asyncio.Protocol]:
    """uvicorn asks for a class, and only calls it."""

    def make(**arguments: Any) -> asyncio.BaseProtocol:
        return tls.admit(partial(_SecureConnection, **arguments))

    return cast(type[asyncio.Protocol], make)


class HttpServer:
    def __init__(self, app: ASGIApp, tls: TlsAcceptor | None = None, connections: Connections | None = None) -> None:
        config = _Config(
            app,
            http=HttpConnection if tls is None else _behind(tls),
            ws=_WebSocket,
            ws_max_size=_ASGI_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=None,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        config.site_connections = connections
        self._server = _Uvicorn(config)
        self._serving: asyncio.Task[None] | None = None

    async def start(self, listening: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listening]))
        while not self._server.started and not self._serving.done():
            await asyncio.sleep(0.002)
        if self._serving.done():
            self._serving.result()

    def stop_accepting(self) -> None:
        for server in self._server.servers if self._server.started else ():
            server.close()

    async def close(self) -> None:
        self._server.should_exit = True
        self._server.told_to_stop.set()
        if self._serving is not None:
            await self._serving
