"""The stream protocol with each other one. It has no topics, so a binding feeds it and a shovel leads out of it."""

import contextlib

import pytest
from rstream import AMQPMessage, OffsetType, Properties, amqp_decoder

from tests.adapters.rabbit_stream.clients import Raw
from tests.system.pairs.clients import CLIENTS, Letter

ROUTES = """
streams:
  inbound: {bind: {topic: "in/#"}}
  outbound: {}
shovels:
  out:
    from: {stream: outbound, start: first}
    to: {exchange: amq.topic, key: out.a}
    dedup: off
"""
BODIES = [b"", b"\xff\x00\xfe\r\n\n", bytes(range(256)) * 1000, "grüß 東京".encode()]
HEADERS = {"place": "Zürich 東京 🚚", "number": "007"}

pytestmark = pytest.mark.parametrize("protocol", CLIENTS)


@pytest.fixture(scope="module")
def gateway(make_module_site):
    return make_module_site(ROUTES, ("amqp", "mqtt", "stomp", "nats", "http", "stream"))


@pytest.fixture
def client(gateway):
    with contextlib.closing(Raw(gateway.port("stream"))) as client:
        yield client.open()


def test_it_reads_what_another_protocol_publishes(gateway, client, protocol):
    client.subscribe("inbound", OffsetType.NEXT)
    with CLIENTS[protocol](gateway) as publisher:
        for body in BODIES:
            publisher.publish("in.a", Letter(body))
        publisher.publish("in.a", Letter(b"{}", "id-ü", "application/json", None, HEADERS))
    *plain, last = map(amqp_decoder, client.take(len(BODIES) + 1).values())
    assert [message.body or b"" for message in plain] == BODIES
    assert (last.properties.message_id, last.properties.content_type) == ("id-ü".encode(), b"application/json")
    assert last.application_properties.items() >= {(name.encode(), text.encode()) for name, text in HEADERS.items()}


def test_another_protocol_reads_what_it_publishes(gateway, client, protocol):
    about = Properties(message_id="id-ü", content_type="application/json")
    described = AMQPMessage(body=b"{}", properties=about, application_properties=HEADERS)
    client.declare("outbound")
    with CLIENTS[protocol](gateway) as subscriber:
        subscriber.subscribe("out")
        client.publish(dict(enumerate([*BODIES, bytes(described)])))
        assert [subscriber.receive().body for _ in BODIES] == BODIES
        letter = subscriber.receive()
    assert (letter.body, letter.id, letter.content_type) == (b"{}", "id-ü", "application/json")
    assert letter.headers.items() >= HEADERS.items()
