"""The AMQP 0-9-1 server."""

from adapters.amqp.content import has_reply_to
from adapters.amqp.convert import decode_properties, has_user_id, without_user_id
from adapters.amqp.server.connection import AmqpConnection
from adapters.transport.connection import Connection, Handler
from broker.api import Broker
from broker.model import properties
from broker.model.sender_headers import register_user_id


class AmqpServer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        properties.register(properties.AMQP, decode_properties)
        properties.register_reply_test(properties.AMQP, has_reply_to)
        register_user_id(properties.AMQP, has_user_id, without_user_id)

    def accept(self, connection: Connection, vhost: str) -> Handler:
        return AmqpConnection(self._broker, connection, vhost)

    def close(self) -> None:
        """Nothing of a client outlives its connection."""
