"""Frames to bytes and back: the greeting, packets, the pieces in them, and lists of serials.

A piece is a part of one channel's frame, with a number that holds the channel and the flags below.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import sub
from typing import Any, Final

import zstandard
from msgspec import MsgspecError, msgpack
from xxhash import xxh3_64_digest

from adapters.site.frames import Frame, Greeting, Packet

GREETING_BYTES: Final = 256 << 10
PACKET_BYTES: Final = 1 << 20
# What a frame may hold beside one body: that message's properties, or the longest list of serials.
FRAME_SLACK: Final = 4 << 20

# How a frame is compressed
RAW: Final = 0
STREAMED: Final = 1  # in its channel's zstd stream
ALONE: Final = 2  # as a zstd frame of its own
FORM: Final = 3
# Other flags of a piece
MORE: Final = 4  # of its frame follows
OPENS: Final = 8  # its channel
CHANNEL_SHIFT: Final = 4

_COMPRESS_FROM: Final = 96
_WINDOW_LOG: Final = 15  # a stream remembers 32 KiB, and so costs each site about 200 KiB
_STREAM: Final = zstandard.ZstdCompressionParameters.from_level(1, window_log=_WINDOW_LOG, hash_log=13)
_FED_AT_ONCE: Final = 2048  # four bytes of a stream can stand for its whole window
_BROKEN: Final = (MsgspecError, zstandard.ZstdError, RecursionError, ValueError, OverflowError)

encode: Final = msgpack.Encoder().encode
_decode_greeting: Final = msgpack.Decoder(Greeting).decode
_decode_packet: Final = msgpack.Decoder(Packet).decode
_decode_frame: Final = msgpack.Decoder(Frame).decode
_compress: Final = zstandard.ZstdCompressor(level=1).compress
_decompress: Final = zstandard.ZstdDecompressor().decompress

Piece = tuple[int, bytes | memoryview]


class FrameError(Exception):
    """The peer does not keep to the site protocol."""


def encode_greeting(frame: Greeting) -> bytes:
    form, data = compress_alone(encode(frame))
    return bytes([form]) + data


def decode_greeting(message: bytes) -> Greeting:
    if len(message) < 2 or message[0] not in (RAW, ALONE):
        raise FrameError("a message is not a greeting")
    check_size(len(message) - 1, GREETING_BYTES)
    data = message[1:] if message[0] == RAW else _decompress_alone(message[1:], GREETING_BYTES)
    frame: Greeting = _checked(_decode_greeting, data)
    return frame


def checksum(packet: bytes | memoryview) -> bytes:
    return xxh3_64_digest(packet)[:4]


def encode_packet(ask: int, pieces: list[Piece], received: int = 0, arrival_ms: int = 0) -> bytes:
    data = encode((ask, pieces, received, arrival_ms) if received else (ask, pieces))
    return data + checksum(data)


def decode_packet(message: bytes) -> Packet:
    data = memoryview(message)[:-4]
    if checksum(data) != message[-4:]:
        raise FrameError("a packet is damaged")
    packet: Packet = _checked(_decode_packet, data)
    return packet


def compress_alone(frame: bytes) -> tuple[int, bytes]:
    """Returns the form too."""
    if len(frame) >= _COMPRESS_FROM and len(packed := _compress(frame)) < len(frame):
        return ALONE, packed
    return RAW, frame


def check_size(size: int, most: int) -> None:
    if size > most:
        raise FrameError(f"a frame is larger than {most} bytes")


def differences(serials: list[int], before: int = 0) -> list[int]:
    """Serials are long, but close to each other."""
    return list(map(sub, serials, [before, *serials]))


def serials_from(steps: list[int], before: int = 0) -> list[int]:
    serials = list(accumulate(steps, initial=before))[1:]
    if serials and (min(serials) < 0 or max(serials) >> 63):
        raise FrameError("a serial is out of range")
    return serials


class StreamCompressor:
    """Compresses one channel's frames, each with the help of those before it."""

    def __init__(self) -> None:
        self._stream = zstandard.ZstdCompressor(compression_params=_STREAM).compressobj()

    def compress(self, frame: bytes) -> bytes:
        return self._stream.compress(frame) + self._stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)


class Assembler:
    """Puts one channel's frames together from their pieces."""

    def __init__(self) -> None:
        self.unfinished = bytearray()
        self.stream: Any = None

    def feed(self, flags: int, piece: memoryview, most: int) -> Frame | None:
        """`most` bounds the frame, compressed or not."""
        check_size(len(self.unfinished) + len(piece), most)
        if flags & MORE or self.unfinished:
            self.unfinished += piece
            if flags & MORE:
                return None
            piece, self.unfinished = memoryview(self.unfinished), bytearray()
        form = flags & FORM
        if form == FORM:
            raise FrameError("a frame is compressed in an unknown way")
        data = piece if form == RAW else _decompress_alone(piece, most) if form == ALONE else self._next(piece, most)
        frame: Frame = _checked(_decode_frame, data)
        return frame

    def _next(self, packed: memoryview, most: int) -> bytes:
        if self.stream is None:
            self.stream = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG).decompressobj()
        parts, size = [], 0
        for start in range(0, len(packed), _FED_AT_ONCE):
            part: bytes = _checked(self.stream.decompress, packed[start : start + _FED_AT_ONCE])
            parts.append(part)
            size += len(part)
            check_size(size, most)
        return b"".join(parts)


def _decompress_alone(packed: bytes | memoryview, most: int) -> bytes:
    size: int = _checked(zstandard.frame_content_size, packed)
    if size < 0:
        raise FrameError("a compressed frame does not state its size")
    check_size(size, most)
    data: bytes = _checked(_decompress, packed)
    return data


def _checked(read: Callable[[Any], Any], data: bytes | memoryview) -> Any:
    try:
        return read(data)
    except _BROKEN as error:
        raise FrameError(f"a frame is broken: {error}") from None
