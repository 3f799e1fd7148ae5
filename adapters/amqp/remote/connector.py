"""The ends of links on another AMQP 0-9-1 broker.

Each has a connection of its own: a broker short of memory stops reading from one that publishes, and acknowledgements
that would relieve it must not wait behind that.
"""

from adapters.amqp.remote.connection import ReconnectState
from adapters.amqp.remote.destination import AmqpDestination
from adapters.amqp.remote.federated_exchange import FederatedExchangeDestination, FederatedExchangeSource
from adapters.amqp.remote.federated_queue import FederatedQueueDestination, FederatedQueueSource
from adapters.amqp.remote.source import QueueSource
from adapters.amqp.remote.stream_source import StreamSource
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.holding import HoldingSource
from adapters.link.specs import DestinationSpec, Remote, SourceSpec


class AmqpConnector:
    """Makes the ends of all links on one AMQP remote."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._state = ReconnectState(remote, local_site)

    def source(self, spec: SourceSpec) -> Source:
        if spec.stream is not None:
            return StreamSource(self._state, spec)
        federated = FederatedExchangeSource if spec.queue is None else FederatedQueueSource
        kind = QueueSource if spec.federating is None else federated
        return HoldingSource(kind(self._state, spec), *self._state.local_site.store_of(spec.link), spec.link)

    def destination(self, spec: DestinationSpec) -> Destination:
        federated = FederatedExchangeDestination if spec.queue is None else FederatedQueueDestination
        kind = AmqpDestination if spec.federating is None else federated
        return kind(self._state, spec)

    async def close(self) -> None:
        for link in self._state.links.values():
            if link.blocked is not None:
                link.blocked.close()
        await self._state.goodbyes.wait()
