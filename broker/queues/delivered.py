"""What a link has delivered to another site, kept to refill that site if its store goes backwards.

Both sites count the link's messages, and a message's number in that count is its position. The log is made of pages,
whose entries point at the blocks that the source's queue has written already. An entry has its position where a
queue's has its expiry. Its mark is 0, or else says which refill owes it; the latest refill goes first.
"""

from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Final, NamedTuple

from msgspec import Struct, msgpack

from broker.model.history import lowest_of_each_run
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.settings import KeepDelivered
from broker.runtime.backpressure import STORED_OVERHEAD
from broker.runtime.context import Context
from broker.store.pages import MAX_ENTRIES, MIN_ENTRIES, MIN_ENTRIES_WHEN_DEEP, SETTLED, Packed, Page

DELIVERED_RECORD: Final = "delivered"
LOST_IN_RESTORE: Final = "lost in a restore"
IN_ITS_STREAM: Final = 1  # an address in block 0, which is never written: the source can read the message again

_PAGES_PER_LIMIT: Final = 8  # pages go whole, so each holds only a part of what may be kept
_LONGEST_PAGE_MS: Final = 60_000
_TRIMMED_AT_ONCE: Final = 32
_MOST_GAPS: Final = 32
_COPY_KEYS: Final = count(-1, -1)  # no serial, since a copy shares its message with no queue


class DeliveredRecord(Struct, array_like=True):
    """A link's count, and whom it is shared with."""

    number: int  # of its pages' owner, as a queue has one
    store: str = ""  # the receiver's
    terms: str = ""  # what else the receiver files its count under
    count: int = 0
    keep: KeepDelivered | None = None
    # The positions that were found to be lost, so that they count once: the one before each gap, and its last.
    gaps: list[tuple[int, int]] = []
    has_gone_back: bool = False  # this store has, so its source may hold what the receiver has already


class Owed(NamedTuple):
    """A kept message that the receiver has lost."""

    page: Page
    slot: int
    fields: Packed


class DeliveredLog:
    """One link's count of delivered messages, and the latest of them. Each change is part of the next commit."""

    def __init__(self, context: Context, key: bytes, record: DeliveredRecord, pages: list[Page]) -> None:
        self.record = record
        self._context = context
        self._key = key
        self._pages = deque(pages)
        self._open: Page | None = None
        self._lowest: dict[tuple[int, int], list[int]] = {}  # by a page's number and a turn
        self._bytes = sum([_size_of(page) for page in pages])
        self.owed = sum([_owed_in(page) for page in pages])

    def meet(self, store: str, terms: str, keep: KeepDelivered | None) -> bool:
        """Begin a session with a receiver. True if that has taken another's place."""
        record = self.record
        is_replaced, before = record.store not in ("", store), (record.store, record.terms, record.keep)
        if (store, terms) != (record.store, record.terms):
            self.give_up_owed()
            self._drop_while(lambda _: True)
            record.store, record.terms, record.count, record.gaps = store, terms, 0, []
        record.keep = keep if self._context.journal.store.status().kind != "memory" else None
        if before != (store, terms, record.keep):
            self._save()
        return is_replaced

    def place(self, message: Message) -> int:
        """Store a message that no queue has stored. `add` must get its address in the same step."""
        self._context.journal.pending_bytes += (cost := memory_cost(message))
        return self._context.pages.blocks.place(next(_COPY_KEYS), message, cost)

    @property
    def is_keeping(self) -> bool:
        return self.record.keep is not None and not self._context.backpressure.is_disk_tight

    def add(self, position: int, serials: list[int], addresses: list[int], sizes: list[int], stamps: list[int]) -> None:
        """These follow `position`. Call it before their source lets go of them. Address 0 is counted, but not kept."""
        record, keep, start = self.record, self.record.keep, 0
        while keep is not None and start < len(serials):
            if not addresses[start]:
                start += 1
                continue
            page = self._page_for(position + start + 1, keep)
            before, end = _size_of(page), min(len(serials), start + MAX_ENTRIES - page.summary.count)
            with suppress(ValueError):
                end = addresses.index(0, start, end)
            room = keep.max_bytes // _PAGES_PER_LIMIT - before
            while end > start + 1 and sum(sizes[start : end - 1]) + STORED_OVERHEAD * (end - 1 - start) >= room:
                end = (start + end) // 2
            page.adopt(serials[start:end], addresses[start:end], sizes[start:end], stamps[start:end])
            self._bytes += _size_of(page) - before
            start = end
        record.count = max(record.count, position + len(serials))
        self._save()
        self.trim()

    def note_settled(self, position: int) -> None:
        """The receiver was once told that this store had settled all up to here."""
        if position > self.record.count and not self.record.has_gone_back:
            self.record.has_gone_back = True
            self._save()

    def catch_up(self, position: int) -> None:
        """The receiver has those up to here. They are neither kept nor at the source, so a restore would lose them."""
        if position > self.record.count:
            self.record.count = position
            self._save()

    def skip(self, number: int) -> None:
        """So many of the owed cannot be read. The receiver's count jumps over them too."""
        record = self.record
        record.count += number
        self._note_gap(record.count - number)
        self._context.drops.count(LOST_IN_RESTORE, number=number)
        self._save()

    def rewind(self, position: int) -> int:
        """The receiver has only so many. What is kept of the rest is owed. Returns how many are newly found lost."""
        record, found = self.record, 0
        self._close()
        turn = 1 + max([turn for _, turn in self.owed_runs()], default=0)
        for page in self._pages:
            found += page.mark_from(max(position + 1 - page.summary.expires, 0), turn)
        self.owed += found
        record.count -= found
        if found:
            self._lowest.clear()
        counted = sum([last - max(before, position) for before, last in record.gaps if last > position])
        lost = max(record.count - position - counted, 0)
        self._note_gap(position)
        if lost:
            self._context.drops.count(LOST_IN_RESTORE, number=lost)
        self._save()
        return lost

    def owed_runs(self) -> list[tuple[Page, int]]:
        """Each page with the turn of a refill that owes some of it, in the order in which they were delivered."""
        marked = [page for page in self._pages if page.marks is not None and page.summary.live > 0]
        runs = [(page, turn) for page in marked for turn in set(page.marks or ()) - {0, SETTLED}]
        return sorted(runs, key=lambda run: (-run[1], run[0].summary.expires))

    async def read_run(self, page: Page, turn: int) -> list[Owed] | None:
        """None if the page is damaged."""
        packed = (await self._context.pages.read_entries([page])).get(page.number)
        marks = page.marks
        if marks is None or page.summary.live <= 0:
            return []
        if packed is None:
            return None
        slots = page.live_slots(packed, 0, page.summary.count)
        return [Owed(page, slot, fields) for slot, fields in slots if marks[slot] == turn]

    async def lowest_owed(self, page: Page, turn: int) -> list[int]:
        """For each of the store's runs, a serial that is not above any of those that this page owes in this turn."""
        if (lowest := self._lowest.get((page.number, turn))) is None:
            serials = [owed.fields[0] for owed in await self.read_run(page, turn) or ()]
            lowest = self._lowest[page.number, turn] = lowest_of_each_run(serials)
        return lowest

    def give_up(self, page: Page) -> int:
        """Of a damaged page. Returns how many it owed."""
        lost = _owed_in(page)
        self.owed, self._bytes = self.owed - lost, self._bytes - _size_of(page)
        self._pages.remove(page)
        page.discard()
        return lost

    async def read(self, owed: list[Owed]) -> list[Message | None]:
        """None for each that is damaged, or is only in its stream."""
        stored = [each.fields[1] for each in owed if each.fields[1] != IN_ITS_STREAM]
        async with self._context.loads:
            messages = dict(zip(stored, await self._context.pages.blocks.read(stored), strict=True))
        return [messages.get(each.fields[1]) for each in owed]

    def settle(self, owed: Owed) -> None:
        """After `add`, if it has been delivered again."""
        page = owed.page
        if page.summary.live > 0 and page.marks is not None and page.marks[owed.slot] != SETTLED:
            before = _size_of(page)
            page.settle_unread(owed.slot, owed.fields)
            self._bytes -= before - _size_of(page)
            self.owed -= 1

    def give_up_owed(self) -> None:
        """Nobody will ask for them."""
        if self.owed:
            self._context.drops.count("refill given up", number=self.owed)
            self.owed = 0
            self._drop_while(lambda _: True)

    def trim(self) -> None:
        """What is owed is as good as in a buffer, so nothing goes during a refill."""
        keep, now = self.record.keep, self._context.clock.now()
        if self.owed or not self._pages:
            return
        if keep is None or not self.is_keeping:
            self._drop_while(lambda _: True)
        else:
            oldest, most = now - keep.max_age_ms - _span_ms(keep), keep.max_bytes
            self._drop_while(lambda page: self._bytes > most or page.summary.stamp < oldest or not page.summary.live)

    def _note_gap(self, before: int) -> None:
        """It follows this position and ends at the count, in place of any that were there."""
        record = self.record
        gaps = [(start, min(last, before)) for start, last in record.gaps if start < before]
        if gaps and gaps[-1][1] == before:
            before = gaps.pop()[0]
        record.gaps = [*gaps, (before, record.count)][-_MOST_GAPS:] if before < record.count else gaps

    def _page_for(self, position: int, keep: KeepDelivered) -> Page:
        page, now = self._open, self._context.clock.now()
        if (
            page is not None
            and page.summary.expires + page.summary.count == position
            and page.summary.count < min(MIN_ENTRIES + len(self._pages), MIN_ENTRIES_WHEN_DEEP)
            and _size_of(page) < keep.max_bytes // _PAGES_PER_LIMIT
            and now - page.summary.stamp <= _span_ms(keep)
        ):
            return page
        self._close()
        page = self._open = self._context.pages.create(self.record.number, 0)
        page.summary.stamp, page.summary.expires = now, position
        self._pages.append(page)
        return page

    def _close(self) -> None:
        if self._open is not None:
            self._context.journal.after_commit(partial(setattr, self._open, "packed", b""))
            self._open = None

    def _drop_while(self, must_go: Callable[[Page], bool]) -> None:
        while self._pages and must_go(self._pages[0]):
            page = self._pages.popleft()
            self._bytes -= _size_of(page)
            page.discard()
            if page is self._open:
                self._open = None

    def _save(self) -> None:
        self._context.records.put_later(DELIVERED_RECORD, self._key, self._encode)

    def _encode(self) -> bytes:
        return msgpack.encode(self.record)


def _size_of(page: Page) -> int:
    return page.summary.live_bytes + STORED_OVERHEAD * page.summary.live


def _owed_in(page: Page) -> int:
    marks = page.marks
    return 0 if marks is None else len(marks) - marks.count(0) - marks.count(SETTLED)


def _span_ms(keep: KeepDelivered) -> int:
    return min(keep.max_age_ms // _PAGES_PER_LIMIT, _LONGEST_PAGE_MS)


class DeliveredLogs:
    """Those of one vhost, by their links' names as claimants: SITE/NAME, with no site for this one's."""

    def __init__(self, context: Context, vhost: str) -> None:
        self._context = context
        self._vhost = vhost
        self._by_owner: dict[str, DeliveredLog] = {}
        self._untrimmed: list[DeliveredLog] = []

    def of(self, owner: str) -> DeliveredLog:
        if owner not in self._by_owner:
            self.restore(owner, DeliveredRecord(self._context.journal.new_number()), [])
        return self._by_owner[owner]

    def restore(self, owner: str, record: DeliveredRecord, pages: list[Page]) -> None:
        self._by_owner[owner] = DeliveredLog(self._context, msgpack.encode((self._vhost, owner)), record, pages)

    def retire(self, is_gone: Callable[[str], bool]) -> None:
        """What they keep stays for its time, as a link may return."""
        for owner, delivered in self._by_owner.items():
            if is_gone(owner):
                delivered.give_up_owed()

    def owners(self) -> Collection[str]:
        """The oldest first."""
        return self._by_owner.keys()

    def delete(self, owner: str) -> None:
        self._by_owner.pop(owner).meet("", "", None)
        self._context.records.put(DELIVERED_RECORD, msgpack.encode((self._vhost, owner)), None)

    def clear(self) -> None:
        for delivered in self._by_owner.values():
            delivered.meet("", "", None)

    def trim(self) -> None:
        """A few at each call, by turns, so that idle links cost nothing. A log that grows trims itself."""
        if not self._untrimmed or self._context.backpressure.is_disk_tight:
            self._untrimmed = list(self._by_owner.values())
        count = len(self._untrimmed) if self._context.backpressure.is_disk_tight else _TRIMMED_AT_ONCE
        for delivered in self._untrimmed[:count]:
            delivered.trim()
        del self._untrimmed[:count]
