"""What outlives a connection: MQTT sessions, wills, retained messages and durable subscriptions."""

import pytest

from tests.support.mqtt import MqttClient
from tests.system.access.actors import PASSWORD, TOPICS, Denied, topic_of, unique
from tests.system.access.conftest import PROTOCOLS, users


@pytest.mark.parametrize("protocol", ["mqtt", "mqtt-qos0"])
def test_a_wider_mqtt_filter_gets_just_what_is_granted(act, protocol):
    admin, device, name = act("mqtt", "admin"), act(protocol, "device"), unique()
    for owner in ("another", "device"):
        admin.publish(TOPICS, f"own.{owner}.{name}", f"retained for {owner}", retain=True)
    device.listen(TOPICS, f"*.*.{name}")
    for owner in ("another", "device"):
        admin.publish(TOPICS, f"own.{owner}.{name}", f"for {owner}")
    assert device.client.payloads(2) == [b"retained for device", b"for device"]
    assert device.client.unsubscribe(f"+/+/{name}") == [0]
    for owner in ("another", "device"):
        admin.publish(TOPICS, f"own.{owner}.{name}", retain=True)
    device.listen(TOPICS, f"own.device.{name}.end")
    admin.publish(TOPICS, f"own.device.{name}.end", "end")
    assert device.client.payloads(1) == [b"end"]


def test_mqtt_3_is_refused_in_its_own_way(closed_site):
    with MqttClient(closed_site.port("mqtt"), user="device", password=PASSWORD) as client:
        assert client.subscribe("own/another/#") == 0x80
        with pytest.raises(ConnectionError):
            client.publish("own/another/a")


def test_shared_and_system_filters_need_the_right(act):
    client = act("mqtt", "device").client
    wanted = ("$share/g/own/device/#", "$share/g/own/#", "$SYS/#")
    assert [client.subscribe(text) for text in wanted] == [1, 0x87, 0x87]


@pytest.mark.parametrize(
    ("client", "own"), [("a", "a"), ("#", None), ("+", None), ("*", "*"), ("a.b", "a.b"), ("a/b", None)]
)
def test_a_client_id_stands_for_itself(act, client, own):
    device = act("mqtt", "fleet", client_id=client).client
    for level in ("a", "*", "a.b", "a/b", "z"):
        is_own = level == own or (own == "a" and level == "a/b")
        assert (device.publish(f"fleet/{level}/x") < 0x80) == is_own, level
        assert (device.subscribe(f"fleet/{level}/y") < 0x80) == is_own, level


def test_a_will_is_judged_at_connect_and_stamped(act):
    with pytest.raises(Denied, match="0x87"):
        act("mqtt", "device", will={"topic": "own/another/gone", "payload": "x"})
    admin, key = act("amqp", "admin"), f"own.device.{unique()}"
    admin.listen(TOPICS, key)
    will = {"topic": topic_of(key), "payload": "gone", "UserProperty": [("x-crossdock-user", "admin")]}
    for user, shown in (("device", ""), ("stamped", "stamped")):
        act("mqtt", user, will=will).client.cut()
        assert admin.hear().headers["x-crossdock-user"] == shown


def test_another_user_gets_a_session_of_its_own(act):
    name = unique()
    first = act("mqtt", "device", client_id=name, clean=False)
    first.listen(TOPICS, f"own.device.{name}")
    assert not act("mqtt", "wide", client_id=name, clean=False).client.session_present
    first.publish(TOPICS, f"own.device.{name}", b"still here")
    assert first.hear().body == b"still here"


def test_the_queues_of_subscriptions_and_links_are_private(act):
    name, link = unique(), act("link", "device")
    act("mqtt", "device", client_id=name, clean=False).listen(TOPICS, "own.device.private")
    link.listen(TOPICS, "own.device.private")
    session, buffer = f"amq.mqtt.device/{name}", f"crossdock.device.{link.link}"
    for queue in (session, buffer):
        act("amqp", "admin").call("queue_declare", queue, passive=True)
    for queue in (session, buffer, "stomp-subscription-x"):
        for protocol in ("amqp", "amqp10", "stomp", "http", "link"):
            with pytest.raises(Denied, match="belongs to a subscription or a link"):
                act(protocol, "free").consume(queue)


def test_durable_stomp_subscriptions_of_one_id_are_apart(act):
    key, terms = f"own.device.{unique()}", {"id": "same", "durable": "true", "ack": "client"}
    subscribers = [act("stomp", user) for user in ("device", "wide")]
    for subscriber in subscribers:
        subscriber.listen(TOPICS, key, **terms)
    act("http", "admin").publish(TOPICS, key, b"one")
    assert [subscriber.hear().body for subscriber in subscribers] == [b"one", b"one"]


def test_what_was_collected_under_a_lost_right_is_not_delivered(make_site, at):
    def routes(patterns):
        return users({"admin": "role: admin", "device": f"read: amq.fanout, subscribe: {{key: {patterns}}}"})

    site = make_site(routes('["a.#", "b.#"]'), PROTOCOLS, auth=("admin", PASSWORD))
    wide, exact = (at(site, "mqtt", "device", client_id=name, clean=False) for name in ("wide", "exact"))
    wide.listen(TOPICS, "#")
    for pattern in ("a.#", "b.#", "$share.g.a.#"):
        exact.listen(TOPICS, pattern)
    link = at(site, "link", "device")
    first, second = link.link, unique()
    for link.link in (first, second):
        link.request(None, TOPICS, [b"a.#", b"b.#"])
    site.stop()
    site.rewrite(routes('["b.#", "c.#"]'))
    admin = at(site.start(), "http", "admin")
    for key in ("a.1", "b.1"):
        admin.publish(TOPICS, key, key.encode())
    wide, exact = (at(site, "mqtt", "device", client_id=name, clean=False) for name in ("wide", "exact"))
    assert (wide.hear().body, exact.hear().body) == (b"b.1", b"b.1")
    for key in ("a.2", "c.2", "b.2"):
        admin.publish(TOPICS, key, key.encode())
    assert (wide.client.payloads(2), exact.hear().body) == ([b"c.2", b"b.2"], b"b.2")
    assert "lost a subscription" in site.log()

    again = at(site, "link", "device", links=[first, second])
    again.link = first
    with pytest.raises(Denied, match="link's buffer"):
        again.consume(f"crossdock.device.{link.link}")
    again.listen(TOPICS, "b.#")
    assert [again.hear().body for _ in range(2)] == [b"b.1", b"b.2"]
    again.link = second
    again.listen("amq.fanout", "#")
    admin.publish("amq.fanout", "a.3", b"a.3")
    assert [again.hear().body for _ in range(3)] == [b"b.1", b"b.2", b"a.3"]
