"""Two linked sites of the last release are upgraded one after the other, with messages in flight."""

import pytest

from tests.gateway.links.pairs import saying
from tests.support import amqp
from tests.support.released import upgrade, use_release
from tests.support.wait import wait_until
from tests.system.lines.sites import KINDS, Link, gauge, problems, wait_for_tries
from tests.system.pressure.support import bodies

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("order", ["sender first", "receiver first"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mixed_pair_buffers_and_then_goes_on_with_nothing_lost_or_repeated(release, joined, kind, order):
    sites = joined(Link(kind, "dedup: off"), start=False)
    first, second = (sites.a, sites.b) if order == "sender first" else (sites.b, sites.a)
    for site in (first, second):
        use_release(site, release)
    sites.start()

    sent = bodies(400, 100)
    settled, unanswered, on_the_line, buffered = sent[:50], sent[50:250], sent[250:300], sent[300:]
    sites.deliver(settled)
    sites.line.hold(sites.toward_a)
    sites.send(unanswered)
    with gauge(sites.b) as depth:
        wait_until(lambda: depth() == 250, 40, show=depth)
    sites.line.hold(sites.toward_b)
    sites.send(on_the_line)
    wait_until(lambda: sites.line.waiting(sites.toward_b) > 1000, 40)
    first.kill()
    sites.line.cut()
    sites.line.restore()

    upgrade(first)
    first.start()
    sites.link(state="retrying", error=saying("upgrade"))
    sites.send(buffered)
    wait_for_tries(sites.line)
    assert amqp.depth(sites.b, "in") == 250

    second.kill()
    upgrade(second)
    second.start()
    sites.expect(sent)
    sites.link(state="running", backlog=0, parked=0, error=None)
    for site in (first, second):
        assert problems(site, "store-restored", "store-copied", "restore-loss") == []
