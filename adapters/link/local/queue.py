"""A link's ends in a queue or exchange at this site, whichever site's route file names the link."""

import asyncio
from typing import Final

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
from adapters.link.control import Control
from adapters.link.local.in_doubt import QueueClaim
from adapters.link.specs import DestinationSpec, SourceSpec
from broker.api import ROUTED, Broker, CancelReason, ConsumeOptions, Entry, LinkSession, PublishResult
from broker.model.errors import Reason, Refused
from broker.model.message import Message
from broker.model.names import buffer_name, claimant_name
from broker.model.settings import TOPIC_EXCHANGE, Binding

BYTES_IN_FLIGHT: Final = 16 << 20


def buffer_bindings(buffer: str, spec: SourceSpec) -> list[Binding]:
    assert spec.exchange is not None
    return [Binding(spec.exchange, buffer, key) for key in spec.keys] or [Binding(spec.exchange, buffer, every=True)]


def copy_retained(session: LinkSession, buffer: str, spec: SourceSpec) -> None:
    """For a new buffer, so that the other side starts from the current values."""
    if spec.exchange == TOPIC_EXCHANGE:
        found = {message.key: message for key in spec.keys or (b"#",) for message in session.retained(key)}
        for message in found.values():
            session.send_to_queue(buffer, message)


class LocalSource:
    """Reads a queue, or a link's buffer.

    It claims what it sends. `same_store` says that the destination shares its commits, so that none is
    waited for.
    """

    _listener: SourceListener
    _priority = 0

    def __init__(
        self, broker: Broker, session: LinkSession, spec: SourceSpec, site: str = "", same_store: bool = False
    ) -> None:
        self._broker = broker
        self._session = session
        self._spec = spec
        self._site = site
        self._queue = spec.queue or buffer_name(site, spec.link)
        self._later = asyncio.get_running_loop().call_soon if same_store else broker.after_commit
        self._claimant = QueueClaim(
            broker, BYTES_IN_FLIGHT, lambda step: self._later(step), self._pass_on, self._forget, self._ended
        )
        self._is_open = False

    async def open(self, listener: SourceListener) -> SourceInfo:
        options = ConsumeOptions(
            prefetch=0, priority=self._priority, claimant=claimant_name(self._site, self._spec.link)
        )
        try:
            if self._spec.queue is not None:
                self._session.ensure_queue(self._queue)
            elif self._site:
                self._keep_buffer()
            self._claimant.open(self._session, self._queue, options, not self._site)
        except Refused as refusal:
            raise LinkError(refusal.text) from None
        self._listener, self._is_open = listener, True
        inherited = list(self._claimant.subscription.held)
        # Until its commit, an earlier settlement could still be undone, and so its receipt must stay.
        await self._broker.stored()
        place = EndLocation(self._broker.site, self._session.vhost_name, self._spec.exchange)
        return SourceInfo(place, self._broker.store_id, inherited)

    def set_credit(self, window: int) -> None:
        self._claimant.set_credit(window)

    def page_out(self) -> None:
        """The listener has let go of what is unsettled. That arrives again, in order, after the next `set_credit`."""
        if self._is_open:
            self._claimant.page_out()

    def put_first(self, serial: int) -> None:
        """Of what is to arrive again."""
        self._claimant.put_first(serial)

    def settle(self, serials: list[int]) -> None:
        if not self._is_open:
            return
        self._claimant.settle(serials)
        self._forget(serials)

    def report(self) -> SourceReport:
        depth, exchange, trouble = self._session.depth(self._queue), self._spec.exchange, ""
        if exchange is not None:
            try:
                self._session.inspect_exchange(exchange)
                if self._site and not self._session.bindings_to(self._queue):
                    self._keep_buffer()
            except Refused as refusal:
                trouble = refusal.text
        held = len(self._claimant.subscription.held)
        return SourceReport(depth.waiting + held, depth.oldest_ms, depth.dropped, trouble)

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._claimant.close()

    def _forget(self, serials: list[int]) -> None:
        self._broker.after_commit(lambda: self._listener.forgotten(serials) if self._is_open else None)

    def _ended(self, why: CancelReason) -> None:
        if self._is_open:
            self.close()
            self._listener.failed(LinkError(f"queue {self._queue!r}: {why.value}"))

    def _pass_on(self, entries: list[Entry]) -> None:
        if self._is_open:
            now = self._broker.clock.now()
            self._listener.arrived(
                [Delivery(e.serial, e.message, 0 if e.message.ttl_ms < 0 else max(now - e.stamp, 0)) for e in entries]
            )

    def _keep_buffer(self) -> None:
        is_new = not self._session.has_queue(self._queue)
        self._session.set_buffer(self._queue, self._spec.buffer, buffer_bindings(self._queue, self._spec))
        if is_new:
            copy_retained(self._session, self._queue, self._spec)


class LocalDestination:
    """Publishes to a queue or an exchange.

    It answers within `send`, so that what the listener records shares a commit with the messages.
    """

    _listener: DestinationListener

    def __init__(self, broker: Broker, session: LinkSession, spec: DestinationSpec, site: str = "") -> None:
        self._site = site
        self._broker = broker
        self._session = session
        self._spec = spec
        self._is_open = False
        kind = "stream" if spec.stream else "queue" if spec.queue else "exchange"
        self._name = f"{kind} {spec.stream or spec.queue or spec.exchange!r}"

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        try:
            if self._spec.queue is not None:
                self._session.ensure_queue(self._spec.queue)
            else:
                self._session.inspect_exchange(self._spec.exchange or "")
        except Refused as refusal:
            raise LinkError(refusal.text) from None
        self._listener, self._is_open = listener, True
        place = EndLocation(self._broker.site, self._session.vhost_name, self._spec.exchange)
        return DestinationInfo(place, self._session.max_message_size)

    def send(self, deliveries: list[Delivery]) -> None:
        if not self._is_open:
            return
        taken: list[int] = []
        nacks: list[Nack] = []
        obstacle = self._broker.backpressure.links_blocked or self._take(deliveries, taken, nacks)
        # Taking any later message would put it ahead of the refused one.
        self._is_open = not obstacle
        if taken or nacks:
            self._listener.answered(taken, nacks)
        if obstacle:
            self._listener.failed(LinkError(obstacle))

    def forget(self, serials: list[int]) -> None:
        """It keeps no receipts."""

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def close(self) -> None:
        self._is_open = False

    def _publish_inbound(self, message: Message) -> PublishResult:
        message.exchange = self._spec.exchange or ""  # it is the link's own copy
        message.federation_header = message.version = None
        return self._session.publish_inbound(message, self._spec.queue)

    def _obstacle(self, message: Message) -> str:
        """While the store's room is rationed, why the message must wait."""
        name = self._spec.stream or self._spec.queue
        if name is not None:
            return self._session.obstacle_at(name, True)
        message.exchange = self._spec.exchange or ""
        return self._session.obstacle(message, True)

    def _take(self, deliveries: list[Delivery], taken: list[int], nacks: list[Nack]) -> str:
        """Publishes each in turn, and stops at the first that must wait. Returns why it must, or nothing."""
        publish_inbound, is_queue = self._publish_inbound, self._spec.exchange is None
        is_rationed = bool(self._broker.backpressure.disk_shares.cause)
        for delivery in deliveries:
            if is_rationed and (obstacle := self._obstacle(delivery.message)):
                return obstacle
            try:
                outcome = publish_inbound(delivery.message)
            except Refused as refusal:
                if refusal.reason not in (Reason.TOO_LARGE, Reason.UNPLACEABLE, Reason.REPLY_ADDRESS):
                    return refusal.text
                nacks.append(Nack(delivery.serial, NackReason.REFUSED, f"{refusal.reason.value}: {refusal.text}"))
                continue
            if outcome is ROUTED:
                taken.append(delivery.serial)
            elif outcome is PublishResult.DUPLICATE:
                nacks.append(Nack(delivery.serial, NackReason.DUPLICATE))
            elif outcome is PublishResult.REFUSED:
                return f"{self._name} is full" if is_queue else f"a queue bound to {self._name} is full"
            else:
                key = delivery.message.key[:255].decode(errors="backslashreplace")
                reason = f"unroutable: no binding of {self._name} matches the key {key!r}"
                if self._spec.waits_for_route:
                    return reason
                nacks.append(Nack(delivery.serial, NackReason.UNROUTABLE, reason))
        return ""


class PartitionDestination(LocalDestination):
    """Sorts a partitioned shovel's messages into one buffer for each remote."""

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._listener, self._is_open = listener, True
        return DestinationInfo(
            EndLocation(self._broker.site, self._session.vhost_name, None), self._session.max_message_size
        )

    def _obstacle(self, message: Message) -> str:
        assert self._spec.choose_queue is not None
        return self._session.obstacle_at(self._spec.choose_queue(message), True)

    def _publish_inbound(self, message: Message) -> PublishResult:
        assert self._spec.choose_queue is not None
        queue = self._spec.choose_queue(message)
        message.exchange, message.federation_header, message.version = "", None, None
        outcome = self._session.publish_inbound(message, queue)
        if outcome is PublishResult.REFUSED:
            self._name = f"buffer {queue!r}"
        return outcome
