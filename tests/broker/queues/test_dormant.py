"""What a queue keeps in memory while nobody reads it."""

import asyncio
import gc
import sys
import tracemalloc

from broker.queues.subscription import ConsumeOptions
from broker.runtime.alarms import PER_TURN
from broker.store import rows
from tests.broker.queues.test_fan_out import declare, to_all
from tests.broker.rig import Collector, Rig, message, number_of


async def test_an_idle_queue_with_a_binding_and_a_few_messages_takes_little_memory(tmp_path):
    async with Rig(tmp_path) as rig:
        declare(rig, 3000)
        await rig.publish(range(3), exchange="amq.fanout")
        await rig.stop()
        gc.collect()
        tracemalloc.start()
        try:
            await rig.start()
            gc.collect()
            taken = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert taken / 3000 < 1600
        assert await rig.drain("q2999") == [0, 1, 2]


async def test_a_deleted_queue_is_freed_without_a_collection():
    async with Rig(None) as rig:
        rig.declare("short-lived", fanout=True, ttl_ms=60_000, unused_ms=60_000)
        await rig.publish([1], exchange="amq.fanout")
        queue = rig.broker._vhosts["/"].queues["short-lived"]
        rig.session.delete_queue("short-lived")
        await rig.stored()
        assert sys.getrefcount(queue) == 2  # its name here, and the argument


async def test_only_so_many_unread_queues_keep_their_messages_in_memory():
    async with Rig(None) as rig:
        declare(rig, 4000)
        for number in range(4000):
            rig.session.publish(message(number, f"q{number}"))
            if not number % 100:
                await rig.stored()
        await rig.stored()
        await rig.until(lambda: len(rig.broker._context.pages.by_number) <= 2100)
        assert await rig.drain("q3999") == [3999]


async def test_a_trickle_shares_one_page_although_the_queue_is_dormant_in_between():
    async with Rig(None) as rig:
        declare(rig, 200)
        await rig.publish(range(5), exchange="amq.fanout", per_commit=1)
        assert (len(rig.broker._context.pages.dormant), rig.broker._context.pages.by_number) == (200, {})
        assert await rig.drain("q0") == list(range(5))


async def test_a_message_that_was_delivered_before_its_commit_is_stored_although_its_queue_is_empty():
    async with Rig(None) as rig:
        rig.declare()
        await rig.stored()
        subscription = rig.session.subscribe("q", collector := Collector(), ConsumeOptions())
        rig.session.publish(message(1))
        assert (rig.depth(), collector.numbers) == (0, [1])
        subscription.cancel()
        await rig.stored()
        await rig.restart(hard=True)
        assert await rig.drain() == [1]


async def test_a_block_is_rewritten_with_what_dormant_pages_still_need():
    async with Rig(None) as rig:
        rig.declare("kept")
        rig.declare("gone")
        for number in range(100):
            rig.session.publish(message(number, "gone" if number % 20 else "kept", 1000))
        await rig.restart()
        assert await rig.drain("gone")
        pages, before = rig.broker._context.pages, await rig.bytes_in(rows.BLOCK)
        await rig.until(lambda: not pages.blocks.sparse, step=1)
        await rig.stored()
        assert pages.dormant
        assert await rig.bytes_in(rows.BLOCK) < before / 4
        await rig.restart()
        assert await rig.drain("kept") == list(range(0, 100, 20))


async def test_a_browser_goes_on_while_its_queue_could_be_dormant():
    async with Rig(None) as rig:
        queue = declare(rig, 200)[0]
        await rig.publish(range(4), exchange="amq.fanout")
        seen = await queue.browse().next(2)
        await rig.publish([4], exchange="amq.fanout")
        queue.backlog.withdraw(queue.backlog.still_waiting(seen))
        assert [number_of(entry) for entry in seen] == [0, 1]
        assert await rig.drain("q0") == [2, 3, 4]


async def test_messages_that_expire_together_are_read_back_a_few_queues_at_a_time():
    async with Rig(None) as rig:
        declare(rig, 1000, ttl_ms=3_600_000)
        rig.session.publish(to_all(1))
        await rig.restart()
        queues, context = rig.broker._vhosts["/"].queues.values(), rig.broker._context
        assert not context.pages.by_number
        rig._skipped += 3601
        while any(queue.backlog.count for queue in queues):
            assert context.reading < 4 * PER_TURN
            rig.check()
            await asyncio.sleep(0)
        assert rig.broker.drops.by_cause == {"expired": 1000}
        await rig.assert_empty()
