"""Devices at an edge reach a consumer at headquarters, once and in order, whatever is cut or killed."""

import os
import random
import threading
import time

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.mqtt import V5, MqttClient, retained_at
from tests.support.wait import wait_until

EDGE = """
site: plant-1
listen:
  mqtt: ${MQTT_PORT}
  http: ${HTTP_PORT}
remotes:
  hq: crossdock://plant-1:${HQ_PASSWORD}@127.0.0.1:${LINE_PORT}
shovels:
  telemetry:
    from: {topic: "sensors/#"}
    to: {remote: hq, exchange: telemetry, key: "{site}.{key}"}
"""
HQ = """
site: hq
listen:
  amqp: ${AMQP_PORT}
  stomp: ${STOMP_PORT}
  http: ${HTTP_PORT}
users:
  admin: {password: "${ADMIN_PASSWORD}", role: admin}
  plant-1: {password: "${HQ_PASSWORD}"}
exchanges:
  telemetry: topic
queues:
  readings:
    bind: {exchange: telemetry, key: "*.sensors.#"}
"""
PASSWORDS = {"HQ_PASSWORD": "p@ss/word", "ADMIN_PASSWORD": "admin secret"}


def test_readings_cross_once_and_in_order_through_a_cut_and_two_kills(make_site, make_line):
    hq = make_site(HQ, env=PASSWORDS, auth=("admin", "admin secret"))
    line = make_line(hq.port("http"))
    edge = make_site(EDGE, env={**PASSWORDS, "LINE_PORT": str(line.port)})

    def publish(bodies):
        with MqttClient(edge.port("mqtt")) as device:
            for body in bodies:
                device.publish("sensors/boiler/temp", body)

    publish(numbered(50))
    line.cut()
    publish(numbered(50, 50))
    edge.restart(hard=True)
    line.restore()
    publish(numbered(50, 100))
    hq.restart(hard=True)
    publish(numbered(50, 150))
    link_of(edge, "telemetry", backlog=0, moved=200)
    assert amqp.depth(hq, "readings") == 200
    got = amqp.take(hq, "readings", 200)
    assert bodies_of(got) == numbered(200)
    assert {message.key for message in got} == {"plant-1.sensors.boiler.temp"}


def test_two_sites_that_forward_a_topic_to_each_other_do_not_echo(make_site, make_line):
    a, b = make_site("site: a", start=False), make_site("site: b", start=False)
    lines = [make_line(b.port("http")), make_line(a.port("http"))]
    shovel = f'shovels: {{move: {{from: {{topic: "t/#"}}, to: {{remote: other, topic: "{{key}}"}}, {QUICK_RETRY}}}}}'
    for site, line in zip((a, b), lines, strict=True):
        site.rewrite(site.file.read_text() + remote("other", line.port) + shovel)
        site.start()
    with MqttClient(a.port("mqtt")) as at_a, MqttClient(b.port("mqtt")) as at_b:
        for client in (at_a, at_b):
            client.subscribe("t/#")
        at_a.publish("t/x", b"once")
        link_of(a, moved=1, backlog=0)
        link_of(b, dropped=1, moved=0, backlog=0)
        at_b.publish("t/x", b"end")
        assert at_a.payloads(2) == at_b.payloads(2) == [b"once", b"end"]


def test_a_retained_value_crosses_once_however_many_reconnects_fail(linked):
    pair = linked('topic: "cfg/#"', 'topic: "{key}"', b='queues: {in: {bind: {topic: "cfg/#"}}}')
    with MqttClient(pair.a.port("mqtt")) as device:
        device.publish("cfg/x", b"on", retain=True)
    pair.link(moved=1, backlog=0)
    pair.line.stall(new=True)
    wait_until(lambda: pair.line.reset() or pair.line.connections > 20, 60)
    pair.line.restore()
    pair.link(state="running", moved=1, backlog=0)
    assert amqp.depth(pair.b, "in") == 1
    assert retained_at(pair.b, "cfg/#") == {"cfg/x": b"on"}


def test_a_retained_value_that_is_cleared_during_a_cut_is_cleared_on_the_far_side(linked):
    pair = linked('topic: "cfg/#"', 'topic: "{key}"')
    with MqttClient(pair.a.port("mqtt")) as device:
        device.publish("cfg/x", b"on", retain=True)
        pair.link(moved=1)
        pair.line.cut()
        device.publish("cfg/x", b"", retain=True)
    pair.line.restore()
    pair.link(moved=2)
    assert retained_at(pair.b, "cfg/#") == {}


def test_a_new_buffer_starts_from_the_retained_values(linked):
    pair = linked('topic: "cfg/#"', 'topic: "{key}"', start=False)
    routes = pair.a.file.read_text()
    pair.a.rewrite("site: a")
    with MqttClient(pair.a.start().port("mqtt")) as device:
        device.publish("cfg/x", b"on", retain=True)
        device.publish("other", b"no", retain=True)
    pair.a.rewrite(routes)
    pair.a.restart()
    pair.b.start()
    pair.link(moved=1, backlog=0)
    assert retained_at(pair.b, "#") == {"cfg/x": b"on"}


def test_odd_topics_cross_a_link_unchanged(pushing):
    pair = pushing('topic: "#"', 'topic: "{key}"')
    topics = ["foo.bar/baz", "spBv1.0/a", "/a//b/", "a b", "a/*", "x" * 300]
    with MqttClient(pair.a.port("mqtt")) as device, MqttClient(pair.b.port("mqtt")) as subscriber:
        subscriber.subscribe("#")
        for topic in topics:
            device.publish(topic, b"x")
        assert [subscriber.receive().topic for _ in topics] == topics


class Device(threading.Thread):
    """Sends again, under the same ids, what was not acknowledged."""

    def __init__(self, port, name):
        super().__init__(name=name, daemon=True)
        self.port, self.sent, self.should_finish = port, 0, False

    def run(self):
        is_sure = True
        while not (self.should_finish and is_sure):
            is_sure = False
            try:
                with MqttClient(self.port, version=V5) as client:
                    while not (self.should_finish and is_sure):
                        is_sure = False
                        self._send_some(client)
                        is_sure = True
                        time.sleep(0.03)  # flat out, it would only pile up messages behind each fault
            except OSError:
                time.sleep(0.05)

    def _send_some(self, client):
        numbers = range(self.sent, self.sent + 20)
        ids = [client.send(f"t/{self.name}", b"%d" % n, UserProperty=("message-id", str(n))) for n in numbers]
        assert [client.wait_for_answer(number) for number in ids] == [0] * len(ids)
        self.sent = numbers.stop


@pytest.mark.slow
@pytest.mark.parametrize("seed", os.environ.get("SEEDS", "1").split(","))
def test_random_cuts_and_kills_under_load_lose_and_repeat_nothing(linked, seed):
    """Others are tried with `SEEDS=2,3,4`. Messages without ids go beside the devices', for dedup to hide no fault."""
    choose = random.Random(seed)
    pair = linked('topic: "t/#"', settings=f"window: {choose.choice([8, 100, 8192])}", heartbeat="200ms", timeout="2s")
    pair.link(state="running")  # a first try may time out, and until one succeeds nothing collects for a puller
    devices = [Device(pair.a.port("mqtt"), f"device{number}") for number in range(2)]
    for device in devices:
        device.start()
    faults = [
        lambda: pair.a.restart(hard=True),
        lambda: pair.b.restart(hard=True),
        lambda: pair.a.restart(),
        pair.line.reset,
        pair.line.drop_near_side,
        pair.line.cut,
        pair.line.stall,
        lambda: pair.line.hold(pair.toward_a),
        lambda: pair.line.hold(pair.toward_b),
        *[pair.line.restore] * 4,
    ]
    plain = 0
    for fault in [*choose.sample(faults, len(faults)), *choose.choices(faults, k=20), pair.line.restore]:
        amqp.publish(pair.a, "t.plain", numbered(200, plain), "amq.topic")
        plain += 200
        time.sleep(choose.choice([0, 0, 0.005, 0.05, 0.3]))
        fault()
    for device in devices:
        device.should_finish = True
        device.join(60)
    expected = {"t.plain": numbered(plain), **{f"t.{device.name}": numbered(device.sent) for device in devices}}
    total = sum(map(len, expected.values()))
    pair.link(moved=total, backlog=0, parked=0)
    assert amqp.depth(pair.b, "in") == total
    got = amqp.take(pair.b, "in", total)
    assert {key: [message.body for message in got if message.key == key] for key in expected} == expected
