"""Queues and streams that share a window take turns."""

from collections import Counter

from broker.model.identity import Identity
from broker.model.settings import Rate
from broker.model.stream_settings import Start, StartAt, StreamSettings
from broker.queues.subscription import ConsumeOptions, SharedWindow
from tests.broker.rig import MIB, Collector, Rig, message

MARKS = "ABC"


async def test_a_queue_that_is_published_to_all_the_time_gets_no_more_than_its_share():
    async with Rig(None) as rig:
        window, takers = SharedWindow(), {}
        window.set_limit(1)
        for mark in MARKS:
            rig.declare(mark)
            await rig.publish(range(30), mark)
            takers[mark] = rig.session.subscribe(mark, Collector(), ConsumeOptions(shared=window))
        marks = []
        while len(marks) <= 30:
            await rig.until(lambda: any(taker.held for taker in takers.values()))
            (mark,) = (mark for mark, taker in takers.items() if taker.held)
            marks.append(mark)
            rig.session.publish(message(0, "A"))
            takers[mark].settle(list(takers[mark].held))
        assert "".join(marks[1:]) == MARKS * 10


async def test_room_that_one_queue_cannot_use_goes_to_the_others():
    async with Rig(None) as rig:
        window, takers = SharedWindow(), []
        window.set_limit(0)
        for mark, count in zip(MARKS, (2, 100, 100), strict=True):
            rig.declare(mark)
            await rig.publish(range(count), mark)
            takers.append(rig.session.subscribe(mark, Collector(), ConsumeOptions(shared=window)))
        await rig.skip(0)
        window.set_limit(90)
        await rig.until(lambda: sum(len(taker.held) for taker in takers) == 90)
        assert [len(taker.held) for taker in takers] == [2, 44, 44]


class Socket:
    """It is full after any one batch."""

    def __init__(self):
        self.consumers, self.marks = [], []

    def deliver(self, entries):
        self.marks.append(entries[0].message.key.decode())
        for consumer in self.consumers:
            consumer.pause()


async def test_queues_and_streams_take_turns_at_a_socket_that_is_always_full():
    async with Rig(None) as rig:
        socket = Socket()
        rig.declare("A")
        rig.declare("B")
        rig.session.streams.declare("C", StreamSettings())
        for mark in MARKS:
            await rig.publish(range(24), mark, MIB, per_commit=4)
        socket.consumers += [rig.session.subscribe(mark, socket, ConsumeOptions(auto_ack=True)) for mark in "AB"]
        socket.consumers.append(rig.session.streams.read("C", Start(StartAt.FIRST), socket, "test"))
        while (batches := len(socket.marks)) < 20:
            rig.session.publish(message(0, "A"))
            for consumer in socket.consumers:
                consumer.resume()
            await rig.until(lambda: len(socket.marks) > batches)
        counts = Counter(socket.marks)
        assert all(counts[mark] >= 0.2 * len(socket.marks) for mark in MARKS), counts


async def test_a_queue_shares_a_delivery_rate_with_a_live_subscription():
    async with Rig(None) as rig:
        rig.declare("A")
        await rig.publish(range(300), "A")
        session, heard, collector = rig.broker.connect(Identity("", delivery_rate=Rate(50)), "/"), [], Collector()
        session.subscribe_live("amq.topic", b"#", lambda each: not heard.append(each))
        await rig.publish(range(300), "B", exchange="amq.topic")
        session.subscribe("A", collector, ConsumeOptions(auto_ack=True))
        await rig.until(lambda: len(heard) >= 150, 0.1)
        assert len(collector.entries) >= 50
