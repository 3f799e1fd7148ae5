"""A sender's count of what it has delivered, and when it lets the receiver drop the receipts."""

from collections.abc import Callable
from functools import partial
from typing import Final

from adapters.site import frames
from adapters.site.already_received import AlreadyReceived
from adapters.site.batches import Rows
from adapters.site.channel import Channel
from adapters.site.linked_site import LinkedSite
from adapters.site.parked import ParkedSerials
from broker.api import DeliveredLog
from broker.model.history import History

# With so many receipts to drop, the receiver is told with the next packet, and with so many at once.
_RECEIPTS_ALONG: Final = 64
_RECEIPTS_NOW: Final = 1024
_RECEIPTS_UNCOVERED: Final = 1024  # so many may wait for a floor


class Settlement:
    """Brings the log's count level with the receiver's, and tells that how far it is durable.

    `history` says what the source has finished with, and `parked` which of that the receiver has not got.
    """

    def __init__(
        self,
        peer: LinkedSite,
        channel: Channel,
        log: DeliveredLog,
        position: frames.Position,
        history: Callable[[], History | None],
        parked: ParkedSerials,
    ) -> None:
        self.received = AlreadyReceived(position)
        self.inherited: set[int] = set()  # unsettled here, so their receipts must stay
        self._peer = peer
        self._broker = peer.broker
        self._channel = channel
        self._log = log
        self._position = position
        self._history = history
        self._parked = parked
        self._last_counted = -1  # a serial
        self._planned = self._durable = self._told = position.settled
        self._durable_history: History | None = None
        self._told_floors = position.floors
        self._told_parked = ParkedSerials(position.parked)

    @property
    def counts_fewer(self) -> bool:
        return self._log.record.count < self._position.count

    def count(self, position: int, rows: Rows) -> None:
        """These follow `position`."""
        self._log.add(position, rows.serials, rows.addresses, rows.sizes, rows.stamps)
        self._last_counted = rows.serials[-1]

    def catch_up(self) -> None:
        """Our count passes only what has left the source and is not owed.

        Else the receiver would drop a receipt that is still needed, or its restore count as lost what comes again.
        """
        if self.counts_fewer and not (self.inherited or self._log.owed):
            history = self._history()
            if history is None or not self.received.is_ahead_of(history):
                self._log.catch_up(self._position.count)

    def plan(self) -> None:
        """If enough receipts can go, the receiver is told so after the next commit."""
        count = self._log.record.count
        if count - self._planned < _RECEIPTS_ALONG or self.inherited:
            return
        history = self._history()
        # A receipt is needed until a floor covers it. Floors may never do so, as beside a consumer, hence the bound.
        is_lagging = history is not None and (
            history.may_bring(self._last_counted) or self.received.is_ahead_of(history)
        )
        if is_lagging and count - self._planned < _RECEIPTS_UNCOVERED:
            return
        self._planned = count
        self._broker.after_commit(partial(self._stored, count, history))

    def _stored(self, count: int, history: History | None) -> None:
        self._durable, self._durable_history = count, history
        if count - self._told >= _RECEIPTS_NOW:
            self._tell()
        else:
            self._peer.connection.along(self._tell)

    def _tell(self) -> None:
        if self._durable > self._told:
            history, floors, self._told = self._durable_history, None, self._durable
            if history is not None:
                known = self._told_floors.spans if self._told_floors.source == history.source else []
                floors = frames.Floors(history.source, [span for span in history.done if span not in known])
                self._told_floors = frames.Floors(history.source, history.done)
            if (parked := self._parked.unknown_to(self._told_parked)) is not None:
                self._told_parked.add(parked)
            settled = frames.Settled(self._broker.durable_commits, self._told, floors, parked)
            self._channel.send(settled, is_awaited=False)
