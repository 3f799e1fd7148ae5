"""JetStream: acknowledged publishes with ids, and durable consumers that are pushed to or that pull."""

import json
import os
import re
from typing import Any

from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender
from benchmarks.load.nats import greet

_ACK_SUBJECT = b" $JS.ACK."
_ACK_SUBJECTS = re.compile(rb" (\$JS\.ACK\.\S+)")


class _Client(Client):
    def __init__(self, port: int) -> None:
        super().__init__(port)
        self._inbox = f"inbox{os.urandom(4).hex()}"
        greet(self, f"SUB {self._inbox} 1\r\n".encode(), headers=True)

    def _call(self, subject: str, **request: Any) -> None:
        body = json.dumps(request)
        self.socket.sendall(f"PUB $JS.API.{subject} {self._inbox} {len(body)}\r\n{body}\r\n".encode())
        while b"}\r\n" not in self._unread:
            self._receive()
        answer, _, self._unread = self._unread.partition(b"}\r\n")
        if b'"error"' in answer:
            raise LoadError(f"the broker refused {subject}: {answer!r}")


class Publisher(_Client, Sender):
    """Creates the stream, on disk, with its name as its subject."""

    def __init__(self, port: int, stream: str, *, size: int = 256, window: int = 1000) -> None:
        super().__init__(port)
        self._call(f"STREAM.CREATE.{stream}", name=stream, subjects=[stream], storage="file")
        self._window, self._size, self.fillers = window, size, noise(size)
        headers = b"NATS/1.0\r\nNats-Msg-Id: " + os.urandom(4).hex().encode() + b"%010d\r\n\r\n"
        length = len(headers % 0)
        start = f"HPUB {stream} {self._inbox} {length} {length + size}\r\n".encode()
        self._shape = start + headers + b"%b[[%010d]]\r\n"

    def _encode(self, numbers: range) -> bytes:
        fillers, count, shape = self.fillers, len(self.fillers), self._shape
        return b"".join([shape % (number, fillers[number % count], number) for number in numbers])

    def read(self) -> None:
        self._receive()
        lines, _, self._unread = self._unread.rpartition(b"\n")
        if b"-ERR" in lines or b'"error"' in lines or b'"duplicate"' in lines:
            raise LoadError(f"the broker refused a message: {lines[-200:]!r}")
        self.confirmed += lines.count(b'"seq"')
        self.unsent += b"PONG\r\n" * lines.count(b"PING")


class PullConsumer(_Client, Receiver):
    """Acknowledges each message by itself, as clients do by default."""

    def __init__(self, port: int, stream: str, *, window: int = 1000) -> None:
        super().__init__(port)
        terms = {"durable_name": "load", "ack_policy": "explicit", "max_ack_pending": 2 * window}
        self._call(f"CONSUMER.DURABLE.CREATE.{stream}.load", stream_name=stream, config=terms)
        self._window, self._asked = window, 0
        self._request = f"PUB $JS.API.CONSUMER.MSG.NEXT.{stream}.load {self._inbox} %d\r\n%b\r\n".encode()
        self._pull()

    def read(self) -> None:
        self._receive()
        data, end = self._take()
        if end:
            self.unsent += b"PUB %b 0\r\n\r\n" % b" 0\r\n\r\nPUB ".join(_ACK_SUBJECTS.findall(data, 0, end))
            self.unsent += b"PONG\r\n" * data.count(b"PING\r\n", 0, end)
            self._pull()

    def _pull(self) -> None:
        if (batch := self.received + self._window - self._asked) >= self._window / 2:
            self._asked += batch
            self.unsent += self._request % (len(str(batch)), b"%d" % batch)


class Consumer(_Client, Receiver):
    """Is pushed to, and acknowledges cumulatively.

    With `domain`, it first creates the stream here, sourced from the stream of that name in that domain.
    """

    def __init__(self, port: int, stream: str, *, window: int = 1000, domain: str | None = None) -> None:
        super().__init__(port)
        if domain:
            source = {"name": stream, "external": {"api": f"$JS.{domain}.API"}}
            self._call(f"STREAM.CREATE.{stream}", name=stream, sources=[source], storage="file")
        subject = f"{self._inbox}.deliveries"
        terms = {"durable_name": "load", "deliver_subject": subject, "ack_policy": "all", "max_ack_pending": window}
        self._call(f"CONSUMER.DURABLE.CREATE.{stream}.load", stream_name=stream, config=terms)
        self.unsent += f"SUB {subject} 2\r\n".encode()

    def read(self) -> None:
        self._receive()
        data, end = self._take()
        if end:
            start = data.rindex(_ACK_SUBJECT, 0, end) + 1
            self.unsent += b"PUB %b 0\r\n\r\n" % data[start : data.index(b" ", start)]
            self.unsent += b"PONG\r\n" * data.count(b"PING\r\n", 0, end)
