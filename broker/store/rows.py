"""How rows are numbered, checksummed and cached."""

from typing import Final, Generic, TypeVar

from xxhash import xxh3_64_digest

# A row's id is its kind plus a number. Blocks come last, so that SQLite appends them at the end of its tree.
STATE: Final = 0
RECORD: Final = 1 << 56
DEDUP: Final = 2 << 56
PAGE_SUMMARY: Final = 3 << 56
PAGE_ENTRIES: Final = 4 << 56
SPARSE: Final = 5 << 56  # says that the block of this number may be worth rewriting
CHUNK_SUMMARY: Final = 6 << 56  # these two and the block of the same number are a part of a stream
CHUNK_INDEX: Final = 7 << 56
RETAINED_VALUE: Final = 8 << 56
RETAINED_LEAF: Final = 9 << 56  # these two are the index of the retained values
RETAINED_LOG: Final = 10 << 56
TAIL: Final = 12 << 56  # what the commit of this number changed
DEDUP_SEGMENT: Final = 13 << 56  # the next two are its parts
DEDUP_RECORDS: Final = 14 << 56
DEDUP_INDEX: Final = 15 << 56
SCRATCH: Final = 24 << 56  # of no use after a restart
BLOCK: Final = 64 << 56
LAST_NUMBER: Final = (1 << 56) - 1
LAST_ROW: Final = (1 << 63) - 1

# A row's first byte says how its payload is protected. Every protection has the same checksum after that byte, so that
# damage can be told from a wrong key or a newer format, and a damaged file salvaged, without any key.
PLAIN: Final = 0
ENCRYPTED: Final = 1
PREFIX_BYTES: Final = 9

T = TypeVar("T")


def seal(row: int, payload: bytes, protection: int = PLAIN) -> bytes:
    return _prefix(row, payload, protection) + payload


def unseal(row: int, data: bytes) -> bytes | None:
    """The payload of a plain row, or None if the row is damaged."""
    payload = data[PREFIX_BYTES:]
    return payload if data[1:PREFIX_BYTES] == xxh3_64_digest(payload, row) and data[0] == PLAIN else None


def protection_of(row: int, data: bytes) -> int | None:
    """None if the row is damaged."""
    if data and data[:PREFIX_BYTES] == _prefix(row, memoryview(data)[PREFIX_BYTES:], data[0]):
        return data[0]
    return None


def _prefix(row: int, payload: bytes | memoryview, protection: int) -> bytes:
    """The seed makes a row count as damaged if it is found under another id, or with another first byte."""
    return bytes((protection,)) + xxh3_64_digest(payload, row ^ protection << 56)


class RowCache(Generic[T]):
    """The decoded rows that were used last, by number, up to a total cost."""

    def __init__(self, most_bytes: int) -> None:
        self._rows: dict[int, tuple[T, int]] = {}  # the one used longest ago first
        self._room = most_bytes

    def get(self, number: int) -> T | None:
        found = self._rows.pop(number, None)
        if found is None:
            return None
        self._rows[number] = found
        return found[0]

    def put(self, number: int, value: T, cost: int) -> None:
        self.remove(number)
        self._rows[number] = value, cost
        self._room -= cost
        while self._room < 0:
            self.remove(next(iter(self._rows)))

    def remove(self, number: int) -> None:
        if number in self._rows:
            self._room += self._rows.pop(number)[1]
