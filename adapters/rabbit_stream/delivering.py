"""A subscription: a reader whose messages go out in chunks, one for each credit."""

from collections.abc import Callable
from typing import Final

from adapters.rabbit_stream.codec import CHUNK_OVERHEAD, ENTRY_OVERHEAD, chunk
from adapters.rabbit_stream.codes import OffsetType
from adapters.rabbit_stream.convert import to_bytes
from adapters.transport.connection import Connection
from broker.api import CancelReason, Streams
from broker.model.stream_settings import Start, StartAt, StreamEntry, at_offset

_CHUNK_SPAN_US: Final = 100_000  # a chunk has one time for all its messages
_STARTS: Final = {OffsetType.FIRST: StartAt.FIRST, OffsetType.LAST: StartAt.LAST, OffsetType.NEXT: StartAt.NEXT}


def start_of(kind: OffsetType, value: int, following: int) -> Start:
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
        self._chunks: list[bytes] = []  # between `_fit` and `deliver`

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
        for each in chunks:
            self._connection.send(each)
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
            self._chunks.append(chunk(self._number, first.sequence - 1, first.time_us // 1000, messages))
        return taken
