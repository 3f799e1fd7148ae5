"""`crossdock pub` and `crossdock sub`, as processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
from typer.testing import CliRunner

from gateway.cli.commands import make_app
from tests.adapters.http.api.clients import NDJSON, bodies, drain, ndjson, new_name, publish
from tests.support.build import PROJECT
from tests.support.wait import wait_until

pytestmark = pytest.mark.usefixtures("nothing_names_a_site")


def url_of(site):
    return f"http://127.0.0.1:{site.port('http')}"


def press_ctrl_c(process):
    """Once it waits: Python handles a signal that comes just before a blocking read only when that read returns."""
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
    process.send_signal(signal.SIGINT)


@pytest.fixture
def run(web):
    """In this process, which is quicker, for what needs no signal and no pipe."""
    handler, own_url = signal.getsignal(signal.SIGTERM), url_of(web)

    def invoke(*arguments, url=own_url, **env):
        return CliRunner().invoke(make_app(), list(arguments), env={"CROSSDOCK_URL": url} | env, catch_exceptions=False)

    yield invoke
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def start(web):
    env = os.environ | {"PYTHONPATH": str(PROJECT), "CROSSDOCK_URL": url_of(web)}
    # A test run in the background of a shell ignores SIGINT, and so would its children.
    launch = "import signal; signal.signal(2, signal.default_int_handler); import gateway.__main__"
    with contextlib.ExitStack() as cleanup:

        def spawn(*arguments):
            process = subprocess.Popen(
                [sys.executable, "-c", launch, *arguments], stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield spawn


def test_sub_prints_what_pub_sends_until_ctrl_c(start, run):
    top = new_name()
    sub = start("sub", f"{top}/#")
    assert b"listening" in sub.stderr.readline()
    assert run("pub", f"{top}/a b", "grüße\n\x1b[2J", "--id", "m1").stdout == "published m1\n"
    assert sub.stdout.readline().decode() == f"{top}/a b grüße\\n\\x1b[2J\n"
    press_ctrl_c(sub)
    assert (*sub.communicate(timeout=30), sub.returncode) == (b"", b"", 0)


def test_every_option_reaches_the_message(run, channel, queue):
    channel.queue_bind(queue, "amq.direct", queue)
    options = "--id m -H Trace=a=b -H Ü:ß --content-type text/x --reply-topic r/1 --correlation-id c --expiration 1m30s"
    sent = run("pub", "-e", "amq.direct", "-k", queue, "hi", *options.split(), "--priority", "2", "--json")
    assert json.loads(sent.stdout) == {"id": "m", "routed": True}
    assert json.loads(run("sub", "-q", queue, "-n", "1", "--json").stdout) == {
        "exchange": "amq.direct",
        "key": queue,
        "id": "m",
        "content_type": "text/x",
        "headers": {"Trace": "a=b", "Ü": "ß"},
        "reply_to": "amq.topic.reply-to.r.1",
        "correlation_id": "c",
        "expiration": 90000,
        "priority": 2,
        "redelivered": False,
        "deliveries": 1,
        "body": "hi",
    }


def test_a_count_takes_no_more_from_a_queue_than_it_shows(run, web, queue):
    assert run("pub", "-q", queue, "a", "b", "-n", "600", "--id", "m").stdout == "published 1200 messages\n"
    assert run("sub", "-q", queue, "-n", "150").stdout == f"{queue} a\n" * 150
    assert [(m["id"], m["deliveries"]) for m in drain(web, queue)] == [(f"m:{n}", 1) for n in range(151, 1201)]


def test_a_file_and_standard_input_keep_their_bytes(run, start, queue):
    data = bytes(range(256)) * 5000
    Path("data").write_bytes(data)
    assert run("pub", "-q", queue, "-f", "data").exit_code == 0
    start("pub", "-q", queue).communicate(b"\xff\n\r\n", timeout=30)
    assert run("sub", "-q", queue, "-n", "2", "--raw").stdout_bytes == data + b"\xff\n\r\n"


def test_lines_go_out_as_they_come_until_ctrl_c(start, web, queue):
    pub = start("pub", "-q", queue, "--lines", "--json")
    pub.stdin.write(b"one\r\n\ntwo\nunfinis")
    pub.stdin.flush()
    assert all(json.loads(pub.stdout.readline())["routed"] for _ in range(2))
    press_ctrl_c(pub)
    assert (pub.wait(30), pub.stderr.read()) == (130, b"interrupted after 2 confirmed\n")
    assert bodies(drain(web, queue)) == ["one", "two"]


def test_what_cannot_be_written_stays_in_the_queue(start, web, queue):
    sub = start("sub", "-q", queue)
    assert b"taking messages" in sub.stderr.readline()
    sub.stdout.close()
    publish(web, f"/v1/queues/{queue}", ndjson(1, 2), NDJSON)
    assert (sub.wait(30), sub.stderr.read()) == (0, b"")
    assert bodies(drain(web, queue)) == ["1", "2"]


def test_retained_unwanted_and_timed_out(run, queue):
    topic = new_name()
    assert "no queue or subscriber wanted it" in run("pub", topic, "x").stdout
    run("pub", topic, "kept", "--retain")
    assert run("sub", topic, "-n", "1").stdout == f"{topic} kept\n"
    assert run("sub", "-e", "amq.fanout", "--timeout", "100ms").exit_code == 0
    unmet = run("sub", "-q", queue, "-n", "1", "--timeout", "100ms")
    assert (unmet.exit_code, unmet.stderr.splitlines()[-1]) == (1, "error: only 0 of 1 messages came in time")


def test_a_full_queue_says_how_far_it_got(run, make_queue):
    result = run("pub", "-q", make_queue(max_length=2, overflow="reject-publish"), "x", "-n", "5")
    assert result.exit_code == 1
    assert result.stderr.endswith("is full (2 confirmed before that)\n")


def test_the_route_file_finds_the_site_without_its_other_secrets(run, closed, monkeypatch):
    monkeypatch.chdir(closed.folder)
    ports = {name: value for name, value in closed.env.items() if name.endswith("_PORT")}
    assert "HTTP_PORT" in run("pub", "a", "x", url=None).stderr
    assert "--user" in run("pub", "a", "x", url=None, **ports).stderr
    assert run("pub", "-q", "jobs", "1", "-u", "bob", url=None, **ports).exit_code == 0
    assert run("pub", "-q", "jobs", "2", "-u", "root", url=None, CROSSDOCK_PASSWORD="roots", **ports).exit_code == 0
    with_login = url_of(closed).replace("//", "//ann:p%C3%A4%3Ass@")
    taken = run("sub", "-q", "jobs", "-n", "2", url=with_login)
    assert (taken.stdout, "ann" in taken.stderr) == ("jobs 1\njobs 2\n", False)
    assert "no queue 'jobs' in vhost 'lab'" in run("sub", "-q", "jobs", "--vhost", "lab", url=with_login).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("pub", "name a topic"),
        ("pub a/+ x", "wildcard"),
        ("pub -q nope x", "no queue 'nope'"),
        ("pub a -f missing", "missing: No such file"),
        ("pub a x -H nameless", "NAME=VALUE"),
        ("pub a x --expiration 5", "duration"),
        ("pub a x -k b", "--exchange"),
        ("pub a x --url amqp://localhost", "http://HOST:PORT"),
        ("pub a x --routes missing.yaml", "missing.yaml"),
        ("sub a -q b", "name one"),
        ("sub -e nope", "no exchange 'nope'"),
    ],
)
def test_a_mistake_is_explained(run, arguments, words):
    result = run(*arguments.split())
    assert result.exit_code in (1, 2)
    assert words in result.stderr


def test_a_site_that_is_not_there_is_explained(run, web):
    assert "no routes.yaml here" in run("sub", url=None).stderr
    assert "`http` listener?" in run("sub", url=f"127.0.0.1:{web.port('amqp')}").stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "is `crossdock run` running?" in run("pub", "a", "x", url=f"127.0.0.1:{unused.getsockname()[1]}").stderr


def test_sub_fails_when_the_line_is_lost(start, web, make_line):
    line = make_line(web.port("http"))
    sub = start("sub", new_name(), "--url", f"127.0.0.1:{line.port}")
    assert b"listening" in sub.stderr.readline()
    line.cut()
    assert sub.wait(30) == 1
    assert sub.stderr.read().startswith(b"error: ")


def test_sub_replays_a_stream(web, run, make_queue):
    name = make_queue(queue_type="stream")
    publish(web, f"/v1/streams/{name}", ndjson(1, 2, 3), NDJSON)
    assert run("sub", "--stream", name, "--start", "10m", "-n", "3", "--raw").stdout == "123"
    assert json.loads(run("sub", "--stream", name, "--start", "2", "-n", "1", "--json").stdout)["sequence"] == 2
    for arguments, words in (
        (("--stream", name, "-n", "1", "--timeout", "100ms"), "only 0 of 1"),
        (("--stream", name, "--start", "soon"), "'soon' is not first"),
        (("--stream", "none"), "no stream 'none'"),
        (("--start", "first"), "needs"),
    ):
        result = run("sub", *arguments)
        assert result.exit_code
        assert words in result.stderr


def test_sub_follows_a_stream_across_a_crash(make_site, start):
    site = make_site("streams: {log: {}}", ("http",))
    sub = start("sub", "--stream", "log", "-n", "2", "--url", url_of(site))
    assert b"reading stream log" in sub.stderr.readline()
    publish(site, "/v1/streams/log", "1")
    assert sub.stdout.readline() == b"log 1\n"
    site.restart(hard=True)
    publish(site, "/v1/streams/log", "2")
    output, errors = sub.communicate(timeout=30)
    assert (output, sub.returncode) == (b"log 2\n", 0)
    assert b"trying again" in errors
