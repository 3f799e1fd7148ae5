"""Stores that an earlier version made still open, with all that they held. `samples.py` made them."""

import gzip
from pathlib import Path

import pytest

from tests.links.pairs import link_of
from tests.store.samples import KINDS, NEVER_EXPIRES, PROPERTIES, routes
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.mqtt import MqttClient, retained_at

SAMPLES = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("kind", KINDS)
def test_the_stores_of_format_1_open(make_site, kind):
    def start(name, hub_port=None):
        site = make_site(routes(name, kind, hub_port), start=False)
        (site.folder / "store").mkdir()
        (site.folder / "store" / "store.db").write_bytes(
            gzip.decompress((SAMPLES / f"{kind}-{name}.db.gz").read_bytes())
        )
        return site.start()

    hub = start("hub")
    edge = start("edge", hub.port("http"))
    link_of(edge, moved=7, backlog=0)
    assert bodies_of(amqp.take(hub, "arrived", 7)) == numbered(7)

    amqp.publish(hub, "eu.urgent", [b"urgent"], "orders", priority=5)
    work = amqp.take(hub, "work", 4)
    assert bodies_of(work) == [b"urgent", *numbered(3, 2)]
    assert work[1].key == "eu.new"
    assert {name: getattr(work[1].properties, name) for name in PROPERTIES} == PROPERTIES

    amqp.publish(hub, "once", [b"first", b"second"], ids=["known", "new"])
    assert bodies_of(amqp.take(hub, "once", 1)) == [b"second"]

    assert retained_at(hub, "#") == {"state/a": b"kept"}
    with MqttClient(hub.port("mqtt"), "device", **NEVER_EXPIRES) as device:
        assert device.session_present
        waiting = device.receive()
        assert (waiting.payload, waiting.properties.UserProperty) == (b"while away", [("by", "operator")])
        device.publish("commands/b", "still subscribed")
        assert device.payloads(1) == [b"still subscribed"]
    assert "ERROR" not in hub.log() + edge.log()
