"""What encryption makes of single rows, and what it makes of rows that someone has changed."""

import hashlib
import hmac
import subprocess
import sys
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305

from broker.store import StoreError, rows
from broker.store.encryption.settings import AES, CHACHA, Encryption
from broker.store.encryption.store import unlock
from broker.store.memory import MemoryStore
from tests.broker.rig import ENCRYPTED, KEY, KIB, OTHER_KEY, Rig

ALL = list(range(300))


def all_rows(store):
    return dict(store.scan(0, rows.LAST_ROW))


def resealed(row, data, at=-1, bits=1):
    """With one byte changed, and a checksum that hides it."""
    payload = bytearray(data[rows.PREFIX_BYTES :])
    payload[at] ^= bits
    return rows.seal(row, bytes(payload), data[0])


async def stopped_store(encryption=ENCRYPTED):
    """A rig with three blocks of messages, and the rows of its store."""
    async with Rig(None, encryption) as rig:
        rig.declare()
        await rig.publish(ALL, size=KIB, per_commit=100)
    return rig, all_rows(rig.open_store())


@pytest.mark.parametrize(("cipher", "suite", "aead"), [(AES, 1, AESGCM), (CHACHA, 2, ChaCha20Poly1305)])
def test_a_row_can_be_read_by_following_the_manual(true_keys, cipher, suite, aead):
    store, row = MemoryStore(), rows.BLOCK + 7
    unlock(store, Encryption(KEY, cipher=cipher)).commit({0: rows.seal(0, b"header"), row: rows.seal(row, b"body")})
    header, block = all_rows(store).values()
    label = header[9:42]
    root = hashlib.scrypt(KEY.encode(), salt=label[1:17], n=16384, r=8, p=1, dklen=32)

    def expand(purpose):
        return hmac.digest(root, purpose + b"\1", "sha256")

    assert (header[0], block[0], label[0], label[17:]) == (1, 1, suite, expand(b"crossdock check")[:16])
    assert aead(expand(b"crossdock batch" + header[42:66])).decrypt(bytes(12), header[66:], label) == b"header"
    assert aead(expand(b"crossdock batch" + block[9:33])).decrypt(row.to_bytes(12), block[33:], label) == b"body"


async def test_no_two_commits_share_a_key_even_in_copies_of_one_store():
    _, backup = await stopped_store()
    salts, row = set(), rows.RECORD + 99
    for _ in range(2):
        copy = MemoryStore()
        copy.commit(backup)
        store = unlock(copy, ENCRYPTED)
        for _ in range(50):
            store.commit({row: rows.seal(row, b"the same")})
            salts.add(copy.read([row])[row][9:33])
    assert len(salts) == 100


@pytest.mark.parametrize("forgery", ["changed", "other salt", "cut short", "moved", "of another store", "plain"])
async def test_a_forged_block_with_a_good_checksum_is_damage(caplog, forgery):
    rig, stored = await stopped_store()
    first, row, _ = [row for row in stored if row >= rows.BLOCK]
    if forgery in ("of another store", "plain"):
        forged = (await stopped_store(None if forgery == "plain" else ENCRYPTED))[1][row]
    else:
        forged = {
            "changed": resealed(row, stored[row], 1000),
            "other salt": resealed(row, stored[row], 0),
            "cut short": rows.seal(row, stored[row][9:20], rows.ENCRYPTED),
            "moved": rows.seal(row, stored[first][9:], rows.ENCRYPTED),
        }[forgery]
    assert rows.protection_of(row, forged) is not None
    rig.open_store().commit({row: forged})
    async with rig:
        assert await rig.drain() == ALL[:100] + ALL[200:]
        assert "damaged block in the store held 100 messages" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header: resealed(0, header), "header row is damaged"),
        (lambda header: header[:12] + bytes([header[12] ^ 1]) + header[13:], "header row is damaged"),
        (lambda header: b"\0" + header[1:], "header row is damaged"),
        (lambda header: None, "header row is missing"),
        (lambda header: resealed(0, header, 0, 0x40), "upgrade crossdock"),
        (lambda header: rows.seal(0, header[9:], 2), "upgrade crossdock"),
    ],
    ids=["forged", "salt", "flag", "missing", "later suite", "later protection"],
)
async def test_a_bad_header_is_not_taken_for_a_wrong_key_and_nothing_is_rewritten(change, cause):
    rig, stored = await stopped_store()
    store = rig.open_store()
    store.commit({0: change(stored[0])})
    before, rig.encryption = all_rows(store), Encryption(OTHER_KEY, (KEY,))
    with pytest.raises(StoreError, match=cause):
        await rig.start()
    assert all_rows(store) == before


async def test_turning_on_leaves_a_damaged_row_damaged_and_unreadable(caplog):
    rig, stored = await stopped_store(None)
    row = max(stored)
    rig.open_store().commit({row: stored[row][:-1]})
    rig.encryption = ENCRYPTED
    async with rig:
        assert not any(b"0000250." in data for data in all_rows(rig.open_store()).values())
        assert await rig.drain() == ALL[:200]
        assert "held 100 messages" in caplog.text


async def test_without_room_for_a_copy_the_store_stays_as_it_is(tmp_path, monkeypatch):
    async with Rig(tmp_path) as rig:
        rig.declare()
        await rig.publish(ALL, size=KIB)
    before = (tmp_path / "store.db").read_bytes()
    with closing(rig.open_store()) as store:
        monkeypatch.setattr(store, "_free_on_disk", lambda: 100_000)
        with pytest.raises(StoreError, match=r"a copy needs [\d,]+ bytes, and 100,000 are free"):
            unlock(store, ENCRYPTED)
    assert (tmp_path / "store.db").read_bytes() == before


def test_a_plain_store_does_not_load_the_cipher_library():
    script = """
import sys
from broker.store import memory
from broker.store.encryption.store import unlock
unlock(memory.MemoryStore(), None)
sys.exit("cryptography" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
