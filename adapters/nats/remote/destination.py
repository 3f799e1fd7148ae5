"""Destinations on a NATS server: core, where a PONG is all the answer there is, and JetStream."""

import asyncio
import re
from collections import deque
from typing import Final

from msgspec import DecodeError, msgpack
from xxhash import xxh3_128

from adapters.link.contract import (
    Delivery,
    Destination,
    DestinationInfo,
    DestinationListener,
    HungUpOn,
    LinkError,
    Nack,
    NackReason,
    PoisonSuspected,
    Pushback,
)
from adapters.link.specs import DestinationSpec
from adapters.link.waiting import is_set_within
from adapters.nats import headers
from adapters.nats.codec import HEADER_VERSION, MAX_LINE, Publish
from adapters.nats.convert import from_message
from adapters.nats.remote.connection import publish_bytes
from adapters.nats.remote.end import RESERVED_SUBJECTS, NatsEnd, ReconnectState, without_commands
from adapters.nats.remote.jetstream_api import ApiError, JetStreamApi, decode_answer
from adapters.nats.subjects import Matcher
from adapters.transport.client import Broken, peer_text
from adapters.transport.text import id_text

_LINE_OVERHEAD: Final = 32  # the verb and the sizes
_SHOWN_ID: Final = 200
_LAST_ANSWERS_SECONDS: Final = 5.0
_TOO_LARGE: Final = (10054, 10097)  # for the stream: the message, its headers
_NOT_NOW: Final = (10002, 10060, 10109)  # the account is full, the subject is another stream's, the stream is sealed

_STREAM_BLOCK: Final = HEADER_VERSION + b"\r\nNats-Msg-Id: %b\r\nNats-Expected-Stream: %b%b"
_ID_LINE: Final = re.compile(rb"\r\nNats-Msg-Id:[^\r\n]*")
# Some servers look for a command anywhere in the block, also inside another header's name or value.
_LIKE_A_COMMAND: Final = re.compile(rb"(?<!\r\n)Nats-(?=[A-Za-z-]+:)")


class _Publisher(NatsEnd, Destination):
    """What both destinations share: the checks before a publish, and answers that are gathered for each read."""

    _listener: DestinationListener

    def __init__(self, state: ReconnectState, spec: DestinationSpec) -> None:
        super().__init__(state, spec)
        self._unanswered: set[int] = set()
        self._taken: list[int] = []
        self._nacks: list[Nack] = []

    def progressed(self) -> None:
        if self.is_open:
            self._listener.progressed()

    def read_ended(self) -> None:
        if (self._taken or self._nacks) and self.is_open:
            taken, nacks, self._taken, self._nacks = self._taken, self._nacks, [], []
            self._listener.answered(taken, nacks)

    def lost(self, error: LinkError) -> None:
        if isinstance(error, Broken) and self._unanswered:
            error = HungUpOn(str(error))
        self.read_ended()
        super().lost(error)

    def _encode(self, serial: int, publish: Publish) -> bytes:
        """b"" for one that is refused, since the server would close the connection on it, or obey it."""
        size, limit = len(publish.headers) + len(publish.body), self.connection.max_payload
        if size > limit:
            reason = f"too large: {size} bytes with its headers, where {limit} are allowed"
        elif len(publish.subject) + len(publish.reply) > MAX_LINE - _LINE_OVERHEAD:
            reason = f"too large: its subject does not fit in a line of {MAX_LINE} bytes"
        elif publish.subject.startswith(RESERVED_SUBJECTS) or publish.reply.startswith(RESERVED_SUBJECTS):
            reason = "invalid subject: those under $JS, $JSC, $NRG and $SYS are commands to the server"
        else:
            self._unanswered.add(serial)
            return publish_bytes(publish.subject, publish.reply, publish.headers, publish.body)
        self._nacks.append(Nack(serial, NackReason.REFUSED, reason))
        return b""


def _harmless(block: bytes) -> bytes:
    return _LIKE_A_COMMAND.sub(b"Nats%2D", without_commands(block))


class CoreDestination(_Publisher):
    """Publishes to plain subjects. The PONG behind a batch confirms it."""

    def __init__(self, state: ReconnectState, spec: DestinationSpec) -> None:
        super().__init__(state, spec)
        self._batches: deque[list[tuple[int, bytes]]] = deque()  # each waits for its PONG
        self._denied: set[str] = set()
        self._denial: LinkError | None = None

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        await self.connect()
        self.opened(listener)
        return DestinationInfo(self.place, self.connection.max_payload)

    def send(self, deliveries: list[Delivery]) -> None:
        if not self.is_open or self._denial is not None:
            return
        parts, batch, may_return = [], [], self.state.has_sources
        for delivery in deliveries:
            message = delivery.message
            publish = from_message(message)
            publish.headers = _harmless(publish.headers)  # a stream may listen
            if data := self._encode(delivery.serial, publish):
                parts.append(data)
                batch.append((delivery.serial, publish.subject))
                if may_return:
                    self.state.echoes.sent(message.id, message.key, message)
        self._batches.append(batch)
        self.connection.write(b"".join(parts))
        self.connection.ping(self._confirm)

    def denied(self, subject: str, error: LinkError) -> None:
        """The others in flight went through, and would be repeated at each try if we failed before their PONGs."""
        if not self._batches:
            super().denied(subject, error)
        self._denied.add(subject)
        self._denial = self._denial or error

    def _confirm(self) -> None:
        batch = self._batches.popleft()
        if self._denied:
            names = [subject.decode(errors="replace").lower() for _, subject in batch]
            is_clear = self._denied.issubset(names)
            batch = [item for item, name in zip(batch, names, strict=True) if is_clear and name not in self._denied]
            self._denied.clear()
        serials = [serial for serial, _ in batch]
        self._unanswered.difference_update(serials)
        self._taken += serials
        if self._denial is not None and not self._batches:
            self.connection.fail(self._denial)


class StreamDestination(_Publisher):
    """Publishes to a JetStream stream, which confirms each message."""

    _api: JetStreamApi
    _subjects: Matcher

    def __init__(self, state: ReconnectState, spec: DestinationSpec) -> None:
        super().__init__(state, spec)
        self._lasting_name = spec.lasting_name
        self._waits_for_route = spec.waits_for_route
        self._queue: deque[Delivery] = deque()
        self._doubt = asyncio.Event()  # the first in the queue has a subject that the stream lacked when we last asked
        self._refusal: LinkError | None = None  # reported once all that is in flight has its answer

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        await self.connect()
        self._api = JetStreamApi(self.connection, self._stream)
        self.connection.subscribe(self.connection.inbox + b".*", self._take_answer)
        await self._inspect()
        self.opened(listener)
        self.in_background(self._watch())
        return DestinationInfo(self.place, self.connection.max_payload)

    def send(self, deliveries: list[Delivery]) -> None:
        self._queue.extend(deliveries)
        if not self._doubt.is_set():
            self._send_queued(0)

    async def _inspect(self) -> None:
        stream = await self._api.stream_info()
        config = stream.config
        if config.retention == "interest" and not stream.state.consumer_count:
            raise LinkError(f"the stream {self._stream!r} would discard messages, since it has no consumer yet")
        if not config.subjects or config.no_ack:
            raise LinkError(f"the stream {self._stream!r} has no subjects, or confirms nothing (`no_ack`)")
        self._subjects = Matcher.of_subjects(subject.encode() for subject in config.subjects)

    async def _watch(self) -> None:
        while True:
            await is_set_within(self._doubt, self.state.remote.heartbeat)
            older = len(self._queue)
            await self._inspect()
            self._doubt.clear()
            self._send_queued(older)

    def _send_queued(self, older: int) -> None:
        """The first `older` were here before we last asked for the stream's subjects, so those are their verdict."""
        queue, parts, obstacle = self._queue, [], None
        while queue and self.is_open and self._refusal is None:
            delivery = queue[0]
            if self._subjects.matches(delivery.message.key):
                parts.append(self._encode(delivery.serial, self._to_publish(delivery)))
            elif older <= 0:
                self._doubt.set()
                break
            else:
                subject = peer_text(from_message(delivery.message).subject.decode(errors="backslashreplace"))
                reason = f"unroutable: the stream {self._stream!r} does not take the subject '{subject}'"
                if self._waits_for_route:
                    obstacle = LinkError(reason)
                    break
                self._nacks.append(Nack(delivery.serial, NackReason.UNROUTABLE, reason))
            queue.popleft()
            older -= 1
        self.connection.write(b"".join(parts))
        if obstacle is not None and not self._unanswered:
            self.connection.fail(obstacle)
        elif obstacle is not None:
            self._doubt.set()  # those before it get their answers first
        self.read_ended()

    def _to_publish(self, delivery: Delivery) -> Publish:
        message = delivery.message
        publish, id = from_message(message), self._id_of(delivery)
        block = _ID_LINE.sub(b"", _harmless(publish.headers)) or headers.EMPTY_BLOCK
        publish.headers = _STREAM_BLOCK % (id, self._stream.encode(), block[block.find(b"\r\n") :])
        publish.reply = b"%b.%d" % (self.connection.inbox, delivery.serial)
        if self.state.has_sources:
            self.state.echoes.sent(id, message.key, message)
        return publish

    def _id_of(self, delivery: Delivery) -> bytes:
        """JetStream confirms and drops whatever repeats an id, so the publisher's alone is not safe."""
        message = delivery.message
        facts = (
            self.state.local_site.site,
            self._lasting_name,
            delivery.identity,
            message.origin,
            message.id,
            message.key,
        )
        digest = xxh3_128(msgpack.encode(facts))
        digest.update(message.body)
        shown = id_text(message.id[:_SHOWN_ID]).encode().replace(b"Nats-", b"Nats%2D")
        return b"%b~%b" % (shown, digest.hexdigest()[:24].encode())

    def _take_answer(self, answer: Publish) -> None:
        number = answer.subject.rpartition(b".")[2]
        serial = int(number) if number.isdigit() else -1
        if serial not in self._unanswered:
            return
        if answer.headers and not answer.body:  # the status "no responders"
            self.connection.fail(LinkError(f"the stream {self._stream!r} does not answer"))
            return
        try:
            verdict = decode_answer(answer.body)
        except (DecodeError, UnicodeDecodeError, RecursionError):
            return  # an ordinary subscriber took it for a request
        if verdict.error is not None and verdict.error.description:
            self._refused(serial, verdict.error)
        elif verdict.stream == self._stream:  # also for a "duplicate": that was our own earlier try
            self._unanswered.remove(serial)
            self._taken.append(serial)
        if self._refusal is not None and not self._unanswered:
            self.connection.fail(self._refusal)

    def _refused(self, serial: int, error: ApiError) -> None:
        """The stream may take those in flight behind it, which would be repeated at each try if we failed at once."""
        self._unanswered.remove(serial)
        if error.err_code in _TOO_LARGE or "too large" in error.description or "to large" in error.description:
            self._nacks.append(Nack(serial, NackReason.REFUSED, f"too large: {error.cause}"))
        elif self._refusal is None:
            is_passing = error.code >= 500 or error.code == 429 or error.err_code in _NOT_NOW
            self._refusal = LinkError(error.cause) if is_passing else PoisonSuspected(error.cause, serial)
            if self.is_open:
                self._listener.pushed_back(Pushback.NO_ROOM)
            asyncio.get_running_loop().call_later(_LAST_ANSWERS_SECONDS, self.connection.fail, self._refusal)
