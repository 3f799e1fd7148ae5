"""The processes, lines and applications of a run."""

import contextlib
import random
import threading

from tests.adapters.http.remote.webhook import Webhook
from tests.soak import clients, layout
from tests.soak.applications import PROBE, Publisher, Reader
from tests.soak.ledger import Arrival, Outbox, Tally
from tests.soak.surges import Fleet, Flood
from tests.support import faults
from tests.support.line import Line
from tests.support.peers import NatsServer, RabbitMQ
from tests.support.site import Site
from tests.support.wait import wait_until
from tests.system.store.disks import CountedDisk
from tests.system.store.launcher import trick

PATIENCE = 120
_SIGNS_OF_A_CRASH = ("Traceback (most recent call last)", "Fatal Python error")


class _Endpoint(Webhook):
    """Writes each call to its tally, and answers with `status`."""

    def __init__(self):
        super().__init__()
        self.tally, self.status = None, 200
        self._lock = threading.Lock()

    def port(self, _protocol=None):
        return super().port()

    def receive(self, call):
        with self._lock:
            self.tally.receive(Arrival(call.body, call.header("Idempotency-Key")))
            self.tally.settled()
        return self.status


class World:
    def __init__(self, folder, seed, rate, forked=False):
        self._forked = forked
        self._folder, self._seed, self._rate = folder, seed, rate
        self.cleanup = contextlib.ExitStack()
        self.publishers, self.readers, self.tallies = [], [], []
        self._editions = dict.fromkeys(layout.SITES, 0)

    def start(self):
        """Return once every link runs and every reader listens, with the publishers at work."""
        self.sites = {name: self._own(self._site(name)) for name in layout.SITES}
        self.small_disk = CountedDisk(self.sites["edge"])
        self.webhook = self._own(_Endpoint())
        self.servers = self.sites | {
            "rabbit": self._own(RabbitMQ(self._folder / "rabbit")),
            "nats": self._own(NatsServer(self._folder / "nats")),
            "webhook": self.webhook,
        }
        self.lines = {
            name: self._own(Line(self.servers[server].port(protocol), **layout.line_settings(name, self._rate)))
            for name, (server, protocol) in layout.LINES.items()
        }
        for path in layout.PATHS:
            self._add(path)
        hub, depot = self.sites["hub"], self.sites["depot"]
        self.surges = {"devices": Fleet(hub.port("mqtt")), "flood": Flood(depot.port("mqtt"), hub.port("amqp"))}
        self.tallies += [tally for surge in self.surges.values() for tally in surge.tallies]
        for name, site in self.sites.items():
            site.rewrite(layout.routes(name, self.lines, self._rate))
        for server in self.servers.values():
            server.start()
        self._declare(clients.Amqp, "rabbit", "amqp", clients.BARRIER, "from-rabbit", "to-rabbit")
        self._declare(clients.JetStream, "nats", "nats", "to-jetstream")
        self._launch(self.readers)
        wait_until(lambda: all(each.is_connected for each in self.readers), PATIENCE, "readers", show=self.describe)
        wait_until(self.links_are_idle, PATIENCE, "the links to run", show=self.describe)
        self._await_wants()
        self.surges["devices"].enrol()
        self._launch(self.publishers)

    def next_edition(self, name):
        self._editions[name] += 1
        self.sites[name].rewrite(layout.routes(name, self.lines, self._rate, self._editions[name]))

    def links(self):
        return {f"{name}/{link}": row for name, site in self.sites.items() for link, row in site.links().items()}

    def statuses(self):
        return {name: site.http("GET", "/v1/status").json() for name, site in self.sites.items()}

    def links_are_idle(self):
        return all(link["state"] == "running" and not link["backlog"] for link in self.links().values())

    def describe(self):
        """What is not at rest."""
        lines = [
            f"{each.name}: {each.last_error!r}" for each in self.readers + self.publishers if not each.is_connected
        ]
        lines += [
            f"{each.name}: {each.arrived} of {each.outbox.confirmed}" for each in self.tallies if not each.is_complete
        ]
        with contextlib.suppress(OSError):
            for name, link in self.links().items():
                if link["state"] != "running" or link["backlog"]:
                    lines.append(f"{name}: {link['state']}, backlog {link['backlog']}, {link['error']}")
            lines += [f"{name}: {each['text']}" for name, seen in self.statuses().items() for each in seen["problems"]]
        return "\n".join(dict.fromkeys(lines))

    def crashes(self):
        logs = {name: site.log() for name, site in self.sites.items()}
        return [
            f"{name} logged a traceback:\n{log[log.index(sign) :][:3000]}"
            for name, log in logs.items()
            for sign in _SIGNS_OF_A_CRASH
            if sign in log
        ]

    def stop_applications(self):
        running = [each for each in self.publishers + self.readers if each.is_alive()]
        for each in running:
            each.ending.set()
        for each in running:
            each.join(10)

    def _own(self, thing):
        self.cleanup.callback(thing.close)
        return thing

    def _site(self, name):
        options = trick("") if name == "edge" else {"launcher": faults.LAUNCHER}
        return Site(self._folder / name, "", layout.PROTOCOLS, **options | {"forked": self._forked})

    def _add(self, path):
        def place(end):
            return end.client, self.servers[end.server].port(end.protocol), end.address

        outbox = Outbox(path.name, path.has_ids, large=layout.large_messages(self._rate) if path.has_large else None)
        rate, rng = round(path.share * self._rate), random.Random(f"{self._seed} {path.name}")
        self.publishers.append(Publisher(outbox, *place(path.publisher), rate, rng))
        for end in path.readers:
            way = "stream" if end.client is clients.HttpStream else end.protocol
            tally = Tally(f"{path.name}: {path.publisher.protocol} to {way} at {end.server}", path.promise, outbox)
            self.tallies.append(tally)
            if end.client:
                self.readers.append(Reader(tally, *place(end)))
            else:
                self.webhook.tally = tally

    def _declare(self, kind, server, protocol, *names):
        client = kind(self.servers[server].port(protocol), "", PATIENCE)
        with client.cleanup:
            client.connect()
            for name in names:
                client.declare(name)

    def _await_wants(self):
        """A federated exchange misses what is published before the other sites' wants have arrived."""

        def all_carry():
            self.sites["edge"].http("POST", "/v1/topics/federated", PROBE)
            return all(link["moved"] or link["duplicates"] for name, link in self.links().items() if "mesh" in name)

        wait_until(all_carry, PATIENCE, "the wants to arrive", show=self.links)

    def _launch(self, applications):
        self.cleanup.callback(self.stop_applications)
        for each in applications:
            each.start()
