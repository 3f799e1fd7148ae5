"""Damage to the SQLite file's own structure, tried on each of its pages in turn."""

import random
import shutil

import pytest

from broker.store import StoreError
from broker.subscription import Terms
from tests.core.rig import KIB, Rig

PAGE = 16 * KIB
COUNT = 200
# Enough of them that the header, the summaries and the entries lie in different pages of the file.
QUEUES = [f"{n:03}" + "q" * 200 for n in range(150)]


@pytest.mark.slow
async def test_any_page_may_be_lost_without_a_silent_loss(tmp_path):
    async with Rig(tmp_path / "sample") as rig:
        for name in QUEUES:
            rig.declare(name)
        rig.declare()
        await rig.publish(range(COUNT), size=400, per_commit=20)
        await rig.publish(range(3000), QUEUES[-1], size=8)
        await rig.session.get(QUEUES[-1], Terms(auto_ack=True), 1)
    sample, chance, refused = (tmp_path / "sample" / "store.db").read_bytes(), random.Random(1), 0
    for at in range(0, len(sample), PAGE):
        rig = Rig(tmp_path / "damaged")
        rig.folder.mkdir()
        damaged = sample[:at] + chance.choice([bytes, chance.randbytes])(PAGE) + sample[at + PAGE :]
        (rig.folder / "store.db").write_bytes(damaged)
        try:
            await rig.start()
        except StoreError:
            assert (rig.folder / "store.db").read_bytes() == damaged
            refused += 1
        else:
            await use(rig)
        shutil.rmtree(rig.folder)
    assert refused == 3  # the schema, the root of the tree, and the page with the header row


async def use(rig):
    names = [name for name in rig.session._vhost.queues if rig.depth(name)]
    delivered = [await rig.drain(name) for name in names]
    assert all(numbers == sorted(set(numbers)) for numbers in delivered)
    # The one that was taken returns if its page's summary is lost.
    assert sum(map(len, delivered)) + rig.broker.drops.by_cause["damaged"] - COUNT in (2999, 3000)
    assert sum(map(len, delivered)) > 500
    rig.declare("new")
    await rig.publish(range(100), "new", size=KIB)
    await rig.skip(1.1)
    await rig.restart()
    assert await rig.drain("new") == list(range(100))
    await rig.stop()
