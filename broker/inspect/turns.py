"""Cuts work on many things into turns of the loop, so that clients are served in between.

Work that fits into one turn never waits. Between turns anything may change, so go through a copy of a collection.
"""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from itertools import islice
from typing import Any, Final, TypeVar

T = TypeVar("T")

# How many things make a turn of a few milliseconds, by what is done with each.
READ: Final = 4000  # a few attributes are read
VIEWED: Final = 500  # a view of it is made
WORKED: Final = 100  # it is described in full, started or stopped


async def in_turns(items: Iterable[T], size: int) -> AsyncIterator[list[T]]:
    """One list in each turn. A generator's own work is spread over the turns too."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
        if len(batch) == size:
            await asyncio.sleep(0)


async def paced(items: Iterable[T], size: int) -> AsyncIterator[T]:
    """One at a time, and so many in each turn."""
    for number, item in enumerate(items, 1):
        yield item
        if not number % size:
            await asyncio.sleep(0)


async def gathered(items: Iterable[T | None], size: int) -> list[T]:
    """A generator that filters gives None for what it leaves out, so that this work counts too."""
    return [item async for batch in in_turns(items, size) for item in batch if item is not None]


async def sorted_in_turns(items: Sequence[T], key: Callable[[T], Any]) -> list[T]:
    """As `sorted`, and as stable. `key` must be cheap."""
    runs = [sorted(batch, key=key) async for batch in in_turns(items, READ)]
    return runs[0] if len(runs) == 1 else await gathered(heapq.merge(*runs, key=key), READ)
