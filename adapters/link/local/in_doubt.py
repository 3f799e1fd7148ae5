"""A link's hold on a queue at this site."""

import asyncio
from collections.abc import Callable

from broker.api import Broker, CancelReason, ConsumeOptions, Entry, InFlightShare, Session, Subscription


class QueueClaim:
    """Claims messages and passes them on, within the link's part of the memory. What it inherits comes first.

    `later` runs a step once the claims may be acted on. `lost` gets the serials of what could not be read back.
    """

    subscription: Subscription

    def __init__(
        self,
        broker: Broker,
        most_cost: int,
        later: Callable[[Callable[[], None]], object],
        pass_on: Callable[[list[Entry]], None],
        lost: Callable[[list[int]], None],
        ended: Callable[[CancelReason], None],
    ) -> None:
        self._broker = broker
        self._most_cost = most_cost
        self._later = later
        self._pass_on = pass_on
        self._lost = lost
        self._ended = ended
        self._share = InFlightShare(broker.backpressure.in_flight, self._adjust)
        self._is_drawing = False
        self._urgent = 0  # the serial of one that the link can do nothing without
        self._round = 0  # what an earlier one left on its way is not passed on
        self._gathered: list[Entry] = []

    def open(self, session: Session, queue: str, options: ConsumeOptions, keeps_messages: bool) -> None:
        """Raises Refused. `keeps_messages` says that whoever gets them holds them in this process."""
        self.subscription = session.subscribe(queue, self, options)
        self.subscription.keeps_messages, self.subscription.on_lost = keeps_messages, self._lose
        self.subscription.pause()

    def set_credit(self, window: int) -> None:
        if window:
            self._is_drawing = True
        elif not self.subscription.keeps_messages:  # the other site has them, and may hold them for long
            self._is_drawing = False
            self._share.close()
            self.subscription.pause()
        self.subscription.set_prefetch(window)
        self._adjust()

    def settle(self, serials: list[int]) -> None:
        subscription, share = self.subscription, self._share
        before = subscription.cost
        subscription.settle(serials)
        freed = before - subscription.cost
        # A destination at this site has copies of them in memory until then.
        self._broker.after_commit(lambda: share.release(freed))
        self._adjust()

    def page_out(self) -> None:
        """The link has let go of all that it holds, and gets it again after the next `set_credit`."""
        self._stop()
        self.subscription.redeliver(list(self.subscription.held))
        self._share = InFlightShare(self._broker.backpressure.in_flight, self._adjust)

    def put_first(self, serial: int) -> None:
        if serial in self.subscription.owed:
            self._urgent = serial
            self.subscription.redeliver([serial])

    def close(self) -> None:
        self._stop()
        self.subscription.close()

    # As the queue's consumer

    def deliver(self, entries: list[Entry]) -> None:
        count = self._share.take([entry.cost for entry in entries], entries[0].serial == self._urgent)
        if self._share.is_waiting or self.subscription.cost >= self._most_cost:
            self.subscription.pause()
        if count < len(entries):
            self.subscription.redeliver([entry.serial for entry in entries[count:]])
        if count:
            taken, number = entries[:count], self._round
            self._later(lambda: self._gather(taken) if number == self._round else None)

    def ended(self, why: CancelReason) -> None:
        self._ended(why)

    def _lose(self, serials: list[int]) -> None:
        self._share.stop_waiting()
        self._lost(serials)

    def _stop(self) -> None:
        self._is_drawing, self._gathered = False, []
        self._round += 1
        self._share.close()
        self.subscription.pause()

    def _adjust(self) -> None:
        if self._is_drawing and not self._share.is_waiting and self.subscription.cost < self._most_cost:
            self.subscription.resume()

    def _gather(self, entries: list[Entry]) -> None:
        """One commit frees the deliveries of many turns, and each batch costs a frame and its answers."""
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._pass_on_gathered)
        self._gathered += entries

    def _pass_on_gathered(self) -> None:
        entries, self._gathered = self._gathered, []
        if entries:
            self._pass_on(entries)
