"""The cached routes of one vhost, each of which stays until a change can affect it."""

from typing import Final

from broker.model.key_index import KeyIndex, index_cost, is_plain
from broker.model.settings import ExchangeType
from broker.routing.exchange import Edge, Exchange, Route

# Roughly the bytes that the routes and their indexes may take. Past that, all are forgotten.
CACHE_BYTES: Final = 12 << 20
_ROUTE_BYTES: Final = 500
_CROSSING_BYTES: Final = 300
_LEFT_BYTES: Final = 64  # a table does not shrink when an entry goes


class RouteCache:
    """A route is in `routes` of the exchange where it starts, and in `crossings` of each other that it passes."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self.most_bytes = most_bytes
        self._bytes = 0
        self._passed: set[Exchange] = set()
        self._indexes: dict[Exchange, KeyIndex] = {}  # of the keys that pass it, once a wildcard has asked for them

    def keep(self, key: bytes, route: Route, passed: list[Exchange]) -> None:
        """`passed` begins with the exchange that was published to."""
        if self._bytes > self.most_bytes:
            self.clear()
        start = passed[0]
        self._drop(start, key)
        start.routes[key], route.passed = route, passed
        for exchange in passed:
            self._passed.add(exchange)
            if exchange is not start:
                exchange.crossings.setdefault(key, set()).add(start)
            if (index := self._indexes.get(exchange)) is not None:
                index.add(key)
        self._bytes += _cost(key, route)

    def clear(self) -> None:
        for exchange in self._passed:
            exchange.routes.clear()
            exchange.crossings.clear()
        self._passed.clear()
        self._indexes.clear()
        self._bytes = 0

    def forget_key(self, exchange: Exchange, key: bytes) -> None:
        """The routes by which this key passes the exchange."""
        self._drop(exchange, key)
        for start in list(exchange.crossings.get(key, ())):
            self._drop(start, key)

    def forget_exchange(self, exchange: Exchange) -> None:
        """All routes that pass it."""
        self._indexes.pop(exchange, None)
        self._passed.discard(exchange)
        for key in [*exchange.routes, *exchange.crossings]:
            self.forget_key(exchange, key)

    def forget_edge(self, exchange: Exchange, edge: Edge) -> None:
        """The routes that this binding or live subscription is, or would be, a part of."""
        if not exchange.routes and not exchange.crossings:
            return
        kind, pattern = exchange.kind_of(edge), edge.binding.key
        if kind is ExchangeType.FANOUT or kind is ExchangeType.HEADERS:
            self.forget_exchange(exchange)
        elif kind is ExchangeType.DIRECT or is_plain(pattern):
            self.forget_key(exchange, pattern)
        else:
            if exchange not in self._indexes:
                self._indexes[exchange] = KeyIndex([*exchange.routes, *exchange.crossings])
            for key in self._indexes[exchange].matching(pattern):
                self.forget_key(exchange, key)

    def _drop(self, start: Exchange, key: bytes) -> None:
        route = start.routes.pop(key, None)
        if route is None:
            return
        for exchange in route.passed:
            if exchange is not start:
                exchange.crossings[key].remove(start)
                if not exchange.crossings[key]:
                    del exchange.crossings[key]
            index = self._indexes.get(exchange)
            if index is not None and key not in exchange.routes and key not in exchange.crossings:
                index.discard(key)
        self._bytes -= _cost(key, route) - _LEFT_BYTES * len(route.passed)


def _cost(key: bytes, route: Route) -> int:
    targets = len(route.queues) + len(route.streams) + len(route.live_subscriptions)
    for group in route.groups:
        targets += len(group) + 8
    passed = len(route.passed)
    return _ROUTE_BYTES + len(key) + 8 * targets + passed * index_cost(key) + (passed - 1) * _CROSSING_BYTES
