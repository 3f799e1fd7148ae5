"""The ends that this site runs for links in the route file of a site that has dialled in."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, LinkError, Nack, NackReason, SourceReport, as_link_error
from adapters.link.control import Control, Greeting
from adapters.link.local.factory import destination_here, source_here
from adapters.link.receipts import Receipts
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.site import codec
from adapters.site.connection import SiteConnection
from adapters.site.frames import (
    MAX_RECEIPTS,
    Accepted,
    Allow,
    Answer,
    Aside,
    Batch,
    Detach,
    Forget,
    Frame,
    Granted,
    Offer,
    OnChannel,
    Request,
    Settle,
    Status,
)
from adapters.site.server.status import ServedLink
from broker.api import Broker, LinkSession
from broker.model.errors import Refused
from broker.model.memory_cost import memory_cost
from broker.model.settings import Overflow, QueueSettings
from broker.model.stream_settings import Start

_REPORT_SECONDS: Final = 0.5
# Of what waits for the rate of the other site's user. A sender keeps far less in flight.
_MOST_WAITING_BYTES: Final = 128 << 20


class ServedDestination:
    """Takes what the other site pushes. Receipts share a commit with the messages, and every answer follows it."""

    def __init__(
        self,
        broker: Broker,
        session: LinkSession,
        connection: SiteConnection,
        offer: Offer,
        site: str,
        receipts: Receipts,
        link: ServedLink,
    ) -> None:
        self._link = link
        self._broker = broker
        self._connection = connection
        self._channel = offer.channel
        self._receipts = receipts
        spec = DestinationSpec(
            offer.link,
            offer.queue,
            offer.exchange,
            offer.waits_for_route,
            stream=offer.stream,
            federating=offer.federating,
        )
        self._destination = destination_here(broker, session, spec, site)
        self._site = site
        self._session = session
        self._is_open = True
        self._waiting: deque[Delivery] = deque()
        self._waiting_bytes = 0

    async def start(self, offer: Offer) -> None:
        try:
            if offer.federating is None or not offer.federating.only_replies or offer.queue is not None:
                self._session.check_writable(offer.queue or offer.stream, offer.exchange)
            await self._destination.open(self, offer.store, offer.unsettled)
            self._destination.receive_control(Greeting(self._site))
        except (LinkError, Refused) as error:
            self.failed(LinkError(str(error)))
        else:
            self._link.opened()
            self._send_when_stored(Accepted(self._channel, list(self._receipts.attach(offer.store, offer.unsettled))))

    def handle(self, frame: OnChannel) -> None:
        if not self._is_open:
            return
        if isinstance(frame, Forget):
            self._receipts.forget(frame.serials)
        elif isinstance(frame, Aside) and not isinstance(frame.note, Greeting):
            self._destination.receive_control(frame.note)
        elif len(self._receipts) > MAX_RECEIPTS:
            self.failed(LinkError(f"more than {MAX_RECEIPTS} messages are unsettled"))
        elif isinstance(frame, Batch) and self._session.login.publishing is None:
            self._destination.send(frame.deliveries)
        elif isinstance(frame, Batch):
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
            lambda: self._connection.send(Answer(self._channel, taken, list(nacks), broker.durable_commits))
        )

    def send_control(self, control: Control) -> None:
        self._connection.send(Aside(self._channel, control))

    def warned(self, text: str) -> None:
        """A local destination has no warnings."""

    def progressed(self) -> None:
        """A local destination answers at once."""

    def failed(self, error: LinkError) -> None:
        self._link.refused(str(error))
        self.close()
        self._send_when_stored(Detach(self._channel, str(error)))

    def _take_waiting(self) -> None:
        bucket, waiting = self._session.login.publishing, self._waiting
        assert bucket is not None
        while waiting and (room := bucket.room()):
            deliveries = [waiting.popleft() for _ in range(min(room, len(waiting)))]
            self._waiting_bytes -= sum([memory_cost(delivery.message) for delivery in deliveries])
            self._destination.send(deliveries)
        if waiting:
            bucket.when_ready(self._take_waiting)

    def _send_when_stored(self, frame: Frame) -> None:
        self._broker.after_commit(lambda: self._connection.send(frame))


class ServedSource:
    """Sends what the other site pulls."""

    def __init__(
        self,
        broker: Broker,
        session: LinkSession,
        connection: SiteConnection,
        request: Request,
        site: str,
        opened: Callable[[], None],
        link: ServedLink,
    ) -> None:
        self._link = link
        self._broker = broker
        self._opened = opened
        self._name = f"{site}/{request.link}"
        self._connection = connection
        self._channel = request.channel
        buffer = _bounded(request.buffer)
        spec = SourceSpec(
            request.link,
            request.queue,
            request.exchange,
            tuple(request.keys),
            buffer,
            stream=request.stream,
            start=Start.from_ms(request.start_at, request.start),
            federating=request.federating,
        )
        self._source = source_here(broker, session, spec, site)
        self._site = site
        self._is_from_queue = request.exchange is None
        self._is_open = False
        self._serving = asyncio.create_task(self._serve())

    def handle(self, frame: OnChannel) -> None:
        if self._is_open and isinstance(frame, Allow):
            self._source.set_credit(frame.window)
        elif self._is_open and isinstance(frame, Settle):
            self._source.settle(frame.serials)
        elif self._is_open and isinstance(frame, Aside) and not isinstance(frame.note, Greeting):
            self._source.receive_control(frame.note)

    def queue_report(self) -> SourceReport | None:
        return self._source.report() if self._is_open and self._is_from_queue else None

    def close(self) -> None:
        self._is_open = False
        self._serving.cancel()
        self._source.close()

    def arrived(self, deliveries: list[Delivery]) -> None:
        for batch in codec.batches(deliveries):
            self._connection.send(Batch(self._channel, batch, self._broker.durable_commits))

    def send_control(self, control: Control) -> None:
        self._connection.send(Aside(self._channel, control))

    def forgotten(self, serials: list[int]) -> None:
        self._connection.send(Forget(self._channel, serials, self._broker.durable_commits))

    def failed(self, error: LinkError) -> None:
        self._link.refused(str(error))
        self.close()
        self._connection.send(Detach(self._channel, str(error)))

    async def _serve(self) -> None:
        try:
            source_info = await self._source.open(self)
            self._is_open = True
            self._opened()
            self._source.receive_control(Greeting(self._site))
            self._connection.send(Granted(self._channel, list(source_info.unsettled)))
            await self._keep_reporting()
        except Exception as error:
            self.failed(as_link_error(error, self._name))

    async def _keep_reporting(self) -> None:
        reported: SourceReport | None = None
        while True:
            report = self._source.report()
            self._link.refused(report.trouble)  # with no trouble, that clears it
            # The other site counts the age on by itself, so a link with nothing new to say is quiet.
            if (ageless := replace(report, oldest_ms=0)) != reported:
                reported = ageless
                self._connection.send(Status(self._channel, report))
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
