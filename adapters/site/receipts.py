"""What this site has received over each link, so that nothing arrives twice, even from a sender that was restored."""

from itertools import chain
from typing import Final

from msgspec import Struct, msgpack

from adapters.link.specs import REPLAY_SERIALS
from adapters.site.codec import differences, serials_from
from adapters.site.frames import MOST_UNCOVERED, Floors, Parked, Partial, Position
from adapters.site.parked import ParkedSerials
from broker.api import MOST_RUNS, Broker

_KIND: Final = "positions"
_FORMAT_1_KIND: Final = "receipts"
# A link that fails over between sites must still know its place with each. A wiped store never returns, hence a bound.
_STORES_PER_LINK: Final = 16


class ReceiptsRecord(Struct, array_like=True):
    """A `Position` as it is stored, with whole serials."""

    count: int = 0
    settled: int = 0
    receipts: list[tuple[int, list[int]]] = []
    source: str = ""
    floors: dict[int, int] = {}  # by the first serial of a run, the last that is finished
    parked: Parked = Parked()
    uncovered: list[int] = []  # as differences, like the position's


class Receipts:
    """One link's receipts. Each change is part of the next commit, with the messages that it is about."""

    def __init__(self, broker: Broker, key: bytes, by_store: dict[str, ReceiptsRecord]) -> None:
        self.key = key
        self.record = ReceiptsRecord()
        self._broker = broker
        self._by_store = by_store

    def __len__(self) -> int:
        return sum([len(serials) for _, serials in self.record.receipts])

    def attach(self, store: str) -> None:
        """Begin a session with a sender."""
        self.record = self._by_store.pop(store, ReceiptsRecord())
        others = [(name, record) for name, record in self._by_store.items() if record.count]
        self._by_store = dict([*others[1 - _STORES_PER_LINK :], (store, self.record)])

    def position(self, partial: Partial | None) -> Position:
        record = self.record
        receipts = [(before, differences(serials)) for before, serials in record.receipts]
        floors = Floors(record.source, list(record.floors.items()))
        return Position(record.count, record.settled, receipts, floors, record.parked, record.uncovered, partial)

    def add(self, serials: list[int]) -> None:
        record = self.record
        if not record.receipts or record.receipts[-1][0] + len(record.receipts[-1][1]) != record.count:
            record.receipts.append((record.count, []))
        record.receipts[-1][1].extend(serials)
        record.count += len(serials)
        self.save()

    def forget(self, count: int, floors: Floors | None, parked: Parked | None = None) -> None:
        """The sender has durably settled all up to this position."""
        record = self.record
        gone = list(chain.from_iterable([serials[: max(count - before, 0)] for before, serials in record.receipts]))
        record.settled = max(record.settled, count)
        record.receipts = [
            (max(before, count), serials[max(count - before, 0) :])
            for before, serials in record.receipts
            if before + len(serials) > count
        ]
        if parked is not None or record.parked.latest:
            known = ParkedSerials(record.parked)
            known.discard(gone)  # they have passed at a later try
            known.add(parked or Parked())
            record.parked = known.listed()
        if floors is not None:
            self._raise_floors(floors, gone)
        self.save()

    def skip(self, count: int) -> None:
        self.record.count = count
        self.save()

    def save(self) -> None:
        self._broker.remember(_KIND, self.key, self._encode)

    def _raise_floors(self, floors: Floors, gone: list[int]) -> None:
        """`gone` have just lost their receipts. A floor can lag, and none will come for a past that was undone."""
        record = self.record
        known, earlier = (record.floors, record.uncovered) if floors.source == record.source else ({}, [])
        for first, last in floors.spans:
            known[first] = max(last, known.pop(first, last))
        record.source, record.floors = floors.source, dict(list(known.items())[-MOST_RUNS:])
        uncovered = serials_from(earlier) + gone
        for first, last in [*reversed(record.floors.items()), (REPLAY_SERIALS, 1 << 63)]:
            if uncovered and first <= (highest := max(uncovered)) and (lowest := min(uncovered)) <= last:
                are_all = first <= lowest and highest <= last
                uncovered = [] if are_all else [serial for serial in uncovered if not first <= serial <= last]
        record.uncovered = differences(uncovered[max(len(uncovered) - MOST_UNCOVERED, 0) :])

    def _encode(self) -> bytes:
        return msgpack.encode(self._by_store)


class ReceiptBook:
    """The receipts of all links at this site."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        decode = msgpack.Decoder(dict[str, ReceiptsRecord]).decode
        self._all = {key: Receipts(broker, key, decode(value)) for key, value in broker.recall(_KIND).items()}
        for key, value in broker.recall(_FORMAT_1_KIND).items():
            self._migrate(key, msgpack.decode(value, type=dict[str, list[int]]))

    def of(self, site: str, link: str) -> Receipts:
        """`site` is the one whose route file names the link, and "" for this one."""
        key = f"{site}/{link}".encode()
        if key not in self._all:
            self._all[key] = Receipts(self._broker, key, {})
        return self._all[key]

    def _migrate(self, key: bytes, by_store: dict[str, list[int]]) -> None:
        """Format 1 has only serials. They become the link's first positions."""
        records = {store: ReceiptsRecord(len(each), 0, [(0, sorted(each))]) for store, each in by_store.items()}
        self._all[key] = Receipts(self._broker, key, records)
        self._all[key].save()
        self._broker.remember(_FORMAT_1_KIND, key, lambda: None)
