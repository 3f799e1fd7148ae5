"""AMQP 0-9-1."""

import os
import struct
from collections.abc import Callable, Iterator

from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender

NUMBERED = "@" * 10  # in a key, stands for the message's number
_CLOSES = (b"\0\x0a\0\x32", b"\0\x14\0\x28")
_ACK, _NACK = b"\0\x3c\0\x50", b"\0\x3c\0\x78"


def _frame(kind: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def _method(group: int, number: int, fields: bytes = b"") -> bytes:
    return _frame(1, 0 if group == 10 else 1, struct.pack(">HH", group, number) + fields)


def _short(text: str) -> bytes:
    return bytes([len(text.encode())]) + text.encode()


def _long(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


class _Client(Client):
    FAREWELL = _method(10, 50, struct.pack(">HBHH", 200, 0, 0, 0)), _method(10, 51)

    def __init__(self, port: int, login: tuple[str, str]) -> None:
        super().__init__(port)
        self._call(b"AMQP\0\0\x09\x01")
        response = "\0{}\0{}".format(*login).encode()
        self._call(_method(10, 11, _long(b"") + _short("PLAIN") + _long(response) + _short("en_US")))
        self.socket.sendall(_method(10, 31, struct.pack(">HIH", 8, 131072, 0)))
        self._call(_method(10, 40, _short("/") + b"\0\0"))
        self._call(_method(20, 10, b"\0"))

    def declare(self, queue: str, quorum: bool = False) -> None:
        arguments = _short("x-queue-type") + b"S" + _long(b"quorum") if quorum else b""
        self._call(_method(50, 10, b"\0\0" + _short(queue) + b"\2" + _long(arguments)))

    def bind(self, queue: str, key: str) -> None:
        self._call(_method(50, 20, b"\0\0" + _short(queue) + _short("amq.topic") + _short(key) + b"\0" + _long(b"")))

    def _methods(self) -> Iterator[bytes]:
        data, start = self._unread, 0
        while len(data) >= start + 7 and len(data) >= (end := start + 8 + int.from_bytes(data[start + 3 : start + 7])):
            kind, payload, start = data[start], data[start + 7 : end - 1], end
            if kind == 1 and payload.startswith(_CLOSES):
                raise LoadError(f"the broker refused: {payload[6:]!r}")
            if kind == 1:
                yield payload
        self._unread = data[start:]

    def _call(self, request: bytes) -> None:
        self.socket.sendall(request)
        while not list(self._methods()):
            self._receive()


def declare(port: int, queue: str) -> None:
    """For the clients of protocols that cannot."""
    with Publisher(port, queue):
        pass


class Publisher(_Client, Sender):
    """Persistent and confirmed, unless `durable` is false. Without an exchange, `key` is a queue, and is declared."""

    def __init__(
        self,
        port: int,
        key: str,
        *,
        exchange: str = "",
        size: int = 256,
        window: int = 1000,
        durable: bool = True,
        ids: bool = True,
        fillers: Callable[[int], list[bytes]] = noise,
        quorum: bool = False,
        login: tuple[str, str] = ("guest", "guest"),
    ) -> None:
        super().__init__(port, login)
        if not exchange:
            self.declare(key, quorum)
        if durable:
            self._call(_method(85, 10, b"\0"))
        self._window, self._size, self._is_confirmed = window, size, durable
        self._early: set[int] = set()
        self.fillers = fillers(size)
        message_id = b"\x12" + os.urandom(4).hex().encode() + NUMBERED.encode() if ids else b""
        header = struct.pack(">HHQHB", 60, 0, size, 0x1080 if ids else 0x1000, 2 if durable else 1) + message_id
        start = _method(60, 40, b"\0\0" + _short(exchange) + _short(key) + b"\0") + _frame(2, 1, header)
        start = (start + struct.pack(">BHI", 3, 1, size)).replace(b"%", b"%%")
        self._places = start.count(NUMBERED.encode())
        self._shape = start.replace(NUMBERED.encode(), b"%010d") + b"%b[[%010d]]\xce"

    def _encode(self, numbers: range) -> bytes:
        fillers, count, shape = self.fillers, len(self.fillers), self._shape
        values = zip(*[numbers] * self._places, [fillers[number % count] for number in numbers], numbers, strict=True)
        return b"".join([shape % value for value in values])

    def read(self) -> None:
        self._receive()
        for method in self._methods():
            if method.startswith(_NACK):
                raise LoadError("the broker refused a message")
            if method.startswith(_ACK):
                tag, multiple = struct.unpack_from(">QB", method, 4)
                if multiple:
                    self.confirmed = max(self.confirmed, tag)
                else:
                    self._early.add(tag)
                while self.confirmed + 1 in self._early:
                    self.confirmed += 1
                    self._early.remove(self.confirmed)


class Consumer(_Client, Receiver):
    """Acknowledges, unless `durable` is false."""

    def __init__(
        self,
        port: int,
        queue: str,
        *,
        window: int = 1000,
        durable: bool = True,
        quorum: bool = False,
        login: tuple[str, str] = ("guest", "guest"),
        topic: str = "",
    ) -> None:
        super().__init__(port, login)
        self.declare(queue, quorum)
        if topic:
            self.bind(queue, topic)
        self._durable = durable
        if durable:
            self._call(_method(60, 10, struct.pack(">IHB", 0, window, 0)))
        no_wait, no_ack = 8, 0 if durable else 2
        self.unsent += _method(
            60, 20, b"\0\0" + _short(queue) + _short("load") + bytes([no_wait | no_ack]) + _long(b"")
        )

    def read(self) -> None:
        self._receive()
        if self._take()[1] and self._durable:
            self.unsent += _method(60, 80, struct.pack(">QB", self.received, 1))
