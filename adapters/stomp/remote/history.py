"""What a source remembers from one connection to the next, so that it does not use up a broker's deliveries.

A broker counts each connection that ends with a message unacknowledged. Artemis gives up on a message after 10, and a
quorum queue of RabbitMQ after 20.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Final

from xxhash import xxh3_64_intdigest

from broker.model.message import Message

_FIRST_PATIENCE: Final = 300.0
_REMEMBERED_SECONDS: Final = 300.0
_MOST_REMEMBERED: Final = 100_000
_RENEWAL_TRIES: Final = 3


class History:
    def __init__(self) -> None:
        self.was_refused = False  # its last subscription
        self.is_strained = False  # the last message to arrive had been delivered before
        self.room = 0  # prefetch that is set aside for unreadable messages
        # Unreadable messages that have lost a delivery, each with the failed tries to give it back.
        self.worn: dict[str, int] = {}
        self.patience = _FIRST_PATIENCE  # how long a source may stay away for the messages that it still holds
        self._settled: Counter[int] = Counter()
        self._forget_at = float("inf")

    def progressed(self) -> None:
        self.patience = _FIRST_PATIENCE

    def subscribed(self) -> None:
        self._forget_at = min(self._forget_at, time.monotonic() + _REMEMBERED_SECONDS)

    def settled_offline(self, broker_id: str, message: Message) -> None:
        """The broker will send it again, and should then get its acknowledgement at once."""
        if len(self._settled) < _MOST_REMEMBERED:
            self._settled[_digest(broker_id, message)] += 1
            self._forget_at = float("inf")

    def was_settled(self, broker_id: str, message: Message) -> bool:
        """True once for each that was, so that a message's identical twin still passes."""
        if self._settled and time.monotonic() > self._forget_at:
            self._settled.clear()
        if not self._settled or (digest := _digest(broker_id, message)) not in self._settled:
            return False
        self._settled[digest] -= 1
        if not self._settled[digest]:
            del self._settled[digest]
        return True

    def wear(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.worn.setdefault(id, 0)
        while len(self.worn) > _MOST_REMEMBERED:
            del self.worn[next(iter(self.worn))]

    def is_renewable(self, id: str) -> bool:
        return self.worn.get(id, _RENEWAL_TRIES) < _RENEWAL_TRIES


def _digest(broker_id: str, message: Message) -> int:
    name = broker_id.encode() or b"%d %b%b" % (len(message.key), message.key, message.properties)
    return xxh3_64_intdigest(message.body, xxh3_64_intdigest(name))
