"""Large bodies, which cross in parts. The receiver keeps what it has of one, so that a cut does not undo that."""

from collections.abc import Callable
from hashlib import sha256
from typing import Final
from weakref import WeakSet

from adapters.site.codec import FrameError
from adapters.site.frames import Part, Partial

# A connection has this much of larger bodies under way, or else only one. That bounds the receiver's memory.
_UNDER_WAY_BYTES: Final = 32 << 20
_ALWAYS_BYTES: Final = 64 << 10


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


class PartialBody:
    """The parts of one link's large body that have arrived."""

    def __init__(self) -> None:
        self.size = 0
        self.data = bytearray()

    def describe(self) -> Partial | None:
        return Partial(self.size, len(self.data), sha256(self.data).digest()) if self.data else None

    def add(self, part: Part) -> None:
        if not part.offset:
            self.size, self.data = part.size, bytearray()
        if (part.size, part.offset) != (self.size, len(self.data)) or part.offset + len(part.data) > part.size:
            raise FrameError("a part of a large message is out of place")
        self.data += part.data

    def whole(self) -> bytes:
        if not self.data or len(self.data) != self.size:
            raise FrameError("a large message lacks some of its parts")
        return bytes(self.data)


class KeptParts:
    """The partial bodies of the links that are cut off. Past `budget` bytes, the oldest must cross anew."""

    def __init__(self, budget: Callable[[], int]) -> None:
        self._budget = budget
        self._by_link: dict[bytes, PartialBody] = {}
        self._taken: WeakSet[PartialBody] = WeakSet()

    def take(self, link: bytes) -> PartialBody:
        """Its sender need not go on with it, so those that links have taken back have a budget too."""
        body = self._by_link.pop(link, None)
        if body is None or (self._taken and sum([len(each.data) for each in (body, *self._taken)]) > self._budget()):
            return PartialBody()
        self._taken.add(body)
        return body

    def keep(self, link: bytes, body: PartialBody) -> None:
        kept = self._by_link
        self._taken.discard(body)
        if body.data:
            kept[link] = body
        while len(kept) > 1 and sum([len(each.data) for each in kept.values()]) > self._budget():
            del kept[next(iter(kept))]
