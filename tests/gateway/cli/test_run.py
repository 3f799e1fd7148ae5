"""Starting and stopping a site."""

import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import amqp
from tests.support.build import PROJECT
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until


def refusal(site):
    site.spawn()
    assert site.wait_for_exit() == 1
    return site.log()


@pytest.mark.parametrize("protocol", ["amqp", "http"])
def test_a_busy_port_is_named_and_no_store_is_made(make_site, protocol):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        site = make_site(f"listen: {{{protocol}: {port}}}", start=False)
        assert f"error: cannot listen for {protocol} on 127.0.0.1:{port}: the port is already in use" in refusal(site)
    assert not (site.folder / "data").exists()


def test_a_wrong_route_file_names_its_line(make_site):
    site = make_site("queues:\n  q: {max_lenght: 5}", start=False)
    assert re.search(r"routes.yaml:2:7: .*max_lenght.*did you mean `max_length`", refusal(site))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_busy_site_cleanly_and_keeps_its_messages(make_site, make_line, number):
    silent = make_line(1)
    silent.stall(new=True)
    site = make_site(
        f"""
        site: edge
        remotes: {{hq: "crossdock://127.0.0.1:{silent.port}"}}
        shovels: {{move: {{from: {{queue: q}}, to: {{remote: hq, queue: q}}}}}}
        """,
        forked=False,
    )
    amqp.publish(site, "q", [b"kept"])
    with MqttClient(site.port("mqtt")), socket.create_connection(("127.0.0.1", site.port("http"))) as unfinished:
        unfinished.sendall(b"POST /v1/queues/q HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10\r\n\r\nabc")
        wait_until(lambda: silent.connections)
        site.signal(number)
        assert site.wait_for_exit(20) == 0
    assert site.start().links()["move"]["backlog"] == 1


def test_the_probes_need_no_login_and_the_links_do(make_site):
    site = make_site("users: {app: {password: a}, ops: {password: o, role: monitor}}")
    assert [site.http("GET", path).status for path in ("/healthz", "/readyz", "/v1/links")] == [200, 200, 401]
    assert site.http("GET", "/v1/links", auth=("app", "a")).status == 403
    assert site.http("GET", "/v1/links", auth=("ops", "o")).json() == []


def test_the_shipped_route_file_does_what_its_comments_say(make_site):
    text = (PROJECT / "routes.yaml").read_text()
    site = make_site(re.sub(r"(?m)^(  (\w+)): \d{4,5}\b", lambda m: f"{m[1]}: ${{{m[2].upper()}_PORT}}", text))
    publish, subscribe = (shlex.split(line) for line in re.findall(r"(?m)^#   crossdock (.*)$", text))

    def run(*arguments):
        command = [sys.executable, "-m", "gateway", *arguments, "--url", f"http://127.0.0.1:{site.port('http')}"]
        return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=60, check=True).stdout

    run(*publish)
    assert '{"celsius": 97}' in run(*subscribe, "--count", "1")
    assert amqp.depth(site, "readings") == 1
    assert "warning" not in site.log()
