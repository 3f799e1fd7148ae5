"""Finding where a message goes in one vhost. Nothing here changes a queue."""

from collections.abc import Callable, Container
from contextlib import suppress

from broker.model.message import Message
from broker.model.reply_addresses import REPLY_PREFIXES
from broker.model.settings import ExchangeType
from broker.queues.queue import Queue
from broker.routing.exchange import Exchange, LiveSubscription, Place, Route
from broker.routing.route_cache import RouteCache
from broker.streams.stream import Stream


class Router:
    """Follows bindings from an exchange to queues and live subscriptions, and caches the routes."""

    def __init__(self) -> None:
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, Queue] = {}
        self.streams: dict[str, Stream] = {}  # no name is both a queue's and a stream's
        self.reply_live_subscriptions: dict[str, LiveSubscription] = {}
        self.return_addresses: Container[tuple[str, bytes]] = ()  # whose replies go to other sites
        self.cache = RouteCache()

    def changed(self) -> None:
        """Forget every route. What happens often tells the cache exactly what it changes."""
        self.cache.clear()

    def uncache(self, address: tuple[str, bytes]) -> None:
        self.cache.forget_key(self.exchanges[address[0]], address[1])

    def name_changed(self, name: str) -> None:
        """The default exchange now finds something else by this name."""
        if self.exchanges[""].routes or self.exchanges[""].crossings:
            with suppress(UnicodeEncodeError):  # no key spells it
                self.uncache(("", name.encode(errors="surrogateescape")))

    def route_of(self, exchange: Exchange, message: Message) -> Route:
        """Where it would go if dedup let it pass."""
        cached = None if message.more_keys else exchange.routes.get(message.key)
        return cached or self.find(exchange, message, lambda _: True)

    def find(self, start: Exchange, message: Message, admits: Callable[[Exchange], bool]) -> Route:
        """`admits` is asked about each exchange on the way that has dedup, or is federated and not the first."""
        queues: dict[Place, None] = {}
        live_subscriptions: dict[LiveSubscription, None] = {}
        seen, waiting = {start}, [start]
        depends_on_key_alone = not message.more_keys and (start.name, message.key) not in self.return_addresses
        if message.key.startswith(REPLY_PREFIXES):  # a publish that found a route for it would not be readdressed
            depends_on_key_alone = False
        federated_exchanges = []
        for exchange in waiting:  # grows as it goes
            federated, settings = exchange.federated, exchange.settings
            is_screened = exchange.dedup is not None or (federated is not None and exchange is not start)
            asks_other_sites = federated is not None and settings.alternate is not None
            if is_screened or asks_other_sites or settings.type is ExchangeType.HEADERS or exchange.downstream_edges:
                depends_on_key_alone = False
            if is_screened and not admits(exchange):
                continue
            if federated is not None:
                federated_exchanges.append(federated)
            for target in self.targets(exchange, message):
                if isinstance(target, (Queue, Stream)):
                    queues[target] = None
                elif isinstance(target, LiveSubscription):
                    live_subscriptions[target] = None
                elif target not in seen:
                    seen.add(target)
                    waiting.append(target)
        route = Route(list(queues), live_subscriptions, federated_exchanges)
        if depends_on_key_alone:
            self.cache.keep(message.key, route, waiting)
        return route

    def targets(self, exchange: Exchange, message: Message) -> list[Place | Exchange | LiveSubscription]:
        if not exchange.name:
            names = [key.decode(errors="surrogateescape") for key in (message.key, *message.more_keys)]
            named = [
                self.queues.get(name) or self.streams.get(name) or self.reply_live_subscriptions.get(name)
                for name in names
            ]
            return [found for found in named if found]
        targets = [edge.target for edge in exchange.match(message)]
        alternate = exchange.settings.alternate
        if not targets and alternate is not None and alternate in self.exchanges:
            return [] if exchange.federated and exchange.federated.wanting(message) else [self.exchanges[alternate]]
        return targets
