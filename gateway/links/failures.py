"""What becomes of the messages that a link cannot deliver."""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from adapters.link.contract import Delivery, Nack, NackReason, SiteSender, SourceInfo
from adapters.link.steps import Stop, StopAction
from broker.api import Broker
from broker.model.dead_letter import PARKED_BY, REPLY_MARK
from broker.model.message import FederationKind
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.trace import traced_id
from gateway.links.dedup import REPEAT
from gateway.links.replays import direction_of
from gateway.links.rewrite import EXPIRED
from gateway.links.state import LinkState
from gateway.routes.model import Shovel, Unroutable


class FailureHandler:
    """Parks, drops and counts what one transfer cannot deliver, and records it in the trace.

    `replays` are the serials of messages that were parked before, and so must not be dropped.
    """

    def __init__(
        self, broker: Broker, shovel: Shovel, link_state: LinkState, source_info: SourceInfo, replays: Container[int]
    ) -> None:
        self.peer = ""  # where the destination is
        self.site: SiteSender | None = None  # if that is another site
        self._trace = broker.link_trace(shovel.vhost, shovel.name)
        self._shovel = shovel
        self._link_state = link_state
        self._source_site = source_info.place.site
        self._store = source_info.store or broker.store_id
        self._replays = replays
        self._is_copy = source_info.place.exchange is not None

    def sent(self, rewritten: list[Delivery]) -> None:
        self._trace.sent([delivery.message.id or self._name(delivery) for delivery in rewritten], self.peer)

    def settled(self, deliveries: Iterable[Delivery]) -> None:
        self._trace.settled([traced_id(delivery.message, delivery.serial, self._store) for delivery in deliveries])

    def stop(self, delivery: Delivery, stop: Stop) -> None:
        if stop is REPEAT:
            self._link_state.count_duplicate()
            self._trace.duplicate(self._name(delivery))
        elif stop.action is StopAction.PARK or delivery.serial in self._replays:
            self._park(delivery, stop.reason)
        else:
            self._link_state.drop(stop.reason, stop.is_routine)
            self._trace.dropped(self._name(delivery), stop.reason)

    def nacked(self, delivery: Delivery, nack: Nack) -> None:
        to, reason = self._shovel.destination, nack.text or nack.reason.value
        if nack.reason is NackReason.DUPLICATE:
            counters = self._link_state.counters
            counters.duplicates, counters.moved_unmarked = counters.duplicates + 1, counters.moved
            self._trace.duplicate(self._name(delivery), self.peer)
        elif nack.reason is NackReason.EXPIRED:
            self.stop(delivery, EXPIRED)
        elif (
            nack.reason is NackReason.UNROUTABLE
            and to.unroutable is Unroutable.DROP
            and delivery.serial not in self._replays
        ):
            is_routine = to.exchange == TOPIC_EXCHANGE or self._shovel.federating is not None
            self._link_state.drop("unroutable", is_routine)
            if self._shovel.federating is None:
                self._link_state.count_unheard()
            self._trace.dropped(self._name(delivery), reason)
        else:
            self._park(delivery, reason)

    def _park(self, delivery: Delivery, reason: str) -> None:
        message = delivery.message
        if not message.id:  # it keeps the id that it has had, or would have had, beyond this link
            message = replace(message, minted=self._name(delivery))
        direction = direction_of(self._shovel)
        if (
            direction
            and message.federation_header is not None
            and message.federation_header.kind is FederationKind.REPLY
        ):
            direction += REPLY_MARK
        if direction or PARKED_BY in (message.added or ()):
            message = replace(message, added={**(message.added or {}), PARKED_BY: direction})
        self._link_state.park(message, self._source_site, reason)
        if self.site is not None:
            self.site.parked(delivery.serial)

    def _name(self, delivery: Delivery) -> bytes:
        header = delivery.message.federation_header
        if header is not None and header.store and self._shovel.federating is not None and self._is_copy:
            return traced_id(delivery.message, header.serial, header.store)
        return traced_id(delivery.message, delivery.serial, self._store)
