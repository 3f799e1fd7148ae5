"""What this site knows of other sites: whether a store has gone backwards, and the notices that they exchange."""

import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from adapters.site.connection import SiteConnection
from adapters.site.frames import LARGEST_COUNT, MOST_NOTICES, RUNS_NAMED, Card, Notice, Notices, Standing
from adapters.site.parked import ParkedBook
from adapters.site.parts import KeptParts
from adapters.site.receipts import ReceiptBook
from adapters.site.room import SiteRoom
from adapters.site.trace import TraceQueries
from adapters.transport.client import peer_text
from broker.api import Broker
from broker.model.clock import Clock

log = logging.getLogger("crossdock.links")

_KIND: Final = "site"
_OWN_RUN: Final = "own run"
_FIRST_COMMITS: Final = b"first commits"
_WENT_BACKWARDS: Final = "store-restored"  # the code of a notice about the reader's own store
_LOSS: Final = "the restore of site %s has lost %d messages that their sender no longer keeps"
_CLOCK_STEP_MS: Final = 60_000
_MOST_REMOTES: Final = 64  # of one site's names for this one


class PeerBacklog(Struct):
    """What another site last said that its links to this one hold."""

    backlog: int
    since_ms: int  # by our wall clock
    parked: int


class KnownPeer(Struct):
    """What this site has stored of another."""

    site: str
    store: str = ""
    run: str = ""
    commit: int = 0  # the highest that it has told us of
    last_seen_ms: int = 0  # by the wall clock
    has_dialled_in: bool = False
    warning: str = ""  # that its store went backwards; stands until it is dismissed
    backlogs: dict[str, PeerBacklog] = field(default_factory=dict, name="standings")  # by its name for this site
    vhost: str = "/"  # in which it last linked in
    pulled: dict[str, tuple[str, str]] = {}  # by its link, the vhost and the queue that it moves messages from
    own_warning: str = ""  # likewise of this site's store, as the other saw it
    dismissed: list[str] = []  # the latest of either kind
    lost_here: int = 0  # of its messages, in a restore of this site. These two stand until they are dismissed.
    lost_there: int = 0
    ever_lost_here: int = 0  # likewise between these two stores, dismissed or not
    ever_lost_there: int = 0
    holder: str = ""  # the run that last linked in
    left_ms: int = 0  # when that said goodbye, by the steady clock
    copies: list[str] = []  # the runs of other live copies of its store
    copy_address: str = ""  # of the latest


@dataclass(eq=False, repr=False)
class NoticeChannel:
    """Exchanges the time, and problems that the other site can act on, over one connection.

    It sends only what has changed, so that an idle connection stays idle.
    """

    _clock: Clock
    _connection: SiteConnection
    site: str
    _restored: Callable[[str], None]
    received: Sequence[Notice] = ()
    _sent: tuple[list[Notice], int] | None = None
    _sent_lead: int = 0  # of our wall clock over our steady one
    _their_lead: int | None = None  # of their wall clock over our steady one

    @property
    def clock_ahead_ms(self) -> int:
        """Of the other site."""
        return 0 if self._their_lead is None else self._clock.now() + self._their_lead - self._clock.wall()

    def send(self, notices: Sequence[Notice], lost: int) -> None:
        wall, listed = self._clock.wall(), list(notices[:MOST_NOTICES])
        lead = wall - self._clock.now()
        if (listed, lost) != self._sent or abs(lead - self._sent_lead) > _CLOCK_STEP_MS:
            self._sent, self._sent_lead = (listed, lost), lead
            self._connection.send(Notices(max(wall, 0), listed, lost))

    def handle(self, frame: Notices) -> None:
        self._their_lead = frame.wall_ms - self._clock.now()
        notices = [replace(notice, text=peer_text(notice.text)) for notice in frame.notices]
        self.received = [notice for notice in notices if notice.code != _WENT_BACKWARDS]
        for notice in notices:
            if notice.code == _WENT_BACKWARDS:
                self._restored(notice.text)


class KnownPeers:
    """All the sites that this one has met, and how it introduces itself to them."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # A run's name lists the runs before it, so that a late greeting from one of them is known for what it is.
        stored, commits = broker.recall(_OWN_RUN), broker.durable_commits
        run = " ".join([secrets.token_hex(8), *stored.get(b"", b"").decode().split()][:RUNS_NAMED])
        earlier = [int(first) for first in stored.get(_FIRST_COMMITS, b"").split()][: RUNS_NAMED - 1]
        broker.remember(_OWN_RUN, b"", run.encode)
        broker.remember(_OWN_RUN, _FIRST_COMMITS, " ".join(map(str, [commits, *earlier])).encode)
        self.own_info = Card(broker.site, broker.store_id, run, commits, broker.limits.message_size, earlier)
        self.channels: set[NoticeChannel] = set()  # one for each open connection
        self.receipts = ReceiptBook(broker)
        self.parked = ParkedBook(broker)
        self.parts = KeptParts(lambda: broker.limits.memory // 16, broker.new_scratch)
        self.room = SiteRoom(broker)
        self.windows: dict[str, int] = {}  # by site, what its line carried when the last connection ended
        self.refused_as_copy: dict[str, str] = {}  # by remote, its words
        self._notices: Mapping[str, Sequence[Notice]] = {}
        known = (msgpack.decode(record, type=KnownPeer) for record in broker.recall(_KIND).values())
        self.by_site = {other.site: other for other in known}
        self.trace_queries = TraceQueries(
            broker, lambda: [(other.site, other.vhost) for other in self.by_site.values() if other.has_dialled_in]
        )

    def meet(self, info: Card) -> KnownPeer:
        other = self.by_site.setdefault(info.site, KnownPeer(info.site))
        if info.own_run not in other.run.split(" "):
            other.backlogs = {}
            if info.store == other.store and (resumed := _resumed_at(info, other.run)) < other.commit:
                other.warning = (
                    f"the store of site {info.site} went backwards, from commit {other.commit} to "
                    f"{resumed}, as after a restored backup"
                )
                log.error("%s", other.warning)
            if info.store != other.store:
                other.ever_lost_here = other.ever_lost_there = 0
            other.store, other.run, other.commit = info.store, info.run, info.first_commit
        self.saw(other, other.commit)
        return other

    def open_channel(self, other: KnownPeer, connection: SiteConnection) -> NoticeChannel:
        """After the greeting. Take it out of `channels` when the connection ends."""
        channel = NoticeChannel(self._broker.clock, connection, other.site, partial(self.record_warning, other))
        self.channels.add(channel)
        self._send_notices(channel)
        return channel

    def send_notices(self, notices: Mapping[str, Sequence[Notice]]) -> None:
        """By site, all that it should know now."""
        self._notices = notices
        for channel in self.channels:
            self._send_notices(channel)

    def record_warning(self, other: KnownPeer, text: str) -> None:
        """The other site has seen this one's store go backwards."""
        if text and text != other.own_warning and text not in other.dismissed:
            other.own_warning = text
            self.save(other)

    def dismiss_warnings(self, other: KnownPeer) -> None:
        other.dismissed = [*filter(None, (other.warning, other.own_warning)), *other.dismissed][:4]
        other.warning = other.own_warning = ""
        self.save(other)

    def record_loss(self, other: KnownPeer, count: int) -> None:
        """In a restore of this site. The other gives the count, and no sum of those may outgrow a frame's."""
        other.lost_here = min(other.lost_here + count, LARGEST_COUNT)
        other.ever_lost_here = min(other.ever_lost_here + count, LARGEST_COUNT)
        log.error(_LOSS, self._broker.site, count)
        self.save(other)
        self.send_notices(self._notices)

    def learn_loss(self, other: KnownPeer, ever: int) -> None:
        """Only the receiver's count is true to what it lacks after any restores, so the sender shows that one."""
        if more := ever - other.ever_lost_there:
            other.lost_there, other.ever_lost_there = min(max(other.lost_there + more, 0), LARGEST_COUNT), ever
            if more > 0:
                log.error(_LOSS, other.site, more)
            self.save(other)

    def dismiss_losses(self, other: KnownPeer) -> None:
        other.lost_here = other.lost_there = 0
        self.save(other)

    def dismiss_copies(self, other: KnownPeer) -> None:
        other.copies = []
        self.save(other)

    def record_backlog(self, other: KnownPeer, remote: str, frame: Standing) -> None:
        other.backlogs.pop(remote, None)
        other.backlogs[remote] = PeerBacklog(frame.backlog, self._broker.clock.wall() - frame.oldest_ms, frame.parked)
        if len(other.backlogs) > _MOST_REMOTES:
            del other.backlogs[next(iter(other.backlogs))]

    def saw(self, other: KnownPeer, commit: int = 0) -> None:
        """Only for frames that cause a commit anyway: on heartbeats, two idle sites would keep each other writing."""
        other.commit, other.last_seen_ms = max(other.commit, commit), self._broker.clock.wall()
        self.save(other)

    def save(self, other: KnownPeer) -> None:
        self._broker.remember(_KIND, other.site.encode(), lambda: msgpack.encode(other))

    def _send_notices(self, channel: NoticeChannel) -> None:
        other = self.by_site[channel.site]
        warnings = [Notice(_WENT_BACKWARDS, other.warning)] if other.warning else []
        channel.send([*warnings, *self._notices.get(channel.site, ())], other.ever_lost_here)


def _resumed_at(info: Card, known_runs: str) -> int:
    """The commit from which its store went on after the latest of its runs that we know.

    By its present count alone, a restored site that had been busy and restarted would pass for whole.
    """
    known, firsts = known_runs.split(" "), [info.first_commit, *info.earlier_first_commits]
    earlier_runs = info.earlier_runs
    return next((first for first, before in zip(firsts, earlier_runs, strict=False) if before in known), firsts[-1])
