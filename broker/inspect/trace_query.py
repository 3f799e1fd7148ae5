"""Reads from the trace log what happened to one message at this site, as far as the asker may see it."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from broker.access.authorizer import Authorizer
from broker.broker import Broker
from broker.inspect.scope import Scope
from broker.model.dead_letter import DELIVERY_LIMIT, EXPIRED, REJECTED, TOO_LONG
from broker.model.identity import Right
from broker.model.message import Message
from broker.model.names import MQTT_QUEUES, STOMP_SUBSCRIPTIONS
from broker.model.properties import AMQP, MQTT, NATS, STOMP
from broker.model.trace import ANSWERED, MOST_EVENTS, RESTRICTED, Event, Name, SiteTrace, names_for
from broker.runtime import trace_log
from broker.session.session import Session

_NAMED_FOR_CLIENTS: Final = (MQTT_QUEUES, STOMP_SUBSCRIPTIONS)


class TraceScope(Struct, frozen=True):
    """How much of the trace log one asker may see."""

    vhosts: frozenset[str] | None = None  # None is all of them
    is_monitor: bool = True  # it may learn who the consumers are
    _authorizer: Authorizer | None = None  # of a linked site whose user has grants

    @property
    def is_restricted(self) -> bool:
        return self._authorizer is not None

    def has_vhost(self, vhost: str) -> bool:
        return self.vhosts is None or vhost in self.vhosts

    def has_site(self, site: str) -> bool:
        return self._authorizer is None or site == self._authorizer.client

    def has_message(self, exchange: str, key: bytes, sites: tuple[str, str]) -> bool:
        """`sites` are where it was published, and where it last was."""
        authorizer = self._authorizer
        return (
            authorizer is None
            or authorizer.client in sites
            or authorizer.may_hear(exchange, Message(exchange, key, b""))
        )

    def has_queue(self, queue: str, has_message: bool) -> bool:
        """One that it may only fill shows what became of its own messages."""
        return self._authorizer is None or self._authorizer.may_use_queue(None if has_message else Right.READ, queue)

    def shown(self, queue: str) -> str:
        hidden = () if self.is_monitor else _NAMED_FOR_CLIENTS
        return next((f"{prefix}..." for prefix in hidden if queue.startswith(prefix)), queue)


_LONGEST_TEXT: Final = 300
_QUEUES_IN_TEXT: Final = 5
_PROTOCOLS: Final = {AMQP: "AMQP", MQTT: "MQTT", STOMP: "STOMP", NATS: "NATS"}
_DEATHS: Final = {
    EXPIRED: ("expired", "in {}"),
    TOO_LONG: ("overflowed", "from {}, which was full"),
    REJECTED: ("rejected", "by a consumer of {}"),
    DELIVERY_LIMIT: ("rejected", "by {}, as it was delivered too often"),
}
_LEAVING: Final = (
    trace_log.CONSUMED,
    trace_log.ACKNOWLEDGED,
    trace_log.SETTLED,
    trace_log.DIED,
    trace_log.DROPPED,
    trace_log.REPLAYED,
)


class TracedArrival(Struct):
    """A row of the trace log for messages that were routed."""

    vhost: str
    names: list[Name]
    keys: list[bytes]
    exchange: str
    format: int
    origin: str
    last_site: str
    link: str
    queues: list[str]  # the first few
    queue_count: int
    listeners: int
    flags: int


class TraceStep(Struct):
    """Any other row of the trace log."""

    vhost: str
    names: list[Name]
    queue: str
    link: str
    user: str
    reason: str
    peer: str = ""
    exchange: str = ""


class Tracer:
    """Answers what happened to a message at this site, one question at a time."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._reading = asyncio.Lock()

    def scope_of(self, session: Session, is_monitor: bool) -> TraceScope:
        """What a site that has linked in with this session may see, when a monitor asks there or someone else."""
        who = session.identity
        if who.may_monitor and is_monitor and Scope(self._broker, who).is_site_wide:
            return TraceScope()
        authorizer = None if who.grants is None else session.login._authorizer
        return TraceScope(frozenset([session.vhost_name]), False, authorizer)

    async def read(self, message_id: bytes, scope: TraceScope) -> SiteTrace:
        broker = self._broker
        trace = MessageTrace(broker.site, names_for(message_id, broker.store_id), scope)
        async with self._reading:
            return await trace.read(broker._context.trace, self._has_messages)

    def _has_messages(self, vhost: str, name: str) -> bool:
        queue = self._broker._vhosts[vhost].queues.get(name)
        return queue is not None and bool(queue.backlog.count or queue.unsettled)


class MessageTrace:
    """Turns the rows that name one message into events."""

    def __init__(self, site: str, names: list[Name], scope: TraceScope) -> None:
        self._site = site
        self._names = names
        self._scope = scope
        self._first: list[Event] = []
        self._last: deque[Event] = deque(maxlen=MOST_EVENTS // 2)
        self._total = 0
        self._is_visible = not scope.is_restricted  # of the latest arrival
        # By vhost and queue: its copies there, and those of them that a consumer has.
        self._inside: Counter[tuple[str, str]] = Counter()
        self._held: Counter[tuple[str, str]] = Counter()

    async def read(self, source: trace_log.TraceLog, has_messages: Callable[[str, str], bool]) -> SiteTrace:
        """`has_messages` gets a vhost and a queue."""
        since, aged_out = source.since, source.has_aged_out
        await source.search(self._wanted, self._found)
        events, state, notes = [*self._first, *self._last], ANSWERED, []
        if (authorizer := self._scope._authorizer) is not None:
            state = RESTRICTED
            notes.append(f"it shows only what user {authorizer.user!r} may see, and asks no further site")
        if self._total > len(events):
            notes.append(f"{self._total - len(events)} events in the middle are left out")
        waiting = [self._scope.shown(queue) for vhost, queue in self._inside if has_messages(vhost, queue)]
        waiting = waiting[: trace_log.QUEUES_NAMED]
        return SiteTrace(self._site, state, [], since, aged_out, waiting, "; ".join(notes), events)

    def _wanted(self) -> Sequence[Name]:
        return [*self._names, trace_log.EVERY_WAITING] if self._inside else self._names

    def _found(self, at: int, row: list[Any]) -> None:
        kind, *fields = row
        if not self._scope.has_vhost(fields[0]):
            return
        if kind == trace_log.ARRIVED:
            arrival = TracedArrival(*fields)
            keys = Counter([key for name, key in zip(arrival.names, arrival.keys, strict=True) if name in self._names])
            for key, count in keys.items():
                self._arrived(at, arrival, key, count)
        else:
            self._stepped(at, kind, TraceStep(*fields))

    def _arrived(self, at: int, row: TracedArrival, key: bytes, count: int) -> None:
        scope = self._scope
        self._is_visible = scope.has_message(row.exchange, key, (row.origin, row.last_site))
        queues = [queue for queue in row.queues if scope.has_queue(queue, self._is_visible)]
        if not (self._is_visible or queues):
            return
        shown_key = _cut(key.decode(errors="backslashreplace"))
        base = Event(at, row.vhost, "", "", _cut(row.exchange), shown_key, count=count)
        if row.flags & trace_log.FRESH:
            self._add(self._accepted(base, row))
        for queue in queues:
            self._inside[row.vhost, queue] += count
        queues, latest = [scope.shown(queue) for queue in queues], (self._last or self._first or [base])[-1]
        if not row.flags and latest.event == "parked" and queues == [latest.queue]:
            return
        places = [repr(queue) for queue in queues[:_QUEUES_IN_TEXT]]
        if not scope.is_restricted and row.queue_count > len(places):
            places.append(f"{row.queue_count - len(places)} more queues")
        if not scope.is_restricted and row.listeners:
            places.append(f"{row.listeners} subscriber{'' if row.listeners == 1 else 's'}")
        if row.flags & trace_log.RETAINED:
            places.append("the retained values")
        if places or row.queue_count or row.listeners:
            text = f"to {_listed(places)}" if places else "to what this user may not see"
            self._add(replace(base, event="routed", text=text, queues=queues))
        elif not row.flags & trace_log.EXPLAINED:
            lacking = (
                f"no binding of exchange {base.exchange!r} matches the key" if row.exchange else "no queue is named"
            )
            self._add(replace(base, event="unroutable", text=f"as {lacking} {shown_key!r}"))
        if not scope.is_restricted and row.listeners:
            self._add(_heard(at, row.vhost, row.listeners * count))

    def _accepted(self, base: Event, row: TracedArrival) -> Event:
        peer, link = _cut(row.last_site or row.origin), _cut(row.link.partition("/")[2])
        if not peer:
            sender = f"over {_PROTOCOLS[row.format]}" if row.format in _PROTOCOLS else "from a client"
        elif self._scope.has_site(peer):
            sender = f"from {peer}" + (f" by link {link!r}" if link else "")
        else:
            sender, peer, link = "from another site", "", ""
        place = f" at exchange {base.exchange!r}" if row.exchange else ""
        return replace(base, event="accepted", text=f"{sender}{place}, key {base.key!r}", peer=peer, link=link)

    def _stepped(self, at: int, kind: int, row: TraceStep) -> None:
        scope, place = self._scope, (row.vhost, row.queue)
        is_visible = scope.has_queue(row.queue, self._is_visible) if row.queue else self._is_visible
        owner, slash, link = row.link.partition("/")
        if not is_visible or (row.link and not scope.has_site(owner if slash else "")):
            return
        if kind == trace_log.PURGED:
            count = self._inside[place] - self._held[place]
        else:
            count = sum([row.names.count(name) for name in self._names])
        if count <= 0:
            return
        self._follow(kind, place, count)
        if kind == trace_log.MISSED:
            self._take_back_delivery(count)
            return
        event = Event(at, row.vhost, "", "", row.exchange or None, queue=scope.shown(row.queue), count=count)
        event.link, event.peer = (link, owner) if slash else (row.link, _cut(row.peer))
        event.user, event.reason = _cut(row.user) if scope.is_monitor else "", _cut(row.reason)
        if event.peer == self._site:
            event.peer = ""
        event.event, event.text = _words(kind, event)
        self._add(event)

    def _follow(self, kind: int, place: tuple[str, str], count: int) -> None:
        if kind in (trace_log.DELIVERED, trace_log.SENT) and place[1]:
            self._held[place] += count
            self._inside[place] = max(self._inside[place], self._held[place])
        elif kind == trace_log.REQUEUED or kind in _LEAVING:
            self._held[place] = max(self._held[place] - count, 0)
        if kind in _LEAVING or kind == trace_log.PURGED:
            self._inside[place] -= count
            if self._inside[place] <= 0:
                del self._inside[place]

    def _take_back_delivery(self, count: int) -> None:
        """Subscribers without a queue are taken to have heard it, unless a later row says otherwise."""
        for events in (self._last, self._first):
            for index in reversed(range(len(events))):
                event = events[index]
                if event.event == "delivered" and not event.queue:
                    missed = Event(event.at, event.vhost, "dropped", "for a subscriber that did not take it")
                    if event.count > count:
                        events[index] = _heard(event.at, event.vhost, event.count - count)
                        self._add(missed)
                    else:
                        events[index] = missed
                    return

    def _add(self, event: Event) -> None:
        self._total += 1
        if len(self._first) < MOST_EVENTS // 2:
            self._first.append(event)
        else:
            self._last.append(event)


def _words(kind: int, event: Event) -> tuple[str, str]:
    queue, link = f"queue {event.queue!r}", f"link {event.link!r}"
    place = queue if event.queue else link if event.link else f"exchange {event.exchange!r}"
    why = f": {event.reason}" if event.reason else ""
    user = f"user {event.user!r}" if event.user else ""
    if kind in (trace_log.DIED, trace_log.DROPPED) and event.reason in _DEATHS:
        name, text = _DEATHS[event.reason]
        return name, text.format(place) + (
            "; it is gone, as no dead letter is made" if kind == trace_log.DROPPED else ""
        )
    return {
        trace_log.REFUSED: ("refused", f"by {place}{why}"),
        trace_log.DUPLICATE: ("duplicate", f"dropped as a repeat by {event.peer or place}{why}"),
        trace_log.SENT: ("sent", f"to {event.peer or 'this site'} by {link}"),
        trace_log.PARKED: ("parked", f"in {place}{why}"),
        trace_log.REPLAYED: ("replayed", f"from {place} by {user or 'an operator'}{why}"),
        trace_log.DEAD_LETTERED: ("dead_lettered", f"from {queue} to exchange {event.exchange or ''!r}"),
        trace_log.DROPPED: (
            "dropped",
            f"{'from' if event.queue else 'by'} {place}{why}" + (f" ({user})" if user else ""),
        ),
        trace_log.PURGED: ("purged", f"from {queue}" + ("" if event.reason == "purged" else why)),
        trace_log.DELIVERED: ("delivered", f"from {queue} to {user or 'a consumer'}"),
        trace_log.CONSUMED: ("delivered", f"from {queue} to {user or 'a consumer'}, with no acknowledgement to come"),
        trace_log.ACKNOWLEDGED: ("acknowledged", f"by a consumer of {queue}"),
        trace_log.SETTLED: ("settled", f"by {link}" + (f", and so left {queue}" if event.queue else "")),
        trace_log.REQUEUED: ("requeued", f"in {queue}, as its consumer gave it back or left"),
    }[kind]


def _heard(at: int, vhost: str, count: int) -> Event:
    return Event(at, vhost, "delivered", "to a subscriber without a queue", count=count)


def _listed(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
