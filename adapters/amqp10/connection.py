"""One client's connection: its handshake, from the protocol header through SASL, and then its sessions' frames."""

import logging
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.context import ConnectionContext
from adapters.amqp10.frames import PLAIN_HEADER, SASL_HEADER, START_BYTES, AmqpError, encode_error, frame
from adapters.amqp10.session import AmqpSession
from adapters.amqp10_format.convert import name_of
from adapters.amqp10_format.decode import Malformed, field, number
from adapters.amqp10_format.encode import NULL, binary, composite, encode, string, symbols, ubyte, uint, ushort
from adapters.amqp10_format.values import Symbol
from adapters.transport.connection import Connection
from adapters.transport.connections import CloseReason
from adapters.transport.handshake import plain_credentials
from broker.api import Broker
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity

MAX_CHANNEL: Final = 255
_IDLE_MS: Final = 30_000
_LEAST_IDLE_MS: Final = 500
_VHOST_PREFIX: Final = "vhost:"
_OK: Final = 0
_BAD_LOGIN: Final = 1
_TRY_LATER: Final = 4
log = logging.getLogger("crossdock.clients")

_GOODBYE_SECONDS: Final = 3.0
_CLOSE: Final = b"\0\x53\x18"  # searched for, since after an error the frames around it may be broken
_ENDINGS: Final = (frames.DETACH, frames.END, frames.CLOSE)
_CONDITIONS: Final = {
    CloseReason.SILENT: "resource-limit-exceeded",
    CloseReason.STALLED: "resource-limit-exceeded",
    CloseReason.EXPIRED: "unauthorized-access",
    CloseReason.REVOKED: "unauthorized-access",
}


class Handshake:
    def __init__(self, broker: Broker, connection: Connection, vhost: str) -> None:
        self.awaits_header = True
        self.is_in_sasl = False
        self._broker = broker
        self._connection = connection
        self._vhost = vhost
        self._who: Identity | Refused | None = None
        self._is_challenged = False
        self._has_opened = False

    def take_header(self, header: bytes) -> None:
        self.awaits_header = False
        if header == SASL_HEADER and self._who is None:
            self.is_in_sasl = True
            # Clients tend to take the first that they can use.
            offered = ["EXTERNAL"] * (self._connection.certificate is not None) + ["PLAIN", "ANONYMOUS"]
            self._connection.send(SASL_HEADER + frame(0, composite(frames.SASL_MECHANISMS, symbols(offered)), True))
            return
        self._connection.send(PLAIN_HEADER)
        if header != PLAIN_HEADER:
            self._connection.close(f"it went on with {header!r}, which is not the header of AMQP 1.0")
        elif self._who is None:
            self._connection.hold(self._log_in(Credentials(None, b"", self._connection.address)))

    def take_sasl(self, code: int, fields: list[Any]) -> None:
        if code != (frames.SASL_RESPONSE if self._is_challenged else frames.SASL_INIT):
            raise AmqpError("illegal-state", "an unexpected SASL frame")
        mechanism = "PLAIN" if self._is_challenged else field(fields, 0, Symbol, Symbol("")).name
        response = field(fields, 0, bytes, b"") if self._is_challenged else field(fields, 1, bytes)
        address, certificate = self._connection.address, self._connection.certificate
        if mechanism == "PLAIN" and response is None:
            self._is_challenged = True
            self._connection.send(frame(0, composite(frames.SASL_CHALLENGE, binary(b"")), True))
        elif mechanism == "PLAIN" and (login := plain_credentials(response, self._connection)) is not None:
            self._connection.hold(self._log_in(login))
        elif mechanism == "ANONYMOUS":
            self._connection.hold(self._log_in(Credentials(None, b"", address)))
        elif mechanism == "EXTERNAL" and certificate is not None:
            self._connection.hold(self._log_in(Credentials(None, b"", address, certificate)))
        else:
            self._send_outcome(_BAD_LOGIN)
            self._connection.close(f"it made no valid login with the SASL mechanism {mechanism[:40]!r}")

    def open(self, fields: list[Any]) -> ConnectionContext:
        container, hostname = field(fields, 0, str, ""), field(fields, 1, str, "")
        frame_max, idle_ms = number(fields, 2, frames.MAX_FRAME), number(fields, 4, 0)
        told = {name_of(name): value for name, value in field(fields, 9, dict, {}).items() if isinstance(value, str)}
        if frame_max < frames.MIN_FRAME:
            raise AmqpError("frame-size-too-small", f"max-frame-size must be at least {frames.MIN_FRAME}")
        if 0 < idle_ms < _LEAST_IDLE_MS:
            raise AmqpError("not-allowed", f"idle-time-out must be at least {_LEAST_IDLE_MS} ms")
        if not isinstance(self._who, Identity):
            raise self._who or AmqpError("illegal-state", "there was no login")
        vhost = hostname.removeprefix(_VHOST_PREFIX) if hostname.startswith(_VHOST_PREFIX) else self._vhost
        session = self._broker.connect(self._who, vhost)
        self._connection.serve(session, "amqp10", container, told)
        own_idle_ms = min(idle_ms or _IDLE_MS, _IDLE_MS)
        self._connection.established(idle_ms / 2000, own_idle_ms * 2.5 / 1000)
        self.send_open(own_idle_ms)
        return ConnectionContext(self._broker, self._connection, session, min(frame_max, frames.MAX_FRAME))

    def send_open(self, idle_ms: int = _IDLE_MS) -> None:
        """Once. Even a refusal must come after it."""
        if not self._has_opened:
            self._has_opened = True
            limits = uint(frames.MAX_FRAME), ushort(MAX_CHANNEL), uint(idle_ms)
            offers = symbols(["ANONYMOUS-RELAY"]), NULL, encode({Symbol("product"): "crossdock"})
            site = string(self._broker.site)
            self._connection.send(frame(0, composite(frames.OPEN, site, NULL, *limits, NULL, NULL, *offers)))

    async def _log_in(self, login: Credentials) -> None:
        try:
            self._who = await self._broker.identify(login)
        except Refused as error:
            self._who = error
            if self.is_in_sasl:
                self._send_outcome(_TRY_LATER if error.reason is Reason.BUSY else _BAD_LOGIN)
                self._connection.close()
            return
        if self.is_in_sasl:
            self._send_outcome(_OK)
            self.is_in_sasl, self.awaits_header = False, True

    def _send_outcome(self, code: int) -> None:
        self._connection.send(frame(0, composite(frames.SASL_OUTCOME, ubyte(code)), True))


class Amqp10Connection:
    """The AMQP 1.0 side of one client's connection."""

    def __init__(self, broker: Broker, connection: Connection, vhost: str) -> None:
        self._connection = connection
        self._handshake = Handshake(broker, connection, vhost)
        self._client: ConnectionContext | None = None
        self._sessions: dict[int, AmqpSession] = {}
        self._touched: set[AmqpSession] = set()
        self._is_closing = False

    def parse(self, data: bytes) -> int:
        if self._is_closing:
            if _CLOSE in data:
                self._connection.close()
            return len(data)
        try:
            return self._parse_frames(data)
        except (AmqpError, Malformed, Refused) as error:
            self._fail(error)
            return len(data)
        finally:
            while self._touched:
                self._touched.pop().end_read()

    def congested(self, on: bool) -> None:
        self._refresh()

    def blocked(self, reason: str) -> None:
        """The client learns of it by getting no more credit."""

    def beat(self) -> None:
        self._connection.send(frame(0, b""))

    def expelled(self, reason: CloseReason) -> None:
        if self._client is not None and not self._is_closing:
            self._send_close(AmqpError(_CONDITIONS.get(reason, "connection:forced"), self._connection.farewell))
        self.closed()

    def closed(self) -> None:
        self._is_closing = True
        while self._sessions:
            self._sessions.popitem()[1].release()
        if self._client is not None:
            self._client.backpressure.watchers.discard(self._refresh)
            self._client.session.close()

    def _refresh(self) -> None:
        for session in list(self._sessions.values()):
            session.refresh()

    def _parse_frames(self, data: bytes) -> int:
        at, handshake = 0, self._handshake
        while len(data) - at >= START_BYTES and not self._connection.is_held and not self._is_closing:
            if handshake.awaits_header:
                handshake.take_header(data[at : at + START_BYTES])
                at += START_BYTES
                continue
            size, offset, is_sasl, channel = frames.frame_start(data, at)
            if len(data) - at < size:
                self._connection.wanted = size
                break
            if is_sasl != handshake.is_in_sasl:
                raise AmqpError("connection:framing-error", "a frame of the wrong type")
            if offset < size and not self._frame(channel, data[at + offset : at + size]):
                break
            at += size
        return at

    def _frame(self, number: int, body: bytes) -> bool:
        """False if the frame must wait, and be offered again."""
        code, fields, payload_at = frames.performative(body)
        if self._handshake.is_in_sasl:
            self._handshake.take_sasl(code, fields)
        elif self._client is None:
            if code != frames.OPEN:
                raise AmqpError("illegal-state", "the first frame must be open")
            self._client = self._handshake.open(fields)
            self._client.backpressure.watchers.add(self._refresh)
        elif code in _ENDINGS and self._connection.wait_for_postponed():
            return False
        elif code == frames.CLOSE:
            self.closed()
            self._send_close(None)
            self._connection.close()
        elif code == frames.BEGIN:
            if number in self._sessions or number > MAX_CHANNEL:
                raise AmqpError("connection:framing-error", f"channel {number} is in use, or above {MAX_CHANNEL}")
            self._sessions[number] = AmqpSession(self._client, number, fields)
        else:
            self._session_frame(number, code, fields, body, payload_at)
        return True

    def _session_frame(self, number: int, code: int, fields: list[Any], body: bytes, payload_at: int) -> None:
        if not frames.ATTACH <= code <= frames.END:
            raise AmqpError("illegal-state", f"an unexpected performative, {code:#x}")
        session = self._sessions.get(number)
        if session is None:
            raise AmqpError("illegal-state", f"no session has begun on channel {number}")
        if code == frames.END:
            self._sessions.pop(number).end()
        elif session.context.is_open:
            self._touched.add(session)
            try:
                session.take(code, fields, body, payload_at)
            except AmqpError as error:
                session.end(error)

    def _fail(self, error: Exception) -> None:
        """The socket stays open for the answer: closing it on unread input could reset it, and lose the error."""
        if self._handshake.is_in_sasl:
            self._connection.close(str(error))
            return
        if self._client is not None:
            log.warning("closed the connection from %s: %s", self._connection.address, error)
        self.closed()
        self._handshake.send_open()
        self._send_close(error)
        self._connection.set_deadline(_GOODBYE_SECONDS)

    def _send_close(self, error: Exception | None) -> None:
        self._connection.send(frame(0, composite(frames.CLOSE, encode_error(error))))
