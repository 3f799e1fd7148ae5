"""Links to a STOMP broker."""

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.holding import HoldingSource
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.stomp.remote.destination import StompDestination
from adapters.stomp.remote.end import ReconnectState
from adapters.stomp.remote.source import StompSource


class StompConnector:
    """Makes the ends of links on one STOMP broker."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._state = ReconnectState(remote, local_site)

    def source(self, spec: SourceSpec) -> Source:
        return HoldingSource(StompSource(self._state, spec), *self._state.local_site.store_of(spec.link), spec.link)

    def destination(self, spec: DestinationSpec) -> Destination:
        return StompDestination(self._state, spec)

    async def close(self) -> None:
        await self._state.goodbyes.wait()
