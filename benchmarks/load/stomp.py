"""STOMP 1.2: persistent messages with a receipt each, and cumulative acknowledgements, also over a WebSocket."""

from benchmarks.load.bodies import noise
from benchmarks.load.clients import Client, LoadError, Receiver, Sender

_UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Protocol: v12.stomp\r\n\r\n"
)
_CONNECT = b"CONNECT\naccept-version:1.2\nhost:/\nlogin:guest\npasscode:guest\n\n\0"


class _Client(Client):
    def __init__(self, port: int, websocket: bool) -> None:
        super().__init__(port)
        self._websocket = websocket
        if websocket:
            self._ask(_UPGRADE, b"\r\n\r\n")
        self._ask(self._wrap(_CONNECT), b"CONNECTED\n")
        self.FAREWELL = self._wrap(b"DISCONNECT\nreceipt:bye\n\n\0"), b"receipt-id:bye"

    def _head(self, size: int) -> bytes:
        """Of a WebSocket's frame, whose mask of zeros leaves the bytes as they are."""
        if not self._websocket:
            return b""
        return b"\x81" + (bytes([0x80 | size]) if size < 126 else b"\xfe" + size.to_bytes(2)) + bytes(4)

    def _wrap(self, frame: bytes) -> bytes:
        return self._head(len(frame)) + frame


class Publisher(_Client, Sender):
    def __init__(self, port: int, queue: str, *, size: int = 256, window: int = 1000, websocket: bool = False) -> None:
        super().__init__(port, websocket)
        self._window, self._size, self.fillers = window, size, noise(size)
        start = f"SEND\ndestination:/queue/{queue}\npersistent:true\ncontent-length:{size}\n".encode()
        shape = start + b"receipt:%010d\n\n%b[[%010d]]\0"
        self._shape = self._head(len(shape % (0, self.fillers[0], 0))).replace(b"%", b"%%") + shape

    def _encode(self, numbers: range) -> bytes:
        fillers, count, shape = self.fillers, len(self.fillers), self._shape
        return b"".join([shape % (number, fillers[number % count], number) for number in numbers])

    def read(self) -> None:
        self._receive()
        frames, _, self._unread = self._unread.rpartition(b"\0")
        if b"ERROR\n" in frames:
            raise LoadError(f"the broker refused: {frames[-300:]!r}")
        self.confirmed += frames.count(b"RECEIPT\n")


class Consumer(_Client, Receiver):
    def __init__(self, port: int, queue: str, *, window: int = 1000, websocket: bool = False) -> None:
        super().__init__(port, websocket)
        headers = f"id:0\ndestination:/queue/{queue}\nack:client\nprefetch-count:{window}\nreceipt:subscribed"
        self._ask(self._wrap(f"SUBSCRIBE\n{headers}\n\n\0".encode()), b"receipt-id:subscribed")

    def read(self) -> None:
        self._receive()
        data, end = self._take()
        if end:
            start = data.rindex(b"\nack:", 0, end) + len(b"\nack:")
            self.unsent += self._wrap(b"ACK\nid:%b\n\n\0" % data[start : data.index(b"\n", start)])
