"""This site's connection to another, shared by all its links there."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from itertools import count
from typing import Final, Protocol

from msgspec.structs import replace

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.site.connection import Pipe, SiteConnection
from adapters.site.frames import (
    OLDEST_VERSION,
    VERSION,
    Answer,
    Ask,
    Batch,
    Beat,
    Detach,
    Forget,
    Frame,
    Hello,
    Notices,
    OnChannel,
    Standing,
    Tell,
    Welcome,
    too_old,
)
from adapters.site.notices import NoticeChannel
from adapters.site.peers import KnownPeers
from adapters.site.trace import Neighbour
from adapters.transport.client import Failover, peer_text

log = logging.getLogger("crossdock.links")

_STANDING_SECONDS: Final = 1.0

Dial = Callable[[Remote, RemoteUrl], Awaitable[Pipe]]


class Channel(Protocol):
    def handle(self, frame: OnChannel) -> None: ...
    def progressed(self) -> None: ...
    def ended(self, error: LinkError) -> None: ...


class Connection:
    _neighbour: Neighbour
    _notices: NoticeChannel

    def __init__(self, line: SiteConnection, welcome: Welcome, known_peers: KnownPeers) -> None:
        self.line = line
        self.card = welcome.card
        self._version = welcome.version
        self._known_peers = known_peers
        self._other = known_peers.meet(welcome.card)
        known_peers.warned(self._other, peer_text(welcome.warning))
        self._channels: dict[int, Channel] = {}
        self._numbers = count(1)
        self._chunks_through = 0

    @property
    def warning(self) -> str:
        return self._other.warning or self._other.own_warning

    def attach(self, channel: Channel) -> int:
        if not self.line.is_open:
            raise LinkError(f"site {self.card.site}: the connection was closed")
        number = next(self._numbers)
        self._channels[number] = channel
        return number

    def detach(self, number: int) -> None:
        if self._channels.pop(number, None) is not None:
            self.line.send(Detach(number))

    async def run(self, remote: Remote, standing: Callable[[], Standing]) -> None:
        reason, reporting = "internal error", asyncio.create_task(self._keep_reporting(standing))
        self._neighbour = Neighbour(self._known_peers.trace_queries, self.line, self.card.site, None, remote.name)
        self._notices = self._known_peers.open_channel(self._other, self.line, self._version)
        try:
            # What the other site holds may be larger than it would take today, and must get here to be parked.
            reason = await self.line.run(self._handle, 1 << 30, remote.heartbeat, remote.timeout)
        except Exception:
            log.exception("the connection to site %s failed", self.card.site)
        finally:
            reporting.cancel()
            self._known_peers.channels.discard(self._notices)
            self._neighbour.close()
            while self._channels:
                self._channels.popitem()[1].ended(LinkError(f"site {self.card.site}: {reason}"))
            await self.line.close()

    async def _keep_reporting(self, standing: Callable[[], Standing]) -> None:
        told = None
        while True:
            now = standing()
            if (now.backlog, now.parked) != told:
                told = now.backlog, now.parked
                self.line.send(now)
            await asyncio.sleep(_STANDING_SECONDS)

    async def _handle(self, frame: Frame) -> None:
        if isinstance(frame, Beat):
            if frame.chunks != self._chunks_through:
                self._chunks_through = frame.chunks
                for channel in self._channels.values():
                    channel.progressed()
        elif isinstance(frame, Ask | Tell):
            self._neighbour.handle(frame)
        elif isinstance(frame, Notices):
            self._notices.handle(frame)
        elif not isinstance(frame, OnChannel):
            self.line.end("a greeting came after the start", tell=True)
        elif frame.channel not in self._channels:
            return
        elif isinstance(frame, Detach):
            self._channels.pop(frame.channel).ended(LinkError(f"site {self.card.site}: {peer_text(frame.reason)}"))
        else:
            if isinstance(frame, Batch | Answer | Forget):
                self._known_peers.saw(self._other, frame.commit)
            self._channels[frame.channel].handle(frame)


class SiteClient:
    """`links` are the names of all links in this site's route file."""

    def __init__(
        self,
        remote: Remote,
        known_peers: KnownPeers,
        links: Collection[str],
        dial: Dial,
        standing: Callable[[], Standing],
    ) -> None:
        self._standing = standing
        self.remote = remote
        self._known_peers = known_peers
        self._links = links
        self._dial = dial
        self._failover = Failover(remote)
        self._connection: Connection | None = None
        self._dialling: asyncio.Task[Connection | LinkError] | None = None
        self._running: set[asyncio.Task[None]] = set()

    async def connection(self) -> Connection:
        if self._connection is not None and self._connection.line.is_open:
            return self._connection
        if self._dialling is None or self._dialling.done():
            self._dialling = asyncio.create_task(self._try_each_url())
        result = await asyncio.shield(self._dialling)
        if isinstance(result, LinkError):
            raise LinkError(str(result))
        return result

    @property
    def peer_name(self) -> str | None:
        return None if self._connection is None else self._connection.card.site

    def rename_links(self, links: Collection[str]) -> None:
        self._links = links
        if self._connection is not None:
            self._connection.line.send(replace(self._standing(), links=list(links)))

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.line.drain()
            self._connection.line.end("it stops, or its route file has changed", tell=True)
        if self._dialling is not None:
            self._dialling.cancel()
            await asyncio.gather(self._dialling, *self._running, return_exceptions=True)

    async def _try_each_url(self) -> Connection | LinkError:
        try:
            self._connection = await self._failover.first_working(self._greet)
        except LinkError as error:
            return error
        task = asyncio.create_task(self._connection.run(self.remote, self._standing))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return self._connection

    async def _greet(self, url: RemoteUrl) -> Connection:
        line = SiteConnection(await self._dial(self.remote, url))
        remote, card = self.remote, self._known_peers.own_card
        login = (url.user, url.password or "", url.vhost)
        timing = (max(round(remote.heartbeat * 1000), 1), max(round(remote.timeout * 1000), 1))
        links = self._links
        try:
            await line.send_now(Hello(VERSION, card, *login, remote.name, list(links), *timing))
            welcome = await line.receive()
            if not isinstance(welcome, Welcome) or welcome.version > VERSION:
                raise LinkError("it speaks no version of the site protocol that this site knows")
            if welcome.version < OLDEST_VERSION:
                raise too_old(welcome.card.site, welcome.version)
        except BaseException:
            await line.close()
            raise
        if links is not self._links:
            line.send(replace(self._standing(), links=list(self._links)))
        return Connection(line, welcome, self._known_peers)
