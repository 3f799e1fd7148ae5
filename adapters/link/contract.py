"""What the link runner asks of a source and a destination. Retry, dedup, parking and status are the runner's.

An end serves one attempt: it is opened once and closed once, also when `open` failed or was cancelled. After `close`,
or after it has reported `failed`, it calls nothing. Every call is made on the event loop.

A destination only reports what happened, in its answers and in the kind of error that it fails with. The runner decides
what is sent again, when, and how many at a time.
"""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from adapters.link.control import Control
from broker.model.errors import Refused
from broker.model.history import History
from broker.model.message import Message

log = logging.getLogger("crossdock.links")

Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class Pushback(Enum):
    """Why a destination turned a message away while it might have taken those behind it."""

    NO_ROOM = "no room"  # such as a full queue
    TOO_FAST = "too fast"  # such as a spent quota


class LinkError(Exception):
    """Nothing can pass now. The text goes to the log and the link's status, so it holds no secret."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class LineDown(LinkError):
    """The connection that the links to a site share has ended, or cannot be made. `back` is set once there is one.

    `was_cut` says that the line ended it, and neither site, so that it is worth dialling again at once.
    """

    def __init__(self, cause: str, back: asyncio.Event, was_cut: bool = False) -> None:
        super().__init__(cause)
        self.back = back
        self.was_cut = was_cut


class PoisonSuspected(LinkError):
    """Perhaps a message is the cause: the one with this serial, or else any that has no answer yet.

    With `is_refusal` the destination has answered no, so trying again would tell nothing new.
    """

    def __init__(self, cause: str, serial: int | None = None, is_refusal: bool = False) -> None:
        super().__init__(cause)
        self.serial = serial
        self.is_refusal = is_refusal


class HungUpOn(PoisonSuspected):
    """The connection ended without a word while messages had no answer. That may as well have been the network."""


class SeveralSuspected(LinkError):
    """A shared connection ended, perhaps over another link's message, or over this one's first `count` unanswered."""

    def __init__(self, cause: str, count: int) -> None:
        super().__init__(cause)
        self.count = count


def internal_error(error: BaseException) -> LinkError:
    """Stands for a bug of ours. It names only the type, since the error's text could hold a secret."""
    return LinkError(f"internal error: {type(error).__name__}")


def as_link_error(error: BaseException, link: str) -> LinkError:
    """What an end reports when its work raises. Anything unexpected is logged with its traceback."""
    if isinstance(error, LinkError):
        return error
    if isinstance(error, Refused):
        return LinkError(error.text)
    log.error("link %s failed with an internal error", link, exc_info=error)
    return internal_error(error)


def failure_of(task: asyncio.Task[Any], link: str) -> LinkError | None:
    """What an end reports of a task of its own that has finished."""
    error = None if task.cancelled() else task.exception()
    return None if error is None else as_link_error(error, link)


class Delivery(Struct, gc=False):
    """A message on its way through a link."""

    serial: int  # names the message to its source, which never uses it for another
    message: Message
    age_ms: int = 0  # how much of the message's time to live has passed
    address: bytes = b""  # for a destination with a `path` or `destination` template: what that gave
    identity: bytes = b""  # for a stream: the same on every try, and no other message's
    stored_at: int = 0  # its address in this site's store, while it is as the source had it


class NackReason(Enum):
    UNROUTABLE = "unroutable"
    REFUSED = "refused"  # it will never be taken, so it is parked
    DUPLICATE = "duplicate"  # the destination had it already
    EXPIRED = "expired"  # while it waited for the line


class Nack(Struct, array_like=True, gc=False):
    """A destination's answer for a message that it has not taken."""

    serial: int
    reason: NackReason
    text: str = ""


class EndLocation(Struct, frozen=True, array_like=True):
    """Where an end is, so that a copy is never sent back there. Both ends on one broker must spell it alike."""

    site: str  # for another kind of broker, the remote's name
    vhost: str = ""
    exchange: str | None = ""  # None for a queue


class Stamp(Struct, frozen=True, array_like=True):
    """What all of a link's messages have in common. Another site is told it once, and applies it itself."""

    link: Name  # SITE/NAME
    place: EndLocation  # of the source
    store: Name  # whose serials the minted ids are made from
    headers: dict[str, str] = {}
    is_copy: bool = False
    is_federated: bool = False
    adds_hop: bool = True


class SourceInfo(Struct, frozen=True):
    """What a source says of itself when it has opened."""

    place: EndLocation
    # A source whose serials outlive a connection names its store, and lists what it sent but has not durably settled.
    # It sends those again, first. It is settled in the step that finishes a message, and so in the same commit.
    store: str = ""
    unsettled: Sequence[int] = ()
    warning: str = ""  # shown in the link's status
    # A source that tells when its report changes need not be asked. This takes what it is to call then.
    watch: Callable[[Callable[[], None]], None] | None = None


class Feeder(Protocol):
    """What gives messages to the sender of a link between sites: a runner's transfer, or a source that is pulled."""

    def set_window(self, window: int) -> None:
        """How many unanswered messages suit the line."""

    def oldest_ms(self) -> int:
        """For how long the oldest unsettled message has waited at the source."""

    def refill_wait(self, size: int) -> float:
        """The seconds until a kept message may be sent again. With 0, it counts as sent."""

    def refill_refused(self, delivery: Delivery, nack: Nack) -> None: ...
    def receiver_lost(self, lost: int, newer: int) -> None:
        """It has lost so many for good. `newer` were delivered after those, and will be again."""


class SiteSender(Protocol):
    """What a destination at another site does beyond any other. It takes messages unstamped."""

    def start(self, feeder: Feeder, stamp: Stamp, source: "LocalHistory | None", unsettled: list[int]) -> None: ...
    def hurry(self) -> None:
        """Nothing more will be sent until there are answers."""

    def set_paused(self, on: bool) -> None: ...
    def forget(self, serials: list[int]) -> None:
        """The source has lost these, and will not send them."""

    def parked(self, serial: int) -> None:
        """The link has parked it, whether it was sent or not."""

    def close(self) -> None:
        """It stores what it is answered, so it must end in the step in which its feeder stops listening."""


class LocalHistory(Protocol):
    """What a source at this site knows beyond any other."""

    def history(self) -> History | None: ...
    def send_retained(self, with_clears: bool) -> None: ...
    async def read_again(self, serial: int) -> Message | None: ...


class DestinationInfo(Struct, frozen=True):
    """What a destination says of itself when it has opened."""

    place: EndLocation
    max_body: int | None = None  # larger messages are parked without a try
    site: SiteSender | None = None
    taken: Sequence[int] = ()  # serials that another site has a receipt for
    warning: str = ""
    at_once: int | None = None  # the most that it works on; the rest waits with the runner, which can hold it back
    has_quota: bool = False  # it may refuse the rest of any burst, or just the first of it
    # Of a destination that shares its connection: like `send`, but no other link has anything in flight meanwhile.
    send_alone: Callable[[list[Delivery]], None] | None = None


class SourceReport(Struct, frozen=True, array_like=True):
    """How much waits at a source, and what is wrong there."""

    backlog: int = 0  # waiting at the source, or sent and unsettled
    oldest_ms: int = 0
    dropped: int = 0  # by the source's own limits
    trouble: str = ""  # why nothing new will come, although the source is open
    is_silent: bool = False  # its heartbeats are overdue
    notice: str = ""  # shown in the link's status, though it runs
    is_moving: bool = False  # bytes are coming in over its line


class SourceListener(Protocol):
    """What a source reports to."""

    def arrived(self, deliveries: list[Delivery]) -> None:
        """In the source's order. It may call `settle` or `set_credit` before it returns."""

    def lost(self, serials: list[int]) -> None:
        """These were unsettled, and will not arrive again. The source has counted that."""

    def send_control(self, control: Control) -> None: ...
    def failed(self, error: LinkError) -> None: ...


class Source(Protocol):
    """The end that a link takes messages from."""

    async def open(self, listener: SourceListener) -> SourceInfo:
        """Raises LinkError, or at this site the core's Refused. Nothing arrives before the first `set_credit`."""

    def set_credit(self, window: int) -> None:
        """How many may be unsettled at a time. 0 asks for no more, as far as the protocol can; what is held stays."""

    def settle(self, serials: list[int]) -> None:
        """These may be removed at the source. They can come in any order."""

    def report(self) -> SourceReport | None:
        """None if the source cannot tell."""

    def close(self) -> None:
        """What is unsettled stays at the source."""


class DestinationListener(Protocol):
    """What a destination reports to."""

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        """`taken` are safe at the destination."""

    def send_control(self, control: Control) -> None:
        """Only on a federated link."""

    def pushed_back(self, pushback: Pushback) -> None:
        """At once, since the attempt may end in some other way before the destination has failed over it."""

    def warned(self, text: str) -> None:
        """Replaces the warning in its `DestinationInfo`. "" ends it."""

    def progressed(self) -> None:
        """No answer yet, but bytes are getting through."""

    def failed(self, error: LinkError) -> None:
        """All that has no answer is sent again, in order, to a new destination."""


class Destination(Protocol):
    """The end that a link sends messages to."""

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        """Raises as a source does. The `unsettled` are serials of `store` that may have been sent before."""

    def send(self, deliveries: list[Delivery]) -> None:
        """Never blocks. Each gets one answer, now or later, unless the destination fails first."""

    def close(self) -> None: ...


def fresh_serials() -> Iterator[int]:
    """For a source that has none of its own. They differ from those of any other attempt."""
    return itertools.count(secrets.randbits(62))
