"""From a shovel to what makes its two ends: this site, or the connector of a remote."""

import asyncio
import importlib
from collections.abc import Callable, Mapping
from functools import partial

from adapters.ends.contract import Destination, Source
from adapters.ends.home import Bookmarks, Home
from adapters.ends.local import LocalDestination, LocalSource, buffer_bindings, buffer_name, copy_retained
from adapters.ends.specs import Connector, DestinationSpec, Remote, SourceSpec
from adapters.site.acquaintances import Acquaintances
from adapters.site.dialler import Dial, Dialler
from adapters.site.remote import SiteConnector
from broker.core import Broker
from broker.linking import LinkSession
from gateway.routes.model import Routes, Shovel, Unroutable
from gateway.routes.template import AddressRenderer


def source_spec(shovel: Shovel) -> SourceSpec:
    end = shovel.source
    return SourceSpec(
        link=shovel.name,
        queue=end.queue,
        exchange=end.exchange,
        keys=tuple(pattern.binding_key for pattern in end.patterns),
        buffer=shovel.buffer,
        window=shovel.window,
        qos=end.qos,
        destination=end.destination,
        stream=end.stream,
        start=end.start,
    )


def destination_spec(shovel: Shovel) -> DestinationSpec:
    end = shovel.destination
    return DestinationSpec(
        link=shovel.name,
        queue=end.queue,
        exchange=end.exchange,
        waits_for_route=end.unroutable is Unroutable.WAIT,
        qos=end.qos,
        stream=end.stream,
        parallel=end.parallel,
        address=end.address.text if end.address else "",
        address_varies=end.address is not None and AddressRenderer(end.address, shovel.source.patterns).varies,
    )


class Ends:
    """Made before the broker starts. Asking for an end at this site declares its queue or its buffer."""

    def __init__(
        self,
        broker: Broker,
        routes: Routes,
        sessions: Mapping[str, LinkSession],
        acquaintances: Acquaintances,
        dial: Dial,
    ) -> None:
        self._broker = broker
        self._routes = routes
        self._sessions = sessions
        self._acquaintances = acquaintances
        self._dial = dial
        self._connectors: dict[str, Connector] = {}
        sources: dict[str, list[SourceSpec]] = {name: [] for name in routes.remotes}
        for shovel in routes.shovels.values():
            if shovel.source.remote is not None:
                sources[shovel.source.remote.name].append(source_spec(shovel))
        self._home = Home(broker.site, broker.drops, Bookmarks(broker), sources)

    def source(self, shovel: Shovel) -> Callable[[], Source]:
        end, spec = shovel.source, source_spec(shovel)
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

    def destination(self, shovel: Shovel) -> Callable[[], Destination]:
        end, spec = shovel.destination, destination_spec(shovel)
        if end.remote is not None:
            return partial(self._connector(end.remote).destination, spec)
        if end.queue is not None:
            self._sessions[end.vhost].ensure_queue(end.queue)
        return partial(LocalDestination, self._broker, self._sessions[end.vhost], spec)

    async def close(self) -> None:
        await asyncio.gather(*(connector.close() for connector in self._connectors.values()))

    def _connector(self, remote: Remote) -> Connector:
        if remote.name not in self._connectors:
            self._connectors[remote.name] = self._new_connector(remote)
        return self._connectors[remote.name]

    def _new_connector(self, remote: Remote) -> Connector:
        if remote.kind == "crossdock":
            return SiteConnector(self._broker, Dialler(remote, self._acquaintances, self._routes.shovels, self._dial))
        # A client library costs time and memory, so only a site that has such a link loads it.
        module = importlib.import_module(f"adapters.{remote.kind}.remote")
        make: Callable[[Remote, Home], Connector] = getattr(module, f"{remote.kind.title()}Connector")
        return make(remote, self._home)
