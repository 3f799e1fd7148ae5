"""Pulled messages stay with their lease until they are settled, or until it runs out and they go back."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Final

from broker.api import Outcome, Session, Subscription

# What the objects around one lease take.
_LEASE_COST: Final = 3000


class Lease:
    """The messages of one pull, held for its client."""

    def __init__(self, session: Session, queue: str, subscription: Subscription) -> None:
        self.name = secrets.token_hex(12)
        self.session = session
        self.place = (session.vhost_name, queue)
        self.subscription = subscription
        self.cost = 0  # as last counted in `Leases`
        self.timer: asyncio.TimerHandle | None = None

    def receipt(self, serial: int) -> str:
        return f"{self.name}.{serial}"


class Leases:
    """A listener's leases by name, and the memory that those of each queue take."""

    def __init__(self) -> None:
        self._by_name: dict[str, Lease] = {}
        self._costs: Counter[tuple[str, str]] = Counter()

    def cost(self, session: Session, queue: str) -> int:
        return self._costs[session.vhost_name, queue]

    def grant(self, session: Session, queue: str, subscription: Subscription, seconds: float) -> Lease:
        """The lease takes over the session, and closes it at its end."""
        session.login.detach()
        lease = Lease(session, queue, subscription)
        self._by_name[lease.name] = lease
        self._set_cost(lease, subscription.cost + _LEASE_COST)
        self.extend(lease, seconds)
        return lease

    def find(self, name: str, asker: Session, queue: str) -> Lease | None:
        lease = self._by_name.get(name)
        if lease is None or lease.place != (asker.vhost_name, queue) or not lease.subscription.held:
            return None
        return lease if lease.session.identity.user == asker.identity.user else None

    def extend(self, lease: Lease, seconds: float) -> None:
        if lease.timer is not None:
            lease.timer.cancel()
        lease.timer = asyncio.get_running_loop().call_later(seconds, self._end, lease)

    def settle(self, lease: Lease, serials: Iterable[int], how: Outcome) -> None:
        lease.subscription.settle(serials, how)
        if lease.subscription.held:
            self._set_cost(lease, lease.subscription.cost + _LEASE_COST)
        else:
            self._end(lease)

    def _end(self, lease: Lease) -> None:
        if lease.timer is not None:
            lease.timer.cancel()
        del self._by_name[lease.name]
        self._set_cost(lease, 0)
        lease.session.close()

    def _set_cost(self, lease: Lease, cost: int) -> None:
        self._costs[lease.place] += cost - lease.cost
        lease.cost = cost
        if not self._costs[lease.place]:
            del self._costs[lease.place]
