"""Whoever is told that a queue is a quorum queue gets one that keeps transient messages."""

import json

import pytest

from tests.adapters.amqp.server.support import x_arguments
from tests.adapters.stomp.server.clients import Client
from tests.gateway.admin.rabbitmq_api.support import Api
from tests.gateway.cli.commands import crossdock
from tests.gateway.reload.operating import command, edit, reload
from tests.support.amqp import depth, numbered

QUORUM = {"x-queue-type": "quorum"}
DEFINITIONS = {
    "vhosts": [{"name": "/", "metadata": {"default_queue_type": "quorum"}}],
    "queues": [
        {"name": "by-argument", "vhost": "/", "durable": True, "arguments": QUORUM},
        {"name": "by-type", "vhost": "/", "durable": True, "type": "quorum"},
        {"name": "by-default", "vhost": "/", "durable": True},
        {"name": "classic", "vhost": "/", "durable": True, "arguments": {"x-queue-type": "classic"}},
    ],
}


def kept_across_a_crash(site, open_channel, queues):
    """Of 100 confirmed messages without a delivery mode."""
    channel = open_channel(site, confirms=False)
    channel.tx_select()
    for queue in queues:
        channel.publish(queue, *numbered(100))
    channel.tx_commit()
    site.restart(hard=True)
    return {queue: depth(site, queue) for queue in queues}


@pytest.mark.parametrize("way", ["command", "api"])
def test_an_imported_quorum_queue_keeps_transient_messages(make_site, open_channel, tmp_path, way):
    if way == "command":
        (file := tmp_path / "definitions.json").write_text(json.dumps(DEFINITIONS))
        routes = crossdock("import", file, "--json").json()["routes"]
        site = make_site(routes[routes.index("\nqueues:") :])
    else:
        site = make_site()
        Api(site).ok("POST", "definitions", DEFINITIONS)
    open_channel(site).queue_declare("by-argument", durable=True, arguments=QUORUM)
    kept = kept_across_a_crash(site, open_channel, [queue["name"] for queue in DEFINITIONS["queues"]])
    assert kept == {"by-argument": 100, "by-type": 100, "by-default": 100, "classic": 0}


def test_a_classic_queue_of_the_file_keeps_them_once_a_client_declares_it_as_quorum(make_site, open_channel):
    site = make_site("queues: {amqp: {}, stomp: {}, api: {}, other: {}}", ["amqp", "stomp", "http"])
    open_channel(site).queue_declare("amqp", durable=True, arguments=QUORUM)
    Api(site).ok("PUT", "queues/%2F/api", {"durable": True, "arguments": QUORUM})
    stomp = Client(site.port("stomp"))
    stomp.subscribe("/queue/stomp", headers=QUORUM)
    stomp.disconnect()
    site.restart(hard=True)
    edit(site, "amqp: {}", "amqp: {max_length: 1000}")
    reload(site)
    open_channel(site).queue_declare("amqp", durable=True)
    kept = kept_across_a_crash(site, open_channel, ["amqp", "stomp", "api", "other"])
    assert kept == {"amqp": 100, "stomp": 100, "api": 100, "other": 0}


def test_a_reload_changes_the_type(make_site, open_channel):
    site = make_site("queues: {rises: {}, falls: {type: quorum}}")
    edit(site, "{rises: {}, falls: {type: quorum}}", "{rises: {type: quorum}, falls: {}}")
    plan = command(site, "plan", site.file).stdout
    assert "type: classic -> quorum" in plan
    assert "type: quorum -> classic" in plan
    assert reload(site) == {("change", "queue", "rises"), ("change", "queue", "falls")}
    assert [Api(site).get(f"queues/%2F/{name}")["type"] for name in ("rises", "falls")] == ["quorum", "classic"]
    assert kept_across_a_crash(site, open_channel, ["rises", "falls"]) == {"rises": 100, "falls": 0}


def test_a_quorum_queue_of_the_file_has_a_delivery_limit_only_if_the_file_gives_one(make_site, open_channel):
    channel = open_channel(make_site("queues: {jobs: {type: quorum}}"))
    channel.queue_declare("jobs", durable=True, arguments=x_arguments(queue_type="quorum", delivery_limit=-1))
    channel.publish("jobs", b"job")
    for _ in range(25):
        channel.basic_nack(channel.take("jobs", auto_ack=False).tag)
    assert channel.drain("jobs") == [b"job"]


def test_explain_says_that_a_queue_is_a_quorum_queue(tmp_path):
    (file := tmp_path / "routes.yaml").write_text("queues: {jobs: {type: quorum, bind: [{key: job}]}}")
    assert "stores transient messages too" in crossdock("explain", file, "--key", "job").out
