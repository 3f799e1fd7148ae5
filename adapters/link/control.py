"""What the two ends of a federated link say to each other. The runner and the site protocol only pass it on."""

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from broker.model.federation import MAX_SELECTOR_BYTES, MOST_OFFERED, InterestPaths
from broker.model.message import Key, Version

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


class RetainedDigest(_Control, tag=4):
    """To the destination: do its retained values and clears from one key to another have other versions than these?"""

    number: int
    first: Key
    last: Key
    digest: int


class RetainedOffer(_Control, tag=7):
    """To the destination: which of these does it lack? The keys are in order."""

    number: int
    versions: Annotated[list[tuple[Key, Version]], Meta(max_length=MOST_OFFERED)]


class RetainedAnswer(_Control, tag=5):
    """To the source, for the digest or the offer of this number."""

    number: int
    differs: bool = False
    lacking: Annotated[list[int], Meta(max_length=MOST_OFFERED)] = []  # places in the offer


class Credit(_Control, tag=6):
    """To the source of a federated queue: how many more messages the destination's consumers would take now."""

    messages: Annotated[int, Meta(ge=0)]


Control = Greeting | InterestChange | InterestComplete | RetainedDigest | RetainedOffer | RetainedAnswer | Credit


class ControlReceiver(Protocol):
    """An end whose spec has `federating`. It ignores what it cannot use, and speaks through its listener."""

    def receive_control(self, control: Control) -> None: ...
