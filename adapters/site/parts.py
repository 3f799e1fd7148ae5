"""Large bodies, which cross in parts. The receiver keeps what it has of one, so that a cut does not undo that.

A body that finds no room in memory waits in the store, so any number can be under way, and none holds up another.
"""

from collections.abc import Callable
from hashlib import sha256
from io import BytesIO
from typing import Final

from adapters.link.contract import LinkError
from adapters.site.codec import FrameError
from adapters.site.frames import Part, Partial
from broker.api import Scratch

# A connection has this much of larger bodies under way, or else only one. That bounds what the receiver keeps.
_UNDER_WAY_BYTES: Final = 32 << 20
_ALWAYS_BYTES: Final = 64 << 10
_KEPT_ON_DISK: Final = 64  # times the room in memory


def resume_at(body: bytes, partial: Partial | None) -> int:
    """How much of this body the receiver has."""
    if partial is None or partial.size != len(body) or partial.length > len(body):
        return 0
    return partial.length if sha256(memoryview(body)[: partial.length]).digest() == partial.digest else 0


class BodiesUnderWay:
    """The large bodies that are crossing one connection in one direction. Both sites apply the same rule."""

    def __init__(self, slack: int = 1) -> None:
        self._most = slack * _UNDER_WAY_BYTES
        self._slack = slack
        self._sizes: dict[object, int] = {}
        self._waiting: dict[Callable[[], None], None] = {}

    def begin(self, link: object, size: int, wake: Callable[[], None] | None = None) -> bool:
        """False if there is no room now. `wake` is called when there may be."""
        self._sizes.pop(link, None)
        if size > _ALWAYS_BYTES:
            if len(self._sizes) >= self._slack and sum(self._sizes.values()) + size > self._most:
                if wake is not None:
                    self._waiting[wake] = None
                return False
            self._sizes[link] = size
        return True

    def end(self, link: object) -> None:
        if self._sizes.pop(link, None) is not None:
            waiting, self._waiting = self._waiting, {}
            for wake in waiting:
                wake()


class NoRoom(LinkError):
    """The link must try again later."""


class PartialBody:
    """The parts of one link's large body that have arrived. `room` is that of the whole site."""

    def __init__(self, room: "KeptParts") -> None:
        self.size = self.length = 0
        self.scratch: Scratch | None = None  # has them, if they are not in memory
        self._room = room
        self._data = BytesIO()  # which gives its bytes without a copy
        self._digest = sha256()  # of those in the store

    def describe(self) -> Partial | None:
        digest = sha256(self._data.getvalue()) if self.scratch is None else self._digest
        return Partial(self.size, self.length, digest.digest()) if self.length else None

    def add(self, part: Part) -> None:
        """Raises FrameError or NoRoom."""
        if not part.offset:
            self.clear()
            self.scratch, self.size = self._room.place(self, part.size), part.size
        if (part.size, part.offset) != (self.size, self.length) or part.offset + len(part.data) > part.size:
            raise FrameError("a part of a large message is out of place")
        self.length += len(part.data)
        if self.scratch is None:
            self._data.write(part.data)
        else:
            self._store(self.scratch, part.data)

    async def load(self) -> None:
        """Before `whole`."""
        if (scratch := self.scratch) is not None:
            data = BytesIO()
            await scratch.read(data.write)
            if scratch is self.scratch:
                self._data = data

    def unload(self) -> None:
        if self.scratch is not None:
            self._data = BytesIO()

    def whole(self) -> bytes:
        """Raises FrameError, or NoRoom if the store has lost some."""
        if not self.length or self.length != self.size:
            raise FrameError("a large message lacks some of its parts")
        body = self._data.getvalue()
        self.unload()
        if len(body) != self.size:
            self.clear()
            raise NoRoom("the store is damaged where it had the parts of a large message, which must cross anew")
        return body

    def move_to(self, scratch: Scratch) -> None:
        self._store(scratch, self._data.getvalue())
        self.scratch, self._data = scratch, BytesIO()
        self._room.release(self)

    def clear(self) -> None:
        if self.scratch is not None:
            self.scratch.delete()
        self.size = self.length = 0
        self.scratch, self._data, self._digest = None, BytesIO(), sha256()
        self._room.release(self)

    def _store(self, scratch: Scratch, data: bytes) -> None:
        scratch.append(data)
        self._digest.update(data)


class KeptParts:
    """The room of all partial bodies, and those of the links that are cut off. `budget` is in bytes of memory."""

    def __init__(self, budget: Callable[[], int], new_scratch: Callable[[], Scratch | None]) -> None:
        self.used = 0
        self._budget = budget
        self._new_scratch = new_scratch
        self._in_memory: dict[PartialBody, int] = {}  # each with the size of its whole
        self._by_link: dict[bytes, PartialBody] = {}

    def place(self, body: PartialBody, size: int) -> Scratch | None:
        """Where a new body goes. None is memory, of which large ones leave some for small ones. Raises NoRoom."""
        most = self._budget() if size <= _ALWAYS_BYTES else self._budget() * 3 // 4
        scratch = None if self.used + size <= most else self._new_scratch()
        if scratch is not None and size > most:
            return scratch
        for link, kept in list(self._by_link.items()):  # those that are cut off make way, the oldest first
            if self.used + size <= most:
                break
            if kept in self._in_memory and (other := self._new_scratch()) is not None:
                kept.move_to(other)
            elif kept in self._in_memory:
                self._by_link.pop(link).clear()
        if self.used + size > most and scratch is not None:
            return scratch
        if self.used + size > most and self._in_memory:
            raise NoRoom("other large messages take all the memory for those under way, and there is no disk to spare")
        self._in_memory[body] = size
        self.used += size
        return None

    def release(self, body: PartialBody) -> None:
        self.used -= self._in_memory.pop(body, 0)

    def take(self, link: bytes) -> PartialBody:
        return self._by_link.pop(link, None) or PartialBody(self)

    def keep(self, link: bytes, body: PartialBody) -> None:
        kept = self._by_link
        if not body.length:
            body.clear()
            return
        self.take(link).clear()
        body.unload()
        kept[link] = body
        while len(kept) > 1 and sum([each.length for each in kept.values()]) > _KEPT_ON_DISK * self._budget():
            kept.pop(next(iter(kept))).clear()
