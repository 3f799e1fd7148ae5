"""The stories of several restores in turn, which chance would seldom put in the order that matters."""

from collections import Counter

from tests.simulation.loop import check
from tests.simulation.restores import ERRORS_OF_A_RESTORE
from tests.simulation.routes import SHOVELS, Route

ENOUGH = 70  # for the sender to let their receipts go


class Pair:
    """A shovel without dedup, which would hide repeats."""

    def __init__(self, world, kind=None, is_pushed=None, **more):
        chance = world.chance
        self.world, (self.sender, self.receiver) = world, world.add_sites(2)
        dialler = self.sender if (chance.random() < 0.5 if is_pushed is None else is_pushed) else self.receiver
        settings = world.link_settings((5, 20)) | {"dedup": "off", **more}
        self.route = Route(world, "m", kind or chance.choice(SHOVELS), self.sender, self.receiver, dialler, settings)
        world.expected_errors = ERRORS_OF_A_RESTORE

    async def start(self):
        await self.world.start()
        await self.world.settle()

    async def deliver(self, count):
        for _ in range(count):
            self.route.publish()
        await self.world.settle()
        await self.world.until(lambda: not self.world.waits_for_a_ping(), "a settlement is never told")

    def part(self, seconds):
        self.world.network.part(frozenset(self.world.sites), seconds)

    async def back_up_with(self, *messages, outage=1):
        """Publishes these, each given by its size and key, and returns a backup of the sender in which all wait."""
        self.part(outage)
        names = {self.route.publish(size, key=key) for size, key in messages}
        await self.world.until(lambda: names <= set(self.sender.confirmed), "nothing is confirmed")
        return self.sender.back_up()

    async def restore(self, site, backup):
        self.world.log(f"{site.name} is restored")
        site.restore(backup)
        await self.world.settle()

    async def judge(self, counted=False):
        """With `counted`, a message may be lost if the receiver shows that."""
        parked = [name for site in self.world.sites.values() for name in await site.take_parked()]
        arrived = Counter([note.name for note in self.route.consumed()] + parked)
        check(max(arrived.values()) == 1, "repeat", [name for name, count in arrived.items() if count > 1])
        lost, shown = self.route.published() - set(arrived), self.receiver.peers.by_site[self.sender.name].lost_here
        check(len(lost) <= (shown if counted else 0), "loss", f"{shown} counted, and lost: {sorted(lost)}")
        check(shown == len(lost), "miscount", f"{shown} counted, and lost: {sorted(lost)}")


async def parked(world):
    """The sender parks messages, and is put back to before that. Meanwhile the receiver may have gone back too."""
    chance, pair = world.chance, Pair(world, is_pushed=True)
    sender, receiver = pair.sender, pair.receiver
    receiver.file["limits"] = {"message_size": "4KiB"}
    await pair.start()
    early = receiver.back_up()
    backup = await pair.back_up_with(*chance.sample([(0, "home"), (0, "astray"), (5000, "home")] * 2, 5))
    await pair.deliver(ENOUGH)
    if chance.random() < 0.5:
        sender.crash()
    if chance.random() < 0.7:
        await pair.restore(receiver, early)
    if chance.random() < 0.5:  # so that what was too large passes at its next try
        receiver.restart_with(limits={})
    await world.settle()
    for _ in range(chance.randint(1, 2)):
        await pair.deliver(ENOUGH)
        await pair.restore(sender, backup)
    await pair.judge()


async def parked_in_a_refill(world):
    """A restored receiver refuses some that it once took. The sender may then be put back to before it parked them."""
    chance, pair = world.chance, Pair(world, is_pushed=True)
    sender, receiver = pair.sender, pair.receiver
    await pair.start()
    early = receiver.back_up()
    for _ in range(chance.randint(1, 3)):
        pair.route.publish(5000)
    await pair.deliver(ENOUGH)
    backup = sender.back_up()
    receiver.restart_with(limits={"message_size": "4KiB"})
    await pair.restore(receiver, early)
    await pair.deliver(chance.choice([0, 1, ENOUGH]))
    for _ in range(chance.randint(0, 2)):
        await pair.restore(sender, backup)
    sender.crash()
    await world.settle()
    await pair.judge(counted=True)


async def return_to_an_undone_past(world):
    """The sender is restored, and later put to a backup from the past that this has undone."""
    chance, pair = world.chance, Pair(world)
    await pair.start()
    await pair.deliver(chance.randint(0, 3))
    first = pair.sender.back_up()
    undone = await pair.back_up_with(*[(0, "home")] * chance.randint(1, ENOUGH))
    await world.settle()
    for backup in (first, undone):
        await pair.restore(pair.sender, backup)
        await pair.deliver(ENOUGH)
    await pair.judge()


async def losses(world):
    """Nothing is kept for a refill, and either site is put to any of its backups. Both must show the same loss."""
    chance, pair = world.chance, Pair(world, keep_delivered="off")
    sender, receiver, backups = pair.sender, pair.receiver, []
    await pair.start()
    for _ in range(4):
        backups += [(site, site.back_up()) for site in (sender, receiver)]
        await pair.deliver(chance.randint(1, 9))
        await pair.restore(*chance.choice(backups))
        here, there = receiver.peers.by_site[sender.name].lost_here, sender.peers.by_site[receiver.name].lost_there
        check(here == there, "miscount", f"{here} counted by the receiver and {there} by the sender")
