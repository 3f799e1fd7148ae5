"""MQTT beside AMQP, over a WebSocket and across a link."""

import pika
import pytest

from tests.support.mqtt import V5, MqttClient
from tests.support.wait import wait_until


@pytest.fixture
def amqp(crossdock):
    with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", crossdock.port("amqp"))) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def listen(amqp, key):
    queue = amqp.queue_declare("", exclusive=True).method.queue
    amqp.queue_bind(queue, "amq.topic", key)
    return lambda: wait_until(lambda: next((got for got in [amqp.basic_get(queue, auto_ack=True)] if got[0]), None))


def test_topics_become_keys(connect, amqp, name):
    """Case C1."""
    keys = {"foo.bar/baz": "foo/bar.baz", "spBv1.0/a": "spBv1/0.a", "/a//b/": ".a..b.", "a b": "a b", "a/*": "a.*"}
    client, get = connect(), listen(amqp, f"{name}.#")
    for topic, key in keys.items():
        client.publish(f"{name}/{topic}")
        assert get()[0].routing_key == f"{name}.{key}"
    client.publish(f"{name}/{'x' * 300}", b"long")
    assert get()[2] == b"long"


@pytest.mark.parametrize("qos", [0, 1])
def test_a_key_that_is_no_topic_is_escaped(connect, amqp, name, qos):
    topics = {b"a+b.#": "a%2Bb/%23", b"a\0\n": "a%00%0A", b"\xff.\xc3\xa4": "%FF/ä", b"": "%"}
    client = connect()
    client.subscribe("#", qos, retainHandling=2)
    for key in (b"$hidden", *topics):
        amqp.basic_publish("amq.topic", key, name.encode())
    heard = (message.topic for message in iter(client.receive, None) if message.payload == name.encode())
    assert [next(heard) for _ in topics] == list(topics.values())


def test_amqp_properties_in_mqtt(connect, amqp, name):
    client = connect()
    client.subscribe(name, 2)
    headers = {"n": -1, "raw": b"\xff", "lines": "a\nb", "table": {"x": [1]}, "long": "ä" * 40_000}
    given = pika.BasicProperties("a/b", None, headers, 2, None, "c1", None, "60000", "m1", app_id="app")
    amqp.basic_publish("amq.topic", name, b"body", given)
    message = client.receive()
    told = message.properties
    assert (message.qos, told.ContentType, told.CorrelationData) == (1, "a/b", b"c1")
    assert 0 < told.MessageExpiryInterval <= 60
    assert told.UserProperty == [
        ("message-id", "m1"),
        ("app-id", "app"),
        ("n", "-1"),
        ("raw", "base64:/w=="),
        ("lines", "a%0Ab"),
        ("table", '{"x":[1]}'),
        ("long", "ä" * 32_767),
        ("long", "ä" * 7233),
    ]
    amqp.basic_publish("amq.topic", name, b"transient", pika.BasicProperties(expiration="0"))
    assert client.receive().qos == 0


def test_mqtt_properties_in_amqp(connect, amqp, name):
    get, pairs = listen(amqp, name), [("message-id", "m1"), ("a", "1"), ("b", "größe"), ("a", "2")]
    connect().publish(name, b"", 2, ContentType="a/b", MessageExpiryInterval=60, UserProperty=pairs)
    told = get()[1]
    assert (told.message_id, told.content_type, told.delivery_mode, told.expiration) == ("m1", "a/b", 2, "60000")
    assert told.headers == {"a": ["1", "2"], "b": "größe"}


def test_headers_set_on_the_way_are_merged(connect, amqp, name):
    arguments = {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.topic", "x-dead-letter-routing-key": f"{name}.dead"}
    amqp.queue_bind(amqp.queue_declare("", exclusive=True, arguments=arguments).method.queue, "amq.topic", name)
    client = connect()
    client.subscribe(f"{name}/dead", 2)
    client.publish(name, b"", 2, PayloadFormatIndicator=1, UserProperty=[("message-id", "m1"), ("a", "b")])
    message = client.receive()
    assert (message.qos, message.properties.PayloadFormatIndicator) == (2, 1)
    assert message.properties.UserProperty[:2] == [("message-id", "m1"), ("a", "b")]
    assert '"reason":"expired"' in dict(message.properties.UserProperty)["x-death"]


def test_requests_and_replies_in_both_directions(connect, amqp, name):
    client, get = connect(), listen(amqp, f"{name}.to-amqp")
    client.subscribe(f"{name}/to-mqtt")
    client.publish(f"{name}/to-amqp", ResponseTopic=f"{name}/to-mqtt", CorrelationData=b"c1")
    request = get()[1]
    queue = amqp.queue_declare("", exclusive=True).method.queue
    amqp.basic_publish("", request.reply_to, b"", pika.BasicProperties(correlation_id="c1", reply_to=queue))
    told = client.receive().properties
    assert told.CorrelationData == b"c1"
    client.publish(told.ResponseTopic, b"answer")
    assert amqp.basic_get(queue, auto_ack=True)[2] == b"answer"


def test_system_figures_stay_within_mqtt(connect, amqp, name):
    client, get = connect(), listen(amqp, "$SYS.#")
    client.subscribe(f"{name}/end")
    client.subscribe("#", retainHandling=2)
    client.subscribe("$SYS/broker/clients/+")
    figures = {m.topic.rpartition("/")[2]: int(m.payload) for m in (client.receive() for _ in range(3))}
    assert figures["total"] == figures["connected"] + figures["disconnected"]
    amqp.basic_publish("amq.topic", "$SYS.broker.clients.total", b"forged")
    assert get()[2] == b"forged"
    client.publish(f"{name}/end", b"end")
    assert b"forged" not in list(iter(lambda: client.receive().payload, b"end"))


@pytest.mark.slow
def test_system_figures_are_sent_again_when_they_change(connect, name):
    client = connect()
    client.subscribe("$SYS/broker/publish/messages/received")
    before = int(client.receive().payload)
    client.publish(name)
    update = client.receive()
    assert int(update.payload) > before and not update.retain


def test_deleting_its_queue_ends_a_session(connect, amqp, name):
    client = connect(name, clean=False, user="ann")
    client.subscribe(name)
    amqp.queue_delete(f"amq.mqtt.ann/{name}")
    assert client.wait_for_end() == 0x98
    assert not connect(name, clean=False, user="ann").session_present


def test_a_session_moves_between_tcp_and_websocket(crossdock, connect, name):
    with connect(name, clean=False) as plain:
        plain.subscribe(name, 2)
    connect().publish(name, bytes(200_000), 2)
    with MqttClient(crossdock.port("http"), name, version=V5, clean=False, websocket_path="/ws") as web:
        web.publish(name, b"own", 2)
        assert web.payloads(2) == [bytes(200_000), b"own"]


def test_mqtt_to_mqtt_across_sites_changes_nothing(crossdock, make_site, connect, name):
    routes = f"""
    site: edge
    remotes:
      hq: crossdock://127.0.0.1:{crossdock.port("http")}
    shovels:
      up: {{from: {{topic: "{name}/#"}}, to: {{remote: hq, exchange: amq.topic}}}}
    """
    given = {"PayloadFormatIndicator": 1, "ResponseTopic": "a.b/c", "UserProperty": [("message-id", "m"), ("a", "1")]}
    subscriber = connect(name)
    subscriber.subscribe(f"{name}/#", 2, noLocal=True, retainAsPublished=True)
    publisher = connect(name, to=make_site(routes))  # the same client id at another site is another client
    for qos in range(3):
        publisher.publish(f"{name}/v1.0//{qos}", b"body", qos, retain=True, MessageExpiryInterval=600, **given)
        message = subscriber.receive()
        assert (message.topic, message.qos, message.retain) == (f"{name}/v1.0//{qos}", qos, True)
        assert {key: getattr(message.properties, key) for key in given} == given
        assert 500 < message.properties.MessageExpiryInterval <= 600
