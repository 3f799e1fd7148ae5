"""Publishing and subscribing. Tests that take `either` also run against Mosquitto."""

import os
import subprocess

import pytest

from tests.adapters.mqtt.server import raw
from tests.support.install import debian_program
from tests.support.mqtt import V311
from tests.support.wait import wait_until


def test_a_message_arrives_at_the_lower_of_the_two_qos(either, connect, version, name):
    publisher, subscriber = connect(version=version), connect(version=version)
    for granted in range(3):
        assert subscriber.subscribe(f"{name}/{granted}", granted) == granted
        for qos in range(3):
            publisher.publish(f"{name}/{granted}", b"%d" % qos, qos)
            message = subscriber.receive()
            assert (message.topic, message.payload) == (f"{name}/{granted}", b"%d" % qos)
            assert (message.qos, message.retain, message.dup) == (min(qos, granted), False, False)


@pytest.mark.parametrize("qos", [0, 1, 2])
@pytest.mark.parametrize("clean", [True, False])
def test_messages_keep_their_order(either, connect, name, qos, clean):
    publisher, subscriber = connect(version=V311), connect(clean=clean)
    subscriber.subscribe(name, qos)
    sent = [b"%d" % number for number in range(300)]
    for payload in sent:
        publisher.send(name, payload, qos)
    assert subscriber.payloads(300) == sent


def test_bodies_of_every_size_of_length_field(either, connect, name):
    client = connect()
    client.subscribe(name)
    for size in (0, 1, *range(105, 130), *range(16_360, 16_386), 1 << 20, 2_097_152):
        body = os.urandom(size)
        client.publish(name, body)
        assert client.receive().payload == body


@pytest.mark.parametrize("qos", [0, 1])
@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("a/+", ["a/b", "a/", "a/*", "a/b.c"], ["a", "a/b/c", "a.b"]),
        ("a/#", ["a", "a/", "a/b/c"], ["ab", "b/a"]),
        ("+/+", ["/", "a/b"], ["a", "//"]),
        ("a/*", ["a/*"], ["a/b"]),
        ("a.b/+", ["a.b/c"], ["a/b/c", "a/b.c"]),
    ],
)
def test_wildcards(either, connect, name, qos, pattern, matching, others):
    client = connect()
    client.subscribe(f"{name}/{pattern}", qos)
    for topic in others + matching:
        client.publish(f"{name}/{topic}", topic)
    assert client.payloads(len(matching)) == [topic.encode() for topic in matching]


@pytest.mark.parametrize("qos", [0, 1])
def test_odd_topics_arrive_unchanged(either, connect, name, qos):
    """Case C1."""
    topics = ["foo.bar/baz", "spBv1.0/a", "/a//b/", "a b", "a/*", "x" * 300, "größe/温度", "100%/%2B"]
    publisher, exact, wide = connect(), connect(), connect()
    wide.subscribe("#", qos, retainHandling=2)
    for topic in topics:
        exact.subscribe(topic, qos)
        publisher.publish(topic, name)
    assert [exact.receive().topic for _ in topics] == topics
    heard = (message.topic for message in iter(wide.receive, None) if message.payload == name.encode())
    assert [next(heard) for _ in topics] == topics


@pytest.mark.parametrize("qos", [0, 1])
@pytest.mark.parametrize("pattern", ["#", "+/{}", "$share/{0}/+/{0}"])
def test_dollar_topics_are_hidden_from_leading_wildcards(either, connect, name, qos, pattern):
    publisher, wide, narrow = connect(), connect(), connect()
    publisher.publish(f"$app/{name}", name, retain=True)
    wide.subscribe(pattern.format(name), qos)
    narrow.subscribe(f"$app/{name}/#", qos)
    publisher.publish(f"$app/{name}", name)
    publisher.publish(f"app/{name}", name)
    assert next(m.topic for m in iter(wide.receive, None) if m.payload == name.encode()) == f"app/{name}"
    assert [narrow.receive().retain for _ in range(2)] == [True, False]


@pytest.mark.parametrize("levels", [(0, 0), (0, 1), (2, 1)])
def test_overlapping_subscriptions_get_one_copy(connect, name, levels):
    client = connect()
    client.subscribe(f"{name}/#", levels[0], identifier=7)
    client.subscribe(f"{name}/+", levels[1], identifier=268_435_455)
    for payload in (b"1", b"2"):
        client.publish(f"{name}/a", payload, 2)
    for payload in (b"1", b"2"):
        message = client.receive()
        assert (message.payload, message.qos) == (payload, max(levels))
        assert sorted(message.properties.SubscriptionIdentifier) == [7, 268_435_455]


def test_subscribing_again_replaces_the_subscription(either, connect, name):
    client = connect()
    for number, qos in enumerate([0, 1, 2, 0, 0, 1], 1):
        client.subscribe(name, qos, identifier=number)
        client.publish(name, b"%d" % number, 2)
        message = client.receive()
        assert (message.payload, message.qos) == (b"%d" % number, qos)
        assert message.properties.SubscriptionIdentifier == [number]


@pytest.mark.parametrize("qos", [0, 1])
def test_unsubscribing(either, connect, name, qos):
    client = connect()
    client.subscribe(f"{name}/a", qos)
    client.subscribe(f"{name}/b", qos)
    assert client.unsubscribe(f"{name}/a") == [0]
    assert client.unsubscribe(f"{name}/a") == [0x11]
    assert client.publish(f"{name}/a", b"a") == 0x10  # no matching subscribers
    assert client.publish(f"{name}/b", b"b") == 0
    assert client.receive().payload == b"b"


@pytest.mark.parametrize("qos", [0, 1])
def test_no_local(either, connect, name, qos):
    client, other = connect(), connect()
    client.subscribe(name, qos, noLocal=True)
    client.publish(name, b"own")
    other.publish(name, b"other")
    assert client.receive().payload == b"other"


@pytest.mark.parametrize("level", [0x83, 0x84])
def test_a_bridge_hears_no_echo_and_sees_the_retain_flag(either, connect, dial, name, level):
    bridge = dial(level).open(name)
    bridge.subscribe(name, 1)
    bridge.publish(name, b"own", 1)
    bridge.expect(raw.PUBACK)
    connect().publish(name, b"other", retain=True)
    message = bridge.receive()
    assert (message.payload, message.retain) == (b"other", True)


def test_properties_pass_unchanged(either, connect, name):
    given = {
        "PayloadFormatIndicator": 1,
        "ContentType": "text/plain",
        "ResponseTopic": "answers/v1.0",
        "CorrelationData": b"\xff\0",
        "UserProperty": [("b", "1"), ("a", "größe"), ("message-id", "m1"), ("b", "2"), ("", "")],
    }
    new, old = connect(), connect(version=V311)
    new.subscribe(name, 2)
    old.subscribe(name, 2)
    for qos in range(3):
        new.publish(name, b"body", qos, **given)
        told = new.receive().properties
        assert {key: getattr(told, key) for key in given} == given
        assert old.receive().payload == b"body"


def test_topic_aliases_from_the_client(either, connect, name):
    client = connect()
    assert client.told.TopicAliasMaximum >= 2
    client.subscribe(f"{name}/+")
    for topic, alias in [(f"{name}/a", 1), (f"{name}/b", 2), ("", 1), (f"{name}/c", 1), ("", 1), ("", 2)]:
        client.publish(topic, TopicAlias=alias)
    messages = [client.receive() for _ in range(6)]
    assert "".join(message.topic[-1] for message in messages) == "abaccb"
    assert not any(hasattr(message.properties, "TopicAlias") for message in messages)


def test_topic_aliases_to_the_client(connect, name):
    client = connect(TopicAliasMaximum=1, MaximumPacketSize=200)
    client.subscribe(f"{name}/+")
    client.publish(f"{name}/large", bytes(200))  # a packet that is never sent must set no alias
    for topic in "abab":
        client.publish(f"{name}/{topic}")
    told = [(m.topic, getattr(m.properties, "TopicAlias", None)) for m in (client.receive() for _ in range(4))]
    assert told == [(f"{name}/a", 1), (f"{name}/b", None), ("", 1), (f"{name}/b", None)]


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_maximum_packet_size_skips_only_the_large_message(either, connect, name, qos):
    publisher, subscriber = connect(), connect(MaximumPacketSize=100)
    subscriber.subscribe(name, qos)
    publisher.publish(name, bytes(100), qos)
    publisher.publish(name, b"small", qos)
    assert subscriber.receive().payload == b"small"


def test_receive_maximum(either, crossdock, connect, dial, name):
    subscriber = dial(5).open(name, properties=b"\x21\0\2")
    subscriber.subscribe(name, 1)
    publisher = connect()
    for number in range(4):
        publisher.publish(name, b"%d" % number)
    first, _ = subscriber.receive(), subscriber.receive()
    subscriber.expect_nothing()
    subscriber.send(raw.ack(raw.PUBACK, first.packet_id))
    assert subscriber.receive().payload == b"2"
    if either is crossdock:  # Mosquitto 2.0.11 sends more than the one acknowledgement made room for
        subscriber.expect_nothing()


def test_a_qos_2_message_fills_the_window_until_it_is_complete_or_refused(connect, dial, name):
    subscriber = dial(5).open(name, properties=b"\x21\0\1")
    subscriber.subscribe(name, 2)
    publisher = connect()
    for number in range(3):
        publisher.publish(name, b"%d" % number, 2)
    number = subscriber.receive().packet_id
    subscriber.send(raw.ack(raw.PUBREC, number))
    subscriber.expect_ack(raw.PUBREL, number)
    subscriber.expect_nothing()
    subscriber.send(raw.ack(raw.PUBCOMP, number))
    subscriber.send(raw.ack(raw.PUBREC, subscriber.receive().packet_id, b"\x80"))
    assert subscriber.receive().payload == b"2"


def test_an_old_client_gets_twenty_qos_2_messages_at_a_time(either, connect, dial, name):
    subscriber, publisher = dial().open(name), connect()
    subscriber.subscribe(name, 2)
    for _ in range(22):
        publisher.publish(name, b"", 2)
    assert len({subscriber.receive().packet_id for _ in range(20)}) == 20
    subscriber.expect_nothing()


def test_a_repeated_qos_2_publish_is_delivered_once(either, connect, dial, name):
    subscriber, publisher = connect(), dial().open(name)
    subscriber.subscribe(name, 2)
    for payload in (b"first", b"second"):  # under one id
        for dup in (False, True):
            publisher.publish(name, payload, 2, 9, dup=dup)
            publisher.expect_ack(raw.PUBREC, 9)
        publisher.send(raw.ack(raw.PUBREL, 9))
        publisher.expect_ack(raw.PUBCOMP, 9)
    assert subscriber.payloads(2) == [b"first", b"second"]


def test_unknown_packet_ids_are_answered(dial, name):
    client = dial(5).open(name)
    client.send(raw.ack(raw.PUBACK, 5), raw.ack(raw.PUBCOMP, 6), raw.ack(raw.PUBREC, 7))
    assert client.expect_ack(raw.PUBREL, 7) == 0x92
    client.send(raw.ack(raw.PUBREL, 8))
    assert client.expect_ack(raw.PUBCOMP, 8) == 0x92


def test_a_client_may_send_everything_at_once_and_leave(connect, dial, name):
    subscriber, hasty = connect(), dial()
    subscriber.subscribe(name)
    hasty.send(raw.connect(name, will=(name, "will", 0)), raw.publish(name, b"hello"), b"\xe0\0")
    hasty.socket.shutdown(1)
    assert [first >> 4 for first, _ in hasty.rest()] == [raw.CONNACK]
    subscriber.publish(name, b"end")
    assert subscriber.payloads(2) == [b"hello", b"end"]


def test_packets_may_come_byte_by_byte(either, dial, name):
    client, body = dial(), os.urandom(200)
    for byte in raw.connect(name) + raw.subscribe(name) + raw.publish(name, body):
        client.send(bytes([byte]))
    client.expect(raw.CONNACK)
    client.expect(raw.SUBACK)
    assert client.receive().payload == body


def test_system_figures(either, connect):
    client = connect()
    client.subscribe("$SYS/broker/uptime")
    message = client.receive()
    assert message.retain and message.payload.endswith(b" seconds")


def test_only_the_site_publishes_under_sys(either, connect):
    assert connect().publish("$SYS/broker/uptime", b"forged") == 0x87


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["mqttv31", "mqttv311", "mqttv5"])
def test_mosquitto_pub_and_sub(crossdock, mosquitto, connect, name, dialect):
    def command(program, *more):
        where = ["-h", "127.0.0.1", "-p", str(crossdock.port("mqtt")), "-V", dialect, "-q", "2"]
        return [debian_program(program, "mosquitto-clients"), *where, *more]

    subscribe = command("mosquitto_sub", "-t", f"{name}/#", "-c", "-i", name)
    subprocess.run([*subscribe, "-E"], check=True, timeout=30)
    lines = b"".join(b"%d\n" % number for number in range(50))
    subprocess.run(command("mosquitto_pub", "-t", f"{name}/a", "-l"), input=lines, check=True, timeout=30)
    assert subprocess.run([*subscribe, "-C", "50"], capture_output=True, check=True, timeout=30).stdout == lines


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["mqttv311", "mqttv50"])
def test_a_mosquitto_bridge_passes_messages_both_ways_without_echo(
    crossdock, mosquitto, connect, tmp_path, name, dialect
):
    config = f"""connection {name}
address 127.0.0.1:{crossdock.port("mqtt")}
bridge_protocol_version {dialect}
notifications false
topic {name}/# both 2"""
    with type(mosquitto)(tmp_path, config) as bridged:
        here, there = connect(), connect(to=bridged)
        wait_until(lambda: here.publish(f"{name}/probe") == 0, what="the bridge to subscribe")
        for client in (here, there):
            client.subscribe(f"{name}/data", 2, retainAsPublished=True)
        for number, publisher in enumerate([here, there] * 3):
            publisher.publish(f"{name}/data", b"%d" % number, 2, retain=True)
            for message in (here.receive(), there.receive()):
                assert (message.payload, message.retain) == (b"%d" % number, True)
