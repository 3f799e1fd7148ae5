"""The one door into the core. Adapters and the local ends of links use a session and nothing else.

Every call takes effect at once and raises `Refused` where it may not. None is durable until `after_commit` calls back
or `stored` returns, so only then may a client be told that it succeeded.
"""

import secrets
from collections.abc import Callable
from typing import Final

from msgspec import Struct, structs

from broker.access import Identity
from broker.context import Context
from broker.definitions import BUILT_IN_EXCHANGES, Binding, ExchangeSettings, ExchangeType, QueueSettings
from broker.entry import Entry
from broker.errors import Inequivalent, Reason, Refused
from broker.exchange import MATCH_MODES, Exchange, Listener, Tap
from broker.intake import ROUTED, Outcome
from broker.message import MAX_KEY, Message
from broker.queue import Queue
from broker.replies import DIRECT_REPLY
from broker.subscription import Consumer, Subscription, Terms
from broker.vhost import Vhost, identity

_RESERVED: Final = "amq."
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
    def __init__(self, context: Context, vhost: Vhost, who: Identity, closed: Callable[["Session"], None]) -> None:
        self.identity = who
        self.vhost_name = vhost.name
        self.max_message_size = context.limits.message_size
        self.is_closed = False
        self._context = context
        self._vhost = vhost
        self._exchanges = vhost.exchanges
        self._intake = vhost.intake
        self._closed = closed
        self._subscriptions: dict[Subscription, None] = {}
        self._has_timeouts = False
        self._taps: dict[Tap, Callable[[], object]] = {}
        self._exclusive: list[Queue] = []
        self._exclusive_room = 0  # past this length, the deleted ones are cleared out

    # Publishing

    def publish(self, message: Message, keep: bool = False) -> Outcome:
        """To `message.exchange`. `keep` stores it in durable queues even if it is not `persistent`."""
        exchange = self._exchanges.get(message.exchange)
        is_too_large = len(message.body) > self.max_message_size or len(message.key) > MAX_KEY
        if exchange is None or exchange.settings.internal or is_too_large:
            exchange = self.check_publish(message)
        outcome = self._intake.publish(exchange, message, keep, False)
        if outcome is not ROUTED and outcome is not Outcome.DUPLICATE:
            self._context.drops.count(outcome.value)
        return outcome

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
        exchange = self._exchanges.get(name)
        if exchange is None:
            self._check_name("exchange", name)
            self._vhost.set_exchange(name, settings)
        else:
            _check_equivalent(self.describe("exchange", name), settings, exchange.settings, exchange.is_pinned)

    def inspect_exchange(self, name: str) -> ExchangeSettings:
        return self._exchange(name).settings

    def delete_exchange(self, name: str, if_unused: bool = False) -> None:
        """Deleting what does not exist succeeds, here and for queues and bindings."""
        if name in BUILT_IN_EXCHANGES or name.startswith(_RESERVED):
            raise Refused(Reason.DENIED, f"deletion of system {self.describe('exchange', name)} not allowed")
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
        source = self._exchange(binding.source)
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
        return [edge.binding for edge in self._vhost.edges_to(self._queue(queue))]

    # Queues

    def declare_queue(self, name: str, settings: QueueSettings) -> QueueInfo:
        """An empty name asks for a new one."""
        if name in self._vhost.queues:
            queue = self._queue(name)
            if settings.exclusive != queue.settings.exclusive:
                raise self._locked(name)
            _check_equivalent(self.describe("queue", name), settings, queue.settings, queue.is_pinned)
            return self.inspect_queue(name)
        self._check_name("queue", name)
        queue = self._vhost.set_queue(name or f"amq.gen-{secrets.token_urlsafe(16)}", settings)
        if settings.exclusive:
            queue.owner = self
            if len(self._exclusive) > self._exclusive_room:
                self._exclusive = [owned for owned in self._exclusive if not owned.is_deleted]
                self._exclusive_room = 2 * len(self._exclusive)
            self._exclusive.append(queue)
        return QueueInfo(queue.name, 0, 0, settings)

    def inspect_queue(self, name: str) -> QueueInfo:
        """This counts as using the queue."""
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
        queue = self._queue(name)
        queue.run()
        return queue.purge()

    def delete_queue(self, name: str, if_unused: bool = False, if_empty: bool = False) -> int:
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
        subscription = self._queue(queue).subscribe(consumer, terms, self._forget)
        self._keep(subscription)
        return subscription

    async def get(
        self, queue: str, terms: Terms, limit: int = 1, holder: Consumer | None = None
    ) -> tuple[Subscription, list[Entry], int]:
        """What waits now, a subscription by which to settle it, and how many more wait.

        A `holder` is delivered nothing, but is told of a timeout, which is then the queue's own if it has one.
        """
        found = self._queue(queue)
        subscription = found.open_subscription(holder, terms, self._forget, False)
        entries = await found.get(subscription, limit)
        if self.is_closed:
            subscription.close()
        elif subscription.held:
            self._keep(subscription)
        return subscription, entries, found.backlog.count

    def tap(self, exchange: str, pattern: bytes, listener: Listener, group: bytes = b"") -> Tap:
        """Hear what a binding with this key would get, with no queue between."""
        _check_not_default(Binding(exchange, ""))
        source, tap = self._exchange(exchange), Tap(listener, group, self._close_tap)
        edge = self._vhost.add_tap(source, pattern, tap)
        self._taps[tap] = lambda: self._vhost.remove_tap(source, edge)
        return tap

    def open_reply(self, listener: Listener) -> Tap:
        """Hear what is published to the queue name in the tap's `name`."""
        router = self._vhost.router
        tap = Tap(listener, b"", self._close_tap, f"{DIRECT_REPLY}.{secrets.token_urlsafe(16)}")
        router.reply_taps[tap.name] = tap

        def remove() -> None:
            del router.reply_taps[tap.name]
            router.changed()

        self._taps[tap] = remove
        return tap

    def retained(self, pattern: bytes) -> list[Message]:
        return self._vhost.retained.match(pattern)

    def retained_count(self) -> int:
        return len(self._vhost.retained)

    def send_to_queue(self, queue: str, message: Message) -> Outcome:
        """Put a message in one queue, leaving its exchange and key as they are."""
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
        self._closed(self)

    def check_ack_timeouts(self, now: int) -> None:
        if not self._has_timeouts:
            return
        for subscription in list(self._subscriptions):
            subscription.check_ack_timeout(now)

    def _keep(self, subscription: Subscription) -> None:
        self._subscriptions[subscription] = None
        self._has_timeouts = self._has_timeouts or subscription.ack_timeout_ms is not None

    def _forget(self, subscription: Subscription) -> None:
        self._subscriptions.pop(subscription, None)

    def _close_tap(self, tap: Tap) -> None:
        if tap in self._taps:
            self._taps.pop(tap)()

    def describe(self, kind: str, name: str) -> str:
        return f"{kind} {name!r} in vhost {self.vhost_name!r}"

    def check_publish(self, message: Message) -> Exchange:
        """Raises what `publish` would."""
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
        if queue.owner is not None and queue.owner is not self:
            raise self._locked(name)
        return queue

    def _locked(self, name: str) -> Refused:
        return Refused(Reason.LOCKED, f"cannot obtain exclusive access to locked {self.describe('queue', name)}")


def _check_not_default(binding: Binding) -> None:
    if not binding.source or (binding.to_exchange and not binding.destination):
        raise Refused(Reason.DENIED, "operation not permitted on the default exchange")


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
