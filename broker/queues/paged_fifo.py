"""The waiting messages of one priority in one queue, of which only the oldest and the newest are in memory.

From oldest to newest: `returned` (came back from consumers), `head`, `cold` (only on disk), `tail`. What cannot
become cold, since it is out of order or transient, keeps its entry in memory, and only its message is paged out.
"""

import heapq
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import chain, groupby
from operator import attrgetter
from typing import Final, Protocol

from broker.queues.paging import discard, one_read, page_in, page_out, read_messages
from broker.runtime.bodies import HEAVY
from broker.runtime.context import Context
from broker.store.blocks import BLOCKS_PER_READ, INDEX_BITS
from broker.store.pages import MAX_ENTRIES, MIN_ENTRIES, MIN_ENTRIES_WHEN_DEEP, SETTLED, Entry, Packed, Page, Run

DORMANT_PAGES: Final = 16  # with more, waking would cost too much
_PAGES_PER_LOAD: Final = 64
_ENTRY_COST: Final = 600

_page_of: Final = attrgetter("page")
_serial_of: Final = attrgetter("serial")

# Told the number, body bytes and first serial (0 if unknown) of waiting messages that could not be read back.
DamageReport = Callable[[int, int, int], None]


class FifoOwner(Protocol):
    """The backlog, as its FIFOs see it."""

    def allowance(self) -> int: ...
    def is_crowded_out(self) -> bool: ...
    def gone_cold(self) -> None: ...


class PagedFifo:
    """The waiting messages of one priority, in order, with the middle on disk."""

    def __init__(self, context: Context, queue_id: int, priority: int, owner: FifoOwner) -> None:
        self.priority = priority
        self.returned: list[tuple[int, Entry]] = []
        self.head: deque[Entry] = deque()
        self.head_cost = 0
        self.cold: deque[Page] = deque()
        self.tail: deque[Entry] = deque()
        self._tail_cost = 0
        self._context = context
        self._queue_id = queue_id
        self._owner = owner
        self._unwritten: list[Entry] = []
        self._open_page: Page | None = None
        self._purges = 0
        self._passed = 0  # all that is only on disk has a higher serial
        self._loading: list[Page] = []
        self._is_paging_in = False
        self._may_page_out = False  # some returned entry may have its message in memory

    def is_empty(self) -> bool:
        return not (self.head or self.returned or self.tail or self.cold)

    def add(self, entry: Entry, allowance: int) -> None:
        if self.cold or self.tail or self.head_cost >= allowance:
            self.tail.append(entry)
            self._tail_cost += entry.cost
        else:
            self.head.append(entry)
            self.head_cost += entry.cost
            if not entry.durable:
                if entry.cost >= HEAVY:
                    self._context.backpressure.sheddable[self] = self._shed
                return
        journal = self._context.journal
        if not self._unwritten:
            journal.defer(self._write)
        self._unwritten.append(entry)
        journal.pending_bytes += entry.cost

    def add_cold(self, run: Run) -> None:
        """Entries that go straight to disk. No load may be under way."""
        if self._unwritten:
            self._write()
        if self.tail:
            for page in {entry.page: None for entry in self.tail}:
                assert page is not None
                page.flush()
            self._evict(len(self.tail))
        page = self._page_with_room()
        if not page.cold:
            self.cold.append(page)
        page.extend_cold(run)
        self._close_if_long(page)
        self._unload_if_cold(page)

    def shed_if_short(self) -> None:
        if len(self.head) <= MAX_ENTRIES and not self.returned:
            self._shed()

    def can_be_dormant(self) -> bool:
        """Whether all that waits is in a few pages, which hold nothing else."""
        if self.head or self.tail or self.returned or len(self.cold) > DORMANT_PAGES:
            return False
        if any(not entry.settled for entry in self._unwritten):  # they were delivered before their commit
            return False
        return all(page.cold == page.summary.live and page.is_in_order for page in self.cold)

    def make_dormant(self) -> tuple[list[int], bytes]:
        """The end of this FIFO. Returns the numbers of its pages, and the entries of the last if that is open."""
        self._context.backpressure.sheddable.pop(self, None)
        is_open = bool(self.cold) and self.cold[-1] is self._open_page
        numbers, packed = [page.number for page in self.cold], self.cold[-1].packed if is_open else b""
        while self.cold:
            self._context.pages.make_dormant(self.cold.pop())
        self._unwritten = []
        return numbers, packed

    def wake(self, numbers: tuple[int, ...], packed: bytes) -> None:
        """With what `make_dormant` returned."""
        self.cold.extend([self._context.pages.wake(number) for number in numbers])
        if packed:
            self._open_page = self.cold[-1]
            self._open_page.packed = packed

    def put_back(self, entry: Entry) -> None:
        heapq.heappush(self.returned, (entry.serial, entry))
        if entry.cost >= HEAVY:
            self._may_page_out = True
            self._context.backpressure.sheddable[self] = self._shed

    def peek(self) -> Entry | None:
        """The oldest entry, if it is in memory with its message."""
        entry = self._first()
        return None if entry is None or entry.is_paged_out else entry

    def next_expiry(self) -> int:
        """When it is worth reading the front back to look for expired entries. 0 is never."""
        entry = self._first()
        if entry is not None:
            return entry.expires
        return self.cold[0].summary.expires if self.cold else 0

    def _first(self) -> Entry | None:
        if self.returned:
            return self.returned[0][1]
        if not self.head and self.tail and not self.cold:
            self._promote()
        return self.head[0] if self.head else None

    def pop(self) -> None:
        """Remove what `peek` returned."""
        if self.returned:
            heapq.heappop(self.returned)
        else:
            self.head_cost -= self.head.popleft().cost

    def take(self, limit: int, cost: int, now: int, committed: int) -> list[Entry]:
        """Remove the oldest entries, stopping short of one that has expired, awaits its commit or is on disk."""
        taken: list[Entry] = []
        head, returned = self.head, self.returned
        is_in_order = not returned
        for _ in range(limit):
            entry = head[0] if head and not returned else self._first()
            if entry is None or cost <= 0 or entry.is_paged_out or 0 < entry.expires < now:
                break
            if entry.gated and entry.serial > committed:
                break
            if returned:
                heapq.heappop(returned)
            else:
                self.head_cost -= head.popleft().cost
            taken.append(entry)
            cost -= entry.cost
        if taken and is_in_order:
            self._passed = taken[-1].serial
        return taken

    async def find_floor(self) -> None:
        """After a start, since a link may settle what it had claimed before anything here is read."""
        page = self.cold[0] if self.cold else None
        if page is not None and (packed := (await self._context.pages.read_entries([page])).get(page.number)):
            self._passed = (
                min([fields[0] for _, fields in page.live_slots(packed, page.cursor, page.end)], default=1) - 1
            )

    def floor(self, most: int) -> int:
        """A serial up to which nothing waits here. It is not above `most`."""
        if self.returned:
            most = min(most, self.returned[0][0] - 1)
        if self.head:
            return min(most, self.head[0].serial - 1)
        if self.cold:
            return min(most, self._passed)
        return min(most, self.tail[0].serial - 1) if self.tail else most

    def oldest_stamp(self) -> int | None:
        entry = self._first()
        if entry is not None:
            return entry.stamp
        return self.cold[0].summary.stamp if self.cold else None

    def clear(self) -> list[Entry]:
        """Settle what is only on disk, and return the entries in memory for the queue to settle."""
        self._purges += 1
        self._context.backpressure.sheddable.pop(self, None)
        for page in self.cold:
            if page.cold == page.summary.live:
                page.discard()
            else:
                for slot, fields in page.cold_slots():
                    page.settle_unread(slot, fields)
        entries = [entry for _, entry in self.returned] + list(self.head) + list(self.tail)
        self.returned, self.head_cost, self._tail_cost = [], 0, 0
        for part in (self.head, self.cold, self.tail):
            part.clear()
        return entries

    def waiting_among(self, entries: list[Entry]) -> set[int]:
        """The serials of those that still wait here. They are from a `Browser`, and so may be copies."""
        in_memory = {entry.serial for entry in chain(self.head, self.tail)} | {serial for serial, _ in self.returned}
        return {entry.serial for entry in entries if entry.serial in in_memory or _is_cold(entry)}

    def withdraw(self, entries: list[Entry]) -> None:
        """Settle entries that wait, wherever in the FIFO. No load may be under way."""
        serials = {entry.serial for entry in entries}
        loaded = chain(self.head, self.tail, [entry for _, entry in self.returned])
        in_memory = {entry.serial: entry for entry in loaded if entry.serial in serials}
        for seen in entries:
            entry = in_memory.get(seen.serial, seen)
            entry.settled = True
            if isinstance(page := entry.page, Page):
                # Marked now, not at the commit: its neighbours may go cold before that, as a range with it in between.
                page.cold += entry.serial in in_memory
                size = entry.size
                page.settle_unread(entry.slot, (entry.serial, entry.address, size, entry.stamp, 0, entry.durable))
        self._context.backpressure.resident -= self._context.backpressure.bodies.release(list(in_memory.values()))
        self._drop_settled()

    def _drop_settled(self) -> None:
        self.returned = sorted([item for item in self.returned if not item[1].settled])
        self.head = deque([entry for entry in self.head if not entry.settled])
        self.tail = deque([entry for entry in self.tail if not entry.settled])
        self.cold = deque([page for page in self.cold if page.cold])
        self.head_cost = sum([entry.cost for entry in self.head])
        self._tail_cost = sum([entry.cost for entry in self.tail])

    async def load(self, cost: int, report_damage: DamageReport) -> None:
        """Bring about this cost of the oldest cold entries, and at least one, into the head."""
        first = self._first()
        self._is_paging_in = first is not None and first.is_paged_out
        try:
            if self._is_paging_in:
                await self._page_in(cost, report_damage)
            else:
                self._loading = self._next_pages(cost)
                await self._load(self._loading, cost, report_damage)
        finally:
            self._loading, self._is_paging_in = [], False

    async def _page_in(self, cost: int, report_damage: DamageReport) -> None:
        count = min(len(self.returned), cost // _ENTRY_COST + 1)
        oldest = [heapq.heappop(self.returned) for _ in range(count)]
        for item in oldest:
            heapq.heappush(self.returned, item)
        damaged = await page_in(self._context, one_read([item[1] for item in oldest] or self.head, cost))
        self._may_page_out = True
        self._context.backpressure.sheddable[self] = self._shed
        if damaged:
            discard(self._context.backpressure, damaged)
            self._drop_settled()
            report_damage(len(damaged), sum([entry.size for entry in damaged]), damaged[0].serial)

    async def _load(self, pages: list[Page], cost: int, report_damage: DamageReport) -> None:
        context, purges = self._context, self._purges
        packed = await context.pages.read_entries(pages)
        if purges != self._purges or not pages:
            return
        if pages[0].number not in packed:
            report_damage(pages[0].cold, pages[0].summary.live_bytes, 0)
            self.cold.popleft().discard()
            return
        chosen = _choose(pages, packed, cost)
        messages = await read_messages(context, [(fields[0], fields[1]) for _, _, fields in chosen])
        if purges != self._purges:
            return
        backpressure, crashed_at, loaded = context.backpressure, context.journal.state.crashed_at_serial, 0
        damaged: list[Packed] = []
        for (page, slot, fields), message in zip(chosen, messages, strict=True):
            page.cursor = slot + 1
            if message is None:
                damaged.append(fields)
                page.settle_unread(slot, fields)
            else:
                entry = page.revive(slot, fields, message, crashed_at)
                page.cold -= 1
                loaded += entry.cost
                backpressure.resident += entry.cost if entry.cost < HEAVY else backpressure.bodies.hold(entry)
                self.head.append(entry)
                if loaded >= cost:  # sooner than foreseen, where the properties outweigh the bodies
                    break
        self.head_cost += loaded
        backpressure.sheddable[self] = self._shed
        while self.cold and not self.cold[0].cold:
            self.cold.popleft()
        if damaged:
            report_damage(len(damaged), sum(fields[2] for fields in damaged), damaged[0][0])

    def _next_pages(self, cost: int) -> list[Page]:
        pages: list[Page] = []
        for page in self.cold:
            pages.append(page)
            cost -= page.cold * (_ENTRY_COST + page.summary.live_bytes // max(page.summary.live, 1))
            if cost <= 0 or len(pages) == _PAGES_PER_LOAD:
                break
        return pages

    def _promote(self) -> None:
        allowance = max(self._owner.allowance(), 1)
        while self.tail and self.head_cost < allowance:
            entry = self.tail.popleft()
            self._tail_cost -= entry.cost
            self.head_cost += entry.cost
            self.head.append(entry)

    def _write(self) -> None:
        entries = [entry for entry in self._unwritten if not entry.settled]
        self._unwritten = []
        if not entries:
            return
        self._context.backpressure.sheddable[self] = self._shed
        start = 0
        while start < len(entries):
            page = self._page_with_room()
            end = start + MAX_ENTRIES - page.summary.count
            page.extend(entries[start:end])
            self._close_if_long(page)
            start = end
        if self.tail or self._owner.is_crowded_out():
            self._context.journal.after_commit(self._trim_tail)

    def _page_with_room(self) -> Page:
        page = self._open_page
        if page is None or page.summary.live <= 0:
            return self._context.pages.create(self._queue_id, self.priority)
        return page

    def _close_if_long(self, page: Page) -> None:
        is_short = page.summary.count < min(MIN_ENTRIES + len(self.cold), MIN_ENTRIES_WHEN_DEEP)
        self._open_page = page if is_short else None

    def _trim_tail(self) -> None:
        """A short tail stays, for a consumer to catch up with."""
        if self._tail_cost > self._owner.allowance():
            self._evict_tail()
        self._owner.gone_cold()

    def _shed(self) -> bool:
        """Let go of all that can be read back. False if more can follow soon."""
        if self._loading or self._is_paging_in:
            return False
        self._evict_tail()
        committed, head = self._context.journal.committed_serial, self.head
        entries: list[Entry] = []
        while head and head[-1].page is not None and head[-1].page.is_in_order and head[-1].serial <= committed:
            entries.append(head.pop())
        for page, group in groupby(entries, _page_of):
            run = list(group)
            if not page.cold:
                page.end = run[0].slot + 1
                self.cold.appendleft(page)
            page.cursor = run[-1].slot
            self.head_cost -= self._let_go(page, run)
        return self._page_out() and not self.tail and not (head and head[-1].durable)

    def _page_out(self) -> bool:
        returned = [item[1] for item in self.returned] if self._may_page_out else []
        copies, is_done = page_out(self._context, self._queue_id, chain(returned, self.head))
        if copies:
            self.returned = [(serial, copies.get(serial, entry)) for serial, entry in self.returned]
            self.head = deque([copies.get(entry.serial, entry) for entry in self.head])
        self._may_page_out = self._may_page_out and not is_done
        return is_done

    def _evict_tail(self) -> None:
        self._evict(bisect_right(self.tail, self._context.journal.committed_serial, key=_serial_of))

    def _evict(self, count: int) -> None:
        pop = self.tail.popleft
        for page, group in groupby([pop() for _ in range(count)], _page_of):
            run = list(group)
            if not page.cold:
                page.cursor = run[0].slot
                self.cold.append(page)
            page.end = run[-1].slot + 1
            self._tail_cost -= self._let_go(page, run)

    def _let_go(self, page: Page, entries: list[Entry]) -> int:
        cost = sum([entry.cost for entry in entries])
        self._context.backpressure.resident -= self._context.backpressure.bodies.release(entries)
        page.cold += len(entries)
        self._unload_if_cold(page)
        return cost

    def _unload_if_cold(self, page: Page) -> None:
        if page.cold == page.summary.live and page is not self._open_page and page not in self._loading:
            page.packed = b""


def is_live(page: Page, slot: int) -> bool:
    return page.summary.live > 0 and (page.marks is None or page.marks[slot] != SETTLED)


def _is_cold(entry: Entry) -> bool:
    page, slot = entry.page, entry.slot
    return isinstance(page, Page) and page.cold > 0 and page.cursor <= slot < page.end and is_live(page, slot)


def _choose(pages: list[Page], packed: dict[int, bytes], cost: int) -> list[tuple[Page, int, Packed]]:
    chosen: list[tuple[Page, int, Packed]] = []
    blocks: set[int] = set()
    for page in pages:
        if page.number not in packed:
            break
        page.packed = page.packed or packed[page.number]
        for slot, fields in page.cold_slots():
            chosen.append((page, slot, fields))
            blocks.add(fields[1] >> INDEX_BITS)
            cost -= fields[2] + _ENTRY_COST
            if cost <= 0 or len(blocks) >= BLOCKS_PER_READ:
                return chosen
    return chosen
