"""Who leaves while it waits for room to send no longer counts as waiting, or others would be closed for its sake."""

import asyncio
from functools import partial

import pytest

from adapters.http.api.events import _Encoder, _LiveEvents
from adapters.http.server.limits import RequestLimits
from adapters.mqtt.server.server import MqttServer
from broker.api import ConsumeOptions
from broker.model.identity import Credentials
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE, QueueSettings
from tests.adapters.transport.test_connection import until
from tests.adapters.transport.test_rooms import serving
from tests.broker.rig import Collector


async def log_in(rig):
    return await rig.broker.log_in(Credentials(None, b"", "127.0.0.1:1"), "/")


async def consumer(rig):
    session = await log_in(rig)
    session.subscribe("q", Collector(), ConsumeOptions())
    return session.close


async def request(rig):
    return rig.output.wait(b"body").cancel


async def mqtt_subscriber(rig):
    rig.make_handler = partial(MqttServer(rig.broker).accept, vhost="/")
    client, _ = await rig.connect()
    await rig.send(client, b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x00\x00\x01c" + b"\x82\x06\x00\x01\x00\x01t\x00")
    return client.close


async def http_subscriber(rig):
    session, limits, left = await log_in(rig), RequestLimits(rig.connections), asyncio.Event()
    rig.connections.all.discard(limits)
    response = _LiveEvents(limits, session, _Encoder(), ())
    response.begin_with(session.search_retained([b"t"], response.shows, is_subscriber=False))

    async def receive():
        await left.wait()
        return {"type": "http.disconnect"}

    scope = {"scheme": "http", "client": ("127.0.0.1", 1)}
    rig.connections.spawn(response(scope, receive, lambda _: asyncio.sleep(0)))
    return left.set


@pytest.mark.parametrize("begin", [consumer, request, mqtt_subscriber, http_subscriber])
async def test_who_has_left_no_longer_waits(begin):
    async with serving() as rig:
        session = await log_in(rig)
        session.declare_queue("q", QueueSettings())
        session.publish(Message("", b"q", b"body"))
        session.publish(Message(TOPIC_EXCHANGE, b"t", b"body", retain=True))
        await session.stored()
        rig.output.used += rig.output.size
        leave = await begin(rig)
        await until(lambda: rig.output.waiting)
        leave()
        await until(lambda: not rig.output.waiting)
        rig.output.give_back(rig.output.size)
