"""Sending a dead letter on at least once: into all of its queues, or into none and with the reason."""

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
from broker.streams.stream import Stream

_SHOWN_BYTES: Final = 100


class DeadLetterHost(Protocol):
    """The vhost, as dead-lettering sees it."""

    name: str
    version: int
    router: Router
    exchanges: dict[str, Exchange]
    federation: VhostFederation
    pipeline: PublishPipeline

    def set_queue(self, name: str, settings: QueueSettings) -> Queue: ...
    def ensure_queue(self, name: str) -> Queue: ...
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
