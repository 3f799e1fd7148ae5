"""Tells the core how much memory the process takes, so that its budget follows what all else leaves."""

import ctypes
import gc
import os
import time
from collections.abc import Callable
from typing import Final

from broker.api import Broker

STATM = "/proc/self/statm"
_SMALL_SITE: Final = 256 << 20
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_MAPPED_BYTES: Final = 512 << 10
_TRIM_SECONDS: Final = 0.1
_TRIM_FROM: Final = 0.75  # of `limits.memory`
_FIRST_COLLECTION_SECONDS: Final = 2.0
_LAST_COLLECTION_SECONDS: Final = 60.0


def watch_memory(broker: Broker) -> Callable[[], None]:
    """Returns what to call when the site ends. Only Linux tells cheaply; elsewhere the budget stays as calculated."""
    try:
        gauge = _Gauge(broker, os.open(STATM, os.O_RDONLY))
    except OSError:
        return lambda: None
    broker.backpressure.measure = gauge.read
    return gauge.close


def _map_large_buffers(limit: int) -> None:
    """A buffer with a mapping of its own goes back to the system at once. A small site cannot afford to keep them."""
    if limit < _SMALL_SITE and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _MAPPED_BYTES)  # the store's thread has a heap of its own, whose top only this frees


class _Gauge:
    def __init__(self, broker: Broker, file: int) -> None:
        self._broker = broker
        self._file = file
        self._page_bytes = os.sysconf("SC_PAGE_SIZE")
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._trimmed_at = 0.0
        _map_large_buffers(broker.limits.memory)
        self._after_trim = 0
        self._collected_at, self._collection_seconds = 0.0, _FIRST_COLLECTION_SECONDS

    def read(self) -> int:
        """Near the limit, the heap that glibc keeps for reuse is given back first, unless that has just been done."""
        limit = self._broker.limits.memory
        self._collect_if_full(limit)
        size = self._resident()
        self._after_trim = min(self._after_trim, size)
        is_due = size > max(limit * _TRIM_FROM, self._after_trim + limit // 64)
        if self._trim is not None and is_due and time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            self._trim(ctypes.c_size_t(0))
            size = self._after_trim = self._resident()
            self._trimmed_at = time.monotonic()
        return size

    def close(self) -> None:
        self._broker.backpressure.measure = int
        os.close(self._file)

    def _collect_if_full(self, limit: int) -> None:
        """Closed connections are cycles, and must not keep publishers waiting. A collection pauses the loop."""
        if not self._broker.backpressure.overhead.is_full(limit):
            self._collection_seconds = _FIRST_COLLECTION_SECONDS
        elif time.monotonic() > self._collected_at + self._collection_seconds and gc.isenabled():
            gc.collect()
            self._collected_at = time.monotonic()
            self._collection_seconds = min(2 * self._collection_seconds, _LAST_COLLECTION_SECONDS)

    def _resident(self) -> int:
        return int(os.pread(self._file, 128, 0).split()[1]) * self._page_bytes
