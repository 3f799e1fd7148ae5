"""The last retained message of each key on amq.topic: which value wins, whether it has room, and when it goes."""

import asyncio
from collections.abc import Callable, Collection
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from broker.model.memory_cost import MESSAGE_OVERHEAD, memory_cost
from broker.model.message import Message, Version
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import REST
from broker.routing.topic_seeker import TopicSeeker
from broker.runtime.context import Context
from broker.store.retained_index import Slot
from broker.store.retained_values import NO_VERSION

# A site that was away for longer can bring a cleared value back.
TOMBSTONE_MS: Final = 30 * 86_400_000
WALK_EFFORT: Final = 3000
_COPIES_PER_VALUE: Final = 100  # setting one can take as long as putting a message in so many queues
_REMOVED_PER_TURN: Final = 500
_REMOVALS_PER_LEAF: Final = 4  # what opening one counts for
_RELEASED_RECORD: Final = "retained"
_MOVED_PER_COMMIT: Final = 5000
_MOVED_BYTES_PER_COMMIT: Final = 4 << 20
_LOOK_SECONDS: Final = 0.25


class Retained:
    """One vhost's retained messages. `RetainedSearch` reads them."""

    def __init__(self, context: Context, vhost: str) -> None:
        self.context = context
        self.values = context.retained
        self.index = context.retained.index(vhost)
        self.place = f"the retained values of vhost {vhost!r}"
        self.keeps_tombstones = False  # a clear stays, as a message without a body, for other sites to learn of
        self.subscribers = 0  # open searches that are to leave out what a live message has overtaken
        self.filling: Collection[object] = ()  # the queues that values are being copied into
        self.abandoned = 0  # searches whose remaining values are being counted
        self._searches = 0  # those that are open
        self._newest_search = 0
        self._is_sweeping = False

    def __len__(self) -> int:
        return self.index.count - self.index.clears

    def has_any(self) -> bool:
        return bool(self.index.count)

    def aged(self, slot: Slot, message: Message) -> Message:
        """With what is left of its time to live."""
        if not slot.expires or slot.is_clear:
            return message
        return replace(message, ttl_ms=max(slot.expires - self.context.clock.now(), 1), amended=True)

    # Publishing

    def version_at(self, key: bytes) -> Version:
        slot = self.index.get(key)
        return NO_VERSION if slot is None else (slot.clock, slot.site)

    def versioned(self, message: Message) -> Message:
        """Above the value that it replaces. The wall clock only ranks values of which neither knew the other."""
        if message.version is not None:
            return message
        clock = max(self.version_at(message.key)[0] + 1, self.context.clock.wall())
        return replace(message, version=(clock, self.context.site))

    def is_news(self, message: Message) -> bool:
        return message.version is None or message.version > self.version_at(message.key)

    def has_room(self, message: Message) -> bool:
        return not message.body or self._fits(self.index.get(message.key), message) or not self.is_news(message)

    def pass_over(self, message: Message) -> None:
        """It is delivered, but has no room here. The value that it replaces must not pass for the current one."""
        if (old := self.index.get(message.key)) is not None:
            self.values.remove(self.index, old)
        self.context.drops.count("not retained", "the full room for retained messages")

    def set(self, message: Message, is_shovelled: bool = False) -> None:
        """An empty body clears the key. A clear that a shovel copies stays too, for a site that may lose it."""
        if not self.is_news(message):
            return
        self.context.workload.add(_COPIES_PER_VALUE)
        message, old, ttl_ms = self.versioned(message), self.index.get(message.key), message.ttl_ms
        if not message.body:
            if not (self.keeps_tombstones or is_shovelled) or not self._fits(old, message):
                if old is not None:
                    self.values.remove(self.index, old)
                return
            message, ttl_ms = replace(message, ttl_ms=-1), TOMBSTONE_MS
        expires = self.context.clock.now() + ttl_ms if ttl_ms >= 0 else 0
        self.values.put(self.index, old, message, expires, self._newest_search if self._searches else 0)

    def _fits(self, old: Slot | None, message: Message) -> bool:
        site = self.context.site if message.version is None else message.version[1]
        return self.values.growth(old, message, site) <= max(self.context.backpressure.retained_room, 0)

    # As a holder of the disk's room

    def stored_bytes(self) -> int:
        return self.index.size

    def is_bounded(self) -> bool:
        return False

    def would_grow(self, message: Message) -> bool:
        """So that values can be replaced and cleared while the disk is low."""
        if not (message.retain and message.body and message.exchange == TOPIC_EXCHANGE):
            return False
        old = self.index.get(message.key)
        return old is None or memory_cost(message) > old.size + MESSAGE_OVERHEAD

    # What happens while searches are open

    def open_search(self, is_subscriber: bool, number: int = 0) -> int:
        """From now on, a value that changes is marked with this number or a higher one."""
        number = number or self.context.journal.new_number()
        self._newest_search = max(self._newest_search, number)
        self._searches += 1
        self.subscribers += is_subscriber
        return number

    def close_search(self, is_subscriber: bool) -> None:
        self._searches -= 1
        self.subscribers -= is_subscriber

    def is_awaited(self, exchange: str, key: bytes, queues: Collection[object]) -> bool:
        """Whether a message could overtake a value. A binding can lead it from any exchange to a subscriber's queue."""
        if not self.subscribers:
            return False
        is_heard = exchange == TOPIC_EXCHANGE or (bool(self.filling) and any(each in self.filling for each in queues))
        return is_heard and self._unmarked(key) is not None

    def note_overtaken(self, key: bytes) -> None:
        """By a message that is not retained."""
        if (slot := self._unmarked(key)) is not None:
            self.values.mark_overtaken(self.index, slot, self._newest_search)

    def _unmarked(self, key: bytes) -> Slot | None:
        slot = self.index.get(key)
        return slot if slot is not None and max(slot.set_in, slot.overtaken_in) < self._newest_search else None

    # Removing many

    def drop_expired(self) -> None:
        if not self._is_sweeping and (start := self._expire_some(b"")) is not None:
            self._is_sweeping = True
            self.context.spawn(self._sweep(start))

    def expire(self, slots: list[Slot]) -> None:
        """One that replaced a longer-lived value stays as a clear, or a site that missed it would bring that back."""
        for slot in slots:
            self.values.remove(self.index, slot)  # a clear of the same version must not have the same row
            if slot.hides_older and self.keeps_tombstones:
                clear = Message(TOPIC_EXCHANGE, slot.key, b"", retain=True, version=(slot.clock, slot.site))
                self.values.put(self.index, None, clear, self.context.clock.now() + TOMBSTONE_MS, slot.set_in)
        self.context.drops.count("expired", number=sum(not slot.is_clear for slot in slots))

    async def clear(self) -> int:
        """Returns how many values that was."""
        seeker, count = TopicSeeker([REST]), 0
        start: bytes | None = b""
        while start is not None:
            slots, start = self.index.walk(seeker, seeker.rewind(start), _REMOVED_PER_TURN, WALK_EFFORT)
            keys = [slot.key for slot in slots if not slot.is_clear]
            for key in keys:
                self.set(Message(TOPIC_EXCHANGE, key, b"", retain=True))
            self.context.drops.count("vhost deleted", number=len(keys))
            count += len(keys)
            if start is not None:
                await self.context.journal.committed()
        return count

    async def _sweep(self, start: bytes | None) -> None:
        while start is not None:
            await self.context.journal.committed()
            start = self._expire_some(start)
        self._is_sweeping = False

    def _expire_some(self, start: bytes | None) -> bytes | None:
        now, left = self.context.clock.now(), _REMOVED_PER_TURN
        while start is not None and left > 0:
            slots, start = self.index.expired(start, now)
            self.expire(slots)
            left -= len(slots) + _REMOVALS_PER_LEAF
        return start


async def restore_retained(context: Context, retained_of: Callable[[str], Retained]) -> None:
    """Format 1 has each value in a record. That goes in the commit that writes its row, so a kill loses nothing."""
    for vhost in context.retained.open():
        retained_of(vhost)
    decode_key, decode = msgpack.Decoder(tuple[str, bytes]).decode, msgpack.Decoder(tuple[Message, int]).decode
    records, count, size = context.records.take(_RELEASED_RECORD), 0, 0
    for key in sorted(records):
        value, index = records.pop(key), retained_of(decode_key(key)[0]).index
        message, expires = decode(value)
        context.retained.put(index, index.get(message.key), message, expires, 0)
        context.records.put(_RELEASED_RECORD, key, None)
        count, size = count + 1, size + len(value)
        if count >= _MOVED_PER_COMMIT or size >= _MOVED_BYTES_PER_COMMIT:
            await _commit_unless_stuck(context)
            count = size = 0


async def _commit_unless_stuck(context: Context) -> None:
    """A site must start on a full disk too, for its consumers to make room."""
    journal, done = context.journal, asyncio.ensure_future(context.journal.committed())
    try:
        while not (done.done() or journal.full or journal.failure.done()):
            await asyncio.wait([done], timeout=_LOOK_SECONDS)
    finally:
        done.cancel()
