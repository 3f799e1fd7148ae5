"""All links of one site: those in its route file, and the ends that it runs for other sites."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

from starlette.websockets import WebSocket

from adapters.ends.contract import Destination, Source
from adapters.ends.local import (
    LocalDestination,
    LocalSource,
    buffer_bindings,
    buffer_name,
    claimant_name,
    copy_retained,
)
from adapters.ends.specs import Connector, DestinationSpec, Remote, SourceSpec
from adapters.site import sockets
from adapters.site.acquaintances import Acquaintances
from adapters.site.dialler import Dial, Dialler
from adapters.site.remote import SiteConnector
from adapters.site.server import SiteServer
from broker.core import Broker
from gateway.links.ledger import Ledger, Ledgers
from gateway.links.runner import Link
from gateway.links.status import LinkStatus
from gateway.links.throttle import Throttle
from gateway.routes.model import Routes, Shovel, Unroutable

_STOP_SECONDS: Final = 2.0


class Links:
    """Made before the broker starts, so that each buffer collects from the first message on."""

    def __init__(self, broker: Broker, routes: Routes, dial: Dial = sockets.dial) -> None:
        self._broker = broker
        self._routes = routes
        self._dial = dial
        self._ledgers = Ledgers(broker)
        self._acquaintances = Acquaintances(broker)
        self.server = SiteServer(broker, self._ledgers.receipts, self._acquaintances)
        self._sessions = {vhost: broker.connect_site(vhost) for vhost in routes.vhosts}
        self._connectors: dict[str, Connector] = {}
        self._throttles = {name: Throttle(remote.rate) for name, remote in routes.remotes.items() if remote.rate}
        self._links = [self._link(shovel) for shovel in routes.shovels.values()]
        self._release_former_claims()

    def start(self) -> None:
        for link in self._links:
            link.start()

    async def close(self) -> None:
        await asyncio.gather(*(link.stop(_STOP_SECONDS) for link in self._links))
        self.server.close()
        await asyncio.gather(*(connector.close() for connector in self._connectors.values()))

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
        return Link(self._broker, shovel, ledger, throttles, self._source(shovel), self._destination(shovel))

    def _source(self, shovel: Shovel) -> Callable[[], Source]:
        end = shovel.source
        keys = tuple(pattern.binding_key for pattern in end.patterns)
        spec = SourceSpec(shovel.name, end.queue, end.exchange, keys, shovel.buffer)
        if end.remote is not None:
            return partial(self._connector(end.remote).source, spec)
        session = self._sessions[end.vhost]
        if end.queue is not None:
            session.ensure_queue(end.queue)
        else:
            buffer = buffer_name("", shovel.name)
            is_new = not session.has_queue(buffer)
            session.pin_queue(buffer, shovel.buffer)
            for binding in buffer_bindings(buffer, spec):
                session.pin_binding(binding)
            if is_new:
                copy_retained(session, buffer, spec)
        return partial(LocalSource, self._broker, session, spec, same_store=shovel.destination.remote is None)

    def _destination(self, shovel: Shovel) -> Callable[[], Destination]:
        end = shovel.destination
        spec = DestinationSpec(shovel.name, end.queue, end.exchange, end.unroutable is Unroutable.WAIT)
        if end.remote is not None:
            return partial(self._connector(end.remote).destination, spec)
        if end.queue is not None:
            self._sessions[end.vhost].ensure_queue(end.queue)
        return partial(LocalDestination, self._broker, self._sessions[end.vhost], spec)

    def _connector(self, remote: Remote) -> Connector:
        if remote.name not in self._connectors:
            dialler = Dialler(remote, self._acquaintances, self._routes.shovels, self._dial)
            self._connectors[remote.name] = SiteConnector(self._broker, dialler)
        return self._connectors[remote.name]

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
