"""The server of the stream protocol."""

import logging

from adapters.rabbit_stream.connection import Connection
from adapters.transport.connection import Handler, Wire
from adapters.transport.log_limit import QuietLog
from broker.broker import Broker


class StreamServer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._refusals = QuietLog(logging.getLogger("crossdock.clients"), "stream commands were refused")

    def accept(self, wire: Wire, vhost: str, advertised: tuple[str, int] | None = None) -> Handler:
        """Clients dial the address that they are told. By default it is the one by which this client came."""
        return Connection(self._broker, wire, vhost, advertised or wire.own_address, self._refusals)

    def close(self) -> None:
        """Nothing outlives a connection but what the core keeps with the streams."""
