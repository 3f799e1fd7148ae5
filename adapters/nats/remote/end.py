"""What the four kinds of end on a NATS server share."""

import asyncio
import re
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import DestinationListener, EndLocation, LinkError, SourceListener, failure_of
from adapters.link.loop_detection import LoopDetector
from adapters.link.specs import Remote, RemoteUrl
from adapters.nats.codec import Publish
from adapters.nats.headers import EMPTY_BLOCK
from adapters.nats.remote.connection import NatsClient
from adapters.nats.remote.library import NoGreeting
from adapters.transport.client import Failover, Goodbyes
from broker.model.settings import TOPIC_EXCHANGE

# A publish to one of these is a command to the server, made with the link's rights.
RESERVED_SUBJECTS: Final = (b"$JS.", b"$JSC.", b"$SYS.", b"$NRG.")

SERVER_RECORD: Final = "server record"  # as the cause of a drop

_COMMAND_LINE: Final = re.compile(rb"\r\n[ \t]*(?!Nats-Msg-Id:)(?i:nats-)[^\r\n]*")


@dataclass(frozen=True, slots=True)
class ReconnectState:
    """What the ends on one NATS server share, and what lasts from one connection to the next."""

    remote: Remote
    local_site: LocalSite
    failover: Failover
    echoes: LoopDetector = field(default_factory=LoopDetector)
    goodbyes: Goodbyes = field(default_factory=Goodbyes)
    tls_first: set[RemoteUrl] = field(default_factory=set)  # these greet only after the TLS handshake

    @property
    def has_sources(self) -> bool:
        return bool(self.local_site.sources.get(self.remote.name))


def without_commands(block: bytes) -> bytes:
    """Headers such as `Nats-Rollup` steer one publish. Passed on, they would purge a stream or be refused by it."""
    if block:
        block = _COMMAND_LINE.sub(b"", block)
    return b"" if block == EMPTY_BLOCK else block


def is_delete_marker(publish: Publish) -> bool:
    """A stream writes one when it removes a subject's last message."""
    return not publish.body and b"\r\nNats-Marker-Reason:" in publish.headers


class NatsEnd:
    """A source or a destination. Each has its own connection, so that a refusal or a backlog touches one link only."""

    connection: NatsClient

    def __init__(self, state: ReconnectState, link: str, stream: str | None) -> None:
        self.state = state
        self.link = link
        self.place = EndLocation(state.remote.name, "", stream or TOPIC_EXCHANGE)
        self._is_connected = False
        self._failure_listener: SourceListener | DestinationListener | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_open(self) -> bool:
        return self._failure_listener is not None

    async def connect(self) -> None:
        state, name = self.state, f"crossdock {self.state.local_site.site}/{self.link}"

        async def dial(url: RemoteUrl) -> NatsClient:
            return await NatsClient(state.remote, url, state.goodbyes, name, state.tls_first).open()

        async def dial_both_ways(url: RemoteUrl) -> NatsClient:
            try:
                return await dial(url)
            except NoGreeting as error:
                with suppress(NoGreeting):
                    return await dial(url)
                raise error

        self.connection = await state.failover.first_working(dial_both_ways)
        self.connection.owner = self
        self._is_connected = True

    def opened(self, listener: SourceListener | DestinationListener) -> None:
        """Up to here a failure is raised, and from here on it is reported."""
        self.connection.check()
        self._failure_listener = listener

    def keep_running(self, watch: Coroutine[None, None, None]) -> None:
        task = asyncio.get_running_loop().create_task(watch)
        task.add_done_callback(self._watch_ended)
        self._tasks.append(task)

    def close(self) -> None:
        self._failure_listener = None
        for task in self._tasks:
            task.cancel()
        if self._is_connected:
            self.connection.close()

    # As the connection's owner

    def read_ended(self) -> None:
        """For an end that gathers what a read brings."""

    def progressed(self) -> None:
        """For a destination."""

    def denied(self, subject: str, error: LinkError) -> None:
        self.connection.fail(error)

    def lost(self, error: LinkError) -> None:
        listener, self._failure_listener = self._failure_listener, None
        if listener is not None:
            listener.failed(error)

    def _watch_ended(self, task: asyncio.Task[None]) -> None:
        if (error := failure_of(task, self.link)) is not None:
            self.connection.fail(error)
