"""Sorts what a remote broker sends: messages and confirms stay raw, and the rest is for the client library."""

import struct
from codecs import getincrementaldecoder
from typing import Final

from adapters.amqp.errors import malformed
from adapters.amqp.frames import BODY, END_BYTE, HEADER, HEADER_FIELDS_BYTES, HEARTBEAT, METHOD, OVERHEAD, START
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of

CHANNEL: Final = 1  # the one that carries messages; a delivery on another has its tag negated

# Not `frame_max`: RabbitMQ delivers a larger content header if that is what a message has.
_LARGEST_FRAME: Final = 16 << 20
_DELIVER: Final = Method.BASIC_DELIVER.value
_RETURN: Final = Method.BASIC_RETURN.value
_ACK: Final = Method.BASIC_ACK.value
_NACK: Final = Method.BASIC_NACK.value
_NOTICES: Final = frozenset(
    (Method.CONNECTION_START, Method.CONNECTION_CLOSE, Method.CONNECTION_BLOCKED, Method.CONNECTION_UNBLOCKED)
)
_CHANNEL_NOTICES: Final = frozenset((Method.CHANNEL_CLOSE, Method.BASIC_CANCEL))
# Where the broker's own words stand among the arguments.
_TEXT_AT: Final[dict[int, int]] = {Method.CONNECTION_CLOSE: 1, Method.CHANNEL_CLOSE: 1, Method.CONNECTION_BLOCKED: 0}
_NUMBER: Final = struct.Struct(">I")
_TAG: Final = struct.Struct(">Q")
_CONFIRM: Final = struct.Struct(">QB")

Content = tuple[int, bytes, bytes, bytes, bytes]  # delivery tag (0 if returned), exchange, key, properties, body
Confirm = tuple[int, bool, bool]  # number, whether all before it are meant too, whether taken


class Batch:
    """What one read completed."""

    def __init__(self) -> None:
        self.contents: list[Content] = []
        self.has_returns = False  # one of them was delivered before, and the broker keeps count
        self.confirms: list[Confirm] = []
        self.notices: list[bytes] = []  # the payloads of methods that can end or block the connection
        self.others: list[bytes] = []  # whole frames, the notices among them


class Sorter:
    def __init__(self) -> None:
        self._unread: list[bytes] = []
        self._needed = 0
        self._start: tuple[int, bytes, bytes] | None = None
        self._channel = CHANNEL  # of `_start`
        self._is_redelivered = False
        self._properties = b""
        self._pieces: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> Batch:
        """Raises AmqpError for what is not AMQP 0-9-1."""
        batch = Batch()
        if self._unread:
            self._unread.append(data)
            self._needed -= len(data)
            if self._needed > 0:
                return batch
            data, self._unread = b"".join(self._unread), []
        try:
            self._sort(data, batch)
        except (IndexError, struct.error):
            raise malformed("a frame is too short for its content") from None
        return batch

    def _sort(self, data: bytes, batch: Batch) -> None:
        at, length, end = 0, len(data), 0
        while length - at >= OVERHEAD:
            kind, channel, size = START.unpack_from(data, at)
            end = at + size + OVERHEAD
            if size > _LARGEST_FRAME or not METHOD <= kind <= HEARTBEAT:
                raise malformed("it sent something other than a frame")
            if end > length:
                break
            if data[end - 1] != END_BYTE:
                raise malformed("a frame lacks its end mark")
            if kind == METHOD:
                self._method(data, at, end, channel, batch)
            elif kind == HEADER or kind == BODY:  # noqa: SIM109 (the usual case, kept cheap)
                if self._start is None or channel != self._channel or (kind == BODY) != (self._missing > 0):
                    raise malformed("a content frame is out of place")
                if kind == HEADER:
                    self._missing = _TAG.unpack_from(data, at + 11)[0]
                    self._properties = data[at + 7 + HEADER_FIELDS_BYTES : end - 1]
                else:
                    self._missing -= size
                    self._pieces.append(data[at + 7 : end - 1])
                if self._missing <= 0:
                    batch.contents.append((*self._start, self._properties, b"".join(self._pieces)))
                    self._start, self._pieces = None, []
                    if self._is_redelivered and b"x-delivery-count" in self._properties:
                        batch.has_returns = True
            at = end
        if at < length:
            self._unread, self._needed = [data[at:]], end - length

    def _method(self, data: bytes, at: int, end: int, channel: int, batch: Batch) -> None:
        method = _NUMBER.unpack_from(data, at + 7)[0]
        if method == _DELIVER:
            at += 12 + data[at + 11]
            tag = _TAG.unpack_from(data, at)[0]
            key_at = at + 10 + data[at + 9]
            self._channel, self._is_redelivered = channel, data[at + 8] != 0
            self._start = (tag if channel == CHANNEL else -tag, data[at + 10 : key_at], data[key_at + 1 : end - 1])
        elif method == _ACK or method == _NACK:  # noqa: SIM109
            number, flags = _CONFIRM.unpack_from(data, at + 11)
            batch.confirms.append((number, bool(flags & 1), method == _ACK))
        elif method == _RETURN:
            at += 14 + data[at + 13]
            key_at = at + 1 + data[at]
            self._start = (0, data[at + 1 : key_at], data[key_at + 1 : end - 1])
        else:
            frame = _in_utf8(channel, data[at + 7 : end - 1]) if method in _TEXT_AT else data[at:end]
            if method in _NOTICES or (channel == CHANNEL and method in _CHANNEL_NOTICES):
                batch.notices.append(frame[7:-1])
            batch.others.append(frame)


def _in_utf8(channel: int, payload: bytes) -> bytes:
    """The method's frame, with its text as UTF-8. On any other text the library would drop the connection.

    RabbitMQ 3 writes Latin-1, and any broker may cut a long text within a character.
    """
    method = method_of(payload)
    arguments, at = decode_arguments(method, payload), _TEXT_AT[method]
    try:
        text = getincrementaldecoder("utf-8")().decode(arguments[at])
    except UnicodeDecodeError:
        text = arguments[at].decode("latin-1")
    arguments[at] = text.encode()
    return encode_method(channel, method, *arguments)
