import time
from contextlib import closing

import pytest

from tests.adapters.mqtt.server import raw
from tests.support.wait import wait_until


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_a_new_subscription_gets_the_retained_messages(either, connect, version, name, qos):
    """Case R5."""
    publisher, subscriber = connect(version=version), connect(version=version)
    publisher.publish(f"{name}/1", b"old", 1, retain=True)
    publisher.publish(f"{name}/1", b"one", 1, retain=True)
    publisher.publish(f"{name}/2", b"two", 2, retain=True)
    publisher.publish(f"{name}/2/deeper", b"three", retain=True)
    subscriber.subscribe(f"{name}/+", qos)
    found = {(m.payload, m.qos, m.retain) for m in (subscriber.receive(), subscriber.receive())}
    assert found == {(b"one", min(qos, 1), True), (b"two", qos, True)}
    publisher.publish(f"{name}/1", b"live", retain=True)
    live = subscriber.receive()
    assert (live.payload, live.retain) == (b"live", False)


def test_an_empty_message_clears_and_is_delivered(either, connect, name):
    early, late = connect(), connect()
    early.publish(name, b"value", retain=True)
    early.subscribe(name)
    early.publish(name, b"", retain=True)
    assert early.payloads(2) == [b"value", b""]
    late.subscribe(name)
    late.publish(name, b"end")
    assert late.receive().payload == b"end"


@pytest.mark.parametrize("qos", [0, 1])
@pytest.mark.parametrize(("handling", "copies"), [(0, 2), (1, 1), (2, 0)])
def test_retain_handling(either, connect, name, qos, handling, copies):
    client = connect()
    client.publish(name, b"value", retain=True)
    for _ in range(2):
        client.subscribe(name, qos, retainHandling=handling)
    client.publish(name, b"end")
    assert client.payloads(copies + 1) == [b"value"] * copies + [b"end"]


@pytest.mark.parametrize("qos", [0, 1])
def test_retain_as_published_and_identifiers(either, connect, name, qos):
    client = connect()
    client.publish(name, b"value", retain=True, ContentType="a/b")
    client.subscribe(name, qos, identifier=5, retainAsPublished=True)
    told = client.receive().properties
    assert (told.SubscriptionIdentifier, told.ContentType) == ([5], "a/b")
    for retain in (True, False):
        client.publish(name, b"live", retain=retain)
        assert client.receive().retain == retain


def test_the_suback_comes_first(either, connect, dial, name):
    connect().publish(name, b"value", retain=True)
    for qos in (0, 1):
        client = dial().open(f"{name}-{qos}", clean=False)
        client.subscribe(name, qos)
        assert client.receive().retain


def test_retained_messages_expire(either, connect, name):
    client = connect()
    client.publish(f"{name}/short", b"short", retain=True, MessageExpiryInterval=1, UserProperty=("a", "b"))
    client.publish(f"{name}/long", b"long", retain=True, MessageExpiryInterval=600, UserProperty=("a", "b"))
    time.sleep(2.05)  # Mosquitto counts in whole seconds
    client.subscribe(f"{name}/+")
    client.publish(f"{name}/end", b"end")
    kept, end = client.receive(), client.receive()
    assert (kept.payload, end.payload) == (b"long", b"end")
    assert 500 < kept.properties.MessageExpiryInterval < 600
    assert kept.properties.UserProperty == [("a", "b")]


def retain_all(client, name, count, body, qos=0):
    client.send(*(raw.publish(f"{name}/{n:04}", body, qos, n + 1, retain=True) for n in range(count)))
    client.publish(f"{name}-end", qos=1, packet_id=count + 1)
    for _ in range(count * qos + 1):
        client.expect(raw.PUBACK)


@pytest.mark.parametrize("clean", [True, False])
def test_more_retained_than_a_buffer_holds_all_arrive_and_never_after_a_newer_value(connect, dial, name, clean):
    count, publisher = 3000, dial().open(f"{name}-p")
    retain_all(publisher, name, count, bytes(5000))
    subscriber = dial(receive_buffer=4096).open(name, clean)
    subscriber.subscribe(f"{name}/+")
    newer = [f"{name}/{n:04}".encode() for n in (0, count - 2, count - 1)]
    for topic, is_retained in zip(newer, (True, True, False), strict=True):
        connect().publish(topic.decode(), b"newer", retain=is_retained)
    messages = [subscriber.receive() for _ in range(count + 1)]
    subscriber.expect_nothing()
    assert len({message.topic for message in messages}) == count
    by_topic = [[(m.payload, m.retain) for m in messages if m.topic == topic] for topic in newer]
    assert by_topic == [[(bytes(5000), True), (b"newer", False)], [(b"newer", False)], [(b"newer", False)]]
    subscriber.close()
    retain_all(publisher, name, count, b"")


def test_what_a_client_leaves_unread_is_counted(crossdock, dial, name):
    def counted():
        return crossdock.http("GET", "/v1/drops").json().get("it left before its retained messages were sent", 0)

    count, publisher, before = 3000, dial().open(f"{name}-p"), counted()
    retain_all(publisher, name, count, bytes(5000))
    subscriber = dial(receive_buffer=4096).open(name)
    subscriber.send(raw.subscribe(f"{name}/#"), raw.packet(0xE0))
    got = sum(first >> 4 == raw.PUBLISH for first, _ in subscriber.rest())
    assert got < count
    wait_until(lambda: counted() - before + got == count)
    retain_all(publisher, name, count, b"")


@pytest.mark.parametrize("qos", [0, 1])
def test_a_few_values_on_disk_come_before_what_follows_the_subscribe(make_site, qos):
    site = make_site()
    with closing(raw.Raw(site.port("mqtt")).open("publisher")) as publisher:
        retain_all(publisher, "t", 3, b"old", 1)
    site.restart(hard=True)
    with closing(raw.Raw(site.port("mqtt")).open("subscriber")) as client:
        client.send(raw.subscribe("t/#", qos), raw.publish("t/0002", b"new", retain=True))
        client.expect(raw.SUBACK)
        assert [client.receive().payload for _ in range(4)] == [b"old"] * 3 + [b"new"]


def test_a_stored_session_gets_all_values_though_it_leaves_and_the_site_is_killed(make_site):
    site, count = make_site(), 5000
    with closing(raw.Raw(site.port("mqtt")).open("publisher")) as publisher:
        retain_all(publisher, "t", count, b"value", 1)
    with closing(raw.Raw(site.port("mqtt")).open("device", clean=False)) as device:
        device.subscribe("t/#", 1)
    site.restart(hard=True)
    topics = []
    with closing(raw.Raw(site.port("mqtt")).open("device", clean=False)) as device:
        for _ in range(count):
            message = device.receive()
            device.send(raw.ack(raw.PUBACK, message.packet_id))
            topics.append((message.topic, message.retain))
        device.expect_nothing()
    assert topics == [(b"t/%04d" % number, True) for number in range(count)]


def test_every_filter_of_one_subscribe_is_searched_among_many_retained(dial, name):
    client = dial().open(name)
    client.send(*(raw.publish(f"{name}/{n}/x", b"value", retain=True) for n in range(2500)))
    client.send(raw.packet(0x82, b"\0\1", *(raw.string(f"{name}/{n}/+") + bytes([n % 2]) for n in range(6))))
    assert client.expect(raw.SUBACK)[2:] == bytes([0, 1] * 3)
    assert {client.receive().topic for _ in range(6)} == {f"{name}/{n}/x".encode() for n in range(6)}
    client.send(raw.packet(0xA2, b"\0\1", *(raw.string(f"{name}/{n}/+") for n in range(6))))
    client.expect(raw.UNSUBACK)
    client.send(*(raw.publish(f"{name}/{n}/x", retain=True) for n in range(2500)))
    client.expect_nothing()
