"""`was`: a renamed link goes on where it stood. Without it, the site has an error until someone decides."""

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.gateway.observe.support import problem_of, status_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

COPY = "topic: out"


def apply(site, text, how):
    site.file.write_text(text)
    if how == "restart":
        site.restart(hard=True)
        return None
    response = site.http("POST", "/v1/reload")
    assert response.status == 200, response.body
    return response.json()


def rename(site, how, entry="next: {was: move, ", old="move: {"):
    return apply(site, site.file.read_text().replace(old, entry), how)


def no_errors(site):
    status_of(site, lambda seen: seen["healthy"] and not [p for p in seen["problems"] if p["kind"] != "site"])


@pytest.mark.parametrize("how", ["restart", "reload"])
@pytest.mark.parametrize("source", [COPY, "queue: out", "stream: out"])
def test_backlog_doubts_ids_and_counts_carry_over(linked, source, how):
    a = "streams: {out: }" if "stream" in source else ""
    pair = linked(source, a=a, b="queues: {in: }")

    def send(bodies):
        amqp.publish(pair.a, "out", bodies, "amq.topic" if source == COPY else "", [body.decode() for body in bodies])

    send(numbered(5))
    pair.link(moved=5, backlog=0)
    pair.line.hold(pair.toward_a)  # so that these arrive, and their sender does not learn of it
    send(numbered(5, 5))
    wait_until(lambda: amqp.depth(pair.b, "in") == 10)
    pair.line.cut()
    pair.line.release()
    send(numbered(100, 10))
    rename(pair.owner, how)
    rename(pair.owner, how, "next: {", "next: {was: move, ")  # once is enough
    send([b"0", b"end"])
    pair.line.restore()
    assert bodies_of(amqp.take(pair.b, "in", 111)) == [*numbered(110), b"end"]
    link_of(pair.owner, "next", moved=111, duplicates=1, backlog=0)
    assert amqp.depth(pair.owner, "move.buffer") is None
    no_errors(pair.a)
    no_errors(pair.b)


@pytest.mark.parametrize("how", ["restart", "reload"])
def test_without_it_the_backlog_is_an_error_and_it_may_still_be_given(pushing, how):
    pair = pushing(COPY, b="queues: {in: }")
    pair.line.cut()
    bodies = [body + bytes(10_000) for body in numbered(600)]  # more than stays in memory
    amqp.publish(pair.a, "out", bodies[:300], "amq.topic")
    rename(pair.a, how, "next: {")
    problem = problem_of(pair.a, "stranded:move.buffer", severity="error", messages=300)
    assert "`was`" in problem["advice"]
    amqp.publish(pair.a, "out", bodies[300:], "amq.topic")
    rename(pair.a, how, "next: {was: move, ", "next: {")
    pair.a.restart(hard=True)
    link_of(pair.a, "next", backlog=600)
    pair.line.restore()
    assert bodies_of(amqp.take(pair.b, "in", 600)) == bodies
    no_errors(pair.a)


def test_a_backlog_that_is_stranded_at_the_hub_is_an_error_at_both_sites(pulling):
    pair = pulling(COPY, b="queues: {in: }")
    pair.line.cut()
    amqp.publish(pair.a, "out", numbered(100), "amq.topic")
    rename(pair.b, "restart", "next: {")
    pair.line.restore()
    problem_of(pair.a, "stranded:crossdock.b.move", severity="error", messages=100)
    assert "holds 100 messages" in problem_of(pair.b, "stranded-there:a", severity="error")["text"]
    link_of(pair.b, "next", state="running")
    pair.line.cut()
    amqp.publish(pair.a, "out", numbered(20, 100), "amq.topic")
    rename(pair.b, "reload", "next: {was: move, ", "next: {")
    pair.line.restore()
    assert sorted(map(int, bodies_of(amqp.take(pair.b, "in", 120)))) == list(range(120))
    wait_until(lambda: amqp.depth(pair.a, "crossdock.b.move") is None)
    no_errors(pair.a)
    no_errors(pair.b)


def test_parked_messages_and_a_pause_carry_over_and_the_plan_says_so(make_site):
    site = make_site("queues: {in: }\nshovels:\n  move: {from: {topic: out}, to: {exchange: amq.direct}}")
    amqp.publish(site, "out", numbered(2), "amq.topic")
    link_of(site, in_parking=2)
    site.http("POST", "/v1/links/move/pause")
    amqp.publish(site, "out", numbered(3), "amq.topic")
    plan = rename(site, "reload")
    assert plan["warnings"] == []
    assert [change["detail"] for change in plan["changes"] if change["action"] == "remove"] == [
        "next takes its place, with all that it keeps"
    ]
    site.restart(hard=True)
    link_of(site, "next", state="paused", backlog=3, parked=2, in_parking=2)
    assert amqp.depth(site, "move.parked") is None


def test_a_new_link_may_have_the_name_that_another_has_given_up(pulling):
    pair = pulling(COPY)
    rename(pair.b, "reload")
    second = "move: {from: {remote: a, topic: other}, to: {queue: other}}\n  next: {"
    rename(pair.b, "reload", second, "next: {was: move, ")
    for name in ("move", "next"):
        link_of(pair.b, name, state="running")
    for key, queue in (("out", "in"), ("other", "other")):
        amqp.publish(pair.a, key, [key.encode()], "amq.topic")
        assert bodies_of(amqp.take(pair.b, queue, 1)) == [key.encode()]


@pytest.mark.parametrize(
    ("entry", "name"), [("next: {was: move, remote: b", "next"), ("move: {remote: [b, c]", "move.b")]
)
def test_a_federation_goes_on_collecting_what_the_other_site_wants(make_site, make_line, entry, name):
    b = make_site("site: b\nqueues: {in: {bind: {topic: '#'}}}")
    line = make_line(b.port("http"))
    remotes = remote("b", line.port) + f"  c: crossdock://127.0.0.1:{line.port}/none\n"
    a = make_site(f"site: a\n{remotes}federation:\n  move: {{remote: b, key: '#', direction: push, {QUICK_RETRY}}}")
    wait_until(lambda: amqp.publish(a, "probe", [b"probe"], "amq.topic") or amqp.depth(b, "in"))
    link_of(a, backlog=0)
    amqp.take(b, "in", amqp.depth(b, "in"))
    line.cut()
    amqp.publish(a, "k", numbered(5), "amq.topic")
    rename(a, "reload", entry, "move: {remote: b")
    a.restart(hard=True)
    amqp.publish(a, "k", numbered(5, 5), "amq.topic")
    link_of(a, name, backlog=10)
    line.restore()
    assert bodies_of(amqp.take(b, "in", 10)) == numbered(10)


def test_what_waits_at_another_broker_carries_over(make_site):
    other = make_site()
    routes = f"""
        remotes: {{other: "amqp://127.0.0.1:{other.port("amqp")}"}}
        shovels:
          move: {{from: {{remote: other, topic: out}}, to: {{queue: in}}}}
    """
    site = make_site(routes)
    link_of(site, state="running")
    site.stop()
    amqp.publish(other, "out", numbered(100), "amq.topic")
    site.file.write_text(site.file.read_text().replace("move: {", "next: {"))
    site.start()
    assert "give that `was: move`" in problem_of(site, "link-removed:move", severity="error")["advice"]
    link_of(site, "next", state="running")
    amqp.publish(other, "out", [b"meanwhile"], "amq.topic", ["id"])
    link_of(site, "next", moved=1)
    rename(site, "reload", "next: {was: move, ", "next: {")
    assert bodies_of(amqp.take(site, "in", 101)) == [b"meanwhile", *numbered(100)]
    link_of(site, "next", moved=101, duplicates=1)
    assert "ran as next before it had `was`" in problem_of(site, "link-removed:next", severity="warning")["text"]
    assert status_of(site)["healthy"]


def test_a_place_in_a_stream_that_is_not_taken_over_is_an_error(linked):
    pair = linked("stream: out", a="streams: {out: }", b="queues: {in: }")
    pair.line.cut()
    pair.send(numbered(100))
    rename(pair.owner, "restart", "next: {")
    pair.line.restore()
    link_of(pair.owner, "next", state="running")
    assert "may have skipped messages" in problem_of(pair.owner, "link-removed:move", severity="error")["text"]
    pair.send([b"meanwhile"], ids=["id"])
    link_of(pair.owner, "next", moved=1)
    rename(pair.owner, "reload", "next: {was: move, ", "next: {")
    assert bodies_of(amqp.take(pair.b, "in", 101)) == [b"meanwhile", *numbered(100)]
    link_of(pair.owner, "next", moved=101, duplicates=1)
    no_errors(pair.owner)
