"""The serials that a link has parked. A restore of the sender undoes parking, so no floor may vouch for them."""

from collections import Counter, defaultdict
from typing import Final

from msgspec import msgpack

from adapters.link.specs import REPLAY_SERIALS
from adapters.site.frames import MOST_PARKED, Parked
from broker.api import Broker

_KIND: Final = "parked serials"


class ParkedSerials:
    """The latest are known exactly, and of the earlier ones only their span."""

    def __init__(self, known: Parked | None = None) -> None:
        self._latest = dict.fromkeys(known.latest if known else ())
        self.earlier = known.earlier if known else None

    def may_have(self, serial: int) -> bool:
        earlier = self.earlier
        return serial in self._latest or (earlier is not None and earlier[0] <= serial <= earlier[1])

    def add(self, more: Parked) -> None:
        latest = self._latest
        latest.update(dict.fromkeys(more.latest))
        ends = [*(self.earlier or ()), *(more.earlier or ())]
        while len(latest) > MOST_PARKED:
            ends.append(next(iter(latest)))
            del latest[ends[-1]]
        self.earlier = (min(ends), max(ends)) if ends else None

    def discard(self, serials: list[int]) -> None:
        for serial in self._latest.keys() & serials:
            del self._latest[serial]

    def unknown_to(self, other: "ParkedSerials") -> Parked | None:
        latest, span, known = [each for each in self._latest if not other.may_have(each)], self.earlier, other.earlier
        earlier = None if span and known and known[0] <= span[0] and span[1] <= known[1] else span
        return Parked(latest, earlier) if latest or earlier else None

    def listed(self) -> Parked:
        return Parked(list(self._latest), self.earlier)


class ParkedBook:
    """What this site's links to other sites have parked, by their lasting names."""

    def __init__(self, broker: Broker) -> None:
        self.diverted = Counter[str]()  # how many of them in refills
        self._broker = broker
        self._by_link: dict[str, ParkedSerials] = defaultdict(ParkedSerials)
        for key, value in broker.recall(_KIND).items():
            listed, self.diverted[key.decode()] = msgpack.decode(value, type=tuple[Parked, int])
            self._by_link[key.decode()] = ParkedSerials(listed)

    def of(self, link: str) -> ParkedSerials:
        return self._by_link[link]

    def add(self, link: str, serial: int, is_refill: bool) -> None:
        """In the step that parks it, and so in the same commit."""
        serials = self._by_link[link]
        if serial < REPLAY_SERIALS:
            serials.add(Parked([serial]))
        self.diverted[link] += is_refill
        self._broker.remember(_KIND, link.encode(), lambda: msgpack.encode((serials.listed(), self.diverted[link])))
