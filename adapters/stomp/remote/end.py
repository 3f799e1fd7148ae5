"""What a source and a destination on a STOMP broker share, and what outlives their connections."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable
from typing import Final, TypeVar

from xxhash import xxh3_64_intdigest

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import EndLocation, LinkError
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.stomp.codec import Frame
from adapters.stomp.destinations import DestinationType
from adapters.stomp.remote.artemis import SETTLE_IT, ArtemisManagement, look_up
from adapters.stomp.remote.connection import StompClient
from adapters.stomp.remote.descriptor import StompEndOptions
from adapters.stomp.remote.dialects import Dialect, exchange_of
from adapters.transport.client_end import ClientEnd, RemoteState
from broker.model.message import Message
from broker.model.names import buffer_name

T = TypeVar("T")

_GUESSED: Final = b"queue"
_REMEMBERED_SECONDS: Final = 300.0
_MOST_REMEMBERED: Final = 100_000
_RENEWAL_TRIES: Final = 3
_FIRST_PATIENCE_SECONDS: Final = 300.0


class SourceReconnectState:
    """What a source remembers from one connection to the next, so that it does not use up a broker's deliveries.

    A broker counts each connection that ends with a message unacknowledged. Artemis gives up on a message after 10, and
    a quorum queue of RabbitMQ after 20.
    """

    def __init__(self) -> None:
        self.was_refused = False  # its last subscription
        self.last_was_redelivered = False
        self.room = 0  # prefetch that is set aside for unreadable messages
        # Unreadable messages that have lost a delivery, each with the failed tries to give it back.
        self.returned: dict[str, int] = {}
        self.patience = _FIRST_PATIENCE_SECONDS  # how long a source may stay away for the messages that it still holds
        self._settled: Counter[int] = Counter()
        self._forget_at = float("inf")

    def progressed(self) -> None:
        self.patience = _FIRST_PATIENCE_SECONDS

    def subscribed(self) -> None:
        self._forget_at = min(self._forget_at, time.monotonic() + _REMEMBERED_SECONDS)

    def settled_offline(self, broker_id: str, message: Message) -> None:
        """The broker will send it again, and should then get its acknowledgement at once."""
        if len(self._settled) < _MOST_REMEMBERED:
            self._settled[_digest(broker_id, message)] += 1
            self._forget_at = float("inf")

    def was_settled(self, broker_id: str, message: Message) -> bool:
        """True once for each that was, so that a message's identical twin still passes."""
        if self._settled and time.monotonic() > self._forget_at:
            self._settled.clear()
        if not self._settled or (digest := _digest(broker_id, message)) not in self._settled:
            return False
        self._settled[digest] -= 1
        if not self._settled[digest]:
            del self._settled[digest]
        return True

    def mark_returned(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.returned.setdefault(id, 0)
        while len(self.returned) > _MOST_REMEMBERED:
            del self.returned[next(iter(self.returned))]

    def is_renewable(self, id: str) -> bool:
        return self.returned.get(id, _RENEWAL_TRIES) < _RENEWAL_TRIES


def _digest(broker_id: str, message: Message) -> int:
    name = broker_id.encode() or b"%d %b%b" % (len(message.key), message.key, message.properties)
    return xxh3_64_intdigest(message.body, xxh3_64_intdigest(name))


class ReconnectState(RemoteState):
    """What the ends on one STOMP broker share, and how they connect to it."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        super().__init__(remote, local_site)
        self.sources = defaultdict[str, SourceReconnectState](SourceReconnectState)
        self.processing_errors: set[str] = set()  # links whose last SEND met that error of RabbitMQ's

    async def connect(self, client_id: str | None = None) -> StompClient:
        """Raises LinkError."""
        remote, goodbyes = self.remote, self.goodbyes
        return await self.failover.first_working(lambda url: StompClient(remote, url, goodbyes, client_id).open())

    def has_topic_sources(self, dialect: Dialect) -> bool:
        """At Artemis a bare name may turn out to be one."""
        sources = self.local_site.sources.get(self.remote.name, ())
        types = {StompEndOptions.of(source).known_type for source in sources}
        return DestinationType.TOPIC in types or (dialect.is_artemis and None in types)


class StompEnd(ClientEnd[StompClient], ABC):
    """A source or a destination. Each has a connection of its own, since any ERROR ends one."""

    dialect: Dialect
    management: ArtemisManagement  # it answers only at Artemis, once started

    def __init__(self, state: ReconnectState, spec: SourceSpec | DestinationSpec) -> None:
        super().__init__(spec.link)
        options = StompEndOptions.of(spec)
        self.state = state
        self.checkpoints = state.local_site.checkpoints
        self.name = buffer_name(state.local_site.site, spec.lasting_name)
        self.destination = options.destination
        self.type = options.known_type
        self.warning = ""

    @property
    def place(self) -> EndLocation:
        remote = self.state.remote
        return EndLocation(remote.name, remote.urls[0].vhost, exchange_of(self.destination, self.type))

    async def connect(self, client_id: str | None = None) -> None:
        self.own(await self.state.connect(client_id))
        self.dialect = Dialect(self.connection.server)
        self.management = ArtemisManagement(self.connection, f"{self.name}.replies")

    async def prepare(self, step: Awaitable[T]) -> T:
        """A step of opening. Raises LinkError if the connection ends first, or the broker does not answer."""
        task = asyncio.ensure_future(step)
        try:
            return await self.connection.wait_for(task, self.state.remote.timeout)
        finally:
            task.cancel()

    async def start_management(self, client_id: str | None = None) -> None:
        """Where the login may not manage, it goes on with a new connection."""
        try:
            await self.prepare(self.management.start(self.state.remote.timeout / 2))
        except LinkError:
            if not self.management.was_refused:
                raise
        if self.management.was_refused:
            self.connection.close()
            await self.connect(client_id)

    async def find_type(self, *, is_source: bool) -> None:
        """Asks Artemis what a bare name is. A guess is remembered, since the queue that we make would hide it."""
        mark = f"stomp guess {self.state.remote.name} {self.destination}"
        self.type, is_guess = await self.prepare(look_up(self.management, self.destination, is_source=is_source))
        if is_guess:
            self.checkpoints.set(mark, _GUESSED)
        guess = f"Artemis had no {self.destination!r}, and a bare name could be a topic too, so the link made a queue"
        self.warning = f"{guess}; {SETTLE_IT}" if self.checkpoints.get(mark) else ""

    def received(self, frames: list[Frame]) -> None:
        if self.dialect.is_artemis:
            frames = [frame for frame in frames if not self.management.takes(frame)]
        self.read(frames)

    @abstractmethod
    def read(self, frames: list[Frame]) -> None:
        """The frames of one read, without the answers of Artemis's management."""
