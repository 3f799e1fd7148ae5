"""A plan warns where a change would cost messages, and the manual's way round each works."""

import pytest

from tests.gateway.links.pairs import link_of, remote
from tests.gateway.reload.operating import command, reload
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

HEAD = 'listen: {amqp: "${AMQP_PORT}", http: "${HTTP_PORT}"}\n'


def reading(link, start=None, stream="{}"):
    source = "stream: s" + (f", start: {start}" if start else "")
    return f"{HEAD}streams: {{s: {stream}}}\nshovels: {{{link}: {{from: {{{source}}}, to: {{queue: out}}}}}}"


def planned(site, routes):
    site.rewrite(routes)
    return command(site, "plan")


def test_a_link_that_reads_a_stream_is_renamed_without_a_gap_or_a_repeat(make_site):
    site = make_site(reading("old"))
    link_of(site, "old", state="running")
    amqp.publish(site, "s", [b"0", b"1"])
    link_of(site, "old", moved=2)
    command(site, "pause", "old")
    amqp.publish(site, "s", [b"2", b"3"])
    assert "link 'new' does not take over the position of 'old'" in planned(site, reading("new")).stderr
    assert "may skip or repeat" in planned(site, reading("new", "first")).stderr
    assert "keeps its position" in planned(site, reading("old", 1)).stderr

    [reader] = site.http("GET", "/v1/status").json()["streams"][0]["readers"]
    assert planned(site, reading("new", reader["position"])).stderr == ""
    reload(site)
    amqp.publish(site, "s", [b"4"])
    assert bodies_of(amqp.take(site, "out", 5)) == numbered(5)
    assert "link 'old' has read the stream 's' before, and goes on at 3" in planned(site, reading("old", 6)).stderr


@pytest.mark.parametrize("start", ["3", "first", "2h", "2030-01-31T08:00:00Z"])
def test_a_plan_uses_the_words_of_the_file(make_site, start):
    buffered = "\nshovels: {c: {from: {key: a}, to: {queue: q}, buffer: {max_age: %s}}}"
    site = make_site(reading("move"))
    told = planned(site, reading("move", start, "{overflow: reject}")).stdout
    assert f"link move: from.start: next -> {start}" in told
    assert "stream s: overflow: drop-oldest -> reject" in told
    assert "buffer.max_age: 1s" in planned(site, HEAD + buffered % "1s").stdout


def test_what_leaves_the_file_is_said_to_go_on_expiring(make_site):
    declared = """
queues: {brief: {ttl: 1h, dead_letter: {exchange: amq.fanout}}, lasting: {}, empty: {ttl: 1h}}
streams: {s: {max_age: 2h}}
"""
    site = make_site(HEAD + declared)
    for name in ("brief", "lasting", "s"):
        amqp.publish(site, name, [b"x"])
    assert planned(site, HEAD).stderr.splitlines() == [
        "warning: queue 'brief' leaves the file with 1 message, and each still expires after 1h; "
        "a dead letter that no binding takes waits for one",
        "warning: stream 's' leaves the file with 1 message, and each still expires after 2h",
    ]


def test_a_former_buffer_is_emptied_by_a_shovel(make_site):
    site = make_site(HEAD + "shovels: {old: {from: {key: a}, to: {queue: out}, paused: true}}")
    amqp.publish(site, "a", numbered(3), "amq.topic")
    reload(site, HEAD + "queues: {out: {}}\nstreams: {s: {}}")
    tried = command(site, "parked", "replay", "old.buffer", "--all", "--to-queue", "out")
    assert "nothing matched; without a serial" in tried.stderr
    serial = site.http("GET", "/v1/parked/messages?queue=old.buffer").json()["messages"][0]["serial"]
    assert "is a stream" in command(site, "parked", "replay", "old.buffer", serial, "--to-queue", "s").stderr
    reload(site, HEAD + "shovels: {rescue: {from: {queue: old.buffer}, to: {queue: out}}}")
    assert bodies_of(amqp.take(site, "out", 3)) == numbered(3)


def test_a_link_that_goes_or_turns_elsewhere_is_said_to_leave_or_repeat_messages(make_site):
    remotes = "remotes: {a: 'mqtt://127.0.0.1:1', b: 'mqtt://127.0.0.1:1'}\n"
    routes = "shovels: {up: {from: {topic: a}, to: {remote: a}}, down: {from: {remote: a, topic: b}, to: {queue: q}}}"
    site = make_site(HEAD + remotes + routes)
    turned = HEAD + remotes + routes.replace("remote: a", "remote: b")
    assert planned(site, turned).stderr.splitlines() == [
        "warning: what link 'down' made at the remote 'a' stays there with its messages, and may go on collecting"
    ]
    amqp.publish(site, "a", numbered(2), "amq.topic")
    assert "link 'up' changes its remote, so what is in flight may arrive twice" in planned(site, turned).stderr
    parted = HEAD + remotes + routes.replace("{remote: a}", "{remote: [a, b], partition_by: key}")
    assert "link 'up' changes its remote" in planned(site, parted).stderr
    removed = planned(site, HEAD).stderr
    assert "link 'up' leaves 2 messages in its buffer" in removed and "what link 'down' made" in removed


@pytest.mark.parametrize(
    "link",
    [
        "shovels: {up: {from: {key: a}, to: {remote: hub, queue: q}}}",
        "federation: {up: {remote: hub, key: a, direction: push}}",
    ],
)
def test_a_link_that_is_put_back_delivers_its_buffer(make_site, link):
    hub = make_site("site: hub\nqueues: {q: {bind: {key: a}}}")
    head = f"{HEAD}site: edge\n{remote('hub', hub.port('http'))}"
    edge = make_site(head + link)

    def is_buffered():
        amqp.publish(edge, "a", [b"probe"], "amq.topic")
        return amqp.depth(hub, "q")

    wait_until(is_buffered)
    link_of(edge, "up", backlog=0)
    command(edge, "pause", "up")
    amqp.take(hub, "q", amqp.depth(hub, "q"))
    amqp.publish(edge, "a", numbered(2), "amq.topic")
    assert "link 'up' leaves 2 messages in its buffer" in planned(edge, head + link.replace("up", "new")).stderr
    reload(edge, head)
    reload(edge, head + link)
    command(edge, "resume", "up")
    assert bodies_of(amqp.take(hub, "q", 2)) == numbered(2)
