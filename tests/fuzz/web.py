"""Targets that are connections to the HTTP listener. Its routes take long to build, so a site serves many inputs."""

import asyncio
import itertools
import json
import re
from functools import partial
from pathlib import Path
from random import Random

from uvicorn.server import ServerState

from adapters.http.server.limits import RequestLimits
from adapters.http.server.server import HttpConnection, HttpServer
from gateway.admin.site import Site
from gateway.auth.dashboard_sessions import DashboardSessions
from gateway.node.http_app import make_app
from gateway.observe.health.monitor import Health
from gateway.observe.history import Sampler
from gateway.reload.declare import Leftovers
from gateway.routes.model import AppliedRoutes, Protocol, RouteFileStatus
from tests.fuzz import rig, talks
from tests.fuzz.engine import Target
from tests.fuzz.shapes import as_json, counted, document, encode, number, sized
from tests.support.build import PROJECT

_INPUTS_PER_SITE = 1000
_LOGIN = b"Host: localhost\r\nAuthorization: Basic dTpw\r\n"


def request(line, body=b"", **headers):
    verb, path = line.split(" ")
    form = verb.encode() + b" %(head)b" + _LOGIN + b"Content-Length: %(b)d\r\n\r\n%(body)b"
    lines = [document("lines", {name.replace("_", "-"): value for name, value in headers.items()})] if headers else []
    head = counted(b"%(head)b HTTP/1.1\r\n%(body)b", re.split(r"(?=[?&])", path), lines or b"")
    return counted(form, head, as_json(body) if isinstance(body, dict) else body)


def websocket_opening(name):
    key = {"Sec_WebSocket_Key": "a" * 22 + "==", "Sec_WebSocket_Version": 13, "Sec_WebSocket_Protocol": name}
    return request("GET /ws", Upgrade="websocket", Connection="Upgrade", **key)


def _over_websocket(name, talk):
    pieces = [data[at : at + 100] for data in map(encode, talk) for at in range(0, len(data), 100)]
    frames = [[number(1, 0x82), number(1, 0x80 | len(piece)), b"\0\0\0\0", piece] for piece in pieces]
    return [websocket_opening(name), *frames, [b"\x89\x80", sized(4)], b"\x88\x80\0\0\0\0"]


_HEADERS = {
    "Idempotency_Key": "i",
    "Content_Type": "a/b",
    "Correlation_Id": "base64:YQ==",
    "Reply_To": "/v1/topics/a/b",
    "Expiration": 900,
    "X_Header_A": "b",
    "Origin": "http://localhost",
    "Content_Encoding": "identity",
}
_LINE = as_json(body="hi", id="i", headers={"a": "b"}, priority=1, expiration=900, correlation_id="c", reply_to="q")
_CLIENTS = [
    [request("POST /v1/topics/s/a?retain=true&priority=1", "hi", **_HEADERS), request("GET /v1/topics/s/%23")],
    [request("POST /v1/exchanges/amq.topic?key=s.a&batch=messages", [_LINE, "\n", as_json(body_base64="YQ==")])],
    [request("POST /v1/streams/s", [as_json(a=1), "\n", as_json([2])], Content_Type="application/x-ndjson")],
    [request("POST /v1/queues/q", "hi"), request("POST /v1/queues/q/pull", {"max": 9, "wait": 0, "lease": 1})],
    [request("POST /v1/queues/q/pull?max=2&wait=0.1&lease=1"), request("POST /v1/queues/q/ack", {"lease": "a"})],
    [request("POST /v1/queues/q/nack", {"receipts": ["a.1"], "requeue": False})],
    [request("POST /v1/queues/q/extend", {"lease": "a", "seconds": 3})],
    [request("GET /v1/streams/s/messages?start=1h&end=2099-01-01T00:00:00Z&max=5")],
    [request("GET /v1/streams/s/messages?after=a-1"), request("GET /v1/streams/s?start=1", Last_Event_Id="a-1")],
    [[b"POST /v1/topics/a HTTP/1.1\r\n", _LOGIN, b"Transfer-Encoding: chunked\r\n\r\n"], b"2\r\nhi\r\n0\r\n\r\n"],
    _over_websocket("mqtt", talks.mqtt_talk(5)[:3]),
    _over_websocket("v12.stomp", talks.TALKS["stomp"][1][0][:3]),
]
_PROPERTIES = {"delivery_mode": 2, "headers": {"a": [1, {"b": 0.5}]}, "expiration": "9", "timestamp": 5, "priority": 1}
_PUBLISH = {"routing_key": "s.a", "payload": "aGk=", "payload_encoding": "base64", "properties": _PROPERTIES}
_DEFINITIONS = json.loads((PROJECT / "tests/gateway/cli/importing/samples/definitions.json").read_text())
_HASH = "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR"
_MANAGEMENT = [
    [
        request("PUT /api/queues/%2F/n", {"durable": True, "auto_delete": False, "arguments": talks.QUEUE_ARGUMENTS}),
        request("GET /api/queues/%2F/n"),
        request("DELETE /api/queues/%2F/n?if-empty=false"),
    ],
    [
        request("PUT /api/queues/%2F/t", {"durable": True, "arguments": talks.STREAM_ARGUMENTS}),
        request("DELETE /api/queues/%2F/t"),
    ],
    [
        request("PUT /api/exchanges/%2F/e", {"type": "headers", "arguments": {"alternate-exchange": "once"}}),
        request("POST /api/bindings/%2F/e/e/q/q", {"routing_key": "k", "arguments": {"x-match": "any", "a": 1}}),
        request("GET /api/definitions"),
        request("GET /api/bindings/%2F/e/e/q/q/k"),
        request("DELETE /api/exchanges/%2F/e"),
    ],
    [
        request("POST /api/exchanges/%2F/amq.topic/publish", _PUBLISH),
        request(
            "POST /api/queues/%2F/q/get",
            {"count": 5, "ackmode": "ack_requeue_false", "encoding": "auto", "truncate": 9},
        ),
    ],
    [
        request(
            "PUT /api/users/w",
            {"password_hash": _HASH, "tags": "monitoring", "hashing_algorithm": "rabbit_password_hashing_sha256"},
        ),
        request("PUT /api/vhosts/v", {"description": "d", "tags": ["a"], "default_queue_type": "classic"}),
        request("PUT /api/permissions/v/w", {"configure": "^a.*", "write": ".*", "read": ""}),
        request("PUT /api/topic-permissions/v/w", {"exchange": "amq.topic", "write": "^{username}", "read": ".*"}),
        request("POST /api/users/bulk-delete", {"users": ["w"]}),
        request("DELETE /api/vhosts/v"),
    ],
    [request("GET /api/queues?page=1&page_size=5&name=q.*&use_regex=true&sort=message_stats.ack&columns=name,a.b")],
    [
        request("GET /api/health/checks/certificate-expiration/1/days"),
        request("GET /api/health/checks/port-listener/1"),
    ],
    *(
        [request("POST /api/definitions", {name: part})]
        for name, part in _DEFINITIONS.items()
        if isinstance(part, list)
    ),
]
_CHANGE = {"body": "b", "key": "k", "headers": {"a": 1, "b": None}}
_OPERATOR = [
    [request("POST /v1/queues/dead", "hi"), request("GET /v1/parked/messages?queue=dead&limit=5&older_than=0&key=a")],
    [request("POST /v1/parked/replay", {"queue": "dead", "serials": [1], "to_queue": "q", "change": _CHANGE})],
    [request("POST /v1/parked/drop", {"queue": "dead", "older_than": 1, "key": "a", "up_to": 5})],
    [request("GET /v1/parked/messages/1?queue=dead&vhost=/"), request("GET /dashboard/peek?queue=q&vhost=/")],
    [request("GET /v1/trace/base64:YQ==?timeout=1"), request("POST /v1/links/a/pause?vhost=/")],
    [
        request(
            "POST /dashboard/session",
            {"user": "u", "password": "p"},
            Origin="http://localhost",
            Cookie="a=b",
            X_Crossdock_Session=1,
        )
    ],
]


class _Web:
    def __init__(self):
        self._loop = None
        self._inputs = itertools.count()

    def visit(self, steps):
        """Returns the answers."""
        count = next(self._inputs)
        if self._loop is None or not count % _INPUTS_PER_SITE or self._site.broker.failure.done():
            if self._loop is not None:
                self._loop.unwind()
            self._loop = rig.Loop()
            self._loop.run_until_complete(self._start())
        answers = self._loop.run_until_complete(self._visit(steps, f"127.0.{count >> 8 & 255}.{count & 255}"))
        self._loop.raise_lost_errors()
        rig.check(self._site)
        assert b"HTTP/1.1 500 " not in answers, "an internal error"
        return answers

    async def _start(self):
        site = self._site = await rig.start()
        listener = next(each for each in site.routes.listeners if each.protocol is Protocol.HTTP)
        accepts = {protocol: server.accept for protocol, server in site.servers.items()}
        self._config = HttpServer(
            make_app(for_admin(site), listener, accepts, RequestLimits(site.connections))
        )._server.config

    async def _visit(self, steps, host):
        """Each input has an address of its own, as wrong passwords slow an address down."""
        transport = rig.Transport(HttpConnection(self._config, ServerState(), {}, self._loop), host=host).open()
        await rig.feed(transport, steps, Random(b"".join(steps)))
        await asyncio.sleep(0.2)
        transport.close()
        await asyncio.sleep(0.01)
        return bytes(transport.written)


_SEEDS = {"http": _CLIENTS, "management": _MANAGEMENT, "operator": _OPERATOR}
TARGETS = {name: Target(partial(_Web.visit, _Web()), seeds) for name, seeds in _SEEDS.items()}


def for_admin(site):
    """It has no reloader, since a reload would open real ports."""
    broker, links, authenticator = site.broker, site.links, site.authenticator
    applied, leftovers = (
        AppliedRoutes(site.routes, RouteFileStatus(Path("routes.yaml"), 0)),
        Leftovers(broker, links.plan),
    )
    health = Health(broker, site.store, site.connections, links, applied, leftovers)
    sessions, sampler = DashboardSessions(broker, authenticator.review), Sampler(broker, links, applied)
    return Site(
        applied,
        broker,
        authenticator,
        sessions,
        links,
        None,
        leftovers,
        health,
        sampler,
        RequestLimits(site.connections),
    )
