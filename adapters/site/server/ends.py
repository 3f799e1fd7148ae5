"""The ends that this site runs for links in the route file of a site that has dialled in."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, LinkError, Nack, NackReason, Pushback, SourceReport, as_link_error
from adapters.link.control import Control, Greeting
from adapters.link.local.factory import destination_here, source_here
from adapters.link.receipts import Receipts
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.site import codec, frames
from adapters.site.connection import SiteConnection
from broker.api import Broker, LinkSession
from broker.model.clock import Clock
from broker.model.errors import Refused
from broker.model.memory_cost import memory_cost
from broker.model.settings import Overflow, QueueSettings
from broker.model.stream_settings import Start

_REPORT_SECONDS: Final = 0.5
# Of what waits for the rate of the other site's user. A sender keeps far less in flight.
_MOST_WAITING_BYTES: Final = 128 << 20
# A link that was refused, and is let in again, is refused anew within this time if the cause remains.
_RECOVERY_MS: Final = 10_000


@dataclass(eq=False)
class ServedLink:
    """How one direction of another site's link is doing here. It outlasts attempts, but not the connection."""

    _clock: Clock
    name: str
    is_pushed: bool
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

    def works(self) -> None:
        self._refusal = ""


@dataclass(eq=False, repr=False)
class _ServedEnd:
    """A local end that listens to, and speaks on, one channel of the other site's connection."""

    _broker: Broker
    _session: LinkSession
    _connection: SiteConnection
    _channel: int
    _site: str
    _link: ServedLink

    def send_control(self, control: Control) -> None:
        self._connection.send(frames.Aside(self._channel, control))


@dataclass(eq=False, repr=False)
class ServedDestination(_ServedEnd):
    """Takes what the other site pushes. Receipts share a commit with the messages, and every answer follows it."""

    _receipts: Receipts
    offer: InitVar[frames.Offer]

    def __post_init__(self, offer: frames.Offer) -> None:
        spec = DestinationSpec(
            offer.link,
            offer.queue,
            offer.exchange,
            offer.waits_for_route,
            stream=offer.stream,
            federating=offer.federating,
        )
        self._destination = destination_here(self._broker, self._session, spec, self._site)
        self._is_open = True
        self._waiting: deque[Delivery] = deque()
        self._waiting_bytes = 0

    async def start(self, offer: frames.Offer) -> None:
        try:
            if offer.federating is None or not offer.federating.only_replies or offer.queue is not None:
                self._session.check_writable(offer.queue or offer.stream, offer.exchange)
            await self._destination.open(self, offer.store, offer.unsettled)
            self._destination.receive_control(Greeting(self._site))
        except (LinkError, Refused) as error:
            self.failed(LinkError(str(error)))
        else:
            self._link.opened()
            self._send_when_stored(
                frames.Accepted(self._channel, list(self._receipts.attach(offer.store, offer.unsettled)))
            )

    def handle(self, frame: frames.OnChannel) -> None:
        if not self._is_open:
            return
        if isinstance(frame, frames.Forget):
            self._receipts.forget(frame.serials)
        elif isinstance(frame, frames.Aside) and not isinstance(frame.note, Greeting):
            self._destination.receive_control(frame.note)
        elif len(self._receipts) > frames.MAX_RECEIPTS:
            self.failed(LinkError(f"more than {frames.MAX_RECEIPTS} messages are unsettled"))
        elif isinstance(frame, frames.Batch) and self._session.login.publishing is None:
            self._destination.send(frame.deliveries)
        elif isinstance(frame, frames.Batch):
            self._waiting += frame.deliveries
            self._waiting_bytes += sum([memory_cost(delivery.message) for delivery in frame.deliveries])
            if self._waiting_bytes > _MOST_WAITING_BYTES + 2 * self._session.max_message_size:
                self.failed(LinkError("too much waits for the user's rate; give the link a smaller window"))
            self._take_waiting()

    def close(self) -> None:
        self._is_open = False
        self._waiting.clear()  # unanswered, so the other site sends them again
        self._destination.close()

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        self._link.works()
        self._receipts.add(taken)
        # The destination's own dedup may have parked it as a conflict, which must not happen twice.
        self._receipts.add([nack.serial for nack in nacks if nack.reason is NackReason.DUPLICATE])
        broker = self._broker
        broker.after_commit(
            lambda: self._connection.send(frames.Answer(self._channel, taken, list(nacks), broker.durable_commits))
        )

    def pushed_back(self, pushback: Pushback) -> None:
        """A local destination takes nothing after a refusal."""

    def warned(self, text: str) -> None:
        """A local destination has no warnings."""

    def progressed(self) -> None:
        """A local destination answers at once."""

    def failed(self, error: LinkError) -> None:
        self._link.refused(str(error))
        self.close()
        self._send_when_stored(frames.Detach(self._channel, str(error)))

    def _take_waiting(self) -> None:
        bucket, waiting = self._session.login.publishing, self._waiting
        assert bucket is not None
        while waiting and (room := bucket.room()):
            deliveries = [waiting.popleft() for _ in range(min(room, len(waiting)))]
            self._waiting_bytes -= sum([memory_cost(delivery.message) for delivery in deliveries])
            self._destination.send(deliveries)
        if waiting:
            bucket.when_ready(self._take_waiting)

    def _send_when_stored(self, frame: frames.Frame) -> None:
        self._broker.after_commit(lambda: self._connection.send(frame))


@dataclass(eq=False, repr=False)
class ServedSource(_ServedEnd):
    """Sends what the other site pulls."""

    _request: frames.Request
    _opened: Callable[[], None]

    def __post_init__(self) -> None:
        request = self._request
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
        self._source = source_here(self._broker, self._session, spec, self._site)
        self._is_open = False
        self._serving = asyncio.create_task(self._serve())

    def handle(self, frame: frames.OnChannel) -> None:
        if self._is_open and isinstance(frame, frames.Allow):
            self._source.set_credit(frame.window)
        elif self._is_open and isinstance(frame, frames.Settle):
            self._source.settle(frame.serials)
        elif self._is_open and isinstance(frame, frames.Aside) and not isinstance(frame.note, Greeting):
            self._source.receive_control(frame.note)

    def queue_report(self) -> SourceReport | None:
        return self._source.report() if self._is_open and self._request.exchange is None else None

    def close(self) -> None:
        self._is_open = False
        self._serving.cancel()
        self._source.close()

    def arrived(self, deliveries: list[Delivery]) -> None:
        for batch in codec.batches(deliveries):
            self._connection.send(frames.Batch(self._channel, batch, self._broker.durable_commits))

    def forgotten(self, serials: list[int]) -> None:
        self._connection.send(frames.Forget(self._channel, serials, self._broker.durable_commits))

    def failed(self, error: LinkError) -> None:
        self._link.refused(str(error))
        self.close()
        self._connection.send(frames.Detach(self._channel, str(error)))

    async def _serve(self) -> None:
        try:
            source_info = await self._source.open(self)
            self._is_open = True
            self._opened()
            self._source.receive_control(Greeting(self._site))
            self._connection.send(frames.Granted(self._channel, list(source_info.unsettled)))
            await self._keep_reporting()
        except Exception as error:
            self.failed(as_link_error(error, f"{self._site}/{self._link.name}"))

    async def _keep_reporting(self) -> None:
        reported: SourceReport | None = None
        while True:
            report = self._source.report()
            self._link.refused(report.trouble)  # with no trouble, that clears it
            # The other site counts the age on by itself, so a link with nothing new to say is quiet.
            if (ageless := replace(report, oldest_ms=0)) != reported:
                reported = ageless
                self._connection.send(frames.Status(self._channel, report))
            await asyncio.sleep(_REPORT_SECONDS)


def _bounded(asked: QueueSettings) -> QueueSettings:
    """Only what a route file's `buffer` can say. The core applies this site's own limit."""
    return QueueSettings(
        keep_all=True,
        ttl_ms=asked.ttl_ms if asked.ttl_ms is None else min(max(asked.ttl_ms, 0), 1 << 48),
        max_length=asked.max_length if asked.max_length is None else max(asked.max_length, 0),
        max_bytes=asked.max_bytes if asked.max_bytes is None else max(asked.max_bytes, 0),
        overflow=Overflow.DROP_OLDEST if asked.overflow is Overflow.DROP_OLDEST else Overflow.REJECT,
    )
