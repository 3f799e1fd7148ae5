"""What monitoring tools ask about: the overview, the one node, the health checks, connections and consumers."""

from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.metadata import version
from operator import attrgetter
from typing import Final

from fastapi import Response

from adapters.http.errors import invalid, json_response, shown
from broker.inspect import views
from broker.inspect.views import ConnectionView
from broker.model.settings import CLASSIC, ExchangeType
from gateway.admin.rabbitmq_api import shapes
from gateway.admin.rabbitmq_api.calls import Call, Endpoints, Json, not_found
from gateway.admin.site import Site
from gateway.listeners.sockets import certificate_expiry
from gateway.routes.model import Listener, Protocol, Serve

# Clients choose by this number what they dare to ask.
FOLLOWED_VERSION: Final = "4.2.0"
NO_POLICIES: Final = (
    "policies, shovels and federation are written in the route file; `crossdock import` makes one from definitions"
)

endpoints: Final = Endpoints()
_LONGEST_REASON: Final = 100
_DAYS: Final = {"days": 1, "weeks": 7, "months": 31, "years": 366}
_SYNONYMS: Final = {
    "amqp091": "amqp",
    "amqp0-9-1": "amqp",
    "amqps": "amqp/ssl",
    "mqtts": "mqtt/ssl",
    "stomps": "stomp/ssl",
}


@cache
def versions() -> Json:
    return {"product_name": "crossdock", "product_version": version("crossdock"), "rabbitmq_version": FOLLOWED_VERSION}


@endpoints.on("GET overview")
async def overview(call: Call) -> Response:
    site = call.site
    totals, node = await call.scope.totals(), shapes.node_name(site)
    streams = sum(call.scope.has_queue(view.vhost, view.name) for view in views.streams_as_queues(site.broker))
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
        "message_stats": shapes.message_stats(totals),
        "queue_totals": shapes.message_counts(totals),
        "object_totals": {
            "connections": totals.connections,
            "consumers": totals.consumers,
            "exchanges": totals.exchanges,
            "queues": totals.queues + streams,
        },
    }
    return call.one(versions() | about)


@endpoints.on("GET cluster-name")
async def cluster_name(call: Call) -> Response:
    return call.one({"name": call.site.broker.site})


@endpoints.on("GET nodes")
async def list_nodes(call: Call) -> Response:
    return await call.rendered([_node(call.site)])


@endpoints.on("GET nodes/{name}")
async def show_node(call: Call) -> Response:
    if call.path["name"] != shapes.node_name(call.site):
        raise not_found(f"node {shown(call.path['name'])}")
    return call.one(_node(call.site))


@endpoints.on("GET policies", "GET policies/{vhost}", "GET operator-policies", "GET operator-policies/{vhost}")
@endpoints.on(
    "GET parameters", "GET parameters/{component}", "GET parameters/{component}/{vhost}", "GET global-parameters"
)
async def list_policies(call: Call) -> Response:
    """There can be none, and tools that take stock of a broker ask."""
    call.vhost_names()
    return await call.rendered([])


@endpoints.on(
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


@endpoints.on("GET health/checks/alarms", "GET health/checks/local-alarms", "GET aliveness-test/{vhost}")
async def check_alarms(call: Call) -> Response:
    call.vhost_names()
    blocked = call.site.broker.backpressure.shortage
    return _verdict(_failure(call.site) or (blocked and f"publishers are blocked: {blocked}"))


@endpoints.on("GET health/checks/virtual-hosts", "GET health/checks/is-in-service")
async def check_service(call: Call) -> Response:
    return _verdict(_failure(call.site))


@endpoints.on("GET health/checks/ready-to-serve-clients", "GET health/checks/below-node-connection-limit")
async def check_room(call: Call) -> Response:
    most = call.site.broker.limits.connections
    is_full = most is not None and views.connection_count(call.site.broker) >= most
    return _verdict(_failure(call.site) or (f"the site has reached its limit of {most} connections" if is_full else ""))


@endpoints.on("GET health/checks/port-listener/{port}")
async def check_port(call: Call) -> Response:
    ports, text = [each.port for each in call.site.routes.listeners], call.path["port"]
    port = _whole(text, "the port")
    if port in ports:
        return _verdict("", port=port)
    return _verdict("No active listener", missing=port, ports=ports)


@endpoints.on("GET health/checks/protocol-listener/{protocols}")
async def check_protocols(call: Call) -> Response:
    listeners = call.site.routes.listeners
    served = {protocol_name(each) for each in listeners}
    for each in listeners:
        if Serve.CLIENTS in each.serve:
            served |= {f"{protocol_name(each)}/web-mqtt", f"{protocol_name(each)}/web-stomp"}
    wanted = [_SYNONYMS.get(name, name) for name in call.path["protocols"].lower().split(",")]
    if missing := [name for name in wanted if name not in served and f"http/{name}" not in served]:
        return _verdict("No active listener", missing=missing, protocols=sorted(served))
    return _verdict("", protocols=sorted(served))


@endpoints.on("GET health/checks/certificate-expiration/{within}/{unit}")
async def check_certificates(call: Call) -> Response:
    if call.path["unit"] not in _DAYS:
        raise invalid(f"the unit must be one of {', '.join(_DAYS)}")
    soon = timedelta(days=_whole(call.path["within"], "the time") * _DAYS[call.path["unit"]])
    expiring: list[Json] = []
    for each in call.site.routes.listeners:
        if each.tls is None:
            continue
        if (until := certificate_expiry(each)) is None:
            return _verdict(f"the certificate of the listener on {each.address} cannot be read")
        if until - datetime.now(UTC) < soon:
            expiring.append(
                {"protocol": protocol_name(each), "port": each.port, "certfile_expires_on": [until.isoformat()]}
            )
    return _verdict("Certificates expiring", expired=expiring) if expiring else _verdict("")


def _whole(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 5):
        raise invalid(f"{what} must be a whole number of at most five digits, not {shown(text)}")
    return int(text)


def _failure(site: Site) -> str:
    return "the store has failed, and the site is stopping" if site.broker.failure.done() else ""


def _verdict(problem: str, **details: object) -> Response:
    if problem:
        return json_response({"status": "failed", "reason": problem, **details}, 503)
    return json_response({"status": "ok", **details})


@endpoints.on("GET connections", "GET vhosts/{vhost}/connections", "GET connections/username/{user}")
async def list_connections(call: Call) -> Response:
    return await call.many(
        sorted(_connections(call), key=attrgetter("vhost", "name")),
        lambda view: shapes.connection(call.site, view),
        attrgetter("name", "client", "user"),
        {"name": attrgetter("name"), "user": attrgetter("user"), "connected_at": attrgetter("since_ms")},
    )


@endpoints.on("GET connections/{name}")
async def show_connection(call: Call) -> Response:
    for view in _connections(call):
        if view.name == call.path["name"]:
            return call.one(shapes.connection(call.site, view))
    raise not_found(f"connection {shown(call.path['name'])}")


@endpoints.on("DELETE connections/{name}")
async def close_connection(call: Call) -> Response:
    is_seen = any(view.name == call.path["name"] for view in _connections(call))
    if not is_seen or not views.close_connection(call.site.broker, call.path["name"], _reason(call)):
        raise not_found(f"connection {shown(call.path['name'])}")
    return Response(status_code=204)


@endpoints.on("DELETE connections/username/{user}")
async def close_connections_of_user(call: Call) -> Response:
    for session in list(call.site.broker.sessions):
        is_named = session.identity.user == call.path["user"] and call.sees(call.path["user"], session.vhost_name)
        if session.login.peer is not None and is_named and not session.is_closed:
            session.login.dismiss(_reason(call))
    return Response(status_code=204)


@endpoints.on("GET consumers", "GET consumers/{vhost}")
async def list_consumers(call: Call) -> Response:
    vhost = call.vhost if "vhost" in call.path else None
    listed = [*views.consumers(call.site.broker, vhost), *views.stream_readers(call.site.broker, vhost)]
    listed = [view for view in listed if call.scope.has_queue(view.vhost, view.queue)]
    listed.sort(key=attrgetter("vhost", "queue", "tag"))
    return await call.many(listed, shapes.consumer, attrgetter("queue", "tag"))


def _connections(call: Call) -> list[ConnectionView]:
    listed = views.connections(call.site.broker, call.vhost if "vhost" in call.path else None)
    return [view for view in listed if call.path.get("user") in (None, view.user) and call.sees(view.user, view.vhost)]


def _reason(call: Call) -> str:
    given = call.request.headers.get("x-reason", "").encode("latin-1").decode(errors="replace")
    printable = "".join(letter for letter in given[:_LONGEST_REASON] if letter.isprintable())
    return f"closed by an operator: {printable}" if printable else "closed by an operator"
