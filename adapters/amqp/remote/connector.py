"""The ends of links on another AMQP 0-9-1 broker.

Each has a connection of its own: a broker short of memory stops reading from one that publishes, and acknowledgements
that would relieve it must not wait behind that.
"""

from collections import defaultdict

from adapters.amqp.remote.connection import AmqpClient, ReconnectState
from adapters.amqp.remote.destination import AmqpDestination
from adapters.amqp.remote.federated_exchange import FederatedExchangeDestination, FederatedExchangeSource
from adapters.amqp.remote.federated_queue import FederatedQueueDestination, FederatedQueueSource
from adapters.amqp.remote.source import QueueSource
from adapters.amqp.remote.stream_source import StreamSource
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.holding import HoldingSource
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.transport.client import Failover, Goodbyes


class AmqpConnector:
    """Makes the ends of all links on one AMQP remote."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._remote = remote
        self._local_site = local_site
        self._failover = Failover(remote)
        self._goodbyes = Goodbyes()
        self._states: defaultdict[str, ReconnectState] = defaultdict(ReconnectState)  # by link
        self._missing: set[str] = set()

    def source(self, spec: SourceSpec) -> Source:
        parts = (self.dial, self._remote.name, self._local_site, spec, self._states[spec.link])
        if spec.stream is not None:
            return StreamSource(*parts)
        federated = FederatedExchangeSource if spec.queue is None else FederatedQueueSource
        kind = QueueSource if spec.federating is None else federated
        return HoldingSource(kind(*parts), *self._local_site.store_of(spec.link), spec.link)

    def destination(self, spec: DestinationSpec) -> Destination:
        federated = FederatedExchangeDestination if spec.queue is None else FederatedQueueDestination
        kind = AmqpDestination if spec.federating is None else federated
        return kind(self.dial, self._remote.name, self._local_site, spec, self._states[spec.link])

    async def close(self) -> None:
        for state in self._states.values():
            if state.blocked is not None:
                state.blocked.close()
        await self._goodbyes.wait()

    async def dial(self, purpose: str) -> AmqpClient:
        """A new connection, which the broker shows with its `purpose`. Raises LinkError."""
        name = f"crossdock {self._local_site.site}: {purpose}"
        return await self._failover.first_working(
            lambda url: AmqpClient(self._remote, url, self._goodbyes, name, self._missing).open()
        )
