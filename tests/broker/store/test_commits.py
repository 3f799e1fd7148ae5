"""What waits for a commit."""

import pytest

from broker.model.settings import DedupSettings
from broker.queues.subscription import ConsumeOptions
from broker.routing.publish import PublishResult
from tests.broker.rig import Collector, Rig, message, place_for


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def rig(request):
    """Only a store that waits for a disk commits on a thread."""
    return Rig(place_for(request, request.param))


async def test_callbacks_follow_the_commit_in_order_and_share_it(rig):
    async with rig:
        rig.declare()
        await rig.stored()
        before, seen = rig.broker.durable_commits, []
        for n in range(100):
            rig.session.publish(message(n))
            rig.session.after_commit(lambda n=n: seen.append((n, rig.broker.durable_commits)))
        assert seen == []
        await rig.stored()
        assert seen == [(n, before + 1) for n in range(100)]


@pytest.mark.parametrize("is_written", [False, True])
async def test_a_failed_commit_confirms_nothing_and_the_retry_arrives_once(rig, is_written):
    async with rig:
        rig.declare(dedup=DedupSettings())
        await rig.stored()
        rig.store.commits_until_crash, rig.store.crashes_after_writing = 0, is_written
        confirmed = []
        rig.session.publish(message(1, id=b"m"))
        rig.session.after_commit(lambda: confirmed.append("first"))
        await rig.broker.failure
        rig.store.commits_until_crash = None
        assert rig.session.publish(message(1, id=b"m")) is PublishResult.DUPLICATE
        rig.session.after_commit(lambda: confirmed.append("retry"))
        await rig.skip(1)
        await rig.restart()
        assert confirmed == []
        assert rig.session.publish(message(1, id=b"m")) is (
            PublishResult.DUPLICATE if is_written else PublishResult.ROUTED
        )
        assert await rig.drain() == [1]


async def test_what_a_link_brings_is_seen_only_after_its_commit(rig):
    async with rig:
        rig.declare(fanout=True)
        collector, heard = Collector(), []
        rig.session.subscribe("q", collector, ConsumeOptions())
        rig.session.subscribe_live("amq.fanout", b"", lambda sent: heard.append(sent) or True)
        await rig.stored()
        rig.store.is_full = True
        rig.session.publish_inbound(message(1, exchange="amq.fanout", persistent=False), None)
        await rig.until(lambda: rig.broker.backpressure.blocked)
        await rig.skip(1)
        assert collector.entries == heard == []
        rig.store.is_full = False
        await rig.until(lambda: collector.entries and heard, step=0.1)
        await rig.restart(hard=True)
        assert await rig.drain() == [1]


async def test_a_claim_outlives_a_crash_expiry_overflow_and_other_consumers(rig):
    async with rig:
        rig.declare(ttl_ms=60_000, max_length=2)
        link, options = Collector(), ConsumeOptions(prefetch=2, claimant="hq")
        rig.session.subscribe("q", link, options)
        await rig.publish(range(2))
        await rig.until(lambda: len(link.entries) == 2)
        await rig.stored()
        await rig.restart(hard=True)
        await rig.skip(120)
        await rig.publish(range(2, 7))
        await rig.until(lambda: rig.depth() == 2)
        assert await rig.drain() == [5, 6]
        heir = Collector()
        assert list(rig.session.subscribe("q", heir, options).held) == [entry.serial for entry in link.entries]
        await rig.until(lambda: len(heir.entries) == 2)
        assert [(entry.serial, entry.message) for entry in heir.entries] == [
            (entry.serial, entry.message) for entry in link.entries
        ]


async def test_a_serial_that_was_never_committed_is_not_used_again(rig):
    async with rig:
        rig.declare()
        await rig.stored()
        serials = []
        for _ in range(3):
            rig.store.is_full = True
            rig.session.publish(message(1))
            _, (entry,), _ = await rig.session.get("q", ConsumeOptions())
            serials.append(entry.serial)
            await rig.restart(hard=True)
            await rig.stored()
        assert serials == sorted(set(serials))
