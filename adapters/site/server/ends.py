"""The ends that this site runs for links in the route file of a site that has dialled in."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, LinkError, Nack, NackReason, Pushback, SourceReport, Stamp, as_link_error
from adapters.link.control import Control, Greeting
from adapters.link.local.factory import destination_here, source_here
from adapters.link.rate_meter import RateMeter
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.link.stamp import Stamper
from adapters.site import frames
from adapters.site.batches import most_in_batch
from adapters.site.channel import Channel
from adapters.site.codec import FrameError, differences, encode
from adapters.site.linked_site import LinkedSite
from adapters.site.parts import NoRoom
from adapters.site.receipts import MOST_POSITIONS, MOST_RECEIPTS_OF_SITE
from adapters.site.receiver import Receiver
from adapters.site.reports import keep_reporting
from adapters.site.sender import Sender
from broker.api import LinkSession
from broker.model.clock import Clock
from broker.model.errors import Refused
from broker.model.memory_cost import memory_cost
from broker.model.names import claimant_name
from broker.model.settings import KeepDelivered, Overflow, QueueSettings
from broker.model.stream_settings import Start

_REPORT_SECONDS: Final = 0.5
# A link that was refused, and is let in again, is refused anew within this time if the cause remains.
_RECOVERY_MS: Final = 10_000


@dataclass(eq=False)
class ServedLink:
    """How one direction of another site's link is doing here. It outlasts attempts, but not the connection."""

    _clock: Clock
    name: str
    is_pushed: bool
    meter: RateMeter  # of all that site's links in this direction
    queue: str | None = None  # that a shovel fills or empties
    _refusal: str = ""
    _opened_at: int | None = None  # since the last refusal

    @property
    def refusal(self) -> str:
        """Why this site does not let the link move messages, or nothing."""
        has_recovered = self._opened_at is not None and self._clock.now() - self._opened_at > _RECOVERY_MS
        return "" if has_recovered else self._refusal

    def refused(self, cause: str) -> None:
        self._refusal, self._opened_at = cause, None

    def opened(self) -> None:
        self._opened_at = self._clock.now()

    def moved(self, count: int) -> None:
        self._refusal = ""
        self.meter.add(self._clock.now(), count)


@dataclass(eq=False)
class SiteLoad:
    """The bytes that one site's links hold in memory here, over all its connections."""

    held: int = 0  # of the frames that opened them
    waiting: int = 0  # for its user's rate


class _ServedEnd:
    """A local end that listens to, and speaks on, one channel of the other site's connection."""

    def __init__(self, peer: LinkedSite, session: LinkSession, channel: Channel, link: ServedLink) -> None:
        self._peer = peer
        self._broker = peer.broker
        self._site = peer.card.site
        self._session = session
        self._channel = channel
        self._link = link
        self._is_open = False

    def send_control(self, control: Control) -> None:
        self._channel.send(frames.Aside(control))

    def progressed(self) -> None:
        """The other site watches its link's progress."""


class ServedDestination(_ServedEnd):
    """Takes what the other site pushes. Receipts share a commit with the messages, and every answer follows it."""

    def __init__(
        self,
        peer: LinkedSite,
        session: LinkSession,
        channel: Channel,
        link: ServedLink,
        offer: frames.Offer,
        load: SiteLoad,
    ) -> None:
        super().__init__(peer, session, channel, link)
        spec = DestinationSpec(
            offer.link,
            offer.queue,
            offer.exchange,
            offer.waits_for_route,
            stream=offer.stream,
            federating=offer.federating,
        )
        self._offer = offer
        self._load = load
        self._site_receipts = peer.known_peers.receipts.by_site[self._site]
        self._destination = destination_here(peer.broker, session, spec, self._site)
        self._receiver: Receiver | None = None
        self._stamper: Stamper | None = None
        self._most_in_batch = 0
        self._waiting: deque[Delivery] = deque()
        self._waiting_bytes = 0

    async def start(self) -> None:
        offer, peer = self._offer, self._peer
        try:
            if offer.federating is None or not offer.federating.only_replies or offer.queue is not None:
                self._session.check_writable(offer.queue or offer.stream, offer.exchange)
            await self._destination.open(self, offer.store, [])
            self._is_open = True
            if not self._site_receipts.make_room_for_link(offer.link, offer.store, peer.named_links):
                raise LinkError(f"a site may push over at most {MOST_POSITIONS} links")
            self._destination.receive_control(Greeting(self._site))
        except (LinkError, Refused) as error:
            self.failed(LinkError(str(error)))
        if self._is_open:
            self._link.opened()
            receipts, max_body = peer.known_peers.receipts.of(self._site, offer.link), peer.broker.limits.message_size
            self._receiver = Receiver(peer, self._channel, receipts, offer.store, max_body)
            self._broker.after_commit(partial(self._channel.send, frames.Accepted(self._receiver.position())))

    def handle(self, frame: frames.OnChannel) -> None:
        if not self._is_open or self._receiver is None:
            return
        if isinstance(frame, frames.Begin):
            self._begin(frame.stamp)
        elif isinstance(frame, frames.Aside):
            if not isinstance(frame.note, Greeting):
                self._destination.receive_control(frame.note)
        elif isinstance(frame, frames.Batch) and not self._site_receipts.make_room_for_batch(self._peer.named_links):
            self.failed(LinkError(f"the links of one site have more than {MOST_RECEIPTS_OF_SITE} messages unsettled"))
        else:
            try:
                deliveries = self._receiver.handle(frame)
            except NoRoom as error:
                self.failed(error)
            else:
                if deliveries:
                    self._take(self._stamped(deliveries))

    def close(self) -> None:
        self._is_open = False
        self._waiting.clear()  # unanswered, so the other site sends them again
        self._count_waiting(-self._waiting_bytes)
        self._destination.close()
        if self._receiver is not None:
            self._receiver.close()

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        assert self._receiver is not None
        self._link.moved(len(taken) + len(nacks))
        # The destination's own dedup may have parked a duplicate as a conflict, which must not happen twice.
        counted = taken + [nack.serial for nack in nacks if nack.reason is NackReason.DUPLICATE]
        self._receiver.finished(counted, nacks)

    def pushed_back(self, pushback: Pushback) -> None:
        """A local destination takes nothing after a refusal."""

    def warned(self, text: str) -> None:
        """A local destination has no warnings."""

    def failed(self, error: LinkError) -> None:
        self._link.refused(str(error))
        self.close()
        self._broker.after_commit(partial(self._detach, str(error)))

    def _begin(self, stamp: Stamp) -> None:
        if len(encode(stamp)) > frames.STAMP_BYTES:
            self.failed(LinkError(f"the link's `headers` and names are larger than {frames.STAMP_BYTES} bytes"))
        elif not stamp.place.site:  # only a message with an origin is charged for a large envelope
            raise FrameError("a link's stamp names no site")
        else:
            self._stamper, self._most_in_batch = Stamper(stamp), most_in_batch(stamp)

    def _detach(self, reason: str) -> None:
        if self._receiver is not None:
            self._receiver.answer()
        self._channel.close(reason)

    def _stamped(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Those that have expired on the way are answered here."""
        if self._stamper is None or len(deliveries) > self._most_in_batch:
            raise FrameError("a batch came before its link's stamp, or is too long for it")
        expired = self._stamper.apply_all(deliveries)
        if not expired:
            return deliveries
        self.answered([], [Nack(serial, NackReason.EXPIRED) for serial in expired])
        gone = set(expired)
        return [delivery for delivery in deliveries if delivery.serial not in gone]

    def _take(self, deliveries: list[Delivery]) -> None:
        if self._session.login.publishing is None and not self._waiting:
            self._destination.send(deliveries)
            return
        room = self._peer.known_peers.room
        self._waiting += deliveries
        self._count_waiting(sum([memory_cost(delivery.message) for delivery in deliveries]))
        self._take_waiting()
        # All sites share the room, and those that take more than an even part of it give way.
        is_full = room.for_rate.total > room.most_for_rate + self._session.max_message_size
        if is_full and self._waiting and self._load.waiting * len(room.for_rate.by_holder) > room.most_for_rate:
            self.failed(LinkError("too much waits for the user's rate; give the link a smaller window"))

    def _count_waiting(self, more: int) -> None:
        self._waiting_bytes += more
        self._load.waiting += more
        self._peer.known_peers.room.for_rate.set(self._load, self._load.waiting)

    def _take_waiting(self) -> None:
        bucket, waiting = self._session.login.publishing, self._waiting
        while waiting and (room := len(waiting) if bucket is None else bucket.room()):
            deliveries = [waiting.popleft() for _ in range(min(room, len(waiting)))]
            self._count_waiting(-sum([memory_cost(delivery.message) for delivery in deliveries]))
            self._destination.send(deliveries)
        if waiting and bucket is not None:
            bucket.when_ready(self._take_waiting)


class ServedSource(_ServedEnd):
    """Sends what the other site pulls. It is its sender's `Feeder`. `opened` is called once the source has."""

    _sender: Sender | None = None

    def __init__(
        self,
        peer: LinkedSite,
        session: LinkSession,
        channel: Channel,
        link: ServedLink,
        request: frames.Request,
        opened: Callable[[], None],
    ) -> None:
        super().__init__(peer, session, channel, link)
        spec = SourceSpec(
            request.link,
            request.queue,
            request.exchange,
            tuple(request.keys),
            _bounded(request.buffer),
            stream=request.stream,
            start=Start.from_ms(request.start_at, request.start),
            federating=request.federating,
        )
        self._request = request
        self._opened = opened
        self._source = source_here(peer.broker, session, spec, self._site)
        self._allowed, self._window = request.allowed, 0
        self._serving = asyncio.create_task(self._serve())

    def handle(self, frame: frames.OnChannel) -> None:
        if not self._is_open or (sender := self._sender) is None:
            return
        if isinstance(frame, frames.Answer):
            sender.handle(frame)
        elif isinstance(frame, frames.Allow):
            self._allowed = frame.window
            sender.set_paused(not frame.window)
            self.set_window(self._window)
            if not frame.window:  # the other site may hold them for long, and no budget here counts them
                sender.batcher.unstored.clear()
        elif isinstance(frame, frames.Aside) and not isinstance(frame.note, Greeting):
            self._source.receive_control(frame.note)

    def queue_report(self) -> SourceReport | None:
        return self._source.report() if self._is_open and self._request.exchange is None else None

    def close(self) -> None:
        self._is_open = False
        self._serving.cancel()
        self._source.close()
        if self._sender is not None:
            self._sender.close()

    def failed(self, error: LinkError) -> None:
        self._link.refused(str(error))
        self.close()
        self._channel.close(str(error))

    # From the source

    def arrived(self, deliveries: list[Delivery]) -> None:
        assert self._sender is not None
        self._sender.send(deliveries)

    def lost(self, serials: list[int]) -> None:
        if self._sender is not None:
            self._sender.forget(serials)
            self._channel.send(frames.Lost(differences(serials)))

    # From the sender

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        """A site that pulls refuses nothing. What it cannot take, it parks itself."""
        if nacks:
            self.failed(LinkError(f"a message cannot be sent: {nacks[0].text}"))
        else:
            self._link.meter.add(self._broker.clock.now(), len(taken))
            self._source.settle(taken)

    def set_window(self, window: int) -> None:
        self._window = window
        self._source.set_credit(min(window, self._allowed))

    def oldest_ms(self) -> int:
        return self._source.report().oldest_ms

    def refill_wait(self, size: int) -> float:
        """The other site keeps to the link's rate."""
        return 0.0

    def refill_refused(self, delivery: Delivery, nack: Nack) -> None:
        self.answered([], [nack])

    def receiver_lost(self, lost: int, newer: int) -> None:
        """The link's dedup is at the other site, and has gone back with it."""

    async def _serve(self) -> None:
        request, peer = self._request, self._peer
        try:
            if request.store not in ("", peer.broker.store_id):
                raise LinkError("its store has been replaced")
            unsettled = (await self._source.open(self)).unsettled
            log, is_federated = (
                self._session.delivered(claimant_name(self._site, request.link)),
                request.federating is not None,
            )
            sending = replace(request.sending, keep_delivered=self._bounded_keep(request.sending.keep_delivered))
            sender = Sender(peer, self._channel, self, log, peer.broker.site, sending, request.position, is_federated)
            self._sender, self._is_open = sender, True
            self._opened()
            self._source.receive_control(Greeting(self._site))
            sender.set_paused(not self._allowed)
            sender.start(self, None, self._source, unsettled)
            again = [serial for serial in unsettled if not sender.received.has(serial)]
            self._channel.send(frames.Granted(differences(again)))
            await self._keep_reporting(sender)
        except FrameError as error:
            self.failed(LinkError(str(error)))
        except Exception as error:
            self.failed(as_link_error(error, f"{self._site}/{self._link.name}"))

    def _bounded_keep(self, asked: KeepDelivered | None) -> KeepDelivered | None:
        """The other site chooses, but the disk is this one's."""
        most = self._broker.limits.buffer
        return asked if asked is None or most is None else replace(asked, max_bytes=min(asked.max_bytes, most))

    async def _keep_reporting(self, sender: Sender) -> None:
        def look() -> tuple[SourceReport, int, object]:
            report = self._source.report()
            self._link.refused(report.trouble)  # with no trouble, that clears it
            return report, sender.keeping_up_with() if self._allowed else 0, (report.trouble, report.notice)

        def send(report: SourceReport) -> None:
            self._channel.send(frames.Status(report))

        heartbeat, linger_ms = self._peer.connection.heartbeat_seconds, self._request.sending.linger_ms
        await keep_reporting(self._broker.turnstile, look, send, _REPORT_SECONDS, heartbeat, linger_ms, self._rest)

    async def _rest(self, report: SourceReport) -> None:
        if not (report.trouble or report.notice):
            # Only by looking does a federation's source find that it has missed a retained value.
            is_federated = self._request.federating is not None and self._request.exchange is not None
            await self._source.rest(self._peer.connection.heartbeat_seconds if is_federated else None)


def _bounded(asked: QueueSettings) -> QueueSettings:
    """Only what a route file's `buffer` can say. The core applies this site's own limit."""
    return QueueSettings(
        keep_all=True,
        ttl_ms=asked.ttl_ms if asked.ttl_ms is None else min(max(asked.ttl_ms, 0), 1 << 48),
        max_length=asked.max_length if asked.max_length is None else max(asked.max_length, 0),
        max_bytes=asked.max_bytes if asked.max_bytes is None else max(asked.max_bytes, 0),
        overflow=Overflow.DROP_OLDEST if asked.overflow is Overflow.DROP_OLDEST else Overflow.REJECT,
    )
