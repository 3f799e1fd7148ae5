"""A stream: takes messages in like a queue, keeps them as its retention says, and lets anyone read from anywhere."""

import asyncio
import logging
import secrets
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Final

from msgspec import msgpack

from broker.model.effective import effective
from broker.model.history import Span
from broker.model.message import Message, size_of
from broker.model.stream_settings import (
    ReaderInfo,
    Start,
    StartAt,
    StreamBatch,
    StreamEntry,
    StreamInfo,
    StreamSettings,
)
from broker.runtime.agenda import Agenda
from broker.runtime.backpressure import STORED_OVERHEAD
from broker.runtime.context import Context
from broker.store.dedup import DedupWindow
from broker.store.runs import MOST_RUNS
from broker.store.stream_chunks import Chunk, ChunkIndex
from broker.streams import reading, search
from broker.streams.followers import Followers
from broker.streams.log import Log
from broker.streams.offsets import PRODUCER, READER, NamedOffsets
from broker.streams.records import STREAM_RECORD, StreamRecord
from broker.streams.search import KeyFilter, LastByKey

logger = logging.getLogger("crossdock.broker")

_SEQUENCE_BITS: Final = 42
_SALT_BITS: Final = 18
_WARNED_MS: Final = 1000


class Stream:
    def __init__(self, context: Context, vhost: str, name: str, record: StreamRecord, times: "Agenda[Stream]") -> None:
        """Whoever keeps `times` calls `pass_time` at the site time that is noted there."""
        self.name = name
        self.number = record.number
        self.id = record.id
        self.created_us = record.created_us
        self.config = record.config
        self._runs = record.runs
        self._is_run_new = False
        self._key = msgpack.encode((vhost, name))
        self._base = 1 << 61 | int(self.id, 16) % (1 << 60)
        self.place = f"stream {name!r}" if vhost == "/" else f"stream {name!r} in vhost {vhost!r}"
        self.log = Log(context, record.number, self.place, self._committed)
        self.followers = Followers(self.log)
        self.dedup: DedupWindow | None = None
        # The highest number that each producer has sent, and the positions that readers have stored.
        self.producers = NamedOffsets(context.records, context.drops, record.number, PRODUCER, self.place)
        self.positions = NamedOffsets(context.records, context.drops, record.number, READER, self.place)
        self.is_durable = True
        self.is_from_file = False  # the route file wants it
        self.is_deleted = False
        self.removed: Counter[str] = Counter()
        self.watchers: set[Callable[[], None]] = set()  # told of each committed change; they only take note
        self.deletion_watchers: set[Callable[[], None]] = set()
        self.readers: set[Callable[[], ReaderInfo]] = set()
        self._context = context
        self._journal = context.journal
        self._times = times
        self._aged_at = context.clock.now()
        self._is_woken = False
        self._trimming: asyncio.Task[None] | None = None
        self._last_by_key: LastByKey | None = None  # kept from the first time that someone asks
        self.configure(record.settings)

    def configure(self, given: StreamSettings) -> None:
        self._age_ids()
        self._times.add(self, 0)
        self.given = given
        self.settings = settings = effective(given, limits=self._context.limits)
        is_limited = settings.max_length is not None or settings.max_bytes is not None
        self.may_refuse = (settings.discard_new and is_limited) or settings.max_message_size is not None
        self.dedup = self._context.dedup.change(self.dedup, f"stream {self.number}", settings.dedup)
        if self.dedup is not None:
            self.dedup.is_jetstreams = bool(self.config)

    def record(self) -> StreamRecord:
        return StreamRecord(self.number, self.id, self.created_us, self.given, self.config, self._runs)

    def resume(self) -> None:
        """After a start. If the store was restored, the next sequence numbers have been other messages'."""
        self._is_run_new = True
        del self._runs[: max(bisect_right(self._runs, self.log.first, key=itemgetter(0)) - 1, 0)]

    def serial_of(self, sequence: int) -> int:
        """What names the message to a link: far from any queue's serials, and from any other stream's."""
        at = bisect_right(self._runs, sequence, key=itemgetter(0))
        return self._base + sequence + (self._runs[at - 1][1] << _SEQUENCE_BITS if at else 0)

    def sequence_of(self, serial: int) -> int:
        return (serial - self._base) % (1 << _SEQUENCE_BITS)

    def spans(self, last: int) -> list[Span]:
        """The serials up to this sequence number, in the latest runs."""
        firsts = [first for first in dict.fromkeys([1, *[first for first, _ in self._runs]]) if first <= last]
        pairs = list(zip(firsts, [*firsts[1:], last + 1], strict=False))[-MOST_RUNS:]
        return [(self.serial_of(first), self.serial_of(end - 1)) for first, end in pairs]

    def destroy(self) -> int:
        count, self.is_deleted = self.log.count, True
        self.log.destroy()
        self.producers.clear()
        self.positions.clear()
        self.dedup = self._context.dedup.change(self.dedup, "", None)
        self._context.drops.count("stream deleted", number=count)
        self._times.discard(self)
        self._tell(self.watchers | self.deletion_watchers)
        return count

    # What it holds

    @property
    def first(self) -> int:
        return self.log.first

    @property
    def last(self) -> int:
        return self.log.last

    @property
    def committed(self) -> int:
        return self.log.committed

    @property
    def count(self) -> int:
        return self.log.count

    @property
    def size(self) -> int:
        return self.log.size

    @property
    def last_id(self) -> bytes:
        return self.log.last_id

    def holds(self, sequence: int) -> bool:
        return self.log.holds(sequence)

    def stored_bytes(self) -> int:
        return self.size + STORED_OVERHEAD * self.count

    def is_bounded(self) -> bool:
        return self.settings.max_length is not None or self.settings.max_bytes is not None

    def count_from(self, sequence: int) -> int:
        return self.log.count_between(sequence, self.log.committed)

    def age_ms(self, sequence: int) -> int:
        """Roughly how long ago the first message from there on came; 0 if there is none."""
        log = self.log
        if sequence > log.last or (position := log.position_of(sequence)) == len(log.chunks):
            return 0
        chunk = log.chunks[position]
        index, at = log.index_in_memory(chunk), sequence - chunk.first
        time_us = chunk.oldest_us if index is None or at < 0 else index.base_us + index.delays[at]
        return max(self._context.clock.now() - (time_us - chunk.skew_us) // 1000, 0)

    def info(self) -> StreamInfo:
        self.trim()
        log = self.log
        return StreamInfo(
            name=self.name,
            id=self.id,
            settings=self.settings,
            messages=log.count,
            bytes=log.size,
            first=log.first,
            last=log.last,
            first_time_us=log.chunks[0].oldest_us if log.chunks else 0,
            last_time_us=log.last_us,
            created_us=self.created_us,
            is_from_file=self.is_from_file,
            readers=sorted([describe() for describe in self.readers], key=lambda reader: (reader.kind, reader.name)),
            removed=dict(self.removed) | ({"damaged": log.damaged} if log.damaged else {}),
        )

    # Taking messages in

    def is_too_large(self, message: Message) -> bool:
        return self.settings.max_message_size is not None and len(message.body) > self.settings.max_message_size

    def has_room(self, message: Message) -> bool:
        return not self.is_too_large(message) and self.has_room_for_all([message])

    def has_room_for_all(self, messages: list[Message]) -> bool:
        if not self.settings.discard_new:
            return True
        max_length, max_bytes = self.settings.max_length, self.settings.max_bytes
        return (max_length is None or self.log.count + len(messages) <= max_length) and (
            max_bytes is None or self.log.size + sum([size_of(message) for message in messages]) <= max_bytes
        )

    def put(self, message: Message, serial: int, cost: int, keep: bool, gated: bool) -> None:
        """Called as a queue's is. Every message is stored, and unseen until its commit."""
        log = self.log
        if not self._is_woken:
            self._is_woken = True
            log.read_clock()
            self._age_ids()
            if self._is_run_new:
                self._is_run_new = False
                self._runs.append((log.last + 1, 1 + secrets.randbits(_SALT_BITS)))
                self._context.records.put(STREAM_RECORD, self._key, msgpack.encode(self.record()))
            self._context.soon(self._end_turn)
        log.append(message)
        self.followers.keys.append(message.key)
        self._journal.pending_bytes += cost
        if self.dedup is not None:
            self.dedup.number_next(log.last)  # the pipeline adds its id next
        if self._last_by_key is not None:
            self._last_by_key.note(message.key, log.last)

    # Reading

    async def read(
        self, sequence: int, limit: int = 1024, keys: KeyFilter | None = None, max_bytes: int = 1 << 20
    ) -> StreamBatch:
        await self.settled()
        return await reading.read_batch(self.log, max(sequence, 1), max(limit, 1), keys, max(max_bytes, 1))

    async def read_these(self, sequences: list[int], max_bytes: int = 1 << 20) -> tuple[list[StreamEntry], int]:
        """The first few of these, which are in order, and how far it looked. Those that it passed over are gone."""
        await self.settled()
        return await reading.read_these(self.log, sequences, max_bytes)

    async def get(self, sequence: int) -> StreamEntry | None:
        entries = (await self.read(sequence, 1)).entries if self.log.holds(sequence) else []
        return entries[0] if entries and entries[0].sequence == sequence else None

    async def newest_before(self, sequence: int) -> int:
        """The number of the newest stored message before that one; 0 if there is none."""
        await self.settled()
        return await search.nth_newest(self.log, None, 1, min(sequence - 1, self.log.committed))

    async def resolve(self, start: Start, keys: KeyFilter | None = None) -> int:
        log, following = self.log, self.log.last + 1
        if start.at is StartAt.NEXT:
            return following
        if start.at is StartAt.SEQUENCE:
            return max(start.value, 1)
        await self.settled()
        if start.at is StartAt.FIRST:
            return log.first
        if start.at is StartAt.LAST:
            return await search.nth_newest(log, keys, 1, following - 1) or following
        if start.at is StartAt.TIME:
            return await search.first_since(log, start.value, False)
        return await search.first_since(log, (self._context.clock.now() - start.value) * 1000, True)

    async def last_of(self, key: bytes) -> int:
        if self._last_by_key is None:
            self._last_by_key = LastByKey(self.log, self._context.stream_limits.key_table_bytes)
        return await self._last_by_key.find(key)

    async def last_per_key(self, keys: KeyFilter | None = None) -> list[int]:
        await self.settled()
        return sorted([last for _, last in (await search.tally(self.log, keys)).values()])

    async def key_counts(self, keys: KeyFilter | None = None) -> dict[bytes, int]:
        await self.settled()
        return {key: count for key, (count, _) in (await search.tally(self.log, keys)).items()}

    async def find_matching(self, keys: KeyFilter, first: int, last: int) -> list[int]:
        found: list[int] = []
        async for chunk, index, places in search.visit(self.log, first, min(last, self.log.committed)):
            found += [chunk.first + at for at in search.matching(keys, index, places)]
        return found

    # Removing

    async def purge(self, before: int | None = None, keep: int = 0, keys: KeyFilter | None = None) -> int:
        log = self.log
        end = log.last + 1 if before is None else min(before, log.last + 1)
        if keep:
            end = min(end, await search.nth_newest(log, keys, keep, log.last))
        count = log.count
        if keys is None and (whole := log.position_of(end)):
            log.drop_oldest(whole)
        count -= log.count
        self._note_removed("purged", count)
        return count + await self._remove(log.first, end - 1, keys, "purged")

    async def remove(self, sequence: int) -> bool:
        return await self._remove(sequence, sequence, None, "deleted") > 0

    async def _remove(self, first: int, last: int, keys: KeyFilter | None, cause: str) -> int:
        touched: list[Chunk] = []
        count = 0
        async for chunk, index, places in search.visit(self.log, first, last):
            if places := search.matching(keys, index, places):
                self.log.remove(chunk, index, places)
                self._note_removed(cause, len(places))
                count += len(places)
                touched.append(chunk)
        for chunk in touched:
            await self.log.erase(chunk)
        return count

    def _note_removed(self, cause: str, count: int) -> None:
        if count:
            self.removed[cause] += count
            self._context.drops.count(cause, number=count)

    # Retention

    def pass_time(self) -> None:
        self._age_ids()
        self.trim()
        self._plan()

    async def settled(self) -> None:
        """Wait until retention has removed what was due."""
        self.trim()
        if self._trimming is not None:
            await asyncio.shield(self._trimming)

    def trim(self, loaded: tuple[Chunk, ChunkIndex] | None = None) -> None:
        """Apply retention. Where that ends within a chunk whose index is on disk, the rest follows when it is read."""
        if self.settings.max_age_ms is None and not self.is_bounded():
            return
        log, causes, now_us = self.log, list[str](), self._context.clock.now() * 1000
        count, size = log.count, log.size
        for chunk in log.chunks:
            # As if for its last message, and as if that had no size.
            cause = self._excess(count - chunk.live + 1, size - chunk.size, now_us - chunk.newest_us + chunk.skew_us)
            if not cause:
                break
            causes.append(cause)
            self.removed[cause] += chunk.live
            count, size = count - chunk.live, size - chunk.size
        if causes:
            log.drop_oldest(len(causes))
        while log.chunks:
            chunk = log.chunks[0]
            if not self._excess(log.count, log.size, now_us - chunk.oldest_us + chunk.skew_us):
                return
            index = loaded[1] if loaded is not None and loaded[0] is chunk else log.index_in_memory(chunk)
            if index is None:
                self._trimming = self._trimming or self._context.spawn(self._trim_when_read(chunk))
                return
            self._trim_within(chunk, index, now_us)

    def _trim_within(self, chunk: Chunk, index: ChunkIndex, now_us: int) -> None:
        count, size, places = self.log.count, self.log.size, list[int]()
        for at in range(self.log.first - chunk.first, chunk.span):
            if chunk.holds(at):
                time_us = index.base_us + index.delays[at] if places else chunk.oldest_us
                if not (cause := self._excess(count, size, now_us - time_us + chunk.skew_us)):
                    break
                places.append(at)
                self.removed[cause] += 1
                count, size = count - 1, size - index.sizes[at]
        self.log.remove(chunk, index, places)

    def _excess(self, count: int, size: int, age_us: int) -> str:
        """The limit by which the oldest message must go. The newest stays even if it alone is over `max_bytes`."""
        settings = self.settings
        if settings.max_age_ms is not None and age_us >= settings.max_age_ms * 1000:
            return "max_age"
        if settings.discard_new:  # it is over a limit only if that was lowered, and then keeps what it has
            return ""
        if settings.max_length is not None and count > settings.max_length:
            return "max_length"
        return "max_bytes" if settings.max_bytes is not None and size > settings.max_bytes and count > 1 else ""

    async def _trim_when_read(self, chunk: Chunk) -> None:
        index = (await self.log.indexes([chunk])).get(chunk.number)
        self._trimming = None
        self.trim(None if index is None else (chunk, index))

    def _end_turn(self) -> None:
        self._is_woken = False
        self.trim()
        self._plan()

    def _age_ids(self) -> None:
        now = self._context.clock.now()
        if self.dedup is not None:
            self.dedup.age(now - self._aged_at)
        self._aged_at = now

    def _plan(self) -> None:
        """Note when its oldest message or id is due to go."""
        if self.settings.max_age_ms is not None and self.log.chunks:
            oldest = self.log.chunks[0]
            self._times.add(self, (oldest.oldest_us - oldest.skew_us) // 1000 + self.settings.max_age_ms)
        if self.dedup is not None and (held_ms := self.dedup.held_ms()):
            self._times.add(self, self._aged_at + self.dedup.settings.window_ms - held_ms)
        if self.dedup is not None and self.dedup.is_cut_short:  # that warning ends by the window's own time
            self._times.add(self, self._aged_at + _WARNED_MS)

    def _committed(self) -> None:
        try:
            self.followers.committed()
        except Exception as error:  # a consumer that is not told of a message would pass it over
            self._journal.fail(error)
        self._tell(self.watchers)

    def _tell(self, watchers: set[Callable[[], None]]) -> None:
        for watcher in list(watchers):
            try:
                watcher()
            except Exception:
                logger.exception("a reader of %s failed", self.place)
