"""Appending to a stream, following it, and reading ranges."""

from datetime import UTC, datetime, timedelta, timezone
from urllib.parse import urlencode

import pytest

from tests.adapters.http.api.clients import NDJSON, Events, assert_error, bodies, ndjson, publish


@pytest.fixture
def make_stream(web, make_queue):
    def make(count=0, name=None, **arguments):
        path = f"/v1/streams/{make_queue(name, queue_type='stream', **arguments)}"
        for number in range(1, count + 1):
            assert publish(web, path, str(number))["sequence"] == number
        return path

    return make


def read(site, path, **query):
    response = site.http("GET", f"{path}/messages?{urlencode(query)}")
    assert response.status == 200, response.body
    return response.json()


def sequences(messages):
    return [message["sequence"] for message in messages]


def resume(site, path, last_id):
    return Events(site, path, headers=[f"Last-Event-ID: {last_id}"])


def test_what_is_appended_is_read_with_its_number_and_time(web, make_stream):
    path, before = make_stream(), datetime.now(UTC)
    answer = publish(web, path, b"\xff", {"Idempotency-Key": "k", "X-Header-Unit": "C"})
    assert answer == {"id": "k", "routed": True, "sequence": 1}
    assert sequences(publish(web, path, ndjson(2, 3), NDJSON)["messages"]) == [2, 3]
    first, *rest = read(web, path)["messages"]
    assert (first["id"], first["headers"], first["body_base64"], bodies(rest)) == (
        "k",
        {"unit": "C"},
        "/w==",
        ["2", "3"],
    )
    assert before <= datetime.fromisoformat(first["time"]) <= datetime.now(UTC)


def test_events_begin_at_the_start(web, make_stream):
    path = make_stream(3)
    second = read(web, path)["messages"][1]["time"]
    east = datetime.fromisoformat(second).astimezone(timezone(timedelta(hours=2))).isoformat()  # its + is not encoded
    starts = {"first": 1, "last": 3, "next": 4, "0": 1, "2": 2, "5": 5, "1h": 1, second: 2, east: 2, None: 4}
    readers = {start: Events(web, path + (f"?start={start}" if start else "")) for start in starts}
    publish(web, path, ndjson(4, 5), NDJSON)
    for start, first in starts.items():
        with readers[start] as events:
            assert [events.next()["body"] for _ in range(first, 6)] == [str(n) for n in range(first, 6)], start


def test_the_last_event_id_goes_before_the_start(web, make_stream):
    path = make_stream(3)
    with Events(web, f"{path}?start=first") as events:
        events.next()
    with resume(web, f"{path}?start=first", events.last_id) as again:
        assert again.next()["sequence"] == 2
    with Events(web, f"{path}?after={again.last_id}") as again:
        assert again.next()["sequence"] == 3


def test_a_reader_that_is_cut_off_before_its_first_message_misses_none(web, make_stream):
    path = make_stream(1)
    with Events(web, path) as events:
        assert events.response.readline().startswith(b"retry")
        place = events.response.readline().decode().removeprefix("id: ").strip()
    publish(web, path, "while away")
    with resume(web, path, place) as events:
        assert events.next()["body"] == "while away"


def test_a_reader_is_told_what_retention_removed(web, make_stream):
    path = make_stream(1, max_length=2)
    place = read(web, path)["after"]
    publish(web, path, ndjson(2, 3, 4, 5, 6), NDJSON)
    page = read(web, path, after=place)
    assert (page["dropped"], page["reset"], sequences(page["messages"])) == (3, False, [5, 6])
    with resume(web, path, place) as events:
        assert events.next_event() == ("dropped", {"count": 3})
        with resume(web, path, events.last_id) as again:  # it is told once
            assert again.next()["sequence"] == events.next()["sequence"] == 5
    with Events(web, f"{path}?start=1") as events:  # a start is no place that the reader had reached
        assert events.next()["sequence"] == 5


def test_a_reader_is_told_that_the_stream_was_deleted_and_made_anew(web, channel, make_stream):
    path = make_stream(2)
    name = path.rpartition("/")[2]
    with Events(web, f"{path}?start=last") as events:
        events.next()
        channel.queue_delete(name)
        assert events.next_event() == ("error", {"error": "the stream was deleted", "code": "not_found"})
        assert events.next_event() is None
    make_stream(3, name)
    page = read(web, path, after=events.last_id)
    assert (page["reset"], sequences(page["messages"])) == (True, [1, 2, 3])
    # The second is from a stream that has since been put back to an earlier state.
    for place in (events.last_id, page["after"].replace(":3", ":4")):
        with resume(web, path, place) as again:
            assert again.next_event() == ("reset", {})
            assert again.next()["sequence"] == 1


def test_ranges(web, make_stream):
    path = make_stream(5)
    fourth = read(web, path)["messages"][3]["time"]
    for query, expected in (
        ({"start": 2, "end": 4}, [2, 3, 4]),
        ({"start": "1h", "end": fourth}, [1, 2, 3]),
        ({"start": fourth, "end": "last"}, [4, 5]),
        ({"end": "first"}, [1]),
        ({"end": "1h"}, []),
        ({"start": 4, "end": 2}, []),
        ({"start": "next"}, []),
        ({"start": 99}, []),
    ):
        page = read(web, path, **query)
        assert (sequences(page["messages"]), page["more"], page["dropped"]) == (expected, False, 0), query
    pages = [read(web, path, max=2, end=5)]
    while pages[-1]["more"]:
        pages.append(read(web, path, max=2, end=5, after=pages[-1]["after"]))
    assert [sequences(page["messages"]) for page in pages] == [[1, 2], [3, 4], [5]]
    publish(web, path, "6")
    assert sequences(read(web, path, after=pages[-1]["after"])["messages"]) == [6]


def test_a_range_of_large_messages_is_cut_short(web, make_stream):
    path = make_stream()
    for _ in range(3):
        publish(web, path, "x" * 700_000)
    page = read(web, path)
    assert (sequences(page["messages"]), page["more"]) == ([1, 2], True)


def test_errors_name_their_cause(web, make_stream, queue):
    path = make_stream()
    for method, target, status, code, words in (
        ("GET", f"{path}?start=soon", 400, "invalid", "`start`: 'soon' is not first"),
        ("GET", f"{path}?start=2030-01-31T08:00", 400, "invalid", "no time zone"),
        ("GET", f"{path}?after=7", 400, "invalid", "must be an event's id"),
        ("GET", f"{path}/messages?end=", 400, "invalid", "`end`"),
        ("GET", f"{path}/messages?max=1001", 400, "invalid", "from 1 to 1000"),
        ("GET", "/v1/streams/none", 404, "not_found", "no stream 'none'"),
        ("GET", f"/v1/streams/{queue}/messages", 404, "not_found", "a queue has that name"),
        ("POST", f"/v1/streams/{queue}", 404, "not_found", "a queue has that name"),
        ("POST", path.replace("streams", "queues") + "/pull", 409, "precondition", "is a stream"),
    ):
        assert_error(web.http(method, target), status, code, words)
