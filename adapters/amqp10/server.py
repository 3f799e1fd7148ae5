"""The server of the AMQP port, which tells AMQP 1.0 from 0-9-1 by a connection's first bytes."""

from typing import Final

from adapters.amqp10.frames import PLAIN_HEADER, SASL_HEADER
from adapters.amqp10_format.convert import register_format
from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import CloseReason
from adapters.transport.tcp import Server
from broker.api import Broker

_HEADERS: Final = (PLAIN_HEADER, SASL_HEADER)
_HEADER_BYTES: Final = len(PLAIN_HEADER)


class Amqp10Server:
    """Serves the connections that begin with a header of AMQP 1.0, and hands all others to `older`."""

    def __init__(self, broker: Broker, older: Server) -> None:
        self._broker = broker
        self._older = older
        register_format()  # which the stream protocol shares

    def accept(self, connection: Connection, vhost: str) -> Handler:
        return _Undecided(self._broker, self._older, connection, vhost)

    def close(self) -> None:
        self._older.close()


class _Undecided:
    """Waits for the header. It then puts the real handler in its own place, and so costs nothing afterwards."""

    def __init__(self, broker: Broker, older: Server, connection: Connection, vhost: str) -> None:
        self._broker = broker
        self._older = older
        self._connection = connection
        self._vhost = vhost

    def parse(self, data: bytes) -> int:
        connection = self._connection
        if len(data) < _HEADER_BYTES and any(header.startswith(data) for header in _HEADERS):
            return 0
        if data.startswith(_HEADERS):
            from adapters.amqp10.connection import Amqp10Connection  # late, as most sites never need it

            connection.handler = Amqp10Connection(self._broker, connection, self._vhost)
        else:
            connection.handler = self._older.accept(connection, self._vhost)
        return connection.handler.parse(data)

    def congested(self, on: bool) -> None: ...
    def blocked(self, reason: str) -> None: ...
    def beat(self) -> None: ...
    def expelled(self, reason: CloseReason) -> None: ...
    def closed(self) -> None: ...
