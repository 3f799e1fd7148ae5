"""One run: some sites, a story that they play, the faults that befall them, and what must hold in every story."""

import asyncio
import contextlib
import gc
import logging
import random
import secrets
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from adapters.link.local import federated
from adapters.site import settlement
from broker.inspect import views
from broker.store import journal
from gateway.links.status import State
from tests.simulation.loop import Broken, VirtualLoop, check
from tests.simulation.network import LINE_FAULTS, Network
from tests.simulation.site import Consumed, Published, Site

FAULTS = (*LINE_FAULTS, "cut", "half-open", "crash", "crash", "hung disk", "hung disk", "stop", "clock step")
GRACE_SECONDS = 1.5
_CALM_SECONDS = 0.4
_PATIENCE_SECONDS = 90


class World:
    def __init__(self, seed, folder, patches):
        self.chance = random.Random(seed)
        self.folder = folder
        self.loop = VirtualLoop()
        self.sites = {}
        self.others = []  # sites that meet with faults too, but that nobody dials or waits for
        self.network = Network(self.loop, self.chance, self.sites)
        self.history = []
        # A few kinds each time: in a mix of all, some would always hide others.
        self.faults = self.chance.sample(FAULTS, self.chance.randint(2, 6))
        self.outcome = self.loop.create_future()
        self.bodies = {}  # by name
        self.expected_errors = ()  # words of the log
        self._patches = patches
        self._widest_window = 1
        along, now = self.chance.choice([(1, 1), (1, 1), (2, 8), (4, 4), (8, 16), (64, 1024)])
        self.shrink(settlement, "_RECEIPTS_ALONG", along)
        self.shrink(settlement, "_RECEIPTS_NOW", now)
        self.shrink(settlement, "_RECEIPTS_UNCOVERED", now)

    def log(self, event):
        self.history.append(f"{self.loop.time():9.4f} {event}")

    def fail(self, error):
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def spawn(self, work):
        task = self.loop.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or not task.exception() or self.fail(task.exception()))
        return task

    def shrink(self, module, name, value):
        """Lowers one of the product's limits, so that a short run reaches it."""
        self._patches.enter_context(patch.object(module, name, value))

    def add_sites(self, count):
        self.sites.update({name: Site(self, name) for name in "abcdefgh"[:count]})
        return list(self.sites.values())

    def link_settings(self, windows=(1, 2, 5, 20)):
        window = self.chance.choice(windows)
        self._widest_window = max(self._widest_window, window)
        # Dedup would hide most repeats.
        dedup = self.chance.choice(["off", "off", "1h"])
        return {"window": window, "dedup": dedup, "retry": {"first": "50ms", "max": "400ms"}}

    def published(self):
        """In order, each by its last try."""
        notes = [note for site in self.sites.values() for note in site.notes if isinstance(note, Published)]
        last = {note.name: note for note in notes}
        return {note.name: note for note in notes if last[note.name] is note}

    def consumed(self):
        return [note for site in self.sites.values() for note in site.notes if isinstance(note, Consumed)]

    async def start(self):
        for site in self.sites.values():
            self.log(site.file)
            self.loop.outside(self.chance.uniform(0, 0.1), site.start)
        await asyncio.sleep(0.1)

    async def storm(self, act, rounds=10):
        """Each fault follows soon after the clients have acted, when most is in flight."""
        chance = self.chance
        for _ in range(rounds):
            fault, site = chance.choice(self.faults), chance.choice([*self.sites.values(), *self.others])
            if fault == "hung disk":
                self._die_writing(site)
            for _ in range(chance.randint(1, 4)):
                act()
                await asyncio.sleep(chance.expovariate(1 / 0.015))
            if chance.random() < 0.7:
                self._strike(fault, site)
            await asyncio.sleep(chance.expovariate(1 / 0.2))
            if not self._is_refilling():  # a refill claims nothing, and so can run ahead of a disk that hangs
                self.check_receipts_are_bounded()
        await asyncio.sleep(0.4)  # for the faults that are under way
        for site in (*self.sites.values(), *self.others):
            site.process.steps_left = None

    def befall(self, fault, site):
        """Outside a storm."""
        if fault == "hung disk":
            self._die_writing(site)
        elif fault == "crash":
            site.crash()
        else:
            self._strike(fault, site)

    async def settle(self):
        """Waits until all sites are up and linked, and nothing moves."""
        began = self.loop.time()
        while reason := self._unrest(began):
            check(self.loop.time() < began + _PATIENCE_SECONDS, "unrest", reason)
            await asyncio.sleep(0.2)
        self.log("settled")

    async def until(self, is_true, otherwise, seconds=_PATIENCE_SECONDS):
        began = self.loop.time()
        while not is_true():
            check(self.loop.time() < began + seconds, "unrest", otherwise)
            await asyncio.sleep(0.05)

    async def outlast_grace(self):
        latest = max(site.started_at for site in self.sites.values())
        await asyncio.sleep(max(latest + GRACE_SECONDS - self.loop.time(), 0))
        await self.settle()

    def check_confirms(self):
        published = self.published()
        for site in self.sites.values():
            for name in site.confirmed:
                check(name in published, "loss", f"{site.name} confirmed {name} and did not keep it")
        for note in self.consumed():
            check(not note.name or note.name in published, "phantom", f"{note} was never committed at its origin")

    def check_once_each(self, consumed):
        for name, count in Counter(note.name for note in consumed if note.name).items():
            check(count == 1, "repeat", [note for note in consumed if note.name == name])

    def check_order(self, consumed):
        published, last = self.published(), {}
        ranks = {name: rank for rank, name in enumerate(published)}
        for note in consumed:
            way = (published[note.name].site, note.path, note.site, note.queue)
            check(ranks[note.name] >= ranks[last.get(way, note.name)], "order", f"{note} came after {last.get(way)}")
            last[way] = note.name

    def check_receipts_are_bounded(self):
        most = 4 * self._widest_window + settlement._RECEIPTS_NOW + settlement._RECEIPTS_UNCOVERED
        for site in self.sites.values():
            books = site.peers.receipts.by_site.values() if site.is_up else ()
            for link, receipts in [each for book in books for each in book.by_link.items()]:
                check(len(receipts) <= most, "leak", f"{site.name} keeps {len(receipts)} receipts for {link}")

    async def check_rest(self):
        """With nothing to do, nothing is kept, sent or written."""
        await asyncio.sleep(1.1)  # the last reports of backlogs
        await self.until(lambda: not self.waits_for_a_ping(), "a settlement is never told")
        await self.settle()
        began = self.loop.time()
        for _ in range(4):  # what was kept after delivery may yet age, and its blocks be compacted
            commits = [site.broker.durable_commits for site in self.sites.values()]
            await asyncio.sleep(1.1)
            if commits == [site.broker.durable_commits for site in self.sites.values()]:
                break
        check(self.network.busy_at < began, "unrest", f"a line still carries {self.network.last_frame}")
        self.check_receipts_are_bounded()
        for site, before in zip(self.sites.values(), commits, strict=True):
            check(site.broker.durable_commits == before, "unrest", f"{site.name} still writes to its store")
            for queue in site.vhost.queues.values():
                check(not queue.unsettled, "leak", f"{site.name} keeps {queue.unsettled} claims in {queue.name}")

    def waits_for_a_ping(self):
        return any(channel._connection._along for site in self.sites.values() for channel in site.peers.channels)

    def _strike(self, fault, site):
        chance = self.chance
        if fault in LINE_FAULTS:
            self.log(self.network.disturb(fault))
        elif fault == "crash" and site.process.is_alive:
            site.process.steps_left = int(chance.expovariate(1 / 25))
        elif fault == "stop" and site.is_up:
            self.log(f"{site.name} stops")
            site.stop()
        elif fault == "clock step":
            site.wall_offset = chance.choice([1000, site.wall_offset - 3600, site.wall_offset + 3600 * 24 * 90])
            site.wall_offset = max(site.wall_offset, 1000)
            self.log(f"the clock of {site.name} steps")

    def _die_writing(self, site):
        """Its disk hangs first, so that whatever does not wait for a commit gets far ahead of it."""
        if site.is_up:
            self.log(f"the disk of {site.name} hangs")
            site.process.disk_free_at = max(site.process.disk_free_at, self.loop.time() + 0.2)
            site.do(self.loop.call_later, self.chance.uniform(0.1, 0.22), site.crash)

    def _is_refilling(self):
        return any(not site.is_up or site.owes for site in self.sites.values())

    def _unrest(self, began):
        for site in self.sites.values():
            if not site.is_up:
                return f"{site.name} is down"
            for queue in site.vhost.queues.values():
                is_served = queue.name in site.workers or queue.name.startswith("crossdock.") or ".buffer" in queue.name
                if queue.unsettled or (queue.backlog.count and is_served):
                    return f"{queue.name} at {site.name} does not drain: {[*site.links.statuses()]}"
            if site.owes:
                return f"a refill from {site.name} does not end: {[*site.links.statuses()]}"
            if any(depth.waiting or depth.unsettled for _, depth in views.stream_backlogs(site.broker)):
                return f"a stream at {site.name} is not read to its end: {[*site.links.statuses()]}"
            for status in site.links.statuses():
                if status.state is not State.RUNNING:
                    return f"at {site.name}, {status}"
        if self.network.is_impaired():
            return "a connection has failed and nobody noticed"
        if self.loop.time() < max(began, self.network.busy_at) + _CALM_SECONDS:
            return f"a line still carries {self.network.last_frame}"
        return ""


class _Logbook(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.log(record.getMessage())
        is_expected = any(words in record.getMessage() for words in self._world.expected_errors)
        if record.levelno >= logging.ERROR and not is_expected:
            self._world.fail(record.exc_info[1] if record.exc_info else Broken("error", record.getMessage()))


def play(story, seed):
    """Returns the run's history, and the error that ended it if one did."""
    with contextlib.ExitStack() as patches:
        world = World(seed, Path(patches.enter_context(tempfile.TemporaryDirectory())), patches)
        patches.callback(random.setstate, random.getstate())
        random.seed(seed)
        gc.disable()  # it would take a third of the time
        patches.callback(gc.enable)
        logger = logging.getLogger("crossdock")
        for target, name, value in (
            (secrets, "token_bytes", random.randbytes),
            (secrets, "randbits", random.getrandbits),
            (federated, "GRACE_MS", int(GRACE_SECONDS * 1000)),
            (journal, "StoreThread", lambda loop: SimpleNamespace(run=loop.run_on_disk, stop=lambda: None)),
            (logger, "handlers", [_Logbook(world)]),
            (logger, "propagate", False),
        ):
            patches.enter_context(patch.object(target, name, value))
        loop = world.loop
        loop.set_exception_handler(lambda _, told: world.fail(told.get("exception") or Broken("error", told)))
        world.spawn(story(world)).add_done_callback(lambda _: world.outcome.done() or world.outcome.set_result(None))
        try:
            loop.run_until_complete(world.outcome)
        except Exception as error:
            return list(world.history), error
        else:
            return [*world.history, f"{loop.steps} steps"], None
        finally:
            loop.unwind()
