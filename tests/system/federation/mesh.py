"""Real sites, federated over lines that can be broken."""

import secrets

from tests.gateway.links.pairs import QUICK_RETRY, link_of
from tests.support import amqp
from tests.support.wait import wait_until
from tests.system.trace.asking import states, trace

PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http")
BOTH_WAYS = "exchange: amq.topic, direction: both"


class Mesh:
    """In `pairs`, "ab" says that a dials b. That link is named `b` at a, and has `entry` for its settings."""

    def __init__(self, make_site, make_line, pairs, entry=BOTH_WAYS, routes="", **own_routes):
        self.pairs = pairs.split()
        names = sorted(set("".join(self.pairs)))
        self.sites = {
            name: make_site(f"site: {name}\n{routes}\n{own_routes.get(name, '')}\n", PROTOCOLS, start=False)
            for name in names
        }
        self.lines = {pair: make_line(self.sites[pair[1]].port("http")) for pair in self.pairs}
        for name, site in self.sites.items():
            far = {pair[1]: line.port for pair, line in self.lines.items() if pair[0] == name}
            if far:
                remotes = "".join(f'  {other}: "crossdock://127.0.0.1:{port}"\n' for other, port in far.items())
                links = "".join(f"  {other}: {{remote: {other}, {entry}, {QUICK_RETRY}}}\n" for other in far)
                site.rewrite(f"{site.file.read_text()}remotes:\n{remotes}federation:\n{links}")
            site.start()
        self.settle()

    def __getattr__(self, name):
        return self.sites[name]

    def link(self, pair, **wanted):
        return link_of(self.sites[pair[0]], pair[1], **wanted)

    def settle(self):
        for pair in self.pairs:
            self.link(pair, state="running", backlog=0)

    def moved(self):
        return sum(self.link(pair)["moved"] for pair in self.pairs)

    def round_trip(self):
        """Returns once each site has committed, and each line has then carried all that was sent, both ways."""
        for site in self.sites.values():
            with amqp.channel(site) as channel:
                channel.queue_declare("marker", durable=True)
            amqp.publish(site, "marker", [b""])
        for near, far in self.pairs:  # A trace is asked and answered in order with the links' frames.
            assert states(trace(self.sites[near], "marker"))[far] == "answered"

    def wait_until_quiet(self):
        """Nothing crosses during two round trips: one for a message, and one for its answer."""

        def crossed():
            return [(link["moved"], link["duplicates"], link["dropped"]) for link in map(self.link, self.pairs)]

        def is_quiet():
            before = crossed()
            self.round_trip()
            self.round_trip()
            return crossed() == before

        wait_until(is_quiet)


def wait_until_wanted(sender, receiver, exchange="amq.topic"):
    """Returns once all that was bound at the receiver so far is known to the sender, as wants travel in order."""
    key = f"probe.{secrets.token_hex(4)}"
    with amqp.channel(receiver) as channel:
        queue = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(queue, exchange, key, {"probe": key})

        def has_crossed():
            amqp.publish(sender, key, [b"probe"], exchange, headers={"probe": key})
            return channel.basic_get(queue, auto_ack=True)[0]

        wait_until(has_crossed, 40, "a binding to cross")


def is_routed(site, topic):
    return site.http("POST", f"/v1/topics/{topic}", b"asking").json()["routed"]
