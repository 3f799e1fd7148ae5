"""The site as a whole: the overview, and its one node."""

from functools import cache
from importlib.metadata import version
from typing import Final

from fastapi import Response

from adapters.http.errors import invalid, shown
from broker.model.settings import CLASSIC, ExchangeType
from gateway.admin.rabbitmq_api import listing, shapes
from gateway.admin.rabbitmq_api.calls import Call, Json, Table, not_found
from gateway.admin.site import Site
from gateway.routes.model import Listener, Protocol

# Clients choose by this number what they dare to ask.
FOLLOWED_VERSION: Final = "4.2.0"
NO_POLICIES: Final = (
    "policies, shovels and federation are written in the route file; `crossdock import` makes one from definitions"
)

table: Final = Table()


@cache
def versions() -> Json:
    return {"product_name": "crossdock", "product_version": version("crossdock"), "rabbitmq_version": FOLLOWED_VERSION}


@table.on("GET overview")
async def overview(call: Call) -> Response:
    site = call.site
    totals, node = call.scope.totals(), shapes.node_name(site)
    streams = sum(
        call.scope.has_queue(vhost.name, name) for vhost in site.broker.vhosts.values() for name in vhost.streams
    )
    listeners = [
        {
            "node": node,
            "protocol": protocol_name(each),
            "ip_address": each.host,
            "port": each.port,
            "tls": bool(each.tls),
        }
        for each in site.routes.listeners
    ]
    about = {
        "management_version": FOLLOWED_VERSION,
        "cluster_name": site.broker.site,
        "node": node,
        "rates_mode": "none",
        "default_queue_type": CLASSIC,
        "exchange_types": [{"name": kind.value, "enabled": True} for kind in ExchangeType],
        "listeners": listeners,
        "contexts": [],
        "message_stats": shapes.message_stats(totals.published, totals.delivered, totals.acknowledged),
        "queue_totals": {
            "messages": totals.ready + totals.unacknowledged,
            "messages_ready": totals.ready,
            "messages_unacknowledged": totals.unacknowledged,
        },
        "object_totals": {
            "connections": totals.connections,
            "consumers": totals.consumers,
            "exchanges": totals.exchanges,
            "queues": totals.queues + streams,
        },
    }
    return listing.one(call, versions() | about)


@table.on("GET cluster-name")
async def cluster_name(call: Call) -> Response:
    return listing.one(call, {"name": call.site.broker.site})


@table.on("GET nodes")
async def list_nodes(call: Call) -> Response:
    return listing.rendered(call, [_node(call.site)])


@table.on("GET nodes/{name}")
async def show_node(call: Call) -> Response:
    if call.path["name"] != shapes.node_name(call.site):
        raise not_found(f"node {shown(call.path['name'])}")
    return listing.one(call, _node(call.site))


@table.on("GET policies", "GET policies/{vhost}", "GET operator-policies", "GET operator-policies/{vhost}")
@table.on("GET parameters", "GET parameters/{component}", "GET parameters/{component}/{vhost}", "GET global-parameters")
async def list_policies(call: Call) -> Response:
    """There can be none, and tools that take stock of a broker ask."""
    call.vhost_names()
    return listing.rendered(call, [])


@table.on(
    "PUT policies/{vhost}/{name}", "PUT operator-policies/{vhost}/{name}", "PUT parameters/{component}/{vhost}/{name}"
)
async def refuse_policy(call: Call) -> Response:
    raise invalid(NO_POLICIES)


def _node(site: Site) -> Json:
    broker = site.broker
    return {
        "name": shapes.node_name(site),
        "running": True,
        "uptime": broker.clock.now() - broker.started_at,
        "mem_limit": broker.limits.memory,
        "disk_free_limit": broker.limits.disk_free,
        "mem_alarm": "memory" in broker.backpressure.shortage,
        "disk_free_alarm": bool(broker.backpressure.shortage) and "memory" not in broker.backpressure.shortage,
        "partitions": [],
    }


def protocol_name(listener: Listener) -> str:
    if listener.tls is None:
        return listener.protocol.value
    return "https" if listener.protocol is Protocol.HTTP else f"{listener.protocol.value}/ssl"
