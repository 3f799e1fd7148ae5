"""Work that is as long as something is large takes several turns, and one commit."""

import asyncio

import pytest

from broker.model.settings import Binding, ExchangeSettings, ExchangeType, QueueSettings
from broker.queues.subscription import ConsumeOptions, Outcome
from broker.restore import restore
from broker.runtime.alarms import PER_TURN
from broker.runtime.workload import PER_STEP
from tests.broker.rig import Collector, Rig, message


async def largest_step(rig, left):
    """By how much `left()` falls in one turn at most, on its way to 0."""
    largest, before = 0, left()
    while before:
        await asyncio.sleep(0)
        rig.check()
        largest, before = max(largest, before - left()), left()
    return largest


async def test_a_chore_that_fails_ends_the_site_with_nothing_of_it_committed():
    def chore():
        rig.declare("half")
        yield
        raise RuntimeError("a fault")

    async with Rig(None) as rig:
        await rig.stored()
        rig.broker.workload.in_steps(chore())
        assert str(await rig.broker.failure) == "a fault"
        await rig.restart()
        assert not rig.session.has_queue("half")


async def test_an_exchange_with_very_many_bindings_is_gone_at_once_and_its_name_is_free():
    async with Rig(None) as rig:
        vhost, direct = rig.broker._vhosts["/"], ExchangeSettings(ExchangeType.DIRECT)
        rig.session.declare_exchange("x", direct)
        rig.declare("q")
        rig.declare("other")
        for number in range(3500):
            rig.session.bind(Binding("x", "q" if number % 2 else "other", b"%d" % number))
        await rig.stored()
        old = vhost.exchanges["x"]
        rig.session.delete_exchange("x")
        assert rig.session.bindings_to("q") == []
        rig.session.delete_queue("other")
        rig.session.declare_exchange("x", direct)
        rig.session.bind(kept := Binding("x", "q", b"3499"))
        assert len(old.bindings) == 3500
        assert await largest_step(rig, lambda: len(old.bindings)) <= 1000
        await rig.stored()
        assert rig.session.bindings_to("q") == [kept]
        await rig.restart(hard=True)
        assert rig.session.bindings_to("q") == [kept]


async def test_very_many_exclusive_queues_go_a_part_at_a_time():
    async with Rig(None) as rig:
        queues, owner = rig.broker._vhosts["/"].queues, rig.broker.connect_site("/")
        for _ in range(4 * PER_STEP):
            owner.declare_queue("", QueueSettings(exclusive=True))
        owner.close()
        assert len(queues) == 3 * PER_STEP
        assert await largest_step(rig, lambda: len(queues)) == PER_STEP


async def test_so_do_the_queues_of_a_deleted_vhost():
    async with Rig(None) as rig:
        for number in range(3 * PER_STEP):
            rig.declare(f"q{number}", fanout=True)
        await rig.publish([1], exchange="amq.fanout")
        queues = rig.broker._vhosts["/"].queues
        clearing = asyncio.create_task(rig.broker.admin("/").clear())
        assert await largest_step(rig, lambda: len(queues)) == PER_STEP
        assert await clearing == 3 * PER_STEP
        await rig.assert_empty()


async def test_so_do_queues_that_expire_together():
    async with Rig(None) as rig:
        for number in range(5 * PER_TURN):
            rig.declare(f"q{number}", unused_ms=3_600_000)
        rig._skipped += 3601
        assert await largest_step(rig, lambda: len(rig.broker._vhosts["/"].queues)) <= PER_TURN


async def test_a_slow_start_does_not_count_as_time_in_which_a_queue_was_unused(monkeypatch):
    async def slow_restore(*arguments):
        await restore(*arguments)
        await rig.skip(3601)

    async with Rig(None) as rig:
        rig.declare(unused_ms=3_600_000)
        await rig.publish([1])
        monkeypatch.setattr("broker.broker.restore", slow_restore)
        await rig.restart()
        await rig.skip(1800)
        assert rig.session.has_queue("q")
        await rig.until(lambda: not rig.session.has_queue("q"), step=1801)


@pytest.mark.parametrize(("how", "count", "step"), [(Outcome.MODIFIED, 12_000, 5000), (Outcome.REJECTED, 2500, 1000)])
async def test_very_many_unacknowledged_messages_come_back_in_parts_and_none_is_overtaken(how, count, step):
    async with Rig(None) as rig:
        rig.declare("dead")
        rig.declare(dead_letter_exchange="", dead_letter_key=b"dead")
        queue = rig.broker._vhosts["/"].queues["q"]
        subscription = rig.session.subscribe("q", Collector(), ConsumeOptions())
        await rig.publish(range(count))
        await rig.until(lambda: queue.unsettled == count)
        subscription.cancel()
        rig.session.publish(message(count))
        rig.session.subscribe("q", second := Collector(), ConsumeOptions(auto_ack=True))
        subscription.settle(range(min(subscription.held), max(subscription.held)), how)
        subscription.settle(list(subscription.held), how)
        assert queue.unsettled == count - step
        assert await largest_step(rig, lambda: queue.unsettled) <= step
        await rig.until(lambda: not rig.depth())
        assert await rig.drain("dead") + second.numbers == list(range(count + 1))


async def holding(rig, count, **settings):
    """A subscription that holds so many messages of "q"."""
    rig.declare("dead")
    rig.declare(dead_letter_exchange="", dead_letter_key=b"dead", **settings)
    subscription = rig.session.subscribe("q", Collector(), ConsumeOptions())
    await rig.publish(range(count))
    await rig.until(lambda: len(subscription.held) == count)
    return subscription


@pytest.mark.parametrize("auto_delete", [False, True])
async def test_what_was_rejected_before_its_queue_is_deleted_is_dead_lettered(auto_delete):
    async with Rig(None) as rig:
        subscription = await holding(rig, 2500, auto_delete=auto_delete)
        subscription.settle(list(subscription.held), Outcome.REJECTED)
        subscription.close()
        rig.session.delete_queue("q")
        await rig.stored()
        assert await rig.drain("dead") == list(range(2500))


async def test_a_purge_takes_all_that_was_given_back_before_it():
    async with Rig(None) as rig:
        (await holding(rig, 6000)).close()
        assert rig.session.purge_queue("q") == 6000
        await rig.assert_empty()


async def test_single_settlements_behind_a_long_one_share_their_turns():
    async with Rig(None) as rig:
        subscription, queue = await holding(rig, 2500), rig.broker._vhosts["/"].queues["q"]
        serials = list(subscription.held)
        subscription.settle(serials[:1500], Outcome.REJECTED)
        for serial in serials[1500:]:
            subscription.settle([serial], Outcome.REJECTED)
        for _ in range(10):
            await asyncio.sleep(0)
        assert queue.unsettled == 0
        assert await rig.drain("dead") == list(range(2500))
