"""The stories in which messages move: shovels, federated queues, and two sites short of disk."""

import asyncio
from itertools import count

from broker.model.message import Message
from tests.simulation.loop import check
from tests.simulation.topologies import SHAPES, federate, neighbours

_TIGHT = {"max_length": 2, "overflow": "reject"}
_KIB = 1024


def _shovel(world, name, source, source_end, target, target_end):
    """Any site may run it, also one that is at neither end."""
    owner = world.chance.choice([source, target, source, target, *world.sites.values()])

    def end(site, fields):
        return fields if site is owner else {"remote": owner.remote(site), **fields}

    ends = {"from": end(source, source_end), "to": end(target, target_end)}
    owner.add("shovels", name, {**world.link_settings(), **ends})


def _check_all_arrived(world, consumed):
    world.check_once_each(consumed)
    names = {note.name for note in consumed}
    for name, note in world.published().items():
        check(name in names or note.outcome == "refused", "loss", f"{name} of {note.site} never arrived")


async def shovels(world):
    """A line of shovels. At its end are two queues, and on the way rivals that take some of the messages."""
    chance, numbers = world.chance, count()
    sites = world.add_sites(chance.randint(2, 3))
    stops = [sites[0], *(chance.choice(sites) if chance.random() < 0.2 else site for site in sites[1:])]
    first, last, rivals = stops[0], stops[-1], []
    is_copied, has_ids = chance.random() < 0.3, chance.random() < 0.3
    first.add("exchanges", "in", {"type": "topic", **({"dedup": "1h"} if has_ids else {})})
    last.add("exchanges", "out", "fanout")
    for number, site in enumerate(stops[:-1]):
        source = {"exchange": "in", "key": "#"} if is_copied and not number else {"queue": f"stop{number}"}
        target = {"exchange": "out"} if number == len(stops) - 2 else {"queue": f"stop{number + 1}"}
        _shovel(world, f"leg{number}", site, source, stops[number + 1], target)
        if "queue" not in source:
            continue
        settings = {} if number else {"bind": {"exchange": "in", "key": "#"}}
        rival = chance.choice(["none", "full", "consumer", "expiry", "overflow"])
        if rival == "consumer":
            rivals.append(source["queue"])
            site.consume(source["queue"], 1, 0.1)
        elif rival == "full":
            settings |= _TIGHT
        elif rival != "none":
            rivals.append(f"dead{number}")
            settings |= {"ttl": "300ms"} if rival == "expiry" else {"max_length": 3}
            settings["dead_letter"] = {"exchange": "amq.direct", "key": rivals[-1]}
            site.add("queues", rivals[-1], {"bind": {"exchange": "amq.direct", "key": rivals[-1]}})
            site.consume(rivals[-1])
        site.add("queues", source["queue"], settings)
    for queue in ("left", "right"):
        is_tight = chance.random() < 0.4
        last.add("queues", queue, {"bind": {"exchange": "out"}, **(_TIGHT if is_tight else {})})
        last.consume(queue, *((1, chance.choice([0.005, 0.03])) if is_tight else ()))

    def act():
        for _ in range(chance.randint(1, 4)):
            name = f"m{next(numbers)}"
            message = Message("in", b"k", name.encode(), id=name.encode() if has_ids else b"", persistent=True)
            first.publish(name, message)
            if has_ids:  # an impatient publisher
                world.loop.outside(chance.uniform(0, 0.03), first.publish, name, message)

    await world.start()
    await world.settle()
    await world.storm(act, rounds=14)
    await world.settle()
    world.check_confirms()
    for queue in ("left", "right"):
        _check_all_arrived(world, [note for note in world.consumed() if note.queue in (queue, *rivals)])
        # What a rival gives back at a crash is passed on late.
        if not any(rival.startswith("stop") for rival in rivals):
            world.check_order([note for note in world.consumed() if note.queue == queue])
    await world.check_rest()


async def shovels_on_half_open_lines(world):
    world.faults = ["half-open"]
    await shovels(world)


async def federated_queues(world):
    """One queue of jobs at every site, with workers that come and go."""
    chance, numbers = world.chance, count()
    pairs = neighbours(world, chance.choice(SHAPES))
    edges = [edge for pair in pairs for edge in federate(world, pair, {"queue": "jobs"})]
    sites = list(world.sites.values())
    for site in sites:
        site.add("queues", "jobs", _TIGHT | {"max_length": 8} if chance.random() < 0.2 else {})

    def act():
        site = chance.choice(sites)
        if chance.random() < 0.65:
            for name in [f"m{next(numbers)}" for _ in range(chance.randint(1, 4))]:
                site.publish(name, Message("", b"jobs", name.encode(), persistent=True))
        elif "jobs" in site.workers:
            site.stop_consuming("jobs")
        else:
            site.consume("jobs", chance.randint(1, 4), chance.choice([0, 0.02, 0.1]))

    await world.start()
    await world.storm(act)
    await world.settle()
    for edge in edges:
        waiting = world.sites[edge.source].vhost.queues["jobs"].backlog.count
        is_idle = "jobs" in world.sites[edge.target].workers
        check(not (waiting and is_idle), "idleness", f"{waiting} jobs wait at {edge.source}, beside {edge.target}")
    await world.check_rest()
    for site in sites:
        if "jobs" not in site.workers:
            site.consume("jobs")
    await world.settle()
    world.check_confirms()
    _check_all_arrived(world, world.consumed())


async def full_disks(world):
    """Two sites fill their disks with messages for each other while the line is down."""
    sites, numbers = world.add_sites(2), count()
    for site, other in (sites, sites[::-1]):
        site.file["limits"] = {"disk_free": "256KiB"}
        site.disk.capacity = (256 + 96) * _KIB
        site.add("queues", "outbox", {})
        site.add("queues", "inbox", {})
        site.consume("inbox")
        _shovel(world, f"to-{other.name}", site, {"queue": "outbox"}, other, {"queue": "inbox"})

    def act():
        for site in sites:
            name = f"m{next(numbers)}"
            body = f"{name} ".encode() + world.chance.randbytes(4 * _KIB)
            site.publish(name, Message("", b"outbox", body, persistent=True))

    await world.start()
    await world.settle()
    world.network.part(frozenset(world.sites), 3)
    for _ in range(55):
        act()
        await asyncio.sleep(0.05)
    check(
        all(site.broker.backpressure.held_back or site.broker.backpressure.blocked for site in sites),
        "error",
        "the publishers were not blocked",
    )
    await world.storm(act, rounds=5)
    await world.settle()
    world.check_confirms()
    _check_all_arrived(world, world.consumed())
    world.check_order(world.consumed())
    await world.check_rest()
