"""What is crossdock's own: commits, crashes, limits, listeners and what is not built."""

import gzip
import struct
import time

import pytest
from rstream import AMQPMessage, OffsetType, amqp_decoder, schema

from broker.streams.offsets import MAX_OFFSETS
from tests.adapters.rabbit_stream.clients import (
    NO_STREAM,
    OK,
    PRECONDITION,
    TOO_LARGE,
    UNKNOWN_FRAME,
    RefusedError,
    frame,
    text,
)
from tests.adapters.rabbit_stream.conftest import PROTOCOLS
from tests.adapters.rabbit_stream.test_behaviour import read_over_amqp
from tests.gateway.reload.operating import reload
from tests.support import faults
from tests.support.certificates import Authority
from tests.support.mqtt import MqttClient
from tests.support.ports import is_listening
from tests.support.wait import wait_until

ROUTES = """
streams:
  small: {max_length: 3, overflow: reject}
"""
FILTERED = frame(2, struct.pack(">BIQ", 0, 1, 1) + text("value") + b"\0\0\0\1x", version=2)


@pytest.fixture(scope="module")
def fragile(make_module_site):
    return make_module_site(ROUTES, PROTOCOLS, launcher=faults.LAUNCHER)


@pytest.fixture
def client(connect, crossdock, name):
    client = connect(crossdock, frame_max=0)
    client.create(name)
    client.declare(name)
    return client


def batch(number, bodies, compression=0, pack=bytes, size=None):
    """A publish of one sub-entry batch."""
    plain = b"".join(struct.pack(">I", len(body)) + body for body in bodies)
    data = pack(plain)
    head = struct.pack(">BIQBHII", 0, 1, number, 0x80 | compression << 4, len(bodies), size or len(plain), len(data))
    return frame(2, head + data)


def status_of(site, stream):
    return next(each for each in site.http("GET", "/v1/status").json()["streams"] if each["name"] == stream)


def test_nothing_is_confirmed_before_the_commit_and_a_crash_keeps_ids_and_messages_together(fragile, connect, name):
    client, disk = connect(fragile), faults.Faults(fragile)
    client.create(name)
    client.declare(name, "p")
    client.send(schema.StoreOffset("r", name, 41))
    client.publish({1: b"one"})
    with disk.commits_held(b"unlucky"):
        client.send_messages({2: b"unlucky"})
        disk.wait_for_held_commit()
        client.send_messages({2: b"unlucky"})
        assert not client.has_heard(schema.PublishConfirm)
        fragile.kill()
    client = connect(fragile.start())
    assert client.call(schema.QueryPublisherSequence, "p", name).sequence == 1
    assert client.call(schema.QueryOffset, "r", name).offset == 41
    client.declare(name, "p")
    assert client.publish({1: b"one", 2: b"two"}) == {1: OK, 2: OK}
    client.subscribe(name)
    assert client.take(2) == {0: b"one", 1: b"two"}


def test_a_full_stream_refuses_whole_batches_and_a_refused_id_is_no_repeat(fragile, connect):
    client = connect(fragile)
    client.declare("small", "p")
    client.publish({1: b"a"})
    client.send(batch(2, [b"x"] * 3))
    assert client.outcomes(1) == {2: PRECONDITION}
    assert client.publish({3: b"c"}) == {3: OK}
    fragile.restart(hard=True)
    client = connect(fragile)
    client.declare("small", "p")
    for _ in range(2):
        assert client.publish({2: b"b"}) == {2: OK}
    assert client.publish({4: b"d"}) == {4: PRECONDITION}
    client.subscribe("small")
    assert list(client.take(3).values()) == [b"a", b"c", b"b"]


def test_publishes_wait_while_the_disk_is_low_and_reading_goes_on(fragile, connect, name):
    client, disk = connect(fragile), faults.Faults(fragile)
    client.create(name)
    client.declare(name)
    client.publish({1: b"before"})
    size = fragile.log_size()
    disk.set_free_space(0)
    try:
        wait_until(lambda: "blocked" in fragile.log(size))
        client.send_messages({2: b"after"})
        client.subscribe(name)
        assert client.chunk() == {0: b"before"}
        assert not client.has_heard(schema.PublishConfirm)
        assert status_of(fragile, name)["messages"] == 1
    finally:
        disk.set_free_space(None)
    assert (client.outcomes(1), client.chunk()) == ({2: OK}, {1: b"after"})


def test_postponed_batches_count_as_what_they_unpack_to(fragile, connect, name):
    client, other, disk = connect(fragile), connect(fragile), faults.Faults(fragile)
    client.create(name)
    client.declare(name)
    size = fragile.log_size()
    disk.set_free_space(0)
    try:
        wait_until(lambda: "blocked" in fragile.log(size))
        client.send(batch(1, [bytes(2 << 20)], 1, gzip.compress) + frame(13, bytes(4) + text(name + "2")))
        other.has_heard(schema.Close)  # the round trips let the site read it
        assert other.code(schema.QueryOffset, "r", name + "2") == NO_STREAM  # nothing more is parsed
    finally:
        disk.set_free_space(None)
    assert client.outcomes(1) == {1: OK}
    assert client.expect(schema.CreateResponse).response_code == OK


def test_the_loop_gets_a_turn_between_batches_that_store_nothing(client, name):
    client.call(schema.DeletePublisher, 0)
    client.declare(name, "p")
    client.publish({1: b"first"})
    repeat = batch(1, [bytes(1 << 20)], 1, gzip.compress)
    client.send(repeat * 20 + frame(15, bytes(8)))
    assert isinstance(client.read(), schema.PublishConfirm)  # within one turn, the metadata would come first


def test_a_refusal_counts_each_message_and_frees_its_id(client, crossdock, name):
    def refused():
        return crossdock.http("GET", "/v1/status").json()["drops"].get("refused", 0)

    before = refused()
    client.call(schema.DeletePublisher, 0)
    client.declare(name, "p")
    client.send(FILTERED + batch(2, [b"snappy"] * 3, compression=2))
    assert client.outcomes(2) == {1: PRECONDITION, 2: PRECONDITION}
    assert refused() - before == 4
    client.publish({3: b"c", 1: b"a", 2: b"b"})
    assert status_of(crossdock, name)["messages"] == 3


def test_a_refused_id_is_stored_however_many_were_refused_since(client, crossdock, name):
    client.call(schema.DeletePublisher, 0)
    client.declare(name, "p")
    for number in range(1, 240, 2):
        client.send(batch(number, [b"snappy"], compression=2))
        assert client.outcomes(1) == {number: PRECONDITION}
        client.publish({number + 1: b"taken"})
    client.publish(dict.fromkeys(range(1, 240, 2), b"again"))
    assert status_of(crossdock, name)["messages"] == 240


def test_the_names_of_a_stream_are_bounded(client, name):
    order = [*range(MAX_OFFSETS), 0, MAX_OFFSETS]
    client.send(b"".join(frame(10, text(str(n)) + text(name) + bytes(8)) for n in order))
    assert [client.code(schema.QueryOffset, str(n), name) for n in (0, 1, 2, MAX_OFFSETS)] == [OK, 19, OK, OK]
    client.call(schema.Delete, name)


def test_retention_arguments_apply(connect, crossdock, name):
    client = connect(crossdock)
    for arguments in ({"max-length-bytes": "much"}, {"max-age": "soon"}, {"max-age": "7"}):
        assert client.create(name, arguments) == PRECONDITION
    assert client.create(name, {"max-length-bytes": 2500, "stream-max-segment-size-bytes": 1000}) == OK
    client.declare(name)
    client.publish(dict.fromkeys(range(5), bytes(1000)))
    client.subscribe(name, OffsetType.OFFSET, 0)
    assert list(client.take(2)) == [3, 4]
    assert client.stats(name)["first_chunk_id"] == 3


def test_chunks_fit_the_frame_size_and_the_credit(client, connect, crossdock, name):
    bodies = {n: bytes([n]) * 400 for n in range(40)} | {40: bytes(5000)}
    client.publish(bodies)
    reader, chunks = connect(crossdock, frame_max=1024), []
    reader.subscribe(name, credit=0)
    for _ in range(21):
        assert not reader.has_heard(schema.Deliver)
        reader.send(schema.Credit(0, 1))
        chunks.append(reader.chunk())
    assert [len(chunk) for chunk in chunks] == [2] * 20 + [1]
    assert {offset: body for chunk in chunks for offset, body in chunk.items()} == bodies


def test_a_reader_that_stops_is_sent_no_more_and_shows_with_its_lag(client, connect, crossdock, name):
    reader = connect(crossdock)
    reader.subscribe(name, options={"name": "slow"})
    for number in range(24):
        client.publish({number: bytes(1 << 20)})
    [shown] = status_of(crossdock, name)["readers"]
    assert (shown["name"], shown["kind"]) == ("slow", "stream")
    assert shown["lag"] > 0
    assert list(reader.take(24)) == list(range(24))
    listed = crossdock.http("GET", "/api/connections").json()
    assert any(each["client_properties"].get("connection_name") == "tester" for each in listed)
    wait_until(lambda: b'connections{protocol="stream",site="local"} 2.0' in crossdock.http("GET", "/metrics").body)
    reader.close()
    wait_until(lambda: not status_of(crossdock, name)["readers"])
    client.call(schema.Delete, name)


def test_mqtt_feeds_it_and_amqp_reads_plain_bytes(client, crossdock, name):
    client.subscribe("readings", OffsetType.NEXT)
    with MqttClient(crossdock.port("mqtt")) as device:
        device.publish("sensors/a", b"21.5", qos=1)
    [data] = client.chunk().values()
    assert amqp_decoder(data).body == b"21.5"
    client.publish({1: b"not sections"})
    assert read_over_amqp(crossdock, name, 0)[1] == b"not sections"


def test_what_is_not_built_is_refused(client, name):
    for options in ({"single-active-consumer": "true", "name": "n"}, {"filter.0": "x"}):
        with pytest.raises(RefusedError, match="17"):
            client.subscribe(name, options=options)
    assert client.code(schema.CreateSuperStream, "super", ["a"], ["1"], []) == PRECONDITION
    assert client.code(schema.DeleteSuperStream, "super") == NO_STREAM
    assert client.code(schema.SuperStreamRoute, "1", "super") == NO_STREAM
    assert client.call(schema.ExchangeCommandVersionRequest, []).command_versions[1].max_version == 1
    client.send(FILTERED)
    client.send(batch(2, [b"snappy"], compression=2))
    assert client.outcomes(2) == {1: PRECONDITION, 2: PRECONDITION}
    assert client.stats(name)["committed_offset"] == -1


def test_the_cause_of_a_failed_precondition_is_logged(make_site, connect):
    site = make_site("queues: {taken: {}}", ("stream",))
    client = connect(site)
    assert {client.create("amq.x"), client.create("taken"), client.create("s", {"max-age": "soon"})} == {PRECONDITION}
    wait_until(lambda: site.log().count("refused the stream command CREATE") == 3)
    assert all(cause in site.log() for cause in ("are reserved", "'taken'", "`max-age`"))


def test_a_bad_message_fails_alone(client, name):
    client.send(batch(1, [b"not gzip"], 1))
    client.send(batch(2, [bytes(100_000)], 1, gzip.compress, size=10))
    client.send(batch(3, [b"x"], 1, gzip.compress, size=1 << 30))
    client.send_messages({4: bytes((2 << 20) + 1), 5: b"good"})
    assert client.outcomes(5) == {1: UNKNOWN_FRAME, 2: UNKNOWN_FRAME, 3: TOO_LARGE, 4: TOO_LARGE, 5: OK}
    client.subscribe(name)
    assert client.chunk() == {0: b"good"}


@pytest.mark.parametrize(
    ("data", "code", "cause"),
    [
        (b"\x7f\xff\xff\xff", TOO_LARGE, "larger than the limit"),
        (bytes(4), UNKNOWN_FRAME, "past its end"),
        (frame(2, b"\0\xff\xff\xff\xff"), TOO_LARGE, "longer than the limit"),
        (frame(14, bytes(4) + b"\0\1\xff"), UNKNOWN_FRAME, "not UTF-8"),
        (frame(23, b"x"), UNKNOWN_FRAME, "follow the last field"),
        (frame(21, bytes(4) + text("/")), UNKNOWN_FRAME, "after the connection was open"),
        (frame(10, text("r" * 300) + text("readings") + bytes(8)), PRECONDITION, "256 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_ends_the_connection_after_its_confirms(client, data, code, cause):
    client.send(batch(1, [bytes(AMQPMessage(body=b"kept"))]) + data)
    assert client.read().publishing_ids == [1]
    goodbye = client.read()
    assert goodbye.code == code
    assert cause in goodbye.reason
    with pytest.raises(EOFError):
        client.read()


def test_nothing_is_served_before_the_login(dial, connect, crossdock):
    for data, code in ((frame(14, bytes(4) + text("readings")), UNKNOWN_FRAME), (b"GET / HTTP/1.1\r\n", TOO_LARGE)):
        client = dial(crossdock.port("stream"))
        client.send(data)
        assert client.read().code == code
    with pytest.raises(RefusedError, match="7"):
        connect(crossdock, mechanism="EXTERNAL")


def test_a_silent_client_is_dropped(connect, crossdock):
    assert "sent nothing" in connect(crossdock, heartbeat=1).expect(schema.Close).reason


def test_listeners_come_and_go_with_reloads(make_site, dial, tmp_path):
    def advertised(client):
        [broker] = client.ask(schema.Metadata, ["s"]).brokers
        return broker.host, broker.port

    authority = Authority(tmp_path)
    server = authority.issue()
    off = """
    users:
      guest: {password: guest, role: admin, certificate: true}
      slow: {password: slow, rate: {publish: 100/s}}
    auth: {certificate: true}
    streams: {s: {}}
    listen:
      http: ${HTTP_PORT}
    """
    site = make_site(off + "# ${ANY_PORT} ${TOLD_PORT} ${TLS_PORT}", auth=("guest", "guest"))
    assert not is_listening(site.port("any"))
    tls = f"{{{server.yaml}, ca: {authority.file}, verify_client: true}}"
    on = '  stream: ["0.0.0.0:${ANY_PORT}", {address: "${TOLD_PORT}", advertise: "front.example:15552"}, '
    reload(site, off + on + '{address: "${TLS_PORT}", tls: ' + tls + "}]")
    client = dial(site.port("any")).open("slow", "slow")
    assert advertised(client) == ("127.0.0.1", site.port("any"))
    assert advertised(dial(site.port("told")).open()) == ("front.example", 15552)
    certified = dial(site.port("tls"), tls=authority.trusting(authority.issue("guest"))).open(mechanism="EXTERNAL")
    assert advertised(certified) == ("127.0.0.1", site.port("tls"))

    client.declare("s")
    began = time.monotonic()
    client.publish(dict.fromkeys(range(150), b"m"))
    client.publish({150: b"m"})
    assert time.monotonic() - began > 0.4

    reload(site, off)
    assert "a reload" in client.expect(schema.Close).reason
    assert not is_listening(site.port("any"))
