"""Stores that an earlier version made still open, with all that they held. `*samples.py` made them."""

import gzip
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from rstream import schema

from tests.adapters.rabbit_stream.clients import OK, PRECONDITION, Raw
from tests.gateway.links.pairs import link_of
from tests.gateway.reload.operating import leftovers
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.build import search_path
from tests.support.mqtt import MqttClient, retained_at
from tests.support.postgres import new_name
from tests.support.released import upgrade, use_release
from tests.system.store import full_samples
from tests.system.store.samples import KINDS, NEVER_EXPIRES, PROPERTIES, routes

HERE = Path(__file__).parent


def start_on(site, sample):
    (site.folder / "store").mkdir()
    (site.folder / "store" / "store.db").write_bytes(gzip.decompress((HERE / f"{sample}.db.gz").read_bytes()))
    return site.start()


def run(site, packages, *arguments):
    """A command of the version whose packages those are."""
    command, env = [sys.executable, "-m", "gateway", *arguments], {**os.environ, "PYTHONPATH": str(packages)}
    result = subprocess.run(command, cwd=site.folder, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_the_stores_of_format_1_open(make_site, kind):
    hub = start_on(make_site(routes("hub", kind), start=False), f"format_1/{kind}-hub")
    edge = start_on(make_site(routes("edge", kind, hub.port("http")), start=False), f"format_1/{kind}-edge")
    link_of(edge, moved=7, backlog=0)
    assert bodies_of(amqp.take(hub, "arrived", 7)) == numbered(7)
    check_the_hubs_own(hub)
    assert "ERROR" not in hub.log() + edge.log()


def test_the_stores_with_every_kind_of_record_open(make_site):
    def start(name, hub_port=None):
        site = make_site(full_samples.routes(name, hub_port), full_samples.PROTOCOLS, start=False)
        return start_on(site, f"format_1_full/{name}")

    hub = start("hub")
    check_every_kind_of_record(hub, start("edge", hub.port("http")))


@pytest.mark.parametrize("way", ["its backup", "its store in PostgreSQL"])
def test_every_kind_of_record_survives_the_upgrade_of(way, make_site, release, postgres):
    def start(name, hub_port=None):
        site = make_site(full_samples.routes(name, 1), full_samples.PROTOCOLS, start=False)  # no hub is at that port
        use_release(site, release)
        start_on(site, f"format_1_full/{name}")
        run(site, release, "backup", "backup.db")
        site.stop()
        upgrade(site)
        place = "elsewhere" if way == "its backup" else f'"{postgres.url}", db_schema: {new_name()}'
        text = full_samples.routes(name, hub_port).replace("store: store", "store: {url: store}")
        site.rewrite(text.replace("url: store", f"url: {place}"))
        shutil.rmtree(site.folder / "store")
        run(site, search_path() if way == "its backup" else release, "restore", "backup.db")
        return site.start()

    hub = start("hub")
    check_every_kind_of_record(hub, start("edge", hub.port("http")))


def check_every_kind_of_record(hub, edge):
    for queue in ("out", "log"):
        amqp.publish(edge, queue, [b"0", b"7"], ids=["0", "7"])
    link_of(edge, "move", moved=8, duplicates=1, backlog=0)
    link_of(edge, "copy", moved=8, backlog=0)
    link_of(edge, "mesh", moved=7, backlog=0)
    link_of(edge, "astray", state="paused", in_parking=1)
    for queue, count in (("arrived", 8), ("heard", 7)):
        assert amqp.depth(hub, queue) == count
        assert bodies_of(amqp.take(hub, queue, count)) == numbered(count)
    assert full_samples.fetch(hub, 7) == list(enumerate(numbered(7, 1), 2))
    assert leftovers(edge) == {"former": 1}
    assert hub.http("GET", "/api/vhosts/made", auth=("made", "secret")).status == 200
    assert hub.http("GET", "/api/overview", auth=("made", "wrong")).status == 401
    for site in (hub, edge):
        check_the_clients_stream(site)
    check_the_hubs_own(hub)
    assert "ERROR" not in hub.log() + edge.log()


def check_the_clients_stream(site):
    with closing(Raw(site.port("stream"))) as client:
        client.open()
        assert (client.create("made", full_samples.MADE_WITH), client.create("made")) == (5, PRECONDITION)
        assert client.call(schema.QueryOffset, "reader", "made").offset == 1
        assert client.call(schema.QueryPublisherSequence, "producer", "made").sequence == 3
        client.declare("made", "producer")
        sent = {1: b"repeat", 2: b"once refused", 3: b"repeat", 4: b"new"}
        assert client.publish(sent) == dict.fromkeys(sent, OK)
        client.subscribe("made")
        assert client.take(4) == {0: full_samples.SECTIONS, 1: b"bare", 2: b"once refused", 3: b"new"}


def check_the_hubs_own(hub):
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
