"""What a site tells of one message. Other sites read these too, so a new field needs a default."""

from typing import Annotated, Final

from msgspec import Meta, Struct

MOST_EVENTS: Final = 200
Moment = Annotated[int, Meta(ge=0, le=1 << 47)]  # ms since 1970

ANSWERED: Final = "answered"
RESTRICTED: Final = "restricted"
BUSY: Final = "busy"
UNREACHABLE: Final = "unreachable"
BEST_FIRST: Final = (ANSWERED, RESTRICTED, BUSY, UNREACHABLE)


class Event(Struct, omit_defaults=True):
    """One thing that happened to the message."""

    at: Moment
    vhost: str
    event: str
    text: str  # goes on from `event`, for people
    exchange: str | None = None
    key: str | None = None
    queues: list[str] = []
    queue: str = ""
    link: str = ""
    peer: str = ""
    user: str = ""
    reason: str = ""
    count: int = 1


class SiteTrace(Struct, omit_defaults=True):
    """What happened to the message at one site."""

    site: str
    state: str
    via: list[str] = []  # the sites between the one that asked and this
    since: Moment | None = None
    aged_out: bool = False
    waiting_in: list[str] = []
    note: str = ""
    events: Annotated[list[Event], Meta(max_length=MOST_EVENTS)] = []
