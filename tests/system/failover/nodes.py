"""The nodes of one site, and traffic through them that shows any loss, repeat or change of order."""

import contextlib
import itertools
import threading
import time

import pika

from tests.support.postgres import new_name
from tests.support.wait import wait_until
from tests.system.store.clients import Client, body_of, drain, in_background

PATIENCE = 120

# Only `out` drops repeats, which are the publisher's own. From there a message crosses a link that the nodes dial, and
# comes back over one that the hub dials. Nothing but the links' receipts keeps it from arriving twice.
ROUND_TRIP = """
queues: {{out: {{dedup: 1h}}, back: {{}}}}
remotes: {{hub: {{url: "crossdock://127.0.0.1:{port}", heartbeat: 500ms, timeout: 3s}}}}
shovels:
  up: {{from: {{queue: out}}, to: {{remote: hub, queue: through}}, dedup: off, retry: {{max: 300ms}}}}
"""
HUB = """
site: hub
queues: {{through: {{}}}}
remotes: {{pair: {{url: [{urls}], heartbeat: 500ms, timeout: 3s}}}}
shovels:
  down: {{from: {{queue: through}}, to: {{remote: pair, queue: back}}, dedup: off, retry: {{max: 300ms}}}}
"""


def routes_for(name, url, lease, more=""):
    return f"site: {name}\nstore: {{url: '{url}', lease: {lease}}}\n{more}"


def role_of(node):
    """`ready`, `standby`, or None."""
    with contextlib.suppress(OSError):
        return node.http("GET", "/readyz", timeout=2).json().get("status")
    return None


def wait_for_role(node, role):
    wait_until(lambda: role_of(node) == role, PATIENCE, f"a node to be {role}", show=node.log)


def wait_for_active(nodes):
    def logs():
        return "\n".join(node.log()[-3000:] for node in nodes)

    return wait_until(lambda: next((node for node in nodes if role_of(node) == "ready"), None), PATIENCE, show=logs)


def store_status(node):
    return node.http("GET", "/v1/status").json()["store"]


def start_round_trip(make_site, urls, lease, protocols=("amqp", "http")):
    """A node for each database URL, the first of them active, and their hub."""
    name, hub = new_name(), make_site("", ("http",), start=False)
    more = ROUND_TRIP.format(port=hub.port("http"))
    nodes = [make_site(routes_for(name, url, lease, more), protocols, start=False) for url in urls]
    hub.rewrite(HUB.format(urls=", ".join(f'"crossdock://127.0.0.1:{node.port("http")}"' for node in nodes)))
    hub.spawn()
    nodes[0].start()
    for node in nodes[1:]:
        node.spawn()
    return nodes


class Load:
    """pika, given every node's address, publishes numbers and sends each again until it is confirmed."""

    def __init__(self, nodes):
        self.confirmed = 0
        self.connections = 0
        self._nodes = nodes
        self._is_done = threading.Event()

    def __enter__(self):
        self._running = in_background(self._publish)
        return self

    def __exit__(self, failure, *_):
        self._is_done.set()
        if failure is None:
            self._running.result(PATIENCE)

    def wait_for_more(self, count=30):
        wanted = self.confirmed + count
        wait_until(lambda: self.confirmed >= wanted or self._running.done(), PATIENCE, "more confirms")
        assert self.confirmed >= wanted, self._running.exception()

    def check_round_trip(self, nodes):
        """The last one may have been stored without a confirm."""

        def has_all():
            with Client(wait_for_active(nodes)) as client:
                return client.depth("back") >= self.confirmed

        wait_until(has_all, PATIENCE, "every message to come back", ignoring=pika.exceptions.AMQPError)
        assert drain(wait_for_active(nodes), "back") in (list(range(self.confirmed + more)) for more in (0, 1))

    def _publish(self):
        timers = {"heartbeat": 1, "socket_timeout": 2, "stack_timeout": 2}
        addresses = [pika.ConnectionParameters("127.0.0.1", node.port("amqp"), **timers) for node in self._nodes]
        while not self._is_done.is_set():
            try:
                with pika.BlockingConnection(addresses) as connection:
                    self.connections += 1
                    self._publish_on(connection.channel())
            except (pika.exceptions.AMQPError, pika.adapters.utils.connection_workflow.AMQPConnectorException):
                time.sleep(0.1)

    def _publish_on(self, channel):
        channel.confirm_delivery()
        for number in itertools.count(self.confirmed):
            properties = pika.BasicProperties(delivery_mode=2, message_id=str(number))
            channel.basic_publish("", "out", body_of(number), properties)
            self.confirmed += 1
            if self._is_done.wait(0.02):
                return
