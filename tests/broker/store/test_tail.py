"""A small commit writes what changed, and a crash at any point of the tail loses nothing that was committed."""

import errno
import os
import random
import shutil

import pytest

from broker.model.settings import DedupSettings
from broker.store import rows
from broker.store.encryption.settings import Encryption
from broker.store.memory import MemoryStore
from broker.store.tail import PAGE_BYTES, Tail
from gateway.backups.copy_store import copy_store
from tests.broker.rig import ENCRYPTED, KEY, KIB, MIB, OTHER_KEY, Rig, message, place_for

TAIL_FILE = "store.db-tail"


@pytest.fixture(params=["sqlite", "encrypted", "postgres"])
def rig(request):
    if request.param == "encrypted":
        return Rig(place_for(request, "sqlite"), ENCRYPTED)
    return Rig(place_for(request, request.param))


async def trickle(rig, numbers, size=256):
    for number in numbers:
        rig.session.publish(message(number, size=size, id=b"%d" % number))
        await rig.broker.stored()


async def crash_with_a_tail(rig):
    rig.declare()
    await rig.stored()
    await trickle(rig, range(20))
    await rig.crash()


def spoil(path, number, at):
    """The record of one message's commit, which fits a page."""
    page = path.read_bytes().index(b"%07d." % number) // PAGE_BYTES
    with path.open("r+b") as file:
        file.seek(page * PAGE_BYTES + at)
        file.write(b"spoiled")


@pytest.mark.parametrize("seed", range(5))
def test_the_rows_and_the_tail_together_are_always_what_was_committed(seed):
    chance, store, tail, model, folded_at = random.Random(seed), MemoryStore(), Tail(), {}, 0
    appends = 0
    for number in range(1, 600):
        changes = {}
        for row in chance.sample(range(1, 12), 3):
            old, cut = model.get(row, b""), chance.choice([0, 5, 127, 128, 129, 400])
            grown = chance.randbytes(min(cut, len(old))) + old[cut:] + chance.randbytes(chance.choice([0, 1, 300]))
            changes[row] = chance.choice([None, b"", old[:-1], grown, grown, grown, grown, grown])
        model = {row: data for row, data in (model | changes).items() if data is not None}
        appended = tail.append(number, changes, 40 * PAGE_BYTES)
        store.commit(appended or tail.fold(changes))
        if appended:
            tail.appended(appended, changes)
            appends += 1
        else:
            tail.folded()
            folded_at = number
        loaded = Tail()
        loaded.load(store, folded_at)
        found = dict(store.scan(0, rows.TAIL - 1)) | loaded.rows
        assert {row: data for row, data in found.items() if data is not None} == model
    assert 500 < appends < 590


async def test_a_lone_message_writes_less_than_a_page_however_much_waits(rig):
    async with rig:
        rig.declare(dedup=DedupSettings())
        await trickle(rig, range(600))
        assert rig.store.written.total() < 600 * 2 * KIB
        await rig.restart(hard=True)
        await trickle(rig, [599])
        assert await rig.drain() == list(range(600))


async def test_what_is_consumed_soon_never_reaches_the_rows(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.declare()
        for number in range(5):
            await rig.publish([number], size=100 * KIB)
            assert await rig.drain() == [number]
        await rig.assert_empty()
        assert rig.store.written[rows.BLOCK] == 0


async def test_a_growing_backlog_is_not_all_written_twice(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.declare()
        await rig.publish(range(800), size=100 * KIB, per_commit=10)
        assert 0 < rig.store.written[rows.TAIL] < 10 * MIB


async def test_a_stop_leaves_no_tail(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.declare()
        await trickle(rig, range(5))
        assert (tmp_path / TAIL_FILE).stat().st_mode & 0o077 == 0
    assert not (tmp_path / TAIL_FILE).exists()


@pytest.mark.parametrize("at", [0, 100], ids=["its head", "its data"])
async def test_a_record_that_was_torn_by_a_power_cut_is_no_damage(tmp_path, caplog, at):
    async with Rig(tmp_path) as rig:
        await crash_with_a_tail(rig)
        spoil(tmp_path / TAIL_FILE, 19, at)
        await rig.start()
        await trickle(rig, [100, 101])
        await rig.restart(hard=True)
        assert await rig.drain() == [*range(19), 100, 101]
        assert "damaged" not in caplog.text


@pytest.mark.parametrize("at", [0, 100], ids=["its head", "its data"])
async def test_damage_in_the_tail_takes_the_store_back_to_the_commit_before_and_is_reported(tmp_path, caplog, at):
    async with Rig(tmp_path) as rig:
        await crash_with_a_tail(rig)
        spoil(tmp_path / TAIL_FILE, 8, at)
        await rig.start()
        assert "the store's tail is damaged: its last 12 commits are lost" in caplog.text
        await trickle(rig, [100, 101])
        await rig.restart(hard=True)
        assert await rig.drain() == [*range(8), 100, 101]


async def test_a_tail_of_another_time_is_not_applied(tmp_path):
    async with Rig(tmp_path / "store") as rig:
        await crash_with_a_tail(rig)
        shutil.copy(rig.folder / TAIL_FILE, tmp_path)
        await rig.start()
        assert await rig.drain() == list(range(20))
        await rig.stop()
        shutil.copy(tmp_path / TAIL_FILE, rig.folder)
        await rig.start()
        assert rig.depth() == 0


async def test_a_copy_of_a_crashed_store_has_its_tail(tmp_path):
    async with Rig(tmp_path / "store", ENCRYPTED) as rig:
        await crash_with_a_tail(rig)
        copy_store(rig.folder, tmp_path / "copy")
        rig.folder = tmp_path / "copy"
        await rig.start()
        await rig.restart(hard=True)
        assert await rig.drain() == list(range(20))
        assert await rig.rows(rows.TAIL) == {}


@pytest.mark.parametrize("before", [None, ENCRYPTED], ids=["plain", "encrypted"])
async def test_a_new_key_after_a_crash_reaches_the_tail(tmp_path, before):
    async with Rig(tmp_path, before) as rig:
        await crash_with_a_tail(rig)
        rig.encryption = Encryption(OTHER_KEY, (KEY,))
        await rig.start()
        assert not any(b"0000019." in path.read_bytes() for path in tmp_path.iterdir())
        assert await rig.drain() == list(range(20))


async def test_a_full_disk_under_the_tail_loses_nothing(tmp_path, monkeypatch):
    def write_a_part(file, parts, at):
        monkeypatch.setattr(os, "pwrite", no_room)
        return real(file, [b"".join(parts)[:200]], at)

    def no_room(*_):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left on device")

    real = os.pwritev
    async with Rig(tmp_path) as rig:
        rig.declare()
        await trickle(rig, range(3))
        monkeypatch.setattr(os, "pwritev", write_a_part)
        await trickle(rig, range(3, 6))
        assert os.pwritev is real
        await rig.restart(hard=True)
        assert await rig.drain() == list(range(6))


async def test_a_commit_to_the_tail_is_synced_before_it_is_confirmed(tmp_path, monkeypatch):
    synced = []
    async with Rig(tmp_path) as rig:
        rig.declare()
        await trickle(rig, [0])
        monkeypatch.setattr("broker.store.sqlite.tail_file._sync", lambda file: synced.append(os.pread(file, MIB, 0)))
        await trickle(rig, [1])
        assert message(1, size=256).body in synced[-1]
