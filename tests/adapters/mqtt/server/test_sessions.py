"""Sessions, takeover, expiry, wills and shared subscriptions."""

import time

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from tests.adapters.mqtt.server import raw
from tests.support.mqtt import V5, V31, V311
from tests.support.wait import wait_until


def test_a_persistent_session_keeps_its_subscriptions_and_messages(either, connect, version, name):
    publisher, first = connect(), connect(name, version=version, clean=False)
    assert not first.session_present
    first.subscribe(f"{name}/kept", 2)
    first.subscribe(f"{name}/live", 0)
    first.close()
    for number in range(3):
        publisher.publish(f"{name}/kept", b"%d" % number, 2)
    second = connect(name, version=version, clean=False)
    assert second.session_present == (version != V31)
    assert second.payloads(3) == [b"0", b"1", b"2"]
    publisher.publish(f"{name}/live", b"live")
    assert second.receive().payload == b"live"


def test_a_clean_start_discards_the_session(either, connect, name):
    connect(name, clean=False).subscribe(name)
    assert not connect(name).session_present
    assert connect().publish(name) == 0x10
    assert not connect(name, clean=False).session_present


def test_takeover(either, connect, name):
    first = connect(name, clean=False)
    first.subscribe(name)
    second = connect(name, clean=False)
    first.wait_for_end()
    second.publish(name, b"hello")
    assert second.session_present and second.receive().payload == b"hello"


def test_takeover_is_explained(connect, name):
    first = connect(name)
    connect(name)
    assert first.wait_for_end() == 0x8E


def test_of_many_connections_at_once_one_keeps_the_session(connect, dial, name):
    rivals = [dial(5) for _ in range(20)]
    for number, rival in enumerate(rivals):
        hello = raw.connect(name, 5, number % 3 == 0, properties=raw.LASTS_AN_HOUR)
        rival.send(hello, raw.subscribe(name, 1, 5))
    for rival in rivals:
        rival.expect(raw.CONNACK)
    last = connect(name, clean=False)
    for rival in rivals:
        rival.rest()
    last.subscribe(name)
    for payload in (b"1", b"2"):
        last.publish(name, payload)
    assert last.payloads(2) == [b"1", b"2"]


def test_an_empty_client_id_is_given_one(either, connect):
    first, second = connect("", SessionExpiryInterval=60), connect("")
    assert first.told.AssignedClientIdentifier != second.told.AssignedClientIdentifier
    assert connect(first.told.AssignedClientIdentifier, clean=False).session_present


@pytest.mark.parametrize("level", [4, 5])
def test_what_was_in_flight_is_repeated_in_order_under_its_ids(either, connect, dial, name, level):
    publisher, first = connect(), dial(level).open(name, clean=False)
    first.subscribe(name, 2)
    for qos in (2, 1, 1, 2):
        publisher.publish(name, b"%d" % qos, qos)
    released, acknowledged, *unanswered = (first.receive() for _ in range(4))
    first.send(raw.ack(raw.PUBACK, acknowledged.packet_id), raw.ack(raw.PUBREC, released.packet_id))
    first.expect_ack(raw.PUBREL, released.packet_id)
    first.close()
    second = dial(level).open(name, clean=False)
    second.expect_ack(raw.PUBREL, released.packet_id)
    assert [second.receive() for _ in unanswered] == [message._replace(dup=True) for message in unanswered]
    second.expect_nothing()


def test_a_resumed_session_keeps_to_a_smaller_receive_maximum(connect, dial, name):
    publisher, first = connect(), dial(5).open(name, clean=False, properties=b"\x21\0\3")
    first.subscribe(name, 1)
    for number in range(5):
        publisher.publish(name, b"%d" % number)
    earlier = [first.receive().packet_id for _ in range(3)]
    for _ in range(2):  # what is not yet repeated must outlast another reconnection
        second = dial(5).open(name, clean=False, properties=b"\x21\0\1")
    for number in range(5):
        message = second.receive()
        assert (message.payload, message.dup) == (b"%d" % number, number < 3)
        assert number >= 3 or message.packet_id == earlier[number]
        second.expect_nothing()
        second.send(raw.ack(raw.PUBACK, message.packet_id))


def test_sessions_and_their_messages_expire(either, connect, name):
    publisher = connect()
    for client_id, expiry in ((f"{name}-short", 1), (f"{name}-long", 600)):
        client = connect(client_id, clean=False, SessionExpiryInterval=expiry)
        client.subscribe(client_id)
        client.close()
    publisher.publish(f"{name}-long", b"short", MessageExpiryInterval=1)
    publisher.publish(f"{name}-long", b"long", MessageExpiryInterval=600)
    time.sleep(2.05)
    wait_until(lambda: publisher.publish(f"{name}-short") == 0x10, what="the session to expire")
    assert not connect(f"{name}-short", clean=False).session_present
    message = connect(f"{name}-long", clean=False).receive()
    assert message.payload == b"long" and 500 < message.properties.MessageExpiryInterval < 600


def test_a_message_expires_while_it_waits_for_the_window(connect, dial, name):
    publisher, subscriber = connect(), dial(5).open(name, properties=b"\x21\0\1")
    subscriber.subscribe(name, 1)
    publisher.publish(name, b"first")
    publisher.publish(name, b"short", MessageExpiryInterval=1)
    publisher.publish(name, b"last")
    time.sleep(1.1)
    subscriber.send(raw.ack(raw.PUBACK, subscriber.receive().packet_id))
    assert subscriber.receive().payload == b"last"


def test_disconnect_can_end_the_session(either, dial, name):
    client = dial(5).open(name, clean=False)
    client.send(raw.packet(0xE0, b"\0", raw.listed(5, b"\x11\0\0\0\0")))
    client.rest()
    assert not dial(5).open(name, clean=False).session_present


def test_a_will_follows_a_lost_connection_but_no_goodbye(either, connect, version, name):
    watcher = connect()
    watcher.subscribe(name, 2)
    connect(version=version, will={"topic": name, "payload": "left", "qos": 2}).close()
    connect(version=version, will={"topic": name, "payload": "lost", "qos": 2, "retain": True}).cut()
    message = watcher.receive()
    assert (message.payload, message.qos) == (b"lost", 2)
    watcher.subscribe(name)
    assert watcher.receive().retain


def test_a_will_on_request_with_its_properties(either, connect, name):
    watcher = connect()
    watcher.subscribe(name)
    client = connect(will={"topic": name, "payload": "bye", "ContentType": "a/b", "UserProperty": ("k", "v")})
    client.close(ReasonCode(PacketTypes.DISCONNECT, identifier=4))
    told = watcher.receive().properties
    assert (told.ContentType, told.UserProperty) == ("a/b", [("k", "v")])


def test_a_will_follows_a_takeover(either, connect, name):
    watcher = connect()
    watcher.subscribe(name)
    connect(name, version=V311, will={"topic": name, "payload": "offline", "qos": 1})
    connect(name, version=V311).publish(name, "online")
    assert watcher.payloads(2) == [b"offline", b"online"]


def test_will_delay(either, connect, name):
    def device(label, delay):
        will = {"topic": name, "payload": label, "WillDelayInterval": delay}
        return connect(f"{name}-{label}", clean=False, will=will)

    watcher = connect()
    watcher.subscribe(name)
    returning, leaving = device("returns", 600), device("leaves", 2)
    returning.cut()
    cut_at = time.monotonic()
    leaving.cut()
    connect(f"{name}-returns", clean=False, SessionExpiryInterval=0).close()  # a will still due would follow this
    assert watcher.receive().payload == b"leaves"
    assert time.monotonic() - cut_at >= 1


@pytest.mark.parametrize("how", ["expiry", "clean start"])
def test_the_end_of_the_session_cuts_the_will_delay_short(connect, name, how):
    watcher = connect()
    watcher.subscribe(name)
    will = {"topic": name, "payload": "gone", "WillDelayInterval": 600}
    connect(name, clean=False, will=will, SessionExpiryInterval=1 if how == "expiry" else 600).cut()
    if how == "clean start":
        connect(name)
    assert watcher.receive().payload == b"gone"


@pytest.mark.parametrize("qos", [0, 1, 2])
@pytest.mark.parametrize(("version", "clean"), [(V311, True), (V5, False)])
def test_a_group_shares_the_messages(either, connect, name, qos, version, clean):
    publisher, outsider = connect(), connect()
    members = [connect(version=version, clean=clean) for _ in range(2)]
    for member in members:
        member.subscribe(f"$share/a/{name}/+", qos)
    outsider.subscribe(f"$share/b/{name}/+", qos)
    sent = [b"%02d" % number for number in range(20)]
    for payload in sent:
        publisher.publish(f"{name}/x", payload, qos)
    assert outsider.payloads(20) == sent
    wait_until(lambda: sum(member.messages.qsize() for member in members) >= 20)
    shares = [member.payloads(member.messages.qsize()) for member in members]
    assert all(shares) and sorted(shares[0] + shares[1]) == sent


def test_a_group_gets_no_retained_messages(connect, name):
    member = connect()
    member.publish(name, b"retained", retain=True)
    member.subscribe(f"$share/g/{name}")
    member.publish(name, b"live")
    assert member.receive().payload == b"live"


def test_a_group_ends_with_its_last_member(either, connect, name):
    first, second = connect(), connect()
    for member in (first, second):
        member.subscribe(f"$share/g/{name}", identifier=3)
    first.unsubscribe(f"$share/g/{name}")
    for _ in range(2):
        first.publish(name, b"hello")
        assert second.receive().properties.SubscriptionIdentifier == [3]
    second.close()
    wait_until(lambda: first.publish(name) == 0x10)


def test_a_group_keeps_messages_while_its_members_are_away(either, connect, name):
    member = connect(name, clean=False)
    member.subscribe(f"$share/g/{name}")
    member.close()
    connect().publish(name, b"kept")
    assert connect(name, clean=False).receive().payload == b"kept"


@pytest.mark.parametrize(("qos", "clean"), [(1, True), (1, False), (2, True), (2, False)])
def test_what_a_lost_member_had_goes_to_another_only_at_qos_1(connect, dial, name, qos, clean):
    lost, other = dial().open(name, clean), connect()
    lost.subscribe(f"$share/g/{name}", qos)
    other.publish(name, b"first", qos)
    first = lost.receive()
    other.subscribe(f"$share/g/{name}", qos)
    lost.send(b"\xe0\0")
    lost.rest()
    other.publish(name, b"second", qos)
    assert other.receive().payload == (b"first" if qos == 1 else b"second")
    if qos == 2 and not clean:
        assert dial().open(name, clean).receive() == first._replace(dup=True)


def test_a_busy_member_leaves_the_work_to_the_others(connect, dial, name):
    busy, free = dial(5).open(name, properties=b"\x21\0\1"), connect()
    for member in (busy, free):
        member.subscribe(f"$share/g/{name}", 1)
    for number in range(10):
        free.publish(name, b"%d" % number)
    assert sorted([busy.receive().payload, *free.payloads(9)]) == [b"%d" % number for number in range(10)]
