"""What JetStream's clients share on one site: the consumers, and who listens on which deliver subject."""

from collections import Counter, defaultdict
from functools import partial
from typing import Final

from adapters.nats.jetstream.delivering import Form
from adapters.nats.jetstream.pushing import Push
from adapters.nats.jetstream.replies import Outbox
from adapters.nats.subjects import to_pattern
from adapters.nats.subscriptions import Subscription
from broker.api import Broker, ConsumerGroup

KIND: Final = "jetstream"

_Address = tuple[str, bytes, bytes]  # a vhost, a pattern and a queue group


class Service:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.consumers = broker.consumer_groups(KIND)
        self.calls: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by vhost
        self._forms: dict[ConsumerGroup, Form] = {}
        self._listeners: dict[_Address, dict[Subscription, Outbox]] = {}
        self._pushers: dict[_Address, dict[ConsumerGroup, None]] = {}
        self._addresses: dict[ConsumerGroup, _Address] = {}
        for consumer in self.consumers:
            self.connect(consumer)

    def form_of(self, consumer: ConsumerGroup) -> Form:
        if consumer not in self._forms:
            self._forms[consumer] = Form(consumer)
            consumer.on_delete.append(partial(self._forget, consumer))
        return self._forms[consumer]

    def connect(self, consumer: ConsumerGroup) -> None:
        """Once it is made, and after each change."""
        if consumer.is_closed:
            return
        form = self.form_of(consumer)
        form.refresh()
        config = form.config
        pattern = to_pattern(config.deliver_subject.encode()) or b""
        address = consumer.definition.vhost, pattern, config.deliver_group.encode()
        if pattern and self._addresses.get(consumer) != address:
            self._stop_pushing(consumer)
            self._addresses[consumer] = address
            self._pushers.setdefault(address, {})[consumer] = None
            for subscription, outbox in list(self._listeners.get(address, {}).items()):
                self._attach(consumer, subscription, outbox)

    def subscribed(self, subscription: Subscription, outbox: Outbox) -> None:
        address = outbox.session.vhost_name, subscription.pattern, subscription.group
        self._listeners.setdefault(address, {})[subscription] = outbox
        for consumer in self._pushers.get(address, ()):
            self._attach(consumer, subscription, outbox)

    def unsubscribed(self, subscription: Subscription, outbox: Outbox) -> None:
        address = outbox.session.vhost_name, subscription.pattern, subscription.group
        del self._listeners[address][subscription]
        if not self._listeners[address]:
            del self._listeners[address]
        for dependant in outbox.dependants.pop(subscription, ()):
            dependant.lost(subscription)

    def _attach(self, consumer: ConsumerGroup, subscription: Subscription, outbox: Outbox) -> None:
        """Subscribing to the deliver subject is not enough: the subscriber's own user must be a reader."""
        if not outbox.may_read(consumer.stream.name):
            return
        shared = consumer.members[0] if consumer.members and not subscription.group else None
        push = shared if isinstance(shared, Push) else Push(self.form_of(consumer), self.broker.clock.now())
        push.add(subscription, outbox)

    def _stop_pushing(self, consumer: ConsumerGroup) -> None:
        if (address := self._addresses.pop(consumer, None)) is not None:
            del self._pushers[address][consumer]
            if not self._pushers[address]:
                del self._pushers[address]

    def _forget(self, consumer: ConsumerGroup) -> None:
        self._stop_pushing(consumer)
        del self._forms[consumer]
