"""From a shovel to what makes its two ends: this site, or the connector of a remote."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, cast

from adapters.kinds import kind_of
from adapters.link.checkpoints import Checkpoints, LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.local.factory import destination_here, source_here
from adapters.link.local.queue import buffer_bindings, copy_retained
from adapters.link.specs import Connector, DestinationSpec, Remote, SourceSpec
from adapters.link.spool import Spool, SpoolableSource, SpooledSource
from adapters.site.frames import Standing
from adapters.site.peers import KnownPeers
from adapters.site.remote.client import Dial, SiteConnector
from broker.api import AdminSession, Broker, LinkSession
from broker.model.errors import Refused
from broker.model.names import buffer_name
from broker.model.settings import Binding
from gateway.links.partition import sorter
from gateway.routes.model import Shovel, Unroutable
from gateway.routes.template import AddressRenderer


def buffer_of(shovel: Shovel) -> str | None:
    """The name of its buffer at this site, if it has one. That is in the vhost `buffer_vhost`."""
    end = shovel.source
    has_one = end.remote is None and (end.exchange is not None or end.share is not None)
    return buffer_name("", shovel.name) if has_one or end.is_spooled else None


def buffer_vhost(shovel: Shovel) -> str:
    return shovel.source.vhost if shovel.source.remote is None else shovel.vhost


def _spool_settings(shovel: Shovel) -> tuple[object, ...]:
    """While these stay, a reload does not interrupt the link's spool."""
    return shovel.source, shovel.vhost, shovel.retry


def _shared_fields(shovel: Shovel) -> dict[str, Any]:
    source = shovel.source
    is_work = shovel.federating is not None and source.queue is not None  # its next job waits for the answer
    is_stored = source.remote is None or source.is_spooled or kind_of(source.remote).is_site
    return {
        "federating": shovel.federating,
        "priority": shovel.priority,
        "keep_delivered": shovel.keep_delivered,
        "is_patient": is_stored and not is_work,
    }


def source_spec(shovel: Shovel) -> SourceSpec:
    end = shovel.source
    return SourceSpec(
        link=shovel.name,
        first_name=shovel.first_name,
        **end.end_fields(),
        keys=tuple(pattern.binding_key for pattern in end.patterns),
        buffer=shovel.buffer,
        window=shovel.window,
        start=end.start,
        absorbs=shovel.absorbs,
        **_shared_fields(shovel),
    )


def destination_spec(shovel: Shovel) -> DestinationSpec:
    end = shovel.destination
    return DestinationSpec(
        link=shovel.name,
        first_name=shovel.first_name,
        **end.end_fields(),
        waits_for_route=end.unroutable is Unroutable.WAIT,
        address_varies=end.address is not None and AddressRenderer(end.address, shovel.source.patterns).varies,
        choose_queue=None if end.partition is None else sorter(end.partition, shovel.source.patterns),
        vhost=shovel.vhost,
        window=shovel.window,
        **_shared_fields(shovel),
    )


@dataclass(eq=False, repr=False)
class EndFactory:
    """Makes the ends of links, and keeps the connectors and spools that outlive an attempt."""

    _broker: Broker
    _session_of: Callable[[str], LinkSession]
    _known_peers: KnownPeers
    _dial: Dial
    _backlog_toward: Callable[[str], Standing]

    def __post_init__(self) -> None:
        broker = self._broker
        self._names: list[str] = []
        self._vhosts: dict[str, str] = {}  # by link
        self._sources: dict[str, Sequence[SourceSpec]] = {}
        self._bindings: dict[str, list[Binding]] = {}  # of each link's buffer
        self._connectors: dict[str, Connector] = {}
        self._retired: list[Connector] = []
        self._spools: dict[str, tuple[Shovel, Spool]] = {}  # by link
        self._retired_spools: list[Spool] = []
        self.site_clients: dict[str, SiteConnector] = {}  # by remote
        self._local_site = LocalSite(
            broker.site,
            broker.drops,
            Checkpoints(broker),
            self._sources,
            self._store_of,
            self._wake_spools,
            broker.backpressure.source_bytes,
            broker.backpressure.unasked_bytes,
        )

    def prepare(
        self,
        shovels: Sequence[Shovel],
        sources: Mapping[str, Sequence[SourceSpec]],
        lasting: Collection[str],
        running: Collection[str],
    ) -> None:
        """Declare the queues and buffers of these links, and keep only the connections to the `lasting` remotes.

        The links that are `running` have not changed, and look after the queues at their ends themselves.
        """
        self._vhosts = {shovel.name: shovel.vhost for shovel in shovels}
        self._sources.clear()
        self._sources.update(sources)
        self._broker.backpressure.remote_sources = sum(map(len, sources.values()))
        names = list(dict.fromkeys(shovel.lasting_name for shovel in shovels))
        if set(names) != set(self._names):
            self._names = names
            for client in self.site_clients.values():
                client.rename_links(names)
        for remote in self._connectors.keys() - lasting:
            self._retired.append(self._connectors.pop(remote))
            self.site_clients.pop(remote, None)
        settings = {shovel.name: _spool_settings(shovel) for shovel in shovels if shovel.name in self._spools}
        for name, (former, spool) in list(self._spools.items()):
            is_connected = former.source.remote is not None and former.source.remote.name in lasting
            if not is_connected or settings.get(name) != _spool_settings(former):
                spool.stop()
                self._retired_spools.append(self._spools.pop(name)[1])
        self._bindings = {name: bindings for name, bindings in self._bindings.items() if name in running}
        admins = {admin.vhost_name: admin for admin in self._broker.admins()}
        for shovel in shovels:
            if shovel.name not in running:
                self._declare_ends(shovel)
            if (buffer := buffer_of(shovel)) is not None:
                self._declare_buffer(shovel, buffer, admins[buffer_vhost(shovel)])

    def source(self, shovel: Shovel) -> Callable[[], Source]:
        end, spec = shovel.source, source_spec(shovel)
        if end.remote is not None and not end.is_spooled:
            return partial(self._connector(end.remote).source, spec)
        session, same_store = self._session_of(buffer_vhost(shovel)), shovel.destination.remote is None
        if end.remote is not None:
            return partial(SpooledSource, self._broker, session, spec, self._spool(shovel, end.remote), same_store)
        return partial(source_here, self._broker, session, spec, same_store=same_store)

    def destination(self, shovel: Shovel) -> Callable[[], Destination]:
        end, spec = shovel.destination, destination_spec(shovel)
        if end.remote is not None:
            return partial(self._connector(end.remote).destination, spec)
        return partial(destination_here, self._broker, self._session_of(end.vhost), spec)

    async def close_retired(self) -> None:
        retired, self._retired = self._retired, []
        spools, self._retired_spools = self._retired_spools, []
        await asyncio.gather(*(spool.close() for spool in spools))
        await asyncio.gather(*(connector.close() for connector in retired))

    async def close(self) -> None:
        self._retired += self._connectors.values()
        self._retired_spools += [spool for _, spool in self._spools.values()]
        await self.close_retired()

    def _declare_ends(self, shovel: Shovel) -> None:
        for end in (shovel.source, shovel.destination):
            if end.remote is None and end.queue is not None:
                with suppress(Refused):  # a client holds the name; the link will say so, and try again
                    self._session_of(end.vhost).ensure_queue(end.queue)
        if shovel.destination.remote is None and shovel.destination.stream is not None:
            with suppress(Refused):
                self._session_of(shovel.destination.vhost).streams.ensure(shovel.destination.stream)

    def _declare_buffer(self, shovel: Shovel, buffer: str, admin: AdminSession) -> None:
        session = self._session_of(admin.vhost_name)
        is_new = not session.has_queue(buffer)
        admin.declare_queue_from_file(buffer, shovel.buffer)
        if shovel.source.share is not None or shovel.source.is_spooled:
            return
        if shovel.federating is not None:
            session.departures(buffer, shovel.source.exchange or "", shovel.federating)
            return
        if shovel.name not in self._bindings:
            self._bindings[shovel.name] = buffer_bindings(buffer, source_spec(shovel))
        for binding in self._bindings[shovel.name]:
            admin.bind_from_file(binding)
        if is_new:
            copy_retained(session, buffer, source_spec(shovel))

    def _store_of(self, link: str) -> tuple[Broker, LinkSession]:
        return self._broker, self._session_of(self._vhosts[link])

    def _spool(self, shovel: Shovel, remote: Remote) -> Spool:
        name, retry = shovel.name, shovel.retry
        if name not in self._spools:
            make = cast(Callable[[], SpoolableSource], partial(self._connector(remote).source, source_spec(shovel)))
            # The remote may be losing messages while we wait.
            backoff = retry.first, max(retry.first, min(retry.max, remote.heartbeat))
            self._spools[name] = shovel, Spool(self._broker, self._session_of(shovel.vhost), name, make, backoff)
        return self._spools[name][1]

    def _wake_spools(self, remote: str) -> None:
        for spec in self._sources.get(remote, ()):
            if spec.link in self._spools:
                self._spools[spec.link][1].wake()

    def _connector(self, remote: Remote) -> Connector:
        if remote.name not in self._connectors:
            self._connectors[remote.name] = self._new_connector(remote)
        return self._connectors[remote.name]

    def _new_connector(self, remote: Remote) -> Connector:
        if not (kind := kind_of(remote)).is_site:
            # A client library costs time and memory, so only a site that has such a link loads it.
            make: Callable[[Remote, LocalSite], Connector] = resolve_name(kind.connector)
            return make(remote, self._local_site)
        backlog_toward = partial(self._backlog_toward, remote.name)
        connector = SiteConnector(
            self._broker, remote, self._known_peers, self._names, self._dial, backlog_toward, self._session_of
        )
        self.site_clients[remote.name] = connector
        return connector
