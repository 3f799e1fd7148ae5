"""Which queues hold parked messages or dead letters."""

from collections import Counter
from typing import Final

from msgspec import Struct

from broker.api import Broker, Exchange, Queue, Vhost
from broker.model.message import Message
from broker.model.names import DEAD_LETTER_BACKLOGS, PARKED_SUFFIX, REPLAY_SUFFIX
from broker.model.settings import ExchangeType

PARKING: Final = "parking"
DEAD_LETTER: Final = "dead_letter"


class Holding(Struct, frozen=True):
    vhost: str
    queue: str
    kind: str
    messages: int
    oldest_seconds: float
    consumers: int
    replaying: int  # replayed, and not yet through the link


def holding_queues(broker: Broker) -> list[Holding]:
    now, found = broker.clock.now(), []
    for vhost in broker.vhosts.values():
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
    ways = {(queue.settings.dead_letter_exchange, queue.settings.dead_letter_key) for queue in vhost.queues.values()}
    ahead = [(vhost.exchanges[name], key) for name, key in ways if name is not None and name in vhost.exchanges]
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
