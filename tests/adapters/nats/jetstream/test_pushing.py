"""Push and ordered consumers, alike on crossdock and nats-server."""

import asyncio
import os
import subprocess
import time
from pathlib import Path

import pytest
from nats.js.api import ConsumerConfig

from tests.adapters.nats.jetstream.client import (
    PATIENCE,
    call,
    connect,
    fill,
    filled,
    flushed,
    numbers,
    pull,
    reaches,
    status,
    take,
    until,
)
from tests.support.install import UnavailableError
from tests.support.node import node_modules

HERE = Path(__file__).parent


async def test_a_durable_subscription_waits_for_its_client(server, name):
    async with filled(server, name, "aba") as js:
        async with connect(server) as first:
            subscription = await first.subscribe(f"{name}.a", durable="d")
            for message in await take(subscription, 2):
                await message.ack_sync(PATIENCE)
            assert (await js.consumer_info(name, "d")).push_bound
            assert status(*await take(await pull(js, name, "d", b""), 1)) == "409 Consumer is push based"
        await reaches(js, name, "d", push_bound=None)
        await fill(js, name, "aa", first=4)
        await reaches(js, name, "d", num_pending=2, num_ack_pending=0)
        messages = await take(await js.subscribe(f"{name}.a", durable="d"), 2)
        assert [(int(each.data), each.metadata.num_delivered) for each in messages] == [(4, 1), (5, 1)]


async def test_a_regular_subscription_ends_with_its_client(server, name):
    async with filled(server, name, "a") as js:
        async with connect(server) as other:
            await js.subscribe(f"{name}.a", inactive_threshold=600)
            inbox = await other.nc.subscribe(other.nc.new_inbox())
            await other.add_consumer(name, deliver_subject=inbox.subject, inactive_threshold=0.1)
            assert numbers(await take(inbox, 1)) == [1]
            assert len(await js.consumers_info(name)) == 2
        await js.add_consumer(name, durable_name="unused", inactive_threshold=0.1)
        [left] = await until(lambda: js.consumers_info(name), lambda found: len(found) == 1)
        assert left.push_bound


async def test_a_group_shares_the_work_and_takes_over_from_a_member_that_left(server, name):
    async with filled(server, name) as js, connect(server) as other:
        seen = asyncio.Queue()

        async def join(context, who):
            async def note(message):
                seen.put_nowait((who, message))

            config = ConsumerConfig(ack_wait=600)
            await context.subscribe(f"{name}.a", queue="workers", cb=note, manual_ack=True, config=config)
            await flushed(context)

        await join(js, "stays")
        await join(other, "leaves")
        await fill(js, name, "a" * 60)
        first = [await asyncio.wait_for(seen.get(), PATIENCE) for _ in range(60)]
        assert sorted(numbers(message for _, message in first)) == list(range(1, 61))
        abandoned = {message.data for who, message in first if who == "leaves"}
        assert 0 < len(abandoned) < 60
        for who, message in first:
            if who == "stays":
                await message.ack()
        await other.nc.close()
        info = await reaches(js, name, "workers", num_ack_pending=len(abandoned))
        await js.add_consumer(name, info.config, ack_wait=0.2)
        while abandoned:
            abandoned.discard((await asyncio.wait_for(seen.get(), PATIENCE))[1].data)


async def test_without_a_group_each_subscriber_gets_a_copy_up_to_its_own_limit(server, name):
    async with filled(server, name) as js, connect(server) as other:
        limited, unlimited = await other.nc.subscribe(f"to.{name}"), await js.nc.subscribe(f"to.{name}")
        await limited.unsubscribe(limit=2)
        await flushed(other)
        await js.add_consumer(name, deliver_subject=f"to.{name}")
        await fill(js, name, "aaaa")
        assert numbers(await take(unlimited, 4)) == [1, 2, 3, 4]
        await flushed(other)
        assert other.nc.stats["in_msgs"] == 2


async def test_an_idle_consumer_sends_heartbeats_and_headers_only_sends_sizes(server, name):
    async with filled(server, name, "a") as js:
        inbox = await js.nc.subscribe(js.nc.new_inbox())
        await js.add_consumer(name, deliver_subject=inbox.subject, idle_heartbeat=0.1, headers_only=True)
        message = await until(lambda: inbox.next_msg(PATIENCE), lambda found: found.reply)
        assert (message.subject, message.data, message.headers) == (f"{name}.a", b"", {"Nats-Msg-Size": "1"})
        for beat in await take(inbox, 2):
            assert status(beat) == "100 Idle Heartbeat"
            assert (beat.headers["Nats-Last-Consumer"], beat.headers["Nats-Last-Stream"]) == ("1", "1")


async def test_flow_control_stalls_a_client_until_it_answers(server, name):
    async with filled(server, name) as js:
        await fill(js, name, "a" * 100, padding=60_000)
        inbox = await js.nc.subscribe(js.nc.new_inbox())
        options = {"idle_heartbeat": 0.1, "flow_control": True, "ack_policy": "none"}
        await js.add_consumer(name, durable_name="d", deliver_subject=inbox.subject, **options)
        got, questions, stalls = [], [], []
        while len(got) < 100:
            message = await inbox.next_msg(PATIENCE)
            if message.data:
                got.append(int(message.data))
            elif status(message) == "100 FlowControl Request":
                questions.append(message.reply)
            elif stalled := message.headers.get("Nats-Consumer-Stalled"):
                assert stalled in questions
                stalls.append(len(got))
                await js.nc.publish(stalled)
        assert got == list(range(1, 101)) and stalls


async def test_an_ordered_consumer_replays_all_and_survives_its_deletion(server, name):
    async with filled(server, name) as js:
        await fill(js, name, "ab" * 400, padding=8000)
        subscription = await js.subscribe(f"{name}.b", ordered_consumer=True, idle_heartbeat=0.4)
        assert numbers(await take(subscription, 400)) == list(range(2, 801, 2))
        for info in await js.consumers_info(name):
            await call(js, f"CONSUMER.DELETE.{name}.{info.name}")  # one that the client gave up may be gone
        await fill(js, name, "ab", first=801)
        assert numbers(await take(subscription, 1)) == [802]
        await subscription.unsubscribe()


async def test_a_rate_limit_and_the_original_pace_slow_a_replay(server, name):
    async with filled(server, name) as js:
        await fill(js, name, "a" * 36, padding=100_000)
        began = time.monotonic()
        subscription = await js.subscribe(f"{name}.a", config=ConsumerConfig(rate_limit_bps=8 * 2_500_000))
        assert numbers(await take(subscription, 36)) == list(range(1, 37))
        assert time.monotonic() - began >= 0.35  # a second's worth may come at once

        await js.publish(f"{name}.b", b"1")
        await asyncio.sleep(0.3)
        await js.publish(f"{name}.b", b"2")
        began = time.monotonic()
        subscription = await js.subscribe(f"{name}.b", config=ConsumerConfig(replay_policy="original"))
        assert numbers(await take(subscription, 2)) == [1, 2]
        assert time.monotonic() - began >= 0.28


@pytest.mark.slow
def test_nats_js(server, name):
    try:
        node_modules(HERE)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    command = ["node", HERE / "nats_client.js", f"127.0.0.1:{server.port('nats')}", name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.stdout == "passed\n", result.stderr
