"""The handshake, heartbeats, limits and broken input."""

import struct

import pytest
from pika.exceptions import ProbableAccessDeniedError, ProbableAuthenticationError

from adapters.amqp import content, frames
from adapters.amqp.content import join_properties
from adapters.amqp.frames import frame
from adapters.amqp.methods import Method, encode_method
from adapters.amqp.tables import MAX_DEPTH, encode_table, long
from tests.adapters.amqp.server.support import Bare, connect, publish_frames
from tests.support.wait import wait_until

PUBLISH = encode_method(1, Method.BASIC_PUBLISH, "", b"nowhere", False, False)


def header(size, properties=b"\0\0", channel=1):
    return frame(frames.HEADER, channel, struct.pack(">HHQ", 60, 0, size) + properties)


def nested(depth):
    table = b""
    for _ in range(depth - 1):
        table = b"\1kF" + long(table)
    return join_properties({content.HEADERS: table})


@pytest.fixture(scope="module")
def closed_site(make_module_site):
    routes = """
        users:
          admin: {password: admin}
        limits: {message_size: 1MiB, memory: 128MiB}
        vhosts:
          other: {queues: {q: {}}}
    """
    return make_module_site(routes, ["amqp"])


@pytest.fixture(params=["closed_site", "rabbitmq"])
def guarded(request):
    return request.getfixturevalue(request.param)


def test_the_greeting(broker):
    with Bare(broker) as bare:
        major, minor, properties, mechanisms, _ = bare.log_in().greeting
        assert bare.expect(Method.CONNECTION_TUNE) == [2047, 131_072, 60]
    assert (major, minor) == (0, 9)
    assert {b"PLAIN", b"AMQPLAIN"} <= set(mechanisms.split())
    assert {name for name, is_on in properties["capabilities"].items() if is_on} == {
        "publisher_confirms",
        "exchange_exchange_bindings",
        "basic.nack",
        "consumer_cancel_notify",
        "connection.blocked",
        "consumer_priorities",
        "authentication_failure_close",
        "per_consumer_qos",
        "direct_reply_to",
    }


def test_logins(guarded):
    for password, answer in (("admin", Method.CONNECTION_TUNE), ("wrong", Method.CONNECTION_CLOSE)):
        with Bare(guarded) as bare:
            bare.log_in(b"AMQPLAIN", encode_table({"LOGIN": "admin", "PASSWORD": password})).expect(answer)
    with pytest.raises(ProbableAuthenticationError, match=r"403.*ACCESS_REFUSED - Login was refused"):
        connect(guarded, ("admin", "wrong"))
    with pytest.raises(ProbableAccessDeniedError, match=r"530.*NOT_ALLOWED - vhost .?nowhere.? not found"):
        connect(guarded, virtual_host="nowhere")


def test_a_vhost_that_is_not_granted(closed_site):
    with pytest.raises(ProbableAccessDeniedError, match=r"530.*access to vhost 'other' refused for user 'admin'"):
        connect(closed_site, virtual_host="other")


def test_update_secret(channel):
    channel.connection.update_secret("admin", "renewed")
    assert channel.count(channel.queue()) == 0


@pytest.mark.parametrize("greeting", [b"AMQP\1\1\0\x0a", b"AMQP\2\1\0\0", b"GET / HTTP/1.1\r\n\r\n", b"\x16"])
def test_another_protocol_is_told_ours(site, greeting):
    with Bare(site) as bare:
        bare.write(greeting)
        assert bare.file.read() == frames.PROTOCOL_HEADER


def test_a_silent_client_hears_heartbeats_and_is_dropped(broker, channel):
    queue = channel.queue()
    channel.publish(queue, b"held")
    with Bare(broker) as bare:
        bare.open(heartbeat=1).send(1, Method.BASIC_GET, queue, False)
        bare.expect(Method.BASIC_GET_OK)
        assert [bare.frame()[0] for _ in range(3)] == [frames.HEADER, frames.BODY, frames.HEARTBEAT]
        assert channel.take(queue).method.redelivered


def test_heartbeats_keep_a_connection(site, open_channel):
    channel = open_channel(site, heartbeat=1)
    channel.connection.sleep(3.2)
    assert channel.count(channel.queue()) == 0


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        pytest.param(frame(frames.METHOD, 1, b"\0\x5a\0\x0a")[:-1] + b"!", 501, id="no end mark"),
        pytest.param(frame(9, 1, b""), 501, id="unknown frame type"),
        pytest.param(frames.START.pack(frames.BODY, 1, 1 << 30), 501, id="huge frame"),
        pytest.param(frame(frames.HEARTBEAT, 1, b""), 505, id="heartbeat on a channel"),
        pytest.param(frame(frames.METHOD, 1, Method.QUEUE_DECLARE.to_bytes(4) + b"\0\0\x09q"), 501, id="cut arguments"),
        pytest.param(encode_method(2, Method.TX_SELECT), 504, id="unopened channel"),
        pytest.param(encode_method(1, Method.CHANNEL_OPEN, b""), 504, id="opened twice"),
        pytest.param(header(0), 505, id="header without publish"),
        pytest.param(PUBLISH + PUBLISH, 505, id="method within content"),
        pytest.param(PUBLISH + frame(frames.BODY, 1, b"x"), 505, id="body without header"),
        pytest.param(encode_method(1, Method.BASIC_PUBLISH, "", b"", False, True) + header(0), 540, id="immediate"),
    ],
)
def test_broken_input_ends_only_its_connection(broker, channel, sent, code):
    with Bare(broker) as bare:
        bare.open().write(sent)
        bare.expect_close(code)
    channel.sync()


@pytest.mark.parametrize(
    ("sent", "code", "text"),
    [
        (frame(frames.METHOD, 1, b"\0\x3c\0\x01"), 503, "unknown method 1 of class 60"),
        (PUBLISH + header(1) + frame(frames.BODY, 1, b"xx"), 501, "longer than the 1 bytes"),
        (encode_method(17, Method.CHANNEL_OPEN, b""), 530, "channel_max of 16"),
        (frame(frames.METHOD, 1, b"\0"), 501, "too short"),
        (PUBLISH + header(0, b"\x80\0\x09cut"), 501, "properties do not fit"),
        (PUBLISH + header(0, b"\x20\0" + long(b"\1k?")), 501, "unknown field type '?'"),
        (PUBLISH + header(0, nested(MAX_DEPTH + 1)), 502, "deeper than 32"),
        (PUBLISH + header((1 << 20) + 1), 406, "message size 1048577 is larger than configured max size 1048576"),
        (frame(frames.METHOD, 1, Method.QUEUE_PURGE.to_bytes(4) + b"\0\0\1\xff\0"), 406, "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause_and_keeps_what_came_before(closed_site, open_channel, sent, code, text):
    channel = open_channel(closed_site)
    queue = channel.queue()
    with Bare(closed_site) as bare:
        bare.open().write(publish_frames(queue, b"kept", nested(MAX_DEPTH)) + sent + publish_frames(queue, b"late"))
        assert text in bare.expect_close(code)
    assert channel.drain(queue) == [b"kept"]


@pytest.mark.parametrize("tuning", [(2048, 131_072), (1, 131_073), (1, 4095)])
def test_tuning_past_the_limits(site, tuning):
    with Bare(site) as bare:
        bare.log_in().expect(Method.CONNECTION_TUNE)
        bare.send(0, Method.CONNECTION_TUNE_OK, *tuning, 0)
        bare.expect_close(530)


def test_nothing_is_served_before_the_login(closed_site):
    for early in (
        encode_method(0, Method.CONNECTION_OPEN, "/", b"", False),
        encode_method(1, Method.CHANNEL_OPEN, b""),
    ):
        with Bare(closed_site) as bare:
            bare.write(frames.PROTOCOL_HEADER + early)
            bare.expect(Method.CONNECTION_START)
            bare.expect(Method.CONNECTION_CLOSE)
            bare.send(0, Method.CONNECTION_CLOSE_OK)
            assert bare.file.read() == b""


def test_a_consumer_tag_cannot_be_used_twice(broker, channel):
    with Bare(broker) as bare:
        bare.open().write(2 * encode_method(1, Method.BASIC_CONSUME, channel.queue(), b"tag", *[False] * 3, True, {}))
        assert "attempt to reuse consumer tag 'tag'" in bare.expect_close(530)


def test_open_transactions_and_unfinished_messages_are_bounded(closed_site):
    with Bare(closed_site) as bare:
        bare.open().send(1, Method.TX_SELECT)
        bare.expect(Method.TX_SELECT_OK)
        for _ in range(3):  # Committing gives the room back.
            bare.write(8 * publish_frames("nowhere", bytes(1 << 20)) + encode_method(1, Method.TX_COMMIT))
            bare.expect(Method.TX_COMMIT_OK)
        bare.write(10 * publish_frames("nowhere", bytes(1 << 20)))
        assert "more than 9786709 bytes" in bare.expect_close(506)
    with Bare(closed_site) as bare:
        bare.open(channel_max=64)
        for number in range(2, 40):
            bare.send(number, Method.CHANNEL_OPEN, b"")
            bare.expect(Method.CHANNEL_OPEN_OK)
        for number in range(2, 40):
            bare.write(publish_frames("nowhere", bytes(8 * 131_064), channel=number)[:-131_072])
        bare.expect_close(506)


def test_frames_of_two_channels_may_mix_and_arrive_byte_by_byte(broker, channel):
    queue = channel.queue()
    with Bare(broker) as bare:
        bare.open().send(2, Method.CHANNEL_OPEN, b"")
        sent = b""
        for make in (
            lambda n: encode_method(n, Method.BASIC_PUBLISH, "", queue.encode(), False, False),
            lambda n: header(4, channel=n),
            lambda n: frame(frames.BODY, n, b"%d<" % n) + frame(frames.HEARTBEAT, 0, b""),
            lambda n: frame(frames.BODY, n, b">%d" % n),
        ):
            sent += make(1) + make(2)
        for byte in sent:
            bare.write(bytes([byte]))
        channel.wait_for_count(queue, 2)
    assert sorted(channel.drain(queue)) == [b"1<>1", b"2<>2"]


def test_a_channel_number_can_be_used_again_after_an_error(broker):
    with Bare(broker) as bare:
        bare.open().send(1, Method.BASIC_GET, "nowhere", True)
        assert bare.expect(Method.CHANNEL_CLOSE)[2] == Method.BASIC_GET
        bare.write(publish_frames("ignored", b"x"))
        bare.send(1, Method.CHANNEL_CLOSE_OK)
        bare.send(1, Method.CHANNEL_OPEN, b"")
        bare.expect(Method.CHANNEL_OPEN_OK)


def test_a_consumer_that_stops_reading_leaves_the_rest_in_the_queue(site, own):
    queue = own.queue()
    with Bare(site, receive_buffer=4096) as stuck:
        stuck.open().send(1, Method.BASIC_CONSUME, queue, b"", False, True, False, False, {})
        stuck.expect(Method.BASIC_CONSUME_OK)
        own.publish(queue, *[bytes(500_000)] * 40)
        assert own.count(queue) > 10
        assert [stuck.expect(Method.BASIC_DELIVER)[1] for _ in range(40)] == list(range(1, 41))


def test_get_waits_for_a_client_that_does_not_read_and_refuses_one_that_does_not_acknowledge(closed_site, open_channel):
    channel = open_channel(closed_site)
    queue = channel.queue()
    channel.publish(queue, *[bytes(1 << 20)] * 24)
    with Bare(closed_site, receive_buffer=64 << 10) as bare:
        bare.open().write(encode_method(1, Method.BASIC_GET, queue, True) * 12)
        wait_until(lambda: channel.count(queue) < 24)
        assert min(channel.count(queue) for _ in range(100)) > 12
        for _ in range(12):
            bare.expect(Method.BASIC_GET_OK)
    channel.basic_ack(channel.take(queue, auto_ack=False).tag)
    for _ in range(8):
        channel.take(queue, auto_ack=False)
    with channel.refused(506, "unacknowledged messages from basic.get") as another:
        another.basic_get(queue)
    assert open_channel(closed_site).queue_delete(queue).method.message_count == 11
