"""What a link reports of itself."""

from dataclasses import dataclass
from enum import Enum
from typing import Final

from msgspec import Struct, msgpack

from broker.core import Broker

_KIND: Final = "link tally"


class State(Enum):
    STARTING = "starting"
    RUNNING = "running"
    RETRYING = "retrying"
    STALLED = "stalled"  # connected, but nothing moves
    PAUSED = "paused"


@dataclass(frozen=True, slots=True)
class LinkStatus:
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


class Tally(Struct):
    """Stored in the commit that holds what it counts, so it is exact across crashes."""

    moved: int = 0
    duplicates: int = 0
    parked: int = 0
    dropped: int = 0


class Tallies:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._all = {name.decode(): msgpack.decode(value, type=Tally) for name, value in broker.recall(_KIND).items()}

    def of(self, link: str) -> Tally:
        return self._all.setdefault(link, Tally())

    def save(self, link: str) -> None:
        self._broker.remember(_KIND, link.encode(), lambda: msgpack.encode(self._all[link]))
