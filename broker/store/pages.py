"""Queue entries, and the pages that keep them on disk.

A page is a run of one FIFO's entries, stored as two rows: the packed entries, which never change once the page is
full, and a small summary with each entry's mark. Start-up reads only the summaries.
"""

import logging
import struct
import sys
from array import array
from typing import Final

from msgspec import msgpack

from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.store import rows
from broker.store.blocks import ENVELOPE_BYTES, INDEX_BITS, Blocks
from broker.store.journal import Journal
from broker.store.page_summary import PageSummary

log = logging.getLogger("crossdock.store")

MAX_ENTRIES: Final = 1024
# A shorter page is rewritten with the next commit's entries, or a trickle would leave two rows for each message.
# It grows with the backlog, since every page costs memory, up to about what one write to the disk holds anyway.
MIN_ENTRIES: Final = 64
MIN_ENTRIES_WHEN_DEEP: Final = 400

HEADER: Final = struct.Struct("<QB")  # queue id, priority
PACKED: Final = struct.Struct("<QQIqq?")  # serial, address, body size, stamp, expires, durable
Packed = tuple[int, int, int, int, int, bool]

# A mark is this, or else the claimant in the high half and the delivery count in the low half.
SETTLED: Final = 0xFFFF_FFFF
MAX_COUNT: Final = 0xFFFF
MAX_CLAIMANTS: Final = 0xFFFE

_UNREAD: Final = Message("", b"", b"")
_encode: Final = msgpack.Encoder().encode
_decode_summary: Final = msgpack.Decoder(PageSummary).decode


class Entry:
    """One message's place in one queue.

    Consumers read `message`, `serial`, `stamp`, `expires`, `count` and `redelivered`; the rest is the queue's.
    An entry that is paged out has no `message`. None is delivered so, but those in `Subscription.held` may be.
    """

    __slots__ = (
        "address", "claimant", "cost", "count", "durable", "expires", "gated", "is_paged_out", "message", "message_id",
        "page", "priority", "redelivered", "serial", "settled", "size", "slot", "stamp",
    )  # fmt: skip
    __deletable__ = ("message",)  # for mypyc

    message_id: bytes  # only once it is paged out, for the trace

    def __init__(self, message: Message, serial: int, stamp: int, cost: int, durable: bool, gated: bool) -> None:
        self.message = message
        self.size = len(message.body)
        self.serial = serial  # unique in this store for ever, and rising with each publish
        self.stamp = stamp  # site time at which it was queued
        self.cost = cost
        self.durable = durable  # it outlives the process
        self.gated = gated  # no consumer may see it before its commit
        self.expires = 0  # site time; 0 is never
        self.priority = 0
        self.count = 0  # earlier deliveries that came back
        self.redelivered = False  # it may have been delivered before, which a crash can leave uncounted
        self.claimant = 0
        self.settled = False
        self.page: Page | None = None
        self.slot = 0
        self.address = 0
        self.is_paged_out = False

    def expire_after(self, queue_ttl_ms: int) -> None:
        """Or after its message's own time to live, if that is shorter. -1 is none."""
        ttl_ms = self.message.ttl_ms
        if queue_ttl_ms >= 0 and not 0 <= ttl_ms < queue_ttl_ms:
            ttl_ms = queue_ttl_ms
        if ttl_ms >= 0:
            self.expires = self.stamp + ttl_ms

    def without_message(self) -> "Entry":
        """A copy of a stored entry."""
        copy = Entry(self.message, self.serial, self.stamp, self.cost, self.durable, self.gated)
        copy.expires, copy.priority, copy.claimant = self.expires, self.priority, self.claimant
        copy.count, copy.redelivered = self.count, self.redelivered
        copy.page, copy.slot, copy.address, copy.size = self.page, self.slot, self.address, self.size
        copy.is_paged_out, copy.message_id = True, self.message.id or self.message.minted
        del copy.message
        return copy


class Run:
    """Entries that are packed once, for the pages of many queues. It is good until the next commit is gathered."""

    def __init__(self, blocks: Blocks, entries: list[Entry]) -> None:
        self.count = len(entries)
        self.size = sum([entry.size for entry in entries])
        self.stamp = entries[0].stamp
        self.expires = min([entry.expires for entry in entries if entry.expires], default=0)
        self.durable = len([entry for entry in entries if entry.durable])
        self.held: dict[int, int] = {}
        parts = []
        for entry in entries:
            address = blocks.place(entry.serial, entry.message, entry.cost)
            self.held[address >> INDEX_BITS] = self.held.get(address >> INDEX_BITS, 0) + entry.size + ENVELOPE_BYTES
            parts.append(PACKED.pack(entry.serial, address, entry.size, entry.stamp, entry.expires, entry.durable))
        self.packed = b"".join(parts)


class Pages:
    """The pages of all queues, with their blocks.

    A page that is wholly cold may be dormant: it is then only its summary's row, and still holds its blocks.
    """

    def __init__(self, journal: Journal, cache_bytes: int = 4 << 20) -> None:
        self.journal = journal
        self.blocks = Blocks(journal, cache_bytes)
        self.by_number: dict[int, Page] = {}
        self.dormant: dict[int, bytes] = {}

    def create(self, queue_id: int, priority: int) -> "Page":
        page = Page(self, self.journal.new_number(), PageSummary(queue_id, priority))
        page.packed = HEADER.pack(queue_id, priority)
        self.by_number[page.number] = page
        return page

    def make_dormant(self, page: "Page") -> None:
        """Nobody may use this `Page` again."""
        self.dormant[page.number] = page.flush()
        del self.by_number[page.number]

    def wake(self, number: int) -> "Page":
        page = self.by_number[number] = _cold_page(self, number, _decode_summary(self.dormant.pop(number)))
        return page

    def dormant_summary(self, number: int) -> PageSummary:
        return _decode_summary(self.dormant[number])

    def look_at(self, number: int) -> "Page | None":
        """Only to be read, as it is a copy of one that is dormant."""
        if number in self.dormant:
            return _cold_page(self, number, self.dormant_summary(number))
        return self.by_number.get(number)

    async def read_entries(self, pages: list["Page"]) -> dict[int, bytes]:
        """Each page's packed entries by page number, leaving out the damaged."""
        found = {page.number: page.packed for page in pages if page.packed}
        wanted = [page.number for page in pages if not page.packed]
        return found | (await self.journal.read(rows.PAGE_ENTRIES, wanted) if wanted else {})


class Page:
    """A run of one FIFO's entries in the store."""

    __slots__ = (
        "_changed", "_dirty", "_grown", "_pages", "cold", "cursor", "end", "is_in_order", "marks", "number", "packed",
        "skip", "summary",
    )  # fmt: skip

    def __init__(self, pages: Pages, number: int, summary: PageSummary) -> None:
        self._pages = pages
        self.number = number
        self.summary = summary
        self.packed = b""  # in memory while the page is open or some live entry of it is
        self.is_in_order = True  # else it holds transient entries that were paged out one by one, and is never cold
        self.marks: array[int] | None = None
        if summary.marks:
            self.marks = marks_of(summary)
            summary.marks = b""
        # The `cold` live entries among the slots from `cursor` to `end`, less `skip`, are only on disk.
        self.cold = 0
        self.cursor = 0
        self.end = 0
        self.skip: set[int] | None = None
        self._changed: list[Entry] = []
        self._dirty = False
        self._grown = False

    def extend(self, entries: list[Entry]) -> None:
        """Store these entries and their messages. Called only while a commit is being gathered."""
        summary, blocks, pack = self.summary, self._pages.blocks, PACKED.pack
        slot, parts = summary.count, [self.packed]
        if not slot:
            summary.stamp = entries[0].stamp
        block = held = durable = 0
        for entry in entries:
            entry.page = self
            entry.slot = slot
            entry.address = address = blocks.place(entry.serial, entry.message, entry.cost)
            if address >> INDEX_BITS != block:
                self._hold(block, held)
                block, held = address >> INDEX_BITS, 0
            parts.append(pack(entry.serial, address, entry.size, entry.stamp, entry.expires, entry.durable))
            held += entry.size + ENVELOPE_BYTES
            slot += 1
            if entry.durable:
                durable += 1
            if entry.expires:
                summary.expires = min(entry.expires, summary.expires or entry.expires)
            if entry.claimant or entry.count:
                self._changed.append(entry)
        summary.has_durable = summary.has_durable or durable > 0
        summary.has_transient = summary.has_transient or durable < len(entries)
        self._hold(block, held)
        self._grow(b"".join(parts), len(entries))

    def extend_cold(self, run: Run) -> None:
        """With entries that are only on disk from the start. No entry in memory may lie behind the cold ones."""
        summary = self.summary
        if not summary.count:
            summary.stamp = run.stamp
        if run.expires:
            summary.expires = min(run.expires, summary.expires or run.expires)
        summary.has_durable = summary.has_durable or run.durable > 0
        summary.has_transient = summary.has_transient or run.durable < run.count
        for block, size in run.held.items():
            self._hold(block, size)
        if not self.cold:
            self.cursor = summary.count
        self.cold += run.count
        self.end = summary.count + run.count
        self._dirty = True  # so it asks for no writer of its own
        self._grow(self.packed + run.packed, run.count)
        self._write()

    def adopt(self, serials: list[int], addresses: list[int], sizes: list[int], stamps: list[int]) -> None:
        """Point at messages that are stored already. Their entries are numbered on from `summary.expires`."""
        summary, pack, parts = self.summary, PACKED.pack, [self.packed]
        first, block, held = summary.expires + summary.count, 0, 0
        for at in range(len(serials)):
            address = addresses[at]
            if address >> INDEX_BITS != block:
                self._hold(block, held)
                block, held = address >> INDEX_BITS, 0
            parts.append(pack(serials[at], address, sizes[at], stamps[at], first + at, True))
            held += sizes[at] + ENVELOPE_BYTES
        self._hold(block, held)
        summary.has_durable = True
        self._grow(b"".join(parts), len(serials))

    def mark_from(self, start: int, mark: int) -> int:
        """Gives it to the entries from this slot on that have none. Returns how many those are."""
        slots = [slot for slot in range(start, self.summary.count) if self.marks is None or not self.marks[slot]]
        for slot in slots:
            self._own_marks()[slot] = mark
        if slots:
            self.touch()
        return len(slots)

    def _grow(self, packed: bytes, count: int) -> None:
        """`packed` has the entries so far, and so many new ones."""
        summary = self.summary
        if self.marks is not None:
            self.marks.extend([0] * count)
        summary.count += count
        summary.live += count
        summary.live_bytes -= ENVELOPE_BYTES * count
        self.packed = packed
        self._grown = True
        self.touch()

    def note(self, entry: Entry) -> None:
        self._changed.append(entry)
        if entry.settled:
            self.summary.live -= 1
        if not self._dirty:
            self.touch()

    def live_slots(self, packed: bytes, start: int, end: int) -> list[tuple[int, Packed]]:
        marks = self.marks
        run = packed[HEADER.size + start * PACKED.size : HEADER.size + end * PACKED.size]
        slots: list[tuple[int, Packed]] = list(enumerate(PACKED.iter_unpack(run), start))
        return slots if marks is None else [item for item in slots if marks[item[0]] != SETTLED]

    def cold_slots(self) -> list[tuple[int, Packed]]:
        slots = self.live_slots(self.packed, self.cursor, self.end)
        return [item for item in slots if item[0] not in self.skip] if self.skip else slots

    def revive(self, slot: int, fields: Packed, message: Message, crashed_at_serial: int) -> Entry:
        serial, address, _, stamp, expires, durable = fields
        mark = 0 if self.marks is None else self.marks[slot]
        # Gated, as it may have gone cold before its commit.
        entry = Entry(message, serial, stamp, memory_cost(message), durable, True)
        entry.expires, entry.priority = expires, self.summary.priority
        entry.count, entry.claimant = mark & MAX_COUNT, mark >> 16
        entry.redelivered = entry.count > 0 or serial <= crashed_at_serial
        entry.page, entry.slot, entry.address = self, slot, address
        return entry

    def revive_paged_out(self, slot: int) -> Entry:
        """An entry that is live and not cold. Its cost is a guess until its message is read."""
        fields: Packed = PACKED.unpack_from(self.packed, HEADER.size + slot * PACKED.size)
        entry = self.revive(slot, fields, _UNREAD, 0).without_message()
        entry.size = fields[2]
        entry.cost += entry.size
        return entry

    def set_apart(self, slots: set[int]) -> None:
        """These live entries are cold no more."""
        self.cold -= len(slots)
        while self.cursor < self.end and (self.cursor in slots or self._own_marks()[self.cursor] == SETTLED):
            self.cursor += 1
        # They are the oldest as a rule, which leaves none to be skipped.
        self.skip = {slot for slot in slots if slot >= self.cursor} or None

    def settle_unread(self, slot: int, fields: Packed) -> None:
        """Settle an entry that is only on disk."""
        self.cold -= 1
        self.summary.live -= 1
        self._own_marks()[slot] = SETTLED
        self.summary.live_bytes -= fields[2]
        self._release(fields[1] >> INDEX_BITS, fields[2] + ENVELOPE_BYTES)
        self.touch()

    async def clear_expiry(self) -> None:
        """None of its entries expires any more. They must all be on disk only."""
        packed = (await self._pages.read_entries([self])).get(self.number)
        if packed is not None:
            rest = PACKED.iter_unpack(packed[HEADER.size :])
            packed = packed[: HEADER.size] + b"".join([PACKED.pack(*each[:4], 0, each[5]) for each in rest])
            self._pages.journal.put(rows.PAGE_ENTRIES, self.number, packed)
            self.packed, self.summary.expires = packed if self.packed else b"", 0
            self.touch()

    def discard(self) -> None:
        """Settle every entry at once."""
        self.summary.live = self.cold = 0
        self.touch()

    def touch(self) -> None:
        if not self._dirty:
            self._dirty = True
            self._pages.journal.ride(self._write)

    def flush(self) -> bytes:
        """Write what has changed now. Returns the summary's row."""
        self._write()
        return self._summary_row()

    def _summary_row(self) -> bytes:
        summary = self.summary
        summary.marks = b"" if self.marks is None else _little_endian(self.marks).tobytes()
        row = _encode(summary)
        summary.marks = b""
        return row[:1] + row[1:]  # a copy, as the encoder's result keeps the room that it might have needed

    def _own_marks(self) -> "array[int]":
        if self.marks is None:
            self.marks = array("I", bytes(4 * self.summary.count))
        return self.marks

    def _hold(self, block: int, size: int) -> None:
        if size:
            self._pages.blocks.hold(block, self.number, size)
            self.summary.held[block] = self.summary.held.get(block, 0) + size
            self.summary.live_bytes += size

    def _release(self, block: int, size: int) -> None:
        held = self.summary.held
        held[block] -= size
        if not held[block]:
            del held[block]
        self._pages.blocks.release(block, size)

    def _mark(self, changed: list[Entry]) -> None:
        marks, freed, settled = self._own_marks(), dict[int, int](), 0
        for entry in changed:
            if marks[entry.slot] == SETTLED:  # perhaps through the copy that replaced it when it was paged out
                continue
            if not entry.settled:
                marks[entry.slot] = entry.claimant << 16 | min(entry.count, MAX_COUNT)
            else:
                marks[entry.slot] = SETTLED
                block = entry.address >> INDEX_BITS
                freed[block] = freed.get(block, 0) + entry.size + ENVELOPE_BYTES
                settled += 1
        self.summary.live_bytes -= sum(freed.values()) - ENVELOPE_BYTES * settled
        for block, size in freed.items():
            self._release(block, size)

    def _write(self) -> None:
        if not self._dirty:
            return
        journal, summary = self._pages.journal, self.summary
        changed, self._changed, self._dirty = self._changed, [], False
        if summary.live <= 0:
            if self._pages.by_number.pop(self.number, None) is not None:
                for block, size in summary.held.items():
                    self._pages.blocks.release(block, size)
                journal.put(rows.PAGE_SUMMARY, self.number, None)
                journal.put(rows.PAGE_ENTRIES, self.number, None)
            return
        if changed:
            self._mark(changed)
        if self._grown:
            self._grown = False
            journal.put(rows.PAGE_ENTRIES, self.number, self.packed)
        journal.put(rows.PAGE_SUMMARY, self.number, self._summary_row())


def marks_of(summary: PageSummary) -> "array[int]":
    return _little_endian(array("I", summary.marks))


def has_claims(marks: "array[int]") -> bool:
    return any(MAX_COUNT < mark < SETTLED for mark in set(marks))


def _cold_page(pages: Pages, number: int, summary: PageSummary) -> Page:
    page = Page(pages, number, summary)
    page.cold, page.end = summary.live, summary.count
    return page


def _little_endian(marks: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        marks = marks[:]
        marks.byteswap()
    return marks


async def recover_pages(pages: Pages) -> dict[int, list[int]]:
    """The numbers of every queue's pages, oldest first and all dormant, by queue id. Transient entries are dropped."""
    by_queue: dict[int, list[int]] = {}
    damaged: list[int] = []
    unsound: list[int] = []
    for number, payload in pages.journal.scan(rows.PAGE_SUMMARY):
        if payload is None:
            damaged.append(number)
        elif _recover(pages, number, payload, by_queue).has_transient:
            unsound.append(number)
    for number in damaged:
        if (summary := await _rebuild_summary(pages, number)) is not None:
            pages.journal.put(rows.PAGE_SUMMARY, number, _encode(summary))
            _recover(pages, number, _encode(summary), by_queue)
            by_queue[summary.queue_id].sort()
            unsound.append(number)
    # Every page must hold its blocks before any lets go, or a shared block would be deleted.
    pages.blocks.restore_sparse()
    for number in unsound:
        page = pages.wake(number)
        if page.summary.has_durable:
            await _drop_transient(pages, page)
        else:
            page.discard()
        if page.cold:
            pages.make_dormant(page)
        else:
            page.flush()
            by_queue[page.summary.queue_id].remove(number)
    return {queue_id: numbers for queue_id, numbers in by_queue.items() if numbers}


def _recover(pages: Pages, number: int, payload: bytes, by_queue: dict[int, list[int]]) -> PageSummary:
    summary = _decode_summary(payload)
    pages.dormant[number] = payload
    for block, size in summary.held.items():
        pages.blocks.hold(block, number, size)
    by_queue.setdefault(summary.queue_id, []).append(number)
    return summary


async def _drop_transient(pages: Pages, page: Page) -> None:
    packed = (await pages.read_entries([page])).get(page.number)
    if packed is not None:
        page.summary.has_transient = False
        for slot, fields in page.live_slots(packed, 0, page.end):
            if not fields[5]:
                page.settle_unread(slot, fields)


async def _rebuild_summary(pages: Pages, number: int) -> PageSummary | None:
    """Without its marks, all of a page counts as unsettled: a repeat does less harm than a loss."""
    packed = (await pages.journal.read(rows.PAGE_ENTRIES, [number])).get(number)
    if packed is None:
        log.error("both rows of page %d in the store are damaged; up to 1,024 queued messages are lost", number)
        pages.journal.put(rows.PAGE_SUMMARY, number, None)
        return None
    queue_id, priority = HEADER.unpack_from(packed)
    summary = PageSummary(queue_id, priority, has_durable=True, has_transient=True)
    for _, address, size, stamp, expires, _ in PACKED.iter_unpack(packed[HEADER.size :]):
        summary.count = summary.live = summary.count + 1
        summary.live_bytes += size
        summary.stamp = summary.stamp or stamp
        summary.expires = summary.expires or expires
        summary.held[address >> INDEX_BITS] = summary.held.get(address >> INDEX_BITS, 0) + size + ENVELOPE_BYTES
    log.error("page %d in the store is damaged; up to %d messages may be delivered again", number, summary.count)
    return summary
