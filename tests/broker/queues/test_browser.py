"""Peeking at a queue and taking from its middle, in memory and on disk."""

import random

import pytest

from broker.queues.subscription import ConsumeOptions, Outcome
from tests.broker.rig import KIB, Collector, Rig, number_of


def queue_of(rig):
    return rig.broker._vhosts["/"].queues["q"]


async def peeked(rig, start, count, **options):
    return [number_of(entry) for entry in await queue_of(rig).peek(start, count, **options)]


async def test_a_peek_shows_any_range_and_changes_nothing():
    async with Rig(None) as rig:
        rig.declare(max_priority=1)
        await rig.publish(range(3000), size=200)
        subscription, entries, _ = await rig.session.get("q", ConsumeOptions(), 3)
        subscription.settle([entries[0].serial])
        subscription.settle([entries[2].serial, entries[1].serial], Outcome.MODIFIED)
        await rig.publish([3000], priority=1)
        await rig.publish(range(3001, 3010))
        queue, order = queue_of(rig), [3000, *range(1, 3000), *range(3001, 3010)]
        fifo, resident = queue.backlog.fifos[1], rig.broker.backpressure.resident
        assert fifo.returned and fifo.head and fifo.cold and fifo.tail
        for start, count in ((0, 5), (50, 200), (990, 30), (2500, 1), (2990, 100), (0, 5000), (4000, 5)):
            assert await peeked(rig, start, count) == order[start : start + count]
        assert await peeked(rig, 2000, 100, max_bytes=1) == [2000]
        assert 3 <= len(await peeked(rig, 2000, 100, max_bytes=KIB)) <= 6
        assert (queue.published, queue.delivered, queue.acknowledged, queue.redelivered) == (3010, 3, 1, 2)
        assert rig.broker.backpressure.resident == resident
        assert await rig.drain() == order
        assert (queue.delivered, queue.acknowledged) == (3012, 3010)


@pytest.mark.parametrize("seed", range(6))
async def test_what_is_withdrawn_never_comes_back_and_the_rest_stays_in_order(seed):
    chance, waiting, numbers = random.Random(seed), [], iter(range(100_000))
    async with Rig(None) as rig:
        rig.declare()
        for _ in range(40):
            queue, step = queue_of(rig), chance.choice(["publish", "publish", "withdraw", "withdraw", "restart"])
            if step == "publish":
                new = [next(numbers) for _ in range(chance.choice([1, 40, 300]))]
                await rig.publish(new, size=200)
                waiting += new
            elif step == "restart":
                await rig.stored()
                await rig.restart(hard=True)
            else:
                seen = await queue.peek(chance.randrange(len(waiting) + 1) * chance.randrange(2), 200)
                seen = chance.sample(seen, chance.choice([len(seen), len(seen) // 3]))
                # Between the look and the withdrawal, a consumer takes some, and others move to or from the disk.
                collector = Collector()
                subscription = rig.session.subscribe("q", collector, ConsumeOptions(prefetch=5))
                await rig.until(lambda: len(collector.entries) == min(len(waiting), 5))  # noqa: B023
                await queue.backlog.at_rest()
                gone = queue.backlog.still_waiting(seen)
                assert {*map(number_of, gone)} == {*map(number_of, seen)} - set(collector.numbers)
                queue.backlog.withdraw(gone)
                if chance.randrange(2):
                    queue.backlog.fifos[0]._shed()
                subscription.cancel()
                subscription.settle(list(subscription.held), Outcome.RELEASED)
                waiting = sorted(set(waiting) - {*map(number_of, gone)})
                assert await peeked(rig, 0, 100_000) == waiting
            assert rig.depth() == len(waiting)
        assert await rig.drain() == waiting
        await rig.assert_empty()
