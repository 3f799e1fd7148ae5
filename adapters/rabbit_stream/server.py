"""The server of the stream protocol, and each client's connection: its frames in order, and its end."""

import logging
from typing import Final

from adapters.rabbit_stream.codec import Frame, decode, encode, frame_size, numbers, response, string
from adapters.rabbit_stream.codes import Code, Key, StreamError
from adapters.rabbit_stream.commands import Commands
from adapters.rabbit_stream.handshake import Handshake
from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import CloseReason
from adapters.transport.log_limit import LimitedLog
from broker.api import Broker

_HEARTBEAT: Final = encode(Key.HEARTBEAT)
_AFTER_PUBLISHES: Final = (Key.CLOSE, Key.DELETE_PUBLISHER, Key.QUERY_SEQUENCE, Key.STORE_OFFSET)
_LONGEST_REASON: Final = 500


class StreamConnection:
    """The stream protocol's side of one client's connection."""

    def __init__(self, handshake: Handshake, refusals: LimitedLog) -> None:
        self._refusals = refusals
        self._connection = handshake.connection
        self._handshake = handshake
        self._commands: Commands | None = None

    def parse(self, data: bytes) -> int:
        connection, position = self._connection, 0
        try:
            while not connection.is_held:
                size = frame_size(data, position, self._handshake.frame_max)
                if not size or size > len(data) - position:
                    connection.wanted = size
                    break
                frame = decode(data, position, position + size)
                if frame.key in _AFTER_PUBLISHES and connection.wait_for_postponed():
                    break
                position += size
                self._act(frame, size)
        except StreamError as error:
            self._fail(error)
            return len(data)
        return position

    def congested(self, on: bool) -> None:
        if self._commands is not None:
            self._commands.regulate()

    def blocked(self, reason: str) -> None:
        """The protocol has no frame for this: the client sees only that its confirms are late."""

    def beat(self) -> None:
        if not self._connection.is_congested:
            self._connection.send(_HEARTBEAT)

    def expelled(self, reason: CloseReason) -> None:
        is_about_login = reason is CloseReason.EXPIRED or reason is CloseReason.REVOKED
        self._connection.send(_close(Code.ACCESS_REFUSED if is_about_login else Code.OK, self._connection.farewell))

    def closed(self) -> None:
        if self._commands is not None:
            self._commands.close()

    def _act(self, frame: Frame, size: int) -> None:
        key, handshake = frame.key, self._handshake
        if key is Key.HEARTBEAT:
            return
        if key is Key.CLOSE:
            self._end(response(Key.CLOSE, frame.fields[0], Code.OK), "")
        elif self._commands is None:
            if (session := handshake.step(key, frame.fields)) is not None:
                self._commands = Commands(handshake, session, self._fail, self._refusals)
        elif key is Key.SASL_AUTHENTICATE:
            self._connection.hold(handshake.renew(self._commands.session, *frame.fields))
        else:
            self._commands.act(frame, size)

    def _fail(self, error: StreamError) -> None:
        self._end(_close(error.code, str(error)), str(error)[:_LONGEST_REASON])

    def _end(self, goodbye: bytes, problem: str) -> None:
        self.closed()
        self._connection.hold(self._close_when_stored(goodbye, problem))

    async def _close_when_stored(self, goodbye: bytes, problem: str) -> None:
        """The confirms that are owed go out first, so the client knows just what to send again."""
        if self._commands is not None:
            await self._handshake.broker.stored()
        self._connection.send(goodbye)
        self._connection.close(problem)


def _close(code: Code, reason: str) -> bytes:
    return encode(Key.CLOSE, numbers("IH", 1, code), string(reason[:_LONGEST_REASON]))


class StreamServer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._refusals = LimitedLog(logging.getLogger("crossdock.clients"), "stream commands were refused")

    def accept(self, connection: Connection, vhost: str, advertised: tuple[str, int] | None = None) -> Handler:
        """Clients dial the address that they are told. By default it is the one by which this client came."""
        handshake = Handshake(self._broker, connection, vhost, advertised or connection.own_address)
        return StreamConnection(handshake, self._refusals)

    def close(self) -> None:
        """Nothing outlives a connection but what the core keeps with the streams."""
