"""Numbers that clients keep in a stream under names of their choice: how far each has published, or read."""

from typing import Final

from msgspec import Struct, msgpack

from broker.runtime.context import Context

MARK_RECORD: Final = "stream mark"
PRODUCER: Final = "producer"
READER: Final = "reader"
MAX_MARKS: Final = 10_000  # of each kind in a stream
MAX_MARK_NAME_BYTES: Final = 256
_MAX_GAPS: Final = 100


class NamedOffset(Struct, array_like=True, gc=False):
    value: int | None = None
    turn: int = 0  # the one that was set longest ago has the lowest
    # Runs of a producer's numbers that were refused. They are no repeats, even after a higher one was taken.
    gaps: list[tuple[int, int]] = []


def _bounded(gaps: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins the oldest runs, which can let a repeat pass. Forgetting one would confirm a message and not store it."""
    return gaps if len(gaps) <= _MAX_GAPS else [(gaps[0][0], gaps[1][1]), *gaps[2:]]


class NamedOffsets:
    """Those of one kind. A change is stored by the same commit as all else that is done in its step of the loop."""

    def __init__(self, context: Context, number: int, kind: str, place: str) -> None:
        self._context = context
        self._number = number
        self._kind = kind
        self._place = place
        self._by_name: dict[str, NamedOffset] = {}  # in the order of their turns
        self._turn = 0
        self._unsaved: set[str] = set()

    def restore(self, name: str, mark: NamedOffset) -> None:
        """In the order of their turns."""
        self._by_name[name], self._turn = mark, mark.turn

    def get(self, name: str) -> int | None:
        mark = self._by_name.get(name)
        return None if mark is None else mark.value

    def put(self, name: str, value: int) -> None:
        self._touch(name).value = value

    def is_repeat(self, name: str, number: int) -> bool:
        mark = self._by_name.get(name)
        if mark is None or mark.value is None or number > mark.value:
            return False
        return not any(first <= number <= last for first, last in mark.gaps)

    def note_taken(self, name: str, number: int) -> None:
        mark = self._touch(name)
        mark.value = max(mark.value or 0, number)
        if mark.gaps:
            below = [(first, min(last, number - 1)) for first, last in mark.gaps if first < number]
            above = [(max(first, number + 1), last) for first, last in mark.gaps if last > number]
            mark.gaps = _bounded(below + above)

    def note_refused(self, name: str, number: int) -> None:
        mark = self._touch(name)
        highest = -1 if mark.value is None else mark.value
        if number <= highest:
            return
        first = last = number
        if mark.gaps and mark.gaps[-1][0] > highest:
            first, last = mark.gaps.pop()
        mark.gaps = _bounded([*mark.gaps, (min(first, number), max(last, number))])

    def clear(self) -> None:
        while self._by_name:
            self._save(self._by_name.popitem()[0])

    def _touch(self, name: str) -> NamedOffset:
        mark = self._by_name.pop(name) if name in self._by_name else NamedOffset()
        self._by_name[name] = mark
        mark.turn = self._turn = self._turn + 1
        if len(self._by_name) > MAX_MARKS:
            oldest = next(iter(self._by_name))
            del self._by_name[oldest]
            self._save(oldest)
            self._context.drops.count(f"too many {self._kind} names", self._place)
        self._save(name)
        return mark

    def _save(self, name: str) -> None:
        if name not in self._unsaved:
            self._unsaved.add(name)
            key = msgpack.encode((self._number, self._kind, name))
            self._context.records.put_later(MARK_RECORD, key, lambda: self._encode(name))

    def _encode(self, name: str) -> bytes | None:
        self._unsaved.discard(name)
        mark = self._by_name.get(name)
        return None if mark is None else msgpack.encode(mark)
