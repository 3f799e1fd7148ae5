"""The site's record of recent messages, in a fixed amount of memory.

Writing is on every message's way and reading is rare, so there is no index. A row names all the messages of one step.
The rows of a loop turn share one time, and are packed into compressed segments, which a search reads through.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol

import zstandard
from msgspec import msgpack

from broker.model.clock import Clock
from broker.model.message import Message
from broker.model.trace import Name
from broker.store.pages import Entry

# The kinds of row. The first is a `TracedArrival`, the others each a `TraceStep`; see broker.inspect.trace_query.
ARRIVED: Final = 0
REFUSED: Final = 1
DUPLICATE: Final = 2
SENT: Final = 3
PARKED: Final = 4
REPLAYED: Final = 5
DIED: Final = 6
DEAD_LETTERED: Final = 7
DROPPED: Final = 8
PURGED: Final = 9
DELIVERED: Final = 10
CONSUMED: Final = 11  # delivered, with no acknowledgement to come
ACKNOWLEDGED: Final = 12
SETTLED: Final = 13  # by a link
REQUEUED: Final = 14
MISSED: Final = 15  # by a subscriber without a queue

# The flags of an arrival.
FRESH: Final = 1  # from a client or a link, and not moved within the site
EXPLAINED: Final = 2  # if it reaches no queue, another row says why
RETAINED: Final = 4

# The name in a row about all that waits in a queue.
EVERY_WAITING: Final = b"\0every waiting message"
QUEUES_NAMED: Final = 32

_SEGMENT_BYTES: Final = 64 << 10
_SEGMENT_OVERHEAD: Final = 200
_SEGMENTS_PER_TURN: Final = 8
_ARRAY: Final = struct.Struct(">BI")
_ARRAY_32: Final = 0xDD

_encode: Final = msgpack.Encoder().encode
_compress: Final = zstandard.ZstdCompressor(level=1).compress
_decompress: Final = zstandard.ZstdDecompressor().decompress

Turn = tuple[int, list[list[Any]]]  # the wall clock's time, and rows
_decode: Final = msgpack.Decoder(list[Turn]).decode


class Named(Protocol):
    name: str


class TraceLog:
    """Writes and searches the record of recent messages."""

    def __init__(self, clock: Clock, soon: Callable[[Callable[[], None]], None], limit: Callable[[], int]) -> None:
        self.since = clock.wall()  # nothing later has been let go
        self.has_aged_out = False
        self.size = 0
        self._clock = clock
        self._soon = soon
        self._limit = limit
        self._at = 0
        self._rows: list[tuple[Any, ...]] = []
        # The last row, while it is an arrival: what its messages have in common, and their names and keys.
        self._common: tuple[Any, ...] = ()
        self._names: list[Name] = []
        self._keys: list[bytes] = []
        self._open = bytearray()
        self._open_turns = 0
        self._segments: deque[tuple[int, bytes]] = deque()  # each with the time of its last turn

    def arrived(
        self, vhost: str, message: Message, serial: int, queues: Sequence[Named], listeners: int, flags: int
    ) -> None:
        common = (queues, listeners, flags, vhost, message.exchange, message.format, message.origin, message.path)
        if common != self._common:
            self._names, self._keys = [], []
            hop = (message.path[-1].site, message.path[-1].link) if message.path else ("", "")
            named = [queue.name for queue in queues[:QUEUES_NAMED]]
            sender = (message.format, message.origin, *hop)
            where = (named, len(queues), listeners, flags)
            self._add((ARRIVED, vhost, self._names, self._keys, message.exchange, *sender, *where))
            self._common = common
        self._names.append(message.id or message.minted or serial)
        self._keys.append(message.key)

    def note(
        self,
        kind: int,
        vhost: str,
        names: Sequence[Name],
        *,
        queue: str = "",
        exchange: str = "",
        link: str = "",
        peer: str = "",
        user: str = "",
        reason: str = "",
    ) -> None:
        """Where `link` is another site's, it is SITE/NAME."""
        self._add((kind, vhost, names, queue, link, user, reason, peer, exchange))

    def note_message(
        self, kind: int, vhost: str, message: Message, *, queue: str = "", exchange: str = "", reason: str = ""
    ) -> None:
        """For one that has no serial, and so can only be asked for if it has an id."""
        if name := message.id or message.minted:
            self.note(kind, vhost, (name,), queue=queue, exchange=exchange, reason=reason)

    def note_entries(
        self, kind: int, vhost: str, entries: list[Entry], queue: str, link: str = "", user: str = "", reason: str = ""
    ) -> None:
        names = [(e.message_id if e.is_paged_out else e.message.id or e.message.minted) or e.serial for e in entries]
        self._add((kind, vhost, names, queue, link, user, reason))

    async def search(self, wanted: Callable[[], Sequence[Name]], found: Callable[[int, list[Any]], None]) -> None:
        """Calls back with each row that has a wanted name, and its time, oldest first. What is wanted may change."""
        self._end_turn()
        segments, last = [packed for _, packed in self._segments], self._open_segment()
        for number in range(len(segments) + 1):
            segment = _decompress(segments[number]) if number < len(segments) else last
            if any(_encode(name) in segment for name in wanted()):
                for at, rows in _decode(segment):
                    for row in rows:
                        if any(name in row[2] for name in wanted()):
                            found(at, row)
                await asyncio.sleep(0)
            elif not number % _SEGMENTS_PER_TURN:
                await asyncio.sleep(0)

    def _add(self, row: tuple[Any, ...]) -> None:
        if not self._rows:
            self._at = self._clock.wall()
            self._soon(self._end_turn)
        self._rows.append(row)
        self._common = ()

    def _end_turn(self) -> None:
        rows, self._rows, self._common = self._rows, [], ()
        if not rows:
            return
        self._names, self._keys = [], []
        try:
            self._open += _encode((self._at, rows))
        except UnicodeEncodeError:
            self._open += _encode((self._at, _encodable(rows)))
        self._open_turns += 1
        if len(self._open) >= _SEGMENT_BYTES:
            self._seal()

    def _open_segment(self) -> bytes:
        return _ARRAY.pack(_ARRAY_32, self._open_turns) + self._open

    def _seal(self) -> None:
        # A copy, as the compressor's result keeps the room that it might have needed.
        packed = bytes(memoryview(_compress(self._open_segment())))
        self._open, self._open_turns = bytearray(), 0
        self._segments.append((self._at, packed))
        self.size += len(packed) + _SEGMENT_OVERHEAD
        room = self._limit() - _SEGMENT_BYTES
        while self._segments and self.size > room:
            self.since, oldest = self._segments.popleft()
            self.size -= len(oldest) + _SEGMENT_OVERHEAD
            self.has_aged_out = True


def _encodable(value: Any) -> Any:
    """A name that was not UTF-8 is held with lone surrogates."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value


class LinkTrace:
    """Records in the trace log what one of this site's links does with messages."""

    def __init__(self, log: TraceLog, vhost: str, link: str) -> None:
        self._log = log
        self._vhost = vhost
        self._link = link

    def sent(self, names: Sequence[Name], peer: str) -> None:
        self._log.note(SENT, self._vhost, names, link=self._link, peer=peer)

    def settled(self, names: Sequence[Name]) -> None:
        self._log.note(SETTLED, self._vhost, names, link=self._link)

    def duplicate(self, name: Name, peer: str = "") -> None:
        self._log.note(DUPLICATE, self._vhost, (name,), link=self._link, peer=peer)

    def dropped(self, name: Name, reason: str) -> None:
        self._log.note(DROPPED, self._vhost, (name,), link=self._link, reason=reason)
