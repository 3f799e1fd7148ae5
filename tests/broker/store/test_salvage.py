"""Damage to the SQLite file's own structure, tried on each of its pages in turn."""

import random
import shutil

import pytest

from broker.queues.subscription import ConsumeOptions
from broker.store import StoreError
from broker.store.encryption.settings import Encryption
from tests.broker.rig import ENCRYPTED, KEY, KIB, OTHER_KEY, Rig

PAGE = 16 * KIB
COUNT = 160
# Enough of them that the header and the summaries lie in different pages of the file.
QUEUES = [f"{n:03}" + "q" * 200 for n in range(150)]


@pytest.mark.slow
async def test_any_page_may_be_lost_without_a_silent_loss(tmp_path):
    async with Rig(tmp_path / "sample") as rig:
        for name in QUEUES:
            rig.declare(name)
        rig.declare()
        await rig.publish(range(COUNT), size=400, per_commit=20)
        await rig.publish(range(1400), QUEUES[-1], size=8)
        await rig.session.get(QUEUES[-1], ConsumeOptions(auto_ack=True), 1)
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


@pytest.mark.parametrize("after", [ENCRYPTED, Encryption(OTHER_KEY, (KEY,))], ids=["same key", "new key"])
async def test_an_encrypted_store_is_salvaged_too(tmp_path, caplog, after):
    async with Rig(tmp_path, ENCRYPTED) as rig:
        rig.declare()
        await rig.publish(range(300), size=KIB, per_commit=10)
        await rig.stop()
        data = bytearray((tmp_path / "store.db").read_bytes())
        last_leaf = max(at for at in range(0, len(data), PAGE) if data[at : at + 4] == b"\x0d\0\0\0")
        data[last_leaf : last_leaf + PAGE] = bytes(PAGE)
        (tmp_path / "store.db").write_bytes(data)
        rig.encryption = after
        await rig.start()
        delivered = await rig.drain()
        assert 150 < len(delivered) == 300 - rig.broker.drops.by_cause["damaged"] < 300
        await rig.fold()
        await rig.until((tmp_path / "damaged.db").exists, step=0.5)
        await rig.publish([1000])
        await rig.restart()
        assert await rig.drain() == [1000]
        assert "damaged.db holds old messages that no change of key reaches" in caplog.text


async def use(rig):
    names = [name for name in rig.session._vhost.queues if rig.depth(name)]
    delivered = [await rig.drain(name) for name in names]
    assert all(numbers == sorted(set(numbers)) for numbers in delivered)
    # The one that was taken returns if its page's summary is lost.
    assert sum(map(len, delivered)) + rig.broker.drops.by_cause["damaged"] - COUNT in (1399, 1400)
    assert sum(map(len, delivered)) >= 400
    rig.declare("new")
    await rig.publish(range(100), "new", size=KIB)
    await rig.skip(1.1)
    await rig.restart()
    assert await rig.drain("new") == list(range(100))
    await rig.stop()
