"""Putting a published message into the queues and live subscriptions of one vhost, past dedup and length limits."""

import logging
from collections.abc import Callable, Collection
from enum import Enum
from functools import partial
from random import randrange
from typing import Final, cast

from msgspec.structs import replace

from broker.federation.outbound import FederatedExchange
from broker.model.dead_letter import CONFLICT_REASON, PARKED_BY, TOO_LONG, as_parked
from broker.model.memory_cost import memory_cost
from broker.model.message import FederationKind, Message
from broker.model.names import PARKED_SUFFIX, is_buffer
from broker.model.reply_addresses import REPLY_PREFIXES, real_address
from broker.model.settings import TOPIC_EXCHANGE, Conflict, Overflow
from broker.queues.fan_out import WIDE, Copy, FanOuts
from broker.queues.queue import Queue
from broker.routing.exchange import Exchange, LiveSubscription, Place, Route, takes_anything
from broker.routing.federate import Arrival, VhostFederation
from broker.routing.retained import Retained
from broker.routing.router import Router
from broker.runtime import trace_log
from broker.runtime.context import Context
from broker.runtime.trace_log import EXPLAINED, FRESH, RETAINED
from broker.store.dedup import DedupWindow, Seen
from broker.store.dedup_reader import READING_IDS
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.broker")


class PublishResult(Enum):
    """What became of a published message. It is known at once, but told to the publisher only after the commit."""

    ROUTED = "routed"
    UNROUTABLE = "unroutable"  # nobody wanted it
    REFUSED = "refused"  # a queue, or the room for retained messages, is full, or dedup cannot tell now
    DUPLICATE = "duplicate"  # dedup stopped it; to the publisher this is a success


ROUTED: Final = PublishResult.ROUTED
_NO_LISTENERS: Final = Route([])
_CHECKS_PER_COPY: Final = 8  # asking so many queues takes as long as putting a message in one


class _Screening:
    """What the dedup windows on one message's way say. Nothing is recorded until the message is known to stay."""

    def __init__(self, message: Message, site: str, is_new: bool = False) -> None:
        """One that `is_new`, such as a dead letter, has an attempt that no window can know."""
        self.marks: dict[Exchange | Place, tuple[DedupWindow, bytes]] = {}
        self.conflicts: list[Exchange | Place] = []
        self.drops: list[tuple[str, Exchange | Place]] = []  # each with its cause
        self.is_undecided = False  # a window cannot tell now
        self._message = message
        self._is_new = is_new
        self._site = message.origin or site

    def admits(self, place: Exchange | Place) -> bool:
        window = place.dedup
        mark = b"" if window is None else window.mark(self._message, self._site)
        if window is None or not mark:
            return True
        seen = Seen.NEW if self._is_new else window.check(mark)
        if seen is Seen.NEW or (seen is Seen.CONFLICT and window.settings.conflict is Conflict.PASS):
            self.marks[place] = window, mark
            return True
        if seen is Seen.UNKNOWN:
            self.is_undecided = True
        elif seen is Seen.CONFLICT and window.settings.conflict is Conflict.PARK:
            self.conflicts.append(place)
        else:
            self.drops.append(("duplicate" if seen is Seen.REPEAT else "conflict", place))
        return False


class PublishPipeline:
    """Takes a published message through routing, dedup and length limits into its queues."""

    def __init__(
        self,
        context: Context,
        router: Router,
        fan_outs: FanOuts,
        retained: Retained,
        federation: VhostFederation,
        queue_for: Callable[[str], Queue],
        dead_letter: Callable[[Queue, Message, bool, str], None],
    ) -> None:
        self._context = context
        self._state = context.journal.state
        self._trace = context.trace
        self._workload = context.workload
        self._vhost = federation.vhost
        self._router = router
        self._fan_outs = fan_outs
        self._retained = retained
        self._federation = federation
        self._queue_for = queue_for  # creates it if need be
        self._dead_letter = dead_letter
        self._is_burying = self._is_replaying = False
        self.was_undecided = False  # the last refusal was for dedup, which could not tell yet, and not for lack of room

    def publish(self, exchange: Exchange, message: Message, keep: bool, linked: bool) -> PublishResult:
        """`keep` stores a transient message too. `linked` also means all queues or none, and none before the commit."""
        route = exchange.routes.get(message.key)
        if route is None or not route.takes_anything or message.retain or message.more_keys:
            return self._publish_with_care(exchange, message, keep, linked, ())
        if self._retained.subscribers and self._retained.is_awaited(exchange.name, message.key, route.queues):
            return self._publish_with_care(exchange, message, keep, linked, ())
        buffers = (
            self._federation.buffers_for(route.federated_exchanges, message, False)
            if route.federated_exchanges
            else None
        )
        if not buffers:
            return self._put(route.queues, route, message, keep, linked, FRESH)
        queues = route.queues.copy()
        for buffer in buffers:
            if not takes_anything(buffer):
                return self._publish_with_care(exchange, message, keep, linked, ())
            queues.append(buffer)
        return self._put(queues, route, self._federation.stamped(message), keep, linked, FRESH)

    def enqueue(self, queue: Place, message: Message, keep: bool, linked: bool, flags: int = FRESH) -> PublishResult:
        """`flags` are for the trace, here and below."""
        if takes_anything(queue):
            return self._put([queue], _NO_LISTENERS, message, keep, linked, flags)
        screening = _Screening(message, self._context.site, self._is_replaying)
        return self._admit(Route([queue]), [queue], screening, message, keep, linked, (), flags)

    def publish_all(self, exchange: Exchange, messages: list[Message], needs_route: bool) -> list[PublishResult]:
        """A link's batch. It ends with one that finds no room, or with `needs_route` no route, or fills the turn."""
        outcomes: list[PublishResult] = []
        for message in messages:
            outcomes.append(outcome := self.publish(exchange, message, True, True))
            if outcome is not ROUTED and (
                outcome is PublishResult.REFUSED or (needs_route and outcome is PublishResult.UNROUTABLE)
            ):
                break
            if self._workload.is_heavy:
                break
        return outcomes

    def enqueue_all(self, queue: Queue, messages: list[Message]) -> list[PublishResult]:
        """Likewise. They are looked at one by one only for dedup, or if there is no room for them all."""
        if queue.dedup is None and (
            not queue.may_refuse or queue.has_room(sum([len(message.body) for message in messages]), len(messages))
        ):
            queues: list[Place] = [queue]
            for message in messages:
                self._put(queues, _NO_LISTENERS, message, True, True, FRESH)
            return [ROUTED] * len(messages)
        outcomes: list[PublishResult] = []
        for message in messages:
            outcomes.append(outcome := self.enqueue(queue, message, True, True))
            if outcome is PublishResult.REFUSED:
                break
        return outcomes

    def places_of(self, message: Message) -> list[Place]:
        """Where publishing it would store it, if dedup let it pass. Nothing changes."""
        message, federation = _readdress_reply(message), self._federation
        exchange = self._router.exchanges.get(message.exchange)
        if exchange is None:
            return []
        route = self._router.route_of(exchange, message)
        retains, address = message.retain and exchange.name == TOPIC_EXCHANGE, (exchange.name, message.key)
        back = federation.buffers_back(address, message) if address in federation.returns.links else []
        return [*route.queues, *federation.buffers_for(route.federated_exchanges, message, retains), *back]

    def is_undecided(self, message: Message, place: Place | None = None) -> bool:
        """Whether dedup must first read the store, which it then does. It is for `place`, or else for its exchange."""
        if place is None:
            message = _readdress_reply(message)
        screening, exchange = _Screening(message, self._context.site), self._router.exchanges.get(message.exchange)
        if place is not None:
            screening.admits(place)
        elif exchange is not None:
            route = None if message.more_keys else exchange.routes.get(message.key)
            for queue in (route or self._router.find(exchange, message, screening.admits)).queues:
                screening.admits(queue)
        return screening.is_undecided

    def replay(self, target: Exchange | Place, message: Message) -> PublishResult:
        """A parked message, as a new attempt."""
        self._is_replaying = True
        try:
            if isinstance(target, Exchange):
                return self.publish(target, message, True, True)
            return self.enqueue(target, message, True, True, 0)
        finally:
            self._is_replaying = False

    def forward_again(self, federated: FederatedExchange, message: Message) -> PublishResult:
        """To other sites only. It is a new attempt, or the dedup of their links would stop it."""
        buffers = self._federation.buffers_for(
            [federated], message, message.retain and message.exchange == TOPIC_EXCHANGE
        )
        if not all(self._make_room(buffer, message, True) for buffer in buffers if buffer.may_refuse):
            self.was_undecided = False
            return PublishResult.REFUSED
        self._put(
            [*buffers], _NO_LISTENERS, replace(message, attempt=self._state.last_serial + 1), True, True, EXPLAINED
        )
        return PublishResult.DUPLICATE

    def append_new(self, route: Route, stream: Stream, message: Message) -> bool:
        """For a cached route to this stream alone. False, with nothing changed, where `publish` has more to do."""
        if len(route.queues) != 1 or route.queues[0] is not stream or not route.has_only_streams():
            return False
        if message.retain or message.more_keys or (stream.may_refuse and not stream.has_room(message)):
            return False
        window = stream.dedup
        mark = b"" if window is None else window.mark(message, message.origin or self._context.site)
        if window is not None and mark and window.check(mark) is not Seen.NEW:
            return False
        self._put(route.queues, route, message, True, True, FRESH)
        if window is not None and mark:
            window.add(mark)
        return True

    def park(self, owner: str, message: Message, reason: str) -> None:
        """Parking ignores length limits and dedup: it is the last resort."""
        route = Route([self._queue_for(owner + PARKED_SUFFIX)])
        self._trace.note_message(trace_log.PARKED, self._vhost, message, queue=owner + PARKED_SUFFIX, reason=reason)
        self._put(route.queues, route, as_parked(message, reason, self._state.last_serial + 1), True, True, 0)

    def publish_dead_letter(
        self, exchange: Exchange, message: Message, keep: bool, is_whole: bool, avoid: Collection[str]
    ) -> PublishResult:
        was_burying, self._is_burying = self._is_burying, True
        try:
            return self._publish_with_care(exchange, message, keep, is_whole, avoid)
        finally:
            self._is_burying = was_burying

    def _publish_with_care(
        self, exchange: Exchange, message: Message, keep: bool, linked: bool, avoid: Collection[str]
    ) -> PublishResult:
        if message.key.startswith(REPLY_PREFIXES):
            message = _readdress_reply(message)
            exchange = self._router.exchanges[message.exchange]
        screening = _Screening(message, self._context.site, self._is_burying or self._is_replaying)
        route = None if message.more_keys else exchange.routes.get(message.key)
        entered: list[FederatedExchange] = []
        if route is None:
            admits = (
                partial(self._admits_once, exchange, message, screening, entered) if message.federation_header else None
            )
            route = self._router.find(exchange, message, admits or screening.admits)
        retains = message.retain and exchange.name == TOPIC_EXCHANGE and not (screening.drops or screening.conflicts)
        has_room = not retains or self._retained.has_room(message)
        # A link could only stop, and hold up all that follows.
        if not has_room and not self._is_in_transit(message, linked):
            reason, self.was_undecided = "the room for retained messages is full", False
            self._trace.note_message(trace_log.REFUSED, self._vhost, message, exchange=exchange.name, reason=reason)
            return PublishResult.REFUSED
        if retains:
            message = self._retained.versioned(message)
        buffers = (
            self._federation.buffers_for(route.federated_exchanges, message, retains)
            if route.federated_exchanges
            else []
        )
        if buffers or (retains and route.federated_exchanges):
            message = self._federation.stamped(message)
        queues = [*route.queues, *buffers] if buffers else route.queues
        may_go_back = (exchange.name, message.key) in self._federation.returns.links
        flags = (0 if self._is_burying else FRESH) | (EXPLAINED if may_go_back else 0)
        flags |= RETAINED if retains and has_room else 0
        outcome = self._admit(route, queues, screening, message, keep, linked, avoid, flags)
        is_refused = outcome is PublishResult.REFUSED
        # Unless it is all or none, the queues with room have it, and other sites will retain a value.
        is_nowhere = is_refused and (linked or bool(screening.marks) or screening.is_undecided)
        has_passed = outcome is not PublishResult.DUPLICATE and not is_nowhere
        if has_passed and not retains and self._retained.is_awaited(exchange.name, message.key, queues):
            self._retained.note_overtaken(message.key)
        if retains and not is_nowhere:
            if has_room:
                self._retained.set(message, not message.body and any(is_buffer(queue.name) for queue in queues))
            else:
                self._retained.pass_over(message)
            self._federation.note_retained(route.federated_exchanges, message, is_refused)
        if is_refused:
            return outcome
        for federated in entered:
            self._federation.remember(federated, message)
        if retains:
            outcome = ROUTED
        # A queue here goes before another site's of the same name.
        is_answered_here = not exchange.name and outcome is not PublishResult.UNROUTABLE
        if may_go_back and not is_answered_here:
            return self._send_back(message, buffers, outcome)
        return outcome

    def _admits_once(
        self,
        start: Exchange,
        message: Message,
        screening: _Screening,
        entered: list[FederatedExchange],
        exchange: Exchange,
    ) -> bool:
        """A message from another site may reach a second federated exchange both by a binding and by its own link."""
        federated = None if exchange is start else exchange.federated
        if federated is not None and self._federation.judge(federated, message) in (Arrival.REPEAT, Arrival.SHORTER):
            return False
        if not screening.admits(exchange):
            return False
        if federated is not None:
            entered.append(federated)
        return True

    def _send_back(self, reply: Message, already_in: list[Queue], outcome: PublishResult) -> PublishResult:
        reply = self._federation.stamped(reply)
        assert reply.federation_header is not None
        reply = replace(reply, federation_header=replace(reply.federation_header, kind=FederationKind.REPLY))
        for buffer in self._federation.buffers_back((reply.exchange, reply.key), reply):
            if buffer not in already_in and outcome is not PublishResult.DUPLICATE:
                sent = self.enqueue(buffer, reply, True, True, 0)
                if outcome is PublishResult.UNROUTABLE:
                    outcome = sent
                elif sent is PublishResult.REFUSED:
                    self._context.drops.count("no room for a reply", buffer.place)
        return outcome

    def _admit(
        self,
        route: Route,
        queues: list[Place],
        screening: _Screening,
        message: Message,
        keep: bool,
        linked: bool,
        avoid: Collection[str],
        flags: int,
    ) -> PublishResult:
        # A retry after a partial refusal would be a repeat to the exchange, and so never reach the queue that refused.
        is_whole = linked or bool(screening.marks)
        full = []
        if avoid or not route.is_plain:
            if len(queues) >= WIDE:
                self._workload.add(len(queues) // _CHECKS_PER_COPY)
            queues = [queue for queue in queues if queue.name not in avoid and screening.admits(queue)]
            full = [queue for queue in queues if queue.may_refuse and not self._make_room(queue, message, linked)]
            if full and is_whole:
                self._note_full(full, message)
                return PublishResult.REFUSED
            if full:
                refusing = set(full)
                queues = [queue for queue in queues if queue not in refusing]
        if screening.is_undecided:
            self.was_undecided = True
            if not self._is_in_transit(message, linked):  # a link only waits
                self._trace.note_message(trace_log.REFUSED, self._vhost, message, reason=READING_IDS)
            return PublishResult.REFUSED
        has_repeats = bool(screening.drops or screening.conflicts)
        if full or has_repeats:
            flags |= EXPLAINED
        outcome = self._put(queues, route, message, keep or bool(screening.marks), is_whole, flags)
        if outcome is ROUTED:
            for place, (window, mark) in screening.marks.items():
                if place not in full:
                    window.add(mark)
        if has_repeats:
            self._stop_repeats(screening, message)
        if not full:
            return PublishResult.DUPLICATE if has_repeats and outcome is not ROUTED else outcome
        self._note_full(full, message)
        for queue in full:
            if isinstance(queue, Queue) and queue.settings.overflow is Overflow.REJECT_AND_DEAD_LETTER:
                self._dead_letter(queue, message, keep or message.persistent, TOO_LONG)
        return PublishResult.REFUSED

    def _stop_repeats(self, screening: _Screening, message: Message) -> None:
        for cause, place in screening.drops:
            self._context.drops.count(cause)
            queue, exchange = ("", place.name) if isinstance(place, Exchange) else (place.name, "")
            reason = CONFLICT_REASON if cause == "conflict" else ""
            kind = trace_log.DROPPED if reason else trace_log.DUPLICATE
            self._trace.note_message(kind, self._vhost, message, queue=queue, exchange=exchange, reason=reason)
        for place in screening.conflicts:
            added = {**(message.added or {}), PARKED_BY: "exchange" if isinstance(place, Exchange) else "queue"}
            self.park(place.name, replace(message, added=added), CONFLICT_REASON)

    def _note_full(self, queues: list[Place], message: Message) -> None:
        self.was_undecided = False
        for queue in queues:
            self._trace.note_message(trace_log.REFUSED, self._vhost, message, queue=queue.name, reason="it is full")

    def _make_room(self, queue: Place, message: Message, linked: bool) -> bool:
        if isinstance(queue, Stream):
            return queue.has_room(message)
        if not queue.has_room(len(message.body)) and not self._is_burying:
            queue.run()  # a consumer may be about to take what waits
        size = len(message.body)
        return queue.has_room(size) or (
            self._is_in_transit(message, linked) and queue.has_room_in_transit(message.path[-1].link, size)
        )

    def _is_in_transit(self, message: Message, linked: bool) -> bool:
        return linked and bool(message.path) and not self._is_burying

    def _put(
        self, queues: list[Place], route: Route, message: Message, keep: bool, gated: bool, flags: int
    ) -> PublishResult:
        serial = copies = listeners = 0
        if queues:
            self._state.last_serial = serial = self._state.last_serial + 1
            cost, keep = memory_cost(message), keep or message.persistent
            if (copies := len(queues)) < WIDE:
                for queue in queues:
                    queue.put(message, serial, cost, keep, gated)
            else:
                copies = self._fan_out(queues, route, Copy(message, serial, cost, keep, gated))
        if route.live_subscriptions or route.groups:
            listeners = len(route.live_subscriptions) + len(route.groups)
        if copies + listeners > 1:
            self._workload.add(copies + listeners)
        if serial or message.id or message.minted:  # else nobody could ask for it
            self._trace.arrived(self._vhost, message, serial, queues, listeners, flags)
        if not listeners:
            return ROUTED if queues else PublishResult.UNROUTABLE
        if gated:
            self._context.journal.after_commit(partial(self._tell, route, message))
        else:
            self._tell(route, message)
        return ROUTED

    def _fan_out(self, places: list[Place], route: Route, copy: Copy) -> int:
        """Returns how many copies were made at once, which are those for streams."""
        streams = [place for place in places if isinstance(place, Stream)] if route.streams else []
        for stream in streams:
            stream.put(copy.message, copy.serial, copy.cost, copy.keep, copy.gated)
        queues = [place for place in places if isinstance(place, Queue)] if streams else cast(list[Queue], places)
        self._fan_outs.add(queues, copy)
        return len(streams)

    def _tell(self, route: Route, message: Message) -> None:
        for live_subscription in route.live_subscriptions:
            if not _hears(live_subscription, message):
                self._trace.note_message(trace_log.MISSED, self._vhost, message)
        for group in route.groups:
            first = randrange(len(group))
            for step in range(len(group)):
                if _hears(group[(first + step) % len(group)], message):
                    break
            else:
                self._context.drops.count("no member of the group had room", "a group of subscribers")
                self._trace.note_message(trace_log.MISSED, self._vhost, message)


def _hears(live_subscription: LiveSubscription, message: Message) -> bool:
    try:
        return live_subscription.listener(message)
    except Exception:
        log.exception("a delivery failed")
        return False


def _readdress_reply(message: Message) -> Message:
    exchange, key = real_address(message.exchange, message.key)
    if exchange == message.exchange:
        return message
    return replace(message, exchange=exchange, key=key, retain=message.retain and exchange == TOPIC_EXCHANGE)
