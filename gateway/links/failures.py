"""What becomes of the messages that a link does not get through, and what the trace is told of them all."""

from collections.abc import Container, Iterable
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, Nack, NackReason, SourceInfo
from broker.broker import Broker
from broker.model.message import FederationKind
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.trace_ids import traced_id
from broker.queues.dead_letter import PARKED_BY
from broker.runtime import trace_log
from gateway.links.dedup import REPEAT
from gateway.links.replays import direction_of
from gateway.links.rewrite import Action, Stop
from gateway.links.state import LinkState
from gateway.routes.model import Shovel, Unroutable

REPLY_MARK: Final = " reply"  # after the direction in `PARKED_BY`


class FailureHandler:
    """For one transfer. `replays` are the serials of messages that were parked before, and so must not be dropped."""

    def __init__(
        self, broker: Broker, shovel: Shovel, ledger: LinkState, supply: SourceInfo, replays: Container[int]
    ) -> None:
        self.peer = ""  # where the destination is
        self._trace = broker.context.trace
        self._shovel = shovel
        self._ledger = ledger
        self._source_site = supply.place.site
        self._store = supply.store or broker.store_id
        self._replays = replays

    def sent(self, rewritten: list[Delivery]) -> None:
        names = [parcel.message.id for parcel in rewritten]
        self._trace.note(trace_log.SENT, self._shovel.vhost, names, link=self._shovel.name, peer=self.peer)

    def settled(self, parcels: Iterable[Delivery]) -> None:
        names = [traced_id(parcel.message, parcel.serial, self._store) for parcel in parcels]
        self._trace.note(trace_log.SETTLED, self._shovel.vhost, names, link=self._shovel.name)

    def stop(self, parcel: Delivery, stop: Stop) -> None:
        if stop is REPEAT:
            self._ledger.count_duplicate()
            self._note(trace_log.DUPLICATE, parcel)
        elif stop.action is Action.PARK or parcel.serial in self._replays:
            self._park(parcel, stop.reason)
        else:
            self._ledger.drop(stop.reason, is_routine=stop.reason == "echo")
            self._note(trace_log.DROPPED, parcel, stop.reason)

    def befell(self, parcel: Delivery, mishap: Nack) -> None:
        to, reason = self._shovel.destination, mishap.text or mishap.reason.value
        if mishap.reason is NackReason.DUPLICATE:
            self._ledger.tally.duplicates += 1
            self._note(trace_log.DUPLICATE, parcel, peer=self.peer)
        elif (
            mishap.reason is NackReason.UNROUTABLE
            and to.unroutable is Unroutable.DROP
            and parcel.serial not in self._replays
        ):
            is_routine = to.exchange == TOPIC_EXCHANGE or self._shovel.federating is not None
            self._ledger.drop("unroutable", is_routine)
            if self._shovel.federating is None:
                self._ledger.count_unheard()
            self._note(trace_log.DROPPED, parcel, reason)
        else:
            self._park(parcel, reason)

    def _park(self, parcel: Delivery, reason: str) -> None:
        message = parcel.message
        if not message.id:  # it keeps the id that it has had, or would have had, beyond this link
            message = replace(message, minted=traced_id(message, parcel.serial, self._store))
        direction = direction_of(self._shovel)
        if direction and message.tour is not None and message.tour.errand is FederationKind.REPLY:
            direction += REPLY_MARK
        if direction or PARKED_BY in (message.added or ()):
            message = replace(message, added={**(message.added or {}), PARKED_BY: direction})
        self._ledger.park(message, self._source_site, reason)

    def _note(self, kind: int, parcel: Delivery, reason: str = "", peer: str = "") -> None:
        name = traced_id(parcel.message, parcel.serial, self._store)
        self._trace.note(kind, self._shovel.vhost, (name,), link=self._shovel.name, peer=peer, reason=reason)
