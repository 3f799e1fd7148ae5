"""The ends at another site of this site's links, each reached over one channel of the connection."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from msgspec.structs import replace

from adapters.link.contract import (
    Delivery,
    DestinationInfo,
    DestinationListener,
    EndLocation,
    LinkError,
    SourceInfo,
    SourceListener,
    SourceReport,
)
from adapters.link.control import Control, Greeting
from adapters.link.local.stream import stream_place
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.site import codec, frames
from adapters.site.channel import Channel
from adapters.site.connection import MAX_LINKS
from adapters.site.linked_site import ANY_SIZE, count_receipts
from adapters.site.parts import NoRoom
from adapters.site.receiver import Receiver
from adapters.site.remote.descriptor import SiteOptions
from adapters.site.remote.peer import OutboundPeer
from adapters.site.sender import Sender
from adapters.transport.client import peer_text
from broker.api import LinkSession
from broker.model.memory_cost import memory_cost
from broker.model.names import claimant_name

_LOOK_SECONDS: Final = 0.25
_LOOKS: Final = 10  # at most, in one timeout
_MOST_UNSETTLED_BYTES: Final = 128 << 20  # beside the two largest messages. A sender keeps far less in flight.
_LARGEST_FIGURE: Final = frames.LARGEST_COUNT // MAX_LINKS

Connect = Callable[[], Awaitable[OutboundPeer]]
_Reply = TypeVar("_Reply", frames.Accepted, frames.Granted)


class _SiteEnd:
    """What both kinds of end do with their channel."""

    _peer: OutboundPeer
    _listener: SourceListener | DestinationListener

    def __init__(self, connect: Connect, remote: Remote, spec: SourceSpec | DestinationSpec) -> None:
        self._connect = connect
        self._remote = remote
        self._spec = spec
        self._channel: Channel | None = None
        self._reply: asyncio.Future[frames.OnChannel | LinkError] = asyncio.get_running_loop().create_future()
        linger_ms = round(SiteOptions.of(remote).linger * 1000)
        self._sending = frames.Sending(spec.priority, spec.window, spec.is_patient, linger_ms, spec.keep_delivered)

    def handle(self, frame: frames.OnChannel) -> None:
        if isinstance(frame, frames.Aside):
            if not isinstance(frame.note, Greeting):  # we know the other site from its welcome
                self._listener.send_control(frame.note)
        elif not self._reply.done():
            self._reply.set_result(frame)

    def ended(self, error: LinkError) -> None:
        self._channel = None
        if self._reply.done():
            self._listener.failed(error)
        else:
            self._reply.set_result(error)

    def keeping_up_with(self) -> int:
        """Only a destination sends."""
        return 0

    def receive_control(self, control: Control) -> None:
        if not isinstance(control, Greeting):  # the other site knows us from the login
            self._send(frames.Aside(control))

    def close(self) -> None:
        if self._channel is not None:
            self._peer.detach(self._channel)
            self._channel = None

    async def _ask(self, request: frames.Offer | frames.Request, expected: type[_Reply]) -> _Reply:
        """The time runs only while nothing crosses, since the request or its answer may wait behind others."""
        self._send(request)
        connection, site, timeout, waited = self._peer.connection, self._peer.card.site, self._remote.timeout, 0.0
        step = max(timeout / _LOOKS, _LOOK_SECONDS)
        connection.awaiting.add(self)
        try:
            while not self._reply.done():
                if waited >= timeout:
                    raise LinkError(f"site {site}: no answer within {timeout:g} s")
                await asyncio.wait([self._reply], timeout=step)
                waited += 0 if connection.is_busy else step
        finally:
            connection.awaiting.discard(self)
        reply = self._reply.result()
        if isinstance(reply, expected):
            return reply
        raise reply if isinstance(reply, LinkError) else LinkError(f"site {site} answered out of turn")

    def _place(self) -> EndLocation:
        site, vhost, stream = self._peer.card.site, self._remote.urls[0].vhost, self._spec.stream
        return EndLocation(site, vhost, self._spec.exchange) if stream is None else stream_place(site, vhost, stream)

    def _send(self, frame: frames.Frame) -> None:
        if self._channel is not None:
            self._channel.send(frame)


class SiteSource(_SiteEnd):
    """Pulls from another site."""

    _listener: SourceListener
    _spec: SourceSpec
    _receiver: Receiver | None = None
    _report = SourceReport()
    _reported_at = 0
    _on_report: Callable[[], None] | None = None
    _credit = 0
    _has_allowed = False
    _unsettled_bytes = _largest = 0

    async def open(self, listener: SourceListener) -> SourceInfo:
        self._listener, spec = listener, self._spec
        self._unsettled: dict[int, int] = {}  # by serial, the cost of each that has arrived
        # Until the link gives credit: what came on the last connection's, and the serials that are lost.
        self._early: list[Delivery | int] | None = []
        peer = self._peer = await self._connect()
        channel = self._channel = peer.attach(self, spec.priority)
        book, store = peer.known_peers.receipts, peer.card.store
        book.by_site[""].make_room_for_link(spec.lasting_name, store, peer.named_links)  # our own is never refused
        receipts = book.of("", spec.lasting_name)
        self._receiver = Receiver(peer, channel, receipts, store, ANY_SIZE)
        position = self._receiver.position()
        allowed = peer.former_credits.pop(spec.lasting_name, 0)
        self._has_allowed = allowed > 0
        await peer.broker.stored()
        await peer.broker.turnstile.wait()
        request = frames.Request(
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
            self._sending,
            position,
            store,
            allowed,
        )
        granted = await self._ask(request, frames.Granted)
        try:
            unsettled = codec.serials_from(granted.unsettled)
        except codec.FrameError as error:
            raise LinkError(f"site {peer.card.site}: {error}") from None
        return SourceInfo(self._place(), store, unsettled, peer.warning, self._watch)

    def _watch(self, on_report: Callable[[], None]) -> None:
        self._on_report = on_report

    def set_credit(self, window: int) -> None:
        self._credit, self._has_allowed = window, self._has_allowed or window > 0
        self._send(frames.Allow(window))
        if self._channel is not None:
            self._peer.credits[self._spec.lasting_name] = window
        if window and self._early is not None:
            asyncio.get_running_loop().call_soon(self._pass_on_early)
        self._await_backlog()

    def settle(self, serials: list[int]) -> None:
        if self._receiver is not None:
            pop = self._unsettled.pop
            self._unsettled_bytes -= sum([pop(serial, 0) for serial in serials])
            self._receiver.finished(serials)

    def report(self) -> SourceReport:
        report, connection = self._report, self._peer.connection
        oldest_ms = report.oldest_ms + self._peer.broker.clock.now() - self._reported_at if report.backlog else 0
        return replace(report, oldest_ms=oldest_ms, is_silent=connection.is_silent, is_moving=connection.is_receiving)

    def handle(self, frame: frames.OnChannel) -> None:
        if isinstance(frame, frames.Status):
            self._report = _bounded(frame.report)
            self._reported_at = self._peer.broker.clock.now()
            self._await_backlog()
            if self._on_report is not None:
                self._on_report()
        elif isinstance(frame, frames.Aside) or not self._reply.done() or self._receiver is None:
            super().handle(frame)
        elif isinstance(frame, frames.Lost):
            (self._listener.lost if self._early is None else self._keep_early)(codec.serials_from(frame.serials))
        elif deliveries := self._receive(self._receiver, frame):
            self._hold(deliveries)
            (self._listener.arrived if self._early is None else self._keep_early)(deliveries)

    def close(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
            self._peer.connection.awaiting.discard(self._receiver)
        super().close()

    def _receive(self, receiver: Receiver, frame: frames.OnChannel) -> list[Delivery]:
        try:
            return receiver.handle(frame)
        except NoRoom as error:
            self.close()
            self._listener.failed(error)
            return []

    def _keep_early(self, news: list[Delivery] | list[int]) -> None:
        assert self._early is not None
        self._early += news
        if len(self._early) > frames.MOST_LISTED:
            raise codec.FrameError(f"more than {frames.MOST_LISTED} messages are unsettled")

    def _pass_on_early(self) -> None:
        early, self._early = self._early or [], None
        if (arrived := [each for each in early if isinstance(each, Delivery)]) and self._channel is not None:
            self._listener.arrived(arrived)
        if (lost := [each for each in early if isinstance(each, int)]) and self._channel is not None:
            self._listener.lost(lost)

    def _hold(self, deliveries: list[Delivery]) -> None:
        """The link holds whatever arrives, so a sender that does not keep to its credit is stopped here."""
        if not self._has_allowed:
            raise codec.FrameError("a batch came before its link had credit")
        most = max(_MOST_UNSETTLED_BYTES, self._peer.broker.limits.memory)
        if self._unsettled_bytes > most + 2 * self._largest:
            raise codec.FrameError(f"more than {most} bytes of a link's messages are unsettled")
        costs, before, site = {}, len(self._unsettled), self._peer.card.site
        for delivery in deliveries:
            message = delivery.message
            message.origin = message.origin or site  # without one, a large envelope would cost nothing
            costs[delivery.serial] = memory_cost(message)
        self._unsettled.update(costs)
        if len(self._unsettled) != before + len(deliveries):
            raise codec.FrameError("a message came again before it was answered")
        self._unsettled_bytes += sum(costs.values())
        self._largest = max(self._largest, *costs.values())

    def _await_backlog(self) -> None:
        awaiting, is_work = self._peer.connection.awaiting, not self._spec.is_patient
        (awaiting.add if self._report.backlog and self._credit and not is_work else awaiting.discard)(self._receiver)


class SiteDestination(_SiteEnd):
    """Pushes to another site."""

    _listener: DestinationListener
    _spec: DestinationSpec
    _sender: Sender | None = None

    def __init__(self, connect: Connect, remote: Remote, spec: DestinationSpec, session: LinkSession) -> None:
        super().__init__(connect, remote, spec)
        self._session = session

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._listener, spec = listener, self._spec
        peer = self._peer = await self._connect()
        channel = self._channel = peer.attach(self, spec.priority)
        offer = frames.Offer(
            spec.lasting_name,
            spec.queue,
            spec.exchange,
            spec.waits_for_route,
            store,
            spec.federating,
            spec.stream,
            spec.priority,
        )
        position = (await self._ask(offer, frames.Accepted)).position
        log, terms = self._session.delivered(claimant_name("", spec.lasting_name)), f"{peer.broker.site} {store}"
        is_federated = spec.federating is not None
        try:
            count_receipts(position)
            sender = Sender(
                peer, channel, listener, log, terms, self._sending, position, is_federated, spec.lasting_name
            )
        except codec.FrameError as error:
            raise LinkError(f"site {peer.card.site}: {error}") from None
        self._sender = sender
        return DestinationInfo(self._place(), peer.max_body, sender, list(sender.received.receipts), peer.warning)

    def send(self, deliveries: list[Delivery]) -> None:
        if self._sender is not None:
            self._sender.send(deliveries)

    def keeping_up_with(self) -> int:
        return 0 if self._sender is None else self._sender.keeping_up_with()

    def handle(self, frame: frames.OnChannel) -> None:
        if isinstance(frame, frames.Answer) and self._sender is not None:
            self._sender.handle(frame)
        else:
            super().handle(frame)

    def close(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None
        super().close()


def _bounded(report: SourceReport) -> SourceReport:
    """Its figures are summed, and go on to a third site in a frame that takes only counts."""
    figures = report.backlog, report.oldest_ms, report.dropped
    backlog, oldest_ms, dropped = [min(max(figure, 0), _LARGEST_FIGURE) for figure in figures]
    return SourceReport(backlog, oldest_ms, dropped, peer_text(report.trouble), notice=peer_text(report.notice))
