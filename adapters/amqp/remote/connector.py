"""The ends of links on another AMQP 0-9-1 broker.

Each has a connection of its own: a broker short of memory stops reading from one that publishes, and acknowledgements
that would relieve it must not wait behind that.
"""

import asyncio
from collections import defaultdict
from typing import Any, Final

from adapters.amqp.remote.connection import AmqpClient
from adapters.amqp.remote.destination import AmqpDestination, Leftovers
from adapters.amqp.remote.federated_exchange import ExchangeDestination, ExchangeSource
from adapters.amqp.remote.federated_queue import OwnConsumer, WorkDestination, WorkSource
from adapters.amqp.remote.source import Lessons, QueueSource
from adapters.amqp.remote.stream_source import StreamSource
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Destination, Source
from adapters.link.holding import HoldingSource, SuspendableSource
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.transport.client import Failover

_CLOSE_SECONDS: Final = 1.5


class AmqpConnector:
    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._remote = remote
        self._local_site = local_site
        self._failover = Failover(remote)
        self._lessons: defaultdict[str, Lessons] = defaultdict(Lessons)
        self._leftovers: defaultdict[str, Leftovers] = defaultdict(Leftovers)
        self._own_consumers: defaultdict[str, OwnConsumer] = defaultdict(OwnConsumer)
        self._missing: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    def source(self, spec: SourceSpec) -> Source:
        if spec.stream is not None:
            return StreamSource(self._dial, self._remote.name, self._local_site, spec)
        source: SuspendableSource
        if spec.federating is not None and spec.queue is not None:
            source = WorkSource(self._dial, self._remote.name, self._local_site, spec, self._own_consumers[spec.link])
        else:
            kind = QueueSource if spec.federating is None else ExchangeSource
            source = kind(self._dial, self._remote.name, self._local_site, spec, self._lessons[spec.link])
        return HoldingSource(source, *self._local_site.store_of(spec.link), spec.link)

    def destination(self, spec: DestinationSpec) -> Destination:
        leftovers = self._leftovers[spec.link]
        if spec.federating is not None and spec.queue is not None:
            own = self._own_consumers[spec.link]
            return WorkDestination(self._dial, self._remote.name, self._local_site, spec, leftovers, own)
        kind = AmqpDestination if spec.federating is None else ExchangeDestination
        return kind(self._dial, self._remote.name, self._local_site, spec, leftovers)

    async def close(self) -> None:
        for leftovers in self._leftovers.values():
            if leftovers.blocked is not None:
                leftovers.blocked.hang_up()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)

    async def _dial(self, purpose: str) -> AmqpClient:
        async def connect(url: RemoteUrl) -> AmqpClient:
            name = f"crossdock {self._local_site.site}: {purpose}"
            connection = AmqpClient(self._remote, url, name, self._tasks, self._missing)
            await connection.open()
            return connection

        return await self._failover.first_working(connect)
