"""The faults, and the plan that a seed makes of them. Each site, peer and line has one at a time, so they overlap."""

import os
import random
import signal
import time
from typing import NamedTuple

from tests.soak import layout
from tests.soak.world import PATIENCE
from tests.support.faults import Faults
from tests.support.line import FROM_TARGET, TO_TARGET

LONG_RUN = 300
# The part of a long run in which a site is not restarted, so that a leak has time to show.
_SPARED = {"edge": (0, 0.5), "depot": (0.25, 0.75), "hub": (0.5, 1)}


class Fault(NamedTuple):
    target: str
    deal: object  # deals it, and returns once it is healed
    pause: float  # before it
    seconds: float

    @property
    def kind(self):
        return self.deal.__name__.replace("_", " ")


def kill(world, name, seconds):
    world.servers[name].kill()
    time.sleep(seconds / 2)
    world.servers[name].start(PATIENCE)


def kill_in_a_commit(world, name, seconds):
    with Faults(world.sites[name]).commits_held():
        time.sleep(seconds / 2)
        world.sites[name].kill()
    world.sites[name].start(PATIENCE)


def doubtful_commit(world, name, seconds):
    """It reaches the disk but reports a failure, and the site must exit."""
    site = world.sites[name]
    Faults(site).fail_commit(written=True)
    assert site.wait_for_exit(PATIENCE) == 1, f"{name} did not exit with 1 after a failed commit"
    site.start(PATIENCE)


def restart(world, name, seconds):
    world.sites[name].stop(PATIENCE)
    world.sites[name].start(PATIENCE)


def freeze(world, name, seconds):
    pid = world.servers[name].pid
    os.kill(pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


def full_disk(world, name, seconds):
    """At the edge SQLite's own writes fail. Elsewhere whole commits do."""
    if name == "edge":
        world.small_disk.fill_up()
        time.sleep(seconds)
        (world.small_disk.view / "filler").unlink()
    else:
        Faults(world.sites[name]).set_full(True)
        time.sleep(seconds)
        Faults(world.sites[name]).set_full(False)


def low_disk(world, name, seconds):
    Faults(world.sites[name]).set_free_space(900 << 10)
    time.sleep(seconds)
    Faults(world.sites[name]).set_free_space(None)


def reload(world, name, seconds):
    world.next_edition(name)
    answer = world.sites[name].http("POST", "/v1/reload", timeout=PATIENCE)
    assert answer.status == 200, f"{name} refused a reload: {answer.body}"
    assert answer.json()["changes"], f"a reload of {name} changed nothing"


def cut(world, name, seconds):
    world.lines[name].cut()
    time.sleep(seconds)
    world.lines[name].restore()


def stall(world, name, seconds):
    """What the line held arrives late, perhaps after its dialler has connected anew."""
    world.lines[name].stall()
    time.sleep(seconds)
    world.lines[name].restore()


def one_way_cut(world, name, seconds):
    """First what one side says is lost, and then what the other does."""
    line = world.lines[name]
    for direction in (FROM_TARGET, TO_TARGET):
        line.hold(direction)
        time.sleep(seconds / 4)
        line.reset()
        line.restore()
        time.sleep(seconds / 4)


def half_open(world, name, seconds):
    world.lines[name].drop_near_side()
    time.sleep(seconds)
    world.lines[name].reset()


def refusal(world, name, seconds):
    world.webhook.status = 503
    time.sleep(seconds)
    world.webhook.status = 200


def surge(world, name, seconds):
    """It is not healed: what it leaves in flight stays until the next."""
    world.surges[name].surge()
    time.sleep(seconds)


_ENDING_A_PROCESS = (kill, kill_in_a_commit, doubtful_commit, restart)


def plan(seed, seconds):
    """For each target, its faults in order. They are drawn from a deck, so that a short run has every kind too."""
    # Each deck comes with the longest pause between two faults.
    of_a_site = kill, kill_in_a_commit, doubtful_commit, freeze, full_disk, low_disk, reload
    decks = dict.fromkeys(layout.SITES, (of_a_site, 9))
    decks["edge"] = (kill, kill, restart, freeze, full_disk, reload), 9
    decks |= dict.fromkeys(layout.LINES, ((cut, stall, one_way_cut, half_open), 20))
    # RabbitMQ takes many seconds to start. nats-server confirms before it writes, so a kill would lose messages.
    decks["rabbit"] = ((freeze, freeze, kill), 120) if seconds >= LONG_RUN else ((freeze,), 40)
    decks["nats"] = (freeze,), 40
    decks["webhook"] = (refusal,), 40
    decks["devices"] = decks["flood"] = (surge,), 30
    return {target: list(_draw(target, *deck, seed, seconds)) for target, deck in decks.items()}


def _draw(target, deck, longest_pause, seed, seconds):
    rng, clock, cards = random.Random(f"{seed} {target}"), 0, []
    first, last = _SPARED.get(target, (0, 0)) if seconds >= LONG_RUN else (0, 0)
    while True:
        cards = cards or rng.sample(deck, len(deck))
        fault = Fault(target, cards.pop(), rng.uniform(1, longest_pause), rng.uniform(0.5, 6))
        if fault.deal in _ENDING_A_PROCESS and first * seconds <= clock + fault.pause < last * seconds:
            continue
        clock += fault.pause + _duration(fault)
        if clock > seconds:
            return
        yield fault


def _duration(fault):
    if fault.deal in (doubtful_commit, restart, reload):
        return 0.5
    if fault.deal in (kill, kill_in_a_commit):
        return fault.seconds / 2 + (10 if fault.target == "rabbit" else 0.5)
    return fault.seconds + (10 if fault.deal is surge else 0)
