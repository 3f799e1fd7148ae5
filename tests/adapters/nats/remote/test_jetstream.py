"""JetStream as a source and as a destination."""

import asyncio
import json
import socket
import time

import pytest

from adapters.link.contract import LinkError, NackReason, PoisonSuspected, Pushback
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.nats.convert import from_message
from adapters.nats.remote.connection import publish_bytes
from adapters.nats.remote.connector import NatsConnector
from broker.model.stream_settings import Start, StartAt
from tests.adapters.link.kit import Letter
from tests.adapters.link.listeners import Bench, delivery
from tests.adapters.link.rig import new_name
from tests.adapters.nats.remote.kit import JetStreamKit
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.line import TO_TARGET
from tests.support.wait import wait_until

pytestmark = pytest.mark.slow


class Stream:
    def __init__(self, kit, line):
        self.kit, self.line, self.name = kit, line, new_name()

    def make(self, **config):
        self.kit.make_stream(self.name, **config)

    def change(self, **config):
        self.kit.api(f"STREAM.UPDATE.{self.name}", self.kit.api(f"STREAM.INFO.{self.name}")["config"] | config)

    def put(self, bodies, word="ok"):
        self.kit.put(self.name, [Letter(body) for body in bodies], word)

    def bodies(self):
        return [message.data for message in self.kit.stored(self.name)]

    def consumer(self):
        return self.kit.consumer(self.name)

    def bench(self, **settings):
        return Bench(NatsConnector, self.kit.url(self.line.port), **settings)

    def reading(self, *words, link="in", window=100, start=StartAt.FIRST, value=0):
        keys = tuple(f"{self.name}.{word}".encode() for word in words)
        return SourceSpec(link, keys=keys, window=window, stream=self.name, start=Start(start, value))

    def writing(self, **options):
        return DestinationSpec("out", stream=self.name, **options)

    def delivery(self, serial, *args, word="ok", **options):
        return delivery(serial, f"{self.name}.{word}", *args, **options)


@pytest.fixture
def stream(make_kit, make_line):
    kit = make_kit(JetStreamKit)
    return Stream(kit, make_line(kit.port))


async def test_each_kind_of_start(stream):
    stream.make()
    stream.put([b"1", b"2"])
    time.sleep(0.01)
    between = time.time_ns() // 1000
    stream.put([b"3", b"4"])
    starts = [
        (StartAt.FIRST, 0, b"12345"),
        (StartAt.LAST, 0, b"45"),
        (StartAt.NEXT, 0, b"5"),
        (StartAt.SEQUENCE, 2, b"2345"),
        (StartAt.TIME, between, b"345"),
        (StartAt.AGO, 3_600_000, b"12345"),
        (StartAt.AGO, 1, b"5"),
    ]
    async with stream.bench() as bench:
        ears = [
            (await bench.source(stream.reading(link=f"a.{n}", start=at, value=value)))[1]
            for n, (at, value, _) in enumerate(starts)
        ]
        stream.put([b"5"])
        for ear, (at, _, wanted) in zip(ears, starts, strict=True):
            await ear.until(lambda ear=ear: b"5" in ear.bodies)
            assert b"".join(ear.bodies) == wanted, at


@pytest.mark.parametrize("size", [0, 200_000])
async def test_after_a_cut_the_unacknowledged_come_first_with_the_same_ids(stream, size):
    stream.make()
    bodies = [body.ljust(size) for body in numbered(60)]
    stream.put(bodies[:40])
    async with stream.bench(heartbeat=60) as bench:  # so the acknowledgements are not due for minutes
        end, before = await bench.source(stream.reading())
        await before.expect(40)
        end.settle(before.serials[5:10])
        await before.until(lambda: stream.consumer()["num_ack_pending"] == 35)
        stream.line.hold(TO_TARGET)
        end.settle(before.serials[20:25])
        stream.line.reset()
        stream.line.restore()
        await before.failure()
        stream.put(bodies[40:])
        end, after = await bench.source(stream.reading())
        await after.expect(50)
        assert after.bodies == bodies[:5] + bodies[10:20] + bodies[25:]
        assert [p.message.id for p in after.deliveries[:5]] == [p.message.id for p in before.deliveries[:5]]
        assert len({p.message.id for p in after.deliveries}) == 50
        end.settle(after.serials[::-1])
        await after.until(lambda: stream.consumer()["num_ack_pending"] == 0)


async def test_the_request_of_a_connection_that_only_we_know_is_dead(stream):
    stream.make()
    async with stream.bench(heartbeat=1) as bench:
        _, before = await bench.source(stream.reading())
        await before.until(lambda: stream.consumer()["num_waiting"])
        stream.line.drop_near_side()
        stream.put(numbered(5))
        await before.failure()
        _, after = await bench.source(stream.reading())
        stream.put(numbered(5, 5))
        await after.expect(10)
        assert (after.bodies, after.error) == (numbered(10), None)


async def test_a_delivery_that_goes_elsewhere_ends_the_connection(stream):
    stream.make()
    stream.put(numbered(3))
    async with stream.bench() as bench:
        end, ear = await bench.source(stream.reading(), set_credit=False)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream.name}.{stream.consumer()['name']}"
        stream.kit.listen("thief")
        stream.kit.run(stream.kit.client.publish(subject, b"1", "thief.inbox"))
        await ear.until(lambda: stream.kit.heard("thief"))
        end.set_credit(100)
        assert "went missing" in str(await ear.failure()) and not ear.deliveries
        _, ear = await bench.source(stream.reading())
        await ear.expect(3)
        assert ear.bodies == numbered(3)


async def test_what_is_held_is_not_resent_and_not_repeated_if_it_is(stream):
    stream.make()
    stream.put(numbered(3))
    async with stream.bench(heartbeat=0.3) as bench:
        _, ear = await bench.source(stream.reading())
        await ear.expect(3)
        consumer = stream.consumer()
        await asyncio.to_thread(stream.kit.outwait_ack, stream.name, consumer["config"]["ack_wait"] + 500_000_000)
        assert stream.consumer()["num_redelivered"] == 0
        request = {"stream_name": stream.name, "config": consumer["config"] | {"ack_wait": 20_000_000}}
        stream.kit.api(f"CONSUMER.DURABLE.CREATE.{stream.name}.{consumer['name']}", request)
        await ear.until(lambda: stream.consumer()["num_redelivered"] == 3)
        stream.put([b"3"])
        await ear.expect(4)
        assert ear.bodies == numbered(4)


async def test_the_window_is_filled_at_once_and_no_further(stream):
    stream.make()
    stream.put(numbered(30))
    async with stream.bench(heartbeat=600) as bench:
        end, ear = await bench.source(stream.reading(window=10))
        await ear.expect(10)
        assert (end.report().backlog, stream.consumer()["num_pending"]) == (30, 20)
        end.settle(ear.serials[7:])
        await ear.expect(13)
        assert (ear.bodies, stream.consumer()["num_pending"]) == (numbered(13), 17)


async def test_large_messages_stay_in_the_stream_once_no_more_are_wanted(stream):
    stream.make()
    stream.put([bytes(200_000)] * 100)
    async with stream.bench() as bench:
        end, ear = await bench.source(stream.reading())
        end.set_credit(0)
        await ear.until(lambda: stream.consumer()["num_ack_pending"])
        await ear.until(end._pull_ended.is_set)
        await end.connection.flush()  # a further pull would have reached the server
        assert stream.consumer()["num_ack_pending"] <= 21 and not ear.deliveries
        assert not stream.consumer()["num_waiting"]
        end.set_credit(100)
        await ear.expect(100)


@pytest.mark.parametrize("is_asking", [True, False])
async def test_a_deleted_consumer_goes_on_where_it_was_and_a_new_stream_from_its_start(stream, is_asking):
    stream.make()
    spec = stream.reading(start=StartAt.NEXT)
    async with stream.bench(heartbeat=0.5) as bench:
        end, ear = await bench.source(spec)
        stream.put(numbered(4))
        await ear.expect(4)
        end.settle(ear.serials[:2])
        if not is_asking:
            end.set_credit(0)
            await ear.until(lambda: not stream.consumer()["num_waiting"])
        stream.kit.delete_source(stream.name)
        assert "deleted" in str(await ear.failure())
        stream.put([b"4"])
        _, again = await bench.source(spec)
        await again.expect(3)
        assert again.bodies == [b"2", b"3", b"4"]

        stream.kit.api(f"STREAM.DELETE.{stream.name}")
        await again.failure()
        with pytest.raises(LinkError, match="does not exist"):
            await bench.source(spec)
        stream.make()
        stream.put(numbered(4))
        _, anew = await bench.source(spec)
        await anew.expect(4)
        assert anew.bodies == numbered(4)
        assert {p.message.id for p in anew.deliveries}.isdisjoint(p.message.id for p in ear.deliveries)


async def test_an_existing_consumer_takes_the_new_pattern_and_window(stream):
    stream.make()
    stream.put([b"a1"], "a")
    async with stream.bench() as bench:
        end, ear = await bench.source(stream.reading("a"))
        await ear.expect(1)
        end.settle(ear.serials)
        await ear.until(lambda: not stream.consumer()["num_ack_pending"])
        end.close()
        for word in "cab":
            stream.put([f"{word}2".encode()], word)
        _, ear = await bench.source(stream.reading("a", "b", window=7))
        await ear.expect(2)
        assert (ear.bodies, stream.consumer()["config"]["max_ack_pending"]) == ([b"a2", b"b2"], 7)


async def test_a_work_queue_loses_only_what_was_moved(stream):
    stream.make(retention="workqueue")
    stream.put([b"theirs"], "c")
    stream.put([b"ours"], "a")
    async with stream.bench() as bench:
        with pytest.raises(LinkError, match="single `subject`"):
            await bench.source(stream.reading("a", "b"))
        end, ear = await bench.source(stream.reading("a", start=StartAt.NEXT))
        await ear.expect(1)
        end.settle(ear.serials)
        await ear.until(lambda: stream.kit.api(f"STREAM.INFO.{stream.name}")["state"]["messages"] == 1)
        assert ear.bodies == [b"ours"]


async def test_a_pattern_wider_than_the_stream(stream):
    stream.make(subjects=[f"{stream.name}.a.x", f"{stream.name}.b.x"])
    stream.put([b"1"], "a.x")
    async with stream.bench() as bench:
        for number, words in enumerate(["#", "*.#", "a.#", "*.x"]):
            _, ear = await bench.source(stream.reading(words, link=str(number)))
            await ear.expect(1)


async def test_odd_subjects_and_headers_arrive_whole_and_without_commands(stream):
    stream.make()
    block = b"NATS/1.0\r\ntag: a\r\nNats-Expected-Stream: %b\r\ntag: \xff\r\n\r\n" % stream.name.encode()
    subjects = [stream.name.encode() + end for end in (b".\xff", b".a\x0cb")]
    with socket.create_connection(("127.0.0.1", stream.kit.port)) as raw:
        raw.sendall(b"CONNECT %b\r\n" % json.dumps({"user": "link", "pass": "secret", "headers": True}).encode())
        raw.sendall(publish_bytes(subjects[0], b"", block, b"1") + publish_bytes(subjects[1], body=b"2"))
        async with stream.bench() as bench:
            _, ear = await bench.source(stream.reading())
            await ear.expect(2)
    assert [p.message.key for p in ear.deliveries] == subjects
    assert from_message(ear.deliveries[0].message).headers.startswith(
        b"NATS/1.0\r\ntag: a\r\ntag: \xff\r\nNats-Msg-Id: "
    )


def test_from_stream_to_stream_across_many_cuts_without_ids_or_dedup(make_kit, make_rig):
    kit, rig = make_kit(JetStreamKit), make_rig()
    leg = rig.add(kit, kit, shovel={"dedup": "off", "window": 20}, remote={"heartbeat": "1s"})
    rig.start()
    for line in leg.lines:
        line.delay = 0.005
    leg.send_these([Letter(body) for body in numbered(1500)])
    for cut in range(12):
        moved = leg.link()["moved"]
        leg.link(moved=lambda now, moved=moved: now > moved or now >= 1500)
        leg.lines[cut % 2].reset()
    leg.expect_all()


def test_reused_ids_lose_nothing(stream, make_site):
    stream.make()
    site = make_site(f"""
        remotes: {{far: "{stream.kit.url(stream.kit.port)}"}}
        shovels:
          move:
            from: {{key: "device.*"}}
            to: {{remote: far, stream: {stream.name}, subject: {stream.name}.all}}
            dedup: {{conflict: pass}}
    """)
    amqp.publish(site, "device.a", [b"on", b"on", b"off"], "amq.topic", ids=["1", "1", "1"])
    amqp.publish(site, "device.b", [b"on"], "amq.topic", ids=["1"])
    link_of(site, moved=3, duplicates=1)
    assert sorted(stream.bodies()) == [b"off", b"on", b"on"]


async def test_headers_cannot_command_the_stream(stream):
    stream.make(allow_rollup_hdrs=True)
    commands = [
        {"Nats-Rollup": "all"},
        {"X-Nats-Rollup": "all"},
        {"note": "Nats-Expected-Last-Sequence: 99"},
        {"Nats-Expected-Stream": "other"},
        {"Nats-Msg-Id": "same"},
        {"Nats-Msg-Id": "same"},
    ]
    async with stream.bench() as bench:
        end, ear = await bench.destination(stream.writing())
        end.send([stream.delivery(n, b"%d" % n, headers=headers) for n, headers in enumerate([{}, *commands])])
        await ear.until(lambda: len(ear.taken) == 7)
    assert stream.bodies() == numbered(7)


async def test_what_the_stream_can_never_take_is_refused_and_the_rest_flow_on(stream):
    stream.make(subjects=[f"{stream.name}.ok"], max_msg_size=100_000)
    stream.kit.listen(stream.name)  # with a subscriber, the server does not say that no stream listens
    async with stream.bench(heartbeat=600) as bench:
        end, ear = await bench.destination(stream.writing())
        large, long = stream.delivery(1, bytes(100_001)), stream.delivery(2, headers={"long": "x" * 70_000})
        end.send([large, long, stream.delivery(3, word="new"), stream.delivery(4, b"4")])
        await ear.until(lambda: ear.taken == [4] and len(ear.nacks) == 3)
        assert {m.serial: m.reason for m in ear.nacks} == {
            1: NackReason.REFUSED,
            2: NackReason.REFUSED,
            3: NackReason.UNROUTABLE,
        }
        stream.change(subjects=[f"{stream.name}.*"])
        end.send([stream.delivery(5, b"5", word="new")])
        await ear.until(lambda: ear.taken == [4, 5])
    assert stream.bodies() == [b"4", b"5"]


async def test_waiting_for_a_route_lets_nothing_overtake(stream):
    stream.make(subjects=[f"{stream.name}.ok"])
    async with stream.bench() as bench:
        end, ear = await bench.destination(stream.writing(waits_for_route=True))
        end.send([stream.delivery(1, b"1"), stream.delivery(2, word="new"), stream.delivery(3)])
        assert "does not take the subject" in str(await ear.failure())
        assert (ear.taken, ear.nacks, stream.bodies()) == ([1], [], [b"1"])


async def test_a_full_sealed_or_deleted_stream_is_waited_for(stream):
    stream.make(max_msgs=1, discard="new")
    stream.put([b"first"])
    steps = [
        (lambda: None, "maximum messages"),
        (lambda: stream.kit.api(f"STREAM.DELETE.{stream.name}"), "does not"),
        (lambda: stream.change(sealed=True), "sealed"),
    ]
    async with stream.bench() as bench:
        for step, cause in steps:
            if cause == "sealed":
                stream.make()
            end, ear = await bench.destination(stream.writing())
            step()
            end.send([stream.delivery(1)])
            error = await ear.failure()
            assert cause in str(error) and not isinstance(error, PoisonSuspected)
            assert (ear.taken, ear.nacks) == ([], [])
            assert ear.pushbacks == ([] if cause == "does not" else [Pushback.NO_ROOM])


def test_what_is_taken_behind_a_refusal_is_reported_and_then_nothing_overtakes(stream, make_site):
    stream.make(max_bytes=2000, discard="new")
    stream.put([bytes(1000)])
    site = make_site(f"""
        remotes: {{far: "{stream.kit.url(stream.line.port)}"}}
        shovels:
          move:
            from: {{queue: out}}
            to: {{remote: far, stream: {stream.name}, subject: {stream.name}.ok}}
            retry: {{first: 20ms, max: 20ms}}
            paused: true
    """)
    amqp.publish(site, "out", [b"1" * 1000, b"2"])
    site.http("POST", "/v1/links/move/resume")
    link_of(site, error=saying("maximum bytes"), moved=1)
    amqp.publish(site, "out", [b"3", b"4"])
    tries = stream.line.connections
    wait_until(lambda: stream.line.connections >= tries + 3)
    assert stream.bodies()[1:] == [b"2"]
    stream.change(max_bytes=-1)
    link_of(site, moved=4, parked=0)
    assert stream.bodies() == [b"1" * 1000, b"3", b"4"]


async def test_a_stream_that_would_discard_for_lack_of_a_consumer_is_waited_for(stream):
    stream.make(retention="interest")
    async with stream.bench() as bench:
        with pytest.raises(LinkError, match="no consumer"):
            await bench.destination(stream.writing())
        _, heard = await bench.source(stream.reading())
        end, _ = await bench.destination(stream.writing())
        end.send([stream.delivery(1, b"1")])
        await heard.expect(1)


async def test_an_idle_destination_notices_that_its_stream_is_gone(stream):
    stream.make()
    async with stream.bench(heartbeat=0.5) as bench:
        _, ear = await bench.destination(stream.writing())
        stream.kit.api(f"STREAM.DELETE.{stream.name}")
        assert "does not exist" in str(await ear.failure())
