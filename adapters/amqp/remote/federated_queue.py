"""The ends of a federated queue at another AMQP broker. Work crosses only toward a consumer with credit."""

import asyncio
from typing import Final

from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import LAST_RESORT, Content, Incoming, ReconnectState
from adapters.amqp.remote.convert import incoming, read_crossings
from adapters.amqp.remote.destination import AmqpDestination
from adapters.amqp.remote.source import MAX_PREFETCH, POLL_SECONDS, AmqpConsumer
from adapters.link.contract import Delivery, LinkError, SourceInfo, SourceListener
from adapters.link.control import Control, Credit, Greeting
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.link.waiting import is_set_within

_LARGEST_BATCH: Final = 32
_SHORTEST_LOOK_SECONDS: Final = 0.01
_LONGEST_LOOK_SECONDS: Final = 0.5


class FederatedQueueSource(AmqpConsumer):
    """Takes work from the queue there, as far as this site's consumers have credit.

    Each acknowledgement is credit for another message, so a consumer with too much of it is cancelled first.
    """

    def __init__(self, state: ReconnectState, spec: SourceSpec) -> None:
        super().__init__(state, spec)
        self._window = self._credit = 0
        self._prefetch = 0  # of the consumer, while there is one
        self._changed = asyncio.Event()

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self._connect(listener)
        await topology.ensure_queue(self.connection, self._queue, {})
        self.in_background(self._steer())
        self.in_background(self._poll())
        return SourceInfo(self.connection.location_of(self._spec))

    def set_credit(self, window: int) -> None:
        self._window = min(window, MAX_PREFETCH)
        self._changed.set()

    async def suspend(self) -> bool:
        async with self._changing:
            if self._prefetch and await self._find_whether_returns_count():
                await self._cancel()
            return not self._prefetch

    def receive_control(self, control: Control) -> None:
        if isinstance(control, Credit):
            self._credit = control.messages
            self._changed.set()

    def settle(self, serials: list[int]) -> None:
        if self.is_open and serials:
            self._release(serials)
            self._changed.set()

    def close(self) -> None:
        if self.is_open:
            self._link_state.has_consumer = False
        super().close()

    def _take(self, contents: list[Content]) -> None:
        deliveries = [Delivery(self._base + tag, incoming(*content)) for tag, *content in contents]
        for delivery in deliveries:
            read_crossings(delivery.message)
        self._listener.arrived(deliveries)

    async def _steer(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            async with self._changing:
                wanted, unspent = min(self._credit, self._window), self._prefetch - len(self._unsettled)
                if self._prefetch and (unspent > wanted or wanted > 2 * self._prefetch):
                    await self._cancel()
                self._acknowledge()
                if not self._prefetch and not self._unsettled and (wanted := min(self._credit, self._window)):
                    await self._consume(wanted)

    async def _consume(self, prefetch: int) -> None:
        self._prefetch, self._link_state.has_consumer = prefetch, True
        self._link_state.consumers_started += 1
        await self._set_prefetch(prefetch)
        await self._start_consumer(self._link_state.consumers_started, LAST_RESORT)

    async def _cancel(self) -> None:
        await self._spend_credit(self._prefetch, self._base)
        await self._cancel_consumer(self._link_state.consumers_started)
        self._prefetch, self._link_state.has_consumer = 0, False

    async def _poll(self) -> None:
        while True:
            self._waiting = await topology.depth(self.connection, self._queue)
            await asyncio.sleep(POLL_SECONDS)


class FederatedQueueDestination(AmqpDestination):
    """Gives work to the queue there while it has a free consumer.

    AMQP shows no free prefetch. So it sends a batch, and another, twice as large, if none of that had to wait.
    """

    def __init__(self, state: ReconnectState, spec: DestinationSpec) -> None:
        super().__init__(state, spec)
        self._is_looking = False
        self._credit = 0
        self._sent = 0  # since the last look
        self._drained = asyncio.Event()

    def receive_control(self, control: Control) -> None:
        if isinstance(control, Greeting) and self.is_open and not self._is_looking:
            self._tell_credit(0)
            self._is_looking = True
            self.in_background(self._keep_looking())

    def send(self, deliveries: list[Delivery]) -> None:
        self._sent += len(deliveries)
        self._tell_credit(0)  # ahead of the answer, or the source would spend the same credit again
        super().send(deliveries)

    def received(self, batch: Incoming) -> None:
        super().received(batch)
        if batch.confirms and not self._is_busy():
            self._drained.set()

    def close(self) -> None:
        self._tell_credit(0)
        super().close()

    def _is_busy(self) -> bool:
        return bool(self._in_flight or self._waiting)

    async def _keep_looking(self) -> None:
        batch, pause = 1, _SHORTEST_LOOK_SECONDS
        while True:
            self._drained.clear()
            if not self._is_busy():
                sent, self._sent = self._sent, 0
                is_free = await self._has_free_consumer()
                if not self._sent:  # else what was seen is out of date
                    batch = min(2 * sent, _LARGEST_BATCH) if is_free and sent else 1
                    self._tell_credit(batch if is_free else 0)
                pause = _SHORTEST_LOOK_SECONDS if sent else min(2 * pause, _LONGEST_LOOK_SECONDS)
            await is_set_within(self._drained, pause)

    async def _has_free_consumer(self) -> bool:
        state = self._link_state
        had_own, started = state.has_consumer, state.consumers_started
        counts = await topology.counts(self.connection, self._spec.queue or "")
        if counts is None:
            raise LinkError(
                f"the user may not see whether {self._name} has consumers: give it `configure` on that queue"
            )
        waiting, consumers = counts
        return not waiting and consumers > (had_own or state.consumers_started != started)

    def _tell_credit(self, credit: int) -> None:
        if self.is_open and (credit != self._credit or not self._is_looking):
            self._credit = credit
            self._listener.send_control(Credit(credit))
