"""A link's ends in a queue or exchange at this site, whichever site's route file names the link."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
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
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.link.waiting import is_set_within
from broker.api import (
    READING_IDS,
    ROUTED,
    Broker,
    CancelReason,
    ConsumeOptions,
    Entry,
    InFlightShare,
    LinkSession,
    PublishResult,
    RetainedCopy,
    Session,
    Subscription,
)
from broker.model.errors import Reason, Refused
from broker.model.history import History
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.names import buffer_name, claimant_name
from broker.model.settings import TOPIC_EXCHANGE, Binding

BYTES_IN_FLIGHT: Final = 16 << 20
_MOST_PUT_OFF: Final = 3 * BYTES_IN_FLIGHT  # more than a sender that keeps to its window has in flight


def buffer_bindings(buffer: str, spec: SourceSpec) -> list[Binding]:
    assert spec.exchange is not None
    return [Binding(spec.exchange, buffer, key) for key in spec.keys] or [Binding(spec.exchange, buffer, every=True)]


def copy_retained(session: LinkSession, buffer: str, spec: SourceSpec) -> None:
    """For a new buffer, so that the other side starts from the current values."""
    session.copy_retained(buffer, RetainedCopy(b"first", _retained_patterns(spec)))


def _retained_patterns(spec: SourceSpec) -> tuple[bytes, ...]:
    return tuple(spec.keys or (b"#",)) if spec.exchange == TOPIC_EXCHANGE else ()


def _cost_of(deliveries: list[Delivery]) -> int:
    return sum([memory_cost(delivery.message) for delivery in deliveries])


class QueueClaim:
    """Claims messages and passes them on, within the link's part of the memory. What it inherits comes first.

    `later` runs a step once the claims may be acted on. `lost` gets the serials of what could not be read back.
    """

    subscription: Subscription

    def __init__(
        self,
        broker: Broker,
        later: Callable[[Callable[[], None]], object],
        pass_on: Callable[[list[Entry]], None],
        lost: Callable[[list[int]], None],
        ended: Callable[[CancelReason], None],
    ) -> None:
        self._broker = broker
        self._later = later
        self._pass_on = pass_on
        self._lost = lost
        self._ended = ended
        self._share = InFlightShare(broker.backpressure.in_flight, self._adjust)
        self._is_drawing = False
        self._urgent = 0  # the serial of one that the link can do nothing without
        self._round = 0  # what an earlier one left on its way is not passed on
        self._gathered: list[Entry] = []

    def open(self, session: Session, queue: str, options: ConsumeOptions, keeps_messages: bool) -> None:
        """Raises Refused. `keeps_messages` says that whoever gets them holds them in this process."""
        self.subscription = session.subscribe(queue, self, options)
        self.subscription.keeps_messages, self.subscription.on_lost = keeps_messages, self._lose
        self.subscription.pause()

    def set_credit(self, window: int) -> None:
        if window:
            self._is_drawing = True
        elif not self.subscription.keeps_messages:  # the other site has them, and may hold them for long
            self._is_drawing = False
            self._share.close()
            self.subscription.pause()
        self.subscription.set_prefetch(window)
        self._adjust()

    def settle(self, serials: list[int]) -> None:
        subscription, share = self.subscription, self._share
        before = subscription.cost
        subscription.settle(serials)
        freed = before - subscription.cost
        if self._broker.uncommitted:  # a destination at this site has copies of them in memory until then
            self._broker.after_commit(lambda: share.release(freed))
        else:
            share.release(freed)
        self._adjust()

    def page_out(self) -> None:
        """The link has let go of all that it holds, and gets it again after the next `set_credit`."""
        self._stop()
        self.subscription.redeliver(list(self.subscription.held))
        self._share = InFlightShare(self._broker.backpressure.in_flight, self._adjust)

    def put_first(self, serial: int) -> None:
        if serial in self.subscription.owed:
            self._urgent = serial
            self.subscription.redeliver([serial])

    def close(self) -> None:
        self._stop()
        self.subscription.close()

    # As the queue's consumer

    def deliver(self, entries: list[Entry]) -> None:
        count = self._share.take([entry.cost for entry in entries], entries[0].serial == self._urgent)
        if self._share.is_waiting or self.subscription.cost >= BYTES_IN_FLIGHT:
            self.subscription.pause()
        if count < len(entries):
            self.subscription.redeliver([entry.serial for entry in entries[count:]])
        if count:
            taken, number = entries[:count], self._round
            self._later(lambda: self._gather(taken) if number == self._round else None)

    def ended(self, why: CancelReason) -> None:
        self._ended(why)

    def _lose(self, serials: list[int]) -> None:
        self._share.stop_waiting()
        self._lost(serials)

    def _stop(self) -> None:
        self._is_drawing, self._gathered = False, []
        self._round += 1
        self._share.close()
        self.subscription.pause()

    def _adjust(self) -> None:
        if self._is_drawing and not self._share.is_waiting and self.subscription.cost < BYTES_IN_FLIGHT:
            self.subscription.resume()

    def _gather(self, entries: list[Entry]) -> None:
        """One commit frees the deliveries of many turns, and each batch costs a frame and its answers."""
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._pass_on_gathered)
        self._gathered += entries

    def _pass_on_gathered(self) -> None:
        entries, self._gathered = self._gathered, []
        if entries:
            self._pass_on(entries)


class ClaimingSource:
    """What the sources at this site share. They claim what they send.

    `site` is the other site, if it pulls. `same_store` says that the destination shares the source's commits, so that
    none is waited for.
    """

    _listener: SourceListener

    def __init__(self, broker: Broker, session: LinkSession, spec: SourceSpec, site: str, same_store: bool) -> None:
        self._broker = broker
        self._session = session
        self._spec = spec
        self._site = site
        self._later = asyncio.get_running_loop().call_soon if same_store else broker.after_commit
        self._is_open = False

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def send_retained(self, with_clears: bool) -> None:
        """For a site that may lack the current values. Only a shovel's buffer has any to send."""

    async def read_again(self, serial: int) -> Message | None:
        """Only a stream still has what was settled."""
        return None

    async def rest(self, seconds: float | None) -> None:
        """Until its report may have changed, and for so long at most."""
        woken = asyncio.Event()
        end_watch = self._watch(woken.set)
        try:
            await is_set_within(woken, seconds)
        finally:
            end_watch()

    def _watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        raise NotImplementedError

    def _lose(self, serials: list[int]) -> None:
        self._broker.after_commit(lambda: self._listener.lost(serials) if self._is_open else None)


class LocalSource(ClaimingSource):
    """Reads a queue, or a link's buffer."""

    _priority = 0
    _end_watch: Callable[[], None] | None = None

    def __init__(self, broker: Broker, session: LinkSession, spec: SourceSpec, site: str, same_store: bool) -> None:
        super().__init__(broker, session, spec, site, same_store)
        self._queue = spec.queue or buffer_name(site, spec.link)
        self._claimant = QueueClaim(broker, lambda step: self._later(step), self._pass_on, self._lose, self._ended)

    async def open(self, listener: SourceListener) -> SourceInfo:
        options = ConsumeOptions(
            prefetch=0, priority=self._priority, claimant=claimant_name(self._site, self._spec.link)
        )
        if self._spec.queue is not None:
            self._session.ensure_queue(self._queue)
        elif self._site:
            self._keep_buffer()
        self._claimant.open(self._session, self._queue, options, not self._site)
        self._listener, self._is_open = listener, True
        if self._spec.exchange is not None and self._site:
            self._end_watch = self._session.watch_exchange(self._spec.exchange, self._follow_exchange)
        inherited = list(self._claimant.subscription.held)
        # Until its commit, an earlier settlement could still be undone, and so its receipt must stay.
        await self._broker.stored()
        await self._broker.turnstile.wait()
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
        if self._is_open:
            self._claimant.settle(serials)

    def history(self) -> History | None:
        return self._session.history(self._queue, self._claimant.subscription) if self._is_open else None

    def send_retained(self, with_clears: bool) -> None:
        if self._is_open and self._spec.federating is None:  # a federation compares versions instead
            name, patterns = b"with clears" if with_clears else b"again", _retained_patterns(self._spec)
            copy = RetainedCopy(name, patterns, with_clears=with_clears, is_new_attempt=True)
            self._session.copy_retained(self._queue, copy)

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

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._claimant.close()
            if self._end_watch is not None:
                self._end_watch()

    def _watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        return self._session.watch_next(self._queue, changed)

    def _follow_exchange(self) -> None:
        """A buffer that another site pulls is bound again, as when its exchange has been made anew."""
        if self._is_open and not self._session.bindings_to(self._queue):
            with suppress(Refused):  # its report says why
                self._keep_buffer()

    def _ended(self, why: CancelReason) -> None:
        if self._is_open:
            self.close()
            self._listener.failed(LinkError(f"queue {self._queue!r}: {why.value}"))

    def _pass_on(self, entries: list[Entry]) -> None:
        if self._is_open:
            now = self._broker.clock.now()
            self._listener.arrived(
                [
                    Delivery(
                        e.serial, e.message, 0 if e.message.ttl_ms < 0 else max(now - e.stamp, 0), b"", b"", e.address
                    )
                    for e in entries
                ]
            )

    def _keep_buffer(self) -> None:
        is_new = not self._session.has_queue(self._queue)
        self._session.set_buffer(self._queue, self._spec.buffer, buffer_bindings(self._queue, self._spec))
        if is_new:
            copy_retained(self._session, self._queue, self._spec)


class LocalDestination:
    """Publishes to a queue or an exchange.

    It answers in the step that publishes, so that what the listener records shares a commit with the messages. That is
    within `send`, unless they go to so many queues that the rest must wait for a commit, or dedup must read.
    """

    _listener: DestinationListener

    def __init__(self, broker: Broker, session: LinkSession, spec: DestinationSpec, site: str = "") -> None:
        self._site = site
        self._broker = broker
        self._session = session
        self._spec = spec
        self._is_open = False
        self._put_off: list[Delivery] = []
        self._put_off_bytes = 0
        self._exchange = spec.exchange or ""
        kind = "stream" if spec.stream else "queue" if spec.queue else "exchange"
        self._name = f"{kind} {spec.stream or spec.queue or spec.exchange!r}"

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        place = self._prepare()
        self._listener, self._is_open = listener, True
        return DestinationInfo(place, self._session.max_message_size)

    def send(self, deliveries: list[Delivery]) -> None:
        if not self._is_open:
            return
        if self._put_off:
            self._put_off += deliveries
            self._count_put_off(_cost_of(deliveries))
            if self._put_off_bytes <= _MOST_PUT_OFF and not self._broker.backpressure.links_blocked:
                return
            deliveries = self._take_put_off()
        taken: list[int] = []
        nacks: list[Nack] = []
        obstacle = self._broker.backpressure.links_blocked or self._take(deliveries, taken, nacks)
        # Taking any later message would put it ahead of the refused one.
        self._is_open = not obstacle
        if taken or nacks:
            self._listener.answered(taken, nacks)
        if obstacle:
            self._listener.failed(LinkError(obstacle))

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def close(self) -> None:
        self._is_open = False
        self._take_put_off()

    def _go_on(self) -> None:
        if deliveries := self._take_put_off():
            self.send(deliveries)

    def _may_put_off(self, deliveries: list[Delivery]) -> bool:
        """If so, they have been."""
        if (cost := _cost_of(deliveries)) <= _MOST_PUT_OFF:
            self._put_off = deliveries
            self._count_put_off(cost)
        return cost <= _MOST_PUT_OFF

    def _take_put_off(self) -> list[Delivery]:
        deliveries, self._put_off = self._put_off, []
        self._count_put_off(-self._put_off_bytes)
        return deliveries

    def _count_put_off(self, more: int) -> None:
        self._put_off_bytes += more
        self._broker.backpressure.resident += more

    def _prepare(self) -> EndLocation:
        """Makes or checks what the messages go to. Raises Refused."""
        if self._spec.queue is not None:
            self._session.ensure_queue(self._spec.queue)
        else:
            self._session.inspect_exchange(self._spec.exchange or "")
        return EndLocation(self._broker.site, self._session.vhost_name, self._spec.exchange)

    def _readdress(self, messages: list[Message]) -> None:
        """They are the link's own copies."""
        for message in messages:
            message.exchange = self._exchange
            message.federation_header = message.version = None

    def _publish(self, messages: list[Message], which: range) -> list[PublishResult]:
        """As many of these as can go together, and at least the first. Raises Refused for that one."""
        return self._session.publish_batch(messages, which, self._spec.queue, self._spec.waits_for_route)

    def _obstacle(self, message: Message) -> str:
        """While the store's room is rationed, why the message must wait."""
        name = self._spec.stream or self._spec.queue
        if name is not None:
            return self._session.obstacle_at(name, True)
        message.exchange = self._exchange
        return self._session.obstacle(message, True)

    def _take(self, deliveries: list[Delivery], taken: list[int], nacks: list[Nack]) -> str:
        """Publishes them in order, and stops at the first that must wait. Returns why it must, or nothing."""
        is_rationed = bool(self._broker.backpressure.disk_shares.cause)
        messages, at = [delivery.message for delivery in deliveries], 0
        self._readdress(messages)
        while at < len(messages):
            if at and self._broker.workload.is_heavy and self._may_put_off(deliveries[at:]):
                self._broker.after_commit(self._go_on)
                break
            if is_rationed and (obstacle := self._obstacle(messages[at])):
                return obstacle
            try:
                outcomes = self._publish(messages, range(at, at + 1 if is_rationed else len(messages)))
            except Refused as refusal:
                if refusal.reason not in (Reason.TOO_LARGE, Reason.UNPLACEABLE, Reason.REPLY_ADDRESS):
                    return refusal.text
                nacks.append(Nack(deliveries[at].serial, NackReason.REFUSED, f"{refusal.reason.value}: {refusal.text}"))
                at += 1
                continue
            for outcome in outcomes:
                if outcome is ROUTED:
                    taken.append(deliveries[at].serial)
                elif obstacle := self._judge(deliveries[at], outcome, nacks):
                    if obstacle != READING_IDS or not self._may_put_off(deliveries[at:]):
                        return obstacle
                    self._broker.after_ids_read(self._go_on)
                    return ""
                at += 1
        return ""

    def _judge(self, delivery: Delivery, outcome: PublishResult, nacks: list[Nack]) -> str:
        """Of one that was not routed. Returns why it must wait, or else adds its nack."""
        if outcome is PublishResult.DUPLICATE:
            nacks.append(Nack(delivery.serial, NackReason.DUPLICATE))
        elif outcome is PublishResult.REFUSED:
            full = self._name if self._spec.exchange is None else f"a queue bound to {self._name}"
            return self._session.why_refused(f"{full} is full")
        else:
            key = delivery.message.key[:255].decode(errors="backslashreplace")
            reason = f"unroutable: no binding of {self._name} matches the key {key!r}"
            if self._spec.waits_for_route:
                return reason
            nacks.append(Nack(delivery.serial, NackReason.UNROUTABLE, reason))
        return ""


class PartitionDestination(LocalDestination):
    """Sorts a partitioned shovel's messages into one buffer for each remote."""

    def _prepare(self) -> EndLocation:
        return EndLocation(self._broker.site, self._session.vhost_name, None)

    def _obstacle(self, message: Message) -> str:
        assert self._spec.choose_queue is not None
        return self._session.obstacle_at(self._spec.choose_queue(message), True)

    def _publish(self, messages: list[Message], which: range) -> list[PublishResult]:
        assert self._spec.choose_queue is not None
        message = messages[which.start]
        queue = self._spec.choose_queue(message)
        outcome = self._session.publish_inbound(message, queue)
        if outcome is PublishResult.REFUSED:
            self._name = f"buffer {queue!r}"
        return [outcome]
