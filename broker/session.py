"""The one door into the core. Adapters and the local ends of links use a session and nothing else.

Every call takes effect at once and raises `Refused` where it may not. None is durable until `after_commit` calls back
or `stored` returns, so only then may a client be told that it succeeded.
"""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Final

from msgspec import Struct, structs

from broker.access import Identity
from broker.context import Context
from broker.definitions import (
    BUILT_IN_EXCHANGES,
    TOPIC_EXCHANGE,
    Binding,
    ExchangeSettings,
    ExchangeType,
    QueueSettings,
)
from broker.entry import Entry
from broker.errors import Inequivalent, Reason, Refused
from broker.exchange import MATCH_MODES, Exchange, Listener, Tap
from broker.guard import GENERATED
from broker.intake import ROUTED, Outcome
from broker.message import MAX_KEY, Message
from broker.outlet import QueueOutlet, TapOutlet
from broker.queue import Queue
from broker.replies import DIRECT_REPLY
from broker.rights import Right
from broker.stamps import may_be_forged
from broker.subscription import Consumer, Subscription, Terms
from broker.tenure import Tenure
from broker.vhost import Vhost, identity

_RESERVED: Final = "amq."
_MOST_LEVELS: Final = 201  # of a pattern, as in MQTT; each costs a node in its exchange's trie
# No client can ask for dedup, and RabbitMQ does not compare the timeout.
_NEVER_COMPARED: Final = ("dedup", "ack_timeout_ms")
# A queue from the route file may be declared again whatever these say, as clients send them unasked.
_FREE_WHEN_PINNED: Final = ("durable", "kind", "keep_all")


class QueueInfo(Struct, frozen=True):
    name: str
    messages: int  # waiting
    consumers: int
    settings: QueueSettings


class Session:
    def __init__(self, context: Context, vhost: Vhost, tenure: Tenure, closed: Callable[["Session"], None]) -> None:
        self.tenure = tenure
        self.vhost_name = vhost.name
        self.max_message_size = context.limits.message_size
        self.is_closed = False
        self.got_weight = 0  # of what `get` handed out; each call's share counts until all of it is settled
        self._got: dict[Subscription, int] = {}
        self._context = context
        self._vhost = vhost
        self._exchanges = vhost.exchanges
        self._intake = vhost.intake
        self._closed = closed
        self._guard = tenure.guard
        self._is_plain = tenure.is_plain
        self._honest_properties = b""  # the last that held no stamp; a publisher tends to repeat them
        self._tap_outlet: TapOutlet | None = None
        self._subscriptions: dict[Subscription, str] = {}  # each with its queue
        self._has_timeouts = False
        self._taps: dict[Tap, Callable[[], object]] = {}
        self._exclusive: list[Queue] = []
        self._exclusive_room = 0  # past this length, the deleted ones are cleared out
        tenure.begin(self.close)

    # The user

    @property
    def identity(self) -> Identity:
        return self.tenure.identity

    @property
    def is_operator(self) -> bool:
        """Nothing in the vhost is closed to it, not even the queues of others' subscriptions."""
        return self._guard.is_operator

    def renew(self, who: Identity) -> None:
        """Go on under a newer login. After a refusal the session must be closed."""
        self.tenure.renew(who)
        self._is_plain = self.tenure.is_plain
        for subscription, queue in self._subscriptions.items():
            if subscription.is_active:
                self._guard.check_queue(Right.READ, queue)
                subscription.outlet = self._outlet(queue)
        for owned in self._exclusive:
            for edge in self._vhost.edges_to(owned):
                self._guard.check_source(edge.binding)

    def adopt(self, queue: str, source: str) -> None:
        """The queue is a subscription's own, so the right to `source` is all that it needs.

        The adapter vouches that no other user's subscription could have this name, unless they are to share it.
        """
        self._guard.adopt(queue, source)

    def check_subscribe(self, exchange: str, pattern: bytes, narrow: bool = False) -> None:
        """For those who would otherwise make a queue in vain."""
        self._guard.readable(exchange, pattern, narrow)
        _check_depth(self._exchanges.get(exchange), pattern)

    def check_rights(self, message: Message) -> None:
        self._guard.check_message(message)

    def check_address(self, exchange: str, key: bytes) -> None:
        self._guard.check_address(exchange, key)

    def may_hear(self, message: Message) -> bool:
        return self._guard.may_hear(TOPIC_EXCHANGE, message)

    # Publishing

    def publish(self, message: Message, keep: bool = False) -> Outcome:
        """To `message.exchange`. `keep` stores it in durable queues even if it is not `persistent`."""
        exchange = self._exchanges.get(message.exchange)
        is_too_large = len(message.body) > self.max_message_size or len(message.key) > MAX_KEY
        if exchange is None or exchange.settings.internal or is_too_large or not self._is_plain:
            exchange = self._let_in(message)
        elif message.properties and message.properties is not self._honest_properties:
            if may_be_forged(message.properties):
                self.tenure.stamp(message)
            else:
                self._honest_properties = message.properties
        outcome = self._intake.publish(exchange, message, keep, False)
        if outcome is not ROUTED and outcome is not Outcome.DUPLICATE:
            self._context.drops.count(outcome.value)
        return outcome

    def publish_whole(self, message: Message) -> Outcome:
        """Stored whatever its mode, in all its queues or none, and unseen until the commit."""
        return self._intake.publish(self._let_in(message), message, True, True)

    def vouch_for(self, message: Message) -> None:
        """Check, stamp and count against the rate a message that the site is to publish later, such as a will."""
        self._let_in(message)

    def after_commit(self, callback: Callable[[], None]) -> None:
        """Call back, in order, once all that was done so far is durable. One call can serve a whole read's worth."""
        self._context.journal.after_commit(callback)

    async def stored(self) -> None:
        await self._context.journal.committed()

    def is_unstored(self, name: str) -> bool:
        """A change to a queue or exchange of this name, or to a binding that leads to it, waits for its commit.

        If none does, a declaration can be confirmed at once, and so also when the disk is full.
        """
        return name in self._vhost.unstored

    # Exchanges and bindings

    def declare_exchange(self, name: str, settings: ExchangeSettings) -> None:
        if not name:
            raise Refused(Reason.DENIED, "operation not permitted on the default exchange")
        self._guard.check_exchange(Right.CONFIGURE, name)
        exchange = self._exchanges.get(name)
        if exchange is None:
            self._check_name("exchange", name)
            self._guard.check_alternate(name, settings)
            self._vhost.set_exchange(name, settings)
        else:
            _check_equivalent(self.describe("exchange", name), settings, exchange.settings, exchange.is_pinned)

    def inspect_exchange(self, name: str) -> ExchangeSettings:
        if name not in BUILT_IN_EXCHANGES:
            self._guard.check_exchange(None, name)
        return self._exchange(name).settings

    def delete_exchange(self, name: str, if_unused: bool = False) -> None:
        """Deleting what does not exist succeeds, here and for queues and bindings."""
        if name in BUILT_IN_EXCHANGES or name.startswith(_RESERVED):
            raise Refused(Reason.DENIED, f"deletion of system {self.describe('exchange', name)} not allowed")
        self._guard.check_exchange(Right.CONFIGURE, name)
        exchange = self._exchanges.get(name)
        if exchange is None:
            return
        if exchange.is_pinned:
            raise Refused(Reason.DENIED, f"{self.describe('exchange', name)} is declared in the route file")
        if if_unused and exchange.bindings:
            raise Refused(Reason.PRECONDITION, f"{self.describe('exchange', name)} in use")
        self._vhost.delete_exchange(exchange)

    def bind(self, binding: Binding) -> None:
        _check_not_default(binding)
        self._guard.check_destination(binding)
        self._guard.check_source(binding)
        source = self._exchange(binding.source)
        _check_depth(source, binding.key)
        if binding.to_exchange:
            self._exchange(binding.destination)
        else:
            self._queue(binding.destination)
        mode = binding.arguments.get("x-match", "all")
        if source.settings.type is ExchangeType.HEADERS and mode not in MATCH_MODES:
            raise Refused(Reason.PRECONDITION, f"invalid x-match {mode!r}; expected one of {', '.join(MATCH_MODES)}")
        self._vhost.bind(binding)

    def unbind(self, binding: Binding) -> None:
        _check_not_default(binding)
        self._guard.check_destination(binding)
        if binding.to_exchange or not self._guard.owns(binding.destination):
            self._guard.check_source(binding)
        if not binding.to_exchange and binding.destination in self._vhost.queues:
            self._queue(binding.destination)
        source = self._exchanges.get(binding.source)
        edge = None if source is None else source.bindings.get(identity(binding))
        if edge is None:
            return
        if edge.is_pinned:
            raise Refused(Reason.DENIED, "the binding is declared in the route file")
        self._vhost.unbind(edge)

    def bindings_to(self, queue: str) -> list[Binding]:
        self._guard.check_queue(None, queue)
        return [edge.binding for edge in self._vhost.edges_to(self._queue(queue))]

    # Queues

    def declare_queue(self, name: str, settings: QueueSettings) -> QueueInfo:
        """An empty name asks for a new one. If that is exclusive too, it is the session's own and needs no right."""
        given, name = name, name or GENERATED + secrets.token_urlsafe(16)
        if not given and settings.exclusive:
            self._guard.adopt(name, None)
        self._guard.check_queue(Right.CONFIGURE, name)
        if name in self._vhost.queues:
            queue = self._queue(name)
            if settings.exclusive != queue.settings.exclusive:
                raise self._locked(name)
            _check_equivalent(self.describe("queue", name), settings, queue.settings, queue.is_pinned)
            return self.inspect_queue(name)
        self._check_name("queue", given)
        self._guard.check_dead_letters(name, settings)
        queue = self._vhost.set_queue(name, settings)
        if settings.exclusive:
            queue.owner = self._guard
            if len(self._exclusive) > self._exclusive_room:
                self._exclusive = [owned for owned in self._exclusive if not owned.is_deleted]
                self._exclusive_room = 2 * len(self._exclusive)
            self._exclusive.append(queue)
        return QueueInfo(queue.name, 0, 0, settings)

    def inspect_queue(self, name: str) -> QueueInfo:
        """This counts as using the queue."""
        self._guard.check_queue(None, name)
        queue = self._queue(name)
        queue.last_used = self._context.clock.now()
        queue.run()
        return QueueInfo(name, queue.backlog.count, len(queue.consumers.members), queue.settings)

    def has_queue(self, name: str) -> bool:
        """Direct reply addresses count too."""
        return name in self._vhost.queues or name in self._vhost.router.reply_taps

    def leads_to_another_site(self, queue: bytes) -> bool:
        """Whether a request from there named it for the reply."""
        return ("", queue) in self._vhost.router.return_addresses

    def purge_queue(self, name: str) -> int:
        self._guard.check_queue(Right.READ, name)
        queue = self._queue(name)
        queue.run()
        return queue.purge()

    def delete_queue(self, name: str, if_unused: bool = False, if_empty: bool = False) -> int:
        self._guard.check_queue(Right.CONFIGURE, name)
        if name not in self._vhost.queues:
            return 0
        queue, what = self._queue(name), self.describe("queue", name)
        if queue.is_pinned:
            raise Refused(Reason.DENIED, f"{what} is declared in the route file")
        queue.run()
        if if_unused and queue.consumers.members:
            raise Refused(Reason.PRECONDITION, f"{what} in use")
        if if_empty and queue.backlog.count:
            raise Refused(Reason.PRECONDITION, f"{what} not empty")
        return 0 if queue.is_deleted else self._vhost.delete_queue(queue)

    # Consuming

    def subscribe(self, queue: str, consumer: Consumer, terms: Terms) -> Subscription:
        """Deliveries start in a later step of the loop, never within this call."""
        self._check_reading(queue)
        subscription = self._queue(queue).subscribe(consumer, terms, self._forget)
        subscription.outlet = self._outlet(queue)
        self._keep(subscription, queue)
        return subscription

    async def get(
        self, queue: str, terms: Terms, limit: int = 1, holder: Consumer | None = None
    ) -> tuple[Subscription, list[Entry], int]:
        """What waits now, a subscription by which to settle it, and how many more wait.

        A `holder` is delivered nothing, but is told of a timeout, which is then the queue's own if it has one.
        """
        self._check_reading(queue)
        if (bucket := self.tenure.delivery) is not None:
            await bucket.ready()
            self.tenure.check_current()
            limit = min(limit, bucket.room())
        found = self._queue(queue)
        subscription = found.open_subscription(holder, terms, self._forget, False)
        subscription.outlet = self._outlet(queue)
        entries = subscription.screen(await found.get(subscription, limit))
        if self.is_closed:
            subscription.close()
            self.tenure.check_current()
        elif subscription.held:
            self._got[subscription] = subscription.weight
            self.got_weight += subscription.weight
            self._keep(subscription, queue)
        return subscription, entries, found.backlog.count

    def tap(self, exchange: str, pattern: bytes, listener: Listener, group: bytes = b"", narrow: bool = False) -> Tap:
        """Hear what a binding with this key would get, with no queue between."""
        _check_not_default(Binding(exchange, ""))
        self.tenure.check_current()
        parts = self._guard.readable(exchange, pattern, narrow)
        _check_depth(self._exchanges.get(exchange), pattern)
        source, tap = self._exchange(exchange), self._new_tap(listener, group, "")
        edges = [self._vhost.add_tap(source, part, tap) for part in parts]

        def remove() -> None:
            for edge in edges:
                self._vhost.remove_tap(source, edge)

        self._taps[tap] = remove
        return tap

    def open_reply(self, listener: Listener) -> Tap:
        """Hear what is published to the queue name in the tap's `name`."""
        router = self._vhost.router
        tap = self._new_tap(listener, b"", f"{DIRECT_REPLY}.{secrets.token_urlsafe(16)}")
        router.reply_taps[tap.name] = tap
        self._guard.reply_queues.add(tap.name)

        def remove() -> None:
            del router.reply_taps[tap.name]
            self._guard.reply_queues.discard(tap.name)
            router.changed()

        self._taps[tap] = remove
        return tap

    def retained(self, pattern: bytes) -> list[Message]:
        """Those that the user may read."""
        found = self._vhost.retained.match(pattern)
        if self._guard.is_restricted:
            found = [message for message in found if self.may_hear(structs.replace(message, more_keys=(), tour=None))]
            for message in found:
                self._guard.note_given(message)
        return found

    def retained_count(self) -> int:
        return len(self._vhost.retained)

    def send_to_queue(self, queue: str, message: Message) -> Outcome:
        """Put a message in one queue, leaving its exchange and key as they are."""
        self._guard.check_queue(Right.WRITE, queue)
        return self._intake.enqueue(self._queue(queue), message, False, False)

    def close(self) -> None:
        """Give back what is unsettled and delete the exclusive queues."""
        if self.is_closed:
            return
        self.is_closed = True
        for tap in list(self._taps):
            tap.close()
        for subscription in list(self._subscriptions):
            subscription.close()
        for queue in self._exclusive:
            if not queue.is_deleted:
                self._vhost.delete_queue(queue)
        if self._tap_outlet is not None:
            self._tap_outlet.close()
        self._is_plain = False
        self.tenure.end()
        self._closed(self)

    def check_ack_timeouts(self, now: int) -> None:
        if not self._has_timeouts:
            return
        for subscription in list(self._subscriptions):
            subscription.check_ack_timeout(now)

    def _keep(self, subscription: Subscription, queue: str) -> None:
        self._subscriptions[subscription] = queue
        self._has_timeouts = self._has_timeouts or subscription.ack_timeout_ms is not None

    def _forget(self, subscription: Subscription) -> None:
        self._subscriptions.pop(subscription, None)
        self.got_weight -= self._got.pop(subscription, 0)

    def _check_reading(self, queue: str) -> None:
        self.tenure.check_current()
        self._guard.check_queue(Right.READ, queue)

    def _outlet(self, queue: str) -> QueueOutlet | None:
        if not self._guard.is_restricted and self.tenure.delivery is None:
            return None
        return QueueOutlet(self._guard, self.tenure.delivery, queue, self._context.drops)

    def _new_tap(self, listener: Listener, group: bytes, name: str) -> Tap:
        tap, tenure = Tap(listener, group, self._close_tap, name), self.tenure
        if self._guard.is_restricted or tenure.delivery is not None:
            if self._tap_outlet is None:
                self._tap_outlet = TapOutlet(self._guard, tenure.account, tenure.delivery, self._context.drops)
            tap.listener = partial(self._tap_outlet.hear, listener, lambda: tap in self._taps, bool(group))
        return tap

    def _close_tap(self, tap: Tap) -> None:
        if tap in self._taps:
            self._taps.pop(tap)()

    def describe(self, kind: str, name: str) -> str:
        return f"{kind} {name!r} in vhost {self.vhost_name!r}"

    def check_publish(self, message: Message) -> Exchange:
        """Raises what `publish` would."""
        self._guard.check_message(message)
        return self._check_fit(message)

    def _let_in(self, message: Message) -> Exchange:
        exchange = self.check_publish(message)
        self.tenure.let_in(message)
        return exchange

    def _check_fit(self, message: Message) -> Exchange:
        size, limit = len(message.body), self.max_message_size
        if size > limit:
            raise Refused(Reason.TOO_LARGE, f"message size {size} is larger than configured max size {limit}")
        if len(message.key) > MAX_KEY:
            raise Refused(Reason.TOO_LARGE, f"the key is longer than {MAX_KEY} bytes")
        exchange = self._exchange(message.exchange)
        if exchange.settings.internal:
            raise Refused(Reason.DENIED, f"cannot publish to internal {self.describe('exchange', exchange.name)}")
        return exchange

    def _check_name(self, kind: str, name: str) -> None:
        if name.startswith(_RESERVED):
            raise Refused(Reason.DENIED, f"{kind} name {name!r} contains reserved prefix 'amq.*'")

    def _exchange(self, name: str) -> Exchange:
        exchange = self._exchanges.get(name)
        if exchange is None:
            raise Refused(Reason.NOT_FOUND, f"no {self.describe('exchange', name)}")
        return exchange

    def _queue(self, name: str) -> Queue:
        queue = self._vhost.queues.get(name)
        if queue is None:
            raise Refused(Reason.NOT_FOUND, f"no {self.describe('queue', name)}")
        if queue.owner is not None and queue.owner is not self._guard:
            raise self._locked(name)
        return queue

    def _locked(self, name: str) -> Refused:
        return Refused(Reason.LOCKED, f"cannot obtain exclusive access to locked {self.describe('queue', name)}")


def _check_not_default(binding: Binding) -> None:
    if not binding.source or (binding.to_exchange and not binding.destination):
        raise Refused(Reason.DENIED, "operation not permitted on the default exchange")


def _check_depth(source: Exchange | None, pattern: bytes) -> None:
    if pattern.count(b".") >= _MOST_LEVELS and source is not None and source.settings.type is ExchangeType.TOPIC:
        raise Refused(Reason.TOO_LARGE, f"the pattern has more than {_MOST_LEVELS} levels")


def _check_equivalent(what: str, received: Struct, current: Struct, is_pinned: bool) -> None:
    if received == current:
        return
    for field in structs.fields(received):
        ours, theirs = getattr(current, field.name), getattr(received, field.name)
        is_left_out = field.name in _NEVER_COMPARED or (
            is_pinned and (theirs == field.default or field.name in _FREE_WHEN_PINNED)
        )
        if ours != theirs and not is_left_out:
            raise Inequivalent(what, field.name, theirs, ours)
