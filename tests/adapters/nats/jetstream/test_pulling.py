"""Pull consumers and acknowledgements, alike on crossdock and nats-server."""

import time
from datetime import timedelta

from nats.js.api import ConsumerConfig

from tests.adapters.nats.jetstream.client import (
    PATIENCE,
    SECOND,
    call,
    connect,
    create,
    fetch,
    fill,
    filled,
    numbers,
    pull,
    reaches,
    refusal,
    status,
    take,
    until,
)


async def test_a_durable_consumer_goes_on_where_its_last_client_stopped(server, name):
    async with filled(server, name, "abaabaa") as js:
        subscription = await js.pull_subscribe(f"{name}.a", "d")
        first, second = await subscription.fetch(2, PATIENCE)
        facts = second.metadata
        assert (second.subject, facts.stream, facts.consumer, facts.num_delivered) == (f"{name}.a", name, "d", 1)
        assert (facts.sequence.stream, facts.sequence.consumer, facts.num_pending) == (3, 2, 3)
        assert abs(facts.timestamp - (await js.get_msg(name, 3)).time) < timedelta(milliseconds=1)
        await first.ack_sync(PATIENCE)
        info = await reaches(js, name, "d", num_ack_pending=1, num_pending=3)
        assert (info.delivered.consumer_seq, info.delivered.stream_seq, info.ack_floor.consumer_seq) == (2, 3, 1)
        await second.ack_sync(PATIENCE)
    async with connect(server) as js:
        subscription = await js.pull_subscribe(f"{name}.a", "d")
        assert numbers(await subscription.fetch(10, PATIENCE)) == [4, 6, 7]
        waiting = await pull(js, name, "d", b"")
        await reaches(js, name, "d", num_waiting=1, num_pending=0)
        await fill(js, name, "ba", first=8)
        assert numbers(await take(waiting, 1)) == [9]


async def test_each_deliver_policy_starts_where_it_says(server, name):
    async with filled(server, name, "abc") as js:
        for key, number in zip("aab", b"456", strict=True):
            await js.publish(f"{name}.{key}", bytes([number]))
        fourth = (await js.get_msg(name, 4)).time
        third = (await js.get_msg(name, 3)).time
        cases = [
            ({"deliver_policy": "all"}, [1, 2, 3, 4, 5, 6]),
            ({"deliver_policy": "last"}, [6]),
            ({"deliver_policy": "last", "filter_subject": f"{name}.a"}, [5]),
            ({"deliver_policy": "new"}, []),
            ({"deliver_policy": "by_start_sequence", "opt_start_seq": 5}, [5, 6]),
            ({"deliver_policy": "by_start_sequence", "opt_start_seq": 99}, []),
            ({"deliver_policy": "by_start_time", "opt_start_time": third + (fourth - third) / 2}, [4, 5, 6]),
            ({"deliver_policy": "last_per_subject", "filter_subject": f"{name}.*"}, [3, 5, 6]),
        ]
        for number, (config, expected) in enumerate(cases):
            assert (await js.add_consumer(name, durable_name=f"c{number}", **config)).num_pending == len(expected)
        await fill(js, name, "a", first=7)
        for number, (config, expected) in enumerate(cases):
            assert numbers(await fetch(js, name, f"c{number}", len(expected) + 1)) == [*expected, 7], config


async def test_ack_policies_and_the_limit_on_messages_in_flight(server, name):
    async with filled(server, name, "a" * 6) as js:
        await js.add_consumer(name, durable_name="all", ack_policy="all", max_ack_pending=3)
        inbox = await pull(js, name, "all", {"batch": 6})
        messages = await take(inbox, 3)
        await reaches(js, name, "all", num_ack_pending=3, num_pending=3)
        await messages[1].ack()
        assert numbers(await take(inbox, 2)) == [4, 5]
        assert (await reaches(js, name, "all", num_ack_pending=3, num_pending=1)).ack_floor.stream_seq == 2

        await js.add_consumer(name, durable_name="none", ack_policy="none")
        assert numbers(await fetch(js, name, "none", 6)) == [1, 2, 3, 4, 5, 6]
        assert (await reaches(js, name, "none", num_ack_pending=0, num_pending=0)).ack_floor.stream_seq == 6


async def test_what_is_not_acknowledged_comes_again_up_to_the_cap(server, name):
    async with filled(server, name, "a") as js:
        await js.add_consumer(name, durable_name="d", ack_wait=0.1, max_deliver=3)
        began, inbox = time.monotonic(), await pull(js, name, "d", {"batch": 10})
        tries = await take(inbox, 3)
        assert time.monotonic() - began >= 0.19
        assert [(each.metadata.num_delivered, each.metadata.sequence.consumer) for each in tries] == [
            (1, 1),
            (2, 2),
            (3, 3),
        ]
        await reaches(js, name, "d", num_ack_pending=0)
        await fill(js, name, "a", first=2)
        assert numbers(await take(inbox, 1)) == [2]

        await js.add_consumer(
            name,
            durable_name="b",
            backoff=[0.05, 0.3],
            max_deliver=3,
            opt_start_seq=2,
            deliver_policy="by_start_sequence",
        )
        began = time.monotonic()
        assert numbers(await fetch(js, name, "b", 3)) == [2, 2, 2]
        assert time.monotonic() - began >= 0.34


async def test_nak_term_and_next(server, name):
    async with filled(server, name, "aaaa") as js:
        await js.add_consumer(name, durable_name="d", ack_wait=600)
        one, two, three = await fetch(js, name, "d", 3)
        await js.nc.request(two.reply, b"-NAK", PATIENCE)
        [again] = await fetch(js, name, "d", 1)
        assert (again.data, again.metadata.num_delivered) == (b"2", 2)
        await reaches(js, name, "d", num_redelivered=1)
        four = await js.nc.request(again.reply, b"+NXT", PATIENCE, old_style=True)
        assert four.data == b"4"
        await one.term()
        began = time.monotonic()
        await three.nak(delay=0.3)
        assert numbers(await fetch(js, name, "d", 1)) == [3]
        assert time.monotonic() - began >= 0.29
        assert (await reaches(js, name, "d", num_ack_pending=2)).ack_floor.stream_seq == 2


async def test_in_progress_starts_the_wait_anew(server, name):
    async with filled(server, name, "aa") as js:
        config = ConsumerConfig(durable_name="d", ack_wait=600)
        await js.add_consumer(name, config)
        began = time.monotonic()
        one, _ = await fetch(js, name, "d", 2)
        await take(await pull(js, name, "d", {"batch": 1, "expires": SECOND // 2}), 1)
        extended = time.monotonic()
        await js.nc.request(one.reply, b"+WPI", PATIENCE)
        await js.add_consumer(name, config, ack_wait=0.6)  # only now, so that no wait ends before the extension
        inbox, arrivals = await pull(js, name, "d", {"batch": 10}), {}
        while len(arrivals) < 2:
            arrivals.setdefault((await inbox.next_msg(PATIENCE)).data, time.monotonic())
        assert arrivals[b"1"] - extended >= 0.59 and arrivals[b"2"] - began >= 0.59


async def test_a_pull_request_is_answered_with_a_status(server, name):
    async with filled(server, name, "aa") as js:
        limits = {"max_batch": 10, "max_expires": 100 * SECOND, "max_bytes": 1000, "max_waiting": 1}
        config = {"durable_name": "d", "ack_policy": "explicit", "ack_wait": 600 * SECOND} | limits
        await call(js, f"CONSUMER.DURABLE.CREATE.{name}.d", {"stream_name": name, "config": config})

        async def answer(request, after=0):
            return (await take(await pull(js, name, "d", request), after + 1))[-1]

        assert status(await answer(b"11")) == "409 Exceeded MaxRequestBatch of 10"
        assert status(await answer({"expires": 101 * SECOND})).startswith("409 Exceeded MaxRequestExpires of ")
        assert status(await answer({"max_bytes": 1001})) == "409 Exceeded MaxRequestMaxBytes of 1000"
        assert status(await answer(b"{x")).startswith("400 Bad Request")
        assert status(await answer({"expires": SECOND, "idle_heartbeat": SECOND})).endswith("heartbeat value too large")
        too_small = await answer({"batch": 5, "max_bytes": 100}, after=1)
        assert status(too_small) == "409 Message Size Exceeds MaxBytes"
        assert too_small.headers["Nats-Pending-Messages"] == "4"
        partial = await answer({"batch": 5, "no_wait": True}, after=1)
        assert (status(partial), partial.headers["Nats-Pending-Messages"]) == ("408 Request Timeout", "4")
        assert status(await answer({"batch": 5, "no_wait": True})) == "404 No Messages"
        assert status(await answer({"batch": 5, "expires": SECOND // 20})) == "408 Request Timeout"

        waiting = await pull(js, name, "d", {"batch": 1, "expires": 99 * SECOND, "idle_heartbeat": SECOND // 10})
        for beat in await take(waiting, 2):
            assert (status(beat), beat.headers["Nats-Last-Stream"]) == ("100 Idle Heartbeat", "2")
        assert status(await answer({"batch": 1})) == "409 Exceeded MaxWaiting"
        await js.delete_consumer(name, "d")
        await until(lambda: waiting.next_msg(PATIENCE), lambda message: status(message) == "409 Consumer Deleted")


async def test_a_request_whose_client_has_left_swallows_nothing(server, name):
    async with filled(server, name) as js:
        await js.add_consumer(name, durable_name="d")
        await (await pull(js, name, "d", {"batch": 5})).unsubscribe()
        await fill(js, name, "a")
        [message] = await fetch(js, name, "d", 1)
        assert message.metadata.num_delivered == 1


async def test_a_consumer_follows_what_is_removed(server, name):
    async with filled(server, name, "ab" * 6) as js:
        await js.add_consumer(name, durable_name="d", filter_subject=f"{name}.a")
        await fetch(js, name, "d", 2)
        await js.delete_msg(name, 7)
        await reaches(js, name, "d", num_pending=3, num_ack_pending=2)
        assert numbers(await fetch(js, name, "d", 2)) == [5, 9]
        await js.purge_stream(name)
        await reaches(js, name, "d", num_pending=0, num_ack_pending=0)
        waiting = await pull(js, name, "d", b"2")
        await fill(js, name, "ba", first=13)
        assert numbers(await take(waiting, 1)) == [14]
        await js.delete_stream(name)
        assert status(await waiting.next_msg(PATIENCE)) == "409 Consumer Deleted"


async def test_consumers_are_listed_changed_and_deleted(server, name):
    async with filled(server, name, "a", max_consumers=3) as js:
        made = await js.add_consumer(name, durable_name="b", description="first")
        config = made.config
        assert (config.ack_wait, config.max_ack_pending, config.max_waiting, config.max_deliver) == (30, 1000, 512, -1)
        assert (await js.add_consumer(name, config)).created == made.created
        assert (await js.add_consumer(name, config, description="second")).config.description == "second"
        fixed = await refusal(js.add_consumer(name, config, deliver_policy="new"))
        assert (fixed.err_code, fixed.description) == (10012, "deliver policy can not be updated")
        await js.add_consumer(name, name="a", inactive_threshold=600, filter_subject=f"{name}.*")
        await js.add_consumer(name, durable_name="c")
        assert (await refusal(js.add_consumer(name, durable_name="d"))).err_code == 10026
        assert (await call(js, f"CONSUMER.NAMES.{name}", {"offset": 1}))["consumers"] == ["b", "c"]
        assert [(info.name, info.num_pending) for info in await js.consumers_info(name)] == [
            ("a", 1),
            ("b", 1),
            ("c", 1),
        ]
        assert await js.delete_consumer(name, "c")
        for work in (js.consumer_info(name, "c"), js.delete_consumer(name, "c")):
            assert (await refusal(work)).err_code == 10014
        assert (await js.stream_info(name)).state.consumer_count == 2
        assert (await refusal(js.consumer_info(f"{name}x", "c"))).err_code == 10059


async def test_a_wrong_consumer_gets_its_error_number(server, name):
    async with filled(server, name) as js:
        for config, number in [
            ({"deliver_policy": "by_start_sequence"}, 10094),
            ({"deliver_policy": "by_start_time"}, 10094),
            ({"deliver_policy": "last_per_subject"}, 10094),
            ({"opt_start_seq": 3}, 10094),
            ({"deliver_policy": "by_start_time", "opt_start_time": "noon"}, 10025),
            ({"flow_control": True}, 10089),
            ({"idle_heartbeat": SECOND}, 10088),
            ({"rate_limit_bps": 8}, 10086),
            ({"backoff": [1, 2], "max_deliver": 2}, 10116),
            ({"deliver_subject": "d.*"}, 10079),
            ({"deliver_subject": f"{name}.a"}, 10081),
            ({"deliver_subject": "d", "max_waiting": 3}, 10080),
            ({"deliver_subject": "d", "max_ack_pending": 3}, 10082),
            ({"deliver_subject": "d", "idle_heartbeat": 5}, 10083),
            ({"deliver_subject": "d", "flow_control": True}, 10108),
        ]:
            assert (await create(js, name, **config))["error"]["err_code"] == number, config
        assert (await js.stream_info(name)).state.consumer_count == 0
