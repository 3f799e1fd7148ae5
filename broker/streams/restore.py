"""Rebuilding the streams at start-up, from their summaries alone."""

import logging
from collections.abc import Callable

from msgspec import msgpack

from broker.model.settings import DEFAULT_VHOST
from broker.model.stream_settings import StreamSettings
from broker.routing.vhost import Vhost
from broker.runtime.context import Context
from broker.streams.link_cursors import CURSOR_RECORD, CursorRecord
from broker.streams.log import ENDS_RECORD, Ends, forget_when_swept
from broker.streams.offsets import MARK_RECORD, PRODUCER, Mark
from broker.streams.stream import STREAM_RECORD, Stream, StreamRecord

log = logging.getLogger("crossdock.store")


async def restore_streams(context: Context, vhost_named: Callable[[str], Vhost]) -> None:
    chunks = await context.shelf.recover()
    ends = {int(key): msgpack.decode(value, type=Ends) for key, value in context.records.take(ENDS_RECORD).items()}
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
    marks = [(key, msgpack.decode(value, type=Mark)) for key, value in context.records.take(MARK_RECORD).items()]
    for key, mark in sorted(marks, key=lambda pair: pair[1].turn):
        number, kind, name = msgpack.decode(key, type=tuple[int, str, str])
        if (stream := streams.get(number)) is None:
            context.records.put(MARK_RECORD, key, None)
        else:
            (stream.producers if kind == PRODUCER else stream.positions).restore(name, mark)
