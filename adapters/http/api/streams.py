"""Reading a stream: following it as Server-Sent Events, or a range of it as JSON.

The client keeps its cursor, `STREAM-ID:SEQUENCE` of the last message that it has, and the site keeps nothing.
"""

import re
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Final

from fastapi import Request, Response
from msgspec import Struct

from adapters.http.api.answers import delivery_of, encode, messages_response
from adapters.http.api.events import EventResponse, address_of, event
from adapters.http.errors import invalid, shown
from adapters.http.messages import Delivery
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.urls import QueryOptions, name_in
from adapters.transport.outbox import Sliced
from broker.api import CancelReason, Session, Stream
from broker.model.message import size_of
from broker.model.stream_settings import MISSED, Start, StartAt, StreamEntry, parse_start

RANGE_MESSAGES: Final = 100
MAX_RANGE_MESSAGES: Final = 1000
_CURSOR: Final = re.compile(r"([0-9A-Za-z_.-]{1,64}):([0-9]{1,18})")
_EPOCH: Final = datetime.fromtimestamp(0, UTC)


class Range(Struct):
    """While `more` is true, ask again with `after`. `dropped` counts the messages that were removed before they were
    read. `reset` says that the stream was made anew, and is read from its beginning."""

    messages: list[Delivery]
    after: str | None
    more: bool
    dropped: int
    reset: bool


class StreamReading:
    """The handlers of the routes that read a stream."""

    def __init__(self, limits: RequestLimits, logins: HttpLogins) -> None:
        self._limits = limits
        self._logins = logins

    async def follow(self, request: Request) -> Response:
        """A site that is stopping answers too, and ends the events at once: after a 503, EventSource would give up."""
        options, name = QueryOptions(request, ("start", "after", "vhost")), name_in(request, "stream")
        start, after = _point(options, "start", "next"), request.headers.get("last-event-id") or options.text("after")
        session = await self._logins.connect(request, options.text("vhost"))
        try:
            stream = session.streams.open(name)
            position, is_reset = await _begin(stream, start, after)
            return _StreamEvents(self._limits, session, stream, position, is_reset, address_of(request.scope))
        except BaseException:
            session.close()
            raise

    async def range(self, request: Request) -> Response:
        options, name = QueryOptions(request, ("start", "end", "after", "max", "vhost")), name_in(request, "stream")
        start, end = _point(options, "start", "first"), _point(options, "end", "next")
        limit = options.number("max", RANGE_MESSAGES, 1, MAX_RANGE_MESSAGES)
        with closing(await self._logins.connect(request, options.text("vhost"))) as session:
            self._limits.check_running()
            stream = session.streams.open(name)
            position, is_reset = await _begin(stream, start, options.text("after"))
            names_a_message = end.at in (StartAt.FIRST, StartAt.LAST, StartAt.SEQUENCE)
            stop = end.value + 1 if end.at is StartAt.SEQUENCE else await stream.resolve(end) + names_a_message
            stop = min(stop, stream.committed + 1)
            bucket, output = session.login.delivery, self._limits.connections.output
            while True:
                if bucket is not None and position < stop:
                    await bucket.ready()
                room = limit if bucket is None else min(limit, bucket.room())
                entries, following, missed = await _read(stream, position, stop, max(room, 1), output.batch())
                if entries and (wait := output.wait(max([entry.message.body for entry in entries], key=len))):
                    del entries
                    await wait
                    continue
                # Other requests of the user's may have spent the rate meanwhile.
                if bucket is None or len(entries) <= bucket.room():
                    break
            session.streams.open(name)  # the login or the right may have ended meanwhile
            session.streams.given(entries, name)
        if missed:
            self._limits.broker.drops.count(MISSED, f"a reader of {stream.place}", missed)
        messages = [_delivery(entry) for entry in entries]
        found = Range(messages, _cursor_before(stream, following), following < stop, missed, is_reset)
        return messages_response(output, found, messages, [entry.message.body for entry in entries])


class _StreamEvents(EventResponse):
    """The events of a stream. It holds one batch, and the reader is paused until that is written."""

    def __init__(
        self, limits: RequestLimits, session: Session, stream: Stream, position: int, is_reset: bool, address: str
    ) -> None:
        super().__init__(limits, session)
        self._id = stream.id.encode()
        # With an id from the outset, a client that is cut off before its first message comes back to the same place.
        cursor = _cursor_before(stream, position)
        id_field = b"" if cursor is None else b"id: %b\n" % cursor.encode()
        if is_reset:
            self._outbox.add(id_field + event({}, b"reset"))
        else:
            self._opening = id_field
        if stream.is_deleted:  # during the seek; a new one may have its name by now
            self._reader = None
            self.ended(CancelReason.QUEUE_DELETED)
        else:
            self._reader = session.streams.read(stream.name, Start(StartAt.SEQUENCE, position), self, "http", address)
            self._reader.on_missed = self._missed

    def deliver(self, entries: list[StreamEntry]) -> None:
        room = self._connections.output
        starts = [b"id: %b:%d\ndata: " % (self._id, entry.sequence) for entry in entries]
        self._add(
            [
                encode(room, start, _delivery(entry), entry.message.body, b"\n\n")
                for start, entry in zip(starts, entries, strict=True)
            ]
        )

    def ended(self, why: CancelReason) -> None:
        self._is_finished = True
        if why is CancelReason.QUEUE_DELETED:
            self._add([event({"error": "the stream was deleted", "code": "not_found"}, b"error")])
        else:
            self._add([event({"error": why.value, "code": "internal"}, b"error")])

    def _missed(self, first: int, count: int) -> None:
        self._add([b"id: %b:%d\n%b" % (self._id, first + count - 1, event({"count": count}, b"dropped"))])

    def _add(self, events: list[bytes | Sliced]) -> None:
        for each in events:
            self._outbox.add(each)
        self._wake.set()
        if self._reader is not None:
            self._reader.pause()

    def _chunks(self) -> Iterator[bytes]:
        yield from self._pieces()
        if self._reader is not None and not self._outbox.items:
            self._reader.resume()


def _point(options: QueryOptions, name: str, default: str) -> Start:
    text = options.text(name)
    try:
        # A `+` in a query arrives as a space.
        return parse_start(default if text is None else re.sub(r"(?<=:\d\d)((?:\.\d+)?) (?=\d\d)", r"\1+", text))
    except ValueError as error:
        raise invalid(f"`{name}`: {error}") from None


async def _begin(stream: Stream, start: Start, after: str | None) -> tuple[int, bool]:
    """The first sequence number to read, and whether `after` is no cursor of this stream."""
    if after is None:
        position = await stream.resolve(start)
        await stream.settled()
        if start.at is not StartAt.SEQUENCE:
            position = min(position, stream.committed + 1)  # a number that is not committed may yet go to another
        return max(position, min(stream.first, stream.committed + 1)), False
    cursor = _CURSOR.fullmatch(after)
    if cursor is None:
        raise invalid(f"Last-Event-ID or `after` must be an event's id or a range's `after`, not {shown(after)}")
    # A cursor beyond the end is from before the store was restored from a backup.
    if cursor[1] != stream.id or int(cursor[2]) > stream.committed:
        return 1, True
    return int(cursor[2]) + 1, False


async def _read(stream: Stream, position: int, stop: int, limit: int, room: int) -> tuple[list[StreamEntry], int, int]:
    """The messages from `position` and before `stop`, where to go on, and how many before them were removed."""
    entries: list[StreamEntry] = []
    missed = 0
    while position < stop and len(entries) < limit and room > 0 and not stream.is_deleted:
        batch = await stream.read(position, min(limit - len(entries), stop - position), None, room)
        missed += min(batch.missed, stop - position)
        entries += [entry for entry in batch.entries if entry.sequence < stop]
        room -= sum([size_of(entry.message) for entry in batch.entries])
        position = min(batch.next, stop)
    return entries, position, missed


def _cursor_before(stream: Stream, position: int) -> str | None:
    return f"{stream.id}:{position - 1}" if position - 1 <= stream.committed else None


def _delivery(entry: StreamEntry) -> Delivery:
    delivery = delivery_of(entry.message)
    delivery.sequence, delivery.time = entry.sequence, _EPOCH + timedelta(microseconds=entry.time_us)
    return delivery
