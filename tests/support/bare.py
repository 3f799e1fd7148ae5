"""Clients of every protocol on bare sockets, which can stop reading or sending at any byte.

A reader hears the topic `out`, by the queue `cN` or the stream `log` where its protocol needs one. A writer publishes
to the topic `in`, or to the stream `in-log`. `routes` declares what they need.
"""

import json
import socket
import ssl
import struct

from rstream import OffsetType, schema
from rstream.encoding import encode_publish

from adapters.amqp10 import frames
from adapters.amqp10_format.encode import FALSE, binary, boolean, composite, uint
from benchmarks.load import amqp
from tests.adapters.amqp10.clients import Raw as Amqp10
from tests.adapters.mqtt.server import raw as mqtt
from tests.adapters.rabbit_stream.clients import Raw as Stream

PATIENCE = 120
FILLER, END = b"~", b"^"
_FRAME = 131_000
_STOMP_LOGIN = b"CONNECT\naccept-version:1.2\n\n\0"


def routes(readers):
    queues = "".join(f"  c{number}: {{bind: {{topic: out}}}}\n" for number in range(readers))
    streams = "streams: {log: {bind: {topic: out}}, in-log: {}}\n"
    return f"queues:\n  in: {{bind: {{topic: in}}}}\n{queues}{streams}"


def read_until(sock, mark):
    """A byte at a time, so that nothing after the mark is taken."""
    data = b""
    while not data.endswith(mark):
        data += (byte := sock.recv(1))
        assert byte, f"the site closed the connection after {data[-300:]!r}"
    return data


def receive(reader, fillers):
    """Reads a body of `FILLER` that ends in `END`, in whatever frames it comes."""
    has_end = False
    while fillers > 0 or not has_end:
        data = reader.recv(1 << 20)
        assert data, "a reader was closed before it had its message"
        fillers -= data.count(FILLER)
        has_end = END in data or (has_end and FILLER not in data)


def _open(site, protocol, request=b"", answer=b""):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)  # or the system would take much of a message
    sock.settimeout(PATIENCE)
    sock.connect(("127.0.0.1", site.port(protocol)))
    if protocol == "tls":
        sock = ssl.create_default_context(cafile=site.folder / "authority.pem").wrap_socket(
            sock, server_hostname="localhost"
        )
    return _ask(sock, request, answer)


def _ask(sock, request, answer):
    sock.sendall(request)
    read_until(sock, answer)
    return sock


def _http(site, method, path, *headers):
    return _open(site, "http", _head(method, path, *headers))


def _head(method, path, *headers):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def _websocket(site):
    offer = "Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13"
    sock = _http(site, "GET", "/ws", *offer, "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==")
    return _ask(_ask(sock, b"", b"\r\n\r\n"), _masked(_STOMP_LOGIN), b"\n\n\0")


def _masked(data):
    size = bytes([0x80 | len(data)]) if len(data) < 126 else b"\xff" + struct.pack(">Q", len(data))
    return b"\x82" + size + bytes(4) + data


# Readers


def _read_amqp(site, number):
    client = amqp.Consumer(site.port("amqp"), f"c{number}")
    client.write()
    return client.socket


def _read_amqp10(site, number):
    client = Amqp10(site.port("amqp"), window=100_000, frame_max=frames.MAX_FRAME)
    client.attach(0, f"/queues/c{number}", receives=True)
    client.flow(window=100_000, handle=0, credit=1000)
    return client.socket


def _read_mqtt(site, number, qos=1, protocol="mqtt"):
    request = mqtt.connect(f"reader-{number}", clean=not qos) + mqtt.subscribe("out", qos)
    return _open(site, protocol, request, b"\x90\x03\0\1" + bytes([qos]))


def _subscribe_stomp(number):
    return b"SUBSCRIBE\nid:0\ndestination:/amq/queue/c%d\nack:client\nreceipt:r\n\n\0" % number


def _read_nats(site, request=b"SUB out 1\r\n"):
    return _open(site, "nats", b'CONNECT {"verbose":false,"headers":true}\r\n%bPING\r\n' % request, b"PONG\r\n")


def _read_jetstream(site, number):
    config = json.dumps({"stream_name": "log", "config": {"deliver_subject": f"to.{number}", "ack_policy": "none"}})
    create = f"PUB $JS.API.CONSUMER.CREATE.log made {len(config)}\r\n{config}\r\n"
    return _read_nats(site, f"SUB to.{number} 1\r\n{create}".encode())


def _read_stream(site, number):
    client = Stream(site.port("stream")).open(frame_max=0)
    client.subscribe("log", OffsetType.FIRST)
    return client.socket


def _follow(site, path):
    return _ask(_http(site, "GET", path), b"", b"retry: 1000")


READERS = {
    "amqp": _read_amqp,
    "amqp10": _read_amqp10,
    "mqtt": _read_mqtt,
    "mqtt-qos0": lambda site, number: _read_mqtt(site, number, 0),
    "mqtt-tls": lambda site, number: _read_mqtt(site, number, 1, "tls"),
    "stomp": lambda site, number: _open(site, "stomp", _STOMP_LOGIN + _subscribe_stomp(number), b"id:r\n\n\0"),
    "stomp-websocket": lambda site, number: _ask(_websocket(site), _masked(_subscribe_stomp(number)), b"id:r\n\n\0"),
    "nats": lambda site, number: _read_nats(site),
    "jetstream": _read_jetstream,
    "stream": _read_stream,
    "http-pull": lambda site, number: _http(site, "POST", f"/v1/queues/c{number}/pull?wait=300&lease=600"),
    "http-events": lambda site, number: _follow(site, "/v1/topics/out"),
    "http-stream": lambda site, number: _follow(site, "/v1/streams/log"),
}


# Writers. Each is how to connect, the bytes of a publish, and what ends its confirm.


def _amqp_publish(body):
    publish = amqp._method(60, 40, b"\0\0" + amqp._short("amq.topic") + amqp._short("in") + b"\0")
    header = amqp._frame(2, 1, struct.pack(">HHQHB", 60, 0, len(body), 0x1000, 2))
    return b"".join([publish, header, *(amqp._frame(3, 1, body[at : at + _FRAME]) for at in _starts(body))])


def _starts(data):
    return range(0, len(data), _FRAME)


def _write_amqp10(site, number):
    client = Amqp10(site.port("amqp"))
    client.attach(0, "/exchanges/amq.topic/in")
    client.expect(frames.FLOW)
    return client.socket


def _amqp10_publish(body):
    data, fields = b"\0\x53\x75" + binary(body), (uint(0), uint(0), binary(b"t"), uint(0), FALSE)
    return b"".join(
        frames.frame(0, composite(frames.TRANSFER, *fields, boolean(at + _FRAME < len(data))) + data[at : at + _FRAME])
        for at in _starts(data)
    )


def _write_mqtt(site, number, protocol="mqtt"):
    return _open(site, protocol, mqtt.connect(f"writer-{number}"), b"\x20\x02\0\0")


def _stomp_publish(body):
    return b"SEND\ndestination:/topic/in\npersistent:true\nreceipt:r\ncontent-length:%d\n\n%b\0" % (len(body), body)


def _write_stream(site, number):
    client = Stream(site.port("stream")).open(frame_max=0)
    client.declare("in-log")
    return client.socket


WRITERS = {
    "amqp": (lambda site, _: amqp.Publisher(site.port("amqp"), "in").socket, _amqp_publish, b"\0\x3c\0\x50"),
    "amqp10": (_write_amqp10, _amqp10_publish, composite(frames.ACCEPTED)),
    "mqtt": (_write_mqtt, lambda body: mqtt.publish("in", body, 1), b"\x40\x02\0\1"),
    "mqtt-tls": (
        lambda site, n: _write_mqtt(site, n, "tls"),
        lambda body: mqtt.publish("in", body, 1),
        b"\x40\x02\0\1",
    ),
    "stomp": (lambda site, _: _open(site, "stomp", _STOMP_LOGIN, b"\n\n\0"), _stomp_publish, b"receipt-id:r"),
    "stomp-websocket": (lambda site, _: _websocket(site), lambda body: _masked(_stomp_publish(body)), b"receipt-id:r"),
    "nats": (
        lambda site, _: _read_nats(site, b""),
        lambda body: b"PUB in %d\r\n%b\r\nPING\r\n" % (len(body), body),
        b"PONG",
    ),
    "stream": (
        _write_stream,
        lambda body: encode_publish(schema.Publish(0, [schema.Message(1, None, body)])),
        b"\0\x03\0\x01",
    ),
    "http": (
        lambda site, _: _open(site, "http"),
        lambda body: _head("POST", "/v1/topics/in", f"Content-Length: {len(body)}") + body,
        b'"routed":true',
    ),
}
