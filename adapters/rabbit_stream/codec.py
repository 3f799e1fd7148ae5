"""Frames to and from bytes, without I/O. A frame is its size, a key, a version and the fields of that key."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Final

from msgspec import Struct

from adapters.rabbit_stream.codes import RESPONSE, Code, Key, OffsetType, StreamError
from adapters.transport.integers import unsigned

MAX_ITEMS: Final = 10_000  # in a list or a map
MAX_ENTRIES: Final = 100_000  # in a publish, and likewise the messages in all its batches
CHUNK_OVERHEAD: Final = 57  # of a frame that delivers a chunk
ENTRY_OVERHEAD: Final = 4

# Clients differ on whether their TUNE is an answer.
_FROM_CLIENTS: Final = {int(key): key for key in Key if key.layout or key is Key.HEARTBEAT} | {
    Key.TUNE | RESPONSE: Key.TUNE
}
_NUMBERS: Final = {letter: struct.Struct(">" + letter) for letter in "BHIQqhi"}
_SIZE: Final = _NUMBERS["I"]
_HEAD: Final = struct.Struct(">IHH")
_CHUNK: Final = struct.Struct(">BBBHIqQQIIII")
_CHUNK_MAGIC: Final = 0x50
_EPOCH: Final = 1  # counts a stream's changes of leader
_IS_BATCH: Final = 0x80
_PLAIN: Final = 0
_GZIP: Final = 1
_WITH_FILTER: Final = 2  # the version of a publish


class SubBatch(Struct, frozen=True):
    """Messages that share one publishing id."""

    compression: int
    count: int
    size: int  # when it is unpacked
    data: bytes


class Frame(Struct, frozen=True):
    key: Key
    version: int
    fields: list[Any]


PublishEntry = tuple[int, bytes | SubBatch]  # a publishing id, and its message or messages


def frame_size(data: bytes, position: int, limit: int) -> int:
    """With its own four bytes; 0 until those have come."""
    if len(data) - position < _SIZE.size:
        return 0
    size: int = _SIZE.unpack_from(data, position)[0]
    if size > limit:
        raise StreamError(Code.FRAME_TOO_LARGE, f"a frame of {size} bytes is larger than the limit of {limit}")
    return size + _SIZE.size


def decode(data: bytes, start: int, end: int) -> Frame:
    """A client's frame, which `frame_size` has measured."""
    cursor = _Cursor(data, start + _SIZE.size, end)
    number, version = cursor.number("H"), cursor.number("H")
    key = _FROM_CLIENTS.get(number)
    if key is None or (version != 1 and (key, version) != (Key.PUBLISH, _WITH_FILTER)):
        raise StreamError(Code.UNKNOWN_FRAME, f"unknown command {key or number:#06x} of version {version}")
    fields = [cursor.field(letter, version) for letter in key.layout]
    if cursor.position != end:
        raise _malformed(f"{end - cursor.position} bytes follow the last field of {key.name}")
    return Frame(key, version, fields)


def unpack_batch(batch: SubBatch, most_bytes: int, most_messages: int) -> list[bytes]:
    """Raises StreamError."""
    data = batch.data
    if max(batch.size, len(data)) > most_bytes or batch.count > most_messages:
        raise StreamError(Code.FRAME_TOO_LARGE, "the batches of one frame hold too much")
    if batch.compression == _GZIP:
        inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
        try:
            data = inflater.decompress(data, batch.size + 1)
        except zlib.error:
            raise _malformed("a batch is not gzip") from None
        if not inflater.eof or len(data) > batch.size:
            raise _malformed("a batch does not unpack to its stated size")
    elif batch.compression != _PLAIN:
        raise StreamError(Code.PRECONDITION_FAILED, "of the compressions only gzip is supported")
    cursor = _Cursor(data, 0, len(data))
    messages = [cursor.take(cursor.number("I")) for _ in range(batch.count)]
    if cursor.position != len(data):
        raise _malformed("a batch holds more than its stated messages")
    return messages


class _Cursor:
    def __init__(self, data: bytes, position: int, end: int) -> None:
        self.position = position
        self._data = data
        self._end = end

    def take(self, size: int) -> bytes:
        start = self.position
        if size > self._end - start:
            raise _malformed("a field reaches past its end")
        self.position = start + size
        return self._data[start : start + size]

    def number(self, letter: str) -> int:
        form = _NUMBERS[letter]
        value: int = form.unpack(self.take(form.size))[0]
        return value

    def field(self, letter: str, version: int) -> Any:
        if letter in _NUMBERS:
            return self.number(letter)
        if letter == "s":
            return self._string()
        if letter == "b":
            return self._sized("i")
        if letter == "l":
            return [self._string() for _ in self._count(MAX_ITEMS)]
        if letter == "m":
            # Some clients leave out an empty one at the end.
            count = self._count(MAX_ITEMS) if self.position < self._end else range(0)
            return {self._string(): self._string() for _ in count}
        if letter == "v":
            return [(self.number("H"), self.number("H"), self.number("H")) for _ in self._count(MAX_ITEMS)]
        if letter == "o":
            return self._offset()
        return [self._entry(version == _WITH_FILTER) for _ in self._count(MAX_ENTRIES)]

    def _count(self, limit: int) -> range:
        count = self.number("I")
        if count > limit:
            raise StreamError(Code.FRAME_TOO_LARGE, f"a list of {count} items is longer than the limit of {limit}")
        return range(count)

    def _sized(self, letter: str) -> bytes:
        size = self.number(letter)
        if size < -1:  # which is null
            raise _malformed("a length is negative")
        return self.take(max(size, 0))

    def _string(self) -> str:
        try:
            return self._sized("h").decode()
        except UnicodeDecodeError:
            raise _malformed("a string is not UTF-8") from None

    def _offset(self) -> tuple[OffsetType, int]:
        number = self.number("H")
        if not OffsetType.FIRST <= number <= OffsetType.TIMESTAMP:
            raise _malformed(f"there is no offset type {number}")
        kind = OffsetType(number)
        return kind, 0 if kind < OffsetType.OFFSET else self.number("Q" if kind is OffsetType.OFFSET else "q")

    def _entry(self, has_filter: bool) -> PublishEntry:
        if has_filter:
            number = self.number("Q")
            self._sized("h")
            size = self.number("I")
        else:
            head = self.take(12)
            number, size = unsigned(head, 0, 4) << 32 | unsigned(head, 4, 8), unsigned(head, 8, 12)
        kind = size >> 24
        if not kind & _IS_BATCH:
            return number, self.take(size)
        self.position -= 3  # only the first byte of the size was the batch's
        return number, SubBatch(kind >> 4 & 7, self.number("H"), self.number("I"), self.take(self.number("I")))


def _malformed(cause: str) -> StreamError:
    return StreamError(Code.UNKNOWN_FRAME, f"malformed frame: {cause}")


def encode(key: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEAD.pack(len(body) + 4, key, 1) + body


def response(key: int, correlation: int, code: Code, *parts: bytes) -> bytes:
    return encode(key | RESPONSE, numbers("IH", correlation, code), *parts)


def numbers(letters: str, *values: int) -> bytes:
    return struct.pack(">" + letters, *values)


def string(text: str) -> bytes:
    raw = text.encode()
    return numbers("h", len(raw)) + raw


def array(items: Sequence[bytes]) -> bytes:
    return _SIZE.pack(len(items)) + b"".join(items)


def string_map(values: Mapping[str, str]) -> bytes:
    return array([string(name) + string(value) for name, value in values.items()])


def confirms(publisher: int, ids: Sequence[int]) -> bytes:
    return encode(Key.PUBLISH_CONFIRM, numbers(f"BI{len(ids)}Q", publisher, len(ids), *ids))


def publish_errors(publisher: int, errors: Sequence[tuple[int, Code]]) -> bytes:
    return encode(Key.PUBLISH_ERROR, numbers("B", publisher), array([numbers("QH", *error) for error in errors]))


def chunk(subscription: int, offset: int, time_ms: int, messages: Sequence[bytes]) -> bytes:
    """The messages have consecutive offsets."""
    data = b"".join([part for message in messages for part in (_SIZE.pack(len(message)), message)])
    count, checksum = len(messages), zlib.crc32(data)
    head = _CHUNK.pack(subscription, _CHUNK_MAGIC, 0, count, count, time_ms, _EPOCH, offset, checksum, len(data), 0, 0)
    return encode(Key.DELIVER, head, data)
