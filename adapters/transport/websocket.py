"""STOMP and MQTT over a WebSocket. The HTTP server does the handshake, and then hands over the connection."""

from collections.abc import Callable
from functools import partial
from typing import Final

from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import Connections
from adapters.transport.outbox import Sliced, is_utf8
from adapters.transport.tcp import Accept, TcpTransport
from adapters.transport.websocket_ping import PingingConnection

# The ASGI extension whose "take" gives the application the transport of an accepted WebSocket, or None if it is gone.
HANDOVER: Final = "crossdock.handover"

_STOMP: Final = ("v12.stomp", "v11.stomp", "v10.stomp", "stomp")
_MQTT: Final = ("mqtt", "mqttv3.1")
_DATA: Final = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)
# Only one fragment is ever gathered here. A message of many is bounded by its own protocol, as over TCP.
_FRAGMENT_BEFORE_LOGIN: Final = 256 << 10
_FRAGMENT_BEYOND_BODY: Final = 1 << 20


class WebSocketApp:
    """The ASGI application for /ws."""

    def __init__(self, connections: Connections, vhost: str, stomp: Accept, mqtt: Accept) -> None:
        self._connections = connections
        self._vhost = vhost
        self._accepts = dict.fromkeys(_STOMP, stomp) | dict.fromkeys(_MQTT, mqtt)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        offered = scope["subprotocols"]
        chosen = next((name for name in offered or _STOMP if name in self._accepts), None)
        if chosen is None:
            refusal = PlainTextResponse(f"ask for one of the subprotocols {', '.join(self._accepts)}\n", 400)
            await refusal(scope, receive, send)
            return
        await send({"type": "websocket.accept", "subprotocol": chosen if offered else None})
        transport = scope["extensions"][HANDOVER]["take"]()
        if transport is not None:
            accept = partial(self._accepts[chosen], vhost=self._vhost)
            websocket = _WebSocketTransport(self._connections, accept, prefers_text=chosen in _STOMP)
            transport.set_protocol(websocket)
            websocket.connection_made(transport)


class _WebSocketTransport(TcpTransport):
    _connection: PingingConnection

    def __init__(self, connections: Connections, accept: Callable[[Connection], Handler], prefers_text: bool) -> None:
        super().__init__(connections, accept)
        self._prefers_text = prefers_text
        self._frames = Protocol(Side.SERVER, max_size=(None, _FRAGMENT_BEFORE_LOGIN))
        self._owed_pong = b""

    def allow_messages(self) -> None:
        self._frames.max_fragment_size = self._connections.broker.limits.message_size + _FRAGMENT_BEYOND_BODY

    def ping(self) -> None:
        if self._frames.state is State.OPEN and not self._connection.is_congested:
            self._frames.send_ping(b"")
            super().write_all(self._frames.data_to_send())

    def write_all(self, parts: list[bytes]) -> None:
        frames = self._frames
        if frames.state is not State.OPEN:
            return
        for part in parts:
            if self._prefers_text and is_utf8(part):
                frames.send_text(part)
            else:
                frames.send_binary(part)
        super().write_all(frames.data_to_send())

    def write_slice(self, data: bytes, message: Sliced, is_first: bool) -> None:
        """The slices of a message are its fragments."""
        frames = self._frames
        if frames.state is not State.OPEN:
            return
        if not is_first:
            frames.send_continuation(data, message.is_done)
        elif self._prefers_text and message.is_text():
            frames.send_text(data, message.is_done)
        else:
            frames.send_binary(data, message.is_done)
        super().write_all(frames.data_to_send())

    def resume_writing(self) -> None:
        super().resume_writing()
        pong, self._owed_pong = self._owed_pong, b""
        if pong and self._frames.state is State.OPEN:
            super().write_all([pong])

    def close(self) -> None:
        frames = self._frames
        if frames.state is State.OPEN:
            frames.send_close(CloseCode.GOING_AWAY if self._connections.is_closing else CloseCode.NORMAL_CLOSURE)
            super().write_all(frames.data_to_send())
        super().close()

    def _make_connection(self, address: str) -> Connection:
        return PingingConnection(self._connections, self, address)

    def _take(self, data: bytes) -> None:
        frames, connection = self._frames, self._connection
        if frames.state is not State.OPEN:
            return
        frames.receive_data(data)
        answers = frames.data_to_send()
        is_open = frames.state is State.OPEN
        if answers and is_open and connection.is_congested:
            self._owed_pong = answers[-1]  # one answers all, so a peer that pings and never reads costs nothing
        elif answers:
            super().write_all(answers)
        parts = []
        for event in frames.events_received():
            if isinstance(event, Frame) and event.opcode in _DATA:
                parts.append(event.data)
                event.data = b""  # the parser keeps its last frame
        connection.unframed = len(frames.reader.buffer)
        connection.received(b"".join(parts))
        if frames.parser_exc is not None:
            connection.close(f"broken WebSocket frame: {frames.parser_exc}")
        elif not is_open:
            connection.input_ended()
