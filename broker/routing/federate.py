"""One vhost's part in federation: which buffers a message also enters, and whether one that arrives is new."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from broker.federation import reply_routes, seen
from broker.federation.outbound import DOWNSTREAM_RECORD, INTEREST_RECORD, Downstream, FederatedExchange
from broker.federation.reply_routes import Address, ReplyRoutes, reply_address
from broker.model.federation import DownstreamRecord, InterestPath, has_passed
from broker.model.message import FederationHeader, FederationKind, Message
from broker.model.settings import TOPIC_EXCHANGE, Federating
from broker.queues.queue import Queue
from broker.routing.retained import Retained
from broker.routing.router import Router
from broker.runtime.context import Context
from broker.store.records import Records

_RETURNS: Final = "returns"
_ASKED: Final = "asked"
_MOST_NEWS: Final = 128  # a batch that is refused is looked through again from its next message


class Arrival(Enum):
    """Whether a message from another site has been here before."""

    NEW = "new"
    REPEAT = "repeat"
    SHORTER = "shorter"  # a repeat with fewer hops, which may get further than the first
    UNKNOWN = "unknown"  # older than what is remembered


class VhostFederation:
    """The federated exchanges of one vhost, with their downstreams and the routes back for replies."""

    def __init__(self, context: Context, vhost: str, router: Router, retained: Retained) -> None:
        self.federated_exchanges: dict[str, FederatedExchange] = {}  # by exchange, which may come and go
        self.downstreams: dict[str, Downstream] = {}  # by buffer
        self.returns = ReplyRoutes(
            context.clock, context.records, vhost, _RETURNS, router.uncache
        )  # with the buffer to each origin
        self.asked = ReplyRoutes(
            context.clock, context.records, vhost, _ASKED, lambda _: None
        )  # with the buffers that carried a request
        self._context = context
        self._state = context.journal.state
        self.vhost = vhost
        self._router = router
        self._retained = retained
        router.return_addresses = self.returns.links

    def federated(self, exchange: str) -> FederatedExchange:
        if exchange not in self.federated_exchanges:
            self.federated_exchanges[exchange] = FederatedExchange(
                self._context.records, self._context.site, self.vhost, exchange
            )
            self._retained.keeps_tombstones |= exchange == TOPIC_EXCHANGE
            if exchange in self._router.exchanges:
                self._router.exchanges[exchange].federate(self.federated_exchanges[exchange])
                self._router.changed()
        return self.federated_exchanges[exchange]

    def open_downstream(self, buffer: str, exchange: str, options: Federating) -> Downstream:
        """What its receiver was last known to want still holds."""
        downstream = self.downstreams.get(buffer)
        if downstream is not None and (downstream.record.exchange, downstream.record.options) == (exchange, options):
            return downstream
        selectors, peer = ({}, "") if downstream is None else (dict(downstream.selectors), downstream.record.peer)
        self.close_downstream(buffer)
        downstream = self.add_downstream(buffer, DownstreamRecord(exchange, options, peer))
        downstream.federated.save(downstream)
        downstream.federated.set_interest(downstream, selectors)
        return downstream

    def add_downstream(self, buffer: str, record: DownstreamRecord) -> Downstream:
        federated = self.federated(record.exchange)
        downstream = self.downstreams[buffer] = federated.downstreams[buffer] = Downstream(federated, buffer, record)
        return downstream

    def close_downstream(self, buffer: str) -> None:
        if (downstream := self.downstreams.pop(buffer, None)) is not None:
            downstream.federated.remove(downstream)

    def buffers_for(
        self, federated_exchanges: Sequence[FederatedExchange], message: Message, is_retained: bool
    ) -> list[Queue]:
        queues = self._router.queues
        return [
            queues[downstream.name]
            for federated in federated_exchanges
            for downstream in federated.wanting(message, is_retained)
            if downstream.may_take(message) and downstream.name in queues
        ]

    def buffers_back(self, address: Address, message: Message) -> list[Queue]:
        """Toward the sites from which requests with this reply address came."""
        downstreams = (self.downstreams.get(name) for name in dict.fromkeys(self.returns.links[address].values()))
        queues = self._router.queues
        return [
            queues[each.name]
            for each in downstreams
            if each and each.name in queues and not has_passed(message, each.record.peer)
        ]

    def stamped(self, message: Message) -> Message:
        """With the serial that it is about to get, so that an origin's serials form runs."""
        header = message.federation_header
        if header is not None and header.store:
            return message
        return replace(
            message,
            federation_header=FederationHeader(
                self._state.store_id, self._state.last_serial + 1, header.hops if header else 0
            ),
        )

    def note_retained(
        self, federated_exchanges: Sequence[FederatedExchange], message: Message, was_refused: bool
    ) -> None:
        """The value keeps its serial for a later snapshot, also if no queue has used that up."""
        state, header = self._state, message.federation_header
        if header is not None and (header.store, header.serial) == (
            state.store_id,
            state.last_serial + 1,
        ):
            state.last_serial += 1
        for buffer in self.buffers_for(federated_exchanges, message, True) if was_refused else ():
            self.downstreams[buffer.name].lacks_retained |= buffer.may_refuse

    def judge(self, federated: FederatedExchange, message: Message) -> Arrival:
        header = message.federation_header
        if header is None or not header.store:
            return Arrival.NEW
        hops = federated.seen.hops_of(header.store, header.serial)
        if header.kind is FederationKind.SNAPSHOT:
            # A value that finds no room stays news, and would be delivered at each connection and round each ring.
            is_new = self._retained.is_news(message) and (hops == seen.UNSEEN or self._retained.has_room(message))
            return Arrival.NEW if is_new else Arrival.REPEAT
        if hops == seen.UNSEEN:
            return Arrival.NEW
        if hops == seen.FORGOTTEN:
            return Arrival.UNKNOWN
        # A retained value crosses unasked, so no interest tells of the limits ahead of it.
        may_get_further = header.hops < hops and (message.version is not None or federated.counts_hops)
        return Arrival.SHORTER if may_get_further else Arrival.REPEAT

    def end_of_news(self, federated: FederatedExchange, messages: list[Message], which: range) -> int:
        """Up to where these need no judging: they came one way, and each is later than all from their origin."""
        start, first = which.start, messages[which.start].federation_header
        if first is None or first.kind is not FederationKind.PUBLISH or has_passed(messages[start], self._context.site):
            return start
        store, hops, path, last = first.store, first.hops, messages[start].path, federated.seen.highest(first.store)
        for at in range(start, end := min(which.stop, start + _MOST_NEWS)):
            message = messages[at]
            header = message.federation_header
            if header is None or message.version is not None or message.retain or message.path != path:
                return at
            serial = header.serial
            if serial <= last or header.store != store or header.hops != hops or header.kind is not first.kind:
                return at
            last = serial
        return end

    def remember(self, federated: FederatedExchange, message: Message) -> None:
        header = message.federation_header
        if header is not None and header.store and header.hops:
            federated.seen.add(header.store, header.serial, header.hops)

    def note_leaving(self, message: Message, buffer: str) -> None:
        if (address := reply_address(message)) is not None:
            self.asked.note(address, buffer, buffer)

    def note_arriving(self, message: Message, way_back: str) -> None:
        if (address := reply_address(message)) is not None:
            self.returns.note(address, message.origin, way_back)

    def pass_time(self, now: int) -> None:
        self.returns.expire(now)
        self.asked.expire(now)


def restore_federation(records: Records, federation_of: Callable[[str], VhostFederation]) -> None:
    for (vhost, buffer), record in records.take_decoded(DOWNSTREAM_RECORD, tuple[str, str], DownstreamRecord):
        federation_of(vhost).add_downstream(buffer, record)
    interest = records.take_decoded(INTEREST_RECORD, tuple[str, str, bytes], tuple[InterestPath, ...])
    for (vhost, buffer, selector), paths in interest:
        if (downstream := federation_of(vhost).downstreams.get(buffer)) is not None:
            downstream.federated.set_interest(downstream, {selector: paths}, save=False)
    for key, value in records.take(seen.RECORD_KIND).items():
        vhost, exchange, store, number = msgpack.decode(key, type=tuple[str, str, str, int])
        federation_of(vhost).federated(exchange).seen.restore(store, number, value)
    routes = records.take_decoded(reply_routes.RECORD_KIND, tuple[str, str, bytes], tuple[int, dict[str, str]])
    # By the time in each, so that the oldest is forgotten first.
    for (vhost, purpose, queue), (noted_at, links) in sorted(routes, key=lambda route: route[1][0]):
        federation = federation_of(vhost)
        (federation.returns if purpose == _RETURNS else federation.asked).restore(queue, noted_at, links)
