"""The story of several links that share a slow line."""

import asyncio

from tests.simulation.loop import check
from tests.simulation.routes import KINDS, SHOVELS, Route

_ALARM_SECONDS = 2.0
_CUT_EVERY = 2.0


async def slow_lines(world):
    """Readings and files go one way with alarms among them, and orders the other."""
    chance, network = world.chance, world.network
    near, far = world.add_sites(2)
    dialler, linger = chance.choice([near, far]), chance.choice([0, 0, 0.3, 1.5])
    network.bandwidth = bandwidth = chance.choice([8_000, 8_000, 30_000, 100_000])

    def route(name, kinds, sender, receiver, priority):
        settings = world.link_settings((2, 20, 100)) | {"priority": priority}
        return Route(world, name, chance.choice(kinds), sender, receiver, dialler, settings, f"{int(linger * 1000)}ms")

    bulk = route("bulk", KINDS, near, far, chance.choice([2, 5]))
    alarms = route("alarm", (*SHOVELS, "federation"), near, far, 9)
    orders = route("order", KINDS, far, near, 5)

    def act():
        some = chance.choice([bulk, bulk, alarms, orders])
        for _ in range(chance.randint(1, 3)):
            some.publish(chance.choice([0, 0, 100, 600, 3000, 3000, bandwidth // 2]) if some is not alarms else 0)

    async def arrival(some, name, seconds):
        await world.until(lambda: name in [note.name for note in some.consumed()], f"{name} is late", seconds)

    await world.start()
    await world.settle()
    await arrival(orders, orders.publish(), linger + 1)

    # On a line that works, nothing times out, and nothing holds up an alarm.
    dials = network.dials
    for size in chance.choice([[4 * bandwidth], [bandwidth // 10] * 40]):
        bulk.publish(size)
    await asyncio.sleep(chance.uniform(0, 1.5))
    await arrival(alarms, alarms.publish(), _ALARM_SECONDS)
    await world.settle()
    check(network.dials == dials, "unrest", "a connection that worked was given up")

    # This one takes longer than any connection lasts.
    name = bulk.publish(int(2 * _CUT_EVERY * bandwidth))
    for _ in range(8):
        await asyncio.sleep(_CUT_EVERY)
        if bulk.consumed()[-1].name != name:
            network.part(frozenset(world.sites), 0)
        else:
            break
    await arrival(bulk, name, 0)

    await world.storm(act, rounds=8)
    await world.settle()
    world.check_confirms()
    for some in (bulk, alarms, orders):
        names = [note.name for note in some.consumed()]
        world.check_once_each(some.consumed())
        check(some.published() <= set(names), "loss", f"{some.published() - set(names)} never arrived")
        some.check_order(names)
    await world.check_rest()


async def slowing_line(world):
    """A fast line becomes so slow that its packets take longer than the timeout. They must get smaller."""
    chance, (near, far) = world.chance, world.add_sites(2)
    route = Route(world, "m", chance.choice(SHOVELS), near, far, chance.choice([near, far]), world.link_settings((20,)))
    await world.start()
    for bandwidth, count in ((1e6, 100), (chance.choice([1000, 1500, 2000]), 20)):
        await world.settle()
        world.network.bandwidth = bandwidth
        for _ in range(count):
            route.publish(1000)
        await world.until(lambda: len(route.consumed()) >= len(route.messages), "nothing gets through")
    world.check_once_each(route.consumed())
