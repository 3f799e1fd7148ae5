"""The settings of a site's process, and when it collects garbage and gives memory back."""

import asyncio
import ctypes
import gc
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Final

# The store's thread needs the GIL a few times for each commit, and would wait 5 ms each time beside a busy loop.
_SWITCH_SECONDS: Final = 0.0005
# Messages in flight are many and short-lived, and hold no cycles.
# The middle generation is collected often: after thousands of connections it would otherwise pause the loop for long.
_COLLECTION_THRESHOLDS: Final = (50_000, 1, 100)
_LOOK_SECONDS: Final = 10
_GROWTH: Final = 1.1
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_KEPT_BYTES: Final = 4 << 20


def tune_process() -> Callable[[], None]:
    """For a site that has started. Returns what to call when it ends."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    _keep_heap()
    gc.freeze()
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    chores = [asyncio.create_task(_collect_on_growth()), asyncio.create_task(_give_memory_back())]

    def end() -> None:
        for chore in chores:
            chore.cancel()
        gc.unfreeze()  # a node that stands by again must be able to let go of this site

    return end


def _keep_heap() -> None:
    """Else glibc gives the buffer of each large batch back at once, and the next must fault its pages in again."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)


async def _collect_on_growth() -> None:
    """A closed connection is a cycle, and an old one. By the thresholds alone, a gigabyte of those would pile up.

    A full collection pauses the loop, so there is none while the number of objects is steady.
    """
    fewest = sys.getallocatedblocks()
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if sys.getallocatedblocks() > fewest * _GROWTH and gc.isenabled():  # not while a reload reads the file
            gc.collect()
            fewest = sys.getallocatedblocks()
        else:
            fewest = min(fewest, sys.getallocatedblocks())


async def _give_memory_back() -> None:
    """Unless asked, glibc keeps the heap that a burst of large messages took. Other C libraries have no such call."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(_LOOK_SECONDS)
        trim(ctypes.c_size_t(0))
