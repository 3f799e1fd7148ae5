"""Messages that were sent to a peer which may or may not have them. Until it answers, they are nobody else's."""

from array import array
from functools import lru_cache, partial
from typing import Final

from broker.queues.paging import is_stored, store_transient
from broker.queues.subscription import Subscription
from broker.runtime.context import Context
from broker.store.pages import MAX_COUNT, Entry, Page, has_claims

_SLOT_BITS: Final = 16


@lru_cache(maxsize=64)
def shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """An equal one, since the queues of all MQTT sessions have the same claimant."""
    return names


class _Left:
    """What a claimant that is away has left. Once that is stored, only its places in the pages stay in memory."""

    __slots__ = ("entries", "runs", "stamp")

    def __init__(self, entries: list[Entry], stamp: int) -> None:
        self.entries = entries
        self.runs: list[tuple[Page, array[int]]] = []  # each number is a delivery count above a slot
        self.stamp = stamp  # of the first

    def add_place(self, page: Page, slot: int, count: int) -> None:
        if not self.runs or self.runs[-1][0] is not page:
            self.runs.append((page, array("I")))
        self.runs[-1][1].append(min(count, MAX_COUNT) << _SLOT_BITS | slot)


class InDoubtDeliveries:
    """What one queue has handed to claimants, such as links, and they have not settled.

    A claimant's number is its position among the queue's `claimants`, counted from 1.
    """

    def __init__(self, context: Context, queue_id: int) -> None:
        self.waiting: dict[int, _Left] = {}  # for each claimant that is away
        self.holders: dict[int, Subscription] = {}  # for each that is here
        self._context = context
        self._queue_id = queue_id

    def is_empty(self) -> bool:
        return not self.waiting and not self.holders

    def seat(self, number: int, subscription: Subscription) -> None:
        """It inherits what the claimant held before, and is delivered that first."""
        subscription.claimant = number
        self.holders[number] = subscription
        if inherited := self.take(number):
            subscription.hold(inherited, sum([entry.cost for entry in inherited]))
            subscription.redeliver([entry.serial for entry in inherited])

    def keep(self, number: int, entries: list[Entry]) -> None:
        """For a claimant that has left."""
        left = self.waiting[number] = _Left(entries, entries[0].stamp)
        self._page_out(left)

    def take(self, number: int) -> list[Entry]:
        """What a claimant has left, in its order. Most of it will be paged out."""
        left, backpressure = self.waiting.pop(number, None), self._context.backpressure
        if left is None:
            return []
        entries, left.entries = left.entries, []
        for page, places in left.runs:
            for place in places:
                entry = page.revive_paged_out(place & MAX_COUNT)
                entry.claimant, entry.count = number, place >> _SLOT_BITS
                entry.redelivered = entry.count > 0
                backpressure.resident += backpressure.bodies.hold(entry)
                entries.append(entry)
        return entries

    def oldest_stamps(self) -> list[int]:
        stamps = [left.stamp for left in self.waiting.values()]
        return stamps + [next(iter(holder.held.values())).stamp for holder in self.holders.values() if holder.held]

    async def restore(self, page: Page) -> tuple[int, int]:
        """Find the page's claimed entries, which are then no longer cold. Returns their number and their size."""
        marks = page.marks
        if marks is None or not has_claims(marks):
            return 0, 0
        page.packed = (await self._context.pages.read_entries([page])).get(page.number, b"")
        claimed = [(slot, fields) for slot, fields in page.cold_slots() if marks[slot] > MAX_COUNT]
        for slot, fields in claimed:
            number = marks[slot] >> _SLOT_BITS
            if number not in self.waiting:
                self.waiting[number] = _Left([], fields[3])
            self.waiting[number].add_place(page, slot, marks[slot] & MAX_COUNT)
        page.set_apart({slot for slot, _ in claimed})
        return len(claimed), sum([fields[2] for _, fields in claimed])

    def _page_out(self, left: _Left) -> None:
        context, entries = self._context, left.entries
        if not all(is_stored(context.journal, entry) for entry in entries):
            store_transient(context.pages, self._queue_id, entries)
            context.journal.after_commit(partial(self._page_out, left))
            return
        for entry in entries:
            assert entry.page is not None
            left.add_place(entry.page, entry.slot, entry.count)
        left.entries = []
        context.backpressure.resident -= context.backpressure.bodies.release(entries)
