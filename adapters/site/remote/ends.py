"""A link's ends at another site."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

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
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.site import codec
from adapters.site.frames import (
    Accepted,
    Allow,
    Answer,
    Aside,
    Batch,
    Forget,
    Frame,
    Granted,
    Offer,
    OnChannel,
    Request,
    Settle,
    Status,
)
from adapters.site.remote.client import OutboundPeer, SiteClient
from adapters.transport.client import peer_text
from broker.api import Broker

_Reply = TypeVar("_Reply", Accepted, Granted)


class SiteConnector:
    """Makes the ends of the links to one `crossdock` remote."""

    def __init__(self, broker: Broker, client: SiteClient) -> None:
        self._broker = broker
        self._client = client

    def source(self, spec: SourceSpec) -> "SiteSource":
        return SiteSource(self._broker, self._client, spec)

    def destination(self, spec: DestinationSpec) -> "SiteDestination":
        return SiteDestination(self._broker, self._client, spec)

    async def close(self) -> None:
        await self._client.close()


class _SiteEnd:
    _peer: OutboundPeer
    _spec: SourceSpec | DestinationSpec
    _fail: Callable[[LinkError], None]

    def __init__(self, broker: Broker, client: SiteClient) -> None:
        self._broker = broker
        self._client = client
        self._channel = 0
        self._reply: asyncio.Future[OnChannel | LinkError] = asyncio.get_running_loop().create_future()

    def handle(self, frame: OnChannel) -> None:
        if not self._reply.done():
            self._reply.set_result(frame)

    def progressed(self) -> None:
        """Only a destination waits for bytes to get through."""

    def ended(self, error: LinkError) -> None:
        self._channel = 0
        if self._reply.done():
            self._fail(error)
        else:
            self._reply.set_result(error)

    def receive_control(self, control: Control) -> None:
        if not isinstance(control, Greeting):  # the other site knows us from the login
            self._send(Aside(self._channel, control))

    def close(self) -> None:
        if self._channel:
            self._peer.detach(self._channel)
            self._channel = 0

    async def _attach(self, first: Callable[[int], Frame], expected: type[_Reply]) -> _Reply:
        self._peer = await self._client.peer()
        self._channel = self._peer.attach(self)
        self._send(first(self._channel))
        site, timeout = self._peer.info.site, self._client.remote.timeout
        await asyncio.wait([self._reply], timeout=timeout)
        reply = (
            self._reply.result() if self._reply.done() else LinkError(f"site {site}: no answer within {timeout:g} s")
        )
        if isinstance(reply, expected):
            return reply
        raise reply if isinstance(reply, LinkError) else LinkError(f"site {site} answered out of turn")

    def _place(self, exchange: str | None) -> EndLocation:
        site, vhost, stream = self._peer.info.site, self._client.remote.urls[0].vhost, self._spec.stream
        return EndLocation(site, vhost, exchange) if stream is None else stream_place(site, vhost, stream)

    def _send(self, frame: Frame) -> None:
        if self._channel:
            self._peer.connection.send(frame)


class SiteSource(_SiteEnd):
    """Pulls from another site."""

    _listener: SourceListener
    _spec: SourceSpec

    def __init__(self, broker: Broker, client: SiteClient, spec: SourceSpec) -> None:
        super().__init__(broker, client)
        self._spec = spec
        self._report, self._reported_at = SourceReport(), 0

    async def open(self, listener: SourceListener) -> SourceInfo:
        self._listener, self._fail, spec = listener, listener.failed, self._spec
        granted = await self._attach(
            lambda channel: Request(
                channel,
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
            ),
            Granted,
        )
        return SourceInfo(self._place(spec.exchange), self._peer.info.store, granted.unsettled, self._peer.warning)

    def set_credit(self, window: int) -> None:
        self._send(Allow(self._channel, window))

    def settle(self, serials: list[int]) -> None:
        self._send(Settle(self._channel, serials, self._broker.durable_commits))

    def report(self) -> SourceReport:
        report = self._report
        oldest_ms = report.oldest_ms + self._broker.clock.now() - self._reported_at if report.backlog else 0
        return replace(report, oldest_ms=oldest_ms, is_silent=self._peer.connection.is_silent)

    def handle(self, frame: OnChannel) -> None:
        if isinstance(frame, Batch):
            self._listener.arrived(frame.deliveries)
        elif isinstance(frame, Forget):
            self._listener.forgotten(frame.serials)
        elif isinstance(frame, Status):
            self._report = replace(
                frame.report, trouble=peer_text(frame.report.trouble), notice=peer_text(frame.report.notice)
            )
            self._reported_at = self._broker.clock.now()
        elif isinstance(frame, Aside):
            self._listener.send_control(frame.note)
        else:
            super().handle(frame)


class SiteDestination(_SiteEnd):
    """Pushes to another site."""

    _listener: DestinationListener
    _spec: DestinationSpec

    def __init__(self, broker: Broker, client: SiteClient, spec: DestinationSpec) -> None:
        super().__init__(broker, client)
        self._spec = spec

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._listener, self._fail, spec = listener, listener.failed, self._spec
        accepted = await self._attach(
            lambda channel: Offer(
                channel,
                spec.lasting_name,
                spec.queue,
                spec.exchange,
                spec.waits_for_route,
                store,
                unsettled,
                spec.federating,
                spec.stream,
            ),
            Accepted,
        )
        peer = self._peer
        return DestinationInfo(self._place(spec.exchange), peer.info.message_size, True, accepted.taken, peer.warning)

    def send(self, deliveries: list[Delivery]) -> None:
        for batch in codec.batches(deliveries):
            self._send_batch(batch)

    def forget(self, serials: list[int]) -> None:
        self._send(Forget(self._channel, serials, self._broker.durable_commits))

    def handle(self, frame: OnChannel) -> None:
        if isinstance(frame, Answer):
            nacks = [replace(nack, text=peer_text(nack.text)) for nack in frame.nacks]
            self._listener.answered(frame.taken, nacks)
        elif isinstance(frame, Aside):
            self._listener.send_control(frame.note)
        else:
            super().handle(frame)

    def progressed(self) -> None:
        self._listener.progressed()

    def _send_batch(self, batch: list[Delivery]) -> None:
        if not self._channel:
            return
        encoded = codec.encode(Batch(self._channel, batch, self._broker.durable_commits))
        if len(encoded) <= self._peer.info.message_size + codec.FRAME_SLACK:
            self._peer.connection.send_encoded(encoded)
        elif len(batch) > 1:
            self._send_batch(batch[: len(batch) // 2])
            self._send_batch(batch[len(batch) // 2 :])
        else:
            reason = f"too large: {len(encoded)} bytes with its headers, for site {self._peer.info.site}"
            self._listener.answered([], [Nack(batch[0].serial, NackReason.REFUSED, reason)])
