"""What the settings of a shovel do."""

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

ROUTES = """
site: plant
exchanges: {events: topic, jobs: direct, tagged: headers}
queues:
  keyed: {bind: {exchange: events, key: "#"}}
  renamed: {bind: {topic: "new/#"}}
  round: {bind: {topic: "round/#"}}
  ring: {bind: {exchange: amq.direct, key: ring}}
vhosts: {other: {}}
shovels:
  template: {from: {topic: "line/+/alarm/#"}, to: {exchange: events, key: "{site}.{2}.on.{1}"}}
  whole-direct: {from: {exchange: jobs}, to: {queue: whole}}
  whole-headers: {from: {exchange: tagged}, to: {queue: whole}}
  stamped: {from: {queue: stamped}, to: {vhost: other, queue: stamped}, headers: {via: plant}}
  paused: {from: {topic: paused}, to: {queue: paused}, paused: true, buffer: {max_length: 3}}
  strict: {from: {topic: strict}, to: {queue: strict}, paused: true, buffer: {max_length: 1, overflow: reject}}
  aging: {from: {topic: aging}, to: {queue: aging}, paused: true, buffer: {max_age: 100ms}}
  unheard: {from: {queue: unheard}, to: {topic: nobody/listens}}
  first: {from: {topic: "old/#"}, to: {topic: "mid/{1}"}}
  second: {from: {topic: "mid/#"}, to: {topic: "new/{1}"}}
  there: {from: {topic: round/a}, to: {topic: round/b}}
  back: {from: {topic: round/b}, to: {topic: round/a}}
  ring: {from: {queue: ring}, to: {exchange: amq.direct, key: ring}, dedup: off}
"""


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(ROUTES)


def test_a_template_builds_the_key(site):
    amqp.publish(site, "line.7.alarm.oil.low", [b"x"], "amq.topic")
    assert amqp.take(site, "keyed", 1)[0].key == "plant.oil.low.on.7"


def test_an_exchange_of_any_type_is_copied_whole(site):
    amqp.publish(site, "any", [b"direct"], "jobs")
    amqp.publish(site, "", [b"headers"], "tagged", headers={"a": 1})
    assert bodies_of(amqp.take(site, "whole", 2)) == [b"direct", b"headers"]


def test_headers_are_set_on_the_way_to_another_vhost(site):
    amqp.publish(site, "stamped", [b"x"], headers={"own": 5, "via": "forged"}, content_type="text/plain")
    [got] = amqp.take(site, "stamped", 1, vhost="other")
    assert (got.headers, got.properties.content_type) == ({"own": 5, "via": "plant"}, "text/plain")


def test_a_paused_link_moves_nothing_and_its_full_buffer_counts_what_it_drops(site):
    amqp.publish(site, "paused", numbered(5), "amq.topic")
    link_of(site, "paused", state="paused", backlog=3, dropped=2, moved=0)
    assert bodies_of(amqp.take(site, "paused.buffer", 3)) == numbered(3, 2)


def test_a_full_buffer_that_rejects_refuses_the_publisher(site):
    assert site.http("POST", "/v1/topics/strict", b"1").status == 202
    assert site.http("POST", "/v1/topics/strict", b"2").status >= 400
    link_of(site, "strict", backlog=1)


def test_a_buffer_drops_what_is_too_old(site):
    amqp.publish(site, "aging", [b"x"], "amq.topic")
    link_of(site, "aging", backlog=0, dropped=1)


def test_a_topic_that_nobody_hears_is_dropped_and_counted(site):
    amqp.publish(site, "unheard", [b"x"])
    link_of(site, "unheard", dropped=1, parked=0, backlog=0)


def test_one_shovel_may_rename_what_another_renamed(site):
    amqp.publish(site, "old.x", [b"x"], "amq.topic")
    assert amqp.take(site, "renamed", 1)[0].key == "new.x"


def test_two_renamings_that_undo_each_other_do_not_echo(site):
    amqp.publish(site, "round.a", [b"x"], "amq.topic")
    link_of(site, "back", dropped=1, moved=0)
    assert [message.key for message in amqp.take(site, "round", 2)] == ["round.a", "round.b"]
    assert amqp.depth(site, "round") == 0


def test_a_moved_message_that_comes_round_again_is_parked(site):
    amqp.publish(site, "ring", [b"x"])
    assert amqp.take(site, "ring.parked", 1)[0].headers["x-parked-reason"].startswith("loop")


def test_a_shovel_within_a_site_repeats_nothing_when_killed(make_site):
    site = make_site("shovels: {move: {from: {queue: out}, to: {queue: in}, dedup: off, window: 7}}")
    amqp.publish(site, "out", numbered(6000))
    for _ in range(3):
        moved = site.links()["move"]["moved"]
        link_of(site, moved=lambda now, before=moved: now > before or now == 6000)
        site.restart(hard=True)
    link_of(site, moved=6000, backlog=0)
    assert amqp.depth(site, "in") == 6000
    assert bodies_of(amqp.take(site, "in", 6000)) == numbered(6000)


def test_properties_cross_unchanged(linked):
    pair = linked()
    sent = {
        "content_type": "application/json",
        "correlation_id": "c",
        "reply_to": "answers",
        "priority": 3,
        "timestamp": 1_700_000_000,
        "app_id": "app",
        "headers": {"number": -5, "raw": b"\xff\x00", "table": {"list": [1, "é", True]}},
    }
    pair.send([b"\xff\x00\xfe"], ids=["m1"], expiration="600000", **sent)
    [got] = pair.expect([b"\xff\x00\xfe"])
    assert {name: getattr(got.properties, name) for name in sent} == sent
    assert 500_000 < int(got.properties.expiration) <= 600_000


def test_a_message_keeps_only_what_is_left_of_its_time(pushing):
    pair = pushing(b='queues: {in: {dead_letter: {exchange: "", key: dead}}, dead: {}}')
    pair.line.cut()
    pair.send([b"x"], expiration="4000")
    pair.link(oldest_seconds=lambda age: age > 1)
    pair.line.restore()
    [dead] = amqp.take(pair.b, "dead", 1)
    assert int(dead.headers["x-death"][0]["original-expiration"]) < 3000


def test_a_buffer_held_for_another_site_is_bounded_by_the_holders_limit(pulling):
    pair = pulling("topic: out", a="limits: {buffer: 1000}")
    pair.b.stop()
    wait_until(lambda: "site b left" in pair.a.log())
    amqp.publish(pair.a, "out", [b"%100d" % number for number in range(25)], "amq.topic")
    pair.b.start()
    assert [int(message.body) for message in amqp.take(pair.b, "in", 10)] == list(range(15, 25))
    pair.link(dropped=15, backlog=0)


def test_a_link_that_leaves_the_file_stops_collecting_and_keeps_its_buffer(pulling):
    pair = pulling("topic: out", settings="paused: true", start=False)
    pair.a.start()
    pair.b.start()
    wait_until(lambda: amqp.depth(pair.a, "crossdock.b.move") == 0)
    amqp.publish(pair.a, "out", [b"kept"], "amq.topic")
    pair.b.stop()
    pair.b.rewrite(pair.b.file.read_text().replace("move:", "other:"))
    pair.b.start()
    wait_until(lambda: amqp.depth(pair.a, "crossdock.b.other") == 0)
    amqp.publish(pair.a, "out", [b"not collected"], "amq.topic")
    assert amqp.depth(pair.a, "crossdock.b.move") == 1


def test_what_a_removed_link_had_claimed_goes_back_to_its_queue(pushing):
    pair = pushing()
    pair.line.stall()
    pair.send([b"x"])
    wait_until(lambda: pair.line.waiting(pair.toward_b))
    pair.a.kill()
    pair.a.rewrite("site: a")
    pair.a.start()
    assert bodies_of(amqp.take(pair.a, "out", 1)) == [b"x"]


def test_a_site_relays_between_two_others_exactly_once(make_site, make_line):
    a, b = make_site("site: a\nqueues: {out: {}}"), make_site("site: b")
    line = make_line(b.port("http"))
    relay = make_site(f"""
        site: relay
        remotes: {{a: "crossdock://127.0.0.1:{a.port("http")}", b: "crossdock://127.0.0.1:{line.port}"}}
        shovels:
          move: {{from: {{remote: a, queue: out}}, to: {{remote: b, queue: in}}, dedup: off, {QUICK_RETRY}}}
    """)
    link_of(relay, state="running")
    line.hold("from_target")
    amqp.publish(a, "out", numbered(100))
    wait_until(lambda: amqp.depth(b, "in") == 100)
    relay.kill()
    line.reset()
    line.release()
    amqp.publish(a, "out", numbered(5, 100))
    relay.start()
    link_of(relay, moved=105, backlog=0)
    assert amqp.depth(b, "in") == 105
    assert bodies_of(amqp.take(b, "in", 105)) == numbered(105)


def test_a_chain_keeps_the_first_sites_name_and_id(make_site):
    c = make_site('site: c\nqueues: {in: {bind: {topic: "#"}}}')
    onward = 'shovels: {on: {from: {topic: "#"}, to: {remote: next, key: "{site}.{key}"}}}'
    b = make_site('site: b\nqueues: {in: {bind: {topic: "#"}}}\n' + remote("next", c.port("http")) + onward)
    a = make_site("site: a\n" + remote("next", b.port("http")) + onward)
    amqp.publish(a, "x", [b"x"], "amq.topic")
    [first], [second] = amqp.take(b, "in", 1), amqp.take(c, "in", 1)
    assert (first.key, second.key) == ("a.x", "a.a.x")
    assert first.properties.message_id == second.properties.message_id is not None


def test_an_idle_link_writes_nothing(pulling):
    pair = pulling(heartbeat="50ms")
    pair.send([b"x"])
    pair.expect([b"x"])
    pair.link(backlog=0)

    def stays_unwritten():
        files = [*pair.a.folder.glob("data/*/*"), *pair.b.folder.glob("data/*/*")]
        before = [file.stat().st_mtime_ns for file in files]
        for _ in range(20):  # heartbeats
            wait_until(lambda heard=pair.line.bytes[pair.toward_a]: pair.line.bytes[pair.toward_a] > heard)
        return files and before == [file.stat().st_mtime_ns for file in files]

    wait_until(stays_unwritten, 10)
