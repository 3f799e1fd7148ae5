"""Whose turn it is among a queue's consumers."""

from collections import deque

from broker.subscription import Subscription


class Rotation:
    """Holds only those that may have room, so a turn costs the same however many are busy."""

    def __init__(self) -> None:
        self.members: dict[Subscription, None] = {}  # oldest first
        self.single = False  # only the oldest member is served
        self._rings: dict[int, deque[Subscription]] = {}  # by priority, highest first

    def add(self, subscription: Subscription) -> None:
        self.members[subscription] = None

    def remove(self, subscription: Subscription) -> None:
        del self.members[subscription]
        if subscription.is_offered:
            ring = self._rings[subscription.terms.priority]
            ring.remove(subscription)
            self._withdrawn(subscription, ring)
        if self.single and self.members:
            next(iter(self.members)).offer()

    def offer(self, subscription: Subscription) -> None:
        if self.single and subscription is not next(iter(self.members)):
            return
        subscription.is_offered = True
        priority = subscription.terms.priority
        if priority not in self._rings:
            self._rings[priority] = deque()
            if len(self._rings) > 1:
                self._rings = dict(sorted(self._rings.items(), reverse=True))
        self._rings[priority].append(subscription)

    def turn(self, allowance: int) -> tuple[Subscription, int] | None:
        """The next to serve and how many it may take. `allowance` caps the weight that it holds."""
        while self._rings:
            ring = next(iter(self._rings.values()))
            subscription = ring[0]
            room = subscription.room()
            if room > 0 and subscription.weight < allowance:
                return subscription, room if len(ring) == 1 else 1
            ring.popleft()
            self._withdrawn(subscription, ring)
        return None

    def served(self, subscription: Subscription) -> None:
        self._rings[subscription.terms.priority].rotate(-1)

    def _withdrawn(self, subscription: Subscription, ring: deque[Subscription]) -> None:
        subscription.is_offered = False
        if not ring:
            del self._rings[subscription.terms.priority]
