"""How rows are numbered and checksummed."""

from typing import Final

from xxhash import xxh3_64_digest

# A row's id is its kind plus a number. Blocks come last, so that SQLite appends them at the end of its tree.
STATE: Final = 0
RECORD: Final = 1 << 56
DEDUP: Final = 2 << 56
PAGE_SUMMARY: Final = 3 << 56
PAGE_ENTRIES: Final = 4 << 56
SPARSE: Final = 5 << 56  # says that the block of this number may be worth rewriting
BLOCK: Final = 64 << 56
LAST_NUMBER: Final = (1 << 56) - 1

# The first byte says how the payload is protected. Its other values are kept for ciphers.
_CHECKSUMMED: Final = b"\0"


def seal(row: int, payload: bytes) -> bytes:
    """The row id seeds the checksum, so a row found under another id counts as damaged too."""
    return b"".join((_CHECKSUMMED, xxh3_64_digest(payload, row), payload))


def unseal(row: int, data: bytes) -> bytes | None:
    """The payload, or None if the row is damaged."""
    payload = data[9:]
    return payload if data[:9] == _CHECKSUMMED + xxh3_64_digest(payload, row) else None
