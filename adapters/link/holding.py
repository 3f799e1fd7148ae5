"""A source at a broker that counts every unacknowledged message that it takes back, and discards it in the end.

RabbitMQ's quorum queues do so at each consumer timeout and each lost connection, and allow twenty. Artemis allows ten.
So a link that stands still stops consuming, moves what it holds into a queue at this site, and acknowledges it. The
rest of the backlog stays at the remote, and a later connection does not ask for it until the link moves again.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Final, Protocol

from msgspec.structs import replace

from adapters.link.contract import (
    Delivery,
    LinkError,
    Source,
    SourceInfo,
    SourceListener,
    SourceReport,
    failure_of,
    fresh_serials,
)
from adapters.link.control import Control
from adapters.link.local.queue import BYTES_IN_FLIGHT
from broker.api import Broker, CancelReason, ConsumeOptions, Depth, Entry, LinkSession, Subscription
from broker.model.names import held_name
from broker.model.settings import QueueSettings

# A quorum queue with `x-expires` is deleted when nothing has consumed from it for that long.
RENEWAL_SECONDS: Final = 300.0

_RENEWAL_WAIT_SECONDS: Final = 1.0
_FIRST_ALLOWANCE: Final = 8
_GROWTH: Final = 4


@dataclass(eq=False, repr=False)
class HeldQueue:
    """The queue at this site in which a link that stands still keeps what it has taken from a remote.

    It is made when it is first needed.
    """

    _broker: Broker
    _session: LinkSession
    _link: str
    _changed: Callable[[list[Delivery]], None]  # gets what the link does not have yet, which may be nothing
    _failed: Callable[[LinkError], None]

    def __post_init__(self) -> None:
        self._name = held_name(self._link)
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
            self._subscription = self._session.subscribe(self._name, self, ConsumeOptions(prefetch=0))

    def put(self, arrivals: list[tuple[Delivery, int]], is_passed_on: bool) -> None:
        self.open()
        now = self._broker.clock.now()
        for delivery, arrived_at in arrivals:
            message = delivery.message
            if message.ttl_ms > 0:
                message = replace(message, ttl_ms=max(message.ttl_ms - (now - arrived_at), 0), amended=True)
            serial = self._session.hold(self._name, message)
            if is_passed_on:
                self._entries[delivery.serial] = serial
                self._expected.add(serial)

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


class SuspendableSource(Source, Protocol):
    """A source at a remote that can stop consuming without giving back what it holds."""

    counts_returns: bool  # the broker is known to
    has_seen_returns: bool  # a message has come with a count of its earlier deliveries
    is_returning: bool  # the latest arrivals had one

    async def suspend(self) -> bool:
        """If the broker counts returns, stops all arrivals until the next `set_credit` above 0. Says whether it did."""

    def receive_control(self, control: Control) -> None: ...


@dataclass(eq=False, repr=False)
class HoldingSource:
    """Stands between such a source and the link, which goes on knowing each message by its first serial."""

    _remote: SuspendableSource
    _broker: Broker
    _session: LinkSession
    _link: str
    patience_ms: int = 1000  # how long a message may stay unacknowledged at the remote

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._held = HeldQueue(self._broker, self._session, self._link, self._pass_on, self.failed)
        # The memory store is less safe than the remote, whatever that counts.
        self._is_watching = self._broker.is_stored
        self._unstored: dict[int, tuple[Delivery, int]] = {}  # unsettled at the remote, each with when it arrived
        self._window = 0  # that the link allows
        self._stored_at_resume = 0
        self._received = self._received_at_resume = 0
        self._last_returned = -1  # its serial
        self._has_moved = False
        self._is_suspended = False
        self._is_renewing = False
        self._is_open = True
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    async def open(self, listener: SourceListener) -> SourceInfo:
        self._listener = listener
        if self._held.count:
            self._remote.counts_returns = True
        source_info = await self._remote.open(self)
        if self._is_open and self._held.count:
            self._held.open()
            self._set_suspended()
        return source_info

    def set_credit(self, window: int) -> None:
        self._window = window
        self._steer()

    def settle(self, serials: list[int]) -> None:
        self._has_moved = True
        if self._held.is_open:
            serials = self._held.settle(serials)
        if self._unstored:
            for serial in serials:
                self._unstored.pop(serial, None)
        self._remote.settle(serials)
        if self._held.is_open:
            self._steer()

    def report(self) -> SourceReport:
        report, held = self._remote.report() or SourceReport(), self._held
        return replace(report, backlog=report.backlog + held.count, oldest_ms=max(report.oldest_ms, held.oldest_ms))

    def receive_control(self, control: Control) -> None:
        self._remote.receive_control(control)

    def close(self) -> None:
        self._is_open = False
        for pending in (self._timer, self._renewal, self._task):
            if pending is not None:
                pending.cancel()
        self._remote.close()
        self._held.close()

    # As the remote's listener

    def arrived(self, deliveries: list[Delivery]) -> None:
        if self._is_watching:
            now = self._broker.clock.now()
            self._unstored.update({delivery.serial: (delivery, now) for delivery in deliveries})
            self._received += len(deliveries)
            if self._remote.is_returning:
                self._last_returned = deliveries[-1].serial
            if self._remote.has_seen_returns:
                self._steer()
            if self._timer is None or self._remote.has_seen_returns:
                self._check()
        if not self._is_renewing:
            self._listener.arrived(deliveries)

    def lost(self, serials: list[int]) -> None:
        """Its serials last for one connection only."""

    def send_control(self, control: Control) -> None:
        self._listener.send_control(control)

    def failed(self, error: LinkError) -> None:
        if self._is_open:
            self.close()
            self._listener.failed(error)

    def _pass_on(self, stored: list[Delivery]) -> None:
        if stored:
            self._listener.arrived(stored)
        self._steer()

    def _steer(self) -> None:
        """What is stored goes first. The remote is read again once that has all been passed on, and half is gone."""
        if not self._is_open:
            return
        self._held.set_credit(self._window)
        if self._is_suspended and self._task is None and self._window and self._held.has_room(self._window // 2):
            self._is_suspended = False
            self._stored_at_resume, self._received_at_resume = self._held.count, self._received
            if self._renewal is not None:
                self._renewal.cancel()
        elif self._stored_at_resume and not self._held.count:
            self._stored_at_resume = 0
        if not self._is_renewing:
            self._remote.set_credit(0 if self._is_suspended or self._task is not None else self._allowance())

    def _allowance(self) -> int:
        """On a line that is often cut, a whole window would come back more often than it could advance."""
        room = max(self._window - self._stored_at_resume, 0)
        if self._is_watching and self._remote.has_seen_returns:
            return min(room, max(_FIRST_ALLOWANCE, _GROWTH * self._received_at_resume))
        return room

    def _ms_left(self) -> int | None:
        """Until the oldest must be stored. One that has come back has no time: a second return would reorder it."""
        if not self._unstored:
            return None
        is_stuck = self._remote.has_seen_returns and not self._has_moved  # Artemis may mark only the first as returned
        patience = 0 if is_stuck or self._last_returned in self._unstored else self.patience_ms
        return max(next(iter(self._unstored.values()))[1] + patience - self._broker.clock.now(), 0)

    def _check(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._task is not None or not self._is_open:
            return
        left, allowance = self._ms_left(), self._allowance()
        is_outgrown = allowance < self._window - self._stored_at_resume and (
            self._received - self._received_at_resume >= allowance
        )
        if left == 0 or is_outgrown:
            self._start(self._suspend())
        elif left is not None:
            self._timer = self._loop.call_later(left / 1000, self._check)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._task = None
            if (error := failure_of(task, self._link)) is not None:
                self.failed(error)
            self._steer()
            self._check()

        self._task = self._loop.create_task(work)
        self._task.add_done_callback(finished)

    async def _suspend(self) -> None:
        self._remote.set_credit(0)
        if not await self._remote.suspend():
            self._is_watching = False
            self._unstored.clear()
            return
        self._received_at_resume = self._received
        self._set_suspended()
        if self._ms_left() == 0 or (self._is_renewing and self._unstored):
            unstored, self._unstored = self._unstored, {}
            self._held.put(list(unstored.values()), is_passed_on=not self._is_renewing)
            self._steer()
            await self._broker.stored()
            self._remote.settle(list(unstored))

    def _set_suspended(self) -> None:
        self._is_suspended = True
        if self._renewal is not None:
            self._renewal.cancel()
        self._renewal = self._loop.call_later(RENEWAL_SECONDS, self._renew_if_possible)

    def _renew_if_possible(self) -> None:
        if self._task is None and not self._broker.backpressure.blocked:
            self._start(self._renew())
        else:
            self._set_suspended()

    async def _renew(self) -> None:
        """Consumes for a moment. The one message that this brings goes straight to the store."""
        self._is_renewing = True
        self._remote.set_credit(1)
        await asyncio.sleep(_RENEWAL_WAIT_SECONDS)
        await self._suspend()
        self._is_renewing = False
