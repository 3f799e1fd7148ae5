"""The index of retained values: each vhost's keys in order, in leaves that stay in memory compressed."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Final, Protocol

import zstandard
from msgspec import Struct, msgpack

_MOST_SLOTS: Final = 128
_MOST_NAME_BYTES: Final = 8 << 10
# An open leaf takes about 40 KiB, and opening one is most of what a publish costs. So spare room keeps more open.
_FEWEST_OPEN: Final = 32
_MOST_OPEN: Final = 512
_ROOM_PER_OPEN_LEAF: Final = 256 << 10
_USUAL_SITE_BYTES: Final = 64
_LEAF_COST: Final = 400
# A slot counts for this much however well it packs, since it packs less well once it has been replaced.
SLOT_COST: Final = 13
# Effort is about a microsecond: looking at one short key.
_EFFORT_OF_A_LEAF: Final = 30
_BYTES_PER_EFFORT: Final = 32


class Slot(Struct, array_like=True, frozen=True, gc=False):
    """All that is known of a retained value without reading it."""

    key: bytes
    row: int = 0  # 0 in the log says that the key has gone
    size: int = 0  # of the row
    clock: int = -1  # these two are its version
    site: str = ""
    expires: int = 0
    is_clear: bool = False
    set_in: int = 0  # the number of the newest search when it was set, if any was open
    overtaken_in: int = 0  # likewise, when a message that is not retained was last published with its key
    hides_older: bool = False  # it may expire before something that it replaced would have


class Account(Protocol):
    retained: int  # the memory that retained values take

    @property
    def retained_room(self) -> int: ...


class Seeker(Protocol):
    effort: int

    def seek(self, key: bytes) -> bytes | None:
        """The key itself if it is wanted. Else a higher one below which none is, or None if no higher one is."""


_key_of: Final = attrgetter("key")
_decode: Final = msgpack.Decoder(list[Slot]).decode
_compress: Final = zstandard.ZstdCompressor(level=1).compress
_decompress: Final = zstandard.ZstdDecompressor().decompress


class Leaf(Struct, array_like=True, eq=False, gc=False):
    """The slots from the key `first` up to the next leaf's. It is stored as it is."""

    vhost: str
    number: int
    first: bytes
    packed: bytes = b""  # it may lack changes while the leaf is open
    count: int = 0
    clears: int = 0
    size: int = 0  # of its values' rows
    name_bytes: int = 0  # of its keys and sites
    earliest: int = 0  # no slot expires before; 0 if none does
    unpacked: int = 0  # at most what packing will add

    def tally(self, slot: Slot, sign: int) -> None:
        self.count += sign
        self.clears += sign * slot.is_clear
        self.size += sign * slot.size
        self.name_bytes += sign * (len(slot.key) + len(slot.site))
        if sign > 0 and slot.expires and not 0 < self.earliest <= slot.expires:
            self.earliest = slot.expires

    def cost(self) -> int:
        return _LEAF_COST + len(self.first) + max(len(self.packed) + self.unpacked, self.count * SLOT_COST)


class Leaves:
    """What the vhosts' indexes share: the few leaves that are open, and the lists of those to be written."""

    def __init__(self, account: Account, new_number: Callable[[], int]) -> None:
        self.account = account
        self.new_number = new_number
        self.dirty: dict[Leaf, None] = {}  # their rows lack changes that the log has
        # By number, those whose range has changed, or None if they have gone. They must all be in the next commit.
        self.reshaped: dict[int, Leaf | None] = {}
        self._open: OrderedDict[Leaf, list[Slot]] = OrderedDict()
        self._changed: set[Leaf] = set()  # since they were packed

    def slots(self, leaf: Leaf) -> list[Slot]:
        """The list is good until the next call."""
        slots = self._open.get(leaf)
        if slots is not None:
            self._open.move_to_end(leaf)
            return slots
        most = min(max(self.account.retained_room // _ROOM_PER_OPEN_LEAF, _FEWEST_OPEN), _MOST_OPEN)
        for _ in range(min(len(self._open) + 1 - most, 2)):
            self.pack(next(iter(self._open)))
            self._open.popitem(last=False)
        slots = self._open[leaf] = _decode(_decompress(leaf.packed)) if leaf.packed else []
        return slots

    def touch(self, leaf: Leaf) -> None:
        self._changed.add(leaf)
        self.dirty[leaf] = None

    def pack(self, leaf: Leaf) -> None:
        if leaf in self._changed:
            self._changed.remove(leaf)
            before = leaf.cost()
            # The copy lets go of the room that the compressor took for the worst case.
            leaf.packed, leaf.unpacked = bytes(memoryview(_compress(msgpack.encode(self._open[leaf])))), 0
            self.account.retained += leaf.cost() - before

    def reshape(self, leaf: Leaf, slots: list[Slot]) -> None:
        self.slots(leaf)[:] = slots
        before = leaf.cost()
        leaf.count = leaf.clears = leaf.size = leaf.name_bytes = leaf.earliest = 0
        for slot in slots:
            leaf.tally(slot, 1)
        self.account.retained += leaf.cost() - before
        self.touch(leaf)
        self.pack(leaf)
        self.reshaped[leaf.number] = leaf

    def drop(self, leaf: Leaf) -> None:
        self.account.retained -= leaf.cost()
        self._open.pop(leaf, None)
        self._changed.discard(leaf)
        self.dirty.pop(leaf, None)
        self.reshaped[leaf.number] = None


class Index:
    """One vhost's slots by key."""

    def __init__(self, shared: Leaves, vhost: str) -> None:
        self.vhost = vhost
        self.count = 0
        self.clears = 0
        self.size = 0  # of the values' rows
        self._shared = shared
        self._leaves: list[Leaf] = []
        self._firsts: list[bytes] = []

    def restore(self, leaves: list[Leaf]) -> None:
        """In order. The first begins at the empty key."""
        self._leaves, self._firsts = leaves, [leaf.first for leaf in leaves]
        for leaf in leaves:
            self.count += leaf.count
            self.clears += leaf.clears
            self.size += leaf.size
            self._shared.account.retained += leaf.cost()

    def forget(self) -> None:
        for leaf in self._leaves:
            self._shared.drop(leaf)
        self._leaves, self._firsts = [], []
        self.count = self.clears = self.size = 0

    def get(self, key: bytes) -> Slot | None:
        if not self._leaves:
            return None
        slots = self._shared.slots(self._leaves[bisect_right(self._firsts, key) - 1])
        at = bisect_left(slots, key, key=_key_of)
        return slots[at] if at < len(slots) and slots[at].key == key else None

    def put(self, slot: Slot) -> None:
        """A slot without a row removes its key."""
        if not self._leaves:
            if not slot.row:
                return
            self._add_leaf(0, b"", [])
        shared, place = self._shared, bisect_right(self._firsts, slot.key) - 1
        leaf = self._leaves[place]
        slots = shared.slots(leaf)
        at = bisect_left(slots, slot.key, key=_key_of)
        old = slots[at] if at < len(slots) and slots[at].key == slot.key else None
        if slot == old or (old is None and not slot.row):
            return
        before = leaf.cost()
        if old is not None:
            self._tally(leaf, slots.pop(at), -1)
        if slot.row:
            slots.insert(at, slot)
            self._tally(leaf, slot, 1)
            leaf.unpacked += growth(old, slot.key, slot.site)
        shared.account.retained += leaf.cost() - before
        shared.touch(leaf)
        if not slot.row:
            if _is_within(leaf.count, leaf.name_bytes, 0.25):
                self._join(place)
        elif leaf.count > 1 and not _is_within(leaf.count, leaf.name_bytes, 1):
            left, right = slots[: leaf.count // 2], slots[leaf.count // 2 :]
            shared.reshape(leaf, left)
            self._add_leaf(place + 1, right[0].key, right)

    def walk(self, seeker: Seeker, start: bytes, most: int, effort: int) -> tuple[list[Slot], bytes | None]:
        """The wanted slots from `start` on, within both limits, and where to go on: None at the end."""
        found: list[Slot] = []
        effort += seeker.effort
        target: bytes | None = start
        while target is not None and self._leaves:
            place = bisect_right(self._firsts, target) - 1
            slots = self._shared.slots(self._leaves[place])
            at = bisect_left(slots, target, key=_key_of)
            seeker.effort += _EFFORT_OF_A_LEAF
            while at < len(slots):
                key = slots[at].key
                if len(found) >= most or (seeker.effort >= effort and key > start):
                    return found, key
                seeker.effort += 1 + len(key) // _BYTES_PER_EFFORT
                target = seeker.seek(key)
                if target is None:
                    return found, None
                if target == key:
                    found.append(slots[at])
                    at += 1
                else:
                    at = bisect_left(slots, target, at + 1, key=_key_of)
            target = max(target, self._firsts[place + 1]) if place + 1 < len(self._leaves) else None
        return found, None

    def expired(self, start: bytes, now: int) -> tuple[list[Slot], bytes | None]:
        """Those of the next leaf that may have any, which the caller must remove, and where to go on."""
        for place in range(max(bisect_right(self._firsts, start) - 1, 0), len(self._leaves)):
            leaf = self._leaves[place]
            if 0 < leaf.earliest <= now:
                slots = self._shared.slots(leaf)
                leaf.earliest = min((slot.expires for slot in slots if slot.expires > now), default=0)
                following = self._firsts[place + 1] if place + 1 < len(self._leaves) else None
                return [slot for slot in slots if 0 < slot.expires <= now], following
        return [], None

    def _tally(self, leaf: Leaf, slot: Slot, sign: int) -> None:
        leaf.tally(slot, sign)
        self.count += sign
        self.clears += sign * slot.is_clear
        self.size += sign * slot.size

    def _add_leaf(self, place: int, first: bytes, slots: list[Slot]) -> None:
        leaf = Leaf(self.vhost, self._shared.new_number(), first)
        self._leaves.insert(place, leaf)
        self._firsts.insert(place, first)
        self._shared.account.retained += leaf.cost()
        self._shared.reshape(leaf, slots)

    def _join(self, place: int) -> None:
        """A small leaf and a neighbour, if they fit in one."""
        if not self.count:
            self.forget()
            return
        for second in range(max(place, 1), min(place + 2, len(self._leaves))):
            left, right = self._leaves[second - 1], self._leaves[second]
            fits = _is_within(left.count + right.count, left.name_bytes + right.name_bytes, 0.75)
            if fits or not self._leaves[place].count:
                self._shared.reshape(left, [*self._shared.slots(left), *self._shared.slots(right)])
                self._shared.drop(right)
                del self._leaves[second], self._firsts[second]
                return


def growth(old: Slot | None, key: bytes, site: str) -> int:
    """The most that a new slot for this key adds to the index's cost."""
    if old is None:
        return len(key) + len(site) + SLOT_COST
    # A leaf holds the same few sites again and again, but another site can send a name of any length.
    return len(site) if len(site) > _USUAL_SITE_BYTES and site != old.site else 0


def _is_within(count: int, name_bytes: int, share: float) -> bool:
    return count <= _MOST_SLOTS * share and name_bytes <= _MOST_NAME_BYTES * share
