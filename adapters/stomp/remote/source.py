"""A source on a STOMP broker."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Final

from msgspec import Struct
from xxhash import xxh32_hexdigest

from adapters.link.contract import Delivery, LinkError, SourceInfo, SourceListener, SourceReport, fresh_serials
from adapters.link.control import Control
from adapters.link.specs import SourceSpec
from adapters.stomp.codec import Frame
from adapters.stomp.destinations import DestinationType
from adapters.stomp.remote.artemis import ROUTING_TYPES, SETTLE_IT, queue_behind
from adapters.stomp.remote.connection import StompClient, error_text
from adapters.stomp.remote.descriptor import StompEndOptions
from adapters.stomp.remote.dialects import Dialect
from adapters.stomp.remote.end import ReconnectState, StompEnd
from adapters.stomp.remote.rabbitmq import StreamPosition
from adapters.stomp.remote.unreadable import BodyScreen, exclusion, notice, renew
from broker.model.memory_cost import memory_cost
from broker.model.message import Message

# A prefetch counts messages, and not every broker has one. Past this we stop reading.
_WAITING_BYTES: Final = 8 << 20
_MOST_ROOM: Final = 20_000
_MANY_RETURNS: Final = 3  # from then on a small prefetch outlasts a restart, although it can cost the order
_DECLARING: Final = "declaring"
_SUBSCRIBED: Final = "subscribed"
_FIRST_FEW: Final = 4
_ARTEMIS_UNIT: Final = 512  # its prefetch counts bytes, and so many stand for one message


@dataclass
class _Subscriptions:
    """A source's subscriptions, and how much they let the broker send ahead.

    STOMP cannot change a subscription's prefetch, so more is asked for by a further subscription to the same queue.
    """

    _connection: StompClient
    _dialect: Dialect
    destination: str
    _name: str
    _headers: dict[str, str]
    ids: list[str] = field(default_factory=list)
    prefetch: int = 0  # for readable messages
    _window: int = 0
    _acknowledged: int = 0
    _spares: int = 0

    def start(self, window: int, room: int, first: int) -> None:
        """`room` comes on top of the window. The prefetch starts at `first` and doubles, so that a cut catches few."""
        self._window, self.prefetch = window, min(window, first)
        self._add(self.prefetch + room, {"receipt": _SUBSCRIBED})

    def cost(self, frame: Frame) -> int:
        """How much of the prefetch a message takes."""
        if not self._dialect.is_artemis:
            return 1
        size = len(frame.body) + sum([len(name) + len(value) + 4 for name, value in frame.headers.items()])
        return size // _ARTEMIS_UNIT + 1

    def acknowledged(self, count: int) -> None:
        self._acknowledged += count
        if self._acknowledged >= self.prefetch and self.prefetch < self._window:
            more = min(self.prefetch, self._window - self.prefetch)
            self.prefetch += more
            self._add(more, {})

    def make_way(self, size: int) -> None:
        """A large message takes all of a prefetch in bytes. If it is poison, only one behind it can show that."""
        if size * _FIRST_FEW > self.prefetch * _ARTEMIS_UNIT and self._spares + 1 < min(self._window, _FIRST_FEW):
            self._spares += 1
            self._add(1, {})

    def end(self) -> None:
        """ActiveMQ then does not count what is unacknowledged as delivered."""
        if self._dialect.is_activemq:
            for id in self.ids:
                self._connection.unsubscribe(id)
        self.ids = []

    def _add(self, prefetch: int, more: dict[str, str]) -> None:
        if self._dialect.is_artemis:
            limit = {"consumer-window-size": str(min(prefetch, 65_535) * _ARTEMIS_UNIT)}
        else:  # each broker ignores the other's
            limit = {"prefetch-count": str(min(prefetch, 65_535)), "activemq.prefetchSize": str(min(prefetch, 32_766))}
        self.ids.append(f"{self._name}.{len(self.ids)}" if self.ids else self._name)
        self._connection.subscribe(self.destination, self.ids[-1], self._headers | limit | more)
        self._connection.flush()


def _durable_headers(name: str) -> dict[str, str]:
    """For a topic, so that an outage loses nothing. Each broker ignores the others'."""
    for_rabbitmq = {"durable": "true", "auto-delete": "false", "x-queue-name": name}
    return for_rabbitmq | {"activemq.subscriptionName": name, "durable-subscription-name": name}


class _Held(Struct, gc=False):
    ack_id: str
    subscription: str
    broker_id: str
    message: Message


class StompSource(StompEnd):
    """Reads a queue or a topic, and acknowledges each message by itself.

    When its connection ends, it first lets the link deliver what has arrived, and only then reports the failure.
    So however often the line fails while a link stands still, the broker counts one delivery of each message.
    Against restarts of the site, which this cannot outlast, a `HoldingSource` stores what has come back.
    """

    _listener: SourceListener
    _subscriptions: _Subscriptions
    _screen: BodyScreen

    def __init__(self, state: ReconnectState, spec: SourceSpec) -> None:
        super().__init__(state, spec)
        self._spec = spec
        self._remembered = state.sources[spec.lasting_name]
        mark = f"stomp offset {state.remote.name} {self.name} {self.destination}"
        self._position = StreamPosition(self.checkpoints, mark)
        self._serials = fresh_serials()
        self._deliveries: dict[int, _Held] = {}
        self._waiting: deque[Delivery] = deque()
        self._waiting_bytes = 0
        self._window = 0
        self._queue: str | None = None  # its name for Artemis's management, if that answers
        self._unreadable: dict[str, int] = {}  # by the broker's id, each with its cost
        self._unreadable_cost = 0
        self._excluded: list[str] = []  # unreadable too, and not sent to us
        self._must_reopen = False
        self._is_set_up = False
        self._is_passing = False
        self.counts_returns = False
        self.has_seen_returns = self.is_returning = False
        self._often_returned_mark = f"stomp worn {state.remote.name} {self.name} {self.destination}"
        self._is_often_returned = self.checkpoints.get(self._often_returned_mark) is not None
        self._topic_mark = f"stomp topic {state.remote.name} {self.name}"  # names the first topic that the link read
        self._subscribed = asyncio.Event()
        self._error: LinkError | None = None  # why the connection has ended
        self._timer: asyncio.TimerHandle | None = None

    @property
    def _is_topic(self) -> bool:
        return self.type is DestinationType.TOPIC

    async def open(self, listener: SourceListener) -> SourceInfo:
        # A bare name that was found to be a topic stays one, or its subscription would be left behind.
        if self.type is None and self.checkpoints.get(self._topic_mark) == self.destination.encode():
            self.type = DestinationType.TOPIC
        await self._connect()
        if self.dialect.is_artemis and self.type is None and "::" not in self.destination:
            await self.find_type(is_source=True)
            if self._is_topic:  # a durable subscription needs a client id at the login
                self.connection.close()
                await self._connect()
        durable_name = self._durable_name() if self._is_topic else ""
        self._set_up(durable_name)
        if self.dialect.is_artemis and self._is_topic and "::" not in self.destination:
            await self._find_subscription(f"{self.name}.{durable_name}")
        elif self.dialect.is_artemis:
            await self._declare_queue()
        if self._queue is not None:
            await self.prepare(renew(self.management, self._queue, self._remembered))
        # A queue is left to its other consumers until the link can move something. But a topic must collect from now
        # on, and a refusal must not look like a link that keeps recovering.
        checkpoints, mark = self.checkpoints, f"stomp subscribed {self.state.remote.name} {self.name}"
        is_collecting = self.counts_returns and checkpoints.get(mark) == self.destination.encode()
        if (self._is_topic and not is_collecting) or self._remembered.was_refused:
            self._subscribe()
            await self.prepare(self._subscribed.wait())
            if self._is_topic:
                checkpoints.set(mark, self.destination.encode())
        self.opened(listener)
        return SourceInfo(self.place, warning=self.warning)

    def set_credit(self, window: int) -> None:
        self._window = window
        if window and self.is_open and self._error is None and not self._subscriptions.ids:
            self._subscribe()
        self._pass_on()

    async def suspend(self) -> bool:
        """The subscription stays, since no message can be acknowledged without it. What it brings meanwhile waits."""
        return self.counts_returns

    def receive_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def settle(self, serials: list[int]) -> None:
        if not self.is_open:
            return
        settled = [each for serial in serials if (each := self._deliveries.pop(serial, None)) is not None]
        self._remembered.progressed()
        self._position.settled(serials)
        if self._error is None:
            for delivery in settled:
                self.connection.ack(delivery.ack_id, delivery.subscription)
            self._subscriptions.acknowledged(len(settled))
            self.connection.flush()
        else:
            for delivery in settled:
                self._remembered.settled_offline(delivery.broker_id, delivery.message)
        self._pass_on()

    def report(self) -> SourceReport:
        """STOMP does not tell what waits at the broker."""
        return SourceReport(
            len(self._deliveries) + len(self._screen.unsorted),
            trouble=str(self._error or ""),
            is_silent=self._error is None and self.connection.is_silent,
            notice=notice([*self._excluded, *self._unreadable], self.dialect, self._queue is not None),
        )

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._is_set_up:
            self._subscriptions.end()
            self._screen.close()
        super().close()

    def read(self, frames: list[Frame]) -> None:
        for frame in frames:
            if frame.command == "ERROR":
                self._remembered.was_refused = not self._subscribed.is_set()
                self._position.refused(text := error_text(frame))
                self.connection.fail(LinkError(f"the broker says: {text}"))
                return
            # The receipt can be behind more messages than we will read.
            if self._is_set_up and (frame.command == "MESSAGE" or frame.headers.get("receipt-id") == _SUBSCRIBED):
                self._remembered.was_refused = False
                self._subscribed.set()
                if frame.command == "MESSAGE":
                    self._screen.add(frame)
        self._pass_on()

    def lost(self, error: LinkError) -> None:
        if self.is_open:
            self._remembered.mark_returned(self._unreadable)
            self._drain(error)

    async def _connect(self) -> None:
        client_id = self.name if self._is_topic else None
        await self.connect(client_id)
        if self.dialect.is_artemis:
            await self.start_management(client_id)

    def _durable_name(self) -> str:
        """Under the old name, Artemis would go on reading a link's former topic, and Classic discard its backlog."""
        if not self.dialect.is_activemq:
            return self.name
        checkpoints, mark = self.checkpoints, self._topic_mark
        topic = (self.dialect.prefix_for(self.destination, self.type) + self.destination).encode()
        if checkpoints.get(mark) is None:
            checkpoints.set(mark, topic)
        return self.name if checkpoints.get(mark) == topic else f"{self.name}.{xxh32_hexdigest(topic)}"

    def _set_up(self, durable_name: str) -> None:
        dialect, headers = self.dialect, _durable_headers(durable_name) if durable_name else {}
        if dialect.is_artemis and self.type is not None:
            headers["subscription-type"] = ROUTING_TYPES[self.type]
        # A JMS consumer rejects what has been delivered too often. A topic's selector cannot change without a loss.
        if dialect.is_classic and not self._is_topic:
            self._excluded, headers = exclusion(self._remembered.returned)
        headers |= self._position.headers()
        address = dialect.prefix_for(self.destination, self.type) + self.destination
        self._subscriptions = _Subscriptions(self.connection, dialect, address, self.name, headers)
        self._screen = BodyScreen(dialect, self._take, self._leave, self._pass_on)
        self._is_set_up = True

    async def _declare_queue(self) -> None:
        """Until the queue exists, Artemis drops what producers send to its name. This makes it, and takes nothing."""
        headers = {"selector": "AMQPriority < -128", "receipt": _SUBSCRIBED}
        kind = {"subscription-type": ROUTING_TYPES[self.type]} if self.type else {}
        self.connection.subscribe(self.destination, _DECLARING, headers | kind)
        self.connection.flush()
        await self.prepare(self._subscribed.wait())
        self.connection.unsubscribe(_DECLARING)
        self.connection.flush()
        self._queue = await self.prepare(queue_behind(self.management, self.destination))

    async def _find_subscription(self, queue: str) -> None:
        """Of a name that is a queue too, Artemis would read that queue, unless the subscription's is named."""
        self._queue = queue if self.management.is_available else None
        routing_types = await self.prepare(self.management.attribute(f"address.{self.destination}", "routingTypes"))
        if "ANYCAST" in (routing_types or ()):
            self._subscriptions.destination = f"{self.destination}::{queue}"
            if StompEndOptions.of(self._spec).known_type is None:
                both = f"{self.destination!r} has become a queue too at Artemis, and the link reads only the topic"
                self.warning = f"{both}; {SETTLE_IT}"

    def _subscribe(self) -> None:
        remembered = self._remembered
        remembered.subscribed()
        is_wary = self._is_often_returned or (remembered.last_was_redelivered and not self.dialect.is_classic)
        first = _FIRST_FEW if is_wary else self._spec.window
        self._subscriptions.start(self._spec.window, remembered.room, 1 if self._window == 1 else first)
        if self._queue is not None:
            asking = self._screen.keep_asking(self.management, self._queue, self.connection.session, self._known_ids)
            self._screen.asking = self.in_background(asking)

    def _known_ids(self) -> set[str]:
        return {delivery.broker_id for delivery in self._deliveries.values()}.union(self._unreadable)

    def _take(self, frame: Frame) -> None:
        dialect, remembered, headers = self.dialect, self._remembered, frame.headers
        ack_id, subscription = self.connection.ack_id(frame), headers.get("subscription", self.name)
        broker_id, remembered.last_was_redelivered = dialect.broker_id(frame), headers.get("redelivered") == "true"
        if dialect.is_artemis:
            self._unreadable.pop(broker_id, None)  # it was only late
            self._subscriptions.make_way(len(frame.body))
        if remembered.last_was_redelivered or self.is_returning or self._is_often_returned:
            self._count_returns(dialect.returns_of(frame) if remembered.last_was_redelivered else 0)
        message = dialect.to_message(frame, self.type)
        if (broker_id or remembered.last_was_redelivered) and remembered.was_settled(broker_id, message):
            self.connection.ack(ack_id, subscription)
            self._subscriptions.acknowledged(1)
            return
        serial = next(self._serials)
        if self._is_topic:
            self.state.echoes.recognise(message)
        elif dialect.is_rabbitmq:
            self._position.arrived(serial, headers)
        self._deliveries[serial] = _Held(ack_id, subscription, broker_id, message)
        self._waiting.append(Delivery(serial, message))
        self._waiting_bytes += memory_cost(message)

    def _count_returns(self, returns: int) -> None:
        self.is_returning = returns > 0
        if returns:
            self.counts_returns = self.has_seen_returns = True
        if self._is_often_returned != (returns >= _MANY_RETURNS):
            self._is_often_returned = not self._is_often_returned
            self.checkpoints.set(self._often_returned_mark, b"worn" if self._is_often_returned else None)

    def _leave(self, id: str, frame: Frame | None) -> None:
        """An unreadable message takes prefetch for good, and at Artemis it must be renewed while nobody holds it."""
        remembered = self._remembered
        self._unreadable[id] = cost = 0 if frame is None else self._subscriptions.cost(frame)
        self._unreadable_cost += cost
        if self._unreadable_cost > remembered.room + self._subscriptions.prefetch // 2 and remembered.room < _MOST_ROOM:
            remembered.room, self._must_reopen = min(4 * self._unreadable_cost, _MOST_ROOM), True
        if self._queue is not None:
            if frame is not None and frame.headers.get("redelivered") == "true":
                remembered.mark_returned([id])
            self._must_reopen |= remembered.is_renewable(id)

    def _pass_on(self) -> None:
        if self._is_passing:  # the listener has called back, and later messages must not overtake those it is given
            return
        self._is_passing = True
        try:
            while self.is_open and (room := self._room()) > 0:
                deliveries = [self._waiting.popleft() for _ in range(room)]
                self._waiting_bytes -= sum([memory_cost(delivery.message) for delivery in deliveries])
                self._listener.arrived(deliveries)
        finally:
            self._is_passing = False
        if self._error is None:
            self.connection.flush()
            self.connection.set_reading(self._waiting_bytes < _WAITING_BYTES)
            if self.is_open and (self._unreadable or self._excluded):
                self._reopen_if_needed()
        elif self.is_open and not self._deliveries:
            self._report_failure_in(0)

    def _room(self) -> int:
        """Only what is passed on can be stored. So where returns count, a narrowed window holds nothing back."""
        window = self._spec.window if self.counts_returns and self._window > 1 else self._window
        return min(window - (len(self._deliveries) - len(self._waiting)), len(self._waiting))

    def _reopen_if_needed(self) -> None:
        is_idle = not self._window and len(self._deliveries) == len(self._waiting)
        if is_idle and self._subscriptions.ids and not self._is_topic:  # so that another client can take them
            self._deliveries.clear()
            self._waiting.clear()
            if self.dialect.is_classic:
                self._remembered.returned.clear()
        elif not self._must_reopen:
            return
        self._subscriptions.end()
        self.connection.close()
        self._drain(LinkError("subscribing anew, because of messages that STOMP cannot carry"))

    def _drain(self, error: LinkError) -> None:
        self._error = error
        self._screen.close()
        # The wait has an end, since only a later message can show that one which never passes is poison.
        self._report_failure_in(self._remembered.patience)
        self._pass_on()

    def _report_failure_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._report_failure)

    def _report_failure(self) -> None:
        assert self._error is not None
        if self._deliveries:
            self._remembered.patience *= 4
        super().lost(self._error)
