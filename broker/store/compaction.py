"""Giving disk space back: rewriting mostly dead blocks, and shrinking the store."""

import asyncio
from functools import partial
from itertools import islice
from typing import Final

from broker.store.blocks import INDEX_BITS, INDEX_MASK
from broker.store.pages import Pages

_ROUND_SECONDS: Final = 1.0
_PAGES_PER_READ: Final = 64
_REWRITES_PER_ROUND: Final = 1024
# While more rows than this change in a round, freed space may soon be used again, and shrinking would slow the work.
_BUSY_ROWS: Final = 100
_SPARE_WHEN_BUSY: Final = 64 << 20
_SPARE_WHEN_QUIET: Final = 2 << 20


async def keep_store_small(pages: Pages) -> None:
    journal, blocks = pages.journal, pages.blocks
    seen: dict[int, int] = {}
    written = journal.rows_written
    while True:
        journal.fold_if_worthwhile()
        # Once in each round at least, as the store also looks after its reserve then.
        while True:
            is_busy = journal.rows_written - written > _BUSY_ROWS and not journal.is_short_of_disk
            shrink = partial(journal.store.shrink, _SPARE_WHEN_BUSY if is_busy else _SPARE_WHEN_QUIET)
            if not await journal.on_store_thread(shrink) or is_busy:
                break
        # A block that is being drained is sparse for a moment too, so wait until one stands still for a round.
        for number, live in seen.items():
            if number in blocks.sparse and blocks.known[number].live == live and not journal.full:
                block, holds = blocks.known[number], blocks.known[number].holds
                indexes = await _live_indexes(pages, number)
                if block.holds == holds:  # else a message may have moved to a page that was read before
                    await blocks.rewrite(number, indexes)
        seen = {number: blocks.known[number].live for number in islice(blocks.sparse, _REWRITES_PER_ROUND)}
        written = journal.rows_written
        await asyncio.sleep(_ROUND_SECONDS)


async def _live_indexes(pages: Pages, number: int) -> set[int] | None:
    """None if a damaged page leaves that unknown."""
    holders = pages.blocks.known[number].pages[:]
    live: set[int] = set()
    for start in range(0, len(holders), _PAGES_PER_READ):
        some = [page for page in map(pages.look_at, set(holders[start : start + _PAGES_PER_READ])) if page is not None]
        packed = await pages.read_entries(some)
        for page in some:
            if pages.look_at(page.number) is None:
                continue
            if page.number not in packed:
                return None
            for _, fields in page.live_slots(packed[page.number], 0, page.summary.count):
                if fields[1] >> INDEX_BITS == number:
                    live.add(fields[1] & INDEX_MASK)
        await asyncio.sleep(0)
    return live
