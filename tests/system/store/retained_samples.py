"""Makes the store in `format_1_retained`, with retained values of every form that release 0.1.0 wrote.

python -m tests.system.store.retained_samples FOLDER RELEASE

RELEASE is a folder that holds that release's packages.
"""

import sys
import tempfile
from pathlib import Path

from tests.support.mqtt import V5, MqttClient
from tests.support.site import Site
from tests.system.store.samples import keep

# With a federation, a clear is kept.
ROUTES = """
site: hub
store: store
vhosts: {other: {}}
remotes: {far: "crossdock://127.0.0.1:${AMQP_PORT}"}
federation: {far: {remote: far, topic: "nothing", direction: push}}
"""
PLAIN = {f"plain/{number}": b"%d" % number for number in range(200)}


def _make(scratch, folder, release):
    with Site(scratch / "hub", ROUTES, env={"PYTHONPATH": release}) as hub:
        with MqttClient(hub.port("mqtt"), version=V5) as client:
            for topic, body in (*PLAIN.items(), ("cleared", b"on"), ("cleared", b"")):
                client.publish(topic, body, retain=True)
            client.publish("timed", b"for ten years", retain=True, MessageExpiryInterval=315_000_000, ContentType="a/b")
        assert hub.http("POST", "/v1/topics/plain/0?retain=true&vhost=other", b"elsewhere").status == 202
        keep(hub, folder / "hub.db.gz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _make(Path(scratch), Path(sys.argv[1]), sys.argv[2])
