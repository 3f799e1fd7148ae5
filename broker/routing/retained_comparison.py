"""How federated sites find the retained values that one lacks: a range of keys at a time, first by a digest."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from broker.model.federation import MOST_OFFERED
from broker.model.message import Message, Version
from broker.routing.retained import WALK_EFFORT, Retained
from broker.routing.retained_search import KeyCheck, fitting
from broker.routing.topic_seeker import TopicSeeker
from broker.store.retained_index import Slot
from broker.store.retained_values import is_same

Offer = list[tuple[bytes, Version]]


class Receiver(Protocol):
    """The other site. It answers by `differs` and `lacking` below."""

    async def differs(self, first: bytes, last: bytes, digest: int) -> bool: ...
    async def lacking(self, offer: Offer) -> list[int]: ...


async def compare(
    retained: Retained,
    patterns: Sequence[bytes],
    allows: KeyCheck,
    receiver: Receiver,
    send: Callable[[list[Message]], Awaitable[None]],
) -> None:
    """Send the values and clears of which the receiver has an older version, or none."""
    seeker, index, values = TopicSeeker(patterns), retained.index, retained.values
    start: bytes | None = b""
    while start is not None:
        await values.load(index, partial(_reserve_a_walk, retained))
        found, start = index.walk(seeker, seeker.rewind(start), MOST_OFFERED, WALK_EFFORT)
        slots = [slot for slot in _current(retained, _with_due_clears(retained, found)) if allows(slot.key)]
        if not slots or not await receiver.differs(slots[0].key, slots[-1].key, _digest(slots)):
            continue
        places = set(await receiver.lacking(_offer(slots)))
        slots = [slot for place, slot in enumerate(slots) if place in places]
        while count := fitting(slots):
            part, slots = slots[:count], slots[count:]
            await values.load(index, partial(_unchanged, retained, part))
            await send(_messages(retained, part))


def differs(retained: Retained, patterns: Sequence[bytes], first: bytes, last: bytes, digest: int) -> bool:
    """Also true if the range has too many keys here to tell at once."""
    seeker = TopicSeeker(patterns)
    found, following = retained.index.walk(seeker, seeker.rewind(first), MOST_OFFERED + 1, 2 * WALK_EFFORT)
    if following is not None and following <= last:
        return True
    return _digest([slot for slot in _current(retained, found) if slot.key <= last]) != digest


def lacking(retained: Retained, patterns: Sequence[bytes], offer: Offer) -> list[int]:
    """The places in the offer of the values that are within the patterns, and newer than those here."""
    seeker = TopicSeeker(patterns)
    seeker.rewind(b"")
    return [
        place
        for place, (key, version) in enumerate(offer)
        if seeker.seek(key) == key and version > retained.version_at(key)
    ]


def _reserve_a_walk(retained: Retained) -> list[Slot]:
    retained.values.spend(WALK_EFFORT)
    return []


def _with_due_clears(retained: Retained, slots: list[Slot]) -> list[Slot]:
    """The sweep may not yet have come to a value that has expired and leaves a clear."""
    now = retained.context.clock.now()
    due = [slot for slot in slots if slot.hides_older and slot.expires <= now]
    if not due:
        return slots
    retained.expire(due)
    return [found for slot in slots if (found := retained.index.get(slot.key)) is not None]


def _current(retained: Retained, slots: list[Slot]) -> list[Slot]:
    now = retained.context.clock.now()
    return [slot for slot in slots if slot.clock >= 0 and not 0 < slot.expires <= now]


def _unchanged(retained: Retained, slots: list[Slot]) -> list[Slot]:
    """A value that has changed since it was offered is in the link's buffer already."""
    return [slot for slot in _current(retained, slots) if is_same(retained.index.get(slot.key), slot)]


def _messages(retained: Retained, slots: list[Slot]) -> list[Message]:
    found = ((slot, retained.values.at_hand(slot)) for slot in _unchanged(retained, slots))
    return [retained.aged(slot, message) for slot, message in found if message is not None]


def _offer(slots: list[Slot]) -> Offer:
    return [(slot.key, (slot.clock, slot.site)) for slot in slots]


def _digest(slots: list[Slot]) -> int:
    return xxh3_64_intdigest(msgpack.encode(_offer(slots)))
