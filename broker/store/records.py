"""Small named values: definitions, link receipts and adapters' state."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, TypeVar

import zstandard
from msgspec import msgpack

from broker.store import rows
from broker.store.journal import Journal

log = logging.getLogger("crossdock.store")

K = TypeVar("K")
V = TypeVar("V")

_PER_WRITER: Final = 8  # the journal takes so many writers in a turn, whatever each does
_PER_PACK: Final = 500

_encode: Final = msgpack.Encoder().encode
_decode_pack: Final = msgpack.Decoder(list[tuple[int, bytes, bytes]]).decode


class Records:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._numbers: defaultdict[str, dict[bytes, int]] = defaultdict(dict)  # of the rows, by kind and key
        # Until they are taken, by kind. They are packed, as many small objects would leave holes among the lasting.
        self._loaded: defaultdict[str, list[bytes]] = defaultdict(list)
        self._untaken: dict[str, dict[bytes, bytes]] = {}
        self._changed: dict[tuple[str, bytes], Callable[[], bytes | None]] = {}
        self._batch: list[tuple[str, bytes]] = []  # the latest of those, whose writer has not run
        unpacked: defaultdict[str, list[tuple[int, bytes, bytes]]] = defaultdict(list)
        decoder = msgpack.Decoder(tuple[str, bytes, bytes])
        for number, payload in journal.scan(rows.RECORD):
            if payload is None:
                log.error("record %d in the store is damaged: one definition, receipt list or session is lost", number)
                journal.put(rows.RECORD, number, None)
                continue
            kind, key, value = decoder.decode(payload)
            some = unpacked[kind]
            some.append((number, key, value))
            if len(some) == _PER_PACK:
                self._loaded[kind].append(_pack(unpacked.pop(kind)))
        for kind, some in unpacked.items():
            self._loaded[kind].append(_pack(some))

    def take(self, kind: str) -> dict[bytes, bytes]:
        """What an earlier run stored. It is handed out once: from then on its owner holds the truth."""
        self._index(kind)
        return self._untaken.pop(kind, {})

    def take_decoded(self, kind: str, key_type: type[K], value_type: type[V]) -> Iterator[tuple[K, V]]:
        """Likewise, where keys and values are MessagePack."""
        decode_key, decode_value = msgpack.Decoder(key_type).decode, msgpack.Decoder(value_type).decode
        return ((decode_key(key), decode_value(value)) for key, value in self.take(kind).items())

    def put(self, kind: str, key: bytes, value: bytes | None) -> None:
        self.put_later(kind, key, lambda: value)

    def put_later(self, kind: str, key: bytes, encode: Callable[[], bytes | None]) -> None:
        """Store what `encode` returns just before the next commit; None deletes the record."""
        name = kind, key
        if name not in self._changed:
            if not 0 < len(self._batch) < _PER_WRITER:
                self._batch = []
                self._journal.ride(partial(self._write, self._batch))
            self._batch.append(name)
        self._changed[name] = encode

    # For kinds with very many records, whose owners keep the numbers of the rows. That saves an index of their keys.

    def take_rows(self, kind: str) -> Iterator[tuple[int, bytes, bytes]]:
        """Like `take`, each with its row. Each is let go of as it is handed out."""
        packs = self._loaded.pop(kind, [])
        while packs:
            yield from _decode_pack(zstandard.decompress(packs.pop(0)))

    def put_row(self, row: int, kind: str, key: bytes, value: bytes | None) -> int:
        """`row` is 0 for a new record. Returns its row, or 0 if None has deleted it."""
        if value is not None:
            row = row or self._journal.new_number()
            self._journal.put(rows.RECORD, row, _encode((kind, key, value)))
            return row
        if row:
            self._journal.put(rows.RECORD, row, None)
        return 0

    def _index(self, kind: str) -> dict[bytes, int]:
        numbers = self._numbers[kind]
        if kind in self._loaded:
            values = self._untaken[kind] = {}
            for row, key, value in self.take_rows(kind):
                numbers[key], values[key] = row, value
        return numbers

    def _write(self, batch: list[tuple[str, bytes]]) -> None:
        if batch is self._batch:
            self._batch = []
        for kind, key in batch:
            numbers, value = self._index(kind), self._changed.pop((kind, key))()
            if row := self.put_row(numbers.get(key, 0), kind, key, value):
                numbers[key] = row
            else:
                numbers.pop(key, 0)


def _pack(records: list[tuple[int, bytes, bytes]]) -> bytes:
    return bytes(memoryview(zstandard.compress(_encode(records), 1)))  # a copy, without the compressor's spare room
