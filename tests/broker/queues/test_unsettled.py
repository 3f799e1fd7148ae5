"""What unsettled messages cost in memory, and full buffers that links feed."""

import asyncio
from functools import partial

from broker.model.message import Hop
from broker.model.settings import Limits, Overflow
from broker.queues.subscription import ConsumeOptions, Outcome
from broker.routing.publish import PublishResult
from broker.runtime.in_flight import InFlight, InFlightShare
from tests.broker.rig import KIB, MIB, Collector, message, number_of

SMALL = Limits(memory=16 * MIB, disk_free=0)  # of which messages may take 2.8 MiB


async def test_a_body_counts_once_however_many_hold_it(rig):
    async with rig:
        holders = [Collector() for _ in range(50)]
        for number in range(len(holders)):
            rig.declare(f"q{number}", fanout=True)
        await rig.publish([0], size=MIB, exchange="amq.fanout")
        await rig.restart()
        for number, holder in enumerate(holders):
            rig.session.subscribe(f"q{number}", holder, ConsumeOptions())
        await rig.until(lambda: all(holder.entries for holder in holders))
        assert MIB < rig.broker.backpressure.resident < MIB + 50 * KIB
        assert len({id(holder.entries[0].message.body) for holder in holders}) == 1


async def test_the_claims_of_an_absent_claimant_take_no_memory_and_come_back_in_order(rig):
    async with rig:
        rig.declare()
        link, options = Collector(), ConsumeOptions(claimant="hq")
        subscription = rig.session.subscribe("q", link, options)
        for number in range(300):
            rig.session.publish(message(number, persistent=bool(number % 3)))
        await rig.until(lambda: len(link.entries) == 300)
        subscription.close()
        await rig.until(lambda: not rig.broker.backpressure.resident)
        await rig.publish([300])
        heir = Collector()
        subscription = rig.session.subscribe("q", heir, options)
        await rig.until(lambda: len(heir.entries) == 301)
        assert heir.numbers == list(range(301))
        subscription.settle(list(subscription.held))
        await rig.assert_empty()


async def paged_out(rig, count, **settings):
    """Subscriptions that each hold one large message of a queue of their own, most of them paged out."""
    subscriptions = []
    for number in range(count):
        rig.declare(f"q{number}", **settings)
        subscriptions.append(rig.session.subscribe(f"q{number}", Collector(), ConsumeOptions()))
        await rig.publish([number], f"q{number}", 512 * KIB, persistent=bool(number % 2))
    await rig.until(lambda: rig.broker.backpressure.resident < 2 * MIB, step=0.3)
    assert sum(entry.is_paged_out for each in subscriptions for entry in each.held.values()) > count // 2
    return subscriptions


async def test_a_paged_out_message_can_be_given_back_looked_at_and_taken(rig):
    rig.limits = SMALL
    async with rig:
        for number, subscription in enumerate(await paged_out(rig, 10)):
            subscription.close()
            (seen,) = await rig.broker._vhosts["/"].queues[f"q{number}"].peek(0, 1)
            assert (number_of(seen), seen.redelivered) == (number, True)
            assert await rig.drain(f"q{number}") == [number]
        await rig.assert_empty()


async def test_a_paged_out_message_is_dead_lettered_when_rejected_or_expired(rig):
    rig.limits = SMALL
    async with rig:
        rig.declare("dead")
        settings = {"dead_letter_exchange": "", "dead_letter_key": b"dead", "ttl_ms": 600_000}
        subscriptions = await paged_out(rig, 10, **settings)
        for subscription in subscriptions[:5]:
            subscription.settle(list(subscription.held), Outcome.REJECTED)
        for subscription in subscriptions[5:]:
            subscription.close()
        await rig.until(lambda: rig.depth("dead") == 5)
        await rig.skip(601)
        await rig.until(lambda: rig.depth("dead") == 10)
        assert sorted(await rig.drain("dead")) == list(range(10))
        await rig.assert_empty()


async def test_very_many_consumers_that_never_acknowledge_leave_room_and_get_more_when_there_is_more(rig):
    rig.limits = SMALL
    async with rig:
        rig.declare()
        await rig.publish(range(10_000))
        stuck, subscriptions = [Collector() for _ in range(100)], []
        for consumer in stuck:
            subscriptions.append(rig.session.subscribe("q", consumer, ConsumeOptions()))
            await rig.until(lambda consumer=consumer: consumer.entries)
        await rig.skip(0.3)
        assert not rig.broker.backpressure.is_short_of_memory()
        before = len(stuck[-1].entries)
        for subscription in subscriptions[:-1]:
            subscription.cancel()
            subscription.settle(list(subscription.held))
        await rig.until(lambda: len(stuck[-1].entries) > before + 200, step=0.3)


def offer(rig, link):
    """How many messages the full buffer takes from this link."""
    path, count = (Hop("far", "/", "", link),), 0
    while rig.session.publish_inbound(message(count, path=path), "q") is PublishResult.ROUTED:
        count += 1
    return count


async def test_a_full_buffer_takes_some_from_each_link_but_does_not_grow_while_it_stands_still(rig):
    async with rig:
        rig.declare(max_length=10, overflow=Overflow.REJECT)
        await rig.publish(range(10))
        assert offer(rig, "far/spoke") == 0  # no link reads it, so it is in no ring
        onward = rig.session.subscribe("q", Collector(), ConsumeOptions(prefetch=0, claimant="/onward"))
        assert rig.session.publish(message(0)) is PublishResult.REFUSED
        assert [offer(rig, "far/spoke"), offer(rig, "far/ring")] == [10, 0]
        for expected in ([1, 1], [0, 0]):
            await rig.skip(60)
            assert [offer(rig, "far/spoke"), offer(rig, "far/ring")] == expected
        onward.set_prefetch(5)
        await rig.until(lambda: len(onward.held) == 5)
        onward.set_prefetch(0)
        onward.settle(list(onward.held))
        assert [offer(rig, "far/spoke"), offer(rig, "far/ring")] == [3, 0]
        await rig.skip(60)
        assert offer(rig, "far/ring") == 5


async def test_links_that_overtake_a_waiting_one_make_way_once_only_they_are_in_its_way():
    whole, woken = InFlight(), []
    whole.limit = 12 * MIB
    slow, other, giant = (InFlightShare(whole, partial(woken.append, name)) for name in ("slow", "other", "giant"))
    assert [slow.take([4 * MIB]), giant.take([15 * MIB]), other.take([4 * MIB])] == [1, 0, 1]
    slow.release(4 * MIB)
    assert slow.take([4 * MIB]) == 0
    other.release(4 * MIB)
    await asyncio.sleep(0)
    assert woken == ["giant"]
    assert giant.take([15 * MIB]) == 1


async def test_a_message_that_is_given_back_paged_out_and_withdrawn_within_one_commit_stays_gone(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(3), size=2 * KIB)
        queue = rig.broker._vhosts["/"].queues["q"]
        subscription, seen, _ = await rig.session.get("q", ConsumeOptions(), 1)
        await queue.backlog.at_rest()
        subscription.close()
        for shed in list(rig.broker.backpressure.sheddable.values()):
            shed()
        queue.backlog.withdraw(queue.backlog.still_waiting(seen))  # as a replay does, or a dead letter that goes on
        await rig.restart()
        assert await rig.drain() == [1, 2]
        await rig.assert_empty()
