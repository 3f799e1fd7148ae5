"""What a hub knows of each site that has ever linked in."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from adapters.link.contract import SourceReport
from adapters.site.server.server import SiteServer
from broker.api import Depth, LinkSession
from broker.inspect import views
from broker.model.names import SITE_BUFFERS, site_of_buffer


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
