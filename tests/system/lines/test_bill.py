"""What a trickle and an idle connection cost, and how soon a dead line is found all the same."""

import json
import random
import time

import pytest

from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until
from tests.system.lines.sites import Link, gauge

pytestmark = pytest.mark.slow

BRIDGE_BYTES = 297  # what Mosquitto's bridge is billed for each reading, at four a second


def readings(count):
    chance = random.Random(1)
    values = (
        {
            "device": "boiler-1",
            "time": 1_900_000_000_000 + 250 * number,
            "celsius": round(chance.gauss(70, 2), 1),
            "pressure_hpa": round(chance.gauss(1013, 2), 1),
            "status": "ok",
        }
        for number in range(count)
    )
    return [json.dumps(value).encode() for value in values]


def billed_for_each(sites, count, a_second):
    """The cost of a reading in a trickle, once the link has carried a first one."""
    first, *sent = readings(count + 1)
    with MqttClient(sites.a.port("mqtt")) as device, gauge(sites.b) as depth:
        device.publish("move/boiler-1", first)
        sites.link(moved=1)
        before, began = sites.line.billed, time.monotonic()
        for number, body in enumerate(sent):
            time.sleep(max(0, began + number / a_second - time.monotonic()))
            device.publish("move/boiler-1", body)
        wait_until(lambda: depth() == count + 1, 40, show=depth)
        billed = sites.line.billed - before
    assert bodies_of(amqp.take(sites.b, "in", count + 1)) == [first, *sent]
    return billed / count


def test_a_trickle_costs_less_than_over_a_bridge(joined):
    assert billed_for_each(joined(Link("buffer")), 48, a_second=4) < 0.6 * BRIDGE_BYTES


def test_a_trickle_that_lingers_costs_a_tenth(joined):
    """Four readings a second with `linger: 10s` and the default heartbeat, at four times the pace."""
    sites = joined(Link("buffer"), remote="linger: 2500ms, heartbeat: 1250ms")
    assert billed_for_each(sites, 200, a_second=16) < 0.1 * BRIDGE_BYTES


def test_a_lone_message_goes_after_lingering_and_its_link_is_not_stalled(joined):
    sites = joined(Link(), remote="linger: 6s, heartbeat: 1500ms, timeout: 5s")
    sites.send([b"lone"])

    def has_moved():
        link = sites.dialler.links()["move"]
        assert (link["state"], sites.line.connections) == ("running", 1)
        return link["moved"]

    wait_until(has_moved, 40)
    assert bodies_of(amqp.take(sites.b, "in", 1)) == [b"lone"]


def test_only_a_priority_above_five_does_not_linger(joined):
    alarms = Link(settings="priority: 6", name="alarms", into="alarms")
    sites = joined(Link(settings="priority: 5"), alarms, remote="linger: 10m")
    sites.send([b"reading"])
    time.sleep(2)
    assert amqp.depth(sites.b, "in") == 0
    for body in numbered(3):
        sites.send([body], "alarms")
        assert bodies_of(amqp.take(sites.b, "alarms", 1)) == [body]


def test_a_message_does_not_linger_until_it_expires(joined):
    sites = joined(Link("buffer"), remote="linger: 10m")
    amqp.publish(sites.a, "move.x", [b"short-lived"], "amq.topic", expiration="120000")
    assert bodies_of(amqp.take(sites.b, "in", 1)) == [b"short-lived"]


def test_answers_come_while_a_trickle_goes_on(joined):
    sites = joined(Link(), remote="heartbeat: 1s")
    with MqttClient(sites.a.port("mqtt")) as device:
        for sent in range(1, 81):
            device.publish("move/x", b"reading")
            time.sleep(0.1)
            # One heartbeat is ten readings. The rest allows for a busy machine.
            assert sent - sites.dialler.links()["move"]["moved"] <= 50
    sites.link(moved=80, backlog=0)


def test_an_idle_connection_is_pinged_every_ten_heartbeats(joined):
    """The `timeout` is shorter than that, and must not end it."""
    sites = joined(Link(), remote="heartbeat: 400ms, timeout: 3s")
    sites.deliver([b"before"])
    time.sleep(2)  # for the last answers and reports
    seen = {direction: {count} for direction, count in sites.line.bytes.items()}
    began = time.monotonic()
    while (elapsed := time.monotonic() - began) < 14:
        time.sleep(0.02)
        for direction, counts in seen.items():
            counts.add(sites.line.bytes[direction])
    for counts in seen.values():
        assert 1 <= len(counts) - 1 <= elapsed / 4 + 2
    assert sites.line.connections == 1
    sites.expect([b"before"])


def test_the_sender_finds_a_line_dead_within_the_timeout_when_something_is_unanswered(joined):
    """By the pings of an idle line it would take 20 s, which is how a dialler that only receives finds out."""
    sites = joined(Link(), remote="heartbeat: 1500ms, timeout: 5s")
    sites.deliver([b"before"])
    sites.line.stall()
    sites.send([b"unanswered"])

    def has_given_up():
        return sites.line.connections > 1 or not (sites.pushed or sites.seen_by_hub()["connected"])

    wait_until(has_given_up, 5 + 6)  # with room for a busy machine
    sites.expect([b"before", b"unanswered"])
