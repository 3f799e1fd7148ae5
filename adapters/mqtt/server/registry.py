"""The MQTT sessions of one vhost: takeover, expiry, wills, and the `$SYS` topics that count them."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.mqtt.codes import NEVER_EXPIRES, QUOTA_EXCEEDED, TAKEN_OVER, ProtocolError
from adapters.mqtt.server.sessions import (
    ClientSession,
    Lifetime,
    Recalled,
    SessionConnection,
    SessionQueues,
    Sessions,
    key_of,
    user_of,
)
from adapters.transport.handshake import product_version
from broker.api import Alarms, Broker, PublishResult
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE

_EVERY_SECONDS: Final = 10
_FRESH_MS: Final = 250
_ENDED_PER_STEP: Final = 200


class SessionRegistry:
    """One vhost's MQTT sessions, by name."""

    def __init__(self, broker: Broker, vhost: str, started: int) -> None:
        self.broker = broker
        self.site = broker.connect_site(vhost)
        self.queues = SessionQueues(broker, self.site)
        self.sessions = Sessions(broker, vhost)
        self.received = 0  # PUBLISH packets
        self.sent = 0
        self.sys_topics = SysTopics(self, started)
        self._stored = 0  # sessions that can outlive a connection
        self._alarms: Alarms[bytes] = Alarms(broker.clock, self._ring, lambda: broker.workload.is_heavy)  # by key
        self._ending: list[tuple[set[bytes], Callable[[str], bool]]] = []  # keys to look at, and whose sessions end
        self._loop = asyncio.get_running_loop()
        self._due: list[Callable[[], None]] = []

    def restore(self, recalled: Recalled) -> None:
        key, record, in_flight = recalled.key, recalled.record, recalled.in_flight
        self.sessions.restore(key, recalled.value, record)
        self._stored += record.is_persistent
        self.queues.restore(record)
        lifetime = record.lifetime
        if (in_flight is not None or _lacks_its_start(lifetime)) and (session := self.sessions.wake(key)) is not None:
            if in_flight is not None:
                session.received, session.sent_qos_2 = in_flight.received, in_flight.sent_qos_2
            # A client that was connected to the last could not have come back sooner, so its time starts now.
            self._mark_away(session)
            lifetime = session.lifetime
            self.sessions.rest(session)
        self._set_alarm(key, lifetime)

    def admit(
        self, name: str, clean_start: bool, lifetime: Lifetime, connection: SessionConnection
    ) -> tuple[ClientSession, bool]:
        """The client's session, and whether it is an earlier one."""
        key, most = key_of(self.site.vhost_name, name), self.broker.limits.mqtt_sessions
        for keys, is_ended in self._ending:  # a new user of the same name must not inherit it
            if key in keys:
                keys.remove(key)
                self._end_if(key, is_ended)
        session = self.sessions.wake(key)
        if lifetime.expiry and self._stored >= most and (session is None or not session.is_persistent):
            raise ProtocolError(QUOTA_EXCEEDED, f"the site has reached its limit of {most} stored MQTT sessions")
        if session is not None:
            if session.connection is not None:
                session.connection.end(TAKEN_OVER, "another connection has taken over the session")
            self._pass_time(session)
            if clean_start or self.queues.is_lost(session):
                self._end(session)
        session = self.sessions.wake(key)
        is_present = session is not None
        if session is None:
            session = ClientSession(self.broker, self.site.vhost_name, name, lifetime.expiry > 0)
            self.sessions.awake[session.key] = session
            self._stored += lifetime.expiry > 0
        self._alarms.cancel(key)
        session.connection = connection
        session.set_lifetime(lifetime)
        return session, is_present

    def leave(self, session: ClientSession, is_shutdown: bool) -> None:
        """A shutdown leaves the session as a crash would, for the next start to deal with."""
        session.connection = None
        if not is_shutdown:
            self._mark_away(session)
            self._pass_time(session)
            # Not at once: its connection may have more to note, or it is being taken over.
            self.soon(partial(self._rest, session))

    def end_sessions(self, is_ended: Callable[[str], bool]) -> None:
        """Those of these users, whose clients have been disconnected."""
        self._ending.append((self.sessions.all_keys(), is_ended))
        self.broker.workload.begin(self._end_in_steps(*self._ending[-1]))

    def soon(self, work: Callable[[], None]) -> None:
        """One callback of the loop serves all the clients that a message reaches."""
        if not self._due:
            self._loop.call_soon(self._run_due)
        self._due.append(work)

    def close(self) -> None:
        self._alarms.close()

    def _run_due(self) -> None:
        due, self._due = self._due, []
        for work in due:
            work()

    def _end_in_steps(self, keys: set[bytes], is_ended: Callable[[str], bool]) -> Iterator[None]:
        while keys:
            self._end_if(keys.pop(), is_ended)
            if keys and not len(keys) % _ENDED_PER_STEP:
                yield None
        self._ending = [each for each in self._ending if each[0]]

    def _end_if(self, key: bytes, is_ended: Callable[[str], bool]) -> None:
        session = self.sessions.wake(key) if is_ended(user_of(key)) else None
        if session is not None and session.connection is None:
            self._end(session)

    def _rest(self, session: ClientSession) -> None:
        if session.connection is None and self.sessions.awake.get(session.key) is session:
            self.sessions.rest(session)

    def _ring(self, key: bytes) -> None:
        if (session := self.sessions.wake(key)) is not None:
            self._pass_time(session)
            self._rest(session)

    def _mark_away(self, session: ClientSession) -> None:
        if _lacks_its_start(session.lifetime):
            session.set_lifetime(replace(session.lifetime, away_since=self.broker.clock.now()))

    def _pass_time(self, session: ClientSession) -> None:
        lifetime = session.lifetime
        away_ms = self.broker.clock.now() - lifetime.away_since
        if lifetime.expiry != NEVER_EXPIRES and away_ms >= lifetime.expiry * 1000:
            self._end(session)
            return
        if lifetime.will is not None and away_ms >= lifetime.will.delay * 1000:
            self._publish_will(session)
        self._set_alarm(session.key, session.lifetime)

    def _set_alarm(self, key: bytes, lifetime: Lifetime) -> None:
        seconds = lifetime.expiry if lifetime.will is None else min(lifetime.will.delay, lifetime.expiry)
        if seconds != NEVER_EXPIRES:
            self._alarms.set(key, lifetime.away_since + seconds * 1000)

    def _end(self, session: ClientSession) -> None:
        if session.has_ended:
            return
        self._alarms.cancel(session.key)
        del self.sessions.awake[session.key]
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


def _lacks_its_start(lifetime: Lifetime) -> bool:
    """Something depends on how long its client has been away, and nothing says since when."""
    return not lifetime.away_since and (lifetime.will is not None or lifetime.expiry != NEVER_EXPIRES)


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
        registry, sessions = self._registry, self._registry.sessions
        connected = sum([session.connection is not None for session in sessions.awake.values()])
        values = {
            b"version": f"crossdock version {product_version()}",
            b"uptime": f"{(now - self._started) // 1000} seconds",
            b"clients.connected": connected,
            b"clients.disconnected": len(sessions) - connected,
            b"clients.total": len(sessions),
            b"subscriptions.count": sessions.filter_count(),
            b"retained messages.count": registry.site.retained_count(),
            b"publish.messages.received": registry.received,
            b"publish.messages.sent": registry.sent,
        }
        return [
            Message(TOPIC_EXCHANGE, b"$SYS.broker." + name, str(value).encode(), retain=True)
            for name, value in values.items()
        ]
