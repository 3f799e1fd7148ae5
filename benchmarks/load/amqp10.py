"""AMQP 1.0: durable messages with an id and application properties, each settled by its receiver."""

import os
import struct
from collections.abc import Iterator
from typing import Any

from adapters.amqp10 import frames
from adapters.amqp10_format import sections
from adapters.amqp10_format.encode import FALSE, NULL, TRUE, binary, composite, descriptor, encode, string, symbol, uint
from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender

_WINDOW = 1 << 30  # of a session, in frames
_ENDINGS = (frames.DETACH, frames.END, frames.CLOSE)


def _frame(code: int, *fields: bytes, is_sasl: bool = False) -> bytes:
    return frames.frame(0, composite(code, *fields), is_sasl)


class _Client(Client):
    FAREWELL = _frame(frames.CLOSE), descriptor(frames.CLOSE)

    def __init__(self, port: int, queue: str, is_receiver: bool) -> None:
        """The queue must exist."""
        super().__init__(port)
        self._ask(frames.SASL_HEADER, frames.SASL_HEADER)
        login = _frame(frames.SASL_INIT, symbol("PLAIN"), binary(b"\0guest\0guest"), is_sasl=True)
        self._call(login, frames.SASL_OUTCOME)
        self._ask(frames.PLAIN_HEADER, frames.PLAIN_HEADER)
        self._call(_frame(frames.OPEN, string(os.urandom(8).hex()), NULL, uint(frames.MAX_FRAME)), frames.OPEN)
        self._first = self._call(_frame(frames.BEGIN, NULL, uint(0), uint(_WINDOW), uint(_WINDOW)), frames.BEGIN)[1]
        address = string(f"/queues/{queue}")
        source = composite(frames.SOURCE, address if is_receiver else NULL)
        target = composite(frames.TARGET, NULL if is_receiver else address)
        link = string("load"), uint(0), TRUE if is_receiver else FALSE, b"\x50\0", b"\x50\0", source, target
        self._call(_frame(frames.ATTACH, *link, NULL, NULL, uint(0)), frames.ATTACH)

    def _performatives(self) -> Iterator[tuple[int, list[Any]]]:
        while len(self._unread) >= 4 and len(self._unread) >= (size := int.from_bytes(self._unread[:4])):
            body, self._unread = self._unread[8:size], self._unread[size:]
            if body:
                code, fields, _ = frames.performative(body)
                if code in _ENDINGS:
                    raise LoadError(f"the broker refused: {fields}")
                yield code, fields

    def _call(self, request: bytes, answer: int) -> list[Any]:
        self.socket.sendall(request)
        while True:
            for code, fields in self._performatives():
                if code == answer:
                    return fields
            self._receive()


class Publisher(_Client, Sender):
    def __init__(self, port: int, queue: str, *, size: int = 256, window: int = 1000) -> None:
        super().__init__(port, queue, False)
        self._window, self._size, self.fillers = window, size, noise(size)
        self._allowed = self._in_window = self._credited = 0
        while not self._allowed:
            self._take_answers()
            if not self._allowed:
                self._receive()
        message = (
            composite(sections.HEADER, TRUE)
            + composite(sections.PROPERTIES, string("@" * 10), *[NULL] * 5, symbol("text/plain"))
            + descriptor(sections.APPLICATION)
            + encode({"unit": "celsius", "reading": "@" * 10})
            + descriptor(sections.DATA)
            + binary(bytes(size))[:-size]
        )
        transfer = composite(frames.TRANSFER, uint(0), b"\x70####", binary(b"####"), uint(0))
        start = struct.pack(">IBBH", 8 + len(transfer + message) + size, 2, 0, 0) + transfer + message
        self._shape = start.replace(b"%", b"%%").replace(b"####", b"%b").replace(b"@" * 10, b"%010d") + b"%b[[%010d]]"

    def fill(self, limit: int) -> None:
        super().fill(min(limit, self._allowed))

    def _encode(self, numbers: range) -> bytes:
        fillers, count, shape = self.fillers, len(self.fillers), self._shape
        return b"".join([shape % (tag := n.to_bytes(4), tag, n, n, fillers[n % count], n) for n in numbers])

    def read(self) -> None:
        self._receive()
        self._take_answers()

    def _take_answers(self) -> None:
        for code, fields in self._performatives():
            if code == frames.FLOW:
                self._in_window = fields[0] + fields[1]
                if len(fields) > 6 and fields[4] is not None:
                    self._credited = fields[5] + fields[6]
                self._allowed = min(self._in_window, self._credited)
            elif code == frames.DISPOSITION:
                if frames.unpack(fields[4])[0] != frames.ACCEPTED:
                    raise LoadError(f"the broker refused a message: {fields[4]}")
                self.confirmed += (fields[2] or fields[1]) - fields[1] + 1


class Consumer(_Client, Receiver):
    """Accepts all that one read has brought with one disposition."""

    def __init__(self, port: int, queue: str, *, window: int = 1000) -> None:
        super().__init__(port, queue, True)
        self._window = window
        self._give_credit()

    def read(self) -> None:
        self._receive()
        first = self.received
        if self._take()[1]:
            accepted = uint(first), uint(self.received - 1), TRUE, composite(frames.ACCEPTED)
            self.unsent += _frame(frames.DISPOSITION, TRUE, *accepted)
            if self.received - self._credited_at >= self._window / 2:
                self._give_credit()

    def _give_credit(self) -> None:
        self._credited_at = count = self.received
        session = uint((self._first + count) & frames.SERIAL), uint(_WINDOW), uint(0), uint(_WINDOW)
        self.unsent += _frame(frames.FLOW, *session, uint(0), uint(count), uint(self._window))
