"""A reload restarts only the links that changed, and none loses or repeats a message."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.gateway.links.pairs import QUICK_RETRY, link_of, make_pair, remote
from tests.gateway.reload.operating import command, edit, leftovers, reload
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until


def pushing(make_site, make_line, source="queue: out"):
    return make_pair(make_site, make_line, True, source, "queue: in", "", "", "", True, {})


def test_l9_a_changed_link_keeps_its_buffer_and_its_ids(make_site, make_line):
    pair = pushing(make_site, make_line, "key: t")
    amqp.publish(pair.a, "t", [b"first"], "amq.topic", ["m1"])
    pair.link(moved=1)
    pair.line.cut()
    amqp.publish(pair.a, "t", [b"first", *numbered(100)], "amq.topic", ["m1", *[None] * 100])
    edit(pair.a, "first: 20ms", "first: 30ms")
    assert reload(pair.a) == {("change", "link", "move")}
    assert pair.a.links()["move"]["backlog"] == 101
    pair.line.restore()
    pair.link(backlog=0, moved=101, duplicates=1)
    assert bodies_of(amqp.take(pair.b, "in", 101)) == [b"first", *numbered(100)]
    assert amqp.depth(pair.b, "in") == 0


def test_f2_nothing_reconnects_for_an_unchanged_file_or_a_new_link(make_site, make_line):
    pair = pushing(make_site, make_line)
    pair.link(state="running")
    # Each answer is kept back, so a link that restarted would show as `starting` and never get further.
    pair.line.hold(pair.toward_a)
    with MqttClient(pair.a.port("mqtt")) as device:
        pair.send(numbered(20))
        assert reload(pair.a) == set()
        pair.send(numbered(20, 20))
        edit(pair.a, "shovels:\n", "shovels:\n  second: {from: {topic: more}, to: {remote: b, queue: more}}\n")
        assert reload(pair.a) == {("add", "link", "second"), ("add", "buffer", "second.buffer")}
        pair.send(numbered(20, 40))
        assert bodies_of(amqp.take(pair.b, "in", 60)) == numbered(60)
        assert pair.a.links()["second"]["state"] == "starting"
        pair.line.release()
        device.publish("more", b"new")
    assert bodies_of(amqp.take(pair.b, "more", 1)) == [b"new"]
    assert pair.b.log().count("linked in") == 1
    assert "retrying" not in pair.a.log()


BUSY = """
site: a
remotes:
  b: {{url: "crossdock://127.0.0.1:{port}", heartbeat: {heartbeat}s}}
exchanges:
  shared: topic
queues:
  kept: {{bind: [{{topic: "t/#"}}, {{topic: other/{round}}}], max_length: {length}}}
  from-b: {{bind: {{exchange: shared, key: "#"}}}}
  extra-{round}:
shovels:
  push: {{from: {{topic: "t/#"}}, to: {{remote: b, queue: pushed}}, window: {window}, {retry}}}
  pull: {{from: {{remote: b, queue: out}}, to: {{queue: pulled}}, window: {window}, {retry}}}
  local: {{from: {{topic: "t/#"}}, to: {{queue: copied}}, window: {window}}}
federation:
  mesh: {{remote: b, exchange: shared, window: {window}, {retry}}}
"""


def test_fifty_reloads_under_load_lose_and_repeat_nothing(make_site):
    b = make_site("site: b\nexchanges: {shared: topic}\nqueues: {out: {bind: {exchange: shared, key: '#'}}}")

    def routes(number):
        varying = {"heartbeat": 5 + number // 5, "window": 100 + number // 2, "length": 1_000_000 + number}
        return BUSY.format(port=b.port("http"), round=number, retry=QUICK_RETRY, **varying)

    a = make_site(routes(0))
    wait_until(lambda: amqp.publish(b, "k", [b"hello"], "shared") or amqp.depth(a, "from-b"))
    done = threading.Event()

    def keep_sending(send):
        sent = 0
        while not done.wait(0.005):
            send(numbered(10, sent))
            sent += 10
        return sent

    with ThreadPoolExecutor() as pool, MqttClient(a.port("mqtt")) as device, amqp.channel(b) as channel:
        channel.confirm_delivery()

        def by_mqtt(bodies):
            for number in [device.send("t/x", body) for body in bodies]:
                device.wait_for_answer(number)

        def by_amqp(bodies):
            for body in bodies:
                channel.basic_publish("shared", "k", body)

        senders = [pool.submit(keep_sending, send) for send in (by_mqtt, by_amqp)]
        try:
            restarts = sum(kind == "link" for n in range(1, 51) for _, kind, _ in reload(a, routes(n)))
        finally:
            done.set()
        at_a, at_b = (sender.result() for sender in senders)
        by_mqtt([b"end"])
        by_amqp([b"end"])
    assert restarts > 100
    assert min(at_a, at_b) >= 50
    for site, queue, sent in ((b, "pushed", at_a), (a, "copied", at_a), (a, "kept", at_a)):
        assert bodies_of(amqp.take(site, queue, sent + 1)) == [*numbered(sent), b"end"], queue
    for queue in ("pulled", "from-b"):
        got = []
        while b"end" not in got:
            got += bodies_of(amqp.take(a, queue, max(amqp.depth(a, queue), 1)))
        assert [body for body in got if body != b"hello"] == [*numbered(at_b), b"end"], queue


def test_the_other_site_stops_collecting_for_a_link_that_left(make_site):
    b = make_site("site: b")
    links = {name: f"  {name}: {{from: {{remote: b, key: {name}}}, to: {{queue: {name}}}}}\n" for name in "xy"}
    head = "site: a\n" + remote("b", b.port("http"))
    a = make_site(head + "shovels:\n" + links["x"] + links["y"])
    for name in links:
        link_of(a, name, state="running")
    reload(a, head + "shovels:\n" + links["x"])
    wait_until(lambda: leftovers(b) == {"crossdock.a.y": 0})
    reload(a, head)
    wait_until(lambda: leftovers(b) == {"crossdock.a.x": 0, "crossdock.a.y": 0})
    amqp.publish(b, "x", [b"unwanted"], "amq.topic")
    assert amqp.depth(b, "crossdock.a.x") == 0
    assert b.log().count("linked in") == 1
    assert command(b, "prune", "--yes").exit_code == 0
    assert amqp.depth(b, "crossdock.a.x") is None


def test_the_file_and_the_operator_take_turns_in_pausing(make_site):
    routes = "shovels:\n  move: {{from: {{queue: out}}, to: {{queue: in}}, paused: {}}}"
    site = make_site(routes.format("false"))
    assert site.http("POST", "/v1/links/move/pause").status == 200
    amqp.publish(site, "out", [b"waits"])
    reload(site)
    site.restart()
    link_of(site, state="paused", backlog=1)
    reload(site, routes.format("true"))
    link_of(site, state="paused", backlog=1)
    reload(site, routes.format("false"))
    link_of(site, state="running", backlog=0, moved=1)


def test_a_larger_message_size_reaches_a_site_that_is_linked_in(make_site, make_line):
    pair = make_pair(
        make_site, make_line, True, "queue: out", "queue: in", "", "", "limits: {message_size: 1KiB}", True, {}
    )
    pair.send([bytes(2000)])
    pair.link(parked=1)
    edit(pair.b, "1KiB", "4KiB")
    assert reload(pair.b) == {("change", "limits", "")}
    wait_until(lambda: pair.b.log().count("linked in") == 2)
    pair.send([bytes(3000)])
    pair.expect([bytes(3000)])


def test_a_new_mqtt_source_joins_the_session_that_the_others_share(make_site, mosquitto):
    head = f"site: joining\nremotes:\n  m: mqtt://127.0.0.1:{mosquitto.port('mqtt')}\nshovels:\n"
    one, two = (f"  {name}: {{from: {{remote: m, topic: joining/{name}}}, to: {{queue: {name}}}}}\n" for name in "xy")
    site = make_site(head + one)
    link_of(site, "x", state="running")
    with MqttClient(mosquitto.port("mqtt")) as device:
        device.publish("joining/x", b"before")
        changes = {("restart", "link", "x"), ("add", "link", "y"), ("add", "buffer", "y.buffer")}
        assert reload(site, head + one + two) == changes
        device.publish("joining/x", b"after")
        link_of(site, "y", state="running")
        device.publish("joining/y", b"new")
    assert bodies_of(amqp.take(site, "x", 2)) == [b"before", b"after"]
    assert bodies_of(amqp.take(site, "y", 1)) == [b"new"]
