"""A damaged row of each kind costs what it held, and no more."""

import pytest

from broker.model.settings import DedupSettings
from broker.queues.subscription import ConsumeOptions
from broker.routing.publish import PublishResult
from broker.store import StoreError, rows
from tests.broker.rig import ENCRYPTED, KIB, Collector, Rig, message, place_for

ALL = list(range(300))


@pytest.fixture(params=["sqlite", "encrypted", "postgres"])
def rig(request):
    return Rig(None, ENCRYPTED) if request.param == "encrypted" else Rig(place_for(request, request.param))


async def fill(rig, **settings):
    """Three pages, each with a block of its own."""
    rig.declare(**settings)
    await rig.publish(ALL, size=KIB, per_commit=100)


async def damage(rig, kind, which, remove=False):
    await rig.stop()
    store = rig.open_store()
    row, data = list(store.scan(kind, kind + rows.LAST_NUMBER))[which]
    store.commit({row: None if remove else data[:-1] + bytes([data[-1] ^ 1])})
    store.close()
    await rig.start()


@pytest.mark.parametrize("remove", [False, True])
@pytest.mark.parametrize("kind", [rows.BLOCK, rows.PAGE_ENTRIES], ids=["block", "entries"])
async def test_lost_messages_are_reported_and_counted(rig, caplog, kind, remove):
    async with rig:
        await fill(rig)
        await damage(rig, kind, 1, remove)
        assert await rig.drain() == ALL[:100] + ALL[200:]
        assert "held 100 messages (102400 bytes) of queue 'q'" in caplog.text
        assert rig.broker.drops.by_cause["damaged"] == 100
        await rig.restart()
        assert rig.depth() == 0


async def test_a_claimed_message_in_a_damaged_block(rig):
    async with rig:
        await fill(rig)
        link = Collector()
        rig.session.subscribe("q", link, ConsumeOptions(prefetch=150, claimant="hq"))
        await rig.until(lambda: len(link.entries) == 150)
        await damage(rig, rows.BLOCK, 1)
        assert await rig.drain() == ALL[200:]
        heir, lost = Collector(), []
        subscription = rig.session.subscribe("q", heir, ConsumeOptions(claimant="hq"))
        subscription.on_lost = lost.extend
        await rig.until(lambda: not subscription.owed)
        assert (heir.numbers, len(subscription.held), len(lost)) == (ALL[:100], 100, 50)
        assert rig.broker.drops.by_cause["damaged"] == 100


async def test_a_damaged_summary_repeats_rather_than_loses_and_is_mended(rig, caplog):
    async with rig:
        await fill(rig)
        await rig.session.get("q", ConsumeOptions(auto_ack=True), 10)
        await damage(rig, rows.PAGE_SUMMARY, 0)
        await rig.restart()
        assert caplog.text.count("up to 100 messages may be delivered again") == 1
        assert await rig.drain() == ALL
        await rig.assert_empty()


async def test_the_messages_of_a_damaged_queue_record_get_a_queue_of_their_own(rig, caplog):
    async with rig:
        await fill(rig)
        await damage(rig, rows.RECORD, 1)  # the first holds the runs
        assert "300 messages of no known queue; they are in queue 'crossdock.recovered.2'" in caplog.text
        await rig.restart()
        assert await rig.drain("crossdock.recovered.2") == ALL


async def test_damaged_ids_pass_again_and_the_others_do_not(rig, caplog):
    async with rig:
        rig.declare(dedup=DedupSettings())
        for n in range(2):
            await rig.publish([n], id=b"%d" % n)
            await rig.restart()
        await damage(rig, rows.DEDUP, 1)
        assert "repeats of the ids that it held will pass" in caplog.text
        assert [rig.session.publish(message(n, id=b"%d" % n)) for n in range(2)] == [
            PublishResult.DUPLICATE,
            PublishResult.ROUTED,
        ]


@pytest.mark.parametrize("remove", [False, True])
async def test_a_store_without_its_header_is_not_taken_for_a_new_one(rig, remove):
    async with rig:
        await fill(rig)
        with pytest.raises(StoreError, match="header row is " + ("missing" if remove else "damaged")):
            await damage(rig, rows.STATE, 0, remove)
