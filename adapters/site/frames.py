"""The frames of the site protocol, each a MessagePack array that starts with its tag. docs/site-protocol.md has more.

A field may be added at the end with a default, since a reader skips what it does not know. A new frame needs a new
version. `commit` is the sender's count of durable commits, by which its store is seen to go backwards.
"""

from typing import Annotated, Final

from msgspec import Meta, Struct

from adapters.link.contract import LinkError, Nack, SourceReport, Stamp
from adapters.link.control import Control
from adapters.link.specs import MAX_WINDOW, USUAL_PRIORITY
from broker.api import MOST_RUNS
from broker.model.message import MAX_TTL_MS, Message
from broker.model.settings import Federating, KeepDelivered, QueueSettings
from broker.model.stream_settings import StartAt
from broker.model.trace import SiteTrace

VERSION: Final = 4
PATH: Final = "/link"
# A window in flight, one whose settlement is being committed, and as much again for a site that only relays.
MAX_RECEIPTS: Final = 4 * MAX_WINDOW
MOST_IN_BATCH: Final = 1024
MOST_LISTED: Final = MAX_RECEIPTS + MOST_IN_BATCH  # serials, since a batch that passes the limit is taken whole
LARGEST_PIECE: Final = 256 << 10
MOST_PIECES: Final = 1024
MOST_PARKED: Final = 256
MOST_UNCOVERED: Final = 1024
MOST_SITES_ON_THE_WAY: Final = 16
MOST_ACCOUNTS: Final = 20_000
LONGEST_PATIENCE_MS: Final = 60_000
MOST_NOTICES: Final = 64
MOST_ABSORBED: Final = 8
STAMP_BYTES: Final = 64 << 10  # the receiver stores it with each message
LARGEST_COUNT: Final = 1 << 50
LARGEST_JUMP: Final = LARGEST_COUNT // 2  # no count is taken past this on a site's word, so that it can go on rising
RUNS_NAMED: Final = 8

# The codes of a goodbye
STOPS: Final = "stops"
COPIED: Final = "store-copied"

SiteName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,255}\Z")]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Count = Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]
Milliseconds = Annotated[int, Meta(ge=1, le=1 << 40)]
Priority = Annotated[int, Meta(ge=0, le=9)]
Number = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Serials = Annotated[list[Number], Meta(max_length=MOST_LISTED)]  # each less the one before it
Spans = Annotated[list[tuple[Number, Number]], Meta(max_length=MOST_RUNS)]


def other_version(site: str, version: int, own_site: str) -> LinkError:
    return LinkError(
        f"site {site} speaks version {version} of the site protocol, and site {own_site} version {VERSION};"
        f" upgrade the crossdock of site {site if version < VERSION else own_site}"
    )


class Packet(Struct, array_like=True, gc=False):
    """One WebSocket message after the greeting. Fields that it does not need are left off its end."""

    ask: Annotated[int, Meta(ge=0, le=2)]  # whether it wants confirming: no, within a heartbeat, or at once
    pieces: Annotated[list[tuple[Count, memoryview]], Meta(max_length=MOST_PIECES)] = []  # see codec.py
    received: Count = 0  # how many more of the reader's packets have come in
    arrival_ms: Count = 0  # of the last of those, after the one that was reported before


class Card(Struct, array_like=True, frozen=True):
    """How a site introduces itself."""

    site: SiteName
    store: Name
    run: Name  # new at each start, and followed by those of the runs before it
    first_commit: int  # of this run
    message_size: Annotated[int, Meta(ge=0, le=1 << 30)]
    earlier_first_commits: Annotated[list[int], Meta(max_length=RUNS_NAMED)] = []  # of the runs that `run` names next

    @property
    def own_run(self) -> str:
        return self.run.partition(" ")[0]

    @property
    def earlier_runs(self) -> list[str]:
        return self.run.split(" ")[1:]


class _Frame(Struct, array_like=True):
    pass


# The greeting. It has this form in every version, so that any two sites can tell each other what is wrong.


class Hello(_Frame, tag=1):
    version: int
    card: Card
    user: str | None
    password: str
    vhost: str
    remote: Name  # the dialler's name for this site; a newer connection for it replaces the older
    links: list[str]  # all in the dialler's route file, so that what was kept for others can be let go
    heartbeat_ms: Milliseconds
    timeout_ms: Milliseconds


class Welcome(_Frame, tag=2):
    version: int
    card: Card
    warning: str = ""
    largest_piece: Count = LARGEST_PIECE  # that the dialler should send


class Goodbye(_Frame, tag=3):
    reason: str
    code: str = ""


# About the connection


class Probe(_Frame, tag=4):
    """To the dialler, when another site claims its name."""


class Alive(_Frame, tag=16):
    """The answer to a probe, after a commit. A node that has been deposed can make none."""


class Standing(_Frame, tag=7):
    """From the dialler: what its links to this site hold."""

    backlog: Count
    oldest_ms: Count
    parked: Count
    links: list[str] | None = None  # as in the hello, after a reload has changed them


class Ask(_Frame, tag=8):
    """What happened to this message, there and at the sites behind?"""

    number: int  # of this frame on its connection
    token: Annotated[bytes, Meta(max_length=32)]  # the same on every way that one question takes
    id: Annotated[bytes, Meta(min_length=1, max_length=65_535)]
    way: Annotated[list[SiteName], Meta(max_length=MOST_SITES_ON_THE_WAY)]  # from the first site to the sender
    is_monitor: bool  # at every site on the way
    patience_ms: Annotated[int, Meta(ge=0, le=LONGEST_PATIENCE_MS)]  # how long to wait for those behind


class Tell(_Frame, tag=9):
    number: int
    accounts: Annotated[list[SiteTrace], Meta(max_length=MOST_ACCOUNTS)]  # none if it has answered by another way


class Notice(Struct, array_like=True, frozen=True):
    """A problem at the sender that the reader can act on."""

    code: Annotated[str, Meta(max_length=64)]
    text: Annotated[str, Meta(max_length=2048)]


class Notices(_Frame, tag=15):
    """From either side. It replaces the last."""

    wall_ms: Count
    notices: Annotated[list[Notice], Meta(max_length=MOST_NOTICES)]
    lost: Count = 0  # of the reader's messages, in all restores of the sender


# About one link, on its channel


class OnChannel(_Frame):
    pass


class Detach(OnChannel, tag=5):
    reason: str = ""


class Aside(OnChannel, tag=6):
    note: Control


class Floors(Struct, array_like=True, frozen=True):
    """From the start of each of the sender's runs, the serials that it has durably finished with."""

    source: Annotated[str, Meta(max_length=255)] = ""  # the queue or stream that they are about
    spans: Spans = []


class Parked(Struct, array_like=True, frozen=True):
    """The serials that the sender has parked, which no floor vouches for."""

    latest: Annotated[list[Number], Meta(max_length=MOST_PARKED)] = []
    earlier: tuple[Number, Number] | None = None  # the span of those before them


class Partial(Struct, array_like=True, frozen=True):
    """The beginning of a large body, which the receiver has kept."""

    size: Count  # of the whole
    length: Count
    digest: bytes  # SHA-256


class Position(Struct, array_like=True, frozen=True):
    """What a receiver has durably got from one store over one link."""

    count: Count = 0  # of messages. A message's position is this count when it was taken.
    settled: Count = 0  # the highest count that the sender has said to be durably settled
    # For the rest, the serials at consecutive positions, each list with the position before its first.
    receipts: Annotated[list[tuple[Count, Serials]], Meta(max_length=MOST_LISTED)] = []
    floors: Floors = Floors()
    parked: Parked = Parked()
    # The latest serials whose receipts went before a floor covered them, each less the one before it.
    uncovered: Annotated[list[Number], Meta(max_length=MOST_UNCOVERED)] = []
    partial: Partial | None = None
    diverted: Count = 0  # as the last `Diverted` said


class Sending(Struct, array_like=True, frozen=True):
    """What the route file says of how a link's messages are sent."""

    priority: Priority = USUAL_PRIORITY
    window: Annotated[int, Meta(ge=1, le=MAX_WINDOW)] = MAX_WINDOW
    is_patient: bool = False  # answers may wait
    linger_ms: Annotated[int, Meta(ge=0, le=3_600_000)] = 0
    keep_delivered: KeepDelivered | None = None


# The dialler pushes.


class Offer(OnChannel, tag=10):
    link: Name
    queue: Name | None
    exchange: Annotated[str, Meta(max_length=255)] | None
    waits_for_route: bool
    store: Name  # whose serials these are
    federating: Federating | None = None
    stream: Name | None = None
    priority: Priority = USUAL_PRIORITY


class Accepted(OnChannel, tag=11):
    position: Position


class Begin(OnChannel, tag=17):
    stamp: Stamp


# The dialler pulls.


class Request(OnChannel, tag=20):
    link: Name
    queue: Name | None
    exchange: Name | None
    keys: Annotated[list[Annotated[bytes, Meta(max_length=1024)]], Meta(max_length=10_000)]
    buffer: QueueSettings
    federating: Federating | None = None
    stream: Name | None = None
    start_at: StartAt = StartAt.NEXT  # these two count only the first time that the link reads the stream
    start: Annotated[int, Meta(ge=0, le=1 << 53)] = 0
    absorbs: Annotated[tuple[Name, ...], Meta(max_length=MOST_ABSORBED)] = ()  # links whose buffers join this one's
    sending: Sending = Sending()
    position: Position = Position()
    store: Annotated[str, Meta(max_length=255)] = ""  # that the position is about; the welcome may not have come
    allowed: Annotated[int, Meta(ge=0, le=MAX_WINDOW)] = 0  # as by `Allow`


class Granted(OnChannel, tag=21):
    unsettled: Serials  # that were sent before, and will be sent again


class Allow(OnChannel, tag=22):
    window: Annotated[int, Meta(ge=0, le=MAX_WINDOW)]


class Lost(OnChannel, tag=23):
    """These unsettled ones will not be sent again after all."""

    serials: Serials


class Status(OnChannel, tag=24):
    report: SourceReport


# Between sender and receiver, whichever has dialled. Serials go on from the last that was sent on the channel.


class Batch(OnChannel, tag=12):
    commit: Count
    serials: Annotated[list[Number], Meta(max_length=MOST_IN_BATCH)]
    messages: Annotated[list[Message], Meta(max_length=MOST_IN_BATCH)]
    is_urgent: bool = False  # all that has been sent so far wants its answer without delay
    ages_ms: Annotated[list[Annotated[int, Meta(ge=0, le=2 * MAX_TTL_MS)]], Meta(max_length=MOST_IN_BATCH)] = []
    has_parts: bool = False  # its only message gets the body that came in parts


class Part(OnChannel, tag=18):
    size: Count  # of the whole body
    offset: Count
    data: bytes


class Answer(OnChannel, tag=13):
    commit: Count
    # Those that the receiver has counted, in that order: so many of the first unanswered, or else these.
    counted: Count | Serials
    nacks: Annotated[list[Nack], Meta(max_length=MAX_RECEIPTS)] = []  # only a duplicate is counted too


class Settled(OnChannel, tag=14):
    """The sender has durably settled all up to this position, so their receipts can go."""

    commit: Count
    count: Count
    floors: Floors | None = None  # those that have changed
    parked: Parked | None = None  # those that the receiver does not list yet


class Skip(OnChannel, tag=19):
    """The messages up to this position were lost in a restore, and the sender no longer has them."""

    count: Count


class Diverted(OnChannel, tag=25):
    """How many messages the link's refills have parked, in all. If that falls, a restore has lost so many."""

    count: Count


class Unstream(OnChannel, tag=26):
    """The receiver has no memory for this channel's zstd stream. The sender ends it, and says so with `is_done`."""

    is_done: bool = False


Greeting = Hello | Welcome | Goodbye
Frame = (
    Goodbye | Probe | Alive | Standing | Ask | Tell | Notices | Detach | Aside | Offer | Accepted | Begin
    | Request | Granted | Allow | Lost | Status | Batch | Part | Answer | Settled | Skip | Diverted | Unstream
)  # fmt: skip
