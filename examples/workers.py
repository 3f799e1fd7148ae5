"""Three workers share one durable queue. A job whose worker dies goes to another.

crossdock run            # in another terminal
pip install aio-pika
python examples/workers.py
"""

import asyncio
import os

import aio_pika

URL = os.environ.get("AMQP_URL", "amqp://admin:admin@127.0.0.1/")
JOBS = 9


async def work(name: str, done: asyncio.Queue[str], dies: bool = False) -> None:
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=1)  # a busy worker is given no more
        queue = await channel.declare_queue("jobs", durable=True)
        async with queue.iterator() as jobs:
            async for job in jobs:
                if dies:
                    print(f"{name} died during {job.body.decode()}")
                    return
                await asyncio.sleep(0.05)
                await job.ack()
                done.put_nowait(f"{name} finished {job.body.decode()}{' (second try)' if job.redelivered else ''}")


async def main() -> None:
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel()
        await channel.declare_queue("jobs", durable=True)
        for number in range(1, JOBS + 1):
            job = aio_pika.Message(f"job {number}".encode(), delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
            await channel.default_exchange.publish(job, routing_key="jobs")

    done: asyncio.Queue[str] = asyncio.Queue()
    await work("worker 1", done, dies=True)
    async with asyncio.TaskGroup() as group:
        workers = [group.create_task(work(f"worker {number}", done)) for number in (2, 3)]
        for _ in range(JOBS):
            print(await done.get())
        for worker in workers:
            worker.cancel()


if __name__ == "__main__":
    asyncio.run(main())
