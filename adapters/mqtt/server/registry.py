"""The MQTT sessions of one vhost: takeover, expiry, wills, and the `$SYS` topics that count them."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final
from urllib.parse import unquote

from msgspec.structs import replace

from adapters.mqtt.codes import NEVER_EXPIRES, QUOTA_EXCEEDED, TAKEN_OVER, ProtocolError
from adapters.mqtt.server.sessions import ClientSession, Lifetime, SessionConnection, SessionQueues
from adapters.transport.handshake import product_version
from broker.api import Broker, PublishResult
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE

_EVERY_SECONDS: Final = 10
_FRESH_MS: Final = 250


class SessionRegistry:
    """One vhost's MQTT sessions, by name."""

    def __init__(self, broker: Broker, vhost: str, started: int) -> None:
        self.broker = broker
        self.site = broker.connect_site(vhost)
        self.queues = SessionQueues(broker, self.site)
        self.sessions: dict[str, ClientSession] = {}
        self.received = 0  # PUBLISH packets
        self.sent = 0
        self.sys_topics = SysTopics(self, started)
        self._stored = 0  # sessions that can outlive a connection
        self._loop = asyncio.get_running_loop()
        self._due: list[Callable[[], None]] = []

    def restore(self, session: ClientSession) -> None:
        self.sessions[session.name] = session
        self._stored += session.is_persistent
        self.queues.restore(session)
        # A client that was connected to the last could not have come back sooner, so its time starts now.
        self._mark_away(session)
        self._set_timer(session)

    def admit(
        self, name: str, clean_start: bool, lifetime: Lifetime, connection: SessionConnection
    ) -> tuple[ClientSession, bool]:
        """The client's session, and whether it is an earlier one."""
        session, most = self.sessions.get(name), self.broker.limits.mqtt_sessions
        if lifetime.expiry and self._stored >= most and (session is None or not session.is_persistent):
            raise ProtocolError(QUOTA_EXCEEDED, f"the site has reached its limit of {most} stored MQTT sessions")
        if session is not None:
            if session.connection is not None:
                session.connection.end(TAKEN_OVER, "another connection has taken over the session")
            self._pass_time(session)
            if clean_start or self.queues.is_lost(session):
                self._end(session)
        is_present = name in self.sessions
        if not is_present:
            self.sessions[name] = ClientSession(self.broker, self.site.vhost_name, name, lifetime.expiry > 0)
            self._stored += lifetime.expiry > 0
        session = self.sessions[name]
        self._cancel_timer(session)
        session.connection = connection
        session.set_lifetime(lifetime)
        return session, is_present

    def leave(self, session: ClientSession, is_shutdown: bool) -> None:
        """A shutdown leaves the session as a crash would, for the next start to deal with."""
        session.connection = None
        if not is_shutdown:
            self._mark_away(session)
            self._pass_time(session)

    def end_sessions(self, is_ended: Callable[[str], bool]) -> None:
        """Those of these users, whose clients have been disconnected."""
        for session in list(self.sessions.values()):
            if session.connection is None and is_ended(unquote(session.name.partition("/")[0])):
                self._end(session)

    def soon(self, work: Callable[[], None]) -> None:
        """One callback of the loop serves all the clients that a message reaches."""
        if not self._due:
            self._loop.call_soon(self._run_due)
        self._due.append(work)

    def close(self) -> None:
        for session in self.sessions.values():
            self._cancel_timer(session)

    def _run_due(self) -> None:
        due, self._due = self._due, []
        for work in due:
            work()

    def _mark_away(self, session: ClientSession) -> None:
        lifetime = session.lifetime
        if not lifetime.away_since and (lifetime.will is not None or lifetime.expiry != NEVER_EXPIRES):
            session.set_lifetime(replace(lifetime, away_since=self.broker.clock.now()))

    def _pass_time(self, session: ClientSession) -> None:
        lifetime = session.lifetime
        away_ms = self.broker.clock.now() - lifetime.away_since
        if lifetime.expiry != NEVER_EXPIRES and away_ms >= lifetime.expiry * 1000:
            self._end(session)
            return
        if lifetime.will is not None and away_ms >= lifetime.will.delay * 1000:
            self._publish_will(session)
        self._set_timer(session)

    def _set_timer(self, session: ClientSession) -> None:
        self._cancel_timer(session)
        lifetime = session.lifetime
        seconds = lifetime.expiry if lifetime.will is None else min(lifetime.will.delay, lifetime.expiry)
        if seconds != NEVER_EXPIRES:
            moment = lifetime.away_since + seconds * 1000
            session.timer = self.broker.clock.call_at(moment, partial(self._pass_time, session))

    def _cancel_timer(self, session: ClientSession) -> None:
        if session.timer is not None:
            session.timer.cancel()
            session.timer = None

    def _end(self, session: ClientSession) -> None:
        if session.has_ended:
            return
        self._cancel_timer(session)
        del self.sessions[session.name]
        self._stored -= session.is_persistent
        self.queues.discard(session)
        self._publish_will(session)
        session.erase()

    def _publish_will(self, session: ClientSession) -> None:
        will = session.lifetime.will
        if will is None:
            return
        session.set_lifetime(replace(session.lifetime, will=None))
        place = f"MQTT session {session.name!r}"
        try:
            if self.site.publish(self.site.retainable(will.message)) is PublishResult.REFUSED:
                self.broker.drops.count("its will met a full queue", place)
        except Refused:  # the size limit was lowered since
            self.broker.drops.count("its will is too large", place)


class SysTopics:
    """The `$SYS` topics of one vhost, which tell nothing of another.

    They never enter the core, so no other protocol and no other site sees them.
    """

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
