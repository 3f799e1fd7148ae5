"""The file that holds a SQLite store's tail rows, so that a small commit writes one page of the disk.

SQLite would write several, and each of them twice. The file is written from its start again after each fold. A record
counts only with the header row that the database had when it was appended, so a fold ends them all in its own commit.
"""

import fcntl
import os
import struct
from pathlib import Path
from typing import Final

from xxhash import xxh3_64_intdigest

from broker.store import rows
from broker.store.sqlite.file import TAIL_NAME, sync_folder
from broker.store.tail import PAGE_BYTES

_RECORD: Final = struct.Struct("<QQQ")  # a check of the next two, the row, and the length of its data
_GROWTH_BYTES: Final = 256 << 10  # a write that makes a file longer costs the file system a commit of its own


class TailFile:
    """Its calls raise OSError. Opening it changes nothing."""

    def __init__(self, folder: Path, header: bytes) -> None:
        self.places: dict[int, tuple[int, int]] = {}  # by row, where its data begins, and its length
        self._path = folder / TAIL_NAME
        self._salt = xxh3_64_intdigest(header)
        self._end = self._size = 0
        self.trickle_bytes = 0  # what the last tail would have taken if its commits had all been small
        self._file: int | None = None
        if self._path.exists():
            self._file = os.open(self._path, os.O_RDWR)
            self._load(self._file)

    def read(self, row: int) -> bytes:
        assert self._file is not None
        start, length = self.places[row]
        return os.pread(self._file, length, start)

    def append(self, row: int, data: bytes) -> None:
        """Each record has pages of its own, so a write that is torn by a power cut spoils no earlier one."""
        if self._file is None:
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            sync_folder(self._path.parent)
        length, start = len(data), self._end
        end = start + _whole_pages(length)
        grows = end > self._size
        padding = bytes(end - start - _RECORD.size - length + (_GROWTH_BYTES if grows else 0))
        parts = [_RECORD.pack(self._check(row, length), row, length), data, padding]
        written = os.pwritev(self._file, parts, start)
        while start + written < end:  # the next try names the cause
            written += os.pwrite(self._file, b"".join(parts)[written:], start + written)
        _sync(self._file)
        if grows:
            self._size = start + written
            _uncache(self._file, start)
        self.places[row], self._end = (start + _RECORD.size, length), end

    def begin(self, header: bytes) -> None:
        """The database has a new header row."""
        self.trickle_bytes = len(self.places) * PAGE_BYTES * 5 // 4
        self.places, self._end, self._salt = {}, 0, xxh3_64_intdigest(header)

    def shrink(self, most_bytes: int) -> None:
        """If it is larger than that, to what it uses."""
        if self._file is not None and self._size > max(most_bytes, self._end + _GROWTH_BYTES):
            os.ftruncate(self._file, self._end)
            self._size = self._end

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file, self._size = None, 0

    def remove_if_unused(self) -> None:
        """It still has the bytes of earlier records."""
        if not self.places:
            self.close()
            self._path.unlink(missing_ok=True)

    def _load(self, file: int) -> None:
        """It reads on past damage, so that the loss can be told. Only the last record may never have been whole."""
        self._size, start = os.fstat(file).st_size, 0
        while start + _RECORD.size <= self._size:
            check, row, length = _RECORD.unpack(os.pread(file, _RECORD.size, start))
            if check == self._check(row, length):
                self.places[row] = start + _RECORD.size, length
                start = self._end = start + _whole_pages(length)
            else:
                start += PAGE_BYTES
        if self.places and rows.protection_of(last := max(self.places), self.read(last)) is None:
            del self.places[last]

    def _check(self, row: int, length: int) -> int:
        return xxh3_64_intdigest(b"%d %d" % (row, length), self._salt)


def _whole_pages(length: int) -> int:
    return -(-(_RECORD.size + length) // PAGE_BYTES) * PAGE_BYTES


def _sync(file: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", 0):  # on macOS nothing less reaches the disk
        fcntl.fcntl(file, full_sync)
    else:
        os.fdatasync(file)


def _uncache(file: int, start: int) -> None:
    """Linux may cache a long write as one piece, and then count all of that as written when a page of it changes."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file, start, 0, os.POSIX_FADV_DONTNEED)
