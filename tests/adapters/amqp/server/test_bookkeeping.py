"""What a channel keeps and counts, where no client can see it."""

from adapters.amqp.server.consuming import Consumer
from adapters.amqp.server.context import ChannelContext, ConnectionContext
from adapters.amqp.server.unacked import Unacked
from broker.model.identity import Identity
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.settings import QueueSettings
from broker.queues.subscription import ConsumeOptions
from tests.adapters.transport.test_connection import connected, until


def test_further_keys_have_cost():
    assert memory_cost(Message("", b"", b"", more_keys=(bytes(200),) * 500)) > 100_000


def test_a_transaction_keeps_nothing_for_settling_nothing():
    unacked = Unacked()
    unacked.is_transactional = True
    unacked.ack(0, True)
    unacked.nack(0, True, True)
    assert not unacked._uncommitted


async def test_a_no_ack_delivery_to_a_connection_that_has_just_closed_is_counted():
    async with connected() as (notes, _, _):
        broker = notes.connection._connections.broker
        session = broker.connect(Identity("ann"), "/")
        context = ChannelContext(ConnectionContext(broker, notes.connection, session, 4096, {}), 1, print)
        session.declare_queue("q", QueueSettings())
        consumer = Consumer(context, Unacked(), b"tag", {})
        consumer.subscription = session.subscribe("q", consumer, ConsumeOptions(auto_ack=True))
        session.publish(Message("", b"q", b""))
        notes.connection.close()
        await until(lambda: broker.drops.by_cause == {"subscriber left": 1})
