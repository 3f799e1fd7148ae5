"""Listing, showing, correcting, replaying and dropping, by the command and by its routes.

The rules of a replay are tested in tests/broker/session.
"""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.gateway.links.pairs import link_of
from tests.gateway.parking.orders import listed, order, waiting
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.system.trace.asking import crossdock, events, trace

ROUTES = """
site: here
users:
  admin: {password: secret, role: admin}
  watcher: {password: secret, role: monitor}
  signer: {password: secret, stamp: true}
exchanges: {events: topic, graves: fanout}
queues:
  good: {bind: {exchange: events, key: "good.#"}}
  bystander: {bind: {exchange: amq.topic, key: "#"}}
  work: {dead_letter: {exchange: "", key: dead}, dedup: 1h, bind: {exchange: amq.direct, key: job}}
  small: {max_length: 2, dead_letter: {exchange: graves}}
  brief: {ttl: 1ms, dead_letter: {exchange: "", key: late}}
  pushed-out: {bind: {exchange: graves}}
  dead:
  late:
  spare:
vhosts: {other: {queues: {x.parked: }}}
shovels:
  move: {from: {topic: "#"}, to: {exchange: events}}
"""


@pytest.fixture(scope="module")
def shared(make_module_site):
    return make_module_site(ROUTES, ("amqp", "http"), auth=("admin", "secret"))


@pytest.fixture
def here(shared):
    with amqp.channel(shared) as channel:
        for queue in ("bystander", "dead", "late", *["move.parked"] * bool(listed(shared, "move.parked"))):
            channel.queue_purge(queue)
    return shared


def park(site, *keys, **properties):
    before = len(listed(site, "move.parked"))
    for key in keys:
        amqp.publish(site, key, [key.encode()], "amq.topic", **properties)
    return waiting(site, "move.parked", before + len(keys))[before:]


def reject(site, queue="work"):
    with amqp.channel(site) as channel:
        channel.basic_reject(channel.basic_get(queue)[0].delivery_tag, requeue=False)


def test_listing_and_showing(here):
    first, second, _ = park(here, "a.1", "a.2", "b.\x1b[2J", headers={"colour": "red"}, content_type="text/plain")
    queues = {each["queue"]: each for each in json.loads(crossdock(here, "parked", "list", "--json").stdout)}
    assert {name: each["kind"] for name, each in queues.items()} == {
        **dict.fromkeys(("move.parked", "x.parked"), "parking"),
        **dict.fromkeys(("dead", "late", "pushed-out"), "dead_letter"),
    }
    assert crossdock(here, "parked", "list").stdout.splitlines()[1].split()[:4] == ["move.parked", "/", "parking", "3"]
    assert (first["origin"], first["source"], first["size"]) == ("here", "link 'move'", 3)
    assert first["age_seconds"] >= second["age_seconds"] >= 0
    assert "parked" in events(trace(here, first["id"]))
    for query, keys in (
        ({"key": "a.*"}, ["a.1", "a.2"]),
        ({"key": "a.*", "offset": 1}, ["a.2"]),
        ({"offset": 1, "limit": 1}, ["a.2"]),
        ({"reason": "KEY 'a.1'"}, ["a.1"]),
        ({"id": second["id"], "origin": "here"}, ["a.2"]),
        ({"origin": "there"}, []),
        ({"older_than": 3600}, []),
    ):
        assert [case["key"] for case in listed(here, "move.parked", **query)] == keys
    table = crossdock(here, "parked", "list", "move").stdout
    assert "no binding of exchange 'events'" in table and "\x1b" not in table
    assert "there are more" in crossdock(here, "parked", "list", "move", "--limit", 2).stderr
    shown = crossdock(here, "parked", "show", "move", first["serial"]).stdout
    assert "colour=red" in shown and "text/plain" in shown and shown.endswith("\n\na.1\n")
    assert crossdock(here, "parked", "show", "move", "--id", first["id"], "--body").stdout == "a.1"
    assert amqp.depth(here, "move.parked") == 3


def test_a_replay_goes_through_the_link_alone_and_is_parked_again_if_it_fails(here):
    one, _, _ = park(here, "later.1", "later.2", "never")
    assert order(here, "replay", "move.parked", all=True)["done"] == 3
    again = waiting(here, "move.parked", 3)
    assert (again[0]["id"], again[0]["serial"] > one["serial"]) == (one["id"], True)
    with amqp.channel(here) as channel:
        channel.queue_bind("good", "events", "later.*")
    assert (
        crossdock(here, "parked", "replay", "move", "--key", "later.*", "--dry-run").stdout
        == "Would replay 2 messages.\n"
    )
    assert crossdock(here, "parked", "replay", "move", "--key", "later.*").stdout == "Replayed 2 messages.\n"
    got = amqp.take(here, "good", 2)
    assert (bodies_of(got), got[0].properties.message_id, got[0].headers) == ([b"later.1", b"later.2"], one["id"], {})
    assert (amqp.depth(here, "bystander"), amqp.depth(here, "move.parked")) == (3, 1)
    assert [e["user"] for e in trace(here, one["id"])["events"] if e["event"] == "replayed"] == ["admin"] * 2


def test_corrections(here, tmp_path):
    by_file, by_editor = park(
        here, "bad.1", "bad.2", headers={"keep": 1, "wrong": "x", "gone": "y"}, correlation_id="c"
    )
    (tmp_path / "body").write_bytes(b"\xff\0")
    replay = ("parked", "replay", "move", "--set-key", "good.x")
    changes = ("--body-file", tmp_path / "body", "--set-header", "wrong=a=b", "--remove-header", "gone")
    assert "several messages" in crossdock(here, *replay, "--all", *changes).stderr
    assert crossdock(here, *replay, "--id", by_file["id"], *changes).exit_code == 0
    [got] = amqp.take(here, "good", 1)
    assert (got.body, got.key, got.headers) == (b"\xff\0", "good.x", {"keep": 1, "wrong": "a=b"})
    assert (got.properties.correlation_id, got.properties.message_id) == ("c", by_file["id"])

    def edit(editor, *more):
        return crossdock(here, *replay, by_editor["serial"], "--edit", *more, env={"VISUAL": editor})

    assert "unchanged" in edit("true").stderr
    assert "exited with 1" in edit("false").stderr
    failed = edit("echo draft >", "--to-queue", "missing")
    draft = failed.stderr.partition("your correction is in ")[2].partition(";")[0]
    assert (failed.exit_code, os.path.getsize(draft)) == (1, 5)
    os.remove(draft)
    assert edit("echo mended >").exit_code == 0
    assert bodies_of(amqp.take(here, "good", 1)) == [b"mended"]


def test_a_corrected_message_is_no_longer_its_publishers(here):
    here.http("POST", "/v1/topics/signed", b"x", auth=("signer", "secret"))
    [case] = waiting(here, "move.parked", 1)
    order(here, "replay", "move.parked", serials=[case["serial"]], change={"key": "good.s", "body": "y"})
    assert amqp.take(here, "good", 1)[0].headers["x-crossdock-user"] == "admin"


def test_a_dead_letter_is_listed_with_its_cause_and_goes_to_the_queue_that_is_named(here):
    amqp.publish(here, "job", [b"x"], "amq.direct", ["job-1"])
    reject(here)
    [case] = waiting(here, "dead", 1)
    assert (case["reason"], case["source"], case["id"]) == ("rejected", "queue 'work'", "job-1")
    assert order(here, "replay", "dead", reason="rejected", to_queue="spare")["done"] == 1
    [got] = amqp.take(here, "spare", 1)
    assert (got.body, got.key, got.headers) == (b"x", "job", {})


def test_the_command_fails_if_it_leaves_a_message_and_says_why(here):
    amqp.publish(here, "small", numbered(5))
    waiting(here, "pushed-out", 3)
    amqp.take(here, "small", 2)
    ran = crossdock(here, "parked", "replay", "pushed-out", "--all")
    assert (ran.exit_code, ran.stdout) == (1, "Replayed 2 messages.\n")
    assert "1 message left: queue 'small' is full" in ran.stderr
    assert bodies_of(amqp.take(here, "small", 2) + amqp.take(here, "pushed-out", 1)) == numbered(3)


def test_a_replay_waits_for_a_paused_link(here):
    [case] = park(here, "paused")
    assert here.http("POST", "/v1/links/move/pause").status == 200
    order(here, "replay", "move.parked", id=case["id"], change={"key": "good.p"})
    assert [each["replaying"] for each in here.http("GET", "/v1/parked").json() if each["queue"] == "move.parked"] == [
        1
    ]
    here.http("POST", "/v1/links/move/resume")
    assert bodies_of(amqp.take(here, "good", 1)) == [b"paused"]
    link_of(here, in_parking=0, state="running")


def test_drop_asks_first_and_takes_only_what_it_counted(here):
    park(here, "d.1", "d.2")
    refused = crossdock(here, "parked", "drop", "move", "--all")
    assert (refused.exit_code, "--yes" in refused.stderr, amqp.depth(here, "move.parked")) == (1, True, 2)
    keyboard, terminal = pty.openpty()
    words = ["parked", "drop", "move", "--all", "--url", f"http://127.0.0.1:{here.port('http')}", "-u", "admin:secret"]
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "gateway", *words], **pipes) as command:
        try:
            question = b"Drop 2 messages from move.parked for good? [y/N] "
            assert command.stderr.read(len(question)) == question
            [latecomer] = park(here, "d.3")
        finally:
            os.write(keyboard, b"y\n")
        assert command.communicate(timeout=60)[0] == b"Dropped 2 messages.\n"
    os.close(keyboard)
    os.close(terminal)
    assert crossdock(here, "parked", "drop", "move", latecomer["serial"], "--yes").stdout == "Dropped 1 message.\n"
    assert here.http("GET", "/v1/drops").json()["dropped by an operator"] == 3
    assert events(trace(here, latecomer["id"]))[-1] == "dropped"


def test_bodies_and_changes_are_for_admins(here):
    [case] = park(here, "private")
    watcher, choice = ("watcher", "secret"), {"queue": "move.parked", "all": True}
    for path in ("/v1/parked", "/v1/parked/messages?queue=move.parked"):
        assert [here.http("GET", path, auth=auth).status for auth in (watcher, ("signer", "secret"))] == [200, 403]
    assert here.http("GET", f"/v1/parked/messages/{case['serial']}?queue=move.parked", auth=watcher).status == 403
    for action in ("replay", "drop"):
        assert here.http("POST", f"/v1/parked/{action}", choice, auth=watcher).status == 403
        assert here.http("POST", f"/v1/parked/{action}", choice | {"queue": "x.parked", "vhost": "other"}).status == 403
    assert amqp.depth(here, "move.parked") == 1


def test_bad_orders_change_nothing(here):
    [case] = park(here, "stays")
    one = {"serials": [case["serial"]]}
    for choice, status, words in (
        ({}, 400, "in one way"),
        ({"all": True, "key": "x"}, 400, "in one way"),
        ({"reason": ""}, 400, "reason"),
        ({"all": True, "reasn": "x"}, 400, "reasn"),
        ({"all": True, "change": {"body": "x"}}, 400, "exactly one serial"),
        (one | {"change": {"headers": {"X-Crossdock-User": "x"}}}, 400, "site's own"),
        (one | {"change": {"key": "k" * 70_000}}, 413, "key is longer"),
        (one | {"to_queue": "missing"}, 404, "no queue 'missing'"),
        ({"serials": [0]}, 404, "no such message"),
        ({"all": True, "queue": "move.parkd"}, 404, "move.parked"),
    ):
        response = here.http("POST", "/v1/parked/replay", {"queue": "move.parked"} | choice)
        assert (response.status, words in response.json()["error"]) == (status, True), choice
    assert order(here, "replay", "move.parked", **one, to_queue="move.parked")["done"] == 0
    assert listed(here, "move.parked")[0]["serial"] == case["serial"]
