"""A link gets on over a line that is very slow, or is cut again and again."""

import pytest

from tests.support.wait import wait_until
from tests.system.lines.sites import KBIT, Link, gauge
from tests.system.pressure.support import KIB, MIB, bodies

pytestmark = pytest.mark.slow


def test_a_large_message_gets_through_cuts_and_crosses_about_once(joined):
    sites = joined(Link(), bandwidth=1000 * KBIT, delay=0.02, cut_every=2)
    sent, most = bodies(1, MIB), 1.3 * MIB
    before = sites.line.cuts
    sites.send(sent)
    with gauge(sites.b) as depth:
        wait_until(lambda: depth() or sites.crossed() > most, 80, "the message")
    assert sites.crossed() <= most
    assert sites.line.cuts - before >= 3
    sites.expect(sent)


def test_small_messages_get_on_between_cuts_and_little_crosses_in_vain(joined):
    sites = joined(Link(settings="dedup: off"), bandwidth=64 * KBIT, delay=0.05, cut_every=4)
    sent = bodies(8000, 256)
    before = sites.line.cuts
    sites.send(sent)
    wait_until(lambda: sites.crossed() > 100_000, 80, "the line to be used", show=sites.crossed)
    with gauge(sites.b) as depth:
        assert depth() * 256 > 60_000
    assert sites.line.cuts - before >= 2
    sites.line.bandwidth = None
    sites.expect(sent)


@pytest.mark.parametrize(("count", "size"), [(1, 16 * KIB), (60, 256)], ids=["large message", "backlog"])
def test_nothing_stalls_or_times_out_while_bytes_move(joined, count, size):
    sites = joined(Link(), remote="heartbeat: 2500ms, timeout: 8s", bandwidth=8 * KBIT, delay=0.1)
    sent = bodies(count, size)
    sites.send(sent)

    def is_through():
        link = sites.dialler.links()["move"]
        assert (link["state"], link["error"], sites.line.connections) == ("running", None, 1)
        return link["moved"] == count

    wait_until(is_through, 60)
    sites.expect(sent)
