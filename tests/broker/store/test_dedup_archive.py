"""Dedup with more ids than its memory has room for."""

import asyncio
import random
import threading
from types import SimpleNamespace

import pytest

from adapters.link.contract import Delivery
from adapters.link.local.factory import destination_here
from adapters.link.specs import DestinationSpec
from broker.model.clock import Clock
from broker.model.message import FederationHeader, FederationKind, Message
from broker.model.names import buffer_name
from broker.model.settings import Binding, Conflict, DedupSettings, Federating
from broker.model.stream_settings import StreamSettings
from broker.routing.publish import PublishResult
from broker.store import rows
from broker.store.dedup import DedupWindows, Seen
from broker.store.dedup_reader import READING_IDS
from broker.store.journal import Journal
from broker.store.memory import MemoryStore
from broker.store.records import Records
from tests.broker.rig import ENCRYPTED, KIB, MIB, Rig, WatchedStore, message, place_for

KINDS = (rows.DEDUP, rows.DEDUP_SEGMENT, rows.DEDUP_RECORDS, rows.DEDUP_INDEX)


class Windows:
    """Windows on a journal alone, with a share of memory of any size."""

    def __init__(self, room, count=1, largest_segment=1 << 30, **settings):
        self.room, self.count, self.largest_segment = room, count, largest_segment
        self.settings = DedupSettings(**settings)
        self.disk = MemoryStore()

    async def __aenter__(self):
        self.store, self.tasks = WatchedStore(self.disk), []
        self.journal = Journal(self.store, Clock(), "here")
        self.all = DedupWindows(
            self.journal, Records(self.journal), lambda: self.room, self._spawn, lambda: None, lambda _: None
        )
        self.all.largest_segment = self.largest_segment
        self.each = [self.all.change(None, f"queue {at}", self.settings) for at in range(self.count)]
        return self

    async def __aexit__(self, *_):
        """As in a crash."""
        assert not self.journal.failure.done(), self.journal.failure.result()
        self.store.commits_until_crash = 0
        for task in self.tasks:
            task.cancel()
        ended = await asyncio.gather(*self.tasks, return_exceptions=True)
        await self.journal.close()
        assert not [error for error in ended if isinstance(error, Exception)]

    def _spawn(self, work):
        self.tasks.append(asyncio.create_task(work))

    def passes(self, number, at=0, body=b""):
        window = self.each[at]
        mark = window.mark(Message("", b"", body, id=b"%d" % number), "here")
        if is_new := window.check(mark) is not Seen.REPEAT:
            window.add(mark)
        return is_new

    async def fill(self, numbers, per_commit=500):
        for count, number in enumerate(numbers, 1):
            assert self.passes(number, number % self.count)
            if not count % per_commit:
                await self.journal.committed()
        await self.settle()

    async def settle(self):
        for _ in range(10_000):
            await self.journal.committed()
            is_writing = any(window._segments is not None and window._segments.is_busy for window in self.each)
            if not (is_writing or self.all.archivist.is_busy or self.all._is_making_room):
                return
        raise AssertionError("it never settles")

    def stored(self):
        return [row for kind in KINDS for row, _ in self.disk.scan(kind, kind + rows.LAST_NUMBER)]

    def reads_for(self, numbers):
        before = self.store.reads[rows.DEDUP_RECORDS]
        assert all(self.passes(number, number % self.count) for number in numbers)
        return self.store.reads[rows.DEDUP_RECORDS] - before


async def test_a_window_holds_any_number_of_ids_in_the_same_memory_and_a_new_one_costs_few_reads():
    windows = Windows(40 * KIB)
    async with windows:
        await windows.fill(range(45_000))
        assert windows.all.memory <= windows.room
    async with windows:
        assert windows.all.memory <= windows.room
        assert max(segment.parts for segment in windows.each[0]._archive.all) > 64
        assert not any(map(windows.passes, range(0, 45_000, 7)))
        assert 100 <= windows.reads_for(range(45_000, 45_100)) <= 800
        await windows.settle()
        windows.each[0].age(4_000_000)
        await windows.settle()
        assert (windows.stored(), windows.all.memory) == ([], 0)


async def test_many_small_windows_go_to_disk_and_a_new_id_still_costs_no_read():
    windows = Windows(300 * KIB, 20)
    async with windows:
        await windows.fill(range(30_000))
        assert windows.all.memory <= windows.room
    async with windows:
        assert windows.reads_for(range(30_000, 31_000)) == 0
        assert not any(windows.passes(number, number % 20) for number in range(0, 31_000, 3))
        assert windows.passes(0, 1)


async def test_the_oldest_segments_leave_the_index_and_are_merged():
    windows = Windows(330 * KIB, largest_segment=500)
    async with windows:
        for start in range(0, 6000, 500):
            await windows.fill(range(start, start + 500))
        window = windows.each[0]
        assert windows.all.memory <= windows.room
        assert sum(map(len, window._segments._entries)) == 5 * window._segments.count
        assert max(segment.count for segment in window._archive.all) >= 2000
    async with windows:
        assert not any(map(windows.passes, range(6000)))
        windows.each[0].age(4_000_000)
        await windows.settle()
        assert windows.stored() == []


async def test_a_start_with_less_memory_loads_only_the_indexes_that_fit():
    windows = Windows(100 * MIB, largest_segment=1000)
    async with windows:
        for start in range(0, 4000, 1000):
            await windows.fill(range(start, start + 1000))
    windows.room = 10_000
    async with windows:
        assert windows.store.reads[rows.DEDUP_INDEX] == 2 * 256
        assert not any(map(windows.passes, range(4000)))


@pytest.mark.parametrize("seed", range(3))
async def test_it_agrees_with_a_model_through_crashes_at_any_point_of_a_merge(seed, caplog):
    chance, passed, now, has_merged = random.Random(seed), {}, 0, False
    windows = Windows((6 << seed) * KIB, 1 + seed % 2, window_ms=3_200_000, conflict=Conflict.PASS)
    for _ in range(12):
        async with windows:
            for _ in range(8):
                for _ in range(chance.randrange(400)):
                    which = chance.randrange(6000), chance.randrange(windows.count), chance.choice([b"a", b"b"])
                    age, is_new = now - passed.get(which, -9999), windows.passes(*which)
                    # A start takes the window's time back to that of its newest id.
                    assert is_new is (False if age < 3100 else True if age > 4200 else is_new)
                    if is_new:
                        passed[which] = now
                for window in windows.each:
                    window.age(50_000)
                now += 50
                for _ in range(chance.choice([1, 1, 2, 12])):
                    await windows.journal.committed()
                has_merged |= bool(windows.tasks)
    async with windows:
        for window in windows.each:
            window.age(4_000_000)
        await windows.settle()
        assert (windows.stored(), windows.all.memory, has_merged, caplog.text) == ([], 0, True, "")


async def test_a_crash_in_a_long_deletion_leaves_no_rows_behind():
    windows = Windows(4 * KIB)
    async with windows:
        archivist = windows.all.archivist
        segment = archivist.new_segment("queue 0", 1, 128 * 3000)
        archivist.write(segment, 0, [[b"x" * 24]] * segment.parts)
        archivist.delete(segment)
        await windows.journal.committed()
    assert 0 < len(windows.stored()) < 3000
    async with windows:
        await windows.settle()
    assert windows.stored() == []


@pytest.mark.parametrize("kind", KINDS[1:], ids=["summary", "records", "filter"])
async def test_damage_lets_only_the_repeats_of_its_ids_pass(kind, caplog):
    windows = Windows(30 * KIB)
    async with windows:
        await windows.fill(range(3000))
    windows.disk.commit({next(windows.disk.scan(kind, kind + rows.LAST_NUMBER))[0]: b"damaged"})
    async with windows:
        passing = sum(map(windows.passes, range(3000)))
    assert {rows.DEDUP_SEGMENT: 1000, rows.DEDUP_RECORDS: 200, rows.DEDUP_INDEX: 0}[kind] >= passing
    assert (passing > 0) == (kind != rows.DEDUP_INDEX) == ("repeats of the ids that it held will pass" in caplog.text)


async def all_on_disk(rig, send):
    """Sends 100 ids to a site whose dedup has no memory."""
    rig.broker._context.dedup._room = lambda: 0
    for number in range(100):
        send(number)
    await rig.until(lambda: rig.broker.backpressure.is_reading_ids)
    await rig.stored()
    await rig.fold()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_while_the_store_is_stalled_a_publisher_is_told_to_wait_and_then_gets_its_answer(request, kind):
    async with Rig(place_for(request, kind), ENCRYPTED) as rig:
        rig.declare(dedup=DedupSettings())
        rig.declare("plain")
        await all_on_disk(rig, lambda number: rig.session.publish(message(number, id=b"%d" % number)))
        old, new, go_on = message(1, id=b"1"), message(100, id=b"100"), threading.Event()
        rig.broker._context.journal._thread.run(go_on.wait)
        try:
            obstacles = list(map(rig.session.obstacle, [old, new, message(1), message(1, "plain", id=b"1")]))
        finally:
            go_on.set()
        assert obstacles == [READING_IDS, READING_IDS, "", ""]
        await rig.session.ids_read()
        assert list(map(rig.session.publish, [old, new])) == [PublishResult.DUPLICATE, PublishResult.ROUTED]


async def test_while_the_store_is_stalled_no_dead_letter_is_lost_and_no_producer_is_confirmed_in_vain(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.session.streams.declare("s", StreamSettings(dedup=DedupSettings()))
        rig.declare(max_length=0, dead_letter_exchange="", dead_letter_key=b"s")
        stream = rig.session.streams.open_to_write("s")
        await all_on_disk(rig, lambda number: rig.session.streams.append("s", message(number, id=b"%d" % number)))
        go_on = threading.Event()
        rig.broker._context.journal._thread.run(go_on.wait)
        try:
            outcome = rig.session.streams.produce(stream, [message(1), message(2, id=b"new")], "", 0)
            assert (outcome, stream.count) == (PublishResult.REFUSED, 100)
            rig.session.publish(message(3, id=b"dead"))
            await rig.until(lambda: stream.count == 101)
        finally:
            go_on.set()


async def test_a_reply_from_another_site_that_waits_for_dedup_still_reaches_its_queue(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.declare(dedup=DedupSettings())
        rig.declare("others", fanout=True)
        await all_on_disk(rig, lambda number: rig.session.publish(message(number, id=b"%d" % number)))
        rig.session._vhost.federation.asked.note(("", b"q"), *[buffer_name("far", "f")] * 2)
        spec, taken = DestinationSpec("f", None, "amq.fanout", federating=Federating()), []
        destination = destination_here(rig.broker, rig.session, spec, "far")
        await destination.open(SimpleNamespace(answered=lambda serials, _: taken.extend(serials)), "", [])
        reply = message(100, id=b"100", federation_header=FederationHeader("far", 1, 1, FederationKind.REPLY))
        go_on = threading.Event()
        rig.broker._context.journal._thread.run(go_on.wait)
        try:
            destination.send([Delivery(1, reply)])
        finally:
            go_on.set()
        assert not taken
        await rig.until(lambda: taken)
        assert (rig.depth(), rig.depth("others")) == (101, 0)


@pytest.mark.parametrize("exchange, key", [("amq.topic", b"$reply.71"), ("", b"amq.topic.reply-to.answers")])
async def test_a_publisher_waits_for_dedup_also_at_a_reply_address_of_another_protocol(tmp_path, exchange, key):
    async with Rig(tmp_path) as rig:
        rig.declare(dedup=DedupSettings())
        rig.session.bind(Binding("amq.topic", "q", b"answers"))
        await all_on_disk(rig, lambda number: rig.session.publish(message(number, id=b"%d" % number)))
        reply, go_on = message(100, id=b"100", exchange=exchange, key=key), threading.Event()
        rig.broker._context.journal._thread.run(go_on.wait)
        try:
            obstacle = rig.session.obstacle(reply)
        finally:
            go_on.set()
        assert obstacle == READING_IDS
        await rig.session.ids_read()
        assert (rig.session.obstacle(reply), rig.session.publish(reply), rig.depth()) == ("", PublishResult.ROUTED, 101)
