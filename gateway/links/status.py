"""What a site reports of its links, and of each site that has ever linked in."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum
from typing import Final

from adapters.link.contract import SourceReport
from adapters.site.server.server import SiteServer
from broker.api import Depth, LinkSession
from broker.inspect import views
from broker.model.names import SITE_BUFFERS, site_of_buffer


class State(Enum):
    STARTING = "starting"
    RUNNING = "running"
    RETRYING = "retrying"
    STALLED = "stalled"  # connected, but nothing moves
    PAUSED = "paused"


_WORST_FIRST: Final = (State.PAUSED, State.RETRYING, State.STALLED, State.STARTING, State.RUNNING)


@dataclass(frozen=True, slots=True)
class LinkStatus:
    """One row of `GET /v1/links`."""

    name: str
    state: State
    backlog: int
    oldest_seconds: float
    moved: int
    duplicates: int
    parked: int
    error: str | None
    dropped: int
    in_parking: int
    next_try_seconds: float | None
    dedup_held_seconds: float | None


def merged(name: str, statuses: Sequence[LinkStatus]) -> LinkStatus:
    """One row for several, such as the flows of a federation."""
    tries = [status.next_try_seconds for status in statuses if status.next_try_seconds is not None]
    held = [status.dedup_held_seconds for status in statuses if status.dedup_held_seconds is not None]
    return LinkStatus(
        name=name,
        state=min((status.state for status in statuses), key=_WORST_FIRST.index),
        backlog=sum(status.backlog for status in statuses),
        oldest_seconds=max(status.oldest_seconds for status in statuses),
        moved=sum(status.moved for status in statuses),
        duplicates=sum(status.duplicates for status in statuses),
        parked=sum(status.parked for status in statuses),
        error=next((status.error for status in statuses if status.error), None),
        dropped=sum(status.dropped for status in statuses),
        in_parking=sum({status.name: status.in_parking for status in statuses}.values()),
        next_try_seconds=min(tries, default=None),
        dedup_held_seconds=max(held, default=None),
    )


@dataclass(frozen=True, slots=True)
class SiteStatus:
    """One row of `GET /v1/sites`. `_to` is what waits here for that site. The rest is what it said last."""

    name: str
    connected: bool
    last_seen: datetime
    backlog_to: int
    oldest_seconds_to: float
    dropped_to: int
    backlog_from: int
    oldest_seconds_from: float
    parked: int
    error: str | None
    rate_to: float  # messages a second
    rate_from: float


def site_statuses(server: SiteServer, session_of: Callable[[str], LinkSession]) -> list[SiteStatus]:
    if not any(other.has_dialled_in for other in server.known_peers.by_site.values()):
        return []
    waiting: dict[str, list[SourceReport]] = defaultdict(list)
    for site, depth in _stored_backlogs(server, session_of):
        waiting[site].append(SourceReport(depth.waiting + depth.unsettled, depth.oldest_ms, depth.dropped))
    for site, peers in server.inbound.items():
        waiting[site] += [report for peer in peers.values() for report in peer.queue_reports()]
    statuses, now_ms, now = [], server.broker.clock.wall(), server.broker.clock.now()
    for name, other in sorted(server.known_peers.by_site.items()):
        if other.has_dialled_in:
            reports, theirs = waiting[name], other.backlogs.values()
            oldest_ms = max((now_ms - each.since_ms for each in theirs if each.backlog), default=0)
            statuses.append(
                SiteStatus(
                    name=name,
                    connected=name in server.inbound,
                    last_seen=datetime.fromtimestamp(other.last_seen_ms // 1000, UTC),
                    backlog_to=sum(report.backlog for report in reports),
                    oldest_seconds_to=max((report.oldest_ms for report in reports), default=0) / 1000,
                    dropped_to=sum(report.dropped for report in reports),
                    backlog_from=sum(each.backlog for each in theirs),
                    oldest_seconds_from=max(oldest_ms, 0) / 1000,
                    parked=sum(each.parked for each in theirs),
                    error=other.warning or None,
                    rate_to=round(server.meters_to[name].per_second(now), 2),
                    rate_from=round(server.meters_from[name].per_second(now), 2),
                )
            )
    return statuses


def _stored_backlogs(server: SiteServer, session_of: Callable[[str], LinkSession]) -> Iterator[tuple[str, Depth]]:
    """Each with its site. The queues and streams of one that is connected are reported by its links."""
    for session in map(session_of, views.vhosts(server.broker)):
        for buffer in session.queues_named(SITE_BUFFERS):
            yield site_of_buffer(buffer), session.depth(buffer)
    for claimant, depth in views.stream_backlogs(server.broker):
        if (site := claimant.partition("/")[0]) not in server.inbound:
            yield site, depth
    for site, other in server.known_peers.by_site.items():
        for vhost, queue in () if site in server.inbound else set(other.pulled.values()):
            if (view := views.queue(server.broker, vhost, queue)) is not None and not view.consumers:
                yield site, session_of(vhost).depth(queue)
