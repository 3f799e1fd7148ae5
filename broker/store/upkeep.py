"""Giving disk space back: rewriting mostly dead blocks, and shrinking the store."""

import asyncio
from typing import Final

from broker.store.blocks import INDEX_BITS, INDEX_MASK
from broker.store.pages import Pages

_ROUND_SECONDS: Final = 1.0
_PAGES_PER_READ: Final = 64
# Freed space is about to be used again while more messages than this arrive in a round.
_BUSY_SERIALS: Final = 1000


async def keep_store_small(pages: Pages) -> None:
    journal, blocks = pages.journal, pages.blocks
    seen: dict[int, int] = {}
    while True:
        serial = journal.state.last_serial
        await asyncio.sleep(_ROUND_SECONDS)
        # A block that is being drained is sparse for a moment too, so wait until one stands still for a round.
        for number, live in seen.items():
            if number in blocks.sparse and blocks.known[number].live == live and not journal.full:
                blocks.sparse.discard(number)
                await _compact(pages, number)
        seen = {number: blocks.known[number].live for number in blocks.sparse}
        while journal.state.last_serial - serial < _BUSY_SERIALS and await journal.on_store_thread(
            journal.store.shrink
        ):
            pass


async def _compact(pages: Pages, number: int) -> None:
    holders = [pages.by_number[page] for page in set(pages.blocks.known[number].pages) if page in pages.by_number]
    live: set[int] = set()
    for start in range(0, len(holders), _PAGES_PER_READ):
        some = holders[start : start + _PAGES_PER_READ]
        packed = await pages.read_entries(some)
        for page in some:
            if page.number not in pages.by_number:
                continue
            if page.number not in packed:
                return  # damaged, so what it points at is unknown
            for _, fields in page.live_slots(packed[page.number], 0, page.summary.count):
                if fields[1] >> INDEX_BITS == number:
                    live.add(fields[1] & INDEX_MASK)
    await pages.blocks.rewrite(number, live)
