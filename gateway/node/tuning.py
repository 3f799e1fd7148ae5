"""The settings of a site's process, and when it gives memory back."""

import asyncio
import ctypes
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from broker.api import Broker
from gateway.node.garbage import Collector

# The store's thread needs the GIL a few times for each commit, and would wait 5 ms each time beside a busy loop.
_SWITCH_SECONDS: Final = 0.0005
_LOOK_SECONDS: Final = 10
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_KEPT_BYTES: Final = 4 << 20


def tune_process(broker: Broker) -> Callable[[], None]:
    """For a site that has started. Returns what to call when it ends."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    _keep_heap()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    collector = Collector(broker)
    chores = [asyncio.create_task(collector.watch()), asyncio.create_task(_give_memory_back())]

    def end() -> None:
        for chore in chores:
            chore.cancel()
        collector.close()

    return end


def _keep_heap() -> None:
    """Else glibc gives the buffer of each large batch back at once, and the next must fault its pages in again."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)


async def _give_memory_back() -> None:
    """Unless asked, glibc keeps the heap that a burst of large messages took. Other C libraries have no such call."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(_LOOK_SECONDS)
        trim(ctypes.c_size_t(0))
