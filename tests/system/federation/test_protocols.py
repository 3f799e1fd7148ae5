"""Each protocol's subscriptions and replies, two hops apart."""

import contextlib
import secrets

import pytest
from websockets.sync.client import connect

from tests.support import amqp
from tests.support.line import Line
from tests.support.mqtt import MqttClient
from tests.system.federation.mesh import Mesh, wait_until_wanted
from tests.system.pairs.clients import CLIENTS, Letter


@pytest.fixture(scope="module")
def chain(make_module_site):
    """It runs one way and carries no reply address, so a reply has only its request's way back."""
    with contextlib.ExitStack() as lines:
        entry = 'topic: ["work/#", "probe/#"], direction: push'
        yield Mesh(make_module_site, lambda port: lines.enter_context(Line(port)), "ab bc", entry)


@pytest.mark.parametrize("responding", CLIENTS)
@pytest.mark.parametrize("asking", CLIENTS)
def test_the_first_request_is_answered(chain, asking, responding):
    key = f"work.{secrets.token_hex(4)}"
    with CLIENTS[asking](chain.a) as requester, CLIENTS[responding](chain.c) as responder:
        responder.subscribe(key)
        wait_until_wanted(chain.a, chain.c)
        requester.publish(f"{key}.x", Letter(b"question", reply_to=requester.open_replies(), correlation_id="7"))
        request = responder.receive()
        assert request.body == b"question"
        responder.reply(request, b"answer")
        assert requester.receive().body == b"answer"


def test_a_direct_reply_address_is_answered(chain):
    with amqp.channel(chain.a) as requester, CLIENTS["amqp"](chain.c) as responder:
        responder.subscribe("work.direct")
        wait_until_wanted(chain.a, chain.c)
        answers = []
        requester.basic_consume("amq.rabbitmq.reply-to", lambda *delivery: answers.append(delivery[3]), auto_ack=True)
        asking = amqp.pika.BasicProperties(reply_to="amq.rabbitmq.reply-to")
        requester.basic_publish("amq.topic", "work.direct.x", b"question", asking)
        responder.reply(responder.receive(), b"answer")
        requester.connection.process_data_events(30)
        assert answers == [b"answer"]


def test_a_reply_to_a_queue_finds_its_way_after_all_sites_restarted(make_mesh):
    routes = {"a": "queues: {answers: {}}", "c": "queues: {jobs: {bind: {topic: jobs}}}"}
    mesh = make_mesh("ab bc", "exchange: amq.topic, direction: push", **routes)
    wait_until_wanted(mesh.a, mesh.c)
    amqp.publish(mesh.a, "jobs", [b"question"], "amq.topic", reply_to="answers")
    [request] = amqp.take(mesh.c, "jobs", 1)
    for site in mesh.sites.values():
        site.restart(hard=True)
    amqp.publish(mesh.c, request.properties.reply_to, [b"answer"])
    assert amqp.bodies_of(amqp.take(mesh.a, "answers", 1)) == [b"answer"]


def test_stomp_over_a_websocket_receives_from_a_device_two_hops_away(chain):
    url = f"ws://127.0.0.1:{chain.c.port('http')}/ws"
    with connect(url, subprotocols=["v12.stomp"], origin="http://localhost:3000", proxy=None) as page:
        page.send("CONNECT\naccept-version:1.2\nhost:/\n\n\0")
        assert page.recv(30).startswith("CONNECTED")
        page.send("SUBSCRIBE\nid:1\ndestination:/topic/work.boiler.*\nreceipt:1\n\n\0")
        assert page.recv(30).startswith("RECEIPT")
        wait_until_wanted(chain.a, chain.c)
        with MqttClient(chain.a.port("mqtt")) as device:
            device.publish("work/boiler/temp", b"21.5", qos=0)
            frame = page.recv(30)
    assert "destination:/topic/work.boiler.temp\n" in frame
    assert frame.rstrip("\n").endswith("\n\n21.5\0")
