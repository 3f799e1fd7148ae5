"""Seeded runs of everything that a queue can go through, compared at each delivery with a simple model.

Each commit also stores the number of a snapshot of the model, so after a crash the broker must be exactly as the model
was at one commit, and no earlier than the last that was confirmed.
"""

import asyncio
import os
import random
from typing import NamedTuple

import pytest

from broker.model.settings import Limits
from broker.queues.subscription import ConsumeOptions, Outcome
from broker.routing.publish import PublishResult
from broker.store.encryption.settings import AES, CHACHA, Encryption
from tests.broker.rig import ENCRYPTED, KIB, MIB, Rig, message, number_of

SEEDS = range(int(os.environ.get("MODEL_SEEDS", "6")))
STEPS = 500
QUEUES = {
    "plain": {"fanout": True},
    "ranked": {"fanout": True, "max_priority": 2, "dead_letter_exchange": "", "dead_letter_key": b"dead"},
    "keeps": {"fanout": True, "keep_all": True},
    "brief": {"fanout": True, "durable": False},
    "dead": {},
}


class Item(NamedTuple):
    number: int
    priority: int
    persistent: bool
    durable: bool
    count: int = 0
    returned: bool = False
    holder: object = None  # a Taker, or the name of a claimant


class Taker:
    def __init__(self, run, queue, claimant=""):
        self.run, self.queue, self.holder = run, queue, claimant or self
        self.auto_ack = False
        self.held = {}  # serial to place in the model
        self.subscription = None

    def deliver(self, entries):
        try:
            self.take(entries)
        except AssertionError as error:  # the core would only log it
            self.run.errors.append(error)

    def take(self, entries):
        items = self.run.queues[self.queue]
        if entries and entries[0].serial in self.held:  # inherited
            assert [number_of(entry) for entry in entries] == [items[self.held[e.serial]].number for e in entries]
            return
        waiting = [place for place, item in items.items() if item.holder is None]
        waiting.sort(key=lambda place: (-items[place].priority, not items[place].returned, place))
        expected = waiting[: len(entries)]
        assert [(number_of(entry), entry.count) for entry in entries] == [
            (items[place].number, items[place].count) for place in expected
        ]
        for entry, place in zip(entries, expected, strict=True):
            assert entry.redelivered or not entry.count
            if self.auto_ack:
                del items[place]
            else:
                items[place] = items[place]._replace(holder=self.holder)
                self.held[entry.serial] = place
        self.run.delivered += len(entries)
        self.run.changed()

    def ended(self, why):
        pass


class Run:
    def __init__(self, rig, seed):
        self.rig, self.random = rig, random.Random(seed)
        self.queues = {}  # name to {place: Item}, places rising with time
        self.takers = []
        self.snapshots = [{}]
        self.confirmed = self.last_number = self.last_place = self.delivered = 0
        self.errors = []

    def changed(self):
        self.rig.broker.remember("model", b"", self.snapshot)

    def snapshot(self):
        index = len(self.snapshots)
        self.snapshots.append({name: dict(items) for name, items in self.queues.items()})
        self.rig.session.after_commit(lambda: setattr(self, "confirmed", index))
        return b"%d" % index

    def declare_missing(self):
        for name, settings in QUEUES.items():
            assert self.rig.session.has_queue(name) == (name in self.queues)
            if name not in self.queues:
                self.rig.declare(name, **settings)
                self.queues[name] = {}
        self.changed()

    def enter(self, name, number, priority, persistent, keep=False):
        settings = QUEUES[name]
        durable = settings.get("durable", True) and (persistent or keep or settings.get("keep_all", False))
        self.last_place += 1
        rank = min(priority, settings.get("max_priority", 0))
        self.queues[name][self.last_place] = Item(number, rank, persistent, durable)

    def any_queue(self):
        return self.random.choice(list(QUEUES))

    async def publish(self):
        pick = self.random.choice
        target, linked = pick([None, self.any_queue()]), pick([False, False, True])
        modes = pick([[True], [False], [True, False]])
        for _ in range(pick([1, 1, 3, 10, 40, 150, 1100 if target and self.random.random() < 0.2 else 2])):
            self.last_number += 1
            size = 140 * KIB if self.random.random() < 0.002 else pick([8, 100, 100, 1500])
            fields = {"persistent": pick(modes), "priority": pick([0, 0, 1, 5])}
            sent = message(self.last_number, target or "", size, exchange="" if target else "amq.fanout", **fields)
            session = self.rig.session
            assert (session.publish_inbound(sent, None) if linked else session.publish(sent)) is PublishResult.ROUTED
            for name in [target] if target else [name for name in QUEUES if QUEUES[name].get("fanout")]:
                self.enter(name, self.last_number, sent.priority, sent.persistent, linked)

    async def subscribe(self):
        # One at a time, as the order among several consumers is not the store's business.
        name, claimant = self.any_queue(), self.random.choice(["", "", "east", "west"])
        for taker in list(self.takers):
            if taker.queue == name and taker.holder == claimant:
                self.close(taker)
            elif taker.queue == name:
                taker.subscription.cancel()
        self.attach(name, claimant, self.random.choice([1, 7, 100, 2000]), self.random.random() < 0.15)

    def attach(self, name, claimant, prefetch, auto_ack):
        taker = Taker(self, name, claimant)
        taker.auto_ack = auto_ack and not claimant
        options = ConsumeOptions(prefetch, taker.auto_ack, claimant=claimant)
        taker.subscription = self.rig.session.subscribe(name, taker, options)
        items = self.queues[name]
        places = [place for place, item in items.items() if claimant and item.holder == claimant]
        inherited = sorted(taker.subscription.held.values(), key=lambda entry: entry.serial)
        assert [entry.count for entry in inherited] == [items[place].count for place in places]
        taker.held = {entry.serial: place for entry, place in zip(inherited, places, strict=True)}
        self.takers.append(taker)
        return taker

    async def get(self):
        if self.rig.store.is_full or self.rig.store.commits_until_crash is not None:
            return  # it might wait for a commit that never comes
        taker = Taker(self, self.any_queue())
        taker.subscription, entries, left = await self.rig.session.get(
            taker.queue, ConsumeOptions(), self.random.randint(1, 50)
        )
        taker.take(entries)
        assert left == self.waiting(taker.queue)
        assert entries or not left
        self.takers.append(taker)

    async def settle(self):
        holding = [taker for taker in self.takers if taker.held]
        if holding:
            taker = self.random.choice(holding)
            share = self.random.choice([0.1, 0.9, 0.98, 1, 1])
            serials = [serial for serial in taker.held if self.random.random() < share]
            how = self.random.choice([Outcome.ACCEPTED] * 4 + list(Outcome))
            if how is Outcome.REJECTED and taker.queue == "ranked":  # a dead letter that is paged out comes later
                serials = [serial for serial in serials if not taker.subscription.held[serial].is_paged_out]
            self.note_settled(taker, serials, how)
            taker.subscription.settle(serials, how)

    def note_settled(self, taker, serials, how):
        items = self.queues[taker.queue]
        for place in map(taker.held.pop, serials):
            item = items[place]
            if how in (Outcome.RELEASED, Outcome.MODIFIED):
                items[place] = item._replace(holder=None, returned=True, count=item.count + (how is Outcome.MODIFIED))
                continue
            del items[place]
            if how is Outcome.REJECTED and taker.queue == "ranked":
                self.enter("dead", item.number, 0, item.persistent, item.durable)

    async def leave(self):
        if self.takers:
            self.close(self.random.choice(self.takers))

    def close(self, taker):
        self.takers.remove(taker)
        if taker.holder is taker:
            self.note_settled(taker, list(taker.held), Outcome.MODIFIED)
        taker.subscription.close()

    async def release_claims(self):
        present = {(taker.queue, taker.holder) for taker in self.takers}
        self.rig.session.release_claims(lambda queue, claimant: claimant == "east")
        for name, items in self.queues.items():
            for place, item in items.items():
                if item.holder == "east" and (name, "east") not in present:
                    items[place] = item._replace(holder=None, returned=True, count=item.count + 1)

    async def purge(self):
        name = self.any_queue()
        purged = self.rig.session.purge_queue(name)
        assert purged == self.waiting(name)
        self.queues[name] = {place: item for place, item in self.queues[name].items() if item.holder is not None}

    async def delete(self):
        name = self.any_queue()
        deleted = self.rig.session.delete_queue(name)
        assert deleted == self.waiting(name)
        for taker in [taker for taker in self.takers if taker.queue == name]:
            self.close(taker)
        del self.queues[name]
        self.declare_missing()

    async def pause(self):
        await self.rig.skip(self.random.choice([0, 0, 0.3, 1.1]))

    async def catch_up(self):
        self.rig.store.is_full = False
        done = []
        self.rig.session.after_commit(lambda: done.append(True))
        while not done and not self.rig.broker.failure.done():
            await self.rig.skip(0.05)
            await asyncio.sleep(0.0005)

    async def fill_disk(self):
        self.rig.store.is_full = True

    async def doom(self):
        if self.rig.store.commits_until_crash is None:
            self.rig.store.crashes_after_writing = self.random.random() < 0.5
            self.rig.store.commits_until_crash = self.random.randrange(4)

    async def restart(self):
        for taker in list(self.takers):
            self.close(taker)
        self.changed()
        store = self.rig.store
        is_sound = not store.is_full and store.commits_until_crash is None
        stopping = asyncio.ensure_future(self.rig.stop())
        while not stopping.done():
            await self.rig.skip(0.01)
            await asyncio.sleep(0.0005)
        await stopping
        assert not is_sound or self.confirmed == len(self.snapshots) - 1
        await self.recover()

    async def crash(self):
        for taker in self.takers:
            taker.subscription.pause()
        await self.rig.crash()
        await self.recover()

    async def recover(self):
        if self.rig.encryption and self.random.random() < 0.4:
            key, cipher = self.random.randbytes(16).hex(), self.random.choice([AES, CHACHA])
            self.rig.encryption = Encryption(key, (self.rig.encryption.key,), cipher)
        await self.rig.start()
        index = int(self.rig.broker.recall("model").get(b"", 0))
        assert index >= self.confirmed
        self.confirmed, self.takers = index, []
        self.queues = {
            name: {
                place: item._replace(returned=False, holder=item.holder if isinstance(item.holder, str) else None)
                for place, item in items.items()
                if item.durable
            }
            for name, items in self.snapshots[index].items()
            if QUEUES[name].get("durable", True)
        }
        self.declare_missing()

    def waiting(self, name):
        return sum(item.holder is None for item in self.queues[name].values())

    async def step(self):
        costs = {
            self.publish: 20, self.settle: 30, self.pause: 20, self.catch_up: 12, self.subscribe: 8, self.get: 4,
            self.leave: 4, self.release_claims: 1, self.purge: 1, self.delete: 0.5, self.fill_disk: 1, self.doom: 0.7,
            self.restart: 0.7, self.crash: 0.7,
        }  # fmt: skip
        await self.random.choices(list(costs), list(costs.values()))[0]()
        self.changed()
        if self.rig.broker.failure.done() and str(self.rig.broker.failure.result()) == "crashed":
            await self.crash()
        self.check()

    def check(self):
        self.rig.check()
        if self.errors:
            raise self.errors[0]
        for name, items in self.queues.items():
            depth = self.rig.session.depth(name)
            assert depth.waiting + depth.unsettled == len(items)

    async def empty_everything(self):
        await self.restart()
        for name in QUEUES:
            for claimant in ("east", "west"):
                taker = self.attach(name, claimant, 1, False)
                serials = list(taker.held)
                self.note_settled(taker, serials, Outcome.ACCEPTED)
                taker.subscription.settle(serials)
                self.close(taker)
            self.attach(name, "", 1, True)
        await self.rig.until(lambda: self.errors or not any(self.queues.values()))
        self.check()


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_broker_agrees_with_the_model(tmp_path, seed):
    """Twelve seeds in a row give each kind of store with each memory limit."""
    await follow_the_model([Rig(tmp_path), Rig(None), Rig(tmp_path, ENCRYPTED)][seed % 3], seed)


async def test_the_broker_agrees_with_the_model_on_postgres(postgres):
    await follow_the_model(Rig(postgres.database(lease_ms=60_000), ENCRYPTED), seed=1)


async def follow_the_model(rig, seed):
    rig.limits = Limits(memory=[2 * MIB, 8 * MIB, 32 * MIB, 512 * MIB][seed % 4], disk_free=0)
    async with rig:
        run = Run(rig, seed)
        run.declare_missing()
        for _ in range(STEPS):
            await run.step()
        await run.empty_everything()
        assert run.delivered > 1000
        await rig.assert_empty()
