"""What a link does when the other site will not take a message."""

import os

import pytest

from tests.gateway.links.pairs import link_of, remote, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.faults import Faults
from tests.support.wait import wait_until

BOUND = "exchanges: {events: topic}\nqueues: {in: {bind: {exchange: events, key: wanted}}}"


def test_an_unroutable_message_is_parked_with_the_reason(linked):
    pair = linked(destination="exchange: events", b=BOUND)
    pair.send([b"nobody wants this"], ids=["m1"])
    pair.link(parked=1, in_parking=1, backlog=0, moved=0, state="running")
    [parked] = amqp.take(pair.owner, "move.parked", 1)
    assert (parked.body, parked.properties.message_id) == (b"nobody wants this", "m1")
    assert parked.headers["x-parked-reason"] == "unroutable: no binding of exchange 'events' matches the key 'out'"
    pair.link(parked=1, in_parking=0)


def test_waiting_for_a_route_keeps_the_order(linked):
    pair = linked('topic: "#"', "exchange: events, unroutable: wait", b=BOUND)
    amqp.publish(pair.a, "later", [b"0"], "amq.topic")
    amqp.publish(pair.a, "wanted", [b"1"], "amq.topic")
    pair.link(state="retrying", backlog=2, error=saying("unroutable"))
    with amqp.channel(pair.b) as channel:
        channel.queue_bind("in", "events", "later")
    assert bodies_of(amqp.take(pair.b, "in", 2)) == numbered(2)


def test_an_oversized_message_is_parked_and_the_line_goes_quiet(linked):
    pair = linked(b="limits: {message_size: 256KiB}")
    small, large, last = os.urandom(1024), os.urandom(300 << 10), os.urandom(1024)
    pair.send([small, large, last])
    pair.expect([small, last])
    pair.link(parked=1, backlog=0, state="running")
    before = sum(pair.line.bytes.values())
    [parked] = amqp.take(pair.owner, "move.parked", 1)
    assert parked.body == large
    assert parked.headers["x-parked-reason"].startswith("too large")
    pair.expect([])
    assert sum(pair.line.bytes.values()) - before < 1000
    assert pair.line.connections == 1


def test_a_full_queue_holds_the_backlog_at_the_sender_in_order(linked):
    # A short message would fit where the long one before it did not.
    pair = linked(b="queues: {in: {max_bytes: 1000, overflow: reject}}")
    bodies = [(b"%d " % number).ljust(400 if number % 2 else 5, b".") for number in range(30)]
    pair.send(bodies)
    pair.link(state="retrying", error=saying("queue 'in' is full"), backlog=25)
    pair.expect(bodies)
    pair.link(parked=0, dropped=0, backlog=0)


def test_a_message_enters_all_its_queues_or_none(pushing):
    queues = "queues: {in: {bind: {topic: out}}, tight: {bind: {topic: out}, max_length: 1, overflow: reject}}"
    pair = pushing(destination="exchange: amq.topic", b=queues)
    pair.send(numbered(4))
    pair.link(state="retrying", backlog=3)
    assert amqp.depth(pair.b, "in") == 1
    assert bodies_of(amqp.take(pair.b, "tight", 4)) == numbered(4)
    pair.expect(numbered(4))


def test_a_receiver_low_on_disk_holds_the_backlog_at_the_sender(linked):
    pair = linked()
    faults = Faults(pair.b)
    faults.set_free_space(1 << 20)
    wait_until(lambda: pair.b.http("GET", "/readyz").json()["blocked"])
    pair.send(numbered(50))
    pair.link(state="retrying", error=saying("low on disk"), backlog=50)
    faults.set_free_space(None)
    pair.expect(numbered(50))


def test_two_sites_that_block_their_publishers_still_drain_into_each_other(pushing):
    pair = pushing(start=False)
    pair.a.rewrite(pair.a.file.read_text() + "  back: {from: {remote: b, queue: out}, to: {queue: in}}\n")
    pair.b.rewrite(pair.b.file.read_text() + "queues: {out: {}}\n")
    pair.line.cut()
    for site in (pair.a, pair.b):
        site.start()
        amqp.publish(site, "out", numbered(100))
        Faults(site).set_free_space(150 << 20)
        wait_until(lambda site=site: site.http("GET", "/readyz").json()["blocked"])
    pair.line.restore()
    for site in (pair.a, pair.b):
        assert bodies_of(amqp.take(site, "in", 100)) == numbered(100)


def test_a_missing_exchange_is_waited_for_at_either_end(linked):
    pair = linked("exchange: source", "exchange: target")
    pair.link(state="retrying", error=saying("no exchange 'target'"))
    with amqp.channel(pair.b) as channel:
        channel.exchange_declare("target", "fanout", durable=True)
        channel.queue_declare("in", durable=True)
        channel.queue_bind("in", "target")
    pair.link(state="retrying", error=saying("no exchange 'source'"))
    with amqp.channel(pair.a) as channel:
        channel.exchange_declare("source", "direct", durable=True)
    pair.link(state="running", error=None)
    amqp.publish(pair.a, "any key", [b"copied"], "source")
    assert bodies_of(amqp.take(pair.b, "in", 1)) == [b"copied"]


def test_a_deleted_queue_is_made_again_at_either_end(linked):
    pair = linked()
    for site, queue in ((pair.a, "out"), (pair.b, "in")):
        with amqp.channel(site) as channel:
            channel.queue_delete(queue)
    wait_until(lambda: amqp.depth(pair.a, "out") is not None)
    pair.send(numbered(2))
    pair.expect(numbered(2))


@pytest.fixture(scope="module")
def hub(make_module_site):
    return make_module_site("""
        site: hub
        listen:
          amqp: ${AMQP_PORT}
          http: ["${HTTP_PORT}", {address: "${CLIENTS_PORT}", serve: clients}]
        users:
          plant: {password: right-password, sites: "branch-*"}
        vhosts: {private: {}}
    """)


@pytest.mark.parametrize(
    ("name", "url", "cause"),
    [
        ("plant", "plant:wrong-password@127.0.0.1:{http}", "wrong user name or password"),
        ("plant", "127.0.0.1:{http}", "needs a user name and a password"),
        ("other", "plant:right-password@127.0.0.1:{http}", "may not link in as site other"),
        ("plant", "plant:right-password@127.0.0.1:{http}/private", "access to vhost 'private' refused"),
        ("plant", "plant:right-password@127.0.0.1:{amqp}", "is this a site's `http` listener"),
        ("plant", "plant:right-password@127.0.0.1:{clients}", "that serves `links`"),
        ("branch-7", "plant:right-password@127.0.0.1:{http}", None),
    ],
)
def test_a_refused_link_says_why_and_keeps_its_messages(hub, make_site, make_line, name, url, cause):
    listener = url[url.index("{") + 1 : url.index("}")]
    line = make_line(hub.port(listener))
    url = url.format(**{listener: line.port})
    edge = make_site(f"""
        site: {name}
        remotes: {{hub: "crossdock://{url}"}}
        shovels: {{move: {{from: {{queue: out}}, to: {{remote: hub, queue: in}}, retry: {{first: 10ms, max: 20ms}}}}}}
    """)
    amqp.publish(edge, "out", [b"kept"])
    if cause is None:
        link_of(edge, state="running", moved=1)
        return
    link_of(edge, state="retrying", backlog=1, error=saying(cause))
    tries = line.connections
    wait_until(lambda: line.connections >= tries + 5)
    assert edge.log().count("is retrying") == 1
    assert "-password" not in edge.log() + hub.log() + str(edge.links())


def test_a_site_does_not_link_to_its_namesake(make_site):
    other = make_site("site: same")
    site = make_site(
        "site: same\n"
        + remote("it", other.port("http"))
        + "shovels: {move: {from: {queue: q}, to: {remote: it, queue: q}}}"
    )
    link_of(site, error=saying("both sites are named same"))
