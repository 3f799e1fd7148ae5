"""What every kind of store does alike, plain and encrypted."""

import random

import pytest

from broker.store import StoreError, StoreInUse, rows
from broker.store.encryption.settings import CHACHA, NO_CIPHER, Encryption
from broker.store.encryption.store import unlock
from tests.broker.rig import ENCRYPTED, KEY, MIB, OTHER_KEY, Rig, place_for

KINDS = ["memory", "sqlite", "postgres"]


@pytest.fixture(autouse=True)
def _quick_keys(monkeypatch):
    monkeypatch.setattr("broker.store.encryption.cipher._SCRYPT_COST", 16)


@pytest.fixture(params=KINDS)
def rig(request):
    return Rig(place_for(request, request.param))


@pytest.fixture(params=[None, ENCRYPTED], ids=["plain", "encrypted"])
def store(request, rig):
    store = unlock(rig.open_store(), request.param)
    yield store
    store.close()


def everything(store):
    return list(store.scan(0, rows.LAST_ROW))


def test_commits_reads_and_scans_agree_with_a_dict(store):
    chance, model = random.Random(1), {}
    numbers = [*range(1, 1500), *range(rows.BLOCK, rows.BLOCK + 1500), rows.LAST_ROW]
    store.commit({})
    for size in (1, 3, 2500, 300, 1, 40):
        changes = {
            row: rows.seal(row, chance.randbytes(chance.choice([0, 9, 3000]))) if chance.random() < 0.8 else None
            for row in chance.sample(numbers, size)
        }
        store.commit(changes)
        model = {row: data for row, data in (model | changes).items() if data is not None}
        first, last = sorted(chance.sample(numbers, 2))
        assert list(store.scan(first, last)) == sorted(item for item in model.items() if first <= item[0] <= last)
        wanted = chance.sample(numbers, 200)
        assert store.read(wanted) == {row: model[row] for row in wanted if row in model}
    assert store.read([]) == {}
    assert everything(store) == sorted(model.items())


def test_a_row_may_be_large_and_have_the_last_number(store):
    changes = {
        row: rows.seal(row, bytes(range(256)) * (size // 256)) for row, size in [(7, 3 * MIB), (rows.LAST_ROW, 256)]
    }
    store.commit(changes)
    assert everything(store) == list(changes.items())


def test_a_rewrite_changes_every_row_or_none(store):
    store.commit({row: rows.seal(row, b"old" * 300) for row in range(1, 2001)})
    before = everything(store)

    def fail_at_the_end(row, _):
        if row == 2000:
            raise StoreError("it went wrong")
        return rows.seal(row, b"half")

    with pytest.raises(StoreError, match="it went wrong"):
        store.rewrite(fail_at_the_end)
    assert everything(store) == before
    for text in (b"new", b"newer"):
        store.rewrite(lambda row, _, text=text: rows.seal(row, text))
        store.commit({1: None})
        assert everything(store) == [(row, rows.seal(row, text)) for row in range(2, 2001)]


async def test_messages_outlast_each_change_of_key_and_a_wrong_key_is_refused(rig):
    def raw():
        store = rig.open_store()
        try:
            return b"".join(data for _, data in everything(store))
        finally:
            store.close()

    async with rig:
        rig.declare()
        await rig.publish(range(50))
    for encryption in (ENCRYPTED, Encryption(OTHER_KEY, (KEY,), CHACHA)):
        rig.encryption = encryption
        async with rig:
            assert rig.depth() == 50
        assert b"0000049." not in raw()
    rig.encryption = ENCRYPTED
    with pytest.raises(StoreError, match="encrypted with a key that is neither"):
        await rig.start()
    rig.encryption = Encryption(OTHER_KEY, cipher=NO_CIPHER)
    await rig.start()
    await rig.stop()
    assert b"0000049." in raw()
    rig.encryption = None
    async with rig:
        assert await rig.drain() == list(range(50))


@pytest.mark.parametrize("rig", KINDS[1:], indirect=True)
def test_one_process_has_a_store_at_a_time(rig):
    first = rig.open_store()
    with pytest.raises(StoreInUse, match="is in use by"):
        rig.open_store()
    first.commit({1: b"kept"})
    first.close()
    second = rig.open_store()
    assert second.read([1]) == {1: b"kept"}
    second.close()


async def test_a_quorum_queue_on_a_store_of_one_copy_warns_once(rig, caplog):
    async with rig:
        rig.declare("classic")
        assert "quorum" not in caplog.text
        rig.declare("first", kind="quorum")
        rig.declare("second", kind="quorum")
    assert caplog.text.count("is a quorum queue, but the store is not replicated") == 1
