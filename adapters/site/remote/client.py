"""This site's connection to another, and the ends of the links that share it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from itertools import count
from typing import Final, TypeVar

from msgspec.structs import replace

from adapters.link.contract import (
    Delivery,
    DestinationInfo,
    DestinationListener,
    EndLocation,
    LinkError,
    Nack,
    NackReason,
    SourceInfo,
    SourceListener,
    SourceReport,
)
from adapters.link.control import Control, Greeting
from adapters.link.local.stream import stream_place
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.site import codec, frames
from adapters.site.connection import BinarySocket, SiteConnection
from adapters.site.peers import KnownPeers
from adapters.site.trace import TracePeer
from adapters.transport.client import Failover, peer_text
from broker.api import Broker

log = logging.getLogger("crossdock.links")

_REPORT_SECONDS: Final = 1.0

Dial = Callable[[Remote, RemoteUrl], Awaitable[BinarySocket]]
_Reply = TypeVar("_Reply", frames.Accepted, frames.Granted)


class OutboundPeer:
    """A site that this one has dialled, for as long as the connection lasts."""

    def __init__(self, connection: SiteConnection, welcome: frames.Welcome, known_peers: KnownPeers) -> None:
        self.connection = connection
        self.info = welcome.card
        self._version = welcome.version
        self._known_peers = known_peers
        self._other = known_peers.meet(welcome.card)
        known_peers.record_warning(self._other, peer_text(welcome.warning))
        self._channels: dict[int, _SiteEnd] = {}
        self._numbers = count(1)
        self._chunks_through = 0

    @property
    def warning(self) -> str:
        return self._other.warning or self._other.own_warning

    def attach(self, channel: "_SiteEnd") -> int:
        if not self.connection.is_open:
            raise LinkError(f"site {self.info.site}: the connection was closed")
        number = next(self._numbers)
        self._channels[number] = channel
        return number

    def detach(self, number: int) -> None:
        if self._channels.pop(number, None) is not None:
            self.connection.send(frames.Detach(number))

    async def run(self, remote: Remote, backlog: Callable[[], frames.Standing]) -> None:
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

    async def _keep_reporting(self, backlog: Callable[[], frames.Standing]) -> None:
        reported = None
        while True:
            now = backlog()
            if (now.backlog, now.parked) != reported:
                reported = now.backlog, now.parked
                self.connection.send(now)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _handle(self, frame: frames.Frame) -> None:
        if isinstance(frame, frames.Beat):
            if frame.chunks != self._chunks_through:
                self._chunks_through = frame.chunks
                for channel in self._channels.values():
                    channel.progressed()
        elif isinstance(frame, frames.Ask | frames.Tell):
            self._trace_peer.handle(frame)
        elif isinstance(frame, frames.Notices):
            self._notices.handle(frame)
        elif not isinstance(frame, frames.OnChannel):
            self.connection.end("a greeting came after the start", says_why=True)
        elif frame.channel not in self._channels:
            return
        elif isinstance(frame, frames.Detach):
            self._channels.pop(frame.channel).ended(LinkError(f"site {self.info.site}: {peer_text(frame.reason)}"))
        else:
            if isinstance(frame, frames.Batch | frames.Answer | frames.Forget):
                self._known_peers.saw(self._other, frame.commit)
            self._channels[frame.channel].handle(frame)


@dataclass(eq=False, repr=False)
class SiteConnector:
    """Makes the ends of the links to one `crossdock` remote, and dials it whenever one of them needs that."""

    broker: Broker
    remote: Remote
    _known_peers: KnownPeers
    _links: Collection[str]  # the names of all links in this site's route file
    _dial: Dial
    _backlog: Callable[[], frames.Standing]

    def __post_init__(self) -> None:
        self._failover = Failover(self.remote)
        self._peer: OutboundPeer | None = None
        self._dialling: asyncio.Task[OutboundPeer | LinkError] | None = None
        self._running: set[asyncio.Task[None]] = set()

    def source(self, spec: SourceSpec) -> "SiteSource":
        return SiteSource(self, spec)

    def destination(self, spec: DestinationSpec) -> "SiteDestination":
        return SiteDestination(self, spec)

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
            await connection.send_now(frames.Hello(frames.VERSION, info, *login, remote.name, list(links), *timing))
            welcome = await connection.receive()
            if not isinstance(welcome, frames.Welcome) or welcome.version > frames.VERSION:
                raise LinkError("it speaks no version of the site protocol that this site knows")
            if welcome.version < frames.OLDEST_VERSION:
                raise frames.too_old(welcome.card.site, welcome.version)
        except BaseException:
            await connection.close()
            raise
        if links is not self._links:
            connection.send(replace(self._backlog(), links=list(self._links)))
        return OutboundPeer(connection, welcome, self._known_peers)


class _SiteEnd:
    """A link's end at the other site, reached over one channel of the connection."""

    _peer: OutboundPeer
    _listener: SourceListener | DestinationListener

    def __init__(self, connector: SiteConnector, spec: SourceSpec | DestinationSpec) -> None:
        self._broker = connector.broker
        self._connector = connector
        self._spec = spec
        self._channel = 0
        self._reply: asyncio.Future[frames.OnChannel | LinkError] = asyncio.get_running_loop().create_future()

    def handle(self, frame: frames.OnChannel) -> None:
        if isinstance(frame, frames.Aside):
            self._listener.send_control(frame.note)
        elif not self._reply.done():
            self._reply.set_result(frame)

    def progressed(self) -> None:
        """Only a destination waits for bytes to get through."""

    def ended(self, error: LinkError) -> None:
        self._channel = 0
        if self._reply.done():
            self._listener.failed(error)
        else:
            self._reply.set_result(error)

    def receive_control(self, control: Control) -> None:
        if not isinstance(control, Greeting):  # the other site knows us from the login
            self._send(frames.Aside(self._channel, control))

    def close(self) -> None:
        if self._channel:
            self._peer.detach(self._channel)
            self._channel = 0

    async def _attach(self, request: frames.Offer | frames.Request, expected: type[_Reply]) -> _Reply:
        """The request gets its channel here."""
        self._peer = await self._connector.peer()
        self._channel = request.channel = self._peer.attach(self)
        self._send(request)
        site, timeout = self._peer.info.site, self._connector.remote.timeout
        await asyncio.wait([self._reply], timeout=timeout)
        if not self._reply.done():
            raise LinkError(f"site {site}: no answer within {timeout:g} s")
        reply = self._reply.result()
        if isinstance(reply, expected):
            return reply
        raise reply if isinstance(reply, LinkError) else LinkError(f"site {site} answered out of turn")

    def _place(self) -> EndLocation:
        site, vhost, stream = self._peer.info.site, self._connector.remote.urls[0].vhost, self._spec.stream
        return EndLocation(site, vhost, self._spec.exchange) if stream is None else stream_place(site, vhost, stream)

    def _send(self, frame: frames.Frame) -> None:
        if self._channel:
            self._peer.connection.send(frame)


class SiteSource(_SiteEnd):
    """Pulls from another site."""

    _listener: SourceListener
    _spec: SourceSpec
    _report = SourceReport()
    _reported_at = 0

    async def open(self, listener: SourceListener) -> SourceInfo:
        self._listener, spec = listener, self._spec
        request = frames.Request(
            0,
            spec.lasting_name,
            spec.queue,
            spec.exchange,
            list(spec.keys),
            spec.buffer,
            spec.federating,
            spec.stream,
            spec.start.at,
            spec.start.value_ms,
            spec.absorbs,
        )
        granted = await self._attach(request, frames.Granted)
        return SourceInfo(self._place(), self._peer.info.store, granted.unsettled, self._peer.warning)

    def set_credit(self, window: int) -> None:
        self._send(frames.Allow(self._channel, window))

    def settle(self, serials: list[int]) -> None:
        self._send(frames.Settle(self._channel, serials, self._broker.durable_commits))

    def report(self) -> SourceReport:
        report = self._report
        oldest_ms = report.oldest_ms + self._broker.clock.now() - self._reported_at if report.backlog else 0
        return replace(report, oldest_ms=oldest_ms, is_silent=self._peer.connection.is_silent)

    def handle(self, frame: frames.OnChannel) -> None:
        if isinstance(frame, frames.Batch):
            self._listener.arrived(frame.deliveries)
        elif isinstance(frame, frames.Forget):
            self._listener.forgotten(frame.serials)
        elif isinstance(frame, frames.Status):
            self._report = replace(
                frame.report, trouble=peer_text(frame.report.trouble), notice=peer_text(frame.report.notice)
            )
            self._reported_at = self._broker.clock.now()
        else:
            super().handle(frame)


class SiteDestination(_SiteEnd):
    """Pushes to another site."""

    _listener: DestinationListener
    _spec: DestinationSpec

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._listener, spec = listener, self._spec
        offer = frames.Offer(
            0,
            spec.lasting_name,
            spec.queue,
            spec.exchange,
            spec.waits_for_route,
            store,
            unsettled,
            spec.federating,
            spec.stream,
        )
        accepted = await self._attach(offer, frames.Accepted)
        peer = self._peer
        return DestinationInfo(self._place(), peer.info.message_size, True, accepted.taken, peer.warning)

    def send(self, deliveries: list[Delivery]) -> None:
        for batch in codec.batches(deliveries):
            self._send_batch(batch)

    def forget(self, serials: list[int]) -> None:
        self._send(frames.Forget(self._channel, serials, self._broker.durable_commits))

    def handle(self, frame: frames.OnChannel) -> None:
        if isinstance(frame, frames.Answer):
            nacks = [replace(nack, text=peer_text(nack.text)) for nack in frame.nacks]
            self._listener.answered(frame.taken, nacks)
        else:
            super().handle(frame)

    def progressed(self) -> None:
        self._listener.progressed()

    def _send_batch(self, batch: list[Delivery]) -> None:
        if not self._channel:
            return
        encoded = codec.encode(frames.Batch(self._channel, batch, self._broker.durable_commits))
        if len(encoded) <= self._peer.info.message_size + codec.FRAME_SLACK:
            self._peer.connection.send_encoded(encoded)
        elif len(batch) > 1:
            self._send_batch(batch[: len(batch) // 2])
            self._send_batch(batch[len(batch) // 2 :])
        else:
            reason = f"too large: {len(encoded)} bytes with its headers, for site {self._peer.info.site}"
            self._listener.answered([], [Nack(batch[0].serial, NackReason.REFUSED, reason)])
