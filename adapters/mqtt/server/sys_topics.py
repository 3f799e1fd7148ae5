"""The `$SYS` topics. They never enter the core, so no other protocol and no other site sees them."""

import asyncio
from collections.abc import Callable
from typing import Final

from adapters.mqtt.server.registry import SessionRegistry
from adapters.transport.handshake import product_version
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE

_EVERY_SECONDS: Final = 10
_FRESH_MS: Final = 250


class SysTopics:
    """The `$SYS` topics of one vhost, which tell nothing of another."""

    def __init__(self, registry: SessionRegistry, started: int) -> None:
        self._registry = registry
        self._started = started
        self._watchers: set[Callable[[Message], None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._told: list[Message] = []
        self._latest: list[Message] = []
        self._measured_at = 0

    def current(self) -> list[Message]:
        now = self._registry.broker.clock.now()
        if now - self._measured_at >= _FRESH_MS:
            self._latest, self._measured_at = self._measure(now), now
        return self._latest

    def watch(self, watcher: Callable[[Message], None]) -> None:
        """It is told the values that have changed."""
        self._watchers.add(watcher)
        if self._timer is None:
            self._told = self.current()
            self._timer = asyncio.get_running_loop().call_later(_EVERY_SECONDS, self._tell)

    def unwatch(self, watcher: Callable[[Message], None]) -> None:
        self._watchers.discard(watcher)
        if self._timer is not None and not self._watchers:
            self._timer.cancel()
            self._timer = None

    def _tell(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_EVERY_SECONDS, self._tell)
        before, self._told = self._told, self.current()
        for message in self._told:
            if message not in before:
                for watcher in self._watchers:
                    watcher(message)

    def _measure(self, now: int) -> list[Message]:
        registry, sessions = self._registry, self._registry.sessions.values()
        connected = sum([session.connection is not None for session in sessions])
        values = {
            b"version": f"crossdock version {product_version()}",
            b"uptime": f"{(now - self._started) // 1000} seconds",
            b"clients.connected": connected,
            b"clients.disconnected": len(sessions) - connected,
            b"clients.total": len(sessions),
            b"subscriptions.count": sum([len(session.filters.by_text) for session in sessions]),
            b"retained messages.count": registry.site.retained_count(),
            b"publish.messages.received": registry.received,
            b"publish.messages.sent": registry.sent,
        }
        return [
            Message(TOPIC_EXCHANGE, b"$SYS.broker." + name, str(value).encode(), retain=True)
            for name, value in values.items()
        ]
