"""Links to a NATS server, with or without JetStream."""

from collections import defaultdict

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.nats.remote.core_source import CoreSource, UnstoredMessages
from adapters.nats.remote.destination import CoreDestination, StreamDestination
from adapters.nats.remote.end import ReconnectState
from adapters.nats.remote.jetstream_consumer import StreamReconnectState
from adapters.nats.remote.jetstream_source import StreamSource


class NatsConnector:
    """Makes the ends of links on one NATS server."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._state = ReconnectState(remote, local_site)
        self._backlogs: dict[str, UnstoredMessages] = {}
        self._streams: defaultdict[tuple[str, str], StreamReconnectState] = defaultdict(StreamReconnectState)

    def source(self, spec: SourceSpec) -> Source:
        if spec.stream is not None:
            return StreamSource(self._state, spec, self._streams[spec.link, spec.stream])
        site = self._state.local_site
        backlog = self._backlogs.setdefault(spec.link, UnstoredMessages(site.drops, spec.link, site.unasked_bytes()))
        return CoreSource(self._state, spec, backlog)

    def destination(self, spec: DestinationSpec) -> Destination:
        return (CoreDestination if spec.stream is None else StreamDestination)(self._state, spec)

    async def close(self) -> None:
        for backlog in self._backlogs.values():
            backlog.count_dropped("shutdown", len(backlog.messages))
        await self._state.goodbyes.wait()
