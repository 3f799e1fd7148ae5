"""Makes the stores in `format_1_full`, which hold what those of `samples.py` do and every other kind of record.

python -m tests.system.store.full_samples FOLDER
"""

import asyncio
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import nats
from rstream import AMQPMessage, Properties, schema

from tests.adapters.rabbit_stream.clients import ACCESS_REFUSED, OK, Raw
from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.line import FROM_TARGET, Line
from tests.support.site import Site
from tests.support.wait import wait_until
from tests.system.store.samples import fill_hub, keep

PROTOCOLS = ("amqp", "mqtt", "nats", "http", "stream")
MADE_WITH = {"max-length-bytes": 1000000}
SECTIONS = bytes(AMQPMessage(body=b"m", delivery_annotations={"x-a": 1}, application_properties={"n": 1}))
_KEY = "the key of the full samples, 0123456789"
_HUB = """\
site: hub
store: store
exchanges: {shared: topic}
queues: {arrived: {}, once: {dedup: 1h}, heard: {bind: {exchange: shared, key: "a.*"}}}
streams: {mirror: }
"""
_EDGE = f"""\
site: edge
store: {{url: store, encrypt: {{key: "{_KEY}"}}}}
exchanges: {{shared: topic, nowhere: direct}}
streams: {{log: {{dedup: 1h}}}}
federation:
  mesh: {{remote: hub, exchange: shared, direction: push, dedup: off, {QUICK_RETRY}}}
shovels:
  move: {{from: {{queue: out}}, to: {{remote: hub, queue: arrived}}, {QUICK_RETRY}}}
  copy: {{from: {{stream: log, start: first}}, to: {{remote: hub, stream: mirror}}, dedup: off, {QUICK_RETRY}}}
  astray: {{from: {{queue: astray}}, to: {{exchange: nowhere}}}}
"""


def routes(name, hub_port=None):
    return _HUB if name == "hub" else _EDGE + remote("hub", hub_port)


def fetch(site, count):
    """As the durable JetStream consumer of the hub's mirror."""

    async def take():
        async with await nats.connect(f"nats://127.0.0.1:{site.port('nats')}") as client:
            reader = await client.jetstream().pull_subscribe("", "reader", stream="mirror")
            got = []
            while len(got) < count:
                got += await reader.fetch(count - len(got), timeout=30)
            for message in got:
                await message.ack_sync(30)
            return [(message.metadata.sequence.stream, message.data) for message in got]

    return asyncio.run(take())


def _fill_stream(site):
    """A stream that a client makes, with a producer's sequence, an id that was refused, and a stored offset."""
    with closing(Raw(site.port("stream"))) as client:
        assert client.open().create("made", MADE_WITH) == OK
        client.declare("made", "producer")
        anothers = bytes(AMQPMessage(body=b"m", properties=Properties(user_id=b"another")))
        assert client.publish({1: SECTIONS, 2: anothers, 3: b"bare"}) == {1: OK, 2: ACCESS_REFUSED, 3: OK}
        client.send(schema.StoreOffset("reader", "made", 1))
        client.call(schema.QueryOffset, "reader", "made")


def _send(edge, bodies):
    ids = [body.decode() for body in bodies]
    amqp.publish(edge, "out", bodies, ids=ids)
    amqp.publish(edge, "log", bodies, ids=ids)
    amqp.publish(edge, "a.b", bodies, "shared")


def _make(scratch, folder):
    with (
        Site(scratch / "hub", routes("hub"), PROTOCOLS) as hub,
        closing(Line(hub.port("http"))) as line,
        Site(scratch / "edge", routes("edge", line.port) + "queues: {former: }", PROTOCOLS) as edge,
    ):
        fill_hub(hub)
        assert hub.http("PUT", "/api/vhosts/made").status == 201
        assert hub.http("PUT", "/api/users/made", {"password": "secret", "tags": "monitoring"}).status == 201
        amqp.publish(edge, "former", [b"left over"])
        edge.rewrite(routes("edge", line.port))
        assert edge.http("POST", "/v1/reload").status == 200
        amqp.publish(edge, "astray", [b"parked"])
        link_of(edge, "astray", in_parking=1)
        assert edge.http("POST", "/v1/links/astray/pause").status == 200
        _send(edge, numbered(2))
        for name in ("move", "copy", "mesh"):
            link_of(edge, name, moved=2, backlog=0)
        fetch(hub, 1)
        line.hold(FROM_TARGET)
        _send(edge, numbered(3, 2))
        wait_until(lambda: amqp.depth(hub, "arrived") == amqp.depth(hub, "heard") == 5)
        wait_until(lambda: hub.http("GET", "/v1/status").json()["streams"][0]["messages"] == 5)
        line.cut()
        _send(edge, numbered(2, 5))
        for site in (edge, hub):
            _fill_stream(site)
            keep(site, folder / f"{site.folder.name}.db.gz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _make(Path(scratch), Path(sys.argv[1]))
