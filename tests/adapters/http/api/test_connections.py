"""Clients that are slow, silent or broken, and the end of the site."""

import select
import socket
import time

import pytest
from fastapi import FastAPI

from adapters.http.api.routes import Dispatcher, client_routes
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.server.server import UNREAD_SECONDS, HttpServer
from tests.adapters.http.api.clients import (
    NDJSON,
    Events,
    assert_error,
    bodies,
    connect,
    drain,
    head,
    ndjson,
    publish,
    pull,
    read_answer,
    read_to_end,
)
from tests.support import faults
from tests.support.wait import wait_until


@pytest.mark.slow
def test_unfinished_requests_are_dropped_while_waiting_ones_live_on(web, queue):
    path = f"/v1/queues/{queue}"
    with Events(web, f"/v1/topics/{queue}") as events, connect(web, head(f"{path}/pull?wait=60")) as poll:
        silent, blank = connect(web), connect(web, b"\r\n")
        in_head = connect(web, head(path)[:-2] + b"X-Slow: ")
        in_body = connect(web, head(path, "Content-Length: 10") + b"half")
        in_slow_body = connect(web, head(path, "Content-Length: 100000"))
        refused = connect(web, head("/v1/queues/nope", "Content-Length: 100000"))
        assert read_answer(refused)[0] == 404
        trickling = {blank: b"\r\n", in_head: b"x", in_slow_body: b"x", refused: b"x"}
        deadline = time.monotonic() + 40
        while trickling:
            assert time.monotonic() < deadline
            for sock in select.select(list(trickling), [], [], 0.3)[0]:
                del trickling[sock]
            for sock, data in trickling.items():
                sock.send(data)
        for sock in (in_head, in_body, in_slow_body):
            with sock:
                status, answer = read_answer(sock)
                assert (status, answer["code"], sock.recv(1)) == (408, "timeout", b"")
        assert read_to_end(silent) == read_to_end(refused) == b""
        blank.close()
        assert [events.response.readline() for _ in range(3)] == [b"retry: 1000\n", b"\n", b": keep-alive\n"]
        publish(web, path, b"at last")
        assert bodies(read_answer(poll)[1]["messages"]) == ["at last"]


BROKEN = {
    "not HTTP": (b"AMQP\x00\x00\x09\x01", 400),
    "two lengths": (head("/v1/topics/a", "Content-Length: 1", "Transfer-Encoding: chunked"), 400),
    "bad chunk": (head("/v1/topics/a", "Transfer-Encoding: chunked") + b"zz\r\n", 400),
    "tunnel": (head("localhost:1", method="CONNECT"), 400),
    "large head": (head("/v1/topics/a", "X-A: " + "x" * 66_000), 431),
    "endless header": (head("/v1/topics/a")[:-2] + b"X-A: " + b"x" * 1_000_000, 431),
    "endless URL": (b"GET /" + b"x" * 1_000_000, 431),
    "endless trailer": (head("/v1/topics/a", "Transfer-Encoding: chunked") + b"0\r\nA: " + b"x" * 1_000_000, 431),
}


@pytest.mark.parametrize(("data", "status"), BROKEN.values(), ids=BROKEN)
def test_broken_http_gets_json_and_the_close(web, data, status):
    with connect(web, data) as sock:
        found, answer = read_answer(sock)
        assert (found, sorted(answer), sock.recv(1)) == (status, ["code", "error"], b"")


@pytest.mark.parametrize("together", [True, False])
def test_an_offer_of_http2_does_not_cost_the_body(web, queue, together):
    offer = head(f"/v1/queues/{queue}", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "Content-Length: 5")
    with connect(web, offer + b"hello" * together) as sock:
        if not together:
            web.http("GET", "/healthz")
            sock.sendall(b"hello")
        assert read_answer(sock)[0] == 202
    assert bodies(drain(web, queue)) == ["hello"]


def test_pipelined_requests_are_served_in_order(web, queue):
    requests = [head(f"/v1/queues/{queue}", "Content-Length: 2") + b"%02d" % number for number in range(30)]
    last = head("/healthz", "Connection: close", method="GET")
    assert read_to_end(connect(web, b"".join(requests) + last)).count(b"HTTP/1.1 202") == 30
    assert bodies(drain(web, queue)) == [f"{number:02}" for number in range(30)]


def test_a_reader_that_never_reads_is_dropped(in_process):
    logins = HttpLogins(in_process.broker, "/", is_prefix=lambda _: False, is_open=lambda: True)
    routes = client_routes(in_process.call(RequestLimits, in_process.connections), logins)
    in_process.serve_http(HttpServer(Dispatcher(FastAPI(), routes)))

    def is_dropped():
        in_process.skip(UNREAD_SECONDS / 4)
        return not publish(in_process, "/v1/topics/a")["routed"]

    with Events(in_process, "/v1/topics/a", small_buffer=True):
        assert publish(in_process, "/v1/topics/a", b"x" * (12 << 20))["routed"]
        wait_until(is_dropped)


def test_a_stop_ends_every_request_and_loses_nothing(make_site):
    site = make_site("queues: {q: {}, empty: {}}", ["http"])
    publish(site, "/v1/queues/q", ndjson(1, 2, 3), NDJSON)
    assert site.http("POST", "/v1/queues/q/ack", {"lease": pull(site, "q")["lease"]}).status == 200
    leased = pull(site, "q", "lease=1h")["lease"]
    with (
        connect(site, head("/v1/queues/empty/pull?wait=60")) as poll,
        connect(site, head("/v1/queues/q", "Content-Length: 10") + b"half"),
        connect(site, b"POST /"),
        Events(site, "/v1/topics/large", small_buffer=True),
        connect(site, head("/v1/topics/a", method="GET")) as events,
    ):
        assert events.recv(1, socket.MSG_PEEK)
        publish(site, "/v1/topics/large", b"x" * (12 << 20))
        site.stop()
        assert read_to_end(events).endswith(b"\r\n0\r\n\r\n")
        assert read_answer(poll) == (503, {"error": "the site is shutting down", "code": "stopping"})
    assert "ERROR" not in site.log()
    site.start()
    assert site.http("POST", "/v1/queues/q/ack", {"lease": leased}).status == 410
    publish(site, "/v1/queues/q", b"4")
    site.restart(hard=True)
    assert bodies(drain(site, "q")) == ["2", "3", "4"]


def test_a_failed_commit_is_never_a_202(make_site):
    site = make_site("queues: {q: {}}", ["http"], launcher=faults.LAUNCHER)
    faults.Faults(site).fail_commit(b"doomed")
    assert_error(site.http("POST", "/v1/queues/q", b"doomed"), 503, "stopping", "send it again")
    assert site.wait_for_exit() == 1
