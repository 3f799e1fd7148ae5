"""Answers each request in the queue `rpc.square` with the square of its number. Call it with rpc_client.py.

crossdock run            # in another terminal
pip install aio-pika
python examples/rpc_server.py
"""

import asyncio
import contextlib
import os

import aio_pika

URL = os.environ.get("AMQP_URL", "amqp://admin:admin@127.0.0.1/")


async def main() -> None:
    async with await aio_pika.connect_robust(URL) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=16)
        queue = await channel.declare_queue("rpc.square", durable=True)
        async with queue.iterator() as requests:
            print("waiting for requests", flush=True)
            async for request in requests:
                try:
                    answer = str(int(request.body) ** 2)
                except ValueError:
                    answer = "not a number"
                if request.reply_to:
                    reply = aio_pika.Message(answer.encode(), correlation_id=request.correlation_id)
                    await channel.default_exchange.publish(reply, routing_key=request.reply_to, mandatory=False)
                await request.ack()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
