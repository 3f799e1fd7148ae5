"""Each thing that can happen to a message within a site."""

import json

import pytest

from tests.support import amqp
from tests.support.mqtt import MqttClient
from tests.system.pairs.clients import CLIENTS, Letter
from tests.system.trace.asking import crossdock, events, told, trace

ROUTES = """
site: here
exchanges: {events: topic, once: {type: fanout, dedup: 1h}}
queues:
  any: {bind: {exchange: amq.topic, key: "any.#"}}
  work: {dead_letter: {exchange: "", key: dead}}
  brief: {ttl: 1ms, dead_letter: {exchange: "", key: dead}}
  short: {max_length: 1}
  full: {max_length: 1, overflow: reject}
  single: {bind: {exchange: once}}
  dead:
  purged:
  kept:
shovels:
  move: {from: {queue: out}, to: {queue: in}}
  lost: {from: {queue: astray}, to: {exchange: events}}
"""


@pytest.fixture(scope="module")
def here(make_module_site):
    return make_module_site(ROUTES, tuple(CLIENTS))


@pytest.mark.parametrize("protocol", CLIENTS)
def test_the_publishers_id_is_traced_on_every_protocol(here, protocol):
    with CLIENTS[protocol](here) as client:
        client.publish("any.x", Letter(b"a secret body", id=f"by/{protocol} é"))
        found = told(here, f"by/{protocol} é", "accepted routed")
    accepted, routed = found["events"]
    assert (accepted["site"], accepted["exchange"], accepted["key"]) == ("here", "amq.topic", "any.x")
    assert protocol == "http" or protocol.upper() in accepted["text"]
    assert routed["queues"] == found["sites"][0]["waiting_in"] == ["any"]
    assert "secret" not in json.dumps(found)


def test_the_id_that_http_returns_is_followed_to_its_acknowledgement(here):
    minted = here.http("POST", "/v1/queues/work", b"x").json()["id"]
    with amqp.channel(here) as channel:
        channel.basic_nack(channel.basic_get("work")[0].delivery_tag)
    amqp.take(here, "work", 1)
    found = told(here, minted, "accepted routed delivered requeued delivered acknowledged")
    assert (found["complete"], found["sites"][0]["waiting_in"], found["sites"][0]["aged_out"]) == (True, [], False)
    assert [event["at"] for event in found["events"]] == sorted(event["at"] for event in found["events"])


def test_the_id_that_a_link_mints_is_followed_back_to_the_publish(here):
    amqp.publish(here, "out", [b"x"])
    [got] = amqp.take(here, "in", 1)
    found = told(here, got.properties.message_id, "accepted routed sent accepted routed settled delivered acknowledged")
    assert [event["queues"] for event in found["events"] if event["event"] == "routed"] == [["out"], ["in"]]


def test_a_message_that_goes_nowhere(here):
    amqp.publish(here, "no.body", [b"x"], "events", ["nowhere"])
    assert (
        "exchange 'events' matches the key 'no.body'"
        in told(here, "nowhere", "accepted unroutable")["events"][1]["text"]
    )


def test_a_subscriber_without_a_queue(here):
    with CLIENTS["nats"](here) as listener:
        listener.subscribe("live")
        listener.publish("live.x", Letter(b"x", id="live"))
        listener.receive()
    told(here, "live", "accepted routed delivered")


def test_a_retained_value_is_not_lost(here):
    here.http("POST", "/v1/topics/state?retain=true", b"x", {"Idempotency-Key": "state"})
    assert "retained" in told(here, "state", "accepted routed")["events"][1]["text"]
    with MqttClient(here.port("mqtt")) as client:
        client.publish("state", b"", retain=True)


def test_repeats_and_conflicts(here):
    amqp.publish(here, "", [b"same", b"same", b"other"], "once", ["twice"] * 3)
    found = told(here, "twice", "accepted routed accepted duplicate accepted parked")
    assert found["sites"][0]["waiting_in"] == ["single", "once.parked"]


def test_deaths(here):
    amqp.publish(here, "brief", [b"x"], ids=["late"])
    assert told(here, "late", "accepted routed expired dead_lettered routed")["sites"][0]["waiting_in"] == ["dead"]
    amqp.publish(here, "work", [b"x"], ids=["bad"])
    with amqp.channel(here) as channel:
        channel.basic_reject(channel.basic_get("work")[0].delivery_tag, requeue=False)
    told(here, "bad", "accepted routed delivered rejected dead_lettered routed")
    amqp.publish(here, "short", [b"x", b"y"], ids=["pushed out", "stays"])
    assert told(here, "pushed out", "accepted routed overflowed")["sites"][0]["waiting_in"] == []


def test_a_full_queue_refuses(here):
    statuses = [here.http("POST", "/v1/queues/full", b"x", {"Idempotency-Key": name}).status for name in ("1st", "2nd")]
    assert statuses == [202, 429]
    assert told(here, "2nd", "accepted refused")["events"][1]["queue"] == "full"


def test_a_purge_counts_only_against_what_waited(here):
    amqp.publish(here, "purged", [b"x", b"y"], ids=["held", "waited"])
    with amqp.channel(here) as channel:
        channel.basic_get("purged")
        channel.queue_purge("purged")
        amqp.publish(here, "purged", [b"z"], ids=["after"])
        told(here, "waited", "accepted routed purged")
        told(here, "held", "accepted routed delivered")
        told(here, "after", "accepted routed")


def test_the_command_tells_people_and_scripts(here):
    amqp.publish(here, "astray", [b"x"], ids=["\x1b[2Jp"])
    found = told(here, "\x1b[2Jp", "accepted routed sent accepted unroutable parked settled")
    assert json.loads(crossdock(here, "trace", "\x1b[2Jp", "--json").stdout) == found
    ran = crossdock(here, "trace", found["id"])
    assert ran.exit_code == 0
    for words in ("in queue 'lost.parked': unroutable", "It is now in queue 'lost.parked' at here.", "to its start"):
        assert words in ran.stdout
    ran = crossdock(here, "trace", "never\x1b[2J")
    assert (ran.exit_code, "no record" in ran.stdout, "\x1b" in ran.stdout) == (1, True, False)


@pytest.mark.parametrize("path", ["", "x?timeout=0", "x?timeout=61", "x?colour=1", "x" * 5000])
def test_bad_requests(here, path):
    assert here.http("GET", f"/v1/trace/{path}").status == 400


def test_after_a_restart_the_rest_of_the_way_is_still_told(here):
    amqp.publish(here, "kept", [b"x"], ids=["old"])
    before = trace(here, "old")
    here.restart()
    amqp.take(here, "kept", 1)
    after = told(here, "old", "delivered acknowledged")
    assert events(before) == ["accepted", "routed"]
    assert after["sites"][0]["since"] > before["events"][0]["at"]
