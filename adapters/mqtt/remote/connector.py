"""A link's ends on another MQTT broker. All on one remote share a connection, so that none hears another's messages."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final

from msgspec.structs import replace

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import (
    Delivery,
    DestinationInfo,
    DestinationListener,
    EndLocation,
    LinkError,
    SourceInfo,
    SourceListener,
    SourceReport,
)
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.mqtt.codec import Publish
from adapters.mqtt.convert import decode_neutral
from adapters.mqtt.remote.connection import Dialect, MqttClient
from adapters.mqtt.remote.destination import Outbox, Sender
from adapters.mqtt.remote.dialling import Dialler
from adapters.mqtt.remote.gaps import GapWatch
from adapters.mqtt.remote.source import Inbox, Lane
from adapters.mqtt.remote.subscriptions import Subscriptions
from broker.model import properties

_LOOK_SECONDS: Final = 3.0  # time enough to commit a full inbox
_LOOKS: Final = 5
_FELL_BACK: Final = (
    "the remote speaks only MQTT 3.1.1, which carries no ids or headers and reports no refusal;"
    " `version: 3.1.1` accepts that"
)
_NO_BRIDGE: Final = "the remote knows no bridge flag, so it sends our own messages back and strips retain flags"
_NO_RETAIN: Final = "the remote keeps no retained messages, so they go without the flag"


class _Memory:
    """What lasts from one connection to the next."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        sources = local_site.sources.get(remote.name, ())
        client_id = remote.client_id or f"crossdock.{local_site.site}.{remote.name}"
        self.lanes = {spec.lasting_name: Lane(spec.link) for spec in sources}
        self.subscriptions = Subscriptions(remote.name, client_id, sources, local_site.checkpoints)
        self.dialler = Dialler(remote, self.subscriptions.doubt)
        self.gaps = GapWatch(self._count_dropped)
        self._drops, self._place = local_site.drops, f"remote {remote.name!r}"

    def _count_dropped(self, number: int) -> None:
        """Of several links, nobody can tell whose they were."""
        self._drops.count("dropped by the remote", self._place, number)
        if len(self.lanes) == 1:
            next(iter(self.lanes.values())).dropped += number


class _Session:
    """One connection, with what it carries in each direction."""

    def __init__(self, remote: Remote, local_site: LocalSite, connection: MqttClient, memory: _Memory) -> None:
        self.remote = remote
        self.gaps = memory.gaps
        self.connection = connection
        self.subscriptions = subscriptions = memory.subscriptions
        self.lanes = memory.lanes
        self.inbox = Inbox(connection, subscriptions, self.lanes, local_site.drops, remote.name, self._regulate)
        self.outbox = Outbox(connection, self._regulate)
        self.warning = _FELL_BACK if remote.version is None and not connection.is_v5 else ""
        self._ready = asyncio.Event()
        self._must_read_on = False
        self._has_had_room = False  # since the timer was set
        self._timer: asyncio.TimerHandle | None = None  # while answers wait behind a full inbox

    async def begin(self) -> None:
        """Waits until the subscriptions are answered, unless the answers are behind a long backlog."""
        connection, inbox = self.connection, self.inbox
        self.subscriptions.begin(connection)
        is_watched = connection.may_be_mosquitto and self.subscriptions.can_watch_gaps
        self.gaps.begin(connection, is_watched, lambda: inbox.owes_acks or inbox.is_full, self._refetch)
        connection.start(self)
        self._subscribing = asyncio.create_task(self._subscribe())
        await self._ready.wait()

    def check(self) -> None:
        if self.connection.error is not None:
            raise LinkError(str(self.connection.error))

    def received(self, publishes: list[Publish], acks: list[tuple[int, int]]) -> None:
        if publishes:
            inbox = self.inbox
            count = len(publishes) if inbox.has_skipped else self.gaps.inspect(publishes)
            inbox.take(publishes[:count], must_read_on=self._must_read_on or inbox.has_skipped)
            if count < len(publishes):
                inbox.has_skipped = True
                inbox.take(publishes[count:], must_read_on=True)
            if inbox.is_half_full or inbox.has_skipped:
                self._ready.set()
        if acks:
            self.outbox.take_acks(acks)
            self._stop_waiting()
        self._regulate()

    def writable(self) -> None:
        self.outbox.pump_soon()

    def ticked(self, has_progressed: bool) -> None:
        if has_progressed:
            self._ready.set()
        if self.subscriptions.has_refusals and self._subscribing.done():
            self._subscribing = asyncio.create_task(self._subscribe())
        self.outbox.watch(has_progressed)

    def lost(self, error: LinkError) -> None:
        self._stop_waiting()
        self.outbox.fail(error)
        self.inbox.fail(error)

    async def _subscribe(self) -> None:
        try:
            await self.subscriptions.bring_up_to_date(self.connection)
        finally:
            self._ready.set()

    def _refetch(self) -> None:
        self.inbox.has_skipped = True
        self._regulate()

    def _regulate(self) -> None:
        """A full inbox stops the reading, until that has kept answers from the outgoing links for too long."""
        inbox, connection = self.inbox, self.connection
        if connection.error is not None:
            return
        if not inbox.is_full:
            self._has_had_room = True
        elif self.outbox.in_flight and self._timer is None:
            self._wait_for_answers(_LOOKS)
        connection.set_reading(not inbox.is_full or self._must_read_on or inbox.has_skipped)
        if inbox.has_skipped and not inbox.owes_acks:
            self.outbox.is_held = True
            if not self.outbox.in_flight:
                connection.close(LinkError("reconnecting for messages that the remote still holds"))

    def _wait_for_answers(self, looks: int) -> None:
        self._has_had_room = False
        delay = min(_LOOK_SECONDS, self.remote.heartbeat)
        self._timer = asyncio.get_running_loop().call_later(delay, self._look_again, looks - 1)

    def _look_again(self, looks: int) -> None:
        """Reading on costs a reconnection, so an inbox that drains gets longer than one that stands still."""
        if self._has_had_room and looks:
            self._wait_for_answers(looks)
        else:
            self._must_read_on = True
            self._regulate()

    def _stop_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._must_read_on = None, False


class MqttSource:
    """It stays open when a subscription is refused, since what its other filters bring must be acknowledged."""

    _session: _Session
    _lane: Lane

    def __init__(self, connect: Callable[[], Awaitable[_Session]], spec: SourceSpec, place: EndLocation) -> None:
        self.place = place
        self._connect = connect
        self._link = spec.lasting_name
        self._is_open = False

    async def open(self, listener: SourceListener) -> SourceInfo:
        session = self._session = await self._connect()
        session.check()
        self._lane, self._is_open = session.lanes[self._link], True
        self._lane.listener = listener
        warnings = [_NO_BRIDGE if session.connection.dialect is Dialect.PLAIN else "", session.warning]
        return SourceInfo(self.place, warning="; ".join(filter(None, warnings)))

    def set_credit(self, window: int) -> None:
        if self._is_live():
            self._session.inbox.set_credit(self._lane, window)

    def settle(self, serials: list[int]) -> None:
        if self._is_live():
            self._session.inbox.settle(self._lane, serials)

    def report(self) -> SourceReport:
        """Only of what has arrived: MQTT does not tell how much waits at the broker."""
        session, subscriptions = self._session, self._session.subscriptions
        report = session.inbox.report(self._lane, 2 * session.remote.heartbeat)
        notice = "; ".join(filter(None, [*subscriptions.warnings(self._link), session.gaps.notice]))
        return replace(report, trouble=subscriptions.refusal(self._link) or report.trouble, notice=notice)

    def close(self) -> None:
        if self._is_live():
            self._session.inbox.release(self._lane)
        self._is_open = False

    def _is_live(self) -> bool:
        return self._is_open and self._session.connection.error is None


class MqttDestination:
    _outbox: Outbox

    def __init__(self, connect: Callable[[], Awaitable[_Session]], spec: DestinationSpec, place: EndLocation) -> None:
        self._place = place
        self._connect = connect
        self._spec = spec
        self._sender: Sender | None = None

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        session = await self._connect()
        session.check()
        if self._spec.qos and not session.connection.told("MaximumQoS", 1):
            raise LinkError("the remote takes only QoS 0, which confirms nothing; `qos: 0` accepts that")
        self._outbox, self._sender = session.outbox, Sender(self._spec, listener)
        self._outbox.add(self._sender)
        info = DestinationInfo(self._place, warning=session.warning if self._outbox.keeps_retain else _NO_RETAIN)
        if not self._spec.qos:  # nothing is ever refused, or in flight
            return info
        at_once = 1 if self._spec.waits_for_route else None
        return replace(info, at_once=at_once, has_quota=True, send_alone=partial(self.send, is_alone=True))

    def send(self, deliveries: list[Delivery], is_alone: bool = False) -> None:
        if self._sender is not None:
            self._sender.is_alone = is_alone
            self._sender.waiting.extend(deliveries)
            self._outbox.pump_soon()

    def forget(self, serials: list[int]) -> None:
        """It keeps no receipts."""

    def close(self) -> None:
        if self._sender is not None:
            self._outbox.remove(self._sender)
            self._sender = None


class MqttConnector:
    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        properties.register(properties.MQTT, decode_neutral)
        self._remote = remote
        self._local_site = local_site
        self._place = EndLocation(remote.name, remote.urls[0].vhost)
        self._session: _Session | None = None
        self._opening: asyncio.Task[_Session | LinkError] | None = None
        self._memory: _Memory | None = None

    def source(self, spec: SourceSpec) -> MqttSource:
        return MqttSource(self._connect, spec, self._place)

    def destination(self, spec: DestinationSpec) -> MqttDestination:
        return MqttDestination(self._connect, spec, self._place)

    async def close(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
            await asyncio.wait([self._opening])
        if self._session is not None:
            self._session.connection.close(LinkError("closed"))
            await self._session.connection.closed()

    async def _connect(self) -> _Session:
        if self._opening is None or self._opening.done():
            if self._session is not None and self._session.connection.error is None:
                return self._session
            self._opening = asyncio.create_task(self._open())
        # Other links wait for it too.
        outcome = await asyncio.shield(self._opening)
        if isinstance(outcome, LinkError):
            raise LinkError(str(outcome))
        return outcome

    async def _open(self) -> _Session | LinkError:
        memory = self._memory = self._memory or _Memory(self._remote, self._local_site)
        if self._session is not None:
            await self._session.connection.closed()  # its last acks come first
        try:
            connection = await memory.dialler.dial(memory.subscriptions.client_id, memory.subscriptions.window)
            self._session = _Session(self._remote, self._local_site, connection, memory)
            await self._session.begin()
        except LinkError as error:
            return error
        self._local_site.connected(self._remote.name)
        return self._session
