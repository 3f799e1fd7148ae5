"""Federated exchanges between real sites."""

import os

import pytest

from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.mqtt import V5, MqttClient, retained_at
from tests.support.wait import wait_until
from tests.system.federation.mesh import is_routed, wait_until_wanted

INBOX = 'queues: {in: {bind: {topic: "t/#"}}}'


def has_only(mesh, bodies):
    for site in mesh.sites.values():
        assert sorted(bodies_of(amqp.take(site, "in", len(bodies)))) == sorted(bodies)
    mesh.wait_until_quiet()
    assert [amqp.depth(site, "in") for site in mesh.sites.values()] == [0] * len(mesh.sites)


@pytest.mark.parametrize(
    "pairs",
    ["ab", "ab bc cd", "ba ca da", "ab bc cd da", "ab ac ad bc bd cd"],
    ids=["pair", "chain", "star", "ring", "mesh"],
)
def test_each_site_gets_each_message_once_and_the_lines_go_quiet(make_mesh, pairs):
    mesh = make_mesh(pairs, routes=INBOX)
    for name, site in mesh.sites.items():
        with MqttClient(site.port("mqtt")) as device:
            device.publish("t/x", name.encode())
    has_only(mesh, [name.encode() for name in mesh.sites])


def test_another_path_carries_the_traffic_and_the_first_repeats_nothing_later(make_mesh):
    mesh = make_mesh("ab bc ca", routes=INBOX)
    mesh.lines["ab"].cut()
    amqp.publish(mesh.a, "t.x", numbered(100), "amq.topic")
    has_only(mesh, numbered(100))
    mesh.b.restart(hard=True)
    mesh.lines["ab"].restore()
    mesh.link("ab", duplicates=100, backlog=0)
    amqp.publish(mesh.a, "t.x", [b"end"], "amq.topic")
    has_only(mesh, [b"end"])


@pytest.mark.parametrize(("pairs", "direction"), [("ab", "push"), ("ba", "pull")])
def test_the_sender_buffers_by_the_last_wants_through_an_outage_and_a_restart(make_mesh, pairs, direction):
    mesh = make_mesh(
        pairs, f"exchange: amq.topic, direction: {direction}", b=INBOX, a='queues: {in: {bind: {key: "u"}}}'
    )
    wait_until_wanted(mesh.a, mesh.b)
    mesh.lines[pairs].cut()
    mesh.a.restart(hard=True)
    amqp.publish(mesh.a, "t.x", numbered(5), "amq.topic", delivery_mode=1)
    assert not is_routed(mesh.a, "unwanted")
    mesh.lines[pairs].restore()
    assert bodies_of(amqp.take(mesh.b, "in", 5)) == numbered(5)
    assert not is_routed(mesh.b, "u")


def test_only_what_is_wanted_within_the_pattern_crosses(make_mesh):
    mesh = make_mesh("ba", 'topic: ["t/#", "probe/#"]', b='queues: {in: {bind: {topic: "+/wanted"}}}')
    wait_until_wanted(mesh.a, mesh.b)
    before = sum(mesh.lines["ba"].bytes.values())
    for key in ("t.other", "u.wanted"):
        amqp.publish(mesh.a, key, [os.urandom(100_000)], "amq.topic")
    amqp.publish(mesh.a, "t.wanted", [b"x"], "amq.topic")
    assert bodies_of(amqp.take(mesh.b, "in", 1)) == [b"x"]
    assert sum(mesh.lines["ba"].bytes.values()) - before < 20_000


def test_a_withdrawn_binding_dies_out_in_a_triangle(make_mesh):
    mesh = make_mesh("ab bc ca")
    with MqttClient(mesh.c.port("mqtt")) as subscriber:
        subscriber.subscribe("t/x")
        wait_until(lambda: is_routed(mesh.a, "t/x") and is_routed(mesh.b, "t/x"))
    wait_until(lambda: not any(is_routed(site, "t/x") for site in mesh.sites.values()))


def test_what_a_restarted_site_wanted_still_holds_while_its_subscribers_come_back(make_mesh):
    mesh = make_mesh("ba", "exchange: amq.topic")
    with MqttClient(mesh.b.port("mqtt")) as subscriber:
        subscriber.subscribe("t/x")
        wait_until_wanted(mesh.a, mesh.b)
        mesh.b.restart()
    wait_until_wanted(mesh.a, mesh.b)
    assert is_routed(mesh.a, "t/x")


@pytest.mark.parametrize("kind", ["direct", "fanout", "headers", "topic"])
def test_an_exchange_of_any_type_may_have_another_name_there(make_mesh, kind):
    bind = {"direct": "key: k", "fanout": "", "headers": "headers: {colour: red}", "topic": "key: k"}[kind]
    b = f"exchanges: {{here: {kind}}}\nqueues: {{in: {{bind: {{exchange: here, {bind}}}}}}}"
    mesh = make_mesh("ba", "exchange: here, remote_exchange: there", a=f"exchanges: {{there: {kind}}}", b=b)

    def is_wanted(key, colour):
        answer = mesh.a.http("POST", f"/v1/exchanges/there?key={key}", b"x", {"X-Header-colour": colour})
        return answer.json()["routed"]

    wait_until(lambda: is_wanted("k", "red"))
    assert bodies_of(amqp.take(mesh.b, "in", 1)) == [b"x"]
    assert is_wanted("other", "blue") == (kind == "fanout")


def test_max_hops_limits_reach(make_mesh):
    mesh = make_mesh("ab bc cd", "exchange: amq.topic, direction: push, max_hops: 2", routes=INBOX)
    amqp.publish(mesh.a, "t.x", [b"from a"], "amq.topic")
    assert bodies_of(amqp.take(mesh.c, "in", 1)) == [b"from a"]
    amqp.publish(mesh.b, "t.x", [b"from b"], "amq.topic")
    assert bodies_of(amqp.take(mesh.d, "in", 1)) == [b"from b"]


def test_a_link_that_leaves_the_file_stops_collecting(make_mesh):
    mesh = make_mesh("ab", routes=INBOX)
    mesh.a.rewrite("site: a")
    mesh.a.restart()
    before = amqp.depth(mesh.a, "b.buffer")
    amqp.publish(mesh.a, "t.x", [b"x"], "amq.topic")
    assert amqp.depth(mesh.a, "b.buffer") == before


def retain(site, topic, body):
    with MqttClient(site.port("mqtt")) as device:
        device.publish(topic, body, retain=True)


def converge(mesh, values):
    for site in mesh.sites.values():
        wait_until(lambda site=site: retained_at(site, "t/#") == values, show=lambda site=site: retained_at(site, "#"))


def test_a_retained_value_crosses_once_however_many_reconnects_there_are(make_mesh):
    mesh = make_mesh("ab", routes=INBOX)
    line = mesh.lines["ab"]
    line.stall(new=True)
    retain(mesh.a, "t/x", b"on")
    wait_until(lambda: line.reset() or line.connections > 20, 60)
    line.restore()
    converge(mesh, {"t/x": b"on"})
    line.reset()
    amqp.publish(mesh.a, "t.x", [b"end"], "amq.topic")
    has_only(mesh, [b"on", b"end"])
    mesh.link("ab", moved=2, duplicates=0)


def test_retained_values_and_clears_converge_after_a_cut(make_mesh):
    mesh = make_mesh("ab bc")
    retain(mesh.a, "t/cleared", b"on")
    converge(mesh, {"t/cleared": b"on"})
    mesh.lines["ab"].cut()
    retain(mesh.a, "t/cleared", b"")
    retain(mesh.a, "t/both", b"earlier")
    retain(mesh.c, "t/both", b"later")
    mesh.lines["ab"].restore()
    converge(mesh, {"t/both": b"later"})


def test_a_value_that_expired_during_a_cut_still_ends_the_one_that_it_replaced(make_mesh):
    mesh = make_mesh("ab")
    retain(mesh.a, "t/x", b"replaced")
    converge(mesh, {"t/x": b"replaced"})
    mesh.lines["ab"].cut()
    mesh.link("ab", state="retrying")
    with MqttClient(mesh.a.port("mqtt"), version=V5) as device:
        device.publish("t/x", b"brief", retain=True, MessageExpiryInterval=1)
    wait_until(lambda: not retained_at(mesh.a, "t/#"))
    mesh.lines["ab"].restore()
    converge(mesh, {})


def test_a_wiped_site_gets_the_retained_values_back(make_mesh):
    mesh = make_mesh("ab")
    retain(mesh.a, "t/own", b"a")
    retain(mesh.b, "t/other", b"b")
    converge(mesh, {"t/own": b"a", "t/other": b"b"})
    mesh.a.stop()
    mesh.a.wipe()
    mesh.a.start()
    converge(mesh, {"t/own": b"a", "t/other": b"b"})


def test_a_clear_that_a_full_buffer_dropped_still_arrives(make_mesh):
    mesh = make_mesh("ab", "exchange: amq.topic, direction: push, buffer: {max_length: 2}", b=INBOX)
    retain(mesh.a, "t/x", b"on")
    converge(mesh, {"t/x": b"on"})
    mesh.lines["ab"].cut()
    mesh.link("ab", state="retrying")
    retain(mesh.a, "t/x", b"")
    amqp.publish(mesh.a, "t.y", numbered(5), "amq.topic")
    mesh.lines["ab"].restore()
    converge(mesh, {})


def test_a_hub_sees_who_is_offline_and_behind_and_bounds_their_buffers(make_mesh):
    full = "limits: {buffer: 1000}\nqueues: {up: {bind: {topic: up}, max_length: 1, overflow: reject}}"
    mesh = make_mesh("ah bh", a=INBOX, h=full)
    wait_until_wanted(mesh.h, mesh.a)
    wait_until_wanted(mesh.b, mesh.h)
    mesh.a.stop()
    amqp.publish(mesh.h, "t.x", [b"%100d" % number for number in range(25)], "amq.topic")
    amqp.publish(mesh.b, "up", numbered(4), "amq.topic")

    def sites():
        return {site["name"]: site for site in mesh.h.http("GET", "/v1/sites").json()}

    def summary():
        return {name: (s["connected"], s["backlog_to"], s["backlog_from"], s["parked"]) for name, s in sites().items()}

    wait_until(lambda: summary() == {"a": (False, 10, 0, 0), "b": (True, 0, 3, 0)}, show=sites)
    assert sites()["a"]["dropped_to"] == 15
    last_seen = sites()["a"]["last_seen"]
    mesh.h.restart()
    assert (sites()["a"]["last_seen"], sites()["a"]["backlog_to"]) == (last_seen, 10)
