"""A stream in the core: what it keeps, where a read starts, and what a crash leaves."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from broker.model.errors import Inequivalent, Refused
from broker.model.settings import Binding, Conflict, DedupSettings, Overflow, QueueSettings
from broker.model.stream_settings import Start, StartAt, StreamSettings, parse_start
from broker.routing.publish import PublishResult
from broker.session.streams import Receipt
from broker.store import rows
from broker.streams.search import KeyFilter
from tests.broker.rig import DAY, ENCRYPTED, KIB, MIB, Collector, message
from tests.broker.streams.rig import SMALL_CHUNKS, StreamRig, span

STREAM_ROWS = (rows.CHUNK_SUMMARY, rows.CHUNK_INDEX, rows.BLOCK)
KEYS = ("a.x", "a.y", "b.x")


@pytest.mark.parametrize("store", ["memory", "disk", "encrypted"])
async def test_reading_removes_nothing_and_a_crash_loses_nothing_confirmed(tmp_path, store):
    async with StreamRig(None if store == "memory" else tmp_path, ENCRYPTED if store == "encrypted" else None) as rig:
        rig.make()
        await rig.fill(1, 1500, 256)
        assert await rig.numbers() == await rig.numbers() == span(1, 1500)
        before = await rig.entries()
        await rig.restart(hard=True)
        assert rig.store.reads[rows.BLOCK] == rig.store.reads[rows.CHUNK_INDEX] == 0
        assert await rig.entries() == before
    if store != "memory":
        assert (b"0001499." in (tmp_path / "store.db").read_bytes()) == (store == "disk")


async def test_it_is_bound_and_named_like_a_queue(rig):
    async with rig:
        rig.make()
        rig.declare("q", fanout=True)
        rig.session.bind(Binding("amq.fanout", "s"))
        await rig.stored()
        await rig.restart(hard=True)
        rig.session.publish(message(1, exchange="amq.fanout", persistent=False))
        rig.session.publish(message(2, "s"))
        await rig.stored()
        assert (await rig.numbers(), await rig.drain()) == ([1, 2], [1])
        with pytest.raises(Inequivalent, match="kind 'stream'"):
            rig.session.declare_queue("s", QueueSettings())
        with pytest.raises(Inequivalent, match="kind 'classic'"):
            rig.session.streams.declare("q", StreamSettings())
        with pytest.raises(Inequivalent, match="max_length"):
            rig.make(max_length=5)
        with pytest.raises(Refused, match="is a stream"):
            rig.session.purge_queue("s")
        for name in ("", "amq.s", "crossdock.s", "q.parked", "x" * 256):
            with pytest.raises(Refused, match="cannot declare"):
                rig.session.streams.declare(name, StreamSettings())
        assert rig.session.delete_queue("s") == 2
        assert rig.session.publish(message(3, "s")) is PublishResult.UNROUTABLE


async def test_nothing_is_read_before_its_commit_which_publishers_wait_for(rig):
    async with rig:
        rig.make()
        await rig.fill(1, 1)
        seen = Collector()
        rig.session.streams.read("s", Start(StartAt.FIRST), seen, "test")
        rig.store.is_full = True
        rig.session.publish(message(2, "s", 100 * KIB))
        await rig.until(lambda: rig.broker.backpressure.blocked and seen.entries)
        assert rig.broker.uncommitted > 100 * KIB
        assert (seen.numbers, await rig.numbers(), await rig.stream.get(2)) == ([1], [1], None)
        rig.store.is_full = False
        await rig.until(lambda: seen.numbers == [1, 2], step=0.3)
        assert rig.broker.uncommitted == 0


async def test_no_sequence_number_is_used_twice_but_by_a_new_stream(rig):
    async with rig:
        identity = rig.make().id
        await rig.fill(1, 5)
        assert await rig.session.streams.remove("s", 5)
        assert await rig.session.streams.purge("s") == 4
        await rig.stored()
        await rig.restart(hard=True)
        assert (rig.stream.first, rig.stream.last, rig.stream.id) == (6, 5, identity)
        await rig.fill(6, 6)
        assert await rig.numbers() == [6]
        rig.session.streams.delete("s")
        assert rig.make().id != identity
        await rig.fill(1, 1)
        await rig.restart(hard=True)
        assert await rig.numbers() == [1]


async def test_every_kind_of_start_reads_at_most_one_index_and_no_body(rig, small_chunks):
    async with rig:
        rig.make()
        await rig.fill(1, 500)
        await rig.skip(3600)
        await rig.fill(501, 1000)
        await rig.session.streams.purge("s", before=4)
        times = {entry.sequence: entry.time_us for entry in await rig.entries()}
        await rig.restart()
        for start, expected in [
            (parse_start("first"), 4),
            (parse_start("last"), 1000),
            (parse_start("next"), 1001),
            (parse_start("777"), 777),
            (parse_start("30m"), 501),
            (parse_start("1h30m"), 4),
            (parse_start("2001-01-01T00:00:00Z"), 4),
            (parse_start("2999-01-01T00:00:00+01:00"), 1001),
            (Start(StartAt.TIME, times[333]), 333),
            (Start(StartAt.TIME, times[500] + 1), 501),
        ]:
            rig.store.reads.clear()
            assert await rig.stream.resolve(start) == expected, start
            assert rig.store.reads.total() == rig.store.reads[rows.CHUNK_INDEX] <= 1
        assert (await rig.stream.get(777)).time_us == times[777]
        assert rig.store.reads[rows.BLOCK] == 1


@pytest.mark.parametrize("text", ["", "frist", "-1", "10 m", "2030-01-31", "9" * 5000, "1.5h"])
def test_a_start_that_is_none_is_refused_with_a_short_cause(text):
    with pytest.raises(ValueError, match=r"^.{0,200}2030-01-31T08:00:00Z"):
        parse_start(text)


@pytest.mark.parametrize("limit", [{"max_length": 25}, {"max_bytes": 25 * 17 + 16}])
async def test_retention_by_count_and_bytes_is_exact(rig, small_chunks, limit):
    async with rig:
        rig.make(**limit)
        for first, last in ((1, 7), (8, 26), (27, 27), (28, 203)):
            await rig.fill(first, last)
            assert await rig.numbers() == span(max(last - 24, 1), last)
            await rig.restart(hard=True)
        batch = await rig.stream.read(100, limit=2)
        assert (batch.missed, batch.next, rig.stream.size) == (79, 181, 25 * 17)
        assert len(await rig.rows(rows.BLOCK)) == 3


async def test_a_message_larger_than_max_bytes_stays_until_the_next(rig):
    async with rig:
        rig.make(max_bytes=100)
        await rig.fill(1, 2, size=1000)
        assert await rig.numbers() == [2]


async def test_age_goes_by_time_that_passed_whatever_the_wall_clock_does(rig):
    async with rig:
        rig.make(max_age_ms=3_600_000)
        await rig.fill(1, 3)
        await rig.skip(2400)
        rig.wall_offset = 400 * DAY
        await rig.fill(4, 6)
        await rig.skip(600)
        rig.wall_offset = -400 * DAY
        await rig.fill(7, 9)
        await rig.restart(hard=True)
        assert await rig.numbers() == span(1, 9)
        assert await rig.stream.resolve(parse_start("15m")) == 4
        rig.wall_offset = 0
        await rig.skip(700)
        await rig.until(lambda: rig.stream.first == 4)  # with nobody reading
        await rig.skip(2400)
        await rig.fill(10, 10)
        assert await rig.numbers() == span(7, 10)
        assert await rig.stream.resolve(Start(StartAt.TIME, rig.broker.clock.wall_us() - DAY * 10**6)) == 10
        await rig.skip(3601)
        await rig.until(lambda: not rig.stream.count)
        assert rig.stream.info().removed == {"max_age": 10}


async def test_the_space_of_what_is_removed_returns_to_the_disk(rig):
    async with rig:
        rig.make()
        await rig.fill(1, 200, 64 * KIB)
        await rig.restart()
        file = rig.folder / "store.db"
        assert file.stat().st_size > 12 * MIB
        rig.session.streams.update("s", StreamSettings(max_length=2))
        await rig.until(lambda: file.stat().st_size < 4 * MIB, step=1)
        assert await rig.numbers() == [199, 200]


@pytest.mark.parametrize("how", ["purge", "delete"])
async def test_a_crash_in_a_long_removal_leaves_no_row_and_brings_nothing_back(rig, how):
    rig.stream_limits = replace(SMALL_CHUNKS, swept_per_commit=2)
    async with rig:
        rig.make()
        await rig.fill(1, 200)
        await rig.fold()
        rig.store.commits_until_crash = 2
        await rig.session.streams.purge("s") if how == "purge" else rig.session.streams.delete("s")
        await rig.broker.failure
        assert await rig.rows(rows.BLOCK)
        await rig.restart(hard=True)
        assert [stream.count for stream in rig.session.streams.all()] == ([0] if how == "purge" else [])
        await rig.swept()
        assert [await rig.rows(kind) for kind in STREAM_ROWS] == [{}, {}, {}]
        assert len(await rig.rows(rows.RECORD)) == (3 if how == "purge" else 1)  # one holds the runs
        assert rig.broker.backpressure.resident == 0


async def test_a_trickle_shares_rows_and_a_deleted_message_leaves_its_block(rig):
    async with rig:
        rig.make()
        for number in span(1, 30):
            await rig.fill(number, number)
        assert await rig.session.streams.remove("s", 12)
        assert not await rig.session.streams.remove("s", 12)
        await rig.stored()
        (block,) = (await rig.rows(rows.BLOCK)).values()
        assert (b"0000011." in block, b"0000012." in block) == (True, False)


@pytest.mark.parametrize("limit", [{"max_length": 2}, {"max_bytes": 1}])
async def test_a_stream_that_rejects_keeps_what_it_has_under_a_lower_limit(rig, limit):
    async with rig:
        rig.make(max_length=10, discard_new=True)
        await rig.fill(1, 5)
        stream = rig.session.streams.update("s", StreamSettings(discard_new=True, **limit))
        await stream.settled()
        assert await rig.numbers() == [1, 2, 3, 4, 5]
        assert not stream.has_room(message(6))


async def test_a_links_message_enters_all_its_queues_and_streams_or_none(rig):
    async with rig:
        rig.make(max_length=2, discard_new=True)
        rig.session.bind(Binding("amq.fanout", "s"))
        rig.declare("q", fanout=True, max_length=1, overflow=Overflow.REJECT)

        def publish_inbound(number):
            return rig.session.publish_inbound(message(number, exchange="amq.fanout"), None)

        assert (publish_inbound(1), publish_inbound(2)) == (PublishResult.ROUTED, PublishResult.REFUSED)
        assert (await rig.drain(), await rig.numbers()) == ([1], [1])
        assert publish_inbound(2) is PublishResult.ROUTED
        assert await rig.drain() == [2]
        assert publish_inbound(3) is PublishResult.REFUSED
        assert (await rig.drain(), await rig.numbers()) == ([], [1, 2])


async def test_a_repeat_is_told_the_sequence_number_of_its_original_also_after_a_crash(rig):
    async with rig:
        rig.make(dedup=DedupSettings(60_000, ("id",), conflict=Conflict.DROP))

        def publish(number, name):
            return rig.session.streams.publish(message(number, "s", id=name), rig.stream)

        assert [publish(n, name).sequence for n, name in enumerate([b"a", b"", b"", b"b"], 1)] == [1, 2, 3, 4]
        await rig.stored()
        await rig.restart(hard=True)
        assert rig.stream.last_id == b"b"
        assert (publish(4, b"b"), publish(9, b"a")) == (
            Receipt(PublishResult.DUPLICATE, 4),
            Receipt(PublishResult.DUPLICATE, 1),
        )
        await rig.skip(120)
        await rig.until(lambda: not rig.session.streams.repeats(message(1, "s", id=b"a"), rig.stream))
        assert publish(5, b"a") == Receipt(PublishResult.ROUTED, 5)


async def test_the_last_of_a_key_is_true_on_return_though_publishing_never_stops(rig):
    rig.stream_limits = replace(SMALL_CHUNKS, cache_bytes=20 * KIB, key_table_bytes=1500)
    async with rig:
        stream, truth = rig.make(), {}

        def append(key):
            truth[key] = rig.session.streams.append("s", message(0, key)).sequence

        async def publish():
            while True:
                append(f"k{stream.last % 50}")
                await asyncio.sleep(0.001)

        for number in range(300):
            append(f"k{number}")
        publishing = asyncio.create_task(publish())
        for key in ("k299", "k60", "none", "k7", "k200", "k49"):
            assert await stream.last_of(key.encode()) == truth.get(key, 0)
        publishing.cancel()


@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_of_appends_removals_and_crashes_matches_a_list(seed):
    chance, kept, last = random.Random(seed), [], 0
    wanted = KeyFilter([b"*.x"])

    def matching(numbers):
        return [number for number in numbers if KEYS[number % 3].endswith("x")]

    rig = StreamRig(None)
    rig.stream_limits = SMALL_CHUNKS
    async with rig:
        rig.make(max_length=120)
        for _ in range(60):
            streams, step, point = rig.session.streams, chance.random(), chance.randint(max(last - 130, 1), last + 2)
            if step < 0.4:
                first, last = last + 1, last + chance.randint(1, 45)
                await rig.fill(first, last, keys=KEYS)
                kept = (kept + span(first, last))[-120:]
            elif step < 0.7:
                assert await streams.remove("s", point) == (point in kept)
                kept = [number for number in kept if number != point]
            elif step < 0.85:
                keys, keep = chance.choice([None, wanted]), chance.choice([0, 0, 7])
                doomed = matching(kept) if keys else kept
                doomed = [number for number in doomed[: max(len(doomed) - keep, 0)] if number < point]
                assert await streams.purge("s", point, keep, keys) == len(doomed)
                kept = [number for number in kept if number not in doomed]
            else:
                await rig.stored()
                await rig.restart(hard=True)
            stream, later = rig.stream, [number for number in kept if number >= point]
            assert await rig.numbers(point, limit=chance.choice([1, 7, 1000])) == later
            assert await rig.numbers(point, wanted, max_bytes=chance.choice([1, 100, MIB])) == matching(later)
            assert (stream.count, stream.size, stream.first) == (len(kept), 19 * len(kept), [*kept, last + 1][0])
            assert stream.count_from(point) == len(later)
            assert await stream.find_matching(wanted, point, last) == matching(later)
            newest = {KEYS[number % 3].encode(): number for number in kept}
            assert await stream.last_of(b"a.x") == newest.get(b"a.x", 0)
            assert await stream.last_per_key() == sorted(newest.values())
            assert await stream.resolve(Start(StartAt.LAST), wanted) == [last + 1, *matching(kept)][-1]
