"""Dedup by message-id on a link."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until


def ids_of(bodies):
    return [body.decode() for body in bodies]


def test_an_id_is_remembered_after_it_was_consumed_and_both_sites_were_killed(linked):
    pair = linked()
    pair.send([b"order"], ids=["m1"])
    pair.expect([b"order"])
    pair.link(backlog=0)
    pair.a.restart(hard=True)
    pair.b.restart(hard=True)
    pair.send([b"order"], ids=["m1"])
    pair.expect([])
    pair.link(duplicates=1)


def test_repeats_are_counted_and_delay_nothing(linked):
    pair = linked()
    pair.send([b"x"] * 4, ids=["x"] * 4)
    pair.expect([b"x"])
    pair.link(duplicates=3)
    pair.line.hold(pair.toward_a)
    pair.send([b"1", b"1", b"2"], ids=["1", "1", "2"])
    assert bodies_of(amqp.take(pair.b, "in", 2)) == [b"1", b"2"]
    pair.line.release()
    pair.expect([])
    pair.link(duplicates=4)


def test_an_id_that_a_full_queue_refused_passes_later_and_once(linked):
    pair = linked(b="queues: {in: {max_length: 1, overflow: reject}}")
    pair.send([b"filler", b"m1"], ids=["filler", "m1"])
    pair.link(error=saying("is full"))
    pair.send([b"m1"], ids=["m1"])
    pair.expect([b"filler", b"m1"])


def test_two_connections_that_send_the_same_ids_at_once_deliver_each_once(linked):
    pair, bodies = linked(), numbered(1000)

    def send_in_steps():
        for start in range(0, 1000, 100):
            pair.send(bodies[start : start + 100], ids=ids_of(bodies[start : start + 100]))

    with ThreadPoolExecutor() as threads:
        for sending in [threads.submit(send_in_steps) for _ in range(2)]:
            sending.result()
    pair.expect(bodies)
    pair.link(duplicates=1000)


def test_equal_readings_without_ids_all_arrive_each_with_an_id_of_its_own(linked):
    pair = linked()
    pair.send([b"21.5"] * 10)
    got = pair.expect([b"21.5"] * 10)
    assert len({message.properties.message_id for message in got} - {None}) == 10


def test_an_id_whose_answer_was_lost_is_still_remembered(pushing):
    pair = pushing()
    pair.line.hold(pair.toward_a)
    pair.send([b"order"], ids=["m1"])
    wait_until(lambda: amqp.depth(pair.b, "in") == 1)
    pair.a.kill()
    pair.line.reset()
    pair.line.release()
    pair.a.start()
    pair.send([b"order"], ids=["m1"])
    pair.expect([b"order"])


def test_time_spent_disconnected_does_not_count_toward_the_window(pushing):
    pair = pushing(settings="dedup: 3s")
    pair.send([b"order"], ids=["m1"])
    pair.link(moved=1)
    pair.line.cut()
    pair.send([b"order"], ids=["m1"])
    pair.link(oldest_seconds=lambda age: age > 3.5)
    pair.line.restore()
    pair.expect([b"order"])


SHOVELS = """
shovels:
  plain: {from: {topic: "plain/#"}, to: {queue: plain}}
  by-id: {from: {topic: "by-id/#"}, to: {queue: by-id}, dedup: {by: id}}
  by-header: {from: {topic: "by-header/#"}, to: {queue: by-header}, dedup: {by: "header:order"}}
  park: {from: {topic: park}, to: {queue: park}}
  drop: {from: {topic: drop}, to: {queue: drop}, dedup: {conflict: drop}}
  pass: {from: {topic: pass}, to: {queue: pass}, dedup: {conflict: pass}}
  "off": {from: {topic: "off"}, to: {queue: "off"}, dedup: off}
  brief: {from: {topic: brief}, to: {queue: brief}, dedup: 300ms}
  retried: {from: {topic: retried}, to: {queue: retried}}
  by-body: {from: {topic: by-body}, to: {queue: by-body}, dedup: {compare: body}}
  again: {from: {queue: again}, to: {exchange: amq.direct, key: again}}
"""


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(SHOVELS)


def through(site, link, *messages):
    """Publishes (key, id, body) and returns the bodies that came out."""
    for key, message_id, body in [*messages, (messages[0][0], None, b"end")]:
        amqp.publish(site, key, [body], "amq.topic", [message_id], headers={"order": body[:1].decode()})
    got = []
    while (body := amqp.take(site, link, 1)[0].body) != b"end":
        got.append(body)
    return got


def test_two_devices_may_both_count_from_one(site):
    assert through(site, "plain", ("plain.a", "1", b"x"), ("plain.b", "1", b"x")) == [b"x", b"x"]


def test_dedup_by_id_alone_ignores_the_key(site):
    assert through(site, "by-id", ("by-id.a", "1", b"x"), ("by-id.b", "1", b"x")) == [b"x"]


def test_dedup_by_a_header(site):
    sent = [("by-header", "1", b"x"), ("by-header", "2", b"x"), ("by-header", "3", b"y")]
    assert through(site, "by-header", *sent) == [b"x", b"y"]


@pytest.mark.parametrize(
    ("link", "delivered", "parked", "dropped"),
    [("park", [b"a"], 1, 0), ("drop", [b"a"], 0, 1), ("pass", [b"a", b"b"], 0, 0), ("off", [b"a", b"b", b"a"], 0, 0)],
)
def test_an_id_that_comes_again_with_another_body(site, link, delivered, parked, dropped):
    assert through(site, link, (link, "1", b"a"), (link, "1", b"b"), (link, "1", b"a")) == delivered
    link_of(site, link, parked=parked, dropped=dropped)
    if parked:
        [message] = amqp.take(site, "park.parked", 1)
        assert (message.body, message.headers["x-parked-reason"][:8]) == (b"b", "conflict")


@pytest.mark.parametrize(("link", "duplicates", "parked"), [("retried", 1, 1), ("by-body", 2, 0)])
def test_a_job_that_is_sent_again_with_a_higher_count_is_no_repeat(site, link, duplicates, parked):
    for count, span in ((1, "a"), (1, "b"), (2, "c")):
        amqp.publish(site, link, [b"job"], "amq.topic", ["7"], headers={"tries": count, "traceparent": span})
    link_of(site, link, moved=1, duplicates=duplicates, parked=parked)
    if parked:
        assert amqp.take(site, f"{link}.parked", 1)[0].headers["tries"] == 2


def test_an_id_passes_again_after_its_window(site):
    assert through(site, "brief", ("brief", "1", b"x")) == [b"x"]
    link_of(site, "brief", dedup_held_seconds=0)
    assert through(site, "brief", ("brief", "1", b"x")) == [b"x"]


def test_the_id_of_a_parked_message_is_not_used_up(site):
    amqp.publish(site, "again", [b"x"], ids=["1"])
    link_of(site, "again", parked=1)
    with amqp.channel(site) as channel:
        channel.queue_declare("arrived", durable=True)
        channel.queue_bind("arrived", "amq.direct", "again")
    amqp.publish(site, "again", [b"x"], ids=["1"])
    assert bodies_of(amqp.take(site, "arrived", 1)) == [b"x"]
