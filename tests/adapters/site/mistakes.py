"""What neither site may send, each with words of the reason that it is given.

A mistake is called with the peer and the channel of a link on which serial 1 has been sent.
"""

import zstandard
from msgspec import Raw
from msgspec.structs import replace

from adapters.link.contract import Nack, NackReason
from adapters.site import codec, frames
from adapters.site.codec import checksum
from broker.model.message import Message

SMALL = Message("", b"k", b"small")
_TOO_LARGE = 69 << 20  # for a frame, at the sites of these tests


def telling(*some, on=None, flags=codec.RAW):
    def tell(peer, channel):
        for frame in some:
            peer.tell(channel if on is None else on, frame, flags)

    return tell


def _sending(message):
    return lambda peer, channel: peer.socket.send(message)


def _with_checksum(packet):
    data = codec.encode(packet)
    return _sending(data + checksum(data))


def _expanding_stream(peer, channel):
    peer.tell(0, codec.StreamCompressor().compress(bytes(_TOO_LARGE)), codec.STREAMED)


def _expanding_frame(peer, channel):
    peer.tell(0, zstandard.compress(bytes(_TOO_LARGE)), codec.ALONE)


def _batch(serials, messages, **more):
    return telling(frames.Batch(0, serials, messages, **more))


_WITHOUT_SIZE = zstandard.ZstdCompressor(write_content_size=False).compress(b"a")
_WIDE = zstandard.ZstdCompressor(level=3).compressobj()
_WIDE_STREAM = _WIDE.compress(b"a") + _WIDE.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)

OF_ANY_SITE = {
    "a damaged packet": (_sending(b"\x92\1\x90" + codec.encode_packet(0, [])[-4:]), "a packet is damaged"),
    "a short packet": (_sending(b"\1"), "a packet is damaged"),
    "no packet": (_with_checksum({"a": 1}), "a frame is broken"),
    "too many pieces": (_with_checksum([0, [[codec.MORE, b""]] * (frames.MOST_PIECES + 1)]), "a frame is broken"),
    "too much confirmed": (_with_checksum([0, [], 1000, 0]), "more packets are confirmed than were sent"),
    "an open channel opened": (telling(frames.Detach(), flags=codec.OPENS), "a link needs a new channel"),
    "an unknown frame": (telling([99]), "a frame is broken"),
    "a second greeting": (telling(frames.Welcome(4, frames.Card("a", "s", "r", 0, 1)), on=0), "a frame is broken"),
    "an unknown form": (telling(frames.Detach(), flags=codec.FORM), "compressed in an unknown way"),
    "no zstd frame": (telling(b"not zstd at all", flags=codec.ALONE), "a frame is broken"),
    "no zstd stream": (telling(b"not zstd at all", flags=codec.STREAMED), "a frame is broken"),
    "no size": (telling(_WITHOUT_SIZE, flags=codec.ALONE), "does not state its size"),
    "a stream that remembers too much": (telling(_WIDE_STREAM, flags=codec.STREAMED), "a frame is broken"),
    "a large frame": (lambda peer, channel: peer.tell(0, bytes(_TOO_LARGE)), "a frame is larger than"),
    "an expanding frame": (_expanding_frame, "a frame is larger than"),
    "an expanding stream": (_expanding_stream, "a frame is larger than"),
    "too many notices": (telling(frames.Notices(0, [frames.Notice("a", "b")] * 65), on=0), "a frame is broken"),
    "a long way": (telling(frames.Ask(1, b"", b"id", ["a"] * 17, True, 5), on=1), "a frame is broken"),
}

OF_A_SENDER = {
    "a negative serial": (_batch([-2], [SMALL]), "a serial is out of range"),
    "a serial past 63 bits": (_batch([(1 << 63) - 1], [SMALL]), "a serial is out of range"),
    "too few serials": (_batch([1], [SMALL] * 2), "do not match its serials"),
    "too few ages": (_batch([1, 1], [SMALL] * 2, ages_ms=[5]), "do not match its serials"),
    "a long batch": (_batch([1] * 1025, [SMALL] * 1025), "a frame is broken"),
    "a long key": (_batch([1], [replace(SMALL, key=b"k" * 70_000)]), "a frame is broken"),
    "deep headers": (_batch([1], [replace(SMALL, added={"a": Raw(b"\x91" * 300 + b"\1")})]), "more than 200 deep"),
    "parts for two": (_batch([1, 1], [SMALL] * 2, has_parts=True), "do not match its serials"),
    "no parts": (_batch([1], [SMALL], has_parts=True), "lacks some of its parts"),
    "too few parts": (
        telling(frames.Part(4, 0, b"ab"), frames.Batch(0, [1], [SMALL], has_parts=True)),
        "lacks some of its parts",
    ),
    "no first part": (telling(frames.Part(9, 2, b"cd")), "out of place"),
    "a gap in the parts": (telling(frames.Part(4, 0, b"a"), frames.Part(4, 2, b"cd")), "out of place"),
    "a part of another body": (telling(frames.Part(4, 0, b"ab"), frames.Part(5, 2, b"cd")), "out of place"),
    "a part past the end": (telling(frames.Part(4, 0, b"abcde")), "out of place"),
    "a skip that leaves no room": (telling(frames.Skip(frames.LARGEST_COUNT)), "count of messages is larger than"),
    "a skip past the limit": (telling(frames.Skip((1 << 64) - 1)), "a frame is broken"),
    "a body past any limit": (telling(frames.Part((1 << 30) + 1, 0, b"a")), "a message is larger than"),
}

# Each makes an answer from the only serial that has been sent.
_NOT_SENT = "about messages that were not sent"
OF_A_RECEIVER = {
    "too many answered": (lambda serial: frames.Answer(0, 2), _NOT_SENT),
    "another answered": (lambda serial: frames.Answer(0, [serial + 1]), _NOT_SENT),
    "one answered twice": (lambda serial: frames.Answer(0, [serial, 0]), _NOT_SENT),
    "another refused": (lambda serial: frames.Answer(0, [serial], [Nack(5, NackReason.REFUSED)]), _NOT_SENT),
    "a count with nacks": (lambda serial: frames.Answer(0, 1, [Nack(serial, NackReason.DUPLICATE)]), _NOT_SENT),
    "a negative serial answered": (lambda serial: frames.Answer(0, [-1]), "a serial is out of range"),
}

_HALF = [1] * (frames.MOST_LISTED // 2 + 1)
POSITIONS = {
    "receipts past the count": (frames.Position(1, 0, [(0, [5, 1])]), "do not match its count"),
    "receipts that overlap": (frames.Position(9, 0, [(0, [5, 1]), (1, [9])]), "do not match its count"),
    "more settled than counted": (frames.Position(1, 2), "do not match its count"),
    "a negative receipt": (frames.Position(1, 0, [(0, [-1])]), "a serial is out of range"),
    "too many receipts": (frames.Position(1 << 20, 0, [(0, _HALF), (1 << 19, _HALF)]), "more than 263168 receipts"),
    "too many parked": (frames.Position(parked=frames.Parked([1] * (frames.MOST_PARKED + 1))), "a frame is broken"),
    "too many uncovered": (frames.Position(uncovered=[1] * (frames.MOST_UNCOVERED + 1)), "a frame is broken"),
    "a negative one uncovered": (frames.Position(uncovered=[-1]), "a serial is out of range"),
    "a count that leaves no room": (frames.Position(frames.LARGEST_COUNT), "count of messages is larger than"),
    "a count past the limit": (frames.Position(frames.LARGEST_COUNT + 1), "a frame is broken"),
}
