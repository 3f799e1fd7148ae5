"""What is in memory and what is on disk."""

from broker.model.settings import Limits
from broker.queues.subscription import ConsumeOptions
from broker.store import rows
from tests.broker.rig import KIB, MIB, Collector, message, number_of

SMALL = Limits(memory=16 * MIB, disk_free=0)


async def test_a_body_is_stored_once_and_freed_by_the_last_queue(rig):
    async with rig:
        names = [f"q{n}" for n in range(50)]
        for name in names:
            rig.declare(name, fanout=True)
        await rig.publish(range(20), size=10 * KIB, exchange="amq.fanout")
        assert 200 * KIB < await rig.bytes_in(rows.BLOCK) < 205 * KIB
        await rig.restart(hard=True)
        for name in names:
            assert await rig.drain(name) == list(range(20))
        await rig.assert_empty()


async def test_a_backlog_stays_on_disk_and_a_start_reads_only_its_summaries(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(20_000), size=256)
        assert rig.broker.backpressure.resident < 200 * KIB
        await rig.restart(hard=True)
        await rig.skip(2)
        assert rig.depth() == 20_000
        assert (
            rig.store.reads[rows.BLOCK] == rig.store.reads[rows.PAGE_ENTRIES] == rig.broker.backpressure.resident == 0
        )
        assert await rig.drain() == list(range(20_000))
        await rig.assert_empty()


async def test_a_trickle_shares_its_rows(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(300), size=256, per_commit=2)
        assert len(await rig.rows(rows.BLOCK)) <= 4
        assert len(await rig.rows(rows.PAGE_ENTRIES)) <= 5
        await rig.restart(hard=True)
        assert await rig.drain() == list(range(300))


async def test_transient_messages_touch_the_disk_only_as_a_backlog_and_end_with_the_process(rig):
    async with rig:
        rig.declare()
        rig.store.has_tail = False
        await rig.publish(range(10), persistent=False)
        assert rig.store.written[rows.BLOCK] == 0
        await rig.publish(range(10, 5000), persistent=False)
        await rig.publish([5000])
        assert rig.broker.backpressure.resident < 200 * KIB
        await rig.restart()
        assert await rig.drain() == [5000]
        await rig.assert_empty()


async def test_one_message_to_many_idle_queues_does_not_block_publishers(rig):
    rig.limits = SMALL
    async with rig:
        for n in range(200):
            rig.declare(f"q{n}", fanout=True)
        await rig.publish(range(2), size=64 * KIB, exchange="amq.fanout")
        await rig.skip(1)
        assert rig.broker.backpressure.resident < 2 * MIB
        assert not rig.broker.backpressure.blocked
        assert await rig.drain("q199") == await rig.drain("q0") == [0, 1]


async def test_many_queues_at_their_length_limit_let_go_of_what_they_read_to_trim(rig):
    rig.limits = SMALL
    async with rig:
        for n in range(100):
            rig.declare(f"q{n}", fanout=True, max_length=150)
        await rig.publish(range(160), per_commit=150, exchange="amq.fanout")
        await rig.until(lambda: rig.broker.drops.by_cause["maxlen"] == 1000)
        await rig.until(
            lambda: rig.broker.backpressure.resident < 2 * MIB and not rig.broker.backpressure.blocked, step=0.3
        )
        assert await rig.drain("q7") == list(range(10, 160))


async def test_a_consumer_that_never_acknowledges_holds_only_its_share(rig):
    rig.limits = Limits(memory=64 * MIB, disk_free=0)
    async with rig:
        rig.declare()
        stuck = Collector()
        subscription = rig.session.subscribe("q", stuck, ConsumeOptions())
        await rig.publish(range(20_000), size=64)
        assert 0 < len(stuck.entries) < 10_000
        assert rig.broker.backpressure.resident < 7 * MIB
        subscription.close()
        assert await rig.drain() == list(range(20_000))


async def test_large_properties_count_toward_what_is_read_back(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(200), properties=bytes(30 * KIB))
        await rig.restart()
        _, entries, _ = await rig.session.get("q", ConsumeOptions())
        assert number_of(entries[0]) == 0
        assert rig.broker.backpressure.resident < 200 * KIB


async def test_a_small_message_is_read_without_its_large_neighbours(rig):
    async with rig:
        rig.declare("small")
        rig.declare("large")
        for n in range(5):
            rig.session.publish(message(n, "small"))
            await rig.publish([n], "large", size=MIB)
        assert sorted(len(data) // KIB for data in (await rig.rows(rows.BLOCK)).values()) == [0] * 5 + [1024] * 5


async def test_every_field_of_a_message_survives(rig):
    async with rig:
        rig.declare(max_priority=9)
        sent = message(
            1, format=1, properties=b"\xff\0", id=b"\xfe", amended=True, origin="é", sender="s", priority=7,
            ttl_ms=10**9, attempt=3, added={"a": [1, {"b": b"\0"}]}, more_keys=(b"x",),
        )  # fmt: skip
        rig.session.publish(sent)
        await rig.restart()
        _, (entry,), _ = await rig.session.get("q", ConsumeOptions())
        assert entry.message == sent
        assert not entry.redelivered
        await rig.restart(hard=True)
        _, (entry,), _ = await rig.session.get("q", ConsumeOptions())
        assert entry.redelivered
