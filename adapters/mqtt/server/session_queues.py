"""The core queues in which messages wait for sessions and for shared subscriptions."""

import secrets
from collections import Counter
from typing import Final

from msgspec import msgpack

from adapters.mqtt.server.filters import SessionFilter
from adapters.mqtt.server.sessions import ClientSession
from broker.api import Broker, LinkSession, Session
from broker.model.names import MQTT_SHARES
from broker.model.settings import TOPIC_EXCHANGE, Binding, QueueSettings

SHARE_RECORD: Final = "mqtt share"


def share_queue(shared: SessionFilter) -> str:
    return MQTT_SHARES + shared.text.decode().partition("/")[2]


def binding_of(subscribed: SessionFilter, queue: str) -> Binding:
    return Binding(TOPIC_EXCHANGE, queue, subscribed.pattern)


class SessionQueues:
    """Makes, limits and deletes the queues of one vhost's sessions and shared subscriptions."""

    def __init__(self, broker: Broker, site: LinkSession) -> None:
        self._broker = broker
        self._site = site
        self._members: Counter[str] = Counter()  # the sessions, connected or not, that have each shared subscription

    def open(self, session: ClientSession, core: Session) -> None:
        if session.is_persistent:
            self._site.set_buffer(session.durable_queue_name(), QueueSettings(), [])
            session.queue = session.durable_queue_name()
            core.adopt(session.queue, TOPIC_EXCHANGE)
        else:
            name = f"mqtt.{session.name}.{secrets.token_hex(4)}"
            core.adopt(name, TOPIC_EXCHANGE)
            settings = QueueSettings(durable=False, exclusive=True, max_bytes=self._broker.limits.buffer)
            session.queue = core.declare_queue(name, settings).name

    def is_lost(self, session: ClientSession) -> bool:
        """Someone has deleted the session's queue."""
        return bool(session.queue) and not self._site.has_queue(session.queue)

    def restore(self, session: ClientSession) -> None:
        self._members.update(share_queue(each) for each in session.filters.by_text.values() if each.is_shared)

    def restore_share(self, queue: str) -> None:
        """After all sessions."""
        if not self._members[queue]:
            self._delete_share(queue)

    def discard(self, session: ClientSession) -> None:
        if session.is_persistent and session.queue:
            self._site.delete_queue(session.queue)
        for each in session.filters.by_text.values():
            if each.is_shared:
                self.leave_share(each)

    def open_share(self, shared: SessionFilter, core: Session) -> str:
        queue = share_queue(shared)
        if not self._site.has_queue(queue):
            self._site.set_buffer(queue, QueueSettings(), [])
            self._broker.remember(SHARE_RECORD, self._key(queue), lambda: b"")
        core.adopt(queue, TOPIC_EXCHANGE)
        core.bind(binding_of(shared, queue))
        return queue

    def join_share(self, shared: SessionFilter) -> None:
        self._members[share_queue(shared)] += 1

    def leave_share(self, shared: SessionFilter) -> None:
        queue = share_queue(shared)
        self._members[queue] -= 1
        if not self._members[queue]:
            del self._members[queue]
            self._delete_share(queue)

    def _delete_share(self, queue: str) -> None:
        self._site.delete_queue(queue)
        self._broker.remember(SHARE_RECORD, self._key(queue), lambda: None)

    def _key(self, queue: str) -> bytes:
        return msgpack.encode((self._site.vhost_name, queue))
