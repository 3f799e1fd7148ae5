"""An AMQP publisher and consumer on raw sockets, cheap enough that the broker is what gets measured.

Each body ends in its number. The consumer fails on a message that is lost, repeated or out of order.
"""

import os
import re
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

_NUMBER = re.compile(rb"\[\[(\d{10})\]\]")
_NUMBER_BYTES = 14
_BATCH = 100
_CLOSES = (b"\0\x0a\0\x32", b"\0\x14\0\x28")
_ACK, _NACK = b"\0\x3c\0\x50", b"\0\x3c\0\x78"


class LoadError(Exception):
    pass


def _frame(kind: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def _method(group: int, number: int, fields: bytes = b"") -> bytes:
    return _frame(1, 0 if group == 10 else 1, struct.pack(">HH", group, number) + fields)


def _short(text: str) -> bytes:
    return bytes([len(text.encode())]) + text.encode()


def _long(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


class _Client:
    def __init__(self, port: int, login: tuple[str, str]) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unsent = bytearray()
        self._unread = b""
        self._call(b"AMQP\0\0\x09\x01")
        response = "\0{}\0{}".format(*login).encode()
        self._call(_method(10, 11, _long(b"") + _short("PLAIN") + _long(response) + _short("en_US")))
        self.socket.sendall(_method(10, 31, struct.pack(">HIH", 8, 131072, 0)))
        self._call(_method(10, 40, _short("/") + b"\0\0"))
        self._call(_method(20, 10, b"\0"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """With a handshake, or the broker may never act on the last acknowledgements."""
        with self.socket, suppress(OSError):
            if failure is None and not self.unsent:
                self.socket.settimeout(5)
                self.socket.sendall(_method(10, 50, struct.pack(">HBHH", 200, 0, 0, 0)))
                while (data := self.socket.recv(1 << 20)) and not data.endswith(_method(10, 51)):
                    pass

    def fileno(self) -> int:
        return self.socket.fileno()

    def declare(self, queue: str, quorum: bool = False) -> None:
        arguments = _short("x-queue-type") + b"S" + _long(b"quorum") if quorum else b""
        self._call(_method(50, 10, b"\0\0" + _short(queue) + b"\2" + _long(arguments)))

    def _receive(self) -> None:
        data = self.socket.recv(1 << 20)
        if not data:
            raise LoadError(f"the broker closed the connection after {self._unread[-200:]!r}")
        self._unread += data

    def _methods(self) -> Iterator[bytes]:
        while len(self._unread) >= 7 and len(self._unread) >= (end := 8 + int.from_bytes(self._unread[3:7])):
            kind, payload, self._unread = self._unread[0], self._unread[7 : end - 1], self._unread[end:]
            if kind == 1 and payload.startswith(_CLOSES):
                raise LoadError(f"the broker refused: {payload[6:]!r}")
            if kind == 1:
                yield payload

    def _call(self, request: bytes) -> None:
        self.socket.sendall(request)
        while next(self._methods(), None) is None:
            self._receive()


class Publisher(_Client):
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
        quorum: bool = False,
        login: tuple[str, str] = ("guest", "guest"),
    ) -> None:
        super().__init__(port, login)
        if not exchange:
            self.declare(key, quorum)
        if durable:
            self._call(_method(85, 10, b"\0"))
        self.sent = self.confirmed = 0
        self._window, self._durable, self._ids = window, durable, ids
        self._early: set[int] = set()
        # Bodies differ, so that a link that compresses gains no more than on real text.
        self._noise = os.urandom(4 << 20).hex().encode()
        self._padding = size - _NUMBER_BYTES
        message_id = b"\x12" + os.urandom(4).hex().encode() + b"@" * 10 if ids else b""
        header = struct.pack(">HHQHB", 60, 0, size, 0x1080 if ids else 0x1000, 2 if durable else 1) + message_id
        start = _method(60, 40, b"\0\0" + _short(exchange) + _short(key) + b"\0") + _frame(2, 1, header)
        start = (start + struct.pack(">BHI", 3, 1, size)).replace(b"%", b"%%").replace(b"@" * 10, b"%010d")
        self._shape = start + b"%b[[%010d]]\xce"

    def fill(self, limit: int) -> None:
        """Queue up messages until `limit` are sent or the window is full."""
        while self.sent < limit and self.sent - self.confirmed < self._window and len(self.unsent) < 1 << 20:
            numbers = range(self.sent, min(self.sent + _BATCH, limit, self.confirmed + self._window))
            noise, padding, shape, span = self._noise, self._padding, self._shape, len(self._noise) - self._padding
            pads = [noise[(at := n * padding % span) : at + padding] for n in numbers]
            values = zip(numbers, pads, numbers, strict=True) if self._ids else zip(pads, numbers, strict=True)
            self.unsent += b"".join([shape % value for value in values])
            self.sent = numbers.stop
            if not self._durable:
                self.confirmed = self.sent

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


class Consumer(_Client):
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
    ) -> None:
        super().__init__(port, login)
        self.declare(queue, quorum)
        self.received = 0
        self._durable = durable
        if durable:
            self._call(_method(60, 10, struct.pack(">IHB", 0, window, 0)))
        no_wait, no_ack = 8, 0 if durable else 2
        self.unsent += _method(
            60, 20, b"\0\0" + _short(queue) + _short("load") + bytes([no_wait | no_ack]) + _long(b"")
        )

    def read(self) -> None:
        self._receive()
        numbers = _NUMBER.findall(self._unread)
        if not numbers:
            return
        if list(map(int, numbers)) != list(range(self.received, self.received + len(numbers))):
            raise LoadError(f"a message was lost, repeated or out of order after number {self.received}")
        self.received += len(numbers)
        self._unread = self._unread.rpartition(b"[[%b]]" % numbers[-1])[2]
        if self._durable:
            self.unsent += _method(60, 80, struct.pack(">QB", self.received, 1))


def drive(publisher: Publisher | None, consumer: Consumer | None, count: int, patience: float = 60) -> float:
    """Seconds until `count` messages in all are confirmed and received. Fails after `patience` seconds of silence."""
    clients = [client for client in (publisher, consumer) if client is not None]
    for client in clients:
        client.socket.setblocking(False)
    began = time.perf_counter()
    while True:
        if publisher is not None:
            publisher.fill(count)
        is_done = (not publisher or publisher.confirmed >= count) and (not consumer or consumer.received >= count)
        writing = [client for client in clients if client.unsent]
        if is_done and not writing:
            return time.perf_counter() - began
        readable, writable, _ = select.select(clients, writing, [], patience)
        if not readable and not writable:
            confirmed, received = publisher and publisher.confirmed, consumer and consumer.received
            raise LoadError(f"nothing moved for {patience:g} s, with {confirmed} confirmed and {received} received")
        for client in writable:
            del client.unsent[: client.socket.send(client.unsent)]
        for client in readable:
            client.read()
