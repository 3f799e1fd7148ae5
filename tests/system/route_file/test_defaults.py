"""`crossdock run` with no argument, and a route file that names no listener."""

import contextlib
import socket
import sys

import pytest

from tests.support.build import search_path
from tests.support.mqtt import MqttClient
from tests.support.process import Process
from tests.support.wait import wait_until
from tests.support.web import request


def answer_to(port, greeting):
    with socket.create_connection(("127.0.0.1", port), 30) as connection, connection.makefile("rb") as answer:
        connection.sendall(greeting)
        return answer.read(4)


def test_run_reads_routes_yaml_and_listens_on_the_usual_ports(tmp_path):
    (tmp_path / "routes.yaml").write_text("queues: {q: {bind: {topic: t}}}")
    log = tmp_path / "site.log"
    with contextlib.ExitStack() as cleanup:
        site = Process([sys.executable, "-m", "gateway", "run"], log, {"PYTHONPATH": search_path(False)})
        cleanup.callback(site.kill)
        wait_until(lambda: site.exit_code() is not None or "is ready" in log.read_text(), 60, show=log.read_text)
        if "already in use" in log.read_text():
            pytest.skip("another program has one of the usual ports")
        # Only now is it certain that the ports are this site's.
        assert site.exit_code() is None, log.read_text()
        assert answer_to(5672, b"AMQP\0\0\x09\x01") == b"\x01\0\0\0"  # a method on channel 0
        assert answer_to(61613, b"CONNECT\naccept-version:1.2\n\n\0") == b"CONN"
        assert answer_to(4222, b"") == b"INFO"
        with MqttClient(1883) as client:
            client.publish("t", b"x")
        assert request(15672, "POST", "/v1/queues/q/pull").json()["messages"][0]["body"] == "x"
        assert site.stop(20) == 0
