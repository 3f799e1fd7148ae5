"""All links of one site: those in its route file, and the ends that it runs for other sites."""

import asyncio
from functools import partial
from typing import Final

from starlette.websockets import WebSocket

from adapters.ends.local import buffer_name, claimant_name
from adapters.site import sockets
from adapters.site.acquaintances import Acquaintances
from adapters.site.dialler import Dial
from adapters.site.server import SiteServer
from broker.core import Broker
from gateway.links.ends import Ends
from gateway.links.ledger import Ledger, Ledgers
from gateway.links.runner import Link
from gateway.links.status import LinkStatus
from gateway.links.throttle import Throttle
from gateway.routes.model import Routes, Shovel

_STOP_SECONDS: Final = 2.0


class Links:
    """Made before the broker starts, so that each buffer collects from the first message on."""

    def __init__(self, broker: Broker, routes: Routes, dial: Dial = sockets.dial) -> None:
        self._broker = broker
        self._routes = routes
        self._ledgers = Ledgers(broker)
        self._acquaintances = Acquaintances(broker)
        self.server = SiteServer(broker, self._ledgers.receipts, self._acquaintances)
        self._sessions = {vhost: broker.connect_site(vhost) for vhost in routes.vhosts}
        self._ends = Ends(broker, routes, self._sessions, self._acquaintances, dial)
        self._throttles = {name: Throttle(remote.rate) for name, remote in routes.remotes.items() if remote.rate}
        self._links = [self._link(shovel) for shovel in routes.shovels.values()]
        self._release_former_claims()

    def start(self) -> None:
        for link in self._links:
            link.start()

    async def close(self) -> None:
        await asyncio.gather(*(link.stop(_STOP_SECONDS) for link in self._links))
        self.server.close()
        await self._ends.close()

    def statuses(self) -> list[LinkStatus]:
        return [link.status() for link in self._links]

    async def accept(self, socket: WebSocket) -> None:
        await sockets.accept(self.server, socket)

    def _link(self, shovel: Shovel) -> Link:
        remotes = {end.remote.name for end in (shovel.source, shovel.destination) if end.remote is not None}
        throttles = [self._throttles[name] for name in remotes if name in self._throttles]
        if shovel.rate is not None:
            throttles.append(Throttle(shovel.rate))
        ledger = Ledger(self._ledgers, shovel, self._sessions[shovel.vhost])
        return Link(self._broker, shovel, ledger, throttles, self._ends.source(shovel), self._ends.destination(shovel))

    def _release_former_claims(self) -> None:
        """Nobody waits for a buffer's messages, so its claims stay, and a link that returns repeats nothing."""
        sources = {
            (shovel.source.vhost, shovel.source.queue, claimant_name("", name))
            for name, shovel in self._routes.shovels.items()
            if shovel.source.remote is None
        }
        own = claimant_name("", "")

        def is_gone(vhost: str, queue: str, claimant: str) -> bool:
            is_buffer = queue == buffer_name("", claimant.removeprefix(own))
            return claimant.startswith(own) and not is_buffer and (vhost, queue, claimant) not in sources

        for vhost, session in self._sessions.items():
            session.release_claims(partial(is_gone, vhost))
