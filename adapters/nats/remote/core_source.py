"""A source on core NATS. The server keeps nothing and waits for nobody, so the link's spool stores all at once."""

from collections import deque
from functools import partial
from typing import Final

from adapters.link.contract import Delivery, LinkError, SourceInfo, SourceListener, SourceReport, fresh_serials
from adapters.link.specs import SourceSpec
from adapters.nats.codec import Publish
from adapters.nats.convert import to_message
from adapters.nats.remote.connection import INBOX_PREFIX
from adapters.nats.remote.end import (
    RESERVED_SUBJECTS,
    SERVER_RECORD,
    NatsEnd,
    ReconnectState,
    is_delete_marker,
    without_commands,
)
from adapters.nats.subjects import Matcher, subjects_for, to_key
from broker.model.drops import Drops
from broker.model.memory_cost import memory_cost
from broker.model.message import Message

# Else a link from `>` would copy what other links exchange with JetStream, and cause more of it.
_MACHINERY: Final = (INBOX_PREFIX, *RESERVED_SUBJECTS)


class UnstoredMessages:
    """What one link has received and could not store yet, as when the disk is full. It outlives a connection."""

    def __init__(self, drops: Drops, link: str, most_cost: int) -> None:
        self.messages: deque[Message] = deque()
        self.dropped = 0
        self.notice = ""  # set once a connection has been lost
        self._cost = 0
        self._most_cost = most_cost
        self._drops = drops
        self._place = f"link {link!r}"

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self._cost += memory_cost(message)
        while self._cost > self._most_cost and len(self.messages) > 1:
            self.take()
            self.count_dropped("overflow", 1)

    def take(self) -> Message:
        message = self.messages.popleft()
        self._cost -= memory_cost(message)
        return message

    def put_back(self, messages: list[Message]) -> None:
        self.messages.extendleft(reversed(messages))
        self._cost += sum(map(memory_cost, messages))

    def count_dropped(self, cause: str, number: int) -> None:
        if number:
            self.dropped += number
            self._drops.count(cause, self._place, number)


class CoreSource(NatsEnd):
    """A link's subscriptions to plain subjects."""

    _listener: SourceListener

    def __init__(self, state: ReconnectState, spec: SourceSpec, backlog: UnstoredMessages) -> None:
        super().__init__(state, spec)
        self._backlog = backlog
        self._subjects, is_exact = subjects_for(spec.keys)
        self._wanted = None if is_exact else Matcher(spec.keys)
        self._overlaps = Matcher.of_subjects(self._subjects) if len(self._subjects) > 1 else None
        self._serials = fresh_serials()
        self._unsettled: dict[int, Message] = {}
        self._window = 0

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self.connect()
        for position, subject in enumerate(self._subjects):
            self.connection.subscribe(subject, partial(self._take, position))
        await self.connection.flush()
        self.opened(listener)
        return SourceInfo(self.place)

    def set_credit(self, window: int) -> None:
        self._window = window
        self.read_ended()

    def settle(self, serials: list[int]) -> None:
        for serial in serials:
            self._unsettled.pop(serial, None)
        self.read_ended()

    def report(self) -> SourceReport:
        backlog = self._backlog
        count = len(backlog.messages) + len(self._unsettled)
        return SourceReport(count, 0, backlog.dropped, "", self.connection.is_silent, backlog.notice)

    def close(self) -> None:
        super().close()
        self._backlog.put_back([*self._unsettled.values()])
        self._unsettled.clear()

    def read_ended(self) -> None:
        backlog = self._backlog
        room = min(self._window - len(self._unsettled), len(backlog.messages))
        if room > 0 and self.is_open:
            deliveries = [Delivery(next(self._serials), backlog.take()) for _ in range(room)]
            self._unsettled.update({delivery.serial: delivery.message for delivery in deliveries})
            self._listener.arrived(deliveries)

    def lost(self, error: LinkError) -> None:
        """A server that drops a slow consumer often just hangs up, so every lost connection is shown."""
        if self.is_open:
            self.read_ended()
            self._backlog.notice = (
                f"messages may have been lost, since core NATS keeps none for a client that is away or slow ({error});"
                " read from a JetStream `stream` to lose none"
            )
        super().lost(error)

    def _take(self, position: int, publish: Publish) -> None:
        if publish.subject.startswith(_MACHINERY) and self._subjects[position][0] in b"*>":
            return
        # The server sends a copy for each subscription that matches.
        if self._overlaps is not None and 0 <= self._overlaps.first(to_key(publish.subject)) < position:
            return
        if is_delete_marker(publish):
            self.state.local_site.drops.count(SERVER_RECORD)
            return
        if publish.reply.startswith(INBOX_PREFIX):
            publish.reply = b""
        publish.headers = without_commands(publish.headers)
        message = to_message(publish)
        if self._wanted is None or self._wanted.matches(message.key):
            self.state.echoes.recognise(message)
            self._backlog.add(message)
