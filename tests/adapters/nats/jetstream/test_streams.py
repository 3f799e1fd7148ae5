"""Streams and publishing, alike on crossdock and nats-server."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime

import pytest
from nats.js.errors import NoStreamResponseError

from tests.adapters.nats.jetstream.client import (
    PATIENCE,
    call,
    connect,
    fetch,
    fill,
    filled,
    numbers,
    reaches,
    refusal,
    until,
)
from tests.adapters.nats.server.raw import Raw


async def held(js, name):
    state = (await js.stream_info(name)).state
    return state.messages, state.first_seq, state.last_seq


async def test_a_stream_is_created_listed_updated_and_deleted(server, name):
    async with connect(server) as js:
        before = await js.account_info()
        asked = {"name": name, "subjects": [f"{name}.a.*"], "description": "größe", "max_msgs": 9, "max_age": 60}
        made = await js.add_stream(**asked)
        config = made.config
        assert (config.subjects, config.description, config.max_msgs) == ([f"{name}.a.*"], "größe", 9)
        assert (config.max_age, config.duplicate_window, config.max_bytes) == (60, 60, -1)
        assert (config.retention, config.storage, config.discard) == ("limits", "file", "old")
        assert abs((datetime.now(UTC) - made.created).total_seconds()) < 300
        assert await held(js, name) == (0, 0, 0)
        assert (await js.add_stream(**asked)).config == config
        assert (await refusal(js.add_stream(**asked | {"max_msgs": 8}))).err_code == 10058
        assert (await refusal(js.add_stream(name=f"{name}x", subjects=[f"{name}.*.b"]))).err_code == 10065

        await js.publish(f"{name}.a.1", b"x")
        account = await js.account_info()
        assert account.streams == before.streams + 1 and account.storage > 0
        assert await js.find_stream_name_by_subject(f"{name}.>") == name
        assert name in (await call(js, "STREAM.NAMES"))["streams"]
        assert config in [info.config for info in await js.streams_info()]
        assert not (await call(js, "STREAM.NAMES", {"subject": f"{name}.b"}))["streams"]

        await js.update_stream(config, subjects=[f"{name}.b"], max_msgs=1)
        assert (await js.publish(f"{name}.b", b"y")).seq == 2
        assert await held(js, name) == (1, 2, 2)
        with pytest.raises(NoStreamResponseError):
            await js.publish(f"{name}.a.1", b"x")

        assert await js.delete_stream(name)
        for work in (js.stream_info(name), js.delete_stream(name), js.update_stream(config), js.purge_stream(name)):
            assert (await refusal(work)).err_code == 10059
        assert (await js.add_stream(name=name)).config.subjects == [name]
        assert (await js.publish(name)).seq == 1


async def test_a_wrong_configuration_gets_its_error_number(server, name):
    async with connect(server) as js:
        for config, number in [
            ({"name": "other"}, 10056),
            ({"subjects": ["a..b"]}, 10052),
            ({"subjects": [name, name]}, 10052),
            ({"subjects": ["$JS.API.>"]}, 10052),
            ({"max_age": 5}, 10052),
            ({"max_age": 10**9, "duplicate_window": 10**10}, 10052),
            ({"num_replicas": 3}, 10074),
            ({"max_msgs": "many"}, 10025),
        ]:
            answer = await call(js, f"STREAM.CREATE.{name}", {"name": name} | config)
            assert answer["error"]["err_code"] == number, config
            assert answer["type"] == "io.nats.jetstream.api.v1.stream_create_response"
        assert (await call(js, f"STREAM.CREATE.{name}", b"{"))["error"]["err_code"] == 10025
        assert (await refusal(js.stream_info(name))).err_code == 10059


async def test_messages_are_got_deleted_and_purged(server, name):
    async with filled(server, name, "ababababc") as js:
        await js.publish(f"{name}.c", b"\xff", headers={"Colour": "red"})
        last = await js.get_msg(name, 10)
        assert (last.subject, last.seq, last.data, last.headers) == (f"{name}.c", 10, b"\xff", {"Colour": "red"})
        assert (await js.get_last_msg(name, f"{name}.a")).seq == 7
        assert (await js.get_msg(name, 3, subject=f"{name}.b", next=True)).seq == 4
        assert (await refusal(js.get_last_msg(name, f"{name}.z"))).err_code == 10037

        assert await js.delete_msg(name, 7)
        assert (await refusal(js.get_msg(name, 7))).err_code == 10037
        assert (await refusal(js.delete_msg(name, 7))).err_code == 10043
        state = (await call(js, f"STREAM.INFO.{name}", {"subjects_filter": ">", "deleted_details": True}))["state"]
        assert state["subjects"] == {f"{name}.a": 3, f"{name}.b": 4, f"{name}.c": 2}
        assert (state["deleted"], state["num_deleted"]) == ([7], 1)

        assert (await call(js, f"STREAM.PURGE.{name}", {"seq": 3}))["purged"] == 2
        assert (await call(js, f"STREAM.PURGE.{name}", {"filter": f"{name}.b", "keep": 1}))["purged"] == 2
        assert await held(js, name) == (5, 3, 10)
        await js.purge_stream(name, keep=2)
        assert await held(js, name) == (2, 9, 10)
        await js.purge_stream(name)
        assert await held(js, name) == (0, 11, 10)
        assert (await js.publish(f"{name}.a")).seq == 11


async def test_limits_remove_old_messages_or_refuse_new_ones(server, name):
    async with filled(server, name, "aaa", max_msgs=3, max_msg_size=100, discard="new") as js:
        full = await refusal(js.publish(f"{name}.a"))
        assert (full.err_code, full.description) == (10077, "maximum messages exceeded")
        config = (await js.stream_info(name)).config.evolve(discard="old", max_msgs=-1, max_bytes=1000)
        await js.update_stream(config)
        assert (await refusal(js.publish(f"{name}.a", bytes(101)))).err_code == 10054
        await fill(js, name, "a" * 50, padding=90)
        state = (await js.stream_info(name)).state
        assert 800 < state.bytes <= 1000 and state.last_seq == 53
        await js.update_stream(config, max_age=0.1, duplicate_window=0.1, deny_purge=True, deny_delete=True)
        await until(lambda: held(js, name), lambda found: found == (0, 54, 53))
        assert (await refusal(js.purge_stream(name))).err_code == 10110
        assert (await refusal(js.delete_msg(name, 1))).err_code == 10057
        assert (await refusal(js.update_stream(config))).err_code == 10052


async def test_a_repeated_id_is_acknowledged_but_not_stored(server, name):
    async with filled(server, name, "a") as js:
        acks = [
            await js.publish(f"{name}.{key}", key.encode(), headers={"Nats-Msg-Id": id})
            for key, id in ("a1", "a2", "b1")
        ]
        assert [(ack.stream, ack.seq, bool(ack.duplicate)) for ack in acks] == [
            (name, 2, False),
            (name, 3, False),
            (name, 2, True),
        ]
        await js.nc.publish(f"{name}.a", headers={"Nats-Msg-Id": "2"})
        await js.nc.publish(f"{name}.a")
        assert (await js.publish(f"{name}.a")).seq == 5
    async with filled(server, name + "x", duplicate_window=0.1) as js:
        await js.publish(f"{name}x.a", headers={"Nats-Msg-Id": "1"})
        ack = await until(lambda: js.publish(f"{name}x.a", headers={"Nats-Msg-Id": "1"}), lambda ack: not ack.duplicate)
        assert ack.seq == 2


async def test_a_publish_is_stored_only_if_its_expectations_hold(server, name):
    async with filled(server, name, "ab") as js:

        def publish(key, **expected):
            headers = {f"Nats-{header.replace('_', '-')}": str(value) for header, value in expected.items()}
            return js.publish(f"{name}.{key}", headers=headers)

        assert (await refusal(publish("a", Expected_Stream="other"))).err_code == 10060
        wrong = await refusal(publish("a", Expected_Last_Sequence=1))
        assert (wrong.err_code, wrong.description) == (10071, "wrong last sequence: 2")
        assert (await publish("a", Expected_Stream=name, Expected_Last_Sequence=2, Msg_Id="x")).seq == 3
        retry = await publish("a", Expected_Last_Sequence=2, Msg_Id="x")
        assert (retry.seq, retry.duplicate) == (3, True)
        assert (await refusal(publish("a", Expected_Last_Msg_Id="y", Msg_Id="z"))).err_code == 10070
        assert (await publish("a", Expected_Last_Msg_Id="x", Msg_Id="z")).seq == 4
        assert (await refusal(publish("b", Expected_Last_Subject_Sequence=4))).description == "wrong last sequence: 2"
        assert (await publish("b", Expected_Last_Subject_Sequence=2)).seq == 5
        assert (await publish("c", Expected_Last_Subject_Sequence=0)).seq == 6
        assert (await refusal(publish("c", Expected_Last_Subject_Sequence=0))).err_code == 10071
        assert (await refusal(publish("a", Rollup="all"))).err_code == 10111
        await js.nc.publish(f"{name}.a", headers={"Nats-Expected-Last-Sequence": "1"})
        assert (await publish("a")).seq == 7


async def test_subscribers_hear_what_a_stream_takes_and_no_ack_leaves_the_answer_to_them(server, name):
    async with filled(server, name) as js:
        listener = await js.nc.subscribe(f"{name}.a")
        await js.publish(f"{name}.a", b"1")
        heard = await listener.next_msg(PATIENCE)
        assert heard.data == b"1" and heard.reply

        async def answer(request):
            await request.respond(b"pong")

        await js.add_stream(name=f"{name}x", no_ack=True)
        await js.nc.subscribe(f"{name}x", cb=answer)
        assert (await js.nc.request(f"{name}x", b"ping", PATIENCE)).data == b"pong"
        await until(lambda: held(js, f"{name}x"), lambda found: found == (1, 1, 1))


def test_each_answer_goes_to_the_subscriptions_that_match_its_subject_at_that_time(jetstream_site, name):
    with closing(Raw(jetstream_site.port("nats"))) as client:
        config = json.dumps({"name": name, "subjects": [name]}).encode()
        client.ask(b"PUB $JS.API.STREAM.CREATE.%b unheard %d\r\n%b\r\n" % (name.encode(), len(config), config))

        def sids(reply, before=b""):
            heard = client.ask(before + b"PUB %b %b 0\r\n\r\n" % (name.encode(), reply))
            return sorted(re.findall(rb"MSG \S+ (\d) ", heard + client.ask(b"PUB unheard 0\r\n\r\n")))

        assert sids(b"in.a", b"SUB in.* 1\r\n") == sids(b"in.b") == [b"1"]
        assert sids(b"in.b.c") == sids(b"inn.b") == []
        assert sids(b"in.c", b"SUB in.c 2\r\n") == [b"1", b"2"]
        assert sids(b"in.d") == [b"1"]
        assert sids(b"in.c") == [b"1", b"2"]
        assert sids(b"in.c", b"UNSUB 2\r\n") == [b"1"]
        assert sids(b"in.d", b"UNSUB 1\r\n") == []


async def test_acknowledgements_in_a_row_each_reach_their_own_consumer_and_message(server, name):
    async with filled(server, name, "aaa") as js:
        for durable in ("d", "dd"):
            await js.add_consumer(name, durable_name=durable, ack_wait=600)
        short, long = await fetch(js, name, "d", 3), await fetch(js, name, "dd", 3)
        for message in (short[0], short[2], long[0], long[1]):
            await message.ack()
        await long[2].nak()
        assert numbers(await fetch(js, name, "dd", 1)) == [3]
        assert (await reaches(js, name, "d", num_ack_pending=1)).ack_floor.stream_seq == 1
        await js.delete_consumer(name, "dd")
        await js.add_consumer(name, durable_name="dd", ack_wait=600)
        for message in await fetch(js, name, "dd", 3):
            await message.ack()
        await reaches(js, name, "dd", num_ack_pending=0)
