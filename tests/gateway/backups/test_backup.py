"""`crossdock backup` and `crossdock restore`."""

import asyncio
import http.client
import json
import os
import pty
import random
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from broker.model.clock import Clock
from broker.store import StoreError, rows, snapshot
from broker.store.journal import Journal
from broker.store.memory import MemoryStore
from broker.store.sqlite.store import SqliteStore
from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote, saying
from tests.gateway.observe.support import Scrape, started, status_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.postgres import PASSWORD, new_name
from tests.support.wait import wait_until

KEY = "k" * 20 + "0123456789abcdef"
MOVING = "queues: {in: }\nshovels:\n  move: {from: {queue: out}, to: {queue: in}, rate: 2000/s}\n"
PADDING = b" readable" * 1000


def encrypted(key=KEY):
    return f"store: {{url: data, encrypt: {{key: {key}}}}}\n"


@contextmanager
def publishing(site):
    """Yields the list of what has been confirmed."""
    confirmed, is_done = [], threading.Event()

    def publish():
        with amqp.channel(site) as channel:
            channel.confirm_delivery()
            while not is_done.is_set():
                body = b"live %d" % len(confirmed)
                channel.basic_publish("", "out", body, amqp.pika.BasicProperties(delivery_mode=2))
                confirmed.append(body)

    publisher = threading.Thread(target=publish)
    publisher.start()
    try:
        wait_until(lambda: confirmed)
        yield confirmed
    finally:
        is_done.set()
        publisher.join()


@pytest.mark.parametrize("store", ["", encrypted()], ids=["plain", "encrypted"])
def test_a_backup_under_load_holds_all_that_was_confirmed_before_it_once(crossdock, make_site, store):
    site, bulk = make_site(store + MOVING), [body + PADDING for body in numbered(1000)]
    amqp.publish(site, "out", bulk)
    with publishing(site) as confirmed:
        before = len(confirmed)
        result = crossdock("backup", "site.db", "--json", at=site)
    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout)["encrypted"] == bool(store)
    assert (b"readable" in Path("site.db").read_bytes()) == (not store)
    assert (os.listdir(), os.stat("site.db").st_mode & 0o777) == (["site.db"], 0o600)
    assert Scrape(site)("backup_timestamp_seconds") > 0
    site.kill()
    site.wipe()

    if store:
        for other, words in ((MOVING, "has no key"), (encrypted(KEY[::-1]) + MOVING, "neither `store.encrypt.key`")):
            site.rewrite(other)
            assert words in crossdock("restore", "site.db", at=site).stderr
        site.rewrite(store + MOVING)
    assert crossdock("restore", "site.db", at=site).exit_code == 0
    site.start()
    # The shovel was moving messages between two queues, so a copy of two moments would lose or double some.
    moved = link_of(site, backlog=0)["moved"]
    assert amqp.depth(site, "in") == moved >= len(bulk) + before
    assert bodies_of(amqp.take(site, "in", moved)) == (bulk + confirmed)[:moved]


@pytest.fixture(scope="module")
def large(make_module_site):
    """It holds more than the sockets' buffers can."""
    site = make_module_site("queues: {bulk: , out: }")
    amqp.publish(site, "bulk", [bytes(1 << 20)] * 40)
    return site


def test_a_reader_that_stalls_holds_up_no_confirm_and_one_that_leaves_frees_the_site(crossdock, large):
    wait_until(lambda: is_free(large))
    offset = large.log_size()
    with closing(http.client.HTTPConnection("127.0.0.1", large.port("http"))) as stalled:
        stalled.request("GET", "/v1/backup")
        assert stalled.getresponse().read(9) == b"crossdock"
        with publishing(large) as confirmed:
            wait_until(lambda: len(confirmed) > 20)
        assert "another backup of this site is under way" in crossdock("backup", "b.db", at=large).stderr
    assert "a backup was sent" not in large.log(offset)
    wait_until(lambda: crossdock("backup", "b.db", at=large).exit_code == 0)


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut off", "terminated"])
def test_a_backup_that_does_not_end_leaves_nothing(large, make_line, is_cut):
    wait_until(lambda: is_free(large))
    line = make_line(large.port("http"), bandwidth=1 << 20)
    with started("backup", "b.db", "--url", f"127.0.0.1:{line.port}", stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(path.name.endswith("partial-journal") for path in Path().iterdir()), 40)
        line.cut() if is_cut else process.terminate()
        assert process.wait(30) == (3 if is_cut else 130)
        assert b"Traceback" not in process.stderr.read()
    assert os.listdir() == []


def is_free(site):
    with closing(http.client.HTTPConnection("127.0.0.1", site.port("http"))) as connection:
        connection.request("GET", "/v1/backup")
        response = connection.getresponse()
        return response.read() and response.status == 200


def test_nothing_is_replaced_by_mistake_and_a_link_reports_the_step_back(crossdock, make_site):
    hub = make_site("""
        site: hub
        queues:
          in: {bind: {exchange: amq.fanout}}
          once: {bind: {exchange: amq.fanout}, dedup: {window: 1h}}
        """)
    shovel = f"shovels:\n  move: {{from: {{queue: out}}, to: {{remote: hub, exchange: amq.fanout}}, {QUICK_RETRY}}}\n"
    site = make_site(f"site: edge\n{remote('hub', hub.port('http'))}{shovel}")
    store = site.folder / "data/edge"

    def refusal(*arguments, at=site):
        result = crossdock(*arguments, at=at)
        assert result.exit_code == 1
        return result.stderr

    crossdock("pause", "move", at=site)
    amqp.publish(site, "out", [b"with id", b"without"], ids=["1", None])
    assert "not encrypted) is in b.db" in crossdock("backup", "b.db", at=site).stdout
    assert "give --yes" in refusal("backup", "b.db")
    assert crossdock("backup", "b.db", "--yes", at=site).exit_code == 0
    assert "is no backup, so it is left alone" in refusal("backup", store / "store.db", "--yes")
    assert "there is no folder" in refusal("backup", "missing/b.db")
    crossdock("resume", "move", at=site)
    link_of(site, moved=2, backlog=0)
    for body in numbered(3):
        amqp.publish(site, "out", [body])
    link_of(site, moved=5, backlog=0)

    assert "stop the site first" in refusal("restore", "b.db", "--yes")
    site.stop()
    assert "of the site 'edge', not 'hub'" in refusal("restore", "b.db", "--yes", at=hub)
    assert "give --yes" in refusal("restore", "b.db")
    assert "was not made by `crossdock backup`" in refusal("restore", store / "store.db", "--yes")
    whole = Path("b.db").read_bytes()
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE backup AS SELECT NULL AS manifest")
        without_manifest = db.serialize()
    for damaged in (whole.replace(b"without", b"withouT"), whole[: len(whole) // 2], b"text", without_manifest):
        Path("bad.db").write_bytes(damaged)
        assert "is damaged" in refusal("restore", "bad.db", "--yes")
    assert "is damaged" in refusal("restore", "bad.db", "--check", at=None)
    assert "is sound" in crossdock("restore", "b.db", "--check").stdout
    assert not list(store.glob("re[ps][lt]*"))

    keyboard, terminal = pty.openpty()
    with started("restore", "b.db", "--routes", site.file, stdin=terminal, stderr=subprocess.PIPE) as process:
        os.write(keyboard, b"y\n")
        assert b"Replace the store" in process.stderr.read()
        assert process.wait(30) == 0
    os.close(keyboard)
    os.close(terminal)
    with closing(sqlite3.connect(next(store.glob("replaced-*/store.db")))) as former:
        assert former.execute("SELECT count(*) FROM rows").fetchone()[0] > 0

    site.start()
    crossdock("resume", "move", at=site)
    link_of(site, backlog=0, error=saying("the store of site edge went backwards"))
    assert any("went backwards" in problem["text"] for problem in status_of(hub)["problems"])
    assert bodies_of(amqp.take(hub, "in", 5)) == [b"with id", b"without", *numbered(3)]
    assert amqp.depth(hub, "in") == 0
    assert amqp.depth(hub, "once") == 5


def test_a_backup_goes_from_memory_to_postgres_and_from_there_to_a_folder(crossdock, make_site, postgres):
    name, bulk = new_name(), [body + PADDING for body in numbered(300)]
    site = make_site(f"site: {name}\nstore: memory\nqueues: {{out: }}")
    amqp.publish(site, "out", bulk)
    assert crossdock("backup", "memory.db", at=site).exit_code == 0
    site.stop()
    assert "starts empty" in crossdock("restore", "memory.db", at=site).stderr

    site.rewrite(f"site: {name}\nstore: {postgres.url}\nqueues: {{out: }}")
    result = crossdock("restore", "memory.db", at=site)
    assert result.exit_code == 0 and PASSWORD not in result.output
    assert "has been used" in crossdock("restore", "memory.db", "--yes", at=site).stderr
    site.start()
    shown = crossdock("status", at=site).stdout
    assert "store    postgres, not replicated" in shown and "standing by: none" in shown
    assert PASSWORD not in json.dumps(status_of(site))
    with publishing(site) as confirmed:
        before = len(confirmed)
        assert crossdock("backup", "postgres.db", at=site).exit_code == 0
    site.stop()

    site.rewrite(f"site: {name}\nqueues: {{out: }}")
    assert crossdock("restore", "postgres.db", at=site).exit_code == 0
    site.start()
    assert bodies_of(amqp.take(site, "out", len(bulk) + before)) == bulk + confirmed[:before]


@pytest.mark.parametrize("on_disk", [False, True])
async def test_the_slices_add_up_to_the_store_after_one_commit(tmp_path, on_disk):
    store = SqliteStore(tmp_path) if on_disk else MemoryStore()
    journal, chance, model, states = Journal(store, Clock(), "a"), random.Random(1), {}, []

    async def change(count):
        for number in chance.sample(range(1, 200), count):
            model[number] = chance.randbytes(100) if chance.random() < 0.7 else None
            journal.put(rows.BLOCK, number, model[number])
        states.append({rows.BLOCK + number: data for number, data in model.items() if data})
        await journal.committed()

    async def keep_changing():
        while True:
            await change(4)

    await change(150)
    changing = asyncio.create_task(keep_changing())
    for _ in range(5):
        copy, first = {}, len(states) - 2
        async for changes in snapshot.Snapshot(journal, 20_000, usual_slice=2000).slices():
            copy |= changes
        assert len(states) > first + 4
        assert {row: rows.unseal(row, data) for row, data in copy.items() if data and row} in states[max(first, 0) :]

    changing.cancel()
    with pytest.raises(StoreError, match="changes faster than its copy"):
        async for _ in snapshot.Snapshot(journal, 2000, usual_slice=2000, spare_bytes=0).slices():
            await change(50)
    assert not journal.on_write
    await journal.close()
