"""What an open connection may ask, the answers, and the chunks that its subscriptions are sent."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from adapters.rabbit_stream.codec import (
    CHUNK_OVERHEAD,
    ENTRY_OVERHEAD,
    Frame,
    array,
    chunk,
    encode,
    numbers,
    response,
    string,
)
from adapters.rabbit_stream.codes import RESPONSE, Code, Key, OffsetType, StreamError, code_of
from adapters.rabbit_stream.convert import to_bytes
from adapters.rabbit_stream.handshake import Handshake
from adapters.rabbit_stream.publishing import Publishers
from adapters.transport.connection import Connection
from adapters.transport.log_limit import LimitedLog
from adapters.transport.outbox import apart
from broker.api import LARGE_BODY, CancelReason, Session, Stream, Streams
from broker.model.errors import Reason, Refused
from broker.model.settings import Declaration
from broker.model.stream_settings import (
    STREAM,
    Start,
    StartAt,
    StreamEntry,
    StreamSettings,
    at_offset,
    name_fault,
    parse_span,
)

_CHUNK_SPAN_US: Final = 100_000  # a chunk has one time for all its messages
_STARTS: Final = {OffsetType.FIRST: StartAt.FIRST, OffsetType.LAST: StartAt.LAST, OffsetType.NEXT: StartAt.NEXT}
# What follows the code in an answer that has nothing to tell.
_BLANKS: Final = {
    Key.QUERY_SEQUENCE: numbers("Q", 0),
    Key.QUERY_OFFSET: numbers("Q", 0),
    Key.STREAM_STATS: array([]),
    Key.ROUTE: array([]),
    Key.PARTITIONS: array([]),
}
# These tell of what a crash could still undo, or must follow the confirms that are owed.
_AFTER_COMMIT: Final = (Key.CREATE, Key.DELETE, Key.QUERY_SEQUENCE, Key.QUERY_OFFSET, Key.DELETE_PUBLISHER)
_FOR_SUPER_STREAMS: Final = (Key.ROUTE, Key.PARTITIONS, Key.CREATE_SUPER_STREAM, Key.DELETE_SUPER_STREAM)
_THIS_SITE: Final = 0  # as a broker's reference
_NO_LEADER: Final = 0xFFFF
_NUMBER: Final = re.compile("[0-9]{1,18}")

Response = Code | bytes  # bytes follow `OK`


def _start_of(kind: OffsetType, value: int, following: int) -> Start:
    """`following` is the offset of the next message to arrive."""
    if kind is OffsetType.OFFSET:
        return at_offset(min(value, following))
    return Start(StartAt.TIME, value * 1000) if kind is OffsetType.TIMESTAMP else Start(_STARTS[kind])


class ChunkSubscription:
    """A subscription to a stream, whose credit counts chunks and not messages."""

    def __init__(self, connection: Connection, number: int, frame_max: int, failed: Callable[[], None]) -> None:
        self._connection = connection
        self._number = number
        self._room = frame_max - CHUNK_OVERHEAD
        self._failed = failed
        self._credit = 0
        self._chunks: list[tuple[bytes, bytes]] = []  # between `_fit` and `deliver`, each with any large body apart

    def read(self, streams: Streams, stream: str, start: Start, label: str) -> None:
        self.reader = streams.read(stream, start, self, "stream", label)
        self.reader.fit = self._fit

    def grant(self, credit: int) -> None:
        self._credit += credit
        self.regulate()

    def regulate(self) -> None:
        if self._credit and not self._connection.is_congested:
            self.reader.resume()
        else:
            self.reader.pause()

    def deliver(self, entries: list[StreamEntry]) -> None:
        chunks, self._chunks = self._chunks, []
        self._credit -= len(chunks)
        for head, body in chunks:
            self._connection.send_large(head, body) if body else self._connection.send(head)
        self._connection.flush()  # so that a full socket stops the connection's next reader
        self.regulate()

    def ended(self, why: CancelReason) -> None:
        """The connection hears of a deleted stream by itself."""
        if why is not CancelReason.QUEUE_DELETED:
            self._failed()

    def _fit(self, entries: list[StreamEntry]) -> int:
        """Make as many chunks as there is credit for. Each holds a run of offsets without a hole."""
        taken = 0
        while taken < len(entries) and len(self._chunks) < self._credit:
            first, room, messages = entries[taken], self._room, list[bytes]()
            while taken < len(entries):
                entry = entries[taken]
                if entry.sequence != first.sequence + len(messages) or entry.time_us - first.time_us > _CHUNK_SPAN_US:
                    break
                data = to_bytes(entry.message)
                room -= len(data) + ENTRY_OVERHEAD
                if room < 0 and messages:
                    break
                messages.append(data)
                taken += 1
            whole = chunk(self._number, first.sequence - 1, first.time_us // 1000, messages)
            body = entries[taken - 1].message.body
            self._chunks.append(apart(whole, body) if len(body) >= LARGE_BODY else (whole, b""))
        return taken


class Commands:
    """Serves the commands of an open connection, and holds its publishers and subscriptions."""

    def __init__(
        self, handshake: Handshake, session: Session, fail: Callable[[StreamError], None], refusals: LimitedLog
    ) -> None:
        self.session = session
        self._connection = handshake.connection
        self._streams = session.streams
        self._client = session.login.peer.client if session.login.peer else ""
        self._frame_max = handshake.frame_max
        self._address = handshake.address
        self._fail = fail
        self._refusals = refusals
        self._publishers = Publishers(handshake.broker, handshake.connection, session)
        self._subscriptions: dict[int, ChunkSubscription] = {}
        self._watched: dict[Stream, Callable[[], None]] = {}
        self._requests: dict[Key, Callable[..., Response]] = {
            Key.CREATE: self._create,
            Key.DELETE: self._delete,
            Key.STREAM_STATS: self._stats,
            Key.DECLARE_PUBLISHER: self._declare_publisher,
            Key.DELETE_PUBLISHER: self._delete_publisher,
            Key.QUERY_SEQUENCE: self._query_sequence,
            Key.SUBSCRIBE: self._subscribe,
            Key.UNSUBSCRIBE: self._unsubscribe,
            Key.QUERY_OFFSET: self._query_offset,
            Key.COMMAND_VERSIONS: _command_versions,
            **dict.fromkeys(_FOR_SUPER_STREAMS, lambda *_: Code.NO_STREAM),
            Key.CREATE_SUPER_STREAM: lambda *_: Code.PRECONDITION_FAILED,
        }

    def act(self, frame: Frame, size: int) -> None:
        key, fields = frame.key, frame.fields
        if key is Key.PUBLISH:
            self._publishers.publish(fields[0], fields[1], frame.version > 1, size)
        elif key is Key.CREDIT:
            self._credit(*fields)
        elif key is Key.STORE_OFFSET:
            self._store_offset(*fields)
        elif key is Key.METADATA:
            self._metadata(*fields)
        elif key in self._requests:
            self._request(key, fields)
        else:
            raise StreamError(Code.UNKNOWN_FRAME, f"{key.name} came after the connection was open")

    def regulate(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.regulate()

    def close(self) -> None:
        for stream in list(self._watched):
            self._leave(stream)
        self.session.close()

    def _request(self, key: Key, fields: list[Any]) -> None:
        try:
            answer = self._requests[key](*fields[1:])
        except Refused as refusal:
            answer = code_of(refusal)
            if answer is Code.PRECONDITION_FAILED:  # it stands for many causes, and an answer has no text
                address = self._connection.address
                self._refusals.warn(address, f"refused the stream command {key.name} from {address}: {refusal.text}")
        code, rest = (Code.OK, answer) if isinstance(answer, bytes) else (answer, _BLANKS.get(key, b""))
        frame = response(key, fields[0], code, rest)
        if key in _AFTER_COMMIT:
            self._connection.hold_until_stored(partial(self._connection.send, frame))
        else:
            self._connection.send(frame)

    # Streams

    def _create(self, name: str, arguments: dict[str, str]) -> Response:
        if fault := name_fault(name):
            raise Refused(Reason.PRECONDITION, fault)
        existed = self._streams.has(name)
        self._streams.declare(name, _settings(arguments))
        return Code.STREAM_EXISTS if existed else Code.OK

    def _delete(self, name: str) -> Response:
        existed = self._streams.has(name)
        self._streams.delete(name)
        return Code.OK if existed else Code.NO_STREAM

    def _metadata(self, correlation: int, names: list[str]) -> None:
        host, port = self._address
        brokers = array([numbers("H", _THIS_SITE) + string(host) + numbers("I", port)])
        streams = array([string(name) + self._leader_of(name) + array([]) for name in names])
        self._connection.send(encode(Key.METADATA | RESPONSE, numbers("I", correlation), brokers, streams))

    def _leader_of(self, name: str) -> bytes:
        try:
            self._streams.find(name)
        except Refused as refusal:
            # rstream overlooks the code. Given a leader, it goes on and learns there that access is refused.
            return numbers("HH", code_of(refusal), _NO_LEADER if refusal.reason is Reason.NOT_FOUND else _THIS_SITE)
        return numbers("HH", Code.OK, _THIS_SITE)

    def _stats(self, name: str) -> Response:
        stream = self._streams.open(name)
        stream.trim()
        first, last = (stream.first - 1, stream.committed - 1) if stream.first <= stream.committed else (-1, -1)
        stats = {"first_chunk_id": first, "last_chunk_id": last, "committed_chunk_id": last, "committed_offset": last}
        return array([string(figure) + numbers("q", value) for figure, value in stats.items()])

    def _watch(self, stream: Stream) -> None:
        if stream not in self._watched:
            self._watched[stream] = partial(self._tell_if_deleted, stream)
            stream.deletion_watchers.add(self._watched[stream])

    def _tell_if_deleted(self, stream: Stream) -> None:
        if stream.is_deleted and stream in self._watched:
            self._leave(stream)
            self._connection.send(
                encode(Key.METADATA_UPDATE, numbers("H", Code.STREAM_NOT_AVAILABLE), string(stream.name))
            )

    def _leave(self, stream: Stream) -> None:
        stream.deletion_watchers.discard(self._watched.pop(stream))
        self._publishers.leave(stream)
        for number, subscription in list(self._subscriptions.items()):
            if subscription.reader.stream is stream:
                self._subscriptions.pop(number).reader.close()

    def _leave_unused(self) -> None:
        used = self._publishers.streams() | {each.reader.stream for each in self._subscriptions.values()}
        for stream in self._watched.keys() - used:
            self._leave(stream)

    # Publishers

    def _declare_publisher(self, number: int, name: str, stream: str) -> Response:
        self._watch(self._publishers.declare(number, name, stream))
        return Code.OK

    def _delete_publisher(self, number: int) -> Response:
        existed = self._publishers.delete(number)
        self._leave_unused()
        return Code.OK if existed else Code.NO_PUBLISHER

    def _query_sequence(self, name: str, stream: str) -> Response:
        return numbers("Q", self._streams.find(stream).producers.get(name) or 0)

    # Subscriptions

    def _subscribe(
        self, number: int, name: str, offset: tuple[OffsetType, int], credit: int, properties: dict[str, str]
    ) -> Response:
        stream = self._streams.open(name)
        if number in self._subscriptions:
            return Code.SUBSCRIPTION_EXISTS
        if _asks_for_what_is_not_built(properties):
            return Code.PRECONDITION_FAILED
        start, label = _start_of(*offset, stream.last), (properties.get("name") or self._client)[:255]
        failed = partial(self._fail, StreamError(Code.INTERNAL_ERROR, f"the subscription {number} has failed"))
        subscription = ChunkSubscription(self._connection, number, self._frame_max, failed)
        subscription.read(self._streams, name, start, label)
        self._subscriptions[number] = subscription
        subscription.grant(credit)
        self._watch(stream)
        return Code.OK

    def _unsubscribe(self, number: int) -> Response:
        if number not in self._subscriptions:
            return Code.NO_SUBSCRIPTION
        self._subscriptions.pop(number).reader.close()
        self._leave_unused()
        return Code.OK

    def _credit(self, number: int, credit: int) -> None:
        if number in self._subscriptions:
            self._subscriptions[number].grant(credit)
        else:
            self._connection.send(encode(Key.CREDIT | RESPONSE, numbers("HB", Code.NO_SUBSCRIPTION, number)))

    def _store_offset(self, name: str, stream: str, offset: int) -> None:
        """It has no answer, so only the connection's end can tell of a refusal."""
        try:
            self._streams.store_position(stream, name, offset)
        except Refused as refusal:
            if refusal.reason is not Reason.NOT_FOUND:  # a reader may not have heard yet that its stream has gone
                raise StreamError(code_of(refusal), f"the offset was not stored: {refusal.text}") from None

    def _query_offset(self, name: str, stream: str) -> Response:
        offset = self._streams.open(stream).positions.get(name)
        return Code.NO_OFFSET if offset is None else numbers("Q", offset)


def _command_versions(_theirs: object) -> Response:
    return array([numbers("HHH", key, 1, 1) for key in Key if key not in _FOR_SUPER_STREAMS])


def _asks_for_what_is_not_built(properties: dict[str, str]) -> bool:
    is_single = properties.get("single-active-consumer", "").lower() == "true"
    return is_single or any(name.startswith("filter.") for name in properties)


def _settings(arguments: dict[str, str]) -> StreamSettings:
    """The other arguments are about clusters and segment files. All are recorded as RabbitMQ shows them."""
    age, size = arguments.get("max-age"), arguments.get("max-length-bytes")
    max_age_ms = None if age is None else parse_span(age)
    if (age is not None and not max_age_ms) or (size is not None and not _NUMBER.fullmatch(size)):
        raise Refused(Reason.PRECONDITION, "`max-age` or `max-length-bytes` is not valid")
    given = {f"x-{name}": int(text) if _NUMBER.fullmatch(text) else text for name, text in arguments.items()}
    declared = Declaration(given | {"x-queue-type": STREAM})
    return StreamSettings(max_age_ms, None, None if size is None else int(size), declared=declared)
