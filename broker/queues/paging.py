"""Paging the messages of entries that must stay in memory themselves, such as the unacknowledged and the rejected."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import takewhile
from typing import Final

from broker.model.drops import Drops
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.queues.subscription import Subscription
from broker.runtime.backpressure import Backpressure
from broker.runtime.bodies import HEAVY
from broker.runtime.context import Context
from broker.store.blocks import BLOCKS_PER_READ, INDEX_BITS
from broker.store.journal import Journal
from broker.store.pages import MAX_ENTRIES, Entry, Pages

log = logging.getLogger("crossdock.store")

COST_PER_READ: Final = 1 << 20


def is_stored(journal: Journal, entry: Entry) -> bool:
    return entry.page is not None and entry.serial <= journal.committed_serial


def page_out(context: Context, queue_id: int, entries: Iterable[Entry]) -> tuple[dict[int, Entry], bool]:
    """Returns by serial the entries that must replace the heavy ones, and False if more can follow after a commit.

    They are new objects, so whoever is still working with an old one keeps its message.
    """
    heavy = [entry for entry in entries if entry.cost >= HEAVY and not entry.is_paged_out]
    stored = [entry for entry in heavy if is_stored(context.journal, entry)]
    copies = {entry.serial: entry.without_message() for entry in stored}
    backpressure = context.backpressure
    backpressure.resident += sum([backpressure.bodies.hold(copy) for copy in copies.values()])
    backpressure.resident -= backpressure.bodies.release(stored)
    if not context.journal.full:
        store_transient(context.pages, queue_id, heavy)
    return copies, len(stored) == len(heavy)


def store_transient(pages: Pages, queue_id: int, entries: list[Entry]) -> None:
    """Write with the next commit those that no FIFO has written, since they were not expected to stay."""
    if unwritten := [entry for entry in entries if entry.page is None and not entry.durable]:
        # Last, when the FIFOs have written what is theirs.
        pages.journal.defer(partial(_write_aside, pages, queue_id, unwritten), last=True)


def _write_aside(pages: Pages, queue_id: int, entries: list[Entry]) -> None:
    by_priority: dict[int, list[Entry]] = {}
    for entry in entries:
        if entry.page is None and not entry.settled:
            by_priority.setdefault(entry.priority, []).append(entry)
    for priority, own in by_priority.items():
        for start in range(0, len(own), MAX_ENTRIES):
            page = pages.create(queue_id, priority)
            page.is_in_order = False
            page.extend(own[start : start + MAX_ENTRIES])


def one_read(entries: Iterable[Entry], cost: int = COST_PER_READ) -> list[Entry]:
    """The first entries, up to about this cost, and at least one."""
    chosen: list[Entry] = []
    blocks: set[int] = set()
    for entry in entries:
        chosen.append(entry)
        cost -= entry.cost
        if entry.is_paged_out:
            blocks.add(entry.address >> INDEX_BITS)
        if cost <= 0 or len(blocks) >= BLOCKS_PER_READ:
            break
    return chosen


async def read_messages(context: Context, places: list[tuple[int, int]]) -> list[Message | None]:
    """By serial and address. None stands for one that is damaged, or was settled meanwhile."""
    known = [context.backpressure.bodies.find(serial) for serial, _ in places]
    wanted = [place[1] for place, message in zip(places, known, strict=True) if message is None]
    read = iter(await context.pages.blocks.read(wanted))
    return [next(read) if message is None else message for message in known]


async def page_in(context: Context, entries: list[Entry], wanted: Container[int] | None = None) -> list[Entry]:
    """Give the entries their messages back, if their serials are still `wanted` by then. Returns the damaged."""
    backpressure, damaged = context.backpressure, list[Entry]()
    entries = [entry for entry in entries if entry.is_paged_out]
    messages = await read_messages(context, [(entry.serial, entry.address) for entry in entries])
    for entry, message in zip(entries, messages, strict=True):
        if entry.settled or not entry.is_paged_out or (wanted is not None and entry.serial not in wanted):
            continue
        if message is None:
            damaged.append(entry)
        else:
            backpressure.resident -= backpressure.bodies.release([entry])
            entry.message, entry.cost, entry.is_paged_out = message, memory_cost(message), False
            backpressure.resident += backpressure.bodies.hold(entry)
    return damaged


def discard(backpressure: Backpressure, entries: list[Entry]) -> None:
    """Settle entries that are in memory, in the store and in the accounts."""
    for entry in entries:
        entry.settled = True
        if entry.page is not None:
            entry.page.note(entry)
    backpressure.resident -= backpressure.bodies.release(entries)


def report_damage(drops: Drops, place: str, count: int, size: int, serial: int) -> None:
    drops.count("damaged", number=count)
    start = f", from serial {serial} on" if serial else ""
    log.error("a damaged block in the store held %d messages (%d bytes) of %s%s", count, size, place, start)


def page_out_held(context: Context, queue_id: int, subscription: Subscription) -> bool:
    """False if more can follow soon."""
    held = subscription.held
    entries = [held[serial] for serial in subscription.owed] if subscription.keeps_messages else list(held.values())
    copies, is_done = page_out(context, queue_id, entries)
    held.update(copies)
    subscription.is_sheddable = not is_done
    return is_done


async def deliver_owed(context: Context, place: str, subscription: Subscription) -> None:
    """Until the consumer has all that it is owed, or pauses."""
    while entries := one_read(subscription.owed_now()):
        if entries[0].is_paged_out:
            damaged = await _read_back(context, place, entries, subscription.owed)
            subscription.expect_shedding()
            if damaged:
                subscription.lose(damaged)
            entries = one_read(subscription.owed_now())
        subscription.deliver_again(list(takewhile(lambda entry: not entry.is_paged_out, entries)))
        await asyncio.sleep(0)
    subscription.is_redelivering = False
    subscription.offer()


class Dying:
    """Rejected entries that wait, in order, for a message to be read back. They stay in the store until then."""

    def __init__(self, context: Context, place: str, done: Callable[[Entry, str], None]) -> None:
        """`done` gets each with its reason. One that is settled by then was damaged."""
        self.waiting: deque[tuple[Entry, str]] = deque()
        self._context = context
        self._place = place
        self._done = done

    def add(self, entry: Entry, reason: str) -> None:
        if not self.waiting:
            self._context.spawn(self._work())
        self.waiting.append((entry, reason))

    async def _work(self) -> None:
        while self.waiting:
            entries = one_read(entry for entry, _ in self.waiting)
            discard(self._context.backpressure, await _read_back(self._context, self._place, entries, None))
            for _ in entries:
                self._done(*self.waiting[0])
                self.waiting.popleft()


async def _read_back(context: Context, place: str, entries: list[Entry], wanted: dict[int, None] | None) -> list[Entry]:
    """Returns the damaged, which it has reported."""
    await context.backpressure.wait_for_room_to_read()
    async with context.loads:
        context.backpressure.make_room()
        damaged = await page_in(context, entries, wanted)
    if damaged:
        report_damage(context.drops, place, len(damaged), sum([entry.size for entry in damaged]), damaged[0].serial)
    return damaged
