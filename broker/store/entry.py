"""One message's place in one queue."""

from typing import TYPE_CHECKING

from broker.model.message import Message

if TYPE_CHECKING:
    from broker.store.pages import Page


class Entry:
    """Consumers read `message`, `serial`, `stamp`, `expires`, `count` and `redelivered`; the rest is the queue's.

    An entry that is paged out has no `message`. None is delivered so, but those in `Subscription.held` may be.
    """

    __slots__ = (
        "address",
        "claimant",
        "cost",
        "count",
        "durable",
        "expires",
        "gated",
        "is_paged_out",
        "message",
        "message_id",
        "page",
        "priority",
        "redelivered",
        "serial",
        "settled",
        "size",
        "slot",
        "stamp",
    )  # fmt: skip
    __deletable__ = ("message",)  # for mypyc

    message_id: bytes  # only once it is paged out, for the trace

    def __init__(self, message: Message, serial: int, stamp: int, cost: int, durable: bool, gated: bool) -> None:
        self.message = message
        self.size = len(message.body)
        self.serial = serial  # unique in this store for ever, and rising with each publish
        self.stamp = stamp  # site time at which it was queued
        self.cost = cost
        self.durable = durable  # it outlives the process
        self.gated = gated  # no consumer may see it before its commit
        self.expires = 0  # site time; 0 is never
        self.priority = 0
        self.count = 0  # earlier deliveries that came back
        self.redelivered = False  # it may have been delivered before, which a crash can leave uncounted
        self.claimant = 0
        self.settled = False
        self.page: Page | None = None
        self.slot = 0
        self.address = 0
        self.is_paged_out = False

    def without_message(self) -> "Entry":
        """A copy of a stored entry."""
        copy = Entry(self.message, self.serial, self.stamp, self.cost, self.durable, self.gated)
        copy.expires, copy.priority, copy.claimant = self.expires, self.priority, self.claimant
        copy.count, copy.redelivered = self.count, self.redelivered
        copy.page, copy.slot, copy.address, copy.size = self.page, self.slot, self.address, self.size
        copy.is_paged_out, copy.message_id = True, self.message.id or self.message.minted
        del copy.message
        return copy
