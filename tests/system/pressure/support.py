"""What the tests of back-pressure share."""

import os
import socket
import struct
import time

from tests.support import amqp
from tests.support.wait import wait_until

KIB, MIB = 1 << 10, 1 << 20
SMALL = "limits: {memory: 128MiB}\n"  # publishers wait from 22 MiB on
LARGE_MESSAGES = "limits: {memory: 128MiB, message_size: 16MiB}\n"


def wait_for_check(site):
    """The site looks for a shortage at each tick, and then deletes the queues that have expired."""
    with amqp.channel(site) as channel:
        channel.queue_declare("marker", arguments={"x-expires": 1})
    wait_until(lambda: amqp.depth(site, "marker") is None, what="the site's next tick")


def assert_takes_messages(site):
    """Also after it has looked for a shortage."""
    with amqp.channel(site) as channel:
        channel.queue_declare("probe", durable=True)
    wait_for_check(site)
    wait_until(lambda: site.http("POST", "/v1/queues/probe", b"x").status == 202, 15, "room", show=site.log)


def post(site, path, body):
    """Waits while the site is briefly short of memory."""
    wait_until(lambda: site.http("POST", path, body).status == 202, 15, "the site to take it", show=site.log)


def consume(site, queue, count, timeout=40):
    """The bodies of so many messages, each acknowledged as it comes."""
    got, deadline = [], time.monotonic() + timeout
    with amqp.channel(site) as channel:
        channel.basic_qos(prefetch_count=100)
        for method, _, body in channel.consume(queue, inactivity_timeout=0.1):
            if method is not None:
                got.append(body)
                channel.basic_ack(method.delivery_tag)
            if len(got) == count:
                return got
            assert time.monotonic() < deadline, f"{len(got)} of {count} came from {queue!r}"
    raise AssertionError(f"the queue {queue!r} has gone")


def bodies(count, size):
    return [b"%07d." % number + os.urandom(size - 8) for number in range(count)]


class Device:
    """An MQTT 3.1.1 client with a stored session, and without the thread that each of paho's needs."""

    def __init__(self, site, name, topic=None):
        self.socket = socket.create_connection(("127.0.0.1", site.port("mqtt")), timeout=30)
        self._input = self.socket.makefile("rb")
        self._send(0x10, _text("MQTT") + b"\x04\x00\x00\x00" + _text(name))
        assert self._read()[1][1] == 0
        if topic is not None:
            self._send(0x82, b"\x00\x01" + _text(topic) + b"\x01")
            assert self._read() == (0x90, b"\x00\x01\x01")

    def receive(self, acknowledge=False):
        first, packet = self._read()
        assert first & 0xF6 == 0x32
        start = 2 + int.from_bytes(packet[:2])
        if acknowledge:
            self._send(0x40, packet[start : start + 2])
        return packet[start + 2 :]

    def close(self):
        self._input.close()
        self.socket.close()

    def _send(self, first, packet):
        self.socket.sendall(bytes([first, len(packet)]) + packet)

    def _read(self):
        first, length, shift = self._input.read(1)[0], 0, 0
        while (byte := self._input.read(1)[0]) & 0x80:
            length, shift = length | (byte & 0x7F) << shift, shift + 7
        return first, self._input.read(length | byte << shift)


def _text(text):
    return struct.pack(">H", len(text)) + text.encode()
