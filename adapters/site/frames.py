"""The frames of the site protocol, each a MessagePack array that starts with its tag.

A field may be added at the end with a default, since a reader skips what it does not know. A new frame needs a new
version. `commit` is the sender's count of durable commits, by which its store is seen to go backwards.
"""

from typing import Annotated, Final

from msgspec import Meta, Struct

from adapters.link.contract import Delivery, LinkError, Nack, SourceReport
from adapters.link.control import Control
from adapters.link.specs import MAX_WINDOW
from broker.model.settings import Federating, QueueSettings
from broker.model.stream_settings import StartAt
from broker.model.trace import SiteTrace

VERSION: Final = 3
NOTICE_VERSION: Final = 3  # the first with `Notices`
OLDEST_VERSION: Final = 2
PATH: Final = "/link"
# A window in flight, one whose settlement is being committed, and as much again for a site that only relays.
MAX_RECEIPTS: Final = 4 * MAX_WINDOW
MOST_SITES_ON_THE_WAY: Final = 16
MOST_ACCOUNTS: Final = 20_000
LONGEST_PATIENCE_MS: Final = 60_000
MOST_NOTICES: Final = 64
MOST_ABSORBED: Final = 8
RUNS_NAMED: Final = 8

SiteName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,255}\Z")]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Serials = Annotated[list[int], Meta(max_length=MAX_RECEIPTS)]
Count = Annotated[int, Meta(ge=0, le=1 << 50)]
Milliseconds = Annotated[int, Meta(ge=1, le=1 << 40)]


def too_old(site: str, version: int) -> LinkError:
    return LinkError(
        f"site {site} speaks version {version} of the site protocol, and {OLDEST_VERSION} is the oldest that is still"
        " spoken; upgrade its crossdock"
    )


class Card(Struct, array_like=True, frozen=True):
    """How a site introduces itself."""

    site: SiteName
    store: Name
    run: Name  # new at each start
    first_commit: int  # of this run
    message_size: Annotated[int, Meta(ge=0, le=1 << 30)]
    earlier_first_commits: Annotated[list[int], Meta(max_length=RUNS_NAMED)] = []  # of the runs that `run` names next


class _Frame(Struct, array_like=True):
    pass


class Hello(_Frame, tag=1):
    version: int  # the newest that the dialler speaks
    card: Card
    user: str | None
    password: str
    vhost: str
    remote: Name  # the dialler's name for this site; a newer connection for it replaces the older
    links: list[str]  # all in the dialler's route file, so that what was kept for others can be let go
    heartbeat_ms: Milliseconds
    timeout_ms: Milliseconds


class Welcome(_Frame, tag=2):
    version: int  # the one to use
    card: Card
    warning: str = ""


class Goodbye(_Frame, tag=3):
    reason: str


class Beat(_Frame, tag=4):
    chunks: int  # how many chunks of long frames have come in, which shows that a slow line is moving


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


class OnChannel(_Frame):
    channel: int  # chosen by the dialler, and never reused on one connection


class Detach(OnChannel, tag=5):
    reason: str = ""


class Aside(OnChannel, tag=6):
    note: Control


# The dialler pushes.


class Offer(OnChannel, tag=10):
    link: Name
    queue: Name | None
    exchange: Annotated[str, Meta(max_length=255)] | None
    waits_for_route: bool
    store: Name  # whose serials these are
    unsettled: Serials
    federating: Federating | None = None
    stream: Name | None = None


class Accepted(OnChannel, tag=11):
    taken: Serials


class Batch(OnChannel, tag=12):
    """Also sent by a site that is pulled from."""

    deliveries: Annotated[list[Delivery], Meta(max_length=MAX_WINDOW)]
    commit: int


class Answer(OnChannel, tag=13):
    taken: Serials
    nacks: list[Nack]
    commit: int


class Forget(OnChannel, tag=14):
    """The sender's settlement is durable. Also sent by a site that is pulled from."""

    serials: Serials
    commit: int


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


class Granted(OnChannel, tag=21):
    unsettled: Serials


class Allow(OnChannel, tag=22):
    window: Annotated[int, Meta(ge=0, le=MAX_WINDOW)]


class Settle(OnChannel, tag=23):
    serials: Serials
    commit: int


class Status(OnChannel, tag=24):
    report: SourceReport


Frame = (
    Hello | Welcome | Goodbye | Beat | Detach | Offer | Accepted | Batch | Answer | Forget
    | Request | Granted | Allow | Settle | Status | Aside | Standing | Ask | Tell | Notices
)  # fmt: skip
