"""An exchange: its bindings and live subscriptions, indexed for the way that its type matches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from msgspec import msgpack

from broker.federation.outbound import FederatedExchange
from broker.model.effective import effective
from broker.model.federation import selector_of
from broker.model.groups import Groups
from broker.model.header_match import HeaderIndex
from broker.model.message import Message
from broker.model.properties import properties_of
from broker.model.rabbitmq_federation import downstream_of
from broker.model.settings import Binding, ExchangeSettings, ExchangeType, Limits
from broker.model.topics import TopicTrie
from broker.queues.queue import Queue
from broker.store.dedup import DedupWindow
from broker.streams.stream import Stream

Place = Queue | Stream

_decode_binding: Final = msgpack.Decoder(Binding).decode

# Only buffers, and makes no call into the core. False passes the message on to another member of its group.
Listener = Callable[[Message], bool]


class LiveSubscription:
    """A subscription without a queue: each message is heard at once, or never."""

    __slots__ = ("_closed", "group", "listener", "name")

    def __init__(
        self, listener: Listener, group: bytes, closed: Callable[["LiveSubscription"], None], name: str = ""
    ) -> None:
        self.listener = listener
        self.group = group  # of the matching live subscriptions in one group, one hears each message
        self.name = name  # the address of a live subscription for direct replies
        self._closed = closed

    def close(self) -> None:
        self._closed(self)


class Edge:
    """One binding or live subscription in an exchange's index."""

    __slots__ = ("_binding", "downstream", "is_from_file", "row", "target")

    def __init__(self, binding: Binding, target: "Queue | Stream | Exchange | LiveSubscription") -> None:
        self._binding: Binding | bytes = binding
        self.target = target
        self.downstream = downstream_of(binding)
        self.is_from_file = False
        self.row = 0  # of its record

    @property
    def binding(self) -> Binding:
        binding = self._binding
        return _decode_binding(binding) if isinstance(binding, bytes) else binding

    def pack(self, identity: bytes) -> None:
        """Its exchange has these bytes anyway, and routing never looks at a binding without arguments."""
        if not self.binding.arguments:
            self._binding = identity

    @property
    def is_stored(self) -> bool:
        return self.row > 0


class Route:
    """Where a message goes."""

    __slots__ = (
        "federated_exchanges", "groups", "is_plain", "live_subscriptions", "passed", "queues", "streams",
        "takes_anything",
    )  # fmt: skip

    def __init__(
        self,
        queues: list[Place],
        live_subscriptions: Iterable[LiveSubscription] = (),
        federated_exchanges: Sequence[FederatedExchange] = (),
    ) -> None:
        self.queues = queues  # and streams
        self.federated_exchanges = federated_exchanges  # those that it passes
        self.passed: Sequence[Exchange] = ()  # all exchanges on the way, once it is cached
        self.live_subscriptions: list[LiveSubscription] = []
        groups: dict[bytes, list[LiveSubscription]] = {}
        for live_subscription in live_subscriptions:
            if live_subscription.group:
                groups.setdefault(live_subscription.group, []).append(live_subscription)
            else:
                self.live_subscriptions.append(live_subscription)
        self.groups = list(groups.values())
        self.streams = [place for place in queues if isinstance(place, Stream)]
        self.takes_anything = all(takes_anything(place) for place in queues)  # no queue has dedup or may refuse
        self.is_plain = self.takes_anything and not federated_exchanges

    def has_only_streams(self) -> bool:
        is_heard = self.live_subscriptions or self.groups or self.federated_exchanges
        return len(self.streams) == len(self.queues) and not is_heard


def takes_anything(place: Place) -> bool:
    """Whether a message can be put there without asking."""
    return not place.may_refuse and place.dedup is None


class Exchange:
    def __init__(self, name: str, settings: ExchangeSettings) -> None:
        self.name = name
        self.given = self.settings = settings
        self.dedup: DedupWindow | None = None
        self.federated: FederatedExchange | None = None
        self.is_from_file = False
        self.bindings: dict[bytes, Edge] = {}  # by `identity`
        self.routes: dict[bytes, Route] = {}  # the router's cache, by key
        self.crossings: dict[bytes, set[Exchange]] = {}  # by key, the others whose cached routes pass this one
        self.downstream_edges = 0  # those that also look at where a message has been
        self._live: dict[Edge, None] = {}  # those of live subscriptions
        self._always: dict[Edge, None] = {}
        self._by_headers: HeaderIndex[Edge] = HeaderIndex()
        self._by_key: Groups[bytes, Edge] = Groups()
        self._trie: TopicTrie[Edge] = TopicTrie()

    def configure(self, given: ExchangeSettings, limits: Limits) -> None:
        self.given, settings = given, effective(given, limits=limits)
        edges = self._edges() if settings.type is not self.settings.type else []
        for edge in edges:
            self.remove(edge)
        self.settings = settings
        for edge in edges:
            self.add(edge)

    def federate(self, federated: FederatedExchange) -> None:
        self.federated = federated
        for edge in self._edges():
            self._count_interest(edge, 1)

    def leave_federated(self) -> None:
        for edge in self._edges():
            self._count_interest(edge, -1)
        self.federated = None

    def add(self, edge: Edge) -> None:
        """A binding must also be put in `bindings`."""
        if isinstance(edge.target, LiveSubscription):
            self._live[edge] = None
        self.downstream_edges += edge.downstream is not None
        self._count_interest(edge, 1)
        kind, key = self.kind_of(edge), edge.binding.key
        if kind is ExchangeType.TOPIC:
            self._trie.add(key, edge)
        elif kind is ExchangeType.DIRECT:
            self._by_key.add(key, edge)
        elif kind is ExchangeType.HEADERS:
            self._by_headers.add(edge.binding.arguments, edge)
        else:
            self._always[edge] = None

    def remove(self, edge: Edge) -> None:
        self._live.pop(edge, None)
        self.downstream_edges -= edge.downstream is not None
        self._count_interest(edge, -1)
        kind, key = self.kind_of(edge), edge.binding.key
        if kind is ExchangeType.TOPIC:
            self._trie.remove(key, edge)
        elif kind is ExchangeType.DIRECT:
            self._by_key.remove(key, edge)
        elif kind is ExchangeType.HEADERS:
            self._by_headers.remove(edge)
        else:
            del self._always[edge]

    def match(self, message: Message) -> list[Edge]:
        edges = list(self._always)
        for key in (message.key, *message.more_keys):
            edges += self._by_key.of(key)
            edges += self._trie.match(key)
        if self._by_headers.entries:
            edges += self._by_headers.match(properties_of(message).headers)
        if self.downstream_edges:
            return [edge for edge in edges if edge.downstream is None or edge.downstream.may_take(message)]
        return edges

    def _edges(self) -> list[Edge]:
        return [*self.bindings.values(), *self._live]

    def _count_interest(self, edge: Edge, change: int) -> None:
        if self.federated is not None and (downstream := edge.downstream) is not None:
            selector = downstream.selector(edge.binding, self.kind_of(edge))
            self.federated.interest.learn(selector, edge, [downstream.path] if change > 0 else [])
        elif self.federated is not None:
            self.federated.interest.count_local(selector_of(edge.binding, self.kind_of(edge)), change)

    def kind_of(self, edge: Edge) -> ExchangeType:
        binding = edge.binding
        if binding.every:
            return ExchangeType.FANOUT
        return ExchangeType.TOPIC if binding.by_topic else self.settings.type
