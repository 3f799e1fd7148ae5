"""Server-Sent Events."""

from contextlib import closing

import pytest

from tests.adapters.http.api.clients import Events, assert_error, body_of, new_name, publish
from tests.adapters.mqtt.server import raw
from tests.adapters.mqtt.server.test_retained import retain_all
from tests.support.wait import wait_until


def test_wildcards_choose_and_each_subscriber_gets_its_own(web):
    top = new_name()
    with Events(web, f"/v1/topics/{top}/+/temp") as one, Events(web, f"/v1/topics/{top}/%23") as rest:
        assert one.response.headers["Content-Type"].startswith("text/event-stream")
        topics = [top, f"{top}/a/b/temp", f"{top}/v1.0/temp"]
        for topic in topics:
            publish(web, f"/v1/topics/{topic}", b"21", {"Idempotency-Key": "m"})
        assert [rest.next()["topic"] for _ in topics] == topics
        expected = {"exchange": "amq.topic", "key": f"{top}.v1/0.temp", "topic": topics[2], "id": "m", "body": "21"}
        assert one.next() == expected


def test_any_body_arrives_whole_and_cannot_forge_an_event(web):
    topic = f"/v1/topics/{new_name()}"
    sent = [
        b"",
        b"\xff\x00\xfe",
        b"a\r\n\r\nevent: dropped\ndata: {}\n\n",
        "\u2028ü".encode(),
        bytes(range(256)) * 4096,
    ]
    with Events(web, topic) as events:
        for body in sent:
            publish(web, topic, body)
        got = [events.next() for _ in sent]
    assert list(map(body_of, got)) == sent
    assert got[1]["body_base64"] == "/wD+"
    assert "body" not in got[1]


def test_retained_messages_come_first_unless_declined(web):
    top = f"/v1/topics/{new_name()}"
    for level, body in (("1", b"kept"), ("2", b"cleared"), ("2", b"")):
        publish(web, f"{top}/{level}?retain=true", body)
    with Events(web, f"{top}/+") as events, Events(web, f"{top}/+?retained=false") as live:
        publish(web, f"{top}/3", b"new")
        assert [(m["body"], m.get("retained")) for m in (events.next(), events.next())] == [
            ("kept", True),
            ("new", None),
        ]
        assert live.next()["body"] == "new"


def test_many_retained_messages_all_come_before_the_live_ones(make_site):
    web, name, count = make_site(), new_name(), 1000
    with closing(raw.Raw(web.port("mqtt")).open(name)) as publisher:
        retain_all(publisher, name, count, b"x" * 2000)
        with Events(web, f"/v1/topics/{name}/+") as events:
            publish(web, f"/v1/topics/{name}/0999", b"new")
            found = [events.next() for _ in range(count + 1)]
    assert [each.get("retained") for each in found] == [True] * count + [None]
    assert len({each["key"] for each in found}) == count


def test_a_leading_wildcard_skips_dollar_topics(web):
    name = new_name()
    with Events(web, f"/v1/topics/+/{name}") as events, Events(web, f"/v1/topics/$own/{name}") as named:
        publish(web, f"/v1/topics/$own/{name}", b"hidden")
        publish(web, f"/v1/topics/own/{name}", b"shown")
        assert (events.next()["body"], named.next()["body"]) == ("shown", "hidden")


def test_an_exchange_can_be_heard_by_key_or_whole(web, channel):
    name = new_name()
    channel.exchange_declare(name, "topic")
    with Events(web, f"/v1/exchanges/{name}?key=a.*") as some, Events(web, f"/v1/exchanges/{name}") as whole:
        channel.basic_publish(name, "b.1", b"1")
        channel.basic_publish(name, "a.2", b"2")
        assert some.next() == {"exchange": name, "key": "a.2", "body": "2"}
        assert whole.next()["body"] == "1"


@pytest.mark.parametrize(
    ("path", "status", "code", "words"),
    [
        ("/v1/topics/", 400, "invalid", "%23"),
        ("/v1/topics/a/%23/b", 400, "invalid", "last level"),
        ("/v1/topics/a+", 400, "invalid", "whole level"),
        ("/v1/topics/" + "a/" * 3000, 400, "invalid", "4096"),
        ("/v1/exchanges/amq.direct", 400, "invalid", "`key`"),
        ("/v1/exchanges/nope?key=a", 404, "not_found", "'nope'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_subscription_names_its_cause(web, path, status, code, words):
    assert_error(web.http("GET", path), status, code, words)


def test_a_subscriber_that_leaves_is_forgotten(web):
    topic = f"/v1/topics/{new_name()}"
    with Events(web, topic):
        assert publish(web, topic)["routed"]
    wait_until(lambda: not publish(web, topic)["routed"])


def test_a_slow_reader_misses_counted_messages_and_slows_nobody(web):
    topic, total = f"/v1/topics/{new_name()}", 100
    before = web.http("GET", "/v1/drops").json().get("slow subscriber", 0)
    with Events(web, topic, small_buffer=True) as slow, Events(web, topic) as quick:
        for number in range(total):
            publish(web, topic, b"x" * 200_000, {"Idempotency-Key": str(number)})
            assert quick.next()["id"] == str(number)
        position = dropped = 0
        while position < total:
            kind, data = slow.next_event()
            if kind == "dropped":
                position, dropped = position + data["count"], dropped + data["count"]
            else:
                assert data["id"] == str(position)
                position += 1
        publish(web, topic, b"caught up")
        assert slow.next()["body"] == "caught up"
    assert 0 < dropped == web.http("GET", "/v1/drops").json()["slow subscriber"] - before
