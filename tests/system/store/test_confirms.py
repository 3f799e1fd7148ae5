"""A confirm follows the commit, and a commit that fails confirms nothing."""

import time
from concurrent.futures import wait

import pytest

from tests.support import faults
from tests.support.faults import Faults
from tests.support.wait import wait_until
from tests.system.store.clients import PROTOCOLS, Client, body_of, drain, in_background, send, wait_for_blocked

ROUTES = """
    limits: {disk_free: 10MiB}
    queues:
      q: {dedup: 1h}
      brief: {ttl: 1h, dedup: 1h}
"""
# Long enough for a wrong confirm to arrive, and no harm to a right one however slow the machine.
PATIENCE = 0.4


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(ROUTES, PROTOCOLS, launcher=faults.LAUNCHER)


@pytest.fixture
def number(request):
    """Another for each test, as the site remembers ids."""
    return request.session.items.index(request.node)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_confirm_and_the_answer_to_a_duplicate_wait_for_the_commit(site, protocol, number):
    with Faults(site).commits_held(body_of(number)) as fault:
        original = in_background(send, site, protocol, number)
        fault.wait_for_held_commit()
        duplicate = in_background(send, site, protocol, number)
        assert not wait([original, duplicate], PATIENCE).done
    assert original.result(30)
    assert duplicate.result(30)
    assert drain(site) == [number]


def test_a_kill_during_the_commit_leaves_no_id_to_swallow_the_retry(site, number):
    with Faults(site).commits_held(body_of(number)) as fault:
        attempt = in_background(send, site, "amqp", number)
        fault.wait_for_held_commit()
        site.kill()
    assert not attempt.result(30)
    site.start()
    assert send(site, "amqp", number)
    site.restart(hard=True)
    assert send(site, "amqp", number)
    assert drain(site) == [number]


@pytest.mark.parametrize(("protocol", "is_written"), [("amqp", False), ("http", True)])
def test_a_failed_commit_confirms_nothing_and_ends_the_process(site, protocol, is_written, number):
    offset = site.log_size()
    Faults(site).fail_commit(body_of(number), written=is_written)
    assert not send(site, protocol, number)
    assert site.wait_for_exit() == 1
    assert "error: cannot write the store" in site.log(offset)
    site.start()
    assert send(site, protocol, number)
    assert drain(site) == [number]


def test_below_disk_free_publishers_wait_and_consumers_go_on(site, number):
    fault, told = Faults(site), []
    assert send(site, "amqp", number)
    fault.set_free_space(6 << 20)
    wait_for_blocked(site, "low on disk")
    assert site.http("POST", "/v1/queues/q", b"x").status == 503
    with Client(site) as client:
        client.connection.add_on_connection_blocked_callback(lambda _, frame: told.append(frame.method.reason))
        client.connection.add_on_connection_unblocked_callback(lambda *_: told.append("unblocked"))
        client.publish(body_of(9_000_000))
        wait_until(lambda: client.connection.process_data_events() or told)
        assert drain(site) == [number]
        fault.set_free_space(None)
        wait_until(lambda: client.connection.process_data_events() or len(told) == 2)
    assert told == ["low on disk", "unblocked"]
    assert drain(site) == [9_000_000]


def test_a_site_that_boots_in_1970_keeps_its_messages_and_ids(site, number):
    fault = Faults(site)
    assert send(site, "amqp", number, "brief")
    site.stop()
    fault.set_clock_offset(60 - time.time())
    offset = site.log_size()
    site.start()
    assert site.log(offset).startswith("1970-01-01")
    assert send(site, "amqp", number + 1000, "brief")
    with fault.commits_held():
        fault.set_clock_offset(0)
        fault.wait_for_held_commit()
    site.restart(hard=True)
    assert send(site, "amqp", number, "brief")
    assert drain(site, "brief") == [number, number + 1000]


def test_while_no_commit_finds_room_consumers_are_served_and_the_site_can_stop(site, number):
    fault = Faults(site)
    assert send(site, "amqp", number)
    fault.set_full(True)
    waiting = in_background(send, site, "http", number + 1000, "brief")
    wait_for_blocked(site, "the disk is full")
    assert in_background(drain, site).result(30) == [number]
    site.stop()
    assert not waiting.result(30)
    fault.set_full(False)
    assert drain(site.start()) == [number]
    assert drain(site, "brief") == []
