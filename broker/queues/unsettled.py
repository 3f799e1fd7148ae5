"""Paging for a queue's unsettled messages: those that consumers hold, and those on their way to be dead-lettered."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import takewhile

from broker.queues.paging import discard, one_read, page_in, page_out, report_damage
from broker.queues.subscription import Subscription
from broker.runtime.context import Context
from broker.store.pages import Entry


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
