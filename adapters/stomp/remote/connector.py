"""Links to a STOMP broker."""

import os

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.holding import HoldingSource
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.transport.client import Failover

# Else importing stomp.py looks up this machine's name, which can take many seconds without DNS.
os.environ.setdefault("STOMP_SKIP_HOSTNAME_SCAN", "1")

from adapters.stomp.remote.destination import StompDestination
from adapters.stomp.remote.end import Server
from adapters.stomp.remote.source import StompSource


class StompConnector:
    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._server = Server(remote, local_site, Failover(remote))

    def source(self, spec: SourceSpec) -> Source:
        return HoldingSource(StompSource(self._server, spec), *self._server.local_site.store_of(spec.link), spec.link)

    def destination(self, spec: DestinationSpec) -> Destination:
        return StompDestination(self._server, spec)

    async def close(self) -> None:
        await self._server.goodbyes.wait()
