"""A site without listeners, and its clients."""

import asyncio
import json
from functools import partial
from typing import NamedTuple

from broker.broker import Broker
from broker.model.clock import Clock
from broker.model.identity import Identity
from broker.queues.subscription import ConsumeOptions
from broker.routing.publish import PublishResult
from broker.store import StoreStatus
from broker.store.memory import MemoryStore
from gateway.links.manager import Links
from gateway.reload.declare import declare
from gateway.routes.loader import load
from tests.simulation.loop import Process, check
from tests.support.retained import retained_in

_NOTES = "simulation"


class Published(NamedTuple):
    site: str
    name: str
    outcome: str
    version: list | None


class Consumed(NamedTuple):
    site: str
    name: str
    queue: str
    path: str


class Backup(NamedTuple):
    rows: dict
    confirmed: list


def name_of(message):
    """Stories give each message a body that starts with its name. A clear has none."""
    return message.body.partition(b" ")[0].decode()


class Disk(MemoryStore):
    waits_for_disk = True

    def __init__(self, rows=()):
        super().__init__()
        self.capacity = None
        self.commit(dict(rows))

    def status(self):
        return StoreStatus("sqlite", "a commit outlasts the process")

    def used_bytes(self):
        return super().memory_bytes()

    def tail_room(self):
        return 64 << 10 if self.capacity is None else 0

    def free_bytes(self):
        return None if self.capacity is None else max(self.capacity - self.used_bytes(), 0)

    def memory_bytes(self):
        return 0


class _Anyone:
    async def identify(self, login):
        await asyncio.sleep(0.001)
        return Identity("link")


class Site:
    """Clients note what they publish and acknowledge in the site's own store, as part of the same commit.

    So after a crash the notes say exactly what happened, and any loss or repeat is the product's.
    """

    def __init__(self, world, name):
        self.name = name
        self.file = {"site": name}
        self.disk = Disk()
        self.workers = {}
        self.notes = []
        self.confirmed = []
        self.is_up = False
        self.stays_down = False
        self.started_at = 0
        self.wall_offset = 1_800_000_000 + world.chance.uniform(-5, 5)
        self.process = None
        self.world = world
        self._routes = None
        self._disk_seconds = world.chance.choice([0.0005, 0.003, 0.015, 0.04])

    def add(self, section, name, settings):
        self.file.setdefault(section, {})[name] = settings

    def remote(self, other, **more):
        settings = {"url": f"crossdock://{other.name}.invalid:1", "heartbeat": "500ms", "timeout": "1500ms"}
        self.add("remotes", other.name, settings | more)
        return other.name

    @property
    def vhost(self):
        return self.broker._vhosts["/"]

    @property
    def peers(self):
        return self.links.server.known_peers

    @property
    def owes(self):
        """Whether a refill is under way."""
        return self.is_up and any(log.owed for log in self.vhost.delivered._by_owner.values())

    def start(self):
        if self.stays_down:
            return
        if self._routes is None:
            path = self.world.folder / f"{self.name}.yaml"
            path.write_text(json.dumps(self.file))
            self._routes = load(path, {})
        self.process = Process(lambda: self.world.chance.uniform(0, self._disk_seconds), self.crash)
        self.process.run(self.world.spawn, self._start())

    def crash(self):
        if not self.process.is_alive:
            return
        self.world.log(f"{self.name} is down")
        self.is_up = self.process.is_alive = False
        self.world.network.process_died(self.process)
        self.world.loop.outside(self.world.chance.choice([0.01, 0.1, 0.5, 2]), self.start)

    def stop(self):
        self.is_up = False
        self.process.run(self.world.spawn, self._stop())

    def restart_with(self, **sections):
        self.file, self._routes = self.file | sections, None
        self.crash()

    def wipe(self):
        self.restore(Backup({}, []))

    def back_up(self):
        """As of its last commit, whether it runs or not."""
        self.world.log(f"{self.name} is backed up")
        return Backup(dict(self.disk._rows), list(self.confirmed))

    def restore(self, backup):
        self.crash()
        self.disk, self.confirmed = Disk(backup.rows), list(backup.confirmed)

    def do(self, call, *arguments):
        """As a client, which can do nothing while the site is down."""
        return self.process.run(call, *arguments) if self.is_up else None

    def publish(self, name, message):
        self.do(self._publish, name, message)

    def consume(self, queue, prefetch=100, seconds=0.0):
        """From now on, and after each start."""
        self.workers[queue] = Worker(self, queue, prefetch, seconds)
        self.do(self.workers[queue].start)

    def stop_consuming(self, queue):
        self.do(self.workers.pop(queue).stop)

    async def take_parked(self):
        """Returns their names."""
        names = []
        for queue in [name for name in self.vhost.queues if name.endswith(".parked")]:
            while self.vhost.queues[queue].backlog.count:
                taking = self.do(self.world.spawn, self.session.get(queue, ConsumeOptions(auto_ack=True), 1000))
                names += [name_of(entry.message) for entry in (await taking)[1]]
        return names

    async def retained(self, key):
        return await self.do(self.world.spawn, retained_in(self.session, key))

    def note(self, entry):
        self.broker.remember(_NOTES, b"%06d" % len(self.notes), json.dumps([type(entry).__name__, *entry]).encode)
        self.notes.append(entry)
        self.world.log(entry)

    async def _start(self):
        routes, world = self._routes, self.world
        clock = Clock(lambda: world.loop.time() + self.wall_offset)
        self.broker = broker = await Broker.open(self.disk, self.name, routes.limits, ["/"], _Anyone(), clock=clock)
        broker.failure.add_done_callback(lambda failure: world.fail(failure.result()) if self.is_up else None)
        declare(broker, routes)
        self.links = Links(broker, routes, partial(world.network.dial, self.name))
        stored = [json.loads(record) for _, record in sorted(broker.recall(_NOTES).items())]
        self.notes = [(Published if kind == "Published" else Consumed)(*fields) for kind, *fields in stored]
        broker.start()
        self.links.start()
        self.session = broker.connect(Identity("client"), "/")
        self.is_up, self.started_at = True, world.loop.time()
        world.log(f"{self.name} is up")
        for worker in self.workers.values():
            worker.start()

    async def _stop(self):
        self.session.close()
        await self.links.close()
        await self.broker.close()
        self.crash()

    def _publish(self, name, message):
        if self.broker.backpressure.blocked or self.session.obstacle(message):
            return
        self.world.bodies[name] = message.body
        version_at = self.vhost.retained.version_at
        before, outcome = version_at(message.key), self.session.publish(message)
        version = None if version_at(message.key) == before else list(version_at(message.key))
        if message.retain and outcome is PublishResult.ROUTED:
            slot = self.vhost.retained.index.get(message.key)
            held = [self.vhost.retained.values.at_hand(slot).body] if slot else []
            check(b"".join(held) == message.body, "divergence", f"{name} did not replace {held} at {self.name}")
        if outcome is not PublishResult.DUPLICATE:
            self.note(Published(self.name, name, outcome.value, version))
        self.session.after_commit(partial(self.confirmed.append, name))


class Worker:
    def __init__(self, site, queue, prefetch, seconds):
        self._site = site
        self._queue = queue
        self._prefetch = prefetch
        self._seconds = seconds
        self._subscription = None

    def start(self):
        self._subscription = self._site.session.subscribe(self._queue, self, ConsumeOptions(prefetch=self._prefetch))

    def stop(self):
        self._subscription.close()

    def deliver(self, entries):
        asyncio.get_running_loop().call_later(self._seconds, self._finish, len(entries))

    def ended(self, why):
        raise AssertionError(f"the consumer of {self._queue} was cancelled: {why}")

    def _finish(self, count):
        for entry in list(self._subscription.held.values())[:count]:
            name, body = name_of(entry.message), entry.message.body
            check(not name or body == self._site.world.bodies.get(name), "damage", f"the body of {name} has changed")
            path = ">".join(f"{hop.site}[{hop.link}]" for hop in entry.message.path)
            self._site.note(Consumed(self._site.name, name, self._queue, path))
            self._subscription.settle([entry.serial])
