"""What a link reports of itself."""

from dataclasses import dataclass
from enum import Enum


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
