"""Numbers that clients keep in a stream under names of their choice: how far each has published, or read."""

from typing import Final

from msgspec import Struct, msgpack

from broker.model.drops import Drops
from broker.store.records import Records

OFFSET_RECORD: Final = "stream mark"
PRODUCER: Final = "producer"
READER: Final = "reader"
MAX_OFFSETS: Final = 10_000  # of each kind in a stream
MAX_OFFSET_NAME_BYTES: Final = 256
_MAX_GAPS: Final = 100


class NamedOffset(Struct, array_like=True, gc=False):
    """One number that a client keeps in a stream."""

    value: int | None = None
    turn: int = 0  # the one that was set longest ago has the lowest
    # Runs of a producer's numbers that were refused. They are no repeats, even after a higher one was taken.
    gaps: list[tuple[int, int]] = []


def _bounded(gaps: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins the oldest runs, which can let a repeat pass. Forgetting one would confirm a message and not store it."""
    return gaps if len(gaps) <= _MAX_GAPS else [(gaps[0][0], gaps[1][1]), *gaps[2:]]


class NamedOffsets:
    """A stream's offsets of one kind. A change is in the same commit as all else of its step of the loop."""

    def __init__(self, records: Records, drops: Drops, number: int, kind: str, place: str) -> None:
        self._records = records
        self._drops = drops
        self._number = number
        self._kind = kind
        self._place = place
        self._by_name: dict[str, NamedOffset] = {}  # in the order of their turns
        self._turn = 0
        self._unsaved: set[str] = set()

    def restore(self, name: str, offset: NamedOffset) -> None:
        """In the order of their turns."""
        self._by_name[name], self._turn = offset, offset.turn

    def get(self, name: str) -> int | None:
        offset = self._by_name.get(name)
        return None if offset is None else offset.value

    def put(self, name: str, value: int) -> None:
        self._touch(name).value = value

    def is_repeat(self, name: str, number: int) -> bool:
        offset = self._by_name.get(name)
        if offset is None or offset.value is None or number > offset.value:
            return False
        return not any(first <= number <= last for first, last in offset.gaps)

    def note_taken(self, name: str, number: int) -> None:
        offset = self._touch(name)
        offset.value = max(offset.value or 0, number)
        if offset.gaps:
            below = [(first, min(last, number - 1)) for first, last in offset.gaps if first < number]
            above = [(max(first, number + 1), last) for first, last in offset.gaps if last > number]
            offset.gaps = _bounded(below + above)

    def note_refused(self, name: str, number: int) -> None:
        offset = self._touch(name)
        highest = -1 if offset.value is None else offset.value
        if number <= highest:
            return
        first = last = number
        if offset.gaps and offset.gaps[-1][0] > highest:
            first, last = offset.gaps.pop()
        offset.gaps = _bounded([*offset.gaps, (min(first, number), max(last, number))])

    def clear(self) -> None:
        while self._by_name:
            self._save(self._by_name.popitem()[0])

    def _touch(self, name: str) -> NamedOffset:
        offset = self._by_name.pop(name) if name in self._by_name else NamedOffset()
        self._by_name[name] = offset
        offset.turn = self._turn = self._turn + 1
        if len(self._by_name) > MAX_OFFSETS:
            oldest = next(iter(self._by_name))
            del self._by_name[oldest]
            self._save(oldest)
            self._drops.count(f"too many {self._kind} names", self._place)
        self._save(name)
        return offset

    def _save(self, name: str) -> None:
        if name not in self._unsaved:
            self._unsaved.add(name)
            key = msgpack.encode((self._number, self._kind, name))
            self._records.put_later(OFFSET_RECORD, key, lambda: self._encode(name))

    def _encode(self, name: str) -> bytes | None:
        self._unsaved.discard(name)
        offset = self._by_name.get(name)
        return None if offset is None else msgpack.encode(offset)
