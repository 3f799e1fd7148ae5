"""Core NATS, and the connection that every end on a NATS server has."""

import asyncio
import itertools
import time

import pytest

from adapters.link.contract import LinkError, NackReason, PoisonSuspected
from adapters.link.specs import DestinationSpec, RemoteTls, SourceSpec
from adapters.nats.remote.connector import NatsConnector
from adapters.nats.subjects import Matcher, common_filter, subjects_for
from tests.adapters.link.kit import Letter
from tests.adapters.link.listeners import Bench, delivery, make_certificate, serving
from tests.adapters.link.rig import new_name
from tests.adapters.nats.remote.kit import MAX_PAYLOAD, CoreKit, JetStreamKit
from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.line import TO_TARGET
from tests.support.peers import NatsServer
from tests.support.ports import free_port

pytestmark = pytest.mark.slow
OUT = DestinationSpec("out")


@pytest.fixture
def kit(make_kit):
    return make_kit(CoreKit)


def bench_of(kit, port=None, user="link", **settings):
    return Bench(NatsConnector, f"nats://{user}:secret@127.0.0.1:{port or kit.port}", **settings)


def reading(*keys, window=100):
    return SourceSpec("in", keys=tuple(key.encode() for key in keys), window=window)


def test_subjects_cover_every_pair_of_patterns():
    patterns = [b".".join(p) for n in (1, 2, 3) for p in itertools.product([b"a", b"*", b"#"], repeat=n)]
    keys = [b".".join(k) for n in (1, 2, 3, 4) for k in itertools.product([b"a", b"b"], repeat=n)]
    for pair in itertools.combinations_with_replacement(patterns, 2):
        subjects, is_exact = subjects_for(pair)
        matchers = Matcher(pair), Matcher.of_subjects(subjects), Matcher.of_subjects([common_filter(subjects)])
        wanted, asked, filtered = ({key for key in keys if matcher.matches(key)} for matcher in matchers)
        assert wanted <= asked <= filtered and (wanted == asked or not is_exact), pair


async def test_nothing_is_confirmed_before_the_server_has_it(kit, make_line):
    name, line = new_name(), make_line(kit.port)
    kit.listen(name)
    async with bench_of(kit, line.port) as bench:
        end, ear = await bench.destination(OUT)
        line.hold(TO_TARGET)
        end.send([delivery(n, f"{name}.ok") for n in range(50)])
        await ear.until(lambda: line.waiting(TO_TARGET))
        line.reset()
        line.restore()
        assert "lost" in str(await ear.failure())
        end.send([delivery(50, f"{name}.ok")])
        await bench.connector.close()
        await asyncio.to_thread(kit.flush)
        assert (ear.taken, kit.heard(name), line.connections) == ([], [], 1)


async def test_a_denied_subject_is_not_confirmed_and_its_neighbours_are(kit):
    async with bench_of(kit, user="limited") as bench:
        end, ear = await bench.destination(OUT)
        end.send([delivery(1, "a.ok"), delivery(2, "A.denied")])
        end.send([delivery(3, "a.ok")])
        error = await ear.failure()
        assert "permissions violation" in str(error) and not isinstance(error, PoisonSuspected)
        assert ear.taken == [1, 3]
        with pytest.raises(LinkError, match="permissions violation for subscription"):
            await bench.source(reading("a.denied"))


async def test_what_would_end_the_connection_or_command_the_server_is_refused(kit):
    name = new_name()
    kit.listen(name)
    async with bench_of(kit) as bench:
        end, ear = await bench.destination(OUT)
        refused = [
            delivery(1, f"{name}.ok", bytes(MAX_PAYLOAD - 5)),
            delivery(2, f"{name}.{'x' * 5000}"),
            delivery(3, "$JS.API.STREAM.NAMES"),
        ]
        end.send([*refused, delivery(4, f"{name}.a b", headers={"note": " two\nlines", "count": 3})])
        await ear.until(lambda: ear.taken)
        assert [(nack.serial, nack.reason) for nack in ear.nacks] == [(n, NackReason.REFUSED) for n in (1, 2, 3)]
        [message] = await asyncio.to_thread(lambda: kit.flush() or kit.heard(name))
        assert (message.subject, ear.error) == (f"{name}.a%20b", None)
        assert message.headers == {"Nats-Msg-Id": "4", "note": '" two\\nlines"', "count": "3"}


async def test_a_message_on_which_the_server_closes_is_suspected(kit, tmp_path):
    with NatsServer(tmp_path, "max_control_line: 512") as server:
        async with Bench(NatsConnector, server.url) as bench:
            end, ear = await bench.destination(OUT)
            end.send([delivery(1, "x" * 1000)])
            assert isinstance(await ear.failure(), PoisonSuspected) and not ear.taken


async def test_a_half_open_connection_with_a_full_buffer_is_noticed_and_closed(kit, make_line):
    line = make_line(kit.port)
    async with bench_of(kit, line.port, heartbeat=0.3) as bench:
        end, ear = await bench.destination(OUT)
        line.stall()
        end.send([delivery(n, "nobody", bytes(200_000)) for n in range(100)])
        error = await ear.failure()
        assert "no heartbeat" in str(error) and not isinstance(error, PoisonSuspected)
    await ear.until(lambda: len(asyncio.all_tasks()) == 1)


async def test_an_error_while_reading_ends_the_connection(kit):
    name = new_name()
    async with bench_of(kit, heartbeat=600) as bench:
        end, ear = await bench.destination(OUT)
        end.connection.subscribe(name.encode(), lambda _: 1 / 0)
        end.send([delivery(1, name)])
        assert "lost" in str(await ear.failure())


async def test_a_server_that_is_absent_silent_or_of_another_kind():
    async def greet(reader, writer):
        writer.write(b"220 mail\r\n")

    async with serving(lambda reader, _: reader.read()) as silent, serving(greet) as other:
        for port, cause in ((free_port(), "connection refused"), (silent, "no answer"), (other, "no NATS server")):
            async with Bench(NatsConnector, f"nats://127.0.0.1:{port}", timeout=1) as bench:
                with pytest.raises(LinkError, match=cause):
                    await bench.destination(OUT)


@pytest.mark.parametrize("user", ["link", "stranger"])
async def test_a_login_can_be_cancelled_at_every_step(kit, user):
    """A link that missed its cancellation would go on trying, and a stop or a reload would wait for it for ever."""
    for turns in range(1, 40):
        async with bench_of(kit, user=user) as bench:
            opening = asyncio.create_task(bench.destination(OUT))
            for _ in range(turns):
                time.sleep(0.002)  # holds the loop, so that the server's answer takes no further turns
                await asyncio.sleep(0)
            was_opening = opening.cancel()
            await asyncio.gather(opening, return_exceptions=True)
            if not was_opening:
                break
            assert opening.cancelled(), f"after {turns} turns of the loop"
    assert turns > 1


async def test_overlapping_patterns_bring_a_message_once(kit):
    name = new_name()
    async with bench_of(kit) as bench:
        _, ear = await bench.source(reading(f"{name}.a.#", f"{name}.*.b"))
        words = ["a", "a.b", "c", "c.b", "a.b.c"]
        for word in words:
            kit.put(name, [Letter(word.encode())], word)
        await ear.until(lambda: b"a.b.c" in ear.bodies)
        assert ear.bodies == [b"a", b"a.b", b"c.b", b"a.b.c"]


async def test_what_cannot_be_stored_outlives_a_connection_and_every_drop_is_counted(kit):
    name = new_name()
    spec = reading(f"{name}.ok", window=4)
    async with Bench(NatsConnector, kit.url(kit.port), unasked_bytes=110_000) as bench:
        end, ear = await bench.source(spec, set_credit=False)
        kit.put(name, [Letter(bytes([n]) * 10_000) for n in range(30)])
        await ear.until(lambda: end.report().dropped == 20)
        end.set_credit(4)
        end.settle(ear.serials[:1])
        end.close()
        _, later = await bench.source(spec)
        assert [body[0] for body in ear.bodies + later.bodies] == [*range(20, 25), *range(21, 25)]
    assert bench.local_site.drops.by_cause == {"overflow": 20, "shutdown": 9}


async def test_tls_with_a_token(kit, tmp_path):
    cert, key = make_certificate(tmp_path)
    config = f'tls {{cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true}}'
    with NatsServer(tmp_path, config + "\nauthorization {token: t0ken}") as server:
        url = f"tls://t0ken@127.0.0.1:{server.port()}"
        async with Bench(NatsConnector, url, tls=RemoteTls(cert, cert, key)) as bench:
            (_, heard), (end, _) = await bench.source(reading("a")), await bench.destination(OUT)
            end.send([delivery(n, "a", bytes([n]) * 70_000) for n in range(20)])
            await heard.expect(20)
            assert heard.bodies == [bytes([n]) * 70_000 for n in range(20)]
        for address, cause in ((url, "not trusted"), (f"tls://127.0.0.1:{kit.port}", "does not offer TLS")):
            async with Bench(NatsConnector, address) as bench:
                with pytest.raises(LinkError, match=cause):
                    await bench.destination(OUT)


@pytest.mark.parametrize("kind", [CoreKit, JetStreamKit])
def test_shovels_both_ways_do_not_echo(kind, make_kit, make_site):
    name = new_name()
    kit = make_kit(kind)
    kit.destination(name)
    stream = f"stream: {name}, " if kind is JetStreamKit else ""
    site = make_site(f"""
        remotes: {{far: "{kit.url(kit.port)}"}}
        queues: {{seen: {{bind: {{key: {name}.ok}}}}}}
        shovels:
          out: {{from: {{key: {name}.ok}}, to: {{remote: far, {stream}key: "{{key}}"}}}}
          in: {{from: {{remote: far, {stream}key: {name}.ok}}, to: {{key: "{{key}}"}}}}
    """)
    link_of(site, "in", state="running")
    amqp.publish(site, f"{name}.ok", [b"ours"], "amq.topic")
    link_of(site, "in", dropped=1)
    kit.put(name, [Letter(b"theirs")])
    link_of(site, "out", moved=1, dropped=1)
    assert amqp.bodies_of(amqp.take(site, "seen", 2)) == [b"ours", b"theirs"]
    assert [letter.body for letter in kit.take(name)] == [b"ours", b"theirs"]
