"""Topics, headers and reply addresses that one protocol allows and another cannot spell."""

import contextlib
import datetime
import decimal
import json
import math
import select
import uuid
from unittest.mock import ANY

import pika
import proton
import pytest

from tests.adapters.nats.server.raw import Raw
from tests.support import faults
from tests.support.wait import wait_until
from tests.system.pairs.clients import CLIENTS, EVERY_CLIENT, Letter

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")

LONG = "x" * 300
# An MQTT topic, its key and its subject.
TOPICS = [
    ("foo.bar/baz", "foo/bar.baz", "foo/bar.baz"),
    ("spBv1.0/a", "spBv1/0.a", "spBv1/0.a"),
    ("/a//b/", ".a..b.", "%.a.%.b.%"),
    ("a b", "a b", "a%20b"),
    ("a/*", "a.*", "a.%2A"),
    ("a/>", "a.>", "a.%3E"),
    ("a%20b", "a%20b", "~a%20b"),
    ("grüß/東京", "grüß.東京", "grüß.東京"),
    (LONG, LONG, LONG),
]


def spelling(protocol, topic, key, subject):
    destination = "/topic/" + key.replace("%", "%25").replace("/", "%2F")
    return {"amqp": key[:255], "amqp10": key, "stomp": destination, "nats": subject}.get(protocol, topic)


@pytest.mark.parametrize("target", EVERY_CLIENT)
def test_odd_mqtt_topics_reach_every_protocol(connect, target):
    publisher, subscriber = connect("mqtt"), connect(target)
    subscriber.subscribe()
    for topic, key, subject in TOPICS:
        publisher.publish_topic(topic, Letter(topic.encode()))
        letter = subscriber.receive()
        assert (letter.body, letter.address) == (topic.encode(), spelling(target, topic, key, subject))
        assert letter.headers == ({"x-routing-key": LONG} if (target, key) == ("amqp", LONG) else {})


@pytest.mark.parametrize("source", ["amqp", "amqp10", "stomp", "nats", "http"])
def test_odd_mqtt_topics_can_be_published_to_from_every_protocol(connect, source):
    publisher, subscriber = connect(source), connect("mqtt")
    subscriber.subscribe()
    for topic, key, subject in TOPICS[: -1 if source == "amqp" else None]:
        publisher.publish(subject if source == "nats" else key, Letter())
        assert subscriber.receive().address == topic


WHEN = datetime.datetime(2024, 5, 6, 7, 8, 9, tzinfo=datetime.UTC)
TYPED = {
    "x-death": [{"count": 2, "reason": "expired", "queue": "q", "time": WHEN, "routing-keys": ["a.b"]}],
    "negative": -5,
    "bytes": bytearray(b"\xff\x00\xfe"),
    "lines": "one\r\nforged: two\n\nPING",
    "flag": True,
    "nothing": None,
    "price": decimal.Decimal("1.25"),
}
LINES = {"mqtt": "one%0D%0Aforged: two%0A%0APING", "nats": json.dumps(TYPED["lines"])}


@pytest.mark.parametrize("target", EVERY_CLIENT)
def test_typed_amqp_headers_reach_every_protocol(connect, name, target):
    publisher, subscriber = connect("amqp"), connect(target)
    subscriber.subscribe(name)
    publisher.publish(f"{name}.a", Letter(b"body", headers=TYPED))
    letter = subscriber.receive()
    assert letter.body == b"body"
    if target == "amqp":
        assert letter.headers == TYPED
        assert [type(letter.headers[name]) for name in TYPED] == [type(value) for value in TYPED.values()]
        return
    if target == "amqp10":  # which has x-death among its annotations
        assert letter.headers == {name: TYPED[name] for name in TYPED if name != "x-death"} | {"price": "1.25"}
        return
    assert json.loads(letter.headers.pop("x-death")) == [TYPED["x-death"][0] | {"time": "2024-05-06T07:08:09+00:00"}]
    assert letter.headers == {
        "negative": "-5",
        "bytes": "base64:/wD+",
        "lines": LINES.get(target, TYPED["lines"]),
        "flag": "true",
        "nothing": "null",
        "price": "1.25",
    }


@pytest.mark.parametrize("target", CLIENTS)
def test_typed_amqp_1_0_properties_reach_every_protocol(connect, name, target):
    publisher, subscriber, number = connect("amqp10"), connect(target), uuid.uuid4()
    subscriber.subscribe(name)
    typed = {"small": proton.byte(-5), "name": proton.symbol("a"), "letter": proton.char("é"), "uuid": number}
    rare = {"huge": proton.ulong((1 << 64) - 1), "early": proton.timestamp(-1), "nan": math.nan, LONG: [{"a": None}]}
    publisher.publish(f"{name}.a", Letter(b"body", id=number, headers=typed | rare))
    letter = subscriber.receive()
    assert (letter.body, letter.id) == (b"body", str(number))
    assert [str(letter.headers[each]) for each in typed] == ["-5", "a", "é", str(number)]


@pytest.mark.parametrize("target", EVERY_CLIENT)
def test_a_header_name_need_not_be_ascii(connect, name, target):
    publisher, subscriber = connect("mqtt"), connect(target)
    subscriber.subscribe(name)
    publisher.publish(f"{name}.a", Letter(headers={"größe": "1"}))
    assert subscriber.receive().headers == {"gr%C3%B6%C3%9Fe" if target == "nats" else "größe": "1"}


@pytest.mark.parametrize("target", EVERY_CLIENT)
@pytest.mark.parametrize("correlation_id", [b"\xff\x00\xfe", "\0\0\0\n", " padded ", "base64:aGk="], ids=ascii)
def test_any_correlation_data_comes_back(connect, name, target, correlation_id):
    requester, responder = connect("mqtt"), connect(target)
    responder.subscribe(name)
    requester.publish(f"{name}.a", Letter(correlation_id=correlation_id, reply_to=requester.open_replies()))
    responder.reply(responder.receive(), b"answer")
    assert requester.receive() == Letter(b"answer", id=ANY, correlation_id=correlation_id)


@pytest.mark.parametrize("target", EVERY_CLIENT)
def test_amqp_direct_replies_come_from_every_protocol(five_protocols, connect, name, target):
    responder, direct = connect(target), "amq.rabbitmq.reply-to"
    responder.subscribe(name)
    with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", five_protocols.port("amqp"))) as connection:
        channel = connection.channel()
        replies = []
        channel.basic_consume(direct, lambda *reply: replies.append(reply[2:]), auto_ack=True)
        channel.basic_publish("amq.topic", f"{name}.a", b"", pika.BasicProperties(reply_to=direct, correlation_id="7"))
        responder.reply(responder.receive(), b"answer")
        wait_until(lambda: connection.process_data_events() or replies)
    assert [(properties.correlation_id, body) for properties, body in replies] == [("7", b"answer")]


def test_a_pong_follows_the_commit_of_what_nats_published(make_site):
    site = make_site("", ("amqp", "nats"), launcher=faults.LAUNCHER)
    parameters = pika.ConnectionParameters("127.0.0.1", site.port("amqp"))
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.queue_declare("kept", durable=True, arguments={"x-queue-type": "quorum"})
        channel.queue_bind("kept", "amq.topic", "a")
    with contextlib.closing(Raw(site.port("nats"))) as client:
        with faults.Faults(site).commits_held(b"precious") as held:
            client.send(b"PUB a 8\r\nprecious\r\nPING\r\n")
            held.wait_for_held_commit()
            assert not select.select([client.socket], [], [], 0.1)[0]
        assert client.file.readline() == b"PONG\r\n"
        site.restart(hard=True)
    with pika.BlockingConnection(parameters) as connection:
        assert connection.channel().basic_get("kept")[2] == b"precious"
