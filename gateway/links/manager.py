"""All links of one site: those in its route file, and the ends that it runs for other sites."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import SourceReport
from adapters.link.waiting import serve_clients
from adapters.site import websocket
from adapters.site.frames import Standing
from adapters.site.peers import KnownPeers
from adapters.site.remote.client import Dial
from adapters.site.server.server import SiteServer
from broker.api import Broker, LinkSession, TokenBucket
from broker.inspect.turns import WORKED, gathered, in_turns, paced
from broker.model.names import SITE_BUFFERS, buffer_name, claimant_name
from gateway.links.backlogs import Backlogs
from gateway.links.factory import EndFactory, buffer_of, buffer_vhost
from gateway.links.plan import LinkPlan, remotes_of
from gateway.links.renames import Renames
from gateway.links.runner import Link
from gateway.links.state import LinkStates, Pauses
from gateway.links.status import LinkStatus, SiteStatus, merged, site_statuses
from gateway.routes.model import Routes, Shovel

_STOP_SECONDS: Final = 2.0
_COMMIT_SECONDS: Final = 0.1
_BURST_SECONDS: Final = 0.05  # short, since a `rate` protects a line or a slow destination


class Links:
    """Starts, stops and reloads a site's links.

    It is made before the broker starts, so that each buffer collects from the first message on.

    A reload calls `stop_changed`, then `take_on` in the step that changes the topology, then `start_changed`. Buffers
    collect throughout. The first and the last go in turns.
    """

    def __init__(
        self, broker: Broker, routes: Routes, dial: Dial = websocket.dial, renames: Renames | None = None
    ) -> None:
        """A route file that may rename a link needs `renames`, prepared for it."""
        self._broker = broker
        self.renames = renames or Renames(broker)
        self._link_states = LinkStates(broker, self.renames.stored_counters)
        self._pauses = Pauses(broker)
        self._known_peers = KnownPeers(broker)
        self.server = SiteServer(broker, self._known_peers)
        self._sessions: dict[str, LinkSession] = {}
        self._ends = EndFactory(broker, self._session_of, self._known_peers, dial, self._backlog_toward)
        self._site_clients = self._ends.site_clients
        self.by_name: dict[str, list[Link]] = {}
        self.plan = self.renames.plan(routes)
        self._links: list[Link] = []
        self._buckets: dict[str, TokenBucket] = {}
        self._backlogs: dict[str | None, Backlogs] = {}  # toward each remote, and of all links
        self._stopped: set[str] = set()
        self._unstarted: list[Link] = []
        self._known_peers.trace_queries.dialled = self._vhosts_by_site_remote
        self.take_on(self.plan, routes.vhosts)
        self._release_former_claims(self.plan.shovels)
        self._install({name: list(map(self._link, shovels)) for name, shovels in self.plan.by_name.items()})
        self._buffer_limit = broker.limits.buffer
        broker.limit_watchers |= {self._announce_message_size, self._follow_buffer_limit}

    def start(self) -> None:
        for link in self._unstarted:
            link.start()
        self._unstarted.clear()

    async def stop_changed(self, new: LinkPlan) -> None:
        heirs = {takeover.new for takeover in self.renames.takeovers(new)}
        self._stopped = self.by_name.keys() - (await self.plan.lasting_links(new) - heirs)
        await self._stop([link for name in self._stopped for link in self.by_name[name]], _STOP_SECONDS)
        await self.renames.prepare(new)

    def take_on(self, new: LinkPlan, vhosts: Iterable[str]) -> None:
        lasting = self.plan.lasting_remotes(new)
        running = self.by_name.keys() - self._stopped
        self.plan = new
        for vhost in vhosts:
            self._session_of(vhost)
        for takeover in self.renames.apply(new):
            self._pauses.rename(takeover.old, takeover.new)
        self._ends.prepare(new.shovels, new.sources, lasting, running)
        self._link_states.close_all_but(new.shovels)
        self._pauses.follow({name: shovels[0].paused for name, shovels in new.by_name.items()})
        kept = {name: bucket for name, bucket in self._buckets.items() if name in lasting}
        self._buckets = {
            name: TokenBucket(remote.rate, _BURST_SECONDS) for name, remote in new.remotes.items() if remote.rate
        } | kept
        # One that has stopped stands in for its successor until `start_changed`.
        self._install({name: links for name, links in self.by_name.items() if name in new.by_name})
        self._close_former_downstreams(new.shovels)

    async def start_changed(self) -> None:
        await serve_clients()
        self._release_former_claims(self.plan.shovels)
        await serve_clients()
        planned = self.plan.by_name
        changed = [name for name in planned if name in self._stopped or name not in self.by_name]
        made = dict(await gathered(((name, list(map(self._link, planned[name]))) for name in changed), WORKED))
        self._stopped = set()
        self._install({name: made.get(name) or self.by_name[name] for name in planned})
        await serve_clients()
        await self._ends.close_retired()
        unstarted, self._unstarted = self._unstarted, []
        async for links in in_turns(unstarted, WORKED):
            for link in links:
                link.start()
            if len(links) == WORKED:  # they open at the next commit, and not all should share one
                with suppress(TimeoutError):
                    async with asyncio.timeout(_COMMIT_SECONDS):
                        await self._broker.stored()

    async def close(self) -> None:
        patience = 0 if self._broker.failure.done() else _STOP_SECONDS  # no commit will come
        await self._stop(self._links, patience)
        self.server.close()
        await self._ends.close()

    def set_paused(self, name: str, on: bool) -> None:
        """Raises KeyError. It is stored with the next commit."""
        self._pauses.order(name, on)
        if name not in self._stopped:
            self._apply_pause(name)

    def peer_name(self, remote: str) -> str | None:
        """What a `crossdock` remote calls itself, once it has been reached."""
        return self._site_clients[remote].peer_name if remote in self._site_clients else None

    def statuses(self) -> Iterator[LinkStatus]:
        """Of the links that there are now. It may be read in turns."""
        return (merged(name, [link.status() for link in links]) for name, links in self.by_name.items())

    def moved(self) -> int:
        return sum([link.link_state.counters.moved for link in self._links])

    def backlogs(self, remote: str | None = None) -> Backlogs:
        """Of all links. With a remote: what waits to go there, and what is parked on the way there or back."""
        if remote not in self._backlogs:
            toward = back = self._links
            if remote is not None:
                toward = [link for link in toward if (to := link.shovel.destination.remote) and to.name == remote]
                back = toward + [link for link in back if (at := link.shovel.source.remote) and at.name == remote]
            self._backlogs[remote] = Backlogs(self._broker, toward, back)
        return self._backlogs[remote]

    def sites(self) -> list[SiteStatus]:
        return site_statuses(self.server, self._session_of)

    def forget(self, site: str) -> None:
        sessions = [self._session_of(admin.vhost_name) for admin in self._broker.admins()]
        self.server.forget(self._known_peers.by_site[site], sessions)

    def _session_of(self, vhost: str) -> LinkSession:
        if vhost not in self._sessions:
            self._sessions[vhost] = self._broker.connect_site(vhost)
        return self._sessions[vhost]

    async def _stop(self, links: list[Link], patience: float) -> None:
        """Waits a little for answers, since a destination without receipts would get those messages twice."""
        async for link in paced(links, WORKED):
            link.set_paused(True)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while any(link.awaits_answers for link in links):
                    await asyncio.sleep(0.01)
                if links:
                    await self._broker.stored()
        async for some in in_turns(links, WORKED):
            await asyncio.gather(*(link.stop() for link in some))

    def _install(self, by_name: dict[str, list[Link]]) -> None:
        """`by_name` is replaced and never changed, since others go through it in turns."""
        self.by_name, self._backlogs = by_name, {}
        self._links = [link for links in by_name.values() for link in links]
        for name in by_name.keys() - self._stopped:
            self._apply_pause(name)

    def _link(self, shovel: Shovel) -> Link:
        remotes = {remote.name for remote in remotes_of(shovel)}
        buckets = [self._buckets[name] for name in remotes if name in self._buckets]
        if shovel.rate is not None:
            buckets.append(TokenBucket(shovel.rate, _BURST_SECONDS))
        link_state = self._link_states.open(shovel, self._session_of(shovel.vhost))
        ends = self._ends.source(shovel), self._ends.destination(shovel)
        link = Link(self._broker, shovel, link_state, buckets, *ends, partial(self._look_at_source, shovel))
        self._unstarted.append(link)
        return link

    def _vhosts_by_site_remote(self) -> dict[str, frozenset[str]]:
        """By `crossdock` remote, the vhosts here whose links use it."""
        uses = {(remote.name, shovel.vhost) for shovel in self.plan.shovels for remote in remotes_of(shovel)}
        return {name: frozenset(vhost for remote, vhost in uses if remote == name) for name in self._site_clients}

    def _look_at_source(self, shovel: Shovel) -> SourceReport | None:
        queue = buffer_of(shovel) or (shovel.source.queue if shovel.source.remote is None else None)
        if queue is None:
            return None
        depth = self._session_of(buffer_vhost(shovel)).depth(queue)
        return SourceReport(depth.waiting + depth.unsettled, depth.oldest_ms, depth.dropped)

    def _apply_pause(self, name: str) -> None:
        on = self._pauses.is_paused(name)
        for link in self.by_name[name]:
            if link.is_paused != on:
                link.set_paused(on)

    def _announce_message_size(self) -> None:
        """Other sites learn it from the greeting, and would go on parking what now fits."""
        info, size = self._known_peers.own_info, self._broker.limits.message_size
        if info.message_size != size:
            self._known_peers.own_info = replace(info, message_size=size)
            self.server.disconnect_all("its `limits.message_size` has changed")

    def _follow_buffer_limit(self) -> None:
        """Only the other site knows how large it wants a buffer, so a higher limit needs its greeting."""
        if self._buffer_limit != self._broker.limits.buffer:
            self._buffer_limit = self._broker.limits.buffer
            self.server.disconnect_all("its `limits.buffer` has changed")

    def _backlog_toward(self, remote: str) -> Standing:
        backlogs = self.backlogs(remote)
        reports = list(backlogs.reports())
        oldest_ms = max((report.oldest_ms for report in reports), default=0)
        return Standing(sum(report.backlog for report in reports), oldest_ms, backlogs.parked())

    def _close_former_downstreams(self, shovels: list[Shovel]) -> None:
        """Those of other sites are theirs to end."""
        kept = {(shovel.vhost, buffer_of(shovel)) for shovel in shovels if shovel.federating}
        for admin in map(self._broker.admin, self._sessions):
            for buffer in admin.federated_buffers():
                if (admin.vhost_name, buffer) not in kept and not buffer.startswith(SITE_BUFFERS):
                    admin.close_downstream(buffer)

    def _release_former_claims(self, shovels: list[Shovel]) -> None:
        """A buffer keeps its claims, so that a link which returns repeats nothing, until another link empties it."""
        sources = {
            (shovel.source.vhost, shovel.source.queue or shovel.source.stream, claimant_name("", shovel.name))
            for shovel in shovels
            if shovel.source.remote is None
        }
        own, names = claimant_name("", ""), {shovel.name for shovel in shovels}
        lasting = {shovel.lasting_name for shovel in shovels}
        emptied = {source[:2] for source in sources}

        def is_gone(vhost: str, queue: str, claimant: str) -> bool:
            link = claimant.removeprefix(own)
            stays = queue == buffer_name("", link) and (link in names or (vhost, queue) not in emptied)
            return claimant.startswith(own) and not stays and (vhost, queue, claimant) not in sources

        for vhost, session in self._sessions.items():
            session.release_claims(partial(is_gone, vhost))
            session.retire_delivered(lambda owner: owner.startswith(own) and owner.removeprefix(own) not in lasting)
