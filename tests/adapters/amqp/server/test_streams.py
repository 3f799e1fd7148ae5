"""Streams over AMQP. What takes `channel` or `broker` runs against RabbitMQ too."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import aio_pika
import pytest

from tests.adapters.amqp.server.support import bodies, unique, url, x_arguments
from tests.support.wait import wait_until

STREAM = {"x-queue-type": "stream"}


def filled(channel, count=0, **arguments):
    """Each message is confirmed before the next, so RabbitMQ gives each a chunk of its own."""
    name = channel.queue(queue_type="stream", **arguments)
    for number in range(count):
        channel.publish(name, b"%d" % number)
    return name


def read(channel, name, offset=None, prefetch=100):
    channel.basic_qos(prefetch_count=prefetch)
    return channel.listen(name, arguments={} if offset is None else {"x-stream-offset": offset})


def offsets(deliveries):
    return [delivery.headers["x-stream-offset"] for delivery in deliveries]


def test_each_reader_starts_where_its_offset_says(channel):
    name, now = filled(channel, 4), datetime.now(UTC)
    hour = timedelta(hours=1)
    cases = {
        "first": 0,
        "last": 3,
        "next": 4,
        None: 4,
        0: 0,
        2: 2,
        5: 5,
        now - hour: 0,
        now + hour: 4,
        "1h": 0,
        "7D": 0,
    }
    readers = {offset: read(channel, name, offset) for offset in cases}
    channel.wait(lambda: readers["last"])
    channel.publish(name, b"4", b"5")
    for offset, first in cases.items():
        channel.wait(lambda offset=offset: b"5" in bodies(readers[offset]))
        assert offsets(readers[offset]) == list(range(first, 6)), offset
        assert bodies(readers[offset]) == [b"%d" % number for number in range(first, 6)]


def test_a_timestamp_passes_over_older_messages(channel):
    name, second = filled(channel, 2), int(time.time()) + 1
    wait_until(lambda: time.time() > second + 0.05)
    channel.publish(name, b"new")
    received = read(channel, name, datetime.fromtimestamp(second, UTC))
    channel.wait(lambda: received)
    assert bodies(received) == [b"new"]


def test_a_bound_stream_keeps_the_address_and_the_properties(channel):
    name, exchange = filled(channel), channel.exchange("topic")
    channel.queue_bind(name, exchange, "a.*")
    properties = {"message_id": "m", "content_type": "text/plain", "correlation_id": "c", "timestamp": 7}
    channel.publish("b.x", b"not bound", exchange=exchange)
    channel.publish("a.x", b"kept", exchange=exchange, headers={"n": 1, "x-stream-offset": 99}, **properties)
    channel.queue_unbind(name, exchange, "a.*")
    channel.publish("a.x", b"unbound", exchange=exchange)
    channel.publish(name, b"end")
    received = read(channel, name, "first")
    channel.wait(lambda: len(received) == 2)
    kept = received[0]
    assert bodies(received) == [b"kept", b"end"]
    assert (kept.method.exchange, kept.method.routing_key, kept.method.redelivered) == (exchange, "a.x", False)
    assert {field: getattr(kept.properties, field) for field in properties} == properties
    assert (kept.headers["n"], kept.headers["x-stream-offset"]) == (1, 0)


def test_any_settlement_is_credit_and_removes_nothing(channel):
    name = filled(channel, 8)
    received = read(channel, name, "first", prefetch=2)
    steps = (
        lambda tag: channel.basic_ack(tag, multiple=True),
        lambda tag: channel.basic_nack(tag, multiple=True, requeue=True),
        lambda tag: channel.basic_nack(tag, multiple=True, requeue=False),
    )
    for number, settle in enumerate(steps, 1):
        channel.wait(lambda number=number: len(received) >= 2 * number)
        # Another reader gets to the end meanwhile, so this one would have too.
        other = channel.another()
        again = read(other, name, "first")
        other.wait(lambda again=again: len(again) == 8)
        assert len(received) == 2 * number
        settle(received[-1].tag)
    channel.wait(lambda: len(received) == 8)
    assert offsets(received) == list(range(8))


def test_a_cancelled_reader_gets_no_more_and_may_still_acknowledge(channel):
    name = filled(channel, 2)
    received = read(channel, name, "first", prefetch=1)
    channel.wait(lambda: received)
    channel.basic_cancel(received[0].method.consumer_tag)
    channel.basic_ack(received[0].tag)
    again = read(channel, name, "first")
    channel.wait(lambda: len(again) == 2)
    assert len(received) == 1


def test_declaring_again(channel):
    limits = {"max_age": "7D", "max_length_bytes": 1_000_000, "stream_max_segment_size_bytes": 100_000}
    name = filled(channel, 1, **limits)
    assert channel.queue_declare(name, durable=True, arguments=STREAM | x_arguments(**limits)).method.queue == name
    assert channel.queue_declare(name, passive=True).method.queue == name
    for changed, word in (({"max_age": "1D"}, "x-max-age"), ({"max_length_bytes": 5}, "x-max-length-bytes")):
        with channel.refused(406, f"inequivalent arg '{word}'") as other:
            other.queue_declare(name, durable=True, arguments=STREAM | x_arguments(**limits | changed))
    for taken, arguments in ((filled(channel), {"x-queue-type": "classic"}), (channel.queue(), STREAM)):
        with channel.refused(406, "inequivalent arg 'x-queue-type'") as other:
            other.queue_declare(taken, durable=True, arguments=arguments)


def test_deleting_a_stream_cancels_its_readers(channel):
    name, cancelled = filled(channel, 1), []
    channel.add_on_cancel_callback(cancelled.append)
    received = read(channel, name, "first")
    channel.wait(lambda: received)
    channel.another().queue_delete(name)
    channel.wait(lambda: cancelled)
    with channel.refused(404) as other:
        other.queue_declare(name, passive=True)


def test_what_a_stream_cannot_be(channel):
    for options, word in (
        ({"durable": False}, "non-durable"),
        ({"exclusive": True}, "exclusive"),
        ({"auto_delete": True}, "auto-delete"),
        ({"queue": ""}, "server-named"),
        ({"arguments": STREAM | {"x-message-ttl": 5}}, "x-message-ttl"),
        ({"arguments": STREAM | {"x-dead-letter-exchange": "x"}}, "x-dead-letter-exchange"),
    ):
        with channel.refused(406, word) as other:
            other.queue_declare(**{"queue": unique(), "durable": True, "arguments": STREAM} | options)


def test_a_reader_needs_a_prefetch_and_an_offset_needs_a_stream(channel):
    name, queue = filled(channel), channel.queue()
    with channel.refused(406, "consumer prefetch count is not set") as other:
        other.listen(name)
    with channel.refused(406, "x-stream-offset") as other:
        read(other, queue, "first")


def test_a_malformed_age_or_offset_closes_only_the_channel(own):
    name = filled(own)
    for value in ("soon", "5", True):
        with own.refused(406, "invalid arg 'x-max-age'") as other:
            filled(other, max_age=value)
        with own.refused(406, "invalid arg 'x-stream-offset'") as other:
            read(other, name, value)


@pytest.mark.parametrize(
    ("what", "act"),
    [
        ("automatic acknowledgement", lambda channel, name: channel.listen(name, auto_ack=True)),
        ("basic.get", lambda channel, name: channel.basic_get(name)),
        ("queue.purge", lambda channel, name: channel.queue_purge(name)),
        ("global qos", lambda channel, name: (channel.basic_qos(0, 5, True), channel.listen(name))),
    ],
)
def test_what_streams_do_not_support(channel, what, act):
    name = filled(channel, 1)
    with channel.refused(540, what) as other:
        other.basic_qos(prefetch_count=1)
        act(other, name)


async def test_aio_pika_resumes_after_the_last_offset_that_it_saw(broker):
    async def take(stream, offset, count):
        taken = []
        async with asyncio.timeout(30), stream.iterator(arguments={"x-stream-offset": offset}) as messages:
            async for message in messages:
                await message.ack()
                taken.append((message.headers["x-stream-offset"], message.body))
                if len(taken) == count:
                    break
        return taken

    async with await aio_pika.connect(url(broker)) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=2)
        stream = await channel.declare_queue(unique(), durable=True, arguments=STREAM)
        for number in range(6):
            await channel.default_exchange.publish(aio_pika.Message(b"%d" % number), stream.name)
        first = await take(stream, datetime.now(UTC) - timedelta(hours=1), 3)
        assert first + await take(stream, first[-1][0] + 1, 3) == [(number, b"%d" % number) for number in range(6)]


def test_retention_and_counts_are_exact_here(own):
    name = filled(own, 5, max_length=2)
    received = read(own, name, 0)
    own.wait(lambda: len(received) == 2)
    answer = own.queue_declare(name, passive=True).method
    assert (offsets(received), answer.message_count, answer.consumer_count) == ([3, 4], 2, 1)
    by_bytes = filled(own, max_length_bytes=2500)
    own.publish(by_bytes, *[b"x" * 1000] * 5)
    assert own.count(by_bytes) == 2
    own.wait_for_count(filled(own, 1, max_age="50ms"), 0)


def test_the_offset_survives_headers_that_fill_the_frame(site, own, open_channel):
    name = filled(own)
    own.publish(name, headers={f"{number:x}": True for number in range(2000)})
    narrow = open_channel(site, frame_max=8192)
    received = read(narrow, name, "first")
    narrow.wait(lambda: received)
    assert offsets(received) == [0]
    assert received[0].headers["x-omitted-headers"]["count"]
