"""Frames to WebSocket messages and back. A message is one byte of flags and a chunk of a frame, which may be zstd."""

from collections.abc import Iterator
from typing import Final

import zstandard
from msgspec import MsgspecError, msgpack

from adapters.link.contract import Delivery
from adapters.site.frames import Frame
from broker.model.memory_cost import memory_cost

# Short enough that one crosses a very slow line between two heartbeats.
CHUNK_BYTES: Final = 32 << 10
GREETING_BYTES: Final = 256 << 10
# What a frame may hold beside one body: that message's properties, or the longest list of serials.
FRAME_SLACK: Final = 4 << 20

_MORE: Final = 1
_COMPRESSED: Final = 2
_COMPRESS_FROM: Final = 256
_BATCH_COST: Final = 512 << 10

encode: Final = msgpack.Encoder().encode
_decode: Final = msgpack.Decoder(Frame).decode
_compress: Final = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
_decompress: Final = zstandard.ZstdDecompressor().decompress


class FrameError(Exception):
    """The peer does not speak the site protocol."""


def batches(deliveries: list[Delivery]) -> Iterator[list[Delivery]]:
    """Short ones, so that the receiver works on one while the next travels. A large message goes alone."""
    batch: list[Delivery] = []
    room = _BATCH_COST
    for delivery in deliveries:
        cost = memory_cost(delivery.message)
        if cost > room and batch:
            yield batch
            batch, room = [], _BATCH_COST
        batch.append(delivery)
        room -= cost
    if batch:
        yield batch


def chunks(encoded: bytes) -> Iterator[bytes]:
    flags = 0
    if len(encoded) >= _COMPRESS_FROM and len(packed := _compress(encoded)) < len(encoded):
        flags, encoded = _COMPRESSED, packed
    for start in range(0, len(encoded), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        yield bytes([flags | (_MORE if end < len(encoded) else 0)]) + encoded[start:end]


class Assembler:
    """Puts frames together from their chunks."""

    def __init__(self) -> None:
        self.max_frame = GREETING_BYTES
        self.long_chunks = 0
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> Frame | None:
        if len(chunk) < 2 or chunk[0] > _MORE | _COMPRESSED:
            raise FrameError("a message is not a chunk of a frame")
        self._check_size(len(self._partial) + len(chunk) - 1)
        self._partial += memoryview(chunk)[1:]
        if chunk[0] & _MORE:
            self.long_chunks += 1
            return None
        whole, self._partial = self._partial, bytearray()
        try:
            frame: Frame = _decode(self._unpack(whole) if chunk[0] & _COMPRESSED else whole)
        except (MsgspecError, zstandard.ZstdError, RecursionError, ValueError, OverflowError) as error:
            raise FrameError(f"a frame is broken: {error}") from None
        return frame

    def _unpack(self, packed: bytearray) -> bytes:
        size = zstandard.frame_content_size(packed)
        if size < 0:
            raise FrameError("a compressed frame does not state its size")
        self._check_size(size)
        return _decompress(packed)

    def _check_size(self, size: int) -> None:
        if size > self.max_frame:
            raise FrameError(f"a frame is larger than {self.max_frame} bytes")
