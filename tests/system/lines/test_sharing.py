"""Links to one remote share a slow line. Bodies are random, so that each byte has to cross."""

import pytest

from tests.support import amqp
from tests.support.amqp import bodies_of
from tests.support.line import LARGE_BUFFER
from tests.support.wait import wait_until
from tests.system.lines.sites import KBIT, Link, gauge
from tests.system.pressure.support import KIB, MIB, bodies

pytestmark = pytest.mark.slow


def wait_within(sites, most, is_done, what):
    """Returns how many bytes crossed toward b until `is_done`, which must be fewer than `most`."""
    before = sites.crossed()
    wait_until(lambda: is_done() or sites.crossed() - before >= most, 40, what)
    ahead = sites.crossed() - before
    assert ahead < most, f"{what} waits behind the backlog"
    return ahead


@pytest.mark.parametrize("buffer", [None, LARGE_BUFFER], ids=["modem", "proxy"])
@pytest.mark.parametrize(("count", "size"), [(8000, 256), (1, 2 * MIB)], ids=["backlog", "large message"])
def test_an_alarm_overtakes_with_nothing_set(joined, count, size, buffer):
    sites = joined(Link(), Link(name="alarms", into="alarms"), bandwidth=64 * KBIT, delay=0.3, buffer=buffer)
    sent = bodies(count, size)
    sites.send(sent)
    wait_until(lambda: sites.crossed() > 24_000, 40, "the backlog to flow")
    ahead = []
    with gauge(sites.b, "alarms") as depth:
        for _ in range(3):
            sites.send([b"fire"], "alarms")
            ahead.append(wait_within(sites, 80_000, lambda: depth() > len(ahead), "the alarm"))
    # That is three seconds of the line. A busy machine only adds to a try, so the best one counts.
    assert min(ahead) < 24_000
    assert sites.line.connections == 1
    sites.line.bandwidth, sites.line.delay = None, 0
    sites.expect(sent)


def test_alarms_flow_and_are_answered_against_a_backlog_that_comes_the_other_way(joined):
    alarms = Link(name="alarms", into="alarms", back=True)
    sites = joined(Link(), alarms, remote="heartbeat: 2s, timeout: 10s", bandwidth=1000 * KBIT, buffer=LARGE_BUFFER)
    sent = bodies(400, 16 * KIB)
    sites.send(sent)
    wait_until(lambda: sites.crossed() > 200_000, 40, "the backlog to flow")
    for count in range(1, 4):
        sites.send([b"fire"], "alarms")
        wait_within(sites, MIB, lambda n=count: sites.dialler.links()["alarms"]["moved"] == n, "the alarm's answer")
    assert amqp.depth(sites.a, "alarms") == 3
    assert sites.line.connections == 1
    sites.line.bandwidth = None
    sites.expect(sent)


def share_when_first_is_through(sites, first, second):
    """Gives the links `first` and `second` a backlog each, and lets them start together into one queue.

    Returns how much of each backlog, from 0 to 1, had arrived when one of them was complete.
    """
    sites.line.cut()
    sites.send(second, "second")
    sites.send(first, "first")
    sites.line.restore()
    got = bodies_of(amqp.take(sites.b, "in", len(first) + len(second)))
    end = min(got.index(first[-1]), got.index(second[-1])) + 1
    for backlog in (first, second):
        assert list(filter(set(backlog).__contains__, got)) == backlog
    return [len(set(got[:end]) & set(backlog)) / len(backlog) for backlog in (first, second)]


@pytest.mark.parametrize(("higher", "lower"), [("priority: 6", ""), ("", "priority: 4")], ids=["raised", "lowered"])
def test_a_higher_priority_goes_first(joined, higher, lower):
    sites = joined(Link("queue", lower, "second"), Link("queue", higher, "first"), bandwidth=800 * KBIT, delay=0.02)
    first, second = share_when_first_is_through(sites, bodies(400, KIB), bodies(400, KIB))
    assert first == 1
    assert second < 0.25


def test_equal_links_share_the_bytes_evenly_whatever_the_size_of_their_messages(joined):
    sites = joined(Link(name="first"), Link(name="second"), bandwidth=800 * KBIT, delay=0.02)
    assert min(share_when_first_is_through(sites, bodies(512, KIB), bodies(32, 16 * KIB))) > 0.65
