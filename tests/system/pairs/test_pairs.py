"""Each protocol's publisher with each protocol's subscriber."""

import random

import pytest

from tests.system.pairs.clients import EVERY_CLIENT, Letter

pytestmark = [pytest.mark.parametrize("target", EVERY_CLIENT), pytest.mark.parametrize("source", EVERY_CLIENT)]

BODIES = [b"", b"\xff\x00\xfe\r\n\n", random.Random(0).randbytes(1 << 20), "grüß 東京".encode()]
HEADERS = {"place": "Zürich 東京 🚚", "with-colon": "a:b\\c", "number": "007"}
ADDRESSES = {"amqp": "{}.a.b", "mqtt": "{}/a/b", "stomp": "/topic/{}.a.b", "nats": "{}.a.b", "http": "{}/a/b"}
ADDRESSES["amqp10"] = ADDRESSES["amqp"]


@pytest.fixture
def pair(connect, name, source, target):
    publisher, subscriber = connect(source), connect(target)
    subscriber.subscribe(name)
    return publisher, subscriber


def test_bodies_arrive_unchanged_and_in_order(pair, name, source, target):
    publisher, subscriber = pair
    for body in BODIES:
        publisher.publish(f"{name}.a.b", Letter(body))
    for body in BODIES:
        letter = subscriber.receive()
        assert letter.body == body
        assert letter.address == ADDRESSES[target].format(name)
        # aio-pika makes up an id.
        assert letter == Letter(body, id=letter.id if source == "amqp" else None)


def test_id_content_type_expiry_and_headers_arrive(pair, name, source, target):
    publisher, subscriber = pair
    sent = Letter(b"{}", "id-ü-1", "application/json; charset=utf-8", 600_000, HEADERS, "corr-é")
    publisher.publish(f"{name}.a", sent)
    letter = subscriber.receive()
    if "nats" in (source, target):
        assert letter.expiry_ms is None
    else:
        assert 500_000 < letter.expiry_ms <= 600_000  # MQTT shows what is left
    letter.expiry_ms = sent.expiry_ms
    assert letter == sent


def test_a_request_gets_its_reply(pair, name, source, target):
    requester, responder = pair
    replies = requester.open_replies()
    for number in range(2):
        # A NATS requester tells its replies apart by subject, and the others by correlation id.
        correlation_id = None if source == "nats" else f"request ü {number}"
        requester.publish(f"{name}.ask", Letter(b"%d?" % number, correlation_id=correlation_id, reply_to=replies))
        request = responder.receive()
        if source == target and source in ("amqp", "amqp10", "mqtt", "nats"):
            assert request.reply_to == replies
        responder.reply(request, request.body + b"!")
        answer = requester.receive()
        assert (answer.body, answer.correlation_id) == (b"%d?!" % number, correlation_id)
