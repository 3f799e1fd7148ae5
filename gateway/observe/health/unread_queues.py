"""Finds the queues from which nothing has been taken for long, and the MQTT sessions that look abandoned."""

from collections.abc import Container, Iterator
from typing import Final

from adapters.link.local.queue import BUFFER_PREFIX
from broker.api import Broker, Queue
from broker.model.names import MQTT_QUEUES, is_parking
from gateway.observe.health.problem import WARNING, Problem
from gateway.routes.units import counted, size, span

_UNREAD_MS: Final = 3_600_000
_LARGE_SESSION_BYTES: Final = 64 << 20  # a session has no bound by default, so it could come to fill the disk


class UnreadQueues:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # For each queue with a backlog, by vhost and name: its count of deliveries, and since when that has stood.
        self._still: dict[tuple[str, str], tuple[int, int]] = {}
        self._large_sessions: list[Queue] = []

    def look(self) -> None:
        before, self._still, now = self._still, {}, self._broker.clock.now()
        self._large_sessions = []
        for vhost in self._broker.vhosts.values():
            for name, queue in vhost.queues.items():
                if queue.backlog.size > _LARGE_SESSION_BYTES and name.startswith(MQTT_QUEUES):
                    self._large_sessions += [] if queue.consumers.members else [queue]
                elif queue.backlog.count and _expects_a_consumer(queue):
                    delivered, since = before.get((vhost.name, name), (0, 0))
                    self._still[vhost.name, name] = queue.delivered, since if delivered == queue.delivered else now

    def problems(self, explained: Container[tuple[str, str]]) -> Iterator[Problem]:
        """Just after `look`. `explained` are the queues that another problem is about."""
        if sessions := self._large_sessions:
            largest = max(sessions, key=lambda queue: queue.backlog.size)
            more = f", and {counted(len(sessions) - 1, 'other')} hold much too" if sessions[1:] else ""
            text = f"{largest.place} holds {size(largest.backlog.size)} for an MQTT client that is away{more}"
            advice = "if it will not return, delete that queue; `limits.buffer` bounds every session"
            yield Problem(WARNING, "queue", "session-backlog", "", text, advice, sum(q.backlog.count for q in sessions))
        now = self._broker.clock.now()
        for (vhost, name), (_, since) in self._still.items():
            queue = self._broker.vhosts[vhost].queues[name]
            idle_ms = now - max(since, queue.backlog.oldest_stamp() or now)
            if idle_ms > _UNREAD_MS and (vhost, name) not in explained:
                count, idle = queue.backlog.count, span(idle_ms / 1000)
                text = f"queue {name} holds {counted(count, 'message')}, and nothing has been taken from it for {idle}"
                advice = "see why its consumers take none" if queue.consumers.members else "start its consumer"
                yield Problem(WARNING, "queue", "queue-unread", name, text, advice, count, vhost)


def _expects_a_consumer(queue: Queue) -> bool:
    """Not one that its owner lets expire or overflow, nor a buffer or an absent device's session."""
    name, settings = queue.name, queue.settings
    is_the_sites = name.startswith(("amq.", BUFFER_PREFIX)) or name.endswith(".buffer") or is_parking(name)
    return not is_the_sites and settings.ttl_ms is None and settings.unused_ms is None and not queue.dropped["maxlen"]
