"""A blocking client that sends single frames. rstream encodes and decodes them, and checks each chunk's checksum."""

import socket
import struct
from collections import deque

from rstream import OffsetType, schema
from rstream.encoding import decode_frame, encode_frame, encode_publish

PATIENCE = 30
OK, NO_STREAM, NOT_AVAILABLE, UNKNOWN_FRAME, TOO_LARGE, ACCESS_REFUSED, PRECONDITION = 1, 2, 6, 13, 14, 16, 17
_STATS = 28


class RefusedError(Exception):
    @property
    def code(self):
        return self.args[0]


def frame(key, body=b"", version=1):
    return struct.pack(">IHH", len(body) + 4, key, version) + body


def text(value):
    return struct.pack(">H", len(value.encode())) + value.encode()


def properties(values):
    return [schema.Property(name, str(value)) for name, value in (values or {}).items()]


class Raw:
    def __init__(self, port, host="127.0.0.1", tls=None):
        self.socket = socket.create_connection((host, port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._file = self.socket.makefile("rb")
        self.unasked = deque()  # what came while something else was awaited

    def open(self, user="guest", password="guest", vhost="/", mechanism="PLAIN", frame_max=1 << 20, heartbeat=0):
        self.call(schema.PeerProperties, properties({"connection_name": "tester"}))
        self.call(schema.SaslHandshake)
        self.log_in(user, password, mechanism)
        self.expect(schema.Tune)
        self.send(schema.Tune(frame_max, heartbeat))
        self.opened = {each.key: each.value for each in self.call(schema.Open, vhost).properties}
        return self

    def log_in(self, user, password, mechanism="PLAIN"):
        self.call(schema.SaslAuthenticate, mechanism, f"\0{user}\0{password}".encode())

    def send(self, message):
        self.socket.sendall(message if isinstance(message, bytes) else encode_frame(message))

    def read(self):
        """Raises EOFError at the end of the connection."""
        if not (head := self._file.read(4)):
            raise EOFError
        data = self._file.read(int.from_bytes(head))
        return data if data[1] == _STATS else decode_frame(data)

    def expect(self, *kinds):
        for earlier in self.unasked:
            if isinstance(earlier, kinds):
                self.unasked.remove(earlier)
                return earlier
        while not isinstance(message := self.read(), kinds):
            if isinstance(message, schema.Close):
                raise RefusedError(message.code, message.reason)
            self.unasked.append(message)
        return message

    def ask(self, kind, *fields):
        self.send(kind(7, *fields))
        return self.expect(schema.registry[True, kind.key])

    def code(self, kind, *fields):
        return self.ask(kind, *fields).response_code

    def call(self, kind, *fields):
        answer = self.ask(kind, *fields)
        if answer.response_code != OK:
            raise RefusedError(answer.response_code)
        return answer

    def create(self, stream, arguments=None):
        return self.code(schema.Create, stream, properties(arguments))

    def declare(self, stream, name="", number=0):
        self.call(schema.DeclarePublisher, number, name, stream)

    def send_messages(self, bodies, number=0):
        """`bodies` by publishing id."""
        self.send(encode_publish(schema.Publish(number, [schema.Message(n, None, body) for n, body in bodies.items()])))

    def outcomes(self, count):
        codes = {}
        while len(codes) < count:
            answer = self.expect(schema.PublishConfirm, schema.PublishError)
            if isinstance(answer, schema.PublishConfirm):
                codes |= dict.fromkeys(answer.publishing_ids, OK)
            else:
                codes |= {error.publishing_id: error.response_code for error in answer.errors}
        return codes

    def publish(self, bodies, number=0):
        """The code for each publishing id."""
        self.send_messages(bodies, number)
        return self.outcomes(len(bodies))

    def subscribe(self, stream, kind=OffsetType.FIRST, value=None, credit=1000, number=0, options=None):
        start = schema.OffsetSpec.from_params(kind, value)
        self.call(schema.Subscribe, number, stream, start, credit, properties(options))

    def chunk(self):
        """Bodies by offset."""
        chunk = self.expect(schema.Deliver)
        return dict(enumerate(chunk.get_messages(), chunk.chunk_first_offset))

    def take(self, count):
        bodies = {}
        while len(bodies) < count:
            bodies |= self.chunk()
        return bodies

    def stats(self, stream):
        self.send(frame(_STATS, struct.pack(">I", 7) + text(stream)))
        data, figures = self.expect(bytes), {}
        if (code := int.from_bytes(data[8:10])) != OK:
            raise RefusedError(code)
        rest = data[14:]
        while rest:
            end = 2 + int.from_bytes(rest[:2])
            figures[rest[2:end].decode()], rest = int.from_bytes(rest[end : end + 8], signed=True), rest[end + 8 :]
        return figures

    def has_heard(self, kind):
        """After two round trips."""
        for _ in range(2):
            self.ask(schema.Metadata, [])
        return any(isinstance(message, kind) for message in self.unasked)

    def close(self):
        self._file.close()
        self.socket.close()
