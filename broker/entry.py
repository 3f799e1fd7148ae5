"""One message's place in one queue."""

from typing import Protocol

from msgspec import Struct

from broker.message import Message


class Home(Protocol):
    """The page on which an entry is stored."""

    def note(self, entry: "Entry") -> None:
        """Store the entry's new count, claim or settlement in the next commit."""


class Entry(Struct, gc=False, eq=False):
    """Consumers read `message`, `serial`, `stamp`, `expires`, `count` and `redelivered`; the rest is the queue's."""

    message: Message
    serial: int  # unique in this store for ever, and rising with each publish
    stamp: int  # site time at which it was queued
    weight: int
    durable: bool  # it outlives the process
    gated: bool = False  # no consumer may see it before its commit
    expires: int = 0  # site time; 0 is never
    priority: int = 0
    count: int = 0  # earlier deliveries that came back
    redelivered: bool = False  # it may have been delivered before, which a crash can leave uncounted
    claimant: int = 0
    settled: bool = False
    page: Home | None = None
    slot: int = 0
    address: int = 0
