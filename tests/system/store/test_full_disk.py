"""A disk that really runs out."""

import os
import select
from contextlib import closing

import pytest

from benchmarks.load import Consumer, LoadError, Publisher, drive
from tests.support.wait import wait_until
from tests.system.store.clients import PROTOCOLS, Client, drain, send, wait_for_blocked
from tests.system.store.disks import CountedDisk, MountedDisk
from tests.system.store.launcher import trick

pytestmark = pytest.mark.slow

KIB, MIB = 1 << 10, 1 << 20
SIZE = 8 * KIB
ROUTES = "store: disk/store\nlimits: {disk_free: 1KiB}\nqueues: {q: {}}\n"


@pytest.fixture
def disk(request, make_site):
    """A tmpfs where the machine lets a test mount one, and else a counted disk."""
    site = make_site(ROUTES, PROTOCOLS, start=False, **trick(""))
    is_counted = getattr(request, "param", os.environ.get("SMALL_DISK")) == "counted"
    with closing((not is_counted and MountedDisk.mount(site)) or CountedDisk(site)) as disk:
        yield disk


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


def test_consumers_drain_a_disk_that_publishers_filled(disk, tmp_path):
    site = disk.site.start()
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


def test_a_kill_on_a_full_disk_loses_nothing_confirmed(disk, tmp_path):
    site = disk.site.start()
    with Publisher(site.port("amqp"), "q", size=SIZE, window=500) as publisher:
        publish_until_blocked(site, publisher)
        site.kill()
    disk.assert_sound(tmp_path)
    site.start()
    with Consumer(site.port("amqp"), "q") as consumer:
        drive(None, consumer, publisher.confirmed)
    wait_for_blocked(site, "")
    assert send(site, "amqp", 1)


@pytest.mark.parametrize("disk", ["mounted", "counted"], indirect=True)
def test_a_site_starts_and_drains_on_a_disk_that_something_else_filled(disk):
    site = disk.site.start()
    with Client(site) as client:
        client.fill(range(200), SIZE)
    site.stop()
    disk.fill_up()
    site.start()
    wait_for_blocked(site, "the disk is full")
    assert drain(site) == list(range(200))
    site.restart()
    wait_for_blocked(site, "the disk is full")  # a site finds that out only just after it is ready
    assert drain(site) == []
    (disk.view / "filler").unlink()
    wait_for_blocked(site, "")
    assert send(site, "http", 1)


def test_a_write_that_the_system_refuses_ends_the_process_and_loses_nothing_confirmed(make_site):
    site = make_site("queues: {q: {}}", PROTOCOLS, **trick("small files"))
    with Publisher(site.port("amqp"), "q", size=SIZE, window=50) as publisher, pytest.raises((LoadError, OSError)):
        drive(publisher, None, 10_000)
    assert site.wait_for_exit() == 1
    assert "error: cannot write the store" in site.log()
    assert publisher.confirmed > 100
    site.env["TRICK"] = ""
    with Consumer(site.start().port("amqp"), "q") as consumer:
        drive(None, consumer, publisher.confirmed)
