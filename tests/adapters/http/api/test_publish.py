"""Publishing one message."""

import http.client
import select
from urllib.parse import quote

import pika
import pytest

from tests.adapters.http.api.clients import (
    MESSAGE_SIZE,
    Events,
    assert_error,
    bodies,
    connect,
    drain,
    head,
    new_name,
    publish,
    pull,
    read_answer,
)
from tests.support.faults import Faults
from tests.support.wait import wait_until


def test_each_route_reaches_its_queue(web, channel, queue):
    channel.queue_bind(queue, "amq.topic", f"{queue}.#")
    channel.queue_bind(queue, "amq.direct", "ü &=")
    for path in (
        f"/v1/topics/{queue}/v1.0/a%20b",
        "/v1/exchanges/amq.direct?key=" + quote("ü &="),
        f"/v1/queues/{queue}",
    ):
        assert publish(web, path, b"x", {"Idempotency-Key": "m1"}) == {"id": "m1", "routed": True}
    assert [(message["exchange"], message["key"]) for message in drain(web, queue)] == [
        ("amq.topic", f"{queue}.v1/0.a b"),
        ("amq.direct", "ü &="),
        ("", queue),
    ]


def test_a_message_that_nobody_wants_says_so(web):
    assert publish(web, f"/v1/topics/{new_name()}")["routed"] is False


def test_the_minted_id_is_not_shown_before_a_link(web, channel, queue):
    ids = [publish(web, f"/v1/queues/{queue}", b"same")["id"] for _ in range(2)]
    assert ids[0] != ids[1]
    assert [channel.basic_get(queue, auto_ack=True)[1].message_id for _ in ids] == [None, None]


def test_the_minted_id_survives_a_link(web):
    minted = publish(web, "/v1/queues/near")["id"]
    assert pull(web, "far", "wait=30")["messages"][0]["id"] == minted


def test_headers_become_an_amqp_consumers_properties(web, channel, queue):
    headers = {
        "Idempotency-Key": "ïd".encode(),
        "Content-Type": "image/png",
        "Content-Encoding": "gzip",
        "Reply-To": "answers",
        "Correlation-Id": "c-1",
        "Expiration": "60000",
        "X-Header-Utf8": "日本".encode(),
        "X-Header-Latin1": "é",
        "X-Header-%47r%C3%BC%C3%9Fe": "100%25",
        "X-Other": "not for the message",
    }
    publish(web, f"/v1/queues/{queue}?priority=3", b"\xff\x00\xfe", headers)
    _, got, body = channel.basic_get(queue, auto_ack=True)
    assert body == b"\xff\x00\xfe"
    assert (got.message_id, got.content_type, got.content_encoding) == ("ïd", "image/png", "gzip")
    assert (got.reply_to, got.correlation_id, got.expiration) == ("answers", "c-1", "60000")
    assert (got.delivery_mode, got.priority) == (2, 3)
    assert got.headers == {"utf8": "日本", "latin1": "é", "Grüße": "100%25"}


def test_an_amqp_publishers_properties_are_shown_as_text(web, channel, queue):
    headers = {"n": -5, "bytes": b"\xff", "line": "a\nb", "table": {"a": [1, True]}}
    properties = pika.BasicProperties(message_id="m", headers=headers, timestamp=7, type="t", app_id="a")
    channel.basic_publish("", queue, b"", properties)
    [message] = drain(web, queue)
    assert message["headers"] == {"n": "-5", "bytes": "base64:/w==", "line": "a\nb", "table": '{"a":[1,true]}'}
    assert [message[name] for name in ("id", "timestamp", "type", "app_id", "body")] == ["m", 7, "t", "a", ""]


def test_a_reply_finds_a_topic_and_an_amqp_clients_direct_address(web, channel, queue):
    with Events(web, f"/v1/topics/{queue}/answers") as events:
        publish(web, f"/v1/queues/{queue}", b"?", {"Reply-To": f"/v1/topics/{queue}/answers"})
        publish(web, "/v1/queues/" + quote(drain(web, queue)[0]["reply_to"], safe=""), b"!")
        assert events.next()["body"] == "!"
    answers = []
    channel.basic_consume("amq.rabbitmq.reply-to", lambda *delivery: answers.append(delivery[3]), auto_ack=True)
    channel.basic_publish("", queue, b"?", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    publish(web, "/v1/queues/" + quote(drain(web, queue)[0]["reply_to"], safe=""), b"!")
    wait_until(lambda: channel.connection.process_data_events() or answers == [b"!"])


def test_an_encoded_slash_is_part_of_the_name(web, make_queue, queue):
    other = make_queue(f"{queue}/pull")
    publish(web, f"/v1/queues/{queue}%2Fpull", b"x")
    assert bodies(drain(web, other)) == ["x"]


def test_a_repeated_id_is_confirmed_but_queued_once_where_dedup_is_on(web):
    answers = [publish(web, "/v1/queues/once", b"x", {"Idempotency-Key": "d1"}) for _ in range(3)]
    assert answers == [{"id": "d1", "routed": True}] * 3
    assert len(drain(web, "once")) == 1


@pytest.mark.parametrize(
    ("path", "headers", "status", "code", "words"),
    [
        ("/v1/queues/nope", {}, 404, "not_found", "no queue 'nope'"),
        ("/v1/exchanges/nope", {}, 404, "not_found", "no exchange 'nope'"),
        ("/v1/topics/a?vhost=nope", {}, 404, "no_vhost", "'nope'"),
        ("/v1/topic/a", {}, 404, "no_route", "/docs"),
        ("/v1/links", {}, 405, "method", "POST"),
        ("/v1/topics/", {}, 400, "invalid", "empty"),
        ("/v1/topics/a/+", {}, 400, "invalid", "wildcard"),
        ("/v1/topics/a%00", {}, 400, "invalid", "NUL"),
        ("/v1/topics/%ff", {}, 400, "invalid", "UTF-8"),
        ("/v1/exchanges/amq.topic?key=%ff", {}, 400, "invalid", "UTF-8"),
        ("/v1/exchanges/amq.topic?keys=a", {}, 400, "invalid", "'keys'"),
        ("/v1/exchanges/amq.topic?key=a&key=b", {}, 400, "invalid", "twice"),
        ("/v1/topics/a?priority=256", {}, 400, "invalid", "`priority`"),
        ("/v1/topics/a?retain=maybe", {}, 400, "invalid", "`retain`"),
        ("/v1/topics/a", {"Expiration": "-1"}, 400, "invalid", "Expiration"),
        ("/v1/topics/a", {"Expiration": "9" * 5000}, 400, "invalid", "Expiration"),
        ("/v1/topics/a", {"Idempotency-Key": "k" * 256}, 400, "invalid", "255"),
        ("/v1/topics/a", {"X-Header-": "v"}, 400, "invalid", "empty"),
    ],
)
def test_a_wrong_request_names_its_cause(web, path, headers, status, code, words):
    assert_error(web.http("POST", path, b"x", headers), status, code, words)


def test_a_full_queue_is_no_202_and_takes_the_retry(web, make_queue):
    queue = make_queue(max_length=1, overflow="reject-publish")
    publish(web, f"/v1/queues/{queue}", b"1")
    response = web.http("POST", f"/v1/queues/{queue}", b"2")
    assert_error(response, 429, "full", "full")
    assert response.headers["Retry-After"] == "1"
    assert bodies(drain(web, queue)) == ["1"]
    publish(web, f"/v1/queues/{queue}", b"2")


def test_the_size_limit_holds_to_the_byte(web, queue):
    publish(web, f"/v1/queues/{queue}", b"x" * MESSAGE_SIZE)
    for headers in ({}, {"Connection": "close"}):
        too_large = web.http("POST", f"/v1/queues/{queue}", b"x" * (MESSAGE_SIZE + 1), headers)
        assert_error(too_large, 413, "too_large", str(MESSAGE_SIZE))
    assert [len(message["body"]) for message in drain(web, queue)] == [MESSAGE_SIZE]


def test_an_oversized_body_is_refused_before_it_ends(web, queue):
    path, size = f"/v1/queues/{queue}", MESSAGE_SIZE + 1
    with connect(web, head(path, f"Content-Length: {1 << 40}")) as sock:
        assert read_answer(sock)[0] == 413
    with connect(web, head(path, "Transfer-Encoding: chunked") + b"%x\r\n%b\r\n" % (size, b"x" * size)) as sock:
        assert read_answer(sock)[0] == 413
    assert drain(web, queue) == []


def test_a_body_that_is_cut_short_is_not_published(web, queue):
    with connect(web, head(f"/v1/queues/{queue}", "Content-Length: 10", "Expect: 100-continue")) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 100")
        sock.sendall(b"half")
    publish(web, f"/v1/queues/{queue}", b"whole")
    assert bodies(drain(web, queue)) == ["whole"]


def test_bodies_in_flight_are_bounded(make_site):
    site, path, size = make_site("limits: {memory: 128MiB, message_size: 4MiB}\nqueues: {q: }"), "/v1/queues/q", 4 << 20
    with connect(site, head(path, f"Content-Length: {size}", "Expect: 100-continue")) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 100")
        sock.sendall(bytes(size - 1))
        assert_error(site.http("POST", path, bytes(size)), 503, "busy", "under way")
        publish(site, path, bytes(size // 4))
    wait_until(lambda: site.http("POST", path, bytes(size)).status == 202)


def test_the_answer_waits_for_the_commit(web, queue):
    with Faults(web).commits_held(b"held-body") as faults:
        sock = connect(web, head(f"/v1/queues/{queue}", "Content-Length: 9") + b"held-body")
        faults.wait_for_held_commit()
        assert web.http("GET", "/healthz").status == 200
        assert not select.select([sock], [], [], 0)[0]
    with sock:
        assert read_answer(sock)[0] == 202


def test_a_blocked_site_refuses_publishers_but_serves_consumers(web, queue):
    publish(web, f"/v1/queues/{queue}", b"before")
    Faults(web).set_free_space(150 << 20)
    try:
        wait_until(lambda: web.http("GET", "/readyz").json()["blocked"])
        response = web.http("POST", f"/v1/queues/{queue}", b"during")
        assert_error(response, 503, "blocked", "low on disk")
        assert response.headers["Retry-After"] == "1"
        assert bodies(drain(web, queue)) == ["before"]
    finally:
        Faults(web).set_free_space(None)
        wait_until(lambda: not web.http("GET", "/readyz").json()["blocked"])


def test_a_connection_serves_on_after_an_early_refusal(web, queue):
    connection = http.client.HTTPConnection("127.0.0.1", web.port("http"), timeout=30)
    statuses = []
    for path in ("/v1/queues/nope", f"/v1/queues/{queue}"):
        connection.request("POST", path, b"x" * 500_000)
        response = connection.getresponse()
        response.read()
        statuses.append(response.status)
    connection.close()
    assert statuses == [404, 202]
