"""A replay over a link to another site, with the line cut and the site killed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, make_pair, remote
from tests.gateway.parking.orders import listed, order, waiting
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.faults import Faults
from tests.support.line import FROM_TARGET
from tests.support.wait import wait_until


@pytest.mark.parametrize("pushed", [True, False], ids=["push", "pull"])
def test_a_kill_during_a_replay_loses_and_repeats_nothing(make_site, make_line, pushed):
    b = "exchanges: {events: topic}\nqueues: {in: }"
    pair = make_pair(make_site, make_line, pushed, "queue: out", "exchange: events", "dedup: off", "", b, True, {})
    owner, bodies = pair.owner, numbered(1500)
    pair.send(bodies)
    pair.link(in_parking=1500, backlog=0)
    with amqp.channel(pair.b) as channel:
        channel.queue_bind("in", "events", "out")

    # Before the commit: it has not happened.
    with ThreadPoolExecutor() as pool, Faults(owner).commits_held(b"corrected-by-hand") as faults:
        [first] = listed(owner, "move.parked", limit=1)
        change = {"body": "corrected-by-hand"}
        replaying = pool.submit(order, owner, "replay", "move.parked", serials=[first["serial"]], change=change)
        faults.wait_for_held_commit()
        owner.kill()
        assert isinstance(replaying.exception(), OSError)
    owner.start()
    pair.link(in_parking=1500, state="running")

    # After it, with some at the destination and no answer for them.
    pair.line.hold(FROM_TARGET)
    assert order(owner, "replay", "move.parked", all=True)["done"] == 1500
    wait_until(lambda: amqp.depth(pair.b, "in"))
    owner.kill()
    pair.line.reset()
    pair.line.release()
    owner.start()
    pair.expect(bodies)
    pair.link(in_parking=0, backlog=0, moved=1501)
    assert [each["replaying"] for each in owner.http("GET", "/v1/parked").json()] == [0]


def test_a_federation_replays_each_message_in_its_own_direction(make_site):
    queue = "queues: {all: {bind: {exchange: amq.topic, key: 'news.#'}}}\nlimits: {message_size: %s}\n"
    hub = make_site("site: hub\n" + queue % "1KiB", ("amqp", "http"))
    link = f"federation:\n  news: {{remote: hub, topic: '#', direction: both, {QUICK_RETRY}}}\n"
    edge = make_site(f"site: edge\n{queue % '1MiB'}{remote('hub', hub.port('http'))}{link}", ("amqp", "http"))
    link_of(edge, "news", state="running")
    for sender, receiver in ((edge, hub), (hub, edge)):  # until the wants have crossed
        wait_until(lambda: sender.http("POST", "/v1/topics/news/x", b"hello") and heard(receiver))  # noqa: B023
    amqp.publish(edge, "news.large", [b"x" * 2000], "amq.topic")
    amqp.publish(hub, "news.twice", [b"first", b"second"], "amq.topic", ["reused"] * 2)
    cases = {case["origin"]: case["serial"] for case in waiting(edge, "news.parked", 2)}
    link_of(edge, "news", backlog=0)
    for site in (hub, edge):
        with amqp.channel(site) as channel:
            channel.queue_purge("all")

    # Where the link would drop it for want of a subscriber, it is parked again.
    order(edge, "replay", "news.parked", serials=[cases["edge"]], change={"body": "small", "key": "nobody"})
    [again] = wait_until(lambda: listed(edge, "news.parked", reason="unroutable"))
    order(edge, "replay", "news.parked", serials=[again["serial"]], change={"key": "news.large"})
    order(edge, "replay", "news.parked", origin="hub")
    assert (bodies_of(amqp.take(hub, "all", 1)), bodies_of(amqp.take(edge, "all", 1))) == ([b"small"], [b"second"])
    link_of(edge, "news", backlog=0, in_parking=0)
    assert (amqp.depth(hub, "all"), amqp.depth(edge, "all")) == (0, 0)


def heard(receiver):
    """Whether a message from the other site has arrived. Only those have an id."""
    with amqp.channel(receiver) as channel:
        while (got := channel.basic_get("all", auto_ack=True))[0] is not None:
            if got[1].message_id:
                return True
    return False
