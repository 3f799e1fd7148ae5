"""The retained messages that one connection's new subscriptions are owed."""

from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.mqtt.codec import Subscribe
from adapters.mqtt.server.delivery import Deliveries
from adapters.mqtt.server.filters import Grant, SessionFilter, address_of, addressed
from adapters.mqtt.server.sessions import ClientSession
from adapters.mqtt.server.writer import PublishWriter
from broker.api import RetainedCopy, RetainedSearch, Session
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import TopicSyntax, to_key_pattern

_PART_BYTES: Final = 512 << 10  # what a search gives at a time, unless one value is larger
_MOST_PENDING_BYTES: Final = 256 << 10
_FILTERS_LOADED_AHEAD: Final = 64
_NEVER: Final = 2  # the retain handling that asks for none


class Replays:
    """Above QoS 0 the core copies them into the session's queue. At QoS 0 they are read as fast as the client reads."""

    __slots__ = ("_core", "_deliveries", "_has_loaded", "_is_waiting", "_searches", "_session", "_writer")

    def __init__(self, core: Session, session: ClientSession, writer: PublishWriter, deliveries: Deliveries) -> None:
        self._core = core
        self._session = session
        self._writer = writer
        self._deliveries = deliveries
        self._searches: dict[bytes, tuple[RetainedSearch, Grant]] = {}  # by filter, in the order of their turns
        self._is_waiting = False  # for the store
        self._has_loaded = False

    def must_load(self, packet: Subscribe) -> bool:
        """If true, the packet must be offered again. A few values then follow the SUBACK before anything else can."""
        has_loaded, self._has_loaded = self._has_loaded, False
        if has_loaded or not self._core.retained_count():
            return False
        filters = packet.topic_filters[:_FILTERS_LOADED_AHEAD]
        patterns = [to_key_pattern(each.text, TopicSyntax.TOPIC) for each in filters if each.retain_handling != _NEVER]
        if self._core.has_retained_at_hand(patterns):
            return False
        self._has_loaded = True
        self._writer.connection.hold(self._core.load_retained(patterns))
        return True

    def begin(self, new: SessionFilter) -> None:
        """`send` must follow."""
        self.cancel(new.text)
        grant = replace(new.grant, keeps_retain=True)
        if grant.qos:
            hidden = (b"$",) if new.hides_dollar else ()
            copy = RetainedCopy(new.text, (new.pattern,), True, hidden, address_of(grant))
            self._core.copy_retained(self._session.queue, copy, new.shows)
        elif self._core.retained_count():
            self._searches[new.text] = self._core.search_retained([new.pattern], new.shows), grant

    def cancel(self, text: bytes) -> None:
        if text in self._searches:
            self._searches.pop(text)[0].close()
        if self._session.queue:
            self._core.cancel_retained_copy(self._session.queue, text)

    def note_heard(self, message: Message) -> None:
        if self._searches and message.exchange != TOPIC_EXCHANGE:
            next(iter(self._searches.values()))[0].note_heard(message.key)

    def send(self) -> None:
        """Only while the client reads, so that none is lost however many there are."""
        writer = self._writer
        while self._searches and not writer.connection.is_congested:
            if writer.pending.size > _MOST_PENDING_BYTES:
                if self._begin_waiting():
                    self._deliveries.flush()
                    self._core.after_commit(self._go_on)
                return
            writer.connection.flush_burst()
            if writer.connection.is_congested or writer.connection.output_room.must_wait_for(_PART_BYTES, self.send):
                return
            text, (search, grant) = next(iter(self._searches.items()))
            for message in search.take():
                self._send_one(message, grant)
            if not search.is_done:
                if self._begin_waiting():
                    search.load_then(self._go_on)
                return
            self._searches.pop(text, None)

    def close(self) -> None:
        self._writer.connection.output_room.waiting.pop(self.send, None)
        searches, self._searches = self._searches, {}
        for search, _ in searches.values():
            search.abandon(partial(self._writer.drop, "it left before its retained messages were sent"))

    def _begin_waiting(self) -> bool:
        was_waiting, self._is_waiting = self._is_waiting, True
        return not was_waiting

    def _go_on(self) -> None:
        self._is_waiting = False
        self.send()

    def _send_one(self, message: Message, grant: Grant) -> None:
        """It takes the way that later messages on its topic will take, or they could overtake it."""
        session = self._session
        if session.queue and any(each.grant.qos for each in session.filters.match(message.key)):
            if not self._writer.registry.queues.is_lost(session):
                self._core.send_to_queue(session.queue, addressed(message, grant, message.ttl_ms))
        elif packet := self._writer.encode(message, grant, 0, 0, message.ttl_ms):
            self._writer.pending.follow(packet)
