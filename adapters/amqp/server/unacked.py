"""A channel's delivery tags, and the settlements that it has yet to hand to the core."""

from adapters.amqp.errors import precondition_failed
from broker.api import Entry, Outcome, StreamSubscription, Subscription

Holder = Subscription | StreamSubscription
Delivery = tuple[Holder, int]  # with the entry's serial, or its sequence number in a stream


class Unacked:
    """A channel's unacknowledged deliveries, by delivery tag."""

    def __init__(self) -> None:
        self.last_tag = 0
        self.is_transactional = False
        self._by_tag: dict[int, Delivery] = {}
        self._lowest = 1  # no tag below it is open
        self._acked: list[Delivery] = []
        self._uncommitted: list[tuple[dict[int, Delivery], Outcome]] = []

    def add(self, subscription: Holder, entries: list[Entry]) -> None:
        """Give the entries the next tags."""
        if subscription.options.auto_ack:
            self.last_tag += len(entries)
        else:
            self.add_serials(subscription, [entry.serial for entry in entries])

    def add_serials(self, holder: Holder, serials: list[int]) -> None:
        by_tag, tag = self._by_tag, self.last_tag
        if not by_tag:
            self._lowest = tag + 1
        for serial in serials:
            tag += 1
            by_tag[tag] = holder, serial
        self.last_tag = tag

    def ack(self, tag: int, multiple: bool) -> None:
        """Takes effect at `flush`, so that a whole read's worth is settled in one call."""
        if self.is_transactional:
            self._put_off(self._take(tag, multiple), Outcome.ACCEPTED)
        elif not multiple and tag in self._by_tag:
            self._acked.append(self._by_tag.pop(tag))
        else:
            self._acked += self._take(tag, multiple).values()

    def nack(self, tag: int, multiple: bool, requeue: bool) -> None:
        taken, how = self._take(tag, multiple), Outcome.MODIFIED if requeue else Outcome.REJECTED
        if self.is_transactional:
            self._put_off(taken, how)
        else:
            _settle(list(taken.values()), how)

    def flush(self) -> None:
        if self._acked:
            acked, self._acked = self._acked, []
            _settle(acked, Outcome.ACCEPTED)

    def requeue_all(self) -> None:
        deliveries, self._by_tag = list(self._by_tag.values()), {}
        _settle(deliveries, Outcome.MODIFIED)

    def commit(self) -> None:
        uncommitted, self._uncommitted = self._uncommitted, []
        for taken, how in uncommitted:
            _settle(list(taken.values()), how)

    def roll_back(self) -> None:
        for taken, _ in self._uncommitted:
            self._by_tag.update(taken)
        self._uncommitted = []
        self._lowest = min(self._by_tag, default=self.last_tag + 1)

    def _put_off(self, taken: dict[int, Delivery], how: Outcome) -> None:
        if taken:  # "all so far" may be none, and may be said without end
            self._uncommitted.append((taken, how))

    def _take(self, tag: int, multiple: bool) -> dict[int, Delivery]:
        by_tag = self._by_tag
        if multiple and not tag:
            self._by_tag = {}
            return by_tag
        if tag not in by_tag:
            raise precondition_failed(f"unknown delivery tag {tag}")
        if not multiple:
            return {tag: by_tag.pop(tag)}
        lowest, self._lowest = self._lowest, tag + 1
        return {each: by_tag.pop(each) for each in range(lowest, tag + 1) if each in by_tag}


def _settle(deliveries: list[Delivery], how: Outcome) -> None:
    serials: dict[Holder, list[int]] = {}
    for subscription, serial in deliveries:
        if subscription in serials:
            serials[subscription].append(serial)
        else:
            serials[subscription] = [serial]
    for subscription, settled in serials.items():
        subscription.settle(settled, how)
