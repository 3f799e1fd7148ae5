"""What JetStream's clients are told holds after a stop and after a crash."""

import asyncio
import json

import pytest

from tests.adapters.nats.jetstream.client import (
    PATIENCE,
    connect,
    fetch,
    fill,
    filled,
    flushed,
    numbers,
    reaches,
    refusal,
    take,
)
from tests.adapters.nats.server.raw import Raw
from tests.support import faults
from tests.support.faults import Faults
from tests.support.wait import wait_until


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site("", ("nats",), launcher=faults.LAUNCHER)


@pytest.mark.parametrize("hard", [False, True], ids=["stop", "kill"])
async def test_positions_pending_messages_counts_and_ids_survive(site, name, hard):
    async with filled(site, name, "ab" * 300, description="kept") as js:
        await js.publish(f"{name}.c", b"601", headers={"Nats-Msg-Id": "once"})
        made = await js.add_consumer(name, durable_name="d", filter_subject=f"{name}.a", ack_wait=600, max_deliver=3)
        await js.add_consumer(name, durable_name="last", deliver_policy="last_per_subject", filter_subject=f"{name}.*")
        await js.add_consumer(name, durable_name="pushed", deliver_subject=f"to.{name}", max_ack_pending=1)
        await js.add_consumer(name, name="regular", inactive_threshold=600)
        await js.add_consumer(name, durable_name="deleted")
        await fetch(js, name, "deleted", 5)
        await js.delete_consumer(name, "deleted")
        assert numbers(await fetch(js, name, "last", 1)) == [599]
        messages = await fetch(js, name, "d", 200)
        for message in messages[1:-1]:
            await message.ack()
        await messages[0].nak()
        assert numbers(await fetch(js, name, "d", 1)) == [1]
        site.restart(hard)
    async with connect(site) as js:
        assert (await js.stream_info(name)).config.description == "kept"
        assert [info.name for info in await js.consumers_info(name)] == ["d", "last", "pushed"]
        info = await js.consumer_info(name, "d")
        assert (info.config, info.created) == (made.config, made.created)
        assert (info.num_ack_pending, info.num_redelivered, info.num_pending) == (2, 1, 100)
        [following] = await fetch(js, name, "d", 1)
        assert (following.data, following.metadata.sequence.consumer) == (b"401", 202)
        await following.ack()
        await js.add_consumer(name, made.config, ack_wait=0.001, max_ack_pending=1)
        again = {}
        while len(again) < 2:
            [message] = await fetch(js, name, "d", 1)
            again.setdefault(int(message.data), message.metadata.num_delivered)
        assert again == {1: 3, 399: 2}
        assert numbers(await fetch(js, name, "last", 2)) == [600, 601]
        assert numbers(await take(await js.nc.subscribe(f"to.{name}"), 1)) == [1]
        repeat = await js.publish(f"{name}.c", headers={"Nats-Msg-Id": "once"})
        assert (repeat.seq, repeat.duplicate) == (601, True)
        assert (await js.publish(f"{name}.c", headers={"Nats-Expected-Last-Msg-Id": "once"})).seq == 602


async def test_a_stream_made_anew_has_none_of_the_old_ones_consumers(site, name):
    async with filled(site, name, "aaa") as js:
        await js.add_consumer(name, durable_name="d")
        await js.add_consumer(name, durable_name="e")
        await fetch(js, name, "d", 3)
        await js.delete_stream(name)
    async with filled(site, name, "a") as js:
        await js.add_consumer(name, durable_name="d")
    site.restart(hard=True)
    async with connect(site) as js:
        assert (await refusal(js.consumer_info(name, "e"))).err_code == 10014
        await reaches(js, name, "d", num_ack_pending=0, num_pending=1)


async def test_nothing_is_acknowledged_or_delivered_before_its_commit(site, name):
    async with filled(site, name, "a") as js, connect(site) as bystander:
        await js.add_consumer(name, durable_name="d")
        [message] = await fetch(js, name, "d", 1)
        tail, inbox = await js.subscribe(f"{name}.a", deliver_policy="new"), await js.nc.subscribe(js.nc.new_inbox())
        markers = await js.nc.subscribe(f"marker.{name}")
        signals = await bystander.nc.subscribe(f"signal.{name}")
        await flushed(bystander)
        with Faults(site).commits_held(b"unsynced") as held:
            for _ in range(2):
                await js.nc.publish(f"{name}.a", b"unsynced", inbox.subject, headers={"Nats-Msg-Id": "1"})
            await js.nc.publish(message.reply, b"+ACK", inbox.subject)
            await js.nc.publish(f"signal.{name}")
            await take(signals, 1)
            await asyncio.to_thread(held.wait_for_held_commit)
            await bystander.nc.publish(f"marker.{name}")
            await take(markers, 1)
            assert (inbox.pending_msgs, tail.pending_msgs) == (0, 0)
        stored, repeated, acknowledged = await take(inbox, 3)
        assert json.loads(stored.data) == {"stream": name, "seq": 2}
        assert json.loads(repeated.data)["duplicate"] and acknowledged.data == b""
        assert (await tail.next_msg(PATIENCE)).data == b"unsynced"


async def test_a_publisher_is_not_read_while_too_many_acknowledgements_wait(site, name):
    async with filled(site, name) as js:
        publisher, reply, count = Raw(site.port("nats")), b"r" * 2000, 1000
        publisher.ask(b"SUB %b 1\r\n" % reply)
        frame = b"PUB %b.a %b 4\r\nheld\r\n" % (name.encode(), reply)
        inbox, markers = await js.nc.subscribe(js.nc.new_inbox()), await js.nc.subscribe(f"marker.{name}")
        with Faults(site).commits_held(b"held") as held:
            sending = asyncio.create_task(asyncio.to_thread(publisher.send, frame * count))
            await asyncio.to_thread(held.wait_for_held_commit)
            for turn in range(50):  # in each the site could have read on
                if turn == 49:
                    await js.nc.publish(f"{name}.b", reply=inbox.subject)
                await js.nc.publish(f"marker.{name}")
                await take(markers, 1)
        assert json.loads((await inbox.next_msg(PATIENCE)).data)["seq"] < 600
        await sending
        assert publisher.ask().count(b'"seq"') == count
        publisher.close()


async def test_consumers_and_the_api_go_on_while_publishers_are_blocked(site, name):
    async with filled(site, name, "a") as js, connect(site) as publisher:
        await publisher.add_consumer(name, durable_name="d")
        offset = site.log_size()
        Faults(site).set_free_space(1 << 20)
        wait_until(lambda: "publishers are blocked" in site.log(offset))
        conditional = {"Nats-Expected-Last-Subject-Sequence": "0"}
        acks = [await publisher.publish_async(f"{name}.b", headers=headers) for headers in (conditional, None)]
        await publisher.stream_info(name)
        [message] = await fetch(js, name, "d", 1)
        await message.ack_sync(PATIENCE)
        await js.purge_stream(name)
        assert not any(ack.done() for ack in acks)
        Faults(site).set_free_space(None)
        assert [ack.seq for ack in await asyncio.wait_for(asyncio.gather(*acks), PATIENCE)] == [2, 3]


async def test_a_client_that_reads_nothing_holds_its_consumer_back_and_loses_nothing(site, name):
    async with filled(site, name) as js:
        await fill(js, name, "a" * 200, padding=100_000)
        reader = Raw(site.port("nats"), receive_buffer=4096)
        reader.ask(b"SUB to.%b 1\r\n" % name.encode())
        await js.add_consumer(name, durable_name="d", deliver_subject=f"to.{name}", ack_policy="none")
        for _ in range(30):
            assert (await js.consumer_info(name, "d")).num_pending > 50
        got = []
        while len(got) < 200:
            size = int(reader.file.readline().split()[-1])
            got.append(int(reader.file.read(size + 2)))
        assert got == list(range(1, 201))
        reader.close()
