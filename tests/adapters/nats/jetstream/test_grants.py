"""A stream lets no user read or write what it otherwise could not."""

import time

import pytest

from tests.adapters.nats.jetstream.client import (
    PATIENCE,
    call,
    connect,
    fetch,
    fill,
    flushed,
    numbers,
    pull,
    reaches,
    refusal,
    status,
    take,
    until,
)

ROUTES = """
vhosts: {lab: {}}
users:
  admin: {password: secret, role: admin, vhosts: [/, lab]}
  reader: {password: secret, read: "open*", subscribe: {subject: ["_INBOX.>", "shared.>"]}}
  colleague: {password: secret, read: "open*", subscribe: {subject: "_INBOX.>"}}
  writer: {password: secret, publish: {subject: "secret.>"}, subscribe: {subject: ["_INBOX.>", "shared.>"]}}
  owner: {password: secret, configure: "own*", write: "own*", read: "own*", subscribe: {subject: ["_INBOX.>", "own.>"]}}
  slow: {password: secret, rate: {deliver: 40/s}}
"""


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(ROUTES, ("nats",))


async def add(js, name, count=2):
    await js.add_stream(name=name, subjects=[f"{name}.>"])
    await fill(js, name, "a" * count)


async def test_a_stream_is_closed_to_a_user_without_a_right_to_it(site):
    async with connect(site, "admin") as admin, connect(site, "writer") as writer, connect(site, "lab:admin") as lab:
        await add(admin, "secret")
        await admin.add_consumer("secret", durable_name="d", ack_wait=600)
        [held] = await fetch(admin, "secret", "d", 1)
        assert (await writer.publish("secret.a", headers={"Nats-Msg-Id": "hidden"})).seq == 3
        wrong = await refusal(writer.publish("secret.a", headers={"Nats-Expected-Last-Msg-Id": "x"}))
        assert wrong.description == "wrong last msg ID"
        for stream in ("secret", "missing"):
            for work in (
                writer.stream_info(stream),
                writer.get_msg(stream, 1),
                writer.purge_stream(stream),
                writer.delete_msg(stream, 1),
                writer.delete_stream(stream),
                writer.add_stream(name=stream),
                writer.update_stream(name=stream),
                writer.add_consumer(stream, durable_name="e"),
                writer.consumer_info(stream, "d"),
                writer.consumers_info(stream),
                writer.delete_consumer(stream, "d"),
            ):
                assert (await refusal(work)).code == 403
        assert status(*await take(await pull(writer, "secret", "d", b""), 1)).startswith("403 ")
        assert status(await writer.nc.request(held.reply, b"+ACK", PATIENCE)).startswith("403 ")
        for outsider in (writer, lab):
            assert (await call(outsider, "STREAM.NAMES"))["streams"] == []
            assert (await outsider.account_info()).streams == 0
        assert (await refusal(lab.stream_info("secret"))).code == 404

        await admin.add_consumer("secret", durable_name="p", deliver_subject="shared.p")
        listeners = [await outsider.nc.subscribe("shared.p") for outsider in (writer, lab)]
        for outsider in (writer, lab):
            await flushed(outsider)
        assert not (await admin.consumer_info("secret", "p")).push_bound
        await take(await admin.nc.subscribe("shared.p"), 3)
        for outsider, listener in zip((writer, lab), listeners, strict=True):
            await flushed(outsider)
            assert listener.pending_msgs == 0
        await reaches(admin, "secret", "d", num_ack_pending=1, num_pending=2)


async def test_a_reader_reads_but_writes_and_removes_nothing(site):
    async with connect(site, "admin") as admin, connect(site, "reader") as reader, connect(site, "colleague") as other:
        await add(admin, "open")
        victim = await admin.nc.subscribe("commands.stop")
        await flushed(admin)
        assert numbers(await take(await reader.subscribe("open.a"), 2)) == [1, 2]
        made = await reader.add_consumer("open", durable_name="d")
        for work in (
            reader.purge_stream("open"),
            reader.delete_msg("open", 1),
            reader.delete_stream("open"),
            reader.add_consumer("open", deliver_subject="commands.stop"),
            reader.add_consumer("open", deliver_subject="shared.x"),
            other.delete_consumer("open", "d"),
            other.add_consumer("open", made.config, max_deliver=1),
        ):
            assert (await refusal(work)).code == 403
        for subject in ("STREAM.INFO.open", "CONSUMER.MSG.NEXT.open.d"):
            await reader.nc.publish(f"$JS.API.{subject}", reply="commands.stop")
        for headers in (None, {"Nats-Expected-Last-Sequence": "0"}, {"Nats-Expected-Last-Subject-Sequence": "0"}):
            await reader.nc.publish("open.a", reply=reader.nc.new_inbox(), headers=headers)
        await until(lambda: reader.nc.flush(PATIENCE), lambda _: len(reader.errors) == 3)
        assert all("permissions violation" in error for error in reader.errors)
        assert (await admin.stream_info("open")).state.last_seq == 2 and victim.pending_msgs == 0
        assert numbers(await fetch(other, "open", "d", 2)) == [1, 2]
        assert await reader.delete_consumer("open", "d")


async def test_a_stream_collects_only_what_its_maker_may_subscribe_to(site):
    async with connect(site, "owner") as owner:
        assert (await refusal(owner.add_stream(name="own", subjects=["own.a", "private.>"]))).code == 403
        assert (await refusal(owner.stream_info("own"))).code == 404
        config = (await owner.add_stream(name="own", subjects=["own.a"])).config
        assert (await refusal(owner.update_stream(config, subjects=[">"], max_msgs=1))).code == 403
        assert (await owner.stream_info("own")).config == config


async def test_a_users_delivery_rate_holds_for_consumers(site):
    async with connect(site, "slow") as slow:
        await add(slow, "paced", 60)
        began = time.monotonic()
        assert numbers(await take(await slow.subscribe("paced.a"), 60)) == list(range(1, 61))
        assert time.monotonic() - began >= 0.45
