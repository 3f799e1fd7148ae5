"""MQTT by hand, for what no client library will do. It shares no code with the server's codec."""

import socket
import struct
from typing import NamedTuple

CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = 2, 3, 4, 5, 6, 7
SUBACK, UNSUBACK, PINGRESP, DISCONNECT = 9, 11, 13, 14
PING = b"\xc0\x00"
LASTS_AN_HOUR = b"\x11" + struct.pack(">I", 3600)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def string(value):
    value = value.encode() if isinstance(value, str) else value
    return struct.pack(">H", len(value)) + value


def packet(first, *parts):
    body = b"".join(parts)
    return bytes([first]) + varint(len(body)) + body


def listed(level, properties):
    return varint(len(properties)) + properties if level == 5 else b""


def connect(client_id, level=4, clean=True, keep_alive=0, properties=b"", will=None, login=None):
    """`will` is a topic, a payload and a QoS."""
    flags, tail = clean << 1, b""
    if will:
        flags, tail = flags | 4 | will[2] << 3, listed(level, b"") + string(will[0]) + string(will[1])
    if login:
        flags, tail = flags | 0xC0, tail + string(login[0]) + string(login[1])
    head = string("MQIsdp" if level & 127 == 3 else "MQTT") + struct.pack(">BBH", level, flags, keep_alive)
    return packet(0x10, head, listed(level, properties), string(client_id), tail)


def publish(topic, payload=b"", qos=0, packet_id=1, level=4, properties=b"", retain=False, dup=False):
    number = struct.pack(">H", packet_id) if qos else b""
    return packet(0x30 | dup << 3 | qos << 1 | retain, string(topic), number, listed(level, properties), payload)


def subscribe(topic, options=0, level=4, properties=b""):
    return packet(0x82, b"\0\1", listed(level, properties), string(topic), bytes([options]))


def ack(kind, packet_id, code=b""):
    return packet(kind << 4 | (2 if kind == PUBREL else 0), struct.pack(">H", packet_id), code)


def read_varint(data, at):
    number, shift = 0, 0
    while data[at] > 127:
        number, shift, at = number + (data[at] - 128 << shift), shift + 7, at + 1
    return number + (data[at] << shift), at + 1


class Delivery(NamedTuple):
    topic: bytes
    payload: bytes
    qos: int
    packet_id: int
    dup: bool
    retain: bool
    properties: bytes


def delivery(first, body, level):
    qos, at = first >> 1 & 3, 2 + int.from_bytes(body[:2])
    topic, packet_id, properties = body[2:at], int.from_bytes(body[at : at + 2]) if qos else 0, b""
    at += 2 if qos else 0
    if level == 5:
        size, at = read_varint(body, at)
        properties, at = body[at : at + size], at + size
    return Delivery(topic, body[at:], qos, packet_id, bool(first & 8), bool(first & 1), properties)


class Raw:
    def __init__(self, port, level=4, receive_buffer=0):
        self.level = level
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(30)
        self.socket.connect(("127.0.0.1", port))
        self._input = self.socket.makefile("rb")

    def open(self, client_id, clean=True, properties=b"", **options):
        lasting = LASTS_AN_HOUR if self.level == 5 and not clean else b""
        self.send(connect(client_id, self.level, clean, properties=lasting + properties, **options))
        answer = self.expect(CONNACK)
        assert answer[1] == 0
        self.session_present = bool(answer[0])
        return self

    def send(self, *packets):
        self.socket.sendall(b"".join(packets))

    def read(self):
        """The first byte and the body of the next packet, or None at the end."""
        try:
            head = self._input.read(2)
            if len(head) < 2:
                return None
            while head[-1] > 127:
                head += self._input.read(1)
            return head[0], self._input.read(read_varint(head, 1)[0])
        except ConnectionResetError:
            return None

    def expect(self, kind):
        found = self.read()
        assert found and found[0] >> 4 == kind, f"expected a packet of type {kind}, got {found}"
        return found[1]

    def expect_ack(self, kind, packet_id):
        """Returns the reason code."""
        body = self.expect(kind)
        assert int.from_bytes(body[:2]) == packet_id
        return body[2] if len(body) > 2 else 0

    def publish(self, topic, payload=b"", qos=0, packet_id=1, **options):
        self.send(publish(topic, payload, qos, packet_id, self.level, **options))

    def subscribe(self, topic, options=0):
        self.send(subscribe(topic, options, self.level))
        return self.expect(SUBACK)[-1]

    def receive(self):
        found = self.read()
        assert found and found[0] >> 4 == PUBLISH, f"expected a PUBLISH, got {found}"
        return delivery(*found, self.level)

    def expect_nothing(self):
        """Three round trips, as the server may take a turn or two to send what it has."""
        for _ in range(3):
            self.send(PING)
            self.expect(PINGRESP)

    def rest(self):
        """Every packet until the server closes."""
        return list(iter(self.read, None))

    def close(self):
        self._input.close()
        self.socket.close()
