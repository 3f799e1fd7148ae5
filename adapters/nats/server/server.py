"""The NATS server of a site."""

import secrets
from typing import Final

from adapters.nats import codec
from adapters.nats.convert import decode_properties
from adapters.nats.jetstream.service import JetStreamService
from adapters.nats.server.connection import NatsConnection
from adapters.nats.subscriptions import ServerContext
from adapters.transport.connection import Connection, Handler
from broker.api import Broker
from broker.model import properties

# Clients choose features by this number, so it is that of the nats-server whose behaviour is followed.
_VERSION: Final = "2.9.10"


class NatsServer:
    def __init__(self, broker: Broker) -> None:
        properties.register(properties.NATS, decode_properties)
        properties.register_reply_test(properties.NATS, lambda raw: raw.startswith(b" "))
        self._broker = broker
        self._context = ServerContext(broker.drops)
        self._jetstream = JetStreamService(broker)
        self._id = secrets.token_hex(16).upper()
        self._clients = 0

    def accept(self, connection: Connection, vhost: str) -> Handler:
        connection.send(self.greeting(connection.address))
        return self.accept_greeted(connection, vhost)

    def accept_greeted(self, connection: Connection, vhost: str) -> Handler:
        return NatsConnection(self._broker, self._context, self._jetstream, connection, vhost)

    def greeting(self, address: str, **more: bool) -> bytes:
        """Under TLS it is sent in the clear, before the handshake."""
        self._clients += 1
        info = {
            "server_id": self._id,
            "server_name": self._broker.site,
            "version": _VERSION,
            "go": "",
            "host": "",
            "port": 0,
            "proto": 1,
            "headers": True,
            "jetstream": True,
            "max_payload": self._broker.limits.message_size,
            # Some clients send their login only when asked. An open site takes any, or none.
            "auth_required": True,
            "client_id": self._clients,
            "client_ip": address.rpartition(":")[0].strip("[]"),
        }
        return codec.encode_info(info | more)

    def close(self) -> None:
        self._jetstream.consumers.close()
