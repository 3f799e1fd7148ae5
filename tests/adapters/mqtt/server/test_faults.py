"""Nothing is promised before its commit, and a site that is low on disk holds its publishers back."""

import pytest

from tests.adapters.mqtt.server import raw
from tests.support import faults
from tests.support.wait import wait_until


@pytest.fixture(scope="module")
def server(make_module_site):
    return make_module_site(protocols=["mqtt"], launcher=faults.LAUNCHER)


@pytest.fixture
def withheld(server):
    """Sends a packet while commits are held, and checks that these clients hear nothing until they go on."""

    def send(client, packet, *others):
        with faults.Faults(server).commits_held() as fault:
            client.send(packet)
            fault.wait_for_held_commit()
            for each in (client, *others):
                each.expect_nothing()

    return send


def test_every_step_of_qos_2_waits_for_its_commit(dial, withheld, name):
    sender, receiver = dial().open(f"{name}-s", clean=False), dial().open(name, clean=False)
    withheld(receiver, raw.subscribe(name, 2))
    receiver.expect(raw.SUBACK)
    withheld(sender, raw.publish(name, b"once", 2) + raw.publish(name, b"once", 2, dup=True), receiver)
    for _ in range(2):
        sender.expect_ack(raw.PUBREC, 1)
    packet_id = receiver.receive().packet_id
    withheld(sender, raw.ack(raw.PUBREL, 1))
    sender.expect_ack(raw.PUBCOMP, 1)
    withheld(receiver, raw.ack(raw.PUBREC, packet_id))
    receiver.expect_ack(raw.PUBREL, packet_id)


def test_an_uncommitted_qos_2_message_reaches_no_subscriber_at_any_qos(dial, withheld, name):
    receivers = [dial().open(f"{name}-{qos}", clean=False) for qos in (0, 1)]
    for qos, receiver in enumerate(receivers):
        receiver.subscribe(name, qos)
    withheld(dial().open(name), raw.publish(name, b"once", 2), *receivers)
    assert [receiver.receive().payload for receiver in receivers] == [b"once", b"once"]


def test_a_puback_waits_for_the_commit(dial, withheld, name):
    sender = dial().open(name)
    withheld(sender, raw.publish(name, b"value", 1, retain=True))
    sender.expect_ack(raw.PUBACK, 1)


def test_low_on_disk_publishers_wait_and_subscribers_go_on(server, connect, dial, name):
    sender, leaver, receiver = dial().open(f"{name}-s"), dial(), dial(5).open(name, False, b"\x21\0\1")
    receiver.subscribe(name, 1)
    for payload in (b"1", b"2"):
        sender.publish(name, payload, 1)
        sender.expect(raw.PUBACK)
    offset, fault = server.log_size(), faults.Faults(server)
    fault.set_free_space(150 << 20)
    try:
        wait_until(lambda: "publishers are blocked" in server.log(offset))
        sender.send(raw.publish(name, b"3", 1, 3), raw.publish(name, b"4", 2, 4))
        leaver.open(f"{name}-l", will=(name, "will", 1)).send(raw.publish(name, b"5", 1), b"\xe0\0")
        for _ in range(2):
            receiver.send(raw.ack(raw.PUBACK, receiver.receive().packet_id))
        for client in (sender, receiver):
            client.expect_nothing()
    finally:
        fault.set_free_space(None)
    sender.expect_ack(raw.PUBACK, 3)
    sender.expect_ack(raw.PUBREC, 4)
    leaver.rest()
    resumed = connect(name, clean=False)
    resumed.publish(name, b"end")
    assert sorted(resumed.payloads(4)) == [b"3", b"4", b"5", b"end"]
