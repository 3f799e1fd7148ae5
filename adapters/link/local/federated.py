"""The ends of a federated link at this site."""

import asyncio
from collections.abc import Callable
from itertools import islice
from typing import Final

from adapters.link.contract import (
    Delivery,
    DestinationInfo,
    DestinationListener,
    LinkError,
    SourceInfo,
    SourceListener,
    SourceReport,
)
from adapters.link.control import AskVersions, Control, Credit, Greeting, InterestChange, InterestComplete, Versions
from adapters.link.local.partition import PartitionDestination
from adapters.link.local.queue import LocalDestination, LocalSource
from adapters.link.local.stream import LocalStreamDestination, LocalStreamSource
from adapters.link.specs import DestinationSpec, SourceSpec
from broker.api import LAST_RESORT, Arrivals, Broker, Departures, Entry, LinkSession, PublishResult
from broker.model.errors import Refused
from broker.model.federation import Changes
from broker.model.message import FederationKind, Message
from broker.model.names import buffer_name
from broker.model.settings import Federating

# After a start, what the site wanted before still holds this long, for its subscribers to come back.
GRACE_MS: Final = 60_000
_SELECTORS_PER_NOTE: Final = 500
_MOST_ROOM: Final = 65_536


def reply_link(link: str) -> str:
    """The link that carries the replies to a federated queue's messages."""
    return f"{link}.replies"


def source_here(
    broker: Broker, session: LinkSession, spec: SourceSpec, site: str = "", same_store: bool = False
) -> LocalSource | LocalStreamSource:
    if spec.stream is not None:
        return LocalStreamSource(broker, session, spec, site, same_store)
    kind = LocalSource if spec.federating is None else _QueueSource if spec.queue else _ExchangeSource
    return kind(broker, session, spec, site, same_store)


def destination_here(broker: Broker, session: LinkSession, spec: DestinationSpec, site: str = "") -> LocalDestination:
    if spec.stream is not None:
        return LocalStreamDestination(broker, session, spec, site)
    if spec.choose_queue is not None:
        return PartitionDestination(broker, session, spec, site)
    kind = LocalDestination if spec.federating is None else _QueueDestination if spec.queue else _ExchangeDestination
    return kind(broker, session, spec, site)


class _ExchangeSource(LocalSource):
    _departures: Departures
    _unconfirmed: Changes
    # Retained values are compared once the backlog of that moment has passed, since it may hold the newer ones.
    _until_comparing: int | None = None
    _dropped = 0

    async def open(self, listener: SourceListener) -> SourceInfo:
        spec, self._unconfirmed = self._spec, {}
        try:
            if self._site:
                self._session.set_buffer(self._queue, spec.buffer, [])
            self._departures = self._session.departures(
                self._queue, spec.exchange or "", spec.federating or Federating()
            )
        except Refused as refusal:
            raise LinkError(refusal.text) from None
        return await super().open(listener)

    def tell(self, note: Control) -> None:
        departures = self._departures
        if isinstance(note, Greeting):
            departures.set_peer(note.site)
        elif isinstance(note, InterestChange):
            if note.is_first:
                self._unconfirmed = departures.wanted()
                self._until_comparing = super().report().backlog
            for selector in note.changes:
                self._unconfirmed.pop(selector, None)
            departures.set_interest(note.changes)
            self._compare_if_due()
        elif isinstance(note, InterestComplete):
            departures.set_interest(dict.fromkeys(self._unconfirmed, ()))
            self._unconfirmed = {}
        elif isinstance(note, Versions):
            departures.send_newer_retained(note.known)

    def settle(self, serials: list[int]) -> None:
        super().settle(serials)
        if self._until_comparing is not None:
            self._until_comparing -= len(serials)
            self._compare_if_due()

    def report(self) -> SourceReport:
        report = super().report()
        # A retained value may be among what was dropped.
        has_dropped = report.dropped != self._dropped
        if self._until_comparing is None and (self._departures.has_missed_retained() or has_dropped):
            self._dropped, self._until_comparing = report.dropped, report.backlog
        if not report.backlog and self._until_comparing is not None:
            self._until_comparing = 0
            self._compare_if_due()
        return report

    def _pass_on(self, entries: list[Entry]) -> None:
        self._session.note_leaving([entry.message for entry in entries], self._queue)
        super()._pass_on(entries)

    def _compare_if_due(self) -> None:
        if self._is_open and self._until_comparing is not None and self._until_comparing <= 0:
            self._until_comparing = None
            if self._departures.has_retained:
                self._listener.told(AskVersions())

    def _keep_buffer(self) -> None:
        """It has no bindings to keep."""


class _ExchangeDestination(LocalDestination):
    _arrivals: Arrivals | None = None
    _grace: asyncio.TimerHandle | None = None

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        destination_info = await super().open(listener, store, unsettled)
        try:
            self._arrivals = self._session.arrivals(self._spec.exchange or "", buffer_name(self._site, self._spec.link))
        except Refused as refusal:
            raise LinkError(refusal.text) from None
        return destination_info

    def tell(self, note: Control) -> None:
        options = self._spec.federating or Federating()
        if self._arrivals is None or not self._is_open:
            return
        if isinstance(note, Greeting):
            self._want(
                {} if options.only_replies else self._arrivals.watch(note.site, options.patterns, self._want), True
            )
            self._grace = self._broker.clock.call_at(self._broker.started_at + GRACE_MS, self._end_grace)
        elif isinstance(note, AskVersions) and (known := self._arrivals.versions(options.patterns)) is not None:
            self._listener.told(Versions(known))

    def close(self) -> None:
        super().close()
        if self._arrivals is not None:
            self._arrivals.close()
        if self._grace is not None:
            self._grace.cancel()

    def _obstacle(self, message: Message) -> str:
        if (
            message.federation_header is not None and message.federation_header.kind is FederationKind.REPLY
        ):  # it keeps its own exchange
            return self._session.obstacle(message, True)
        return super()._obstacle(message)

    def _publish_inbound(self, message: Message) -> PublishResult:
        assert self._arrivals is not None
        return self._arrivals.take(message)

    def _want(self, changes: Changes, is_first: bool = False) -> None:
        rest = iter(changes.items())
        while (part := dict(islice(rest, _SELECTORS_PER_NOTE))) or is_first:
            self._listener.told(InterestChange(part, is_first))
            is_first = False

    def _end_grace(self) -> None:
        self._listener.told(InterestComplete())


class _QueueSource(LocalSource):
    """Served only when no consumer here has room, and only as far as one over there has."""

    _priority = LAST_RESORT
    _window = 0
    _room = 0

    def set_credit(self, window: int) -> None:
        self._window = window
        super().set_credit(window)
        self._claimant.subscription.set_prefetch(min(window, self._room))

    def tell(self, note: Control) -> None:
        if isinstance(note, Credit):
            self._room = note.messages
            self._claimant.subscription.set_prefetch(min(self._window, self._room))

    def _pass_on(self, entries: list[Entry]) -> None:
        way = buffer_name(self._site, reply_link(self._spec.link))
        self._session.note_leaving([entry.message for entry in entries], way)
        super()._pass_on(entries)


class _QueueDestination(LocalDestination):
    _end_watch: Callable[[], None] | None = None
    _told_room = -1
    _is_due = False

    def tell(self, note: Control) -> None:
        if isinstance(note, Greeting) and self._is_open and self._end_watch is None:
            self._end_watch = self._session.watch_room(self._spec.queue or "", self._room_changed)
            self._tell_room()

    def send(self, deliveries: list[Delivery]) -> None:
        super().send(deliveries)
        # Ahead of the answer, which waits for a commit: else the source would fill the same room again.
        self._tell_room()

    def close(self) -> None:
        super().close()
        if self._end_watch is not None:
            self._end_watch()
            self._end_watch = None

    def _publish_inbound(self, message: Message) -> PublishResult:
        outcome = super()._publish_inbound(message)
        if outcome in (PublishResult.ROUTED, PublishResult.DUPLICATE):  # only now has its reply address been judged
            self._session.note_arriving(message, buffer_name(self._site, reply_link(self._spec.link)))
        return outcome

    def _room_changed(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._tell_room)

    def _tell_room(self) -> None:
        self._is_due = False
        if not self._is_open:
            return
        try:
            room = min(self._session.free_room(self._spec.queue or ""), _MOST_ROOM)
        except Refused as refusal:
            self._is_open = False
            self._listener.failed(LinkError(refusal.text))
            return
        if room != self._told_room:
            self._told_room = room
            self._listener.told(Credit(room))
