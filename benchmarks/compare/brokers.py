"""The brokers of one run. Each starts when it is first needed, and serves all later rows."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare.rows import LEAF_DOMAIN, LEAF_NODE, LINK_WINDOW, ROUND_TRIPS, Row
from benchmarks.usage import resident_mib
from tests.support import amqp
from tests.support.line import Line
from tests.support.peers import Mosquitto, NatsServer, Peer, RabbitMQ
from tests.support.ports import free_port, release_port
from tests.support.site import Site
from tests.support.wait import wait_until

OURS = "crossdock"
PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http", "stream")
_SETTLING_SECONDS = 2

_FAR = """
site: far
exchanges: {federated: topic}
queues:
  federation.in: {bind: {exchange: federated, key: load}}
  probe: {bind: {exchange: federated, key: probe}}
"""
_NEAR = """
site: near
exchanges: {{federated: topic, many: fanout}}
queues:
  many.out: {{bind: {{exchange: many}}}}
remotes:
  many: crossdock://127.0.0.1:{many}
  shovel: crossdock://127.0.0.1:{shovel}
  distant: crossdock://127.0.0.1:{distant}
  federation: crossdock://127.0.0.1:{federation}
shovels:
  many: {{from: {{queue: many.out}}, to: {{remote: many, exchange: ""}}, window: {window}}}
  shovel: {{from: {{queue: shovel.out}}, to: {{remote: shovel, queue: shovel.in}}, window: {window}}}
  distant: {{from: {{queue: distant.out}}, to: {{remote: distant, queue: distant.in}}, window: {window}}}
federation:
  federation: {{remote: federation, exchange: federated, direction: push, window: {window}}}
"""


class _RabbitMQ(RabbitMQ):
    """With STOMP over a WebSocket, and HTTP connections that last through a row."""

    PROTOCOLS = (*RabbitMQ.PROTOCOLS, "web_stomp")
    _PLUGINS = (*RabbitMQ._PLUGINS, "web_stomp")

    def _settings(self) -> list[str]:
        return [
            *super()._settings(),
            "web_stomp.tcp.ip = 127.0.0.1",
            f"web_stomp.tcp.port = {self.port('web_stomp')}",
            "management.tcp.max_keepalive = 100000000",
            "management.tcp.request_timeout = 600000",
        ]


class Stage(NamedTuple):
    """Where a row's messages go in and come out, and the line between the two."""

    near: Site | Peer
    far: Site | Peer
    line: Line | None = None

    @property
    def pids(self) -> list[int]:
        return list(dict.fromkeys([self.near.pid, self.far.pid]))


class Brokers:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.starts: dict[str, list[dict[str, float]]] = {}
        self.versions: dict[str, str] = {}
        self._folder, self._keep = folder, cleanup.enter_context
        self._on_exit = cleanup.callback
        self._leaf_port = 0
        self._running: dict[tuple[str, str], Site | Peer] = {}
        self._lines: dict[tuple[str, str], Line] = {}
        self._linked: set[tuple[str, str]] = set()

    def stage(self, product: str, row: Row) -> Stage:
        far = self.get(product)
        if not row.link:
            return Stage(far, far)
        near = self.get(product, "near")
        if (product, row.link) not in self._linked:
            if product == OURS:
                wait_until(lambda: near.links()[row.link]["state"] == "running", what="the link", show=near.log)
            elif product == LEAF_NODE:
                wait_until(lambda: all("JetStream using domains" in one.log() for one in (near, far)), show=near.log)
            elif row.link == "federation":
                _federate(near, far, self._line(product, row.link, near.port()))
            else:
                _shovel(near, row.link, self._line(product, row.link, far.port()))
            if row.link == "federation":
                wait_until(lambda: _probe_crosses(near, far), 60, "the bindings to reach the sender")
            self._linked.add((product, row.link))
        return Stage(near, far, self._lines[product, row.link])

    def get(self, product: str, place: str = "far") -> Site | Peer:
        if (product, place) not in self._running:
            broker = self._make(product, place)
            began = time.perf_counter()
            self._running[product, place] = self._keep(broker)
            ready = time.perf_counter() - began
            if product in (OURS, "RabbitMQ"):
                time.sleep(_SETTLING_SECONDS)
                self.starts.setdefault(product, []).append({"ready_s": ready, "idle_mib": resident_mib(broker.pid)})
            if product != OURS:
                self.versions[product] = version_of(broker)
        return self._running[product, place]

    def _make(self, product: str, place: str) -> Site | Peer:
        folder = self._folder / f"{product}-{place}".replace(" ", "-")
        if product == "Mosquitto":
            return Mosquitto(folder, "max_inflight_messages 1024\nset_tcp_nodelay false", "newest")
        if product == LEAF_NODE:
            return NatsServer(folder, self._leaf_settings(place, folder), "newest")
        if product != OURS:
            return (_RabbitMQ if product == "RabbitMQ" else NatsServer)(folder, age="newest")
        if place == "far":
            return Site(folder, _FAR, PROTOCOLS)
        ports = {link: self._line(OURS, link, self.get(OURS).port("http")).port for link in ROUND_TRIPS}
        return Site(folder, _NEAR.format(window=LINK_WINDOW, **ports), PROTOCOLS)

    def _leaf_settings(self, place: str, folder: Path) -> str:
        """The far server is the hub, and starts first. This `jetstream` block replaces the usual one."""
        domain = "hub" if place == "far" else LEAF_DOMAIN
        jetstream = f'jetstream {{store_dir: "{folder}", domain: {domain}}}\n'
        if place == "far":
            self._leaf_port = free_port()
            self._on_exit(release_port, self._leaf_port)
            return jetstream + f'leafnodes {{listen: "127.0.0.1:{self._leaf_port}"}}'
        url = f"nats-leaf://127.0.0.1:{self._line(LEAF_NODE, 'shovel', self._leaf_port).port}"
        return jetstream + f'leafnodes {{remotes: [{{url: "{url}"}}]}}'

    def _line(self, product: str, link: str, target: int) -> Line:
        self._lines[product, link] = self._keep(Line(target, delay=ROUND_TRIPS[link] / 2))
        return self._lines[product, link]


def version_of(peer: Peer) -> str:
    if isinstance(peer, RabbitMQ):
        return peer.api("GET", "/api/overview").json()["rabbitmq_version"]
    return peer.log().lower().partition("version")[2].lstrip(": ").split()[0]


def _put(rabbit: RabbitMQ, path: str, body: dict) -> None:
    response = rabbit.api("PUT", f"/api/{path}", body)
    assert response.status < 300, f"RabbitMQ refused {path}: {response.body!r}"


def _shovel(near: RabbitMQ, name: str, line: Line) -> None:
    shovel = {
        "src-uri": "amqp://",
        "src-queue": f"{name}.out",
        "src-prefetch-count": LINK_WINDOW,
        "dest-uri": f"amqp://admin:admin@127.0.0.1:{line.port}",
        "ack-mode": "on-confirm",
    }
    if name == "many":
        shovel["dest-exchange"] = ""
        with amqp.channel(near) as channel:
            channel.exchange_declare(name, "fanout", durable=True)
            channel.queue_declare("many.out", durable=True)
            channel.queue_bind("many.out", name)
    else:
        shovel["dest-queue"] = f"{name}.in"
    _put(near, f"parameters/shovel/%2F/{name}", {"value": shovel})
    wait_until(
        lambda: (name, "running") in [(one["name"], one["state"]) for one in near.api("GET", "/api/shovels").json()], 60
    )


def _federate(near: RabbitMQ, far: RabbitMQ, line: Line) -> None:
    for rabbit in (near, far):
        _put(rabbit, "exchanges/%2F/federated", {"type": "topic", "durable": True})
    with amqp.channel(far) as channel:
        for queue, key in (("federation.in", "load"), ("probe", "probe")):
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, "federated", key)
    uri = f"amqp://admin:admin@127.0.0.1:{line.port}"
    upstream = {"uri": uri, "prefetch-count": LINK_WINDOW, "ack-mode": "on-confirm"}
    _put(far, "parameters/federation-upstream/%2F/near", {"value": upstream})
    policy = {"pattern": "^federated$", "apply-to": "exchanges", "definition": {"federation-upstream": "near"}}
    _put(far, "policies/%2F/federated", policy)


def _probe_crosses(near: Site | Peer, far: Site | Peer) -> bool:
    amqp.publish(near, "probe", [b""], "federated")
    return bool(amqp.depth(far, "probe"))
