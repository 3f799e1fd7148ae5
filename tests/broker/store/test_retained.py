"""Retained values in each kind of store: damage, and the move from format 1."""

import contextlib
import gzip
from pathlib import Path

import pytest

from broker.broker import Broker
from broker.model.clock import Clock
from broker.routing import retained
from broker.store import StoreError, rows
from broker.store.encryption.store import unlock
from broker.store.sqlite.store import SqliteStore
from tests.broker.rig import ENCRYPTED, Rig, WatchedStore, place_for
from tests.broker.store.test_damage import damage
from tests.support.retained import retain, retain_many, retained_in, values
from tests.system.store import retained_samples

SAMPLE = Path(retained_samples.__file__).parent / "format_1_retained" / "hub.db.gz"


@pytest.fixture(params=["sqlite", "encrypted", "postgres"])
def rig(request):
    return Rig(None, ENCRYPTED) if request.param == "encrypted" else Rig(place_for(request, request.param))


async def test_a_damaged_value_is_the_only_loss_and_is_reported_once(rig, caplog):
    async with rig:
        keys = await retain_many(rig, 20)
        await damage(rig, rows.RETAINED_VALUE, 7)
        for _ in range(2):
            assert list(await values(rig)) == keys[:7] + keys[8:]
        assert rig.broker.drops.by_cause["damaged"] == 1
        await rig.restart()
        assert rig.session.retained_count() == len(await rig.rows(rows.RETAINED_VALUE)) == 19
        assert caplog.text.count("the retained value of 'plant.000.00007' in vhost '/' is damaged") == 1


async def test_a_damaged_or_missing_row_of_the_index_loses_nothing(rig, caplog):
    async with rig:
        expected = dict.fromkeys(await retain_many(rig, 500), b"old")
        cases = [(rows.RETAINED_LEAF, which, remove) for which in (0, 1) for remove in (False, True)]
        cases += [(rows.RETAINED_LOG, -1, False), (rows.RETAINED_LOG, -2, True)]
        for number, case in enumerate(cases, 1):
            for key in (b"new.%d" % number, b"newest.%d" % number):
                retain(rig, key, b"new")
                expected[key] = b"new"
                await rig.stored()
            await damage(rig, *case)
            await rig.restart()
            assert await values(rig) == expected
            assert caplog.text.count("the index of retained values is damaged") == number


def load_sample(rig, folder):
    folder.mkdir()
    (folder / "store.db").write_bytes(gzip.decompress(SAMPLE.read_bytes()))
    with contextlib.closing(SqliteStore(folder)) as sample, contextlib.closing(rig.open_store()) as store:
        store.commit(dict(sample.scan(0, rows.LAST_ROW)))
    rig.site = "hub"


async def check_sample(rig):
    plain = {topic.replace("/", ".").encode(): body for topic, body in retained_samples.PLAIN.items()}
    assert await values(rig) == plain | {b"timed": b"for ten years"}
    (timed,) = await retained_in(rig.session, b"timed")
    assert b"a/b" in timed.properties
    assert timed.version[1] == "hub"
    assert 0 < timed.ttl_ms <= 315_000_000_000
    assert [each.body for each in await retained_in(rig.broker.connect_site("other"))] == [b"elsewhere"]


async def test_the_values_of_format_1_are_moved_whole_through_a_crash_at_each_commit(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(retained, "_MOVED_PER_COMMIT", 60)
    monkeypatch.setattr(retained, "_LOOK_SECONDS", 0.001)
    load_sample(rig, tmp_path / "sample")
    moved = []
    for attempt in range(3):
        store = WatchedStore(unlock(rig.open_store(), rig.encryption, rig.site))
        moved.append(len(list(store.scan(rows.RETAINED_VALUE, rows.RETAINED_LEAF - 1))))
        store.commits_until_crash, store.crashes_after_writing = attempt % 2, attempt == 2
        # The clock stands before the sample's making, so nothing in it has expired.
        broker = await Broker.open(store, rig.site, rig.limits, ["/"], None, clock=Clock(lambda: 0))
        assert isinstance(broker.failure.result(), StoreError)
        await broker.close()
    assert moved == [0, 0, 60]
    rig.wall_offset = -(1 << 30)
    async with rig:
        await check_sample(rig)
        await rig.restart()
        await check_sample(rig)
        retain(rig, b"cleared", b"older than the clear", version=(5, "far"))
        assert await values(rig, b"cleared") == {}
        assert len(await rig.rows(rows.RETAINED_VALUE)) == len(retained_samples.PLAIN) + 3
        assert len(await rig.rows(rows.RECORD)) < 20


async def test_a_store_of_format_1_starts_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(retained, "_MOVED_PER_COMMIT", 60)
    monkeypatch.setattr(retained, "_LOOK_SECONDS", 0.001)
    rig = Rig(None)
    load_sample(rig, tmp_path / "sample")
    rig.store = WatchedStore(rig.open_store())
    rig.store.is_full = True
    rig.broker = await Broker.open(rig.store, rig.site, rig.limits, ["/"], None)
    rig.session = rig.broker.connect_site("/")
    await check_sample(rig)
    rig.store.is_full = False
    await rig.stored()
    await rig.restart()
    await check_sample(rig)
    await rig.stop()
