"""RabbitMQ's stream protocol: confirmed batches, and a reader with ten chunks of credit."""

import struct
from collections.abc import Iterator

from adapters.amqp10_format import sections
from adapters.amqp10_format.encode import binary, descriptor
from adapters.rabbit_stream.codec import encode, numbers, string
from adapters.rabbit_stream.codes import Code, Key, OffsetType
from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender

_NOTHING = bytes(4)  # an empty map
_BATCH = 100  # as the Java client's
_CHUNKS = 10


class _Client(Client):
    def __init__(self, port: int, stream: str) -> None:
        super().__init__(port)
        self._call(Key.PEER_PROPERTIES, _NOTHING)
        self._call(Key.SASL_HANDSHAKE)
        self._call(Key.SASL_AUTHENTICATE, string("PLAIN"), numbers("I", 12), b"\0guest\0guest")
        self._next()
        self.socket.sendall(encode(Key.TUNE, numbers("II", 1 << 20, 0)))
        self._call(Key.OPEN, string("/"))
        self._call(Key.CREATE, string(stream), _NOTHING)

    def _frames(self) -> Iterator[bytes]:
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:4])):
            frame, self._unread = self._unread[4:end], self._unread[end:]
            yield frame

    def _next(self) -> bytes:
        while (frame := next(self._frames(), None)) is None:
            self._receive()
        return frame

    def _call(self, key: Key, *fields: bytes) -> None:
        self.socket.sendall(encode(key, bytes(4), *fields))
        if (code := int.from_bytes(self._next()[8:10])) not in (Code.OK, Code.STREAM_EXISTS):
            raise LoadError(f"the broker refused {key.name} with the code {code}")


class Publisher(_Client, Sender):
    def __init__(self, port: int, stream: str, *, size: int = 256, window: int = 1000) -> None:
        super().__init__(port, stream)
        self._call(Key.DECLARE_PUBLISHER, b"\0", string(""), string(stream))
        self._window, self._size, self.fillers = window, size, noise(size)
        lead = descriptor(sections.DATA) + binary(bytes(size))[:-size]
        self._shape = b"%b" + (numbers("I", len(lead) + size) + lead).replace(b"%", b"%%") + b"%b[[%010d]]"

    def _encode(self, numbers: range) -> bytes:
        fillers, count, shape = self.fillers, len(self.fillers), self._shape
        entries = [shape % (number.to_bytes(8), fillers[number % count], number) for number in numbers]
        batches = [entries[at : at + _BATCH] for at in range(0, len(entries), _BATCH)]
        return b"".join([encode(Key.PUBLISH, struct.pack(">BI", 0, len(batch)), *batch) for batch in batches])

    def read(self) -> None:
        self._receive()
        for frame in self._frames():
            if frame[1] != Key.PUBLISH_CONFIRM:
                raise LoadError(f"the broker sent something other than a confirm: {frame[:200]!r}")
            self.confirmed += int.from_bytes(frame[5:9])


class Consumer(_Client, Receiver):
    def __init__(self, port: int, stream: str) -> None:
        super().__init__(port, stream)
        self._call(Key.SUBSCRIBE, b"\0", string(stream), numbers("HH", OffsetType.FIRST, _CHUNKS), _NOTHING)

    def read(self) -> None:
        self._receive()
        chunks = list(self._frames())
        rest, self._unread = self._unread, b"".join(chunks)
        self._take()
        self._unread = rest
        self.unsent += encode(Key.CREDIT, numbers("BH", 0, 1)) * len(chunks)
