import pytest
from pika.exceptions import UnroutableError

from tests.adapters.amqp.server.support import unique


def test_direct_and_fanout(channel):
    direct, fanout = channel.exchange("direct"), channel.exchange("fanout")
    red, blue = channel.bound_queue(direct, "red"), channel.bound_queue(direct, "blue")
    for queue in (red, blue):
        channel.queue_bind(queue, fanout, "ignored")
    channel.publish("red", b"one", exchange=direct)
    channel.publish("green", b"none", exchange=direct)
    channel.publish("any", b"all", exchange=fanout)
    assert (channel.drain(red), channel.drain(blue)) == ([b"one", b"all"], [b"all"])


def test_topic_patterns(channel):
    keys = ["", "a", "a.b", "a.b.c", "b.a", "a.", ".", "a.*"]
    expected = {
        "": [""],
        "#": keys,
        "*": ["a"],
        "a.*": ["a.b", "a.", "a.*"],
        "a.#": ["a", "a.b", "a.b.c", "a.", "a.*"],
        "#.a": ["a", "b.a"],
        "#.b.#": ["a.b", "a.b.c", "b.a"],
        "*.#.*": ["a.b", "a.b.c", "b.a", "a.", ".", "a.*"],
        "a*": [],
    }
    exchange = channel.exchange("topic")
    queues = {pattern: channel.bound_queue(exchange, pattern) for pattern in expected}
    for key in keys:
        channel.publish(key, key, exchange=exchange)
    assert {pattern: [body.decode() for body in channel.drain(queue)] for pattern, queue in queues.items()} == expected


def test_a_queue_that_matches_twice_gets_one_copy_and_none_once_unbound(channel):
    exchange = channel.exchange("topic")
    queue = channel.bound_queue(exchange, "a.*")
    channel.queue_bind(queue, exchange, "#")
    channel.publish("a.b", b"1", exchange=exchange)
    channel.queue_unbind(queue, exchange, "#")
    channel.publish("a.b", b"2", exchange=exchange)
    channel.queue_unbind(queue, exchange, "a.*")
    channel.publish("a.b", b"3", exchange=exchange)
    assert channel.drain(queue) == [b"1", b"2"]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"a": 1, "b": "x"}, [b"both"]),
        ({"x-match": "any", "a": 1, "b": "x"}, [b"both", b"a"]),
        ({"x-match": "all", "a": 1, "x-c": 2}, [b"both", b"a"]),
        ({"x-match": "all-with-x", "a": 1, "x-c": 2}, [b"a"]),
        ({"a": None}, [b"both", b"a", b"text"]),
        ({"x-match": "any"}, []),
        ({}, [b"both", b"a", b"text", b"none"]),
    ],
)
def test_headers_exchange(channel, wanted, expected):
    exchange = channel.exchange("headers")
    queue = channel.bound_queue(exchange, arguments=wanted)
    sent = {b"both": {"a": 1, "b": "x"}, b"a": {"a": 1, "x-c": 2}, b"text": {"a": "1"}, b"none": None}
    for body, headers in sent.items():
        channel.publish("", body, exchange=exchange, headers=headers)
    assert channel.drain(queue) == expected


def test_built_in_exchanges(channel):
    kinds = {"direct": "direct", "topic": "topic", "fanout": "fanout", "headers": "headers", "match": "headers"}
    for name, kind in kinds.items():
        channel.exchange_declare(f"amq.{name}", kind, durable=True)
    queue = channel.queue()
    for refusal in (
        lambda other: other.exchange_declare("amq.mine"),
        lambda other: other.exchange_declare(""),
        lambda other: other.exchange_delete("amq.direct"),
        lambda other: other.exchange_delete(""),
        lambda other: other.queue_bind(queue, ""),
    ):
        with channel.refused(403, "ACCESS_REFUSED - ") as other:
            refusal(other)


def test_exchange_to_exchange_with_a_loop(channel):
    first, second = channel.exchange("topic"), channel.exchange("fanout")
    channel.exchange_bind(second, first, "a.#")
    channel.exchange_bind(first, second)
    queue = channel.bound_queue(second)
    channel.publish("a.b", b"1", exchange=first)
    channel.publish("b", b"2", exchange=first)
    channel.exchange_unbind(second, first, "a.#")
    channel.publish("a.b", b"3", exchange=first)
    assert channel.take(queue).method.exchange == first
    assert channel.drain(queue) == []


def test_alternate_exchange(channel):
    spare = channel.exchange("fanout")
    exchange = channel.exchange("direct", arguments={"alternate-exchange": spare})
    wanted, rest = channel.bound_queue(exchange, "a"), channel.bound_queue(spare)
    channel.publish("a", b"a", exchange=exchange)
    channel.publish("b", b"b", exchange=exchange, mandatory=True)
    assert (channel.drain(wanted), channel.drain(rest)) == ([b"a"], [b"b"])


def test_an_internal_exchange_is_reached_only_through_another(channel):
    inner, outer = channel.exchange("fanout", internal=True), channel.exchange("fanout")
    channel.exchange_bind(inner, outer)
    queue = channel.bound_queue(inner)
    with channel.refused(403, "cannot publish to internal exchange") as other:
        other.publish("", b"direct", exchange=inner)
    channel.publish("", b"through", exchange=outer)
    assert channel.drain(queue) == [b"through"]


def test_auto_delete_exchanges_go_with_their_last_binding(channel):
    first, second = channel.exchange("fanout", auto_delete=True), channel.exchange("fanout", auto_delete=True)
    channel.exchange_bind(second, first)
    one, two = channel.bound_queue(second), channel.bound_queue(second)
    channel.queue_unbind(one, second, "")
    channel.exchange_declare(second, passive=True)
    channel.queue_delete(two)
    for name in (first, second):
        with channel.refused(404) as other:
            other.exchange_declare(name, passive=True)


def test_delete(channel):
    exchange = channel.exchange("fanout")
    queue = channel.bound_queue(exchange)
    with channel.refused(406, "in use") as other:
        other.exchange_delete(exchange, if_unused=True)
    channel.exchange_delete(exchange)
    channel.exchange_delete(exchange)
    with channel.refused(404, f"NOT_FOUND - no exchange '{exchange}' in vhost '/'") as other:
        other.publish("", exchange=exchange)
    channel.exchange_declare(exchange, "fanout")
    channel.publish("", exchange=exchange)
    assert channel.count(queue) == 0


def test_wrong_declarations(channel):
    exchange, queue = channel.exchange("direct"), channel.queue()
    text = f"inequivalent arg 'type' for exchange '{exchange}' in vhost '/': received 'topic' but current is 'direct'"
    with channel.refused(406, text) as other:
        other.exchange_declare(exchange, "topic")
    with channel.refused(406, "inequivalent arg 'durable'") as other:
        other.exchange_declare(exchange, "direct", durable=True)
    with channel.refused(406, "inequivalent arg 'alternate-exchange'") as other:
        other.exchange_declare(exchange, "direct", arguments={"alternate-exchange": "x"})
    with channel.refused(406, "exchange type 'sideways'") as other:
        other.exchange_declare(unique(), "sideways")
    with channel.refused(406, "x-match") as other:
        other.queue_bind(queue, "amq.headers", arguments={"x-match": "some"})
    with channel.refused(404, "no exchange") as other:
        other.queue_bind(queue, unique())
    with channel.refused(404, "no queue") as other:
        other.queue_bind(unique(), exchange)


def test_a_mandatory_message_that_nobody_wants_comes_back(channel):
    key = unique()
    channel.publish(key, b"dropped")
    with pytest.raises(UnroutableError) as caught:
        channel.publish(key, b"back" * 50_000, mandatory=True, message_id="m1")
    (returned,) = caught.value.messages
    assert (returned.method.reply_code, returned.method.reply_text) == (312, "NO_ROUTE")
    assert (returned.method.routing_key, returned.properties.message_id, returned.body) == (key, "m1", b"back" * 50_000)


def test_cc_and_bcc(channel):
    first, copied, blind = channel.queue(), channel.queue(), channel.queue()
    channel.publish(first, headers={"CC": [copied, first], "BCC": [blind], "n": 1})
    for queue in (first, copied, blind):
        delivery = channel.take(queue)
        assert (delivery.method.routing_key, delivery.headers) == (first, {"CC": [copied, first], "n": 1})
        assert channel.count(queue) == 0
    with channel.refused(406, "invalid message") as other:
        other.publish(first, headers={"CC": copied})
