"""The stories in which a store goes backwards. Its clients' notes go back with it, and so say what it still knows."""

import asyncio
from collections import Counter

from adapters.link.local.queue import LocalDestination
from adapters.site import frames, refill, settlement
from adapters.site.receiver import Receiver
from adapters.site.sender import Sender
from broker.model.message import Message
from broker.queues import delivered
from tests.simulation.loop import check
from tests.simulation.routes import KINDS, SHOVELS, Route
from tests.simulation.site import name_of

ERRORS_OF_A_RESTORE = ("went backwards", "that their sender no longer keeps")
KEEPS = ("on", "on", "off", {"max_bytes": "2KiB"}, {"max_bytes": "8KiB"}, {"max_age": "1s"})
_LARGE = 6000  # all alike, so that one could be taken for the rest of another


class Restores:
    """`who` is restored: the sender, the receiver, both at once, or either in turn.

    `is_relayed` has a third site run the shovel. `has_rival` puts a consumer on the queue that the shovel reads.
    In some runs messages are parked, and in some a receiver's backup may be from a past that a restore has undone.
    `is_undone` makes that so for a sender's.
    """

    def __init__(self, world, who, is_slow=None, is_relayed=False, has_rival=False, is_undone=False):
        chance = world.chance
        self.world, self.chance, self.who = world, chance, who
        self.sender, self.receiver, *relays = world.add_sites(3 if is_relayed else 2)
        self.keeper = relays[0] if is_relayed else self.sender  # of what was delivered
        kind = "queue" if has_rival else chance.choice(SHOVELS if is_relayed else KINDS)
        self.is_slow = chance.random() < 0.25 if is_slow is None else is_slow
        self.strays = kind in SHOVELS and chance.random() < 0.3
        self.branches = is_undone or (who == "receiver" and chance.random() < 0.25)
        self.keep = chance.choice([*KEEPS, *["on"] * 4 * (who == "either")])
        settings = world.link_settings() | {"keep_delivered": self.keep}
        self.has_ids = settings["dedup"] != "off" and chance.random() < 0.8
        self.is_trimmed = kind == "stream" and who == "receiver" and chance.random() < 0.3
        self.dialler = dialler = chance.choice(relays or [self.sender, self.receiver])
        stream = {"max_length": 20} if self.is_trimmed else {}
        self.route = Route(world, "m", kind, self.sender, self.receiver, dialler, settings, stream=stream)
        self.backups = {self.sender: [], self.receiver: []}  # each with how many had yet to cross then
        self.has_rival, self.diverted = has_rival, set()  # the names that it took, also before a restore
        if has_rival:
            self.sender.consume(self.route.name, 1, chance.choice([0.05, 0.3, 1]))
        self.ambushes = 0  # that may yet be sprung
        self.crossed = [set()]  # the names that reached the receiver, anew from each restore of the sender
        world.expected_errors = (*ERRORS_OF_A_RESTORE, *(["its link"] if self.is_trimmed else []))
        world.network.bandwidth = 30_000 if self.is_slow else world.network.bandwidth
        self._shrink_limits()
        self._watch_arrivals()
        self._lay_ambushes()

    async def play(self):
        world, chance = self.world, self.chance
        await world.start()
        await world.settle()
        backing_up = world.spawn(self._keep_backing_up())
        for _ in range(1 if self.who == "both" else chance.randint(1, 3)):
            if chance.random() < 0.4:  # a backlog, for the backups to hold
                world.network.part(frozenset((self.keeper.name, self.receiver.name)), 0.5)
            await world.storm(self._act, rounds=chance.randint(1, 3))
            if chance.random() < 0.5:
                await world.settle()
            self._restore()
            await self._strike_while_they_catch_up()
        await world.storm(self._act, rounds=2)
        await world.settle()
        self.ambushes = 0
        await asyncio.sleep(0.3)  # for one that is under way
        self.ambushes = 0
        backing_up.cancel()
        await world.settle()
        lost = await self._judge()
        if self.has_ids and self.who == "receiver" and not self.branches and not self.is_trimmed:
            await self._check_only_the_lost_pass_again(lost)
        await world.check_rest()

    def _shrink_limits(self):
        world, chance = self.world, self.chance
        world.shrink(refill, "_MOST_UNANSWERED", chance.choice([2, 5, 1024]))
        if self.who != "receiver" and not self.branches:  # so that the receiver's list of the uncovered is not needed
            world.shrink(settlement, "_RECEIPTS_UNCOVERED", 200)
        world.shrink(refill, "_READ_COUNT", chance.choice([3, 256]))
        world.shrink(delivered, "MIN_ENTRIES", chance.choice([2, 64]))

    def _watch_arrivals(self):
        send = LocalDestination.send

        def watched(destination, deliveries):
            self.crossed[-1].update(name_of(delivery.message) for delivery in deliveries)
            send(destination, deliveries)

        self.world.shrink(LocalDestination, "send", watched)

    def _act(self):
        chance = self.chance
        for _ in range(chance.randint(1, 2 if self.is_slow else 6)):
            size = _LARGE if self.is_slow and chance.random() < 0.5 else 0
            self.route.publish(size, self.has_ids, "astray" if self.strays and chance.random() < 0.2 else "home")

    async def _keep_backing_up(self):
        while True:
            backlog = len(self.route.messages) - len(set().union(*self.crossed))
            for site, backups in self.backups.items():
                if not backups or backups[-1][0].rows != site.disk._rows:
                    backups.append((site.back_up(), backlog))
            await asyncio.sleep(self.chance.expovariate(1 / 0.04))

    def _restore(self, *sites):
        chance, both = self.chance, [self.sender, self.receiver]
        sites = sites or {"sender": both[:1], "receiver": both[1:], "both": both}.get(self.who) or [chance.choice(both)]
        for site in sites:
            backups = self.backups[site]
            at = chance.randrange(max(len(backups) - chance.choice([4, 12, len(backups)]), 0), len(backups))
            if chance.random() < 0.4:  # when most waited to cross
                at = max(range(len(backups)), key=lambda at: backups[at][1])
            self.world.log(f"{site.name} is restored to its backup {at}")
            self.diverted.update(note.name for note in self.route.consumed(self.sender))
            site.restore(backups[at][0])
            if not self.branches:
                del backups[at + 1 :]
            if site is self.sender:
                self.crossed.append(set())
        self.ambushes = chance.randint(0, 3)

    def _lay_ambushes(self):
        """Some moments after a restore are too short for a fault to hit by chance."""
        world, chance, start, handle = self.world, self.chance, Sender.start, Receiver.handle

        def is_due():
            is_now = self.ambushes > 0 and chance.random() < 0.4
            self.ambushes -= is_now
            return is_now

        def started(sender, *rest):
            if is_due():
                world.befall("hung disk", self.keeper)
            start(sender, *rest)

        def handled(receiver, frame):
            if isinstance(frame, frames.Settled | frames.Skip) and is_due():
                world.loop.outside(chance.uniform(0, 0.03), spring)
            return handle(receiver, frame)

        def spring():
            if self.who == "either" and self.sender.owes and chance.random() < 0.7:
                self._restore(self.sender)
            else:
                world.befall(chance.choice(["cut", "crash"]), self.keeper)

        world.shrink(Sender, "start", started)
        world.shrink(Receiver, "handle", handled)

    async def _strike_while_they_catch_up(self):
        world, chance = self.world, self.chance
        for _ in range(chance.randint(0, 3)):
            dials = world.network.dials
            for _ in range(300):
                if world.network.dials == dials:
                    await asyncio.sleep(0.01)
            self._act()
            await asyncio.sleep(chance.expovariate(1 / 0.15))
            fault = chance.choice(["cut", "cut", "crash", "hung disk", "restore", "pause"])
            if fault == "pause":
                self._set_paused(True)
                world.loop.outside(chance.uniform(0, 1), self._set_paused, False)
            elif fault != "restore":
                world.befall(fault, chance.choice([self.keeper, self.receiver]))
            elif self.who != "both":
                self._restore()

    def _set_paused(self, on):
        for link in self.dialler.links.by_name[self.route.name] if self.dialler.is_up else ():
            self.dialler.do(link.set_paused, on)

    async def _judge(self):
        """Returns the names of the lost."""
        world, route = self.world, self.route
        consumed = [note.name for note in route.consumed()]
        parked = [name for site in world.sites.values() for name in await site.take_parked()]
        repeated = [name for name, count in Counter(consumed + parked).items() if count > 1]
        check(not repeated, "repeat", repeated)
        known, arrived = route.published(), {*consumed, *parked}
        check(known >= set(self.sender.confirmed), "loss", "a confirmed message was not kept")
        lost = known - arrived - self.diverted - {note.name for note in route.consumed(self.sender)}
        here = self.receiver.peers.by_site[self.keeper.name].lost_here
        there = self.keeper.peers.by_site[self.receiver.name].lost_there
        missed = sum(cursor.missed for cursor in self.sender.vhost.cursors.all())
        counts = f"{here} counted by the receiver and {there} by the sender, {missed} missed, and lost: {sorted(lost)}"
        check(len(lost) <= here + missed, "loss", counts)
        check(there == here, "miscount", counts)
        if self.who == "either":
            # A restored sender may bring what the receiver has counted as lost.
            undone = Counter(name for names in self.crossed for name in names) - Counter(arrived)
            check(here <= undone.total(), "miscount", counts)
            consumed = [name for name in consumed if not (here and name in undone)]
        else:
            # A stream counts as missed all that it drops unsettled, though some of that may have crossed.
            check(here <= len(lost), "miscount", counts)
            check(not here or (self.who != "sender" and (self.keep != "on" or self.is_trimmed)), "loss", counts)
        # What a rival gives back at a crash is passed on late, and so is what only an undone past still held.
        if not (self.has_rival or (self.branches and self.who != "receiver")):
            route.check_order(consumed)
        world.log(counts)
        return lost

    async def _check_only_the_lost_pass_again(self, lost):
        route, before = self.route, len(self.route.consumed())
        names = [name for name, message in route.messages.items() if message.key == b"home"]
        for name in [name for name in names if name in route.published()]:
            route.publish_again(name)
        await self.world.settle()
        again, due = [note.name for note in route.consumed()[before:]], [name for name in names if name in lost]
        check(set(due) <= set(again), "loss", f"dedup stops {set(due) - set(again)}, which were lost")
        check(again == due, "repeat", f"dedup lets {again} pass, and only {due} were lost")


def story(who, **traits):
    return lambda world: Restores(world, who, **traits).play()


async def long_refill(world):
    """It takes many connections, and its receipts must not pile up meanwhile."""
    chance, (sender, receiver) = world.chance, world.add_sites(2)
    dialler, settings = chance.choice([sender, receiver]), world.link_settings((5, 20))
    route = Route(world, "m", chance.choice((*SHOVELS, "federation")), sender, receiver, dialler, settings)
    world.expected_errors = ERRORS_OF_A_RESTORE
    await world.start()
    await world.settle()
    backup = receiver.back_up()
    for _ in range(300):
        route.publish(200)
    await world.settle()
    receiver.restore(backup)
    world.network.bandwidth = 20_000
    await world.until(lambda: sender.owes, "the refill does not begin")
    for _ in range(100):
        await asyncio.sleep(chance.uniform(0.3, 1))
        world.check_receipts_are_bounded()
        if not sender.owes:
            break
        world.befall("cut", sender)
    check(not sender.owes, "unrest", "the refill does not end")
    await world.settle()
    world.check_once_each(route.consumed())
    check(len(route.consumed()) == len(route.messages), "loss", f"only {len(route.consumed())} arrived")
    route.check_order([note.name for note in route.consumed()])


async def settings(world):
    """A shovel copies retained values to a site that is restored or replaced. It must end with the current ones."""
    chance, keys = world.chance, [b"config.%d" % number for number in range(5)]
    source, target = world.add_sites(2)
    ends = {"from": {"exchange": "amq.topic", "key": "config.#"}, "to": {"exchange": "amq.topic"}}
    dialler, other, end = chance.choice([(source, target, "to"), (target, source, "from")])
    ends[end]["remote"] = dialler.remote(other)
    dialler.add("shovels", "config", world.link_settings() | ends | {"keep_delivered": chance.choice(KEEPS)})
    world.expected_errors, backups = ERRORS_OF_A_RESTORE, []

    def act():
        name = f"m{len(world.bodies)}"
        body = b"" if chance.random() < 0.25 else name.encode()
        source.publish(name, Message("amq.topic", chance.choice(keys), body, persistent=True, retain=True))
        backups.append(target.back_up())

    await world.start()
    await world.settle()
    for _ in range(chance.randint(1, 2)):
        await world.storm(act, rounds=4)
        kept = chance.randint(1, len(backups)) if chance.random() < 0.7 else 0
        del backups[kept:]
        world.log(f"{target.name} is {'restored' if kept else 'replaced'}")
        target.restore(backups[-1]) if kept else target.wipe()
    await world.storm(act, rounds=chance.randint(0, 2))
    await world.settle()
    for key in keys:
        due, held = [[value.body for value in await site.retained(key)] for site in (source, target)]
        check(held == due, "divergence", f"{target.name} has {held} for {key}, not {due}")
    await world.check_rest()
