"""One run: deal the faults, heal, drain and judge."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.soak import faults, health, layout, trends
from tests.soak.world import PATIENCE, World
from tests.support.wait import wait_until


@dataclass
class Outcome:
    tallies: list
    dealt: Counter = field(default_factory=Counter)
    samples: dict = field(default_factory=dict)  # by site
    nacks: list = field(default_factory=list)
    judges_peak: bool = True  # a fork has every module in its memory, needed or not

    def failures(self):
        growth = [
            f"{site}: {trend.measure} grows"
            for site, samples in self.samples.items()
            for trend in trends.trends(samples)
            if trend.grows
        ]
        excess = [
            f"{site}: memory peaked at {most / trends.MIB:.1f} MiB, past its limit of {layout.MEMORY_MIB}"
            for site, samples in self.samples.items()
            if self.judges_peak and (most := trends.most_memory(samples)) > layout.MEMORY_MIB * trends.MIB
        ]
        return [breach for tally in self.tallies for breach in tally.breaches()] + growth + excess + self.nacks


def soak(folder, seed, seconds, rate, say, forked=False):
    world = World(folder, seed, rate, forked)
    with world.cleanup:
        world.start()
        outcome = Outcome(world.tallies, judges_peak=not forked)
        with (folder / "faults.log").open("w", buffering=1) as log:
            _deal_all(world, faults.plan(seed, seconds), outcome, log, say)
        say("Healed. Draining.")
        try:
            _end_surges(world)
            _drain(world)
            _inspect(world, outcome)
        except (AssertionError, OSError) as error:
            outcome.nacks.append(f"{error}\n{world.describe()}")
        _sample(world, outcome)
        world.stop_applications()
        outcome.dealt["regular cut", layout.SLOW_LINE] = world.lines[layout.SLOW_LINE].cuts
        outcome.nacks += world.crashes()
    return outcome


def _deal_all(world, plan, outcome, log, say):
    ending = threading.Event()

    def deal(its_faults):
        for fault in its_faults:
            if ending.wait(fault.pause):
                return
            counts = " ".join(f"{each.outbox.name}={each.outbox.confirmed}" for each in world.publishers)
            log.write(
                f"{time.strftime('%T')} {fault.kind}, {fault.target}, {fault.seconds:.1f} s; confirmed: {counts}\n"
            )
            try:
                site = world.sites.get(fault.target)
                assert not site or site.is_running, "it had exited by itself"
                fault.deal(world, fault.target, fault.seconds)
            except (AssertionError, OSError) as error:
                outcome.nacks.append(f"{fault.kind} of {fault.target}: {error}")
                ending.set()
            outcome.dealt[fault.kind, fault.target] += 1

    with ThreadPoolExecutor(len(plan)) as pool:
        dealers = [pool.submit(deal, each) for each in plan.values()]
        try:
            _watch(world, dealers, outcome, say)
        finally:
            ending.set()
    for dealer in dealers:
        dealer.result()


def _sample(world, outcome):
    for name, site in world.sites.items():
        if sample := trends.sample(site):
            outcome.samples.setdefault(name, []).append(sample)


def _watch(world, dealers, outcome, say):
    start, minutes = time.monotonic(), 0
    while not all(dealer.done() for dealer in dealers):
        _sample(world, outcome)
        if time.monotonic() - start >= 60 * (minutes + 1):
            minutes += 1
            confirmed = sum(each.outbox.confirmed for each in world.publishers)
            behind, name = max((each.outbox.confirmed - 1 - each.highest, each.name) for each in world.tallies)
            say(f"{minutes} min: {outcome.dealt.total()} faults, {confirmed:,} confirmed, {behind:,} behind on {name}")
        time.sleep(0.5)


def _end_surges(world):
    """While the last surges are left in flight, every publisher must get through, and the sites must say what waits."""
    for surge in world.surges.values():
        before = surge.outbox.sent
        _await(
            world, "a last surge", lambda surge=surge, before=before: surge.surge() or surge.outbox.confirmed > before
        )
    _await_confirms(world)
    _await_agreement(world, health.with_a_flood_held_up)
    for surge in world.surges.values():
        _await(world, "the surges to arrive", lambda surge=surge: surge.collect() or surge.is_complete)


def _await_confirms(world):
    for each in world.publishers:
        each.goal = each.outbox.sent + 1
    _await(world, "the last confirms", lambda: all(each.is_done for each in world.publishers))


def _await_agreement(world, disagreements):
    def ask():
        return disagreements(world.statuses())

    wait_until(lambda: not ask(), PATIENCE, "the sites' health to agree with the ledger", show=ask)


def _drain(world):
    """Twice, for the second round's messages come behind any repeat that was still on its way in the first."""
    for _ in range(2):
        _await_confirms(world)
        _await(world, "the links to drain", world.links_are_idle)
        _await(world, "the last messages", lambda: all(map(_has_the_last, world.tallies)))


def _has_the_last(tally):
    if "reordered" in tally.promise.allows:
        return tally.is_complete
    return tally.highest == tally.outbox.confirmed - 1


def _await(world, what, is_done):
    """Waits for as long as messages keep arriving."""
    arrived, deadline = -1, 0
    while not is_done():
        if (now := sum(tally.arrived for tally in world.tallies)) > arrived:
            arrived, deadline = now, time.monotonic() + PATIENCE
        assert time.monotonic() < deadline, f"nothing moved for {PATIENCE} s while waiting for {what}"
        time.sleep(0.25)


def _inspect(world, outcome):
    _await_agreement(world, health.at_rest)
    for name, link in world.links().items():
        if link["parked"]:
            outcome.nacks.append(f"{name} parked {link['parked']} messages")
        if not link["moved"] and not link["duplicates"]:
            outcome.nacks.append(f"{name} carried nothing")
    if not world.lines[layout.SLOW_LINE].cuts:
        outcome.nacks.append("the slow line was never cut")
    for outbox in (each.outbox for each in world.publishers):
        if outbox.large and not outbox.large_confirmed:
            outcome.nacks.append(f"{outbox.name} carried no large message")
    world.stop_applications()
    for site in world.sites.values():
        site.stop(PATIENCE)
