"""NDJSON batches."""

import pytest

from tests.adapters.http.api.clients import (
    MESSAGE_SIZE,
    NDJSON,
    assert_error,
    bodies,
    body_of,
    drain,
    ndjson,
    new_name,
    publish,
)


def test_each_line_is_a_body_with_an_id_that_a_retry_repeats(web):
    text = b'\xef\xbb\xbf{"a": 1}\r\n\n  \n"two"\n3'
    for _ in range(2):
        answer = publish(web, "/v1/queues/once", text, NDJSON | {"Idempotency-Key": "b", "X-Header-From": "me"})
        assert answer == {"messages": [{"id": f"b:{line}", "routed": True} for line in (1, 4, 5)]}
    messages = drain(web, "once")
    assert bodies(messages) == ['{"a": 1}', '"two"', "3"]
    assert all(m["content_type"] == "application/json" and m["headers"] == {"from": "me"} for m in messages)


def test_lines_can_be_whole_messages(web, channel, queue):
    channel.queue_bind(queue, "amq.topic", f"{queue}.#")
    text = ndjson(
        {"body": "text\n", "id": "m1", "headers": {"Näme": "a\nb", "n": 1}, "correlation_id": "c"},
        {"body": {"a": [1]}, "topic": f"{queue}/own"},
        {"body_base64": "/wD+", "key": f"{queue}.k", "content_type": "image/png", "expiration": 90000},
        {"body": "", "topic": new_name()},
    )
    answer = publish(web, f"/v1/topics/{queue}?batch=messages", text, {"X-Header-Shared": "s"})
    assert [message["routed"] for message in answer["messages"]] == [True, True, True, False]
    first, second, third = drain(web, queue)
    assert (first["body"], first["id"], first["correlation_id"]) == ("text\n", "m1", "c")
    assert first["headers"] == {"shared": "s", "Näme": "a\nb", "n": "1"}
    assert (second["body"], second["content_type"]) == ('{"a": [1]}', "application/json")
    assert second["topic"] == f"{queue}/own"
    assert "id" not in second  # a minted one shows only past a link
    assert (body_of(third), third["key"], third["expiration"]) == (b"\xff\x00\xfe", f"{queue}.k", 90000)


def test_an_ndjson_file_can_be_one_message(web, queue):
    publish(web, f"/v1/queues/{queue}?batch=off", "1\n2\n", NDJSON)
    assert bodies(drain(web, queue)) == ["1\n2\n"]


BAD_LINES = {
    "not JSON": ("bodies", b"{oops", 400, "malformed"),
    "two values": ("bodies", b"1 2", 400, "malformed"),
    "endless nesting": ("bodies", b"[" * 100_000, 400, "nested"),
    "too large": ("bodies", b'"%b"' % (b"x" * MESSAGE_SIZE), 413, "limit"),
    "misspelt field": ("messages", b'{"bodi": ""}', 400, "bodi"),
    "no body": ("messages", b'{"id": "a"}', 400, "`body`"),
    "two bodies": ("messages", b'{"body": "", "body_base64": ""}', 400, "`body`"),
    "bad base64": ("messages", b'{"body_base64": "!"}', 400, "base64"),
    "not UTF-8": ("messages", b'{"body": "\xff"}', 400, "UTF-8"),
    "half a character": ("messages", b'{"body": "\\ud800 and no more"}', 400, "escape"),
    "another queue": ("messages", b'{"body": "", "key": "once"}', 400, "queue"),
    "retained in a queue": ("messages", b'{"body": "", "retain": true}', 400, "topic"),
    "deep header": ("messages", b'{"body": "", "headers": {"a": %b}}' % (b"[" * 17 + b"]" * 17), 400, "nested"),
    "huge number": ("messages", b'{"body": "", "headers": {"a": %d}}' % (1 << 63), 400, "64 bits"),
    "huge headers": ("messages", b'{"body": "", "headers": {"a": "%b"}}' % (b"x" * 70_000), 413, "headers"),
}


@pytest.mark.parametrize(("form", "line", "status", "words"), BAD_LINES.values(), ids=BAD_LINES)
def test_a_bad_line_is_named_and_nothing_is_published(web, form, line, status, words):
    response = web.http("POST", f"/v1/queues/once?batch={form}", b'{"body": "good"}\n' + line)
    assert (response.status, response.json()["line"]) == (status, 2)
    assert words in response.json()["error"]
    assert drain(web, "once") == []


def test_the_limit_on_lines(web, queue):
    assert_error(web.http("POST", f"/v1/queues/{queue}", "1\n" * 10_001, NDJSON), 413, "too_large", "10000 lines")
    publish(web, f"/v1/queues/{queue}", ndjson(*range(10_000)), NDJSON)
    assert bodies(drain(web, queue)) == [str(number) for number in range(10_000)]


def test_shared_headers_cannot_multiply_without_end(web, queue):
    response = web.http("POST", f"/v1/queues/{queue}", "1\n" * 2000, NDJSON | {"X-Header-A": "x" * 60_000})
    assert_error(response, 413, "too_large", "with their headers")


def test_a_compressed_batch_is_refused(web, queue):
    assert_error(
        web.http("POST", f"/v1/queues/{queue}", "1", NDJSON | {"Content-Encoding": "gzip"}), 415, "encoding", "gzip"
    )


def test_a_batch_stops_at_a_full_queue_and_says_where(web, make_queue):
    queue = make_queue(max_length_bytes=5, overflow="reject-publish")
    response = web.http("POST", f"/v1/queues/{queue}", ndjson(1, 2, 333333, 4), NDJSON)
    assert_error(response, 429, "full", "the first 2 of the batch's 4")
    messages = drain(web, queue)
    assert bodies(messages) == ["1", "2"]
    assert len({taken["id"] for taken in response.json()["messages"]}) == len(messages)
