"""The STOMP server, for TCP and WebSocket connections alike."""

from adapters.stomp.convert import decode_properties, may_have_user_id, without_user_id
from adapters.stomp.server.connection import StompConnection
from adapters.stomp.server.transactions import TransactionBudget
from adapters.transport.connection import Connection, Handler
from broker.api import Broker
from broker.model import properties
from broker.model.sender_headers import register_user_id


class StompServer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._budget = TransactionBudget(broker.limits)
        broker.limit_watchers.add(lambda: self._budget.fit(broker.limits))
        properties.register(properties.STOMP, decode_properties)
        register_user_id(properties.STOMP, may_have_user_id, without_user_id)
        properties.register_reply_test(properties.STOMP, lambda raw: b"reply-to" in raw)

    def accept(self, connection: Connection, vhost: str) -> Handler:
        return StompConnection(self._broker, self._budget, connection, vhost)

    def close(self) -> None:
        """Nothing outlives a connection but queues, which the core keeps."""
