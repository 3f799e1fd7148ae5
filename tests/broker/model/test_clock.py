"""A step of the wall clock empties no queue and no dedup window."""

import time

import pytest

from broker.model.settings import DedupSettings
from broker.routing.publish import PublishResult
from tests.broker.rig import DAY, message

TO_1970 = 60 - time.time()
HOUR_MS = 3_600_000


async def fill(rig):
    rig.declare(ttl_ms=HOUR_MS, unused_ms=2 * HOUR_MS, dedup=DedupSettings(window_ms=HOUR_MS))
    for n in range(500):
        rig.session.publish(message(n, id=b"%d" % n))
    await rig.stored()


async def assert_all_stays_for_its_hour(rig):
    await rig.skip(3400)
    await rig.stored()
    assert rig.session.publish(message(0, id=b"0")) is PublishResult.DUPLICATE
    assert rig.depth() == 500
    await rig.skip(400)
    await rig.until(lambda: rig.depth() == 0)
    assert rig.broker.drops.by_cause["expired"] == 500


@pytest.mark.parametrize("then", ["runs on", "restarts", "crashes"])
@pytest.mark.parametrize(("first", "second"), [(TO_1970, 0), (0, TO_1970), (0, 2 * DAY), (0, -2 * DAY)], ids="abcd")
async def test_a_step_while_the_site_runs(rig, first, second, then):
    rig.wall_offset = first
    async with rig:
        await fill(rig)
        rig.wall_offset = second
        await rig.skip(1)
        await rig.stored()
        if then != "runs on":
            await rig.restart(hard=then == "crashes")
        await assert_all_stays_for_its_hour(rig)


@pytest.mark.parametrize("offsets", [(TO_1970, 0), (0, TO_1970), (0, TO_1970, 0), (0, 400 * DAY)], ids="abcd")
async def test_a_step_between_runs(rig, offsets):
    rig.wall_offset = offsets[0]
    async with rig:
        await fill(rig)
        for offset in offsets[1:]:
            await rig.stop()
            rig.wall_offset = offset
            await rig.start()
        await assert_all_stays_for_its_hour(rig)


async def test_real_downtime_expires_messages_but_no_ids(rig):
    async with rig:
        await fill(rig)
        await rig.stop()
        rig.wall_offset = DAY
        await rig.start()
        await rig.until(lambda: rig.depth() == 0)
        assert rig.session.publish(message(0, id=b"0")) is PublishResult.DUPLICATE
