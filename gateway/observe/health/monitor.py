"""The one rule for health. `status`, the dashboard, the metrics and the alerts all show the problems found here.

A message that is dropped, parked, stranded or not moving is a problem at each site that can act on it.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Final

from adapters.site.frames import Notice
from adapters.transport.connections import Connections
from broker.api import Broker
from broker.inspect.queue_scans import IdleQueues, holding_queues
from broker.inspect.turns import VIEWED, WORKED, gathered, in_turns
from broker.store import Store
from gateway.links.manager import Links
from gateway.observe.health import link_checks, queue_checks, site_checks
from gateway.observe.health.overview import DedupView, Overview, dedup_windows, link_view, overview
from gateway.observe.health.problem import ERROR, Acknowledgements, Problem
from gateway.observe.health.queue_checks import UNREAD_MS, LinkQueues
from gateway.observe.health.site_checks import Descriptors, Losses
from gateway.reload.declare import Leftovers
from gateway.routes.model import AppliedRoutes

_LOOK_SECONDS: Final = 1.0
_LOOKS_PER_ROUND: Final = 5  # for what costs more
_LOOKS_PER_SWEEP: Final = 300  # for what visits every queue
_STUCK_MS: Final = 60_000


@dataclass(frozen=True, slots=True)
class HealthReport:
    """A site's condition and its problems at one moment, or at a large site over a few turns of the loop."""

    seen: Overview
    windows: list[DedupView]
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
        self._round: asyncio.Task[None] | None = None
        self._swept_at = 0  # in looks
        self._lock = asyncio.Lock()  # one search at a time, since each notes what it has seen

    def start(self) -> None:
        self._tick()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._round is not None:
            self._round.cancel()
        self._losses.look()

    async def judge(self) -> HealthReport:
        async with self._lock:
            self._look()
            await self._link_queues.look()
            broker, holding = self._broker, await holding_queues(self._broker)
            seen = await overview(broker, self._store, self._links, self._applied, holding)
            windows = await dedup_windows(broker, seen)
            of_queues = await gathered(queue_checks.of_messages(broker, seen, holding, windows), VIEWED)
            found = [*await self._of_site(seen), *await self._of_queues(of_queues)]
        found.sort(key=lambda problem: problem.severity != ERROR)
        self.acknowledgements.follow(found)
        known = self.acknowledgements.by_id
        return HealthReport(seen, windows, [p for p in found if p.id not in known], [p for p in found if p.id in known])

    def acknowledge(self, problem: Problem, user: str) -> None:
        """Acknowledges a problem that `judge` has just found."""
        if problem.dismiss is None:
            self.acknowledgements.add(problem, user)
        else:
            problem.dismiss()

    async def _of_site(self, seen: Overview) -> list[Problem]:
        broker, links, server = self._broker, self._links, self._links.server
        now, waited_ms = broker.clock.wall() / 1000, broker.clock.now() - self._committed_at
        found = [
            *site_checks.of_capacity(seen),
            *self._descriptors.problems(),
            *site_checks.of_files(seen, now),
            *site_checks.of_store(seen, waited_ms / 1000 if waited_ms > _STUCK_MS else 0),
        ]
        others = server.known_peers.by_site.values()
        warnings = {text for other in others for text in (other.warning, other.own_warning, *other.dismissed)}
        async for some in in_turns(sorted(seen.links, key=lambda link: -link.oldest_seconds), VIEWED):
            found += (problem for link in some for problem in link_checks.of_link(link, warnings))
        found += link_checks.of_former_names(links.renames)
        found += link_checks.of_refusals(server)
        for other in sorted(seen.sites, key=lambda other: -other.oldest_seconds_to):
            found += link_checks.of_inbound_peer(other, server, now)
        return [*found, *link_checks.of_known_peers(server), *self._losses.problems()]

    async def _of_queues(self, of_messages: list[Problem]) -> list[Problem]:
        broker, links, known_peers = self._broker, self._links, self._links.server.known_peers
        stranded = await gathered(queue_checks.of_leftovers(known_peers, await self._leftovers.find()), VIEWED)
        found = [*stranded, *of_messages, *await self._link_queues.problems()]
        explained = {(problem.subject.vhost, problem.subject.name) for problem in found}
        sources = (shovel.source for shovel in links.plan.shovels if shovel.federating is None)
        explained |= {(end.vhost, end.queue) for end in sources if end.remote is None and end.queue is not None}
        explained |= {pulled for other in known_peers.by_site.values() for pulled in other.pulled.values()}
        found += queue_checks.of_absent_sessions(await queue_checks.large_sessions(broker))
        return found + await queue_checks.of_unread(broker, self._idle_queues, explained)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._tick)
        self._look()
        self._looks += 1
        if not self._looks % _LOOKS_PER_ROUND and (self._round is None or self._round.done()):
            self._round = asyncio.create_task(self._make_round())

    async def _make_round(self) -> None:
        if self.acknowledgements.by_id:  # to see when their problems end
            await self.judge()
        async with self._lock:
            await self._link_queues.look()
            await self._tell_other_sites()
            if self._looks - self._swept_at >= _LOOKS_PER_SWEEP:
                self._swept_at = self._looks
                await self._idle_queues.longer_than(UNREAD_MS)

    def _look(self) -> None:
        broker = self._broker
        self._losses.look()
        self._descriptors.look()
        if not broker.uncommitted or broker.durable_commits != self._commits:
            self._commits, self._committed_at = broker.durable_commits, broker.clock.now()

    async def _tell_other_sites(self) -> None:
        broker, links, known_peers = self._broker, self._links, self._links.server.known_peers
        if not known_peers.channels:
            return
        dropping = [link for link in links.by_name.items() if link[1][0].link_state.counters.still_unheard()]
        seen = await gathered((link_view(broker, links, *link) for link in dropping), WORKED)
        of_links = [problem for link in seen for problem in link_checks.of_link(link, ())]
        buffers = await self._leftovers.buffers_of_other_sites() if links.server.inbound else []
        unused = await self._link_queues.problems(only_to_tell=True) if links.server.inbound else []
        notices = defaultdict(list)
        for problem in (*queue_checks.of_leftovers(known_peers, buffers), *of_links, *unused):
            if problem.tell is not None and problem.id not in self.acknowledgements.by_id:
                notices[problem.tell[0]].append(Notice(problem.code, problem.tell[1][:1024]))
        known_peers.send_notices(notices)
