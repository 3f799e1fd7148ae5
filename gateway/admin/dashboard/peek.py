"""A look at the messages of a queue or a stream, which takes none and marks none as redelivered."""

from contextlib import closing
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from adapters.http.convert import Delivery, to_delivery
from adapters.http.errors import Failure, shown
from adapters.transport.text import id_text
from broker.api import Broker, Entry
from broker.inspect import views
from broker.model.identity import Identity, Right
from broker.model.message import Message
from broker.model.trace_ids import traced_id

BODY_BYTES: Final = 64 << 10
_LONGEST_CHARACTER: Final = 4


class Peeked(Struct):
    id: str  # to trace it by; a stream's message may have none
    size: int
    is_cut: bool  # the message has only the start of its body
    age_seconds: float
    message: Delivery


class Peek(Struct):
    waiting: int
    messages: list[Peeked]


class StreamPeek(Struct):
    held: int
    messages: list[Peeked]  # the newest first
    has_older: bool


async def peek_queue(broker: Broker, who: Identity, vhost: str, name: str, offset: int, count: int) -> Peek:
    with closing(broker.connect(who, vhost)) as session:
        session.check_queue(Right.READ, name)
    queue = views.queue(broker, vhost, name)
    if queue is None:
        raise Failure(404, "not_found", f"no queue {shown(name)} in vhost {shown(vhost)}")
    entries = await views.peek(broker, queue, offset, count)
    return Peek(queue.ready, [_waiting(broker, entry) for entry in entries])


async def peek_stream(
    broker: Broker, who: Identity, vhost: str, name: str, before: int | None, count: int
) -> StreamPeek:
    with closing(broker.connect(who, vhost)) as session:
        stream = session.streams.open(name)
    messages: list[Peeked] = []
    sequence = await stream.newest_before(before or stream.last + 1)
    while sequence and len(messages) < count:
        # One at a time, so that only one whole body is held. Retention may have taken it meanwhile.
        if entry := await stream.get(sequence):
            age_ms = (broker.clock.wall_us() - entry.time_us) // 1000
            messages.append(_describe(entry.message, entry.message.id or entry.message.minted, age_ms))
            messages[-1].message.sequence = sequence
        sequence = await stream.newest_before(sequence)
    return StreamPeek(stream.count, messages, sequence > 0)


def _waiting(broker: Broker, entry: Entry) -> Peeked:
    name = traced_id(entry.message, entry.serial, broker.store_id)
    return _describe(entry.message, name, broker.clock.now() - entry.stamp)


def _describe(whole: Message, name: bytes, age_ms: int) -> Peeked:
    return Peeked(
        id=id_text(name),
        size=len(whole.body),
        is_cut=len(whole.body) > BODY_BYTES,
        age_seconds=max(age_ms, 0) / 1000,
        message=to_delivery(replace(whole, body=_start_of(whole.body))),
    )


def _start_of(body: bytes) -> bytes:
    """Text is cut between characters, so that it stays text."""
    if len(body) <= BODY_BYTES:
        return body
    ends = range(BODY_BYTES, BODY_BYTES - _LONGEST_CHARACTER, -1)
    return body[: next((end for end in ends if body[end] & 0xC0 != 0x80), BODY_BYTES)]
