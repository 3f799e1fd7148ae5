"""What a site shows of another that pulls from it and is away, until it is forgotten."""

import pytest

from tests.gateway.reload.operating import command, edit, leftovers, reload
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

SOURCES = {
    "queue": ("queue: out", "queues: {out: {}}", ""),
    "stream": ("stream: out", "streams: {out: {}}", ""),
    "buffer": ("key: out", "", "amq.topic"),
}


def visitors(site):
    return {each["name"]: (each["connected"], each["backlog_to"]) for each in site.http("GET", "/v1/sites").json()}


def left_with_a_backlog(pulling, kind):
    source, declared, exchange = SOURCES[kind]
    pair = pulling(source, a=declared)
    pair.link(state="running")
    assert "site b is connected" in command(pair.a, "forget", "b", "--yes").stderr
    pair.b.stop()
    wait_until(lambda: visitors(pair.a) == {"b": (False, 0)})
    assert command(pair.a, "status").exit_code == 0
    pair.send(numbered(3), exchange=exchange)
    return pair


@pytest.mark.parametrize("kind", SOURCES)
def test_what_waits_for_an_absent_site_is_an_error_until_it_is_forgotten(pulling, kind):
    hub = left_with_a_backlog(pulling, kind).a
    assert visitors(hub) == {"b": (False, 3)}
    hub.restart(hard=True)
    assert visitors(hub) == {"b": (False, 3)}
    assert hub.http("GET", "/v1/sites").json()[0]["oldest_seconds_to"] > 0
    assert command(hub, "status").exit_code == 1

    assert "no site 'c' has linked in" in command(hub, "forget", "c", "--yes").stderr
    assert "no site 'a/b' has linked in" in command(hub, "forget", "a/b", "--yes").stderr
    assert "nothing was changed" in command(hub, "forget", "b").stderr
    assert command(hub, "forget", "b", "--yes").exit_code == 0
    hub.restart(hard=True)
    amqp.publish(hub, "out", [b"later"], "amq.topic")
    assert visitors(hub) == {}
    problems = [(each["severity"], each["id"]) for each in hub.http("GET", "/v1/status").json()["problems"]]
    assert problems == ([("warning", "stranded:crossdock.b.move")] if kind == "buffer" else [])
    assert leftovers(hub) == ({"crossdock.b.move": 3} if kind == "buffer" else {})


@pytest.mark.parametrize("kind", SOURCES)
def test_a_forgotten_site_that_returns_gets_what_waited(pulling, kind):
    pair = left_with_a_backlog(pulling, kind)
    command(pair.a, "forget", "b", "--yes")
    pair.b.start()
    assert bodies_of(amqp.take(pair.b, "in", 3)) == numbered(3)
    wait_until(lambda: visitors(pair.a) == {"b": (True, 0)})


def test_only_an_admin_may_forget_a_site(make_site):
    site = make_site("users: {boss: {password: b, role: admin}, watcher: {password: w, role: monitor}}")
    answers = [site.http("POST", "/v1/sites/x/forget", auth=auth) for auth in (None, ("watcher", "w"), ("boss", "b"))]
    assert [answer.status for answer in answers] == [401, 403, 404]


def test_a_queue_waits_for_an_absent_site_only_while_nobody_else_takes_from_it(pulling):
    hub = left_with_a_backlog(pulling, "queue").a
    with amqp.channel(hub) as channel:
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume("out", lambda *_: None)
        assert visitors(hub) == {"b": (False, 0)}


def test_a_queue_waits_no_more_for_a_site_that_has_dropped_the_link(pulling):
    pair = left_with_a_backlog(pulling, "queue")
    routes = pair.b.file.read_text().partition("shovels:")[0]
    pair.b.rewrite(routes + "shovels: {other: {from: {queue: q}, to: {remote: a, queue: q}}}")
    pair.b.start()
    wait_until(lambda: visitors(pair.a) == {"b": (True, 0)})
    pair.b.stop()
    wait_until(lambda: visitors(pair.a) == {"b": (False, 0)})


@pytest.mark.parametrize("by_reload", [True, False])
def test_a_lower_limit_holds_for_the_buffer_of_an_absent_site(pulling, by_reload):
    pair = pulling("key: out", a="limits: {buffer: 1MiB}")
    pair.link(state="running")
    pair.b.stop()
    pair.send([bytes(1000)] * 10, exchange="amq.topic")
    edit(pair.a, "1MiB", "3000")
    assert "buffer 'crossdock.b.move' holds 10000 bytes, more than" in command(pair.a, "plan").stderr
    reload(pair.a) if by_reload else pair.a.restart()
    pair.send([bytes(1000)], exchange="amq.topic")
    wait_until(lambda: visitors(pair.a) == {"b": (False, 3)}, show=lambda: visitors(pair.a))


def test_a_higher_limit_holds_for_a_connected_site_and_its_own_bounds_are_planned(pulling):
    pair = pulling("key: out", a="limits: {buffer: 3000}", settings="window: 100")
    pair.link(state="running")
    command(pair.b, "pause", "move")
    edit(pair.a, "3000", "1MiB")
    reload(pair.a)

    def has_grown():
        pair.send([bytes(1000)], exchange="amq.topic")
        return amqp.depth(pair.a, "crossdock.b.move") > 3

    wait_until(has_grown)
    pair.link(backlog=bool)
    edit(pair.b, "window: 100", "buffer: {max_length: 1}")
    assert "its buffer at the remote drops the oldest" in command(pair.b, "plan").stderr


def test_a_shovel_from_a_former_buffer_also_takes_what_was_in_flight(pushing):
    pair = pushing("key: out")
    pair.link(state="running")
    pair.line.hold(pair.toward_b)
    pair.send(numbered(3), exchange="amq.topic")
    wait_until(lambda: amqp.depth(pair.a, "move.buffer") == 0)
    head = pair.a.file.read_text().partition("remotes:")[0]
    reload(pair.a, head)
    assert amqp.depth(pair.a, "move.buffer") == 0
    reload(pair.a, head + "shovels: {rescue: {from: {queue: move.buffer}, to: {queue: saved}}}")
    assert amqp.bodies_of(amqp.take(pair.a, "saved", 3)) == numbered(3)
