"""A queue that a client declared first loses nothing of what the site then puts in it."""

import pytest

from tests.adapters.amqp.server.support import x_arguments
from tests.adapters.stomp.server.clients import Client
from tests.gateway.admin.rabbitmq_api.support import Api
from tests.gateway.links.pairs import link_of
from tests.gateway.reload.operating import edit, reload
from tests.support.amqp import bodies_of, depth, numbered, publish, take
from tests.support.wait import wait_until

TRAPS = {
    "length": {"durable": True, "arguments": x_arguments(max_length=0)},
    "bytes": {"durable": True, "arguments": x_arguments(max_length_bytes=0, overflow="reject-publish")},
    "ttl": {"durable": True, "arguments": x_arguments(message_ttl=0)},
    "expires": {"durable": True, "arguments": x_arguments(expires=600_000)},
    "returns": {"durable": True, "arguments": x_arguments(queue_type="quorum", delivery_limit=0)},
    "transient": {},
    "exclusive": {"exclusive": True},
    "auto-delete": {"durable": True, "auto_delete": True},
}


def test_a_link_parks_safely_whatever_its_parking_queue_was_declared_with(make_site, open_channel):
    shovels = (f"  {name}: {{from: {{queue: {name}}}, to: {{exchange: amq.direct}}}}\n" for name in TRAPS)
    site = make_site("shovels:\n" + "".join(shovels))
    channel = open_channel(site)
    for name, trap in TRAPS.items():
        channel.queue_declare(f"{name}.parked", **trap)
        publish(site, name, numbered(3))
        link_of(site, name, parked=3)
        channel.queue_declare(f"{name}.parked", **trap)
        channel.listen(f"{name}.parked")
    channel.sync()
    channel.connection.close()
    site.restart(hard=True)
    assert {name: depth(site, f"{name}.parked") for name in TRAPS} == dict.fromkeys(TRAPS, 3)
    assert Api(site).get("queues/%2F/length.parked")["arguments"]["x-max-length"] == 0


def test_dedup_parks_safely_whichever_protocol_declared_the_queue(make_site):
    site = make_site(
        "exchanges: {x: {type: fanout, dedup: on}}\nqueues: {q: {dedup: on}, all: {bind: [{exchange: x}]}}",
        ["amqp", "stomp", "http"],
    )
    Api(site).ok("PUT", "queues/%2F/q.parked", {"arguments": x_arguments(max_length=0)})
    stomp = Client(site.port("stomp"))
    stomp.send("/queue/x.parked", headers={"x-message-ttl": "0"})
    stomp.disconnect()
    publish(site, "q", [b"first", b"conflict"], ids=["1", "1"])
    publish(site, "", [b"first", b"conflict"], "x", ids=["1", "1"])
    site.restart(hard=True)
    assert [depth(site, name) for name in ("q.parked", "x.parked")] == [1, 1]


def test_a_clients_own_queue_of_such_a_name_keeps_its_settings(own):
    own.queue_declare("retries.parked", durable=True, arguments=x_arguments(max_length=1))
    own.publish("retries.parked", b"old", b"new")
    assert own.drain("retries.parked") == [b"new"]


@pytest.mark.parametrize("name", ["up.parked", "up.parked.replay", "up.parked.replay-in"])
def test_no_stream_can_take_the_name(own, name):
    with own.refused(403, "for parked messages") as channel:
        channel.queue_declare(name, durable=True, arguments=x_arguments(queue_type="stream"))


@pytest.mark.parametrize("trap", ["transient", "auto-delete", "exclusive"])
def test_a_links_destination_keeps_what_the_link_has_let_go_of(make_site, open_channel, trap):
    site = make_site("queues: {out: {}}\nshovels: {}")
    channel = open_channel(site)
    channel.queue_declare("in", **TRAPS[trap])
    edit(site, "shovels: {}", "shovels: {up: {from: {queue: out}, to: {queue: in}, retry: {max: 200ms}}}")
    reload(site)
    publish(site, "out", numbered(3))
    if trap == "exclusive":
        wait_until(lambda: "exclusive" in site.links()["up"]["error"])
    else:
        link_of(site, "up", moved=3)
        channel.queue_declare("in", **TRAPS[trap])
        channel.listen("in")
    channel.connection.close()
    link_of(site, "up", moved=3)
    site.restart(hard=True)
    assert depth(site, "in") == 3


@pytest.mark.parametrize("trap", ["length", "transient", "exclusive", "auto-delete"])
def test_a_buffer_has_only_the_bounds_of_its_link(make_site, open_channel, trap):
    hub = make_site("site: hub")
    channel = open_channel(hub)
    channel.queue_declare("crossdock.edge.down", **TRAPS[trap])
    channel.listen("crossdock.edge.down", auto_ack=True)
    edge = make_site(f"""
        site: edge
        remotes: {{hub: "crossdock://127.0.0.1:{hub.port("http")}"}}
        shovels: {{down: {{from: {{remote: hub, key: "#"}}, to: {{queue: in}}}}}}
    """)
    link_of(edge, "down", state="running")
    edge.stop()
    publish(hub, "key", numbered(3), "amq.topic")
    hub.restart(hard=True)
    edge.start()
    assert bodies_of(take(edge, "in", 3)) == numbered(3)
