"""The last value of each key on amq.topic."""

import asyncio
import os
import random

import pytest

from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE, Binding, Limits
from broker.model.topics import TopicTrie
from broker.queues.subscription import ConsumeOptions
from broker.routing import retained_comparison
from broker.routing.publish import PublishResult
from broker.routing.retained_copies import RetainedCopy
from broker.routing.retained_search import PART
from broker.routing.topic_seeker import TopicSeeker
from broker.store import retained_index, retained_log, rows
from tests.broker.rig import KIB, MIB, Collector, Rig
from tests.support.retained import read_all, retain, retain_many, retained_in, values

KINDS = (rows.RETAINED_VALUE, rows.RETAINED_LEAF, rows.RETAINED_LOG)
# Some sort before the dot and some after it, and some are the wildcards' own text.
WORDS = (b"a", b"a-", b"a/", b"ab", b"b", b"", b"*", b"#", b"\xff")
STEPS = (b"a", b"a-", b"ab", b"b", b"", b"\0*", b"\0#", b"*", b"*", b"#")


def core_of(rig):
    return rig.broker._vhosts["/"].retained


def matching(patterns, keys):
    trie = TopicTrie()
    for pattern in patterns:
        trie.add(pattern, pattern)
    return sorted(key for key in keys if trie.match(key))


async def test_the_last_value_outlasts_a_crash_and_an_empty_body_clears_it():
    async with Rig(None) as rig:
        for key, body in ((b"a", b"1"), (b"a.b", b"2"), (b"a.b", b"3"), (b"a.c", b"4"), (b"a.c", b""), (b"d.b", b"5")):
            retain(rig, key, body)
        await rig.stored()
        await rig.restart(hard=True)
        assert await values(rig, b"a.#") == {b"a": b"1", b"a.b": b"3"}
        assert await values(rig, b"*.b") == {b"a.b": b"3", b"d.b": b"5"}


async def test_a_value_is_given_with_what_is_left_of_its_time():
    async with Rig(None) as rig:
        retain(rig, b"a", b"1", ttl_ms=100_000)
        await rig.skip(60)
        assert 0 < (await retained_in(rig.session, b"a"))[0].ttl_ms <= 40_000
        await rig.skip(60)
        assert await values(rig) == {}
        await rig.until(lambda: not rig.broker.backpressure.retained, 1)
        assert rig.broker.drops.by_cause["expired"] == 1


async def test_a_lower_version_does_not_replace_a_higher():
    async with Rig(None) as rig:
        for body, version in ((b"first", (5, "b")), (b"older", (4, "z")), (b"loses the tie", (5, "a"))):
            retain(rig, b"k", body, version=version)
        assert await values(rig) == {b"k": b"first"}
        retain(rig, b"k", b"published here")
        assert await values(rig) == {b"k": b"published here"}


@pytest.mark.parametrize("seed", range(4))
async def test_the_values_are_those_of_a_dict_through_restarts_and_crashes(rig, monkeypatch, seed):
    monkeypatch.setattr(retained_index, "_MOST_SLOTS", 8)
    monkeypatch.setattr(retained_index, "_MOST_OPEN", 3)
    monkeypatch.setattr(retained_log, "_LEAST_LOG_BYTES", 500)
    monkeypatch.setattr(retained_log, "_LOG_BYTES_PER_LEAF", 20)
    monkeypatch.setattr("broker.store.retained_values._CACHE_BYTES", 5000)
    monkeypatch.setattr("broker.store.retained_values.log.error", pytest.fail)  # a rebuilt index would hide a fault
    monkeypatch.setattr("broker.routing.retained_search.WALK_EFFORT", 100)
    chance, keeps_tombstones = random.Random(seed), seed % 2
    model, now = {}, 0  # by key: the body, the version, the hour in which it expires, and whether a clear follows

    def draw(words):
        return b".".join(chance.choices(words, k=chance.randint(0, 3)))

    def change(model, clears):
        core_of(rig).keeps_tombstones = keeps_tombstones
        key, body = draw(WORDS), b"" if chance.random() < clears else b"%d" % chance.getrandbits(32)
        version, hours = (chance.randrange(50 * now + 50), chance.choice("xy")), chance.choice([None, None, 1, 3])
        retain(rig, key, body, version=version, ttl_ms=hours * 3_600_000 - 1_800_000 if hours else -1)
        if key not in model or version > model[key][1]:
            old, end = model.get(key), now + hours if hours and body else None
            hides_older = end and old and (old[3] or old[2] is None or old[2] > end)
            model[key] = body, version, end, keeps_tombstones and hides_older
            if not body and not keeps_tombstones:
                del model[key]

    async with rig:
        for step in range(40):
            for _ in range(chance.choice([1, 1, 5, 150])):
                change(model, 0.97 if step % 20 >= 13 else 0.1)
            await rig.stored()
            if (event := chance.random()) < 0.15:
                change(dict(model), 0.5)  # it is not committed
                await rig.restart(hard=True)
            elif event < 0.25:
                await rig.restart()
            elif event < 0.35:
                now, core_of(rig).keeps_tombstones = now + 1, keeps_tombstones
                await rig.skip(3600)
                for key, (_, version, end, leaves_clear) in list(model.items()):
                    if end is not None and end <= now:
                        del model[key]
                        if leaves_clear:
                            model[key] = b"", version, None, False
                core_of(rig).drop_expired()
                await rig.until(lambda: not core_of(rig)._is_sweeping)
                assert core_of(rig).index.count == len(model)
            live = {key: value[0] for key, value in model.items() if value[0]}
            assert rig.session.retained_count() == len(live)
            for patterns in ([b"#"], *([draw(STEPS) for _ in range(chance.randint(1, 3))] for _ in range(4))):
                found = await read_all(rig.session.search_retained(patterns))
                assert [(m.key, m.body) for m in found] == [(key, live[key]) for key in matching(patterns, live)]
        await rig.stored()
        assert len(await rig.rows(rows.RETAINED_VALUE)) == len(model)
        assert rig.broker.backpressure.retained == sum(leaf.cost() for leaf in core_of(rig).index._leaves)


# Room


async def test_in_a_store_in_memory_the_values_fill_the_room_and_the_old_keys_can_still_change():
    rig = Rig(None)
    rig.limits = Limits(memory=64 * MIB, disk_free=0)  # 4 MiB of it are for retained messages
    async with rig:
        results = [retain(rig, b"%d" % number, bytes(MIB)) for number in range(4)]
        assert results == [PublishResult.ROUTED] * 3 + [PublishResult.REFUSED]
        for key, body in ((b"0", b"x" * MIB), (b"1", b""), (b"3", bytes(MIB))):
            assert retain(rig, key, body) is PublishResult.ROUTED
        await rig.restart()
        assert retain(rig, b"4", bytes(MIB)) is PublishResult.REFUSED
        assert sorted(await values(rig)) == [b"0", b"2", b"3"]


async def test_on_disk_only_the_keys_fill_the_room(rig):
    rig.limits = Limits(memory=16 * MIB, disk_free=0)  # 1 MiB of it is for retained messages
    async with rig:
        assert {retain(rig, b"%d" % number, bytes(MIB)) for number in range(4)} == {PublishResult.ROUTED}
        keys = [os.urandom(KIB) for _ in range(2000)]
        taken = [key for key in keys if retain(rig, key, b"1") is PublishResult.ROUTED]
        assert 500 < len(taken) < 1024
        assert retain(rig, taken[0], bytes(MIB)) is PublishResult.ROUTED
        assert retain(rig, taken[0], b"2", version=(1 << 60, "a long name" * 9000)) is PublishResult.REFUSED
        for key in taken[:20]:
            retain(rig, key, b"")
        await rig.restart()
        assert retain(rig, keys[-1], b"1") is PublishResult.ROUTED


async def test_on_a_low_disk_a_new_value_waits_while_others_are_replaced_and_cleared(rig):
    def obstacle(key, body):
        return rig.session.obstacle(Message(TOPIC_EXCHANGE, key, body, retain=True))

    async with rig:
        retain(rig, b"old", bytes(MIB))
        rig.broker.backpressure.disk_shares.begin("low on disk", MIB, MIB)
        assert obstacle(b"new", b"1") == obstacle(b"old", bytes(2 * MIB)) == "low on disk"
        assert obstacle(b"old", bytes(MIB)) == obstacle(b"old", b"") == ""
        assert not rig.session.obstacle(Message(TOPIC_EXCHANGE, b"new", b"not retained"))


# What it costs


async def test_many_values_take_little_memory_and_are_read_only_when_they_are_wanted(rig):
    async with rig:
        keys = await retain_many(rig, 10_000)
        await rig.fold()
        await rig.restart(hard=True)
        assert rig.broker.backpressure.retained < 25 * len(keys)
        assert rig.store.reads[rows.RETAINED_VALUE] == 0
        assert list(await values(rig, b"*.*.00007")) == [keys[7]]
        assert len(await values(rig, b"plant.042.#")) == 100
        assert rig.store.reads[rows.RETAINED_VALUE] == 101
        search, parts = rig.session.search_retained([b"#"]), []
        while not search.is_done:
            await search.load()
            parts.append(len(search.take()))
        assert (sum(parts), max(parts)) == (len(keys), PART)
        assert len(core_of(rig).values._cache) < len(keys) / 4

        for pattern, most in ((b"plant.042.*", 600), (b"*.042.*", 600), (b"*.*.00007", 5000), (b"other.#", 100)):
            seeker = TopicSeeker([pattern])
            assert core_of(rig).index.walk(seeker, seeker.rewind(b""), PART, most)[1] is None


async def test_large_values_are_read_one_at_a_time(rig):
    async with rig:
        await retain_many(rig, 4, bytes(MIB))
        await rig.fold()
        search = rig.session.search_retained([b"#"])
        await search.load()
        assert len(search.take()) == rig.store.reads[rows.RETAINED_VALUE] == 1
        assert len(await read_all(search)) == 3
        await rig.until(lambda: not core_of(rig).values._just_read)
        assert not core_of(rig).values._cache


async def test_retaining_one_value_writes_little_and_the_log_stays_short(rig):
    async with rig:
        keys, chance, written = await retain_many(rig, 3000), random.Random(0), []
        await rig.fold()
        rig.store.has_tail = False  # so that each commit shows its own rows
        for _ in range(1500):
            before = sum(rig.store.written[kind] for kind in KINDS)
            retain(rig, chance.choice(keys), b"21.5")
            await rig.session.stored()
            written.append(sum(rig.store.written[kind] for kind in KINDS) - before)
        assert max(written) < 4 * KIB
        assert sum(written) / len(written) < 400
        assert await rig.bytes_in(rows.RETAINED_LOG) < 64 * KIB


async def test_a_publisher_must_leave_the_turn_to_others_after_a_few_values():
    async with Rig(None) as rig:
        for number in range(200):
            assert number > 50 or not rig.broker.workload.is_heavy
            retain(rig, b"%d" % number, b"1")
        assert rig.broker.workload.is_heavy


async def test_many_subscribers_share_reads_and_take_turns(rig):
    async with rig:
        keys = await retain_many(rig, 2000)
        await rig.restart()
        turns, given = 0, []

        async def count_turns():
            nonlocal turns
            while True:
                await asyncio.sleep(0)
                turns += 1

        async def subscribe():
            search = rig.session.search_retained([b"#"])
            search.on_taken = lambda _: given.append(turns)
            return len(await read_all(search))

        counting = asyncio.create_task(count_turns())
        assert await asyncio.gather(*(subscribe() for _ in range(20))) == [len(keys)] * 20
        counting.cancel()
        assert max(map(given.count, set(given))) <= 8 * PART
        assert rig.store.reads[rows.RETAINED_VALUE] == len(keys)


@pytest.mark.parametrize("cause", ["expired", "vhost deleted"])
async def test_many_values_go_a_part_at_a_time_and_leave_no_rows(rig, cause):
    async with rig:
        await retain_many(rig, 3000, ttl_ms=1_000_000)
        if cause == "expired":
            rig._skipped += 2000
            core_of(rig).drop_expired()
        else:
            clearing = asyncio.create_task(rig.broker.admin("/").clear_retained())
            await asyncio.sleep(0)
        assert 2000 < rig.session.retained_count() < 3000
        await rig.until(lambda: not rig.session.retained_count())
        assert cause == "expired" or await clearing == 3000
        await rig.stored()
        assert (rig.broker.drops.by_cause[cause], rig.broker.backpressure.retained) == (3000, 0)
        assert await rig.rows(rows.RETAINED_VALUE) == await rig.rows(rows.RETAINED_LEAF) == {}


# While the values change


@pytest.mark.parametrize("is_being_read", [False, True])
async def test_a_search_gives_no_value_that_a_live_message_has_overtaken(rig, is_being_read):
    async with rig:
        keys = await retain_many(rig, 5)
        await rig.restart()
        rig.session.subscribe_live(TOPIC_EXCHANGE, b"#", lambda _: True)
        rig.session.publish(Message(TOPIC_EXCHANGE, keys[2], b"so that its route is cached"))
        subscriber = rig.session.search_retained([b"#"])
        shovel = rig.session.search_retained([b"#"], is_subscriber=False)
        loading = asyncio.create_task(subscriber.load())
        for _ in range(2 * is_being_read):
            await asyncio.sleep(0)
        retain(rig, keys[0], b"newer")
        retain(rig, keys[1], b"")
        rig.session.publish(Message(TOPIC_EXCHANGE, keys[2], b"newer, and not retained"))
        rig.session.publish(Message("amq.direct", keys[3], b"elsewhere"))
        later = rig.session.search_retained([b"#"])
        await loading
        assert [each.key for each in await read_all(subscriber)] == keys[3:]
        assert [each.key for each in await read_all(shovel)] == keys[2:]
        assert [each.body for each in await read_all(later)] == [b"newer", b"old", b"old", b"old"]
        assert (rig.broker.drops.by_cause["superseded"], rig.broker.drops.by_cause["damaged"]) == (1, 0)
        assert not core_of(rig).subscribers


async def test_a_copy_goes_on_after_crashes_with_no_value_skipped_repeated_or_late(rig):
    async with rig:
        keys = await retain_many(rig, 8 * PART, persistent=True)
        await rig.restart()
        rig.declare()
        rig.session.bind(Binding(TOPIC_EXCHANGE, "q", b"#"))
        rig.session.bind(Binding("amq.fanout", TOPIC_EXCHANGE, to_exchange=True))
        rig.session.copy_retained("q", RetainedCopy(b"", (b"#",), is_subscriber=True))
        for exchange, key in ((TOPIC_EXCHANGE, keys[-1]), ("amq.fanout", keys[-2])):
            rig.session.publish(Message(exchange, key, b"live", persistent=True))
            await rig.session.stored()
            assert rig.depth() < len(keys) - 2
            await rig.restart(hard=True)
        retain(rig, keys[-3], b"live", persistent=True)
        await rig.until(lambda: not core_of(rig).filling)
        await rig.restart()
        collector = Collector()
        rig.session.subscribe("q", collector, ConsumeOptions(auto_ack=True))
        await rig.until(lambda: not rig.depth())
        found = sorted((entry.message.key, entry.message.body) for entry in collector.entries)
        assert found == [(key, b"live" if key in keys[-3:] else b"old") for key in keys]
        assert not core_of(rig).filling


@pytest.mark.parametrize("how", ["cancelled", "deleted"])
async def test_a_copy_ends_with_its_subscription_or_its_queue(rig, how):
    async with rig:
        await retain_many(rig, 3 * PART)
        rig.declare()
        await rig.stored()
        records = len(await rig.rows(rows.RECORD))
        rig.session.copy_retained("q", RetainedCopy(b"name", (b"#",), is_subscriber=True))
        rig.session.cancel_retained_copy("q", b"name") if how == "cancelled" else rig.session.delete_queue("q")
        await rig.until(lambda: not core_of(rig).filling)
        await rig.stored()
        assert how == "deleted" or rig.depth() <= PART
        assert (core_of(rig).subscribers, len(await rig.rows(rows.RECORD))) == (0, records - (how == "deleted"))


# Between sites


async def test_sites_compare_by_ranges_and_only_what_differs_is_offered_and_sent():
    class Receiver:
        offered = 0

        async def differs(self, *asked):
            return retained_comparison.differs(core_of(theirs), [b"plant.#"], *asked)

        async def lacking(self, offer):
            self.offered += len(offer)
            return retained_comparison.lacking(core_of(theirs), [b"plant.#"], offer)

    async def send(messages):
        sent.extend((each.key, each.body) for each in messages)

    async with Rig(None) as ours, Rig(None) as theirs:
        for rig in (ours, theirs):
            core_of(rig).keeps_tombstones = True
            keys = await retain_many(rig, 4000, version=(5, "a"))
        for rig, key, body in ((ours, keys[1], b"newer"), (ours, keys[2], b""), (theirs, keys[3], b"their own")):
            retain(rig, key, body)
        retain(ours, b"private", b"outside the pattern")
        retain(ours, keys[4], b"not allowed")
        await ours.restart()
        receiver, sent = Receiver(), []
        await retained_comparison.compare(core_of(ours), [b"plant.#"], keys[4].__ne__, receiver, send)
        assert sent == [(keys[1], b"newer"), (keys[2], b"")]
        assert receiver.offered <= retained_comparison.MOST_OFFERED
        assert ours.store.reads[rows.RETAINED_VALUE] == 2


@pytest.mark.parametrize("is_swept", [False, True])
async def test_an_expired_value_stays_as_a_clear_only_where_an_older_one_could_come_back(rig, is_swept):
    class Receiver:
        async def differs(self, *asked):
            return True

        async def lacking(self, offer):
            return list(range(len(offer)))

    async def send(messages):
        sent.extend((each.key, each.body, each.version) for each in messages)

    lives = {b"alone": [100], b"renewed": [100, 100], b"for ever": [None, 100, 200], b"longer": [5000, 100]}
    async with rig:
        for key, seconds in lives.items():
            for clock, each in enumerate(seconds):
                retain(rig, key, b"value", version=(clock, "a"), ttl_ms=each * 1000 if each else -1)
        await rig.restart()
        retained, sent = core_of(rig), []
        retained.keeps_tombstones = True
        rig._skipped += 1000
        if is_swept:
            retained.drop_expired()
            assert retained_comparison.lacking(retained, [b"#"], [(b"for ever", (0, "a"))]) == []
        await retained_comparison.compare(retained, [b"#"], bool, Receiver(), send)
        assert sent == [(b"for ever", b"", (2, "a")), (b"longer", b"", (1, "a"))]
        retained.drop_expired()
        assert (await values(rig), retained.index.count, rig.broker.drops.by_cause["expired"]) == ({}, 2, 4)
        await rig.skip(31 * 86_400)
        retained.drop_expired()
        await rig.stored()
        assert await rig.rows(rows.RETAINED_VALUE) == {}
