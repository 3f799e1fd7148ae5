"""One connection's subscriptions: live for QoS 0, a binding to the session's queue for more, and retained messages."""

import logging
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.mqtt import codes
from adapters.mqtt.codec import Subscribe, TopicFilter, encode_suback, encode_unsuback
from adapters.mqtt.codes import V5, ProtocolError
from adapters.mqtt.server.delivery import Deliveries
from adapters.mqtt.server.filters import UNMATCHED, SessionFilter, merge
from adapters.mqtt.server.replays import Replays
from adapters.mqtt.server.sessions import ClientSession, binding_of
from adapters.mqtt.server.writer import PublishWriter
from broker.api import LiveSubscription, Session
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE

log = logging.getLogger("crossdock.clients")

_ALWAYS: Final = 0
_IF_NEW: Final = 1


class Subscriptions:
    """Serves one connection's SUBSCRIBE and UNSUBSCRIBE, and sends it live and retained messages."""

    def __init__(self, core: Session, session: ClientSession, writer: PublishWriter) -> None:
        self.deliveries = Deliveries(core, session, writer)
        self._connection = writer.connection
        self._registry = writer.registry
        self._core = core
        self._session = session
        self._filters = session.filters
        self._writer = writer
        self._live_subscriptions: dict[bytes, LiveSubscription] = {}
        self._replays = Replays(core, session, writer, self.deliveries)

    def resume(self) -> None:
        """Take up what the session had, as far as its user still may."""
        session = self._session
        if session.queue:
            self._core.adopt(session.queue, TOPIC_EXCHANGE)
            self._core.regrant(session.queue)
            self.deliveries.open_own()
        for each in list(self._filters.by_text.values()):
            try:
                self._check_right(each)
            except Refused as refusal:
                log.warning("MQTT session %r lost a subscription: %s", session.name, refusal.text)
                if each.is_shared:
                    self._registry.queues.leave_share(each)
                self._replays.cancel(each.text)
                self._filters.remove(each.text)
                session.save()
            else:
                self._listen(each)

    def subscribe(self, packet: Subscribe) -> bool:
        """False if the packet must be offered again."""
        if self._replays.must_load(packet):
            return False
        limits = self._writer.limits
        results: list[int] = []
        replays: list[SessionFilter] = []
        problem = ""
        for topic_filter in packet.topic_filters:
            is_new = topic_filter.text not in self._filters.by_text
            try:
                new = self._add(topic_filter, packet.identifier)
            except Refused as refusal:
                results.append(codes.NOT_AUTHORIZED)
                problem = refusal.text
            except ProtocolError as error:
                if error.code == codes.PROTOCOL_ERROR or (error.code == codes.INVALID_FILTER and limits.level != V5):
                    raise
                results.append(error.code)
                problem = error.text
            else:
                results.append(topic_filter.qos)
                if not new.is_shared and (
                    topic_filter.retain_handling == _ALWAYS or (topic_filter.retain_handling == _IF_NEW and is_new)
                ):
                    replays.append(new)
        self._answer(encode_suback(limits.level, packet.packet_id, results, limits.problem(problem, len(results))))
        for new in replays:
            if new.is_system:
                self._replay_sys_topics(new)
            else:
                self._replays.begin(new)
        self._replays.send()
        return True

    def unsubscribe(self, packet_id: int, texts: list[bytes]) -> None:
        results = [self._remove(text) for text in texts]
        self._answer(encode_unsuback(self._writer.limits.level, packet_id, results))

    def writable(self) -> None:
        self.deliveries.wake()
        self._replays.send()

    def close(self) -> None:
        self._registry.sys_topics.unwatch(self._hear_sys_topic)
        self.deliveries.close()
        self._replays.close()

    def _answer(self, packet: bytes) -> None:
        pending = self._writer.pending
        (pending.add if self._session.is_persistent else pending.follow)(packet)

    def _add(self, topic_filter: TopicFilter, identifier: int) -> SessionFilter:
        session, is_bridge = self._session, self._writer.limits.is_bridge
        new = SessionFilter(
            topic_filter.text,
            topic_filter.qos,
            topic_filter.no_local or is_bridge,
            topic_filter.keeps_retain or is_bridge,
            identifier,
        )
        if new.is_shared and topic_filter.no_local:
            raise ProtocolError(codes.PROTOCOL_ERROR, "a shared subscription cannot have No Local")
        if new.is_shared and new.is_system:
            raise ProtocolError(codes.NOT_AUTHORIZED, "a subscription to $SYS cannot be shared")
        self._check_right(new)
        self._filters.check_room(new.text)
        if not session.queue and (new.needs_binding() or (new.is_shared and topic_filter.qos == 2)):
            self._registry.queues.open(session, self._core)
            session.save()
            self.deliveries.open_own()
        old = self._filters.by_text.get(new.text)
        if new.needs_binding():
            self._core.bind_granted(binding_of(new, session.queue))
        self._listen(new)
        if old is not None and old.needs_binding() and not new.needs_binding():
            self._core.unbind_granted(binding_of(old, session.queue))
        if old is None and new.is_shared:
            self._registry.queues.join_share(new)
        self._filters.add(new)
        session.save()
        return new

    def _check_right(self, wanted: SessionFilter) -> None:
        """As in Mosquitto, a wider filter gets what is granted. Members of a group share a queue, and so cannot."""
        self._core.check_subscribe(TOPIC_EXCHANGE, wanted.pattern, narrow=not wanted.is_shared)

    def _listen(self, new: SessionFilter) -> None:
        if new.is_shared:
            self.deliveries.open_share(new, self._registry.queues.open_share(new, self._core))
        elif new.is_system:
            self._registry.sys_topics.watch(self._hear_sys_topic)
        elif new.grant.qos:
            self._close_live_subscription(new.text)
        elif new.text not in self._live_subscriptions:
            self._live_subscriptions[new.text] = self._core.subscribe_live(
                TOPIC_EXCHANGE, new.pattern, partial(self._hear, new.text), narrow=True
            )

    def _remove(self, text: bytes) -> int:
        old = self._filters.by_text.get(text)
        if old is None:
            return codes.NO_SUBSCRIPTION_EXISTED
        if old.is_shared:
            self.deliveries.close_share(text)
            self._registry.queues.leave_share(old)
        elif old.needs_binding():
            self._core.unbind_granted(binding_of(old, self._session.queue))
        self._close_live_subscription(text)
        self._replays.cancel(text)
        self._filters.remove(text)
        self._session.save()
        return codes.SUCCESS

    def _close_live_subscription(self, text: bytes) -> None:
        if text in self._live_subscriptions:
            self._live_subscriptions.pop(text).close()

    def _hear(self, text: bytes, message: Message) -> bool:
        """Where filters overlap, the queue delivers if any is above QoS 0, and otherwise one live subscription."""
        grant = self._filters.choose(message)
        if grant is UNMATCHED:  # routed by a further key
            own = self._filters.by_text.get(text)
            grant = None if own is None else own.grant
        if grant is not None and not grant.qos and grant.leader == text:
            self._replays.note_heard(message)
            self._writer.send_at_most_once(message, grant)
        return True

    def _hear_sys_topic(self, message: Message) -> None:
        found = [each for each in self._filters.match(message.key) if each.is_system]
        if found and self._core.may_hear(message):
            self._writer.send_at_most_once(message, merge(found))

    def _replay_sys_topics(self, new: SessionFilter) -> None:
        grant = replace(new.grant, keeps_retain=True)
        for message in self._registry.sys_topics.current():
            if new in self._filters.match(message.key) and self._core.may_hear(message):
                self._writer.send_at_most_once(message, grant)
