"""Targets in which one site's links run against another's servers, and some of what passes is changed on the way.

A step's first byte says which write or frame to change, and the rest seeds the change.
"""

import asyncio
import json
import re
from collections import defaultdict
from functools import partial
from random import Random

from msgspec import msgpack

from adapters.link.contract import LinkError
from adapters.site import codec
from tests.fuzz import rig, talks
from tests.fuzz.engine import Target
from tests.fuzz.mutation import Mutator
from tests.fuzz.shapes import as_json, counted, document, encode, number, sized

_EDGE = """
site: edge
store: memory
remotes:
  far: {{url: "{scheme}://u:p@127.0.0.1:1", heartbeat: 1s, timeout: 3s}}
queues:
  q: {{bind: {{topic: "#"}}}}
  in: {{}}
shovels:
  out: {{from: {{queue: q}}, to: {{remote: far, {to}}}}}
  in: {{from: {{remote: far, {source}}}, to: {{queue: in}}}}
"""
_FEDERATION = "federation:\n  all: {remote: far, topic: 's/#', direction: both}\n"
_BY_TARGET = {
    "remote-amqp": ("amqp", "queue: q", "queue: dead", _FEDERATION),
    "remote-mqtt": ("mqtt", "topic: '#'", "topic: 'x/{key}'", ""),
    "remote-stomp": ("stomp", "destination: /queue/q", "destination: /queue/dead", ""),
    "remote-nats": ("nats", "subject: 's.>'", "subject: 'x.{key}'", ""),
    "remote-jetstream": ("nats", "stream: s, start: first", "stream: s, subject: 's.x'", ""),
    "site": ("crossdock", "stream: s", "queue: dead", _FEDERATION + "  work: {remote: far, queue: q}\n"),
}
_TRAFFIC = encode([talks.AMQP_LOGIN, talks.amqp_publish("amq.topic", "s.a"), talks.amqp_publish("amq.topic", "s.b")])
_RETAINED = encode(talks.mqtt_talk(5)[:4])
_WORDS = [talk for _, each in talks.TALKS.values() for talk in each]
_NATS_JSON = re.compile(rb"(MSG [^\r]*) \d+\r\n(\{.*?\})\r\n")
_RANDOM = Random()
_MUTATOR = Mutator(_RANDOM, _WORDS)


class _Meddler:
    def __init__(self, steps):
        self.count = 0
        self._plan = {step[0]: step for step in steps if step}

    def pass_on(self, data, change):
        self.count += 1
        if self.count not in self._plan:
            return data
        _RANDOM.seed(self._plan[self.count])
        return _MUTATOR.damage(data) if _RANDOM.random() < 0.15 else change(data)


def _change_frame(data):
    return encode(document("msgpack", _MUTATOR.value(msgpack.decode(data))))


def _change_answer(protocol, data):
    """Within one frame's payload where the framing is simple, or the reader would only wait for more."""
    if protocol == "nats" and (found := _NATS_JSON.search(data)):
        shape = counted(b"%(head)b %(b)d\r\n%(body)b\r\n", found[1], as_json(_MUTATOR.value(json.loads(found[2]))))
        return data[: found.start()] + encode(shape) + data[found.end() :]
    if protocol == "nats" and data.startswith(b"INFO "):
        return encode([b"INFO ", as_json(_MUTATOR.value(json.loads(data[5:]))), b"\r\n"])
    frames, at = [], 0
    while protocol == "amqp" and at < len(data):
        end = at + 7 + int.from_bytes(data[at + 3 : at + 7])
        frames.append([data[at : at + 3], sized(4, data[at + 7 : end]), b"\xce"])
        at = end + 1
    while protocol == "mqtt" and at < len(data):
        start, size = (
            (at + 2, data[at + 1]) if data[at + 1] < 128 else (at + 3, data[at + 1] - 128 + 128 * data[at + 2])
        )
        frames.append([data[at : at + 1], sized(0, data[start : start + size])])
        at = start + size
    return encode(_MUTATOR.case(frames or [data]))


class _Pipe:
    """Passes each frame on whole and uncompressed, in the packet that had its last piece."""

    def __init__(self, meddler, inbox, outbox):
        self._meddler, self._inbox, self._outbox = meddler, inbox, outbox
        self._assemblers, self._opens = defaultdict(codec.Assembler), {}

    async def send(self, message):
        if message[0] in (codec.RAW, codec.ALONE):  # which no packet starts with
            self._outbox.put_nowait(bytes([codec.RAW]) + self._changed(codec.decode_greeting(message)))
            return
        packet, pieces = codec.decode_packet(message), []
        for header, piece in packet.pieces:
            channel = header >> codec.CHANNEL_SHIFT
            self._opens.setdefault(channel, header & codec.OPENS)
            if (frame := self._assemblers[channel].feed(header, piece, 1 << 30)) is not None:
                pieces.append((channel << codec.CHANNEL_SHIFT | self._opens.pop(channel), self._changed(frame)))
        self._outbox.put_nowait(codec.encode_packet(packet.ask, pieces, packet.received, packet.arrival_ms))

    def _changed(self, frame):
        return self._meddler.pass_on(codec.encode(frame), _change_frame)

    async def receive(self):
        if (message := await self._inbox.get()) is None:
            raise LinkError("closed")
        return message

    async def close(self):
        self._outbox.put_nowait(None)


async def _link(name, steps):
    scheme, source, to, more = _BY_TARGET[name]
    loop, meddler, hub = asyncio.get_running_loop(), _Meddler(steps), await rig.start()

    async def create_connection(make, *address, **options):
        near = rig.Transport(protocol := make())
        change = partial(_change_answer, scheme)
        far = rig.connect(hub, scheme, lambda data: loop.call_later(0.001, near.feed, meddler.pass_on(data, change)))
        near.on_write, near.on_close, far.on_close = partial(loop.call_soon, far.feed), far.close, near.close
        return near.open(), protocol

    async def dial(remote, url):
        there, back = asyncio.Queue(), asyncio.Queue()
        loop.create_task(hub.links.server.serve(_Pipe(meddler, there, back), "127.0.0.1:1"))
        return _Pipe(meddler, back, there)

    loop.create_connection = create_connection
    users = "users:\n  u: {password: p}\n"
    edge = await rig.start(_EDGE.format(scheme=scheme, source=source, to=to) + more + users, dial=dial)
    for protocol, traffic in (("mqtt", _RETAINED), ("amqp", _TRAFFIC)):
        for site in (hub, edge):
            rig.connect(site, protocol).feed(traffic)
        await asyncio.sleep(0.6)
    reader = rig.connect(edge, "amqp")
    reader.feed(encode([talks.AMQP_LOGIN, talks.amqp_consume("in", 2)]))
    await asyncio.sleep(1)
    for site in (edge, hub):
        await rig.stop(site)
    return meddler.count, bytes(reader.written)


def link(name, steps):
    """Returns how many writes or frames passed, and what a consumer behind the incoming link got."""
    with rig.fresh_loop() as loop:
        return loop.run_until_complete(_link(name, steps))


def _seeds(most):
    return [[[number(1, 0), b"nothing"]], *([[number(1, at), b"a change"]] for at in range(1, most))]


_WRITES = {"site": 100, "remote-amqp": 45}
TARGETS = {name: Target(partial(link, name), _seeds(_WRITES.get(name, 14))) for name in _BY_TARGET}
