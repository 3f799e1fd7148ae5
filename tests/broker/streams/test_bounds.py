"""What consumers and their filters may take of a site. The limits are lowered, and the code is the same."""

import tracemalloc
from contextlib import closing

import pytest

from broker.model.errors import Refused
from broker.model.stream_settings import StreamLimits
from broker.streams.consumers.model import NEVER, ConsumerSettings
from broker.streams.search import KeyFilter, MatchCache
from tests.broker.streams.rig import span


class Taker:
    def __init__(self):
        self.sequences = []

    def room(self):
        return 1000

    def take(self, delivery):
        self.sequences.append(delivery.entry.sequence)
        return True

    def pass_time(self, now):
        return NEVER

    def caught_up(self):
        self.had_when_caught_up = len(self.sequences)


def create(consumers, rig, name, **settings):
    return consumers.create(rig.stream, "/", name, "", ConsumerSettings(is_durable=True, **settings), 1, [])


async def test_the_number_of_consumers_is_limited_also_after_a_restart(rig):
    rig.stream_limits = StreamLimits(consumers=3)
    async with rig:
        rig.make()
        with closing(rig.broker.consumer_groups("test")) as consumers:
            for name in "abc":
                create(consumers, rig, name)
        await rig.restart()
        with closing(rig.broker.consumer_groups("test")) as consumers:
            with pytest.raises(Refused, match="limit of 3 consumers"):
                create(consumers, rig, "d")
            consumers.of(rig.stream)["a"].delete()
            create(consumers, rig, "d")
            assert sorted(consumers.of(rig.stream)) == ["b", "c", "d"]


async def test_long_filters_are_refused_once_they_fill_their_room(rig):
    rig.stream_limits = StreamLimits(consumer_settings_bytes=1 << 20)
    long = tuple(b"%d" % number + b".a" * 100 for number in range(20))
    async with rig:
        rig.make()
        with closing(rig.broker.consumer_groups("test")) as consumers:
            first, second = create(consumers, rig, "first", patterns=long), create(consumers, rig, "second")
            with pytest.raises(Refused, match="over 1 MiB"):
                create(consumers, rig, "third", patterns=long)
            with pytest.raises(Refused, match="over 1 MiB"):
                consumers.configure(second, first.settings)
            assert not second.settings.patterns
            first.delete()
            consumers.configure(second, first.settings)
            with pytest.raises(Refused, match="over 1 MiB"):
                create(consumers, rig, "third", patterns=long)


async def test_past_the_sites_limit_of_pending_messages_each_consumer_still_gets_a_few(rig):
    rig.stream_limits = StreamLimits(in_flight=50)
    async with rig:
        rig.make()
        await rig.fill(1, 60)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            (hoarder, modest), hoard, few = (create(consumers, rig, name) for name in "ab"), Taker(), Taker()
            hoarder.join(hoard)
            await rig.until(lambda: len(hoard.sequences) == 60)
            modest.join(few)
            await rig.until(lambda: hasattr(few, "had_when_caught_up"))
            assert few.had_when_caught_up == 16
            hoarder.leave(hoard)
            hoarder.delete()
            modest.acknowledge(1)
            await rig.until(lambda: few.sequences == span(1, 60))


def test_filters_share_the_room_for_what_they_remember():
    cache = MatchCache(50_000)
    keys = [b"%d.t" % number for number in range(300)]
    filters = [KeyFilter([b"%d.*" % number], cache) for number in range(30)]
    tracemalloc.start()
    try:
        assert [[key for key in keys if each.matches(key)] for each in filters] == [[key] for key in keys[:30]]
        assert tracemalloc.get_traced_memory()[0] < 50_000
    finally:
        tracemalloc.stop()


async def test_holes_are_listed_within_and_between_chunks(rig, small_chunks):
    async with rig:
        rig.make()
        await rig.fill(1, 60)
        gone = [1, 2, 5, *span(11, 30), 31, 40, *span(50, 60)]
        for sequence in gone:
            await rig.stream.remove(sequence)
        assert rig.stream.log.holes() == gone[2:]
