"""This site's connection to another, shared by all its links there."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from itertools import count
from typing import Final, Protocol

from msgspec.structs import replace

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.site.connection import BinarySocket, SiteConnection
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
from adapters.site.peers import KnownPeers, NoticeChannel
from adapters.site.trace import TracePeer
from adapters.transport.client import Failover, peer_text

log = logging.getLogger("crossdock.links")

_REPORT_SECONDS: Final = 1.0

Dial = Callable[[Remote, RemoteUrl], Awaitable[BinarySocket]]


class ChannelEnd(Protocol):
    """A link's end, as the connection that carries it sees it."""

    def handle(self, frame: OnChannel) -> None: ...
    def progressed(self) -> None: ...
    def ended(self, error: LinkError) -> None: ...


class OutboundPeer:
    """A site that this one has dialled, for as long as the connection lasts."""

    _trace_peer: TracePeer
    _notices: NoticeChannel

    def __init__(self, connection: SiteConnection, welcome: Welcome, known_peers: KnownPeers) -> None:
        self.connection = connection
        self.info = welcome.card
        self._version = welcome.version
        self._known_peers = known_peers
        self._other = known_peers.meet(welcome.card)
        known_peers.record_warning(self._other, peer_text(welcome.warning))
        self._channels: dict[int, ChannelEnd] = {}
        self._numbers = count(1)
        self._chunks_through = 0

    @property
    def warning(self) -> str:
        return self._other.warning or self._other.own_warning

    def attach(self, channel: ChannelEnd) -> int:
        if not self.connection.is_open:
            raise LinkError(f"site {self.info.site}: the connection was closed")
        number = next(self._numbers)
        self._channels[number] = channel
        return number

    def detach(self, number: int) -> None:
        if self._channels.pop(number, None) is not None:
            self.connection.send(Detach(number))

    async def run(self, remote: Remote, backlog: Callable[[], Standing]) -> None:
        reason, reporting = "internal error", asyncio.create_task(self._keep_reporting(backlog))
        self._trace_peer = TracePeer(
            self._known_peers.trace_queries, self.connection, self.info.site, None, remote.name
        )
        self._notices = self._known_peers.open_channel(self._other, self.connection, self._version)
        try:
            # What the other site holds may be larger than it would take today, and must get here to be parked.
            reason = await self.connection.run(self._handle, 1 << 30, remote.heartbeat, remote.timeout)
        except Exception:
            log.exception("the connection to site %s failed", self.info.site)
        finally:
            reporting.cancel()
            self._known_peers.channels.discard(self._notices)
            self._trace_peer.close()
            while self._channels:
                self._channels.popitem()[1].ended(LinkError(f"site {self.info.site}: {reason}"))
            await self.connection.close()

    async def _keep_reporting(self, backlog: Callable[[], Standing]) -> None:
        reported = None
        while True:
            now = backlog()
            if (now.backlog, now.parked) != reported:
                reported = now.backlog, now.parked
                self.connection.send(now)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _handle(self, frame: Frame) -> None:
        if isinstance(frame, Beat):
            if frame.chunks != self._chunks_through:
                self._chunks_through = frame.chunks
                for channel in self._channels.values():
                    channel.progressed()
        elif isinstance(frame, Ask | Tell):
            self._trace_peer.handle(frame)
        elif isinstance(frame, Notices):
            self._notices.handle(frame)
        elif not isinstance(frame, OnChannel):
            self.connection.end("a greeting came after the start", says_why=True)
        elif frame.channel not in self._channels:
            return
        elif isinstance(frame, Detach):
            self._channels.pop(frame.channel).ended(LinkError(f"site {self.info.site}: {peer_text(frame.reason)}"))
        else:
            if isinstance(frame, Batch | Answer | Forget):
                self._known_peers.saw(self._other, frame.commit)
            self._channels[frame.channel].handle(frame)


class SiteClient:
    """Dials one `crossdock` remote whenever a link needs it.

    `links` are the names of all links in this site's route file.
    """

    def __init__(
        self,
        remote: Remote,
        known_peers: KnownPeers,
        links: Collection[str],
        dial: Dial,
        backlog: Callable[[], Standing],
    ) -> None:
        self._backlog = backlog
        self.remote = remote
        self._known_peers = known_peers
        self._links = links
        self._dial = dial
        self._failover = Failover(remote)
        self._peer: OutboundPeer | None = None
        self._dialling: asyncio.Task[OutboundPeer | LinkError] | None = None
        self._running: set[asyncio.Task[None]] = set()

    async def peer(self) -> OutboundPeer:
        if self._peer is not None and self._peer.connection.is_open:
            return self._peer
        if self._dialling is None or self._dialling.done():
            self._dialling = asyncio.create_task(self._try_each_url())
        result = await asyncio.shield(self._dialling)
        if isinstance(result, LinkError):
            raise LinkError(str(result))
        return result

    @property
    def peer_name(self) -> str | None:
        return None if self._peer is None else self._peer.info.site

    def rename_links(self, links: Collection[str]) -> None:
        self._links = links
        if self._peer is not None:
            self._peer.connection.send(replace(self._backlog(), links=list(links)))

    async def close(self) -> None:
        if self._peer is not None:
            await self._peer.connection.drain()
            self._peer.connection.end("it stops, or its route file has changed", says_why=True)
        if self._dialling is not None:
            self._dialling.cancel()
            await asyncio.gather(self._dialling, *self._running, return_exceptions=True)

    async def _try_each_url(self) -> OutboundPeer | LinkError:
        try:
            self._peer = await self._failover.first_working(self._greet)
        except LinkError as error:
            return error
        task = asyncio.create_task(self._peer.run(self.remote, self._backlog))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return self._peer

    async def _greet(self, url: RemoteUrl) -> OutboundPeer:
        connection = SiteConnection(await self._dial(self.remote, url))
        remote, info = self.remote, self._known_peers.own_info
        login = (url.user, url.password or "", url.vhost)
        timing = (max(round(remote.heartbeat * 1000), 1), max(round(remote.timeout * 1000), 1))
        links = self._links
        try:
            await connection.send_now(Hello(VERSION, info, *login, remote.name, list(links), *timing))
            welcome = await connection.receive()
            if not isinstance(welcome, Welcome) or welcome.version > VERSION:
                raise LinkError("it speaks no version of the site protocol that this site knows")
            if welcome.version < OLDEST_VERSION:
                raise too_old(welcome.card.site, welcome.version)
        except BaseException:
            await connection.close()
            raise
        if links is not self._links:
            connection.send(replace(self._backlog(), links=list(self._links)))
        return OutboundPeer(connection, welcome, self._known_peers)
