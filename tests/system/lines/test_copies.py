"""Two copies of the dialling site's store run at once."""

import shutil
import time

import pytest

from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until
from tests.system.lines.sites import Link, back_up, error_at, wait_for_tries

pytestmark = pytest.mark.slow

TIMEOUT = 3
SHORT = f"heartbeat: 500ms, timeout: {TIMEOUT}s"
OWN = [b"published at the copy"]


class Twins:
    """The first site is linked, and a copy of it has been refused. Both held the same backlog, if they send."""

    def __init__(self, sites, make_site, make_line):
        self.sites, self.first, self.hub = sites, sites.dialler, sites.hub
        self.line = make_line(self.hub.port("http"))
        self.copy = make_site(sites.diallers_routes(self.line), start=False)
        self.carried = []
        sites.line.cut()
        sites.send(numbered(20))
        shutil.copytree(back_up(self.first), self.copy.folder / "data")
        sites.line.restore()
        self._expect(numbered(20))
        self.copy.start()
        if sites.pushed:
            amqp.publish(self.copy, "move.x", OWN, "amq.topic")
        for site in (self.hub, self.copy):
            error_at(site, "store-copied")

    def _expect(self, bodies):
        self.sites.expect(bodies)
        self.carried += [*bodies, b"end"]

    def assert_copy_is_refused(self):
        wait_for_tries(self.line)
        link = self.copy.links()["move"]
        assert (link["state"] == "running", link["moved"]) == (False, 0)
        assert amqp.depth(self.sites.b if self.sites.pushed else self.copy, "in") == 0

    def assert_first_has_the_link(self):
        bodies = numbered(20, len(self.carried))
        self.sites.send(bodies)
        self._expect(bodies)
        self.assert_copy_is_refused()

    def assert_copy_has_the_link(self):
        """As a sender it repeats nothing. As a receiver it has gone backwards, and is refilled."""
        link_of(self.copy, state="running")
        sites = self.sites
        sender, receiver, due = (self.copy, sites.b, OWN) if sites.pushed else (sites.a, self.copy, self.carried)
        amqp.publish(sender, "move.x", [b"new"], "amq.topic")
        assert bodies_of(amqp.take(receiver, "in", len(due) + 1)) == [*due, b"new"]

    def acknowledge(self):
        ids = [error_at(self.hub, "store-copied")["id"]]
        assert self.hub.http("POST", "/v1/problems/acknowledge", {"ids": ids}).status == 200

    def wait_until_first_is_away(self):
        wait_until(lambda: not self.sites.seen_by_hub()["connected"], 40, "the hub to miss the first")


@pytest.fixture
def make_twins(joined, make_site, make_line):
    return lambda remote="": Twins(joined(Link("buffer", "dedup: off"), remote=remote), make_site, make_line)


def test_the_first_keeps_its_connection_and_both_the_hub_and_the_copy_have_an_error(make_twins):
    twins = make_twins()
    connections = twins.sites.line.connections
    for _ in range(3):
        twins.assert_first_has_the_link()
    assert twins.sites.line.connections == connections
    for site in (twins.hub, twins.copy):
        assert error_at(site, "store-copied")["advice"]


@pytest.mark.parametrize("fault", ["cut", "kill"])
def test_the_first_keeps_the_link_through_a_long_absence_that_it_did_not_announce(make_twins, fault):
    twins = make_twins(SHORT)
    (twins.sites.line.cut if fault == "cut" else twins.first.kill)()
    twins.wait_until_first_is_away()
    time.sleep(2.5 * TIMEOUT)
    twins.assert_copy_is_refused()
    (twins.sites.line.restore if fault == "cut" else twins.first.start)()
    twins.assert_first_has_the_link()


def test_the_first_keeps_the_link_across_its_restart(make_twins):
    twins = make_twins()
    twins.first.stop()
    twins.assert_copy_is_refused()
    twins.first.start()
    twins.assert_first_has_the_link()


def test_the_copy_is_let_in_once_the_first_has_stopped_and_stayed_away(make_twins):
    twins = make_twins(SHORT)
    twins.assert_first_has_the_link()
    began = time.monotonic()
    twins.first.stop()
    link_of(twins.copy, state="running")
    assert time.monotonic() - began >= 2 * TIMEOUT
    twins.assert_copy_has_the_link()


def test_the_copy_is_let_in_once_the_first_is_away_and_the_problem_is_acknowledged(make_twins):
    twins = make_twins()
    twins.assert_first_has_the_link()
    twins.first.kill()
    twins.wait_until_first_is_away()
    twins.assert_copy_is_refused()
    twins.acknowledge()
    twins.assert_copy_has_the_link()


def test_acknowledging_takes_the_link_from_no_site_that_is_connected(make_twins):
    twins = make_twins()
    twins.acknowledge()
    twins.assert_copy_is_refused()
    twins.assert_first_has_the_link()
