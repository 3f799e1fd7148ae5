"""The server of the stream protocol."""

import logging

from adapters.rabbit_stream.connection import StreamConnection
from adapters.transport.connection import Connection, Handler
from adapters.transport.log_limit import LimitedLog
from broker.api import Broker


class StreamServer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._refusals = LimitedLog(logging.getLogger("crossdock.clients"), "stream commands were refused")

    def accept(self, connection: Connection, vhost: str, advertised: tuple[str, int] | None = None) -> Handler:
        """Clients dial the address that they are told. By default it is the one by which this client came."""
        return StreamConnection(self._broker, connection, vhost, advertised or connection.own_address, self._refusals)

    def close(self) -> None:
        """Nothing outlives a connection but what the core keeps with the streams."""
