"""What a link keeps after delivery, and what it owes a receiver that was restored."""

from broker.model.history import History, lowest_of_each_run
from broker.model.settings import KeepDelivered, Limits
from broker.queues.delivered import IN_ITS_STREAM, LOST_IN_RESTORE
from broker.queues.subscription import ConsumeOptions
from broker.store import rows
from tests.broker.rig import KIB, MIB, Collector, Rig, message

KEEP = KeepDelivered()
FAR = 1 << 40  # between runs


def meet(rig, keep=KEEP, store="there"):
    log = rig.session.delivered("/link")
    log.meet(store, "terms", keep)
    return log


async def deliver(rig, log, numbers, size=16, is_kept=lambda number: True):
    """From a queue, as a link does."""
    rig.declare()
    await rig.publish(numbers, size=size)
    collector = Collector()
    subscription = rig.session.subscribe("q", collector, ConsumeOptions(claimant="/link"))
    await rig.until(lambda: len(collector.entries) == len(numbers))
    for number, entry in zip(numbers, collector.entries, strict=True):
        log.add(log.record.count, [entry.serial], [entry.address * is_kept(number)], [entry.size], [entry.stamp])
        subscription.settle([entry.serial])
    subscription.close()
    await rig.stored()


async def owed(log):
    return [each for page, turn in log.owed_runs() for each in await log.read_run(page, turn)]


async def owed_numbers(log):
    return [int(each.body[:7]) for each in await log.read(await owed(log))]


async def refill(log, count=None):
    for each in (await owed(log))[:count]:
        log.add(log.record.count, *([field] for field in each.fields[:4]))
        log.settle(each)


async def test_a_rewind_owes_what_follows_the_receivers_count(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(300))
        assert (log.rewind(100), log.owed, log.record.count) == (0, 200, 100)
        assert await owed_numbers(log) == list(range(100, 300))
        await refill(log)
        assert (log.owed, log.record.count, log.owed_runs()) == (0, 300, [])


async def test_keeping_writes_no_message_again(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(100), size=4 * KIB)
        log.rewind(0)
        await refill(log)
        await rig.stored()
        assert 400 * KIB < rig.store.written[rows.BLOCK] + rig.store.written[rows.TAIL] < 440 * KIB


async def test_a_refill_goes_on_after_a_crash(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(200))
        log.rewind(20)
        await refill(log, 50)
        await rig.stored()
        await refill(log, 10)
        await rig.restart(hard=True)
        log = meet(rig)
        assert (log.record.count, log.owed) == (70, 130)
        assert await owed_numbers(log) == list(range(70, 200))


async def test_a_second_rewind_during_a_refill_keeps_the_order(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(200))
        log.rewind(100)
        await refill(log, 30)
        assert log.rewind(50) == 0
        await rig.restart()
        assert await owed_numbers(meet(rig)) == list(range(50, 200))


async def test_past_max_bytes_the_oldest_go_and_are_counted_as_lost(rig):
    async with rig:
        log = meet(rig, KeepDelivered(max_bytes=256 * KIB))
        await deliver(rig, log, range(1000), size=KIB)
        lost = log.rewind(0)
        assert 128 < log.owed <= 256
        assert await owed_numbers(log) == list(range(lost, 1000))
        assert log.record.count == lost == rig.broker.drops.by_cause[LOST_IN_RESTORE]
        assert await rig.bytes_in(rows.BLOCK) < 512 * KIB


async def test_past_max_age_all_goes_but_what_is_owed(rig):
    async with rig:
        log = meet(rig, KeepDelivered(max_age_ms=80_000))
        await deliver(rig, log, range(10))
        await rig.skip(79)
        log.trim()
        assert log.rewind(0) == 0
        await rig.skip(1000)
        log.trim()
        assert await owed_numbers(log) == list(range(10))
        await refill(log)
        await rig.skip(91)
        await rig.until(lambda: not rig.broker._context.pages.by_number, step=1)
        await rig.assert_empty()
        assert log.rewind(0) == 10


async def test_when_keeping_is_turned_off_it_only_counts(rig):
    async with rig:
        await deliver(rig, meet(rig), range(10))
        log = meet(rig, None)
        await deliver(rig, log, range(5))
        await rig.assert_empty()
        assert (log.rewind(3), log.owed, log.record.count) == (12, 0, 15)


async def test_a_store_in_memory_keeps_nothing():
    async with Rig(None) as rig:
        log = meet(rig)
        await deliver(rig, log, range(5))
        await rig.assert_empty()
        assert log.rewind(0) == 5


async def test_each_lost_position_counts_once_over_many_restores(rig):
    async with rig:
        log = meet(rig, None)
        await deliver(rig, log, range(20))
        assert [log.rewind(10), log.rewind(10), log.rewind(15)] == [10, 0, 0]
        log = meet(rig)
        await deliver(rig, log, range(10))
        await deliver(rig, log, range(10), is_kept=lambda _: False)
        assert log.rewind(35) == 5
        await rig.restart()
        log = meet(rig)
        assert (log.rewind(5), log.owed, log.record.count) == (10, 10, 30)
        assert log.rewind(0) == 5


async def test_those_that_cannot_be_read_again_count_once_too(rig):
    async with rig:
        log = meet(rig)
        log.add(0, [1, 2, 3], [IN_ITS_STREAM] * 3, [8] * 3, [0] * 3)
        log.rewind(0)
        first, *_ = found = await owed(log)
        assert await log.read(found) == [None] * 3
        log.settle(first)
        log.skip(1)
        assert (log.rewind(0), log.owed, log.record.count) == (0, 2, 1)
        assert rig.broker.drops.by_cause[LOST_IN_RESTORE] == 1


async def test_a_message_that_no_queue_stored_is_kept_too(rig):
    async with rig:
        log = meet(rig)
        log.add(0, [7, 8], [log.place(message(1)), log.place(message(2))], [16, 16], [0, 0])
        await rig.restart()
        log = meet(rig)
        log.rewind(0)
        assert await owed_numbers(log) == [1, 2]


async def test_another_receiver_starts_from_nothing(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(10))
        log.rewind(6)
        assert not log.meet("there", "terms", KEEP)
        assert log.meet("elsewhere", "terms", KEEP)
        assert (log.record.count, log.owed, rig.broker.drops.by_cause["refill given up"]) == (0, 0, 4)
        await rig.assert_empty()


async def test_a_link_that_has_gone_owes_nothing(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(10))
        log.rewind(0)
        rig.session.retire_delivered(lambda owner: owner == "/other")
        assert log.owed == 10
        rig.session.retire_delivered(lambda owner: owner == "/link")
        assert rig.broker.drops.by_cause["refill given up"] == 10
        await rig.assert_empty()


async def test_compaction_spares_what_is_kept(rig):
    async with rig:
        rig.store.has_tail = False
        log = meet(rig)
        await deliver(rig, log, range(400), size=KIB, is_kept=lambda number: not number % 20)
        before = rig.store.written[rows.BLOCK]
        await rig.until(
            lambda: rig.store.written[rows.BLOCK] > before and not rig.broker._context.pages.blocks.sparse, 1
        )
        await rig.restart()
        assert await rig.bytes_in(rows.BLOCK) < 60 * KIB
        log = meet(rig)
        assert log.rewind(0) == 380
        assert await owed_numbers(log) == list(range(0, 400, 20))


async def test_on_a_low_disk_it_gives_way_unless_it_is_owed(rig):
    rig.limits = Limits(disk_free=64 * MIB)
    async with rig:
        rig.store.free_bytes = lambda: 1024 * MIB
        rig.broker.backpressure.check()
        log = meet(rig)
        await deliver(rig, log, range(10))
        log.rewind(5)
        rig.store.free_bytes = lambda: 65 * MIB
        rig.broker.backpressure.check()
        assert not log.is_keeping
        assert not rig.broker.backpressure.blocked
        log.trim()
        assert await owed_numbers(log) == list(range(5, 10))
        await refill(log)
        log.trim()
        await rig.assert_empty()


async def test_a_damaged_page_is_given_up_and_the_rest_is_still_owed(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(100))
        log.rewind(0)
        await rig.stop()
        store = rig.open_store()
        row, data = next(iter(store.scan(rows.PAGE_ENTRIES, rows.PAGE_ENTRIES + rows.LAST_NUMBER)))
        store.commit({row: data[:-1] + bytes([data[-1] ^ 1])})
        store.close()
        await rig.start()
        log = meet(rig)
        page, turn = log.owed_runs()[0]
        assert await log.read_run(page, turn) is None
        lost = log.give_up(page)
        assert 0 < lost == 100 - log.owed < 100
        assert await owed_numbers(log) == list(range(lost, 100))


async def test_a_sender_has_gone_back_only_if_it_once_settled_more(rig):
    async with rig:
        log = meet(rig)
        await deliver(rig, log, range(5))
        log.note_settled(5)
        assert not log.record.has_gone_back
        log.note_settled(6)
        log.catch_up(9)
        await rig.restart()
        log = meet(rig)
        assert log.record.has_gone_back
        assert (log.rewind(3), log.owed) == (4, 2)


async def test_the_lowest_owed_serials_follow_each_rewind(rig):
    async with rig:
        log = meet(rig)
        log.add(0, [5, FAR + 2, 9, 7, FAR + 1], [IN_ITS_STREAM] * 5, [8] * 5, [0] * 5)
        log.rewind(2)
        assert sorted(await log.lowest_owed(*log.owed_runs()[0])) == [7, FAR + 1]
        await refill(log)
        log.rewind(0)
        assert sorted(await log.lowest_owed(*log.owed_runs()[0])) == [5, FAR + 2]


def test_floors_stop_short_of_what_is_owed_in_each_run():
    runs = [(2 * FAR, 2 * FAR + 9), (1, 10), (FAR, FAR + 9)]  # a stream's are in no order
    history = History("s", runs, runs).before(lowest_of_each_run([8, 6, FAR, FAR + 5]))
    assert history.done == [runs[0], (1, 5)]
    assert [serial for serial in (0, 5, 6, 10, 11, FAR, 2 * FAR) if history.may_bring(serial)] == [6, 10, FAR]
