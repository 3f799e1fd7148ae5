"""Parked messages on their way back through their link: a second source, which is always a queue at this site."""

from collections.abc import Callable
from dataclasses import dataclass

from adapters.link.contract import Delivery
from adapters.link.local.queue import QueueClaim
from adapters.link.specs import REPLAY_SERIALS
from broker.api import Broker, CancelReason, ConsumeOptions, Entry, LinkSession
from broker.model.errors import Refused
from broker.model.names import REPLAY_CLAIMANT, REPLAY_SUFFIX
from gateway.routes.model import Shovel


def direction_of(shovel: Shovel) -> str:
    """Only a federation has two."""
    return "" if shovel.federating is None else "out" if shovel.source.remote is None else "in"


def replay_queue(shovel: Shovel) -> str:
    direction = direction_of(shovel)
    return f"{shovel.name}{REPLAY_SUFFIX}{'-' if direction else ''}{direction}"


@dataclass(eq=False, repr=False)
class Replays:
    """Feeds one transfer from its link's replay queue. It claims what it passes on, as a local source does."""

    _broker: Broker
    _shovel: Shovel
    _arrived: Callable[[list[Delivery]], None]
    _gone: Callable[[list[int]], None]

    def __post_init__(self) -> None:
        self.held: set[int] = set()  # by the serials of their deliveries
        self._session: LinkSession | None = None
        self._claimant: QueueClaim | None = None
        self._claimants: list[QueueClaim] = []  # with those of queues that were deleted while they held something
        self._window = 0
        self.before_arrival: Callable[[], None] = lambda: None

    def open(self) -> None:
        """Unless its queue is yet to be made, or is being read already."""
        queue, vhost = replay_queue(self._shovel), self._shovel.vhost
        if self._claimant is not None or not self._broker.admin(vhost).has_queue(queue):
            return
        self._session = self._session or self._broker.connect_site(vhost)
        claimant = QueueClaim(self._broker, self._broker.after_commit, self._pass_on, self._lost, self._ended)
        options = ConsumeOptions(0, claimant=f"{REPLAY_CLAIMANT}/{self._shovel.name}")
        try:
            claimant.open(self._session, queue, options, keeps_messages=True)
        except Refused:  # a client has it to itself; the next replay tries again
            return
        self._claimant = claimant
        self._claimants.append(claimant)
        self.held.update([serial + REPLAY_SERIALS for serial in claimant.subscription.held])
        claimant.set_credit(self._window)

    def set_credit(self, window: int) -> None:
        self._window = window
        for claimant in self._claimants:
            claimant.set_credit(window)

    def page_out(self) -> None:
        """As for a `LocalSource`, and so is `put_first`."""
        for claimant in self._claimants:
            claimant.page_out()

    def put_first(self, serial: int) -> None:
        for claimant in self._claimants:
            claimant.put_first(serial - REPLAY_SERIALS)

    def settle(self, serials: list[int]) -> list[int]:
        """Returns those that are not replays."""
        own = [serial for serial in serials if serial in self.held]
        if not own:
            return serials
        others = [serial for serial in serials if serial not in self.held]
        self.held.difference_update(own)
        for claimant in self._claimants:
            claimant.settle([serial - REPLAY_SERIALS for serial in own])
        self._claimants = [each for each in self._claimants if each is self._claimant or each.subscription.held]
        return others

    def close(self) -> None:
        for claimant in self._claimants:
            claimant.close()
        if self._session is not None:
            self._session.close()
        self._session, self._claimant, self._claimants = None, None, []

    def _pass_on(self, entries: list[Entry]) -> None:
        deliveries = [Delivery(entry.serial + REPLAY_SERIALS, entry.message) for entry in entries]
        self.before_arrival()
        self.held.update([delivery.serial for delivery in deliveries])
        self._arrived(deliveries)

    def _ended(self, why: CancelReason) -> None:
        self._claimant = None

    def _lost(self, serials: list[int]) -> None:
        own = [serial + REPLAY_SERIALS for serial in serials]
        self.held.difference_update(own)
        self._broker.after_commit(lambda: self._gone(own) if self._session is not None else None)
