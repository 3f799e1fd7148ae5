"""Messages to very many queues, which get them over several turns."""

import asyncio
import random
from itertools import pairwise

import pytest

from broker.model.settings import Binding, Limits, Overflow
from broker.model.stream_settings import StreamSettings
from broker.queues.fan_out import WIDE
from broker.queues.subscription import ConsumeOptions
from broker.routing.publish import PublishResult
from tests.broker.rig import MIB, Collector, Rig, message, number_of

MANY = 1000


def declare(rig, count=MANY, **settings):
    for number in range(count):
        rig.declare(f"q{number}", fanout=True, **settings)
    return list(rig.broker._vhosts["/"].queues.values())


def to_all(number, **fields):
    return message(number, exchange="amq.fanout", **fields)


async def test_a_turn_serves_only_some_queues_and_the_confirm_waits_for_all():
    async with Rig(None) as rig:
        queues = declare(rig)
        await rig.stored()
        rig.session.publish(to_all(1))
        served, confirmed = [0], []
        rig.session.after_commit(lambda: confirmed.append(sum(queue.backlog.count for queue in queues)))
        while not confirmed:
            await asyncio.sleep(0)
            served.append(sum(queue.backlog.count for queue in queues))
        assert confirmed == [MANY]
        assert max(after - before for before, after in pairwise(served)) <= 256
        await rig.restart(hard=True)
        assert [queue.backlog.count for queue in rig.broker._vhosts["/"].queues.values()] == [1] * MANY


@pytest.mark.parametrize("turns", [2, 4, 6, 9, 12])
async def test_a_crash_leaves_it_in_all_queues_or_in_none(turns):
    async with Rig(None) as rig:
        declare(rig)
        await rig.stored()
        rig.session.publish(to_all(1))
        for _ in range(turns):
            rig.broker._context.journal.save_state()  # another client's change asks for a commit
            await asyncio.sleep(0)
        await rig.restart(hard=True)
        assert len({queue.backlog.count for queue in rig.broker._vhosts["/"].queues.values()}) == 1


async def test_a_queue_that_is_used_before_its_turn_has_what_it_is_owed():
    async with Rig(None) as rig:
        declare(rig)
        rig.session.publish(to_all(1))
        rig.session.publish(message(2, "q999"))
        rig.session.publish(to_all(3))
        assert rig.depth("q998") == 2
        assert rig.session.purge_queue("q997") == 2
        assert rig.session.delete_queue("q996") == 2
        rig.session.publish(to_all(4))
        assert await rig.drain("q999") == [1, 2, 3, 4]
        assert await rig.drain("q998") == [1, 3, 4]
        assert await rig.drain("q997") == [4]


async def test_each_kind_of_place_keeps_its_own_rules():
    async with Rig(None) as rig:
        declare(rig, WIDE)
        rig.declare("short", fanout=True, max_length=2)
        rig.declare("strict", fanout=True, max_length=2, overflow=Overflow.REJECT)
        rig.declare("ranked", fanout=True, max_priority=5)
        rig.declare("brief", fanout=True, ttl_ms=60_000)
        rig.declare("keeps", fanout=True, keep_all=True)
        rig.broker.admin("/").define("log", StreamSettings())
        rig.session.bind(Binding("amq.fanout", "log"))
        sent = [to_all(1), to_all(2, persistent=False), to_all(3, priority=4), to_all(4, ttl_ms=30_000)]
        assert [rig.session.publish(each) for each in sent] == [PublishResult.ROUTED] * 2 + [PublishResult.REFUSED] * 2
        await rig.until(lambda: rig.depth("short") == 2)
        assert await rig.drain("short") == [3, 4]
        assert await rig.drain("strict") == [1, 2]
        assert await rig.drain("ranked") == [3, 1, 2, 4]
        assert rig.broker._vhosts["/"].streams["log"].count == 4
        await rig.restart(hard=True)
        assert await rig.drain("keeps") == [1, 2, 3, 4]
        assert await rig.drain("q0") == [1, 3, 4]
        await rig.skip(61)
        await rig.until(lambda: not rig.broker._vhosts["/"].queues["brief"].backlog.count)
        assert await rig.drain("q1") == [1, 3]


async def test_a_message_that_joins_an_earlier_one_has_all_its_time_to_live():
    async with Rig(None) as rig:
        declare(rig, WIDE, ttl_ms=3_600_000)
        rig.session.publish(to_all(1))
        rig._skipped += 2400  # as behind a long chore
        rig.session.publish(to_all(2))
        await rig.stored()
        await rig.skip(1800)
        assert 2 in await rig.drain("q0")


async def test_no_consumer_sees_a_gated_copy_before_its_commit():
    async with Rig(None) as rig:
        declare(rig, WIDE)
        await rig.stored()
        rig.store.is_full = True
        rig.session.publish_whole(to_all(1))
        await rig.until(lambda: rig.broker._context.journal.full)
        rig.session.subscribe("q0", collector := Collector(), ConsumeOptions())
        await rig.until(lambda: rig.broker._vhosts["/"].queues["q0"]._awaits_commit)
        assert collector.numbers == []
        rig.store.is_full = False
        await rig.until(lambda: collector.numbers == [1], step=0.1)


@pytest.mark.parametrize("memory", [128 * MIB, 512 * MIB])
async def test_a_publisher_is_stopped_by_the_memory_that_its_copies_take(memory):
    rig = Rig(None)
    rig.limits = Limits(memory=memory, disk_free=0)
    async with rig:
        declare(rig)
        await rig.stored()
        sent = 0
        while not rig.broker.workload.is_heavy:
            rig.session.publish(to_all(sent := sent + 1))
        assert sent >= 100  # enough to be worth a visit to each queue
        assert rig.broker.backpressure.resident < memory // 16
        await rig.stored()
        assert rig.broker.backpressure.resident == 0


async def test_a_steady_publisher_cannot_keep_the_commit_waiting():
    async with Rig(None) as rig:
        queues = declare(rig)
        rig.session.publish(to_all(1))
        assert not rig.broker.workload.is_heavy
        while not queues[0].backlog.count:
            await asyncio.sleep(0)
        rig.session.publish(to_all(2))
        assert rig.broker.workload.is_heavy


@pytest.mark.parametrize("consumers", [0, MANY])
async def test_nor_can_ever_new_publishers(consumers):
    async with Rig(None) as rig:
        queues, confirmed, sent = declare(rig), [], 1
        for number in range(consumers):
            rig.session.subscribe(f"q{number}", Collector(), ConsumeOptions(prefetch=0))
        await rig.stored()
        rig.session.publish(to_all(0))
        rig.session.after_commit(lambda: confirmed.append(min(queue.backlog.count for queue in queues)))
        while not confirmed:
            assert sent < 60
            await asyncio.sleep(0)
            rig.session.publish(to_all(sent))  # as from a connection that has not been stopped yet
            sent += 1
        assert confirmed[0] >= 1
        await rig.stored()
        await rig.restart(hard=True)
        assert await rig.drain("q999") == list(range(sent))


@pytest.mark.parametrize("seed", range(6))
async def test_whatever_happens_meanwhile_each_queue_has_its_messages_in_order(seed):
    chance, names = random.Random(seed), ["q0", "q1", "q299"]
    async with Rig(None) as rig:
        declare(rig, 300)
        expected, count = {name: [] for name in names}, 0
        for _ in range(120):
            name, step = chance.choice(names), chance.randrange(12)
            if step < 5:
                for _ in range(chance.choice([1, 1, 3, 70])):
                    count, size = count + 1, chance.choice([16, 16, 2000])
                    rig.session.publish(to_all(count, size=size) if step < 3 else message(count, name, size))
                    for each in names if step < 3 else [name]:
                        expected[each].append(count)
            elif step == 5:
                subscription, entries, _ = await rig.session.get(name, ConsumeOptions(), chance.choice([1, 50]))
                assert [number_of(entry) for entry in entries] == expected[name][: len(entries)]
                if chance.random() < 0.7:
                    subscription.settle([entry.serial for entry in entries])
                    del expected[name][: len(entries)]
                subscription.close()
            elif step == 6:
                options = ConsumeOptions(prefetch=20, claimant="device" if name == "q1" and seed % 2 else "")
                subscription = rig.session.subscribe(name, collector := Collector(), options)
                if chance.random() < 0.5:
                    rig.session.publish(to_all(count := count + 1))
                    for each in names:
                        expected[each].append(count)
                await rig.until(lambda: len(collector.entries) == min(20, len(expected[name])))  # noqa: B023
                assert collector.numbers == expected[name][:20]
                subscription.pause()
                subscription.settle([entry.serial for entry in collector.entries])
                del expected[name][:20]
                subscription.close()
            elif step == 7 and chance.random() < 0.3:
                assert rig.session.purge_queue(name) == len(expected[name])
                expected[name] = []
            elif step == 8 and chance.random() < 0.3:
                await rig.stored()
                await rig.restart(hard=True)
            elif step == 9:
                for shed in list(rig.broker.backpressure.sheddable.values()):
                    shed()
            else:
                for _ in range(chance.randrange(6)):
                    await asyncio.sleep(0)
        for name in names:
            assert await rig.drain(name) == expected[name]
        for number in range(300):
            rig.session.purge_queue(f"q{number}")
        await rig.assert_empty()
