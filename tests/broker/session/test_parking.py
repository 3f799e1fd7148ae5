"""Where a replay sends a parked message or a dead letter, and when it leaves it where it is."""

import pytest

from broker.api import ConsumeOptions, Outcome, ReplayLink, ReplayOptions, Selection
from broker.inspect.scope import Scope
from broker.model.dead_letter import cause_of
from broker.model.identity import Grants, Identity
from broker.model.settings import Binding, DedupSettings, ExchangeSettings, ExchangeType
from tests.broker.rig import Rig, message

TO_DEAD = {"dead_letter_exchange": "", "dead_letter_key": b"dead"}
DEDUP = DedupSettings(3_600_000)


def parking(rig, queue):
    return rig.broker.admin("/").parking(queue, "ann")


async def waiting(rig, queue):
    return [entry async for batch in parking(rig, queue).batches() for entry in batch]


async def replay(rig, queue, serials=None, who=None, **options):
    """How many went, and why the others did not."""
    rights = Scope(rig.broker, who or Identity("ann"))
    result = await parking(rig, queue).replay(Selection(serials), ReplayOptions(rights, **options))
    return result.done, {left.reason: left.count for left in result.left}


async def reject(rig, queue):
    subscription, _, _ = await rig.session.get(queue, ConsumeOptions(), 100)
    subscription.settle(list(subscription.held), Outcome.REJECTED)
    await rig.stored()


async def test_a_dead_letter_returns_to_its_own_queue_alone_and_past_dedup():
    async with Rig(None) as rig:
        rig.declare("dead")
        rig.declare("work", fanout=True, dedup=DEDUP, **TO_DEAD)
        rig.declare("colleague", fanout=True)
        await rig.publish([1], "job", exchange="amq.fanout", id=b"job-1")
        for _ in range(2):
            await reject(rig, "work")
            [letter] = await waiting(rig, "dead")
            cause = cause_of("dead", letter.message)
            assert (cause.reason, cause.source) == ("rejected", "queue 'work'")
            assert await replay(rig, "dead") == (1, {})
        await rig.restart(hard=True)
        [back] = await waiting(rig, "work")
        assert (back.message.key, back.message.id, back.message.added) == (b"job", b"job-1", None)
        assert (rig.depth("colleague"), rig.depth("dead")) == (1, 0)


async def test_what_was_only_published_there_goes_only_by_its_serial_and_to_a_named_queue():
    async with Rig(None) as rig:
        rig.declare("dead")
        rig.declare("spare")
        await rig.publish([1], "dead")
        serials = [entry.serial for entry in await waiting(rig, "dead")]
        assert await replay(rig, "dead") == (0, {})
        [why] = (await replay(rig, "dead", serials))[1]
        assert "neither parked nor" in why
        assert await replay(rig, "dead", serials, to_queue="dead") == (
            0,
            {"it would come straight back to this queue": 1},
        )
        assert await replay(rig, "dead", [*serials, 99], to_queue="spare") == (
            1,
            {"no such message waits in the queue": 1},
        )
        assert await rig.drain("spare") == [1]


async def test_a_dead_letter_that_dies_again_is_kept():
    async with Rig(None) as rig:
        rig.declare("dead")
        rig.declare(ttl_ms=1, **TO_DEAD)
        await rig.publish([1])
        await rig.until(lambda: rig.depth("dead"), 0.1)
        [first] = await waiting(rig, "dead")
        assert await replay(rig, "dead") == (1, {})
        await rig.until(lambda: rig.depth("dead"), 0.1)
        assert [entry.serial > first.serial for entry in await waiting(rig, "dead")] == [True]


async def test_a_replay_pushes_nothing_out_of_a_full_queue():
    async with Rig(None) as rig:
        rig.declare("dead")
        rig.declare(max_length=2, **TO_DEAD)
        await rig.publish(range(5))
        await rig.until(lambda: rig.depth("dead") == 3)
        assert await rig.drain() == [3, 4]
        assert await replay(rig, "dead") == (2, {"queue 'q' is full": 1})
        assert (await rig.drain(), await rig.drain("dead")) == ([0, 1], [2])


@pytest.mark.parametrize("kind", ["exchange", "queue"])
async def test_a_conflict_passes_as_a_new_attempt(kind):
    async with Rig(None) as rig:
        owner, exchange = ("once", "once") if kind == "exchange" else ("q", "")
        rig.session.declare_exchange("once", ExchangeSettings(ExchangeType.FANOUT, dedup=DEDUP))
        rig.declare(dedup=None if exchange else DEDUP)
        rig.session.bind(Binding("once", "q"))
        await rig.publish([1, 2], exchange=exchange, id=b"reused")
        [parked] = await waiting(rig, f"{owner}.parked")
        assert cause_of(f"{owner}.parked", parked.message).source == f"{kind} {owner!r}"
        assert await replay(rig, f"{owner}.parked") == (1, {})
        assert await rig.drain() == [1, 2]


async def test_what_a_link_parked_waits_for_that_link_or_stays_if_there_is_none():
    async with Rig(None) as rig:
        rig.session.park("move", message(1), "refused")
        [why] = (await replay(rig, "move.parked"))[1]
        assert "no link 'move' that could take it" in why
        woken = []
        link = ReplayLink("", "move.parked.replay", lambda: woken.append(True))
        assert await replay(rig, "move.parked", links=lambda: [link]) == (1, {})
        assert (await rig.drain(link.queue), woken) == ([1], [True])


async def test_a_limited_admin_replays_only_to_where_it_may_write():
    async with Rig(None) as rig:
        rig.declare("dead")
        for number, name in enumerate(("mine", "theirs")):
            rig.declare(name, **TO_DEAD)
            await rig.publish([number], name)
            await reject(rig, name)
        who = Identity("ann", ("/",), admin_limits=(Grants(write=("mine",), read=("dead",)),))
        done, [why] = await replay(rig, "dead", who=who)
        assert (done, "write access to queue 'theirs'" in why) == (1, True)
        assert [await rig.drain(name) for name in ("mine", "theirs", "dead")] == [[0], [], [1]]


async def test_a_drop_takes_only_what_its_dry_run_counted_and_is_counted():
    async with Rig(None) as rig:
        for number in (1, 2):
            rig.session.park("move", message(number), "refused")
        counted = await parking(rig, "move.parked").drop(Selection(dry_run=True))
        assert (counted.matched, counted.done, rig.depth("move.parked")) == (2, 0, 2)
        rig.session.park("move", message(3), "refused")
        assert (await parking(rig, "move.parked").drop(Selection(up_to=counted.up_to))).done == 2
        assert rig.broker.drops.by_cause["dropped by an operator"] == 2
        await rig.restart(hard=True)
        assert await rig.drain("move.parked") == [3]
