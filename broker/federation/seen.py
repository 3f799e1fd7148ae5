"""The messages that one exchange has taken from other sites, as runs of serials for each origin."""

from array import array
from bisect import bisect_right
from typing import Final

from msgspec import msgpack

from broker.store.records import Records

RECORD_KIND: Final = "seen"
MAX_RUNS: Final = 1_000_000  # of 17 bytes each
MAX_ORIGINS: Final = 20_000
_RUNS_PER_CHUNK: Final = 128
_FLOOR: Final = -1  # in place of a chunk's number

UNSEEN: Final = -1
FORGOTTEN: Final = -2  # it is older than what is remembered

_decode_chunk: Final = msgpack.Decoder(tuple[list[int], list[int], bytes]).decode


class _Chunk:
    __slots__ = ("ends", "hops", "number", "starts")

    def __init__(self, number: int) -> None:
        self.number = number
        self.starts = array("Q")
        self.ends = array("Q")
        self.hops = bytearray()

    def insert(self, index: int, start: int, end: int, hops: int) -> None:
        self.starts.insert(index, start)
        self.ends.insert(index, end)
        self.hops.insert(index, hops)

    def encode(self) -> bytes:
        return msgpack.encode((self.starts.tolist(), self.ends.tolist(), self.hops))


class _Origin:
    __slots__ = ("chunks", "floor")

    def __init__(self) -> None:
        self.chunks: list[_Chunk] = []  # in order, none empty
        self.floor = -1  # the highest serial that was evicted

    def find(self, serial: int) -> tuple[int, int]:
        """The chunk, and the run in it, that start at or before the serial. The run is -1 if none does."""
        last = self.chunks[-1]
        if serial >= last.starts[-1]:
            return len(self.chunks) - 1, len(last.starts) - 1
        position = max(bisect_right(self.chunks, serial, key=lambda chunk: chunk.starts[0]) - 1, 0)
        return position, bisect_right(self.chunks[position].starts, serial) - 1


class SeenSet:
    """The serials that one exchange has taken, by the store that they came from."""

    def __init__(self, records: Records, vhost: str, exchange: str) -> None:
        self.runs = 0
        self._records = records
        self._place = (vhost, exchange)
        self._origins: dict[str, _Origin] = {}  # by store
        self._unsaved: set[int] = set()
        self._last_number = 0

    def hops_of(self, store: str, serial: int) -> int:
        """The fewest with which it came, or UNSEEN, or FORGOTTEN."""
        origin = self._origins.get(store)
        if origin is None:
            return UNSEEN
        if serial <= origin.floor:
            return FORGOTTEN
        if not origin.chunks:
            return UNSEEN
        position, run = origin.find(serial)
        chunk = origin.chunks[position]
        return chunk.hops[run] if run >= 0 and serial <= chunk.ends[run] else UNSEEN

    def highest(self, store: str) -> int:
        """All above this serial are unseen."""
        origin = self._origins.get(store)
        return -1 if origin is None else origin.chunks[-1].ends[-1] if origin.chunks else origin.floor

    def add(self, store: str, serial: int, hops: int) -> None:
        """Also to lower the hops of one that was seen."""
        origin = self._origins.get(store) or self._new_origin(store)
        if serial <= origin.floor:
            return
        if not origin.chunks:
            origin.chunks.append(self._new_chunk())
            position, run = 0, -1
        else:
            position, run = origin.find(serial)
        chunk = origin.chunks[position]
        if run >= 0 and serial <= chunk.ends[run] and chunk.hops[run] <= hops:
            return
        if chunk.number not in self._unsaved:
            self._save(store, chunk)
        if run >= 0 and chunk.ends[run] == serial - 1 and chunk.hops[run] == hops:
            chunk.ends[run] = serial
            return
        before = len(chunk.starts)
        _add_run(chunk, run, serial, hops)
        self.runs += len(chunk.starts) - before
        if len(chunk.starts) > _RUNS_PER_CHUNK:
            self._split(store, origin, position)
            while self.runs > MAX_RUNS:
                self._evict(max(self._origins, key=lambda name: len(self._origins[name].chunks)))

    def restore(self, store: str, number: int, record: bytes) -> None:
        origin = self._origins.setdefault(store, _Origin())
        if number == _FLOOR:
            origin.floor = msgpack.decode(record, type=int)
            return
        chunk, (starts, ends, hops) = _Chunk(number), _decode_chunk(record)
        chunk.starts, chunk.ends, chunk.hops = array("Q", starts), array("Q", ends), bytearray(hops)
        origin.chunks.insert(bisect_right(origin.chunks, starts[0], key=lambda other: other.starts[0]), chunk)
        self.runs += len(starts)
        self._last_number = max(self._last_number, number)

    def _new_origin(self, store: str) -> _Origin:
        if len(self._origins) >= MAX_ORIGINS:  # the first is most likely a store that was wiped long ago
            first = next(iter(self._origins))
            while self._origins[first].chunks:
                self._evict(first)
            del self._origins[first]
            self._records.put(RECORD_KIND, self._key(first, _FLOOR), None)
        self._origins[store] = origin = _Origin()
        return origin

    def _new_chunk(self) -> _Chunk:
        self._last_number += 1
        return _Chunk(self._last_number)

    def _split(self, store: str, origin: _Origin, position: int) -> None:
        chunk, upper = origin.chunks[position], self._new_chunk()
        # Serials mostly rise, so the last chunk stays full and a new one begins.
        keep = _RUNS_PER_CHUNK if position == len(origin.chunks) - 1 else _RUNS_PER_CHUNK // 2
        upper.starts, upper.ends, upper.hops = chunk.starts[keep:], chunk.ends[keep:], chunk.hops[keep:]
        chunk.starts, chunk.ends, chunk.hops = chunk.starts[:keep], chunk.ends[:keep], chunk.hops[:keep]
        origin.chunks.insert(position + 1, upper)
        self._save(store, upper)

    def _evict(self, store: str) -> None:
        origin = self._origins[store]
        chunk = origin.chunks.pop(0)
        origin.floor = chunk.ends[-1]
        self.runs -= len(chunk.starts)
        self._unsaved.discard(chunk.number)
        self._records.put(RECORD_KIND, self._key(store, chunk.number), None)
        self._records.put(RECORD_KIND, self._key(store, _FLOOR), msgpack.encode(origin.floor))

    def _save(self, store: str, chunk: _Chunk) -> None:
        def encode() -> bytes:
            self._unsaved.discard(chunk.number)
            return chunk.encode()

        self._unsaved.add(chunk.number)
        self._records.put_later(RECORD_KIND, self._key(store, chunk.number), encode)

    def _key(self, store: str, number: int) -> bytes:
        return msgpack.encode((*self._place, store, number))


def _add_run(chunk: _Chunk, run: int, serial: int, hops: int) -> None:
    if run < 0 or chunk.ends[run] < serial:
        chunk.insert(run + 1, serial, serial, hops)
        return
    start, end, earlier = chunk.starts[run], chunk.ends[run], chunk.hops[run]
    chunk.starts[run], chunk.ends[run], chunk.hops[run] = serial, serial, hops
    if serial < end:
        chunk.insert(run + 1, serial + 1, end, earlier)
    if start < serial:
        chunk.insert(run, start, serial - 1, earlier)
