"""The ends of links on another AMQP 0-9-1 broker.

Each has a connection of its own: a broker short of memory stops reading from one that publishes, and acknowledgements
that would relieve it must not wait behind that.
"""

import asyncio
from collections import defaultdict
from typing import Any, Final

from adapters.amqp.remote_connection import Connection
from adapters.amqp.remote_destination import AmqpDestination, Leftovers
from adapters.amqp.remote_source import Lessons, QueueSource
from adapters.amqp.remote_stream import StreamSource
from adapters.ends.contract import Destination, Source
from adapters.ends.dialling import Failover
from adapters.ends.home import Home
from adapters.ends.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec

_CLOSE_SECONDS: Final = 1.5


class AmqpConnector:
    def __init__(self, remote: Remote, home: Home) -> None:
        self._remote = remote
        self._home = home
        self._failover = Failover(remote)
        self._lessons: defaultdict[str, Lessons] = defaultdict(Lessons)
        self._leftovers: defaultdict[str, Leftovers] = defaultdict(Leftovers)
        self._tasks: set[asyncio.Task[Any]] = set()

    def source(self, spec: SourceSpec) -> Source:
        if spec.stream is not None:
            return StreamSource(self._dial, self._remote.name, self._home, spec)
        return QueueSource(self._dial, self._remote.name, self._home, spec, self._lessons[spec.link])

    def destination(self, spec: DestinationSpec) -> Destination:
        return AmqpDestination(self._dial, self._remote.name, spec, self._leftovers[spec.link])

    async def close(self) -> None:
        for leftovers in self._leftovers.values():
            if leftovers.blocked is not None:
                leftovers.blocked.hang_up()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)

    async def _dial(self, purpose: str) -> Connection:
        async def connect(url: RemoteUrl) -> Connection:
            connection = Connection(self._remote, url, f"crossdock {self._home.site}: {purpose}", self._tasks)
            await connection.open()
            return connection

        return await self._failover.first_working(connect)
