"""Dead letters that wait: their order, their cost, and what frees them."""

import random

import pytest

from broker.model.settings import Binding, ExchangeSettings, ExchangeType, Overflow
from broker.model.stream_settings import StreamSettings
from broker.queues.subscription import ConsumeOptions
from broker.store import rows
from tests.broker.rig import KIB, MIB, Collector, Rig, message, number_of

FULL = {"max_length": 3, "overflow": Overflow.REJECT}


def declare_work(rig, **settings):
    """Whatever is published to amq.fanout dies in it at once, and goes to amq.topic under its own key."""
    rig.declare("work", True, **{"ttl_ms": 0, "dead_letter_exchange": "amq.topic", "at_least_once": True} | settings)


def declare_target(rig, name, key=None, **settings):
    rig.declare(name, **settings)
    rig.session.bind(Binding("amq.topic", name, (key or name).encode()))


async def kill(rig, numbers, key, **options):
    await rig.publish(numbers, key, exchange="amq.fanout", **options)
    await rig.until(lambda: not rig.depth("work"))
    await rig.stored()


def waiting(rig):
    return [(each.messages, each.reason) for each in rig.broker._vhosts["/"].dead_letters.waiting()]


async def arrivals(rig, queue, count):
    collector = Collector()
    subscription = rig.session.subscribe(queue, collector, ConsumeOptions(auto_ack=True))
    await rig.until(lambda: len(collector.entries) >= count, 0.05)
    subscription.close()
    return collector.numbers


async def test_the_reason_follows_what_is_missing():
    async with Rig(None) as rig:
        declare_work(rig, dead_letter_exchange="graveyard")
        await kill(rig, range(5), "k")
        assert waiting(rig) == [(5, "there is no exchange 'graveyard'")]
        rig.session.declare_exchange("graveyard", ExchangeSettings(ExchangeType.DIRECT))
        unbound = "no binding of exchange 'graveyard' leads the key 'k' to a queue"
        await rig.until(lambda: waiting(rig) == [(5, unbound)], 0.3)
        rig.declare("dead", **FULL)
        rig.session.bind(Binding("graveyard", "dead", b"k"))
        await rig.until(lambda: waiting(rig) == [(2, "queue 'dead' is full")], 0.3)
        assert await arrivals(rig, "dead", 5) == list(range(5))
        await rig.until(lambda: set(rig.broker._vhosts["/"].queues) == {"work", "dead"}, 0.3)
        await rig.assert_empty()


async def test_an_unbound_key_holds_up_no_other_and_is_not_overtaken_once_bound():
    async with Rig(None) as rig:
        declare_work(rig)
        declare_target(rig, "bound")
        await kill(rig, range(100), "unbound")
        await kill(rig, range(100, 110), "bound")
        assert await rig.drain("bound") == list(range(100, 110))
        declare_target(rig, "unbound")
        await kill(rig, range(110, 120), "unbound")
        assert await arrivals(rig, "unbound", 110) == [*range(100), *range(110, 120)]


async def test_one_full_target_keeps_a_letter_from_all_so_that_none_gets_it_twice():
    async with Rig(None) as rig:
        declare_work(rig)
        declare_target(rig, "small", "#", **FULL)
        declare_target(rig, "large", "#")
        await kill(rig, range(20), "k")
        assert rig.depth("large") == 3
        assert await arrivals(rig, "small", 20) == await rig.drain("large") == list(range(20))


async def test_live_messages_flow_and_fill_their_queue_while_dead_ones_wait():
    async with Rig(None) as rig:
        declare_work(rig, ttl_ms=None, **FULL)
        for number in range(10):
            await kill(rig, [number], "k", ttl_ms=0)
        await rig.publish(range(10, 13), "work")
        assert await rig.drain("work") == [10, 11, 12]
        assert waiting(rig)[0][0] == 10


@pytest.mark.parametrize("target", ["full", "unbound", "stream"])
async def test_waiting_takes_little_memory_and_no_reading_or_writing(tmp_path, target):
    async with Rig(tmp_path) as rig:
        declare_work(rig)
        if target == "full":
            declare_target(rig, "k", **FULL)
        elif target == "stream":
            rig.session.streams.declare("k", StreamSettings(max_length=3, discard_new=True))
            rig.session.bind(Binding("amq.topic", "k", b"k"))
        await kill(rig, range(2000), "k", size=8 * KIB, per_commit=100)
        await rig.until(lambda: rig.broker.backpressure.resident < MIB, 0.3)
        for _ in range(10):
            await rig.skip(0.3)
        await rig.stored()
        reads, commits = rig.store.reads.copy(), rig.broker.durable_commits
        for number in range(40):
            if target == "unbound":  # changes that give them no route
                rig.declare(f"passing-{number}", durable=False)
                rig.session.bind(Binding("amq.topic", f"passing-{number}", b"other"))
            await rig.skip(0.3)
            await rig.stored()
        assert rig.store.reads[rows.BLOCK] == reads[rows.BLOCK]
        assert rig.broker.durable_commits == commits
        assert waiting(rig)[0][0] == (2000 if target == "unbound" else 1997)


async def test_a_stream_takes_them_when_it_has_room_and_one_that_is_too_large_holds_up_none():
    async with Rig(None) as rig:
        declare_work(rig)
        stream = rig.session.streams.declare("log", StreamSettings(None, 3, None, True, None, KIB))
        rig.session.bind(Binding("amq.topic", "log", b"k"))
        await kill(rig, [99], "k", size=2 * KIB)
        await kill(rig, range(5), "k")
        await rig.until(lambda: waiting(rig) == [(3, "stream 'log' is full")], 0.3)
        await stream.purge(None, 0, None)
        await rig.until(lambda: waiting(rig) == [(1, "stream 'log' cannot hold a message of 2048 bytes")], 0.3)
        rig.session.streams.update("log", StreamSettings())
        await rig.until(lambda: not waiting(rig), 0.3)
        await rig.stored()
        assert [number_of(entry) for entry in (await stream.read(4)).entries] == [3, 4, 99]


async def test_a_target_that_drops_its_oldest_gets_a_backlog_as_fast_as_its_consumer_takes_it():
    async with Rig(None) as rig:
        declare_work(rig)
        await kill(rig, range(200), "k")
        declare_target(rig, "k", max_length=5)
        collector = Collector()
        subscription = rig.session.subscribe("k", collector, ConsumeOptions(prefetch=1))
        while len(collector.entries) < 200:
            await rig.until(lambda: subscription.held, 0.05)
            subscription.settle(list(subscription.held))
        assert collector.numbers == list(range(200))
        subscription.close()
        await kill(rig, range(200, 220), "k")
        await rig.until(lambda: not waiting(rig) and rig.depth("k") == 5, 0.3)
        assert +rig.broker.drops.by_cause == {"maxlen": 15}


async def test_a_live_subscriber_hears_new_ones_but_is_not_given_the_backlog():
    async with Rig(None) as rig:
        declare_work(rig)
        await kill(rig, range(5), "k")
        heard = []
        rig.session.subscribe_live("amq.topic", b"#", lambda letter: not heard.append(letter.body))
        await kill(rig, [5], "k")
        await rig.until(lambda: heard, 0.3)
        assert (heard, waiting(rig)[0][0]) == ([message(5).body], 5)


async def test_one_that_would_circle_for_ever_waits_for_another_target():
    async with Rig(None) as rig:
        declare_work(rig, dead_letter_exchange="amq.fanout")
        await kill(rig, [1], "k")
        assert waiting(rig) == [(1, "they would circle back to queue 'work' for ever")]
        rig.declare("witness", fanout=True)
        assert await arrivals(rig, "witness", 1) == [1]


async def test_a_binding_by_headers_frees_those_that_it_matches():
    async with Rig(None) as rig:
        declare_work(rig, dead_letter_exchange="amq.headers")
        for number in range(6):
            await kill(rig, [number], "k", added={"kind": "odd" if number % 2 else "even"}, amended=True)
        rig.declare("odd")
        rig.session.bind(Binding("amq.headers", "odd", arguments={"kind": "odd"}))
        assert await arrivals(rig, "odd", 3) == [1, 3, 5]


async def test_more_keys_than_are_remembered_are_still_freed():
    async with Rig(None) as rig:
        declare_work(rig)
        for number in range(1000):
            rig.session.publish(message(number, f"device.{number}", exchange="amq.fanout"))
        await kill(rig, [], "")
        declare_target(rig, "last", "device.999")
        assert await arrivals(rig, "last", 1) == [999]


async def test_they_outlast_a_queue_that_expires():
    async with Rig(None) as rig:
        declare_work(rig, unused_ms=60_000)
        await kill(rig, range(3), "k")
        await rig.until(lambda: not rig.session.has_queue("work"), 30)
        await rig.restart()
        declare_target(rig, "k")
        assert await arrivals(rig, "k", 3) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(8))
async def test_each_arrives_once_and_in_the_order_of_its_key_whatever_happens(seed):
    chance, sent, got = random.Random(seed), {"a": [], "b": []}, {"a": [], "b": []}
    async with Rig(None) as rig:
        declare_work(rig)
        for key in sent:
            rig.declare(key, **FULL)
        await rig.stored()
        for step in range(120):
            key, act = chance.choice("ab"), chance.choice(["kill", "kill", "take", "bind", "unbind", "wait", "crash"])
            if act == "kill":
                numbers = range(step * 100, step * 100 + chance.randrange(1, 30))
                sent[key] += numbers
                await rig.publish(numbers, key, exchange="amq.fanout", size=chance.choice([16, 8 * KIB]))
            elif act == "take":
                got[key] += map(number_of, (await rig.session.get(key, ConsumeOptions(auto_ack=True), 3))[1])
                await rig.stored()
            elif act == "crash":
                await rig.restart(hard=True)
            elif act == "wait":
                await rig.skip(0.3)
            else:
                getattr(rig.session, act)(Binding("amq.topic", key, key.encode()))
        collectors = {key: Collector() for key in sent}
        for key, collector in collectors.items():
            rig.session.bind(Binding("amq.topic", key, key.encode()))
            rig.session.subscribe(key, collector, ConsumeOptions(auto_ack=True))
        await rig.until(lambda: not (rig.depth("work") or waiting(rig) or rig.depth("a") or rig.depth("b")), 0.05)
        assert {key: got[key] + collectors[key].numbers for key in sent} == sent
        await rig.assert_empty()
