"""Searches over all of a site's queues, for those that need an operator's attention."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from broker.broker import Broker
from broker.inspect import views
from broker.inspect.views import QueueView
from broker.model.dead_letter import TOO_LONG
from broker.model.message import Message
from broker.model.names import (
    BUFFER_SUFFIX,
    DEAD_LETTER_BACKLOGS,
    MQTT_QUEUES,
    PARKED_SUFFIX,
    REPLAY_SUFFIX,
    RESERVED,
    SITE_BUFFERS,
    is_parking,
)
from broker.model.settings import BUILT_IN_EXCHANGES, ExchangeType
from broker.queues.queue import Queue
from broker.routing.exchange import Exchange
from broker.routing.vhost import Vhost

PARKING: Final = "parking"
DEAD_LETTER: Final = "dead_letter"

# A vhost, a kind, a name, and what tells it from a later one of that name. `prune` stores these.
Mark = tuple[str, str, str, str]


class Holding(Struct, frozen=True):
    """A queue that holds parked messages or dead letters."""

    vhost: str
    queue: str
    kind: str
    messages: int
    oldest_seconds: float
    consumers: int
    replaying: int  # replayed, and not yet through the link


def holding_queues(broker: Broker) -> list[Holding]:
    now, found = broker.clock.now(), []
    for vhost in broker._vhosts.values():
        kinds = dict.fromkeys(_dead_letter_queues(vhost), DEAD_LETTER)
        replaying: Counter[str] = Counter()
        for name, queue in vhost.queues.items():
            if name.startswith(DEAD_LETTER_BACKLOGS):
                kinds[queue] = DEAD_LETTER
            elif name.endswith(PARKED_SUFFIX):
                kinds.setdefault(queue, PARKING)
            elif REPLAY_SUFFIX in name:
                replaying[name.rpartition(REPLAY_SUFFIX)[0] + PARKED_SUFFIX] += queue.backlog.count + queue.unsettled
        for queue, kind in kinds.items():
            stamp, consumers = queue.backlog.oldest_stamp(), len(queue.consumers.members)
            age = 0 if stamp is None else max(now - stamp, 0) / 1000
            found.append(
                Holding(vhost.name, queue.name, kind, queue.backlog.count, age, consumers, replaying[queue.name])
            )
    return sorted(found, key=lambda holding: (holding.vhost, holding.queue))


def _dead_letter_queues(vhost: Vhost) -> set[Queue]:
    """All that some dead letter could reach. Where the key is the message's own, that is by any binding."""
    addresses = {
        (queue.settings.dead_letter_exchange, queue.settings.dead_letter_key) for queue in vhost.queues.values()
    }
    ahead = [(vhost.exchanges[name], key) for name, key in addresses if name is not None and name in vhost.exchanges]
    seen, queues = set(ahead), set()
    for exchange, key in ahead:  # grows as it goes
        for target in _targets(vhost, exchange, key):
            if isinstance(target, Queue):
                queues.add(target)
            elif isinstance(target, Exchange) and (target, key) not in seen:
                seen.add((target, key))
                ahead.append((target, key))
    return queues


def _targets(vhost: Vhost, exchange: Exchange, key: bytes | None) -> list[object]:
    if key is not None and exchange.settings.type is not ExchangeType.HEADERS:
        return list(vhost.router.targets(exchange, Message(exchange.name, key, b"")))
    alternate = exchange.settings.alternate
    return [edge.target for edge in exchange.bindings.values()] + [alternate and vhost.exchanges.get(alternate)]


def marks(broker: Broker) -> Iterator[tuple[Mark, bool]]:
    """Every exchange, stream and queue, each with whether the route file declares it."""
    for where, vhost in broker._vhosts.items():
        for name, exchange in vhost.exchanges.items():
            if name not in BUILT_IN_EXCHANGES:
                yield (where, "exchange", name, ""), exchange.is_from_file
        for name, stream in vhost.streams.items():
            yield (where, "stream", name, stream.id), stream.is_from_file
        for name, queue in vhost.queues.items():
            if is_parking(name) and not queue.is_from_file:
                yield (where, PARKING, name, ""), False
            else:
                kind = "buffer" if queue.settings.keep_all and _is_named_as_buffer(name) else "queue"
                yield (where, kind, name, str(queue.number)), queue.is_from_file


def absent_sessions(broker: Broker, larger_than: int) -> Iterator[QueueView]:
    """The queues of MQTT clients that are away, and for which more than so many bytes wait."""
    for vhost in broker._vhosts.values():
        for name, queue in vhost.queues.items():
            if queue.backlog.size > larger_than and name.startswith(MQTT_QUEUES) and not queue.consumers.members:
                yield views.queue_view(vhost, queue, broker.clock.now())


class IdleQueues:
    """Notices the queues that expect a consumer, hold messages, and have nothing taken from them."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # For each queue with a backlog, by vhost and name: its count of deliveries, and since when that has stood.
        self._still: dict[tuple[str, str], tuple[int, int]] = {}

    def look(self) -> None:
        before, self._still, now = self._still, {}, self._broker.clock.now()
        for vhost in self._broker._vhosts.values():
            for name, queue in vhost.queues.items():
                if queue.backlog.count and _expects_a_consumer(queue):
                    delivered, since = before.get((vhost.name, name), (0, 0))
                    self._still[vhost.name, name] = queue.delivered, since if delivered == queue.delivered else now

    def longer_than(self, least_ms: int) -> Iterator[tuple[QueueView, int]]:
        """Each with how long it has been idle. Call it just after `look`."""
        now = self._broker.clock.now()
        for (where, name), (_, since) in self._still.items():
            vhost = self._broker._vhosts[where]
            idle_ms = now - max(since, vhost.queues[name].backlog.oldest_stamp() or now)
            if idle_ms > least_ms:
                yield views.queue_view(vhost, vhost.queues[name], now), idle_ms


def _expects_a_consumer(queue: Queue) -> bool:
    """Not one that its owner lets expire or overflow, nor a buffer or an absent device's session."""
    name, settings = queue.name, queue.settings
    is_the_sites = name.startswith(RESERVED) or _is_named_as_buffer(name) or is_parking(name)
    return not is_the_sites and settings.ttl_ms is None and settings.unused_ms is None and not queue.dropped[TOO_LONG]


def _is_named_as_buffer(queue: str) -> bool:
    return queue.endswith(BUFFER_SUFFIX) or queue.startswith(SITE_BUFFERS)
