"""Dials another site, and makes the ends of the links that share the connection."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from adapters.link.contract import LineDown, LinkError
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.site import frames
from adapters.site.connection import BinarySocket, Farewell, SiteConnection
from adapters.site.peers import KnownPeers
from adapters.site.remote.ends import SiteDestination, SiteSource
from adapters.site.remote.peer import OutboundPeer, checked_welcome
from adapters.transport.client import Failover
from broker.api import Broker, LinkSession

Dial = Callable[[Remote, RemoteUrl], Awaitable[BinarySocket]]


@dataclass(eq=False, repr=False)
class SiteConnector:
    """Makes the ends of the links to one `crossdock` remote, and dials it whenever one of them needs that."""

    broker: Broker
    remote: Remote
    _known_peers: KnownPeers
    _links: Collection[str]  # the names of all links in this site's route file
    _dial: Dial
    _backlog: Callable[[], frames.Standing]
    _session_of: Callable[[str], LinkSession]

    def __post_init__(self) -> None:
        self._failover = Failover(self.remote)
        self._peer: OutboundPeer | None = None
        self._url: RemoteUrl | None = None  # of that
        self._back = asyncio.Event()  # set by the next connection
        self._dialling: asyncio.Task[OutboundPeer | LinkError] | None = None
        self._running: set[asyncio.Task[None]] = set()

    def source(self, spec: SourceSpec) -> SiteSource:
        return SiteSource(self.peer, self.remote, spec)

    def destination(self, spec: DestinationSpec) -> SiteDestination:
        return SiteDestination(self.peer, self.remote, spec, self._session_of(spec.vhost))

    async def peer(self) -> OutboundPeer:
        if self._peer is not None and self._peer.connection.is_open:
            return self._peer
        if self._dialling is None or self._dialling.done():
            self._dialling = asyncio.create_task(self._try_each_url())
        result = await asyncio.shield(self._dialling)
        await self.broker.turnstile.wait()
        if isinstance(result, LinkError):
            raise LineDown(str(result), self._back)
        return result

    @property
    def peer_name(self) -> str | None:
        return None if self._peer is None else self._peer.card.site

    def rename_links(self, links: Collection[str]) -> None:
        self._links = links
        if self._peer is not None:
            self._peer.named_links = links
            self._peer.connection.send(replace(self._backlog(), links=list(links)))

    async def close(self) -> None:
        if self._peer is not None:
            await self._peer.connection.drain()
            self._peer.connection.end("it stops, or its route file has changed", True, frames.STOPS)
        if self._dialling is not None:
            self._dialling.cancel()
            await asyncio.gather(self._dialling, *self._running, return_exceptions=True)
        self._known_peers.refused_as_copy.pop(self.remote.name, None)

    async def _try_each_url(self) -> OutboundPeer | LinkError:
        try:
            self._peer = await self._failover.first_working(self._greet)
        except LinkError as error:
            self._url = None
            return error
        self._known_peers.refused_as_copy.pop(self.remote.name, None)
        self._back.set()
        self._back = self._peer.replaced
        task = asyncio.create_task(self._peer.run(self.remote, self._backlog))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return self._peer

    async def _greet(self, url: RemoteUrl) -> OutboundPeer:
        connection = SiteConnection(await self._dial(self.remote, url), self._known_peers.room, is_dialler=True)
        remote, info = self.remote, self._known_peers.own_info
        login = (url.user, url.password or "", url.vhost)
        timing = (max(round(remote.heartbeat * 1000), 1), max(round(remote.timeout * 1000), 1))
        links = self._links
        try:
            await connection.greet(frames.Hello(frames.VERSION, info, *login, remote.name, list(links), *timing))
            former = self._cut_peer(url)
            assumed = None if former is None else former.welcome
            welcome = assumed or checked_welcome(await connection.greeting(), info.site)
        except BaseException as error:
            if isinstance(error, Farewell) and error.code == frames.COPIED:
                self._known_peers.refused_as_copy[remote.name] = str(error)
            await connection.close()
            raise
        if links is not self._links:
            connection.send(replace(self._backlog(), links=list(self._links)))
        peer, self._url = OutboundPeer(self.broker, self._known_peers, connection, welcome), url
        peer.named_links = self._links
        if former is not None:
            peer.resume(former)
        return peer

    def _cut_peer(self, url: RemoteUrl) -> OutboundPeer | None:
        """The last connection, if the line has cut it, and the same run of the site is probably still there."""
        peer = self._peer
        if peer is None or url != self._url or peer.welcome is None or not peer.connection.was_cut:
            return None
        return peer if peer.other.run == peer.card.run else None
