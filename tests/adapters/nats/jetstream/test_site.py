"""What only crossdock does: other protocols, the route file, links, and refusing what is not built."""

import asyncio
import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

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
from tests.adapters.nats.server.raw import Raw
from tests.support import amqp
from tests.support.mqtt import MqttClient

ROUTES = """
streams:
  plant.readings: {bind: [{exchange: amq.topic, topic: "sensors/#"}], max_age: 1d}
queues:
  full: {bind: [{exchange: amq.topic, key: crowded.a}], max_length: 1, overflow: reject}
"""
READINGS = "plant%2Ereadings"


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(ROUTES, ("nats", "mqtt", "amqp", "http"))


async def test_the_files_stream_replays_mqtt_from_ten_minutes_ago_and_cannot_be_changed(site):
    with MqttClient(site.port("mqtt")) as device:
        device.publish("sensors/boiler room/temp", b"21.5")
    async with connect(site) as js:
        assert await js.find_stream_name_by_subject("sensors.*.temp") == READINGS
        config = (await js.stream_info(READINGS)).config
        assert (sorted(config.subjects), config.max_age) == (["sensors", "sensors.>"], 86_400)
        assert "route file" in config.description
        start = datetime.now(UTC) - timedelta(minutes=10)
        await js.add_consumer(READINGS, durable_name="d", deliver_policy="by_start_time", opt_start_time=start)
        [message] = await fetch(js, READINGS, "d", 1)
        assert (message.subject, message.data) == ("sensors.boiler%20room.temp", b"21.5")
        await message.ack_sync(PATIENCE)
        ack = await js.publish("sensors.x", stream=READINGS)
        assert (ack.stream, ack.seq) == (READINGS, 2)
        assert (await js.add_stream(name=READINGS, subjects=["sensors.>"])).config == config
        changes = js.update_stream(config), js.delete_stream(READINGS), js.add_stream(name=READINGS, max_msgs=1)
        for work in changes:
            assert "route file" in (await refusal(work)).description

        await js.add_stream(name="mine", subjects=["sensors.mine"])
        assert (await js.publish("sensors.mine")).stream == "mine"
        assert (await js.publish("sensors.mine", stream=READINGS)).seq == 4


async def test_amqp_and_jetstream_see_each_others_streams(site, name):
    with amqp.channel(site) as channel:
        channel.queue_declare(name, durable=True, arguments={"x-queue-type": "stream", "x-max-age": "1h"})
        channel.queue_bind(name, "amq.topic", f"{name}.*")
    amqp.publish(site, f"{name}.a", [b"1"], exchange="amq.topic", headers={"colour": "red"})
    async with connect(site) as js:
        config = (await js.stream_info(name)).config
        assert (config.subjects, config.max_age) == ([f"{name}.*"], 3600)
        await js.publish(f"{name}.b", b"2")
        first, _ = await take(await js.subscribe(f"{name}.*"), 2)
        assert first.headers == {"colour": "red"}
        assert (await refusal(js.add_stream(name="full"))).err_code == 10058
        waiting = await js.pull_subscribe(f"{name}.*", "d")
        await waiting.fetch(2, PATIENCE)
        inbox = await pull(js, name, "d", b"")
        await reaches(js, name, "d", num_waiting=1)
        with amqp.channel(site) as channel:
            channel.basic_qos(prefetch_count=10)
            reading = channel.consume(name, arguments={"x-stream-offset": "first"}, inactivity_timeout=PATIENCE)
            assert [(body, facts.reply_to) for _, facts, body in (next(reading), next(reading))] == [
                (b"1", None),
                (b"2", None),
            ]
            channel.cancel()
            channel.queue_delete(name)
        assert status(await inbox.next_msg(PATIENCE)) == "409 Consumer Deleted"


async def test_another_protocol_loses_nothing_by_reusing_an_id(site, name):
    async with filled(site, name) as js:
        for key, body in ("a1", "a1", "b1", "a2", "a2", "b1"):
            amqp.publish(site, f"{name}.{key}", [body.encode()], "amq.topic", ids=["7"])
        assert (await js.publish(f"{name}.c", b"3", headers={"Nats-Msg-Id": "7"})).duplicate
        assert (await js.stream_info(name)).state.messages == 3
        stored = await take(await js.subscribe(f"{name}.*"), 3)
        assert [message.subject[-1] + message.data.decode() for message in stored] == ["a1", "b1", "a2"]


async def test_a_full_queue_on_the_same_subject_refuses_the_whole_publish(site):
    async with filled(site, "crowded", "a") as js:
        refused = await refusal(js.publish("crowded.a"))
        assert refused.err_code == 10077 and "queue" in refused.description
        assert (await js.stream_info("crowded")).state.last_seq == 1


async def test_status_shows_lag_and_counts_what_a_consumer_gives_up(site, name):
    def overview():
        return site.http("GET", "/v1/status").json()

    async with filled(site, name, "aabab") as js:
        before = overview()["drops"]
        await js.add_consumer(name, durable_name="d", filter_subject=f"{name}.a", max_deliver=1)
        one, two = await fetch(js, name, "d", 2)
        await one.nak()
        await two.term()
        await fill(js, name, "bba", first=6)

        def lags(found):
            [stream] = [each for each in found["streams"] if each["name"] == name]
            return [(reader["name"], reader["lag"]) for reader in stream["readers"]]

        drops = (await until(lambda: asyncio.to_thread(overview), lambda found: lags(found) == [("d", 2)]))["drops"]
        assert [drops[cause] - before.get(cause, 0) for cause in ("delivery_limit", "rejected")] == [1, 1]

        await js.add_consumer(name, durable_name="late")
        await js.update_stream(name=name, subjects=[f"{name}.>"], max_msgs=5)
        await reaches(js, name, "late", num_pending=5)
        assert overview()["drops"]["removed before it was read"] - before.get("removed before it was read", 0) == 3


@pytest.mark.parametrize(("added", "lost"), [(9, 2), (40, 9)])
async def test_what_a_consumer_with_a_filter_loses_to_retention_is_counted(site, name, added, lost):
    async def missed():
        return site.http("GET", "/v1/drops").json().get("removed before it was read", 0)

    async with filled(site, name, "abc" * 10, max_msgs=30) as js:
        before = await missed()
        await js.add_consumer(name, durable_name="d", filter_subject=f"{name}.a")
        await (await fetch(js, name, "d", 1))[0].ack_sync(PATIENCE)
        await fill(js, name, "b" * added, first=31)
        assert await until(missed, lambda count: count >= before + lost) == before + lost
        await fill(js, name, "a", first=31 + added)
        left = (await js.consumer_info(name, "d")).num_pending
        assert len(await fetch(js, name, "d", left)) == left
        assert await missed() - before == 10 - left


async def test_a_filters_count_stays_exact_over_a_long_stream_that_retention_trims(site, name):
    async with filled(site, name, "abc" * 700, max_msgs=2100) as js:
        made = await js.add_consumer(
            name, durable_name="d", filter_subjects=[f"{name}.a", f"{name}.c"], max_ack_pending=-1
        )
        assert made.num_pending == 1400
        assert [each.metadata.num_pending for each in await fetch(js, name, "d", 10)] == list(range(1399, 1389, -1))
        await fill(js, name, "b" * 300, first=2101)
        info = await js.consumer_info(name, "d")
        assert (info.num_pending, info.num_ack_pending) == (1200, 0)
        await js.purge_stream(name, subject=f"{name}.c")
        assert (await js.consumer_info(name, "d")).num_pending == 600
        await js.add_consumer(name, made.config, filter_subjects=[f"{name}.a", f"{name}.b"])
        assert numbers(await fetch(js, name, "d", 3)) == [301, 302, 304]
        assert (await js.consumer_info(name, "d")).num_pending == 1497
        await js.delete_msg(name, 2098)
        assert (await js.get_last_msg(name, f"{name}.a")).seq == 2095
        assert (await js.consumer_info(name, "d")).num_pending == 1496


async def test_what_is_not_built_is_refused_by_name(site, name):
    async with filled(site, name) as js:
        for setting, value in {
            "retention": "workqueue",
            "storage": "memory",
            "num_replicas": 3,
            "max_msgs_per_subject": 1,
            "mirror": {"name": name},
            "sources": [{"name": name}],
            "republish": {"dest": "x"},
            "placement": {"cluster": "x"},
            "compression": "s2",
            "first_seq": 5,
            "sealed": True,
            "allow_direct": True,
            "allow_rollup_hdrs": True,
            "invented_later": 1,
        }.items():
            for verb, stream in (("CREATE", "new"), ("UPDATE", name)):
                error = (await call(js, f"STREAM.{verb}.{stream}", {"name": stream, setting: value}))["error"]
                assert setting in error["description"] and "not supported" in error["description"]
        for setting, value in {
            "sample_freq": "10%",
            "pause_until": "2040-01-01T00:00:00Z",
            "priority_groups": ["a"],
            "ack_policy": "flow_control",
            "num_replicas": 3,
        }.items():
            assert setting in (await create(js, name, **{setting: value}))["error"]["description"]
        for subject in (f"STREAM.SNAPSHOT.{name}", f"DIRECT.GET.{name}", f"CONSUMER.PAUSE.{name}.d", "STREAM.INFO"):
            assert subject in (await call(js, subject))["error"]["description"]
        for header in ("Nats-TTL", "Nats-Batch-Id", "Nats-Incr", "Nats-Expected-Last-Subject-Sequence-Subject"):
            assert header in (await refusal(js.publish(f"{name}.a", headers={header: "1"}))).description
        await js.add_consumer(name, durable_name="d")
        assert "min_pending" in status(*await take(await pull(js, name, "d", {"min_pending": 1}), 1))
        assert "not supported" in (await refusal(js.create_key_value(bucket="b"))).description
        assert (await js.stream_info(name)).state.last_seq == 0

        for action, consumer, number in (("create", "d", 10148), ("update", "e", 10149)):
            request = {"stream_name": name, "config": {"durable_name": consumer}, "action": action}
            assert (await call(js, f"CONSUMER.CREATE.{name}.{consumer}", request))["error"]["err_code"] == number


async def test_bad_input_gets_an_error_and_harms_nothing(site, name):
    async with filled(site, name, "a") as js:
        await js.add_consumer(name, durable_name="d", ack_wait=600)
        [message] = await fetch(js, name, "d", 1)
        calls = [f"STREAM.{verb}.{name}" for verb in ("CREATE", "UPDATE", "INFO", "PURGE", "MSG.GET", "MSG.DELETE")]
        bodies = [
            b"{",
            b"[]",
            b"7",
            b"\xff",
            b'{"a":' * 5000,
            b" " * 70_000,
            b'{"seq":-1}',
            b'{"seq":1e99}',
            b'{"seq":"\\ud800"}',
        ]
        for subject in [*calls, "STREAM.NAMES", f"CONSUMER.CREATE.{name}", f"CONSUMER.LIST.{name}"]:
            for body in bodies:
                assert (await call(js, subject, body))["error"]["description"], (subject, body[:20])
        for body in [*bodies[:2], *bodies[3:], b"9" * 5000, b'{"batch":-1}', b'{"expires":1000,"idle_heartbeat":1}']:
            assert status(*await take(await pull(js, name, "d", body), 1)).startswith("400 "), body[:20]
        for config in [
            {"name": "a b"},
            {"name": "x" * 256},
            {"name": "a", "durable_name": "b"},
            {"filter_subject": "a..b"},
            {"filter_subject": "a\r\nPING"},
            {"deliver_subject": "a b"},
            {"deliver_policy": "by_start_time", "opt_start_time": "2030-01-01T00:00:00"},
            {"ack_wait": -1},
            {"ack_wait": 1 << 70},
            {"max_ack_pending": 10**9},
            {"deliver_group": "g"},
        ]:
            assert (await create(js, name, **config))["error"]["description"], config
        for stream in ("amq%2Ex", "x" * 256, "a/b"):
            assert (await call(js, f"STREAM.CREATE.{stream}", {"name": stream}))["error"]["description"]
        for body in (b"+WHAT", b"-NAK soon", b'-NAK {"delay":-1}'):
            answer = await js.nc.request(message.reply, body, PATIENCE)
            assert status(answer).startswith("400 ")
        for subject in (
            "$JS.ACK.x",
            f"$JS.ACK.{name}.d.1.x.1.1.1",
            f"$JS.ACK.{name}.d.1.{'9' * 3000}.1.1.1",
            "$JS.FC.x",
        ):
            await js.nc.publish(subject)
        longest = (1 << 63) - 1
        await create(js, name, deliver_subject="d", ack_policy="all", ack_wait=longest, inactive_threshold=longest)
        await pull(js, name, "d", {"expires": longest, "idle_heartbeat": 1000 * SECOND})
        await js.nc.request(message.reply, b"-NAK " + json.dumps({"delay": longest}).encode(), PATIENCE)
        await reaches(js, name, "d", num_ack_pending=1, num_waiting=1)
        assert (await js.stream_info(name)).state.messages == 1


async def test_a_connection_may_have_only_so_many_pulls_and_they_end_with_it(site, name):
    async with filled(site, name) as js:
        await js.add_consumer(name, durable_name="d", max_waiting=50_000)
        with closing(Raw(site.port("nats"))) as greedy:
            request = b"PUB $JS.API.CONSUMER.MSG.NEXT.%b.d inbox 0\r\n\r\n" % name.encode()
            assert greedy.ask(b"SUB inbox 1\r\n" + request * 10_002).count(b"409 Exceeded MaxWaiting") == 2
            await reaches(js, name, "d", num_waiting=10_000)
        await reaches(js, name, "d", num_waiting=0)


async def test_a_stored_message_cannot_pass_for_a_status(site, name):
    async with filled(site, name) as js:
        block = b"NATS/1.0 409 Consumer Deleted\r\nA: b\r\n\r\n"
        await js.nc._send_command(b"HPUB %b.a %d %d\r\n%b\r\n" % (name.encode(), len(block), len(block), block))
        [message] = await (await js.pull_subscribe(f"{name}.a")).fetch(1, PATIENCE)
        assert message.headers == {"A": "b"}


async def test_shovels_reach_another_sites_streams_over_nats(site, make_site):
    async with filled(site, "down", "a" * 300) as js, filled(site, "up"):
        edge = make_site(
            f"""
            site: edge
            remotes:
              hub: nats://127.0.0.1:{site.port("nats")}
            queues: {{outgoing: {{}}, incoming: {{}}}}
            shovels:
              up: {{from: {{queue: outgoing}}, to: {{remote: hub, stream: up, subject: up.a}}}}
              down: {{from: {{remote: hub, stream: down, start: first}}, to: {{queue: incoming}}}}
            """
        )
        bodies = [b"%d" % number for number in range(1, 601)]
        amqp.publish(edge, "outgoing", bodies)
        await fill(js, "down", "a" * 300, first=301)
        edge.restart(hard=True)
        assert amqp.bodies_of(amqp.take(edge, "incoming", 600)) == bodies
        assert [each.data for each in await take(await js.subscribe("up.a"), 600)] == bodies
        await reaches(js, "down", "crossdock_edge_down", num_ack_pending=0, num_pending=0)
        await until(lambda: asyncio.to_thread(edge.links), lambda links: not links["up"]["backlog"])
        assert (amqp.depth(edge, "incoming"), (await js.stream_info("up")).state.messages) == (0, 600)
