"""Sending dead letters on at least once: into all of their queues, or into a backlog until they can go.

A backlog is a queue of its own, which is paged like any other. Its letters go on in order, so one whose target is full
holds up those behind it. One that has no route does not: a single unbound key would stop the letters of every other key
for good. Such letters are passed over, and form the front of the queue. When a change gives one of them a route, the
work begins again from the front.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Final, Protocol

from msgspec import Struct

from broker.model.dead_letter import addressed, queues_in_cycle
from broker.model.message import Message, size_of
from broker.model.settings import QueueSettings
from broker.queues.queue import Queue
from broker.routing.exchange import Exchange, Place, Route
from broker.routing.federate import VhostFederation
from broker.routing.publish import PublishPipeline, PublishResult
from broker.routing.router import Router
from broker.runtime.context import Context
from broker.store.pages import Entry
from broker.streams.stream import Stream

_SHOWN_BYTES: Final = 100
_FIRST_BATCH: Final = 16
_MOST_PER_BATCH: Final = 512
_BYTES_PER_BATCH: Final = 1 << 20
_MOST_ADDRESS_BYTES: Final = 64 << 10
_ADDRESS_OVERHEAD: Final = 200
# Reading all again on a mere suspicion of a route is followed by a rest that is so many times as long.
_REST_FACTOR: Final = 4


class DeadLetterHost(Protocol):
    """The vhost, as dead-lettering sees it."""

    name: str
    version: int
    router: Router
    exchanges: dict[str, Exchange]
    federation: VhostFederation
    pipeline: PublishPipeline

    def set_queue(self, name: str, settings: QueueSettings) -> Queue: ...
    def delete_queue(self, queue: Queue) -> int: ...


class Full(Struct, frozen=True):
    """The letter can go once this place has room."""

    reason: str
    place: Place
    is_still_full: Callable[[], bool]


class Unrouted(Struct, frozen=True):
    """The letter can go only after a change to exchanges, queues or bindings."""

    reason: str
    # If these alone decide whether it has a route: its key, and the queues that it must not go back to.
    address: tuple[bytes, frozenset[str]] | None = None


def send(
    vhost: DeadLetterHost, letter: Message, settings: QueueSettings, keep: bool, has_waited: bool
) -> Full | Unrouted | None:
    """None if it has gone. A backlog is not poured into live subscribers, who would drop most of it."""
    letter, avoid = addressed(letter, settings), frozenset(queues_in_cycle(letter))
    address = None if letter.more_keys else (letter.key, avoid)
    exchange = vhost.exchanges.get(letter.exchange)
    if exchange is None:
        return Unrouted(f"there is no exchange {letter.exchange!r}", address)
    route, places = targets(vhost, exchange, letter, avoid)
    for place in places:
        if _never_fits(place, letter):
            return Unrouted(f"{place.place} cannot hold a message of {len(letter.body)} bytes")
    for place in places:
        if (is_full := _fullness(place, letter, has_waited)) is not None:
            return Full(f"{place.place} is full", place, is_full)
    if places or not has_waited:
        outcome = vhost.pipeline.publish_dead_letter(exchange, letter, keep, True, avoid)
        if outcome is PublishResult.ROUTED or outcome is PublishResult.DUPLICATE:
            return None
        if outcome is PublishResult.REFUSED:
            return Unrouted(f"a queue behind exchange {exchange.name!r} refused them")
    if route.queues and not places:
        return Unrouted(f"they would circle back to {route.queues[0].place} for ever", address)
    key = letter.key[:_SHOWN_BYTES].decode(errors="backslashreplace")
    if exchange.name:
        return Unrouted(f"no binding of exchange {exchange.name!r} leads the key {key!r} to a queue", address)
    return Unrouted(f"there is no queue {key!r}", address)


def targets(
    vhost: DeadLetterHost, exchange: Exchange, letter: Message, avoid: Collection[str]
) -> tuple[Route, list[Place]]:
    """Its route, and the queues, streams and federation buffers on it that it may enter. Nothing changes."""
    route = vhost.router.route_of(exchange, letter)
    buffers = vhost.federation.buffers_for(route.federated_exchanges, letter, False)
    return route, [place for place in (*route.queues, *buffers) if place.name not in avoid]


def _never_fits(place: Place, letter: Message) -> bool:
    if not place.may_refuse:
        return False
    size, max_bytes = len(letter.body), place.settings.max_bytes
    if isinstance(place, Stream):
        if place.is_too_large(letter) or not place.settings.discard_new:
            return place.is_too_large(letter)
        size = size_of(letter)
    return max_bytes is not None and size > max_bytes


def _fullness(place: Place, letter: Message, has_waited: bool) -> Callable[[], bool] | None:
    """If it is full, a cheap test of whether that may still be so, which keeps no message in memory."""
    if isinstance(place, Stream):
        stream, held = place, (place.count, place.size)
        return None if stream.has_room(letter) else lambda: (stream.count, stream.size) == held
    is_full = partial(_is_full, place, len(letter.body), has_waited)
    return is_full if is_full() else None


def _is_full(queue: Queue, size: int, has_waited: bool) -> bool:
    """One that drops its oldest follows that rule, but a backlog comes no faster than its consumers make room."""
    waits_for_consumers = has_waited and queue.backlog.count > 0 and bool(queue.consumers.members)
    return (queue.may_refuse or waits_for_consumers) and not queue.has_room(size)


class DeadLetterBacklog:
    """One queue's dead letters that cannot go on yet."""

    def __init__(self, context: Context, vhost: DeadLetterHost, queue: Queue) -> None:
        self.queue = queue
        self._context = context
        self._vhost = vhost
        self._version = vhost.version
        self._settings = queue.settings
        self._exchange = self._find_exchange()
        self._counts = self._count()
        self._full: Full | None = None  # what holds up the first that is not passed over
        self._why_held = ""
        self._is_sending = False
        self._rests_until = 0
        self._passed = 0
        self._why_passed = ""
        # Those of the letters that were passed over, so that most changes can be judged without reading them.
        self._addresses: set[tuple[bytes, frozenset[str]]] = set()
        self._address_bytes = 0
        self._lacks_addresses = False
        self._may_have_route = False
        self._starts = 0

    def reason(self) -> str:
        """As last known."""
        return self._why_held or self._why_passed

    def may_be_overtaken(self) -> bool:
        """Whether all that wait are known to have no route."""
        self._review(False)
        return self._passed == self.queue.backlog.count and not (self._is_sending or self._may_have_route)

    def hold(self, letter: Message, obstacle: Full | Unrouted | None) -> None:
        """Without an obstacle, it has not been tried since it must follow those that wait."""
        self._review(False)
        self._vhost.pipeline.enqueue(self.queue, letter, True, False, 0)
        self._counts = self._count()
        if obstacle is not None:
            self._meet(obstacle)
        self._start()

    def go_on(self) -> None:
        """Called several times a second. It reads nothing unless something has changed."""
        self._review(True)
        if self._full is not None and not self._full.is_still_full():
            self._set_full(None)
        self._start()

    def close(self) -> None:
        self._set_full(None)

    def _count(self) -> tuple[int, int]:
        return self.queue.backlog.count, self.queue.delivered

    def _find_exchange(self) -> Exchange | None:
        return self._vhost.exchanges.get(self.queue.settings.dead_letter_exchange or "")

    def _review(self, with_other_sites: bool) -> None:
        """Take in what others have changed. What other sites want changes without a new version of the vhost."""
        is_readdressed = self._settings is not self.queue.settings or self._exchange is not self._find_exchange()
        if is_readdressed or self._counts != self._count():  # an operator may have taken some out
            self._start_over()
        elif self._version != self._vhost.version:
            self._version = self._vhost.version
            self._set_full(None)
            self._may_have_route |= self._lacks_addresses
            self._try_addresses(True)
        elif with_other_sites and self._vhost.federation.downstreams:
            self._try_addresses(False)

    def _try_addresses(self, has_changed: bool) -> None:
        if (exchange := self._exchange) is None:
            return
        for key, avoid in self._addresses:
            _, places = targets(self._vhost, exchange, Message(exchange.name, key, b""), avoid)
            if key not in exchange.routes:  # the router caches a route if the key alone decides it
                self._may_have_route |= has_changed or bool(places)
            elif places:
                self._start_over()
                return

    def _start_over(self) -> None:
        self._version, self._settings, self._counts = self._vhost.version, self.queue.settings, self._count()
        self._exchange = self._find_exchange()
        self._passed = self._address_bytes = 0
        self._lacks_addresses = self._may_have_route = False
        self._addresses = set()
        self._starts += 1
        self._set_full(None)

    def _meet(self, obstacle: Full | Unrouted) -> None:
        if isinstance(obstacle, Full):
            self._set_full(obstacle)
            self._why_held = obstacle.reason
            return
        if not self._passed:
            self._why_passed = obstacle.reason
        self._passed += 1
        address = obstacle.address
        if address in self._addresses:
            return
        if address is None or self._address_bytes > _MOST_ADDRESS_BYTES:
            self._lacks_addresses = True
        else:
            self._addresses.add(address)
            self._address_bytes += _ADDRESS_OVERHEAD + len(address[0]) + sum(map(len, address[1]))

    def _set_full(self, full: Full | None) -> None:
        if self._full is not None and isinstance(place := self._full.place, Queue):
            place.unwatch(self._room_changed)
        self._full = full
        if full is not None and isinstance(full.place, Queue):
            full.place.watch(self._room_changed)

    def _room_changed(self) -> None:
        if self._full is not None and not self._full.is_still_full():
            self._set_full(None)
            self._start()

    def _start(self) -> None:
        if self._is_sending:
            return
        if self._may_have_route:
            if self._context.clock.now() < self._rests_until:
                return
            self._start_over()
        if self._has_work():
            self._is_sending = True
            self._context.spawn(self._send_all())

    def _has_work(self) -> bool:
        return self._full is None and self._passed < self.queue.backlog.count

    async def _send_all(self) -> None:
        context, backlog, count = self._context, self.queue.backlog, _FIRST_BATCH
        began = context.clock.now()
        while self._has_work():
            starts, waited = self._starts, backlog.count
            entries = await self.queue.browse(self._passed).next(count, _BYTES_PER_BATCH)
            await backlog.at_rest()
            self._review(False)
            if starts != self._starts:
                continue
            if not entries:
                self._meet(Unrouted("they cannot be read from the store"))
                self._passed = waited
            self._send(backlog.still_waiting(entries))
            count = min(count * 2, _MOST_PER_BATCH)
            await context.journal.committed()
        self._is_sending = False
        self._why_held = "" if self._full is None else self._full.reason
        now = context.clock.now()
        self._rests_until = now + _REST_FACTOR * (now - began)

    def _send(self, entries: list[Entry]) -> None:
        """Nothing waits between a letter's arriving and its leaving, so both are in one commit."""
        gone = []
        for entry in entries:
            obstacle = send(self._vhost, entry.message, self._settings, True, True)
            if obstacle is None:
                gone.append(entry)
            else:
                self._meet(obstacle)
                if isinstance(obstacle, Full):
                    break
        if gone:
            self.queue.backlog.withdraw(gone)
            self._counts = self._count()
