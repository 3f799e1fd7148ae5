"""The consumers that one protocol has on a site's streams. It checks no rights: its caller opens the stream."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Final

from msgspec import msgpack

from broker.model.errors import Reason, Refused
from broker.routing.vhost import Vhost
from broker.runtime.context import Context
from broker.streams.consumers.consumer import DEFINITION, PICKS, PROGRESS, ConsumerGroup, recall, save_part
from broker.streams.consumers.cursor import Cursor, ListRoom
from broker.streams.consumers.model import ConsumerSettings, Definition
from broker.streams.consumers.pending import PendingTotal
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.store")

MAX_PICKS: Final = 1_000_000  # of all consumers together


class ConsumerGroups:
    """Makes, limits and restores one protocol's consumer groups."""

    def __init__(self, context: Context, vhosts: Mapping[str, Vhost], kind: str) -> None:
        """Brings back the durable ones."""
        self._context = context
        self._kind = kind
        self._total = PendingTotal()
        self.list_room = ListRoom()
        self._by_stream: dict[Stream, dict[str, ConsumerGroup]] = {}
        self._count = 0
        self._settings_bytes = 0
        for (stream_id, name), parts in recall(context.records, kind).items():
            if not self._restore(vhosts, stream_id, parts):
                for part in parts:
                    save_part(context.records, kind, (stream_id, name), part, lambda: None)

    def __iter__(self) -> Iterator[ConsumerGroup]:
        return iter([consumer for named in self._by_stream.values() for consumer in named.values()])

    def of(self, stream: Stream) -> dict[str, ConsumerGroup]:
        return self._by_stream.get(stream) or {}

    def create(
        self, stream: Stream, vhost: str, name: str, user: str, settings: ConsumerSettings, start: int, picks: list[int]
    ) -> ConsumerGroup:
        """It begins with the sequence numbers in `picks`, which are before `start`. The name must be free."""
        if stream.is_deleted:
            raise Refused(Reason.NOT_FOUND, f"the stream {stream.name!r} was deleted")
        if self._count >= (most := self._context.stream_limits.consumers):
            raise Refused(Reason.BUSY, f"the site has reached its limit of {most} consumers")
        if picks and len(picks) + sum(len(consumer.cursor.picks) for consumer in self) > MAX_PICKS:
            raise Refused(Reason.BUSY, f"consumers already wait for the last messages of {MAX_PICKS} keys")
        self._check_room(settings.memory_cost())
        clock = self._context.clock
        start = min(max(start, stream.first), stream.last + 1)
        cursor = Cursor(stream, clock, self.list_room, picks[0] if picks else start, picks, start if picks else 0)
        consumer = self._add(stream, Definition(vhost, stream.name, name, user, clock.wall() * 1000, settings), cursor)
        consumer.save()
        return consumer

    def configure(self, consumer: ConsumerGroup, settings: ConsumerSettings) -> None:
        growth = settings.memory_cost() - consumer.settings.memory_cost()
        self._check_room(growth)
        self._settings_bytes += growth
        consumer.configure(settings)

    def close(self) -> None:
        for consumer in self:
            consumer.close()

    def _check_room(self, growth: int) -> None:
        room = self._context.stream_limits.consumer_settings_bytes
        if growth > 0 and self._settings_bytes + growth > room:
            most = room >> 20
            raise Refused(Reason.BUSY, f"the filters and settings of the site's consumers would take over {most} MiB")

    def _add(self, stream: Stream, definition: Definition, cursor: Cursor) -> ConsumerGroup:
        consumer = ConsumerGroup(self._context, self._kind, self._total, stream, definition, cursor)
        self._by_stream.setdefault(stream, {})[consumer.name] = consumer
        self._count += 1
        self._settings_bytes += consumer.settings.memory_cost()
        consumer.on_delete.append(partial(self._forget, consumer))
        return consumer

    def _forget(self, consumer: ConsumerGroup) -> None:
        named = self._by_stream[consumer.stream]
        del named[consumer.name]
        self._count -= 1
        self._settings_bytes -= consumer.settings.memory_cost()
        if not named:
            del self._by_stream[consumer.stream]

    def _restore(self, vhosts: Mapping[str, Vhost], stream_id: str, parts: dict[int, bytes]) -> bool:
        if DEFINITION not in parts:
            return False
        definition = msgpack.decode(parts[DEFINITION], type=Definition)
        vhost = vhosts.get(definition.vhost)
        stream = None if vhost is None else vhost.streams.get(definition.stream)
        if stream is None or stream.id != stream_id:
            return False
        runs = {part: value for part, value in parts.items() if part >= 0}
        if PROGRESS not in parts:
            log.error("the position of consumer %r of stream %r is lost; it starts anew", definition.name, stream.name)
            for run in runs:
                save_part(self._context.records, self._kind, (stream_id, definition.name), run, lambda: None)
            runs = {}
        progress, picked = parts.get(PROGRESS), parts.get(PICKS)
        position, deliveries = msgpack.decode(progress, type=tuple[int, int]) if progress else (stream.first, 0)
        picks, picks_end = msgpack.decode(picked, type=tuple[list[int], int]) if picked else ([], 0)
        cursor = Cursor(stream, self._context.clock, self.list_room, min(position, stream.last + 1), picks, picks_end)
        self._add(stream, definition, cursor).restore(deliveries, runs)
        return True
