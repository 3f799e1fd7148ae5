"""What one connection to an MQTT remote has received and not yet acknowledged, shared out among its links."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from typing import Final

from adapters.link.contract import Delivery, LinkError, SourceListener, SourceReport, fresh_serials
from adapters.mqtt.codec import Publish
from adapters.mqtt.remote.connection import MqttClient
from adapters.mqtt.remote.convert import incoming
from adapters.mqtt.remote.gaps import OWN_TOPICS
from adapters.mqtt.remote.subscriptions import Subscriptions
from broker.model.drops import Drops
from broker.model.memory_cost import memory_cost
from broker.model.message import Message

# Of what the links' spools have not stored and committed yet. Past it, reading stops.
MAX_HELD_BYTES: Final = 32 << 20
_CACHED_ROUTES: Final = 10_000
_CACHED_KEY_LENGTH: Final = 200


class _Arrival:
    __slots__ = ("at", "cost", "message", "owed", "packet_id", "qos")

    def __init__(self, message: Message, publish: Publish, owed: int, at: float) -> None:
        self.message = message
        self.packet_id = publish.packet_id
        self.qos = publish.qos
        self.cost = memory_cost(message)
        self.owed = owed  # how many links have yet to settle it
        self.at = at


class Lane:
    """One link's share. It fills whether or not the link's source is open."""

    def __init__(self, link: str) -> None:
        self.link = link
        self.listener: SourceListener | None = None
        self.window = 0
        self.waiting: deque[_Arrival] = deque()
        self.unsettled: dict[int, _Arrival] = {}
        self.dropped = 0

    def oldest(self) -> _Arrival | None:
        return next(iter(self.unsettled.values() or self.waiting), None)


class Inbox:
    """`on_settled` is called when there may be room again."""

    def __init__(
        self,
        connection: MqttClient,
        subscriptions: Subscriptions,
        lanes: Mapping[str, Lane],
        drops: Drops,
        remote: str,
        on_settled: Callable[[], None],
    ) -> None:
        # Set when a message came that there was no room for, or after a gap. It and all after it stay with the broker,
        # unacknowledged, and only a new connection brings them again.
        self.has_skipped = False
        self._connection = connection
        self._subscriptions = subscriptions
        self._lanes = lanes  # by each link's lasting name
        self._drops = drops
        self._place = f"remote {remote!r}"
        self._on_settled = on_settled
        self._clock = asyncio.get_running_loop().time
        self._serials = fresh_serials()
        self._unacknowledged: deque[_Arrival] = deque()  # MQTT wants its acknowledgements in this order
        self._cost = 0
        self._arrived_at = 0.0
        self._revision = 0
        self._routes: dict[tuple[bytes, tuple[int, ...]], list[Lane]] = {}

    @property
    def is_full(self) -> bool:
        return self._cost >= MAX_HELD_BYTES

    @property
    def is_half_full(self) -> bool:
        return self._cost > MAX_HELD_BYTES // 2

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
            lanes = self._routes.get((message.key, identifiers))
            if lanes is None:
                lanes = self._route(message.key, identifiers)
            if not lanes:
                if publish.topic not in OWN_TOPICS:
                    self._drops.count("filtered" if self._subscriptions.is_surplus(publish.topic) else "unwanted")
            elif not publish.qos and self.is_half_full:
                lanes = self._shed(lanes, has_no_room)
            if lanes or publish.qos:
                arrival = _Arrival(message, publish, len(lanes), now)
                self._cost += arrival.cost
                if publish.qos:
                    self._unacknowledged.append(arrival)
                for lane in lanes:
                    lane.waiting.append(arrival)
        self._acknowledge()
        for lane in self._lanes.values():
            self._pass_on(lane)

    def set_credit(self, lane: Lane, window: int) -> None:
        lane.window = window
        self._pass_on(lane)

    def settle(self, lane: Lane, serials: list[int]) -> None:
        for serial in serials:
            arrival = lane.unsettled.pop(serial, None)
            if arrival is not None:
                arrival.owed -= 1
                if not (arrival.owed or arrival.qos):
                    self._cost -= arrival.cost
        self._acknowledge()
        self._pass_on(lane)
        self._on_settled()

    def release(self, lane: Lane) -> None:
        """The connection may outlive the source, and then the broker sends nothing again."""
        lane.listener, lane.window = None, 0
        lane.waiting.extendleft(reversed(lane.unsettled.values()))
        lane.unsettled.clear()

    def report(self, lane: Lane, overdue: float) -> SourceReport:
        now, oldest, trouble = self._clock(), lane.oldest(), ""
        if oldest is None and self._unacknowledged and now - self._arrived_at > overdue:
            first = self._unacknowledged[0]
            for other in self._lanes.values():
                if not other.window and other.oldest() is not None and now - first.at > overdue:
                    trouble = f"messages may wait behind those for link {other.link!r}, which shares the MQTT session"
        age_ms = 0 if oldest is None else int((now - oldest.at) * 1000)
        return SourceReport(
            len(lane.waiting) + len(lane.unsettled), age_ms, lane.dropped, trouble, self._connection.is_silent
        )

    def fail(self, error: LinkError) -> None:
        self._unacknowledged.clear()
        listeners = [lane.listener for lane in self._lanes.values() if lane.listener is not None]
        for lane in self._lanes.values():
            self.release(lane)
            if lost := sum(not arrival.qos for arrival in lane.waiting):
                lane.dropped += lost
                self._drops.count("QoS 0 on a lost connection", self._place, lost)
            lane.waiting.clear()
        for listener in listeners:
            listener.failed(LinkError(str(error)))

    def _route(self, key: bytes, identifiers: tuple[int, ...]) -> list[Lane]:
        lanes = [self._lanes[link] for link in self._subscriptions.links_for(key, identifiers)]
        if len(key) <= _CACHED_KEY_LENGTH:
            if len(self._routes) >= _CACHED_ROUTES:
                self._routes.clear()
            self._routes[key, identifiers] = lanes
        return lanes

    def _shed(self, lanes: list[Lane], has_no_room: bool) -> list[Lane]:
        """QoS 0 for a link whose buffer is full must not take the room of those that move."""
        kept = []
        for lane in lanes:
            if lane.window and not has_no_room:
                kept.append(lane)
            else:
                lane.dropped += 1
                self._drops.count("QoS 0 for a slow link", self._place)
        return kept

    def _acknowledge(self) -> None:
        pending, acknowledge = self._unacknowledged, self._connection.acknowledge
        while pending and not pending[0].owed:
            arrival = pending.popleft()
            self._cost -= arrival.cost
            acknowledge(arrival.packet_id, arrival.qos)

    def _pass_on(self, lane: Lane) -> None:
        count = min(len(lane.waiting), lane.window - len(lane.unsettled))
        if count <= 0 or lane.listener is None:
            return
        now, deliveries = self._clock(), []
        for _ in range(count):
            serial, arrival = next(self._serials), lane.waiting.popleft()
            lane.unsettled[serial] = arrival
            age_ms = 0 if arrival.message.ttl_ms < 0 else int((now - arrival.at) * 1000)
            deliveries.append(Delivery(serial, arrival.message, age_ms))
        lane.listener.arrived(deliveries)
