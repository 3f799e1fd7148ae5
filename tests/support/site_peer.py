"""A site that a test drives frame by frame, as the one that dials or the one that is dialled."""

import contextlib
import itertools
import queue
import secrets
import threading
from collections import defaultdict, deque

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from adapters.link.contract import EndLocation, Stamp
from adapters.site import codec, frames
from adapters.site.connection import FIRST_LINK_CHANNEL
from broker.model.settings import QueueSettings

PATIENCE = 30
_PIECE_BYTES = codec.PACKET_BYTES // 2
_PART_BYTES = 256 << 10


class Ended(Exception):
    """The site has detached a link or said goodbye. The text is its reason."""


class SitePeer:
    """It confirms each packet at once. `channel` is that of the last frame that it has heard."""

    def __init__(self, socket, name=None):
        self.socket, self.name, self.channel = socket, name or f"v{secrets.token_hex(4)}", 0
        self.card = frames.Card(self.name, "store", "run", 0, 1 << 20)
        self._numbers = itertools.count(FIRST_LINK_CHANNEL)
        self._assemblers, self._heard = defaultdict(codec.Assembler), deque()
        self._last_serials = defaultdict(int)

    @classmethod
    def dial(cls, site, name=None):
        url = f"ws://127.0.0.1:{site.port('http')}{frames.PATH}"
        return cls(connect(url, proxy=None, ping_interval=None, max_queue=None).__enter__(), name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def hello(self, user=None, password="", vhost="/", remote="hub", links=("link",), version=frames.VERSION):
        """Returns the welcome."""
        hello = frames.Hello(version, self.card, user, password, vhost, remote, list(links), 600_000, 600_000)
        self.socket.send(codec.encode_greeting(hello))
        return self.greeting()

    def welcome(self, version=frames.VERSION):
        """Returns the hello."""
        hello = self.greeting()
        self.socket.send(codec.encode_greeting(frames.Welcome(version, self.card)))
        return hello

    def greeting(self):
        frame = codec.decode_greeting(self.socket.recv(PATIENCE))
        if isinstance(frame, frames.Goodbye):
            raise Ended(frame.reason)
        return frame

    def packet(self, *pieces):
        """Each piece is a channel, flags and bytes."""
        pieces = [(channel << codec.CHANNEL_SHIFT | flags, data) for channel, flags, data in pieces]
        self.socket.send(codec.encode_packet(0, pieces))

    def tell(self, channel, frame, flags=codec.RAW):
        """`frame` may also be a plain list, or bytes that go as they are."""
        data = frame if isinstance(frame, bytes) else codec.encode(frame)
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            self.packet((channel, flags | (codec.MORE if end < len(data) else 0), data[start:end]))
            flags &= ~codec.OPENS

    def open(self, frame):
        """Sends it on a new channel, and returns that."""
        self.tell(channel := next(self._numbers), frame, codec.OPENS)
        return channel

    def hear(self):
        while not self._heard:
            packet = codec.decode_packet(self.socket.recv(PATIENCE))
            with contextlib.suppress(ConnectionClosed):  # its last packets are still to be read
                self.socket.send(codec.encode_packet(0, [], 1))
            for header, piece in packet.pieces:
                channel = header >> codec.CHANNEL_SHIFT
                if (frame := self._assemblers[channel].feed(header, piece, 1 << 30)) is not None:
                    self._heard.append((channel, frame))
        self.channel, frame = self._heard.popleft()
        return frame

    def expect(self, kind):
        """Passes over other frames, and over the end of a link's earlier session."""
        while not isinstance(frame := self.hear(), kind):
            if isinstance(frame, frames.Detach | frames.Goodbye) and "newer session" not in frame.reason:
                raise Ended(frame.reason)
        return frame

    def offer(self, queue, exchange=None, link="link", store="store", federating=None, stamp=None):
        """Opens a link that pushes, and returns its channel. `position` is then what the site has of it."""
        channel = self.open(frames.Offer(link, queue, exchange, False, store, federating))
        self.position = self.expect(frames.Accepted).position
        if stamp is None:
            is_federated, is_copy = federating is not None, exchange is not None
            place = EndLocation(self.name, "/", exchange)
            stamp = Stamp(f"{self.name}/{link}", place, store, {}, is_copy, is_federated)
        self.tell(channel, frames.Begin(stamp))
        return channel

    def request(self, queue, exchange=None, keys=(), link="link", federating=None, **more):
        """Opens a link that pulls, and returns its channel."""
        channel = self.open(frames.Request(link, queue, exchange, list(keys), QueueSettings(), federating, **more))
        self.expect(frames.Granted)
        self.tell(channel, frames.Allow(1000))
        return channel

    def parts(self, channel, body, start=0, end=None):
        """Sends this stretch of a large body."""
        end = len(body) if end is None else end
        for at in range(start, end, _PART_BYTES):
            self.tell(channel, frames.Part(len(body), at, body[at : min(at + _PART_BYTES, end)]))

    def batch(self, channel, by_serial, **more):
        """Sends these messages, and asks for their answer at once."""
        serials = list(by_serial)
        steps, self._last_serials[channel] = codec.differences(serials, self._last_serials[channel]), serials[-1]
        self.tell(channel, frames.Batch(0, steps, list(by_serial.values()), True, **more))


@contextlib.contextmanager
def listening(name="far"):
    """Gives a port, and a function that returns the peer for the next site that has dialled it."""
    arrivals, is_over = queue.Queue(), threading.Event()

    def hold(socket):
        arrivals.put(SitePeer(socket, name))
        is_over.wait()

    with serve(hold, "127.0.0.1", 0, ping_interval=None, max_queue=None, close_timeout=1) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.socket.getsockname()[1], lambda: arrivals.get(timeout=PATIENCE)
        finally:
            is_over.set()
