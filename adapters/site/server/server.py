"""Admits the sites that dial in, one session for each of their links."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Final

from adapters.link.contract import LinkError, SourceReport
from adapters.link.rate_meter import RateMeter
from adapters.link.receipts import ReceiptBook
from adapters.site import frames
from adapters.site.connection import BinarySocket, SiteConnection
from adapters.site.peers import KnownPeer, KnownPeers
from adapters.site.server.ends import ServedDestination, ServedLink, ServedSource
from adapters.site.trace import TracePeer
from adapters.transport.log_limit import LimitedLog
from broker.api import Broker, LinkSession, Peer
from broker.model.clock import Clock
from broker.model.errors import Refused
from broker.model.identity import Credentials
from broker.model.names import buffer_name, claimant_name

log = logging.getLogger("crossdock.links")

HELLO_SECONDS: Final = 10.0
MAX_LINKS: Final = 4096
_SHORTEST_HEARTBEAT: Final = 0.05
_MOST_REFUSED: Final = 256
_KEPT_MS: Final = 15 * 60_000  # far longer than a link waits between tries by default


@dataclass(frozen=True, slots=True)
class RefusedSite:
    """A site that was not let in. Its name is only what it claimed."""

    site: str
    address: str
    cause: str
    at: int


class RefusedSites:
    """The sites that this one has lately refused to let in."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_site: dict[str, RefusedSite] = {}

    def add(self, site: str, address: str, cause: str) -> None:
        self.clear(site)
        self._by_site[site] = RefusedSite(site, address, cause, self._clock.now())
        if len(self._by_site) > _MOST_REFUSED:
            del self._by_site[next(iter(self._by_site))]

    def clear(self, site: str) -> None:
        self._by_site.pop(site, None)

    def recent(self) -> list[RefusedSite]:
        return [refusal for refusal in self._by_site.values() if self._clock.now() - refusal.at < _KEPT_MS]


class SiteServer:
    """Serves the sites that dial in."""

    def __init__(self, broker: Broker, receipts: ReceiptBook, known_peers: KnownPeers) -> None:
        self.broker = broker
        self.receipts = receipts
        self.known_peers = known_peers
        self.inbound: dict[str, dict[str, InboundPeer]] = {}  # by site, and by its name for us
        self.meters_to: dict[str, RateMeter] = defaultdict(RateMeter)  # by site, as is the next
        self.meters_from: dict[str, RateMeter] = defaultdict(RateMeter)
        self._is_closed = False
        self.refusals = RefusedSites(broker.clock)
        self._refusal_log = LimitedLog(log, "links were refused", 100, 200)

    async def serve(
        self, socket: BinarySocket, address: str, certificate: str | None = None, is_tls: bool = False
    ) -> None:
        connection, hello = SiteConnection(socket), None
        try:
            hello = await _hello(connection)
            peer = await self._admit(connection, hello, address, certificate, is_tls)
        except (LinkError, Refused) as error:
            self._refusal_log.warn(address, f"refused a link from {address}: {error}")
            if hello is not None:
                self.refusals.add(hello.card.site, address, str(error))
            connection.end(str(error), says_why=True)
        else:
            self.refusals.clear(hello.card.site)
            await peer.run(address)
        finally:
            await connection.close()

    def close(self) -> None:
        self._is_closed = True
        self.disconnect_all("the site is shutting down")

    def disconnect_all(self, reason: str) -> None:
        for peers in list(self.inbound.values()):
            for peer in list(peers.values()):
                peer.end(reason)

    def retire_links(self, other: KnownPeer, session: LinkSession, but: Collection[str]) -> None:
        """In the session's vhost, a link that left the other's route file collects no more, and holds up nobody."""
        buffers, claimants = buffer_name(other.site, ""), claimant_name(other.site, "")
        for queue in session.queues_named(buffers):
            if queue.removeprefix(buffers) not in but:
                session.unbind_buffer(queue)
        session.release_claims(
            lambda queue, claimant: (
                claimant.startswith(claimants)
                and claimant.removeprefix(claimants) not in but
                and not queue.startswith(buffers)
            )
        )
        for link in [link for link, (vhost, _) in other.pulled.items() if vhost == session.vhost_name]:
            if link not in but:
                del other.pulled[link]
                self.known_peers.save(other)

    def forget(self, other: KnownPeer, sessions: Iterable[LinkSession]) -> None:
        """Of a site that is away. Its receipts stay, so that what it sent does not arrive twice if it returns."""
        for session in sessions:
            self.retire_links(other, session, ())
        other.has_dialled_in, other.backlogs = False, {}
        self.known_peers.save(other)

    async def _admit(
        self, connection: SiteConnection, hello: frames.Hello, address: str, certificate: str | None, is_tls: bool
    ) -> "InboundPeer":
        if hello.version < frames.OLDEST_VERSION:
            raise frames.too_old(hello.card.site, hello.version)
        info = hello.card
        who = await self.broker.identify(Credentials(hello.user, hello.password.encode(), address, certificate))
        if not any(fnmatchcase(info.site, allowed) for allowed in who.sites):
            raise LinkError(f"user {who.user!r} may not link in as site {info.site}; see `sites` under `users`")
        if info.site == self.broker.site:
            raise LinkError(f"both sites are named {info.site}; each needs a name of its own")
        if self._is_closed:
            raise LinkError("the site is shutting down")
        present = list(self.inbound.get(info.site, {}).values())
        if any(peer.hello.card.store != info.store for peer in present):
            raise LinkError(f"another site named {info.site} is connected, with another store")
        if any(info.run.partition(" ")[0] in peer.hello.card.run.split(" ")[1:] for peer in present):
            # A node that was deposed. Its list of unsettled serials would wipe the receipts of its successor.
            raise LinkError(f"a later run of site {info.site} is connected, and has taken over from this one")
        session = self.broker.connect_link(who, hello.vhost, info.site)
        session.login.introduce(Peer("link", address, is_tls, info.site, True))
        for peer in present:
            if peer.hello.remote == hello.remote or peer.hello.card.run != info.run:
                peer.end("a newer connection from the same site replaced this one")
        return InboundPeer(self, connection, hello, session)


async def _hello(connection: SiteConnection) -> frames.Hello:
    try:
        async with asyncio.timeout(HELLO_SECONDS):
            hello = await connection.receive()
    except TimeoutError:
        raise LinkError(f"no hello came within {HELLO_SECONDS:g} s") from None
    if not isinstance(hello, frames.Hello):
        raise LinkError("the first frame must be a hello")
    return hello


class InboundPeer:
    """A site that has dialled in, for as long as its connection lasts."""

    def __init__(
        self, server: SiteServer, connection: SiteConnection, hello: frames.Hello, session: LinkSession
    ) -> None:
        self.hello = hello
        self._server = server
        self._connection = connection
        self._session = session
        self._site = hello.card.site
        self._ends: dict[int, ServedDestination | ServedSource] = {}
        self._channels: dict[tuple[type, str], int] = {}  # by direction and link
        self.links: dict[tuple[type, str], ServedLink] = {}  # likewise
        self._other = server.known_peers.meet(hello.card)
        self._other.has_dialled_in, self._other.vhost = True, hello.vhost
        self._trace_peer = TracePeer(server.known_peers.trace_queries, connection, self._site, session)
        server.inbound.setdefault(self._site, {})[hello.remote] = self
        session.login.on_expiry = lambda: self.end(session.login.ending)
        self._retire_links_but(set(hello.links))

    async def run(self, address: str) -> None:
        hello, info = self.hello, self._server.known_peers.own_info
        log.info("site %s linked in from %s", self._site, address)
        self._connection.send(frames.Welcome(min(hello.version, frames.VERSION), info, self._other.warning))
        self._notices = self._server.known_peers.open_channel(self._other, self._connection, hello.version)
        heartbeat = max(hello.heartbeat_ms / 1000, _SHORTEST_HEARTBEAT)
        try:
            reason = await self._connection.run(self._handle, info.message_size, heartbeat, hello.timeout_ms / 1000)
            log.info("site %s left: %s", self._site, reason)
        finally:
            self._server.known_peers.channels.discard(self._notices)
            self.end("the connection was closed")

    def end(self, reason: str) -> None:
        """At once: frames that are still on their way must not be acted on after a newer session has begun."""
        self._connection.end(reason, says_why=True)
        self._trace_peer.close()
        if self._session.is_closed:
            return
        while self._ends:
            self._ends.popitem()[1].close()
        self._session.close()
        self._server.known_peers.saw(self._other)
        peers = self._server.inbound[self._site]
        del peers[self.hello.remote]
        if not peers:
            del self._server.inbound[self._site]

    def queue_reports(self) -> list[SourceReport]:
        """Of the queues and streams that the other site pulls from."""
        sources = (end for end in self._ends.values() if isinstance(end, ServedSource))
        return [report for source in sources if (report := source.queue_report())]

    def drop(self, role: tuple[type, str]) -> None:
        if (channel := self._channels.pop(role, None)) in self._ends:
            self._ends.pop(channel).close()
            self._connection.send(frames.Detach(channel, "a newer session of this link replaced this one"))

    async def _handle(self, frame: frames.Frame) -> None:
        if isinstance(frame, frames.Beat):
            self._other.last_seen_ms = self._server.broker.clock.wall()
        elif isinstance(frame, frames.Standing):
            self._server.known_peers.record_backlog(self._other, self.hello.remote, frame)
            if frame.links is not None:
                self._retire_links_but(set(frame.links))
        elif isinstance(frame, frames.Ask | frames.Tell):
            self._trace_peer.handle(frame)
        elif isinstance(frame, frames.Notices):
            self._notices.handle(frame)
        elif not isinstance(frame, frames.OnChannel):
            self.end("a greeting came after the start")
        elif isinstance(frame, frames.Offer | frames.Request):
            await self._attach(frame)
        elif isinstance(frame, frames.Detach):
            if frame.channel in self._ends:
                self._ends.pop(frame.channel).close()
        elif frame.channel in self._ends:
            if isinstance(frame, frames.Batch | frames.Forget | frames.Settle):
                self._server.known_peers.saw(self._other, frame.commit)
            if isinstance(frame, frames.Batch):
                self._server.meters_from[self._site].add(self._server.broker.clock.now(), len(frame.deliveries))
            elif isinstance(frame, frames.Settle):
                self._server.meters_to[self._site].add(self._server.broker.clock.now(), len(frame.serials))
            self._ends[frame.channel].handle(frame)

    async def _attach(self, frame: frames.Offer | frames.Request) -> None:
        role = type(frame), frame.link
        for peer in self._server.inbound[self._site].values():
            peer.drop(role)
            if peer is not self:
                peer.links.pop(role, None)
        if frame.channel in self._ends or [frame.queue, frame.stream, frame.exchange].count(None) != 2:
            self.end("a link needs a new channel, and either a queue or an exchange or a stream")
        elif len(self._channels) >= MAX_LINKS:
            self._connection.send(frames.Detach(frame.channel, f"one connection carries at most {MAX_LINKS} links"))
        else:
            await self._serve_link(frame)

    async def _serve_link(self, frame: frames.Offer | frames.Request) -> None:
        broker, role = self._server.broker, (type(frame), frame.link)
        link = self.links.setdefault(role, ServedLink(broker.clock, frame.link, isinstance(frame, frames.Offer)))
        link.queue = frame.queue if frame.federating is None else None
        shared = broker, self._session, self._connection, frame.channel, self._site, link
        self._channels[role] = frame.channel
        if isinstance(frame, frames.Offer):
            receipts = self._server.receipts.of(self._site, frame.link)
            destination = self._ends[frame.channel] = ServedDestination(*shared, receipts, frame)
            await destination.start(frame)
        else:
            self._leave_former_source(frame)
            self._ends[frame.channel] = ServedSource(*shared, frame, partial(self._source_opened, frame))

    def _retire_links_but(self, links: set[str]) -> None:
        self.links = {role: link for role, link in self.links.items() if link.name in links}
        self._server.retire_links(self._other, self._session, links)

    def _source_opened(self, request: frames.Request) -> None:
        self._record_source(request)
        for link in request.absorbs:
            self._session.absorb_buffer(buffer_name(self._site, link), buffer_name(self._site, request.link))

    def _record_source(self, request: frames.Request) -> None:
        """So that what waits for the site is known while it is away. A federated queue's work waits for nobody."""
        if request.queue is not None and request.federating is None:
            self._other.pulled[request.link] = self._session.vhost_name, request.queue
        else:
            self._other.pulled.pop(request.link, None)
        self._server.known_peers.save(self._other)

    def _leave_former_source(self, request: frames.Request) -> None:
        buffer, own = buffer_name(self._site, request.link), claimant_name(self._site, request.link)
        if request.exchange is None:
            self._session.unbind_buffer(buffer)
        self._session.release_claims(
            lambda queue, claimant: claimant == own and queue not in (request.queue, request.stream, buffer)
        )
