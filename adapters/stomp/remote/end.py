"""What a source and a destination on a STOMP broker share."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Final, TypeVar

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import EndLocation, LinkError
from adapters.link.local.queue import buffer_name
from adapters.link.loop_detection import LoopDetector
from adapters.link.specs import DestinationType, Remote
from adapters.stomp.codec import Frame
from adapters.stomp.destinations import type_in_name
from adapters.stomp.remote.artemis import Management, guess_warning, look_up
from adapters.stomp.remote.connection import StompClient
from adapters.stomp.remote.dialects import Dialect, exchange_of
from adapters.stomp.remote.history import History
from adapters.transport.client import Failover, Goodbyes

T = TypeVar("T")

_GUESSED: Final = b"queue"


@dataclass(frozen=True, slots=True)
class Server:
    """Outlives the ends."""

    remote: Remote
    local_site: LocalSite
    failover: Failover
    echoes: LoopDetector = field(default_factory=LoopDetector)
    goodbyes: Goodbyes = field(default_factory=Goodbyes)
    histories: dict[str, History] = field(default_factory=lambda: defaultdict(History))  # of sources, by link
    fumbled: set[str] = field(default_factory=set)  # links whose last SEND met RabbitMQ's "Processing error"

    def has_topic_sources(self, dialect: Dialect) -> bool:
        """At Artemis a bare name may turn out to be one."""
        sources = self.local_site.sources.get(self.remote.name, ())
        types = {source.destination_type or type_in_name(source.destination or "") for source in sources}
        return DestinationType.TOPIC in types or (dialect.is_artemis and None in types)


class End(ABC):
    """Each has a connection of its own, since any ERROR ends one."""

    connection: StompClient
    dialect: Dialect
    management: Management  # it answers only at Artemis, once started

    def __init__(self, server: Server, link: str, destination: str, type: DestinationType | None) -> None:
        self.server = server
        self.name = buffer_name(server.local_site.site, link)
        self.destination = destination
        self.type = type or type_in_name(destination)
        self.warning = ""
        self.is_open = False
        self._is_connected = False
        self._loss: asyncio.Future[LinkError] = asyncio.get_running_loop().create_future()  # while it opens

    @property
    def place(self) -> EndLocation:
        remote = self.server.remote
        return EndLocation(remote.name, remote.urls[0].vhost, exchange_of(self.destination, self.type))

    async def connect(self, client_id: str | None = None) -> None:
        server = self.server
        self.connection = await server.failover.first_working(
            lambda url: StompClient(server.remote, url, server.goodbyes, client_id).open()
        )
        self.connection.owner = self
        self.dialect = Dialect(self.connection.server)
        self.management = Management(self.connection, f"{self.name}.replies")
        self._is_connected = True

    async def prepare(self, step: Awaitable[T]) -> T:
        """A step of opening. Raises LinkError if the connection ends first, or the broker does not answer."""
        task, timeout = asyncio.ensure_future(step), self.server.remote.timeout
        either: list[asyncio.Future[T] | asyncio.Future[LinkError]] = [task, self._loss]
        try:
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if self._loss.done():
                raise self._loss.result()
            if not task.done():
                raise LinkError(f"no answer within {timeout:g} s")
            return task.result()
        finally:
            task.cancel()

    async def start_management(self, client_id: str | None = None) -> None:
        """Where the login may not manage, it goes on with a new connection."""
        try:
            await self.prepare(self.management.start(self.server.remote.timeout / 2))
        except LinkError:
            if not self.management.was_refused:
                raise
        if self.management.was_refused:
            self.connection.close()
            self._loss = asyncio.get_running_loop().create_future()
            await self.connect(client_id)

    async def find_type(self, *, is_source: bool) -> None:
        """Of a bare name at Artemis. A guess is remembered, since afterwards the queue that we made would hide it."""
        found = await self.prepare(look_up(self.management, self.destination, is_source=is_source))
        checkpoints, mark = (
            self.server.local_site.checkpoints,
            f"stomp guess {self.server.remote.name} {self.destination}",
        )
        if found.is_guess:
            checkpoints.set(mark, _GUESSED)
        self.type = found.type
        self.warning = guess_warning(self.destination) if checkpoints.get(mark) else ""

    def close(self) -> None:
        self.is_open = False
        if self._is_connected:
            self.connection.close()

    # As the connection's owner

    def received(self, frames: list[Frame]) -> None:
        if self._is_connected and self.dialect.is_artemis:
            frames = [frame for frame in frames if not self.management.takes(frame)]
        self.read(frames)

    def lost(self, error: LinkError) -> None:
        if self.is_open:
            self.failed(error)
        elif not self._loss.done():
            self._loss.set_result(error)

    @abstractmethod
    def progressed(self) -> None: ...

    @abstractmethod
    def read(self, frames: list[Frame]) -> None: ...

    @abstractmethod
    def failed(self, error: LinkError) -> None:
        """The connection of an open end has ended."""
