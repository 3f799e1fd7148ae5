"""What a source and a destination on a STOMP broker share."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from adapters.ends.contract import Place, WayDown
from adapters.ends.dialling import Failover
from adapters.ends.echoes import Echoes
from adapters.ends.home import Home
from adapters.ends.specs import Remote
from adapters.stomp.codec import Frame
from adapters.stomp.remote_connection import Connection
from adapters.stomp.remote_dialects import Dialect, exchange_of


@dataclass(frozen=True, slots=True)
class Server:
    """Outlives the ends."""

    remote: Remote
    home: Home
    failover: Failover
    echoes: Echoes = field(default_factory=Echoes)
    goodbyes: set[asyncio.Task[None]] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)  # links whose last subscription was refused

    @property
    def has_topic_sources(self) -> bool:
        sources = self.home.sources.get(self.remote.name, ())
        return any(exchange_of(source.destination or "") is not None for source in sources)


class End(ABC):
    """Each has a connection of its own, since any ERROR ends one."""

    connection: Connection
    dialect: Dialect

    def __init__(self, server: Server, destination: str) -> None:
        self.server = server
        self.place = Place(server.remote.name, server.remote.urls[0].vhost, exchange_of(destination))
        self._is_connected = False

    async def connect(self, client_id: str | None = None) -> None:
        server = self.server
        self.connection = await server.failover.first_working(
            lambda url: Connection(server.remote, self, server.goodbyes).connect(url, client_id)
        )
        self.dialect = Dialect(self.connection.server)
        self._is_connected = True

    def close(self) -> None:
        if self._is_connected:
            self.connection.close()

    # As the connection's owner

    @abstractmethod
    def received(self, frames: list[Frame]) -> None: ...

    @abstractmethod
    def progressed(self) -> None: ...

    @abstractmethod
    def lost(self, error: WayDown) -> None: ...
