"""Disk space set aside for the day the disk is full: even deleting a message needs room to write."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Final

RESERVE_NAME: Final = "reserve"
_MOST_BYTES: Final = 32 << 20
_CHUNK_BYTES: Final = 1 << 20
# A small store on a disk with more room than this goes without.
_ROOMY_BYTES: Final = 4 << 30


class Reserve:
    def __init__(self, folder: Path) -> None:
        self.is_spent = False  # it is wanted, and there is no room for it
        self._folder = folder
        self._path = folder / RESERVE_NAME
        self._is_possible = True

    def spend(self) -> None:
        self.is_spent = True
        self._remove()

    def is_within_reach(self, more: int) -> bool:
        """Whether it could be set aside if this many more bytes were free, and still leave room to work in."""
        disk = shutil.disk_usage(self._folder)
        return disk.free + more >= _size_on(disk.total) * 3 // 2

    def tend(self, store_bytes: int) -> None:
        disk = shutil.disk_usage(self._folder)
        size = _size_on(disk.total)
        if disk.free > _ROOMY_BYTES and store_bytes < _MOST_BYTES:
            self._remove()
            self.is_spent = False
        elif self._path.exists() and self._path.stat().st_size >= size:
            self.is_spent = False
        else:
            self._remove()
            self.is_spent = not (self.is_within_reach(0) and self._fill(size))

    def _fill(self, size: int) -> bool:
        """False if there is no room. Any other obstacle, such as a limit on file sizes, means going without."""
        try:
            if self._is_possible:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    for _ in () if _allocate(file.fileno(), size) else range(0, size, _CHUNK_BYTES):
                        file.write(os.urandom(_CHUNK_BYTES))  # a file system may compress zeros away
        except OSError as error:
            self._remove()
            self._is_possible = error.errno == errno.ENOSPC
            return not self._is_possible
        return True

    def _remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def _allocate(file: int, size: int) -> bool:
    """Takes the room without writing to it, where the file system can."""
    if hasattr(os, "posix_fallocate"):
        with suppress(OSError):  # writing meets the same obstacle
            os.posix_fallocate(file, 0, size)
    return os.fstat(file).st_blocks * 512 >= size


def _size_on(disk_bytes: int) -> int:
    return min(_MOST_BYTES, disk_bytes // 4)
