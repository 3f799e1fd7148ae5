"""Sharing one window, such as a channel's prefetch or a user's rate, fairly among those who wait for it."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Final

# Called when it is its turn. It asks for its `share`, at once or before the next round.
Taker = Callable[[], None]

_moments: Final = count(1)


def moment() -> int:
    """A number that is higher with each call."""
    return next(_moments)


class FairShare:
    """While anyone waits, room is given out only in rounds, in equal shares, first to whoever has gone longest without.

    Otherwise the room would go to whoever happens to ask first, which tends to be the same one each time.
    """

    def __init__(self, room: int) -> None:
        self.room = room  # its owner adds to it
        self.waiting: dict[Taker, int] = {}  # each with the `moment` since which it has had nothing
        self.shares: dict[Taker, int] = {}  # of the current round
        self._taking: Taker | None = None
        self._is_due = False

    def share(self, taker: Taker, since: int = 0) -> int:
        """How much it may take now. If that is nothing, it waits for its turn."""
        room = self.room
        if self.waiting or self.shares:
            room = min(room, self.shares.get(taker, 0))
        if room > 0:
            return room
        self.wait(taker, since)
        return 0

    def wait(self, taker: Taker, since: int = 0) -> None:
        self.waiting.setdefault(taker, since or moment())

    def spend(self, amount: int) -> None:
        self.room -= amount
        if self._taking is not None:
            self.shares[self._taking] -= amount

    def deal(self) -> None:
        """Begin a round. Those for whom the room is too small are first in the next."""
        self.shares = {}
        room, takers = self.room, sorted(self.waiting, key=self.waiting.__getitem__)
        for place, taker in enumerate(takers):
            room = min(room, self.room)
            if room <= 0:
                return
            if self.waiting.pop(taker, None) is None:
                continue
            self.shares[taker] = share = max(room // (len(takers) - place), 1)
            room -= share
            self._taking = taker
            try:
                taker()
            finally:
                self._taking = None

    def deal_soon(self) -> None:
        """For takers that take at once: deal when this loop turn's input has freed all that it will."""
        if self.waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._deal_due)

    def _deal_due(self) -> None:
        self._is_due = False
        try:
            self.deal()
        finally:
            self.shares = {}
            if self.room > 0:
                self.deal_soon()
