"""What waits for a full socket, and large messages, which are cut into slices only as the socket takes them."""

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from broker.api import OutputRoom

PART_COST: Final = 48  # what a waiting part takes beside its bytes

_LEAST_SLICE: Final = 2 << 10
_MOST_SLICE: Final = 256 << 10

Piece = bytes | memoryview
Cut = Callable[[memoryview], Iterator[Piece]]


def slice_bytes(room: OutputRoom) -> int:
    """A peer that stops reading keeps a copy of its last slice."""
    return max(min(room.batch(), _MOST_SLICE), _LEAST_SLICE)


class Sliced:
    """One message with a large body. It takes room until `release`, which whoever sends or drops it must call.

    `cut` gives what stands for the body on the wire, where that is not the body as it is.
    """

    def __init__(self, room: OutputRoom, head: bytes, body: bytes, tail: bytes = b"", cut: Cut | None = None) -> None:
        self.size = len(head) + len(body) + len(tail)  # roughly, if it has a `cut`
        self.has_begun = False
        self.is_done = False
        self._room = room
        self._shared = room.share(body)
        self._head = head
        self._tail = tail
        self._cut = cut
        self._rest: Piece = head  # of the piece that is under way
        self._pieces: Iterator[Piece] | None = None
        self._is_released = False
        room.used += len(head) + len(tail)

    def is_text(self) -> bool:
        shared = self._shared
        if shared.is_text is None:
            shared.is_text = is_utf8(shared.body)
        return shared.is_text and is_utf8(self._head) and is_utf8(self._tail)

    def take(self, most: int) -> bytes:
        """The next slice."""
        if self._pieces is None:
            self._pieces = _after_head(memoryview(self._shared.body), self._tail, self._cut)
        parts: list[Piece] = []
        rest = self._rest
        while len(rest) <= most and not self.is_done:
            parts.append(rest)
            most -= len(rest)
            following = next(self._pieces, None)
            rest, self.is_done = b"" if following is None else following, following is None
        view = memoryview(rest)
        parts.append(view[:most])
        self._rest, self.has_begun = view[most:], True
        return b"".join(parts)

    def release(self) -> None:
        if not self._is_released:
            self._is_released, self._rest, self._pieces = True, b"", None
            self._room.release(self._shared)
            self._room.give_back(len(self._head) + len(self._tail))


def _after_head(body: memoryview, tail: bytes, cut: Cut | None) -> Iterator[Piece]:
    if cut is None:
        yield body
    else:
        yield from cut(body)
    if tail:
        yield tail


def is_utf8(data: bytes) -> bool:
    """Without a copy of the whole, which as text could be four times as large."""
    if data.isascii():
        return True
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for at in range(0, len(data), _MOST_SLICE):
            decoder.decode(data[at : at + _MOST_SLICE])
        decoder.decode(b"", True)
    except UnicodeDecodeError:
        return False
    return True


def apart(whole: bytes, body: bytes) -> tuple[bytes, bytes]:
    """An encoded message as a head, and what to share. That is its body, unless something follows the body."""
    return (whole[: len(whole) - len(body)], body) if whole.endswith(body) else (b"", whole)


class Outbox:
    """Whole messages in the order of their sending, counted in the site's room for output."""

    def __init__(self, room: OutputRoom) -> None:
        self.size = 0  # in full, shared or not
        self.items: deque[bytes | Sliced] = deque()
        self._room = room

    def add(self, item: bytes | Sliced) -> None:
        self.items.append(item)
        if isinstance(item, bytes):
            self.size += len(item)
            self._room.used += len(item) + PART_COST
        else:
            self.size += item.size

    def take_small(self, most: int) -> list[bytes]:
        """The first messages, up to about this size, and short of a large one."""
        items, parts, size = self.items, list[bytes](), 0
        while items and size < most:
            item = items[0]
            if not isinstance(item, bytes):
                break
            items.popleft()
            parts.append(item)
            size += len(item)
        self.size -= size
        self._room.give_back(size + PART_COST * len(parts))
        return parts

    def take_slice(self, first: Sliced, most: int) -> bytes:
        data = first.take(most)
        if first.is_done:
            self.items.popleft()
            self.size -= first.size
            first.release()
        return data

    def take(self) -> bytes:
        """The next bytes, for a transport to which the ends of messages mean nothing."""
        first, most = self.items[0], slice_bytes(self._room)
        return b"".join(self.take_small(most)) if isinstance(first, bytes) else self.take_slice(first, most)

    def clear(self) -> None:
        for item in self.items:
            self._room.give_back(len(item) + PART_COST) if isinstance(item, bytes) else item.release()
        self.items.clear()
        self.size = 0
