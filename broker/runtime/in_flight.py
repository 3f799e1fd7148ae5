"""The messages that links have taken from this site's queues and streams, and work on.

These cannot be paged out, and each link makes a copy of its own, so together they have a budget. A link may take half
of the room that the others leave, which keeps some for small messages however many slow links are busy. Since those may
keep their part for hours, a link that holds nothing may take one message from a budget that is half as large again.
"""

import asyncio
from collections.abc import Callable
from typing import Final

_ALWAYS_FITS: Final = 64 << 10


class InFlight:
    """The budget for all that links have in flight."""

    def __init__(self) -> None:
        self.limit = 0
        self.cost = 0
        self.waiting: dict[InFlightShare, int] = {}  # links that hold nothing, with the cost of their next message
        self.overtaking: set[InFlightShare] = set()  # links whose one message has gone ahead of a link that waits
        self._is_due = False

    def room_for(self, share: "InFlightShare", promised: int = 0) -> int:
        first = next(iter(self.waiting), share)
        used = self.cost + promised
        if first is not share:  # the others make way for the one that has waited longest
            used += 2 * self.waiting[first]
        return max((self.limit - used + share.cost) // 2, _ALWAYS_FITS) - share.cost

    def is_first(self, share: "InFlightShare") -> bool:
        return next(iter(self.waiting), share) is share

    def may_exceed(self, share: "InFlightShare", cost: int, promised: int = 0) -> bool:
        """For one message. One that is too large for any budget goes when little else is under way."""
        if share.cost:
            return False
        fits = 2 * cost <= self.limit * 3 // 2 - self.cost - promised
        if self.is_first(share):
            return fits or self.cost <= self.limit // 4
        # Only while the first would have to wait anyway.
        return fits and self.cost - sum([each.cost for each in self.overtaking]) > self.limit // 4

    def changed(self) -> None:
        if self.waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        self._is_due, promised = False, 0
        for share, cost in list(self.waiting.items()):
            if cost <= self.room_for(share, promised) or self.may_exceed(share, cost, promised):
                promised += cost
                share.wake()


class InFlightShare:
    """One link's part of that budget."""

    def __init__(self, whole: InFlight, resume: Callable[[], None]) -> None:
        self.cost = 0
        self.is_waiting = False  # until `resume` is called
        self._whole = whole
        self._resume = resume

    def take(self, costs: list[int], is_urgent: bool = False) -> int:
        """How many of these messages the link may take now. An urgent first one always fits."""
        whole, count, total = self._whole, len(costs), sum(costs)
        room = whole.room_for(self)
        while count and total > room and not (count == 1 and (is_urgent or whole.may_exceed(self, total))):
            count -= 1
            total -= costs[count]
        if total > max(room, 0) and not whole.is_first(self):
            whole.overtaking.add(self)
        self.cost += total
        whole.cost += total
        self.is_waiting = count < len(costs)
        if self.is_waiting and not self.cost:
            whole.waiting[self] = costs[0]
        elif whole.waiting:
            self.stop_waiting()
        return count

    def release(self, cost: int) -> None:
        cost = min(cost, self.cost)  # after `close`, nothing is left
        self.cost -= cost
        self._whole.cost -= cost
        if not self.cost:
            self._whole.overtaking.discard(self)
        self._whole.changed()
        if self not in self._whole.waiting:
            self.wake()

    def wake(self) -> None:
        if self.is_waiting:
            self.is_waiting = False
            self._resume()

    def stop_waiting(self) -> None:
        """Give up the place in the line."""
        if self._whole.waiting.pop(self, 0):
            self.is_waiting = self.is_waiting and self.cost > 0
            self._whole.changed()

    def close(self) -> None:
        self.is_waiting = False
        self.stop_waiting()
        self.release(self.cost)
