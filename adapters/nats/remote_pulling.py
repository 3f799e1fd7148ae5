"""A source on a JetStream stream.

JetStream sends new messages ahead of those that an earlier connection left unacknowledged. So `open` first gathers
all of those, and a delivery that goes missing later ends the connection.
"""

import asyncio
import time
from collections import OrderedDict, deque
from typing import Final

from msgspec import Struct

from adapters.ends.contract import Parcel, Report, SourceListener, Supply, WayDown, fresh_serials
from adapters.ends.dialling import peer_text
from adapters.ends.specs import SourceSpec
from adapters.nats.codec import HEADER_VERSION, MAX_HEADER_BLOCK, Publish
from adapters.nats.convert import to_message
from adapters.nats.remote_api import Api, ConsumerInfo
from adapters.nats.remote_connection import publish_bytes
from adapters.nats.remote_consumer import Consumer
from adapters.nats.remote_end import End, Server, without_commands
from adapters.nats.remote_subjects import Matcher
from broker.message import Message

_PULL_BYTES: Final = 4 << 20
_MOST_PULL_BYTES: Final = 128 << 20
_RECALL_PULL_SECONDS: Final = 0.5
_POLL_SECONDS: Final = 0.05
_ACK: Final = b"+ACK"
_IN_PROGRESS: Final = b"+WPI"
_SPARE_SETTLED: Final = 10_000

# Sequence numbers and times of what a link settled lately, for when the acknowledgement is lost. It outlives a source.
Settled = OrderedDict[tuple[int, int], None]


class _Delivery(Struct, gc=False):
    sequence: int
    stamp: int  # when the stream stored it, in nanoseconds
    reply: bytes
    message: Message


class StreamSource(End):
    _listener: SourceListener
    _consumer: Consumer

    def __init__(self, server: Server, spec: SourceSpec, settled: Settled) -> None:
        super().__init__(server, spec.link, spec.stream)
        assert spec.stream is not None
        self._spec = spec
        self._stream = spec.stream
        self._settled = settled
        self._wanted = Matcher(spec.keys or (b"#",))
        self._serials = fresh_serials()
        self._held: dict[int, _Delivery] = {}  # all that is unacknowledged, by sequence number
        self._waiting: deque[_Delivery] = deque()
        self._passed_on: dict[int, _Delivery] = {}  # by serial
        self._out: list[bytes] = []
        self._window = 0
        self._newest = 0
        self._next_delivery: int | None = None  # None while gathering
        self._undelivered = 0
        self._pulls = 0
        self._pull_left = 0  # how many the open request may still bring
        self._pull_bytes = _PULL_BYTES
        self._pull_ended = asyncio.Event()
        self._pull_has_brought = False

    async def open(self, listener: SourceListener) -> Supply:
        self._listener = listener
        await self.connect()
        connection = self.connection
        self._pull_bytes = max(_PULL_BYTES, connection.max_payload + MAX_HEADER_BLOCK)
        self._consumer = Consumer(self.server, self._spec, Api(connection, self._stream))
        connection.subscribe(connection.inbox + b".*", self._take)
        info = await self._outwait_old_requests(await self._consumer.prepare())
        if info.num_ack_pending:
            info = await self._gather(info)
        self._held = dict(sorted(self._held.items()))
        self._waiting.extend(self._held.values())
        self._newest, self._undelivered = info.delivered.stream_seq, info.num_pending
        self._next_delivery = info.delivered.consumer_seq + 1
        self.opened(listener)
        self._note_done()
        self.keep_running(self._watch())
        return Supply(self.place)

    def allow(self, window: int) -> None:
        self._window = window
        self.read_ended()

    def settle(self, serials: list[int]) -> None:
        if not self.is_open:
            return
        settled = self._settled
        for serial in serials:
            if (delivery := self._passed_on.pop(serial, None)) is not None:
                del self._held[delivery.sequence]
                settled[delivery.sequence, delivery.stamp] = None
                self._out.append(publish_bytes(delivery.reply, body=_ACK))
        while len(settled) > self._spec.window + _SPARE_SETTLED:
            settled.popitem(last=False)
        self._note_done()
        self.read_ended()

    def report(self) -> Report:
        oldest = next(iter(self._held.values()), None)
        age_ms = 0 if oldest is None else max(time.time_ns() - oldest.stamp, 0) // 1_000_000
        return Report(self._undelivered + len(self._held), age_ms, is_silent=self.connection.is_silent)

    def read_ended(self) -> None:
        if self.is_open and not self._pull_left and self._window > len(self._held):
            self._pull(self._window - len(self._held), self.server.remote.heartbeat)
        self._flush()
        room = min(self._window - len(self._passed_on), len(self._waiting))
        if room > 0 and self.is_open:
            batch = {next(self._serials): self._waiting.popleft() for _ in range(room)}
            self._passed_on.update(batch)
            self._listener.arrived([Parcel(serial, delivery.message) for serial, delivery in batch.items()])

    async def _outwait_old_requests(self, info: ConsumerInfo) -> ConsumerInfo:
        """Those of a connection that the server still thinks open would swallow messages, until they expire."""
        remote, loop = self.server.remote, asyncio.get_running_loop()
        deadline = loop.time() + remote.heartbeat + remote.timeout
        while info.num_waiting:
            if loop.time() > deadline:
                raise WayDown(f"another client reads from the consumer {self._consumer.name}")
            await asyncio.sleep(max(_POLL_SECONDS, remote.heartbeat / 10))
            info = await self._consumer.info()
        return info

    async def _gather(self, info: ConsumerInfo) -> ConsumerInfo:
        await self._consumer.recall()
        loop = asyncio.get_running_loop()
        progressed_at = loop.time()
        while (missing := info.num_ack_pending - len(self._held)) > 0:
            before = len(self._held)
            self._pull(info.num_ack_pending, _RECALL_PULL_SECONDS)
            self._flush()
            ended = loop.create_task(self._pull_ended.wait())
            try:
                await self.connection.wait_for(ended)
            finally:
                ended.cancel()
            info = await self._consumer.info()
            if len(self._held) > before or info.num_ack_pending - before < missing:
                progressed_at = loop.time()
            elif loop.time() - progressed_at > self.server.remote.timeout:
                raise WayDown(f"the consumer {self._consumer.name} does not resend {missing} unacknowledged messages")
        return await self._consumer.resume()

    async def _watch(self) -> None:
        """A deleted consumer looks idle, and a change of leader loses a request without a word."""
        while True:
            pull = self._pulls, self._pull_left
            await asyncio.sleep(self.server.remote.heartbeat)
            self._out += [publish_bytes(delivery.reply, body=_IN_PROGRESS) for delivery in self._held.values()]
            self._flush()
            info = await self._consumer.info()
            self._undelivered = info.num_pending
            if self._pull_left and pull == (self._pulls, self._pull_left) and not info.num_waiting:
                self._pull_left = 0
                self.read_ended()
            self._note_done()

    def _pull(self, count: int, seconds: float) -> None:
        self._pulls += 1
        self._pull_left, self._pull_has_brought = count, False
        self._pull_ended.clear()
        request = b'{"batch":%d,"max_bytes":%d,"expires":%d}' % (count, self._pull_bytes, seconds * 1e9)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._consumer.name}".encode()
        self._out.append(publish_bytes(subject, b"%b.%d" % (self.connection.inbox, self._pulls), body=request))

    def _flush(self) -> None:
        if self._out:
            self.connection.write(b"".join(self._out))
            self._out.clear()

    def _note_done(self) -> None:
        self._consumer.note_done(next(iter(self._held), self._newest + 1) - 1)

    def _take(self, publish: Publish) -> None:
        reply = publish.reply
        if not reply:
            self._take_status(publish)
            return
        # $JS.ACK.[domain.account.]stream.consumer.tries.sequence.delivery.stamp.undelivered[.token]
        tokens = reply.split(b".")
        try:
            sequence, number, stamp, self._undelivered = map(int, tokens[5:] if len(tokens) == 9 else tokens[7:11])
        except ValueError:
            return  # not from JetStream
        self._pull_left, self._pull_has_brought = max(self._pull_left - 1, 0), True
        if not self._pull_left:
            self._pull_ended.set()
        if self._next_delivery is not None:
            if number > self._next_delivery:
                self.connection.fail(WayDown(f"a delivery of the consumer {self._consumer.name} went missing"))
                return
            self._next_delivery = number + 1
        self._newest = max(self._newest, sequence)
        if sequence in self._held:  # its acknowledgement is overdue
            return
        publish.reply, publish.headers = b"", without_commands(publish.headers)
        message = to_message(publish)
        if (sequence, stamp) in self._settled or not (self._consumer.is_exact or self._wanted.matches(message.key)):
            self._out.append(publish_bytes(reply, body=_ACK))
            return
        self.server.echoes.recognise(message)
        message.persistent = True
        if not message.id:  # with the time, since a stream that is made anew counts from 1 again
            message.id, message.amended = b"%b-%d-%x" % (self._stream.encode(), sequence, stamp), True
        delivery = self._held[sequence] = _Delivery(sequence, stamp, reply, message)
        if self._next_delivery is not None:
            self._waiting.append(delivery)

    def _take_status(self, publish: Publish) -> None:
        status = publish.headers.partition(b"\r\n")[0].removeprefix(HEADER_VERSION).strip().decode(errors="replace")
        if not publish.subject.endswith(b".%d" % self._pulls) or status.startswith("100"):
            return
        if "MaxBytes" in status and "Message Size" in status and self._pull_bytes < _MOST_PULL_BYTES:
            if not self._pull_has_brought:  # stored when the server allowed more
                self._pull_bytes *= 2
        elif not status.startswith(("404", "408")) and "Batch Completed" not in status:
            is_gone = status.startswith("503") or "Deleted" in status
            what = "was deleted, or does not answer" if is_gone else f"says: {peer_text(status)}"
            self.connection.fail(WayDown(f"the consumer {self._consumer.name} {what}"))
            return
        self._pull_left = 0
        self._pull_ended.set()
