"""Whose turn it is among a queue's consumers."""

from collections import deque

from broker.queues.subscription import Subscription


class RoundRobin:
    """Chooses the consumer for a queue's next message.

    It goes round only those that may have room, so a turn costs the same however many are busy.
    """

    def __init__(self) -> None:
        self.members: dict[Subscription, None] = {}  # oldest first
        self._is_single = False  # only one member is served
        self._is_ranked = False  # that one is chosen by priority first, and then by age
        self._active: Subscription | None = None
        self._successor: Subscription | None = None  # takes over once the active one holds nothing
        self._rings: dict[int, deque[Subscription]] = {}  # by priority, highest first

    def configure(self, is_single: bool, is_ranked: bool) -> None:
        if (is_single, is_ranked) == (self._is_single, self._is_ranked):
            return
        self._is_single, self._is_ranked = is_single, is_ranked
        self._active, self._successor = self._best() if is_single else None, None
        for member in self.members:
            self._withdraw(member)
            member.offer()

    def add(self, subscription: Subscription) -> None:
        self.members[subscription] = None
        if self._is_single and (self._active is None or self._is_ranked):
            self._elect()

    def remove(self, subscription: Subscription) -> None:
        del self.members[subscription]
        self._withdraw(subscription)
        if subscription is self._active:
            self._active = None
        if self._is_single:
            self._elect()

    def offer(self, subscription: Subscription) -> None:
        if self._is_single and (subscription is not self._active or self._successor is not None):
            if subscription is self._active:
                self._elect()
            return
        subscription.is_offered = True
        priority = subscription.options.priority
        if priority not in self._rings:
            self._rings[priority] = deque()
            if len(self._rings) > 1:
                self._rings = dict(sorted(self._rings.items(), reverse=True))
        self._rings[priority].append(subscription)

    def turn(self, allowance: int) -> tuple[Subscription, int] | None:
        """The next to serve and how many it may take. `allowance` caps the cost that it holds."""
        while self._rings:
            ring = next(iter(self._rings.values()))
            subscription = ring[0]
            room = subscription.room()
            if room > 0 and subscription.cost < allowance:
                return subscription, room if len(ring) == 1 else 1
            ring.popleft()
            self._withdrawn(subscription, ring)
        return None

    def may_serve(self, subscription: Subscription) -> bool:
        return not self._is_single or subscription is self._active

    def served(self, subscription: Subscription) -> None:
        self._rings[subscription.options.priority].rotate(-1)

    def _best(self) -> Subscription | None:
        if self._is_ranked:
            return max(self.members, key=lambda member: member.options.priority, default=None)
        return next(iter(self.members), None)

    def _elect(self) -> None:
        best, active = self._best(), self._active
        if active is not None and best is not active:
            self._withdraw(active)
            if active.held:
                self._successor = best
                return
        self._active, self._successor = best, None
        if best is not None:
            best.offer()

    def _withdraw(self, subscription: Subscription) -> None:
        if subscription.is_offered:
            ring = self._rings[subscription.options.priority]
            ring.remove(subscription)
            self._withdrawn(subscription, ring)

    def _withdrawn(self, subscription: Subscription, ring: deque[Subscription]) -> None:
        subscription.is_offered = False
        if not ring:
            del self._rings[subscription.options.priority]
