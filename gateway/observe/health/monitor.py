"""The one rule for health. `status`, the dashboard, the metrics and the alerts all show the problems found here.

A message that is dropped, parked, stranded or not moving is a problem at each site that can act on it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from adapters.site.frames import Notice
from adapters.transport.connections import Connections
from broker.api import Broker
from broker.inspect.queue_scans import IdleQueues
from broker.store import Store
from gateway.links.manager import Links
from gateway.observe.health import link_checks, queue_checks, site_checks
from gateway.observe.health.overview import Overview, link_view, overview
from gateway.observe.health.problem import ERROR, Acknowledgements, Problem
from gateway.observe.health.queue_checks import LinkQueues
from gateway.observe.health.site_checks import Descriptors, Losses
from gateway.reload.declare import Leftovers
from gateway.routes.model import AppliedRoutes

_LOOK_SECONDS: Final = 1.0
_LOOKS_PER_ROUND: Final = 5  # for what costs more
_LOOKS_PER_SWEEP: Final = 300  # for what visits every queue
_STUCK_MS: Final = 60_000


@dataclass(frozen=True, slots=True)
class HealthReport:
    """A site's condition and its problems at one moment."""

    seen: Overview
    problems: list[Problem]  # errors first; within each severity, what may explain the rest comes first
    acknowledged: list[Problem]

    @property
    def is_healthy(self) -> bool:
        return all(problem.severity != ERROR for problem in self.problems)


@dataclass(eq=False)
class Health:
    """Finds the site's problems. Some problems leave no trace, so it keeps looking while nobody asks."""

    _broker: Broker
    _store: Store
    _connections: Connections
    _links: Links
    _applied: AppliedRoutes
    _leftovers: Leftovers

    def __post_init__(self) -> None:
        self.acknowledgements = Acknowledgements(self._broker)
        self._losses = Losses(self._broker)
        self._link_queues = LinkQueues(self._broker, self._links)
        self._idle_queues = IdleQueues(self._broker)
        self._descriptors = Descriptors(self._connections)
        self._commits, self._committed_at = -1, 0
        self._looks = 0
        self._timer: asyncio.Handle | None = None

    def start(self) -> None:
        self._tick()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._losses.look()

    def judge(self) -> HealthReport:
        self._look()
        self._link_queues.look()
        self._idle_queues.look()
        seen = overview(self._broker, self._store, self._links, self._applied)
        found = sorted(self._find(seen), key=lambda problem: problem.severity != ERROR)
        self.acknowledgements.follow(found)
        known = self.acknowledgements.by_id
        return HealthReport(seen, [p for p in found if p.id not in known], [p for p in found if p.id in known])

    def acknowledge(self, problem: Problem, user: str) -> None:
        """Acknowledges a problem that `judge` has just found."""
        if problem.dismiss is None:
            self.acknowledgements.add(problem, user)
        else:
            problem.dismiss()

    def _find(self, seen: Overview) -> Iterator[Problem]:
        broker, links, server = self._broker, self._links, self._links.server
        now, waited_ms = broker.clock.wall() / 1000, broker.clock.now() - self._committed_at
        yield from site_checks.of_capacity(seen)
        yield from self._descriptors.problems()
        yield from site_checks.of_files(seen, now)
        yield from site_checks.of_store(seen, waited_ms / 1000 if waited_ms > _STUCK_MS else 0)
        others = server.known_peers.by_site.values()
        warnings = {text for other in others for text in (other.warning, other.own_warning, *other.dismissed)}
        for link in sorted(seen.links, key=lambda link: -link.oldest_seconds):
            yield from link_checks.of_link(link, warnings)
        yield from link_checks.of_former_names(links.renames)
        yield from link_checks.of_refusals(server)
        for other in sorted(seen.sites, key=lambda other: -other.oldest_seconds_to):
            yield from link_checks.of_inbound_peer(other, server, now)
        yield from link_checks.of_known_peers(server)
        yield from self._losses.problems()
        of_queues = [
            *queue_checks.of_leftovers(server.known_peers, self._leftovers.find()),
            *queue_checks.of_messages(broker, seen),
            *self._link_queues.problems(),
        ]
        yield from of_queues
        explained = {(problem.subject.vhost, problem.subject.name) for problem in of_queues}
        sources = (shovel.source for shovel in links.plan.shovels if shovel.federating is None)
        explained |= {(end.vhost, end.queue) for end in sources if end.remote is None and end.queue is not None}
        explained |= {pulled for other in others for pulled in other.pulled.values()}
        yield from queue_checks.of_absent_sessions(self._broker)
        yield from queue_checks.of_unread(self._idle_queues, explained)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._tick)
        self._look()
        self._looks += 1
        if not self._looks % _LOOKS_PER_ROUND:
            self._link_queues.look()
            if self.acknowledgements.by_id:  # to see when their problems end
                self.judge()
            self._tell_other_sites()
        if not self._looks % _LOOKS_PER_SWEEP:
            self._idle_queues.look()

    def _look(self) -> None:
        broker = self._broker
        self._losses.look()
        self._descriptors.look()
        if not broker.uncommitted or broker.durable_commits != self._commits:
            self._commits, self._committed_at = broker.durable_commits, broker.clock.now()

    def _tell_other_sites(self) -> None:
        broker, links, known_peers = self._broker, self._links, self._links.server.known_peers
        if not known_peers.channels:
            return
        dropping = (name for name, runners in links.by_name.items() if runners[0].link_state.counters.still_unheard())
        of_links = (problem for name in dropping for problem in link_checks.of_link(link_view(broker, links, name), ()))
        buffers = self._leftovers.buffers_of_other_sites() if links.server.inbound else []
        notices = defaultdict(list)
        for problem in (*queue_checks.of_leftovers(known_peers, buffers), *of_links, *self._link_queues.problems()):
            if problem.tell is not None and problem.id not in self.acknowledgements.by_id:
                notices[problem.tell[0]].append(Notice(problem.code, problem.tell[1][:1024]))
        known_peers.send_notices(notices)
