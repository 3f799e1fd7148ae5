"""What a message is called in the trace, and what a site tells of it.

Other sites read the events too, so a new field needs a default.
"""

import re
from typing import Annotated, Final

from msgspec import Meta, Struct

from broker.model.message import Message

Name = bytes | int

_MINTED: Final = re.compile(rb"(.+)-([1-9a-f][0-9a-f]{0,14})")
MOST_EVENTS: Final = 200
Moment = Annotated[int, Meta(ge=0, le=1 << 47)]  # ms since 1970

ANSWERED: Final = "answered"
RESTRICTED: Final = "restricted"
BUSY: Final = "busy"
UNREACHABLE: Final = "unreachable"
BEST_FIRST: Final = (ANSWERED, RESTRICTED, BUSY, UNREACHABLE)


def traced_id(message: Message, serial: int, store: str) -> bytes:
    """Its id or, failing that, the one that a link would mint from its serial in that store."""
    return message.id or message.minted or b"%b-%x" % (store.encode(), serial)


def names_for(wanted: bytes, store: str) -> list[Name]:
    minted = _MINTED.fullmatch(wanted)
    return [wanted, int(minted[2], 16)] if minted and minted[1] == store.encode() else [wanted]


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
