"""The health checks."""

from datetime import UTC, datetime, timedelta
from typing import Final

from fastapi import Response

from adapters.http.errors import invalid, json_response, shown
from broker.inspect import views
from gateway.admin.rabbitmq_api.calls import Call, Json, Table
from gateway.admin.rabbitmq_api.node import protocol_name
from gateway.admin.site import Site
from gateway.listeners.sockets import certificate_expiry
from gateway.routes.model import Serve

table: Final = Table()
_DAYS: Final = {"days": 1, "weeks": 7, "months": 31, "years": 366}
_SYNONYMS: Final = {
    "amqp091": "amqp",
    "amqp0-9-1": "amqp",
    "amqps": "amqp/ssl",
    "mqtts": "mqtt/ssl",
    "stomps": "stomp/ssl",
}


@table.on("GET health/checks/alarms", "GET health/checks/local-alarms", "GET aliveness-test/{vhost}")
async def check_alarms(call: Call) -> Response:
    call.vhost_names()
    blocked = call.site.broker.backpressure.shortage
    return _verdict(_failure(call.site) or (blocked and f"publishers are blocked: {blocked}"))


@table.on("GET health/checks/virtual-hosts", "GET health/checks/is-in-service")
async def check_service(call: Call) -> Response:
    return _verdict(_failure(call.site))


@table.on("GET health/checks/ready-to-serve-clients", "GET health/checks/below-node-connection-limit")
async def check_room(call: Call) -> Response:
    most = call.site.broker.limits.connections
    is_full = most is not None and views.totals(call.site.broker).connections >= most
    return _verdict(_failure(call.site) or (f"the site has reached its limit of {most} connections" if is_full else ""))


@table.on("GET health/checks/port-listener/{port}")
async def check_port(call: Call) -> Response:
    ports, text = [each.port for each in call.site.routes.listeners], call.path["port"]
    port = _whole(text, "the port")
    if port in ports:
        return _verdict("", port=port)
    return _verdict("No active listener", missing=port, ports=ports)


@table.on("GET health/checks/protocol-listener/{protocols}")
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


@table.on("GET health/checks/certificate-expiration/{within}/{unit}")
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
