"""What all of one user's sessions share: its rates, and the reply addresses that it was given."""

import asyncio
from collections import OrderedDict
from typing import Final

from broker.federation.reply_routes import Address
from broker.model.identity import Pace
from broker.runtime.fair_share import FairShare, Taker

INVITATION_SECONDS: Final = 1800.0
MAX_INVITATIONS: Final = 20_000
_SHORTEST_WAIT: Final = 0.02


class TokenBucket:
    """Holds up to a second's worth. It may go into debt, so a message of any size gets through in the end."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._loop = asyncio.get_running_loop()
        self._most = self._credit = max(pace.per_second, 1.0)
        self._filled_at = self._loop.time()
        self._turns = FairShare(0)
        self._round: asyncio.TimerHandle | None = None

    def spend(self, messages: int, size: int) -> None:
        self._fill()
        cost = size if self.pace.counts_bytes else messages
        self._credit -= cost
        self._turns.spend(cost)

    def wait(self) -> float:
        """The seconds until the next message may go."""
        if self._credit < 1:
            self._fill()
        return 0.0 if self._credit >= 1 else max((1 - self._credit) / self.pace.per_second, _SHORTEST_WAIT)

    def room(self) -> int:
        """How many messages may go now."""
        return 0 if self.wait() else 1 if self.pace.counts_bytes else int(self._credit)

    def share(self, wake: Taker, since: int = 0) -> int:
        """How many of those are this taker's. If none is, `wake` is called when it is its turn."""
        self._turns.room = 0 if self.wait() else int(self._credit)
        share = self._turns.share(wake, since)
        if not share:
            self._plan_round()
        return min(share, 1) if self.pace.counts_bytes else share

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
        self._credit = min(self._credit + (now - self._filled_at) * self.pace.per_second, self._most)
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


class UserState:
    def __init__(self) -> None:
        self.sessions = 0
        self.held_back = 0  # the weight of at-most-once messages that wait for the delivery rate
        self._now = asyncio.get_running_loop().time
        self._buckets: dict[tuple[bool, Pace], TokenBucket] = {}
        self._invitations: OrderedDict[tuple[str, Address], float] = OrderedDict()  # each with its end, soonest first

    def bucket(self, is_for_publishing: bool, pace: Pace | None) -> TokenBucket | None:
        if pace is None:
            return None
        if (is_for_publishing, pace) not in self._buckets:
            self._buckets[is_for_publishing, pace] = TokenBucket(pace)
        return self._buckets[is_for_publishing, pace]

    def invite(self, vhost: str, address: Address) -> None:
        self._invitations[vhost, address] = self._now() + INVITATION_SECONDS
        self._invitations.move_to_end((vhost, address))
        if len(self._invitations) > MAX_INVITATIONS:
            self._invitations.popitem(last=False)

    def is_invited(self, vhost: str, address: Address) -> bool:
        return self._invitations.get((vhost, address), 0.0) > self._now()

    def can_be_forgotten(self) -> bool:
        invitations, now = self._invitations, self._now()
        while invitations and next(iter(invitations.values())) <= now:
            invitations.popitem(last=False)
        return not (self.sessions or invitations) and all(bucket.is_full() for bucket in self._buckets.values())
