"""Retained values in the store, one to a row: writing them, reading them for many at once, and finding them anew."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from typing import Any, Final

from msgspec import msgpack
from msgspec.structs import replace

from broker.model.drops import Drops
from broker.model.memory_cost import MESSAGE_OVERHEAD, memory_cost
from broker.model.message import Message, Version
from broker.store import rows
from broker.store.journal import Journal
from broker.store.retained_index import Account, Index, Slot, growth
from broker.store.retained_log import SORTED_AT_ONCE, IndexLog

log = logging.getLogger("crossdock.store")

NO_VERSION: Final[Version] = (-1, "")
EFFORT_OF_A_VALUE: Final = 12  # reading it and handing it to someone
_EFFORT_PER_READ: Final = 5000
_EFFORT_PER_TURN: Final = 4 * _EFFORT_PER_READ  # so that those who have waited for a read can use it
_BYTES_PER_READ: Final = 1 << 20
_LEAF_BYTES: Final = 2 << 10  # each change may have a leaf of the index written in its commit
_CACHE_BYTES: Final = 1 << 20
_LARGEST_CACHED: Final = _CACHE_BYTES // 16

Plan = Callable[[], list[Slot]]

_decode: Final = msgpack.Decoder(tuple[str, Message, int]).decode


class RetainedValues:
    """All vhosts' retained values. A value keeps its row when it is replaced."""

    def __init__(
        self, journal: Journal, account: Account, drops: Drops, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._journal = journal
        self._account = account
        self._drops = drops
        self._spawn = spawn
        self._are_in_memory = journal.store.status().kind == "memory"
        self._log = IndexLog(journal, account)
        self._cache: OrderedDict[int, Message] = OrderedDict()  # by row
        self._cache_bytes = 0
        self._just_read: dict[int, Message] = {}  # whatever their size, until those who asked have had their turn
        self._requests: deque[tuple[Index, Plan, Callable[[], None]]] = deque()
        self._is_reading = False
        self._changes = 0
        self._effort = 0  # in this turn of the loop

    def open(self) -> list[str]:
        """Read the indexes. Returns the vhosts that have one."""
        if not self._log.read():
            self._rebuild()
        if self._are_in_memory:
            self._account.retained += sum(each.size + each.count * MESSAGE_OVERHEAD for each in self._indexes())
        return [each.vhost for each in self._indexes() if each.count]

    def index(self, vhost: str) -> Index:
        return self._log.index(vhost)

    # Writing

    def growth(self, old: Slot | None, message: Message, site: str) -> int:
        """About how much more memory it takes to have this value in the place of `old`."""
        own = memory_cost(message) - _cost(old) if self._are_in_memory else 0
        return own + growth(old, message.key, site)

    def put(self, index: Index, old: Slot | None, message: Message, expires: int, search: int) -> None:
        journal, payload = self._journal, msgpack.encode((index.vhost, message, expires))
        row = journal.new_number() if old is None else old.row
        journal.put(rows.RETAINED_VALUE, row, payload)
        journal.pending_bytes += memory_cost(message) + _LEAF_BYTES
        slot = _slot_of(row, len(payload), message, expires, search)
        if expires and message.body and old is not None and (old.hides_older or not 0 < old.expires <= expires):
            slot = replace(slot, hides_older=True)
        self._replace(index, old, slot)
        self._keep(row, message)

    def remove(self, index: Index, slot: Slot) -> None:
        self._journal.put(rows.RETAINED_VALUE, slot.row, None)
        self._replace(index, slot, Slot(slot.key))

    def mark_overtaken(self, index: Index, slot: Slot, search: int) -> None:
        self._log.put(index, replace(slot, overtaken_in=search))

    def _replace(self, index: Index, old: Slot | None, new: Slot) -> None:
        self._changes += 1
        self._log.put(index, new)
        if self._are_in_memory:
            self._account.retained += _cost(new) - _cost(old)
        if old is not None:
            self._just_read.pop(old.row, None)
            if (cached := self._cache.pop(old.row, None)) is not None:
                self._cache_bytes -= memory_cost(cached)

    # Reading

    def at_hand(self, slot: Slot) -> Message | None:
        """For a slot that was looked up in this step of the loop."""
        message = self._cache.get(slot.row)
        if message is None:
            return self._just_read.get(slot.row)
        self._cache.move_to_end(slot.row)
        return message

    @property
    def is_busy(self) -> bool:
        """Searches have had their share of this turn of the loop."""
        return self._effort >= _EFFORT_PER_TURN

    def spend(self, effort: int) -> None:
        if effort and not self._effort:
            asyncio.get_running_loop().call_soon(self._rest)
        self._effort += effort

    def request(self, index: Index, plan: Plan, then: Callable[[], None]) -> None:
        """In a later turn, `plan` names some slots. Then `then` is called, with those that are unchanged at hand.

        Requests are served in order, a few together, so any number of them leaves the loop to others too.
        """
        self._requests.append((index, plan, then))
        if not self._is_reading:
            self._is_reading = True
            self._spawn(self._serve())

    async def load(self, index: Index, plan: Plan) -> None:
        """Like `request`. The values are at hand until the caller next waits."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.request(index, plan, lambda: None if done.done() else done.set_result(None))
        await done

    def _rest(self) -> None:
        self._effort = 0

    async def _serve(self) -> None:
        try:
            while self._requests:
                for then in await self._read_some():
                    try:
                        then()
                    except Exception:
                        log.exception("a step that waited for retained values failed")
                await asyncio.sleep(0)
                self._just_read = {}
        except asyncio.CancelledError:
            self._requests.clear()
            raise
        self._is_reading = False

    async def _read_some(self) -> list[Callable[[], None]]:
        served: list[Callable[[], None]] = []
        wanted: dict[int, tuple[Index, Slot]] = {}
        effort = size = 0
        while self._requests and effort < _EFFORT_PER_READ and size < _BYTES_PER_READ:
            index, plan, then = self._requests.popleft()
            before = self._effort
            slots = plan()
            effort += self._effort - before + (len(slots) + 1) * EFFORT_OF_A_VALUE
            served.append(then)
            for slot in slots:
                size += slot.size
                if (message := self._cache.get(slot.row)) is not None:
                    self._just_read[slot.row] = message
                else:
                    wanted[slot.row] = index, slot
        changes = self._changes
        if wanted:
            payloads = await self._journal.read(rows.RETAINED_VALUE, list(wanted))
        else:
            payloads = await asyncio.sleep(0, {})
        for row, (index, slot) in wanted.items():
            if changes != self._changes and not is_same(index.get(slot.key), slot):
                continue
            if row in payloads:
                message = self._just_read[row] = _decode(payloads[row])[1]
                self._keep(row, message)
            else:
                key = slot.key[:255].decode(errors="backslashreplace")
                log.error("the retained value of %r in vhost %r is damaged in the store, and lost", key, index.vhost)
                self._drops.count("damaged", "the retained values", int(not slot.is_clear))
                self.remove(index, slot)
        return served

    def _keep(self, row: int, message: Message) -> None:
        if (cost := memory_cost(message)) <= _LARGEST_CACHED and row not in self._cache:
            self._cache[row] = message
            self._cache_bytes += cost
            while self._cache_bytes > _CACHE_BYTES:
                self._cache_bytes -= memory_cost(self._cache.popitem(last=False)[1])

    # Starting

    def _indexes(self) -> list[Index]:
        return list(self._log.indexes.values())

    def _rebuild(self) -> None:
        """The values' rows hold all that the index does."""
        found: list[tuple[str, Slot]] = []
        is_needed = False
        for row, payload in self._journal.scan(rows.RETAINED_VALUE):
            if not is_needed:
                is_needed = True
                log.error("the index of retained values is damaged; the site starts when it has been made anew")
            if payload is None:
                log.error("retained value %d in the store is damaged, and lost", row)
                self._drops.count("damaged", "the retained values")
                self._journal.put(rows.RETAINED_VALUE, row, None)
                continue
            vhost, message, expires = _decode(payload)
            found.append((vhost, _slot_of(row, len(payload), message, expires, 0)))
            if len(found) >= SORTED_AT_ONCE:
                self._adopt(found)
        self._adopt(found)
        if is_needed:
            self._log.write_whole()

    def _adopt(self, found: list[tuple[str, Slot]]) -> None:
        for vhost, slot in sorted(found, key=lambda each: (each[0], each[1].key)):
            index = self.index(vhost)
            if (older := index.get(slot.key)) is not None:  # an earlier loss had left its row behind
                self._journal.put(rows.RETAINED_VALUE, older.row, None)
            index.put(slot)
        found.clear()


def is_same(now: Slot | None, before: Slot) -> bool:
    """Whether both are of one value. A value that takes another's row has a higher version."""
    return now is not None and (now.row, now.clock, now.site) == (before.row, before.clock, before.site)


def _cost(slot: Slot | None) -> int:
    return slot.size + MESSAGE_OVERHEAD if slot is not None and slot.row else 0


def _slot_of(row: int, size: int, message: Message, expires: int, search: int) -> Slot:
    clock, site = message.version or NO_VERSION
    return Slot(message.key, row, size, clock, site, expires, not message.body, search)
