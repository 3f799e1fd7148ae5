"""A source on a JetStream stream.

JetStream sends new messages ahead of those that an earlier connection left unacknowledged. So `open` first gathers
all of those, and a delivery that goes missing later ends the connection.
"""

import asyncio
import itertools
import time
from collections import deque
from typing import Final

from msgspec import Struct

from adapters.link.contract import Delivery, LinkError, SourceInfo, SourceListener, SourceReport, fresh_serials
from adapters.link.specs import SourceSpec
from adapters.nats.codec import HEADER_VERSION, MAX_HEADER_BLOCK, Publish
from adapters.nats.convert import to_message
from adapters.nats.remote.connection import publish_bytes
from adapters.nats.remote.end import SERVER_RECORD, NatsEnd, ReconnectState, is_delete_marker, without_commands
from adapters.nats.remote.jetstream_api import ConsumerInfo, JetStreamApi
from adapters.nats.remote.jetstream_consumer import DurableConsumer, StreamProgress, StreamReconnectState
from adapters.nats.subjects import Matcher
from adapters.transport.client import peer_text
from broker.model.message import Message

_PULL_BYTES: Final = 4 << 20
_MOST_PULL_BYTES: Final = 128 << 20
_RECALL_PULL_SECONDS: Final = 0.5
_POLL_SECONDS: Final = 0.05
_ACK: Final = b"+ACK"
_IN_PROGRESS: Final = b"+WPI"
_SPARE_SETTLED: Final = 10_000
# A link that keeps up looks at the stream only this rarely, which saves bytes on a metered line.
_HEARTBEATS_PER_INSPECTION: Final = 12
_EMPTY_PULL: Final = b'{"batch":1,"max_bytes":1,"expires":1000000}'  # no message is so small


class _Held(Struct, gc=False):
    sequence: int
    stamp: int  # when the stream stored it, in nanoseconds
    reply: bytes
    message: Message


class StreamSource(NatsEnd):
    """Pulls from a JetStream stream through the link's durable consumer."""

    _listener: SourceListener
    _api: JetStreamApi
    _consumer: DurableConsumer

    def __init__(self, state: ReconnectState, spec: SourceSpec, stream_state: StreamReconnectState) -> None:
        super().__init__(state, spec)
        self._spec = spec
        self._progress = StreamProgress(state.local_site, state.remote.name, spec, stream_state)
        self._settled = stream_state.settled
        self._wanted = Matcher(spec.keys or (b"#",))
        self._serials = fresh_serials()
        self._held: dict[int, _Held] = {}  # all that is unacknowledged, by sequence number
        self._waiting: deque[_Held] = deque()
        self._passed_on: dict[int, _Held] = {}  # by serial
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
        self._is_behind = True  # a message may have had to wait in the stream
        self._is_paused = False  # at the server
        self._schedules: set[int] = set()  # those that gathering found, and left unacknowledged
        self._doubts = 0  # how many deliveries were data only if the settings are still those that we know
        self._doubt = asyncio.Event()  # one such is held, and nothing is passed on until they are checked

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self.connect()
        connection = self.connection
        asked = min(_PULL_BYTES, self.state.local_site.source_bytes())
        self._pull_bytes = max(asked, connection.max_payload + MAX_HEADER_BLOCK)
        self._api = JetStreamApi(connection, self._stream)
        consumer = self._consumer = DurableConsumer(self.state, self._spec, self._api, self._progress)
        connection.subscribe(connection.inbox + b".*", self._take)
        info = await self._outwait_old_requests(await consumer.prepare())
        if info.num_ack_pending:
            info = await self._gather(info)
        stream = await self._api.stream_info()
        self._progress.open(stream, consumer, info.delivered.stream_seq, self._held)
        self._held = dict(sorted(self._held.items()))
        self._waiting.extend(self._held.values())
        self._newest, self._undelivered = info.delivered.stream_seq, info.num_pending
        self._next_delivery = info.delivered.consumer_seq + 1
        self._is_paused = info.paused
        self._save_position()
        self.opened(listener)
        self.in_background(self._watch())
        self.in_background(self._check_doubts())
        if consumer.inactive_seconds:
            self.in_background(self._keep_active())
        if not consumer.inactive_seconds or stream.config.retention != "interest":
            return SourceInfo(self.place)
        warning = (
            f"the stream {self._stream!r} discards the link's backlog once the link is away for"
            f" {consumer.inactive_seconds:g} s; remove `inactive_threshold` from its consumer limits"
        )
        return SourceInfo(self.place, warning=warning)

    def close(self) -> None:
        if self.is_open:
            self._save_position()
        super().close()

    def lost(self, error: LinkError) -> None:
        if self.is_open:
            self._save_position()
        super().lost(error)

    def set_credit(self, window: int) -> None:
        self._window = min(window, self._consumer.max_pending)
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
        self._save_position()
        self.read_ended()

    def report(self) -> SourceReport:
        oldest = next(iter(self._held.values()), None)
        age_ms = 0 if oldest is None else max(time.time_ns() - oldest.stamp, 0) // 1_000_000
        trouble = f"the consumer {self._consumer.name} is paused at the server" if self._is_paused else ""
        backlog, progress = self._undelivered + len(self._held), self._progress
        return SourceReport(backlog, age_ms, progress.missed, trouble, self.connection.is_silent, progress.notice())

    def read_ended(self) -> None:
        if self.is_open and not self._pull_left and self._window > len(self._held):
            self._pull(self._window - len(self._held), self.state.remote.heartbeat)
        if not self._pull_left:
            self._is_behind = True
        self._flush()
        room = min(self._window - len(self._passed_on), len(self._waiting))
        if room > 0 and self.is_open and not self._doubt.is_set():
            batch = {next(self._serials): self._waiting.popleft() for _ in range(room)}
            self._passed_on.update(batch)
            self._listener.arrived([Delivery(serial, delivery.message) for serial, delivery in batch.items()])

    async def _outwait_old_requests(self, info: ConsumerInfo) -> ConsumerInfo:
        """Those of a connection that the server still thinks open would swallow messages, until they expire."""
        remote, loop = self.state.remote, asyncio.get_running_loop()
        deadline = loop.time() + remote.heartbeat + remote.timeout
        while info.num_waiting:
            if loop.time() > deadline:
                raise LinkError(f"another client reads from the consumer {self._consumer.name}")
            await asyncio.sleep(max(_POLL_SECONDS, remote.heartbeat / 10))
            info = await self._consumer.info()
        return info

    async def _gather(self, info: ConsumerInfo) -> ConsumerInfo:
        await self._consumer.recall()
        loop = asyncio.get_running_loop()
        progressed_at = loop.time()
        while (missing := info.num_ack_pending - (before := len(self._held) + len(self._schedules))) > 0:
            self._pull(info.num_ack_pending, _RECALL_PULL_SECONDS)
            self._flush()
            ended = loop.create_task(self._pull_ended.wait())
            try:
                await self.connection.wait_behind_messages(ended)
            finally:
                ended.cancel()
            info = await self._consumer.info()
            if len(self._held) + len(self._schedules) > before or info.num_ack_pending - before < missing:
                progressed_at = loop.time()
            elif loop.time() - progressed_at > self.state.remote.timeout:
                raise LinkError(f"the consumer {self._consumer.name} does not resend {missing} unacknowledged messages")
        return await self._consumer.resume()

    async def _watch(self) -> None:
        """A deleted consumer looks idle, and a change of leader loses a request without a word."""
        progress = self._progress
        for beat in itertools.count(1):
            pull = self._pulls, self._pull_left
            await asyncio.sleep(self.state.remote.heartbeat)
            self._out += [publish_bytes(delivery.reply, body=_IN_PROGRESS) for delivery in self._held.values()]
            self._flush()
            is_due = not progress.sees_all and beat % _HEARTBEATS_PER_INSPECTION == 0
            stream = await self._api.stream_info() if is_due or self._is_behind or progress.has_skipped else None
            info = await self._consumer.info()
            self._undelivered, self._is_paused = info.num_pending, info.paused
            if stream is not None and info.delivered.consumer_seq < (self._next_delivery or 0):
                progress.inspect(stream, self._is_behind, is_caught_up=not info.num_pending)
                self._is_behind = not self._pull_left
            if info.num_pending:
                self._is_behind = True
            elif not (self._is_behind or info.num_ack_pending):
                progress.caught_up()
            if self._pull_left and pull == (self._pulls, self._pull_left) and not info.num_waiting:
                self._pull_left = 0
                self.read_ended()
            self._save_position()

    async def _check_doubts(self) -> None:
        """A publisher can send what looks like a schedule, or like a delivery of a consumer with `headers_only`."""
        while True:
            await self._doubt.wait()
            before = self._doubts
            await self._consumer.info()
            config = (await self._api.stream_info()).config
            if config.may_hold_schedules and not self._consumer.stream.config.may_hold_schedules:
                raise LinkError(f"the stream {self._stream!r} has begun to take schedules")
            if self._doubts == before:
                self._doubt.clear()
                self.read_ended()

    async def _keep_active(self) -> None:
        """Else the server would delete the consumer of a link that stands still."""
        while True:
            await asyncio.sleep(max(self._consumer.inactive_seconds / 4, _POLL_SECONDS))
            if not self._pull_left:
                self._request(b"idle", _EMPTY_PULL)
                self._flush()

    def _pull(self, count: int, seconds: float) -> None:
        count = min(count, self._consumer.max_batch)
        self._pulls += 1
        self._pull_left, self._pull_has_brought = count, False
        self._pull_ended.clear()
        request = b'{"batch":%d,"max_bytes":%d,"expires":%d}' % (count, self._pull_bytes, seconds * 1e9)
        self._request(b"%d" % self._pulls, request)

    def _request(self, name: bytes, request: bytes) -> None:
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._consumer.name}".encode()
        self._out.append(publish_bytes(subject, b"%b.%b" % (self.connection.inbox, name), body=request))

    def _flush(self) -> None:
        if self._out:
            self.connection.write(b"".join(self._out))
            self._out.clear()

    def _save_position(self) -> None:
        if (oldest := next(iter(self._held.values()), None)) is None:
            self._progress.save(self._newest, 0, None)
        else:
            self._progress.save(oldest.sequence - 1, len(self._held), oldest.stamp)

    def _take(self, publish: Publish) -> None:
        reply = publish.reply
        if not reply:
            self._take_status(publish)
            return
        # $JS.ACK.[domain.account.]stream.consumer.tries.sequence.delivery.stamp.undelivered[.token]
        tokens = reply.split(b".")
        try:
            tries, sequence, number, stamp, left = map(int, tokens[4:] if len(tokens) == 9 else tokens[6:11])
        except ValueError:
            return  # not from JetStream
        self._undelivered = left
        self._pull_left, self._pull_has_brought = max(self._pull_left - 1, 0), True
        if not self._pull_left:
            self._pull_ended.set()
        if self._next_delivery is not None:
            if number > self._next_delivery:
                self.connection.fail(LinkError(f"a delivery of the consumer {self._consumer.name} went missing"))
                return
            self._next_delivery = number + 1
            if sequence > self._newest:
                self._is_behind = left > 0
                self._progress.received(sequence, stamp)
        self._newest = max(self._newest, sequence)
        if sequence in self._held:  # its acknowledgement is overdue
            return
        if b"\r\nNats-" in publish.headers and self._skips(publish, sequence, tries):
            return
        publish.reply, publish.headers = b"", without_commands(publish.headers)
        message = to_message(publish)
        if (sequence, stamp) in self._settled or not (self._consumer.is_exact or self._wanted.matches(message.key)):
            self._out.append(publish_bytes(reply, body=_ACK))
            return
        self.state.echoes.recognise(message)
        message.persistent = True
        if not message.id:  # with the time, since a stream that is made anew counts from 1 again
            message.id, message.amended = b"%b-%d-%x" % (self._stream.encode(), sequence, stamp), True
        delivery = self._held[sequence] = _Held(sequence, stamp, reply, message)
        if self._next_delivery is not None:
            self._waiting.append(delivery)

    def _skips(self, publish: Publish, sequence: int, tries: int) -> bool:
        """Deals with a record of the server's own. A schedule's message arrives by itself, when it is due."""
        block = publish.headers
        is_like_schedule = b"\r\nNats-Schedule:" in block and b"\r\nNats-Schedule-Target:" in block
        is_schedule = is_like_schedule and self._consumer.stream.config.may_hold_schedules
        if not (is_schedule or is_delete_marker(publish)):
            if is_like_schedule or (not publish.body and b"\r\nNats-Msg-Size:" in block):
                self._doubts += 1
                self._doubt.set()
            return False
        if tries == 1:
            self.state.local_site.drops.count(SERVER_RECORD)
        if not (is_schedule and self._consumer.keeps_schedules):
            self._out.append(publish_bytes(publish.reply, body=_ACK))
        elif self._next_delivery is None:
            self._schedules.add(sequence)
        return True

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
            self.connection.fail(LinkError(f"the consumer {self._consumer.name} {what}"))
            return
        self._pull_left = 0
        self._pull_ended.set()
