"""Taking messages from a queue at a remote broker, or from an exchange there through a buffer."""

import asyncio
import struct
from abc import abstractmethod
from collections import deque
from itertools import chain
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp.methods import Method, encode_method
from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import (
    CHANNEL,
    LAST_RESORT,
    AmqpClient,
    AmqpOwner,
    Closed,
    Content,
    Incoming,
    ReconnectState,
)
from adapters.amqp.remote.convert import incoming
from adapters.link.contract import (
    Delivery,
    LinkError,
    SourceInfo,
    SourceListener,
    SourceReport,
    fresh_serials,
)
from adapters.link.control import Control
from adapters.link.specs import SourceSpec
from adapters.transport.client_end import ClientEnd
from broker.model.names import buffer_name

MAX_PREFETCH: Final = 65_535
POLL_SECONDS: Final = 1.0

_ACK: Final = struct.Struct(">BHIIQBB")
_POLLS_PER_REBINDING: Final = 10  # and one more for every few bindings
_BINDINGS_PER_POLL: Final = 10
# Between looks for deliveries that are due. They end, since a consumer behind a single active one gets none.
_PAUSES: Final = tuple(0.001 * 2**step for step in range(11))


class AmqpConsumer(ClientEnd[AmqpClient], AmqpOwner):
    """The base of the sources: a connection, its consumers, the unsettled deliveries, and a bound on their bytes."""

    _listener: SourceListener

    def __init__(self, state: ReconnectState, spec: SourceSpec) -> None:
        super().__init__(spec.link)
        self._state = state
        self._spec = spec
        self._link_state = state.links[spec.link]
        self._queue = spec.queue or spec.stream or buffer_name(state.local_site.site, spec.lasting_name)
        self._new_queue = topology.NewQueue(state, spec.lasting_name, self._queue)
        self._loop = asyncio.get_running_loop()
        self._base = next(fresh_serials())  # plus a delivery tag gives a serial
        self._unsettled: dict[int, int] = {}  # by serial and in order, the size of each
        self._bytes = 0
        self._most_bytes = state.local_site.unasked_bytes()
        self._waiting = 0  # at the broker, as far as is known
        self._trouble = ""
        self._acks: list[bytes] = []  # not yet written
        self._released: list[int] = []  # the serials that those are for
        self._arrivals: deque[tuple[int, float]] = deque()  # the last serial of each read, and its time
        self._changing = asyncio.Lock()  # for starting and cancelling consumers
        self.counts_returns = False
        self.has_seen_returns = self.is_returning = False

    def close(self) -> None:
        if self.is_open:
            self._acknowledge()
        super().close()

    def lost(self, error: LinkError) -> None:
        if self.is_open:
            self.close()
            self._listener.failed(error)

    def received(self, batch: Incoming) -> None:
        if not batch.contents:
            return
        base = self._base
        sizes = {base + tag: len(properties) + len(body) for tag, _, _, properties, body in batch.contents}
        self._unsettled.update(sizes)
        self.is_returning = batch.has_returns
        if batch.has_returns:
            self.counts_returns = self.has_seen_returns = True
        self._bytes += sum(sizes.values())
        self._arrivals.append((base + batch.contents[-1][0], self._loop.time()))
        if self._bytes >= self._most_bytes:  # a prefetch counts only messages
            self.connection.set_reading(False)
        self._waiting = max(self._waiting - len(batch.contents), 0)
        self._new_queue.record_used()
        self._take(batch.contents)

    def report(self) -> SourceReport:
        oldest_ms = int((self._loop.time() - self._arrivals[0][1]) * 1000) if self._arrivals else 0
        backlog, notice = self._waiting + len(self._unsettled), self._new_queue.unfilled()
        return SourceReport(backlog, oldest_ms, 0, self._trouble, self.connection.is_silent, notice)

    @abstractmethod
    def _take(self, contents: list[Content]) -> None:
        """Passes on the deliveries of one read, which already count as unsettled."""

    async def _connect(self, listener: SourceListener) -> None:
        self.own(await self._state.connect(f"{self.link} from"))
        self.opened(listener)

    def _task_failed(self, error: LinkError) -> None:
        """The connection still works, so the last acknowledgements can go out."""
        self.lost(error)

    def _release(self, serials: list[int]) -> None:
        """Lets go of these deliveries. The next `_acknowledge` tells the broker."""
        unsettled, base = self._unsettled, self._base
        self._bytes -= sum([unsettled.pop(serial) for serial in serials])
        if self._bytes < self._most_bytes:
            self.connection.set_reading(True)
        first = next(filter(base.__lt__, unsettled), 1 << 64)
        while self._arrivals and self._arrivals[0][0] < first:
            self._arrivals.popleft()
        self._released += serials
        acks = self._acks
        acks += [_ack(CHANNEL, serial - base, False) for serial in serials if serial > first]
        if (last := max([serial for serial in serials if serial < first], default=base)) > base:
            acks.append(_ack(CHANNEL, last - base, True))
        if probe := self.connection.probe_channel:
            acks += [_ack(probe, base - serial, False) for serial in serials if serial < base]

    def _acknowledge(self) -> None:
        acks, self._acks, self._released = self._acks, [], []
        self.connection.write(b"".join(acks))

    async def _set_prefetch(self, prefetch: int) -> None:
        """It holds for the next consumer."""
        await self.connection.call(Method.BASIC_QOS, 0, prefetch, False)

    async def _start_consumer(self, number: int, arguments: dict[str, Any]) -> None:
        name = consumer_tag(number)
        await self.connection.call(Method.BASIC_CONSUME, self._queue, name, False, False, False, False, arguments)

    async def _cancel_consumer(self, number: int) -> None:
        await self.connection.call(Method.BASIC_CANCEL, consumer_tag(number), False)

    async def _spend_credit(self, prefetch: int, since: int) -> None:
        """Waits until the consumer whose serials start at `since` is full, or the queue has nothing more for it.

        A quorum queue counts a delivery that meets its consumer's cancel as a return. It acts on an acknowledgement
        only once that is on its disk, so a round trip alone does not show that none is under way.
        """
        for pause in _PAUSES:
            if sum(serial >= since for serial in chain(self._unsettled, self._released)) >= prefetch:
                return
            self._waiting = await topology.depth(self.connection, self._queue)
            if not self._waiting:
                return
            await asyncio.sleep(pause)

    async def _find_whether_returns_count(self) -> bool:
        """Call it with a consumer. A queue that counts returns is never auto-delete, so the consumer may then go."""
        self.counts_returns = self.counts_returns or await self.connection.ignores_exclusive(self._queue)
        return self.counts_returns


class QueueSource(AmqpConsumer):
    """Consumes from a queue there, which may be the link's own buffer on an exchange.

    It starts with a prefetch of one, and then fits that to the size of the messages. Not reading would bound memory
    too, but RabbitMQ then drops the connection, and a quorum queue gives up on a message that has come back twenty
    times.
    """

    buffer: topology.Buffer | None = None

    def __init__(self, state: ReconnectState, spec: SourceSpec) -> None:
        super().__init__(state, spec)
        self._window = 0
        self._early: list[Delivery] = []  # came before the first `set_credit`
        self._prefetch = 0
        self._consumers = 0
        self._since = 0  # the first serial of the current consumer
        self._last = 0
        self._is_replacing = self._is_suspending = False  # either withholds the acknowledgements

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self._connect(listener)
        spec, connection, warning = self._spec, self.connection, ""
        if spec.exchange is None:
            if await topology.ensure_queue(connection, self._queue, {}):
                self._new_queue.record_made()
        else:
            warning = await self._open_buffer(spec.exchange)
        self._waiting = await topology.depth(connection, self._queue)
        if self._link_state.was_refused:  # or the link would seem to work again at each try
            self._prefetch = 1
            await self._consume_first()
        self.in_background(self._poll())
        return SourceInfo(connection.location_of(spec), warning=warning)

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
            if not self._is_replacing:  # or it is full
                await self._spend_credit(self._prefetch, self._since)
            if self._prefetch and await self._find_whether_returns_count():
                await self._cancel_consumer(self._consumers)
                self._prefetch, self._is_replacing = 0, False
            self._waiting = await topology.depth(self.connection, self._queue)
            self._is_suspending = False
            self._acknowledge_if_steady()
            return not self._prefetch

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def settle(self, serials: list[int]) -> None:
        if not self.is_open or not serials:
            return
        self._link_state.was_overfull = False
        self._fit_prefetch()
        self._release(serials)
        self._acknowledge_if_steady()

    def close(self) -> None:
        if self.is_open:
            self._link_state.was_overfull |= self._bytes >= self._most_bytes
        super().close()

    def _take(self, contents: list[Content]) -> None:
        base = self._base
        deliveries = [
            Delivery(base + tag, incoming(exchange, key, properties, body))
            for tag, exchange, key, properties, body in contents
        ]
        self._last = max(self._last, deliveries[-1].serial)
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
        checkpoint = f"amqp bindings {self._state.remote.name} {connection.url.vhost} {self._queue}"
        self.buffer = topology.Buffer(connection, self._queue, self._state.local_site.checkpoints, checkpoint)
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
            self._link_state.was_refused = not self.counts_returns
            await self._consume()
            self._link_state.was_refused = False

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
        fitting = max(min(self._state.local_site.source_bytes() * count // max(self._bytes, 1), self._window), 1)
        if self._link_state.was_overfull:  # a small message must not open it wide for the large ones again
            fitting = min(fitting, 2 * count)
        if fitting != count and (fitting == self._window or not count / 2 < fitting < count * 2):
            self._prefetch, self._since = fitting, self._last + 1
            self._is_replacing = True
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
            self._acknowledge_if_steady()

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

    def _acknowledge_if_steady(self) -> None:
        """An acknowledgement is credit, which a consumer that is about to go must not get."""
        if not self._is_replacing and not self._is_suspending:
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
            if self._trouble or polls >= _POLLS_PER_REBINDING + len(self.buffer.wanted) // _BINDINGS_PER_POLL:
                polls = 0
                self.buffer.doubt()
            try:
                await topology.require_exchange(self.connection, self._spec.exchange or "")
                await self.buffer.mend()
            except Closed as refusal:
                self._trouble = str(refusal)
            else:
                self._trouble = ""


def consumer_tag(number: int) -> bytes:
    return b"crossdock-%d" % number


def _ack(channel: int, tag: int, multiple: bool) -> bytes:
    return _ACK.pack(frames.METHOD, channel, 13, Method.BASIC_ACK, tag, multiple, frames.END_BYTE)
