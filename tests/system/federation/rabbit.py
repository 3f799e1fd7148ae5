"""For the tests of federation with RabbitMQ."""

import secrets

from pika import BasicProperties
from pika.exceptions import UnroutableError

from tests.gateway.links.pairs import QUICK_RETRY, link_of
from tests.support import amqp
from tests.support.line import FROM_TARGET
from tests.support.wait import wait_until
from tests.system.federation.mesh import PROTOCOLS


def wait_for_answers(line, count=3):
    """A link to a federated queue keeps asking for its consumers. This returns once it has been answered anew."""
    for _ in range(count):
        before = line.bytes[FROM_TARGET]
        wait_until(lambda before=before: line.bytes[FROM_TARGET] > before, what="an answer from RabbitMQ")


class Bench:
    """Sites beside the shared RabbitMQ. `name` is this test's own, for its site, exchange and queue."""

    def __init__(self, rabbitmq, make_site, cleanup):
        self.rabbit, self.name = rabbitmq, f"f{secrets.token_hex(4)}"
        self._make_site, self._cleanup = make_site, cleanup

    def site(self, *entries, kind="topic", suffix="", port=None, peer=None, **options):
        """Its links are `link0` and on, to the remote `rabbit` or `peer`."""
        routes = f"site: {self.name}{suffix}\nexchanges:\n  {self.name}: {{type: {kind}}}\n"
        if entries:
            routes += f'remotes:\n  rabbit: "amqp://admin:admin@127.0.0.1:{port or self.rabbit.port()}"\n'
            routes += f'  peer: "crossdock://127.0.0.1:{peer.port("http")}"\n' if peer else ""
            routes += "federation:\n"
        for number, entry in enumerate(entries):
            remote = "" if "remote:" in entry else "remote: rabbit, "
            what = "" if "queue:" in entry or "topic:" in entry else f"exchange: {self.name}, "
            routes += f"  link{number}: {{{remote}{what}{entry}, {QUICK_RETRY}}}\n"
        site = self._make_site(routes, PROTOCOLS, **options)
        for name in site.links():
            link_of(site, name, state="running")
        return site

    def declare_exchange(self, kind="topic"):
        with amqp.channel(self.rabbit) as channel:
            channel.exchange_declare(self.name, kind, durable=True)

    def bind(self, broker, key="#", arguments=None, queue=None, exchange=None):
        with amqp.channel(broker) as channel:
            channel.queue_declare(queue or self.name, durable=True)
            channel.queue_bind(queue or self.name, exchange or self.name, key, arguments)

    def unbind(self, broker, key):
        with amqp.channel(broker) as channel:
            channel.queue_unbind(self.name, self.name, key)

    def publish(self, broker, key, *bodies, **properties):
        amqp.publish(broker, key, bodies, self.name, **properties)

    def take(self, broker, count):
        return amqp.take(broker, self.name, count)

    def bodies(self, broker, count):
        return amqp.bodies_of(self.take(broker, count))

    def mirrored(self, *keys, suffix="", link="link0"):
        """Waits until the link's buffer at RabbitMQ has bindings with just these keys."""

        def bound():
            found = self.rabbit.api("GET", f"/api/queues/%2F/crossdock.{self.name}{suffix}.{link}/bindings").json()
            return sorted(binding["routing_key"] for binding in found if binding["source"])

        wait_until(lambda: bound() == sorted(keys), 40, f"the bindings {keys}", show=bound)

    def plugin(self, site, kind="exchanges", **settings):
        """Makes the site an upstream of RabbitMQ's exchange or queue."""
        upstream, policy = f"/api/parameters/federation-upstream/%2F/{self.name}", f"/api/policies/%2F/{self.name}"
        uri = f"amqp://127.0.0.1:{site.port('amqp')}"
        self.rabbit.api("PUT", upstream, {"value": {"uri": uri, "reconnect-delay": 1, **settings}})
        rule = {"pattern": f"^{self.name}$", "apply-to": kind, "definition": {"federation-upstream": self.name}}
        self.rabbit.api("PUT", policy, rule)
        for path in (upstream, policy):
            self._cleanup.callback(self.rabbit.api, "DELETE", path)

        def links():
            return [link for link in self.rabbit.api("GET", "/api/federation-links").json() if link["uri"] == uri]

        wait_until(lambda: any(link["status"] == "running" for link in links()), 40, "the plugin's link", show=links)

    def consumers(self):
        """Of this test's queue at RabbitMQ."""
        with amqp.channel(self.rabbit) as channel:
            return channel.queue_declare(self.name, passive=True).method.consumer_count

    def end_plugin(self):
        self.rabbit.api("DELETE", f"/api/policies/%2F/{self.name}")

    @property
    def cluster(self):
        return self.rabbit.api("GET", "/api/cluster-name").json()["name"]

    def routes(self, site, key, wanted=True, **headers):
        """Waits until a message with this key finds a taker at the site, or none. Those that do are `probe`."""

        def is_routed():
            with amqp.channel(site) as channel:
                channel.confirm_delivery()
                try:
                    channel.basic_publish(self.name, key, b"probe", BasicProperties(headers=headers), mandatory=True)
                except UnroutableError:
                    return False
                return True

        wait_until(lambda: is_routed() == wanted, 40, f"{key} to be {'routed' if wanted else 'unroutable'}")
