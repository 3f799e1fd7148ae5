"""Links to an MQTT broker that the test plays, so that it can refuse, stall, flood and hang up at a chosen moment."""

import contextlib
import struct
import time

import pytest

from tests.adapters.mqtt.remote.support import PINGREQ, SUBSCRIBE, client_of, publish_all, pull, push, resume, routes
from tests.adapters.mqtt.server import raw
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

MIB = 1 << 20
# For a paused link: its buffer refuses the second message.
HOLDS_ONE = "paused: true, buffer: {max_length: 1, overflow: reject}"
# For tests that wait for a heartbeat. The played broker answers pings only while the test reads, so the link may stall.
QUICK = "100ms"


@pytest.fixture
def linked(make_site, broker):
    def start(shovels, remote="", more="", heartbeat="5m"):
        return make_site(routes(broker.port, shovels, f"heartbeat: {heartbeat}, {remote}", more))

    return start


def is_connected(state):
    return state in ("running", "stalled")


def send(site, topic, bodies):
    with client_of(site) as here:
        publish_all(here, topic, bodies)


def test_no_more_is_in_flight_than_the_broker_allows(broker, linked):
    site = linked({"a": push("a"), "b": push("b")}, heartbeat=QUICK)
    call = broker.accept().welcome(b"\x21\0\3")
    for topic in "ab":
        send(site, topic, [b"first"])
        call.answer(call.receive())
    for topic in "ab":
        send(site, topic, numbered(5))
    flying = [call.receive() for _ in range(3)]
    call.expect_nothing()
    for position in range(10):
        call.answer(flying[position])
        if len(flying) < 10:
            flying.append(call.receive())
    for topic in "ab":
        assert [each.payload for each in flying if each.topic == topic.encode()] == numbered(5)
        link_of(site, topic, moved=6, backlog=0)
    assert {each.qos for each in flying} == {1}


def test_reason_codes_are_the_three_kinds_of_failure(broker, linked):
    site = linked({"out": push("a")})
    call = broker.accept().welcome()
    send(site, "a", [b"over quota"])
    for _ in range(6):
        call.answer(call.receive(), 0x97)
    link_of(site, "out", error=saying("quota exceeded"), parked=0)
    call.answer(call.receive())

    send(site, "a", [b"doubtful"])
    for _ in range(3):
        call.answer(call.receive(), 0x80)
    link_of(site, "out", parked=1)
    send(site, "a", [b"invalid"])
    call.answer(call.receive(), 0x90)
    send(site, "a", [b"fatal"])
    call.receive()
    call.send(raw.packet(raw.DISCONNECT << 4, b"\x95"))
    link_of(site, "out", parked=3)  # with a second message in flight, neither could be blamed

    send(site, "a", [b"innocent"])
    for _ in range(5):
        call = broker.accept().welcome()
        assert call.receive().payload == b"innocent"
        call.send(raw.packet(raw.DISCONNECT << 4, b"\x8b"))
    call = broker.accept().welcome()
    link_of(site, "out", error=saying("server shutting down"))
    call.answer(call.receive())
    link_of(site, "out", moved=2, parked=3, backlog=0)
    assert bodies_of(amqp.take(site, "out.parked", 3)) == [b"doubtful", b"invalid", b"fatal"]


def test_a_broker_that_answers_pings_but_not_publishes_is_left(broker, linked):
    site = linked({"out": push("a")}, "timeout: 1s", heartbeat=QUICK)
    call = broker.accept().welcome()
    send(site, "a", [b"x"])
    first = call.receive()
    assert call.read() is None
    call = broker.accept().welcome()
    again = call.receive()
    assert (again.payload, again.properties) == (b"x", first.properties)
    call.answer(again)
    call.expect_nothing()
    link_of(site, "out", moved=1, parked=0)


def test_acknowledgements_keep_the_order_of_arrival_behind_a_full_buffer(broker, linked):
    site = linked({"slow": f"{pull('a', 'q')}, {HOLDS_ONE}", "quick": pull("b", "r")}, heartbeat=QUICK)
    call = broker.accept()
    assert call.hello[7] & 2 == 0, "no clean start"
    assert b"\x11\xff\xff\xff\xff" in call.hello, "session expiry"
    call.welcome(has_session=True)
    # Before the subscriptions are answered, no source is open.
    for packet_id, topic in enumerate("aab", 1):
        call.publish(topic, b"%d" % packet_id, 1, packet_id)
    call.grant().grant().expect_ack(raw.PUBACK, 1)
    assert bodies_of(amqp.take(site, "r", 1)) == [b"3"]
    call.expect_nothing()
    link_of(site, "slow", backlog=2, error="buffer 'slow.buffer' is full")
    link_of(site, "quick", error=saying("behind those for link 'slow'"))
    resume(site, "slow")
    call.expect_ack(raw.PUBACK, 2)
    call.expect_ack(raw.PUBACK, 3)
    assert bodies_of(amqp.take(site, "q", 2)) == [b"1", b"2"]


def test_odd_messages_pass_and_end_no_connection(broker, linked):
    site = linked({"in": pull("#", "q")})
    call = broker.accept().welcome().grant()
    odd = [b"\x26" + raw.string("a") + raw.string(b"\xff\n"), b"\x7e", (b"\x26\0\1a" + raw.string("x" * 60_000)) * 5]
    for packet_id, properties in enumerate(odd, 1):
        call.publish(b"a/\xc3\xa9\n", b"%d" % packet_id, 1, packet_id, properties=properties)
        call.expect_ack(raw.PUBACK, packet_id)
    link_of(site, "in", moved=3)
    assert [m.headers["x-unreadable-properties"] for m in amqp.take(site, "q", 2)] == odd[:2]


def test_a_refused_subscription_stops_only_its_link(broker, linked):
    site = linked({"denied": pull("a", "q"), "allowed": pull("b", "r")}, heartbeat=QUICK)
    call = broker.accept().welcome().grant(0x87).grant().grant(0x87)
    link_of(site, "denied", state="retrying", error="the subscription to 'a' was refused: not authorized")
    link_of(site, "allowed", state=is_connected)
    call.grant()
    link_of(site, "denied", state=is_connected, error=None)


def test_a_backlog_ahead_of_the_answer_to_a_subscription_flows(broker, linked):
    site = linked({"in": pull("a", "q")}, heartbeat=QUICK)
    call = broker.accept().welcome(has_session=True)
    request = call.expect(SUBSCRIBE)
    call.publish("a", b"waited", 1)
    call.expect_ack(raw.PUBACK, 1)
    call.send(raw.packet(raw.SUBACK << 4, request[:2], b"\0\x87"))
    link_of(site, "in", moved=1, state="retrying", error=saying("was refused"))


def test_a_broker_that_is_starting_is_not_taken_for_an_old_one(broker, linked):
    site = linked({"out": push("a")})
    broker.accept().close()
    assert broker.accept().welcome().marked_level == 0x84
    assert broker.accept().welcome().marked_level == 5
    link_of(site, "out", state="running", error=None)


def test_a_session_that_may_have_begun_unseen_is_subscribed_again(broker, linked):
    site = linked({"in": pull("a", "q")}, "version: 3.1.1", heartbeat=QUICK)
    call = broker.accept().welcome().grant()
    link_of(site, "in", state=is_connected)
    call.close()
    call = broker.accept().welcome(has_session=True)
    call.expect_nothing()
    call.close()
    for _ in ("with the bridge flag", "without"):
        broker.accept().close()
    broker.accept().welcome(has_session=True).grant()
    link_of(site, "in", state=is_connected, error=None)


def test_something_else_on_the_port_is_named(broker, linked):
    site = linked({"out": push("a")})
    broker.accept().send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    link_of(site, "out", state="retrying", error=saying("does not speak MQTT"))


def test_a_flood_is_left_with_the_broker_and_fetched_again(broker, linked):
    """3.1.1 has no Receive Maximum."""
    site = linked({"in": f"{pull('a', 'q')}, {HOLDS_ONE}", "out": push("b")}, "version: 3.1.1")
    call, count = broker.accept().welcome().grant(), 80
    link_of(site, "out", state="running")

    def packet(number):
        return raw.publish("a", struct.pack(">H", number) + bytes(MIB), 1, number)

    unsent = memoryview(b"".join(map(packet, range(1, count + 1))))
    call.socket.settimeout(0.5)
    while site.links()["in"]["backlog"] < 32:
        with contextlib.suppress(TimeoutError):
            while unsent:
                unsent = unsent[call.socket.send(unsent) :]
    assert unsent, "the site stopped reading"
    call.socket.settimeout(30)

    # The answer to this one is behind the flood.
    send(site, "b", [b"out"])
    call.expect_ack(raw.PUBACK, 1)
    outgoing = call.receive()
    call.socket.sendall(unsent)
    call.answer(outgoing)
    link_of(site, "out", moved=1)
    held = link_of(site, "in")["backlog"] - 1
    assert held <= 34

    resume(site, "in")
    got = [int.from_bytes(message.body[:2]) for message in amqp.take(site, "q", held + 1)]
    for number in range(2, held + 2):
        call.expect_ack(raw.PUBACK, number)
    call.expect(raw.DISCONNECT)
    call.close()
    broker.accept().welcome(has_session=True).send(packet(held + 2))
    got.append(int.from_bytes(amqp.take(site, "q", 1)[0].body[:2]))
    assert got == list(range(1, held + 3))


def test_qos_0_for_a_full_buffer_is_dropped_and_counted_before_it_blocks_others(broker, linked):
    site = linked({"still": f"{pull('a', 'q', ', qos: 0')}, {HOLDS_ONE}", "moving": pull("b", "r")})
    call = broker.accept().welcome().grant(0).grant()
    link_of(site, "moving", state="running")
    for _ in range(50):
        call.publish("a", bytes(MIB))
    call.publish("b", b"passes", 1)
    assert bodies_of(amqp.take(site, "r", 1)) == [b"passes"]
    link_of(site, "still", backlog=17, dropped=33)
    call.close()
    broker.accept().welcome(has_session=True).grant(0).grant()
    wait_until(lambda: site.links()["still"]["dropped"] == 49, show=site.links)


def test_past_a_quota_only_what_was_refused_is_sent_again_and_in_order(broker, linked):
    """The quota is spent by every 25th message, and comes back when the link has waited."""
    site = linked({"out": f"{push('a')}, paused: true"}, heartbeat="5s")
    call = broker.accept().welcome()
    send(site, "a", numbered(150))
    resume(site, "out")
    accepted, refused, quota = [], set(), 25
    while len(accepted) < 150:
        delivery = call.receive()
        if delivery.payload in refused and not quota:
            quota, refused = 25, set()
        if quota:
            accepted.append(delivery.payload)
            quota -= 1
        else:
            refused.add(delivery.payload)
            assert len(accepted) == 25 or len(refused) == 1, "it did not slow down"
        call.answer(delivery, 0x97 * (delivery.payload in refused))
    assert accepted == numbered(150)
    link_of(site, "out", moved=150, backlog=0, parked=0)


def test_what_is_taken_after_a_refusal_is_not_sent_again(broker, linked):
    site = linked({"out": f"{push('a')}, paused: true"}, heartbeat=QUICK)
    call = broker.accept().welcome()
    send(site, "a", numbered(5))
    resume(site, "out")
    call.answer(call.receive())
    for delivery in [call.receive() for _ in range(4)]:
        call.answer(delivery, 0x97 * (delivery.payload == b"2"))
        time.sleep(0.02)  # each in a read of its own
    again = call.receive()
    call.answer(again)
    call.expect_nothing()
    assert again.payload == b"2"
    link_of(site, "out", moved=5, backlog=0)


@pytest.mark.parametrize("is_its_source_too", [False, True])
def test_a_broker_that_hangs_up_on_every_publish_gets_the_whole_backlog_later(broker, linked, is_its_source_too):
    shovel = 'from: {remote: far, topic: b}, to: {remote: far, topic: "a"}' if is_its_source_too else push("a")
    site = linked({"out": f"{shovel}, paused: true"}, "version: 3.1.1", heartbeat="5s")
    call = broker.accept().welcome()
    if is_its_source_too:
        call.grant()
        for packet_id, body in enumerate(numbered(10), 1):
            call.publish("b", body, 1, packet_id)
    else:
        send(site, "a", numbered(10))
    link_of(site, "out", backlog=10)
    resume(site, "out")

    def receive():
        return raw.delivery(*next(found for found in iter(call.read, None) if found[0] >> 4 == raw.PUBLISH), 4)

    for _ in range(12):
        receive()
        call.close()
        call = broker.accept().welcome(has_session=True)
    link_of(site, "out", state="retrying", backlog=10, parked=0)
    for body in numbered(10):
        call.answer(delivery := receive())
        assert delivery.payload == body
    link_of(site, "out", moved=10, parked=0)


@pytest.mark.parametrize(
    ("told", "topic", "cause"),
    [
        (b"\x2a\0", "$share/g/a", "has no shared subscriptions"),
        (b"\x28\0", "a/+", "allows no wildcards"),
        (b"\x27\0\0\0\x40", "a" * 60, "allows packets of only 64 bytes"),
    ],
    ids=["shared", "wildcards", "size"],
)
def test_a_subscription_that_the_broker_rules_out_is_not_sent(broker, linked, told, topic, cause):
    site = linked({"impossible": pull(topic, "q"), "possible": pull("b", "r")}, heartbeat=QUICK)
    call = broker.accept().welcome(told)
    request = call.expect(SUBSCRIBE)
    assert request[-4:-1] == raw.string("b")
    call.send(raw.packet(raw.SUBACK << 4, request[:2], b"\0\1"))
    call.expect_nothing()
    link_of(site, "impossible", state="retrying", error=saying(cause))
    link_of(site, "possible", state=is_connected, error=None)


def test_a_short_session_and_a_late_downgrade_are_shown(broker, linked):
    site = linked({"in": pull("a", "q")}, heartbeat=QUICK)
    call = broker.accept().welcome(b"\x11\0\0\0\x3c", has_session=True)
    request = call.expect(SUBSCRIBE)
    call.publish("a", b"waited", 1)
    call.expect_ack(raw.PUBACK, 1)
    call.send(raw.packet(raw.SUBACK << 4, request[:2], b"\0\0"))
    link = link_of(site, "in", state=is_connected, error=saying("grants only QoS 0"))
    assert "session for only 60 s" in link["error"]


def test_the_brokers_keep_alive_and_client_id_are_used(broker, linked):
    site = linked({"in": pull("a", "q")})
    call = broker.accept().welcome(b"\x13\0\1\x12" + raw.string("given")).grant()
    assert raw.Raw.read(call)[0] >> 4 == PINGREQ
    site.restart()
    assert broker.accept().hello.endswith(raw.string("given"))


def test_without_identifiers_filters_are_joined_unless_that_is_refused(broker, linked):
    site = linked({"one": pull("a/+", "q"), "other": pull("+/b", "r")})
    call = broker.accept().welcome(b"\x29\0")
    for text, code in (("+/+", 0x87), ("a/+", 1), ("+/b", 1)):
        request = call.expect(SUBSCRIBE)
        assert request[2:-1] == b"\0" + raw.string(text)
        call.send(raw.packet(raw.SUBACK << 4, request[:2], bytes([0, code])))
    for link in ("one", "other"):
        link_of(site, link, state="running", error=None)


def test_a_link_with_a_refused_filter_takes_what_its_others_bring(broker, linked):
    site = linked({"in": pull(["a", "b"], "q")})
    call = broker.accept().welcome().grant().grant(0x87)
    call.publish("a", b"x", 1)
    call.expect_ack(raw.PUBACK, 1)
    link_of(site, "in", state="retrying", error=saying("'b' was refused"), moved=1)


def test_only_a_broker_like_mosquitto_goes_on_being_told_a_receive_maximum(broker, linked):
    site = linked({"in": pull("a", "q")})
    asked = []
    for told in (b"\x21\0\x14", b"", b""):
        call = broker.accept().welcome(told, has_session=True).grant()
        asked.append(b"\x21\xff\xff" in call.hello)
        link_of(site, "in", state="running")
        site.restart()
    assert asked == [True, True, False]
