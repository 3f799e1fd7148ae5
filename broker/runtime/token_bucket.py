"""The one rate limiter, for users, stream consumers, links and remotes."""

import asyncio
from typing import Final

from broker.model.settings import Rate
from broker.runtime.fair_share import FairShare, Taker

_SHORTEST_WAIT: Final = 0.02


class TokenBucket:
    """Holds what the rate allows in `burst_seconds`. It may go into debt, so a message of any size gets through."""

    def __init__(self, rate: Rate, burst_seconds: float = 1.0) -> None:
        self.rate = rate
        self._loop = asyncio.get_running_loop()
        self._most = self._credit = max(rate.per_second * burst_seconds, 1.0)
        self._filled_at = self._loop.time()
        self._turns = FairShare(0)
        self._round: asyncio.TimerHandle | None = None

    def spend(self, messages: int, size: int) -> None:
        self._fill()
        cost = size if self.rate.counts_bytes else messages
        self._credit -= cost
        self._turns.spend(cost)

    def wait(self) -> float:
        """The seconds until the next message may go."""
        if self._credit < 1:
            self._fill()
        return 0.0 if self._credit >= 1 else max((1 - self._credit) / self.rate.per_second, _SHORTEST_WAIT)

    def room(self) -> int:
        """How many messages may go now."""
        return 0 if self.wait() else 1 if self.rate.counts_bytes else int(self._credit)

    def share(self, wake: Taker, since: int = 0) -> int:
        """How many of those are this taker's. If none is, `wake` is called when it is its turn."""
        self._turns.room = 0 if self.wait() else int(self._credit)
        share = self._turns.share(wake, since)
        if not share:
            self._plan_round()
        return min(share, 1) if self.rate.counts_bytes else share

    def is_full(self) -> bool:
        self._fill()
        return self._credit >= self._most

    def when_ready(self, wake: Taker) -> None:
        self._turns.wait(wake)
        self._plan_round()

    def wake_early(self) -> None:
        """For those who wait under a rate that is no longer theirs."""
        waiting, self._turns.waiting = self._turns.waiting, {}
        for wake in waiting:
            self._loop.call_soon(wake)

    async def ready(self) -> None:
        turn = asyncio.Event()
        while not self.share(turn.set):
            await turn.wait()
            turn.clear()
        self._turns.shares.pop(turn.set, None)

    def _fill(self) -> None:
        now = self._loop.time()
        self._credit = min(self._credit + (now - self._filled_at) * self.rate.per_second, self._most)
        self._filled_at = now

    def _plan_round(self) -> None:
        if self._round is None:
            self._round = self._loop.call_later(max(self.wait(), _SHORTEST_WAIT), self._deal)

    def _deal(self) -> None:
        self._fill()
        self._turns.room = int(self._credit)
        try:
            self._turns.deal()
        finally:
            self._round = None
            if self._turns.waiting or self._turns.shares:
                self._plan_round()
