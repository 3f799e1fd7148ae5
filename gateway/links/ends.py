"""From a shovel to what makes its two ends: this site, or the connector of a remote."""

import asyncio
import importlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from adapters.ends.contract import Destination, Source
from adapters.ends.federated import destination_here, source_here
from adapters.ends.home import Bookmarks, Home
from adapters.ends.local import buffer_bindings, buffer_name, copy_retained
from adapters.ends.specs import Connector, DestinationSpec, Remote, SourceSpec
from adapters.site.acquaintances import Acquaintances
from adapters.site.dialler import Dial, Dialler
from adapters.site.frames import Standing
from adapters.site.remote import SiteConnector
from broker.core import Broker
from broker.linking import LinkSession
from gateway.routes.model import Shovel, Unroutable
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
        federating=shovel.federating,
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
        federating=shovel.federating,
    )


class Ends:
    """Made before the broker starts. Asking for an end at this site declares its queue or its buffer."""

    def __init__(
        self,
        broker: Broker,
        shovels: Sequence[Shovel],
        sessions: Mapping[str, LinkSession],
        acquaintances: Acquaintances,
        dial: Dial,
        standing: Callable[[str], Standing],
    ) -> None:
        self._broker = broker
        self._names = list(dict.fromkeys(shovel.name for shovel in shovels))
        self._standing = standing
        self._sessions = sessions
        self._acquaintances = acquaintances
        self._dial = dial
        self._connectors: dict[str, Connector] = {}
        sources: dict[str, list[SourceSpec]] = defaultdict(list)
        for shovel in shovels:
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
        elif shovel.federating is not None:
            session.pin_queue(buffer_name("", shovel.name), shovel.buffer)
            session.departures(buffer_name("", shovel.name), end.exchange or "", shovel.federating)
        else:
            buffer = buffer_name("", shovel.name)
            is_new = not session.has_queue(buffer)
            session.pin_queue(buffer, shovel.buffer)
            for binding in buffer_bindings(buffer, spec):
                session.pin_binding(binding)
            if is_new:
                copy_retained(session, buffer, spec)
        return partial(source_here, self._broker, session, spec, same_store=shovel.destination.remote is None)

    def destination(self, shovel: Shovel) -> Callable[[], Destination]:
        end, spec = shovel.destination, destination_spec(shovel)
        if end.remote is not None:
            return partial(self._connector(end.remote).destination, spec)
        if end.queue is not None:
            self._sessions[end.vhost].ensure_queue(end.queue)
        return partial(destination_here, self._broker, self._sessions[end.vhost], spec)

    async def close(self) -> None:
        await asyncio.gather(*(connector.close() for connector in self._connectors.values()))

    def _connector(self, remote: Remote) -> Connector:
        if remote.name not in self._connectors:
            self._connectors[remote.name] = self._new_connector(remote)
        return self._connectors[remote.name]

    def _new_connector(self, remote: Remote) -> Connector:
        if remote.kind == "crossdock":
            standing = partial(self._standing, remote.name)
            return SiteConnector(self._broker, Dialler(remote, self._acquaintances, self._names, self._dial, standing))
        # A client library costs time and memory, so only a site that has such a link loads it.
        module = importlib.import_module(f"adapters.{remote.kind}.remote")
        make: Callable[[Remote, Home], Connector] = getattr(module, f"{remote.kind.title()}Connector")
        return make(remote, self._home)
