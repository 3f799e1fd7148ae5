"""Seeded properties of the codec, with rstream's as the other side."""

import contextlib
import gzip
import random
import struct

import pytest
from msgspec import msgpack
from rstream import AMQPMessage, Header, OffsetType, Properties, schema
from rstream.encoding import decode_frame, encode_frame, encode_publish

from adapters.rabbit_stream import codec
from adapters.rabbit_stream.codes import Key, StreamError
from adapters.rabbit_stream.convert import to_bytes, to_message
from tests.adapters.rabbit_stream.clients import frame, properties

LIMIT = 1 << 16

pytestmark = pytest.mark.parametrize("seed", range(3))


def any_text(rng):
    """ASCII, since rstream gives a string's length in characters."""
    return "".join(rng.choices("a.\0/ ", k=rng.randint(0, 8)))


def any_frame(rng):
    """Its bytes, key and fields."""
    number, small, offset = rng.getrandbits(32), rng.getrandbits(8), rng.getrandbits(64)
    name, other, table = any_text(rng), any_text(rng), {any_text(rng): any_text(rng) for _ in range(rng.randrange(3))}
    entries = [(rng.getrandbits(64), rng.randbytes(rng.randrange(40))) for _ in range(rng.randrange(4))]
    start, listed = schema.OffsetSpec.from_params(OffsetType.OFFSET, offset), properties(table)
    sent, fields = rng.choice(
        [
            (schema.Publish(small, [schema.Message(n, None, body) for n, body in entries]), [small, entries]),
            (schema.Subscribe(number, small, name, start, 9, listed), [number, small, name, (4, offset), 9, table]),
            (schema.Create(number, name, listed), [number, name, table]),
            (schema.StoreOffset(name, other, offset), [name, other, offset]),
            (schema.Metadata(number, [name, other]), [number, [name, other]]),
            (schema.SaslAuthenticate(number, name, other.encode()), [number, name, other.encode()]),
            (schema.Heartbeat(), []),
        ]
    )
    return (encode_publish if isinstance(sent, schema.Publish) else encode_frame)(sent), sent.key.value, fields


def frames_in(pieces):
    data = b""
    for piece in pieces:
        data += piece
        while 0 < (size := codec.frame_size(data, 0, LIMIT)) <= len(data):
            yield codec.decode(data, 0, size)
            data = data[size:]


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.choice([b"", b"\0", b"\xff", b"\x80", rng.randbytes(2)])
    return bytes(data)


def test_frames_decode_alike_however_they_are_cut(seed):
    rng = random.Random(seed)
    sent = [any_frame(rng) for _ in range(150)]
    data = b"".join(each[0] for each in sent)
    cuts = [0, *sorted(rng.sample(range(len(data)), 400)), None]
    decoded = frames_in(data[cuts[at] : cuts[at + 1]] for at in range(len(cuts) - 1))
    assert [(each.key, each.fields) for each in decoded] == [each[1:] for each in sent]


def test_damage_raises_nothing_but_the_protocols_error(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(500):
        noise = frame(rng.choice(list(Key)), rng.randbytes(rng.randrange(30)))
        try:
            list(frames_in([rng.choice([damaged(rng, any_frame(rng)[0]), noise])]))
        except StreamError:
            refused += 1
    assert refused > 200


def test_chunks_come_back(seed):
    rng = random.Random(seed)
    for _ in range(50):
        messages, offset = [rng.randbytes(rng.randrange(50)) for _ in range(rng.randint(1, 9))], rng.getrandbits(63)
        data = codec.chunk(3, offset, 1234, messages)
        chunk = decode_frame(data[4:])
        assert (chunk.chunk_first_offset, chunk.timestamp, chunk.get_messages()) == (offset, 1234, messages)
        assert len(data) == codec.CHUNK_OVERHEAD + sum(len(each) + codec.ENTRY_OVERHEAD for each in messages)


def test_a_batch_unpacks_whole_or_not_at_all(seed):
    rng = random.Random(seed)
    for _ in range(100):
        messages = [rng.randbytes(rng.randrange(20)) for _ in range(rng.randint(1, 5))]
        plain = b"".join(struct.pack(">I", len(each)) + each for each in messages)
        packed = gzip.compress(plain)
        assert codec.unpack_batch(codec.SubBatch(1, len(messages), len(plain), packed), LIMIT, 5) == messages
        with contextlib.suppress(StreamError):
            batch = codec.SubBatch(1, len(messages), len(plain), damaged(rng, packed))
            assert codec.unpack_batch(batch, LIMIT, 5) == messages


def test_any_message_comes_back_unchanged(seed):
    rng = random.Random(seed)
    for _ in range(300):
        about = rng.choice([None, Properties(message_id=any_text(rng), subject=any_text(rng))])
        front = {"header": rng.choice([None, Header(ttl=5)]), "delivery_annotations": rng.choice([None, {"x-a": 1}])}
        data = bytes(AMQPMessage(body=rng.randbytes(9), properties=about, application_properties={"é": 1}, **front))
        broken = damaged(rng, data)
        for each in (data, data + b"!", rng.randbytes(rng.randrange(9)), *([] if about else [broken])):
            assert to_bytes(to_message(b"s", each, "guest")) == each
        # Properties that cannot be read might name a sender.
        assert to_bytes(to_message(b"s", broken, "guest")).endswith(broken)


def test_another_site_cannot_splice_in_what_was_not_checked(seed):
    data = bytes(AMQPMessage(body=random.Random(seed).randbytes(9)))
    message = to_message(b"s", data, "guest")
    part = bytes(AMQPMessage(body=b"m", properties=Properties(user_id=b"admin"))).partition(b"\0Su")[0]
    message.properties = msgpack.encode([*msgpack.decode(message.properties)[:-1], part])
    assert to_bytes(message) == data
