"""What one link keeps in the store: dedup ids, receipts, ids in doubt, parked messages and counts."""

from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from adapters.ends.receipts import ReceiptBook
from broker.core import Broker
from broker.deadletter import PARKED_SUFFIX
from broker.linking import LinkSession
from broker.message import Message
from gateway.links.status import Tallies
from gateway.routes.model import Shovel

_DOUBTS: Final = "link doubts"


class Ledgers:
    """Made before the broker starts."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.receipts = ReceiptBook(broker)
        self.tallies = Tallies(broker)
        self.stored_doubts = broker.recall(_DOUBTS)


class Ledger:
    """Every change is part of the next commit, so all that one step does is stored whole or not at all."""

    def __init__(self, ledgers: Ledgers, shovel: Shovel, session: LinkSession) -> None:
        self._broker = ledgers.broker
        self._name = self._key = self.label = shovel.name
        if shovel.federating is not None:  # its two directions have one name
            direction = "out" if shovel.source.remote is None else "in"
            self._key, self.label = f"{shovel.name}\n{direction}", f"{shovel.name} ({direction})"
        self._session = session
        self._tallies = ledgers.tallies
        self.tally = ledgers.tallies.of(self._key)
        self.receipts = ledgers.receipts.of("", shovel.name)
        self.dedup = None if shovel.dedup is None else self._broker.open_dedup(f"link {self._key}", shovel.dedup)
        # Between a source without lasting serials and a destination with receipts: the dedup mark of each serial that
        # was sent and has no answer. After a cut, the receipts say which of those ids have passed.
        stored = ledgers.stored_doubts.pop(self._key.encode(), None)
        self.doubts: dict[int, bytes] = msgpack.decode(stored, type=dict[int, bytes]) if stored else {}

    def park(self, message: Message, origin: str, reason: str) -> None:
        self._session.park(self._name, replace(message, origin=message.origin or origin), reason)
        self.tally.parked += 1

    def drop(self, cause: str, is_routine: bool = False) -> None:
        self._broker.drops.count(cause, "" if is_routine else f"link {self._name!r}")
        self.tally.dropped += 1

    def count_duplicate(self) -> None:
        self._broker.drops.count("duplicate")
        self.tally.duplicates += 1

    def in_parking(self) -> int:
        depth = self._session.depth(self._name + PARKED_SUFFIX)
        return depth.waiting + depth.unsettled

    def save_tally(self) -> None:
        self._tallies.save(self._key)

    def save_doubts(self) -> None:
        self._broker.remember(_DOUBTS, self._key.encode(), lambda: msgpack.encode(self.doubts) if self.doubts else None)
