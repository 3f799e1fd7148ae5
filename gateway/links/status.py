"""What a link reports of itself."""

from dataclasses import dataclass
from enum import Enum
from typing import Final

from msgspec import Struct, msgpack

from broker.api import Broker

_KIND: Final = "link tally"


class State(Enum):
    STARTING = "starting"
    RUNNING = "running"
    RETRYING = "retrying"
    STALLED = "stalled"  # connected, but nothing moves
    PAUSED = "paused"


@dataclass(frozen=True, slots=True)
class LinkStatus:
    """One row of `GET /v1/links`."""

    name: str
    state: State
    backlog: int
    oldest_seconds: float
    moved: int
    duplicates: int
    parked: int
    error: str | None
    dropped: int
    in_parking: int
    next_try_seconds: float | None
    dedup_held_seconds: float | None


class Counters(Struct):
    """A link's counts. Stored in the commit that holds what it counts, so it is exact across crashes."""

    moved: int = 0
    duplicates: int = 0
    parked: int = 0
    dropped: int = 0
    destination: str = ""  # the exchange and the template that the link sends to
    moved_elsewhere: int = 0  # `moved` when those last changed
    # The latest run of messages that nobody listened to: its length, when it began, and `moved` at that time.
    unheard: int = 0
    unheard_since: int = 0
    unheard_after: int = 0

    def sends_to(self, destination: str) -> None:
        if self.destination not in ("", destination):
            self.moved_elsewhere, self.unheard = self.moved, 0
        self.destination = destination

    def count_unheard(self, now: int) -> None:
        if not self.still_unheard():
            self.unheard, self.unheard_since, self.unheard_after = 0, now, self.moved
        self.unheard += 1

    def still_unheard(self) -> int:
        """How many were, if none has been heard since."""
        return self.unheard if self.unheard_after == self.moved else 0


class StoredCounters:
    """The counters of all links, also of those that have left the route file."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._all = {
            name.decode(): msgpack.decode(value, type=Counters) for name, value in broker.recall(_KIND).items()
        }

    def of(self, link: str) -> Counters:
        return self._all.setdefault(link, Counters())

    def has(self, name: str) -> bool:
        """By a link's name. A federation has counters for each direction, whose key adds that after a newline."""
        return any(key.partition("\n")[0] == name for key in self._all)

    def move(self, name: str, to: str) -> None:
        """Add the counts of one name to those of another."""
        for key in [key for key in self._all if key.partition("\n")[0] == name != to]:
            gone, kept = self._all.pop(key), self.of(to + key.removeprefix(name))
            for field in ("moved", "duplicates", "parked", "dropped"):
                setattr(kept, field, getattr(kept, field) + getattr(gone, field))
            self.save(key)
            self.save(to + key.removeprefix(name))

    def save(self, link: str) -> None:
        self._broker.remember(
            _KIND, link.encode(), lambda: msgpack.encode(self._all[link]) if link in self._all else None
        )
