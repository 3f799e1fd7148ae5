"""Giving space back, and running out of it."""

import asyncio

import pytest

from broker.model.settings import Limits
from broker.queues.subscription import ConsumeOptions
from broker.store import rows
from tests.broker.rig import KIB, MIB, Collector, Rig, message


async def wait_for_blocks_under(rig, size):
    for _ in range(200):
        await rig.skip(1.1)
        await rig.stored()
        if await rig.bytes_in(rows.BLOCK) < size and not await rig.rows(rows.SPARSE):
            return
    pytest.fail(f"the blocks still take {await rig.bytes_in(rows.BLOCK)} bytes")


async def test_unacknowledged_messages_do_not_pin_the_blocks_around_them(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(3000), size=KIB)
        collector = Collector()
        subscription = rig.session.subscribe("q", collector, ConsumeOptions())
        await rig.until(lambda: len(collector.entries) == 3000)
        subscription.settle([entry.serial for n, entry in enumerate(collector.entries) if n % 100])
        await wait_for_blocks_under(rig, 40 * KIB)
        await rig.restart(hard=True)
        assert await rig.drain() == list(range(0, 3000, 100))
        await rig.assert_empty()


@pytest.mark.parametrize("restart", ["before", "after"])
async def test_a_purge_frees_blocks_shared_with_another_queue_across_a_restart(rig, restart):
    async with rig:
        rig.declare("bulk")
        rig.declare("rare")
        for n in range(20):
            rig.session.publish(message(n, "rare"))
            await rig.publish(range(100), "bulk", size=KIB)
        if restart == "before":
            await rig.restart()
        rig.session.purge_queue("bulk")
        await rig.stored()
        if restart == "after":
            await rig.restart(hard=True)
        await wait_for_blocks_under(rig, 10 * KIB)
        assert await rig.drain("rare") == list(range(20))
        await rig.assert_empty()


async def test_on_a_full_disk_nothing_is_confirmed_and_publishers_are_blocked_at_once(rig):
    async with rig:
        rig.declare()
        await rig.stored()
        rig.store.is_full, confirmed, flow = True, [], rig.broker.backpressure
        for n in range(3):
            rig.session.publish(message(n))
            rig.session.after_commit(lambda n=n: confirmed.append(n))
            await rig.until(lambda: flow.blocked)
            await rig.skip(1)
        assert (flow.blocked, flow.links_blocked, confirmed) == ("the disk is full", "the disk is full", [])
        rig.store.is_full = False
        await rig.until(lambda: len(confirmed) == 3 and not flow.blocked, step=0.1)
        assert confirmed == [0, 1, 2]
        await rig.restart(hard=True)
        assert await rig.drain() == [0, 1, 2]


async def test_settlements_join_a_commit_that_found_no_room(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(100), size=KIB)
        commit = rig.store.commit

        def commit_if_it_frees(changes):
            rig.store.is_full = rig.store.is_full and not any(
                row >= rows.BLOCK and data is None for row, data in changes.items()
            )
            commit(changes)

        rig.store.commit, rig.store.is_full = commit_if_it_frees, True
        rig.session.publish(message(100))
        await rig.until(lambda: rig.broker.backpressure.blocked)
        assert await rig.drain() == list(range(101))
        await rig.assert_empty()


async def test_publishers_wait_for_disk_space_before_links_do(rig):
    rig.limits = Limits(disk_free=100 * MIB)
    async with rig:
        flow, states = rig.broker.backpressure, []
        for free in (101, 99, 62, 49, 51, 100):
            rig.store.free_bytes = lambda free=free: free * MIB
            await rig.skip(0.3)
            states.append((flow.shortage, flow.blocked, flow.links_blocked))
        low, none = "low on disk", ("", "", "")
        assert states == [none, (low, "", ""), (low, low, ""), (low, low, low), (low, low, ""), none]


async def test_the_memory_store_blocks_publishers_at_the_memory_limit():
    rig = Rig(None)
    rig.limits = Limits(memory=16 * MIB)
    async with rig:
        rig.declare()
        await rig.publish(range(400), size=10 * KIB, per_commit=20)
        await rig.skip(0.3)
        assert rig.broker.backpressure.blocked == "low on memory"
        assert await rig.drain() == list(range(400))
        await rig.skip(0.3)
        assert not rig.broker.backpressure.blocked


async def test_the_file_shrinks_under_steady_traffic_too(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.declare()
        rig.declare("bulk")
        await rig.publish(range(90), "bulk", size=MIB, per_commit=8)
        rig.session.purge_queue("bulk")
        for _ in range(60):
            if (tmp_path / "store.db").stat().st_size < 75 * MIB:
                return
            await rig.publish(range(40), per_commit=1)
            await rig.drain()
            await rig.skip(1)
            await asyncio.sleep(0.01)
        pytest.fail("the file did not shrink")
