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
    """`_to` is what waits here for that site. The rest is what it said last."""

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
    for site, visits in server.visits.items():
        waiting[site] += [report for visit in visits.values() for report in visit.queue_reports()]
    statuses, now_ms, now = [], server.broker.clock.wall(), server.broker.clock.now()
    for name, other in sorted(server.known_peers.by_site.items()):
        if other.has_dialled_in:
            reports, told = waiting[name], other.standings.values()
            oldest_ms = max((now_ms - standing.since_ms for standing in told if standing.backlog), default=0)
            statuses.append(
                SiteStatus(
                    name=name,
                    connected=name in server.visits,
                    last_seen=datetime.fromtimestamp(other.last_seen_ms // 1000, UTC),
                    backlog_to=sum(report.backlog for report in reports),
                    oldest_seconds_to=max((report.oldest_ms for report in reports), default=0) / 1000,
                    dropped_to=sum(report.dropped for report in reports),
                    backlog_from=sum(standing.backlog for standing in told),
                    oldest_seconds_from=max(oldest_ms, 0) / 1000,
                    parked=sum(standing.parked for standing in told),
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
        if (site := claimant.partition("/")[0]) not in server.visits:
            yield site, depth
    for site, other in server.known_peers.by_site.items():
        for vhost, queue in () if site in server.visits else set(other.pulled.values()):
            if (view := views.queue(server.broker, vhost, queue)) is not None and not view.consumers:
                yield site, session_of(vhost).depth(queue)
