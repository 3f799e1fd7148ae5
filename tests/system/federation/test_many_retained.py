"""More retained values than one step copies or compares."""

from contextlib import closing

import pytest

from tests.adapters.mqtt.server import raw
from tests.adapters.mqtt.server.test_retained import retain_all
from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote

COUNT = 2500


@pytest.mark.parametrize("kind", ["shovels", "federation"])
def test_a_new_link_carries_each_value_once(make_site, kind):
    hub, edge = make_site("site: hub\n"), make_site("site: edge\n")
    with closing(raw.Raw(edge.port("mqtt")).open("publisher")) as publisher:
        retain_all(publisher, "t", COUNT, b"value")
    ends = "from: {topic: 't/#'}, to: {remote: hub, exchange: amq.topic}"
    entry = ends if kind == "shovels" else "remote: hub, topic: 't/#', direction: both"
    edge.rewrite(f"site: edge\n{remote('hub', hub.port('http'))}{kind}:\n  move: {{{entry}, {QUICK_RETRY}}}\n")
    edge.restart(hard=True)
    link_of(edge, "move", moved=COUNT, duplicates=0, backlog=0)
    with closing(raw.Raw(hub.port("mqtt")).open("subscriber")) as subscriber:
        subscriber.subscribe("#")
        assert [subscriber.receive().topic for _ in range(COUNT)] == [b"t/%04d" % number for number in range(COUNT)]
