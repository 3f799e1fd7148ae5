"""One consumer's hold on one queue."""

import logging
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Final, Protocol

from msgspec import Struct

from broker.runtime.fair_share import FairShare, moment
from broker.store.pages import Entry

log = logging.getLogger("crossdock.broker")

UNLIMITED: Final = 1 << 30
ACK_TIMEOUT_MS: Final = 30 * 60_000  # for clients that acknowledge, as in RabbitMQ
LAST_RESORT: Final = -(1 << 64)  # the priority of a federated link, below any that a client can ask for


class Outcome(Enum):
    """How a consumer settles a message."""

    ACCEPTED = "ack"
    RELEASED = "release"  # back to its place in the queue, as if never delivered
    MODIFIED = "retry"  # back to its place, flagged as redelivered and counted toward `max_deliveries`
    REJECTED = "reject"  # dead-lettered, or else dropped


class CancelReason(Enum):
    """Why the core has cancelled a subscription."""

    QUEUE_DELETED = "the queue was deleted"  # what the consumer holds may still be settled
    ACK_TIMEOUT = "a delivery was not acknowledged in time"  # what it held is back in the queue
    FAILED = "a message could not be delivered"  # likewise


class Consumer(Protocol):
    """What an adapter gives the core to receive deliveries."""

    def deliver(self, entries: list[Entry]) -> None:
        """Only buffers: it may pause or resume its subscription and set its credit, but call nothing else."""

    def ended(self, why: CancelReason) -> None:
        """The core has cancelled the subscription."""


class SharedWindow:
    """A limit on what several subscriptions hold together."""

    def __init__(self) -> None:
        self.limit = UNLIMITED
        self.turns = FairShare(UNLIMITED)

    def set_limit(self, limit: int) -> None:
        self.turns.room += limit - self.limit
        self.limit = limit
        self.turns.deal_soon()


class ConsumeOptions(Struct, frozen=True):
    """What a consumer asks for when it subscribes."""

    prefetch: int = UNLIMITED  # unsettled messages at a time
    auto_ack: bool = False
    priority: int = 0
    exclusive: bool = False
    shared: SharedWindow | None = None
    ack_timeout_ms: int | None = None  # the queue's own setting goes first
    # With a name here, each delivery is marked in the store as this claimant's. It stays so across disconnects and
    # restarts until it is settled. The claimant's next subscription has it in `held` at once, and is delivered it
    # first. A claimant is handed messages before their commit, and so must wait for `after_commit` to pass them on.
    claimant: str = ""
    tag: str = ""  # what its client calls it, for operators


class SubscribedQueue(Protocol):
    """The queue, as its subscriptions see it."""

    def offer(self, subscription: "Subscription") -> None: ...
    def run(self) -> None: ...
    def settle(self, entries: list[Entry], how: Outcome) -> None: ...
    def unsubscribe(self, subscription: "Subscription") -> None: ...
    def keep_claims(self, subscription: "Subscription", entries: list[Entry]) -> None: ...
    def set_sheddable(self, subscription: "Subscription", on: bool) -> None: ...
    def redeliver(self, subscription: "Subscription") -> None: ...
    def lose(self, entries: list[Entry]) -> None: ...


class DeliveryFilter(Protocol):
    """The grants and the delivery rate of the consumer's user."""

    def room(self, most: int, wake: Callable[[], None], since: int) -> int: ...
    def spend(self, entries: list[Entry]) -> None: ...
    def shown(self, entries: list[Entry]) -> list[Entry]: ...


class Subscription:
    """One consumer of one queue, with the messages that it has not settled."""

    def __init__(
        self,
        source: SubscribedQueue,
        consumer: Consumer | None,
        options: ConsumeOptions,
        closed: Callable[["Subscription"], None],
        is_active: bool,
    ) -> None:
        self.options = options
        self.held: dict[int, Entry] = {}  # unsettled, by serial, in order of delivery
        self.owed: dict[int, None] = {}  # those of `held` that are to be delivered again, ahead of any other
        self.cost = 0  # of `held` without `owed`, whether paged out or not
        self.credit = UNLIMITED  # deliveries that it may still be given. Unlike with a prefetch, settling earns none.
        self.keeps_messages = False  # the consumer still works on what it was delivered, so paging would free nothing
        self.on_lost: Callable[[list[int]], None] | None = None  # see `lose`
        self.is_sheddable = False
        self.is_redelivering = False
        self.claimant = 0
        self.user = ""
        self.is_active = is_active  # it takes deliveries
        self.is_offered = False  # in its queue's round robin
        self.ack_timeout_ms = options.ack_timeout_ms
        self.counts_deliveries = False  # the queue limits them, so the consumer should be shown `Entry.count`
        self.delivery_filter: DeliveryFilter | None = None
        self.resumed: FairShare | None = None  # orders those that one event resumes, as when a socket has room again
        self._source = source
        self._consumer = consumer
        self._closed = closed
        self._prefetch = options.prefetch
        self._shared = None if options.auto_ack else options.shared
        self._paused = False
        self._was_passed_over = False  # for lack of room, when its queue last had a message for it
        self._awaits_turn = False  # after a pause
        self._served_at = moment()
        self._held_since: dict[int, int] = {}  # by serial, as noticed by `check_ack_timeout`

    def settle(self, serials: Iterable[int], how: Outcome = Outcome.ACCEPTED) -> None:
        """Serials that are not held are ignored."""
        pop = self.held.pop
        entries = [entry for serial in serials if (entry := pop(serial, None)) is not None]
        if not entries:
            return
        self._uncount(entries)
        if self._held_since and how is not Outcome.ACCEPTED:
            for entry in entries:
                self._held_since.pop(entry.serial, None)
        self._source.settle(entries, how)
        shared = self._shared
        if shared is not None:
            shared.turns.room += len(entries)
            shared.turns.deal_soon()
        if self.is_active:
            self.offer()
        elif not self.held:
            self._finish()

    def redeliver(self, serials: list[int]) -> None:
        """The consumer has let go of these messages, but still holds them. Once it is not paused, they come first."""
        known = [serial for serial in serials if serial in self.held]
        self.cost -= sum([self.held[serial].cost for serial in known if serial not in self.owed])
        later = list(self.owed)
        self.owed.clear()
        self.owed.update(dict.fromkeys(known + later))
        self.expect_shedding()
        self.offer()

    def set_prefetch(self, prefetch: int) -> None:
        self._prefetch = prefetch
        self.offer()

    def set_credit(self, credit: int) -> None:
        has_grown, self.credit = credit > self.credit, credit
        if has_grown:
            self.offer()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        was_paused, self._paused = self._paused, False
        if was_paused and self._was_passed_over and self.resumed is not None:
            self._awaits_turn = True
            self.resumed.wait(self._take_turn, self._served_at)
            self.resumed.deal_soon()
        else:
            self.offer()

    def cancel(self) -> None:
        """Deliver no more. What is held stays held."""
        if self.is_active:
            self.is_active = False
            if self._shared is not None:
                self._shared.turns.waiting.pop(self._take_turn, None)
            self._source.unsubscribe(self)
        if not self.held:
            self._finish()

    def close(self) -> None:
        """Cancel, and give back what is held."""
        self.cancel()
        if self.claimant:
            entries, self.held, self.cost = list(self.held.values()), {}, 0
            self.owed.clear()
            self._source.keep_claims(self, entries)
            self._finish()
        else:
            self.settle(list(self.held), Outcome.MODIFIED)

    # The rest is for the core.

    def offer(self) -> None:
        if self.owed:
            if not self._paused and not self.is_redelivering:
                self.is_redelivering = True
                self._source.redeliver(self)
        elif self.is_active and not self.is_offered:
            self._source.offer(self)

    def room(self) -> int:
        """Asking joins the wait for a shared window that has nothing for it now."""
        room, shared = UNLIMITED if self.options.auto_ack else self._prefetch - len(self.held), self._shared
        if self._paused or self._awaits_turn or self.owed or not self.is_active:
            room = 0
        elif room > self.credit:
            room = self.credit
        if room > 0 and shared is not None and shared.limit < UNLIMITED:
            room = min(room, shared.turns.share(self._take_turn, self._served_at))
        if self.delivery_filter is not None:
            room = self.delivery_filter.room(room, self._take_turn, self._served_at)
        self._was_passed_over = room <= 0
        return room

    def _take_turn(self) -> None:
        self._awaits_turn = self._was_passed_over = False
        if self.is_active:
            self.offer()
            self._source.run()

    def hold(self, entries: list[Entry], cost: int) -> None:
        held = self.held
        for entry in entries:
            held[entry.serial] = entry
        self.cost += cost
        if self._shared is not None:
            self._shared.turns.spend(len(entries))
            self._served_at = moment()  # before the delivery, as its queue asks for room again first
        if not self.is_sheddable and not self.keeps_messages:
            self.expect_shedding()

    def expect_shedding(self) -> None:
        if self.held:
            self.is_sheddable = True
            self._source.set_sheddable(self, True)

    def owed_now(self) -> Iterator[Entry]:
        return map(self.held.__getitem__, () if self._paused else self.owed)

    def deliver_again(self, entries: list[Entry]) -> None:
        """Some of `owed_now`. They passed the delivery filter when they were first delivered."""
        for entry in entries:
            del self.owed[entry.serial]
            self.cost += entry.cost
        if not self.deliver(entries, is_screened=True):
            self.end(CancelReason.FAILED)

    def lose(self, entries: list[Entry]) -> None:
        """These could not be read back. A consumer without `on_lost` is ended, to start afresh without them."""
        for entry in entries:
            del self.held[entry.serial]
        self._uncount(entries)
        if self._shared is not None:
            self._shared.turns.room += len(entries)
            self._shared.turns.deal_soon()
        self._source.lose(entries)
        if self.on_lost is None:
            self.end(CancelReason.FAILED)
        else:
            self.on_lost([entry.serial for entry in entries])

    def deliver(self, entries: list[Entry], is_screened: bool = False) -> bool:
        assert self._consumer is not None
        self._served_at = moment()
        try:
            if self.delivery_filter is not None and not is_screened:
                entries = self.screen(entries)
            if entries:
                self._consumer.deliver(entries)
        except Exception:
            log.exception("a delivery failed")
            return False
        return True

    def screen(self, entries: list[Entry]) -> list[Entry]:
        """Those that the consumer may see. The rest are gone."""
        shown = entries if self.delivery_filter is None else self.delivery_filter.shown(entries)
        if len(shown) < len(entries):
            self.settle({entry.serial for entry in entries} - {entry.serial for entry in shown})
            self.set_credit(min(self.credit + len(entries) - len(shown), UNLIMITED))
        return shown

    def end(self, why: CancelReason) -> None:
        if why is CancelReason.QUEUE_DELETED:
            self.cancel()
        else:
            self.close()
        if self._consumer is not None:
            self._consumer.ended(why)

    def check_ack_timeout(self, now: int) -> None:
        """A delivery's time starts when this first sees it, which costs nothing for those that are settled soon."""
        held, since = self.held, self._held_since
        if len(since) > 2 * len(held):
            since = self._held_since = {serial: since[serial] for serial in held if serial in since}
        if self.ack_timeout_ms is None or not held:
            return
        for serial in reversed(held):
            if serial in since:
                break
            since[serial] = now
        if now - since[next(iter(held))] >= self.ack_timeout_ms:
            self.end(CancelReason.ACK_TIMEOUT)

    def _uncount(self, entries: list[Entry]) -> None:
        owed = self.owed
        if not owed:
            self.cost -= sum([entry.cost for entry in entries])
            return
        for entry in entries:
            if entry.serial in owed:
                del owed[entry.serial]
            else:
                self.cost -= entry.cost

    def _finish(self) -> None:
        if self.is_sheddable:
            self.is_sheddable = False
            self._source.set_sheddable(self, False)
        self._closed(self)
