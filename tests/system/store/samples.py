"""Makes the stores in `format_1`: an edge and its hub, stopped with messages in flight between them.

    python -m tests.system.store.samples FOLDER

Later code must open them as they are. When the format grows, add samples in a new folder and keep the old ones.
"""

import gzip
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.line import FROM_TARGET, Line
from tests.support.mqtt import V5, MqttClient
from tests.support.site import Site
from tests.support.wait import wait_until

KINDS = ("plain", "encrypted")
KEY = "the key of the samples, 0123456789"
PROPERTIES = {"content_type": "text/plain", "headers": {"unit": "C", "levels": [1, 2]}, "priority": 3}
NEVER_EXPIRES = {"version": V5, "clean": False, "SessionExpiryInterval": 0xFFFF_FFFF}


def routes(name, kind, hub_port=None):
    cipher = "aes-256-gcm" if name == "hub" else "chacha20-poly1305"
    encrypt = f', encrypt: {{key: "{KEY}", cipher: {cipher}}}' if kind == "encrypted" else ""
    text = f"site: {name}\nstore: {{url: store{encrypt}}}\n"
    if name == "hub":
        return text + "queues: {arrived: {}, once: {dedup: 1h}}\n"
    # Without dedup, only the hub's receipts stop what was in flight from arriving twice.
    shovel = f"{{from: {{queue: out}}, to: {{remote: hub, queue: arrived}}, dedup: off, {QUICK_RETRY}}}"
    return text + remote("hub", hub_port) + f"queues: {{out: {{}}}}\nshovels: {{move: {shovel}}}\n"


def fill_hub(hub):
    with amqp.channel(hub) as channel:
        channel.exchange_declare("orders", "topic", durable=True)
        channel.queue_declare("work", durable=True, arguments={"x-max-priority": 5})
        channel.queue_bind("work", "orders", "eu.*")
    amqp.publish(hub, "eu.new", numbered(5), "orders", **PROPERTIES)
    amqp.take(hub, "work", 2)
    amqp.publish(hub, "once", [b"first"], ids=["known"])
    amqp.take(hub, "once", 1)
    with MqttClient(hub.port("mqtt"), "device", **NEVER_EXPIRES) as device:
        device.subscribe("commands/#")
    with MqttClient(hub.port("mqtt"), version=V5) as operator:
        operator.publish("commands/a", "while away", UserProperty=[("by", "operator")])
        operator.publish("state/a", "kept", retain=True)


def keep(site, file):
    site.stop()
    file.write_bytes(gzip.compress((site.folder / "store" / "store.db").read_bytes(), mtime=0))


def _make(kind, scratch, folder):
    with (
        Site(scratch / "hub", routes("hub", kind)) as hub,
        closing(Line(hub.port("http"))) as line,
        Site(scratch / "edge", routes("edge", kind, line.port)) as edge,
    ):
        fill_hub(hub)
        amqp.publish(edge, "out", numbered(2))
        link_of(edge, moved=2, backlog=0)
        line.hold(FROM_TARGET)
        amqp.publish(edge, "out", numbered(3, 2))
        wait_until(lambda: amqp.depth(hub, "arrived") == 5)
        line.cut()
        amqp.publish(edge, "out", numbered(2, 5))
        link_of(edge, moved=2, backlog=5)
        for site in (edge, hub):
            keep(site, folder / f"{kind}-{site.folder.name}.db.gz")


if __name__ == "__main__":
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            _make(kind, Path(scratch), Path(sys.argv[1]))
