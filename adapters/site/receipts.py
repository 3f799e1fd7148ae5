"""What this site has received over each link, so that nothing arrives twice, even from a sender that was restored."""

from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from typing import Final

from msgspec import Struct, msgpack

from adapters.link.specs import REPLAY_SERIALS
from adapters.site.codec import differences, serials_from
from adapters.site.frames import MAX_RECEIPTS, MOST_UNCOVERED, Floors, Parked, Partial, Position
from adapters.site.parked import ParkedSerials
from broker.api import MOST_RUNS, Broker

_KIND: Final = "positions"
_FORMAT_1_KIND: Final = "receipts"
# A link that fails over between sites must still know its place with each. A wiped store never returns, hence a bound.
_STORES_PER_LINK: Final = 16
# A site chooses its links' names, so these bound all of them together.
MOST_POSITIONS: Final = 4096
MOST_RECEIPTS_OF_SITE: Final = 16 * MAX_RECEIPTS
_LIST_AS_RECEIPTS: Final = 4  # the memory that a list of them takes, however short


class ReceiptsRecord(Struct, array_like=True):
    """A `Position` as it is stored, with whole serials."""

    count: int = 0
    settled: int = 0
    receipts: list[tuple[int, list[int]]] = []
    source: str = ""
    floors: dict[int, int] = {}  # by the first serial of a run, the last that is finished
    parked: Parked = Parked()
    uncovered: list[int] = []  # as differences, like the position's
    diverted: int = 0
    changed_at: int = 0  # this site's count of commits

    @property
    def weight(self) -> int:
        return sum([len(serials) + _LIST_AS_RECEIPTS for _, serials in self.receipts])


class Receipts:
    """One link's receipts. Each change is part of the next commit, with the messages that it is about."""

    def __init__(self, broker: Broker, site: "SiteReceipts", key: bytes, by_store: dict[str, ReceiptsRecord]) -> None:
        self.site = site
        self.key = key
        self.by_store = by_store  # the latest last
        self.record = ReceiptsRecord()
        self.sessions: set[object] = set()  # that are open
        self._broker = broker
        self._positions = self._weight = 0
        self._tally()

    def __len__(self) -> int:
        return sum([len(serials) for _, serials in self.record.receipts])

    def attach(self, store: str) -> None:
        """Begin a session with a sender."""
        self.record = self.by_store.pop(store, ReceiptsRecord())
        others = [(name, record) for name, record in self.by_store.items() if record.count]
        self.by_store = dict([*others[1 - _STORES_PER_LINK :], (store, self.record)])
        self._tally()

    def position(self, partial: Partial | None) -> Position:
        record = self.record
        receipts = [(before, differences(serials)) for before, serials in record.receipts]
        floors = Floors(record.source, list(record.floors.items()))
        return Position(
            record.count, record.settled, receipts, floors, record.parked, record.uncovered, partial, record.diverted
        )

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

    def divert(self, count: int) -> int:
        """Returns how many of those that refills had parked are gone."""
        before, self.record.diverted = self.record.diverted, count
        self.save()
        return max(before - count, 0)

    def drop(self, store: str) -> None:
        """Of a sender that has no session."""
        if self.by_store.pop(store) is self.record:
            self.record = ReceiptsRecord()
        self._changed()

    def save(self) -> None:
        self.record.changed_at = self._broker.durable_commits
        self._changed()

    def _changed(self) -> None:
        self._tally()
        self._broker.remember(_KIND, self.key, self._encode)

    def _tally(self) -> None:
        positions, weight = len(self.by_store), sum([record.weight for record in self.by_store.values()])
        self.site.positions += positions - self._positions
        self.site.weight += weight - self._weight
        self._positions, self._weight = positions, weight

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

    def _encode(self) -> bytes | None:
        return msgpack.encode(self.by_store) if self.by_store else None


class SiteReceipts:
    """The receipts of the links that one site's route file names, or once named.

    A link that comes back to no position takes this site for restored, so none goes until its room is needed.
    """

    def __init__(self) -> None:
        self.by_link: dict[str, Receipts] = {}
        self.positions = self.weight = 0

    def make_room_for_link(self, link: str, store: str, named: Collection[str]) -> bool:
        """`named` are the links in the route file now. False if there is no room."""
        if link in self.by_link and store in self.by_link[link].by_store:
            return True
        if self.positions >= MOST_POSITIONS:
            for _, name, former in self._unused(set(named) - {link})[: self.positions + 1 - MOST_POSITIONS]:
                self._drop(name, former)
        return self.positions < MOST_POSITIONS

    def make_room_for_batch(self, named: Collection[str]) -> bool:
        if self.weight > MOST_RECEIPTS_OF_SITE:
            for _, name, former in self._unused(set(named)):
                if self.weight > MOST_RECEIPTS_OF_SITE and self.by_link[name].by_store[former].receipts:
                    self._drop(name, former)
        return self.weight <= MOST_RECEIPTS_OF_SITE

    def _unused(self, named: set[str]) -> list[tuple[int, str, str]]:
        """The positions of former links and of former stores, from the one that has lain still the longest."""
        unused = []
        for link, receipts in self.by_link.items():
            records = list(receipts.by_store.items())
            is_in_use = link in named or receipts.sessions
            unused += [(record.changed_at, link, store) for store, record in (records[:-1] if is_in_use else records)]
        return sorted(unused)

    def _drop(self, link: str, store: str) -> None:
        self.by_link[link].drop(store)
        if not self.by_link[link].by_store:
            del self.by_link[link]


class ReceiptBook:
    """The receipts of all links at this site."""

    def __init__(self, broker: Broker) -> None:
        self.by_site: dict[str, SiteReceipts] = defaultdict(SiteReceipts)
        self._broker = broker
        decode = msgpack.Decoder(dict[str, ReceiptsRecord]).decode
        for key, value in broker.recall(_KIND).items():
            self._add(key, decode(value))
        for key, value in broker.recall(_FORMAT_1_KIND).items():
            self._migrate(key, msgpack.decode(value, type=dict[str, list[int]]))

    def of(self, site: str, link: str) -> Receipts:
        """`site` is the one whose route file names the link, and "" for this one."""
        known = self.by_site[site].by_link.get(link)
        return self._add(f"{site}/{link}".encode(), {}) if known is None else known

    def _add(self, key: bytes, by_store: dict[str, ReceiptsRecord]) -> Receipts:
        site, _, link = key.decode().partition("/")
        receipts = self.by_site[site].by_link[link] = Receipts(self._broker, self.by_site[site], key, by_store)
        return receipts

    def _migrate(self, key: bytes, by_store: dict[str, list[int]]) -> None:
        """Format 1 has only serials. They become the link's first positions."""
        records = {store: ReceiptsRecord(len(each), 0, [(0, sorted(each))]) for store, each in by_store.items()}
        self._add(key, records).save()
        self._broker.remember(_FORMAT_1_KIND, key, lambda: None)
