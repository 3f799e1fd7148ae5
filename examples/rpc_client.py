"""Asks rpc_server.py for squares. The replies come by direct reply-to, which needs no queue.

python examples/rpc_client.py 7 12
"""

import asyncio
import os
import sys

import aio_pika

URL = os.environ.get("AMQP_URL", "amqp://admin:admin@127.0.0.1/")
REPLY_TO = "amq.rabbitmq.reply-to"


async def main(numbers: list[str]) -> None:
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel()
        await channel.declare_queue("rpc.square", durable=True)
        replies: asyncio.Queue[aio_pika.abc.AbstractIncomingMessage] = asyncio.Queue()
        await (await channel.get_queue(REPLY_TO)).consume(replies.put, no_ack=True)
        for number in numbers:
            request = aio_pika.Message(number.encode(), reply_to=REPLY_TO, correlation_id=number, expiration=10)
            await channel.default_exchange.publish(request, routing_key="rpc.square")
        for _ in numbers:
            try:
                reply = await asyncio.wait_for(replies.get(), 10)
            except TimeoutError:
                sys.exit("no answer: is rpc_server.py running?")
            print(f"{reply.correlation_id} squared is {reply.body.decode()}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["7"]))
