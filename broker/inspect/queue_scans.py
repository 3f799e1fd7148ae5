"""Searches over all of a site's queues, for those that need an operator's attention."""

from collections.abc import Iterator

from broker.broker import Broker
from broker.inspect import views
from broker.inspect.views import QueueView
from broker.model.dead_letter import TOO_LONG
from broker.model.names import BUFFER_SUFFIX, MQTT_QUEUES, SITE_BUFFERS, is_parking
from broker.queues.queue import Queue


def absent_sessions(broker: Broker, larger_than: int) -> Iterator[QueueView]:
    """The queues of MQTT clients that are away, and for which more than so many bytes wait."""
    for vhost in broker.vhosts.values():
        for name, queue in vhost.queues.items():
            if queue.backlog.size > larger_than and name.startswith(MQTT_QUEUES) and not queue.consumers.members:
                yield views.queue_view(vhost, queue, broker.clock.now())


class IdleQueues:
    """Notices the queues that expect a consumer, hold messages, and have nothing taken from them."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # For each queue with a backlog, by vhost and name: its count of deliveries, and since when that has stood.
        self._still: dict[tuple[str, str], tuple[int, int]] = {}

    def look(self) -> None:
        before, self._still, now = self._still, {}, self._broker.clock.now()
        for vhost in self._broker.vhosts.values():
            for name, queue in vhost.queues.items():
                if queue.backlog.count and _expects_a_consumer(queue):
                    delivered, since = before.get((vhost.name, name), (0, 0))
                    self._still[vhost.name, name] = queue.delivered, since if delivered == queue.delivered else now

    def longer_than(self, least_ms: int) -> Iterator[tuple[QueueView, int]]:
        """Each with how long it has been idle. Call it just after `look`."""
        now = self._broker.clock.now()
        for (where, name), (_, since) in self._still.items():
            vhost = self._broker.vhosts[where]
            idle_ms = now - max(since, vhost.queues[name].backlog.oldest_stamp() or now)
            if idle_ms > least_ms:
                yield views.queue_view(vhost, vhost.queues[name], now), idle_ms


def _expects_a_consumer(queue: Queue) -> bool:
    """Not one that its owner lets expire or overflow, nor a buffer or an absent device's session."""
    name, settings = queue.name, queue.settings
    is_the_sites = name.startswith(("amq.", SITE_BUFFERS)) or name.endswith(BUFFER_SUFFIX) or is_parking(name)
    return not is_the_sites and settings.ttl_ms is None and settings.unused_ms is None and not queue.dropped[TOO_LONG]
