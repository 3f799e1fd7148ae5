"""HTTP: publishes one by one or in batches, pulls with acknowledgements, and events. A client waits for each answer."""

import base64
import json
import re
from abc import abstractmethod

from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender

_LOGIN = base64.b64encode(b"guest:guest")
_HEADERS = b" HTTP/1.1\r\nHost: localhost\r\nUser-Agent: load\r\nAccept: */*\r\nAuthorization: Basic %b\r\n" % _LOGIN
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: (\d+)")
_LEASE = re.compile(rb'"lease": ?"([^"]+)"')


def _post(path: str, body: bytes, kind: bytes = b"application/json") -> bytes:
    head = b"POST %b%bContent-Type: %b\r\nContent-Length: %d\r\n\r\n" % (path.encode(), _HEADERS, kind, len(body))
    return head + body


class _Caller(Client):
    def read(self) -> None:
        self._receive()
        head, found, body = self._unread.partition(b"\r\n\r\n")
        if found and (length := _LENGTH.search(head)) and len(body) >= int(length[1]):
            if not head.startswith(b"HTTP/1.1 20"):
                raise LoadError(f"the broker refused: {self._unread[:500]!r}")
            self._unread = b""
            self._answered(body)

    @abstractmethod
    def _answered(self, body: bytes) -> None: ...


class Publisher(_Caller, Sender):
    """One message in each request. With `by_management`, through RabbitMQ's management API."""

    def __init__(self, port: int, queue: str, *, size: int = 256, by_management: bool = False) -> None:
        super().__init__(port)
        self._window, self._size, self.fillers = 1, size, noise(size)
        self._queue, self._by_management = queue, by_management

    def _encode(self, numbers: range) -> bytes:
        body = b"%b[[%010d]]" % (self.fillers[numbers[0] % len(self.fillers)], numbers[0])
        if not self._by_management:
            return _post(f"/v1/queues/{self._queue}", body, b"text/plain")
        route = {"routing_key": self._queue, "properties": {"delivery_mode": 2}}
        request = json.dumps({**route, "payload": body.decode(), "payload_encoding": "string"})
        return _post("/api/exchanges/%2F/amq.default/publish", request.encode())

    def _answered(self, body: bytes) -> None:
        self.confirmed = self.sent


class BatchPublisher(_Caller, Sender):
    """Each line is a whole message."""

    def __init__(self, port: int, path: str, *, size: int = 256, window: int = 1000) -> None:
        super().__init__(port)
        self._window, self._size, self.fillers = window, size, noise(size)
        self._path = f"{path}?batch=messages"

    def fill(self, limit: int) -> None:
        if self.confirmed == self.sent < limit:
            numbers = range(self.sent, min(limit, self.sent + self._window))
            self.unsent += self._encode(numbers)
            self.sent = numbers.stop

    def _encode(self, numbers: range) -> bytes:
        fillers, count = self.fillers, len(self.fillers)
        lines = [b'{"body":"%b[[%010d]]"}\n' % (fillers[number % count], number) for number in numbers]
        return _post(self._path, b"".join(lines), b"application/x-ndjson")

    def _answered(self, body: bytes) -> None:
        self.confirmed = self.sent


class Puller(_Caller, Receiver):
    def __init__(self, port: int, queue: str, *, window: int = 1000) -> None:
        super().__init__(port)
        self._path = f"/v1/queues/{queue}"
        self._pull = _post(f"{self._path}/pull?max={window}&wait=300", b"")
        self.unsent += self._pull

    def _answered(self, body: bytes) -> None:
        self._unread = body
        lease = _LEASE.search(body) if self._take()[1] else None
        self._unread = b""
        self.unsent += _post(f"{self._path}/ack", b'{"lease":"%b"}' % lease[1]) if lease else self._pull


class Listener(Receiver):
    def __init__(self, port: int, topic: str) -> None:
        super().__init__(port)
        self._ask(b"GET /v1/topics/%b%b\r\n" % (topic.encode(), _HEADERS), b"\r\n\r\n")

    def read(self) -> None:
        self._receive()
        self._take()
