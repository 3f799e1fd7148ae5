"""A disk that really runs out."""

import contextlib
import select
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from benchmarks.load import Consumer, LoadError, Publisher, drive
from tests.store.clients import PROTOCOLS, Client, drain, send, wait_for_blocked
from tests.support.process import Process
from tests.support.wait import wait_until

pytestmark = pytest.mark.slow

KIB, MIB = 1 << 10, 1 << 20
SIZE = 8 * KIB
WITH_SMALL_FILES = """
import resource
from gateway import cli
resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20, 6 << 20))
cli.main()
"""


class SmallDisk:
    """A tmpfs that exists only for the process that holds it and for sites started through `launcher`."""

    def __init__(self, path, holder):
        self.routes = f"store: {path}/store\nlimits: {{disk_free: 1KiB}}\nqueues: {{q: {{}}}}\n"
        self.view = Path(f"/proc/{holder.pid}/root{path}")
        enter = ["nsenter", "-t", str(holder.pid), "-U", "-m", "--preserve-credentials", sys.executable]
        self.launcher = ("-c", f"import os, sys; os.execvp('nsenter', {enter} + ['-m', 'gateway', *sys.argv[1:]])")

    def fill_up(self):
        with (self.view / "filler").open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(MIB))

    def assert_sound(self, scratch):
        copy = shutil.copytree(self.view / "store", scratch / "copy")
        with contextlib.closing(sqlite3.connect(copy / "store.db")) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.fixture
def disk(tmp_path):
    path, log = tmp_path / "disk", tmp_path / "disk.log"
    path.mkdir()
    if not shutil.which("unshare") or not shutil.which("nsenter"):
        pytest.skip("mounting a small disk needs Linux's unshare and nsenter")
    script = 'mount -t tmpfs -o size=48m none "$0" && echo ready && exec sleep 600'
    holder = Process(["unshare", "-rm", "sh", "-c", script, path], log)
    wait_until(lambda: log.read_text() == "ready\n" or holder.exit_code() is not None)
    if holder.exit_code() is not None:
        pytest.skip(f"this machine lets no test mount a small disk: {log.read_text()}")
    yield SmallDisk(path, holder)
    holder.kill()


def publish_until_blocked(site, publisher):
    publisher.socket.setblocking(False)

    def is_blocked():
        for _ in range(200):
            publisher.fill(100_000)
            readable, writable, _ = select.select([publisher], [publisher] if publisher.unsent else [], [], 0.05)
            if writable:
                del publisher.unsent[: publisher.socket.send(publisher.unsent)]
            if readable:
                publisher.read()
            if not readable and not writable:
                break
        return site.http("GET", "/readyz").json()["blocked"] == "the disk is full"

    wait_until(is_blocked, 60, show=site.log)


def test_consumers_drain_a_disk_that_publishers_filled(disk, make_site, tmp_path):
    site = make_site(disk.routes, PROTOCOLS, launcher=disk.launcher)
    with Publisher(site.port("amqp"), "q", size=SIZE, window=5000) as publisher:
        publish_until_blocked(site, publisher)
        assert publisher.confirmed > 10 * MIB // SIZE
        assert site.http("POST", "/v1/queues/q", b"x").status == 503
        with Consumer(site.port("amqp"), "q") as consumer:
            drive(publisher, consumer, publisher.sent + 500)
    wait_for_blocked(site, "")
    site.restart()
    assert drain(site) == []
    site.kill()
    disk.assert_sound(tmp_path)


def test_a_kill_on_a_full_disk_loses_nothing_confirmed(disk, make_site, tmp_path):
    site = make_site(disk.routes, PROTOCOLS, launcher=disk.launcher)
    with Publisher(site.port("amqp"), "q", size=SIZE, window=500) as publisher:
        publish_until_blocked(site, publisher)
        site.kill()
    disk.assert_sound(tmp_path)
    site.start()
    with Consumer(site.port("amqp"), "q") as consumer:
        drive(None, consumer, publisher.confirmed)
    wait_for_blocked(site, "")
    assert send(site, "amqp", 1)


def test_a_site_starts_and_drains_on_a_disk_that_something_else_filled(disk, make_site):
    site = make_site(disk.routes, PROTOCOLS, launcher=disk.launcher)
    with Client(site) as client:
        client.fill(range(200), SIZE)
    site.stop()
    disk.fill_up()
    site.start()
    wait_for_blocked(site, "the disk is full")
    assert drain(site) == list(range(200))
    site.restart()
    assert drain(site) == []
    (disk.view / "filler").unlink()
    wait_for_blocked(site, "")
    assert send(site, "http", 1)


def test_a_write_that_the_system_refuses_ends_the_process_and_loses_nothing_confirmed(make_site):
    site = make_site("queues: {q: {}}", PROTOCOLS, launcher=("-c", WITH_SMALL_FILES))
    with Publisher(site.port("amqp"), "q", size=SIZE, window=50) as publisher, pytest.raises((LoadError, OSError)):
        drive(publisher, None, 10_000)
    assert site.wait_for_exit() == 1
    assert "error: cannot write the store" in site.log()
    assert publisher.confirmed > 100
    site.launcher = ("-m", "gateway")
    with Consumer(site.start().port("amqp"), "q") as consumer:
        drive(None, consumer, publisher.confirmed)
