"""Back-pressure: how much may stay in memory, and when publishers and links must wait."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Final, Protocol

from broker.model.settings import Limits
from broker.runtime.bodies import Bodies
from broker.runtime.in_flight import InFlight
from broker.runtime.output_room import OutputRoom
from broker.runtime.overhead import Overhead
from broker.store.journal import Journal

log = logging.getLogger("crossdock.flow")

STORED_OVERHEAD: Final = 150  # what a message takes in the store beside its body, roughly
_SHARES: Final = 4

_MIB: Final = 1 << 20
# The interpreter, its libraries and the caches, at their largest. A site that is measured to take more gets less.
_BASELINE: Final = 100 * _MIB
# What is rationed below the disk limit. Its last quarter is for links, so that two full sites can drain each other.
_LINK_RESERVE: Final = 128 * _MIB
_MOST_SOURCE_BYTES: Final = 16 * _MIB
_FULL_PAUSE_SECONDS: Final = 0.25

_LEAST_DEDUP_ROOM: Final = 4 * _MIB
_BACKLOG_WHEN_FULL: Final = 16 << 10
_DISK_FULL: Final = "the disk is full"
_LOW_ON_DISK: Final = "low on disk"
_LOW_ON_MEMORY: Final = "low on memory"


class Holder(Protocol):
    """A queue or a stream."""

    @property
    def place(self) -> str: ...
    def stored_bytes(self) -> int: ...
    def is_bounded(self) -> bool: ...


class DiskShares:
    """Shares the last of the store's room among the queues and streams.

    Once room is short, each may grow by a quarter of what is left. That share shrinks as the room does, so the room
    never runs out, and a queue whose consumers keep up is never held back.
    """

    def __init__(self) -> None:
        self.holders: Callable[[], Iterable[Holder]] = tuple
        self.cause = ""  # "" while there is room for all
        self._sizes: dict[Holder, int] = {}  # when room became short
        self._largest: set[Holder] = set()  # those that took the room, and so have had their share from publishers
        self._publisher_share = self._link_share = 0

    def begin(self, cause: str, for_publishers: int, for_links: int) -> None:
        """Or go on, with so many bytes left."""
        if not self.cause:
            self._sizes = {holder: size for holder in self.holders() if (size := holder.stored_bytes())}
            most = max(self._sizes.values(), default=0)
            self._largest = {each for each, size in self._sizes.items() if size * 2 >= most and not each.is_bounded()}
        self.cause = cause
        self._publisher_share, self._link_share = max(for_publishers, 0) // _SHARES, max(for_links, 0) // _SHARES

    def end(self) -> None:
        self.cause, self._sizes, self._largest = "", {}, set()

    def obstacle(self, holders: Iterable[Holder], is_link: bool, onward: Iterable[Holder] = ()) -> str:
        """Why a message for all of these must wait, or "". A publisher is not told of others' queues.

        `onward` are those where it would go if it died. Few may, so only their growth since the shortage began counts.
        """
        full = next((holder for holder in holders if self._has_had_its_share(holder, is_link)), None)
        full = full or next((holder for holder in onward if self._has_grown_by_its_share(holder, is_link)), None)
        if full is None:
            return ""
        return f"{self.cause}, and {full.place} has taken its share of the room" if is_link else self.cause

    def held_back(self) -> list[Holder]:
        """Those whose publishers wait."""
        return [holder for holder in self.holders() if self._has_had_its_share(holder, False)]

    def _has_had_its_share(self, holder: Holder, is_link: bool) -> bool:
        if not self.cause:
            return False
        if holder in self._largest and not is_link:
            return holder.stored_bytes() > self._publisher_share
        return self._has_grown_by_its_share(holder, is_link)

    def _has_grown_by_its_share(self, holder: Holder, is_link: bool) -> bool:
        growth = holder.stored_bytes() - self._sizes.get(holder, 0)
        return growth > (self._link_share if is_link else self._publisher_share)


class Backpressure:
    """Keeps the accounts of memory and disk, and says who must wait."""

    def __init__(self, limits: Limits, journal: Journal) -> None:
        self._journal = journal
        self.resident = 0  # the cost of the messages in memory
        self.retained = 0  # the cost of the retained ones, which have a share of their own
        self.in_transactions = 0  # the cost of what AMQP's open transactions are to publish
        self.remote_sources = 0  # the links that take from another kind of broker
        self.bodies = Bodies()
        self.in_flight = InFlight()
        self.output = OutputRoom()
        self.input_held: Callable[[], int] = int  # of clients' unfinished messages; their transport sets it
        self.disk_shares = DiskShares()
        self.shortage = ""  # what the site lacks, whoever has to wait for it
        self.is_reading_ids = False  # a publisher may have to wait for dedup to read the store
        self.is_disk_tight = False  # it will soon be low, so nothing is kept that need not be
        self.blocked = ""  # why all publishers must wait
        self.links_blocked = ""  # why all links must wait too
        self.held_back: dict[str, str] = {}  # while others go on: the places whose publishers wait, each with why
        self.watchers: set[Callable[[], None]] = set()
        # For all that hold messages which the store could give back, how to make them let go. True once they have.
        self.sheddable: dict[object, Callable[[], bool]] = {}
        # What to call once consumers may hold more than this cost again.
        self.throttled: dict[Callable[[], None], int] = {}
        self._resident_after_shedding = 0
        self._set_aside = 0
        self.measure: Callable[[], int] = int  # the resident size of the process, or 0 if it is not known
        self.overhead = Overhead()
        self.set_limits(limits)
        journal.on_room_changed = self.check

    def set_limits(self, limits: Limits) -> None:
        self._limits = limits
        self.output.size = max((limits.memory - 64 * _MIB) // 8, 8 * _MIB)
        self.transaction_room = min(limits.memory // 4, max(limits.memory - _BASELINE, 0) // 3)
        self.input_bytes = max((limits.memory - 64 * _MIB) // 16, 2 * _MIB)
        spare = limits.memory - _BASELINE  # the smallest sites need the first of that for their messages
        self.dedup_room = max(min(spare * 2 // 5, (spare - 20 * _MIB) * 2 // 3), _LEAST_DEDUP_ROOM)
        self._planned = max(limits.memory - _BASELINE - self._set_aside, limits.memory // 4)
        self._usable: int = self._affordable()
        self._scarce = int(self._usable * 0.6)  # from here on, nothing is kept that could stay on disk
        self.message_room = int(self._usable * 0.7)  # publishers wait once messages take more
        self._link_room = int(self._usable * 0.85)  # links too
        self._reserve = min(limits.disk_free // 2, _LINK_RESERVE)
        self.commit_bytes = self._journal.tail.most_held = min(8 * _MIB, self._usable // 16)
        self.in_flight.limit = int(self._usable * 0.4)
        self.in_flight.changed()
        # A burst must not get through a reserve between two looks.
        self._journal.bytes_per_look = max(min(self._reserve // 16, self._usable // 32), 64 << 10)

    @property
    def retained_room(self) -> int:
        return self._planned // 4 - self.retained

    def source_bytes(self) -> int:
        """What each link from another kind of broker may ask for. They share evenly, since all may ask at once."""
        return min(max(self.input_bytes // max(self.remote_sources, 1), 256 << 10), _MOST_SOURCE_BYTES)

    def unasked_bytes(self) -> int:
        """The most that may pile up of what a remote sends unasked, or in messages that are larger than expected."""
        return 2 * min(max(self.input_bytes, self._limits.message_size), _MOST_SOURCE_BYTES)

    def set_aside(self, dedup_bytes: int) -> None:
        """What dedup ids take, messages cannot."""
        if abs(dedup_bytes - self._set_aside) >= 4 * _MIB:
            self._set_aside = dedup_bytes
            self.set_limits(self._limits)

    @property
    def has_obstacles(self) -> bool:
        """Whether to ask of each publish if it must wait."""
        return bool(self.shortage) or self.is_reading_ids

    def set_reading_ids(self, on: bool) -> None:
        if on != self.is_reading_ids:
            self.is_reading_ids = on
            for watcher in list(self.watchers):
                watcher()

    def is_short_of_memory(self) -> bool:
        return self.resident + self._journal.store.memory_bytes() > self.message_room

    def fifo_allowance(self, has_consumers: bool) -> int:
        """The cost of waiting messages that one FIFO may keep in memory; the rest stays on disk."""
        if not has_consumers:
            return 64 << 10 if self.resident < self._usable // 8 else 0
        if self.resident < self._usable // 3:
            return min(8 * _MIB, self._usable // 16)
        return 16 << 10 if self.resident < self._scarce else 0

    def consumer_allowance(self) -> int:
        """The cost of unsettled messages beyond which a consumer may ask for no more."""
        return self._usable // 4 if self.resident < self._usable // 2 else 64 << 10

    def delivery_allowance(self) -> int:
        """The same for what is sent unasked. In the end it is one message, as there may be very many consumers."""
        return self.consumer_allowance() if self.resident < self._scarce else 1

    def is_throttling(self, allowance: int) -> bool:
        return allowance < self._usable // 4

    async def wait_for_room_to_read(self) -> None:
        """Reading on with a full disk would pile up dead letters that cannot be stored."""
        while self._journal.full and self.is_short_of_memory():
            await asyncio.sleep(_FULL_PAUSE_SECONDS)

    def make_room(self) -> None:
        """Before a read from the store, since many of those fit between two checks."""
        if self.resident > max(self._usable // 2, self._resident_after_shedding + self._usable // 16):
            self._shed()

    def check(self) -> None:
        self._follow_process()
        if self.resident > self._usable // 2:
            self._shed()
        self._resident_after_shedding = min(self._resident_after_shedding, self.resident)
        allowance = self.delivery_allowance()
        for offer in [offer for offer, known in self.throttled.items() if known < allowance]:
            del self.throttled[offer]
            offer()
        before = self.shortage, self.blocked, self.links_blocked
        self._judge()
        self._log(before[1])
        # A queue can come within its share at any time.
        if self.disk_shares.cause or before != (self.shortage, self.blocked, self.links_blocked):
            for watcher in list(self.watchers):
                watcher()

    def _affordable(self) -> int:
        overhead = self.overhead
        return min(self._planned, overhead.room_for_messages(self._limits.memory)) if overhead.latest else self._planned

    def _follow_process(self) -> None:
        if measured := self.measure():
            counted = self.resident + self._journal.store.memory_bytes() + self.output.used
            self.overhead.note(max(measured - counted, 1), self._journal.clock.now())
            if abs(self._affordable() - self._usable) > self._usable // 16:
                self.set_limits(self._limits)

    def _judge(self) -> None:
        free, stored = self._journal.store.free_bytes(), self._journal.store.memory_bytes()
        shortage = blocked = links_blocked = rationed = ""
        for_publishers = for_links = 0
        if self._journal.full or free == 0:
            shortage = blocked = links_blocked = _DISK_FULL
        elif free is not None and free < self._limits.disk_free:
            shortage = rationed = _LOW_ON_DISK
            for_links = free - (self._limits.disk_free - self._reserve)
            for_publishers = for_links - self._reserve // 4
            blocked, links_blocked = "" if for_publishers > 0 else shortage, "" if for_links > 0 else shortage
        self.is_disk_tight = bool(shortage) or (free is not None and free < self._limits.disk_free + self._reserve)
        self._journal.is_short_of_disk = self.is_disk_tight
        if not links_blocked and self.is_short_of_memory():
            shortage = blocked = _LOW_ON_MEMORY
            # What links have in flight leaves memory only by their going on.
            left = self._link_room - stored - max(self.resident - self.in_flight.cost, 0)
            links_blocked = "" if left > 0 else shortage
            if stored:
                rationed, for_links = shortage, left
        if not shortage and self.overhead.is_full(self._limits.memory):  # each message on disk takes a little memory
            shortage = rationed = _LOW_ON_MEMORY
            for_publishers = for_links = _SHARES * _BACKLOG_WHEN_FULL
        if rationed:
            self.disk_shares.begin(rationed, for_publishers, for_links)
        elif not links_blocked:
            self.disk_shares.end()
        self.shortage, self.blocked, self.links_blocked = shortage, blocked, links_blocked

    def _log(self, was_blocked: str) -> None:
        if self.blocked and self.blocked != was_blocked:
            log.warning("publishers are blocked: %s", self.blocked)
        elif was_blocked and not self.blocked:
            log.info("publishers are no longer blocked")
        holders = self.disk_shares.held_back() if self.shortage and not self.blocked else []
        held_back = {holder.place: self.shortage for holder in holders}
        if held_back and not self.held_back:
            others = f" and {len(held_back) - 1} more" if len(held_back) > 1 else ""
            log.warning("publishers into %s%s are blocked: %s", holders[0].place, others, self.shortage)
        elif self.held_back and not self.shortage:
            log.info("publishers are no longer blocked")
        self.held_back = held_back

    def _shed(self) -> None:
        """Each holder keeps within its allowance or has just one message, but there may be very many of them."""
        for holder, shed in list(self.sheddable.items()):
            if self.resident < self._usable // 3:
                break
            if shed():
                self.sheddable.pop(holder, None)
        self._resident_after_shedding = self.resident
