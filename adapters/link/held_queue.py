"""The queue at this site in which a link that stands still keeps what it has taken from a remote. See `holding`."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from adapters.link.contract import Delivery, LinkError, fresh_serials
from adapters.link.local.queue import BYTES_IN_FLIGHT
from broker.api import Broker, CancelReason, ConsumeOptions, Depth, Entry, LinkSession, Subscription
from broker.model.errors import Refused
from broker.model.names import buffer_name
from broker.model.settings import QueueSettings


def held_name(link: str) -> str:
    return buffer_name("", f"{link}.held")


class HeldQueue:
    """It is made when it is first needed. `changed` gets what the link does not have yet, which may be nothing."""

    def __init__(
        self,
        broker: Broker,
        session: LinkSession,
        link: str,
        changed: Callable[[list[Delivery]], None],
        failed: Callable[[LinkError], None],
    ) -> None:
        self._broker = broker
        self._session = session
        self._name = held_name(link)
        self._changed = changed
        self._failed = failed
        self._base = next(fresh_serials())  # plus an entry's serial gives that of a delivery
        self._subscription: Subscription | None = None
        self._entries: dict[int, int] = {}  # by the serial of a delivery that the link has, that of its entry
        self._expected: set[int] = set()  # entries that the link has, and that the queue is yet to deliver
        self._settled_early: set[int] = set()  # of those
        self._passing = 0  # deliveries on their way to the link

    @property
    def is_open(self) -> bool:
        return self._subscription is not None

    @property
    def count(self) -> int:
        depth = self._depth()
        return depth.waiting + depth.unsettled

    @property
    def oldest_ms(self) -> int:
        if self._subscription is None or not self._subscription.held:
            return self._depth().oldest_ms
        return max(self._broker.clock.now() - next(iter(self._subscription.held.values())).stamp, 0)

    def has_room(self, most: int) -> bool:
        """Whether the link has all that is stored, and that is no more than `most`."""
        depth, subscription = self._depth(), self._subscription
        is_light = subscription is None or subscription.cost < BYTES_IN_FLIGHT
        return is_light and not depth.waiting and depth.unsettled <= most and not self._passing

    def open(self) -> None:
        # As if the route file had it, so that no client's settings can make it lose a message.
        self._broker.admin(self._session.vhost_name).declare_queue_from_file(self._name, QueueSettings(keep_all=True))
        if self._subscription is None:
            try:
                self._subscription = self._session.subscribe(self._name, self, ConsumeOptions(prefetch=0))
            except Refused as refusal:
                raise LinkError(refusal.text) from None

    def put(self, arrivals: list[tuple[Delivery, int]], is_passed_on: bool) -> None:
        self.open()
        now, state = self._broker.clock.now(), self._broker.context.journal.state
        for delivery, arrived_at in arrivals:
            message = delivery.message
            if message.ttl_ms > 0:
                message = replace(message, ttl_ms=max(message.ttl_ms - (now - arrived_at), 0), amended=True)
            self._session.send_to_queue(self._name, message)
            if is_passed_on:
                self._entries[delivery.serial] = state.last_serial
                self._expected.add(state.last_serial)

    def set_credit(self, window: int) -> None:
        if (subscription := self._subscription) is None:
            return
        if self._expected and not self._depth().waiting:  # they have expired
            self._expected, self._settled_early = set(), set()
        if self._expected:
            subscription.set_prefetch(len(subscription.held) + len(self._expected))
        else:
            subscription.set_prefetch(window)
        if self._expected or subscription.cost < BYTES_IN_FLIGHT:
            subscription.resume()

    def settle(self, serials: list[int]) -> list[int]:
        """Returns those that are not stored here."""
        assert self._subscription is not None
        others = [serial for serial in serials if serial not in self._entries]
        if len(others) < len(serials):
            entries = [self._entries.pop(serial) for serial in serials if serial in self._entries]
            self._settled_early |= self._expected.intersection(entries)
            self._subscription.settle(entries)
        return others

    def close(self) -> None:
        if self._subscription is not None:
            self._subscription.close()
            self._subscription = None

    def _depth(self) -> Depth:
        return self._session.depth(self._name)

    # As the queue's consumer

    def deliver(self, entries: list[Entry]) -> None:
        assert self._subscription is not None
        now, base = self._broker.clock.now(), self._base
        new = [
            Delivery(base + e.serial, e.message, max(now - e.stamp, 0))
            for e in entries
            if e.serial not in self._expected
        ]
        self._expected.difference_update([entry.serial for entry in entries])
        if not self._expected and self._subscription.cost >= BYTES_IN_FLIGHT:
            self._subscription.pause()
        self._passing += 1
        asyncio.get_running_loop().call_soon(self._pass_on, new)

    def ended(self, why: CancelReason) -> None:
        self._failed(LinkError(f"queue {self._name!r}: {why.value}"))

    def _pass_on(self, deliveries: list[Delivery]) -> None:
        self._passing -= 1
        if self._subscription is None:
            return
        self._subscription.settle(self._settled_early - self._expected)
        self._settled_early &= self._expected
        self._entries.update({delivery.serial: delivery.serial - self._base for delivery in deliveries})
        self._changed(deliveries)
