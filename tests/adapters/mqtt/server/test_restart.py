"""What survives the end of the process."""

import contextlib
import random
import threading

import pytest

from tests.adapters.mqtt.server import raw
from tests.support.mqtt import V311
from tests.support.wait import wait_until


@pytest.mark.parametrize("hard", [True, False], ids=["kill", "stop"])
def test_sessions_flights_retained_messages_and_wills_survive(make_site, connect, dial, hard):
    site = make_site(protocols=["mqtt"])
    publisher = connect(to=site)
    away = connect("away", to=site, clean=False)
    away.subscribe("news/+", 2, identifier=4, noLocal=True)
    away.subscribe("live", 0)
    away.subscribe("withdrawn")
    away.unsubscribe("withdrawn")
    away.close()
    for client_id, topic in (("watcher", "wills"), ("worker", "$share/g/jobs"), ("discarded", "nobody")):
        with connect(client_id, to=site, clean=False) as client:
            client.subscribe(topic)
    connect("discarded", to=site).subscribe("$share/g/nobody")
    connect("brief", to=site, clean=False, SessionExpiryInterval=1).subscribe("brief")
    connect(to=site, version=V311, will={"topic": "wills", "payload": "due", "qos": 1})
    connect("patient", to=site, clean=False, will={"topic": "wills", "payload": "early", "WillDelayInterval": 600})
    connect(to=site, will={"topic": "wills", "payload": "withdrawn"}).close()

    receiver = dial(to=site).open("receiver", clean=False)
    receiver.subscribe("flights", 2)
    for qos in (2, 2, 1, 1, 2):
        publisher.publish("flights", b"%d" % qos, qos)
    complete, released, acknowledged, *unanswered = (receiver.receive() for _ in range(5))
    receiver.send(raw.ack(raw.PUBREC, complete.packet_id))
    receiver.expect(raw.PUBREL)
    receiver.send(raw.ack(raw.PUBCOMP, complete.packet_id), raw.ack(raw.PUBACK, acknowledged.packet_id))
    receiver.send(raw.ack(raw.PUBREC, released.packet_id))
    receiver.expect(raw.PUBREL)

    sender = dial(to=site).open("sender", clean=False)
    for packet_id in (1, 2):
        sender.publish("news/a", b"%d" % packet_id, 2, packet_id)
        sender.expect_ack(raw.PUBREC, packet_id)
    sender.send(raw.ack(raw.PUBREL, 1))
    sender.expect_ack(raw.PUBCOMP, 1)
    publisher.publish("jobs", b"job")
    publisher.publish("config/cleared", b"x", retain=True)
    publisher.publish("config/cleared", b"", retain=True)
    publisher.publish("config/kept", b"value", 2, retain=True, ContentType="a/b")

    site.restart(hard)
    assert publisher.wait_for_end() == (None if hard else 0x8B)

    sender = dial(to=site).open("sender", clean=False)
    sender.publish("news/a", b"2", 2, 2, dup=True)
    sender.expect_ack(raw.PUBREC, 2)
    sender.publish("news/a", b"3", 2, 1)  # the id that was released is free again
    sender.expect_ack(raw.PUBREC, 1)
    away = connect("away", to=site, clean=False)
    assert away.session_present
    told = [(m.payload, m.qos, m.properties.SubscriptionIdentifier) for m in (away.receive() for _ in range(3))]
    assert told == [(b"1", 2, [4]), (b"2", 2, [4]), (b"3", 2, [4])]
    away.publish("news/a", b"own")
    away.publish("live", b"live")
    assert away.receive().payload == b"live"
    assert [away.publish(topic) for topic in ("withdrawn", "nobody")] == [0x10, 0x10]
    away.subscribe("config/+", 2)
    kept = away.receive()
    assert (kept.payload, kept.qos, kept.retain, kept.properties.ContentType) == (b"value", 2, True, "a/b")
    assert away.messages.empty()

    receiver = dial(to=site).open("receiver", clean=False)
    receiver.expect_ack(raw.PUBREL, released.packet_id)
    assert [receiver.receive() for _ in unanswered] == [message._replace(dup=True) for message in unanswered]
    receiver.expect_nothing()

    assert connect("worker", to=site, clean=False).receive().payload == b"job"
    watcher = connect("watcher", to=site, clean=False)
    assert watcher.receive().payload == b"due"
    assert connect("patient", to=site, clean=False, SessionExpiryInterval=0).session_present
    watcher.publish("wills", b"end")
    assert watcher.receive().payload == b"end"
    assert not connect("discarded", to=site, clean=False).session_present
    wait_until(lambda: watcher.publish("brief") == 0x10, what="the session to expire")


class _Sender:
    """The client's half of QoS 2, with state that outlasts its connections."""

    def __init__(self):
        self.count = 0
        self.is_sending = True
        self._flights = {}  # id to the packet to repeat

    def run(self, client):
        client.send(*self._flights.values())
        while self.is_sending or self._flights:
            # Few ids, so that each is used again at once.
            for packet_id in sorted({*range(1, 11)} - {*self._flights}) if self.is_sending else ():
                self._flights[packet_id] = raw.publish("exact", b"%d" % self.count, 2, packet_id)
                self.count += 1
                client.send(self._flights[packet_id])
            if not (answer := client.read()):
                return
            packet_id = int.from_bytes(answer[1])
            if answer[0] >> 4 == raw.PUBREC:
                self._flights[packet_id] = raw.ack(raw.PUBREL, packet_id)
                client.send(self._flights[packet_id])
            else:
                del self._flights[packet_id]


class _Receiver:
    def __init__(self):
        self.numbers = []
        self._known = set()

    def run(self, client):
        while found := client.read():
            if found[0] >> 4 == raw.PUBREL:
                self._known.discard(int.from_bytes(found[1]))
                client.send(raw.ack(raw.PUBCOMP, int.from_bytes(found[1])))
                continue
            message = raw.delivery(*found, 4)
            if message.packet_id not in self._known:
                self._known.add(message.packet_id)
                self.numbers.append(int(message.payload))
            client.send(raw.ack(raw.PUBREC, message.packet_id))


@pytest.mark.slow
def test_qos_2_is_exactly_once_and_in_order_through_kills_under_load(make_site, dial):
    def until_cut(party, client):
        with contextlib.suppress(OSError):
            party.run(client)

    site, chance = make_site(protocols=["mqtt"]), random.Random(4)
    dial(to=site).open("receiver", clean=False).subscribe("exact", 2)
    sender, receiver = _Sender(), _Receiver()
    for is_last in (False, False, False, False, True):
        threads = [
            threading.Thread(target=until_cut, args=(party, dial(to=site).open(client_id, clean=False)), daemon=True)
            for party, client_id in ((sender, "sender"), (receiver, "receiver"))
        ]
        goal, sender.is_sending = len(receiver.numbers) + chance.randrange(100, 300), not is_last
        for thread in threads:
            thread.start()
        if is_last:
            threads[0].join()
            goal = sender.count
        wait_until(lambda goal=goal: len(receiver.numbers) >= goal, 60)
        site.kill()
        for thread in threads:
            thread.join()
        if not is_last:
            site.start()
    assert receiver.numbers == list(range(sender.count))
