"""The store's file: damage to it, and its size."""

import random
import re
import sqlite3
from contextlib import closing

import pytest

from broker.store import StoreFull
from broker.store.sqlite.store import SqliteStore
from tests.support.wait import wait_until
from tests.system.store.clients import PROTOCOLS, Client, body_of, drain, send

ROUTES = "store: store\nqueues: {q: {}}\n"
KIB, MIB = 1 << 10, 1 << 20
PAGE = 16 * KIB


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("store.db*"))


def change_a_body(data):
    data[:] = data.replace(body_of(250, 9) * 2, b"=" + (body_of(250, 9) * 2)[1:])


def zero_a_leaf_of_the_tree(data):
    leaves = [at for at in range(3 * PAGE, len(data), PAGE) if data[at] == 0x0D and b"<000" in data[at : at + PAGE]]
    at = leaves[len(leaves) // 2]
    data[at : at + PAGE] = bytes(PAGE)


@pytest.mark.parametrize("damage", [change_a_body, zero_a_leaf_of_the_tree])
def test_a_damaged_block_is_reported_and_the_rest_is_delivered(make_site, damage):
    site = make_site(ROUTES, PROTOCOLS)
    with Client(site) as client:
        client.fill(range(500), 8 * KIB)
    site.stop()
    path = site.folder / "store" / "store.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA incremental_vacuum")  # damage to a free page would cost nothing
    data = bytearray(path.read_bytes())
    damage(data)
    path.write_bytes(data)
    numbers = drain(site.start())
    reports = re.findall(r"damaged block in the store held (\d+) messages \((\d+) bytes\) of queue 'q'", site.log())
    lost = sum(int(count) for count, _ in reports)
    assert 0 < lost < 150
    assert sum(int(size) for _, size in reports) == lost * 8 * KIB
    assert numbers == sorted(set(numbers))
    assert len(numbers) == 500 - lost
    assert send(site, "amqp", 5000)
    site.restart()
    assert drain(site) == [5000]


def test_space_returns_while_the_oldest_message_stays_unacknowledged(make_site):
    site = make_site(ROUTES, PROTOCOLS)
    with Client(site) as client:
        client.fill(range(750), 40 * KIB)
        assert size_of(site.folder / "store") > 29 * MIB
        assert client.drain(keep=lambda number: number == 0) == list(range(750))
        wait_until(lambda: size_of(site.folder / "store") < 3 * MIB, 40)
        site.restart(hard=True)
    assert drain(site) == [0]


@pytest.mark.parametrize("count", [2, 1000], ids=["one statement", "several"])
def test_a_commit_that_does_not_fit_changes_nothing(tmp_path, count):
    store, noise = SqliteStore(tmp_path), random.Random(1).randbytes
    store.commit({1: b"old"})
    store._db.execute("PRAGMA max_page_count = 100")
    changes = {1: None} | {row: noise(2 * MIB // count) for row in range(2, 2 + count)}
    with pytest.raises(StoreFull):
        store.commit(changes)
    assert list(store.scan(0, 9999)) == [(1, b"old")]
    assert store.free_bytes() == 0
    store.commit(changes)
    store.shrink(0)
    assert store.free_bytes() > 0
    store.close()
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert dict(database.execute("SELECT id, data FROM rows WHERE id < 9999")) | {1: None} == changes
