"""One client's connection: its handshake, from the protocol header to `connection.open`, and its channels' frames."""

import logging
import re
import struct
from collections.abc import Callable
from typing import Any, Final

from msgspec.structs import replace

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError, Code, as_amqp_error, malformed
from adapters.amqp.frames import BODY, END_BYTE, HEADER, METHOD, PROTOCOL_HEADER, START_BYTES
from adapters.amqp.methods import Method, decode_arguments, encode_method, label, method_of
from adapters.amqp.server.channel import Channel
from adapters.amqp.server.context import ConnectionContext, has_capability
from adapters.amqp.tables import decode_table, utf8
from adapters.transport.connection import Connection
from adapters.transport.connections import CloseReason
from adapters.transport.handshake import plain_credentials, product_version
from broker.api import Broker, Session
from broker.model.errors import Refused
from broker.model.identity import Credentials, Identity

_HEARTBEAT_SECONDS: Final = 60
_CAPABILITIES: Final = (
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
)
log = logging.getLogger("crossdock.clients")

_GOODBYE_SECONDS: Final = 3.0
_PUBLISH: Final = Method.BASIC_PUBLISH.to_bytes(4)
_ACK: Final = Method.BASIC_ACK.to_bytes(4)
_ACK_FIELDS: Final = struct.Struct(">IQB")
_CLOSE_OK: Final = encode_method(0, Method.CONNECTION_CLOSE_OK)
# connection.close or close-ok. They are searched for, since after an error the frames around them may be broken.
_GOODBYE: Final = re.compile(rb"\x01\0\0\0\0..\0\x0a\0([\x32\x33])", re.DOTALL)


class Handshake:
    def __init__(
        self, broker: Broker, connection: Connection, vhost: str, fail: Callable[[AmqpError, int], None]
    ) -> None:
        self.client_properties: dict[str, Any] = {}
        self.channel_max = frames.MAX_CHANNELS
        self.frame_max = frames.MAX_FRAME
        self._broker = broker
        self._connection = connection
        self._vhost = vhost
        self._fail = fail
        self._expected = Method.CONNECTION_START_OK
        self._identity = Identity("", ())
        self._login = Credentials()  # without its secret
        self._heartbeat = 0

    def start(self) -> None:
        properties = {
            "product": "crossdock",
            "version": product_version(),
            "platform": "Python",
            "cluster_name": self._broker.site,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        mechanisms = b"PLAIN AMQPLAIN" if self._connection.certificate is None else b"PLAIN AMQPLAIN EXTERNAL"
        self._connection.send(encode_method(0, Method.CONNECTION_START, 0, 9, properties, mechanisms, b"en_US"))

    def step(self, method: Method, arguments: list[Any]) -> ConnectionContext | None:
        """Takes the next method of the handshake. Returns the context once the connection is open."""
        if method is not self._expected:
            raise AmqpError(Code.COMMAND_INVALID, f"expected {label(self._expected)}, not {label(method)}")
        if method is Method.CONNECTION_START_OK:
            self.client_properties = arguments[0]
            self._connection.hold(self._log_in(_login(arguments[1], arguments[2], self._connection)))
        elif method is Method.CONNECTION_TUNE_OK:
            self._tune(*arguments)
        else:
            return self._open(arguments[0] or self._vhost)
        return None

    async def renew(self, session: Session, secret: bytes) -> None:
        try:
            who = await self._broker.identify(replace(self._login, password=secret))
            if not session.is_closed:
                session.renew(who)
                self._connection.send(encode_method(0, Method.CONNECTION_UPDATE_SECRET_OK))
        except Refused as error:
            refusal = AmqpError(Code.NOT_ALLOWED, f"the new secret was refused: {error.text}")
            self._fail(refusal, Method.CONNECTION_UPDATE_SECRET)

    async def _log_in(self, login: Credentials) -> None:
        self._login = replace(login, password=b"")
        try:
            self._identity = await self._broker.identify(login)
        except Refused as error:
            if has_capability(self.client_properties, "authentication_failure_close"):
                self._fail(AmqpError(Code.ACCESS_REFUSED, f"Login was refused: {error.text}"), 0)
            else:
                self._connection.close()
            return
        self._expected = Method.CONNECTION_TUNE_OK
        self._connection.send(
            encode_method(0, Method.CONNECTION_TUNE, self.channel_max, self.frame_max, _HEARTBEAT_SECONDS)
        )

    def _tune(self, channel_max: int, frame_max: int, heartbeat: int) -> None:
        if channel_max > self.channel_max:
            text = f"negotiated channel_max = {channel_max} is higher than the maximum of {self.channel_max}"
            raise AmqpError(Code.NOT_ALLOWED, text)
        if frame_max and not frames.MIN_FRAME <= frame_max <= self.frame_max:
            text = f"negotiated frame_max = {frame_max} is not between {frames.MIN_FRAME} and {self.frame_max}"
            raise AmqpError(Code.NOT_ALLOWED, text)
        self.channel_max, self.frame_max = channel_max or self.channel_max, frame_max or self.frame_max
        self._expected, self._heartbeat = Method.CONNECTION_OPEN, heartbeat

    def _open(self, vhost: str) -> ConnectionContext:
        try:
            session = self._broker.connect(self._identity, vhost)
        except Refused as error:
            raise AmqpError(Code.NOT_ALLOWED, error.text) from None
        name = self.client_properties.get("connection_name")
        self._connection.serve(session, "amqp", name if isinstance(name, str) else "", self.client_properties)
        # Clients that beat only once an interval have a little slack, as they do with RabbitMQ.
        self._connection.established(self._heartbeat / 2, self._heartbeat * 2.5)
        self._connection.send(encode_method(0, Method.CONNECTION_OPEN_OK, b""))
        return ConnectionContext(self._broker, self._connection, session, self.frame_max, self.client_properties)


def _login(mechanism: bytes, response: bytes, connection: Connection) -> Credentials:
    address, certificate = connection.address, connection.certificate
    if mechanism == b"EXTERNAL" and certificate is not None:
        return Credentials(None, b"", address, certificate)
    if mechanism == b"PLAIN":
        if (login := plain_credentials(response, connection)) is not None:
            return login
    elif mechanism == b"AMQPLAIN":
        table = decode_table(response)
        user, password = table.get("LOGIN"), table.get("PASSWORD")
        if isinstance(user, str) and isinstance(password, str | bytes):
            return Credentials(user, password.encode() if isinstance(password, str) else password, address, certificate)
    else:
        raise AmqpError(
            Code.COMMAND_INVALID, f"unknown authentication mechanism {mechanism.decode(errors='replace')!r}"
        )
    raise AmqpError(Code.SYNTAX_ERROR, f"the {mechanism.decode()} response lacks a user name or a password")


class AmqpConnection:
    """The AMQP 0-9-1 side of one client's connection."""

    def __init__(self, broker: Broker, connection: Connection, vhost: str) -> None:
        self._connection = connection
        self._handshake = Handshake(broker, connection, vhost, self._fail)
        self._client: ConnectionContext | None = None
        self._channels: dict[int, Channel] = {}
        self._has_header = False
        self._is_closing = self._is_blocked = False

    def parse(self, data: bytes) -> int:
        if self._is_closing:
            self._await_goodbye(data)
            return len(data)
        if self._has_header:
            return self._parse_frames(data, 0)
        if not PROTOCOL_HEADER.startswith(data[: len(PROTOCOL_HEADER)]):
            self._connection.send(PROTOCOL_HEADER)
            self._connection.close(f"it began with {data[:8]!r}, which is not the header of AMQP 0-9-1")
        elif len(data) >= len(PROTOCOL_HEADER):
            self._has_header = True
            self._handshake.start()
            return self._parse_frames(data, len(PROTOCOL_HEADER))
        return 0

    def congested(self, on: bool) -> None:
        for channel in self._channels.values():
            channel.consuming.set_paused(on)

    def blocked(self, reason: str) -> None:
        if has_capability(self._handshake.client_properties, "connection.blocked") and not self._is_closing:
            if reason:
                self._connection.send(encode_method(0, Method.CONNECTION_BLOCKED, utf8(reason)))
            elif self._is_blocked:  # it is not told of a short wait
                self._connection.send(encode_method(0, Method.CONNECTION_UNBLOCKED))
            self._is_blocked = bool(reason)

    def beat(self) -> None:
        self._connection.send(frames.HEARTBEAT_FRAME)

    def expelled(self, reason: CloseReason) -> None:
        if self._client is not None and not self._is_closing and reason is not CloseReason.SILENT:
            self._send_close(AmqpError(Code.CONNECTION_FORCED, self._connection.farewell), 0)
        self.closed()

    def closed(self) -> None:
        self._is_closing = True
        while self._channels:
            self._channels.popitem()[1].release()
        if self._client is not None:
            self._client.session.close()

    def _parse_frames(self, data: bytes, at: int) -> int:
        """The frames of a publish or an ack take the short way here; all else goes through `_frame`."""
        connection, channels, length, frame_max = self._connection, self._channels, len(data), self._handshake.frame_max
        channel: Channel | None = None
        current = -1
        touched: dict[Channel, None] = {}
        while length - at >= START_BYTES and not connection.is_held and not self._is_closing:
            # Compiled, this is several times faster than a call to `struct`.
            kind, number = data[at], data[at + 1] << 8 | data[at + 2]
            size = data[at + 3] << 24 | data[at + 4] << 16 | data[at + 5] << 8 | data[at + 6]
            start = at + START_BYTES
            end = start + size
            if end >= length or size > frame_max or data[end] != END_BYTE:
                self._await_frame(data, at)
                break
            if number != current:
                channel, current = channels.get(number), number
                if channel is not None:
                    touched[channel] = None
            try:
                if channel is not None and channel.context.is_open:
                    publishing = channel.publishing
                    if kind == publishing.awaited:
                        if kind == BODY:
                            publishing.take_body(data[start:end])
                            at = end + 1
                            continue
                        if kind == HEADER:
                            publishing.take_header(data, start, end)
                            at = end + 1
                            continue
                    elif kind == METHOD and not publishing.awaited and not publishing.is_commit_postponed:
                        if data.startswith(_PUBLISH, start):
                            publishing.begin(data[start:end])
                            at = end + 1
                            continue
                        if size == _ACK_FIELDS.size and data.startswith(_ACK, start):
                            _, tag, bits = _ACK_FIELDS.unpack_from(data, start)
                            channel.unacked.ack(tag, bits & 1 == 1)
                            at = end + 1
                            continue
                if not self._frame(kind, number, data[start:end]):
                    break
                current, frame_max = -1, self._handshake.frame_max
            except (AmqpError, Refused) as error:
                self._refuse(error, channel, kind, data[start:end])
            at = end + 1
        for channel in touched:
            channel.end_read()
        if self._is_closing:
            self._await_goodbye(data[at:])
            return length
        return at

    def _await_frame(self, data: bytes, at: int) -> None:
        try:
            self._connection.wanted = frames.frame_end(data, at, self._handshake.frame_max) - at
        except AmqpError as error:
            self._fail(error, 0)

    def _frame(self, kind: int, number: int, payload: bytes) -> bool:
        """False if the frame must wait, and be offered again."""
        if kind == frames.HEARTBEAT and not number:
            return True
        if kind == frames.HEARTBEAT:
            raise AmqpError(Code.UNEXPECTED_FRAME, f"a heartbeat on channel {number}")
        if kind not in (METHOD, HEADER, BODY):
            raise malformed(f"unknown frame type {kind}")
        channel = self._channels.get(number)
        if channel is not None and not channel.context.is_open:
            if kind == METHOD:
                self._closing_channel_method(number, method_of(payload))
            return True
        if channel is None and number:
            self._open_channel(number, method_of(payload) if kind == METHOD else None)
            return True
        if kind != METHOD or (channel is not None and channel.publishing.awaited):
            names = {METHOD: "a method", HEADER: "a content header", BODY: "a content body"}
            expected = names[(channel.publishing.awaited if channel else 0) or METHOD]
            raise AmqpError(Code.UNEXPECTED_FRAME, f"expected {expected} on channel {number}, not {names[kind]}")
        method = method_of(payload)
        if channel is None:
            return self._connection_method(method, payload)
        if channel.must_wait(method) and self._connection.wait_for_postponed():
            return False
        if method is Method.CHANNEL_CLOSE:
            self._channels.pop(number).release()
            self._connection.send(encode_method(number, Method.CHANNEL_CLOSE_OK))
        elif method is Method.CHANNEL_OPEN:
            raise AmqpError(Code.CHANNEL_ERROR, "second 'channel.open' seen")
        else:
            channel.handle(method, payload)
        return True

    def _connection_method(self, method: Method, payload: bytes) -> bool:
        arguments = decode_arguments(method, payload)
        if method is Method.CONNECTION_CLOSE:
            if self._connection.wait_for_postponed():
                return False
            self.closed()
            self._connection.send(_CLOSE_OK)
            self._connection.close()
        elif self._client is None:
            self._client = self._handshake.step(method, arguments)
        elif method is Method.CONNECTION_UPDATE_SECRET:
            self._connection.hold(self._handshake.renew(self._client.session, arguments[0]))
        elif method not in (Method.CONNECTION_BLOCKED, Method.CONNECTION_UNBLOCKED):
            raise AmqpError(Code.CHANNEL_ERROR, f"unexpected method {label(method)} on channel 0")
        return True

    def _open_channel(self, number: int, method: Method | None) -> None:
        if self._client is None:
            raise AmqpError(Code.CHANNEL_ERROR, f"a frame on channel {number} before the connection is open")
        if number > self._handshake.channel_max:
            text = f"channel {number} is beyond the negotiated channel_max of {self._handshake.channel_max}"
            raise AmqpError(Code.NOT_ALLOWED, text)
        if method is Method.CHANNEL_OPEN:
            self._channels[number] = Channel(self._client, number, self._fail)
            self._connection.send(encode_method(number, Method.CHANNEL_OPEN_OK, b""))
        elif method is not Method.CHANNEL_CLOSE_OK:
            raise AmqpError(Code.CHANNEL_ERROR, "expected 'channel.open'")

    def _closing_channel_method(self, number: int, method: Method) -> None:
        if method is Method.CHANNEL_CLOSE_OK:
            del self._channels[number]
        elif method is Method.CHANNEL_CLOSE:
            # The two closes crossed. Some clients now answer ours and some do not, so the number is free either way.
            del self._channels[number]
            self._connection.send(encode_method(number, Method.CHANNEL_CLOSE_OK))

    def _refuse(self, error: AmqpError | Refused, channel: Channel | None, kind: int, payload: bytes) -> None:
        method = int.from_bytes(payload[:4]) if kind == METHOD else Method.BASIC_PUBLISH if channel else 0
        if channel is not None and channel.context.is_open:
            channel.context.fail(error, method)
        else:
            self._fail(as_amqp_error(error), method)

    def _fail(self, error: AmqpError, method: int) -> None:
        """The socket stays open for the answer: closing it on unread input could reset it, and lose the error."""
        if self._is_closing:
            return
        if error.code is not Code.ACCESS_REFUSED:  # a refused login is logged where it is checked
            log.warning("closed the connection from %s: %s", self._connection.address, error)
        self.closed()
        self._send_close(error, method)
        self._connection.set_deadline(_GOODBYE_SECONDS)

    def _send_close(self, error: AmqpError, method: int) -> None:
        self._connection.send(encode_method(0, Method.CONNECTION_CLOSE, error.code, utf8(str(error)), method))

    def _await_goodbye(self, data: bytes) -> None:
        if found := _GOODBYE.search(data):
            if found[1] == b"\x32":
                self._connection.send(_CLOSE_OK)
            self._connection.close()
