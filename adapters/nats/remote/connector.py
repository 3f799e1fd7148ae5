"""Links to a NATS server, with or without JetStream."""

import asyncio
from collections import defaultdict

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.nats.remote.core_source import Backlog, CoreSource
from adapters.nats.remote.destination import CoreDestination, StreamDestination
from adapters.nats.remote.end import Server
from adapters.nats.remote.jetstream_position import Memory
from adapters.nats.remote.jetstream_source import StreamSource
from adapters.transport.client import Failover


class NatsConnector:
    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._server = Server(remote, local_site, Failover(remote))
        self._backlogs: dict[str, Backlog] = {}
        self._memories: defaultdict[tuple[str, str], Memory] = defaultdict(Memory)

    def source(self, spec: SourceSpec) -> Source:
        if spec.stream is not None:
            return StreamSource(self._server, spec, self._memories[spec.link, spec.stream])
        backlog = self._backlogs.setdefault(spec.link, Backlog(self._server.local_site.drops, spec.link))
        return CoreSource(self._server, spec, backlog)

    def destination(self, spec: DestinationSpec) -> Destination:
        return (CoreDestination if spec.stream is None else StreamDestination)(self._server, spec)

    async def close(self) -> None:
        for backlog in self._backlogs.values():
            backlog.count_dropped("shutdown", len(backlog.messages))
        await asyncio.gather(*self._server.goodbyes)
