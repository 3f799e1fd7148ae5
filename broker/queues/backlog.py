"""The waiting messages of one queue: a FIFO for each priority, read back from disk to be delivered or browsed."""

import asyncio
from collections import deque
from typing import Final, Protocol

from msgspec import Struct

from broker.queues.paged_fifo import DORMANT_PAGES, PagedFifo, is_live
from broker.queues.paging import report_damage
from broker.runtime.context import Context
from broker.store.blocks import ENVELOPE_BYTES, INDEX_BITS
from broker.store.pages import Entry, Packed, Page, Pages, Run, has_claims, marks_of

_MOST_PER_LOAD: Final = 2 << 20
_LEAST_PER_LOAD: Final = 16 << 10
PEEK_BYTES: Final = 4 << 20
_BLOCKS_AT_ONCE: Final = 8
_CROWD: Final = 2000  # once so many have messages in memory, a queue that nobody reads keeps none there
_NO_FIFOS: Final[list[PagedFifo]] = []  # shared, and never changed


class BacklogOwner(Protocol):
    """The queue, as its backlog sees it."""

    @property
    def place(self) -> str: ...
    def wake(self) -> None: ...
    def rest(self) -> None: ...


class _Deleted:
    """In place of the owner."""

    def __init__(self, place: str) -> None:
        self.place = place

    def wake(self) -> None:
        pass

    def rest(self) -> None:
        pass


class Backlog:
    """While nobody reads it and all is on disk, it is dormant: it has no FIFO, but only the numbers of its pages."""

    __slots__ = (
        "_context", "_dormant", "_fifos", "_open_entries", "_owner", "_queue_id", "count", "has_consumers",
        "is_browsed", "is_polled", "loading", "size",
    )  # fmt: skip

    def __init__(self, context: Context, queue_id: int, owner: BacklogOwner) -> None:
        self.count = 0
        self.size = 0  # of the bodies
        self.has_consumers = False
        self.is_polled = False
        self.is_browsed = False  # a browser knows its pages, so they must stay the same objects
        self.loading: asyncio.Task[None] | None = None
        self._context = context
        self._queue_id = queue_id
        self._owner = owner
        self._fifos = _NO_FIFOS
        self._dormant: tuple[int, ...] = ()
        self._open_entries = b""  # of the last dormant page, if more may join them

    @property
    def fifos(self) -> list[PagedFifo]:
        """Highest priority first. Asking wakes it."""
        if self._dormant:
            fifo = PagedFifo(self._context, self._queue_id, 0, self)
            fifo.wake(self._dormant, self._open_entries)
            self._fifos, self._dormant, self._open_entries = [fifo], (), b""
        return self._fifos

    def rest(self) -> None:
        """Become dormant if it can. Nobody may be working with a FIFO."""
        if self.has_consumers or self.is_browsed or self.loading is not None or not self._fifos:
            return
        for fifo in self._fifos if self.is_crowded_out() else _NO_FIFOS:
            fifo.shed_if_short()
        if all(fifo.can_be_dormant() and not (fifo.priority and fifo.cold) for fifo in self._fifos):
            for fifo in self._fifos:
                numbers, packed = fifo.make_dormant()
                if numbers:
                    self._dormant, self._open_entries = tuple(numbers), packed
            self._fifos = _NO_FIFOS

    def gone_cold(self) -> None:
        self._owner.rest()

    def is_crowded_out(self) -> bool:
        return not self.has_consumers and not self.is_polled and len(self._context.backpressure.sheddable) >= _CROWD

    def allowance(self) -> int:
        return 0 if self.is_crowded_out() else self._context.backpressure.fifo_allowance(self.has_consumers)

    def expect_consumers(self) -> None:
        """Makes the usual FIFO now, or one message to thousands of new subscribers would wait for all of theirs."""
        self.has_consumers = True
        self._fifo(0)

    def restore_dormant(self, numbers: list[int]) -> bool:
        """At a start. False, with nothing changed, if the pages need to be looked at."""
        if len(numbers) > DORMANT_PAGES:
            return False
        count = size = 0
        for number in numbers:
            summary = self._context.pages.dormant_summary(number)
            if summary.priority or (summary.marks and has_claims(marks_of(summary))):
                return False
            count, size = count + summary.live, size + summary.live_bytes
        self._dormant, self.count, self.size = tuple(numbers), count, size
        return True

    def restore(self, page: Page, size: int) -> None:
        self._fifo(page.summary.priority).cold.append(page)
        self.count += page.cold
        self.size += size

    def add(self, entry: Entry, allowance: int) -> None:
        self._fifo(entry.priority).add(entry, allowance)
        self.count += 1
        self.size += entry.size

    def add_cold(self, runs: list[Run]) -> None:
        """Of the lowest priority, while nothing is `loading`."""
        fifo = self._fifo(0)
        for run in runs:
            fifo.add_cold(run)
            self.count += run.count
            self.size += run.size

    def has_cold(self) -> bool:
        return bool(self._dormant or (self._fifos and self._fifos[-1].cold))

    def next_expiry(self) -> int:
        """When it is worth looking for expired entries. 0 is never."""
        if self._dormant:
            return self._context.pages.dormant_summary(self._dormant[0]).expires
        return min([at for fifo in self._fifos if (at := fifo.next_expiry())], default=0)

    def put_back(self, entry: Entry) -> None:
        self._fifo(entry.priority).put_back(entry)
        self.count += 1
        self.size += entry.size

    def most_urgent(self) -> PagedFifo:
        """Only while `count` is not 0, like `least_urgent`."""
        fifos = self._fifos or self.fifos
        return fifos[0] if len(fifos) == 1 else next(fifo for fifo in fifos if not fifo.is_empty())

    def least_urgent(self) -> PagedFifo:
        return next(fifo for fifo in reversed(self.fifos) if not fifo.is_empty())

    def take(self, fifo: PagedFifo, limit: int, cost: int, now: int, committed: int) -> list[Entry]:
        entries = fifo.take(limit, cost, now, committed)
        self.count -= len(entries)
        self.size -= sum([entry.size for entry in entries])
        return entries

    def remove_first(self, fifo: PagedFifo, entry: Entry) -> None:
        fifo.pop()
        self.count -= 1
        self.size -= entry.size

    async def at_rest(self) -> None:
        """Returns when nothing is being read back, which holds until the caller next waits."""
        while self.loading is not None:
            await asyncio.shield(self.loading)

    def still_waiting(self, entries: list[Entry]) -> list[Entry]:
        waiting: set[int] = set()
        for fifo in self.fifos:
            waiting |= fifo.waiting_among([entry for entry in entries if entry.priority == fifo.priority])
        return [entry for entry in entries if entry.serial in waiting]

    def withdraw(self, entries: list[Entry]) -> None:
        """Settle some of what `still_waiting` has just returned, while `at_rest`."""
        for fifo in self.fifos:
            if own := [entry for entry in entries if entry.priority == fifo.priority]:
                fifo.withdraw(own)
        self.count -= len(entries)
        self.size -= sum([entry.size for entry in entries])

    def oldest_stamp(self) -> int | None:
        if self._dormant:
            return self._context.pages.dormant_summary(self._dormant[0]).stamp
        return min((stamp for fifo in self._fifos if (stamp := fifo.oldest_stamp()) is not None), default=None)

    def clear(self) -> list[Entry]:
        """Settle what is only on disk, and return the rest."""
        self.count = self.size = 0
        return [entry for fifo in self.fifos for entry in fifo.clear()]

    def close(self) -> None:
        """After `clear`, for a queue that is deleted. Without a cycle, it is freed with no collection of garbage."""
        self._owner, self._fifos = _Deleted(self._owner.place), _NO_FIFOS

    def load(self, fifo: PagedFifo, least: int = _LEAST_PER_LOAD) -> "asyncio.Task[None]":
        """Start to read the FIFO's next entries, unless a read is under way."""
        if self.loading is None:
            cost = max(min(self.allowance() - fifo.head_cost, _MOST_PER_LOAD), least)
            self.loading = self._context.spawn(self._load(fifo, cost))
            self._context.reading += 1
        return self.loading

    def read_ahead(self) -> None:
        fifo = self.most_urgent()
        if fifo.cold and fifo.head_cost < self.allowance() // 2:
            self.load(fifo)

    async def _load(self, fifo: PagedFifo, cost: int) -> None:
        await self._context.backpressure.wait_for_room_to_read()
        async with self._context.loads:
            self._context.backpressure.make_room()
            await fifo.load(cost, self._report_damage)
            self.loading = None
            self._context.reading -= 1
            self._owner.wake()  # before the next read makes its room, which could undo this one

    def _report_damage(self, count: int, size: int, serial: int) -> None:
        self.count -= count
        self.size -= size
        report_damage(self._context.drops, self._owner.place, count, size, serial)

    def _fifo(self, priority: int) -> PagedFifo:
        fifos = self._fifos or self.fifos
        if fifos and fifos[-1].priority == priority:
            return fifos[-1]
        for fifo in fifos:
            if fifo.priority == priority:
                return fifo
        fifo = PagedFifo(self._context, self._queue_id, priority, self)
        self._fifos = sorted([*fifos, fifo], key=lambda fifo: -fifo.priority) if fifos else [fifo]
        return fifo


class _Cold(Struct):
    """The entries of one page that were only on disk."""

    page: Page
    start: int
    end: int
    to_skip: int


class Browser:
    """Goes through what waited when it was made, in the order of delivery, and changes nothing.

    What is settled meanwhile is left out.
    """

    def __init__(self, pages: Pages, backlog: Backlog, start: int = 0) -> None:
        self._pages = pages
        self._ahead: deque[Entry | _Cold] = deque()
        backlog.is_browsed = True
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
