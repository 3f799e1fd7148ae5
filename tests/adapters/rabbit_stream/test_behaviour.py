"""What crossdock and RabbitMQ both do."""

import asyncio
import time

import pytest
from rstream import AMQPMessage, CompressionType, Consumer, OffsetType, Producer, Properties, amqp_decoder, schema

from tests.adapters.rabbit_stream.clients import (
    NO_STREAM,
    NOT_AVAILABLE,
    OK,
    PATIENCE,
    PRECONDITION,
    RefusedError,
    frame,
)
from tests.support import amqp
from tests.support.wait import wait_until


@pytest.fixture(params=["crossdock", "rabbitmq"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def client(connect, broker, name):
    """With a new stream, and the publisher 0 for it."""
    client = connect(broker)
    assert client.create(name) == OK
    client.declare(name)
    return client


def read_over_amqp(broker, stream, offset):
    with amqp.channel(broker) as channel:
        channel.basic_qos(prefetch_count=1)
        return next(channel.consume(stream, arguments={"x-stream-offset": offset}, inactivity_timeout=PATIENCE))[1:]


async def test_a_producer_and_a_consumer_with_batches(broker, name):
    login = {"host": "127.0.0.1", "port": broker.port("stream"), "username": "guest", "password": "guest"}
    heard, confirmed = asyncio.Queue(), asyncio.Queue()
    messages = [AMQPMessage(body=b"%d" % n, application_properties={"n": n}) for n in range(300)]
    async with Producer(**login) as producer, Consumer(**login) as consumer, asyncio.timeout(PATIENCE):
        await producer.create_stream(name, {"max-age": "1h", "max-length-bytes": 10**9})
        await producer.send_batch(name, messages[:100], on_publish_confirm=confirmed.put_nowait)
        await producer.send_sub_entry(name, messages[100:200], on_publish_confirm=confirmed.put_nowait)
        await producer.send_sub_entry(name, messages[200:], CompressionType.Gzip, None, confirmed.put_nowait)
        assert all([(await confirmed.get()).is_confirmed for _ in range(102)])
        await consumer.subscribe(name, lambda body, about: heard.put_nowait((about.offset, body)), initial_credit=1)
        assert [await heard.get() for _ in messages] == list(enumerate(map(bytes, messages)))


def test_creating_and_deleting(connect, broker, name):
    client, limits = connect(broker), {"max-age": "7D", "max-length-bytes": 1000000}
    assert client.create("") == client.create("amq.mine") == PRECONDITION
    assert client.create(name, limits) == OK
    assert client.create(name, limits) == 5
    assert client.create(name, limits | {"max-age": "8D"}) == PRECONDITION
    answer = client.ask(schema.Metadata, [name, "missing"])
    assert {each.name: each.response_code for each in answer.metadata} == {name: OK, "missing": NO_STREAM}
    assert [(each.host, each.port) for each in answer.brokers] == [("127.0.0.1", broker.port("stream"))]
    assert client.opened["advertised_port"] == str(broker.port("stream"))
    assert [client.code(schema.Delete, name) for _ in range(2)] == [OK, NO_STREAM]


def test_any_bytes_come_back_unchanged(client, name):
    sections = bytes(AMQPMessage(body=b"x", properties=Properties(message_id="1"), application_properties={"a": 1}))
    odd = [b"", b"\xff\0", b"\0Su\xb0\0\0\0\1x", b"\0Su\xa0\5x", b"\0Sw\xa1\2hi", b"\0Su\xa0\1x" * 2, bytes(300_000)]
    bodies = dict(enumerate([*odd, sections, sections + b"!", sections[:-1]]))
    assert client.publish(bodies) == dict.fromkeys(bodies, OK)
    client.subscribe(name)
    assert client.take(len(bodies)) == bodies


def test_each_offset_type(client, name):
    def start(number, *where):
        client.subscribe(name, *where, credit=1, number=number)
        return min(client.chunk())

    times = []
    for number in range(3):
        client.publish({number: b"m"})
        times.append(time.time_ns() // 10**6 + 2)
        wait_until(lambda: time.time_ns() // 10**6 > times[-1] + 2)
    assert start(1, OffsetType.FIRST) == 0
    assert start(2, OffsetType.LAST) == 2
    assert start(3, OffsetType.OFFSET, 1) == 1
    assert start(4, OffsetType.TIMESTAMP, times[0]) == 1
    client.subscribe(name, OffsetType.NEXT, number=5)
    client.subscribe(name, OffsetType.OFFSET, 99, number=6)
    client.subscribe(name, OffsetType.TIMESTAMP, times[2] + 10**7, number=7)
    client.publish({3: b"new"})
    assert [client.chunk() for _ in range(3)] == [{3: b"new"}] * 3


def test_a_chunk_takes_one_credit(client, name):
    client.subscribe(name, credit=1)
    client.publish({1: b"a"})
    assert abs(client.expect(schema.Deliver).timestamp / 1000 - time.time()) < PATIENCE
    client.publish({2: b"b"})
    assert not client.has_heard(schema.Deliver)
    client.send(schema.Credit(0, 2))
    assert client.chunk() == {1: b"b"}
    assert [client.code(schema.Unsubscribe, 0) for _ in range(2)] == [OK, 4]
    client.publish({3: b"c"})
    assert not client.has_heard(schema.Deliver)
    client.send(schema.Credit(0, 1))
    assert client.expect(schema.CreditResponse).response_code == 4


def test_a_named_producer_is_deduplicated(client, connect, broker, name):
    assert client.call(schema.QueryPublisherSequence, "p", name).sequence == 0
    client.declare(name, "p", 1)
    assert client.publish({0: b"a", 5: b"b"}, 1) == {0: OK, 5: OK}
    again = connect(broker)
    again.declare(name, "p")
    again.declare(name, "q", 1)
    assert again.call(schema.QueryPublisherSequence, "p", name).sequence == 5
    assert again.publish({3: b"old", 5: b"b", 6: b"c"}) == {3: OK, 5: OK, 6: OK}
    again.publish({1: b"d"}, 1)
    for _ in range(2):
        client.publish({1: b"unnamed"})
    client.subscribe(name)
    assert list(client.take(6).values()) == [b"a", b"b", b"c", b"d", b"unnamed", b"unnamed"]


def test_wrong_ids_and_names(client, name):
    first = schema.OffsetSpec(OffsetType.FIRST)
    client.declare(name, "p", 1)
    client.subscribe(name)
    assert client.code(schema.DeclarePublisher, 0, "", name) == PRECONDITION
    assert client.code(schema.DeclarePublisher, 2, "p", name) == PRECONDITION
    assert client.code(schema.DeclarePublisher, 2, "p" * 300, name) == PRECONDITION
    assert client.code(schema.DeclarePublisher, 2, "", "missing") == NO_STREAM
    assert client.code(schema.Subscribe, 0, name, first, 1, []) == 3
    assert client.code(schema.Subscribe, 1, "missing", first, 1, []) == NO_STREAM
    assert client.code(schema.QueryOffset, "r", "missing") == NO_STREAM
    assert client.code(schema.QueryPublisherSequence, "p", "missing") == NO_STREAM
    assert client.code(schema.SuperStreamPartitions, "missing") == NO_STREAM
    assert [client.code(schema.DeletePublisher, 0) for _ in range(2)] == [OK, 18]
    assert client.publish({4: b"x"}) == {4: 18}


def test_offsets_are_stored_and_go_with_their_stream(client, connect, broker, name):
    assert client.code(schema.QueryOffset, "r", name) == 19
    for offset in (7, 0):
        client.send(schema.StoreOffset("r", name, offset))
        wait_until(lambda: client.ask(schema.QueryOffset, "r", name) == schema.QueryOffsetResponse(7, OK, offset))  # noqa: B023
    other = connect(broker)
    assert (other.code(schema.Delete, name), other.create(name)) == (OK, OK)
    assert other.code(schema.QueryOffset, "r", name) == 19


def test_publishers_and_readers_hear_that_their_stream_has_gone(client, connect, broker, name):
    reader = connect(broker)
    reader.subscribe(name)
    connect(broker).call(schema.Delete, name)
    for each in (client, reader):
        assert each.expect(schema.MetadataUpdate).metadata_info == schema.MetadataInfo(NOT_AVAILABLE, name)
    assert client.publish({1: b"x"}) == {1: 18}
    assert reader.code(schema.Unsubscribe, 0) == 4


def test_stats(client, name):
    assert client.stats(name).items() >= {"first_chunk_id": -1, "committed_chunk_id": -1}.items()
    for number in range(3):
        client.publish({number: b"m"})
    wait_until(lambda: client.stats(name).items() >= {"first_chunk_id": 0, "committed_chunk_id": 2}.items())


def test_amqp_shares_the_messages_and_their_offsets(client, broker, name):
    about = Properties(message_id="one", content_type="text/plain")
    sent = AMQPMessage(body=b"hello", properties=about, application_properties={"place": "Oslo"})
    client.publish({1: bytes(AMQPMessage(body=b"zero")), 2: bytes(sent)})
    got, body = read_over_amqp(broker, name, 1)
    assert (body, got.message_id, got.content_type) == (b"hello", "one", "text/plain")
    assert got.headers.items() >= {"place": "Oslo", "x-stream-offset": 1}.items()
    amqp.publish(broker, name, [b"back"], ids=["two"], headers={"n": 2})
    client.subscribe(name, OffsetType.OFFSET, 2)
    back = amqp_decoder(client.chunk()[2])
    assert (back.body, back.properties.message_id, back.application_properties) == (b"back", b"two", {b"n": 2})


def test_heartbeats_versions_and_closing(connect, broker):
    client = connect(broker, heartbeat=1)
    client.expect(schema.Heartbeat)
    client = connect(broker)
    versions = client.call(schema.ExchangeCommandVersionRequest, [schema.FrameHandlerInfo(2, 1, 2)]).command_versions
    assert (versions[1].key_command, versions[1].min_version) == (2, 1)
    assert client.code(schema.Close, OK, "done") == OK


def test_an_unknown_frame_or_vhost_is_refused(connect, broker):
    client = connect(broker)
    client.send(frame(999))
    assert client.expect(schema.Close).code == 13
    with pytest.raises(RefusedError, match="12"):
        connect(broker, vhost="nowhere")
