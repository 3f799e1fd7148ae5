"""Makes the store in `format_1_release`, with the forms that only release 0.1.0 wrote.

python -m tests.system.store.release_samples FOLDER RELEASE

RELEASE is a folder that holds that release's packages.
"""

import sys
import tempfile
from pathlib import Path

from proton import Message, int32

from tests.adapters.amqp10 import clients as amqp10
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.mqtt import MqttClient
from tests.support.site import Site
from tests.support.wait import wait_until
from tests.system.store.samples import NEVER_EXPIRES, keep

ROUTES = "site: hub\nstore: store\nshovels: {up: {from: {queue: out}, to: {exchange: amq.direct}}}\n"
EDGE = """
site: edge
remotes: {{hub: "crossdock://127.0.0.1:{}"}}
shovels:
  open: {{from: {{remote: hub, key: a}}, to: {{queue: in}}}}
  bounded: {{from: {{remote: hub, key: b}}, to: {{queue: in}}, buffer: {{max_bytes: 5000}}}}
"""
BUFFERS = ("crossdock.edge.open", "crossdock.edge.bounded")
LIMITED = {"x-message-ttl": 60_000, "x-expires": 600_000, "x-max-length": 5}
FIELDS = {"id": 7, "group_id": "g", "reply_to": "/queues/r", "properties": {"n": int32(1)}, "body": ["a", 2]}


def _make(scratch, folder, release):
    env = {"PYTHONPATH": release}
    with Site(scratch / "hub", ROUTES, env=env) as hub:
        with Site(scratch / "edge", EDGE.format(hub.port("http")), env=env):
            wait_until(lambda: all(hub.http("GET", f"/api/queues/%2F/{name}").status == 200 for name in BUFFERS))
        with MqttClient(hub.port("mqtt"), "device", **NEVER_EXPIRES) as device:
            device.subscribe("commands/#")
        with amqp.channel(hub) as channel:
            channel.queue_declare("sections", durable=True)
            for name in ("up.parked", "own.parked"):
                channel.queue_declare(name, durable=True, arguments=LIMITED)
        amqp.publish(hub, "own.parked", numbered(1))
        amqp.publish(hub, "out", numbered(3))
        wait_until(lambda: amqp.depth(hub, "up.parked") == 3)
        with amqp10.connected(hub.port("amqp")) as connection:
            amqp10.send(connection.create_sender("/queues/sections"), Message(durable=True, **FIELDS))
        keep(hub, folder / "hub.db.gz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _make(Path(scratch), Path(sys.argv[1]), sys.argv[2])
