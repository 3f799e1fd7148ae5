"""A queue: takes messages in, hands them to consumers, and applies expiry and length limits."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, Protocol

from broker.model.dead_letter import DELIVERY_LIMIT, EXPIRED, REJECTED, TOO_LONG
from broker.model.errors import Reason, Refused
from broker.model.message import Message
from broker.model.names import link_of
from broker.model.settings import NO_DELIVERY_LIMIT, QUORUM, Overflow, QueueSettings, Use
from broker.queues.backlog import PEEK_BYTES, Backlog, Browser
from broker.queues.fan_out import FanOut, FanOuts
from broker.queues.in_doubt import InDoubtDeliveries, shared
from broker.queues.overdraft import Overdraft, within_headroom
from broker.queues.paged_fifo import PagedFifo
from broker.queues.paging import Dying, deliver_owed, discard, page_out_held
from broker.queues.round_robin import RoundRobin
from broker.queues.subscription import (
    LAST_RESORT,
    UNLIMITED,
    CancelReason,
    ConsumeOptions,
    Consumer,
    Outcome,
    Subscription,
)
from broker.runtime import trace_log
from broker.runtime.backpressure import STORED_OVERHEAD
from broker.runtime.bodies import HEAVY
from broker.runtime.context import Context
from broker.store.dedup import DedupWindow
from broker.store.pages import MAX_CLAIMANTS, Entry

# One queue's work in one loop turn, so that it starves nothing else.
_COST_PER_TURN: Final = 1 << 20
_DEATHS_PER_TURN: Final = 1000
_RETURNS_PER_TURN: Final = 5000
_EVERYTHING: Final = 1 << 63
# RabbitMQ's defaults for a quorum queue.
_QUORUM_DELIVERIES: Final = 21
_QUORUM_NORMAL_PRIORITY: Final = 4
# What most queues have none of is shared, and replaced before it would be changed.
_NO_CONSUMERS: Final = RoundRobin()
_NO_DROPS: Final[Counter[str]] = Counter()


class QueueHost(Protocol):
    """The vhost, as its queues see it."""

    name: str
    fan_outs: FanOuts

    def dead_letter(self, queue: "Queue", message: Message, keep: bool, reason: str) -> None: ...
    def save_queue(self, queue: "Queue") -> None: ...
    def delete_queue(self, queue: "Queue") -> int: ...


class Queue:
    # A site may hold a queue for each of a hundred thousand devices.
    __slots__ = (
        "_allowance", "_awaits_commit", "_backpressure", "_context", "_deaths_left", "_dying", "_fan_outs", "_host",
        "_is_quorum", "_is_running", "_max_deliveries", "_max_priority", "_overdraft", "_returning", "_trims",
        "_ttl_ms", "_woken_at", "acknowledged", "backlog", "claimants", "claims", "consumers", "dedup", "delivered",
        "dropped", "given", "is_deleted", "is_durable", "is_from_file", "last_used", "may_refuse", "name", "number",
        "owner", "published", "redelivered", "row", "settings", "unsettled", "use", "watchers",
    )  # fmt: skip

    def __init__(
        self, context: Context, host: QueueHost, name: str, number: int, given: QueueSettings, use: Use
    ) -> None:
        self.name = name
        self.number = number  # never reused, so a deleted queue's pages cannot pass for its successor's
        self.row = 0  # of its record, if it has one
        self.backlog = Backlog(context, number, self)
        self.consumers = _NO_CONSUMERS
        self.claimants: tuple[str, ...] = ()  # all that it has had
        self.claims: InDoubtDeliveries | None = None  # None while no claimant is here or has left any
        self.unsettled = 0
        # Since the start. A delivery that needs no acknowledgement counts as acknowledged.
        self.published = self.delivered = self.acknowledged = self.redelivered = 0
        self.dropped = _NO_DROPS
        self.dedup: DedupWindow | None = None
        self.owner: object | None = None  # the authorizer of the session of an exclusive queue
        self.is_from_file = False  # the route file wants it
        self.is_deleted = False
        self.watchers: tuple[Callable[[], None], ...] = ()
        self.last_used = context.clock.now()
        self._context = context
        self._backpressure = context.backpressure
        self._host = host
        self._fan_outs = host.fan_outs
        self._allowance = 0
        self._woken_at = 0  # 0 while no run is due
        self._is_running = False
        self._awaits_commit = False
        self._deaths_left = 0
        # What is left of settlements that take several turns. Nothing is delivered meanwhile.
        self._returning: deque[tuple[list[Entry], Outcome]] | None = None
        self._dying: Dying | None = None
        self._overdraft: Overdraft | None = None
        self.configure(given, use)

    @property
    def place(self) -> str:
        return f"queue {self.name!r}" if self._host.name == "/" else f"queue {self.name!r} in vhost {self._host.name!r}"

    def configure(self, given: QueueSettings, use: Use) -> None:
        self._catch_up()
        self.given, settings = self._context.queue_settings.of(given, use, self._context.limits)
        self.settings, self.use = settings, use
        self.is_durable = settings.durable and not settings.exclusive
        is_limited = settings.max_length is not None or settings.max_bytes is not None
        self.may_refuse = is_limited and settings.overflow is not Overflow.DROP_OLDEST
        self._trims = is_limited and not self.may_refuse
        self._ttl_ms = -1 if settings.ttl_ms is None else settings.ttl_ms
        self._max_priority = settings.max_priority or 0
        self._is_quorum = settings.kind == QUORUM
        self._max_deliveries = settings.max_deliveries or (_QUORUM_DELIVERIES if self._is_quorum else NO_DELIVERY_LIMIT)
        if self.consumers is not _NO_CONSUMERS:
            self.consumers.configure(settings.single_consumer, self._is_quorum)
        if self.dedup is not None or settings.dedup is not None:
            self.dedup = self._context.dedup.change(self.dedup, f"queue {self.number}", settings.dedup)

    def own_claims(self) -> InDoubtDeliveries:
        if self.claims is None:
            self.claims = InDoubtDeliveries(self._context, self.number)
        return self.claims

    async def restore(self, numbers: list[int]) -> None:
        """With dormant pages, if `Backlog.restore_dormant` will not do."""
        claims = self.own_claims()
        for page in [self._context.pages.wake(number) for number in numbers]:
            claimed, claimed_size = await claims.restore(page)
            self.unsettled += claimed
            if page.cold:
                self.backlog.restore(page, page.summary.live_bytes - claimed_size)
        if claims.is_empty():
            self.claims = None
        for fifo in self.backlog.fifos if self.unsettled else ():
            await fifo.find_floor()

    def set_alarm(self) -> None:
        """For when it must drop messages, if it is not about to run."""
        if self._trims and self._exceeds(0, 0):
            self._context.alarms.set(self, self._context.clock.now())
        elif expires := self.backlog.next_expiry():
            self._context.alarms.set(self, expires)

    def ring(self) -> None:
        self.wake()

    def rest(self) -> None:
        """A link's queue stays awake, or it would forget its `floor`."""
        if self._is_running or self.backlog.has_consumers or self.claims is not None:
            return
        if not any(link_of(name) for name in self.claimants):
            self.backlog.rest()

    def stored_bytes(self) -> int:
        """Roughly, of what waits."""
        return self.backlog.size + STORED_OVERHEAD * self.backlog.count

    def is_bounded(self) -> bool:
        return self.may_refuse or self._trims

    def has_room(self, size: int, count: int = 1) -> bool:
        self._catch_up()
        return not self._exceeds(count, size)

    def has_room_in_transit(self, link: str, size: int) -> bool:
        """For a message that this link brings to a full queue, from which another link may be taking them on."""
        settings, backlog = self.settings, self.backlog
        holders = () if self.claims is None else self.claims.holders
        if not any(link_of(self.claimants[number - 1]) for number in holders) or not within_headroom(settings, 1, size):
            return False
        if within_headroom(settings, backlog.count + 1, backlog.size + size):
            return True
        now = self._context.clock.now()
        self._overdraft = self._overdraft or Overdraft(self.acknowledged, now)
        return self._overdraft.admits(link, self.acknowledged, now)

    def put(self, message: Message, serial: int, cost: int, keep: bool, gated: bool) -> None:
        if self._fan_outs.is_pending:
            self._fan_outs.catch_up(self)
        self._put(message, serial, cost, keep, gated)

    def has_consumers(self) -> bool:
        return self.backlog.has_consumers

    def take_copies(self, fan_out: FanOut, start: int) -> int:
        """Those from `start` on. They go straight to disk unless they are soon needed. Returns the entries made."""
        backlog, count = self.backlog, len(fan_out.copies) - start
        is_needed = backlog.has_consumers or (self._trims and self._exceeds(count, 0))
        is_ranked = fan_out.has_priorities and (self._max_priority > 0 or self._is_quorum)
        if (
            is_ranked
            or backlog.loading is not None
            or (is_needed and not backlog.has_cold() and not self._fan_outs.is_overloaded and backlog.allowance())
        ):
            for copy in fan_out.copies[start:]:
                self._put(copy.message, copy.serial, copy.cost, copy.keep, copy.gated)
            return count
        runs = fan_out.runs(start, self._ttl_ms, self.is_durable, self.settings.keep_all)
        backlog.add_cold(runs)
        self.published += count
        if backlog.has_consumers or self.watchers:
            self.wake()
        elif self._trims or any(run.expires for run in runs):
            self.set_alarm()
        self.rest()
        return 0

    def _catch_up(self) -> None:
        if self._fan_outs.is_pending:
            self._fan_outs.catch_up(self)

    def _put(self, message: Message, serial: int, cost: int, keep: bool, gated: bool) -> None:
        if not self._woken_at:
            self.wake()
        now = self._woken_at  # one reading of the clock serves the whole loop turn
        entry = Entry(message, serial, now, cost, self.is_durable and (keep or self.settings.keep_all), gated)
        if self._ttl_ms >= 0 or message.ttl_ms >= 0:
            entry.expire_after(self._ttl_ms)
        if self._max_priority:
            entry.priority = min(message.priority, self._max_priority)
        elif self._is_quorum and message.priority > _QUORUM_NORMAL_PRIORITY:
            entry.priority = 1
        self._backpressure.resident += cost if cost < HEAVY else self._backpressure.bodies.hold(entry)
        self.published += 1
        self.backlog.add(entry, self._allowance)

    def browse(self, start: int = 0) -> Browser:
        self._catch_up()
        return Browser(self._context.pages, self.backlog, start)

    async def peek(self, start: int, count: int, max_bytes: int = PEEK_BYTES) -> list[Entry]:
        """Waiting messages from this position on, in the order of delivery. Nothing changes."""
        return await self.browse(start).next(count, max_bytes)

    def oldest_stamp(self) -> int | None:
        """When the oldest message that waits, or that a claimant holds, was queued."""
        stamps, waiting = [] if self.claims is None else self.claims.oldest_stamps(), self.backlog.oldest_stamp()
        return min(stamps if waiting is None else [*stamps, waiting], default=None)

    def floor(self, reader: Subscription) -> int:
        """A serial up to which all messages have left for good. It is 0 while another than `reader` holds any."""
        if self.unsettled != len(reader.held):
            return 0
        self._catch_up()
        floor = min(reader.held) - 1 if reader.held else self._context.journal.state.last_serial
        for fifo in self.backlog.fifos:
            floor = fifo.floor(floor)
        return floor

    def free_room(self) -> int:
        """How many more messages this site's own consumers would take at once."""
        room = sum(member.room() for member in self.consumers.members if member.options.priority > LAST_RESORT)
        return max(room - self.backlog.count, 0)

    def watch(self, watcher: Callable[[], None]) -> None:
        """It is told when `free_room` may have changed, and only takes note."""
        self.watchers = (*self.watchers, watcher)

    def unwatch(self, watcher: Callable[[], None]) -> None:
        at = self.watchers.index(watcher)
        self.watchers = self.watchers[:at] + self.watchers[at + 1 :]

    def tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()

    def count_drop(self, cause: str, number: int = 1) -> None:
        """For messages that have left it and go nowhere."""
        if self.dropped is _NO_DROPS:
            self.dropped = Counter()
        self.dropped[cause] += number
        self._context.drops.count(cause, self.place, number)

    def purge(self, cause: str = "purged") -> int:
        self.finish_settling()
        self._catch_up()
        count = self.backlog.count
        discard(self._backpressure, self.backlog.clear())
        if count:
            self._context.drops.count(cause, number=count)
            self._context.trace.note(
                trace_log.PURGED, self._host.name, (trace_log.EVERY_WAITING,), queue=self.name, reason=cause
            )
        return count

    def destroy(self) -> int:
        self.is_deleted = True
        self.tell_watchers()
        count = self.purge("queue deleted")
        if (claims := self.claims) is not None:
            for number in list(claims.waiting):
                self._settle(claims.take(number), Outcome.RELEASED)
        self._backpressure.throttled.pop(self._offer_all, None)
        self._context.dedup.change(self.dedup, "", None)
        self._context.alarms.cancel(self)
        self.backlog.close()
        return count

    def end_subscriptions(self) -> None:
        for subscription in list(self.consumers.members):
            if subscription.is_active:
                subscription.end(CancelReason.QUEUE_DELETED)

    # Consumers

    def subscribe(
        self, consumer: Consumer, options: ConsumeOptions, closed: Callable[[Subscription], None]
    ) -> Subscription:
        first = next(iter(self.consumers.members), None)
        is_taken = first is not None and (options.exclusive or first.options.exclusive)
        if is_taken or (options.exclusive and self.settings.single_consumer):
            raise Refused(Reason.DENIED, f"{self.place} is in exclusive use")
        claimant = self._admit_claimant(options.claimant) if options.claimant else 0
        subscription = self.open_subscription(consumer, options, closed, True)
        if claimant:
            self.own_claims().seat(claimant, subscription)
        if self.consumers is _NO_CONSUMERS:
            self.consumers = RoundRobin()
            self.consumers.configure(self.settings.single_consumer, self._is_quorum)
        self.consumers.add(subscription)
        self.backlog.expect_consumers()
        subscription.offer()
        return subscription

    def open_subscription(
        self,
        consumer: Consumer | None,
        options: ConsumeOptions,
        closed: Callable[[Subscription], None],
        is_active: bool,
    ) -> Subscription:
        subscription = Subscription(self, consumer, options, closed, is_active)
        subscription.counts_deliveries = self._is_quorum or self.settings.max_deliveries is not None
        if consumer is not None and not options.claimant and self.settings.ack_timeout_ms is not None:
            subscription.ack_timeout_ms = self.settings.ack_timeout_ms
        return subscription

    async def get(self, subscription: Subscription, limit: int) -> list[Entry]:
        """Hand up to `limit` waiting messages to a subscription that is not in the round robin."""
        journal, backlog, output = self._context.journal, self.backlog, self._backpressure.output
        self.last_used, backlog.is_polled = self._context.clock.now(), True
        while True:
            while self._returning:
                await asyncio.sleep(0)
            self.run()
            if not backlog.count:
                return []
            fifo, now = backlog.most_urgent(), self._context.clock.now()
            if output.is_tight() and (room := self._room_for_first(fifo)) is not None:
                await room
                continue
            limit = 1 if output.is_tight() else limit
            entries = backlog.take(fifo, limit, output.batch(), now, journal.committed_serial)
            if entries:
                self._hand_over(subscription, entries)
                self._note_delivery(subscription, entries)
                self.wake()
                return entries
            await (journal.committed() if fifo.peek() else asyncio.shield(backlog.load(fifo)))

    def _room_for_first(self, fifo: PagedFifo) -> "asyncio.Future[None] | None":
        first = fifo.peek()
        return None if first is None else self._backpressure.output.wait(first.message.body)

    def offer(self, subscription: Subscription) -> None:
        self.consumers.offer(subscription)
        self.tell_watchers()
        if self.backlog.count:
            self.wake()

    def unsubscribe(self, subscription: Subscription) -> None:
        self.consumers.remove(subscription)
        self.tell_watchers()
        if not self.consumers.members:
            self.consumers, self.backlog.has_consumers = _NO_CONSUMERS, False
            self._backpressure.output.waiting.pop(self.wake, None)
            self.rest()
            self.last_used = self._context.clock.now()
            if self.settings.auto_delete and not self.is_deleted:
                self._host.delete_queue(self)

    def settle(self, entries: list[Entry], how: Outcome) -> None:
        """Very many that a client gives back or rejects are dealt with over several turns, all before the commit."""
        step = _DEATHS_PER_TURN if how is Outcome.REJECTED else _RETURNS_PER_TURN
        if how is Outcome.ACCEPTED or (len(entries) <= step and not self._returning) or entries[0].claimant:
            self._settle(entries, how)
            return
        parts = [(entries[start : start + step], how) for start in range(0, len(entries), step)]
        if self._returning:
            self._returning.extend(parts)
        else:
            self._returning = deque(parts)
            self._context.workload.begin(self._settle_in_steps())

    def finish_settling(self) -> None:
        """At once, for an order that must not overtake a settlement which came before it."""
        for _ in self._settle_in_steps():
            pass

    def _settle_in_steps(self) -> Iterator[None]:
        work = 0
        while self._returning:
            entries, how = self._returning.popleft()
            self._settle(entries, how)
            work += len(entries) * (_RETURNS_PER_TURN // _DEATHS_PER_TURN if how is Outcome.REJECTED else 1)
            if not self._returning:
                self._returning = None
                self.wake()
            elif work >= _RETURNS_PER_TURN:
                work = 0
                yield None

    def _settle(self, entries: list[Entry], how: Outcome) -> None:
        self.unsettled -= len(entries)
        self.tell_watchers()
        if how is Outcome.ACCEPTED:
            discard(self._backpressure, entries)
            self.acknowledged += len(entries)
            link = link_of(self.claimants[entries[0].claimant - 1]) if entries and entries[0].claimant else ""
            self._note(trace_log.SETTLED if link else trace_log.ACKNOWLEDGED, entries, link)
        elif self.is_deleted:
            discard(self._backpressure, entries)
            self._context.drops.count("queue deleted", number=len(entries))
            self._note(trace_log.DROPPED, entries, reason="queue deleted")
        elif how is Outcome.REJECTED:
            for entry in entries:
                self._die_in_turn(entry, REJECTED)
        else:
            self._note(trace_log.REQUEUED, entries)
            for entry in entries:
                self._requeue(entry, how is Outcome.MODIFIED)
            self.wake()

    def keep_claims(self, subscription: Subscription, entries: list[Entry]) -> None:
        claims = self.own_claims()
        if claims.holders.get(subscription.claimant) is subscription:
            del claims.holders[subscription.claimant]
        if self.is_deleted:
            self._settle(entries, Outcome.RELEASED)
        elif entries:
            claims.keep(subscription.claimant, entries)
        if claims.is_empty():
            self.claims = None
            self.rest()

    def release_claims(self, is_gone: Callable[[str, str], bool]) -> None:
        if (claims := self.claims) is not None:
            for number in list(claims.waiting):
                if is_gone(self.name, self.claimants[number - 1]):
                    self._settle(claims.take(number), Outcome.MODIFIED)

    def set_sheddable(self, subscription: Subscription, on: bool) -> None:
        if on:
            self._backpressure.sheddable[subscription] = partial(
                page_out_held, self._context, self.number, subscription
            )
        else:
            self._backpressure.sheddable.pop(subscription, None)

    def redeliver(self, subscription: Subscription) -> None:
        self._context.spawn(deliver_owed(self._context, self.place, subscription))

    def lose(self, entries: list[Entry]) -> None:
        self.unsettled -= len(entries)
        discard(self._backpressure, entries)

    def _offer_all(self) -> None:
        for member in self.consumers.members:
            member.offer()

    def _admit_claimant(self, name: str) -> int:
        if name not in self.claimants:
            if len(self.claimants) >= MAX_CLAIMANTS:
                raise Refused(Reason.PRECONDITION, f"a queue can serve at most {MAX_CLAIMANTS} links")
            self.claimants = shared((*self.claimants, name))
            self._host.save_queue(self)
        number = self.claimants.index(name) + 1
        if self.claims is not None and number in self.claims.holders:
            self.claims.holders[number].end(CancelReason.FAILED)
        return number

    # The work at the end of a loop turn

    def wake(self) -> None:
        if not self._woken_at:
            self._woken_at = self._context.clock.now()
            self._allowance = self.backlog.allowance()
            self._context.soon(self._run_woken)

    def run(self) -> None:
        """Do now what is due, so that the counts are current."""
        self._catch_up()
        self._run(self._woken_at)

    def _run(self, woken_at: int) -> None:
        if self._is_running or self.is_deleted:
            return
        self._is_running = True
        self._deaths_left = _DEATHS_PER_TURN
        # A message is judged by the time of its arrival, so that one with no time to live still finds a consumer.
        failed = self._dispatch(woken_at or self._context.clock.now())
        if self.backlog.count:
            now = self._context.clock.now()
            if expiries := [at for fifo in self.backlog.fifos if (at := self._expire(fifo, now))]:
                self._context.alarms.set(self, min(expiries))
            # What waits only for its commit is as good as delivered.
            if self._trims and not self._awaits_commit:
                self._trim()
        self._is_running = False
        self.rest()
        if self.watchers:
            self.tell_watchers()
        for subscription in failed:
            subscription.end(CancelReason.FAILED)

    def _run_woken(self) -> None:
        woken_at, self._woken_at = self._woken_at, 0
        self._run(woken_at)

    def _dispatch(self, now: int) -> list[Subscription]:
        backlog, journal, output = self.backlog, self._context.journal, self._backpressure.output
        budget, allowance = _COST_PER_TURN, self._backpressure.delivery_allowance()
        batches: dict[Subscription, list[Entry]] = {}
        while backlog.count and not self._returning and (turn := self.consumers.turn(allowance)) is not None:
            if budget <= 0:
                self.wake()
                break
            subscription, limit = turn
            fifo = backlog.most_urgent()
            if not subscription.claimant:  # a link has a budget of its own, and an MQTT session asks as it sends
                budget = min(budget, output.batch())
                if output.is_tight():
                    first, limit = fifo.peek(), 1
                    if first is not None and output.must_wait(first.message.body, self.wake):
                        break
            committed = _EVERYTHING if subscription.claimant else journal.committed_serial
            entries = backlog.take(fifo, limit, min(budget, allowance - subscription.cost), now, committed)
            if entries:
                budget -= self._hand_over(subscription, entries)
                batches.setdefault(subscription, []).extend(entries)
                self.consumers.served(subscription)
            elif not self._clear_the_way(fifo, now):
                break
        if backlog.count and self.consumers.members and self._backpressure.is_throttling(allowance):
            self._backpressure.throttled[self._offer_all] = allowance
        if batches and backlog.count:
            backlog.read_ahead()
        for subscription, entries in batches.items():
            self._note_delivery(subscription, entries)
        return [subscription for subscription, entries in batches.items() if not subscription.deliver(entries)]

    def _clear_the_way(self, fifo: PagedFifo, now: int) -> bool:
        """Deal with whatever keeps the FIFO's first entry from a consumer. False if that takes time."""
        entry = fifo.peek()
        if entry is None:
            self.backlog.load(fifo)
        elif 0 < entry.expires < now:
            return self._kill_first(fifo, entry, EXPIRED)
        elif not self._awaits_commit:
            self._awaits_commit = True
            self._context.journal.after_commit(self._committed)
        return False

    def _committed(self) -> None:
        self._awaits_commit = False
        self.wake()

    def _hand_over(self, subscription: Subscription, entries: list[Entry]) -> int:
        cost = sum([entry.cost for entry in entries])
        if subscription.credit < UNLIMITED:
            subscription.credit -= len(entries)
        if subscription.delivery_filter is not None:
            subscription.delivery_filter.spend(entries)
        if subscription.options.auto_ack:
            discard(self._backpressure, entries)
            return cost
        self.unsettled += len(entries)
        subscription.hold(entries, cost)
        if claimant := subscription.claimant:
            for entry in entries:
                entry.claimant = claimant
                if entry.page is not None:
                    entry.page.note(entry)
        return cost

    def _expire(self, fifo: PagedFifo, now: int) -> int:
        """Remove the expired from the front, and say when to look again."""
        while (entry := fifo.peek()) is not None:
            if not 0 < entry.expires <= now:
                return entry.expires
            if not self._kill_first(fifo, entry, EXPIRED):
                return 0
        expires = fifo.next_expiry()
        if 0 < expires <= now:
            self.backlog.load(fifo, _COST_PER_TURN if self.backlog.count > _DEATHS_PER_TURN else 1 << 16)
            return 0
        return expires

    def _trim(self) -> None:
        while self.backlog.count and self._exceeds(0, 0):
            fifo = self.backlog.least_urgent()
            entry = fifo.peek()
            if entry is None:
                self.backlog.load(fifo, min(self.backlog.count * 16 + (1 << 16), _COST_PER_TURN))
            if entry is None or not self._kill_first(fifo, entry, TOO_LONG):
                return

    def _exceeds(self, more: int, size: int) -> bool:
        max_length, max_bytes = self.settings.max_length, self.settings.max_bytes
        return (max_length is not None and self.backlog.count + more > max_length) or (
            max_bytes is not None and self.backlog.size + size > max_bytes
        )

    def _kill_first(self, fifo: PagedFifo, entry: Entry, reason: str) -> bool:
        if self._deaths_left <= 0:
            self.wake()
            return False
        if self._context.workload.is_heavy and self.settings.dead_letter_exchange is not None:
            self._context.journal.after_commit(self.wake)  # as any publisher does
            return False
        self._deaths_left -= 1
        self.backlog.remove_first(fifo, entry)
        self._die(entry, reason)
        return True

    def _note_delivery(self, subscription: Subscription, entries: list[Entry]) -> None:
        self.delivered += len(entries)
        options, kind, link = subscription.options, trace_log.DELIVERED, ""
        if options.auto_ack:
            self.acknowledged += len(entries)
            kind = trace_log.CONSUMED
        elif options.claimant and (link := link_of(options.claimant)):
            if link.startswith("/"):  # this site's own runner says what it does with them
                return
            kind = trace_log.SENT
        self._context.trace.note_entries(kind, self._host.name, entries, self.name, link, subscription.user)

    def _note(self, kind: int, entries: list[Entry], link: str = "", reason: str = "") -> None:
        if entries:
            self._context.trace.note_entries(kind, self._host.name, entries, self.name, link, "", reason)

    # Ends of a message's stay

    def _requeue(self, entry: Entry, is_counted: bool) -> None:
        if is_counted:
            entry.count += 1
            entry.redelivered = True
            if entry.count >= self._max_deliveries:
                self._die_in_turn(entry, DELIVERY_LIMIT)
                return
            self.redelivered += 1
        entry.claimant = 0
        if entry.page is not None:
            entry.page.note(entry)
        self.backlog.put_back(entry)

    def _die_in_turn(self, entry: Entry, reason: str) -> None:
        """For an entry that was delivered. If it is paged out, its dead letter must wait for the message."""
        if entry.is_paged_out and reason == REJECTED and self.settings.dead_letter_exchange is None:
            discard(self._backpressure, [entry])
            self._note(trace_log.DROPPED, [entry], "", reason)
            self.count_drop(reason)
        elif entry.is_paged_out or (self._dying is not None and self._dying.waiting):
            self._dying = self._dying or Dying(self._context, self.place, self._die_late)
            self._dying.add(entry, reason)
            self.unsettled += 1
        else:
            self._die(entry, reason)

    def _die_late(self, entry: Entry, reason: str) -> None:
        self.unsettled -= 1
        if not entry.settled:
            self._die(entry, reason)

    def _die(self, entry: Entry, reason: str) -> None:
        discard(self._backpressure, [entry])
        self._note(
            trace_log.DROPPED if self.settings.dead_letter_exchange is None else trace_log.DIED, [entry], "", reason
        )
        self._host.dead_letter(self, entry.message, entry.durable, reason)
