"""Messages from other protocols, and what AMQP has no room for."""

from datetime import UTC, datetime
from decimal import Decimal

import pika
from msgspec.structs import replace

from adapters.amqp import frames
from adapters.amqp.convert import decode_properties, from_message
from broker.model.message import Message
from broker.model.properties import AMQP, Properties, encode_neutral
from tests.adapters.amqp.server.support import unique

ROOM = frames.room_for_properties(frames.MIN_FRAME)


def foreign(key=b"k", **properties):
    return Message("amq.topic", key, b"", properties=encode_neutral(Properties(**properties)))


def as_pika_reads(message):
    key, encoded = from_message(message, ROOM)
    assert len(encoded) <= ROOM
    properties = pika.BasicProperties().decode(encoded)
    return key, {name: value for name, value in vars(properties).items() if value is not None}


def test_the_neutral_properties_become_amqp_ones():
    headers = {"n": -1, "when": datetime(2030, 1, 1, tzinfo=UTC), "list": [b"\xff", None]}
    message = foreign(content_type="a/b", headers=headers, reply_key=b"back.here", correlation_id=b"c", timestamp=5)
    assert as_pika_reads(replace(message, id=b"m", persistent=True, priority=2, ttl_ms=0))[1] == {
        "content_type": "a/b",
        "headers": headers,
        "delivery_mode": 2,
        "priority": 2,
        "correlation_id": "c",
        "reply_to": "amq.topic.reply-to.back.here",
        "expiration": "0",
        "message_id": "m",
        "timestamp": 5,
    }


def test_amending_changes_only_what_was_amended():
    sent = pika.BasicProperties(headers={"kept": Decimal("1.5"), "set": "old"}, expiration="900", app_id="a")
    message = Message("", b"k", b"", AMQP, b"".join(sent.encode()), b"minted", ttl_ms=400, added={"set": 1})
    assert from_message(message, ROOM)[1] == message.properties
    assert as_pika_reads(replace(message, amended=True))[1] == {
        "headers": {"kept": Decimal("1.5"), "set": 1},
        "expiration": "400",
        "message_id": "minted",
        "app_id": "a",
    }


def test_a_binary_correlation_id_is_shown_as_text_and_comes_back_as_it_was():
    message = foreign(correlation_id=b"\xff\0")
    assert as_pika_reads(message)[1]["correlation_id"] == "base64:/wA="
    assert decode_properties(from_message(message, ROOM)[1]).correlation_id == b"\xff\0"


def test_what_is_longer_than_a_short_string_moves_to_a_header():
    long = "é" * 150
    message = replace(foreign(long.encode(), content_type=long, headers={long: 1}), id=long.encode())
    key, properties = as_pika_reads(message)
    assert key.decode() == "é" * 127
    assert properties["headers"] == {
        "x-routing-key": long,
        "x-content-type": long,
        "x-message-id": long,
        "x-long-headers": [[long, 1]],
    }
    assert as_pika_reads(foreign(b"a\xffb")) == (
        b"ab",
        {"delivery_mode": 1, "headers": {"x-routing-key": "base64:Yf9i"}},
    )


def test_values_that_amqp_has_no_type_for_become_text():
    deep = []
    for _ in range(100):
        deep = [deep]
    added = {"huge": 1 << 63, "early": datetime(1960, 1, 1, tzinfo=UTC), "deep": deep}
    headers = decode_properties(from_message(replace(foreign(), added=added), ROOM)[1]).headers
    assert (headers["huge"], headers["early"]) == (str(1 << 63), "1960-01-01T00:00:00+00:00")
    assert repr(headers["deep"]) == "[" * 31 + "'...'" + "]" * 31


def test_unreadable_properties_do_not_keep_the_body_back():
    message = Message("", b"k", b"", AMQP, b"\xff", amended=True)
    assert as_pika_reads(message)[1]["headers"] == {"x-unreadable-properties": b"\xff"}


def test_the_worst_case_still_fits_the_smallest_frame():
    texts = dict.fromkeys(("content_type", "content_encoding", "reply_queue", "type", "app_id", "user_id"), "t" * 255)
    message = foreign(b"k" * 9000, correlation_id=b"c" * 255, headers={f"{n:255}": n for n in range(999)}, **texts)
    assert as_pika_reads(replace(message, id=b"i" * 255))[1]["headers"]["x-omitted-headers"]["count"] > 990


def test_headers_too_large_for_a_consumers_frames_are_named_and_left_out(site, own, open_channel):
    queue = own.queue()
    own.publish(queue, b"1", b"2", headers={"small": 1, "large": "x" * 10_000})
    narrow = open_channel(site, frame_max=8192)
    narrow.basic_qos(prefetch_count=1)
    received = narrow.listen(queue)
    narrow.wait(lambda: received)
    assert received[0].headers == {"small": 1, "x-omitted-headers": {"count": 1, "largest": ["large"]}}
    assert len(own.take(queue).headers["large"]) == 10_000


def test_a_long_key_from_another_protocol_is_delivered(site, own):
    start = unique().replace(".", "")
    received = own.listen(own.bound_queue("amq.topic", f"{start}.#"))
    assert site.http("POST", f"/v1/topics/{start}/{'k' * 300}", b"body").status == 202
    own.wait(lambda: received)
    key = f"{start}.{'k' * 300}"
    assert (received[0].method.routing_key, received[0].headers["x-routing-key"]) == (key[:255], key)


def test_a_table_within_a_header_may_have_names_that_are_not_text():
    message = foreign(headers={"codes": {404: "missing", None: True}})
    assert decode_properties(from_message(message, ROOM)[1]).headers == {"codes": {"404": "missing", "None": True}}
