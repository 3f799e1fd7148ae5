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
from adapters.link.control import (
    Control,
    Credit,
    Greeting,
    InterestChange,
    InterestComplete,
    RetainedAnswer,
    RetainedDigest,
    RetainedOffer,
)
from adapters.link.local.comparing import Comparing
from adapters.link.local.queue import LocalDestination, LocalSource
from broker.api import LAST_RESORT, Arrivals, Departures, Entry, PublishResult
from broker.model.errors import Refused
from broker.model.federation import Changes
from broker.model.message import FederationKind, Message
from broker.model.names import buffer_name
from broker.model.settings import Federating

# After a start, the site's earlier interest still holds this long, for its subscribers to come back.
GRACE_MS: Final = 60_000
_SELECTORS_PER_CHANGE: Final = 500
_MOST_CREDIT: Final = 65_536


def reply_link(link: str) -> str:
    """The link that carries the replies to a federated queue's messages."""
    return f"{link}.replies"


class FederatedExchangeSource(LocalSource):
    """Reads the buffer in which an exchange puts what the other site is interested in."""

    _departures: Departures
    _unconfirmed: Changes
    # Retained values are compared once the backlog of that moment has passed, since it may hold the newer ones.
    _until_comparing: int | None = None
    _comparing: Comparing | None = None
    _dropped = 0

    async def open(self, listener: SourceListener) -> SourceInfo:
        spec, self._unconfirmed = self._spec, {}
        if self._site:
            self._session.set_buffer(self._queue, spec.buffer, [])
        self._departures = self._session.departures(self._queue, spec.exchange or "", spec.federating or Federating())
        self._comparing = Comparing(self._departures, listener.send_control)
        return await super().open(listener)

    def close(self) -> None:
        super().close()
        self._stop_comparing()

    def receive_control(self, control: Control) -> None:
        departures = self._departures
        if isinstance(control, Greeting):
            departures.set_peer(control.site)
        elif isinstance(control, InterestChange):
            if control.is_first:
                self._stop_comparing()  # its destination has gone
                self._unconfirmed = departures.wanted()
                self._until_comparing = super().report().backlog
            for selector in control.changes:
                self._unconfirmed.pop(selector, None)
            departures.set_interest(control.changes)
            self._compare_if_due()
        elif isinstance(control, InterestComplete):
            departures.set_interest(dict.fromkeys(self._unconfirmed, ()))
            self._unconfirmed = {}
        elif isinstance(control, RetainedAnswer) and self._comparing is not None:
            self._comparing.receive(control)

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
        """One that is under way ends first, or the last keys might never have their turn."""
        comparing, is_due = self._comparing, self._until_comparing is not None and self._until_comparing <= 0
        if self._is_open and is_due and comparing is not None and not comparing.is_running:
            self._until_comparing = None
            if self._departures.has_retained:
                comparing.start(self._compare_if_due)

    def _stop_comparing(self) -> None:
        if self._comparing is not None:
            self._comparing.stop()

    def _keep_buffer(self) -> None:
        """It has no bindings to keep."""


class FederatedExchangeDestination(LocalDestination):
    """Publishes to a federated exchange, and sends this site's interest to the source."""

    _arrivals: Arrivals | None = None
    _grace: asyncio.TimerHandle | None = None

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        destination_info = await super().open(listener, store, unsettled)
        self._arrivals = self._session.arrivals(self._spec.exchange or "", buffer_name(self._site, self._spec.link))
        return destination_info

    def receive_control(self, control: Control) -> None:
        options = self._spec.federating or Federating()
        if self._arrivals is None or not self._is_open:
            return
        if isinstance(control, Greeting):
            watch = self._arrivals.watch
            interest = {} if options.only_replies else watch(control.site, options.patterns, self._send_interest)
            self._send_interest(interest, is_first=True)
            self._grace = self._broker.clock.call_at(self._broker.started_at + GRACE_MS, self._end_grace)
        elif isinstance(control, RetainedDigest):
            differs = self._arrivals.retained_differs(options.patterns, control.first, control.last, control.digest)
            self._listener.send_control(RetainedAnswer(control.number, differs))
        elif isinstance(control, RetainedOffer):
            lacking = self._arrivals.retained_lacking(options.patterns, control.versions)
            self._listener.send_control(RetainedAnswer(control.number, bool(lacking), lacking))

    def close(self) -> None:
        super().close()
        if self._arrivals is not None:
            self._arrivals.close()
        if self._grace is not None:
            self._grace.cancel()

    def _obstacle(self, message: Message) -> str:
        header = message.federation_header
        if header is not None and header.kind is FederationKind.REPLY:  # it keeps its own exchange
            return self._session.obstacle(message, True)
        return super()._obstacle(message)

    def _readdress(self, messages: list[Message]) -> None:
        """The core does that, since a reply keeps its own exchange."""

    def _publish(self, messages: list[Message], which: range) -> list[PublishResult]:
        assert self._arrivals is not None
        return self._arrivals.take_batch(messages, which, self._spec.waits_for_route)

    def _send_interest(self, changes: Changes, is_first: bool = False) -> None:
        rest = iter(changes.items())
        while (part := dict(islice(rest, _SELECTORS_PER_CHANGE))) or is_first:
            self._listener.send_control(InterestChange(part, is_first))
            is_first = False

    def _end_grace(self) -> None:
        self._listener.send_control(InterestComplete())


class FederatedQueueSource(LocalSource):
    """Takes from a federated queue when no consumer here has credit, and only as far as one over there has."""

    _priority = LAST_RESORT
    _window = 0
    _credit = 0

    def set_credit(self, window: int) -> None:
        self._window = window
        super().set_credit(window)
        self._claimant.subscription.set_prefetch(min(window, self._credit))

    def receive_control(self, control: Control) -> None:
        if isinstance(control, Credit):
            self._credit = control.messages
            self._claimant.subscription.set_prefetch(min(self._window, self._credit))

    def _pass_on(self, entries: list[Entry]) -> None:
        replies = buffer_name(self._site, reply_link(self._spec.link))
        self._session.note_leaving([entry.message for entry in entries], replies)
        super()._pass_on(entries)


class FederatedQueueDestination(LocalDestination):
    """Fills a federated queue, and gives the source as much credit as its consumers have."""

    _end_watch: Callable[[], None] | None = None
    _sent_credit = -1
    _is_due = False

    def receive_control(self, control: Control) -> None:
        if isinstance(control, Greeting) and self._is_open and self._end_watch is None:
            self._end_watch = self._session.watch_room(self._spec.queue or "", self._credit_changed)
            self._send_credit()

    def send(self, deliveries: list[Delivery]) -> None:
        super().send(deliveries)
        # Ahead of the answer, which waits for a commit: else the source would fill the same room again.
        self._send_credit()

    def close(self) -> None:
        super().close()
        if self._end_watch is not None:
            self._end_watch()
            self._end_watch = None

    def _publish(self, messages: list[Message], which: range) -> list[PublishResult]:
        outcomes, replies = super()._publish(messages, which), buffer_name(self._site, reply_link(self._spec.link))
        for at, outcome in enumerate(outcomes):
            if outcome in (PublishResult.ROUTED, PublishResult.DUPLICATE):  # only now has its reply address been judged
                self._session.note_arriving(messages[which.start + at], replies)
        return outcomes

    def _credit_changed(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._send_credit)

    def _send_credit(self) -> None:
        self._is_due = False
        if not self._is_open:
            return
        try:
            room = min(self._session.free_room(self._spec.queue or ""), _MOST_CREDIT)
        except Refused as refusal:
            self._is_open = False
            self._listener.failed(LinkError(refusal.text))
            return
        if room != self._sent_credit:
            self._sent_credit = room
            self._listener.send_control(Credit(room))
