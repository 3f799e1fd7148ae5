"""Links from an MQTT remote: what their one connection has received and not yet acknowledged, shared among them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Final

from adapters.link.contract import (
    Delivery,
    EndLocation,
    LinkError,
    SourceInfo,
    SourceListener,
    SourceReport,
    fresh_serials,
)
from adapters.link.specs import SourceSpec
from adapters.mqtt.codec import Publish
from adapters.mqtt.remote.connection import MqttClient, MqttDialect
from adapters.mqtt.remote.convert import incoming
from adapters.mqtt.remote.gaps import OWN_TOPICS, GapWatch
from adapters.mqtt.remote.subscriptions import Subscriptions
from broker.model.drops import Drops
from broker.model.memory_cost import memory_cost
from broker.model.message import Message

_CACHED_ROUTES: Final = 10_000
_CACHED_KEY_LENGTH: Final = 200
_NO_BRIDGE: Final = "the remote knows no bridge flag, so it sends our own messages back and strips retain flags"


@dataclass(slots=True, eq=False)
class _Arrival:
    """A received message, until every link that it is for has settled it."""

    message: Message
    packet_id: int
    qos: int
    cost: int
    owed: int  # how many links have yet to settle it
    at: float


class InboxShare:
    """One link's share of the inbox. It fills whether or not the link's source is open."""

    def __init__(self, link: str) -> None:
        self.link = link
        self.listener: SourceListener | None = None
        self.window = 0
        self.waiting: deque[_Arrival] = deque()
        self.unsettled: dict[int, _Arrival] = {}
        self.dropped = 0

    def oldest(self) -> _Arrival | None:
        return next(iter(self.unsettled.values() or self.waiting), None)


@dataclass(eq=False, repr=False)
class Inbox:
    """What one connection has received and not yet acknowledged."""

    connection: MqttClient
    _subscriptions: Subscriptions
    _gaps: GapWatch
    shares: Mapping[str, InboxShare]  # by each link's lasting name
    _drops: Drops
    _on_settled: Callable[[], None]  # called when there may be room
    _most_cost: int  # of what the links' spools have not stored and committed yet. Past it, reading stops.

    def __post_init__(self) -> None:
        # Set when a message came that there was no room for, or after a gap. It and all after it stay with the broker,
        # unacknowledged, and only a new connection brings them again.
        self.has_skipped = False
        self._place = f"remote {self.connection.remote.name!r}"
        self._clock = asyncio.get_running_loop().time
        self._serials = fresh_serials()
        self._unacknowledged: deque[_Arrival] = deque()  # MQTT wants its acknowledgements in this order
        self._cost = 0
        self._arrived_at = 0.0
        self._revision = 0
        self._routes: dict[tuple[bytes, tuple[int, ...]], list[InboxShare]] = {}

    @property
    def is_full(self) -> bool:
        return self._cost >= self._most_cost

    @property
    def is_half_full(self) -> bool:
        return self._cost > self._most_cost // 2

    @property
    def owes_acks(self) -> bool:
        return bool(self._unacknowledged)

    def take(self, publishes: list[Publish], must_read_on: bool) -> None:
        """Unless reading must go on, it stops when the inbox is full, so one read too many can be kept."""
        now = self._arrived_at = self._clock()
        has_no_room = must_read_on and self.is_full
        if self._revision != self._subscriptions.revision:
            self._revision, self._routes = self._subscriptions.revision, {}
        for publish in publishes:
            if publish.qos and (has_no_room or self.has_skipped):
                self.has_skipped = True
                continue
            message, identifiers = incoming(publish)
            shares = self._routes.get((message.key, identifiers))
            if shares is None:
                shares = self._route(message.key, identifiers)
            if not shares:
                if publish.topic not in OWN_TOPICS:
                    self._drops.count("filtered" if self._subscriptions.is_surplus(publish.topic) else "unwanted")
            elif not publish.qos and self.is_half_full:
                shares = self._shed(shares, has_no_room)
            if shares or publish.qos:
                arrival = _Arrival(message, publish.packet_id, publish.qos, memory_cost(message), len(shares), now)
                self._cost += arrival.cost
                if publish.qos:
                    self._unacknowledged.append(arrival)
                for share in shares:
                    share.waiting.append(arrival)
        self._acknowledge()
        for share in self.shares.values():
            self.pass_on(share)

    def pass_on(self, share: InboxShare) -> None:
        count = min(len(share.waiting), share.window - len(share.unsettled))
        if count <= 0 or share.listener is None:
            return
        now, deliveries = self._clock(), []
        for _ in range(count):
            serial, arrival = next(self._serials), share.waiting.popleft()
            share.unsettled[serial] = arrival
            age_ms = 0 if arrival.message.ttl_ms < 0 else int((now - arrival.at) * 1000)
            deliveries.append(Delivery(serial, arrival.message, age_ms))
        share.listener.arrived(deliveries)

    def settle(self, share: InboxShare, serials: list[int]) -> None:
        for serial in serials:
            arrival = share.unsettled.pop(serial, None)
            if arrival is not None:
                arrival.owed -= 1
                if not (arrival.owed or arrival.qos):
                    self._cost -= arrival.cost
        self._acknowledge()
        self.pass_on(share)
        self._on_settled()

    def release(self, share: InboxShare) -> None:
        """The connection may outlive the source, and then the broker sends nothing again."""
        share.listener, share.window = None, 0
        share.waiting.extendleft(reversed(share.unsettled.values()))
        share.unsettled.clear()

    def report(self, link: str) -> SourceReport:
        """Of what has arrived for the link with this lasting name. MQTT does not tell how much waits at the broker."""
        share, subscriptions, overdue = self.shares[link], self._subscriptions, 2 * self.connection.remote.heartbeat
        now, oldest, trouble = self._clock(), share.oldest(), ""
        if oldest is None and self._unacknowledged and now - self._arrived_at > overdue:
            first = self._unacknowledged[0]
            for other in self.shares.values():
                if not other.window and other.oldest() is not None and now - first.at > overdue:
                    trouble = f"messages may wait behind those for link {other.link!r}, which shares the MQTT session"
        age_ms = 0 if oldest is None else int((now - oldest.at) * 1000)
        backlog, trouble = len(share.waiting) + len(share.unsettled), subscriptions.refusal(link) or trouble
        notice = "; ".join(filter(None, [*subscriptions.warnings(link), self._gaps.notice]))
        return SourceReport(backlog, age_ms, share.dropped, trouble, self.connection.is_silent, notice)

    def fail(self, error: LinkError) -> None:
        self._unacknowledged.clear()
        listeners = [share.listener for share in self.shares.values() if share.listener is not None]
        for share in self.shares.values():
            self.release(share)
            if lost := sum(not arrival.qos for arrival in share.waiting):
                share.dropped += lost
                self._drops.count("QoS 0 on a lost connection", self._place, lost)
            share.waiting.clear()
        for listener in listeners:
            listener.failed(LinkError(str(error)))

    def _route(self, key: bytes, identifiers: tuple[int, ...]) -> list[InboxShare]:
        shares = [self.shares[link] for link in self._subscriptions.links_for(key, identifiers)]
        if len(key) <= _CACHED_KEY_LENGTH:
            if len(self._routes) >= _CACHED_ROUTES:
                self._routes.clear()
            self._routes[key, identifiers] = shares
        return shares

    def _shed(self, shares: list[InboxShare], has_no_room: bool) -> list[InboxShare]:
        """QoS 0 for a link whose buffer is full must not take the room of those that move."""
        kept = []
        for share in shares:
            if share.window and not has_no_room:
                kept.append(share)
            else:
                share.dropped += 1
                self._drops.count("QoS 0 for a slow link", self._place)
        return kept

    def _acknowledge(self) -> None:
        pending, acknowledge = self._unacknowledged, self.connection.acknowledge
        while pending and not pending[0].owed:
            arrival = pending.popleft()
            self._cost -= arrival.cost
            acknowledge(arrival.packet_id, arrival.qos)


class MqttSource:
    """One link's source, which takes its share of the inbox.

    It stays open when a subscription is refused, since what its other filters bring must be acknowledged.
    """

    _inbox: Inbox
    _share: InboxShare

    def __init__(self, connect: Callable[[], Awaitable[Inbox]], spec: SourceSpec, place: EndLocation) -> None:
        self.place = place
        self._connect = connect
        self._link = spec.lasting_name
        self._is_open = False

    async def open(self, listener: SourceListener) -> SourceInfo:
        inbox = self._inbox = await self._connect()
        self._share, self._is_open = inbox.shares[self._link], True
        self._share.listener = listener
        warnings = [_NO_BRIDGE if inbox.connection.dialect is MqttDialect.PLAIN else "", inbox.connection.warning]
        return SourceInfo(self.place, warning="; ".join(filter(None, warnings)))

    def set_credit(self, window: int) -> None:
        if self._is_live():
            self._share.window = window
            self._inbox.pass_on(self._share)

    def settle(self, serials: list[int]) -> None:
        if self._is_live():
            self._inbox.settle(self._share, serials)

    def report(self) -> SourceReport:
        return self._inbox.report(self._link)

    def close(self) -> None:
        if self._is_live():
            self._inbox.release(self._share)
        self._is_open = False

    def _is_live(self) -> bool:
        return self._is_open and self._inbox.connection.error is None
