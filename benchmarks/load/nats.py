"""Core NATS."""

import time

from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender, repeated

_CONNECT = b'CONNECT {"verbose":false,"pedantic":false%b}\r\n'
_PONG_SECONDS = 20


class Publisher(Sender):
    _is_confirmed = False

    def __init__(self, port: int, subject: str, *, size: int = 256, window: int = 1000) -> None:
        super().__init__(port)
        self._window, self._size, self.fillers = window, size, noise(size)[:1]
        self._start = f"PUB {subject} {size}\r\n".encode() + self.fillers[0]
        greet(self, b"")

    def _encode(self, numbers: range) -> bytes | bytearray:
        return repeated(self._start, b"\r\n", numbers)

    def read(self) -> None:
        self._receive()
        lines, _, self._unread = self._unread.rpartition(b"\n")
        if b"-ERR" in lines:
            raise LoadError(f"the broker refused: {lines!r}")
        self.unsent += b"PONG\r\n" * lines.count(b"PING")


class Consumer(Receiver):
    def __init__(self, port: int, subject: str) -> None:
        super().__init__(port)
        greet(self, f"SUB {subject} 1\r\n".encode())
        self._answered = time.monotonic()

    def read(self) -> None:
        self._receive()
        self._take()
        # Answering now and then is cheaper than searching all that arrives for a PING.
        if time.monotonic() > self._answered + _PONG_SECONDS:
            self._answered = time.monotonic()
            self.unsent += b"PONG\r\n"


def greet(client: Client, request: bytes, *, headers: bool = False) -> None:
    client._ask(b"", b"\r\n")
    client._ask(_CONNECT % (b',"headers":true' * headers) + request + b"PING\r\n", b"PONG\r\n")
