"""A queue's own rules: limits, expiry, priorities, settlement and whose turn it is."""

import pytest

from broker.model.dead_letter import deaths_of
from broker.model.errors import Refused
from broker.model.settings import QUORUM, Overflow
from broker.queues.subscription import CancelReason, ConsumeOptions, Outcome
from broker.routing.publish import PublishResult
from tests.broker.rig import Collector, Rig, message

DIES = {"dead_letter_exchange": "", "dead_letter_key": b"dead"}


@pytest.fixture
def rig():
    return Rig(None)


def subscribe(rig, **options):
    collector = Collector()
    return collector, rig.session.subscribe("q", collector, ConsumeOptions(**options))


@pytest.mark.parametrize("limit", [{"max_length": 3}, {"max_bytes": 3 * 16}])
@pytest.mark.parametrize(
    ("overflow", "refused", "kept", "dead"),
    [
        (Overflow.DROP_OLDEST, 0, [2, 3, 4], [0, 1]),
        (Overflow.REJECT, 2, [0, 1, 2], []),
        (Overflow.REJECT_AND_DEAD_LETTER, 2, [0, 1, 2], [3, 4]),
    ],
)
async def test_a_full_queue_follows_its_overflow(rig, limit, overflow, refused, kept, dead):
    async with rig:
        rig.declare("dead")
        rig.declare(overflow=overflow, **limit, **DIES)
        results = [rig.session.publish(message(number)) for number in range(5)]
        assert results.count(PublishResult.REFUSED) == refused
        await rig.stored()
        assert (await rig.drain(), await rig.drain("dead")) == (kept, dead)


@pytest.mark.parametrize(("of_queue", "own"), [(60_000, -1), (None, 60_000), (60_000, 600_000), (600_000, 60_000)])
async def test_the_shorter_time_to_live_holds_and_the_drop_is_counted(rig, of_queue, own):
    async with rig:
        rig.declare(ttl_ms=of_queue)
        await rig.publish([1], ttl_ms=own)
        await rig.skip(50)
        assert rig.depth() == 1
        await rig.skip(20)
        assert (rig.depth(), rig.broker.drops.by_cause) == (0, {"expired": 1})


async def test_a_message_with_no_time_to_live_reaches_only_a_consumer_that_is_ready(rig):
    async with rig:
        rig.declare(ttl_ms=0)
        collector, _ = subscribe(rig, prefetch=1)
        await rig.publish([1, 2])
        await rig.until(lambda: rig.broker.drops.by_cause["expired"])
        assert collector.numbers == [1]


@pytest.mark.parametrize(
    ("settings", "order"),
    [({}, [0, 1, 2, 3]), ({"max_priority": 5}, [2, 3, 1, 0]), ({"kind": QUORUM}, [2, 3, 0, 1])],
)
async def test_priorities_count_up_to_the_queues_highest_also_after_a_restart(rig, settings, order):
    async with rig:
        rig.declare(**settings)
        for number, priority in enumerate([0, 4, 5, 9]):
            await rig.publish([number], priority=priority)
        await rig.restart()
        assert await rig.drain() == order


@pytest.mark.parametrize(("outcome", "count"), [(Outcome.RELEASED, 0), (Outcome.MODIFIED, 1)])
async def test_what_is_given_back_returns_to_its_place(rig, outcome, count):
    async with rig:
        rig.declare()
        await rig.publish(range(4))
        collector, subscription = subscribe(rig, prefetch=2)
        await rig.until(lambda: len(collector.entries) == 2)
        subscription.settle([entry.serial for entry in reversed(collector.entries)], outcome)
        await rig.until(lambda: len(collector.entries) == 4)
        assert collector.numbers == [0, 1, 0, 1]
        assert [(entry.count, entry.redelivered) for entry in collector.entries[2:]] == [(count, bool(count))] * 2


@pytest.mark.parametrize(
    ("settings", "outcome", "deliveries", "reason"),
    [
        ({"max_deliveries": 3}, Outcome.MODIFIED, 3, "delivery_limit"),
        ({"kind": QUORUM}, Outcome.MODIFIED, 21, "delivery_limit"),
        ({}, Outcome.REJECTED, 1, "rejected"),
    ],
)
async def test_a_message_that_no_consumer_takes_dies_with_its_reason(rig, settings, outcome, deliveries, reason):
    async with rig:
        rig.declare("dead")
        rig.declare(**settings, **DIES)
        collector, subscription = subscribe(rig)
        await rig.publish([1])
        while not rig.depth("dead"):
            await rig.until(lambda: subscription.held)
            subscription.settle(list(subscription.held), outcome)
        assert len(collector.entries) == deliveries
        (letter,) = await rig.broker._vhosts["/"].queues["dead"].peek(0, 2)
        assert [(each["queue"], each["reason"]) for each in deaths_of(letter.message)] == [("q", reason)]


async def test_consumers_take_turns_and_a_lower_priority_gets_only_what_they_have_no_room_for(rig):
    async with rig:
        rig.declare()
        (low, _), (first, _), (second, _) = (subscribe(rig, prefetch=2, priority=each) for each in (0, 1, 1))
        await rig.publish(range(5))
        assert (first.numbers, second.numbers, low.numbers) == ([0, 2], [1, 3], [4])


async def test_a_single_consumer_is_served_alone_and_the_next_inherits_what_it_held(rig):
    async with rig:
        rig.declare(single_consumer=True)
        (first, active), (second, _) = subscribe(rig, prefetch=1), subscribe(rig)
        await rig.publish(range(3))
        assert (rig.depth(), first.numbers, second.numbers) == (2, [0], [])
        active.close()
        await rig.until(lambda: len(second.entries) == 3)
        assert second.numbers == [0, 1, 2]


@pytest.mark.parametrize("order", [(True, False), (False, True)])
async def test_an_exclusive_consumer_shares_its_queue_with_none(rig, order):
    async with rig:
        rig.declare()
        subscribe(rig, exclusive=order[0])
        with pytest.raises(Refused, match="in exclusive use"):
            subscribe(rig, exclusive=order[1])


async def test_the_queues_timeout_ends_a_consumer_that_does_not_acknowledge(rig):
    async with rig:
        rig.declare(ack_timeout_ms=10_000)
        collector, _ = subscribe(rig, ack_timeout_ms=1 << 40)
        await rig.publish([1])
        began = rig.broker.clock.now()
        await rig.until(lambda: hasattr(collector, "why"), 0.3)
        assert rig.broker.clock.now() - began >= 10_000
        assert (collector.why, await rig.drain()) == (CancelReason.ACK_TIMEOUT, [1])


@pytest.mark.parametrize("settings", [{"auto_delete": True}, {"unused_ms": 5000}])
async def test_a_queue_deletes_itself_only_after_its_last_consumer(rig, settings):
    async with rig:
        rig.declare(**settings)
        rig.declare("marker", unused_ms=10_000)
        (_, first), (_, last) = subscribe(rig), subscribe(rig)
        first.close()
        await rig.until(lambda: not rig.session.has_queue("marker"), 3)
        assert rig.session.has_queue("q")
        last.close()
        await rig.until(lambda: not rig.session.has_queue("q"), 3)
        await rig.restart()
        assert not rig.session.has_queue("q")
