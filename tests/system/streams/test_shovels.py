"""Shovels from and to streams, between real sites."""

import os

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, make_pair, remote, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

# A queue that feeds the stream `log`, which it makes if need be, and a queue that shows what is in `copy`.
FEED = f"  feed: {{from: {{queue: out}}, to: {{stream: log}}, {QUICK_RETRY}}}\n"
SHOW = "  show: {from: {stream: copy, start: first}, to: {queue: in}, dedup: off}\n"
BOTH_WAYS = pytest.mark.parametrize("pushed", [True, False], ids=["push", "pull"])


def mirror(make_site, make_line, pushed, a="", settings="dedup: off"):
    pair = make_pair(
        make_site, make_line, pushed, "stream: log, start: first", "stream: copy", settings, a, "", False, {}
    )
    for site, shovel in ((pair.a, FEED), (pair.b, SHOW)):
        text = site.file.read_text()
        site.rewrite(text + ("" if "shovels:" in text else "shovels:\n") + shovel)
    pair.a.start()
    pair.b.start()
    return pair


@BOTH_WAYS
def test_a_mirror_has_each_message_once_and_in_order_through_cuts_and_kills(make_site, make_line, pushed):
    pair = mirror(make_site, make_line, pushed, settings="dedup: off, window: 50, rate: 1500/s")
    bodies = numbered(3000)
    pair.send(bodies)
    moved = 0
    for fault in (pair.line.cut, pair.a.kill, pair.line.cut, pair.b.kill):
        moved = pair.link(moved=lambda now, before=moved: now > before + 100 or now == len(bodies))["moved"]
        fault()
        pair.line.restore()
        for site in (pair.a, pair.b):
            if not site.is_running:
                site.start()
    pair.expect(bodies)
    pair.link(state="running", backlog=0, dropped=0, parked=0)


@BOTH_WAYS
def test_what_arrived_unanswered_is_not_taken_again_after_both_sites_are_killed(make_site, make_line, pushed):
    pair = mirror(make_site, make_line, pushed)
    pair.expect([])
    pair.link(state="running", backlog=0)
    pair.line.hold(pair.toward_a)
    pair.send(numbered(10))
    assert bodies_of(amqp.take(pair.b, "in", 10)) == numbered(10)
    pair.a.kill()
    pair.b.restart(hard=True)
    pair.line.cut()
    pair.line.restore()
    pair.a.start()
    pair.expect([])


@BOTH_WAYS
def test_a_cursor_reports_what_retention_took_and_follows_a_stream_made_anew(make_site, make_line, pushed):
    pair = mirror(make_site, make_line, pushed, a="streams: {log: {max_length: 10}}")
    pair.expect([])
    pair.link(state="running", backlog=0)
    pair.line.cut()
    pair.link(state="retrying")
    pair.send(numbered(100))
    link_of(pair.a, "feed", moved=101)
    pair.line.restore()
    assert bodies_of(amqp.take(pair.b, "in", 10)) == numbered(10, 90)
    pair.link(state="running", backlog=0, dropped=90, error=saying("removed messages before they were read: 90"))

    # The new stream grows past the old position while the link is down, so only its identity tells.
    pair.line.cut()
    pair.a.rewrite(pair.a.file.read_text().replace("streams: {log: {max_length: 10}}", ""))
    pair.a.restart()
    with amqp.channel(pair.a) as channel:
        channel.queue_delete("log")
    pair.send(numbered(150))
    link_of(pair.a, "feed", moved=251)
    pair.line.restore()
    pair.expect(numbered(150))
    pair.link(state="running", dropped=90, error=saying("was deleted"))


def test_what_was_lost_in_flight_and_then_removed_is_counted_and_holds_nothing_up(make_site, make_line):
    pair = mirror(make_site, make_line, False, a="streams: {log: {max_length: 10}}")
    pair.expect([])
    pair.link(state="running", backlog=0)
    pair.line.hold(pair.toward_b)
    bodies = [os.urandom(100) for _ in range(14)]  # which no compression shortens, and the first window holds
    pair.send(bodies[:10])
    wait_until(lambda: pair.line.waiting(pair.toward_b) > 1000, 40, "the messages to be on their way")
    pair.line.cut()
    pair.send(bodies[10:])
    link_of(pair.a, "feed", moved=15)
    pair.line.restore()
    assert bodies_of(amqp.take(pair.b, "in", 10)) == bodies[4:]
    pair.link(state="running", backlog=0, dropped=4)


def test_a_running_link_counts_what_a_deleted_stream_still_held(make_site):
    site = make_site(f"shovels:\n{FEED}  move: {{from: {{stream: log}}, to: {{exchange: late}}, {QUICK_RETRY}}}\n")
    link_of(site, error=saying("no exchange"))
    amqp.publish(site, "out", numbered(7))
    link_of(site, backlog=7)
    with amqp.channel(site) as channel:
        channel.queue_delete("log")
        link_of(site, backlog=0, dropped=7)
        channel.queue_declare("in", durable=True)
        channel.exchange_declare("late", "fanout")
        channel.queue_bind("in", "late")
    amqp.publish(site, "out", [b"new"])
    assert bodies_of(amqp.take(site, "in", 1)) == [b"new"]
    link_of(site, state="running", dropped=7, error=saying("was deleted"))


def test_a_shovel_starts_where_it_is_told_once_and_waits_for_a_missing_stream(make_site):
    routes = "streams: {log: {bind: {topic: 'a/#'}}}\n"
    site = make_site(routes)
    amqp.publish(site, "a.b", numbered(5, 1), "amq.topic")
    starts = {"first": 1, "last": 5, "next": 6, "3": 3, "1h": 1, "2001-01-01T00:00:00Z": 1, "2999-01-01T00:00:00Z": 6}
    shovels = "".join(
        f"  s{n}: {{from: {{stream: log, start: '{start}'}}, to: {{queue: q{n}}}}}\n" for n, start in enumerate(starts)
    )
    site.rewrite(f"{routes}shovels:\n{shovels}  late: {{from: {{stream: missing}}, to: {{queue: late}}}}\n")
    site.restart(hard=True)
    link_of(site, "late", state="retrying", error=saying("no stream 'missing'"))
    for number, first in enumerate(starts.values()):
        link_of(site, f"s{number}", state="running", moved=6 - first, backlog=0)
    amqp.publish(site, "log", [b"6"])
    site.kill()
    site.rewrite(site.file.read_text().replace("streams: {", "streams: {missing: {bind: {key: a.b}}, "))
    site.start()
    amqp.publish(site, "a.b", [b"7"], "amq.topic")
    for number, first in enumerate(starts.values()):
        assert bodies_of(amqp.take(site, f"q{number}", 8 - first)) == numbered(8 - first, first)
    assert bodies_of(amqp.take(site, "late", 1)) == [b"7"]


def test_two_sites_that_mirror_each_other_do_not_echo(make_site):
    hub = make_site("site: hub\nstreams: {copy: }\nshovels:\n" + SHOW)
    edge = make_site(
        f"site: edge\nstreams: {{copy: }}\n{remote('hub', hub.port('http'))}shovels:\n{SHOW}"
        "  up: {from: {stream: copy, start: first}, to: {remote: hub, stream: copy}}\n"
        "  down: {from: {remote: hub, stream: copy, start: first}, to: {stream: copy}}\n"
    )
    for site, body in ((hub, b"from hub"), (edge, b"from edge"), (hub, b"end")):
        amqp.publish(site, "copy", [body])
        assert [bodies_of(amqp.take(each, "in", 1)) for each in (hub, edge)] == [[body], [body]]


def test_another_site_needs_the_rights_to_a_stream(make_site):
    hub = make_site(
        "site: hub\nstreams: {open: , closed: , inbox: }\n"
        "users: {edge: {password: pw, read: [open], write: [inbox]}, boss: {password: pw, role: admin}}\n",
        auth=("boss", "pw"),
    )
    edge = make_site(f"""
        site: edge
        remotes: {{hub: "crossdock://edge:pw@127.0.0.1:{hub.port("http")}"}}
        shovels:
          reads: {{from: {{remote: hub, stream: open, start: first}}, to: {{remote: hub, stream: inbox}}}}
          pries: {{from: {{remote: hub, stream: closed}}, to: {{queue: q}}}}
          writes: {{from: {{queue: q}}, to: {{remote: hub, stream: open}}}}
    """)
    amqp.publish(hub, "open", [b"x"])
    link_of(edge, "reads", moved=1, backlog=0)
    link_of(edge, "pries", error=saying("read access to queue 'closed'"))
    link_of(edge, "writes", error=saying("write access to queue 'open'"))


def test_a_stream_goes_to_a_rabbitmq_stream_and_back(rabbitmq, make_site):
    name = "streams-there-and-back"
    site = make_site(
        f"remotes: {{rabbit: 'amqp://guest:guest@127.0.0.1:{rabbitmq.port('amqp')}'}}\n"
        f"streams: {{log: }}\nshovels:\n{SHOW}"
        f"  there: {{from: {{stream: log, start: first}}, to: {{remote: rabbit, stream: {name}}}, {QUICK_RETRY}}}\n"
        f"  back: {{from: {{remote: rabbit, stream: {name}, start: first}}, to: {{stream: copy}}, {QUICK_RETRY}}}\n"
    )
    amqp.publish(site, "log", numbered(200))
    assert bodies_of(amqp.take(site, "in", 200)) == numbered(200)
    site.restart(hard=True)
    amqp.publish(site, "log", [b"end"])
    assert bodies_of(amqp.take(site, "in", 1)) == [b"end"]
