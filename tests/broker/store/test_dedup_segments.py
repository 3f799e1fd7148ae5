"""A dedup window whose older ids are on disk."""

import random
import threading

import pytest

from broker.model.settings import TOPIC_EXCHANGE, Binding, Conflict, DedupSettings, ExchangeSettings, ExchangeType
from broker.routing.publish import PublishResult
from broker.store import rows
from broker.store.dedup_reader import READING_IDS
from tests.broker.rig import ENCRYPTED, Rig, message, place_for
from tests.support.retained import read_all, retain

ROUTED, DUPLICATE = PublishResult.ROUTED, PublishResult.DUPLICATE
SEGMENT_ROWS = (rows.DEDUP_SEGMENT, rows.DEDUP_RECORDS, rows.DEDUP_INDEX)


class SmallSegments(Rig):
    """With segments of 500 ids."""

    async def start(self):
        await super().start()
        self.broker._context.dedup.largest_segment = 500

    @property
    def window(self):
        return self.broker._vhosts["/"].queues["q"].dedup

    def send(self, number, **fields):
        return self.session.publish(message(number, **{"id": b"%d" % number} | fields))

    async def send_new(self, numbers):
        assert {self.send(number) for number in numbers} == {ROUTED}
        await self.stored()
        await self.until(lambda: self.window._segments is None or not self.window._segments.is_busy)
        await self.stored()

    async def send_patiently(self, number, **fields):
        """On a busy machine, the store's thread may be taken for stalled."""
        while (outcome := self.send(number, **fields)) is PublishResult.REFUSED:
            await self.session.ids_read()
        return outcome


@pytest.fixture
def rig():
    return SmallSegments(None)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_old_ids_are_told_from_the_disk_and_new_ones_cost_no_read(request, kind):
    async with SmallSegments(place_for(request, kind), ENCRYPTED) as rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        for start in range(0, 1500, 500):
            await rig.send_new(range(start, start + 500))
        await rig.restart(hard=True)
        assert (len(await rig.rows(rows.DEDUP_SEGMENT)), await rig.rows(rows.DEDUP)) == (3, {})
        await rig.send_new(range(1500, 1900))
        assert rig.store.reads[rows.DEDUP_RECORDS] == 0
        assert {await rig.send_patiently(number) for number in range(0, 1900, 7)} == {DUPLICATE}
        assert rig.store.reads[rows.DEDUP_RECORDS] > 0
        await rig.send_patiently(3, size=32)
        assert rig.depth("q.parked") == 1


@pytest.mark.parametrize("seed", range(3))
async def test_it_agrees_with_a_model_through_crashes_at_any_point_of_a_segment(rig, seed):
    chance, passed, now = random.Random(seed), {}, 0
    async with rig:
        rig.declare(dedup=DedupSettings(window_ms=3_200_000), max_length=1)
        for _ in range(60):
            for number in [chance.randrange(6000) for _ in range(chance.randrange(300))]:
                age, outcome = now - passed.get(number, -9999), rig.send(number)
                # A start takes the window's time back to that of its newest id.
                assert outcome is (DUPLICATE if age < 3100 else ROUTED if age > 4200 else outcome)
                if outcome is ROUTED:
                    passed[number] = now
            for _ in range(chance.choice([1, 1, 5, 40])):
                await rig.stored()
            if chance.random() < 0.15:
                await rig.restart(hard=True)
            else:
                rig.window.age(100_000)
                now += 100
        assert await rig.rows(rows.DEDUP_SEGMENT)
        rig.window.age(4_000_000)
        await rig.stored()
        assert [await rig.rows(kind) for kind in (*SEGMENT_ROWS, rows.DEDUP)] == [{}] * 4
        assert rig.broker._context.dedup.memory == 0


async def test_the_index_lets_go_of_a_segment_that_has_aged_out(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        await rig.send_new(range(500))
        rig.window.age(3_000_000)
        await rig.send_new(range(500, 1100))
        rig.window.age(1_000_000)
        await rig.send_new([0])
        assert sum(map(len, rig.window._segments._entries)) == 600 * 5


async def test_ids_in_a_segment_can_be_forgotten(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        await rig.send_new(range(600))
        await rig.send_new(range(600, 700))
        rig.window.forget(200, 50)
        await rig.restart()
        assert [number for number in range(700) if rig.send(number) is ROUTED] == list(range(450, 650))
        assert {rig.send(number) for number in range(700)} == {DUPLICATE}


async def test_when_memory_runs_out_the_largest_window_gives_up_its_index_and_forgets_nothing(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        rig.declare("small", dedup=DedupSettings())
        rig.send(1, queue="small")
        for start in range(0, 2000, 500):
            await rig.send_new(range(start, start + 500))
        windows = rig.broker._context.dedup
        room = rig.broker.backpressure.dedup_room = windows.memory
        await rig.send_new([2000])
        await rig.until(lambda: windows.memory <= room)
        for _ in range(2):
            assert {rig.send(number) for number in range(2001)} == {rig.send(1, queue="small")} == {DUPLICATE}
            assert not rig.window.is_cut_short
            await rig.restart()


async def test_one_id_for_all_messages_fills_no_bucket_where_conflicts_pass(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(conflict=Conflict.PASS), max_length=1)
        assert {rig.send(number, id=b"1") for number in range(400)} == {ROUTED}
        assert {rig.send(number, id=b"1") for number in range(400)} == {DUPLICATE}
        assert max(map(len, rig.window._buckets)) < 20 * 24


@pytest.mark.parametrize("kind", SEGMENT_ROWS, ids=["summary", "records", "index"])
async def test_damage_lets_only_the_repeats_of_its_ids_pass_and_is_reported(rig, caplog, kind):
    async with rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        await rig.send_new(range(500))
        await rig.send_new(range(500, 1000))
        row, _ = max((await rig.rows(kind)).items(), key=lambda item: len(item[1]))
        await rig.stop()
        rig.open_store().commit({row: b"damaged"})
        await rig.start()
        passing = sum([rig.send(number) is ROUTED for number in range(1000)])
        assert passing == 500 if kind == rows.DEDUP_SEGMENT else 0 < passing < 20
        assert "repeats of the ids that it held will pass" in caplog.text


async def test_a_window_goes_to_disk_to_make_room_for_another(rig):
    async with rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        rig.declare("small", dedup=DedupSettings())
        rig.broker._context.dedup.largest_segment = 1 << 20
        await rig.send_new(range(17_000))
        rig.broker.backpressure.dedup_room = rig.broker._context.dedup.memory
        rig.send(1, queue="small")
        await rig.until(lambda: rig.broker._context.dedup.memory < rig.broker.backpressure.dedup_room // 2)
        assert (rig.send(0), rig.window.is_cut_short) == (DUPLICATE, False)


@pytest.mark.parametrize("where", ["queue", "exchange"])
async def test_while_the_store_is_stalled_an_old_id_is_refused_and_a_new_one_passes(tmp_path, where):
    async with SmallSegments(tmp_path) as rig:
        rig.declare(dedup=DedupSettings() if where == "queue" else None)
        dedup = DedupSettings() if where == "exchange" else None
        rig.session.declare_exchange("x", ExchangeSettings(ExchangeType.DIRECT, dedup=dedup))
        rig.session.bind(Binding("x", "q", b"q"))
        assert {rig.send(number, exchange="x") for number in range(500)} == {ROUTED}
        await rig.stored()
        while await rig.rows(rows.DEDUP):
            await rig.stored()
        go_on = threading.Event()
        stall = rig.broker._context.journal._thread.run(go_on.wait)
        try:
            outcomes = [rig.send(number, exchange="x") for number in (1, 2, 500)]
        finally:
            go_on.set()
        assert outcomes == [PublishResult.REFUSED, PublishResult.REFUSED, ROUTED]
        assert rig.session.why_refused("it is full") == READING_IDS
        await stall
        await rig.until(lambda: rig.send(1, exchange="x") is DUPLICATE)
        assert rig.depth() == 501


async def test_a_transaction_waits_for_all_its_old_ids_however_many(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.declare(dedup=DedupSettings(), max_length=1)
        rig.broker._context.dedup.largest_segment = 9000
        messages = [message(number, id=b"%d" % number) for number in range(9000)]
        assert set(map(rig.session.publish, messages)) == {ROUTED}
        await rig.stored()
        await rig.until(lambda: not rig.broker._vhosts["/"].queues["q"].dedup._segments.is_busy)
        await rig.restart()
        for has_answers in (False, True):
            go_on = threading.Event()
            rig.broker._context.journal._thread.run(go_on.wait)
            try:
                assert rig.session.first_obstacle(messages) == ("" if has_answers else READING_IDS)
                assert not has_answers or set(map(rig.session.publish, messages)) == {DUPLICATE}
            finally:
                go_on.set()
            await rig.session.ids_read()


async def test_a_message_that_dedup_cannot_judge_overtakes_no_retained_value(tmp_path):
    async with SmallSegments(tmp_path) as rig:
        rig.declare(dedup=DedupSettings())
        rig.session.bind(Binding(TOPIC_EXCHANGE, "q", b"q"))
        retain(rig, b"q", b"kept")
        assert {rig.send(number, exchange=TOPIC_EXCHANGE) for number in range(500)} == {ROUTED}
        await rig.stored()
        while await rig.rows(rows.DEDUP):
            await rig.stored()
        search, go_on = rig.session.search_retained([b"#"]), threading.Event()
        stall = rig.broker._context.journal._thread.run(go_on.wait)
        try:
            assert rig.send(1, exchange=TOPIC_EXCHANGE) is PublishResult.REFUSED
        finally:
            go_on.set()
        await stall
        assert [each.body for each in await read_all(search)] == [b"kept"]
