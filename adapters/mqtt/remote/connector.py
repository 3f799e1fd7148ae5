"""A link's ends on another MQTT broker. All on one remote share a connection, so that none hears another's messages."""

import asyncio
from functools import cached_property
from typing import Final

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import EndLocation, LinkError
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.mqtt.codec import Publish
from adapters.mqtt.convert import decode_neutral
from adapters.mqtt.remote.connection import DialectRefused, HungUp, MqttClient, MqttDialect
from adapters.mqtt.remote.descriptor import MqttOptions
from adapters.mqtt.remote.destination import MqttDestination, Outbox
from adapters.mqtt.remote.gaps import GapWatch
from adapters.mqtt.remote.source import Inbox, InboxShare, MqttSource
from adapters.mqtt.remote.subscriptions import Subscriptions
from adapters.transport.client_end import RemoteState
from broker.model import properties

_LOOK_SECONDS: Final = 3.0  # time enough to commit a full inbox
_LOOKS: Final = 5
_DIALECTS: Final = {None: tuple(MqttDialect), "5": (MqttDialect.V5,), "3.1.1": (MqttDialect.BRIDGE, MqttDialect.PLAIN)}


class ReconnectState(RemoteState):
    """What the links on one remote keep from one connection to the next, and how they connect to it."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        super().__init__(remote, local_site)
        sources = local_site.sources.get(remote.name, ())
        client_id = MqttOptions.of(remote).client_id or f"crossdock.{local_site.site}.{remote.name}"
        self.shares = {spec.lasting_name: InboxShare(spec.link) for spec in sources}
        self.subscriptions = Subscriptions(remote.name, client_id, sources, local_site.checkpoints)
        self.gaps = GapWatch(self._count_dropped)

    async def negotiate(self, url: RemoteUrl) -> MqttClient:
        """Connects in the best dialect that the broker takes."""
        first, is_guess = await self._first_taken(url)
        if not is_guess:
            return first
        # Old brokers hang up on what they do not know, but so does a proxy while its broker starts. Ask once more.
        first.fail(LinkError("closed"))
        if not first.has_session:
            self.subscriptions.doubt()
        second, _ = await self._first_taken(url)
        second.has_session &= first.has_session
        return second

    async def _first_taken(self, url: RemoteUrl) -> tuple[MqttClient, bool]:
        """Also says whether a better dialect was given up without a clear refusal."""
        *better, last = _DIALECTS[MqttOptions.of(self.remote).version]
        is_guess = False
        for dialect in better:
            try:
                return await self._try(url, dialect), is_guess
            except DialectRefused:
                pass
            except HungUp:
                is_guess = True
        return await self._try(url, last), is_guess

    async def _try(self, url: RemoteUrl, dialect: MqttDialect) -> MqttClient:
        client_id, window = self.subscriptions.client_id, self.subscriptions.window
        connection = MqttClient(self.remote, url, self.goodbyes, client_id, dialect, window)
        try:
            return await connection.open()
        except (HungUp, asyncio.CancelledError):
            if connection.has_sent_connect and dialect is not MqttDialect.V5:
                self.subscriptions.doubt()  # a CONNECT without an answer may have begun an empty session
            raise

    def _count_dropped(self, number: int) -> None:
        """Counts what the remote dropped. With several links, nobody can tell whose messages they were."""
        self.local_site.drops.count("dropped by the remote", f"remote {self.remote.name!r}", number)
        if len(self.shares) == 1:
            next(iter(self.shares.values())).dropped += number


class _Session:
    """One connection, with what it carries in each direction."""

    def __init__(self, connection: MqttClient, state: ReconnectState) -> None:
        self.gaps = state.gaps
        self.connection = connection
        self.subscriptions = state.subscriptions
        self.inbox = Inbox(
            connection,
            state.subscriptions,
            state.gaps,
            state.shares,
            state.local_site.drops,
            self._regulate,
            state.local_site.unasked_bytes(),
        )
        self.outbox = Outbox(connection, self._regulate)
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

    def progressed(self) -> None:
        self._ready.set()
        self.outbox.progressed()

    def ticked(self) -> None:
        if self.subscriptions.refusals and self._subscribing.done():
            self._subscribing = asyncio.create_task(self._subscribe())
        self.outbox.check_answers()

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
                connection.fail(LinkError("reconnecting for messages that the remote still holds"), politely=True)

    def _wait_for_answers(self, looks: int) -> None:
        self._has_had_room = False
        delay = min(_LOOK_SECONDS, self.connection.remote.heartbeat)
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


class MqttConnector:
    """Makes the ends of all links on one MQTT remote, and opens the session that they share."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        properties.register(properties.MQTT, decode_neutral)
        self._remote = remote
        self._local_site = local_site
        self._place = EndLocation(remote.name, remote.urls[0].vhost)
        self._session: _Session | None = None
        self._opening: asyncio.Task[_Session | LinkError] | None = None

    @cached_property
    def _state(self) -> ReconnectState:
        """It is made for the first connection, when the site knows all its sources."""
        return ReconnectState(self._remote, self._local_site)

    def source(self, spec: SourceSpec) -> MqttSource:
        return MqttSource(self._inbox, spec, self._place)

    def destination(self, spec: DestinationSpec) -> MqttDestination:
        return MqttDestination(self._outbox, spec, self._place)

    async def close(self) -> None:
        if self._opening is None:
            return
        self._opening.cancel()
        await asyncio.wait([self._opening])
        if self._session is not None:
            self._session.connection.fail(LinkError("closed"), politely=True)  # `close` would not tell the inbox
        await self._state.goodbyes.wait()

    async def _inbox(self) -> Inbox:
        return (await self._connect()).inbox

    async def _outbox(self) -> Outbox:
        return (await self._connect()).outbox

    async def _connect(self) -> _Session:
        """The shared session, which is opened if need be. Raises LinkError."""
        if self._opening is None or self._opening.done():
            if self._session is not None and self._session.connection.error is None:
                return self._session
            self._opening = asyncio.create_task(self._open())
        # Other links wait for it too, and each gets an error of its own.
        outcome = await asyncio.shield(self._opening)
        if isinstance(outcome, LinkError):
            raise LinkError(str(outcome))
        if outcome.connection.error is not None:
            raise LinkError(str(outcome.connection.error))
        return outcome

    async def _open(self) -> _Session | LinkError:
        state = self._state
        await state.goodbyes.wait()  # the last connection's acks come first
        try:
            self._session = _Session(await state.failover.first_working(state.negotiate), state)
            await self._session.begin()
        except LinkError as error:
            return error
        self._local_site.connected(self._remote.name)
        return self._session
