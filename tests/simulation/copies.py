"""The story of a dialler whose store is copied, so that two sites run under one name."""

import asyncio

from tests.simulation.loop import check
from tests.simulation.restores import ERRORS_OF_A_RESTORE
from tests.simulation.routes import KINDS, Route
from tests.simulation.site import Disk, Site


async def copies(world):
    """The first keeps the link through every fault. Once it has gone for good, the copy goes on as if restored."""
    chance = world.chance
    first, hub = world.add_sites(2)
    ends = chance.choice([(first, hub), (hub, first)])
    route = Route(world, "m", chance.choice(KINDS), *ends, first, world.link_settings())
    copy = Site(world, first.name)
    copy.file = first.file
    if not route.is_pushed:
        copy.consume(route.name)
    # After a goodbye, a crash or a step of the hub's clock can make the absence long enough for the copy to take over.
    world.faults = [fault for fault in world.faults if fault not in ("stop", "clock step")] or ["cut"]
    world.expected_errors, backups = ERRORS_OF_A_RESTORE, []

    def act():
        for _ in range(chance.randint(1, 3)):
            route.publish(at=chance.choice([first, copy]) if route.is_pushed else hub)
        backups.append(first.back_up())

    def check_arrivals(at, due):
        names = [note.name for note in route.consumed(at)]
        world.check_once_each(route.consumed(at))
        check(due <= set(names), "loss", f"{due - set(names)} never arrived")
        check(set(names) <= due, "trespass", f"{set(names) - due} came from the copy")
        return names

    await world.start()
    await world.settle()
    await world.storm(act, rounds=3)
    await world.settle()
    world.log("the copy starts")
    copy.disk, dials = Disk(chance.choice([*backups, first.back_up()]).rows), world.network.dials
    copy.start()
    await world.until(lambda: copy.is_up and world.network.dials > dials + 3, "the copy does not dial")
    check(hub.peers.by_site[first.name].copies, "trespass", "the hub does not know of the copy")
    await world.until(lambda: copy.peers.refused_as_copy, "the copy does not know that it is one", 1)

    world.others.append(copy)
    await world.storm(act, rounds=8)
    if chance.random() < 0.5:
        await world.until(lambda: first.is_up and hub.is_up, "a site is down")
        first.stop()
        await asyncio.sleep(0.5)
    await world.settle()
    route.check_order(check_arrivals(route.receiver, route.published()))

    world.log("the first stops for good")
    await world.until(lambda: copy.is_up, "the copy is down")
    due, first.stays_down = route.published(), True
    first.stop()
    world.sites[first.name], world.others = copy, []
    await world.settle()
    route.publish(at=copy if route.is_pushed else hub)
    await world.settle()
    check_arrivals(hub if route.is_pushed else copy, due | route.published(copy if route.is_pushed else hub))
    await world.check_rest()
