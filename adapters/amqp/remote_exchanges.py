"""The ends of a federated exchange at another AMQP broker, which needs no plugin for them."""

import asyncio
from typing import Final

from msgspec.structs import replace

from adapters.amqp import remote_topology as topology
from adapters.amqp.remote_connection import Closed
from adapters.amqp.remote_destination import AmqpDestination
from adapters.amqp.remote_history import read_tour, received_entry, with_tour
from adapters.amqp.remote_source import QueueSource
from adapters.amqp.remote_wants import Mirror
from adapters.link.contract import DestinationListener, Fate, Inlet, Mishap, Parcel, Report, SourceListener, Supply
from adapters.link.control import AllTold, Greeting, Note, Wants
from broker.federation.interest import Way
from broker.federation.outbound import has_passed
from broker.model.message import Errand, Message
from broker.model.selectors import EVERYTHING
from broker.model.settings import Federating
from broker.model.topics import TopicTrie

_SNAPSHOT_REASON: Final = "unroutable: the broker keeps no retained values to bring up to date"


class ExchangeSource(QueueSource):
    """Keeps this site's wants as the bindings of its buffer there."""

    _terms: Federating
    _mirror: Mirror
    _patterns: TopicTrie[bytes]
    _changed: asyncio.Event
    _entry: bytes

    async def open(self, listener: SourceListener) -> Supply:
        supply = await super().open(listener)
        return replace(supply, place=replace(supply.place, site=self._connection.site))

    def tell(self, note: Note) -> None:
        if isinstance(note, Wants):
            self._mirror.take(note)
        elif isinstance(note, AllTold):
            self._mirror.end_grace()
        self._changed.set()

    def report(self) -> Report:
        report = super().report()
        return replace(report, trouble=report.trouble or self._mirror.warning)

    async def _bind(self, buffer: topology.Buffer, exchange: str) -> str:
        connection, url = self._connection, self._connection.url
        self._terms, self._patterns, self._changed = self._spec.federating or Federating(), TopicTrie(), asyncio.Event()
        for pattern in self._terms.patterns:
            self._patterns.add(pattern, pattern)
        self._entry = received_entry(str(url), connection.cluster, url.vhost, exchange)
        is_direct = await topology.is_direct(connection, exchange)
        self._mirror = Mirror(self._home.site, exchange, self._terms, is_direct, buffer.known())
        buffer.want(self._mirror.bindings())
        self._in_background(self._follow_wants(buffer))
        return ""

    async def _follow_wants(self, buffer: topology.Buffer) -> None:
        while await self._changed.wait():
            self._changed.clear()
            try:
                await buffer.set_bindings(self._mirror.bindings())
            except Closed as refusal:  # the poll tries again
                self._trouble = str(refusal)

    def _hand_over(self, parcels: list[Parcel]) -> None:
        passing: list[Parcel] = []
        stopped: list[int] = []
        for parcel in parcels:
            message = parcel.message
            read_tour(message, self._entry)
            if cause := self._obstacle(message):
                self._home.drops.count(cause)
                stopped.append(parcel.serial)
                continue
            if not message.id and message.tour is not None and not message.tour.store:  # no serial names it
                message.minted = b"%b-%x" % (self._home.site.encode(), parcel.serial)
            passing.append(parcel)
        if passing:
            super()._hand_over(passing)
        self.settle(stopped)

    def _obstacle(self, message: Message) -> str:
        terms, tour = self._terms, message.tour
        if has_passed(message, self._home.site):
            return "echo"
        if tour is not None and terms.max_hops is not None and tour.hops >= terms.max_hops:
            return "max_hops"
        if terms.patterns and not any(map(self._patterns.match, (message.key, *message.more_keys))):
            return "outside the pattern"
        return ""


class ExchangeDestination(AmqpDestination):
    """The bindings there cannot be seen, so it wants all that the link's pattern lets through."""

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> Inlet:
        inlet = await super().open(listener, store, unsettled)
        return replace(inlet, place=replace(inlet.place, site=self._connection.site))

    def tell(self, note: Note) -> None:
        if isinstance(note, Greeting) and self._listener is not None:
            wants_all = not (self._spec.federating or Federating()).only_replies
            self._listener.told(Wants({EVERYTHING: (Way((self._connection.site,)),)} if wants_all else {}, True))
            self._listener.told(AllTold())

    def send(self, parcels: list[Parcel]) -> None:
        snapshots = [parcel.serial for parcel in parcels if _errand(parcel.message) is Errand.SNAPSHOT]
        super().send([parcel for parcel in parcels if _errand(parcel.message) is not Errand.SNAPSHOT])
        self._answer([], [Mishap(serial, Fate.UNROUTABLE, _SNAPSHOT_REASON) for serial in snapshots])

    def _outgoing(self, message: Message) -> tuple[bytes, bytes, bytes]:
        key, message_id, properties = super()._outgoing(message)
        return key, message_id, properties if _errand(message) is Errand.REPLY else with_tour(message, properties)


def _errand(message: Message) -> Errand:
    return Errand.PUBLISH if message.tour is None else message.tour.errand
