"""Rebuilding the vhosts, with their queues and streams, from the store at start-up."""

import logging
from collections.abc import Callable
from typing import Final

from msgspec import msgpack

from broker.model.dead_letter import is_parked
from broker.model.effective import is_lasting
from broker.model.names import is_parking
from broker.model.settings import DEFAULT_VHOST, Binding, ExchangeSettings, QueueSettings
from broker.model.stream_settings import StreamSettings
from broker.queues.browser import Browser
from broker.queues.queue import Queue
from broker.routing import retained
from broker.routing.federate import restore_federation
from broker.routing.vhost import BINDING_RECORD, EXCHANGE_RECORD, QUEUE_RECORD, QueueRecord, Vhost
from broker.runtime.context import Context
from broker.store.recovery import recover_pages
from broker.streams.link_cursors import CURSOR_RECORD, CursorRecord
from broker.streams.log import ENDS_RECORD, LogBounds, forget_when_swept
from broker.streams.offsets import MARK_RECORD, PRODUCER, NamedOffset
from broker.streams.stream import STREAM_RECORD, Stream, StreamRecord

log = logging.getLogger("crossdock.store")


async def restore_streams(context: Context, vhost_named: Callable[[str], Vhost]) -> None:
    chunks = await context.chunk_store.recover()
    ends = {int(key): msgpack.decode(value, type=LogBounds) for key, value in context.records.take(ENDS_RECORD).items()}
    streams: dict[int, Stream] = {}
    for key, value in context.records.take(STREAM_RECORD).items():
        (vhost_name, name), record = msgpack.decode(key, type=tuple[str, str]), msgpack.decode(value, type=StreamRecord)
        stream = streams[record.number] = vhost_named(vhost_name).add_stream(name, record)
        stream.log.restore(chunks.pop(record.number, []), ends.pop(record.number, None))
    _restore_marks(context, streams)
    for key, value in context.records.take(CURSOR_RECORD).items():
        (vhost_name, owner), stored = (
            msgpack.decode(key, type=tuple[str, str]),
            msgpack.decode(value, type=CursorRecord),
        )
        vhost = vhost_named(vhost_name)
        vhost.cursors.of(owner, stored).show_in(vhost.streams.get(stored.stream))
    for number in sorted({*chunks, *ends}):
        if number in ends and (ends[number].is_deleted or number not in chunks):
            forget_when_swept(context, number, chunks.get(number, []))
            continue
        vhost, name = vhost_named(DEFAULT_VHOST), f"crossdock.recovered.{number}"
        stream = vhost.add_stream(name, StreamRecord(number, f"{number:x}", context.clock.wall_us(), StreamSettings()))
        stream.log.restore(chunks[number], ends.get(number))
        vhost.set_stream(name, stream.settings)
        log.error("the store has %d messages of no known stream; they are in %s", stream.count, stream.place)


def _restore_marks(context: Context, streams: dict[int, Stream]) -> None:
    marks = [(key, msgpack.decode(value, type=NamedOffset)) for key, value in context.records.take(MARK_RECORD).items()]
    for key, mark in sorted(marks, key=lambda pair: pair[1].turn):
        number, kind, name = msgpack.decode(key, type=tuple[int, str, str])
        if (stream := streams.get(number)) is None:
            context.records.put(MARK_RECORD, key, None)
        else:
            (stream.producers if kind == PRODUCER else stream.positions).restore(name, mark)


_PEEKED: Final = 1024


async def restore(context: Context, vhost_named: Callable[[str], Vhost]) -> None:
    records, named = context.records, msgpack.Decoder(tuple[str, str]).decode
    keyed = msgpack.Decoder(tuple[str, bytes]).decode
    for key, value in records.take(EXCHANGE_RECORD).items():
        vhost_name, name = named(key)
        vhost_named(vhost_name).set_exchange(name, msgpack.decode(value, type=ExchangeSettings), save=False)
    pages = await recover_pages(context.pages)
    passing: list[tuple[Vhost, Queue]] = []
    for key, value in records.take(QUEUE_RECORD).items():
        (vhost_name, name), record = named(key), msgpack.decode(value, type=QueueRecord)
        queue = vhost_named(vhost_name).set_queue(name, record.settings, record.number)
        queue.claims.names = record.claimants
        await queue.restore(pages.pop(record.number, []))
        if is_parking(name) and not is_lasting(queue.settings) and await _has_parked(context, queue):
            passing.append((vhost_named(vhost_name), queue))
    for number, orphans in pages.items():
        vhost = vhost_named(DEFAULT_VHOST)
        queue = vhost.set_queue(f"crossdock.recovered.{number}", QueueSettings(), number)
        await queue.restore(orphans)
        queue.claims.names = [""] * max(queue.claims.waiting, default=0)
        queue.release_claims(lambda *_: True)
        vhost.save_queue(queue)
        log.error("the store has %d messages of no known queue; they are in %s", queue.backlog.count, queue.place)
    await restore_streams(context, vhost_named)
    for key in records.take(BINDING_RECORD):
        vhost_name, encoded = keyed(key)
        vhost, binding = vhost_named(vhost_name), msgpack.decode(encoded, type=Binding)
        name = binding.destination
        has_target = name in vhost.exchanges if binding.to_exchange else name in vhost.queues or name in vhost.streams
        if binding.source in vhost.exchanges and has_target:
            vhost.bind(binding, save=False).is_stored = True
        else:
            records.put(BINDING_RECORD, key, None)
    restore_federation(records, lambda name: vhost_named(name).federation)
    for key, value in records.take(retained.RECORD_KIND).items():
        vhost_named(keyed(key)[0]).retained.restore(value)
    for vhost, queue in passing:
        vhost.make_lasting(queue)


async def _has_parked(context: Context, queue: Queue) -> bool:
    """An earlier version parked in a client's queue as it was. Otherwise such a name is the client's own affair."""
    browser = Browser(context, queue.backlog)
    if queue.unsettled:  # a link has claimed some, which cannot be seen from here
        return True
    entries = await browser.next(_PEEKED)
    while entries and not any(is_parked(queue.name, entry.message) for entry in entries):
        entries = await browser.next(_PEEKED)
    return bool(entries)
