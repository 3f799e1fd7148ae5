"""stomp.py made convenient, and a raw client for what stomp.py cannot send or would hide."""

import contextlib
import itertools
import queue
import socket
import uuid

import stomp
from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES
from websockets.protocol import State
from websockets.uri import parse_uri

from adapters.stomp.codec import Decoder

PATIENCE = 30
_CONNECTIONS = {"1.0": stomp.Connection10, "1.1": stomp.Connection11, "1.2": stomp.Connection12}


def unique(prefix="n"):
    return f"{prefix}{uuid.uuid4().hex[:12]}"


def cut_off(connection):
    """Ends a stomp.py connection without a goodbye.

    Its `disconnect_socket` races with its reading thread, which drops the socket when the server closes.
    """
    transport = connection.transport
    if (line := transport.socket) is not None:
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)
    if transport.io_thread:
        transport.io_thread.join(PATIENCE)  # it closes the socket


class StompRefusal(Exception):
    def __init__(self, frame):
        super().__init__(f"{frame.headers.get('message')}: {frame.body.decode()}")
        self.headers = frame.headers


class Client(stomp.ConnectionListener):
    """Each call waits for its receipt, and raises StompRefusal if an ERROR comes instead."""

    def __init__(self, port, version="1.2", login=("guest", "guest"), vhost="/", **options):
        self.version = version
        self.messages = queue.Queue()
        self._answers = queue.Queue()
        self._numbers = itertools.count()
        if version != "1.0":
            options["vhost"] = vhost
        self.connection = _CONNECTIONS[version]([("127.0.0.1", port)], auto_decode=False, **options)
        self.connection.set_listener("test", self)
        self.connection.connect(*login)
        self.connected = self.answer().headers

    def on_connecting(self, _):
        self.connection.transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def on_message(self, frame):
        self.messages.put(frame)

    def on_connected(self, frame):
        self._answers.put(frame)

    on_receipt = on_error = on_connected

    def answer(self):
        frame = self._answers.get(timeout=PATIENCE)
        if frame.headers.get("message") == "Processing error":
            # RabbitMQ does not wait for a queue's declaration. If the refusal of that outruns its next step,
            # the step fails with these words, and the cause comes in a second ERROR.
            frame = self._answers.get(timeout=PATIENCE)
        if frame.cmd == "ERROR":
            raise StompRefusal(frame)
        return frame

    def call(self, method, *args, **options):
        receipt = f"r{next(self._numbers)}"
        getattr(self.connection, method)(*args, receipt=receipt, **options)
        assert self.answer().headers["receipt-id"] == receipt

    def send(self, destination, body=b"", headers=None):
        self.call("send", destination, body, headers=headers)

    def subscribe(self, destination, ack="auto", headers=None, id=None):
        id = id or unique("s")
        self.call("subscribe", destination, id=id, ack=ack, headers=headers)
        return id

    def ack(self, frame, **options):
        self.call("ack", *self._names(frame), **options)

    def nack(self, frame, **options):
        self.call("nack", *self._names(frame), **options)

    def take(self):
        return self.messages.get(timeout=PATIENCE)

    def bodies(self, count):
        return [self.take().body for _ in range(count)]

    def drain(self, destination):
        """The bodies that arrive before a marker sent there now, which shows an absence without waiting."""
        marker = unique("marker").encode()
        self.send(destination, marker)
        return list(iter(lambda: self.take().body, marker))

    def disconnect(self):
        self.connection.disconnect(receipt="bye")
        assert self.answer().headers["receipt-id"] == "bye"

    def cut(self):
        cut_off(self.connection)

    def _names(self, frame):
        headers = frame.headers
        if self.version == "1.2":
            return (headers["ack"],)
        return (headers["message-id"], headers["subscription"]) if self.version == "1.1" else (headers["message-id"],)


class Raw:
    def __init__(self, port, version="1.2", headers="", receive_buffer=0):
        """With no version, it does not log in."""
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(("127.0.0.1", port))
        self.received = bytearray()
        self._decoder = Decoder(1 << 30, "1.2")
        self._unread = b""
        self._open(port)
        if version:
            self.write(f"CONNECT\naccept-version:{version}\n{headers}login:guest\npasscode:guest\n\n\0")
            self.connected = self.expect("CONNECTED").headers
            self._decoder.version = version

    def write(self, data):
        self.socket.sendall(data.encode() if isinstance(data, str) else data)

    def read(self):
        """The next frame, or None once the server has closed."""
        while True:
            frame = self._decoder.read(self._unread, 0)
            self._unread = self._unread[self._decoder.position :]
            if frame is not None:
                return frame
            data = self._receive()
            if not data:
                return None
            self.received += data
            self._unread += data

    def expect(self, command):
        frame = self.read()
        assert frame is not None and frame.command == command, frame
        return frame

    def expect_error(self, cause):
        frame = self.expect("ERROR")
        assert cause in frame.headers["message"]
        assert cause in frame.body.decode()
        assert self.read() is None
        return frame

    def cut(self):
        self.socket.close()

    def _open(self, port):
        pass

    def _receive(self):
        return self.socket.recv(1 << 16)


class Tab(Raw):
    """The same over a WebSocket. It reads, and answers pings, only while it is asked to read."""

    def __init__(self, *args, **options):
        self.answers_pings = True
        self.events = []
        super().__init__(*args, **options)

    def write(self, data):
        self.protocol.send_text(data.encode()) if isinstance(data, str) else self.protocol.send_binary(data)
        self.flush()

    def flush(self):
        self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def pump(self):
        """One read's WebSocket frames, or None once the server has closed."""
        data = self.socket.recv(1 << 16)
        if not data:
            return None
        self.protocol.receive_data(data)
        self.flush() if self.answers_pings and self.protocol.state is State.OPEN else self.protocol.data_to_send()
        events = self.protocol.events_received()
        self.events += events
        return events

    def _open(self, port):
        self.protocol = ClientProtocol(
            parse_uri(f"ws://127.0.0.1:{port}/ws"), subprotocols=["v12.stomp"], max_size=None
        )
        self.protocol.send_request(self.protocol.connect())
        self.flush()
        while not self.events:
            assert self.pump() is not None
        assert self.events.pop().status_code == 101

    def _receive(self):
        while (events := self.pump()) is not None:
            if data := b"".join(event.data for event in events if event.opcode in DATA_OPCODES):
                return data
        return b""
