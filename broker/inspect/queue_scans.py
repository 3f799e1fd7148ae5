"""Searches over all of a site's queues, for those that need an operator's attention. They go in turns."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from operator import attrgetter
from typing import Final

from msgspec import Struct

from broker.broker import Broker
from broker.inspect import views
from broker.inspect.turns import VIEWED, gathered, in_turns, sorted_in_turns
from broker.inspect.views import QueueView, queues_in_turns
from broker.model.dead_letter import TOO_LONG
from broker.model.message import Message
from broker.model.names import (
    BUFFER_SUFFIX,
    DEAD_LETTER_BACKLOGS,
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


async def holding_queues(broker: Broker) -> list[Holding]:
    kinds: dict[Vhost, dict[Queue, str]] = defaultdict(dict)
    addresses: dict[Vhost, set[tuple[str, bytes | None]]] = defaultdict(set)  # that dead letters are sent to
    replaying: Counter[tuple[Vhost, str]] = Counter()
    async for vhost, queues in queues_in_turns(broker):
        for queue in queues:
            name = queue.name
            if (exchange := queue.settings.dead_letter_exchange) is not None:
                addresses[vhost].add((exchange, queue.settings.dead_letter_key))
            if name.startswith(DEAD_LETTER_BACKLOGS):
                kinds[vhost][queue] = DEAD_LETTER
            elif name.endswith(PARKED_SUFFIX):
                kinds[vhost][queue] = PARKING
            elif REPLAY_SUFFIX in name:
                parking = name.rpartition(REPLAY_SUFFIX)[0] + PARKED_SUFFIX
                replaying[vhost, parking] += queue.backlog.count + queue.unsettled
    for vhost, sent_to in addresses.items():
        async for targets in in_turns(_dead_letter_targets(vhost, sent_to), VIEWED):
            kinds[vhost] |= {target: DEAD_LETTER for target in targets if isinstance(target, Queue)}

    def holding(vhost: Vhost, queue: Queue, kind: str) -> Holding:
        stamp, consumers = queue.backlog.oldest_stamp(), len(queue.consumers.members)
        age = 0 if stamp is None else max(broker.clock.now() - stamp, 0) / 1000
        return Holding(vhost.name, queue.name, kind, queue.backlog.count, age, consumers, replaying[vhost, queue.name])

    found = (
        None if queue.is_deleted else holding(vhost, queue, kind)
        for vhost, its in kinds.items()
        for queue, kind in its.items()
    )
    return await sorted_in_turns(await gathered(found, VIEWED), attrgetter("vhost", "queue"))


def _dead_letter_targets(vhost: Vhost, addresses: Iterable[tuple[str, bytes | None]]) -> Iterator[object]:
    """All that some dead letter could reach. Where the key is the message's own, that is by any binding."""
    ahead = [(vhost.exchanges[name], key) for name, key in addresses if name in vhost.exchanges]
    seen = set(ahead)
    for exchange, key in ahead:  # grows as it goes
        yield exchange
        for target in _targets(vhost, exchange, key):
            if not isinstance(target, Exchange):
                yield target
            elif (target, key) not in seen:
                seen.add((target, key))
                ahead.append((target, key))


def _targets(vhost: Vhost, exchange: Exchange, key: bytes | None) -> list[object]:
    if key is not None and exchange.settings.type is not ExchangeType.HEADERS:
        return list(vhost.router.targets(exchange, Message(exchange.name, key, b"")))
    alternate = exchange.settings.alternate
    return [edge.target for edge in exchange.bindings.values()] + [alternate and vhost.exchanges.get(alternate)]


async def marks(broker: Broker) -> AsyncIterator[list[tuple[Mark, bool]]]:
    """Every exchange, stream and queue, each with whether the route file declares it. A list is for one turn."""
    for where, vhost in list(broker._vhosts.items()):
        exchanges = [each for name, each in vhost.exchanges.items() if name not in BUILT_IN_EXCHANGES]
        yield [((where, "exchange", exchange.name, ""), exchange.is_from_file) for exchange in exchanges]
        yield [((where, "stream", name, stream.id), stream.is_from_file) for name, stream in vhost.streams.items()]
    async for vhost, queues in queues_in_turns(broker):
        yield [(_mark_of(vhost.name, queue), queue.is_from_file) for queue in queues]


def mark_now(broker: Broker, where: str, kind: str, name: str) -> Mark | None:
    """None if there is no such thing, or the route file declares it."""
    vhost = broker._vhosts[where]
    if kind == "exchange":
        exchange = vhost.exchanges.get(name)
        return None if exchange is None or exchange.is_from_file else (where, kind, name, "")
    if kind == "stream":
        stream = vhost.streams.get(name)
        return None if stream is None or stream.is_from_file else (where, kind, name, stream.id)
    queue = vhost.queues.get(name)
    return None if queue is None or queue.is_from_file else _mark_of(where, queue)


def _mark_of(vhost: str, queue: Queue) -> Mark:
    name = queue.name
    if is_parking(name) and not queue.is_from_file:
        return vhost, PARKING, name, ""
    return (
        vhost,
        "buffer" if queue.settings.keep_all and _is_named_as_buffer(name) else "queue",
        name,
        str(queue.number),
    )


async def filled_queues(broker: Broker, prefix: str | tuple[str, ...], least_bytes: int = 0) -> list[QueueView]:
    """Those with such a name that hold a message, and in which at least so many bytes wait."""
    found: list[QueueView] = []
    async for vhost, queues in queues_in_turns(broker):
        found += [
            views.queue_view(vhost, queue, broker.clock.now())
            for queue in queues
            if queue.name.startswith(prefix) and queue.backlog.size >= least_bytes
            if queue.backlog.count or queue.unsettled
        ]
    return found


def is_used(broker: Broker, vhost: str, name: str, is_filled: bool) -> bool | None:
    """Whether anything reads a queue that a link fills, or fills one that a link reads.

    None if that does not matter, since there is no such queue or the route file declares it.
    """
    each = broker._vhosts.get(vhost)
    if each is None or (queue := each.queues.get(name)) is None:
        return None
    if is_filled:
        has_use = bool(queue.consumers.members or queue.delivered)
    else:
        has_use = bool(queue.published or queue.backlog.count or queue.unsettled or each.edges_to(queue))
    return True if has_use else None if queue.is_from_file else False


class IdleQueues:
    """Notices the queues that expect a consumer, hold messages, and have nothing taken from them."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # For each queue with a backlog, by its number: its count of deliveries, and since when that has stood.
        self._still: dict[int, tuple[int, int]] = {}

    async def longer_than(self, least_ms: int) -> list[tuple[str, str, int]]:
        """The vhost and the name of each, and how long it has been idle. It sees a delivery only by being called."""
        before, still, found = self._still, {}, []
        async for vhost, queues in queues_in_turns(self._broker):
            now = self._broker.clock.now()
            for queue in queues:
                if queue.backlog.count and _expects_a_consumer(queue):
                    since = 0
                    if queue.delivered:
                        last = before.get(queue.number, (0, 0))
                        _, since = still[queue.number] = last if last[0] == queue.delivered else (queue.delivered, now)
                    if (idle_ms := now - max(since, queue.backlog.oldest_stamp() or now)) > least_ms:
                        found.append((vhost.name, queue.name, idle_ms))
        self._still = still
        return found


def _expects_a_consumer(queue: Queue) -> bool:
    """Not one that its owner lets expire or overflow, nor a buffer or an absent device's session."""
    name, settings = queue.name, queue.settings
    is_the_sites = name.startswith(RESERVED) or _is_named_as_buffer(name) or is_parking(name)
    return not is_the_sites and settings.ttl_ms is None and settings.unused_ms is None and not queue.dropped[TOO_LONG]


def _is_named_as_buffer(queue: str) -> bool:
    return queue.endswith(BUFFER_SUFFIX) or queue.startswith(SITE_BUFFERS)
