"""A commit concerns only the consumers that want something of it, and time only the streams with something due."""

import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from broker.model.settings import DedupSettings
from broker.model.stream_settings import MISSED, Start, StartAt, StreamLimits, StreamSettings
from broker.runtime.agenda import Agenda
from broker.streams.consumers.model import NEVER, Acks
from tests.broker.model.test_topics import matches, words
from tests.broker.rig import Collector, message
from tests.broker.streams.rig import StreamRig
from tests.broker.streams.test_bounds import Taker, create

KEYS = ["a.1", "a.2", "b.1", "b.2", *["c"] * 4]
FILTERS = [(), (b"a.1",), (b"b.*",), (b"*.1", b"a.#"), (b"a.#.*", b"a.*.#"), (b"none",)]


@pytest.fixture
def rig():
    return StreamRig(None)


class Member(Taker):
    """Takes as many as it has been granted."""

    def __init__(self, credit=1000):
        super().__init__()
        self.credit, self.asked = credit, 0

    def room(self):
        self.asked += 1
        return self.credit

    def take(self, delivery):
        if not self.credit:
            return False
        self.credit -= 1
        return super().take(delivery)


class Follower:
    def __init__(self):
        self.told = []

    def arrived(self, sequences):
        self.told.append(sequences)

    def removed(self, has_holes):
        self.told.append("holes" if has_holes else "overtaken")


def wants(patterns, key):
    return not patterns or any(matches(words(pattern), words(key.encode())) for pattern in patterns)


async def rest(rig, consumers):
    await rig.stream.settled()
    await rig.stored()
    await rig.until(lambda: not any(consumer._task for consumer in consumers))


async def test_a_follower_is_told_only_of_its_keys_and_of_the_removal_of_what_it_needs(rig):
    async with rig:
        stream, one, other = rig.make(max_length=8), Follower(), Follower()
        stream.followers.add(one, [b"a.*", b"*.1"])
        stream.followers.add(other, [b"x"])
        await rig.fill(1, 8, keys=["c", "a.1", "b.1", "a.1"])
        stream.followers.needs(one, 3)
        await rig.fill(9, 10, keys=["c"])
        assert one.told == [[1, 2, 3, 5, 6, 7]]
        for sequence in (11, 12):
            await rig.fill(sequence, sequence, keys=["c"])
        assert (one.told[1:], other.told) == (["overtaken"], [])
        await stream.remove(9)
        await rig.stored()
        assert (one.told[2:], other.told) == (["holes"], ["holes"])


async def test_a_message_wakes_only_its_own_consumer_also_in_a_stream_that_is_full(rig):
    async with rig:
        rig.make(max_length=20)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            members = [Member() for _ in range(200)]
            for number, member in enumerate(members):
                create(consumers, rig, f"c{number}", patterns=(b"%d.*" % number,), acks=Acks.NONE).join(member)
            await rig.skip(1)
            await rest(rig, consumers)
            asked = [member.asked for member in members]
            for first in range(1, 60, 10):
                await rig.fill(first, first + 9, keys=["7.a", "nobody"])
                await rig.skip(10)
                await rest(rig, consumers)
            assert members[7].sequences == list(range(2, 61, 2))
            assert [number for number, member in enumerate(members) if member.asked != asked[number]] == [7]
            assert {(info.position, info.lag, info.missed) for info in rig.stream.info().readers} == {(61, 0, 0)}


async def test_a_consumer_that_was_away_gets_the_older_messages_of_a_new_filter(rig):
    async with rig:
        rig.make()
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumer = create(consumers, rig, "c", patterns=(b"a",))
            assert await consumer.count_lag(10) == 0
            await rig.fill(1, 3, keys=["b"])
            consumers.configure(consumer, replace(consumer.settings, patterns=(b"b",)))
            consumer.join(member := Member())
            await rig.until(lambda: member.sequences == [1, 2, 3])


@pytest.mark.parametrize(("seed", "listed"), [(0, 1000), (1, 1000), (2, 4), (3, 4), (4, 0)])
async def test_each_consumer_gets_or_misses_exactly_its_messages_under_any_mix_of_changes(rig, seed, listed):
    chance, keys, last = random.Random(seed), {}, 0
    rig.stream_limits = StreamLimits(chunk_messages=10, cache_bytes=chance.choice([0, 1 << 20]))
    async with rig:
        stream = rig.make(max_length=60)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            room = consumers.list_room
            room.most, room.fewest, whole_room = listed, 0, room.left
            members = {
                create(consumers, rig, f"c{number}", patterns=patterns, acks=Acks.NONE): Member(0)
                for number, patterns in enumerate(FILTERS)
            }
            for _ in range(60):
                for _ in range(chance.randrange(1, 4)):  # these overlap with reads and commits
                    step, consumer = chance.random(), chance.choice(list(members))
                    if step < 0.4:
                        for last in range(last + 1, last + 2 + chance.randrange(15)):  # noqa: B020
                            keys[last] = chance.choice(KEYS)
                            rig.session.streams.append("s", message(last, keys[last]))
                    elif step < 0.5:
                        await stream.remove(chance.randint(stream.first - 1, last))
                    elif step < 0.6 and consumer.members:
                        consumer.leave(members[consumer])
                    else:
                        members[consumer].credit += chance.choice([1, 3, 30])
                        consumer.wake() if consumer.members else consumer.join(members[consumer])
                    if chance.random() < 0.5:
                        await rig.skip(chance.choice([0, 2]))
                await rest(rig, consumers)
                for consumer, member in members.items():
                    wanted = [number for number in keys if wants(consumer.settings.patterns, keys[number])]
                    assert member.sequences == sorted(set(member.sequences) & set(wanted))
                    waiting = [number for number in wanted if stream.holds(number) and number not in member.sequences]
                    assert not waiting or (
                        waiting[0] >= consumer.position() and not (consumer.members and member.credit)
                    )
                    assert await consumer.count_lag(10) == len(waiting)
            assert sum(len(member.sequences) for member in members.values()) > 100
        assert room.left == whole_room


@pytest.mark.parametrize("listed", [1000, 3])
async def test_what_retention_takes_from_an_absent_consumer_is_counted_once(rig, listed):
    async with rig:
        rig.make(max_length=20)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumers.list_room.most = consumers.list_room.fewest = listed
            consumer = create(consumers, rig, "c", patterns=(b"a",))
            for first in range(1, 60, 10):
                await consumer.count_lag(10)
                await rig.fill(first, first + 9, keys=["a", "b"])
            assert await consumer.count_lag(10) == 10
            assert rig.broker.drops.by_cause == {MISSED: 20}


async def test_a_reader_without_credit_is_not_told_of_commits_but_of_the_deletion(rig):
    async with rig:
        stream, collector = rig.make(), Collector()
        reader = rig.session.streams.read("s", Start(StartAt.FIRST), collector, "test", credit=1)
        await rig.fill(1, 2)
        await rig.until(lambda: collector.numbers == [1] and not stream.watchers)
        reader.grant(2)
        await rig.until(lambda: collector.numbers == [1, 2] and stream.watchers)
        await rig.fill(3, 4)
        await rig.until(lambda: collector.numbers == [1, 2, 3] and not stream.watchers)
        rig.session.streams.delete("s")
        await rig.until(lambda: not reader.is_open)


async def test_a_stream_is_looked_at_only_when_a_message_or_an_id_is_due_to_go(rig):
    async with rig:
        settings = StreamSettings(max_age_ms=3_600_000, dedup=DedupSettings(window_ms=600_000))
        streams = [rig.session.streams.declare(f"s{number}", settings) for number in range(3)]
        times = rig.broker._vhosts["/"]._stream_times
        await rig.until(lambda: not times._entries, 1)
        await rig.skip(5000)  # this must not count against an id that comes later
        rig.session.streams.append("s1", first := message(1, id=b"1"))
        await rig.stored()
        assert list(times._entries) == [streams[1]]
        assert times.take_before(rig.broker.clock.now() + 500_000) == []
        await rig.skip(400)
        assert rig.session.streams.repeats(first, streams[1]) == 1
        await rig.skip(300)
        await rig.until(lambda: not rig.session.streams.repeats(first, streams[1]))
        assert streams[1].count == 1
        await rig.skip(3000)
        await rig.until(lambda: not streams[1].count and not times._entries)


def test_an_agenda_keeps_the_earliest_point_of_each_and_forgets_the_rest():
    agenda = Agenda()
    for point in range(1000, 0, -1):
        agenda.add("sooner", point)
        agenda.add("later", 2000 - point)
        agenda.add(point, point)
        agenda.discard(point)
    assert len(agenda._heap) < 100
    assert [agenda.take_before(end) for end in (1, 2, 1000, NEVER, NEVER)] == [[], ["sooner"], [], ["later"], []]


@pytest.mark.parametrize(("patterns", "missed"), [((), 6), ((b"a",), 3)])
async def test_a_consumer_that_reads_before_a_removal_is_committed_counts_what_it_missed(rig, patterns, missed):
    async with rig:
        rig.make(max_length=10)
        with closing(rig.broker.consumer_groups("test")) as consumers:
            consumers.list_room.most = consumers.list_room.fewest = 0
            consumer = create(consumers, rig, "c", patterns=patterns, acks=Acks.NONE)
            await rig.fill(1, 10, keys=["a", "b"])
            await consumer.count_lag(10)
            rig.store.is_full = True
            for number in range(11, 17):
                rig.session.streams.append("s", message(number, "b"))
            consumer.join(member := Member(1))
            await rig.until(lambda: member.sequences)
            rig.store.is_full = False
            await rest(rig, consumers)
            await consumer.count_lag(10)
            assert rig.broker.drops.by_cause == {MISSED: missed}


async def test_an_idle_stream_whose_window_is_cut_short_keeps_that_windows_time(rig):
    async with rig:
        stream = rig.make(dedup=DedupSettings(window_ms=600_000, max_ids=2))
        for number in range(3):
            rig.session.streams.append("s", message(number, id=b"%d" % number))
        await rig.stored()
        assert stream.dedup.is_cut_short
        await rig.skip(100)
        await rig.until(lambda: stream.dedup.held_ms() >= 100_000)
        await rig.skip(600)
        await rig.until(lambda: not stream.dedup.is_cut_short)
