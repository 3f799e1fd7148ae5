"""Rebuilding the vhosts, with their queues and streams, from the store at start-up."""

import logging
from collections.abc import Callable
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from broker.model.dead_letter import is_parked
from broker.model.effective import effective
from broker.model.names import MQTT_QUEUES, SITE_BUFFERS, is_parking, recovered_name
from broker.model.settings import DEFAULT_VHOST, Binding, ExchangeSettings, QueueSettings, Use
from broker.model.stream_settings import StreamSettings
from broker.queues.delivered import DELIVERED_RECORD, DeliveredRecord
from broker.queues.in_doubt import shared
from broker.queues.queue import Queue
from broker.queues.record import QueueRecord
from broker.routing.federate import restore_federation
from broker.routing.retained import restore_retained
from broker.routing.retained_copies import restore_copies
from broker.routing.vhost import BINDING_RECORD, EXCHANGE_RECORD, QUEUE_RECORD, Vhost
from broker.runtime.context import Context
from broker.store.pages import recover_pages
from broker.store.records import Records
from broker.streams.link_cursors import CURSOR_RECORD, CursorRecord
from broker.streams.log import forget_when_swept
from broker.streams.offsets import OFFSET_RECORD, PRODUCER, NamedOffset
from broker.streams.records import BOUNDS_RECORD, STREAM_RECORD, LogBounds, StreamRecord
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.store")

_PEEKED: Final = 1024
_RELEASED_BUFFER_BYTES: Final = 1 << 30  # the bound that release 0.1.0 gave each buffer for which nobody had set one


async def restore(context: Context, vhost_named: Callable[[str], Vhost]) -> None:
    records = context.records
    for (vhost_name, name), settings in records.take_decoded(EXCHANGE_RECORD, tuple[str, str], ExchangeSettings):
        vhost_named(vhost_name).set_exchange(name, settings, save=False)
    pages = await recover_pages(context.pages)
    released: list[tuple[Vhost, Queue, list[int]]] = []
    named, decode_queue = msgpack.Decoder(tuple[str, str]).decode, msgpack.Decoder(QueueRecord).decode
    for row, key, value in records.take_rows(QUEUE_RECORD):
        (vhost_name, name), record = named(key), decode_queue(value)
        queue = vhost_named(vhost_name).set_queue(name, record.settings, record.use, record.number)
        queue.row, queue.claimants, own = row, shared(record.claimants), pages.pop(record.number, [])
        if own and not queue.backlog.restore_dormant(own):
            await queue.restore(own)
        if record.use is None:
            released.append((vhost_named(vhost_name), queue, own))
    for (vhost_name, owner), kept in records.take_decoded(DELIVERED_RECORD, tuple[str, str], DeliveredRecord):
        own = pages.pop(kept.number, [])
        vhost_named(vhost_name).delivered.restore(owner, kept, [context.pages.wake(number) for number in own])
    for number, orphans in pages.items():
        vhost = vhost_named(DEFAULT_VHOST)
        queue = vhost.set_queue(recovered_name(number), QueueSettings(), number=number)
        await queue.restore(orphans)
        queue.claimants = ("",) * max(queue.own_claims().waiting, default=0)
        queue.release_claims(lambda *_: True)
        vhost.save_queue(queue)
        log.error("the store has %d messages of no known queue; they are in %s", queue.backlog.count, queue.place)
    await _restore_streams(context, vhost_named)
    _restore_bindings(records, vhost_named)
    restore_federation(records, lambda name: vhost_named(name).federation)
    for vhost, queue, own in released:
        await _migrate(context, vhost, queue, own)
    await restore_retained(context, lambda name: vhost_named(name).retained)
    restore_copies(context, lambda name: (vhost_named(name).retained_copies, vhost_named(name).queues.values()))


def _restore_bindings(records: Records, vhost_named: Callable[[str], Vhost]) -> None:
    keyed, decode = msgpack.Decoder(tuple[str, bytes]).decode, msgpack.Decoder(Binding).decode
    for row, key, _ in records.take_rows(BINDING_RECORD):
        vhost_name, encoded = keyed(key)
        vhost, binding = vhost_named(vhost_name), decode(encoded)
        name = binding.destination
        has_target = name in vhost.exchanges if binding.to_exchange else name in vhost.queues or name in vhost.streams
        if binding.source in vhost.exchanges and has_target and not (edge := vhost.bind(binding, save=False)).is_stored:
            edge.row = row
        else:
            records.put_row(row, BINDING_RECORD, key, None)


async def _restore_streams(context: Context, vhost_named: Callable[[str], Vhost]) -> None:
    records, chunks = context.records, await context.chunk_store.recover()
    bounds = {int(key): msgpack.decode(value, type=LogBounds) for key, value in records.take(BOUNDS_RECORD).items()}
    streams: dict[int, Stream] = {}
    for (vhost_name, name), record in records.take_decoded(STREAM_RECORD, tuple[str, str], StreamRecord):
        stream = streams[record.number] = vhost_named(vhost_name).add_stream(name, record)
        stream.log.restore(chunks.pop(record.number, []), bounds.pop(record.number, None))
        stream.resume()
    _restore_offsets(records, streams)
    for (vhost_name, owner), stored in records.take_decoded(CURSOR_RECORD, tuple[str, str], CursorRecord):
        vhost = vhost_named(vhost_name)
        vhost.cursors.of(owner, stored).show_in(vhost.streams.get(stored.stream))
    for number in sorted({*chunks, *bounds}):
        if number in bounds and (bounds[number].is_deleted or number not in chunks):
            forget_when_swept(context, number, chunks.get(number, []))
            continue
        vhost, name = vhost_named(DEFAULT_VHOST), recovered_name(number)
        stream = vhost.add_stream(name, StreamRecord(number, f"{number:x}", context.clock.wall_us(), StreamSettings()))
        stream.log.restore(chunks[number], bounds.get(number))
        vhost.set_stream(name, stream.given)
        log.error("the store has %d messages of no known stream; they are in %s", stream.count, stream.place)


def _restore_offsets(records: Records, streams: dict[int, Stream]) -> None:
    offsets = records.take_decoded(OFFSET_RECORD, tuple[int, str, str], NamedOffset)
    for (number, kind, name), offset in sorted(offsets, key=lambda pair: pair[1].turn):
        if (stream := streams.get(number)) is None:
            records.put(OFFSET_RECORD, msgpack.encode((number, kind, name)), None)
        else:
            (stream.producers if kind == PRODUCER else stream.positions).restore(name, offset)


async def _migrate(context: Context, vhost: Vhost, queue: Queue, pages: list[int]) -> None:
    """Release 0.1.0 did not record what the site uses a queue for. That is found out once, and stored."""
    name, given = queue.name, queue.given
    bound = given.max_bytes if given.link_max_bytes is None else given.link_max_bytes
    if name.startswith(MQTT_QUEUES):  # its bound was the `limits.buffer` of the time
        vhost.set_queue(name, replace(given, max_bytes=None), Use.BUFFER)
    elif name.startswith(SITE_BUFFERS) and given.keep_all and given.declared is None and bound is not None:
        is_unasked = bound < 0 or (bound == _RELEASED_BUFFER_BYTES and given.link_max_bytes is None)
        vhost.set_queue(name, replace(given, max_bytes=None if is_unasked else bound, link_max_bytes=None), Use.BUFFER)
    elif is_parking(name) and effective(given, Use.PARKING) != given:
        # It parked in a client's queue under that one's limits. Otherwise such a name is the client's own affair.
        if await _has_parked(queue):
            for number in pages if given.ttl_ms is not None else ():  # looking has woken them
                await context.pages.by_number[number].clear_expiry()
            vhost.ensure_queue(name)
        vhost.save_queue(queue)


async def _has_parked(queue: Queue) -> bool:
    if queue.unsettled:  # a link has claimed some, which cannot be seen from here
        return True
    browser = queue.browse()
    while entries := await browser.next(_PEEKED):
        if any(is_parked(queue.name, entry.message) for entry in entries):
            return True
    return False
