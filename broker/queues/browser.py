"""Looking at a queue's waiting messages, in memory and on disk, without changing anything."""

from collections import deque
from typing import Final

from msgspec import Struct

from broker.queues.backlog import Backlog
from broker.queues.paged_fifo import is_live
from broker.store.blocks import ENVELOPE_BYTES, INDEX_BITS
from broker.store.pages import Entry, Packed, Page, Pages

PEEK_BYTES: Final = 4 << 20
_BLOCKS_AT_ONCE: Final = 8


class _Cold(Struct):
    """The entries of one page that were only on disk."""

    page: Page
    start: int
    end: int
    to_skip: int


class Browser:
    """Goes through what waited when it was made, in the order of delivery. What is settled meanwhile is left out."""

    def __init__(self, pages: Pages, backlog: Backlog, start: int = 0) -> None:
        self._pages = pages
        self._ahead: deque[Entry | _Cold] = deque()
        for fifo in backlog.fifos:
            start = self._add([entry for _, entry in sorted(fifo.returned)] + list(fifo.head), start)
            for page in fifo.cold:
                if start < page.cold:
                    self._ahead.append(_Cold(page, page.cursor, page.end, start))
                start = max(start - page.cold, 0)
            start = self._add(list(fifo.tail), start)

    async def next(self, count: int, max_bytes: int = PEEK_BYTES) -> list[Entry]:
        """None only at the end. It stops once the messages have `max_bytes` together."""
        entries: list[Entry] = []
        while self._ahead and len(entries) < count and max_bytes > 0:
            part = self._ahead.popleft()
            if isinstance(part, _Cold):
                found = await self._read(part, count - len(entries), max_bytes)
            elif part.is_paged_out:
                found = await self._read_paged_out(part)
            else:
                found = [] if part.settled else [part]
            entries += found
            max_bytes -= sum([len(entry.message.body) + len(entry.message.properties) for entry in found])
        return entries

    def _add(self, entries: list[Entry], start: int) -> int:
        self._ahead.extend(entries[start:])
        return max(start - len(entries), 0)

    async def _read_paged_out(self, entry: Entry) -> list[Entry]:
        """A copy, so that the FIFO's memory stays as it is."""
        (message,), page = await self._pages.blocks.read([entry.address]), entry.page
        if message is None or page is None or entry.settled:
            return []
        fields = (entry.serial, entry.address, entry.size, entry.stamp, entry.expires, entry.durable)
        copy = page.revive(entry.slot, fields, message, 0)
        copy.count, copy.redelivered = entry.count, entry.redelivered
        return [copy]

    async def _read(self, part: _Cold, count: int, max_bytes: int) -> list[Entry]:
        pages, page = self._pages, part.page
        packed = (await pages.read_entries([page])).get(page.number)
        if packed is None or page.summary.live <= 0:
            return []
        slots = [item for item in page.live_slots(packed, part.start, part.end) if item[0] not in (page.skip or ())]
        chosen = _first(slots[part.to_skip :], count, max_bytes)
        if part.to_skip + len(chosen) < len(slots):
            self._ahead.appendleft(_Cold(page, chosen[-1][0] + 1, part.end, 0))
        messages = await pages.blocks.read([fields[1] for _, fields in chosen])
        crashed_at = pages.journal.state.crashed_at_serial
        return [
            page.revive(slot, fields, message, crashed_at)
            for (slot, fields), message in zip(chosen, messages, strict=True)
            if message is not None and is_live(page, slot)
        ]


def _first(slots: list[tuple[int, Packed]], count: int, max_bytes: int) -> list[tuple[int, Packed]]:
    blocks: set[int] = set()
    for taken, (_, fields) in enumerate(slots, 1):
        blocks.add(fields[1] >> INDEX_BITS)
        max_bytes -= fields[2] + ENVELOPE_BYTES
        if taken >= count or max_bytes <= 0 or len(blocks) >= _BLOCKS_AT_ONCE:
            return slots[:taken]
    return slots
