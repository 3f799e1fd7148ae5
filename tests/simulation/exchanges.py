"""The story of one exchange that is federated across all sites."""

import asyncio
from typing import NamedTuple

from broker.federation import seen
from broker.model.message import Message
from broker.model.properties import Properties, encode_neutral
from broker.model.settings import Binding
from broker.store.retained_values import NO_VERSION
from tests.simulation.loop import check
from tests.simulation.site import name_of
from tests.simulation.topologies import SHAPES, TREES, federate, matches, neighbours, reach

KEYS = ("a.x", "a.y", "b.x", "b.y.z")
PATTERNS = ("#", "#", "a.*", "*.x", "b.#", "a.x", "#.z", "*.y.#")
COLOURS = ("red", "blue")
_FEW_RUNS, _RUNS_PER_CHUNK = 2, 2


class Sent(NamedTuple):
    key: str
    colour: str
    is_clear: bool
    is_probe: bool


class Exchanges:
    """Each site has a `steady` queue, bound all along, and a `fickle` one whose bindings come and go."""

    def __init__(self, world, shapes=SHAPES, retains=None, limits_hops=None, forgets=None, is_wide_open=False):
        chance = world.chance

        def draw(given, odds):
            return chance.random() < odds if given is None else given

        self.world, self.chance = world, chance
        self.retains, self.limits_hops, self.forgets = draw(retains, 0.3), draw(limits_hops, 0.3), draw(forgets, 0.15)
        self.kind = "topic" if self.retains else chance.choice(["topic", "topic", "direct", "fanout", "headers"])
        self.exchange = "amq.topic" if self.retains else "events"
        self.sent, self.edges, self.steady = {}, [], {}
        shape, has_patterns, self.reuses_ids = chance.choice(shapes), chance.random() < 0.35, chance.random() < 0.3
        has_patterns |= self.forgets  # so that a late copy may be the only one
        usual_hops = chance.randint(2 if is_wide_open else 1, 3)
        for pair in neighbours(world, shape):
            settings = {"exchange": self.exchange} | ({"dedup": "off"} if self.reuses_ids else {})
            if is_wide_open:
                settings["direction"] = "both"
            elif has_patterns and chance.random() < 0.6:
                settings["key"] = chance.sample(PATTERNS[1:], chance.randint(1, 2))
            if self.limits_hops and chance.random() < 0.6:
                settings["max_hops"] = chance.choice([usual_hops, usual_hops, usual_hops, 4])
            if shape in TREES and chance.random() < 0.2:  # a ring of full buffers that all refuse would wait for ever
                settings["buffer"] = {"max_length": 3, "overflow": "reject"}
            self.edges += federate(world, pair, settings)
        self.sites = list(world.sites.values())
        self.reach = {(origin, key): reach(self.edges, origin, key) for origin in world.sites for key in KEYS}
        for site in self.sites:
            self._furnish(site)
        if self.forgets:
            world.shrink(seen, "MAX_RUNS", _FEW_RUNS)
            world.shrink(seen, "_RUNS_PER_CHUNK", _RUNS_PER_CHUNK)

    async def play(self):
        world = self.world
        await world.start()
        for _ in range(4 * self.retains):  # values that the others can only learn from a snapshot
            self._publish(self.chance.choice(self.sites), self.chance.choice(KEYS), retain=True)
            await asyncio.sleep(0.03)
        early = set(self.sent)
        for site in self.sites:
            for wish in self.steady[site.name]:
                site.do(site.session.bind, self._binding("steady", wish))
        await world.settle()
        await world.storm(self._act)
        await world.settle()
        for site in self.sites:
            for key in self.chance.sample(KEYS, 2):
                self._publish(site, key, is_probe=True)
        await world.settle()
        await self._check_deliveries(early)
        if self.retains and not self.limits_hops and not self.forgets:
            await self._check_retained()
        await self._check_wants_die_out()
        await world.check_rest()
        await self._check_nothing_unwanted_crosses()
        for site in self.sites:
            runs = sum(federated.seen.runs for federated in site.vhost.federation.federated_exchanges.values())
            most = seen.MAX_RUNS + _RUNS_PER_CHUNK * len(self.sites)
            check(runs <= most, "leak", f"{site.name} remembers {runs} runs of serials")

    def _furnish(self, site):
        chance = self.chance
        if not self.retains:
            site.add("exchanges", self.exchange, self.kind)
        self.steady[site.name] = [self._wish() for _ in range(chance.choice([0, 1, 1, 2]))]
        is_tight = chance.random() < 0.25
        site.add("queues", "steady", {"max_length": 2, "overflow": "reject"} if is_tight else {})
        site.add("queues", "fickle", {})
        site.consume("steady", *((1, 0.04) if is_tight else ()))
        site.consume("fickle")

    def _wish(self):
        return self.chance.choice({"direct": KEYS, "headers": COLOURS}.get(self.kind, PATTERNS))

    def _binding(self, queue, wish):
        return Binding(self.exchange, queue, wish.encode(), arguments={"colour": wish} if wish in COLOURS else {})

    def _wants(self, wish, sent):
        if self.kind == "topic":
            return matches(wish.split("."), sent.key.split("."))
        return self.kind == "fanout" or wish in (sent.key, sent.colour)

    def _act(self):
        chance = self.chance
        site = chance.choice(self.sites)
        if chance.random() < 0.75:
            for _ in range(chance.randint(1, 3)):
                self._publish(site, chance.choice(KEYS), retain=self.retains and chance.random() < 0.5)
        elif site.is_up:
            bound = site.session.bindings_to("fickle")
            if bound and chance.random() < 0.6:
                call, binding = site.session.unbind, chance.choice(bound)
            else:
                call, binding = site.session.bind, self._binding("fickle", self._wish())
            self.world.log(f"{site.name}: {call.__name__} {binding.key}")
            site.do(call, binding)

    def _publish(self, site, key, retain=False, is_probe=False):
        chance, name = self.chance, f"m{len(self.sent)}"
        sent = self.sent[name] = Sent(key, chance.choice(COLOURS), retain and chance.random() < 0.3, is_probe)
        message = Message(
            self.exchange,
            key.encode(),
            b"" if sent.is_clear else f"{name} {key}".encode(),
            properties=encode_neutral(Properties(headers={"colour": sent.colour})),
            id=b"%d" % chance.randrange(5) if self.reuses_ids else b"",
            persistent=True,
            retain=retain,
        )
        self.world.log(f"{name} is {sent}, retain={retain}")
        site.publish(name, message)

    async def _check_deliveries(self, early):
        world = self.world
        world.check_confirms()
        published, parked = world.published(), {name for site in self.sites for name in await site.take_parked()}
        check(self.forgets or not parked, "loss", f"{parked} were parked")
        for site in self.sites:
            for queue in ("steady", "fickle"):
                consumed = [note for note in world.consumed() if note.name and note[::2] == (site.name, queue)]
                world.check_once_each(consumed)
                # A snapshot has the current values in the order of their keys.
                world.check_order([note for note in consumed if not published[note.name].version])
                names, wishes = {note.name for note in consumed}, site.session.bindings_to(queue)
                for name, note in published.items():
                    sent = self.sent[name]
                    is_in_reach = site.name in self.reach[note.site, sent.key]
                    check(is_in_reach or name not in names, "trespass", f"{name} of {note.site} got to {site.name}")
                    is_owed = (
                        is_in_reach
                        and (queue == "steady" or sent.is_probe)
                        and any(self._wants(binding.key.decode(), sent) for binding in wishes)
                        and not (sent.is_clear or note.outcome == "refused" or name in early or name in parked)
                    )
                    check(name in names or not is_owed, "loss", f"{name} of {note.site} is not in {site.name}/{queue}")

    async def _check_retained(self):
        world = self.world
        values = []
        for name, note in world.published().items():
            place = (note.site, self.sent[name].key)
            if note.version == list(NO_VERSION):  # a clear at a site that no link has reached leaves no trace
                values = [value for value in values if value[:2] != place]
            elif note.version:
                values.append((*place, note.version, "" if self.sent[name].is_clear else name))
        await self._compare_retained(values)
        wiped = self.chance.choice(self.sites)
        values = [
            (site.name, key, *self._best(values, site, key)) for site in self.sites if site is not wiped for key in KEYS
        ]
        wiped.wipe()
        await world.settle()
        await self._compare_retained(values)

    def _best(self, values, site, key):
        reaching = (value for value in values if value[1] == key and site.name in self.reach[value[0], key])
        return max((value[2:] for value in reaching), default=([], ""))

    async def _compare_retained(self, values):
        for site in self.sites:
            for key in KEYS:
                held = "".join(map(name_of, await site.retained(key.encode())))
                best = self._best(values, site, key)
                check(held == best[1], "divergence", f"{site.name} has {held!r} for {key}, not {best}")

    async def _check_wants_die_out(self):
        world = self.world
        for site in self.chance.sample(self.sites, len(self.sites)):
            for binding in site.session.bindings_to("steady") + site.session.bindings_to("fickle"):
                site.do(site.session.unbind, binding)
        world.log(world.network.disturb("cut"))
        await world.outlast_grace()
        for site in self.sites:
            for federated in site.vhost.federation.federated_exchanges.values():
                left = [
                    downstream.selectors for downstream in federated.downstreams.values() if downstream.selectors
                ] or federated.interest._learned
                check(not left, "stale want", f"{site.name} still believes in {left}")

    async def _check_nothing_unwanted_crosses(self):
        world, before = self.world, self.world.network.busy_at
        for site in self.sites:
            self._publish(site, self.chance.choice(KEYS))
        await asyncio.sleep(0.2)
        check(world.network.busy_at == before, "trespass", f"nobody wants {world.network.last_frame}")


def story(**traits):
    return lambda world: Exchanges(world, **traits).play()
