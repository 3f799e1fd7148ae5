"""An order that billing cannot handle ends in a parking queue.

crossdock run            # in another terminal
pip install aio-pika
python examples/orders.py
"""

import asyncio
import json
import os
import uuid

import aio_pika

URL = os.environ.get("AMQP_URL", "amqp://admin:admin@127.0.0.1/")


async def produce() -> None:
    async with await aio_pika.connect_robust(URL) as connection:
        channel = await connection.channel(on_return_raises=True)
        events = await channel.declare_exchange("orders.events", aio_pika.ExchangeType.TOPIC, durable=True)
        order = aio_pika.Message(
            json.dumps({"order": 1042, "total": -5}).encode(),
            content_type="application/json",
            message_id=str(uuid.uuid4()),
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
        )
        await events.publish(order, routing_key="order.created")  # returns once the order is on disk
        print(f"published {order.message_id}")


async def bill(message: aio_pika.abc.AbstractIncomingMessage) -> None:
    if json.loads(message.body)["total"] > 0:
        await message.ack()
    else:
        print(f"billing refused {message.message_id}")
        await message.nack(requeue=False)


async def main() -> None:
    async with await aio_pika.connect_robust(URL) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=16)
        events = await channel.declare_exchange("orders.events", aio_pika.ExchangeType.TOPIC, durable=True)
        failures = await channel.declare_exchange("orders.dlx", aio_pika.ExchangeType.DIRECT, durable=True)
        parking = await channel.declare_queue("billing.parking", durable=True)
        await parking.bind(failures, "billing.failed")
        billing = await channel.declare_queue(
            "billing.q",
            durable=True,
            arguments={
                "x-queue-type": "quorum",
                "x-dead-letter-exchange": "orders.dlx",
                "x-dead-letter-routing-key": "billing.failed",
            },
        )
        await billing.bind(events, "order.*")
        await billing.consume(bill)

        await produce()

        async with parking.iterator() as parked:
            message = await anext(parked)
            reason = message.headers["x-first-death-reason"]
            print(f"parked {message.message_id} with the key {message.routing_key}: {reason}")
            await message.ack()


if __name__ == "__main__":
    asyncio.run(main())
