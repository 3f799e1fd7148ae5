"""What the sources at a remote broker share."""

import asyncio
import struct
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp.methods import Method
from adapters.amqp.remote.connection import CHANNEL, AmqpClient, AmqpOwner, Content, Dial, Incoming, ReconnectState
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import LinkError, SourceListener, SourceReport, fresh_serials
from adapters.link.local.queue import BYTES_IN_FLIGHT
from adapters.link.specs import SourceSpec
from adapters.transport.client_end import ClientEnd
from broker.model.names import buffer_name

MAX_PREFETCH: Final = 65_535
POLL_SECONDS: Final = 1.0
MOST_BYTES: Final = 2 * BYTES_IN_FLIGHT

_ACK: Final = struct.Struct(">BHIIQBB")


@dataclass(eq=False, repr=False)
class AmqpConsumer(ClientEnd[AmqpClient], AmqpOwner):
    """The base of the sources: a connection, its consumers, the unsettled deliveries, and a bound on their bytes."""

    _dial: Dial
    _remote: str
    _local_site: LocalSite
    _spec: SourceSpec
    _state: ReconnectState
    _listener: SourceListener = field(init=False)

    def __post_init__(self) -> None:
        spec = self._spec
        super().__init__(spec.link)
        self._queue = spec.queue or spec.stream or buffer_name(self._local_site.site, spec.lasting_name)
        self._loop = asyncio.get_running_loop()
        self._base = next(fresh_serials())  # plus a delivery tag gives a serial
        self._unsettled: dict[int, int] = {}  # by serial and in order, the size of each
        self._bytes = 0
        self._waiting = 0  # at the broker, as far as is known
        self._acks: list[bytes] = []  # not yet written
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
        if batch.contents:
            self._hold(batch)
            self._waiting = max(self._waiting - len(batch.contents), 0)
            self._take(batch.contents)

    def report(self) -> SourceReport:
        oldest_ms = int((self._loop.time() - self._arrivals[0][1]) * 1000) if self._arrivals else 0
        return SourceReport(self._waiting + len(self._unsettled), oldest_ms, is_silent=self.connection.is_silent)

    @abstractmethod
    def _take(self, contents: list[Content]) -> None:
        """Passes on the deliveries of one read, which already count as unsettled."""

    async def _connect(self, listener: SourceListener) -> None:
        self.own(await self._dial(f"{self.link} from"))
        self.opened(listener)

    def _task_failed(self, error: LinkError) -> None:
        """The connection still works, so the last acknowledgements can go out."""
        self.lost(error)

    def _hold(self, batch: Incoming) -> None:
        base = self._base
        sizes = {base + tag: len(properties) + len(body) for tag, _, _, properties, body in batch.contents}
        self._unsettled.update(sizes)
        self.is_returning = batch.has_returns
        if batch.has_returns:
            self.counts_returns = self.has_seen_returns = True
        self._bytes += sum(sizes.values())
        self._arrivals.append((base + batch.contents[-1][0], self._loop.time()))
        if self._bytes >= MOST_BYTES:  # a prefetch counts only messages
            self.connection.set_reading(False)

    def _release(self, serials: list[int]) -> None:
        """Lets go of these deliveries. The next `_acknowledge` tells the broker."""
        unsettled, base = self._unsettled, self._base
        self._bytes -= sum([unsettled.pop(serial) for serial in serials])
        if self._bytes < MOST_BYTES:
            self.connection.set_reading(True)
        first = next(filter(base.__lt__, unsettled), 1 << 64)
        while self._arrivals and self._arrivals[0][0] < first:
            self._arrivals.popleft()
        acks = self._acks
        acks += [_ack(CHANNEL, serial - base, False) for serial in serials if serial > first]
        if (last := max([serial for serial in serials if serial < first], default=base)) > base:
            acks.append(_ack(CHANNEL, last - base, True))
        if probe := self.connection.probe_channel:
            acks += [_ack(probe, base - serial, False) for serial in serials if serial < base]

    def _acknowledge(self) -> None:
        acks, self._acks = self._acks, []
        self.connection.write(b"".join(acks))

    async def _set_prefetch(self, prefetch: int) -> None:
        """It holds for the next consumer."""
        await self.connection.call(Method.BASIC_QOS, 0, prefetch, False)

    async def _start_consumer(self, number: int, arguments: dict[str, Any]) -> None:
        name = consumer_tag(number)
        await self.connection.call(Method.BASIC_CONSUME, self._queue, name, False, False, False, False, arguments)

    async def _cancel_consumer(self, number: int) -> None:
        await self.connection.call(Method.BASIC_CANCEL, consumer_tag(number), False)

    async def _find_whether_returns_count(self) -> bool:
        """Call it with a consumer. A queue that counts returns is never auto-delete, so the consumer may then go."""
        self.counts_returns = self.counts_returns or await self.connection.ignores_exclusive(self._queue)
        return self.counts_returns


def consumer_tag(number: int) -> bytes:
    return b"crossdock-%d" % number


def _ack(channel: int, tag: int, multiple: bool) -> bytes:
    return _ACK.pack(frames.METHOD, channel, 13, Method.BASIC_ACK, tag, multiple, frames.END_BYTE)
