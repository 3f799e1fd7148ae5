"""MQTT with clean sessions: version 3.1.1 at QoS 0 or 1, and a publisher of version 5 with properties."""

import os
import socket
import struct

from benchmarks.load.bodies import NUMBER_BYTES, noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender, repeated

_IDS = 65_535


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text.encode())) + text.encode()


def _head(first: int, length: int) -> bytes:
    head = bytearray([first])
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def _publish_head(topic: str, qos: int, size: int) -> bytes:
    """A PUBLISH up to its packet id."""
    return _head(0x30 | qos << 1, len(_text(topic)) + 2 * qos + size) + _text(topic)


class _Client(Client):
    def __init__(self, port: int, version: int = 4) -> None:
        super().__init__(port)
        fields = (
            _text("MQTT") + bytes([version, 2, 0, 0]) + b"\0" * (version == 5) + _text(f"load{os.urandom(8).hex()}")
        )
        self.socket.sendall(_head(0x10, len(fields)) + fields)
        while len(self._unread) < 2 or len(self._unread) < 2 + self._unread[1]:
            self._receive()
        if self._unread[3]:
            raise LoadError(f"the broker refused the connection: {self._unread!r}")
        self._unread = b""


class Publisher(_Client, Sender):
    def __init__(self, port: int, topic: str, *, qos: int, size: int = 256, window: int = 1000) -> None:
        super().__init__(port)
        self._window, self._size, self._is_confirmed = window, size, qos == 1
        self._head, self.fillers = _publish_head(topic, qos, size), noise(size)[:1]
        self._start = self._head + b"\0\0" * qos + self.fillers[0]

    def _encode(self, numbers: range) -> bytes | bytearray:
        frames = repeated(self._start, b"", numbers)
        if self._is_confirmed:
            frames, step = bytearray(frames), len(self._start) + NUMBER_BYTES
            ids = struct.pack(f">{len(numbers)}H", *[number % _IDS + 1 for number in numbers])
            frames[len(self._head) :: step], frames[len(self._head) + 1 :: step] = ids[::2], ids[1::2]
        return frames

    def read(self) -> None:
        self._receive()
        count = len(self._unread) // 4
        if self._unread[: count * 4 : 4] != b"\x40" * count:
            raise LoadError(f"the broker sent something other than PUBACK: {self._unread[:200]!r}")
        self.confirmed += count
        self._unread = self._unread[count * 4 :]


class PublisherWithProperties(_Client, Sender):
    """QoS 1, with a content type, correlation data and two user properties. Two of those differ in each message."""

    def __init__(self, port: int, topic: str, *, size: int = 256, window: int = 1000) -> None:
        super().__init__(port, 5)
        self._window, self._size, self.fillers = window, size, noise(size)
        number = _text("@" * 10)
        users = b"\x26" + _text("unit") + _text("celsius") + b"\x26" + _text("reading") + number
        properties = b"\3" + _text("text/plain") + b"\x09" + number + users
        fields = _text(topic) + b"##" + bytes([len(properties)]) + properties
        head = _head(0x32, len(fields) + size).replace(b"%", b"%%")
        self._shape = (
            head + fields.replace(b"%", b"%%").replace(b"##", b"%b").replace(b"@" * 10, b"%010d") + b"%b[[%010d]]"
        )

    def _encode(self, numbers: range) -> bytes:
        fillers, count, shape = self.fillers, len(self.fillers), self._shape
        return b"".join([shape % ((n % _IDS + 1).to_bytes(2), n, n, fillers[n % count], n) for n in numbers])

    def read(self) -> None:
        self._receive()
        data, at = self._unread, 0
        while at + 2 <= len(data) and (end := at + 2 + data[at + 1]) <= len(data):
            if data[at] != 0x40 or any(data[at + 4 : end]):
                raise LoadError(f"the broker sent something other than a plain PUBACK: {data[at:end]!r}")
            self.confirmed, at = self.confirmed + 1, end
        self._unread = data[at:]


class Consumer(_Client, Receiver):
    def __init__(self, port: int, topic: str, *, qos: int, size: int = 256) -> None:
        super().__init__(port)
        self._qos, self._id_at = qos, len(_publish_head(topic, qos, size))
        self._step = self._id_at + 2 + size
        fields = b"\0\1" + _text(topic) + bytes([qos])
        self._ask(_head(0x82, len(fields)) + fields, b"\x90\3\0\1" + bytes([qos]))

    def read(self) -> None:
        self._receive()
        if self.fillers and hasattr(socket, "TCP_QUICKACK"):  # or Nagle's algorithm would count as Mosquitto's delay
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        data, end = self._take()
        if self._qos and end:
            acks = bytearray(b"\x40\2\0\0") * (end // self._step)
            acks[2::4], acks[3::4] = data[self._id_at : end : self._step], data[self._id_at + 1 : end : self._step]
            self.unsent += acks
