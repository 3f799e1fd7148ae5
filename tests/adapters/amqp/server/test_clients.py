"""The libraries that applications use, unchanged."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import aio_pika
import kombu
import pytest

from tests.adapters.amqp.server.celery_app import make_app
from tests.adapters.amqp.server.support import unique, url
from tests.support.install import UnavailableError
from tests.support.node import node_modules
from tests.support.process import Process
from tests.support.site import Site
from tests.support.wait import wait_until

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_celery_worker(broker, tmp_path):
    queue, log = unique("celery"), tmp_path / "worker.log"
    env = {"AMQP_URL": url(broker), "QUEUE": queue, "C_FORCE_ROOT": "1"}
    worker = Process([sys.executable, HERE / "celery_app.py"], log, env)
    try:
        with make_app(url(broker), queue) as app:
            wait_until(lambda: " ready." in log.read_text(), 90, show=log.read_text)
            add = app.tasks["add"]
            if isinstance(broker, Site):
                # These stay unacknowledged, so the rest get through only if the worker can raise its prefetch.
                for _ in range(3):
                    add.apply_async((0, 0), countdown=600)
            assert [result.get(30) for result in [add.delay(n, 1) for n in range(10)]] == list(range(1, 11))
            assert app.tasks["stubborn"].delay().get(30) == 2
            with pytest.raises(TypeError):
                add.delay(1, "a").get(30)
            assert app.control.inspect(["one@tests"], timeout=30).ping() == {"one@tests": {"ok": "pong"}}
    finally:
        worker.kill()


def test_kombu(broker):
    exchange = kombu.Exchange(unique(), "topic")
    queue = kombu.Queue(unique(), exchange, "a.*", max_priority=3, message_ttl=600)
    received = []
    with kombu.Connection(url(broker), transport_options={"confirm_publish": True}) as connection:
        producer = connection.Producer(exchange=exchange)
        for priority in (1, 3):
            headers = {"big": 1 << 40, "half": 0.5, "list": [None, True]}
            options = {"declare": [queue], "compression": "zlib", "priority": priority, "headers": headers}
            producer.publish({"priority": priority}, "a.b", **options)
        with connection.Consumer(queue, callbacks=[lambda body, message: (received.append(message), message.ack())]):
            while len(received) < 2:
                connection.drain_events(timeout=30)
        assert queue(connection).queue_declare(passive=True).message_count == 0
    assert [message.payload for message in received] == [{"priority": 3}, {"priority": 1}]
    assert headers.items() <= received[0].headers.items()


@pytest.mark.slow
def test_amqplib(broker):
    try:
        node_modules(HERE)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    command = ["node", HERE / "amqplib_client.js", url(broker), unique()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout == "passed\n", result.stderr


@pytest.mark.slow
async def test_aio_pika_reconnects_after_a_stop_and_after_a_crash(make_site):
    site = await asyncio.to_thread(make_site, protocols=["amqp"])
    async with await aio_pika.connect_robust(url(site), reconnect_interval=0.1) as connection:
        back, received = asyncio.Event(), asyncio.Queue()
        connection.reconnect_callbacks.add(lambda _: back.set())
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=5)
        exchange = await channel.declare_exchange("events", "fanout", auto_delete=True)
        for queue in (await channel.declare_queue("kept", durable=True), await channel.declare_queue(exclusive=True)):
            await queue.bind(exchange)
            await queue.consume(received.put, no_ack=True)
        for hard in (False, True):
            back.clear()
            await asyncio.to_thread(site.restart, hard)
            async with asyncio.timeout(30):
                await back.wait()
                await channel.ready()
                await exchange.publish(aio_pika.Message(b"%d" % hard), "")
                assert [(await received.get()).body for _ in range(2)] == [b"%d" % hard] * 2
