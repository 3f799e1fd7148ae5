"""A stream's consumer delivers each message until it is acknowledged."""

from contextlib import closing

import pytest

from broker.streams.consumers.model import Acks
from tests.broker.streams.test_bounds import Taker, create


@pytest.mark.parametrize(("acks", "again"), [(Acks.EACH, [1, 3]), (Acks.ALL, [3])])
async def test_what_is_not_acknowledged_comes_again_after_its_wait_also_across_a_crash(rig, acks, again):
    async with rig:
        rig.make()
        await rig.fill(1, 3)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumer, before = create(consumers, rig, "c", acks=acks), Taker()
            consumer.join(before)
            await rig.until(lambda: before.sequences == [1, 2, 3])
            consumer.acknowledge(2)
            await rig.stored()
        await rig.restart(hard=True)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumers.of(rig.stream)["c"].join(after := Taker())
            await rig.until(lambda: hasattr(after, "had_when_caught_up"))
            assert after.sequences == []
            await rig.skip(31)
            await rig.until(lambda: after.sequences == again)


async def test_the_last_delivery_and_a_rejection_are_counted_as_drops(rig):
    async with rig:
        rig.make()
        await rig.fill(1, 2)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumer, taker = create(consumers, rig, "c", max_deliveries=3), Taker()
            consumer.join(taker)
            await rig.until(lambda: taker.sequences == [1, 2])
            consumer.reject(1)
            await rig.until(lambda: not consumer.pending.count, 10)
            assert taker.sequences == [1, 2, 2, 2]
            assert rig.broker.drops.by_cause == {"rejected": 1, "delivery_limit": 1}


async def test_members_share_the_messages_of_their_filter_up_to_the_limit_in_flight(rig):
    async with rig:
        rig.make()
        await rig.fill(1, 12, keys=["even", "odd"])
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumer = create(consumers, rig, "c", patterns=(b"even",), max_in_flight=4)
            first, second = Taker(), Taker()
            consumer.join(first)
            consumer.join(second)
            await rig.until(lambda: hasattr(second, "had_when_caught_up"))
            assert (first.sequences, second.sequences) == ([2, 6], [4, 8])
            consumer.acknowledge(4)
            await rig.until(lambda: first.sequences == [2, 6, 10])


async def test_a_consumer_without_members_does_not_wait_for_room_to_send(rig):
    async with rig:
        rig.make()
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumer, output = create(consumers, rig, "c"), rig.broker.backpressure.output
            consumer.join(first := Taker())
            consumer.join(second := Taker())
            assert output.must_wait_for(output.size, consumer.wake)
            consumer.leave(first)
            assert output.waiting
            consumer.leave(second)
            assert not output.waiting
