"""What an operator is shown of a running broker. Looking changes nothing, and does not count as use of a queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from itertools import takewhile
from typing import Any, Final

from msgspec import Struct

from broker.broker import Broker
from broker.inspect.turns import READ, VIEWED, gathered
from broker.model.settings import BUILT_IN_EXCHANGES, Binding, ExchangeSettings, QueueSettings, Use
from broker.model.stream_settings import STREAM, StreamInfo, StreamSettings
from broker.queues.queue import Queue
from broker.queues.subscription import ConsumeOptions
from broker.routing.dead_lettering import Waiting
from broker.routing.exchange import Exchange
from broker.routing.vhost import Vhost, identity
from broker.session.link_session import Depth
from broker.session.session import Session
from broker.store.dedup import DedupWindow
from broker.store.pages import Entry
from broker.streams.stream import Stream

_OF_A_STREAM: Final = QueueSettings(kind=STREAM, keep_all=True)


class Totals(Struct):
    """The counts of a vhost or of the site. The last three are sums over the queues that exist now."""

    queues: int = 0
    exchanges: int = 0
    connections: int = 0
    consumers: int = 0
    ready: int = 0
    ready_bytes: int = 0
    unacknowledged: int = 0
    published: int = 0
    delivered: int = 0
    acknowledged: int = 0


class QueueView(Struct, frozen=True, gc=False):
    """A queue or a stream at one moment."""

    vhost: str
    name: str
    settings: QueueSettings  # in effect
    given: QueueSettings | StreamSettings  # by a client or the route file
    is_from_file: bool
    ready: int
    ready_bytes: int
    oldest_ms: int  # 0 while it is empty
    consumers: int
    published: int  # since the site started, as are the next three
    delivered: int = 0
    acknowledged: int = 0
    dropped: dict[str, int] = {}  # by cause
    unacknowledged: int = 0
    use: Use = Use.NONE
    number: int = 0  # a later queue has a higher one
    dead_letters: int = 0  # that died here, and wait to go on
    is_federated: bool = False  # it collects for the other end of a federation
    stream: StreamInfo | None = None  # if it is one

    @property
    def messages(self) -> int:
        return self.ready + self.unacknowledged


Listed = Queue | QueueView  # outside this module, only its name may be read


class ExchangeView(Struct, frozen=True):
    """An exchange at one moment."""

    vhost: str
    name: str
    settings: ExchangeSettings
    given: ExchangeSettings
    is_from_file: bool
    is_federated: bool
    is_in_use: bool  # it has a binding, from it or to it, or a federation collects from it


class BindingView(Struct, frozen=True, gc=False):
    """A binding, and whether the route file declares it."""

    vhost: str
    binding: Binding
    is_from_file: bool


class ConnectionView(Struct, frozen=True):
    """A lasting connection of a client or of another site."""

    name: str
    protocol: str
    user: str
    vhost: str
    address: str
    client: str
    is_tls: bool
    is_websocket: bool
    since_ms: int  # by the wall clock
    consumers: int
    properties: dict[str, Any]


class ConsumerView(Struct, frozen=True):
    """A subscription to a queue, or a stream's reader."""

    vhost: str
    queue: str
    tag: str
    options: ConsumeOptions
    unacknowledged: int
    is_active: bool  # false while it waits behind a queue's single consumer
    connection: ConnectionView | None  # None for the site's own links, and for a pull over HTTP


def vhosts(broker: Broker) -> list[str]:
    """Those that admit clients, or still hold something."""
    return sorted(
        name
        for name, vhost in broker._vhosts.items()
        if name in broker.served or vhost.queues or vhost.streams or len(vhost.exchanges) > len(BUILT_IN_EXCHANGES)
    )


async def queues_in_turns(broker: Broker, vhost: str | None = None) -> AsyncIterator[tuple[Vhost, list[Queue]]]:
    """The queues that exist at the call, and still do when their turn comes."""
    in_turn = 0
    for each, found in [(each, list(each.queues.values())) for each in _chosen(broker, vhost)]:
        for start in range(0, len(found), READ):
            some = found[start : start + READ]
            if (in_turn := in_turn + len(some)) > READ:
                in_turn = len(some)
                await asyncio.sleep(0)
            yield each, [queue for queue in some if not queue.is_deleted]


def connection_count(broker: Broker, vhost: str | None = None) -> int:
    return sum(1 for session in _sessions(broker, vhost) if session.login.peer is not None)


async def totals(broker: Broker, vhost: str | None = None, sees: Callable[[str, str], bool] | None = None) -> Totals:
    """`sees` gets the vhost and the name of each queue, and says whether it counts."""
    exchanges = sum(len(each.exchanges) for each in _chosen(broker, vhost))
    total = Totals(connections=connection_count(broker, vhost), exchanges=exchanges)
    async for each, some in queues_in_turns(broker, vhost):
        if sees is not None:
            some = await gathered((found if sees(each.name, found.name) else None for found in some), VIEWED)
        total.queues += len(some)
        for found in some:
            total.consumers += len(found.consumers.members)
            total.ready += found.backlog.count
            total.ready_bytes += found.backlog.size
            total.unacknowledged += found.unsettled
            total.published += found.published
            total.delivered += found.delivered
            total.acknowledged += found.acknowledged
    return total


def with_messages(broker: Broker, vhost: str, names: Collection[str]) -> list[str]:
    """Those of these queues that exist and are not empty."""
    found = map(broker._vhosts[vhost].queues.get, names) if vhost in broker._vhosts else ()
    return [each.name for each in found if each is not None and (each.backlog.count or each.unsettled)]


def queues(broker: Broker, vhost: str | None = None, prefix: str | tuple[str, ...] = "") -> Iterator[QueueView]:
    now = broker.clock.now()
    return (
        queue_view(each, found, now)
        for each in _chosen(broker, vhost)
        for name, found in each.queues.items()
        if name.startswith(prefix)
    )


def queue_names(broker: Broker, vhost: str) -> list[str]:
    return [name for each in _chosen(broker, vhost) for name in each.queues]


def has_queue(broker: Broker, vhost: str, name: str) -> bool:
    return vhost in broker._vhosts and name in broker._vhosts[vhost].queues


def listed(broker: Broker, vhost: str) -> list[Listed]:
    """Its queues and streams, for a list that is too long to hold a view of each."""
    return [
        *(found for each in _chosen(broker, vhost) for found in each.queues.values()),
        *streams_as_queues(broker, vhost),
    ]


def view_of(broker: Broker, found: Listed) -> QueueView:
    """As it is now, or was when it was deleted."""
    if isinstance(found, QueueView):
        return found
    return queue_view(broker._vhosts[found._host.name], found, broker.clock.now())


def queues_since(broker: Broker, vhost: str, number: int) -> Iterator[tuple[str, int]]:
    """The name and number of each queue that was made after the one with this number, newest first. 0 gives all."""
    newer = list(takewhile(lambda found: found.number > number, reversed(broker._vhosts[vhost].queues.values())))
    return ((found.name, found.number) for found in newer)


def queue(broker: Broker, vhost: str, name: str) -> QueueView | None:
    each = broker._vhosts.get(vhost)
    return queue_view(each, each.queues[name], broker.clock.now()) if each and name in each.queues else None


def stream(broker: Broker, vhost: str, name: str) -> QueueView | None:
    each = broker._vhosts.get(vhost)
    return _stream_view(vhost, each.streams[name], broker.clock.wall()) if each and name in each.streams else None


def queue_or_stream(broker: Broker, vhost: str, name: str) -> QueueView | None:
    return queue(broker, vhost, name) or stream(broker, vhost, name)


async def peek(broker: Broker, queue: QueueView, start: int, count: int) -> list[Entry]:
    """Its waiting messages from this position on, in the order of delivery."""
    return await broker._vhosts[queue.vhost].queues[queue.name].peek(start, count)


def streams_as_queues(broker: Broker, vhost: str | None = None) -> Iterator[QueueView]:
    """As RabbitMQ lists them: all that one holds counts as ready. `queues` and `totals` leave them out."""
    now = broker.clock.wall()
    return (_stream_view(each.name, found, now) for each in _chosen(broker, vhost) for found in each.streams.values())


def stream_readers(broker: Broker, vhost: str | None = None, name: str | None = None) -> Iterator[ConsumerView]:
    return (
        ConsumerView(each.name, stream.name, reader.name, ConsumeOptions(), reader.unacknowledged, True, None)
        for each in _chosen(broker, vhost)
        for stream in each.streams.values()
        if name in (None, stream.name)
        for reader in stream.info().readers
    )


def stream_backlogs(broker: Broker) -> Iterator[tuple[str, Depth]]:
    """By claimant, what each link has yet to move from a stream."""
    for vhost in broker._vhosts.values():
        for cursor in vhost.cursors.all():
            if cursor.stream is not None and cursor.stream is vhost.streams.get(cursor.stream_name):
                count, oldest_ms = cursor.backlog_in(cursor.stream)
                yield cursor.owner, Depth(count, 0, oldest_ms, cursor.missed)


def link_position(broker: Broker, vhost: str, claimant: str, stream: str) -> int | None:
    """The sequence number at which a link would go on, if it has read this stream before."""
    cursors = (cursor for each in _chosen(broker, vhost) for cursor in each.cursors.all())
    return next((cursor.next for cursor in cursors if (cursor.owner, cursor.stream_name) == (claimant, stream)), None)


def waiting_dead_letters(broker: Broker) -> Iterator[Waiting]:
    return (held for vhost in broker._vhosts.values() for held in vhost.dead_letters.waiting())


async def dedup_windows(broker: Broker) -> list[tuple[str, str, str, DedupWindow]]:
    """Each after the kind, the vhost and the name of what has it."""
    found = [
        (kind, vhost.name, name, owner.dedup)
        for vhost in broker._vhosts.values()
        for kind, owners in (("exchange", vhost.exchanges), ("stream", vhost.streams))
        for name, owner in owners.items()
        if owner.dedup is not None
    ]
    async for vhost, some in queues_in_turns(broker):
        found += [("queue", vhost.name, each.name, each.dedup) for each in some if each.dedup is not None]
    return found


def exchanges(broker: Broker, vhost: str | None = None) -> Iterator[ExchangeView]:
    return (_exchange_view(each, found) for each in _chosen(broker, vhost) for found in each.exchanges.values())


def exchange_names(broker: Broker, vhost: str) -> list[str]:
    return [name for each in _chosen(broker, vhost) for name in each.exchanges]


def exchange(broker: Broker, vhost: str, name: str) -> ExchangeView | None:
    each = broker._vhosts.get(vhost)
    return _exchange_view(each, each.exchanges[name]) if each and name in each.exchanges else None


def bindings(broker: Broker, vhost: str, source: str | None = None) -> Iterator[BindingView]:
    """Those that there are now. It may be read in turns."""
    sources = (found for each in _chosen(broker, vhost) for found in each.exchanges.values())
    edges = [edge for found in sources if source in (None, found.name) for edge in found.bindings.values()]
    return (BindingView(vhost, edge.binding, edge.is_from_file) for edge in edges)


def is_bound_by_file(broker: Broker, vhost: str, binding: Binding) -> bool:
    source = broker._vhosts[vhost].exchanges.get(binding.source) if vhost in broker._vhosts else None
    edge = None if source is None else source.bindings.get(identity(binding))
    return edge is not None and edge.is_from_file


def bindings_to(broker: Broker, vhost: str, name: str, to_exchange: bool = False) -> list[BindingView]:
    each = broker._vhosts[vhost]
    target = each.exchanges.get(name) if to_exchange else each.queues.get(name) or each.streams.get(name)
    return [BindingView(vhost, edge.binding, edge.is_from_file) for edge in each.edges_to(target)] if target else []


def consumers(broker: Broker, vhost: str | None = None, queue: str | None = None) -> Iterator[ConsumerView]:
    for session in _sessions(broker, vhost):
        held = [
            (subscription, name)
            for subscription, name in session.subscriptions.items()
            if subscription.is_active and queue in (None, name)
        ]
        connection = _connection_view(session) if held else None
        for subscription, name in held:
            options, round_robin = subscription.options, broker._vhosts[session.vhost_name].queues[name].consumers
            tag = options.tag or options.claimant or session.login._authorizer.client
            is_active = round_robin.may_serve(subscription)
            yield ConsumerView(session.vhost_name, name, tag, options, len(subscription.held), is_active, connection)


def connections(broker: Broker, vhost: str | None = None) -> Iterator[ConnectionView]:
    return (view for session in _sessions(broker, vhost) if (view := _connection_view(session)) is not None)


def close_connection(broker: Broker, name: str, reason: str) -> bool:
    """False if there is none of that name."""
    for session in broker.sessions:
        if session.login.peer is not None and _connection_name(session) == name:
            session.login.dismiss(reason)
            return True
    return False


def _chosen(broker: Broker, vhost: str | None) -> list[Vhost]:
    return [broker._vhosts[name] for name in (vhosts(broker) if vhost is None else [vhost]) if name in broker._vhosts]


def _sessions(broker: Broker, vhost: str | None) -> list[Session]:
    return [session for session in broker.sessions if vhost is None or session.vhost_name == vhost]


def _exchange_view(vhost: Vhost, found: Exchange) -> ExchangeView:
    federated = found.federated
    is_in_use = bool(found.bindings or vhost.edges_to(found) or (federated and federated.downstreams))
    return ExchangeView(
        vhost.name, found.name, found.settings, found.given, found.is_from_file, federated is not None, is_in_use
    )


def queue_view(vhost: Vhost, found: Queue, now: int) -> QueueView:
    stamp = found.oldest_stamp() if found.backlog.count or found.unsettled else None
    dead_letters = vhost.dead_letters.held_for(found.name)
    return QueueView(
        vhost.name,
        found.name,
        found.settings,
        found.given,
        found.is_from_file,
        found.backlog.count,
        found.backlog.size,
        0 if stamp is None else max(now - stamp, 0),
        len(found.consumers.members),
        found.published,
        found.delivered,
        found.acknowledged,
        dict(found.dropped) if found.dropped else {},
        found.unsettled,
        found.use,
        found.number,
        0 if dead_letters is None else dead_letters.backlog.count,
        found.name in vhost.federation.downstreams,
    )


def _stream_view(vhost: str, stream: Stream, now: int) -> QueueView:
    info = stream.info()
    age = max(now - info.first_time_us // 1000, 0) if info.messages else 0
    counts = info.messages, info.bytes, age, len(info.readers), info.last
    return QueueView(vhost, info.name, _OF_A_STREAM, stream.given, info.is_from_file, *counts, stream=info)


def _connection_name(session: Session) -> str:
    """An address comes round again, so the number keeps a late request from closing a newer connection."""
    peer = session.login.peer
    assert peer is not None
    return f"{peer.address} -> {peer.protocol} ({session.login.number})"


def _connection_view(session: Session) -> ConnectionView | None:
    peer = session.login.peer
    if peer is None:
        return None
    return ConnectionView(
        _connection_name(session),
        peer.protocol,
        session.identity.user,
        session.vhost_name,
        peer.address,
        peer.client,
        peer.is_tls,
        peer.is_websocket,
        session.login.since_ms,
        sum(1 for subscription in session.subscriptions if subscription.is_active),
        peer.properties or {},
    )
