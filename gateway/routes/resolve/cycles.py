"""Finds shovels that feed each other, as far as the file tells.

Keys count: sending `sensors/#` to a remote and fetching `commands/#` from it is not a cycle.

This compares patterns, and so covers every key. `crossdock check` finds cycles between sites by running their cores
with sample keys instead. That is too slow for each start and reload, and misses a cycle that changes the key.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from broker.model.settings import BUILT_IN_EXCHANGES, ExchangeType
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import overlap
from gateway.routes.model import Shovel, ShovelDestination, ShovelSource, VhostRoutes
from gateway.routes.template import KeyRenderer

_Words = tuple[bytes, ...]  # a pattern


class _Node(NamedTuple):
    """A queue or an exchange, here or at a remote."""

    remote: str | None
    vhost: str
    is_queue: bool
    name: str


def find_cycles(site: str, vhosts: Mapping[str, VhostRoutes]) -> Iterator[list[str]]:
    """Each cycle as the names of its shovels, in the order a message takes. No shovel is listed twice."""
    shovels = [shovel for vhost in vhosts.values() for shovel in vhost.shovels.values()]
    graph = _Graph(vhosts, shovels)
    feeders: dict[str, list[str]] = {shovel.name: [] for shovel in shovels}
    for shovel in shovels:
        for fed in sorted({name for keys in _keys_sent(shovel, site) for name in graph.reached(shovel, keys)}):
            feeders[fed].append(shovel.name)
    while True:
        try:
            TopologicalSorter(feeders).prepare()
            return
        except CycleError as error:
            cycle: list[str] = error.args[1][:-1]
        yield cycle
        for name in cycle:
            del feeders[name]


class _Graph:
    """The bindings between queues and exchanges, and the shovels that read each."""

    def __init__(self, vhosts: Mapping[str, VhostRoutes], shovels: list[Shovel]) -> None:
        self._vhosts = vhosts
        self._onward: dict[_Node, list[tuple[_Words, _Node]]] = defaultdict(list)
        self._readers: dict[_Node, list[tuple[_Words, str]]] = defaultdict(list)
        for name, vhost in vhosts.items():
            for binding in vhost.bindings:
                source = _Node(None, name, False, binding.source)
                target = _Node(None, name, not binding.to_exchange, binding.destination)
                self._onward[source].append((self._selector(source, binding.key), target))
            for exchange, settings in vhost.exchanges.items():
                if settings.alternate:
                    target = _Node(None, name, False, settings.alternate)
                    self._onward[_Node(None, name, False, exchange)].append(((REST,), target))
        for shovel in shovels:
            source = _node(shovel.source)
            for key in _keys_taken(shovel.source):
                self._readers[source].append((self._selector(source, key), shovel.name))
            if source.is_queue:
                default_exchange = source._replace(is_queue=False, name="")
                self._onward[default_exchange].append((_words(source.name.encode()), source))

    def _selector(self, node: _Node, key: bytes) -> _Words:
        declared = self._vhosts[node.vhost].exchanges.get(node.name) if node.remote is None else None
        exchange_type = declared.type if declared else BUILT_IN_EXCHANGES.get(node.name)
        return (REST,) if exchange_type in (ExchangeType.FANOUT, ExchangeType.HEADERS) else _words(key)

    def reached(self, shovel: Shovel, keys: _Words) -> Iterator[str]:
        """The shovels that may take what this one delivers with these keys."""
        to = shovel.destination
        buffers = () if to.partition is None else to.partition.buffers.values()
        waiting = [_Node(None, to.vhost, True, buffer) for buffer in buffers] or [_node(to)]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            yield from (name for wanted, name in self._readers.get(node, ()) if overlap(keys, wanted))
            for wanted, target in self._onward.get(node, ()):
                if target not in seen and overlap(keys, wanted):
                    seen.add(target)
                    waiting.append(target)


def _node(end: ShovelSource | ShovelDestination) -> _Node:
    remote = end.remote.urls[0].address if end.remote else None
    if end.exchange is not None:
        return _Node(remote, end.vhost, False, end.exchange)
    return _Node(remote, end.vhost, True, end.queue or end.stream or (end.address.text if end.address else ""))


def _words(key: bytes) -> _Words:
    return tuple(key.split(b"."))


def _keys_taken(source: ShovelSource) -> list[bytes]:
    return [pattern.binding_key for pattern in source.patterns] or [REST]


def _keys_sent(shovel: Shovel, site: str) -> Iterator[_Words]:
    """Rendering a pattern as if it were a key gives the pattern of the keys that come out."""
    source = shovel.source
    for index, key in enumerate(_keys_taken(source)):
        renderer = KeyRenderer(shovel.destination.template, source.patterns[index : index + 1])
        sent = renderer.render(key.replace(LITERAL, b""), ONE.decode() if source.remote else site)
        yield tuple(REST if REST in word else ONE if ONE in word else word for word in _words(sent))
