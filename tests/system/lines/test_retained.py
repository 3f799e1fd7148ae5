"""A site that was replaced or restored gets the current retained values by a shovel."""

import pytest

from tests.support.mqtt import MqttClient, retained_at
from tests.support.wait import wait_until
from tests.system.lines.sites import Link, back_up, restore

pytestmark = pytest.mark.slow

FIRST = {"move/same": b"1", "move/changed": b"1", "move/cleared": b"1"}
CHANGES = {"move/changed": b"2", "move/cleared": b"", "move/added": b"2"}
CURRENT = {"move/same": b"1", "move/changed": b"2", "move/added": b"2"}
KEEP = pytest.mark.parametrize("settings", ["", "keep_delivered: off"], ids=["kept", "not kept"])


def retain(site, values):
    with MqttClient(site.port("mqtt")) as client:
        for topic, value in values.items():
            client.publish(topic, value, retain=True)


def wait_for_values(sites, values):
    """They are all that b holds, once nothing more is on its way."""

    def held():
        return retained_at(sites.b, "#")

    wait_until(lambda: held() == values, 30, f"b to hold {values}", show=held)
    sites.link(state="running", backlog=0)
    assert held() == values


@KEEP
def test_a_site_with_an_empty_store_gets_the_current_values(joined, settings):
    sites = joined(Link("mirror", settings), remote="heartbeat: 500ms")
    retain(sites.a, {**FIRST, "elsewhere": b"not for b"})
    retain(sites.a, CHANGES)
    wait_for_values(sites, CURRENT)
    sites.b.kill()
    sites.b.wipe()
    sites.b.start()
    wait_for_values(sites, CURRENT)


@KEEP
def test_a_restored_site_gets_the_current_values_and_loses_one_that_was_cleared(joined, settings):
    sites = joined(Link("mirror", settings), remote="heartbeat: 500ms")
    own = {"local": b"of b"}
    retain(sites.b, own)
    retain(sites.a, FIRST)
    wait_for_values(sites, FIRST | own)
    backup = back_up(sites.b)
    retain(sites.a, CHANGES)
    wait_for_values(sites, CURRENT | own)
    restore(sites.b, backup)
    sites.b.start()
    wait_for_values(sites, CURRENT | own)


@KEEP
def test_a_value_that_changed_while_the_site_was_away_is_not_undone_by_an_older_one(joined, settings):
    sites = joined(Link("mirror", settings), remote="heartbeat: 500ms")
    backup = back_up(sites.b)
    retain(sites.a, FIRST)
    wait_for_values(sites, FIRST)
    restore(sites.b, backup)
    retain(sites.a, CHANGES)
    sites.b.start()
    wait_for_values(sites, CURRENT)
