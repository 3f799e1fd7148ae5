"""Messages on disk. Each is stored once, in a block, however many queues point at it."""

from typing import Final

from msgspec import Raw, msgpack

from broker.message import Message, weigh
from broker.store import rows
from broker.store.journal import Journal

# An address is a block's number and an index within it, so it stays valid when a block is rewritten without its dead.
INDEX_BITS: Final = 16
INDEX_MASK: Final = (1 << INDEX_BITS) - 1
# Blocks are accounted in body bytes plus this much for each message.
ENVELOPE_BYTES: Final = 64

_MAX_WEIGHT: Final = 512 << 10
# A lighter block is rewritten with the next commit's messages, or a trickle would leave one row for each message.
_MIN_WEIGHT: Final = 32 << 10
_SPARSE_MIN_BYTES: Final = 2 << 10
_CACHE_BYTES: Final = 2 << 20
_DEAD: Final = Raw(b"\xc0")

_decode: Final = msgpack.Decoder(list[Message | None]).decode
_decode_raw: Final = msgpack.Decoder(list[Raw]).decode


class Block:
    __slots__ = ("live", "pages", "size")

    def __init__(self) -> None:
        self.size = 0
        self.live = 0  # counted once for each entry, so it can exceed `size`
        self.pages: list[int] = []  # every page that ever pointed here


class Blocks:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.known: dict[int, Block] = {}
        self.sparse: set[int] = set()  # mostly dead, and worth rewriting
        self._damaged: set[int] = set()
        self._open_number = 0
        self._open = Block()
        self._open_messages: list[Message | None] = []
        self._open_weight = 0
        self._placed: dict[int, int] = {}  # serial to address, within the commit being gathered
        self._cache: dict[int, tuple[list[Message | None], int]] = {}
        self._cache_bytes = 0

    def place(self, serial: int, message: Message) -> int:
        """Store the message unless another queue just did. The caller must `hold` the address in the same step."""
        address = self._placed.get(serial)
        if address is not None:
            return address
        if not self._placed:
            self._journal.defer(self._write, last=True)
        if self._open_weight >= _MAX_WEIGHT:
            self._write_open()
        if not self._open_number:
            self._open_number = self._journal.new_number()
            self._open = self.known[self._open_number] = Block()
        address = self._placed[serial] = self._open_number << INDEX_BITS | len(self._open_messages)
        self._open_messages.append(message)
        self._open_weight += weigh(message)
        self._open.size += len(message.body) + ENVELOPE_BYTES
        return address

    def hold(self, number: int, page: int, size: int) -> None:
        block = self.known.get(number)
        if block is None:
            block = self.known[number] = Block()
        block.live += size
        if not block.pages or block.pages[-1] != page:
            block.pages.append(page)

    def release(self, number: int, size: int) -> None:
        block = self.known[number]
        block.live -= size
        if block.live <= 0:
            # A page written later in this commit may still come to point at a message just placed here.
            self._journal.defer(lambda: self._delete_if_dead(number), last=True)
        elif block.live * 4 <= block.size and block.size >= _SPARSE_MIN_BYTES and number != self._open_number:
            self.sparse.add(number)

    async def read(self, addresses: list[int]) -> list[Message | None]:
        """The messages at these addresses, None for each that is damaged."""
        highest: dict[int, int] = {}
        for address in addresses:
            highest[address >> INDEX_BITS] = max(address & INDEX_MASK, highest.get(address >> INDEX_BITS, 0))
        found: dict[int, list[Message | None]] = {}
        for number, index in highest.items():
            if number == self._open_number:
                found[number] = self._open_messages
            elif number in self._cache and len(self._cache[number][0]) > index:
                found[number] = self._cache[number][0]
        wanted = [number for number in highest if number not in found]
        payloads = await self._journal.read(rows.BLOCK, wanted) if wanted else {}
        for number in wanted:
            if number in payloads:
                found[number] = self._remember(number, payloads[number])
            elif number in self.known:
                self._damaged.add(number)
        return [found[at >> INDEX_BITS][at & INDEX_MASK] if at >> INDEX_BITS in found else None for at in addresses]

    async def rewrite(self, number: int, live_indexes: set[int]) -> None:
        """Store the block again with only these messages."""
        payload = (await self._journal.read(rows.BLOCK, [number])).get(number)
        if payload is not None and number in self.known:
            kept = [raw if index in live_indexes else _DEAD for index, raw in enumerate(_decode_raw(payload))]
            self._journal.put(rows.BLOCK, number, msgpack.encode(kept))
            self.known[number].size = self.known[number].live

    def _remember(self, number: int, payload: bytes) -> list[Message | None]:
        messages = _decode(payload)
        block = self.known.get(number)
        if block is not None and not block.size:  # unknown since the last start
            block.size = sum(len(message.body) + ENVELOPE_BYTES for message in messages if message is not None)
        self._uncache(number)
        self._cache[number] = messages, len(payload)
        self._cache_bytes += len(payload)
        while self._cache_bytes > _CACHE_BYTES:
            self._uncache(next(iter(self._cache)))
        return messages

    def _uncache(self, number: int) -> None:
        if number in self._cache:
            self._cache_bytes -= self._cache.pop(number)[1]

    def _delete_if_dead(self, number: int) -> None:
        block = self.known.get(number)
        if block is None or block.live > 0:
            return
        del self.known[number]
        self.sparse.discard(number)
        self._uncache(number)
        if number == self._open_number:
            self._close_open()
        # A damaged row stays: it is evidence, and deleting it could fail the whole commit.
        if number not in self._damaged:
            self._journal.put(rows.BLOCK, number, None)

    def _write(self) -> None:
        self._placed.clear()
        if self._open_number:
            self._write_open()

    def _write_open(self) -> None:
        self._journal.put(rows.BLOCK, self._open_number, msgpack.encode(self._open_messages))
        if self._open_weight >= _MIN_WEIGHT:
            self._close_open()

    def _close_open(self) -> None:
        self._open_number, self._open_messages, self._open_weight = 0, [], 0
