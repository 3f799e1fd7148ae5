"""Taking messages from a queue at a remote broker, or from an exchange there through a buffer."""

import asyncio
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp import remote_topology as topology
from adapters.amqp.methods import Method
from adapters.amqp.remote_connection import Closed, Connection, Dial
from adapters.amqp.remote_convert import incoming
from adapters.amqp.remote_frames import CHANNEL, Batch
from adapters.ends.contract import Parcel, Place, Report, SourceListener, Supply, WayDown, fresh_serials
from adapters.ends.home import Home
from adapters.ends.local import BYTES_IN_FLIGHT, buffer_name
from adapters.ends.specs import SourceSpec

MAX_PREFETCH: Final = 65_535
POLL_SECONDS: Final = 1.0

_MOST_BYTES: Final = 2 * BYTES_IN_FLIGHT
_POLLS_PER_REBINDING: Final = 10  # and one more for every few bindings
_BINDINGS_PER_POLL: Final = 10
_ACK: Final = struct.Struct(">BHIIQBB")


class Consumer(ABC):
    """What sources share: the connection, the deliveries that are not settled, and a bound on their bytes."""

    _listener: SourceListener
    _connection: Connection

    def __init__(self, dial: Dial, remote: str, home: Home, spec: SourceSpec) -> None:
        self._dial = dial
        self._remote = remote
        self._home = home
        self._spec = spec
        self._loop = asyncio.get_running_loop()
        self._base = next(fresh_serials())  # plus a delivery tag gives a serial
        self._unsettled: dict[int, int] = {}  # by serial and in order, the size of each
        self._bytes = 0
        self._arrivals: deque[tuple[int, float]] = deque()  # the last serial of each read, and its time
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_open = False

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._connection.close()
            for task in self._tasks:
                task.cancel()

    def lost(self, error: WayDown) -> None:
        if self._is_open:
            self.close()
            self._listener.failed(error)

    @abstractmethod
    def received(self, batch: Batch) -> None: ...

    async def _connect(self, listener: SourceListener) -> None:
        self._listener = listener
        self._connection = await self._dial(f"{self._spec.link} from")
        self._connection.owner, self._is_open = self, True

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.lost(error if isinstance(error, WayDown) else WayDown(f"internal error: {type(error).__name__}"))
                if not isinstance(error, WayDown):
                    raise error

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)

    def _hold(self, batch: Batch) -> None:
        base = self._base
        sizes = {base + tag: len(properties) + len(body) for tag, _, _, properties, body in batch.contents}
        self._unsettled.update(sizes)
        self._bytes += sum(sizes.values())
        self._arrivals.append((base + batch.contents[-1][0], self._loop.time()))
        if self._bytes >= _MOST_BYTES:  # a prefetch counts only messages
            self._connection.set_reading(False)

    def _release(self, serials: list[int]) -> bytes:
        """Returns the frames that acknowledge them."""
        unsettled, base = self._unsettled, self._base
        self._bytes -= sum([unsettled.pop(serial) for serial in serials])
        if self._bytes < _MOST_BYTES:
            self._connection.set_reading(True)
        first = next(iter(unsettled), 1 << 64)
        while self._arrivals and self._arrivals[0][0] < first:
            self._arrivals.popleft()
        acks = [(serial, False) for serial in serials if serial > first]
        if len(acks) < len(serials):
            acks.append((max([serial for serial in serials if serial < first]), True))
        start = (frames.METHOD, CHANNEL, 13, Method.BASIC_ACK)
        return b"".join([_ACK.pack(*start, serial - base, multiple, frames.END_BYTE) for serial, multiple in acks])

    def _oldest_ms(self) -> int:
        return int((self._loop.time() - self._arrivals[0][1]) * 1000) if self._arrivals else 0


@dataclass(slots=True)
class Lessons:
    """What one attempt leaves to the next."""

    was_overfull: bool = False
    was_refused: bool = False  # it asked to consume, and was not granted that


class QueueSource(Consumer):
    """Starts with a prefetch of one, and then fits it to the size of the messages.

    Not reading would bound memory too, but RabbitMQ then drops the connection, and a quorum queue gives up on a
    message that has come back twenty times.
    """

    buffer: topology.Buffer | None = None

    def __init__(self, dial: Dial, remote: str, home: Home, spec: SourceSpec, lessons: Lessons) -> None:
        super().__init__(dial, remote, home, spec)
        self._lessons = lessons
        self._queue = spec.queue or buffer_name(home.site, spec.link)
        self._window = 0
        self._early: list[Parcel] = []  # came before the first `allow`
        self._prefetch = 0
        self._consumers = 0
        self._since = 0  # the first serial of the current consumer
        self._last = 0
        self._withheld: list[bytes] | None = None  # acknowledgements, while the consumer is being replaced
        self._waiting = 0
        self._trouble = ""

    async def open(self, listener: SourceListener) -> Supply:
        await self._connect(listener)
        spec, connection, warning = self._spec, self._connection, ""
        if spec.exchange is None:
            await topology.ensure_queue(connection, self._queue, {})
        else:
            warning = await self._open_buffer(spec.exchange)
        self._waiting = await topology.depth(connection, self._queue)
        if self._lessons.was_refused:  # or the link would seem to work again at each try
            self._prefetch = 1
            await self._consume_first()
        self._in_background(self._poll())
        return Supply(Place(self._remote, connection.url.vhost, spec.exchange), warning=warning)

    def allow(self, window: int) -> None:
        """A consumer stays through a 0: cancelling it would delete an auto-delete queue."""
        if not window or not self._is_open:
            return
        self._window = min(window, MAX_PREFETCH)
        if not self._prefetch:
            self._prefetch = 1
            self._in_background(self._consume_first())
        elif self._early:
            early, self._early = self._early, []
            self._hand_over(early)

    def settle(self, serials: list[int]) -> None:
        if not self._is_open or not serials:
            return
        self._lessons.was_overfull = False
        self._fit_prefetch()
        acks = self._release(serials)
        if self._withheld is None:
            self._connection.write(acks)
        else:
            self._withheld.append(acks)

    def report(self) -> Report:
        backlog = self._waiting + len(self._unsettled)
        return Report(backlog, self._oldest_ms(), 0, self._trouble, self._connection.is_silent)

    def close(self) -> None:
        if self._is_open:
            self._lessons.was_overfull |= self._bytes >= _MOST_BYTES
            self._stop_withholding()
        super().close()

    def received(self, batch: Batch) -> None:
        if not batch.contents:
            return
        self._hold(batch)
        base = self._base
        parcels = [
            Parcel(base + tag, incoming(exchange, key, properties, body))
            for tag, exchange, key, properties, body in batch.contents
        ]
        self._last = parcels[-1].serial
        self._waiting = max(self._waiting - len(parcels), 0)
        if not self._window:
            self._early += parcels
            return
        if not self._lessons.was_overfull:
            self._fit_prefetch()
        self._hand_over(parcels)

    def _hand_over(self, parcels: list[Parcel]) -> None:
        self._listener.arrived(parcels)

    async def _open_buffer(self, exchange: str) -> str:
        spec, connection = self._spec, self._connection
        await topology.require_exchange(connection, exchange)
        bookmark = f"amqp bindings {self._remote} {connection.url.vhost} {self._queue}"
        self.buffer = topology.Buffer(connection, self._queue, self._home.bookmarks, bookmark)
        warning = await self.buffer.declare(spec.buffer)
        return await self._bind(self.buffer, exchange) or warning

    async def _bind(self, buffer: topology.Buffer, exchange: str) -> str:
        """Returns a warning, if there is one."""
        keys = self._spec.keys
        await buffer.set_bindings(topology.Binding(exchange, key) for key in keys or (b"#",))
        if not keys and await topology.is_direct(self._connection, exchange):
            return f"{exchange!r} is a direct exchange, which cannot be copied whole: list its keys under `key`"
        return ""

    async def _consume_first(self) -> None:
        self._lessons.was_refused = True
        await self._consume()
        self._lessons.was_refused = False

    async def _consume(self) -> None:
        self._consumers += 1
        name = b"crossdock-%d" % self._consumers
        await self._connection.call(Method.BASIC_QOS, 0, self._prefetch, False)
        await self._connection.call(Method.BASIC_CONSUME, self._queue, name, False, False, False, False, {})

    def _fit_prefetch(self) -> None:
        """A new prefetch takes a new consumer. Order holds if the old one has no credit left, and gets none."""
        count = len(self._unsettled)
        if count != self._prefetch or self._withheld is not None or next(iter(self._unsettled)) < self._since:
            return
        fitting = max(min(BYTES_IN_FLIGHT * count // max(self._bytes, 1), self._window), 1)
        if fitting != count and (fitting == self._window or not count / 2 < fitting < count * 2):
            self._prefetch, self._since, self._withheld = fitting, self._last + 1, []
            self._in_background(self._replace_consumer())

    async def _replace_consumer(self) -> None:
        old = b"crossdock-%d" % self._consumers
        await self._consume()
        await self._connection.call(Method.BASIC_CANCEL, old, False)
        self._stop_withholding()

    def _stop_withholding(self) -> None:
        acks, self._withheld = self._withheld, None
        if acks:
            self._connection.write(b"".join(acks))

    async def _poll(self) -> None:
        polls = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            polls += 1
            self._waiting = await topology.depth(self._connection, self._queue)
            if self.buffer is None:
                continue
            if self._trouble or polls >= _POLLS_PER_REBINDING + self.buffer.size // _BINDINGS_PER_POLL:
                polls = 0
                self.buffer.doubt()
            try:
                await topology.require_exchange(self._connection, self._spec.exchange or "")
                await self.buffer.mend()
            except Closed as refusal:
                self._trouble = str(refusal)
            else:
                self._trouble = ""
