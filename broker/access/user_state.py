"""What all of one user's sessions share: its rates, and the reply addresses that it was given."""

import asyncio
from collections import OrderedDict
from typing import Final

from broker.federation.reply_routes import Address
from broker.model.settings import Rate
from broker.runtime.token_bucket import TokenBucket

INVITATION_SECONDS: Final = 1800.0
MAX_INVITATIONS: Final = 20_000


class UserState:
    def __init__(self) -> None:
        self.sessions = 0
        self.held_back = 0  # the cost of at-most-once messages that wait for the delivery rate
        self._now = asyncio.get_running_loop().time
        self._buckets: dict[tuple[bool, Rate], TokenBucket] = {}
        self._invitations: OrderedDict[tuple[str, Address], float] = OrderedDict()  # each with its end, soonest first

    def bucket(self, is_for_publishing: bool, rate: Rate | None) -> TokenBucket | None:
        if rate is None:
            return None
        if (is_for_publishing, rate) not in self._buckets:
            self._buckets[is_for_publishing, rate] = TokenBucket(rate)
        return self._buckets[is_for_publishing, rate]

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
