"""Taking messages from a queue at a remote broker, or from an exchange there through a buffer."""

import asyncio
from typing import Final

from msgspec.structs import replace

from adapters.amqp.methods import Method, encode_method
from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import CHANNEL, LAST_RESORT, Closed, Content
from adapters.amqp.remote.consumer import MAX_PREFETCH, MOST_BYTES, POLL_SECONDS, AmqpConsumer, consumer_tag
from adapters.amqp.remote.convert import incoming
from adapters.link.contract import Delivery, EndLocation, SourceInfo, SourceListener, SourceReport
from adapters.link.control import Control
from adapters.link.local.queue import BYTES_IN_FLIGHT

_POLLS_PER_REBINDING: Final = 10  # and one more for every few bindings
_BINDINGS_PER_POLL: Final = 10


class QueueSource(AmqpConsumer):
    """Consumes from a queue there, which may be the link's own buffer on an exchange.

    It starts with a prefetch of one, and then fits that to the size of the messages. Not reading would bound memory
    too, but RabbitMQ then drops the connection, and a quorum queue gives up on a message that has come back twenty
    times.
    """

    buffer: topology.Buffer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._window = 0
        self._early: list[Delivery] = []  # came before the first `set_credit`
        self._prefetch = 0
        self._consumers = 0
        self._since = 0  # the first serial of the current consumer
        self._last = 0
        self._is_withholding = False  # acknowledgements, while the consumer is being replaced
        self._is_replacing = self._is_suspending = False
        self._trouble = ""
        self._new_queue = topology.NewQueue(self._local_site, self._remote, self._spec.lasting_name, self._queue)

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self._connect(listener)
        spec, connection, warning = self._spec, self.connection, ""
        if spec.exchange is None:
            if await topology.ensure_queue(connection, self._queue, {}):
                self._new_queue.record_made()
        else:
            warning = await self._open_buffer(spec.exchange)
        self._waiting = await topology.depth(connection, self._queue)
        if self._state.was_refused:  # or the link would seem to work again at each try
            self._prefetch = 1
            await self._consume_first()
        self.in_background(self._poll())
        return SourceInfo(EndLocation(self._remote, connection.url.vhost, spec.exchange), warning=warning)

    def set_credit(self, window: int) -> None:
        """A consumer stays through a 0: cancelling it would delete an auto-delete queue."""
        if not window or not self.is_open:
            return
        self._window = min(window, MAX_PREFETCH)
        if not self._prefetch:
            self._prefetch, self._since = 1, self._last + 1
            self.in_background(self._consume_first())
        elif self._early:
            early, self._early = self._early, []
            self._hand_over(early)

    async def suspend(self) -> bool:
        self._is_suspending = True
        async with self._changing:
            self._is_withholding = True
            # A delivery that is under way at the cancel would be returned. So the last credit is spent first.
            self._waiting = await topology.depth(self.connection, self._queue)
            await self._set_prefetch(1)
            if self._prefetch and await self._find_whether_returns_count():
                await self._cancel_consumer(self._consumers)
                self._prefetch, self._is_replacing = 0, False
            self._is_suspending = False
            self._stop_withholding()
            return not self._prefetch

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def settle(self, serials: list[int]) -> None:
        if not self.is_open or not serials:
            return
        self._state.was_overfull = False
        self._fit_prefetch()
        self._release(serials)
        if not self._is_withholding:
            self._acknowledge()

    def report(self) -> SourceReport:
        return replace(super().report(), trouble=self._trouble, notice=self._new_queue.unfilled())

    def close(self) -> None:
        if self.is_open:
            self._state.was_overfull |= self._bytes >= MOST_BYTES
        super().close()

    def _take(self, contents: list[Content]) -> None:
        base = self._base
        deliveries = [
            Delivery(base + tag, incoming(exchange, key, properties, body))
            for tag, exchange, key, properties, body in contents
        ]
        self._last = max(self._last, deliveries[-1].serial)
        self._new_queue.record_used()
        if not self._window:
            self._early += deliveries
            return
        self._hand_over(deliveries)  # which may narrow the window
        if self.is_open:
            self._fit_prefetch()

    def _hand_over(self, deliveries: list[Delivery]) -> None:
        self._listener.arrived(deliveries)

    async def _open_buffer(self, exchange: str) -> str:
        spec, connection = self._spec, self.connection
        await topology.require_exchange(connection, exchange)
        checkpoint = f"amqp bindings {self._remote} {connection.url.vhost} {self._queue}"
        self.buffer = topology.Buffer(connection, self._queue, self._local_site.checkpoints, checkpoint)
        warning = await self.buffer.declare(spec.buffer)
        return await self._bind(self.buffer, exchange) or warning

    async def _bind(self, buffer: topology.Buffer, exchange: str) -> str:
        """Returns a warning, if there is one."""
        keys = self._spec.keys
        await buffer.set_bindings(topology.BufferBinding(exchange, key) for key in keys or (b"#",))
        if not keys and await topology.is_direct(self.connection, exchange):
            return f"{exchange!r} is a direct exchange, which cannot be copied whole: list its keys under `key`"
        return ""

    async def _consume_first(self) -> None:
        async with self._changing:
            self._state.was_refused = not self.counts_returns
            await self._consume()
            self._state.was_refused = False

    async def _consume(self) -> None:
        self._consumers += 1
        await self._set_prefetch(self._prefetch)
        await self._start_consumer(self._consumers, {})

    def _fit_prefetch(self) -> None:
        """A new prefetch takes a new consumer. Order holds if the old one has no credit left, and gets none."""
        count = len(self._unsettled)
        if not count or count != self._prefetch or self._is_replacing or self._is_suspending:
            return
        if next(iter(self._unsettled)) < self._since:
            return
        fitting = max(min(BYTES_IN_FLIGHT * count // max(self._bytes, 1), self._window), 1)
        if self._state.was_overfull:  # a small message must not open it wide for the large ones again
            fitting = min(fitting, 2 * count)
        if fitting != count and (fitting == self._window or not count / 2 < fitting < count * 2):
            self._prefetch, self._since = fitting, self._last + 1
            self._is_replacing = self._is_withholding = True
            self.in_background(self._replace_consumer())

    async def _replace_consumer(self) -> None:
        async with self._changing:
            if not self._is_replacing:  # it was suspended meanwhile
                return
            old = self._consumers
            if self.buffer is not None or self.counts_returns:
                await self._cancel_consumer(old)
                await self._consume()
            else:  # the queue may be auto-delete, so it is never left without a consumer
                await self._consume()
                await self._hand_on(old)
            self._is_replacing = False
            self._stop_withholding()

    async def _hand_on(self, old: int) -> None:
        """A new consumer that has got nothing may be waiting behind the old one, as the single active consumer.

        RabbitMQ 3 then serves it no backlog, and lets new messages overtake that, until yet another consumer comes. So
        one comes, without a round trip in between, and leaves again.
        """
        await self._set_prefetch(1)
        if self._last >= self._since:
            await self._cancel_consumer(old)
            return
        self.connection.write(encode_method(CHANNEL, Method.BASIC_CANCEL, consumer_tag(old), True))
        await self._start_consumer(0, LAST_RESORT)
        await self._cancel_consumer(0)

    def _stop_withholding(self) -> None:
        self._is_withholding = False
        self._acknowledge()

    async def _poll(self) -> None:
        polls = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            polls += 1
            self._waiting = await topology.depth(self.connection, self._queue)
            if self._waiting:
                self._new_queue.record_used()
            if self.buffer is None:
                continue
            if self._trouble or polls >= _POLLS_PER_REBINDING + self.buffer.size // _BINDINGS_PER_POLL:
                polls = 0
                self.buffer.doubt()
            try:
                await topology.require_exchange(self.connection, self._spec.exchange or "")
                await self.buffer.mend()
            except Closed as refusal:
                self._trouble = str(refusal)
            else:
                self._trouble = ""
