"""What the two ends of a federated link say to each other. The runner and the site protocol only pass it on."""

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from broker.model.federation import MAX_SELECTOR_BYTES, InterestPaths
from broker.model.message import Version

Selector = Annotated[bytes, Meta(min_length=1, max_length=MAX_SELECTOR_BYTES)]


class _Control(Struct, array_like=True):
    pass


class Greeting(_Control, tag=1):
    """To either end, each time a destination has opened: the site at the other end."""

    site: str


class InterestChange(_Control, tag=2):
    """To the source. A selector without paths is no longer wanted."""

    changes: dict[Selector, InterestPaths]
    is_first: bool = False  # of this destination, which begins with all of its interest


class InterestComplete(_Control, tag=3):
    """To the source: what was wanted before the first `InterestChange`, and not named since, is no longer wanted."""


class AskVersions(_Control, tag=4):
    """To the destination."""


class Versions(_Control, tag=5):
    """To the source: the retained values and clears that the destination has."""

    known: dict[int, Version]


class Credit(_Control, tag=6):
    """To the source of a federated queue: how many more messages the destination's consumers would take now."""

    messages: Annotated[int, Meta(ge=0)]


Control = Greeting | InterestChange | InterestComplete | AskVersions | Versions | Credit


class ControlReceiver(Protocol):
    """An end whose spec has `federating`. It ignores what it cannot use, and speaks through its listener."""

    def receive_control(self, control: Control) -> None: ...
