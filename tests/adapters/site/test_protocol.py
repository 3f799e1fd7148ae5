"""The site protocol, spoken by hand: bad input, and what a site keeps for its peer."""

import itertools
import random
import secrets
import threading

import pytest
import zstandard
from msgspec import msgpack
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from adapters.link.contract import Delivery
from adapters.site import codec, frames
from broker.model.message import Hop, Message
from tests.gateway.links.pairs import link_of, remote, saying
from tests.support import amqp
from tests.support.amqp import bodies_of


class Visitor:
    def __init__(self, site, name=None):
        self.name = name or f"v{secrets.token_hex(4)}"
        self._connecting = connect(f"ws://127.0.0.1:{site.port('http')}/link", proxy=None)
        self._assembler = codec.Assembler()
        self._channels = itertools.count(1)

    def __enter__(self):
        self.socket = self._connecting.__enter__()
        return self

    def __exit__(self, *_):
        self.socket.close()

    def hello(self, version=frames.VERSION):
        card = frames.Card(self.name, "store", "run", 0, 1 << 20)
        return self.ask(frames.Hello(version, card, None, "", "/", "hub", ["link"], 60_000, 60_000))

    def offer(self, unsettled):
        self.channel = next(self._channels)
        return sorted(self.ask(frames.Offer(self.channel, "link", self.name, None, False, "store", unsettled)).taken)

    def batch(self, *serials):
        return frames.Batch(self.channel, [Delivery(n, Message("", b"k", b"%d" % n)) for n in serials], 0)

    def tell(self, frame):
        for chunk in codec.chunks(codec.encode(frame)):
            self.socket.send(chunk)

    def ask(self, frame):
        self.tell(frame)
        return self.hear()

    def hear(self):
        while (frame := self._assembler.feed(self.socket.recv(20))) is None or isinstance(frame, frames.Notices):
            pass
        return frame


def test_version_2_is_spoken_as_it_was_released(site):
    hello = [1, 2, ["old", "store", "run", 0, 1024], None, "", "/", "hub", ["link"], 60_000, 60_000]
    with Visitor(site) as visitor:

        def exchange(frame):
            visitor.socket.send(b"\0" + msgpack.encode(frame))
            return msgpack.decode(visitor.socket.recv(20)[1:])

        assert exchange([*hello, "a field from a later version"])[:2] == [2, 2]
        assert exchange([10, 1, "link", "version-2", None, False, "store", []]) == [11, 1, []]
        assert exchange([12, 1, [[7, ["", b"key", b"body"]]], 0])[:4] == [13, 1, [7], []]
    assert bodies_of(amqp.take(site, "version-2", 1)) == [b"body"]


def test_a_dialled_site_of_version_1_is_left_and_the_link_says_why(make_site):
    def welcome(socket):
        socket.recv()
        socket.send(b"\0" + msgpack.encode([2, 1, ["old", "store", "run", 0, 1024]]))

    with serve(welcome, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shovel = "shovels: {move: {from: {queue: out}, to: {remote: old, queue: in}}}"
        site = make_site("site: new\n" + remote("old", server.socket.getsockname()[1]) + shovel)
        link_of(site, state="retrying", error=saying("site old speaks version 1 of the site protocol"))


def test_a_newer_dialler_is_told_the_version_to_use(site):
    with Visitor(site) as visitor:
        assert visitor.hello(frames.VERSION + 5).version == frames.VERSION


def test_receipts_are_kept_only_for_what_the_sender_lists(site):
    with Visitor(site) as visitor:
        visitor.hello()
        visitor.offer([])
        assert visitor.ask(visitor.batch(1, 2, 3, 4)).taken == [1, 2, 3, 4]
        visitor.tell(frames.Forget(visitor.channel, [1], 0))
    for listed, kept in (([1, 2, 3, 9], [2, 3]), ([1, 2, 3, 4], [2, 3]), ([], []), ([2, 3], [])):
        with Visitor(site, visitor.name) as visitor:
            visitor.hello()
            assert visitor.offer(listed) == kept


def test_a_batch_on_a_replaced_channel_is_not_taken(site):
    with Visitor(site) as visitor:
        visitor.hello()
        visitor.offer([])
        stale = visitor.batch(1)
        visitor.tell(frames.Offer(9, "link", visitor.name, None, False, "store", []))
        assert [type(visitor.hear()) for _ in range(2)] == [frames.Detach, frames.Accepted]
        visitor.tell(stale)
        visitor.channel = 9
        assert visitor.ask(visitor.batch(2)).taken == [2]
    assert amqp.depth(site, visitor.name) == 1


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        (["text"], "not a chunk"),
        ([b"\xff\xff"], "not a chunk"),
        ([b"\0garbage"], "a frame is broken"),
        ([b"\0" + b"\x91" * 20_000], "a frame is broken"),
        ([b"\2not zstd at all"], "a frame is broken"),
        ([b"\2" + zstandard.compress(bytes(100 << 20))], "larger than 262144 bytes"),
        ([b"\1" + bytes(32 << 10)] * 9, "larger than 262144 bytes"),
        ([b"\0" + codec.encode(frames.Beat(0))], "must be a hello"),
        ([b"\0" + msgpack.encode([1, 2, ["a.b", "s", "r", 0, 1], None, "", "/", "h", [], 1, 1])], "matching regex"),
        ([b"\0" + msgpack.encode([1, 1, ["a", "s", "r", 0, 1], None, "", "/", "h", [], 1, 1])], "a speaks version 1"),
    ],
    ids=range(10),
)
def test_a_bad_greeting_is_told_why_and_ends_only_its_connection(site, chunks, cause):
    with Visitor(site) as visitor:
        for chunk in chunks:
            visitor.socket.send(chunk)
        assert cause in visitor.hear().reason
    with Visitor(site) as visitor:
        assert isinstance(visitor.hello(), frames.Welcome)


def test_a_broken_frame_after_the_greeting_loses_nothing_that_was_answered(site):
    with Visitor(site) as visitor:
        visitor.hello()
        visitor.offer([])
        visitor.ask(visitor.batch(1))
        visitor.socket.send(b"\0" + msgpack.encode([12, visitor.channel, [[2, ["", b"k" * 70_000, b""]]], 0]))
        assert "a frame is broken" in visitor.hear().reason
    assert amqp.depth(site, visitor.name) == 1


def test_a_web_page_cannot_link_in(site):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{site.port('http')}/link", origin="http://localhost", proxy=None).__enter__()


@pytest.mark.parametrize("seed", range(5))
def test_frames_survive_chunking_and_a_mutation_raises_only_a_frame_error(seed):
    choose = random.Random(seed)
    for _ in range(100):
        body = choose.choice([choose.randbytes, bytes])(choose.choice([0, 10, 300, 70_000]))
        message = Message("x", choose.randbytes(9), body, path=(Hop("a", "/", "x", "a/l"),), added={"n": [1, {}]})
        frame = frames.Batch(1, [Delivery(choose.getrandbits(60), message)] * choose.randint(1, 3), 5)
        chunks = list(codec.chunks(codec.encode(frame)))
        assembler = codec.Assembler()
        assert [assembler.feed(chunk) for chunk in chunks] == [*[None] * (len(chunks) - 1), frame]
        broken = bytearray(chunks[0])
        broken[choose.randrange(min(len(broken), 80))] = choose.randrange(256)
        try:
            for chunk in (bytes(broken), *chunks[1:]):
                assembler.feed(chunk)
        except codec.FrameError:
            continue
