"""One client's connection: reads frames and hands them to the handshake or to their session."""

import logging
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.context import ConnectionContext
from adapters.amqp10.frames import START, AmqpError, encode_error, frame
from adapters.amqp10.handshake import MAX_CHANNEL, Handshake
from adapters.amqp10.session import AmqpSession
from adapters.amqp10_format.decode import Malformed
from adapters.amqp10_format.encode import composite
from adapters.transport.connection import Connection
from adapters.transport.connections import CloseReason
from broker.api import Broker
from broker.model.errors import Refused

log = logging.getLogger("crossdock.clients")

_GOODBYE_SECONDS: Final = 3.0
_CLOSE: Final = b"\0\x53\x18"  # searched for, since after an error the frames around it may be broken
_ENDINGS: Final = (frames.DETACH, frames.END, frames.CLOSE)
_CONDITIONS: Final = {
    CloseReason.SILENT: "resource-limit-exceeded",
    CloseReason.EXPIRED: "unauthorized-access",
    CloseReason.REVOKED: "unauthorized-access",
}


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
        while len(data) - at >= START.size and not self._connection.is_held and not self._is_closing:
            if handshake.awaits_header:
                handshake.take_header(data[at : at + START.size])
                at += START.size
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
