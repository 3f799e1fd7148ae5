"""Small named values: definitions, link receipts and adapters' state."""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from msgspec import msgpack

from broker.store import rows
from broker.store.journal import Journal

log = logging.getLogger("crossdock.store")

K = TypeVar("K")
V = TypeVar("V")


class Records:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._numbers: dict[tuple[str, bytes], int] = {}
        self._loaded: dict[str, dict[bytes, bytes]] = {}
        self._changed: dict[tuple[str, bytes], Callable[[], bytes | None]] = {}
        decoder = msgpack.Decoder(tuple[str, bytes, bytes])
        for number, payload in journal.scan(rows.RECORD):
            if payload is None:
                log.error("record %d in the store is damaged: one definition, receipt list or session is lost", number)
                journal.put(rows.RECORD, number, None)
                continue
            kind, key, value = decoder.decode(payload)
            self._numbers[kind, key] = number
            self._loaded.setdefault(kind, {})[key] = value

    def take(self, kind: str) -> dict[bytes, bytes]:
        """What an earlier run stored. It is handed out once: from then on its owner holds the truth."""
        return self._loaded.pop(kind, {})

    def take_decoded(self, kind: str, key_type: type[K], value_type: type[V]) -> Iterator[tuple[K, V]]:
        """Likewise, where keys and values are MessagePack."""
        decode_key, decode_value = msgpack.Decoder(key_type).decode, msgpack.Decoder(value_type).decode
        return ((decode_key(key), decode_value(value)) for key, value in self.take(kind).items())

    def put(self, kind: str, key: bytes, value: bytes | None) -> None:
        self.put_later(kind, key, lambda: value)

    def put_later(self, kind: str, key: bytes, encode: Callable[[], bytes | None]) -> None:
        """Store what `encode` returns just before the next commit; None deletes the record."""
        if not self._changed:
            self._journal.ride(self._write)
        self._changed[kind, key] = encode

    def _write(self) -> None:
        changed, self._changed = self._changed, {}
        for name, encode in changed.items():
            value = encode()
            if value is not None:
                if name not in self._numbers:
                    self._numbers[name] = self._journal.new_number()
                self._journal.put(rows.RECORD, self._numbers[name], msgpack.encode((*name, value)))
            elif name in self._numbers:
                self._journal.put(rows.RECORD, self._numbers.pop(name), None)
