"""A full room for retained messages."""

import secrets

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.support.mqtt import V5, MqttClient, retained_at
from tests.support.wait import wait_until
from tests.system.federation.mesh import Mesh
from tests.system.pressure.support import KIB, SMALL, consume

INBOX = "queues: {inbox: {bind: {topic: 't/#'}}}\n"
VALUE = bytes(256 * KIB)
QUOTA_EXCEEDED = 0x97
IN_MEMORY = "store: memory\n"  # where values take room, and not only their topics


def retain(site, topic, value=VALUE):
    with MqttClient(site.port("mqtt"), version=V5) as client:
        return client.publish(topic, value, retain=True)


def fill(site):
    assert QUOTA_EXCEEDED in (retain(site, f"filler/{number}") for number in range(40))


def long_topic(prefix, size):
    return f"{prefix}/{secrets.token_urlsafe(size)[:size]}"


def fill_with_topics(site):
    with MqttClient(site.port("mqtt"), version=V5) as client:
        assert QUOTA_EXCEEDED in (client.publish(long_topic("filler", 30 * KIB), b"1", retain=True) for _ in range(400))


def not_retained(site):
    return site.http("GET", "/v1/drops").json().get("not retained", 0)


def test_a_reload_leaves_the_room_full(make_site):
    site, one_more = make_site(SMALL), long_topic("one", 60 * KIB)
    fill_with_topics(site)
    site.rewrite("limits: {memory: 128MiB, connections: 50}")
    assert site.http("POST", "/v1/reload").status == 200
    assert retain(site, one_more) == QUOTA_EXCEEDED
    site.rewrite("limits: {memory: 256MiB}")
    assert site.http("POST", "/v1/reload").status == 200
    assert retain(site, one_more) != QUOTA_EXCEEDED


@pytest.mark.parametrize("kind", ["shovels", "federation"])
def test_a_link_delivers_a_value_that_finds_no_room_and_goes_on(make_site, kind):
    hub = make_site(f"site: hub\n{IN_MEMORY}{SMALL}{INBOX}")
    ends = "from: {topic: 't/#'}, to: {remote: hub, exchange: amq.topic}"
    entry = ends if kind == "shovels" else "remote: hub, topic: 't/#', direction: push"
    edge = make_site(f"site: edge\n{remote('hub', hub.port('http'))}{kind}:\n  move: {{{entry}, {QUICK_RETRY}}}\n")
    link_of(edge, state="running")
    retain(edge, "t/a", b"old")
    assert consume(hub, "inbox", 1) == [b"old"]
    fill(hub)
    retain(edge, "t/a")
    retain(edge, "t/b", b"small")
    assert consume(hub, "inbox", 2, timeout=10) == [VALUE, b"small"]
    assert not_retained(hub) == 1
    assert retained_at(hub, "t/#") == {"t/b": b"small"}


def test_a_snapshot_delivers_such_a_value_once_and_retains_it_when_there_is_room(make_site, make_line):
    mesh = Mesh(make_site, make_line, "ab", "topic: 't/#', direction: push, buffer: {max_age: 50ms}", b=SMALL + INBOX)
    fill_with_topics(mesh.b)
    topic = long_topic("t", 60 * KIB)
    mesh.b.stop()
    mesh.link("ab", state="retrying")
    retain(mesh.a, topic)
    mesh.link("ab", backlog=0)  # so only a snapshot can bring it
    mesh.a.rewrite(mesh.a.file.read_text().replace("50ms", "1h"))
    mesh.a.restart()
    mesh.b.start()
    assert consume(mesh.b, "inbox", 1, timeout=10) == [VALUE]
    mesh.a.restart()
    wait_until(lambda: mesh.link("ab")["duplicates"])
    assert not_retained(mesh.b) == 1
    mesh.b.rewrite(mesh.b.file.read_text().replace("128MiB", "256MiB"))
    assert mesh.b.http("POST", "/v1/reload").status == 200
    mesh.a.restart()
    wait_until(lambda: retained_at(mesh.b, "t/#") == {topic: VALUE})


def test_a_will_that_finds_no_room_is_delivered(make_site):
    site = make_site(IN_MEMORY + SMALL + INBOX)
    fill(site)
    assert QUOTA_EXCEEDED in (retain(site, f"small/{number}", bytes(30 * KIB)) for number in range(10))
    MqttClient(site.port("mqtt"), will={"topic": "t/gone", "payload": bytes(60 * KIB), "qos": 1, "retain": True}).cut()
    assert consume(site, "inbox", 1, timeout=10) == [bytes(60 * KIB)]
    assert not_retained(site) == 1
