"""What only a webhook does. tests/adapters/link/test_delivery.py has what it shares with the brokers."""

import itertools
import os
import ssl
import subprocess
import threading
import time
from collections import Counter
from email.utils import formatdate

import pytest

from adapters.http.remote.destination import StatusPolicy
from adapters.link.contract import PoisonSuspected
from adapters.link.specs import RemoteUrl
from tests.adapters.link.listeners import delivery
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

RETRY = "retry: {first: 10ms, max: 50ms, attempts: 3}"


def routes(url, to="", remote="", shovel="", source="queue: out"):
    return f"""
        remotes:
          hook: {{url: {url}, {remote}}}
        shovels:
          move: {{from: {{{source}}}, to: {{remote: hook, {to}}}, {RETRY}, {shovel}}}
        """


def url_of(server, rest="", scheme="http"):
    port = server.port() if callable(server.port) else server.port
    return f'"{scheme}://127.0.0.1:{port}{rest}"'


def in_turn(*answers, then=200):
    remaining = itertools.chain(answers, itertools.repeat(then))
    return lambda call: next(remaining)


def reasons(site, count, link="move"):
    return [(m.body, m.headers["x-parked-reason"]) for m in amqp.take(site, f"{link}.parked", count)]


def test_a_message_leaves_only_on_the_200_and_a_paused_link_asks_nothing(make_site, make_webhook):
    webhook = make_webhook(in_turn(503, then=(302, {"Location": "/elsewhere"})))
    witness = make_webhook(in_turn(then=503))
    site = make_site(
        f"""
        remotes: {{hook: {url_of(webhook)}, witness: {url_of(witness)}}}
        shovels:
          move: {{from: {{queue: out}}, to: {{remote: hook}}, {RETRY}}}
          witness: {{from: {{queue: witness}}, to: {{remote: witness}}, {RETRY}}}
        """
    )
    amqp.publish(site, "out", [b"first", b"second"])
    wait_until(lambda: len(webhook.calls) >= 3)
    link_of(site, state="retrying", backlog=2, moved=0, error=saying("HTTP 302 Found; redirects are not followed"))

    # The pause comes while a request is held, so that none can be on its way unseen.
    is_held, is_paused, refuse = threading.Event(), threading.Event(), webhook.answer

    def hold(call):
        is_held.set()
        is_paused.wait(30)
        return refuse(call)

    webhook.answer = hold
    assert is_held.wait(30)
    assert site.http("POST", "/v1/links/move/pause").json()["state"] == "paused"
    webhook.answer, refused = in_turn(), len(webhook.calls)
    is_paused.set()
    amqp.publish(site, "witness", [b"refused"])
    wait_until(lambda: len(witness.calls) >= 10)  # a link that is not paused has tried this often since
    link_of(site, state="paused", backlog=2)
    assert len(webhook.calls) == refused

    assert site.http("POST", "/v1/links/move/resume").status == 200
    link_of(site, state="running", backlog=0, moved=2, parked=0)
    assert webhook.bodies() == [b"first"] * (refused + 1) + [b"second"]
    keys = [call.header("Idempotency-Key") for call in webhook.calls]
    assert len(set(keys[:-1])) == 1 and keys[0] and keys[-1] != keys[0]
    assert webhook.gets == []


def test_a_stop_waits_for_the_request_under_way_and_starts_no_other(make_site, make_webhook):
    webhook = make_webhook(lambda call: time.sleep(0.1) or 200)
    site = make_site(routes(url_of(webhook)))
    amqp.publish(site, "out", numbered(40))
    wait_until(lambda: webhook.calls)
    site.stop()
    webhook.answer = in_turn()
    site.start()
    link_of(site, moved=40, backlog=0)
    assert webhook.bodies() == numbered(40)


def test_a_fault_of_the_way_is_retried_in_order(make_site, make_webhook):
    """A body names the status that it gets, up to the sixth try."""
    tries = Counter()

    def answer(call):
        tries[call.body] += 1
        return 200 if tries[call.body] == 6 else (int(call.body), {"Retry-After": 0} if call.body == b"413" else {})

    taken = [200, 201, 202, 204]
    down = [300, 301, 304, 307, 308, *range(401, 412), 413, 417, 421, 423, 424, 425, 426, 428, 429, 499]
    down += [501, 502, 503, 504, 507, 511, 599]
    webhook = make_webhook(answer)
    site = make_site(routes(url_of(webhook), to="path: /fixed").replace("max: 50ms", "max: 10ms"))
    amqp.publish(site, "out", [b"%d" % status for status in down + taken])
    link_of(site, backlog=0, moved=lambda moved: moved >= len(taken), state="running")
    assert [int(body) for body in webhook.bodies()] == [status for status in down for _ in range(6)] + taken
    link_of(site, parked=0)


def test_a_message_that_alone_is_refused_is_parked(make_site, make_webhook):
    refused = [400, 412, 413, 414, 415, 422, 431, 451, 500]
    webhook = make_webhook(lambda call: int(call.body))
    site = make_site(routes(url_of(webhook)))
    amqp.publish(site, "out", [b"%d" % status for bad in refused for status in (bad, 200)])
    link_of(site, moved=len(refused), parked=len(refused), backlog=0, state="running")
    assert webhook.bodies().count(b"422") <= 2 < webhook.bodies().count(b"500")
    parked = dict(reasons(site, len(refused)))
    assert "HTTP 422 Unprocessable" in parked[b"422"] and parked[b"500"].endswith("HTTP 500 Internal Server Error")


def test_large_messages_that_are_refused_hold_up_nothing(make_site, make_webhook):
    webhook = make_webhook(lambda call: 413 if len(call.body) > 100 else 200)
    site = make_site(routes(url_of(webhook)))
    amqp.publish(site, "out", [*[bytes(9 << 20)] * 4, b"small"])
    link_of(site, moved=1, parked=4, backlog=0)


@pytest.mark.parametrize("status", [400, 404, 413, 422, 500])
def test_a_status_that_every_message_gets_parks_none(make_site, make_webhook, status):
    webhook = make_webhook(lambda call: status)
    site = make_site(routes(url_of(webhook), to='path: "/orders/{key}"'))
    amqp.publish(site, "out", numbered(30))
    wait_until(lambda: len(webhook.calls) >= 20)
    link_of(site, state="retrying", backlog=30, parked=0, error=saying(f"HTTP {status}"))
    taken = []
    webhook.answer = lambda call: taken.append(call.body) or 200
    link_of(site, state="running", moved=30, parked=0)
    assert taken == numbered(30)


def test_a_conflict_that_lasts_may_be_about_the_message():
    times = []
    statuses, url = StatusPolicy(clock=times.pop), RemoteUrl("http", "127.0.0.1", 80)

    def is_suspect(serial, at):
        times.append(at)
        return isinstance(statuses.error_for(url, 409, "", delivery(serial, "key"), False), PoisonSuspected)

    assert [is_suspect(1, 1000), is_suspect(1, 1299), is_suspect(1, 1300), is_suspect(2, 1300)] == [0, 0, 1, 0]


@pytest.mark.parametrize("status", [404, 410])
def test_a_missing_place_on_a_templated_path_is_about_that_message(make_site, make_webhook, status):
    webhook = make_webhook(lambda call: status if call.target == "/devices/gone" else 200)
    site = make_site(routes(url_of(webhook), to='path: "/devices/{1}"', source='key: "d.*"'))
    for key in ("d.gone", "d.here"):
        amqp.publish(site, key, [key.encode()], "amq.topic")
    link_of(site, moved=1, parked=1, backlog=0)
    assert reasons(site, 1)[0][0] == b"d.gone" and webhook.bodies().count(b"d.here") == 1


def test_a_message_that_the_webhook_hangs_up_on_is_parked(make_site, make_webhook):
    webhook = make_webhook(lambda call: None if call.body == b"poison" else 200)
    site = make_site(routes(url_of(webhook)))
    amqp.publish(site, "out", [b"0", b"poison", b"1"])
    link_of(site, moved=2, parked=1, backlog=0)
    assert webhook.bodies() == [b"0", b"poison", b"poison", b"poison", b"1", b"poison"]
    assert "closed the connection without an answer" in reasons(site, 1)[0][1]


def test_a_proxy_with_nothing_behind_it_parks_nothing(make_site, make_webhook, make_line):
    webhook = make_webhook()
    webhook.stop()
    line = make_line(webhook.port())
    site = make_site(routes(url_of(line)))
    amqp.publish(site, "out", numbered(3))
    wait_until(lambda: line.connections > 40)
    link_of(site, state="retrying", backlog=3, parked=0)
    webhook.start()
    link_of(site, moved=3, parked=0)


def test_retry_after_is_obeyed_in_both_forms(make_site, make_webhook):
    def in_two_seconds(handler):
        handler.send_response(503)
        handler.send_header("Retry-After", formatdate(time.time() + 2, usegmt=True))
        handler.send_header("Content-Length", 0)
        handler.end_headers()

    odd = [(503, {"Retry-After": value}) for value in ("soon", "-5", "Thu, 01 Jan 1970 00:00:00 GMT")]
    webhook = make_webhook(in_turn((429, {"Retry-After": 1}), in_two_seconds, *odd, (429, {"Retry-After": "9" * 400})))
    site = make_site(routes(url_of(webhook)))
    amqp.publish(site, "out", [b"0"])
    link_of(site, next_try_seconds=lambda seconds: 3500 < (seconds or 0) <= 3600)
    first, second, third, *_ = [call.at for call in webhook.calls]
    assert len(webhook.calls) == 6 and second - first > 0.95 and third - second > 0.95


def test_parallel_bounds_the_requests_and_a_failure_repeats_no_other(make_site, make_webhook):
    together, lock, counts = threading.Barrier(4), threading.Lock(), Counter()

    def answer(call):
        with lock:
            counts["seen"] += 1
            counts["now"] += 1
            counts["most"], number = max(counts["most"], counts["now"]), counts["seen"]
        if number <= 4:
            together.wait(30)
        time.sleep(0 if number == 1 else 0.2 if number <= 4 else 0.01)
        with lock:
            counts["now"] -= 1
        return 503 if number == 1 else 200

    webhook = make_webhook(answer)
    site = make_site(routes(url_of(webhook), to="parallel: 4"))
    amqp.publish(site, "out", numbered(40))
    link_of(site, moved=40, backlog=0)
    assert counts["most"] == 4
    assert sorted(Counter(webhook.bodies()).values()) == [1] * 39 + [2]


def test_a_key_cannot_leave_its_place_in_the_url(make_site, make_webhook):
    webhook = make_webhook()
    to = 'path: "/café/{1}/in?from={site}&key={key}"'
    site = make_site(routes(url_of(webhook, "/base/?token=a%2Fb"), to=to, source='key: "k.#"'))
    for word in ("a/b?c=d&e#f", "%2e% ü\r\n", "..", "x/../y", "a.b"):
        amqp.publish(site, f"k.{word}", [word.encode()], "amq.topic")
    link_of(site, moved=3, parked=2)
    assert [call.target for call in webhook.calls] == [
        f"/base/caf%C3%A9/{word}/in?token=a%2Fb&from=local&key=k.{word}"
        for word in ("a%2Fb%3Fc%3Dd%26e%23f", "%252e%25%20%C3%BC%0D%0A", "a.b")
    ]
    assert reasons(site, 2) == [
        (body, "invalid path: its key would make a `.` or `..` segment") for body in (b"..", b"x/../y")
    ]


def test_another_site_as_the_webhook_gets_the_same_message(make_site):
    other = make_site("queues: {in: }")
    site = make_site(routes(f'"http://127.0.0.1:{other.port("http")}/v1/queues/in"'))
    properties = {"content_type": "a/b", "content_encoding": "gzip", "correlation_id": "c\n1", "reply_to": "back"}
    headers = {"Mixed Case:é": "grüße", "empty": "", "lines": "a\r\nX-Header-Extra: 1"}
    body = os.urandom(300_000)
    amqp.publish(site, "out", [body], ids=["id é"], headers=headers, expiration="600000", **properties)
    [got] = amqp.take(other, "in", 1)
    assert (got.body, got.properties.message_id) == (body, "id é")
    assert {name: getattr(got.properties, name) for name in properties} == properties
    assert got.headers == headers | {"lines": "base64:YQ0KWC1IZWFkZXItRXh0cmE6IDE="}
    assert 500_000 < int(got.properties.expiration) <= 600_000


def test_no_secret_shows(make_site, make_webhook):
    def error_page(handler):
        handler.send_error(422, f"no {handler.path}", str(handler.headers))

    def not_http(handler):
        handler.wfile.write(f"what is {handler.path}?\r\n\r\n".encode())
        handler.close_connection = True

    redirect = (302, {"Location": "/s3cret"})
    refuse = in_turn(redirect, not_http, None, 401, 500, then=error_page)
    webhook = make_webhook(lambda call: 200 if call.body == b"1" else refuse(call))
    remote = 'headers: {X-Token: s3cret, content-type: "text/fixed"}, user: u, password: s3cret'
    site = make_site(routes(url_of(webhook, "/s3cret?s3cret"), to="path: /s3cret", remote=remote))
    amqp.publish(site, "out", numbered(2), content_type="a/b")
    link_of(site, parked=1, moved=1)
    assert "the answer is not HTTP" in site.log()
    assert "s3cret" not in f"{site.log()} {site.links()} {reasons(site, 1)}"
    sent = webhook.calls[0].headers
    assert (sent["X-Token"], sent.get_all("Content-Type")) == ("s3cret", ["text/fixed"])


def test_an_endless_answer_still_counts_and_a_missing_one_does_not(make_site, make_webhook):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(10_000))

    def unfinished(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n")

    webhook = make_webhook(in_turn(endless, unfinished, lambda handler: None))
    site = make_site(routes(url_of(webhook), remote="timeout: 2s"))
    amqp.publish(site, "out", numbered(3))
    link_of(site, moved=3, backlog=0)
    assert webhook.bodies() == [b"0", b"1", b"2", b"2"]
    assert "no answer within 2 s" in site.log()


def test_the_next_url_is_tried_when_one_answers_503(make_site, make_webhook):
    sick, well = make_webhook(in_turn(200, then=503)), make_webhook()
    site = make_site(routes(f"[{url_of(sick)}, {url_of(well, '/other')}]"))
    amqp.publish(site, "out", numbered(4))
    link_of(site, moved=4)
    assert (sick.bodies(), well.bodies(), well.calls[0].target) == (numbered(2), numbered(3, 1), "/other")


def test_rates_are_by_bytes_for_a_link_and_shared_by_the_links_of_a_remote(make_site, make_webhook):
    shared, own = make_webhook(), make_webhook()
    site = make_site(f"""
        remotes:
          shared: {{url: {url_of(shared)}, rate: 40/s}}
          own: {url_of(own)}
        shovels:
          one: {{from: {{key: small}}, to: {{remote: shared, path: /one}}}}
          two: {{from: {{key: small}}, to: {{remote: shared, path: /two}}}}
          bytes: {{from: {{key: large}}, to: {{remote: own}}, rate: 100KB/s}}
        """)
    began = time.monotonic()
    amqp.publish(site, "small", numbered(30), "amq.topic")
    amqp.publish(site, "large", [bytes(150_000), b"after"], "amq.topic")
    for name, count in (("one", 30), ("two", 30), ("bytes", 2)):
        link_of(site, name, moved=count)
    assert all(number <= (call.at - began) * 40 + 4 for number, call in enumerate(shared.calls))
    assert own.calls[1].at - began > 1.4
    for path in ("/one", "/two"):
        assert [call.body for call in shared.calls if call.target == path] == numbered(30)
    assert {call.target for call in shared.calls[:25]} == {"/one", "/two"}, "one link starved the other"


@pytest.fixture
def certificate(tmp_path):
    """Self-signed for 127.0.0.1, and so also its own authority and a client's certificate."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=hook"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


def test_https_checks_the_server_and_shows_our_certificate(make_site, make_webhook, make_line, certificate):
    cert, key = certificate
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED
    webhook = make_webhook(tls=context)
    line = make_line(webhook.port())
    url = url_of(line, scheme="https")
    site = make_site(routes(url))
    link_of(site, state="retrying", error=saying("its certificate is not trusted"))
    amqp.publish(site, "out", numbered(3))
    site.rewrite(routes(url, remote=f"tls: {{ca: {cert}}}"))
    site.restart()
    link_of(site, state="retrying")
    before = line.connections
    wait_until(lambda: line.connections > before + 20)  # more tries than would park a message
    link_of(site, backlog=3, parked=0)
    site.rewrite(routes(url, remote=f"tls: {{ca: {cert}, cert: {cert}, key: {key}}}"))
    site.restart()
    link_of(site, moved=3)
    assert bodies_of(webhook.calls) == numbered(3)
