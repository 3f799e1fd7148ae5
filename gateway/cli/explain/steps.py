"""The tree of a message's path."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Final

MAX_DEPTH: Final = 250


class CannotExplain(Exception):
    """The text is for the user."""


class StepKind(Enum):
    """What a message passes at one step."""

    EXCHANGE = "exchange"
    QUEUE = "queue"
    STREAM = "stream"
    SHOVEL = "shovel"
    FEDERATION = "federation"
    REMOTE = "remote"  # an address at a remote, beyond which no message can be followed


class StepResult(Enum):
    """What becomes of a message at one step."""

    PASSES = "passes"
    ARRIVES = "arrives"
    UNROUTED = "unrouted"
    REPEAT = "repeat"
    STOPS = "stops"  # by a rule of the link, such as that against echoes
    PARKED = "parked"
    WAITS = "waits"
    REFUSED = "refused"


@dataclass(slots=True, eq=False)
class PathStep:
    """An exchange, queue, stream or link on a message's path, with the steps that follow it."""

    kind: StepKind
    name: str
    site: str  # of a link, the site whose file names it; at another broker, the remote's name
    vhost: str
    key: bytes
    via: str = ""  # the binding or pattern that leads here
    result: StepResult = StepResult.PASSES
    reason: str = ""
    condition: str = ""  # on which this step depends, and so all that follow it
    is_elsewhere: bool = False  # at a broker, or a site, that no file describes
    noun: str = ""  # what the remote calls such an address
    notes: list[str] = field(default_factory=list)
    children: "list[PathStep]" = field(default_factory=list)
    parent: "PathStep | None" = None

    @property
    def is_link(self) -> bool:
        return self.kind in (StepKind.SHOVEL, StepKind.FEDERATION)

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(step.condition for step in self.path() if step.condition))

    def add(self, child: "PathStep") -> "PathStep":
        child.parent = self
        if len(child.path()) > MAX_DEPTH:
            raise CannotExplain(f"the message's way is longer than the limit of {MAX_DEPTH} steps")
        self.children.append(child)
        return child

    def end(self, result: StepResult, reason: str) -> None:
        self.result, self.reason, self.children = result, reason, []

    def path(self) -> "list[PathStep]":
        """From the root to this step."""
        steps = [self]
        while (parent := steps[-1].parent) is not None:
            steps.append(parent)
        return steps[::-1]

    def walk(self) -> "Iterator[PathStep]":
        waiting = [self]
        while waiting:
            yield (step := waiting.pop())
            waiting += reversed(step.children)


def text_of(key: bytes) -> str:
    return key.replace(b"\0", b"").decode(errors="backslashreplace")
