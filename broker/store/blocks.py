"""Messages on disk. Each is stored once, in a block, however many queues point at it."""

from array import array
from typing import Final

from msgspec import DecodeError, Raw, msgpack

from broker.model.memory_cost import MESSAGE_OVERHEAD
from broker.model.message import Message
from broker.store import rows
from broker.store.journal import Journal

# An address is a block's number and an index within it, so it stays valid when a block is rewritten without its dead.
INDEX_BITS: Final = 16
INDEX_MASK: Final = (1 << INDEX_BITS) - 1
# An entry holds its message's body bytes in a block, plus this much.
ENVELOPE_BYTES: Final = 64

# Reading one message means reading its block. A message of this size or more has a block to itself.
MAX_BLOCK_BYTES: Final = 128 << 10
# A smaller block is rewritten with the next commit's messages, or a trickle would leave one row for each message.
MIN_BLOCK_BYTES: Final = 32 << 10
_SPARSE_MIN_BYTES: Final = 2 << 10
BLOCKS_PER_READ: Final = 32
ERASED: Final = Raw(b"\xc0")

decode_message: Final = msgpack.Decoder(Message | None).decode
split_block: Final = msgpack.Decoder(list[Raw]).decode


class Block:
    """What is known in memory of one block."""

    __slots__ = ("holds", "live", "pages", "size")

    def __init__(self) -> None:
        self.size = 0  # roughly; 0 from a start until the block is read
        self.live = 0  # counted once for each entry, so it can exceed `size`
        self.holds = 0  # how often it has gained entries
        self.pages = array("q")  # every page that ever pointed here


class Blocks:
    """Writes, reads and frees the blocks of all queues."""

    def __init__(self, journal: Journal, cache_bytes: int) -> None:
        self._journal = journal
        self.known: dict[int, Block] = {}
        self.sparse: set[int] = set()  # probably mostly dead, and worth rewriting
        self._damaged: set[int] = set()
        self._open_number = 0
        self._open = Block()
        self._open_messages: list[Message] = []
        self._placed: dict[int, int] = {}  # serial to address, within the commit being gathered
        self._cache: rows.RowCache[list[Raw]] = rows.RowCache(cache_bytes)

    def restore_sparse(self) -> None:
        """Once every page holds its blocks."""
        for number, _ in self._journal.scan(rows.SPARSE):
            if number in self.known:
                self.sparse.add(number)
            else:
                self._journal.put(rows.SPARSE, number, None)

    def place(self, serial: int, message: Message, cost: int) -> int:
        """Store the message unless another queue just did. The caller must `hold` the address in the same step."""
        placed = self._placed
        if serial in placed:
            return placed[serial]
        if not placed:
            self._journal.defer(self._write, last=True)
        size = cost - MESSAGE_OVERHEAD + ENVELOPE_BYTES
        if not self._open_number or self._open.size + size > MAX_BLOCK_BYTES:
            self._open_next()
        address = placed[serial] = self._open_number << INDEX_BITS | len(self._open_messages)
        self._open_messages.append(message)
        self._open.size += size
        return address

    def hold(self, number: int, page: int, size: int) -> None:
        block = self.known.get(number)
        if block is None:
            block = self.known[number] = Block()
        block.live += size
        block.holds += 1
        if not block.pages or block.pages[-1] != page:
            block.pages.append(page)

    def release(self, number: int, size: int) -> None:
        block = self.known[number]
        block.live -= size
        if block.live <= 0:
            # A page written later in this commit may still come to point at a message just placed here.
            self._journal.defer(lambda: self._delete_if_dead(number), last=True)
        elif number != self._open_number:
            self._note_if_sparse(number, block)

    async def read(self, addresses: list[int]) -> list[Message | None]:
        """The messages at these addresses, None for each that is damaged."""
        by_block: dict[int, list[int]] = {}
        for address in addresses:
            by_block.setdefault(address >> INDEX_BITS, []).append(address)
        found: dict[int, Message | None] = {}
        wanted: list[int] = []
        for number, inside in by_block.items():
            if number == self._open_number:
                found.update({address: self._open_messages[address & INDEX_MASK] for address in inside})
            elif (cached := self._cache.get(number)) is not None:
                _pick(cached, inside, found)
            else:
                wanted.append(number)
        for start in range(0, len(wanted), BLOCKS_PER_READ):
            some = wanted[start : start + BLOCKS_PER_READ]
            payloads = await self._journal.read(rows.BLOCK, some)
            for number in some:
                if number in payloads:
                    _pick(self._remember(number, payloads[number]), by_block[number], found)
                elif number in self.known:
                    self._damaged.add(number)
        return [found.get(address) for address in addresses]

    async def rewrite(self, number: int, live_indexes: set[int] | None) -> None:
        """Store a sparse block again with only these messages, if that saves enough. None leaves it as it is."""
        payload = None if live_indexes is None else (await self._journal.read(rows.BLOCK, [number])).get(number)
        block = self.known.get(number)
        if block is None:
            return
        if payload is not None and live_indexes is not None:
            kept = msgpack.encode(
                [raw if at in live_indexes else ERASED for at, raw in enumerate(split_block(payload))]
            )
            if len(kept) * 2 <= len(payload):
                self._journal.put(rows.BLOCK, number, kept)
                self._journal.freed_bytes += len(payload) - len(kept)
        block.size = block.live
        self._forget_sparse(number)

    def _note_if_sparse(self, number: int, block: Block) -> None:
        is_sparse = not block.size or (block.live * 4 <= block.size and block.size >= _SPARSE_MIN_BYTES)
        if is_sparse and number not in self.sparse:
            self.sparse.add(number)
            self._journal.put(rows.SPARSE, number, b"")

    def _forget_sparse(self, number: int) -> None:
        if number in self.sparse:
            self.sparse.remove(number)
            self._journal.put(rows.SPARSE, number, None)

    def _remember(self, number: int, payload: bytes) -> list[Raw]:
        messages = split_block(payload)
        block = self.known.get(number)
        if block is not None:
            block.size = block.size or len(payload)
            self._cache.put(number, messages, len(payload))
        return messages

    def _delete_if_dead(self, number: int) -> None:
        block = self.known.get(number)
        if block is None or block.live > 0:
            return
        del self.known[number]
        self._forget_sparse(number)
        self._cache.remove(number)
        if number == self._open_number:
            self._open_number, self._open_messages = 0, []
        # A damaged row stays: most of what it held can still be picked out by hand.
        if number in self._damaged:
            self._damaged.remove(number)
        else:
            self._journal.put(rows.BLOCK, number, None)
            self._journal.freed_bytes += block.size or MAX_BLOCK_BYTES

    def _write(self) -> None:
        self._placed.clear()
        if self._open_number:
            self._write_open(self._open.size >= MIN_BLOCK_BYTES)

    def _open_next(self) -> None:
        if self._open_number:
            self._write_open(True)
        self._open_number = self._journal.new_number()
        self._open = self.known[self._open_number] = Block()

    def _write_open(self, is_final: bool) -> None:
        self._journal.put(rows.BLOCK, self._open_number, msgpack.encode(self._open_messages))
        if is_final:
            self._open_number, self._open_messages = 0, []


def _pick(block: list[Raw], addresses: list[int], found: dict[int, Message | None]) -> None:
    """Only what is asked for is decoded, as the rest of a block may belong to a thousand other queues."""
    for address in addresses:
        try:
            found[address] = decode_message(block[address & INDEX_MASK])
        except (DecodeError, IndexError):
            found[address] = None
