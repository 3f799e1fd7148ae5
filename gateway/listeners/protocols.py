"""The server of each protocol that runs over a plain connection or a WebSocket."""

from typing import Final

from adapters.amqp.server.server import AmqpServer
from adapters.amqp10_format.convert import register_format
from adapters.mqtt.server.server import MqttServer
from adapters.nats.server.server import NatsServer
from adapters.rabbit_stream.server import StreamServer
from adapters.stomp.server.server import StompServer
from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import CloseReason
from adapters.transport.tcp import Server
from broker.api import Broker
from gateway.routes.model import Protocol

_HEADERS_OF_1_0: Final = (b"AMQP\0\1\0\0", b"AMQP\3\1\0\0")
_HEADER_BYTES: Final = 8


class AmqpVersions:
    """Serves AMQP 0-9-1 and 1.0 on one port, and tells them apart by the client's first bytes."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._server_0_9_1 = AmqpServer(broker)

    def accept(self, connection: Connection, vhost: str) -> Handler:
        return _Undecided(self, connection, vhost)

    def close(self) -> None:
        self._server_0_9_1.close()

    def handler_for(self, header: bytes, connection: Connection, vhost: str) -> Handler:
        if header not in _HEADERS_OF_1_0:
            return self._server_0_9_1.accept(connection, vhost)
        from adapters.amqp10.connection import Amqp10Connection

        return Amqp10Connection(self._broker, connection, vhost)


class _Undecided:
    """The handler of a connection until its header has arrived.

    It puts the real handler in its own place, so it costs nothing after the header.
    """

    def __init__(self, versions: AmqpVersions, connection: Connection, vhost: str) -> None:
        self._versions = versions
        self._connection = connection
        self._vhost = vhost

    def parse(self, data: bytes) -> int:
        if len(data) < _HEADER_BYTES and any(header.startswith(data) for header in _HEADERS_OF_1_0):
            return 0
        self._connection.handler = self._versions.handler_for(data[:_HEADER_BYTES], self._connection, self._vhost)
        return self._connection.handler.parse(data)

    def congested(self, on: bool) -> None: ...
    def blocked(self, reason: str) -> None: ...
    def beat(self) -> None: ...
    def expelled(self, reason: CloseReason) -> None: ...
    def closed(self) -> None: ...


def make_servers(broker: Broker) -> dict[Protocol, Server]:
    """Every server, listened for or not: each decodes the messages and keeps the sessions that its clients left."""
    register_format()  # of AMQP 1.0 and the stream protocol
    return {
        Protocol.AMQP: AmqpVersions(broker),
        Protocol.MQTT: MqttServer(broker),
        Protocol.STOMP: StompServer(broker),
        Protocol.NATS: NatsServer(broker),
        Protocol.STREAM: StreamServer(broker),
    }
