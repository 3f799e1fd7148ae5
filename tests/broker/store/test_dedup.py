import random

import pytest

from broker.model.settings import Conflict, DedupSettings, Overflow
from broker.routing.publish import PublishResult
from broker.store import rows
from tests.broker.rig import message

ROUTED, DUPLICATE = PublishResult.ROUTED, PublishResult.DUPLICATE


def send(rig, number, **fields):
    return rig.session.publish(message(number, **{"id": b"%d" % number} | fields))


async def test_an_id_is_known_after_its_message_is_gone_and_the_process_crashed(rig):
    async with rig:
        rig.declare(dedup=DedupSettings())
        assert [send(rig, n) for n in (1, 1, 2)] == [ROUTED, DUPLICATE, ROUTED]
        assert await rig.drain() == [1, 2]
        await rig.restart(hard=True)
        assert [send(rig, n) for n in (1, 2, 3)] == [DUPLICATE, DUPLICATE, ROUTED]
        assert await rig.drain() == [3]
        assert rig.broker.drops.by_cause["duplicate"] == 2


async def test_messages_without_an_id_all_pass(rig):
    async with rig:
        rig.declare(dedup=DedupSettings())
        assert [send(rig, 1, id=b"") for _ in range(10)] == [ROUTED] * 10


async def test_a_refused_message_leaves_no_id(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(), max_length=1, overflow=Overflow.REJECT)
        assert [send(rig, 1), send(rig, 2)] == [ROUTED, PublishResult.REFUSED]
        assert await rig.drain() == [1]
        assert [send(rig, 2), send(rig, 2)] == [ROUTED, DUPLICATE]


async def test_an_id_is_held_for_the_window_and_little_longer(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(window_ms=3_600_000))
        send(rig, 1)
        await rig.stored()
        await rig.skip(1800)
        send(rig, 2)
        await rig.restart()
        await rig.skip(1700)
        assert send(rig, 1) is DUPLICATE
        await rig.skip(220)
        assert [send(rig, 1), send(rig, 2)] == [ROUTED, DUPLICATE]
        await rig.stored()
        await rig.skip(3720)
        await rig.stored()
        assert await rig.rows(rows.DEDUP) == {}


@pytest.mark.parametrize("most", [1, 300, 2000])
async def test_the_last_max_ids_are_held_and_never_twice_as_many(rig, most):
    chance, passed = random.Random(most), []
    async with rig:
        rig.declare(dedup=DedupSettings(max_ids=most), max_length=1)
        for batch in range(40 if most > 300 else 20):
            for _ in range(chance.randrange(400)):
                number = chance.randrange(4 * most + 1)
                if (outcome := send(rig, number)) is DUPLICATE:
                    assert number in passed[-2 * most :]
                else:
                    assert outcome is ROUTED and number not in passed[-most:]
                    passed.append(number)
            await rig.stored()
            if batch % 10 == 9:
                await rig.restart(hard=True)
        assert len(passed) > 2 * most
        assert await rig.bytes_in(rows.DEDUP) < (3 * most + 1000) * 25


@pytest.mark.parametrize("count", [1000, 1001, 1500, 2000])
async def test_in_a_replay_only_the_ids_that_max_ids_had_pushed_out_pass(rig, count):
    async with rig:
        rig.declare(dedup=DedupSettings(max_ids=1000), max_length=1)
        assert {send(rig, number) for number in range(count)} == {ROUTED}
        await rig.stored()
        await rig.restart(hard=True)
        passed = []
        for number in range(count):
            if send(rig, number) is ROUTED:
                passed.append(number)
            if not number % 100:
                await rig.stored()
        assert passed == list(range(count - 1000))
        assert {send(rig, number) for number in range(count, count + 1001)} == {ROUTED}
        assert [send(rig, count + 1), send(rig, count)] == [DUPLICATE, ROUTED]


async def test_a_small_window_lets_go_of_old_ids_and_keeps_the_rest(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(max_ids=300), max_length=1)
        for end in range(300, 9000, 300):
            assert {send(rig, number) for number in range(end - 300, end)} == {ROUTED}
            await rig.stored()
            assert {send(rig, number) for number in range(end - 300, end)} == {DUPLICATE}
        assert sum(map(len, rig.broker._vhosts["/"].queues["q"].dedup._buckets)) < 2000 * 24


@pytest.mark.parametrize("change", [{"size": 32}, {"origin": "elsewhere"}])
@pytest.mark.parametrize(
    ("conflict", "queued", "parked"), [(Conflict.PARK, 1, 1), (Conflict.DROP, 1, 0), (Conflict.PASS, 2, 0)]
)
async def test_a_known_id_with_another_body_or_origin(rig, change, conflict, queued, parked):
    async with rig:
        rig.declare(dedup=DedupSettings(conflict=conflict))
        send(rig, 1)
        await rig.restart()
        send(rig, 1, **change)
        assert send(rig, 1) is DUPLICATE
        await rig.restart()
        assert (rig.depth(), rig.session.depth("q.parked").waiting) == (queued, parked)


async def test_ids_go_with_their_queue(rig):
    async with rig:
        rig.declare(dedup=DedupSettings())
        rig.declare("brief", dedup=DedupSettings(), durable=False)
        send(rig, 1)
        send(rig, 1, queue="brief")
        await rig.stored()
        assert len(await rig.rows(rows.DEDUP)) == 2
        rig.session.delete_queue("q")
        await rig.restart()
        await rig.stored()
        assert await rig.rows(rows.DEDUP) == {}


async def test_ids_are_forgotten_by_count_also_across_an_earlier_gap_and_a_crash(rig):
    def forget(count, newer):
        rig.broker._vhosts["/"].queues["q"].dedup.forget(count, newer)

    async with rig:
        rig.declare(dedup=DedupSettings())
        assert {send(rig, n) for n in range(1000)} == {ROUTED}
        forget(300, 100)
        await rig.stored()
        await rig.restart(hard=True)
        forget(100, 50)
        await rig.stored()
        await rig.restart(hard=True)
        assert [n for n in range(1000) if send(rig, n) is ROUTED] == list(range(550, 950))
