"""A backup on its way: changes to rows, and then a closing record, without which it is incomplete."""

import struct
from collections.abc import Callable, Iterator
from typing import Final

from msgspec import DecodeError, Struct, json
from xxhash import xxh3_64

from broker.store import FORMAT_VERSION, StoreError

MEDIA_TYPE: Final = "application/vnd.crossdock.backup"
OPENING: Final = b"crossdock backup, store format %d\n" % FORMAT_VERSION
_HEAD: Final = struct.Struct(">qi")  # a row and its length
_PIECE: Final = 1 << 20
_DELETED: Final = -1  # as a length
_CLOSING: Final = -1  # as a row


class Closing(Struct):
    """The last record of a backup stream."""

    site: str = ""
    taken_at: str = ""
    digest: str = ""  # of all that came before it
    error: str = ""


class Writer:
    """Encodes a backup stream at the site."""

    def __init__(self) -> None:
        self._digest = xxh3_64()

    def rows(self, changes: dict[int, bytes | None]) -> bytes:
        parts = []
        for row, data in changes.items():
            parts += [_HEAD.pack(row, _DELETED if data is None else len(data)), data or b""]
        encoded = b"".join(parts)
        self._digest.update(encoded)
        return encoded

    def close(self, site: str, taken_at: str, error: str) -> bytes:
        closing = json.encode(Closing(site, taken_at, self._digest.hexdigest(), error))
        return _HEAD.pack(_CLOSING, len(closing)) + closing


class Reader:
    """Decodes and checks a backup stream at the command."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.closing = Closing()
        self._read = read

    def changes(self) -> Iterator[tuple[int, bytes | None]]:
        """Raises StoreError unless they were all there, and as they were sent."""
        if self._read(len(OPENING)) != OPENING:
            raise StoreError("the answer is no backup that this crossdock can read; use the site's own version")
        digest = xxh3_64()
        while True:
            head = self._exactly(_HEAD.size)
            row, length = _HEAD.unpack(head)
            data = self._exactly(max(length, 0))
            if row == _CLOSING:
                break
            digest.update(head)
            digest.update(data)
            yield row, None if length == _DELETED else data
        try:
            self.closing = json.decode(data, type=Closing)
        except (DecodeError, UnicodeDecodeError, RecursionError):
            self.closing = Closing()
        if self.closing.error or self.closing.digest != digest.hexdigest():
            raise StoreError(self.closing.error or "the backup was changed on its way")

    def _exactly(self, count: int) -> bytes:
        """In pieces, since a read takes its memory at once, and the count may be damaged."""
        pieces = []
        for start in range(0, count, _PIECE):
            wanted = min(_PIECE, count - start)
            pieces.append(self._read(wanted))
            if len(pieces[-1]) < wanted:
                raise StoreError("the backup was cut off on its way")
        return b"".join(pieces)
