"""Random sites, and federation between them."""

from itertools import combinations, pairwise
from typing import NamedTuple

TREES = ("pair", "chain", "star")
SHAPES = (*TREES, "ring", "ring", "mesh", "mesh", "kite")


class Edge(NamedTuple):
    source: str
    target: str
    patterns: list
    max_hops: int | None


def neighbours(world, shape):
    chance = world.chance
    sites = world.add_sites({"pair": 2, "kite": chance.randint(4, 5)}.get(shape) or chance.randint(3, 5))
    if shape == "star":
        return [(sites[0], leaf) for leaf in sites[1:]]
    if shape == "mesh":
        return [pair for pair in combinations(sites, 2) if len(sites) < 5 or chance.random() < 0.7]
    chain = list(pairwise(sites))
    # A kite is a triangle with a tail: two ways of different lengths, and then further to go.
    return [*chain, (sites[0], sites[2 if shape == "kite" else -1])] if shape in ("ring", "kite") else chain


def federate(world, pair, settings):
    """Either may dial. Returns the directions in which messages flow."""
    dialler, other = world.chance.sample(pair, 2)
    direction = settings.get("direction") or world.chance.choice(["pull", "push", "both", "both", "both"])
    settings = {**world.link_settings(), "remote": dialler.remote(other), "direction": direction, **settings}
    dialler.add("federation", f"with-{other.name}", settings)
    ends = {"pull": [(other, dialler)], "push": [(dialler, other)], "both": [(other, dialler), (dialler, other)]}
    return [Edge(a.name, b.name, settings.get("key", []), settings.get("max_hops")) for a, b in ends[direction]]


def matches(pattern, key):
    """Of two lists of words."""
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(matches(pattern[1:], key[start:]) for start in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and matches(pattern[1:], key[1:])


def reach(edges, origin, key):
    """The sites to which a message may go."""
    hops, waiting = {origin: 0}, [origin]
    for site in waiting:
        for edge in edges:
            is_open = edge.source == site and (edge.max_hops is None or hops[site] < edge.max_hops)
            is_within = not edge.patterns or any(matches(p.split("."), key.split(".")) for p in edge.patterns)
            if is_open and is_within and edge.target not in hops:
                hops[edge.target] = hops[site] + 1
                waiting.append(edge.target)
    return set(hops)
