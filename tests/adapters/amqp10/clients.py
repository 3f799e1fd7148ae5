"""Qpid Proton, and a client of bare frames for what Proton will not do."""

import contextlib
import socket

from proton import Message, ProtonException
from proton.reactor import LinkOption
from proton.utils import BlockingConnection

from adapters.amqp10 import frames
from adapters.amqp10_format.encode import NULL, binary, boolean, composite, string, uint

PATIENCE = 30


class Setting(LinkOption):
    def __init__(self, apply):
        self.apply = apply


@contextlib.contextmanager
def connected(port, user=None, password=None, scheme="amqp", **options):
    if user:
        options |= {"user": user, "password": password, "allowed_mechs": "PLAIN", "allow_insecure_mechs": True}
    connection = BlockingConnection(f"{scheme}://127.0.0.1:{port}", timeout=PATIENCE, **options)
    try:
        yield connection
    finally:
        with contextlib.suppress(ProtonException):
            connection.close()


def data(body, **fields):
    return Message(body=body, inferred=True, **fields)


def send(sender, message):
    """The outcome."""
    return sender.send(message, error_states=[]).remote_state


def take(receiver):
    message = receiver.last = receiver.receive(PATIENCE)  # its body is a view, valid only while the message lives
    if receiver.fetcher.unsettled:
        receiver.accept()
    return message


class Raw:
    def __init__(self, port, window=1000, idle_ms=0, first=0, frame_max=512):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.beats, self._frame_max = 0, frame_max
        self._file = self.socket.makefile("rb")
        self.socket.sendall(frames.PLAIN_HEADER)
        self.send(frames.OPEN, string("raw"), NULL, uint(frame_max), NULL, uint(idle_ms))
        self.send(frames.BEGIN, NULL, uint(first), uint(window), uint(1000))
        assert self._file.read(8) == frames.PLAIN_HEADER
        self.expect(frames.OPEN)
        self.expect(frames.BEGIN)

    def close(self):
        self._file.close()
        self.socket.close()

    def send(self, code, *fields, payload=b""):
        self.socket.sendall(frames.frame(0, composite(code, *fields) + payload))

    def read(self):
        """The kind, the fields and the payload of the next frame."""
        while not (body := self._file.read(frames.frame_start(self._file.read(8), 0)[0] - 8)):
            self.beats += 1
        assert len(body) + 8 <= self._frame_max
        found, fields, at = frames.performative(body)
        return found, fields, body[at:]

    def expect(self, code):
        """The fields and the payload of the next frame, which must be of this kind."""
        found, fields, payload = self.read()
        assert found == code, fields
        return fields, payload

    def condition(self, code):
        return self.expect(code)[0][-1].value[0].name

    def attach(self, handle, address, receives=False, first=0):
        terminus = composite(frames.SOURCE if receives else frames.TARGET, string(address))
        ends = (terminus, NULL) if receives else (NULL, terminus, NULL, NULL, uint(first))
        self.send(frames.ATTACH, string(f"{handle}"), uint(handle), boolean(receives), NULL, NULL, *ends)
        self.expect(frames.ATTACH)

    def transfer(self, delivery, payload, more=False, aborted=False, settled=False):
        start = uint(0), uint(delivery), binary(b"t"), uint(0), boolean(settled), boolean(more)
        self.send(frames.TRANSFER, *start, NULL, NULL, NULL, boolean(aborted), payload=payload)

    def flow(self, seen=0, window=1000, handle=None, count=0, credit=0, drain=False, echo=False):
        link = (NULL,) * 3 if handle is None else (uint(handle), uint(count), uint(credit))
        self.send(
            frames.FLOW, uint(seen), uint(window), uint(0), uint(1000), *link, NULL, boolean(drain), boolean(echo)
        )
