"""What JetStream's clients share on one site, and what each caller may reach of it."""

from collections import Counter, defaultdict
from functools import partial
from typing import Final

from msgspec import Struct

from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.delivery import DeliveryEncoder, Push, ReplyWriter
from adapters.nats.jetstream.wire_format import ApiError, Code
from adapters.nats.subjects import to_pattern
from adapters.nats.subscriptions import Subscription
from broker.api import Broker, ConsumerGroup, Session, Stream
from broker.model.identity import Right

KIND: Final = "jetstream"

_Address = tuple[str, bytes, bytes]  # a vhost, a pattern and a queue group


class JetStreamService:
    """The site's JetStream consumers, and who listens on which deliver subject."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.consumers = broker.consumer_groups(KIND)
        self.calls: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by vhost
        self._encoders: dict[ConsumerGroup, DeliveryEncoder] = {}
        self._listeners: dict[_Address, dict[Subscription, ReplyWriter]] = {}
        self._pushers: dict[_Address, dict[ConsumerGroup, None]] = {}
        self._addresses: dict[ConsumerGroup, _Address] = {}
        for consumer in self.consumers:
            self.connect(consumer)

    def encoder_of(self, consumer: ConsumerGroup) -> DeliveryEncoder:
        if consumer not in self._encoders:
            self._encoders[consumer] = DeliveryEncoder(consumer)
            consumer.on_delete.append(partial(self._forget, consumer))
        return self._encoders[consumer]

    def connect(self, consumer: ConsumerGroup) -> None:
        """Once it is made, and after each change."""
        if consumer.is_closed:
            return
        encoder = self.encoder_of(consumer)
        encoder.refresh()
        config = encoder.config
        pattern = to_pattern(config.deliver_subject.encode()) or b""
        address = consumer.definition.vhost, pattern, config.deliver_group.encode()
        if pattern and self._addresses.get(consumer) != address:
            self._stop_pushing(consumer)
            self._addresses[consumer] = address
            self._pushers.setdefault(address, {})[consumer] = None
            for subscription, replies in list(self._listeners.get(address, {}).items()):
                self._attach(consumer, subscription, replies)

    def subscribed(self, subscription: Subscription, replies: ReplyWriter) -> None:
        address = replies.session.vhost_name, subscription.pattern, subscription.group
        self._listeners.setdefault(address, {})[subscription] = replies
        for consumer in self._pushers.get(address, ()):
            self._attach(consumer, subscription, replies)

    def unsubscribed(self, subscription: Subscription, replies: ReplyWriter) -> None:
        address = replies.session.vhost_name, subscription.pattern, subscription.group
        del self._listeners[address][subscription]
        if not self._listeners[address]:
            del self._listeners[address]
        for receiver in replies.receivers.pop(subscription, ()):
            receiver.lost(subscription)

    def _attach(self, consumer: ConsumerGroup, subscription: Subscription, replies: ReplyWriter) -> None:
        """Subscribing to the deliver subject is not enough: the subscriber's own user must be a reader."""
        if not replies.may_read(consumer.stream.name):
            return
        shared = consumer.members[0] if consumer.members and not subscription.group else None
        push = shared if isinstance(shared, Push) else Push(self.encoder_of(consumer), self.broker.clock.now())
        push.add(subscription, replies)

    def _stop_pushing(self, consumer: ConsumerGroup) -> None:
        if (address := self._addresses.pop(consumer, None)) is not None:
            del self._pushers[address][consumer]
            if not self._pushers[address]:
                del self._pushers[address]

    def _forget(self, consumer: ConsumerGroup) -> None:
        self._stop_pushing(consumer)
        del self._encoders[consumer]


class Caller(Struct, frozen=True):
    """Who makes a call to the API, and what it may reach."""

    service: JetStreamService
    session: Session

    def stream_name(self, shown: str) -> str:
        return shown if "%" not in shown or self.session.streams.has(shown) else wire_format.unescaped_name(shown)

    def find(self, shown: str) -> Stream:
        """With any right to it."""
        return self.session.streams.find(self.stream_name(shown))

    def open(self, shown: str) -> Stream:
        """With the right to read it."""
        return self.session.streams.open(self.stream_name(shown))

    def consumer(self, stream: Stream, name: str) -> ConsumerGroup:
        consumer = self.service.consumers.of(stream).get(name)
        if consumer is None:
            raise ApiError(Code.CONSUMER_NOT_FOUND, "consumer not found")
        return consumer

    def check_may_change(self, consumer: ConsumerGroup) -> None:
        """Readers of a stream do not get to delete or redirect each other's consumers."""
        is_own = consumer.definition.creator == self.session.identity.user
        self.session.check_queue(Right.READ if is_own else Right.CONFIGURE, consumer.stream.name)
