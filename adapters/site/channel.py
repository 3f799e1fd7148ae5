"""The channels of a connection, and whose turn it is to send.

Short frames, such as answers, go first. Then the highest priority goes, and equal ones share the bytes evenly.
"""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Final, Protocol

from adapters.site import codec
from adapters.site.frames import MOST_PIECES, Detach, Frame
from adapters.site.room import SiteRoom
from broker.api import TokenBucket
from broker.model.settings import Rate

MOST_STREAMS: Final = 64  # of zstd on a connection. Further channels compress each frame alone.
_SHORT: Final = 512
_LARGEST_BATCH: Final = 512 << 10  # so that the receiver works on one while the next travels
_BEST_RATIO: Final = 16.0
# A line that carries more than this, and still has room, is not short of bytes. The processor is what limits it.
_COMPRESSED_RATE: Final = Rate(12_500_000, counts_bytes=True)
_RAW_SECONDS: Final = 1.0  # after such a burst, at most


class Supplier(Protocol):
    """Makes a link's frames only when their turn has come, so that they suit the line as it is then."""

    def has_frame(self) -> bool:
        """After False, it calls its channel's `wake` when it has one."""

    def next_frame(self, size: int) -> bytes | None:
        """Of about this size."""


class Channel:
    """One ordered stream of frames in each direction."""

    def __init__(self, outbox: "Outbox", number: int, priority: int, opens: bool = False) -> None:
        self.number = number
        self.priority = priority
        self.supplier: Supplier | None = None
        self.assembler = codec.Assembler()
        self.is_open = True
        self.has_turn = False  # it is among those that wait for one
        self.served = 0
        self.last_packet = 0  # the number of the one that has its latest piece
        self._outbox = outbox
        self._frames: deque[bytes] = deque()
        self._rest: memoryview | None = None  # of a frame that is being sent
        self._form = codec.RAW
        self._flags = codec.OPENS if opens else 0
        self._stream: codec.StreamCompressor | None = None
        self._may_stream = True
        self._ratio = 1.0

    @property
    def is_in_frame(self) -> bool:
        return self._rest is not None

    @property
    def has_short_frame(self) -> bool:
        return self._rest is None and bool(self._frames) and len(self._frames[0]) <= _SHORT

    @property
    def may_have_more(self) -> bool:
        return self._rest is not None or bool(self._frames) or (self.supplier is not None and self.supplier.has_frame())

    def send(self, frame: Frame, is_awaited: bool = True) -> None:
        """Without `is_awaited`, nobody will ask whether it has arrived."""
        if self.is_open:
            self._frames.append(codec.encode(frame))
            self._outbox.unsent_bytes += len(self._frames[-1])
            self._outbox.queued(self, is_awaited)

    def wake(self) -> None:
        self._outbox.give_turn(self)

    def close(self, reason: str | None = "") -> None:
        """The other site gets what was queued, and then the reason. With None it knows already."""
        if reason is not None:
            self.send(Detach(reason))
        self.end_stream()
        self.is_open, self.supplier = False, None
        self._outbox.closed(self)

    def end_stream(self) -> None:
        """From now on each frame is compressed alone."""
        if self._stream is not None:
            self._outbox.count_stream(-1)
        self._stream, self._may_stream = None, False

    def next_piece(self, size: int) -> codec.Piece | None:
        data: bytes | memoryview | None = self._rest
        if data is None and (data := self._next_frame(size)) is None:
            return None
        flags, self._flags, self._rest = self._flags | self._form, 0, None
        if len(data) > 2 * size:
            view = memoryview(data)
            data, self._rest, flags = view[:size], view[size:], flags | codec.MORE
        return self.number << codec.CHANNEL_SHIFT | flags, data

    def _next_frame(self, size: int) -> bytes | None:
        outbox = self._outbox
        if self._frames:
            outbox.unsent -= 1
            outbox.unsent_bytes -= len(self._frames[0])
            self._form, packed = codec.compress_alone(self._frames.popleft())
            return packed
        if self.supplier is None:
            return None
        ahead = 0.0 if outbox.is_line_full else outbox.compression.wait()
        frame = self.supplier.next_frame(size if ahead else min(int(size * self._ratio), _LARGEST_BATCH))
        if frame is None or ahead:
            if frame is not None and ahead < _RAW_SECONDS:
                outbox.compression.spend(1, len(frame))
            self._form = codec.RAW
            return frame
        if self._stream is None and self._may_stream and outbox.has_room_for_stream:
            self._stream = codec.StreamCompressor()
            outbox.count_stream(1)
        if self._stream is None:
            self._form, packed = codec.compress_alone(frame)
        else:
            self._form, packed = codec.STREAMED, self._stream.compress(frame)
        if outbox.compression.wait() < _RAW_SECONDS:
            outbox.compression.spend(1, len(packed))
        self._ratio = min(max(len(frame) / len(packed), 1.0), 2 * self._ratio, _BEST_RATIO)
        return packed


class Outbox:
    """Chooses the pieces of each packet. `wake` is called when there is something new to send."""

    def __init__(self, wake: Callable[[], None], closed: Callable[[Channel], None], room: SiteRoom) -> None:
        self.closed = closed
        self.compression = TokenBucket(_COMPRESSED_RATE, 0.25)
        self.is_line_full = False
        self.streams = 0
        self.unsent = 0  # frames
        self.unsent_bytes = 0
        self.is_awaited = False  # the other site should confirm the next packet
        self._wake = wake
        self._room = room
        self._short: dict[Channel, None] = {}
        self._turns: list[tuple[int, int, int, Channel]] = []  # a heap, by priority, bytes served, and arrival
        self._arrivals = 0
        self._served: dict[int, int] = {}  # by priority, where a channel that was idle joins the others

    def __bool__(self) -> bool:
        return bool(self._short or self._turns)

    @property
    def has_room_for_stream(self) -> bool:
        return self.streams < MOST_STREAMS and self._room.streams < self._room.most_streams

    def count_stream(self, more: int) -> None:
        self.streams += more
        self._room.streams += more

    def queued(self, channel: Channel, is_awaited: bool) -> None:
        self.unsent += 1
        self.is_awaited |= is_awaited
        if channel.has_short_frame:
            self._short[channel] = None
            self._wake()
        else:
            self.give_turn(channel)

    def give_turn(self, channel: Channel) -> None:
        if not channel.has_turn:
            channel.has_turn, channel.served = True, max(channel.served, self._served.get(channel.priority, 0))
            self._arrivals += 1
            heappush(self._turns, (-channel.priority, channel.served, self._arrivals, channel))
            self._wake()

    def take(self, packet: int, room: int, spare: int, size: int) -> list[codec.Piece]:
        """The pieces of the packet with this number, each of about `size`. Short frames have `spare` room too."""
        pieces: list[codec.Piece] = []
        taken, self.is_line_full = 0, room <= spare
        while taken < size // 2 and len(pieces) < MOST_PIECES:
            if self._short and taken < room + spare:
                channel = next(iter(self._short))
                del self._short[channel]
                piece = channel.next_piece(size) if channel.has_short_frame else None
            elif self._turns and taken < room:
                _, served, _, channel = heappop(self._turns)
                channel.has_turn, self._served[channel.priority] = False, served
                piece = channel.next_piece(size)
                self.is_awaited |= piece is not None
            else:
                break
            if piece is not None:
                pieces.append(piece)
                taken += len(piece[1])
                channel.served, channel.last_packet = channel.served + len(piece[1]), packet
            if channel.has_short_frame:
                self._short[channel] = None
            elif channel.may_have_more:
                self.give_turn(channel)
        return pieces
