"""The session through which an adapter or the local end of a link uses the core.

Every call takes effect at once and raises `Refused` where it may not. None is durable until `after_commit` calls back
or `stored` returns, so only then may a client be told that it succeeded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from broker.model.errors import Reason, Refused
from broker.model.identity import Identity, Right
from broker.model.message import MAX_KEY, Message
from broker.model.sender_headers import may_be_forged
from broker.model.settings import TOPIC_EXCHANGE, Binding
from broker.queues.subscription import ConsumeOptions, Consumer, Subscription
from broker.routing.exchange import Exchange, Listener, LiveSubscription, Place
from broker.routing.publish import ROUTED, PublishResult
from broker.routing.retained_copies import RetainedCopy
from broker.routing.retained_search import KeyCheck, RetainedSearch, is_at_hand, load_first_part
from broker.routing.vhost import Vhost
from broker.runtime.backpressure import Holder
from broker.runtime.context import Context
from broker.runtime.workload import PER_STEP
from broker.session.declare import TopologySession
from broker.session.delivery import LiveSubscriptions, QueueFilter
from broker.session.login import Login
from broker.session.streams import Streams
from broker.store.dedup_reader import READING_IDS, first_obstacle
from broker.store.pages import Entry


class Session(TopologySession):
    """One client's use of one vhost: it declares, publishes and consumes with its user's rights."""

    def __init__(self, context: Context, vhost: Vhost, login: Login, closed: Callable[["Session"], None]) -> None:
        super().__init__(context, vhost, login._authorizer)
        self.login = login
        self.max_message_size = context.limits.message_size
        self.is_closed = False
        self.got_cost = 0  # of what `get` handed out; each call's share counts until all of it is settled
        self.subscriptions: dict[Subscription, str] = {}  # each with its queue
        self._got: dict[Subscription, int] = {}
        self._pipeline = vhost.pipeline
        self._closed = closed
        self._is_plain = login.is_plain
        self._honest_properties = b""  # the last that held no stamp; a publisher tends to repeat them
        self._has_timeouts = False
        self._live_subscriptions = LiveSubscriptions(vhost, login, context.drops)
        self._streams: Streams | None = None
        login.begin(self.close)

    @property
    def streams(self) -> Streams:
        if self._streams is None:
            self._streams = Streams(self._context, self._vhost, self.login, self._let_in)
        return self._streams

    # The user

    @property
    def identity(self) -> Identity:
        return self.login.identity

    @property
    def is_operator(self) -> bool:
        """Nothing in the vhost is closed to it, not even the queues of others' subscriptions."""
        return self._authorizer.is_operator

    def renew(self, who: Identity) -> None:
        """Go on under a newer login. After a refusal the session must be closed."""
        self.login.renew(who)
        self._is_plain = self.login.is_plain
        for subscription, queue in self.subscriptions.items():
            if subscription.is_active:
                self._authorizer.check_queue(Right.READ, queue)
                subscription.delivery_filter = self._delivery_filter(queue)
        read = (name for each, name in self.subscriptions.items() if each.is_active and self._authorizer.owns(name))
        self._live_subscriptions.renew()
        for owned in (*self._exclusive, *(self._vhost.queues[name] for name in read)):
            for edge in self._vhost.edges_to(owned):
                self._authorizer.check_source(edge.binding)
        if self._streams is not None:
            self._streams.check_readers()

    def adopt(self, queue: str, source: str) -> None:
        """The queue is a subscription's own, so the right to `source` is all that it needs.

        The adapter vouches that no other user's subscription could have this name, unless they are to share it.
        """
        self._authorizer.adopt(queue, source)

    def check_subscribe(self, exchange: str, pattern: bytes, narrow: bool = False) -> None:
        """For those who would otherwise make a queue in vain."""
        self._authorizer.readable(exchange, pattern, narrow)
        if exchange in self._exchanges:
            self._exchanges[exchange].settings.check_depth(pattern)

    def check_rights(self, message: Message) -> None:
        self._authorizer.check_message(message)

    def check_queue(self, right: Right, name: str) -> None:
        self._authorizer.check_queue(right, name)

    def check_reply_address(self, message: Message) -> None:
        self._authorizer.check_reply_address(message)

    def check_address(self, exchange: str, key: bytes) -> None:
        self._authorizer.check_address(exchange, key)

    def obstacle(self, message: Message, is_link: bool = False) -> str:
        """Why the message must wait, or "": for the store's room, or with READING_IDS for dedup. Nothing changes."""
        if not self._context.backpressure.disk_shares.cause:
            return "" if is_link else self.dedup_obstacle(message)
        retained: list[Holder] = [self._vhost.retained] if self._vhost.retained.would_grow(message) else []
        obstacle = self._context.backpressure.disk_shares.obstacle(retained, is_link)
        obstacle = obstacle or self._obstacle(self._pipeline.places_of(message), message, is_link)
        return obstacle if obstacle or is_link else self.dedup_obstacle(message)

    def dedup_obstacle(self, message: Message, stream: str = "") -> str:
        """READING_IDS or "". It is for this stream, or else for its exchange."""
        is_reading = self._context.backpressure.is_reading_ids
        must_wait = is_reading and self._pipeline.is_undecided(message, self._vhost.streams.get(stream))
        return READING_IDS if must_wait else ""

    async def ids_read(self) -> None:
        """Until an obstacle of READING_IDS is worth asking about again."""
        await self._context.dedup.reader.caught_up()

    def why_refused(self, full: str) -> str:
        """The cause of the last REFUSED: `full`, unless it was for dedup."""
        return READING_IDS if self._pipeline.was_undecided else full

    def first_obstacle(self, messages: list[Message]) -> str:
        """For a transaction. That cannot stop half way, so dedup is asked whenever it may have to read."""
        windows = self._context.dedup
        if windows.on_disk:
            windows.reader.expect(len(messages))
        obstacle = first_obstacle(map(self.obstacle, messages)) if self._context.backpressure.has_obstacles else ""
        if not obstacle and windows.on_disk and not self._context.backpressure.is_reading_ids:
            undecided = [self._pipeline.is_undecided(message) for message in messages]  # all, so all are read
            return READING_IDS if any(undecided) else ""
        return obstacle

    def obstacle_at(self, name: str, is_link: bool = False) -> str:
        """Likewise for any message to this queue or stream."""
        place = self._vhost.queues.get(name) or self._vhost.streams.get(name)
        if place is None or not self._context.backpressure.disk_shares.cause:
            return ""
        return self._obstacle([place], Message("", name.encode(), b""), is_link)

    def _obstacle(self, places: list[Place], message: Message, is_link: bool) -> str:
        return self._context.backpressure.disk_shares.obstacle(
            places, is_link, self._vhost.dead_letters.onward(places, message)
        )

    def may_hear(self, message: Message) -> bool:
        return self._authorizer.may_hear(TOPIC_EXCHANGE, message)

    # Publishing

    def publish(self, message: Message, keep: bool = False) -> PublishResult:
        """To `message.exchange`. `keep` stores it in durable queues even if it is not `persistent`."""
        exchange = self._exchanges.get(message.exchange)
        is_too_large = len(message.body) > self.max_message_size or len(message.key) > MAX_KEY
        if exchange is None or exchange.settings.internal or is_too_large or not self._is_plain:
            exchange = self._let_in(message)
        elif message.properties and message.properties is not self._honest_properties:
            if may_be_forged(message.properties):
                self.login.stamp(message)
            else:
                self._honest_properties = message.properties
        outcome = self._pipeline.publish(exchange, message, keep, False)
        if outcome is not ROUTED and outcome is not PublishResult.DUPLICATE:
            self._context.drops.count(outcome.value)
        return outcome

    def publish_whole(self, message: Message) -> PublishResult:
        """Stored whatever its mode, in all its queues or none, and unseen until the commit."""
        return self._pipeline.publish(self._let_in(message), message, True, True)

    def retainable(self, message: Message) -> Message:
        """For one whose publisher cannot be told of a refusal: without room to be retained, it is only delivered."""
        if not message.retain or self._vhost.retained.has_room(message):
            return message
        self._vhost.retained.pass_over(message)
        return structs.replace(message, retain=False)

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
        return self._vhost.is_unstored(name)

    # Consuming

    def subscribe(self, queue: str, consumer: Consumer, options: ConsumeOptions) -> Subscription:
        """Deliveries start in a later step of the loop, never within this call."""
        self._check_reading(queue)
        subscription = self._queue(queue).subscribe(consumer, options, self._forget)
        subscription.delivery_filter = self._delivery_filter(queue)
        subscription.resumed = self._context.resumed
        subscription.user = self._authorizer.user
        self._keep(subscription, queue)
        return subscription

    async def get(
        self, queue: str, options: ConsumeOptions, limit: int = 1, holder: Consumer | None = None
    ) -> tuple[Subscription, list[Entry], int]:
        """What waits now, a subscription by which to settle it, and how many more wait.

        A `holder` is delivered nothing, but is told of a timeout, which is then the queue's own if it has one.
        """
        self._check_reading(queue)
        if (bucket := self.login.delivery) is not None:
            await bucket.ready()
            self.login.check_current()
            limit = min(limit, bucket.room())
        found = self._queue(queue)
        subscription = found.open_subscription(holder, options, self._forget, False)
        subscription.delivery_filter = self._delivery_filter(queue)
        subscription.user = self._authorizer.user
        entries = subscription.screen(await found.get(subscription, limit))
        if self.is_closed:
            subscription.close()
            self.login.check_current()
        elif subscription.held:
            self._got[subscription] = subscription.cost
            self.got_cost += subscription.cost
            self._keep(subscription, queue)
        return subscription, entries, found.backlog.count

    def subscribe_live(
        self, exchange: str, pattern: bytes, listener: Listener, group: bytes = b"", narrow: bool = False
    ) -> LiveSubscription:
        """Hear what a binding with this key would get, with no queue between."""
        Binding(exchange, "").check_not_default()
        self.login.check_current()
        self.check_subscribe(exchange, pattern, narrow)
        return self._live_subscriptions.open(self._exchange(exchange), pattern, listener, group, narrow)

    def open_reply(self, listener: Listener) -> LiveSubscription:
        """Hear what is published to the queue name in the live subscription's `name`."""
        return self._live_subscriptions.open_reply(listener)

    def search_retained(
        self, patterns: Sequence[bytes], shows: KeyCheck | None = None, is_subscriber: bool = True
    ) -> RetainedSearch:
        """For those that the user may read. Open it in the step that subscribes to the live messages."""
        search = RetainedSearch(
            self._vhost.retained, self._readable(patterns), self._key_check(shows), is_subscriber=is_subscriber
        )
        if self._authorizer.is_restricted:
            search.on_taken = self._authorizer.note_given
        return search

    def has_retained_at_hand(self, patterns: Sequence[bytes]) -> bool:
        """Whether the first part of these values could be given in this step. If not, `load_retained` sees to it."""
        return is_at_hand(self._vhost.retained, self._readable(patterns))

    async def load_retained(self, patterns: Sequence[bytes]) -> None:
        """Before subscribing, so that a subscription to few values gets them all as they are at its start."""
        await load_first_part(self._vhost.retained, self._readable(patterns))

    def copy_retained(self, queue: str, copy: RetainedCopy, shows: KeyCheck | None = None) -> None:
        """Put those that the user may read in a queue. What is not at hand follows, also if the session ends."""
        if copy.patterns and self._vhost.retained.has_any():
            self._authorizer.check_queue(Right.WRITE, queue)
            copy = structs.replace(copy, patterns=self._readable(copy.patterns))
            self._vhost.retained_copies.begin(self._queue(queue), copy, self._key_check(shows))

    def cancel_retained_copy(self, queue: str, name: bytes) -> None:
        self._authorizer.check_queue(Right.WRITE, queue)
        if (found := self._vhost.queues.get(queue)) is not None:
            self._vhost.retained_copies.cancel(found, name)

    def _readable(self, patterns: Sequence[bytes]) -> tuple[bytes, ...]:
        parts: list[bytes] = []
        for pattern in patterns:
            with suppress(Refused):
                parts += self._authorizer.readable(TOPIC_EXCHANGE, pattern, True)
        return tuple(parts)

    def _key_check(self, shows: KeyCheck | None) -> KeyCheck | None:
        if not self._authorizer.is_restricted:
            return shows
        return lambda key: (shows is None or shows(key)) and self.may_hear_key(key)

    def may_hear_key(self, key: bytes) -> bool:
        return self.may_hear(Message(TOPIC_EXCHANGE, key, b""))

    def retained_count(self) -> int:
        return len(self._vhost.retained)

    def send_to_queue(self, queue: str, message: Message) -> PublishResult:
        """Put a message in one queue, leaving its exchange and key as they are."""
        self._authorizer.check_queue(Right.WRITE, queue)
        return self._pipeline.enqueue(self._place(queue), message, False, False)

    def close(self) -> None:
        """Give back what is unsettled and delete the exclusive queues."""
        if self.is_closed:
            return
        self.is_closed = True
        self._live_subscriptions.close()
        for subscription in list(self.subscriptions):
            subscription.close()
        if self._streams is not None:
            self._streams.close()
        if self._exclusive:
            self._context.workload.begin(self._delete_exclusive())
        self._is_plain = False
        self.login.end()
        self._closed(self)

    def _delete_exclusive(self) -> Iterator[None]:
        for count, queue in enumerate(self._exclusive, 1):
            if not queue.is_deleted and queue.owner is self._authorizer:  # else the site has taken it over
                self._vhost.delete_queue(queue)
            if not count % PER_STEP:
                yield None

    def check_ack_timeouts(self, now: int) -> None:
        if not self._has_timeouts:
            return
        for subscription in list(self.subscriptions):
            subscription.check_ack_timeout(now)

    def _keep(self, subscription: Subscription, queue: str) -> None:
        self.subscriptions[subscription] = queue
        self._has_timeouts = self._has_timeouts or subscription.ack_timeout_ms is not None

    def _forget(self, subscription: Subscription) -> None:
        self.subscriptions.pop(subscription, None)
        self.got_cost -= self._got.pop(subscription, 0)

    def _check_reading(self, queue: str) -> None:
        self.login.check_current()
        self._authorizer.check_queue(Right.READ, queue)

    def _delivery_filter(self, queue: str) -> QueueFilter | None:
        if not self._authorizer.is_restricted and self.login.delivery is None:
            return None
        return QueueFilter(self._authorizer, self.login.delivery, queue, self._context.drops)

    def check_publish(self, message: Message) -> Exchange:
        """Raises what `publish` would."""
        self._authorizer.check_message(message)
        return self._check_fit(message)

    def _let_in(self, message: Message) -> Exchange:
        exchange = self.check_publish(message)
        self.login.let_in(message)
        return exchange

    def _check_size(self, message: Message) -> None:
        size, limit = len(message.body), self.max_message_size
        if size > limit:
            raise Refused(Reason.TOO_LARGE, f"message size {size} is larger than configured max size {limit}")
        if len(message.key) > MAX_KEY:
            raise Refused(Reason.TOO_LARGE, f"the key is longer than {MAX_KEY} bytes")

    def _check_fit(self, message: Message) -> Exchange:
        self._check_size(message)
        return self._open_exchange(message.exchange)

    def _open_exchange(self, name: str) -> Exchange:
        """One that may be published to."""
        exchange = self._exchange(name)
        if exchange.settings.internal:
            raise Refused(Reason.DENIED, f"cannot publish to internal {self.describe('exchange', exchange.name)}")
        return exchange
