"""What a change will do is shown first, and what leaves the file goes only when the operator agrees."""

import json
import os
import pty
import subprocess
import sys

import pika
import pytest

from tests.gateway.reload.operating import command, leftovers, reload
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.build import PROJECT
from tests.support.wait import wait_until

HEAD = """\
site: planned
listen: {amqp: "${AMQP_PORT}", http: "${HTTP_PORT}"}
"""
BEFORE = """\
users:
  admin: {password: admin-secret, role: admin}
  watcher: {password: watcher-secret, role: monitor}
  app: {password: app-secret-1}
remotes:
  hq: crossdock://planned:remote-secret-1@127.0.0.1:1
exchanges:
  old: fanout
queues:
  kept: {bind: {key: "a.#"}}
  dropped: {bind: [{key: "a.#"}, {exchange: old}]}
streams:
  history: {bind: {key: "a.#"}}
shovels:
  up: {from: {key: "a.#"}, to: {remote: hq, queue: in}}
  tuned: {from: {queue: x}, to: {queue: y}}
  gone: {from: {key: "a.#"}, to: {remote: hq, queue: in}}
"""
AFTER = """\
users:
  admin: {password: admin-secret, role: admin}
  watcher: {password: watcher-secret, role: monitor}
  app: {password: app-secret-2, read: []}
remotes:
  hq: crossdock://planned:remote-secret-2@127.0.0.1:1
queues:
  kept: {bind: {key: "a.#"}, max_length: 2}
  fresh: {ttl: 90s}
shovels:
  up: {from: {key: "a.#"}, to: {remote: hq, queue: in}}
  tuned: {from: {queue: x}, to: {queue: y}, retry: {first: 1s}, dedup: off}
"""
PLAN = """\
~ user app: password changes, grants: unset -> on
~ remote hq: url.password changes
- exchange old: stays until `crossdock prune`
~ queue kept: max_length: unset -> 2  [5 waiting]
- queue dropped: keeps its messages until `crossdock prune`  [5 waiting]
- stream history: keeps its messages until `crossdock prune`  [5 waiting]
- binding amq.topic -> dropped (a.#)
- binding old -> dropped
- binding amq.topic -> history (a.#)
! link up: the connection to its remote is made anew  [5 waiting]
~ link tuned: retry.first: 200ms -> 1s, dedup: on -> off
- link gone  [5 waiting]
- buffer gone.buffer: keeps its messages until `crossdock prune`  [5 waiting]
+ queue fresh: ttl: 90s
"""


@pytest.fixture
def site(make_site):
    site = make_site(HEAD + BEFORE, auth=("admin", "admin-secret"))
    amqp.publish(site, "a.b", numbered(5), "amq.topic")
    return site


def test_plan_shows_what_reload_then_does(site, tmp_path, monkeypatch):
    assert command(site, "plan").stdout == "a reload would change nothing\n"
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "next.yaml").write_text(HEAD + AFTER)
    of_copy = command(site, "plan", tmp_path / "next.yaml")
    site.rewrite(HEAD + AFTER)
    of_own = command(site, "plan")
    assert amqp.depth(site, "kept") == 5
    assert site.http("POST", "/v1/reload", auth=("watcher", "watcher-secret")).status == 403
    assert amqp.depth(site, "fresh") is None
    as_json = json.loads(command(site, "plan", "--json").stdout)
    done = command(site, "reload")
    for result in (of_copy, of_own, done):
        assert result.exit_code == 0
        assert sorted(result.stdout.splitlines()) == sorted(PLAN.splitlines())
        assert "queue 'kept' holds 5 messages, more than its `max_length` of 2, so the oldest" in result.stderr
    assert len(as_json["changes"]) == len(PLAN.splitlines())
    assert "-secret" not in json.dumps(as_json) + site.log()
    assert bodies_of(amqp.take(site, "kept", 2)) == [b"3", b"4"]
    assert command(site, "reload").stdout == "nothing has changed\n"


def test_what_left_the_file_keeps_its_messages_until_it_is_pruned(site):
    with amqp.channel(site) as channel:
        channel.queue_declare("a-clients", durable=True)
    reload(site, HEAD + AFTER)
    amqp.publish(site, "a.b", [b"later"], "amq.topic")
    waiting = {"dropped": 5, "gone.buffer": 5, "history": 5, "old": 0}
    assert leftovers(site) == waiting
    site.restart(hard=True)
    unasked = command(site, "prune")
    assert unasked.exit_code == 1
    assert "nothing was changed" in unasked.stderr
    assert "gone.buffer" in command(site, "prune", "--dry-run").stdout
    assert "'kept' is not among" in command(site, "prune", "kept", "--yes").stderr
    assert answering(site, "n").returncode == 1
    assert leftovers(site) == waiting

    shown = site.http("GET", "/v1/routes").json()["leftovers"]
    amqp.publish(site, "dropped", [b"sent by name"])
    outcome = site.http("POST", "/v1/prune", [each for each in shown if each["name"] == "dropped"]).json()
    assert outcome["deleted"] == []
    with amqp.channel(site) as channel:
        channel.basic_consume("dropped", lambda *_: None)
        assert "kept queue dropped: it has consumers" in answering(site, "y").stdout
    wait_until(lambda: amqp.depth(site, "dropped") == 6)
    assert leftovers(site) == {"dropped": 6}
    assert command(site, "prune", "-y").stdout.endswith("deleted 1 leftover with 6 messages\n")
    assert site.http("GET", "/v1/drops").json() == {"queue deleted": 11, "stream deleted": 5}
    assert "the user 'admin' pruned queue 'dropped' in vhost '/'; messages in it: 6" in site.log()
    with amqp.channel(site) as channel:
        channel.queue_declare("dropped", durable=True)
    site.restart(hard=True)
    assert command(site, "prune").stdout == "nothing has left the route file\n"
    assert amqp.depth(site, "a-clients") == 0


def test_a_queue_that_returns_to_the_file_has_its_messages_and_is_the_files_again(site):
    reload(site, HEAD + AFTER)
    reload(site, HEAD + BEFORE)
    assert leftovers(site) == {"fresh": 0}
    amqp.publish(site, "", [b"5"], "old")
    with amqp.channel(site) as channel, pytest.raises(pika.exceptions.ChannelClosedByBroker, match="route file"):
        channel.queue_delete("dropped")
    assert bodies_of(amqp.take(site, "dropped", 6)) == numbered(6)


def answering(site, answer):
    """`crossdock prune` on a terminal."""
    ours, theirs = pty.openpty()
    try:
        os.write(ours, f"{answer}\n".encode())
        words = [sys.executable, "-m", "gateway", "prune", "--routes", site.file, "--user", ":".join(site.auth)]
        return subprocess.run(words, stdin=theirs, capture_output=True, text=True, cwd=PROJECT)
    finally:
        os.close(ours)
        os.close(theirs)
