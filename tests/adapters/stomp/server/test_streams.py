"""Streams over STOMP. What takes `connect` runs against RabbitMQ too."""

import time

import pytest

from tests.adapters.stomp.server.clients import StompRefusal, unique
from tests.support.wait import wait_until

STREAM = {"x-queue-type": "stream", "x-max-age": "1h", "durable": "true", "auto-delete": "false"}
PREFETCH = {"prefetch-count": "100"}


def filled(client, count):
    name = unique()
    for number in range(count):
        client.send(f"/queue/{name}", b"%d" % number, STREAM | {"persistent": "true"})
    return f"/amq/queue/{name}"


def seen(client, count):
    return [(int(frame.headers["x-stream-offset"]), frame.body) for frame in (client.take() for _ in range(count))]


def numbered(first, end):
    return [(number, b"%d" % number) for number in range(first, end)]


def test_each_reader_starts_where_its_offset_says(connect):
    client = connect()
    stream = filled(client, 3)
    second = int(time.time()) + 1
    wait_until(lambda: time.time() > second + 0.05)
    client.send(stream, b"3")
    cases = {"first": 0, "last": 3, "next": 4, None: 4, "offset=2": 2, "timestamp=1": 0, f"timestamp={second}": 3}
    readers = {offset: connect() for offset in cases}
    for offset, reader in readers.items():
        reader.subscribe(stream, "client", PREFETCH | ({"x-stream-offset": offset} if offset else {}))
    wait_until(lambda: readers["last"].messages.qsize())
    client.send(stream, b"4")
    for offset, first in cases.items():
        assert seen(readers[offset], 5 - first) == numbered(first, 5), offset


@pytest.mark.parametrize("mode", ["client", "client-individual"])
def test_ack_and_nack_are_credit_and_remove_nothing(connect, mode):
    client, other = connect(), connect()
    stream = filled(client, 6)
    client.subscribe(stream, mode, {"prefetch-count": "2", "x-stream-offset": "first"})
    for settle in (client.ack, client.nack):
        frames = [client.take(), client.take()]
        other.subscribe(stream, "client", PREFETCH | {"x-stream-offset": "first"})
        assert seen(other, 6) == numbered(0, 6)
        assert client.messages.empty()
        for frame in frames[-1:] if mode == "client" else frames:
            settle(frame)
    assert seen(client, 2) == numbered(4, 6)


def test_a_subscription_declares_and_binds_a_stream_that_outlives_it(connect):
    client, topic, name = connect(), f"/topic/{unique()}", unique()
    client.subscribe(topic, "client", STREAM | PREFETCH | {"x-queue-name": name})
    client.send(topic, b"0", {"unit": "C"})
    frame = client.take()
    assert (frame.headers["destination"], frame.headers["unit"], frame.headers["redelivered"]) == (topic, "C", "false")
    client.disconnect()
    client = connect()
    client.send(topic, b"1")
    client.subscribe(f"/queue/{name}", "client", STREAM | PREFETCH | {"x-stream-offset": "first"})
    assert seen(client, 2) == numbered(0, 2)


def test_a_reader_needs_a_prefetch_acknowledgements_and_a_stream(connect):
    stream, queue = filled(connect(), 1), f"/queue/{unique()}"
    connect().send(queue)
    for source, mode, headers, cause in (
        (stream, "client", {}, "prefetch count is not set"),
        (queue, "client", PREFETCH | {"x-stream-offset": "first"}, "stream"),
    ):
        with pytest.raises(StompRefusal, match=cause):
            connect().subscribe(source, mode, headers)


def test_the_offsets_and_refusals_that_only_crossdock_has(connect_here):
    client, missing = connect_here(), unique()
    stream = filled(client, 3)
    for offset, first in (("1", 1), ("10m", 0), ("2001-01-01T00:00:00Z", 0)):
        name = client.subscribe(stream, "client", PREFETCH | {"x-stream-offset": offset})
        assert seen(client, 3 - first) == numbered(first, 3)
        client.call("unsubscribe", name)
    for source, mode, headers, cause in (
        (stream, "auto", PREFETCH, "automatic acknowledgement not supported"),
        (stream, "client", PREFETCH | {"x-stream-offset": "soon"}, "must be first, last, next"),
        ("/topic/a", "client", PREFETCH | STREAM, "needs the header 'x-queue-name'"),
        ("/topic/a", "client", PREFETCH | {"x-stream-offset": "first"}, "only for a stream"),
        (f"/queue/{missing}", "client", PREFETCH | {"x-stream-offset": "first"}, "no stream"),
        (f"/queue/{missing}", "client", STREAM, "prefetch count is not set"),
        (f"/amq/queue/{missing}", "client", PREFETCH, "no queue"),  # the refusals above made none
    ):
        with pytest.raises(StompRefusal, match=cause):
            connect_here().subscribe(source, mode, headers)


def test_a_messages_own_offset_header_does_not_pass_for_the_streams(connect_here):
    client = connect_here()
    stream = filled(client, 1)
    client.send(stream, b"1", {"x-stream-offset": "99"})
    client.subscribe(stream, "client", PREFETCH | {"x-stream-offset": "last"})
    assert seen(client, 1) == numbered(1, 2)
