"""What this site remembers of the others, by which it notices one whose store has gone backwards."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Final

from msgspec import Struct, msgpack

from adapters.site.connection import SiteConnection
from adapters.site.frames import RUNS_NAMED, Card, Notice, Standing
from adapters.site.notices import WENT_BACKWARDS, NoticeChannel
from adapters.site.trace import TraceQueries
from broker.api import Broker

log = logging.getLogger("crossdock.links")

_KIND: Final = "site"
_OWN_RUN: Final = "own run"
_FIRST_COMMITS: Final = b"first commits"


class LastStanding(Struct):
    backlog: int
    since_ms: int  # by our wall clock
    parked: int


class KnownPeer(Struct):
    site: str
    store: str = ""
    run: str = ""
    commit: int = 0  # the highest that it has told us of
    last_seen_ms: int = 0  # by the wall clock
    has_dialled_in: bool = False
    warning: str = ""  # that its store went backwards; stands until it is dismissed
    standings: dict[str, LastStanding] = {}  # by its name for this site
    vhost: str = "/"  # in which it last linked in
    pulled: dict[str, tuple[str, str]] = {}  # by its link, the vhost and the queue that it moves messages from
    own_warning: str = ""  # likewise of this site's store, as the other saw it
    dismissed: list[str] = []  # the latest of either kind


class KnownPeers:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # A run's name lists the runs before it, so that a late greeting from one of them is known for what it is.
        stored, commits = broker.recall(_OWN_RUN), broker.durable_commits
        run = " ".join([secrets.token_hex(8), *stored.get(b"", b"").decode().split()][:RUNS_NAMED])
        earlier = [int(first) for first in stored.get(_FIRST_COMMITS, b"").split()][: RUNS_NAMED - 1]
        broker.remember(_OWN_RUN, b"", run.encode)
        broker.remember(_OWN_RUN, _FIRST_COMMITS, " ".join(map(str, [commits, *earlier])).encode)
        self.own_card = Card(broker.site, broker.store_id, run, commits, broker.limits.message_size, earlier)
        self.channels: set[NoticeChannel] = set()  # one for each open connection
        self._notices: Mapping[str, Sequence[Notice]] = {}
        known = (msgpack.decode(record, type=KnownPeer) for record in broker.recall(_KIND).values())
        self.by_site = {other.site: other for other in known}
        self.trace_queries = TraceQueries(
            broker, lambda: [(other.site, other.vhost) for other in self.by_site.values() if other.has_dialled_in]
        )

    def meet(self, card: Card) -> KnownPeer:
        other = self.by_site.setdefault(card.site, KnownPeer(card.site))
        if card.run.partition(" ")[0] not in other.run.split(" "):
            other.standings = {}
            if card.store == other.store and (resumed := _resumed_at(card, other.run)) < other.commit:
                other.warning = (
                    f"the store of site {card.site} went backwards, from commit {other.commit} to "
                    f"{resumed}, as after a restored backup; messages may have been lost or repeated"
                )
                log.error("%s", other.warning)
            other.store, other.run, other.commit = card.store, card.run, card.first_commit
        self.saw(other, other.commit)
        return other

    def open_channel(self, other: KnownPeer, line: SiteConnection, version: int) -> NoticeChannel:
        """After the greeting. Take it out of `channels` when the connection ends."""
        channel = NoticeChannel(self._broker.clock, line, other.site, version, partial(self.warned, other))
        self.channels.add(channel)
        self._tell(channel)
        return channel

    def tell(self, notices: Mapping[str, Sequence[Notice]]) -> None:
        """By site, all that it should know now."""
        self._notices = notices
        for channel in self.channels:
            self._tell(channel)

    def warned(self, other: KnownPeer, text: str) -> None:
        """The other site has seen this one's store go backwards."""
        if text and text != other.own_warning and text not in other.dismissed:
            other.own_warning = text
            self.save(other)

    def dismiss_warnings(self, other: KnownPeer) -> None:
        other.dismissed = [*filter(None, (other.warning, other.own_warning)), *other.dismissed][:4]
        other.warning = other.own_warning = ""
        self.save(other)

    def heard(self, other: KnownPeer, remote: str, told: Standing) -> None:
        other.standings[remote] = LastStanding(told.backlog, self._broker.clock.wall() - told.oldest_ms, told.parked)

    def saw(self, other: KnownPeer, commit: int = 0) -> None:
        """Only for frames that cause a commit anyway: on heartbeats, two idle sites would keep each other writing."""
        other.commit, other.last_seen_ms = max(other.commit, commit), self._broker.clock.wall()
        self.save(other)

    def save(self, other: KnownPeer) -> None:
        self._broker.remember(_KIND, other.site.encode(), lambda: msgpack.encode(other))

    def _tell(self, channel: NoticeChannel) -> None:
        warning = self.by_site[channel.site].warning
        channel.tell([*([Notice(WENT_BACKWARDS, warning)] if warning else []), *self._notices.get(channel.site, ())])


def _resumed_at(card: Card, known_runs: str) -> int:
    """The commit from which its store went on after the latest of its runs that we know.

    By its present count alone, a restored site that had been busy and restarted would pass for whole.
    """
    known, firsts = known_runs.split(" "), [card.first_commit, *card.earlier_first_commits]
    earlier_runs = card.run.split(" ")[1:]
    return next((first for first, before in zip(firsts, earlier_runs, strict=False) if before in known), firsts[-1])
