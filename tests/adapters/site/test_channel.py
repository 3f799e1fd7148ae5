"""Whose turn it is on a connection."""

import random
from collections import Counter, defaultdict

import pytest

from adapters.site import codec, frames
from adapters.site.channel import MOST_STREAMS, Channel, Outbox
from adapters.site.room import SiteRoom

PIECE = 1000


class Backlog:
    """Supplies so many frames of noise, each of `size` or else of the size that is asked for."""

    def __init__(self, count=10_000, size=None):
        self.count, self._size, self._random = count, size, random.Random(1)

    def has_frame(self):
        return self.count > 0

    def next_frame(self, size):
        if not self.count:
            return None
        self.count -= 1
        return codec.encode(frames.Part(0, 0, self._random.randbytes(self._size or size)))


class Room(SiteRoom):
    most_streams = 1000


class Wire:
    """An outbox, and the frames that have come out of it, each with its channel."""

    def __init__(self):
        self.outbox, self.frames = Outbox(lambda: None, lambda _: None, Room(None)), []
        self._assemblers = defaultdict(codec.Assembler)

    def channel(self, number, priority=5, supplier=None):
        channel = Channel(self.outbox, number, priority)
        if supplier is not None:
            channel.supplier = supplier
            channel.wake()
        return channel

    def packet(self, room=PIECE, spare=0):
        pieces = self.outbox.take(1, room, spare, PIECE)
        for header, piece in pieces:
            number = header >> codec.CHANNEL_SHIFT
            if (frame := self._assemblers[number].feed(header, memoryview(piece), 1 << 20)) is not None:
                self.frames.append((number, frame))
        return pieces

    def carry(self, packets):
        """Returns the bytes by channel."""
        sizes = Counter()
        for _ in range(packets):
            for header, piece in self.packet():
                sizes[header >> codec.CHANNEL_SHIFT] += len(piece)
        return sizes


def large(size=50_000):
    return frames.Part(0, 0, random.Random(2).randbytes(size))


async def test_a_higher_priority_has_the_line_until_it_has_nothing_more():
    wire = Wire()
    for number, priority in ((2, 4), (3, 9), (4, 5)):
        wire.channel(number, priority, Backlog(5))
    wire.carry(20)
    assert [number for number, _ in wire.frames] == [3] * 5 + [4] * 5 + [2] * 5
    assert not wire.outbox


@pytest.mark.parametrize("priority", [5, 6])
async def test_a_new_frame_does_not_wait_for_the_end_of_a_large_one(priority):
    wire = Wire()
    wire.channel(2).send(large())
    wire.carry(3)
    wire.channel(3, priority, Backlog(1))
    wire.carry(2)
    assert [number for number, _ in wire.frames] == [3]
    wire.carry(60)
    assert wire.frames[1:] == [(2, large())]


async def test_equal_priorities_share_the_bytes_whatever_the_size_of_their_frames():
    wire = Wire()
    for number, size in ((2, 100), (3, 1900), (4, 40_000)):
        wire.channel(number, 5, Backlog(size=size))
    sizes = wire.carry(600)
    assert len(sizes) == 3 and min(sizes.values()) > 100 * PIECE
    assert max(sizes.values()) - min(sizes.values()) <= 3 * PIECE


async def test_a_channel_saves_up_nothing_while_it_is_idle():
    wire = Wire()
    wire.channel(2, 5, Backlog())
    wire.carry(200)
    wire.channel(3, 5, Backlog())
    sizes = wire.carry(20)
    assert abs(sizes[2] - sizes[3]) <= 3 * PIECE


async def test_a_short_frame_goes_before_any_priority_and_when_the_window_is_full():
    wire = Wire()
    wire.channel(2, 9, Backlog())
    slow = wire.channel(3, 0)
    slow.send(frames.Answer(0, 1))
    wire.packet()
    assert wire.frames[0] == (3, frames.Answer(0, 1))
    slow.send(frames.Answer(0, 2))
    assert wire.packet(room=-100, spare=100) == []
    assert len(wire.packet(room=0, spare=100)) == 1
    assert wire.frames[-1] == (3, frames.Answer(0, 2))


async def test_a_short_frame_keeps_its_place_in_its_own_channel():
    wire = Wire()
    channel, sent = wire.channel(2), [frames.Allow(1), large(), frames.Allow(2)]
    for frame in sent:
        channel.send(frame)
    wire.carry(60)
    assert wire.frames == [(2, frame) for frame in sent]
    assert (wire.outbox.unsent, wire.outbox.unsent_bytes) == (0, 0)


async def test_a_closed_channel_sends_what_was_queued_and_then_why():
    wire = Wire()
    channel = wire.channel(2, 5, Backlog())
    channel.send(large())
    channel.close("why")
    channel.send(frames.Allow(1))
    wire.carry(60)
    assert wire.frames == [(2, large()), (2, frames.Detach("why"))]


async def test_a_closed_channel_and_a_new_one_of_its_number_can_both_wait():
    wire = Wire()
    old = wire.channel(2)
    old.send(large(600))
    old.close(None)
    wire.channel(2).send(large(700))
    wire.carry(2)
    assert wire.frames == [(2, large(600)), (2, large(700))]


async def test_only_the_first_piece_opens_a_channel():
    wire = Wire()
    Channel(wire.outbox, 2, 5, opens=True).send(large(3500))
    assert [header & codec.OPENS for _ in range(5) for header, _ in wire.packet()] == [codec.OPENS, 0, 0]


async def test_only_so_many_channels_have_a_stream_and_a_closed_one_gives_its_up():
    wire = Wire()

    def forms():
        return [header & codec.FORM for _ in range(2 * MOST_STREAMS) for header, _ in wire.packet()]

    channels = [wire.channel(number, 5, Backlog(1)) for number in range(2, MOST_STREAMS + 4)]
    assert forms() == [codec.STREAMED] * MOST_STREAMS + [codec.RAW] * 2
    channels[0].close(None)
    wire.channel(999, 5, Backlog(1))
    assert forms() == [codec.STREAMED]


async def test_a_packet_has_no_more_pieces_than_its_reader_takes():
    wire = Wire()
    channel = wire.channel(2)
    for _ in range(frames.MOST_PIECES + 1):
        channel.send(frames.Alive())
    assert [len(wire.outbox.take(1, 1 << 20, 0, 1 << 18)) for _ in range(2)] == [frames.MOST_PIECES, 1]
