"""Targets that are all that another site says, as the one that dials or the one that is dialled.

A step's first byte says how the rest is sent. For a frame, the second byte is its piece's channel and flags. Afterwards
the site must show its status, start again on what it has stored, and give its consumers all of that.
"""

import asyncio
from collections import defaultdict
from dataclasses import replace
from functools import partial
from zlib import crc32

import zstandard
from msgspec import json, msgpack

from adapters.link.contract import EndLocation, LinkError, Nack, NackReason, SourceReport, Stamp
from adapters.link.control import (
    Credit,
    InterestChange,
    InterestComplete,
    RetainedAnswer,
    RetainedDigest,
    RetainedOffer,
)
from adapters.site import codec, frames
from adapters.site.codec import checksum
from broker.model.federation import InterestPath
from broker.model.message import FederationHeader, FederationKind, Hop, Message
from broker.model.settings import Federating, KeepDelivered, QueueSettings
from broker.model.stream_settings import StartAt
from broker.store.memory import MemoryStore
from gateway.observe.metrics import scrape
from tests.fuzz import rig, talks, web
from tests.fuzz.engine import Target
from tests.fuzz.shapes import document, encode

GREETING, FRAME, STREAMED, ALONE, IN_PIECES, PACKET, AS_IT_IS, ANEW = range(8)

_EDGE = """
remotes:
  far: {url: "crossdock://u:p@127.0.0.1:1", heartbeat: 1s, timeout: 3s}
"""
_RETRY = "retry: {first: 10ms, max: 10ms}"
# Each has one link to the other site, or one in each direction, so that the channels' numbers are known.
_LINKS = {
    "pushes": f"shovels: {{a: {{from: {{queue: copy}}, to: {{remote: far, queue: q}}, {_RETRY}}}}}",
    "pulls": f"shovels: {{a: {{from: {{remote: far, queue: q}}, to: {{topic: 's/{{key}}'}}, {_RETRY}}}}}",
    "relays": f"shovels: {{a: {{from: {{remote: far, queue: q}}, to: {{remote: far, queue: in}}, {_RETRY}}}}}",
    "federates": f"federation: {{a: {{remote: far, topic: 's/#', direction: both, {_RETRY}}}}}",
}
_TRAFFIC = encode([talks.AMQP_LOGIN, *[talks.amqp_publish("amq.topic", f"s.{key}") for key in "abc"]])
_QUESTIONS = (RetainedDigest(1, b"a", b"z", 5), RetainedOffer(2, [(b"a", (1, "a"))]))
_RETAINED = encode(talks.mqtt_talk(5)[:4])
_READERS = [encode([talks.AMQP_LOGIN, talks.amqp_consume(queue, 2)]) for queue in ("q", "dead")]


class _LastingStore(MemoryStore):
    """A link keeps what it has delivered only in a store that lasts."""

    def status(self):
        return replace(super().status(), kind="sqlite")


class _Socket:
    """The site's end of one connection. All that the site sends must be readable, and is confirmed."""

    def __init__(self, heard):
        self.inbox = asyncio.Queue()
        self.streams = defaultdict(codec.StreamCompressor)
        self._has_greeted = False
        self._heard, self._assemblers = heard, defaultdict(codec.Assembler)

    async def send(self, data):
        try:
            if data[0] in (codec.RAW, codec.ALONE):
                self._heard.append(codec.decode_greeting(data))
                return
            packet = codec.decode_packet(data)
            for header, piece in packet.pieces:
                self._heard.append(self._assemblers[header >> codec.CHANNEL_SHIFT].feed(header, piece, 1 << 30))
        except codec.FrameError as error:
            raise AssertionError(f"the site has sent what no site can read: {error}") from None
        if packet.ask and self._has_greeted:  # after a cut, a dialler does not wait for the welcome
            self.inbox.put_nowait(codec.encode_packet(0, [], 1))

    async def receive(self):
        if (message := await self.inbox.get()) is None:
            raise LinkError("closed")
        self._has_greeted = True
        return message

    async def close(self):
        self.inbox.put_nowait(None)


def messages_of(step, streams):
    """The WebSocket messages that a step stands for."""
    how, header, frame = step[0] % ANEW, int.from_bytes(step[1:2]), step[2:]
    if how == GREETING:
        return [b"\0" + step[1:]]
    if how == PACKET:
        return [step[1:] + checksum(step[1:])]
    if how == AS_IT_IS:
        return [step[1:]]
    if how == STREAMED:
        pieces = [(header | codec.STREAMED, streams[header >> codec.CHANNEL_SHIFT].compress(frame))]
    elif how == ALONE:
        pieces = [(header | codec.ALONE, zstandard.compress(frame))]
    elif how == IN_PIECES:
        pieces = [(header | codec.MORE, frame[:5]), (header & ~codec.OPENS, frame[5:])]
    else:
        pieces = [(header, frame)]
    return [codec.encode_packet(1, [piece]) for piece in pieces]


async def _talk(links, steps):
    """`links` are those of a site that dials. Without any, it is dialled."""
    routes, heard, sockets = rig.ROUTES + (_EDGE + links if links else ""), [], []

    async def dial(*_):
        sockets.append(_Socket(heard))
        return sockets[-1]

    async def connect():
        if not links:
            asyncio.create_task(site.links.server.serve(await dial(), "127.0.0.1:1"))  # noqa: RUF006
        await asyncio.sleep(0.05)

    site = await rig.start(routes, _LastingStore(), dial)
    for protocol, traffic in (("mqtt", _RETAINED), ("amqp", _TRAFFIC)):
        rig.connect(site, protocol).feed(traffic)
    await connect()
    for step in filter(None, steps):
        if step[0] == ANEW:
            await sockets[-1].close()
            rig.connect(site, "amqp").feed(_TRAFFIC)
            await connect()
            continue
        for message in messages_of(step, sockets[-1].streams):
            sockets[-1].inbox.put_nowait(message)
        # Now and then the next is there before the site has had a turn.
        await asyncio.sleep(0.02 if crc32(b"".join(steps) + step) % 8 or steps in _UNHURRIED else 0)
    await asyncio.sleep(1.1)
    await _show_status(site)
    await rig.stop(site)
    site = await rig.start(routes, site.store, dial)
    readers = [rig.connect(site, "amqp") for _ in _READERS]
    for reader, talk in zip(readers, _READERS, strict=True):
        reader.feed(talk)
    await asyncio.sleep(0.1)
    await _show_status(site)
    assert not [cause for cause in site.broker.drops.by_cause if "damage" in cause], "it cannot read what it stored"
    await rig.stop(site)
    return heard, b"".join(bytes(reader.written) for reader in readers)


async def _show_status(site):
    shown = web.for_admin(site)
    json.encode([(await shown.health.judge()).problems, list(site.links.statuses()), site.links.sites()], enc_hook=repr)
    await scrape(site.broker, shown.health, shown.queue_counts, None)


def talk(links, steps):
    """Returns the frames that the site sent, and what its consumers got after the restart."""
    with rig.fresh_loop() as loop:
        return loop.run_until_complete(_talk(links, steps))


def _plain(value):
    return document("msgpack", msgpack.decode(codec.encode(value)))


def _greet(frame):
    return [bytes([GREETING]), _plain(frame)]


def _on(channel, frame, how=FRAME):
    opens = codec.OPENS if isinstance(frame, frames.Offer | frames.Request) else 0
    return [bytes([how, channel << codec.CHANNEL_SHIFT | opens]), _plain(frame)]


def _batch(serials, *messages, **more):
    return frames.Batch(5, serials, list(messages), True, **more)


_ANEW = bytes([ANEW])
_CARD = frames.Card("far", "store", "b a", 3, 1 << 20, [1])
_HELLO = _greet(frames.Hello(frames.VERSION, _CARD, "u", "p", "/", "hub", ["l", "m"], 1000, 3000))
_WELCOME = _greet(frames.Welcome(frames.VERSION, _CARD, "a warning"))
_STAMP = Stamp("far/l", EndLocation("far", "/", "e"), "store", {"a": "b"}, True)
_SMALL = Message("e", b"s.a", b"hi")
_FULL = Message(
    *("amq.topic", b"s.b", b"hi", 0, b"", b"id", True, True, "origin", (Hop("a", "/", "e", "a/l", b"k"),), "client"),
    *(True, 3, 90_000, 1, {"x-death": [{"count": 1}]}, (b"s.c",), b"minted", FederationHeader("s", 1, 1), (5, "a")),
)
_REPLY = Message("amq.topic", b"in.1", b"hi", federation_header=FederationHeader("", 0, 1, FederationKind.REPLY))
_PARKED = frames.Parked([5], (2, 3))
_POSITION = frames.Position(
    4, 1, [(1, [7, 1]), (3, [20])], frames.Floors("1", [(1, 9)]), _PARKED, [11, 2], frames.Partial(2, 1, b"digest"), 1
)
_SENDING = frames.Sending(5, 100, True, 5, KeepDelivered(90_000, 90_000))
_INTEREST = InterestChange({b"ts.#": (InterestPath(("far",), 3),)}, True)
_NACKS = [Nack(1, NackReason.REFUSED, "no"), Nack(2, NackReason.DUPLICATE)]
_SHARED = [
    _on(0, frames.Notices(1 << 40, [frames.Notice("store-restored", "a"), frames.Notice("link-refused", "b")], 3)),
    _on(1, frames.Ask(1, b"token", b"id", ["far"], True, 50)),
    _on(1, [9, 1, [{"site": "a", "state": "answered"}]]),
    [bytes([PACKET]), _plain([2, [[0, codec.encode(frames.Notices(0, []))]], 0, 5])],
    [bytes([AS_IT_IS]), codec.encode_packet(1, [])],
]


def _messages(channel):
    return [
        _on(channel, _batch([7, 1], _SMALL, _FULL, ages_ms=[0, 2000]), STREAMED),
        _on(channel, frames.Part(4, 0, b"ab"), STREAMED),
        _on(channel, frames.Part(4, 2, b"cd"), ALONE),
        _on(channel, _batch([1], _SMALL, has_parts=True), IN_PIECES),
        _on(channel, frames.Settled(6, 1, frames.Floors("1", [(1, 6)]), _PARKED)),
        _on(channel, frames.Skip(9)),
        _on(channel, frames.Diverted(3)),
        _on(channel, frames.Diverted(1)),
        _on(channel, frames.Unstream()),
        _on(channel, frames.Unstream(True)),
        _on(channel, _batch([5], _REPLY)),
        _on(channel, frames.Part(4, 0, b"ab")),
    ]


def _pushing(offer, stamp=_STAMP, more=()):
    opening = [_HELLO, _on(2, offer), _on(2, frames.Begin(stamp))]
    return [*opening, *more, *_messages(2), _ANEW, *opening, _on(2, frames.Part(4, 2, b"cd")), _on(2, frames.Detach())]


def _pulling(queue=None, exchange=None, keys=(), more=(), **options):
    def session(position):
        buffer = QueueSettings(ttl_ms=90_000, max_length=9, max_bytes=90_000)
        request = frames.Request(
            "l", queue, exchange, list(keys), buffer, sending=_SENDING, position=position, **options
        )
        return [_HELLO, _on(2, request), *more, _on(2, frames.Allow(9))]

    answers = [_on(2, frames.Answer(5, 1)), _on(2, frames.Answer(6, 1)), _on(2, frames.Allow(0))]
    first, restored = session(frames.Position()), session(frames.Position(1))
    return [*first, _ANEW, *first, *answers, _ANEW, *restored, *answers, _ANEW, *session(_POSITION), *answers]


def _accepting():
    def session(position):
        return [_WELCOME, _on(2, frames.Accepted(position)), _on(2, frames.Answer(5, 1)), _on(2, frames.Answer(6, 1))]

    return [*session(frames.Position()), _ANEW, *session(frames.Position(1)), _ANEW, *session(_POSITION)]


_AS_FEDERATION = Stamp("far/l", EndLocation("far", "/", "amq.topic"), "store", {}, True, True)
_DIALLER = [
    _pushing(frames.Offer("l", None, "amq.topic", False, "store")),
    _pushing(frames.Offer("l", "dead", None, True, "store", priority=9)),
    _pushing(frames.Offer("l", None, None, False, "store", stream="s")),
    _pushing(frames.Offer("l", None, "once", False, "store")),
    _pushing(
        frames.Offer("l", None, "amq.topic", False, "store", Federating((b"s.#",), 3)),
        _AS_FEDERATION,
        [_on(2, frames.Aside(note)) for note in _QUESTIONS],
    ),
    _pushing(frames.Offer("l", "dead", None, False, "store", Federating())),
    _pulling("copy"),
    _pulling(exchange="amq.topic", keys=[b"s.#"], absorbs=("m",)),
    _pulling(stream="s", start_at=StartAt.SEQUENCE, start=1),
    _pulling("copy", federating=Federating(), more=[_on(2, frames.Aside(Credit(5)))]),
    _pulling(
        exchange="amq.topic",
        federating=Federating((b"s.#",)),
        more=[_on(2, frames.Aside(note)) for note in (_INTEREST, InterestComplete(), RetainedAnswer(1, True, [0]))],
    ),
    [
        _HELLO,
        *_SHARED,
        _on(0, frames.Standing(5, 900, 1, ["l"])),
        _on(0, frames.Alive()),
        _on(0, frames.Goodbye("bye", frames.STOPS)),
    ],
]
_GRANTED = [
    _WELCOME,
    _on(2, frames.Granted([7, 1, 30])),
    _on(2, frames.Status(SourceReport(5, 900, 1, "trouble", False, "notice"))),
    _on(2, frames.Lost([38])),
]
_LISTENER = {
    "pushes": [
        _accepting(),
        [_WELCOME, _on(2, frames.Accepted(_POSITION)), _on(0, frames.Probe()), *_SHARED, _on(2, frames.Detach("no"))],
        [_greet(frames.Goodbye("copied", frames.COPIED))],
    ],
    "pulls": [[*_GRANTED, *_messages(2), _ANEW, *_GRANTED, _on(2, frames.Part(4, 2, b"cd"))]],
    # Here the serials are the other site's own, so it can name them in its answers.
    "relays": [
        [
            *_GRANTED,
            _on(3, frames.Accepted(_POSITION)),
            _on(2, _batch([1, 1, 1, 4], _SMALL, _FULL, _SMALL, _SMALL)),
            _on(3, frames.Answer(5, [2, 1], _NACKS)),
            *_messages(2),
            _on(3, frames.Answer(6, 1)),
        ]
    ],
    "federates": [
        [
            _WELCOME,
            _on(2, frames.Granted([])),
            _on(3, frames.Accepted(frames.Position())),
            *[_on(3, frames.Aside(note)) for note in (_INTEREST, InterestComplete(), RetainedAnswer(1, True, [0]))],
            *[_on(2, frames.Aside(note)) for note in _QUESTIONS],
            *_messages(2),
            _on(3, frames.Answer(5, 1)),
        ]
    ],
}

TARGETS = {
    "site-dialled": Target(partial(talk, ""), _DIALLER),
    **{f"site-{name}": Target(partial(talk, _LINKS[name]), seeds) for name, seeds in _LISTENER.items()},
}
_UNHURRIED = [list(map(encode, seed)) for target in TARGETS.values() for seed in target.seeds]
