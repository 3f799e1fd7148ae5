"""All links of one site: those in its route file, and the ends that it runs for other sites."""

import asyncio
from functools import partial
from typing import Final

from starlette.websockets import WebSocket

from adapters.ends.local import BUFFER_PREFIX, buffer_name, claimant_name
from adapters.site import sockets
from adapters.site.acquaintances import Acquaintances
from adapters.site.dialler import Dial
from adapters.site.frames import Standing
from adapters.site.server import SiteServer
from broker.core import Broker
from gateway.links.ends import Ends
from gateway.links.federation import flows, merged
from gateway.links.ledger import Ledger, Ledgers
from gateway.links.runner import Link
from gateway.links.sites import SiteStatus, site_statuses
from gateway.links.status import LinkStatus
from gateway.links.throttle import Throttle
from gateway.routes.model import Destination, Routes, Shovel, Source

_STOP_SECONDS: Final = 2.0


class Links:
    """Made before the broker starts, so that each buffer collects from the first message on."""

    def __init__(self, broker: Broker, routes: Routes, dial: Dial = sockets.dial) -> None:
        self._broker = broker
        self._ledgers = Ledgers(broker)
        self._acquaintances = Acquaintances(broker)
        self.server = SiteServer(broker, self._ledgers.receipts, self._acquaintances)
        self._sessions = {vhost: broker.connect_site(vhost) for vhost in routes.vhosts}
        flows_of = {name: [shovel] for name, shovel in routes.shovels.items()}
        flows_of |= {name: list(flows(federation)) for name, federation in routes.federation.items()}
        shovels = [shovel for shovels in flows_of.values() for shovel in shovels]
        self._ends = Ends(broker, shovels, self._sessions, self._acquaintances, dial, self._standing)
        self._throttles = {name: Throttle(remote.rate) for name, remote in routes.remotes.items() if remote.rate}
        self._by_name = {name: [self._link(shovel) for shovel in shovels] for name, shovels in flows_of.items()}
        self._links = [link for links in self._by_name.values() for link in links]
        self._release_former_claims(shovels)
        self._close_former_feeds(shovels)

    def start(self) -> None:
        for link in self._links:
            link.start()

    async def close(self) -> None:
        await asyncio.gather(*(link.stop(_STOP_SECONDS) for link in self._links))
        self.server.close()
        await self._ends.close()

    def statuses(self) -> list[LinkStatus]:
        return [merged(name, [link.status() for link in links]) for name, links in self._by_name.items()]

    def sites(self) -> list[SiteStatus]:
        return site_statuses(self.server, self._sessions.values())

    async def accept(self, socket: WebSocket) -> None:
        await sockets.accept(self.server, socket)

    def _link(self, shovel: Shovel) -> Link:
        remotes = {end.remote.name for end in (shovel.source, shovel.destination) if end.remote is not None}
        throttles = [self._throttles[name] for name in remotes if name in self._throttles]
        if shovel.rate is not None:
            throttles.append(Throttle(shovel.rate))
        ledger = Ledger(self._ledgers, shovel, self._sessions[shovel.vhost])
        return Link(self._broker, shovel, ledger, throttles, self._ends.source(shovel), self._ends.destination(shovel))

    def _standing(self, remote: str) -> Standing:
        def is_there(end: Source | Destination) -> bool:
            return end.remote is not None and end.remote.name == remote

        toward = [link.status() for link in self._links if is_there(link.shovel.destination)]
        back = [link.status() for link in self._links if is_there(link.shovel.source)]
        oldest = max((status.oldest_seconds for status in toward), default=0)
        parked = {status.name: status.in_parking for status in toward + back}
        return Standing(sum(status.backlog for status in toward), int(oldest * 1000), sum(parked.values()))

    def _close_former_feeds(self, shovels: list[Shovel]) -> None:
        """Those of other sites are theirs to end."""
        kept = {
            (s.vhost, buffer_name("", s.name))
            for s in shovels
            if s.federating and s.source.remote is None and s.source.queue is None
        }
        for vhost, session in self._sessions.items():
            for buffer in session.federated_buffers():
                if (vhost, buffer) not in kept and not buffer.startswith(BUFFER_PREFIX):
                    session.close_feed(buffer)

    def _release_former_claims(self, shovels: list[Shovel]) -> None:
        """Nobody waits for a buffer's messages, so its claims stay, and a link that returns repeats nothing."""
        sources = {
            (shovel.source.vhost, shovel.source.queue, claimant_name("", shovel.name))
            for shovel in shovels
            if shovel.source.remote is None
        }
        own = claimant_name("", "")

        def is_gone(vhost: str, queue: str, claimant: str) -> bool:
            is_buffer = queue == buffer_name("", claimant.removeprefix(own))
            return claimant.startswith(own) and not is_buffer and (vhost, queue, claimant) not in sources

        for vhost, session in self._sessions.items():
            session.release_claims(partial(is_gone, vhost))
