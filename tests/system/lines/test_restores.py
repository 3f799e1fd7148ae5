"""The store of a link's sender or receiver is put back to a backup."""

from contextlib import closing

import pytest

from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.wait import wait_until
from tests.system.lines.sites import KINDS, Link, back_up, error_at, gauge, problems, restore
from tests.system.pressure.support import KIB, bodies
from tests.system.store.disks import DISK_BYTES, CountedDisk
from tests.system.store.launcher import trick

pytestmark = pytest.mark.slow

PROMPT = "heartbeat: 500ms"  # for answers, which may wait that long


def ids_of(sent):
    return [body[:8].decode() for body in sent]


def lost_at_both(sites):
    """How many messages were lost, on which the two sites must agree."""
    lost = error_at(sites.a, "restore-loss")["messages"]
    assert error_at(sites.b, "restore-loss")["messages"] == lost
    return lost


def assert_restored_without_loss(sites):
    for site in (sites.a, sites.b):
        error_at(site, "store-restored")
        assert problems(site, "restore-loss", "store-copied") == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_sender_repeats_nothing_and_its_new_messages_arrive(joined, kind):
    sites = joined(Link(kind, "dedup: off"), remote=PROMPT)
    sites.line.cut()
    sites.send(numbered(100))
    backup = back_up(sites.a)
    sites.line.restore()
    sites.send(numbered(50, 100))
    sites.expect(numbered(150))
    sites.line.cut()
    restore(sites.a, backup)
    sites.a.start()
    sites.send(numbered(80, 150))  # in a stream, these take the numbers of messages that have crossed
    sites.line.restore()
    sites.expect(numbered(80, 150))
    assert_restored_without_loss(sites)


@pytest.mark.parametrize("kind", ["buffer", "queue", "stream"])
def test_a_restored_sender_sends_just_the_part_of_its_backlog_that_had_not_crossed(joined, kind):
    sites = joined(Link(kind, "dedup: off, window: 10"), remote=PROMPT)
    sent = bodies(400, KIB)
    sites.line.cut()
    sites.send(sent)
    backup = back_up(sites.a)
    sites.line.bandwidth = 30_000
    sites.line.restore()
    with gauge(sites.b) as depth:
        wait_until(lambda: depth() >= 40, 40)
        sites.line.cut()
        assert depth() < len(sent)
    restore(sites.a, backup)
    sites.line.bandwidth = None
    sites.line.restore()
    sites.a.start()
    sites.expect(sent)


@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_receiver_is_refilled_in_order_before_what_waited(joined, kind):
    sites = joined(Link(kind), remote=PROMPT)
    sent = numbered(300)
    sites.deliver(sent[:20], ids=ids_of(sent[:20]))
    amqp.take(sites.b, "in", 10)
    backup = back_up(sites.b)
    sites.deliver(sent[20:250], ids=ids_of(sent[20:250]))
    restore(sites.b, backup)
    sites.a.restart()
    sites.send(sent[250:], ids=ids_of(sent[250:]))
    sites.b.start()
    sites.expect(sent[10:])
    assert_restored_without_loss(sites)


@pytest.mark.parametrize("fault", ["cut", "sender killed", "receiver killed"])
@pytest.mark.parametrize("kind", ["buffer", "federation"])
def test_a_refill_goes_on_after_a_fault(joined, kind, fault):
    sites = joined(Link(kind, "dedup: off"), remote=PROMPT)
    sent = bodies(520, KIB)
    backup = back_up(sites.b)
    sites.deliver(sent[:500])
    restore(sites.b, backup)
    sites.send(sent[500:])
    sites.line.bandwidth = 40_000
    sites.b.start()
    with gauge(sites.b) as depth:
        wait_until(lambda: depth() >= 50, 30, "the refill to begin", show=depth)
        sites.line.stall()
        assert depth() < 500
    sites.line.bandwidth = None
    if fault != "cut":
        (sites.a if fault == "sender killed" else sites.b).restart(hard=True)
    sites.line.reset()
    sites.expect(sent)
    assert_restored_without_loss(sites)


@pytest.mark.parametrize("second", ["the same", "from before the first restore", "from after the first restore"])
@pytest.mark.parametrize("kind", ["queue", "federation"])
def test_a_receiver_that_is_restored_twice_is_refilled_twice(joined, kind, second):
    sites = joined(Link(kind, "dedup: off"), remote=PROMPT)
    backups = {"the same": back_up(sites.b)}
    sites.deliver(numbered(50))
    backups["from before the first restore"] = back_up(sites.b, "before")
    sites.deliver(numbered(50, 50))
    restore(sites.b, backups["the same"])
    with gauge(sites.b.start()) as depth:
        wait_until(lambda: depth() == 100, 30, "the first refill", show=depth)
    backups["from after the first restore"] = back_up(sites.b, "after")
    sites.deliver(numbered(50, 100))
    restore(sites.b, backups[second])
    sites.b.start()
    sites.expect(numbered(150))
    assert_restored_without_loss(sites)


@pytest.mark.parametrize("keep", ["off", "{max_bytes: 256KiB}"], ids=["off", "small"])
@pytest.mark.parametrize("kind", ["buffer", "queue", "federation"])
def test_what_was_not_kept_is_counted_at_both_sites_and_may_be_published_again(joined, kind, keep):
    sites = joined(Link(kind, f"keep_delivered: {keep}"), remote=PROMPT)
    everything = bodies(1010, KIB)
    safe, sent = everything[:10], everything[10:]
    sites.deliver(safe, ids=ids_of(safe))
    backup = back_up(sites.b)
    for start in range(0, len(sent), 100):
        sites.deliver(sent[start : start + 100], ids=ids_of(sent[start : start + 100]))
    restore(sites.b, backup)
    sites.b.start()
    lost = lost_at_both(sites)
    assert len(sent) - lost in ([0] if keep == "off" else range(1, 257))
    sites.expect(safe + sent[lost:])
    for site in (sites.a, sites.b):
        error_at(site, "store-restored")

    sites.send(everything, ids=ids_of(everything))
    sites.expect(sent[:lost])
    sites.link(parked=0)


def test_a_loss_is_counted_once_and_outlasts_restarts(joined):
    sites = joined(Link(settings="keep_delivered: off"), remote=PROMPT)
    backup = back_up(sites.b)
    sites.deliver(numbered(70))
    restore(sites.b, backup)
    sites.b.start()
    assert lost_at_both(sites) == 70
    sites.expect([])
    for fault in (sites.line.reset, sites.a.restart, sites.b.restart):
        fault()
        sites.expect([])
        assert lost_at_both(sites) == 70


def test_a_sender_that_is_restored_to_before_a_loss_shows_it_again(joined):
    sites = joined(Link(settings="keep_delivered: off"), remote=PROMPT)
    of_sender, of_receiver = back_up(sites.a), back_up(sites.b)
    sites.deliver(numbered(70))
    restore(sites.b, of_receiver)
    sites.b.start()
    assert lost_at_both(sites) == 70
    restore(sites.a, of_sender)
    sites.a.start()
    assert lost_at_both(sites) == 70


def test_what_is_kept_gives_way_to_publishers_on_a_low_disk(joined):
    routes = "store: disk/store\nlimits: {disk_free: 24MiB}"
    sites = joined(Link("buffer"), remote="heartbeat: 100ms", a=routes, a_options=trick(""), start=False)
    sent = bodies(DISK_BYTES // (128 * KIB), 128 * KIB)
    with closing(CountedDisk(sites.a)):
        sites.start()
        backup = back_up(sites.b)
        for count, body in enumerate(sent, 1):
            response = sites.a.http("POST", "/v1/topics/move/x", body)
            assert response.status == 202, f"message {count} was refused: {response.body}"
            if count % 8 == 0:  # so that no backlog takes the room
                sites.link(moved=count, backlog=0)
        sites.deliver([b"last"])
        sent.append(b"last")
        assert problems(sites.a, "blocked") == []

        restore(sites.b, backup)
        sites.b.start()
        sites.expect(sent[lost_at_both(sites) :])
