"""Frames, packets and serials, to bytes and back."""

import random
import tracemalloc
from contextlib import suppress
from itertools import pairwise

import pytest
import zstandard

from adapters.site import codec, frames
from adapters.site.codec import FrameError
from broker.model.message import Hop, Message

MOST = 1 << 20


def some_batch(choose):
    body = choose.choice([choose.randbytes, bytes])(choose.choice([0, 10, 300, 70_000]))
    message = Message("x", choose.randbytes(9), body, path=(Hop("a", "/", "x", "a/l"),), added={"n": [1, {}]})
    count = choose.randint(1, 3)
    return frames.Batch(5, [choose.getrandbits(60)] * count, [message] * count)


def pieces_of(frame, choose, stream):
    data = codec.encode(frame)
    form = choose.choice([codec.RAW, codec.STREAMED, codec.ALONE])
    if form != codec.RAW:
        form, data = (form, stream.compress(data)) if form == codec.STREAMED else codec.compress_alone(data)
    cuts = [0, *sorted(choose.randint(0, len(data)) for _ in range(choose.randrange(4))), len(data)]
    pieces = [(form | codec.MORE, memoryview(data[start:end])) for start, end in pairwise(cuts)]
    return [*pieces[:-1], (form, pieces[-1][1])]


@pytest.mark.parametrize("seed", range(3))
def test_frames_survive_any_form_and_any_cut(seed):
    choose, stream, assembler = random.Random(seed), codec.StreamCompressor(), codec.Assembler()
    for _ in range(100):
        pieces = pieces_of(frame := some_batch(choose), choose, stream)
        packet = codec.decode_packet(codec.encode_packet(1, pieces, 3, 40))
        assert (packet.ask, packet.received, packet.arrival_ms) == (1, 3, 40)
        assert [assembler.feed(*piece, MOST) for piece in packet.pieces] == [*[None] * (len(pieces) - 1), frame]


@pytest.mark.parametrize("seed", range(3))
def test_a_changed_piece_raises_only_a_frame_error(seed):
    choose, refused = random.Random(seed), 0
    for _ in range(200):
        pieces = [
            (flags, bytearray(data)) for flags, data in pieces_of(some_batch(choose), choose, codec.StreamCompressor())
        ]
        data, assembler = next(data for _, data in pieces if data), codec.Assembler()
        data[choose.randrange(min(len(data), 40))] = choose.randrange(256)
        refused += 1
        with suppress(FrameError):
            for flags, data in pieces:
                assembler.feed(flags, memoryview(data), MOST)
            refused -= 1
    assert refused > 50


def test_any_changed_bit_or_cut_of_a_packet_is_noticed():
    packet = codec.encode_packet(1, [(32, b"a piece")], 2, 5)
    flipped = [(int.from_bytes(packet) ^ 1 << bit).to_bytes(len(packet)) for bit in range(8 * len(packet))]
    for damaged in [*flipped, *[packet[:end] for end in range(len(packet))]]:
        with pytest.raises(FrameError, match="a packet is damaged"):
            codec.decode_packet(damaged)


def test_a_packet_that_confirms_nothing_leaves_those_fields_off():
    assert len(codec.encode_packet(0, [])) == 3 + 4


@pytest.mark.parametrize("links", [1, 500])
def test_a_greeting_is_compressed_if_that_helps(links):
    hello = frames.Hello(4, frames.Card("a", "s", "r", 0, 1), None, "", "/", "hub", ["link"] * links, 1, 1)
    message = codec.encode_greeting(hello)
    assert (message[0], codec.decode_greeting(message)) == (codec.RAW if links == 1 else codec.ALONE, hello)


def test_what_does_not_shrink_goes_as_it_is():
    noise = random.Random(1).randbytes(1000)
    assert codec.compress_alone(noise) == (codec.RAW, noise)


def test_a_stream_remembers_the_frames_before():
    stream, frame = codec.StreamCompressor(), random.Random(1).randbytes(500)
    first, second = len(stream.compress(frame)), len(stream.compress(frame))
    assert first > 500 and second < 30


@pytest.mark.parametrize("form", [codec.RAW, codec.STREAMED, codec.ALONE])
def test_a_frame_may_be_as_large_as_the_limit_and_no_larger(form):
    data = codec.encode(frame := frames.Part(5000, 0, bytes(5000)))
    packed = [data, codec.StreamCompressor().compress(data), zstandard.compress(data)][form]
    assert codec.Assembler().feed(form, memoryview(packed), len(data)) == frame
    with pytest.raises(FrameError, match=f"larger than {len(data) - 1} bytes"):
        codec.Assembler().feed(form, memoryview(packed), len(data) - 1)


def test_a_stream_that_expands_is_refused_before_it_has():
    stream = codec.StreamCompressor()
    packed = b"".join([stream.compress(bytes(8 << 20)) for _ in range(32)])
    tracemalloc.start()
    try:
        with pytest.raises(FrameError, match="larger than"):
            codec.Assembler().feed(codec.STREAMED, memoryview(packed), MOST)
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()


def test_a_frame_that_holds_more_than_it_states_is_broken():
    packed = bytearray(zstandard.compress(bytes(200)))
    packed[packed.index(200)] = 100
    with pytest.raises(FrameError, match="a frame is broken"):
        codec.Assembler().feed(codec.ALONE, memoryview(packed), MOST)


def test_serials_survive_as_differences():
    choose, top = random.Random(1), (1 << 63) - 1
    for _ in range(100):
        serials = [choose.choice([0, top, choose.getrandbits(63)]) for _ in range(choose.randrange(6))]
        before = choose.choice([0, top])
        assert codec.serials_from(codec.differences(serials, before), before) == serials
    assert codec.differences([1001, 1002, 1004], 1000) == [1, 1, 2]


@pytest.mark.parametrize("steps", [[-1], [5, -6, 6], [(1 << 63) - 1, 1, -1]])
def test_a_serial_out_of_range_is_refused_wherever_it_stands(steps):
    with pytest.raises(FrameError, match="a serial is out of range"):
        codec.serials_from(steps)
