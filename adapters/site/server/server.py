"""Admits the sites that dial in, one session for each of their links."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import LinkError, SourceReport
from adapters.link.rate_meter import RateMeter
from adapters.link.waiting import is_set_within
from adapters.site import frames
from adapters.site.channel import Channel
from adapters.site.codec import FrameError, encode
from adapters.site.connection import FIRST_LINK_CHANNEL, MAX_LINKS, BinarySocket, SiteConnection
from adapters.site.linked_site import ANY_SIZE, LinkedSite, count_receipts
from adapters.site.peers import KnownPeer, KnownPeers
from adapters.site.server.copies import Copies, StoreCopied
from adapters.site.server.ends import ServedDestination, ServedLink, ServedSource, SiteLoad
from adapters.site.trace import TracePeer
from adapters.transport.log_limit import LimitedLog
from broker.api import Broker, LinkSession, Peer
from broker.model.clock import Clock
from broker.model.errors import Refused
from broker.model.identity import Credentials
from broker.model.names import buffer_name, claimant_name

log = logging.getLogger("crossdock.links")

HELLO_SECONDS: Final = 10.0
_SHORTEST_PROBE: Final = 1.0  # it waits for a commit
_SHORTEST_HEARTBEAT: Final = 0.05
_MOST_REFUSED: Final = 256
_KEPT_MS: Final = 15 * 60_000  # far longer than a link waits between tries by default
# A link holds the frame that opened it and its stamp. These bound what all of one site's take in memory.
_MOST_HELD_BYTES: Final = 256 << 20
_HELD_PER_BYTE: Final = 16
_HELD_PER_RECEIPT: Final = 128

Role = tuple[type, str]  # a link's direction, as the frame that opens it, and its name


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

    def __init__(self, broker: Broker, known_peers: KnownPeers) -> None:
        self.broker = broker
        self.known_peers = known_peers
        self.inbound: dict[str, dict[str, InboundPeer]] = {}  # by site, and by its name for us
        self.meters_to: dict[str, RateMeter] = defaultdict(RateMeter)  # by site, as is the next
        self.meters_from: dict[str, RateMeter] = defaultdict(RateMeter)
        self.loads: dict[str, SiteLoad] = defaultdict(SiteLoad)  # by site
        self._is_closed = False
        self._copies = Copies(known_peers)
        self.refusals = RefusedSites(broker.clock)
        self._refusal_log = LimitedLog(log, "links were refused", 100, 200)

    async def serve(
        self, socket: BinarySocket, address: str, certificate: str | None = None, is_tls: bool = False
    ) -> None:
        connection, hello = SiteConnection(socket, self.known_peers.room, is_dialler=False), None
        try:
            hello = await _hello(connection)
            peer = await self._admit(connection, hello, address, certificate, is_tls)
        except (LinkError, Refused) as error:
            self._refusal_log.warn(address, f"refused a link from {address}: {error}")
            if hello is not None and not isinstance(error, StoreCopied):  # that has a problem of its own
                self.refusals.add(hello.card.site, address, str(error))
            connection.end(str(error), True, frames.COPIED if isinstance(error, StoreCopied) else "")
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
        session.retire_delivered(lambda owner: owner.startswith(claimants) and owner.removeprefix(claimants) not in but)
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
        if hello.version != frames.VERSION:
            raise frames.other_version(hello.card.site, hello.version, self.broker.site)
        info = hello.card
        who = await self.broker.identify(Credentials(hello.user, hello.password.encode(), address, certificate))
        if not any(fnmatchcase(info.site, allowed) for allowed in who.sites):
            raise LinkError(f"user {who.user!r} may not link in as site {info.site}; see `sites` under `users`")
        if info.site == self.broker.site:
            raise LinkError(f"both sites are named {info.site}; each needs a name of its own")
        await self._check_rivals(hello, address)
        if self._is_closed:
            raise LinkError("the site is shutting down")
        session = self.broker.connect_link(who, hello.vhost, info.site)
        session.login.introduce(Peer("link", address, is_tls, info.site, True))
        if (former := self.inbound.get(info.site, {}).get(hello.remote)) is not None:
            former.end("a newer connection from the same site replaced this one")
        self._copies.admit(self.known_peers.by_site.setdefault(info.site, KnownPeer(info.site)), info)
        return InboundPeer(self, connection, hello, session)

    async def _check_rivals(self, hello: frames.Hello, address: str) -> None:
        """Raises LinkError unless this is the only live run that claims its name."""
        info, other = hello.card, self.known_peers.by_site.get(hello.card.site)
        if other is None:
            return
        if self._copies.is_barred(other, info, hello.timeout_ms, self.broker.clock.now()):
            raise self._copies.refuse(other, info, address)
        while rivals := [peer for peer in self.inbound.get(info.site, {}).values() if peer.card.run != info.run]:
            await asyncio.gather(*(peer.probe() for peer in rivals))
            alive = [peer for peer in rivals if peer.connection.is_open]
            if any(peer.card.store != info.store for peer in alive):
                raise LinkError(f"another site named {info.site} is connected, with another store")
            if alive:
                raise self._copies.refuse(other, info, address)
            for peer in rivals:
                peer.end("a newer connection from the same site replaced this one")
            if any(info.own_run in peer.card.earlier_runs for peer in rivals):  # a node that was deposed
                raise LinkError(f"a later run of site {info.site} has taken over from this one")


async def _hello(connection: SiteConnection) -> frames.Hello:
    try:
        async with asyncio.timeout(HELLO_SECONDS):
            hello = await connection.greeting()
    except TimeoutError:
        raise LinkError(f"no hello came within {HELLO_SECONDS:g} s") from None
    if not isinstance(hello, frames.Hello):
        raise LinkError("the first frame must be a hello")
    return hello


class InboundPeer(LinkedSite):
    """A site that has dialled in, for as long as its connection lasts."""

    def __init__(
        self, server: SiteServer, connection: SiteConnection, hello: frames.Hello, session: LinkSession
    ) -> None:
        super().__init__(server.broker, server.known_peers, connection, hello.card, ANY_SIZE)
        self.hello = hello
        self.links: dict[Role, ServedLink] = {}
        self._server = server
        self._session = session
        self._site = hello.card.site
        self._heartbeat = max(hello.heartbeat_ms / 1000, _SHORTEST_HEARTBEAT)
        self._ends: dict[Channel, ServedDestination | ServedSource] = {}
        self.channels: dict[Role, Channel] = {}
        self._held: dict[Channel, int] = {}  # bytes, for each that has an end
        self._load = server.loads[self._site]
        self._probe: asyncio.Event | None = None  # set by its answer, or by the end of the connection
        self.other.has_dialled_in, self.other.vhost = True, hello.vhost
        self._trace_peer = TracePeer(server.known_peers.trace_queries, connection.traces, self._site, session)
        server.inbound.setdefault(self._site, {})[hello.remote] = self
        session.login.on_expiry = lambda: self.end(session.login.ending)
        self._retire_links_but(set(hello.links))

    async def run(self, address: str) -> None:
        connection, info = self.connection, self.known_peers.own_info
        log.info("site %s linked in from %s", self._site, address)
        self._notices = self.known_peers.open_channel(self.other, connection)
        connection.watchers[self._note_seen] = None
        piece = connection.window.largest_piece = self.known_peers.room.largest_piece(len(self._server.inbound))
        try:
            await connection.greet(frames.Welcome(frames.VERSION, info, self.other.warning, piece))
            reason = await connection.run(
                self._handle, info.message_size, self._heartbeat, self.hello.timeout_ms / 1000
            )
            log.info("site %s left: %s", self._site, reason)
        except LinkError as error:
            log.info("site %s left: %s", self._site, error)
        finally:
            self.known_peers.channels.discard(self._notices)
            self.end("the connection was closed")

    def end(self, reason: str) -> None:
        """At once: frames that are still on their way must not be acted on after a newer session has begun."""
        self.connection.end(reason, says_why=True)
        if self._session.is_closed:
            return
        self._leave()
        while self._ends:
            self._ends.popitem()[1].close()
        while self._held:
            self._load.held -= self._held.popitem()[1]
        self._session.close()
        peers = self._server.inbound[self._site]
        del peers[self.hello.remote]
        if not peers:
            del self._server.inbound[self._site]
            self.other.left_ms = self.broker.clock.now() if self.connection.farewell_code == frames.STOPS else 0
        self._note_seen()
        self.known_peers.save(self.other)
        if self._probe is not None:
            self._probe.set()

    async def probe(self) -> None:
        """Ends the connection unless the site shows in time that it is alive."""
        if self._probe is None:
            self._probe = asyncio.Event()
            self.connection.send(frames.Probe())
        patience = min(max(2 * self._heartbeat, _SHORTEST_PROBE), self.hello.timeout_ms / 2000, HELLO_SECONDS)
        if not await is_set_within(self._probe, patience):
            self.end("a newer connection from the same site replaced this one")

    def queue_reports(self) -> list[SourceReport]:
        """Of the queues and streams that the other site pulls from."""
        sources = (end for end in self._ends.values() if isinstance(end, ServedSource))
        return [report for source in sources if (report := source.queue_report())]

    def drop(self, role: Role) -> None:
        if (channel := self.channels.pop(role, None)) is not None and channel in self._ends:
            self._close_link(channel, "a newer session of this link replaced this one")

    def _close_link(self, channel: Channel, reason: str | None) -> None:
        self._load.held -= self._held.pop(channel, 0)
        if channel in self._ends:
            self._ends.pop(channel).close()
        channel.close(reason)

    def _hold(self, channel: Channel, frame: frames.Offer | frames.Request | frames.Begin) -> bool:
        """False if the link is refused, since there is no room for the frame."""
        size = 0
        if isinstance(frame, frames.Request):
            size = _HELD_PER_RECEIPT * (count_receipts(frame.position) + len(frame.position.uncovered))
            frame = replace(frame, position=replace(frame.position, receipts=[]))
        size += _HELD_PER_BYTE * len(encode(frame))
        self._held[channel] = self._held.get(channel, 0) + size
        self._load.held += size
        if self._load.held > _MOST_HELD_BYTES:
            self._close_link(channel, "the links of one site have too many keys, headers and receipts")
        return channel.is_open

    def _note_seen(self) -> None:
        silence_ms = int((asyncio.get_running_loop().time() - self.connection.heard_at) * 1000)
        self.other.last_seen_ms = max(self.other.last_seen_ms, self.broker.clock.wall() - silence_ms)

    async def _handle(self, channel: Channel, frame: frames.Frame) -> None:
        if isinstance(frame, frames.Batch) and frame.has_parts:
            await self._wait_for_body(channel)
            if not self.connection.is_open:
                return
        if isinstance(frame, frames.Standing):
            self.known_peers.record_backlog(self.other, self.hello.remote, frame)
            if frame.links is not None:
                self._retire_links_but(set(frame.links))
        elif isinstance(frame, frames.Alive):
            probe, self._probe = self._probe, None
            if probe is not None:
                probe.set()
        elif not isinstance(frame, frames.OnChannel):
            if not self._handle_shared(frame):
                raise FrameError("a frame came that only the site that was dialled may send")
        elif channel.number < FIRST_LINK_CHANNEL:
            raise FrameError("a link's frame came outside a link's channel")
        elif isinstance(frame, frames.Offer | frames.Request):
            await self._attach(channel, frame)
        elif isinstance(frame, frames.Detach):
            self._close_link(channel, None)
        elif channel in self._ends and (not isinstance(frame, frames.Begin) or self._hold(channel, frame)):
            self._ends[channel].handle(frame)

    async def _attach(self, channel: Channel, frame: frames.Offer | frames.Request) -> None:
        role = type(frame), frame.link
        if channel in self._ends or [frame.queue, frame.stream, frame.exchange].count(None) != 2:
            raise FrameError("a link needs a new channel, and either a queue or an exchange or a stream")
        if role in self.channels and self.channels[role].number > channel.number:  # it has been overtaken
            channel.close("a newer session of this link replaced this one")
            return
        peers = self._server.inbound[self._site].values()
        for peer in peers:
            peer.drop(role)
            if peer is not self:
                peer.links.pop(role, None)
        if sum([len(peer.channels) for peer in peers]) >= MAX_LINKS:
            channel.close(f"one site may have at most {MAX_LINKS} links")
        elif isinstance(frame, frames.Request) and not self._make_room_to_pull(frame.link):
            channel.close(f"a site may pull over at most {MAX_LINKS} links; delete the buffers that former ones left")
        elif self._hold(channel, frame):
            await self._serve_link(channel, frame)

    async def _serve_link(self, channel: Channel, frame: frames.Offer | frames.Request) -> None:
        role, is_pushed = (type(frame), frame.link), isinstance(frame, frames.Offer)
        meter = (self._server.meters_from if is_pushed else self._server.meters_to)[self._site]
        link = self.links.setdefault(role, ServedLink(self.broker.clock, frame.link, is_pushed, meter))
        link.queue = frame.queue if frame.federating is None else None
        self.channels[role] = channel
        if isinstance(frame, frames.Offer):
            channel.priority = frame.priority
            destination = self._ends[channel] = ServedDestination(self, self._session, channel, link, frame, self._load)
            await destination.start()
        else:
            channel.priority = frame.sending.priority
            self._leave_former_source(frame)
            opened = partial(self._source_opened, frame)
            self._ends[channel] = ServedSource(self, self._session, channel, link, frame, opened)

    def _make_room_to_pull(self, link: str) -> bool:
        """Each name has its own count and `keep_delivered`. A former link's can go, unless it has left a buffer."""
        session, site = self._session, self._site
        prefix, owners = claimant_name(site, ""), session.senders()
        may_be_full = prefix + link not in owners and len(owners) >= MAX_LINKS
        names = [each.removeprefix(prefix) for each in owners if each.startswith(prefix)] if may_be_full else []
        if len(names) >= MAX_LINKS:
            opened = {name for peer in self._server.inbound[site].values() for _, name in peer.channels}
            former = (name for name in names if name not in opened and name not in self.named_links)
            gone = next((name for name in former if not session.has_queue(buffer_name(site, name))), None)
            if gone is None:
                return False
            session.forget_sender(prefix + gone)
            self.other.pulled.pop(gone, None)
        session.delivered(prefix + link)  # now, since its source may make a buffer and then fail
        return True

    def _retire_links_but(self, links: set[str]) -> None:
        self.named_links = links
        for role in [role for role, channel in self.channels.items() if role[1] not in links and not channel.is_open]:
            self.drop(role)
        self.links = {role: link for role, link in self.links.items() if link.name in links}
        self._server.retire_links(self.other, self._session, links)

    def _source_opened(self, request: frames.Request) -> None:
        self._record_source(request)
        for link in request.absorbs:
            self._session.absorb_buffer(buffer_name(self._site, link), buffer_name(self._site, request.link))

    def _record_source(self, request: frames.Request) -> None:
        """So that what waits for the site is known while it is away. A federated queue's work waits for nobody."""
        if request.queue is not None and request.federating is None:
            self.other.pulled[request.link] = self._session.vhost_name, request.queue
        else:
            self.other.pulled.pop(request.link, None)
        self.known_peers.save(self.other)

    def _leave_former_source(self, request: frames.Request) -> None:
        buffer, own = buffer_name(self._site, request.link), claimant_name(self._site, request.link)
        if request.exchange is None:
            self._session.unbind_buffer(buffer)
        self._session.release_claims(
            lambda queue, claimant: claimant == own and queue not in (request.queue, request.stream, buffer)
        )
