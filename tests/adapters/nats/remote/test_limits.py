"""What a NATS server limits, removes or writes by itself, and what a link makes of it."""

import contextlib
import itertools
from datetime import UTC, datetime, timedelta

import pytest

from adapters.link.contract import LinkError
from adapters.link.specs import DestinationSpec, RemoteTls, SourceSpec
from adapters.nats.remote.connector import NatsConnector
from adapters.nats.remote.jetstream_consumer import PERHAPS_MISSED
from adapters.nats.subjects import Matcher, covers
from broker.model.stream_settings import MISSED
from tests.adapters.link.kit import Letter
from tests.adapters.link.listeners import Bench, Ear, make_certificate
from tests.adapters.nats.remote.kit import JetStreamKit
from tests.adapters.nats.remote.test_jetstream import Stream
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.peers import NatsServer
from tests.support.wait import wait_until

pytestmark = pytest.mark.slow
SECOND = 10**9
QUICK = {"heartbeat": 0.2}


@pytest.fixture
def stream(make_kit, make_line):
    kit = make_kit(JetStreamKit)
    return Stream(kit, make_line(kit.port))


@pytest.fixture
def newest(newest_nats_server, make_line):
    with contextlib.closing(JetStreamKit(newest_nats_server)) as kit:
        yield Stream(kit, make_line(kit.port))


def reading_site(make_site, stream):
    site = make_site(f"""
        remotes: {{far: "{stream.kit.url(stream.line.port)}"}}
        shovels:
          move:
            from: {{remote: far, stream: {stream.name}, subject: "{stream.name}.>", start: first}}
            to: {{queue: in}}
            retry: {{first: 10ms, max: 100ms}}
    """)
    link_of(site, state="running")
    return site


def state_of(stream):
    return stream.kit.api(f"STREAM.INFO.{stream.name}")["state"]


def change_consumer(stream, **changes):
    consumer = stream.consumer()
    request = {"stream_name": stream.name, "config": consumer["config"] | changes}
    stream.kit.api(f"CONSUMER.DURABLE.CREATE.{stream.name}.{consumer['name']}", request)


def schedule(stream, body, seconds):
    due = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    headers = {"Nats-Schedule": f"@at {due}", "Nats-Schedule-Target": f"{stream.name}.due"}
    stream.kit.put(stream.name, [Letter(body, headers=headers)], f"plan.{body.decode()}")


async def drain(end, ear, count):
    """Settles what arrives, until so many have."""
    while True:
        seen = len(ear.deliveries)
        end.settle(ear.serials)
        if seen >= count:
            return
        await ear.expect(seen + 1)


def test_a_filter_covers_a_subject_if_it_matches_all_that_the_subject_does():
    subjects = [b".".join(p) for n in (1, 2, 3) for p in itertools.product([b"a", b"b", b"*", b">"], repeat=n)]
    keys = [b".".join(k) for n in (1, 2, 3, 4) for k in itertools.product([b"a", b"b", b"c"], repeat=n)]
    matched = {s: set(filter(Matcher.of_subjects([s]).matches, keys)) for s in subjects if b">." not in s}
    for ours, theirs in itertools.product(matched, repeat=2):
        assert covers(ours, theirs) == (matched[theirs] <= matched[ours]), (ours, theirs)


# The server's own records


def test_delete_markers_and_schedules_are_skipped_and_counted(newest, make_site):
    newest.make(max_age=SECOND, subject_delete_marker_ttl=60 * SECOND, allow_msg_ttl=True, allow_msg_schedules=True)
    site = reading_site(make_site, newest)
    newest.put([b"data"])
    wait_until(lambda: state_of(newest)["last_seq"] == 2)
    newest.change(max_age=0)
    schedule(newest, b"later", 2)
    wait_until(lambda: state_of(newest)["last_seq"] == 4)
    newest.put([b"last"])
    assert amqp.bodies_of(amqp.take(site, "in", 3)) == [b"data", b"later", b"last"]
    link_of(site, moved=3, dropped=0, error=None)
    assert site.http("GET", "/v1/drops").json() == {"server record": 2}


async def test_a_stream_that_begins_to_take_schedules(newest):
    newest.make()
    async with newest.bench() as bench:
        _, before = await bench.source(newest.reading())
        newest.change(allow_msg_schedules=True, allow_rollup_hdrs=True)
        schedule(newest, b"distant", 3600)
        await before.until(lambda: before.error or before.deliveries)
        newest.put([b"data"])
        _, after = await bench.source(newest.reading())
        await after.expect(1)
        assert (before.bodies, after.bodies) == ([], [b"data"])


async def test_a_core_source_skips_the_delete_markers_that_a_stream_republishes(newest):
    copies = {"src": f"{newest.name}.>", "dest": f"copy{newest.name}.>"}
    newest.make(max_age=SECOND, subject_delete_marker_ttl=60 * SECOND, allow_msg_ttl=True, republish=copies)
    async with newest.bench() as bench:
        _, ear = await bench.source(SourceSpec("in", keys=(f"copy{newest.name}.ok".encode(),), window=10))
        newest.put([b"data"])
        await ear.until(lambda: bench.local_site.drops.by_cause or len(ear.deliveries) > 1)
        assert (ear.bodies, bench.local_site.drops.by_cause) == ([b"data"], {"server record": 1})


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
async def test_skipping_a_schedule_does_not_cancel_it(newest, retention):
    newest.make(retention=retention, allow_msg_schedules=True)
    async with newest.bench(**QUICK) as bench:
        end, ear = await bench.source(newest.reading(window=1))
        schedule(newest, b"distant", 3600)
        schedule(newest, b"soon", 2)
        await ear.until(lambda: bench.local_site.drops.by_cause["server record"] == 2)
        end.close()
        end, ear = await bench.source(newest.reading(window=1))
        await drain(end, ear, 1)
        await ear.until(lambda: state_of(newest)["messages"] == 1)
        assert (ear.bodies, bench.local_site.drops.by_cause) == ([b"soon"], {"server record": 2})


async def test_a_publishers_message_is_data_whatever_its_headers(stream):
    stream.make()
    letters = [Letter(b"1", headers={"Nats-Marker-Reason": "MaxAge"}), Letter(b"", headers={"Nats-Msg-Size": "5"})]
    if stream.kit.server.version == "2.9":  # later ones refuse it
        letters.append(Letter(b"3", headers={"Nats-Schedule": "@hourly", "Nats-Schedule-Target": "a"}))
    stream.kit.put(stream.name, letters)
    async with stream.bench(heartbeat=600) as bench:
        _, ear = await bench.source(stream.reading())
        await ear.expect(len(letters))
        assert ear.bodies == [letter.body for letter in letters]


@pytest.mark.parametrize("is_core", [False, True])
async def test_no_header_commands_the_newest_server(newest, is_core):
    newest.make(allow_msg_schedules=True, allow_msg_ttl=True, allow_atomic=True, allow_rollup_hdrs=True)
    commands = [
        {"Nats-TTL": "1s"},
        {"Nats-Schedule": "@every 1s", "Nats-Schedule-Target": f"{newest.name}.due"},
        {"Nats-Schedule-Next": "purge", "Nats-Scheduler": f"{newest.name}.other"},
        {"Nats-Trace-Dest": "trace", "Nats-Trace-Only": "true"},
        {"Nats-Batch-Id": "b", "Nats-Batch-Sequence": "1"},
        {"Nats-Incr": "+1"},
        {"Nats-Marker-Reason": "Purge"},
        {"Nats-Stream-Source": "other 1"},
    ]
    async with newest.bench() as bench:
        end, ear = await bench.destination(DestinationSpec("out") if is_core else newest.writing())
        end.send([newest.delivery(n, b"%d" % n, headers=headers) for n, headers in enumerate(commands)])
        await ear.until(lambda: state_of(newest)["messages"] == len(commands))
    stored = newest.kit.stored(newest.name)
    assert {name for message in stored for name in message.headers} <= {"Nats-Msg-Id", "Nats-Expected-Stream"}


# Limits on consumers


def test_a_streams_limit_on_pending_messages(newest, make_site):
    newest.make(consumer_limits={"max_ack_pending": 10}, max_consumers=1)
    newest.put(numbered(50))
    site = reading_site(make_site, newest)
    link_of(site, moved=50)
    site.restart()
    newest.put(numbered(50, 50))
    assert amqp.bodies_of(amqp.take(site, "in", 100)) == numbered(100)


async def test_the_servers_limits_on_pending_messages_and_batches(stream, tmp_path, make_line):
    class Limited(NatsServer):
        def _write(self, name, listen, jetstream, config):
            return super()._write(
                name, listen, jetstream[:-1] + ", limits {max_ack_pending: 20, max_request_batch: 7}}"
            )

    with Limited(tmp_path) as server, contextlib.closing(JetStreamKit(server)) as kit:
        limited = Stream(kit, make_line(kit.port))
        limited.make(max_consumers=1)
        limited.put(numbered(50))
        async with limited.bench(heartbeat=600) as bench:
            end, ear = await bench.source(limited.reading())
            await ear.expect(20)
            end.close()
            end, ear = await bench.source(limited.reading())
            await drain(end, ear, 50)
            assert ear.bodies == numbered(50)


async def test_a_consumer_that_the_stream_deletes_when_inactive(newest):
    newest.make(retention="interest", consumer_limits={"inactive_threshold": SECOND})
    async with newest.bench(heartbeat=600) as bench:
        end = bench.connector.source(newest.reading())
        with contextlib.closing(end):
            source_info = await end.open(None)
            assert "discards the link's backlog once the link is away for 1 s" in source_info.warning
            newest.put(numbered(3))
            for _ in range(2):  # the server deletes two idle consumers, one after the other
                idle = {"stream_name": newest.name, "config": {"durable_name": "idle", "ack_policy": "explicit"}}
                newest.kit.api(f"CONSUMER.DURABLE.CREATE.{newest.name}.idle", idle)
                await Ear().until(lambda: state_of(newest)["consumer_count"] < 2)
            assert newest.consumer()["num_pending"] == 3
        end, ear = await bench.source(newest.reading())
        await drain(end, ear, 3)
        assert ear.bodies == numbered(3)
        end.close()
        await ear.until(lambda: not state_of(newest)["consumer_count"])
        newest.put(numbered(4))
        end, _ = await bench.source(newest.reading())
        assert (end.report().dropped, bench.local_site.drops.by_cause) == (4, {MISSED: 4})


async def test_a_consumer_that_is_changed_to_send_no_bodies(stream):
    stream.make()
    async with stream.bench(heartbeat=600) as bench:
        _, ear = await bench.source(stream.reading())
        change_consumer(stream, headers_only=True)
        stream.put(numbered(3))
        await ear.until(lambda: ear.error or ear.deliveries)
        assert not ear.deliveries and "was changed" in str(ear.error)
        _, ear = await bench.source(stream.reading())
        await ear.expect(3)
        assert ear.bodies == numbered(3)


async def test_a_consumer_that_is_changed_to_give_up(newest):
    newest.make()
    newest.put(numbered(3))
    async with newest.bench() as bench:
        end, ear = await bench.source(newest.reading())
        await ear.expect(3)
        end.close()
        change_consumer(newest, max_deliver=1, ack_wait=SECOND // 100)
        await ear.until(lambda: not newest.consumer()["num_ack_pending"])
        newest.put([b"3"])
        _, ear = await bench.source(newest.reading())
        await ear.until(lambda: b"3" in ear.bodies)
        assert ear.bodies == numbered(4)


async def test_a_paused_consumer_is_shown(newest):
    newest.make()
    async with newest.bench(**QUICK) as bench:
        end, ear = await bench.source(newest.reading())
        pause = f"CONSUMER.PAUSE.{newest.name}.{newest.consumer()['name']}"
        newest.kit.api(pause, {"pause_until": "2999-01-01T00:00:00Z"})
        await ear.until(lambda: "paused at the server" in end.report().trouble)
        newest.kit.api(pause, {})
        await ear.until(lambda: not end.report().trouble)


# What a stream removes unread


def test_what_retention_removes_while_the_site_is_down_is_counted_once(stream, make_site):
    stream.make(max_msgs=10)
    site = reading_site(make_site, stream)
    stream.put(numbered(5))
    wait_until(lambda: stream.consumer()["ack_floor"]["stream_seq"] == 5)
    site.stop()
    stream.put(numbered(35, 5))
    site.start()
    link_of(site, moved=15, dropped=25, error=saying("removed messages before they were read: 25 in all;"))
    site.restart()
    link_of(site, state="running", moved=15, dropped=25)


@pytest.mark.parametrize("retention", ["limits", "workqueue", "interest"])
async def test_what_goes_while_the_link_stands_still_or_reads_slowly_is_counted(stream, retention):
    stream.make(max_msgs=10, retention=retention)
    async with stream.bench(**QUICK) as bench:
        end, ear = await bench.source(stream.reading("*.#", window=2), set_credit=False)
        stream.put(numbered(15))
        await ear.until(lambda: end.report().dropped == 5)
        end.set_credit(2)
        await ear.expect(2)
        stream.kit.api(f"STREAM.MSG.DELETE.{stream.name}", {"seq": 12})
        await drain(end, ear, 9)
        await ear.until(lambda: end.report().dropped == 6)
        assert bench.local_site.drops.by_cause == {MISSED: 6}


async def test_what_was_held_at_a_cut_and_is_then_removed_is_counted(stream):
    stream.make()
    stream.put(numbered(10))
    async with stream.bench() as bench:
        end, ear = await bench.source(stream.reading(window=6))
        await ear.expect(6)
        end.set_credit(0)
        end.settle(ear.serials[2:4])
        end.close()
        stream.kit.api(f"STREAM.PURGE.{stream.name}", {"keep": 1})
        end, ear = await bench.source(stream.reading())
        await ear.expect(1)
        assert (ear.bodies, end.report().dropped) == ([b"9"], 7)


async def test_a_link_with_a_filter_doubts_only_what_went_while_it_was_away(stream):
    stream.make(max_msgs=5)
    async with stream.bench(heartbeat=0.1) as bench:
        end, ear = await bench.source(stream.reading("ours"))
        await ear.until(lambda: not end._is_behind)
        stream.put(numbered(20), "theirs")
        await ear.until(lambda: end._progress._mark.seen == 20)
        end.close()
        stream.put(numbered(5), "theirs")
        end, ear = await bench.source(stream.reading("ours"), set_credit=False)
        assert (end.report().dropped, end.report().notice) == (0, "")
        end.close()
        stream.put(numbered(30), "ours")
        end, _ = await bench.source(stream.reading("ours"))
        assert "not all of which" in end.report().notice and set(bench.local_site.drops.by_cause) == {PERHAPS_MISSED}
        assert 25 <= end.report().dropped <= 30


async def test_what_is_no_loss_is_not_shown_as_one(stream):
    """Old holes, a newer value for a subject, a subject that the stream gains, and another worker's messages."""
    holes, latest, wider, shared = streams = [stream, *(Stream(stream.kit, stream.line) for _ in range(3))]
    holes.make()
    holes.put(numbered(5))
    holes.kit.api(f"STREAM.MSG.DELETE.{holes.name}", {"seq": 3})
    latest.make(subjects=[f"{latest.name}.ok"], max_msgs_per_subject=1)
    wider.make(subjects=[f"{wider.name}.ok"])
    shared.make(retention="workqueue", max_age=3600 * SECOND)
    specs = [each.reading("ok", link=each.name) for each in streams]
    async with stream.bench(heartbeat=0.1) as bench:
        for spec in specs:
            (await bench.source(spec, set_credit=False))[0].close()
        latest.put(numbered(4))
        shared.put(numbered(3), "theirs")
        end, ear = await bench.source(shared.reading("theirs", link="worker"))
        await drain(end, ear, 3)
        await ear.until(lambda: not state_of(shared)["messages"])
        shared.put([b"ours"])
        ends = [await bench.source(spec) for spec in specs]
        wider.change(subjects=[f"{wider.name}.*"])
        wider.put(numbered(3), "theirs")
        wider.put([b"ours"])
        for (end, ear), count in zip(ends, (4, 1, 1, 1), strict=True):
            await drain(end, ear, count)
            await ear.until(lambda end=end: not end._progress.has_skipped)
            assert (end.report().dropped, end.report().notice) == (0, "")
        assert bench.local_site.drops.by_cause == {"superseded": 3}


async def test_a_stream_that_is_made_anew_is_shown(stream):
    stream.make()
    stream.put(numbered(2))
    async with stream.bench() as bench:
        _, ear = await bench.source(stream.reading())
        await ear.expect(2)
        stream.kit.api(f"STREAM.DELETE.{stream.name}")
        await ear.failure()
        stream.make()
        end, _ = await bench.source(stream.reading())
        assert "made anew" in end.report().notice and end.report().dropped == 2


# TLS


@pytest.fixture
def tls_first(newest_nats_server, tmp_path):
    cert, key = make_certificate(tmp_path)
    config = f'tls {{cert_file: "{cert}", key_file: "{key}", handshake_first: true, timeout: 1}}'
    with NatsServer(tmp_path, config, "newest") as server:
        yield server, cert


def test_a_server_that_wants_the_tls_handshake_first_and_then_no_longer(tls_first, make_site):
    server, cert = tls_first
    site = make_site(f"""
        remotes: {{far: {{url: "tls://127.0.0.1:{server.port()}", tls: {{ca: {cert}}}}}}}
        shovels:
          move: {{from: {{queue: out}}, to: {{remote: far, subject: a}}, retry: {{first: 10ms, max: 100ms}}}}
    """)
    amqp.publish(site, "out", [b"0"])
    link_of(site, moved=1)
    server.config = server.config.replace("handshake_first: true", "handshake_first: false")
    server.restart()
    amqp.publish(site, "out", [b"1"])
    link_of(site, moved=2)


async def test_the_handshake_first_still_checks_the_certificate(tls_first):
    server, cert = tls_first
    async with Bench(NatsConnector, f"tls://127.0.0.1:{server.port()}") as bench:
        for _ in range(2):
            with pytest.raises(LinkError, match="not trusted"):
                await bench.destination(DestinationSpec("out"))
    async with Bench(NatsConnector, f"nats://127.0.0.1:{server.port()}", tls=RemoteTls(cert)) as bench:
        await bench.destination(DestinationSpec("out"))
