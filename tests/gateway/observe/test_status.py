"""`crossdock status`, `pause` and `resume`, and how such commands find their site."""

import json
import os
import pty
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of
from tests.gateway.observe.support import leave_a_reader_behind, named, problems_of, started, status_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

SECRET = "pass-" + "7c1e"
USERS = f"""
users:
  boss: {{password: {SECRET}, role: admin}}
  eye: {{password: {SECRET}, role: monitor}}
  edge: {{password: {SECRET}}}
"""
BOSS = ("boss", SECRET)
LOCAL = "queues: {in: }\nshovels:\n  move: {from: {queue: out}, to: {queue: in}}\n"


@pytest.fixture(scope="module")
def hub(make_module_site):
    return make_module_site("site: hub\nqueues: {in: , down: }\nexchanges: {news: topic}" + USERS, auth=BOSS)


@pytest.fixture(scope="module")
def edge(make_module_site, hub, closed_port):
    routes = f"""
site: edge
exchanges: {{news: topic}}
queues:
  jobs: {{max_length: 1, dead_letter: {{exchange: "", key: failed}}}}
  failed:
  fetched:
remotes:
  hq: crossdock://edge:{SECRET}@127.0.0.1:{hub.port("http")}
  old: amqp://someone:{SECRET}@127.0.0.1:{closed_port}
  hook: http://127.0.0.1:{closed_port}/{SECRET}
shovels:
  up: {{from: {{topic: "sensors/#"}}, to: {{remote: hq, queue: in}}}}
  fetch: {{from: {{remote: hq, queue: down}}, to: {{queue: fetched}}}}
  legacy: {{from: {{queue: orders}}, to: {{remote: old, queue: orders}}, {QUICK_RETRY}}}
  call: {{from: {{queue: calls}}, to: {{remote: hook, path: /{SECRET}}}, paused: true}}
  nowhere: {{from: {{queue: lost}}, to: {{exchange: amq.direct}}}}
federation:
  news: {{remote: hq, exchange: news, direction: both}}
"""
    site = make_module_site(routes + USERS, auth=BOSS)
    amqp.publish(site, "orders", numbered(3))
    amqp.publish(site, "lost", numbered(2))
    amqp.publish(site, "jobs", numbered(5))
    for name in ("up", "fetch", "news"):
        link_of(site, name, state="running")
    link_of(site, "legacy", state="retrying")
    link_of(site, "nowhere", in_parking=2)
    return site


def test_the_problems_come_first_and_the_worst_of_them_on_top(crossdock, edge):
    result = crossdock("status", at=edge)
    first, error, *rest = result.stdout.splitlines()
    assert result.exit_code == 1
    assert first.startswith("site edge is UNHEALTHY: 1 error, 3 warnings")
    assert re.search(r"ERROR +link legacy has been down for .*refused.*; 3 messages waiting, the oldest for ", error)
    for line in (
        r"  warning  link call is paused",
        r"  warning  link nowhere has parked 2 messages",
        r"  warning  queue failed holds 4 dead letters",
        r"LINK +WAY +STATE +RATE +BACKLOG +AGE +PARKED +DROPPED +NEXT TRY +ERROR\nlegacy +to old +retrying +0/s +3 ",
        r"news +with hq +running",
        r"clients .*publishers are not blocked",
        r"memory +[\d.]+ MiB of 512.0 MiB",
        r"disk +[\d.]+ .iB free",
        r"store +sqlite, not replicated",
    ):
        assert re.search(f"(?m)^{line}", "\n".join(rest)), line


def test_each_link_says_what_is_at_its_ends_and_no_secret(crossdock, edge, hub):
    result = crossdock("status", "--json", at=edge)
    links = named(json.loads(result.stdout)["links"])
    assert result.exit_code == 1 and SECRET not in result.stdout
    assert links["up"]["from"] == {
        "remote": None,
        "kind": "local",
        "kind_label": "local",
        "address": None,
        "site": "edge",
        "text": "topics sensors/#",
    }
    address = f"127.0.0.1:{hub.port('http')}"
    assert links["up"]["to"] == {
        "remote": "hq",
        "kind": "crossdock",
        "kind_label": "site",
        "address": address,
        "site": "hub",
        "text": "queue in",
    }
    assert {name: (link["kind"], link["direction"], link["to"]["kind"]) for name, link in links.items()} == {
        "up": ("shovel", "push", "crossdock"),
        "fetch": ("shovel", "pull", "local"),
        "legacy": ("shovel", "push", "amqp"),
        "call": ("shovel", "push", "http"),
        "nowhere": ("shovel", "local", "local"),
        "news": ("federation", "both", "crossdock"),
    }
    status_of(edge, lambda seen: named(seen["links"])["legacy"]["next_try_seconds"])


def test_both_sites_show_the_rate_and_the_hub_misses_a_site_that_left(crossdock, edge, hub):
    amqp.publish(edge, "sensors.a", numbered(55), "amq.topic")
    amqp.publish(hub, "down", numbered(22))
    status_of(edge, lambda seen: 5 <= named(seen["links"])["up"]["rate"] <= 5.5)
    status_of(hub, lambda seen: 5 <= seen["sites"][0]["rate_from"] <= 5.5 and 2 <= seen["sites"][0]["rate_to"] <= 2.2)
    edge.stop()
    try:
        status_of(hub, lambda seen: ("warning", "site", "edge") in problems_of(seen))
        assert (crossdock("status", at=hub).exit_code, crossdock("status", "--strict", at=hub).exit_code) == (0, 1)
    finally:
        edge.start()
        link_of(edge, "legacy", state="retrying")
        for name in ("up", "fetch", "news"):
            link_of(edge, name, state="running")


def test_a_monitor_may_look_and_only_an_admin_may_act(crossdock, edge):
    assert crossdock("status", "--user", "eye", at=edge).exit_code == 1
    for command in (["pause", "up"], ["resume", "call"], ["backup", "b.db"]):
        result = crossdock(*command, "--user", "eye", at=edge)
        assert (result.exit_code, "needs the role `admin`" in result.stderr) == (1, True)
    assert os.listdir() == []
    assert edge.http("GET", "/metrics", auth=("edge", SECRET)).status == 403
    refused = crossdock("status", "--user", "edge", at=edge)
    assert (refused.exit_code, refused.stdout) == (4, "")
    assert "give --user" in crossdock("status", "--url", f"127.0.0.1:{edge.port('http')}").stderr
    assert "no link 'legacey'; did you mean `legacy`?" in crossdock("pause", "legacey", at=edge).stderr


def test_a_site_that_is_not_there_has_its_own_exit_code(crossdock, closed_port):
    for command in (["status"], ["pause", "up"], ["backup", "b.db"]):
        result = crossdock(*command, "--url", f"127.0.0.1:{closed_port}")
        assert (result.exit_code, "cannot reach a site" in result.stderr) == (3, True)
    assert crossdock("status").exit_code == 4


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_the_status_of_another_version_ends_in_one_line(crossdock, flags):
    class OtherVersion(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"site": "old", "healthy": true, "problems": []}')

    with HTTPServer(("127.0.0.1", 0), OtherVersion) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = crossdock("status", *flags, "--url", f"127.0.0.1:{server.server_port}")
    assert (result.exit_code, result.stdout) == (4, "")
    assert result.stderr == "error: the site's status has no 'acknowledged'; use the site's own version of crossdock\n"


def test_a_pause_outlasts_a_crash_and_watch_outlasts_it_too(crossdock, make_site):
    site = make_site(LOCAL)
    assert crossdock("pause", "move", at=site).stdout == "link move is paused, with 0 messages waiting\n"
    amqp.publish(site, "out", numbered(3))
    arguments = ("status", "--watch", "--json", "--interval", "100ms", "--routes", site.file)
    with started(*arguments, stdout=subprocess.PIPE) as watch:
        frames = map(json.loads, watch.stdout)
        assert next(frames)["links"][0]["state"] == "paused"
        site.kill()
        next(frame for frame in frames if "error" in frame)
        site.start()
        link = next(frame for frame in frames if "error" not in frame)["links"][0]
        assert (link["state"], link["backlog"], link["moved"]) == ("paused", 3, 0)
        watch.send_signal(signal.SIGINT)
        watch.stdout.read()
        assert watch.wait(30) == 0
    resumed = json.loads(crossdock("resume", "move", "--json", at=site).stdout)
    assert resumed["state"] != "paused" and resumed["stored"]
    assert bodies_of(amqp.take(site, "in", 3)) == numbered(3)
    assert "link move was paused" in site.log()


def test_watch_redraws_a_terminal_and_keeps_the_problems_in_view(edge, monkeypatch):
    monkeypatch.setenv("LINES", "12")
    screen, terminal = pty.openpty()
    with started("status", "--watch", "--interval", "100ms", "--routes", edge.file, stdout=terminal):
        os.close(terminal)
        shown = b""
        while shown.count(b"\x1b[H") < 2:
            shown += os.read(screen, 4096)
    os.close(screen)
    frame = shown.split(b"\x1b[H")[1].decode()
    assert "\x1b[31msite edge is UNHEALTHY" in frame and "more does not fit" in frame
    assert frame.count("\n") < 12


def test_the_site_is_found_and_says_so_when_its_file_is_broken(crossdock, make_site, closed_port, tmp_path):
    site = make_site(USERS, auth=BOSS)
    sound = site.file.read_text()
    site.file.write_text(sound.replace(f"http: {site.port('http')}", f"http: {closed_port}"))
    assert crossdock("status", at=site).exit_code == 0, "a port that is not yet applied led the command astray"

    site.file.write_text("queues: [a\n" + sound.replace("listen:", "listen"))
    site.signal(signal.SIGHUP)
    assert problems_of(status_of(site, lambda seen: seen["problems"])) == [("error", "routes", "routes.yaml")]
    result = crossdock("status", at=site)
    assert result.exit_code == 1
    assert re.search(r"ERROR +the route file was refused.*routes.yaml:\d+:\d+: ", result.stdout)

    # Another user, or another container, has only the file to go by.
    copy = tmp_path / "routes.yaml"
    for mistake in ("queues: [a\n", "queuez: {}\n", "shovels:\n\tup: {}\n"):
        copy.write_text(mistake + sound)
        assert "UNHEALTHY" in crossdock("status").stdout, mistake
    copy.write_text(sound.replace("listen:", "listen: ["))
    result = crossdock("status")
    assert (result.exit_code, "cannot find the site from its route file" in result.stderr) == (4, True)

    site.kill()
    assert "cannot find the site" in crossdock("status", at=site).stderr, "the note of a dead site was believed"


def test_blocked_publishers_streams_and_drops_show_and_names_stay_text(crossdock, make_site):
    site, odd = make_site("queues: {short: {max_length: 1}}", ("amqp", "nats", "http")), "dead\x1b[2J\u2028ERROR"
    amqp.publish(site, "short", numbered(3))
    leave_a_reader_behind(site)
    with amqp.channel(site) as channel:
        channel.queue_declare(odd)
        arguments = {"x-max-length": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": odd}
        channel.queue_declare("jobs", arguments=arguments)
    amqp.publish(site, "jobs", numbered(2))
    site.rewrite("queues: {short: {max_length: 1}}\nlimits: {disk_free: 900000GiB}")
    site.signal(signal.SIGHUP)
    wait_until(lambda: "publishers are blocked" in site.log())
    result = crossdock("status", at=site)
    assert result.exit_code == 1
    assert re.search(r"ERROR +publishers and links are blocked: low on disk; .* is free", result.stdout)
    assert r"queue dead\x1b[2J\u2028ERROR holds 1 dead letter;" in result.stdout
    assert re.search(r"(?m)^log +10 .*slow \(jetstream\) +7 +3 +0$", result.stdout)
    assert "drops    2 maxlen since the start" in result.stdout
