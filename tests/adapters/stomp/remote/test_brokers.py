"""Where ActiveMQ and RabbitMQ differ, and what each would lose."""

import asyncio
import time

import pytest

from adapters.link.contract import Delivery, LinkError, NackReason, PoisonSuspected
from adapters.link.specs import DestinationSpec, RemoteTls, SourceSpec
from adapters.stomp.codec import Frame
from adapters.stomp.convert import decode_properties, to_message
from adapters.stomp.destinations import DestinationType
from adapters.stomp.remote.descriptor import StompEndOptions, StompOptions
from tests.adapters.link.kit import Letter
from tests.adapters.link.listeners import BareStomp, Bench, delivery, make_certificate, serving, watched_for
from tests.adapters.link.rig import new_name
from tests.adapters.stomp.remote.kit import ActiveMqKit, ArtemisKit, RabbitStompKit
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.wait import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

_KITS = {"activemq": ActiveMqKit, "artemis": ArtemisKit, "rabbitmq": RabbitStompKit}


def on(*servers):
    chosen = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in servers or _KITS]
    return pytest.mark.parametrize("server", chosen)


@pytest.fixture
def kit(server, make_kit):
    return make_kit(_KITS[server])


@pytest.fixture
def queue():
    return f"/queue/{new_name()}"


def properties_of(message):
    return decode_properties(message.properties)


def bench_of(kit, **settings):
    return Bench(BareStomp, kit.url(kit.port), **settings)


def reading(destination, window=100):
    return SourceSpec(new_name(), options=StompEndOptions(destination), window=window)


def put(kit, queue, bodies):
    kit.put(queue.removeprefix("/queue/"), [Letter(body) for body in bodies])


async def round_trip(bench, queue, **options):
    end, _ = await bench.destination(DestinationSpec("out", options=StompEndOptions(queue)))
    end.send([delivery(1, "k", address=queue, **options)])
    _, ear = await bench.source(reading(queue))
    await ear.expect(1)
    return ear.deliveries[0].message


@on()
@pytest.mark.parametrize("version", ["1.1", "1.2"])
async def test_binary_bodies_and_awkward_header_names_survive(kit, queue, version):
    headers = {"a:b": "c:d", "two\nlines": "x\ny", "back\\slash": "\\n", "grüße": "°C"}
    async with bench_of(kit, options=StompOptions(version)) as bench:
        message = await round_trip(bench, queue, body=b"\xff\0\xfe\n\n", headers=headers, id=b"\xff\n")
    assert (message.body, message.id, properties_of(message).headers) == (b"\xff\0\xfe\n\n", b"\xff\n", headers)


@on()
async def test_a_publishers_headers_do_not_steer_the_broker(server, kit, queue):
    steering = {
        "activemq": {"expires": "soon", "transformation": "jms-map-json", "amq-msg-type": "text"}
        | {"JMSExpiration": "1", "JMSDeliveryMode": "1", "JMSXGroupSeq": "last", "ActiveMQ.Retain": "true"},
        "artemis": {"destination-type": "MULTICAST", "_AMQ_DUPL_ID": "1", "_AMQ_SCHED_DELIVERY": "9" * 15}
        | {"AMQ_SCHEDULED_DELAY": "9999999", "__HDR_ARRIVAL": "x", "JMS_AMQP_ORIGINAL_ENCODING": "7"},
        "rabbitmq": {"x-message-ttl": "0", "exclusive": "true", "CC": "other", "x-queue-type": "none", "x-delay": "9"},
    }[server] | {"timestamp": "noon", "destination": "/queue/other", "receipt": "7"}
    async with bench_of(kit) as bench:
        message = await round_trip(bench, queue, body=b"\xff", headers=steering)
    assert message.body == b"\xff"
    assert properties_of(message).headers == {f"x-original-{name}": value for name, value in steering.items()}


@on()
@pytest.mark.parametrize("address", ["/temp-queue/a", "/nowhere", "a/b", "amq.rabbitmq.reply-to", "/queue/answers"])
async def test_a_reply_address_passes_unless_the_broker_would_act_on_it(server, kit, queue, address):
    sent = to_message("", b"k", {"reply-to": address, "persistent": "false"}, b"x")
    async with bench_of(kit) as bench:
        end, ear = await bench.destination(DestinationSpec("out", options=StompEndOptions(queue)))
        end.send([Delivery(1, sent, 0, queue.encode())])
        await ear.until(lambda: ear.taken)
    [frame] = wait_until(lambda: kit.frames(queue.removeprefix("/queue/")))
    is_displaced = address != "/queue/answers" if server == "rabbitmq" else address == "/temp-queue/a"
    assert frame.headers["x-original-reply-to" if is_displaced else "reply-to"] == address
    assert frame.headers["persistent"] == "true"  # or the broker's restart would lose what the source let go of


@on()
async def test_expiry_priority_and_persistence_survive(kit, queue):
    async with bench_of(kit) as bench:
        message = await round_trip(bench, queue, ttl_ms=600_000, priority=7)
    assert 400_000 < message.ttl_ms <= 600_000 and (message.priority, message.persistent) == (7, True)


@on("activemq", "rabbitmq")
async def test_only_the_window_is_taken_and_only_what_was_settled_leaves(server, kit, queue):
    put(kit, queue, numbered(20))
    async with bench_of(kit) as bench:
        end, before = await bench.source(reading(queue, window=5), set_credit=False)
        await round_trip(bench, f"{queue}.marker")
        assert end.report().backlog == 0
        end.set_credit(5)
        await before.expect(5)
        _, rest = await bench.source(reading(queue))
        await rest.expect(15)
        assert end.report().backlog == 5
        end.settle(before.serials[2:4])
    async with bench_of(kit) as bench:
        _, after = await bench.source(reading(queue))
        await after.expect(18)
    assert sorted(after.bodies, key=int) == numbered(2) + numbered(16, 4)
    # RabbitMQ's `message-id` names one delivery, so it is no id.
    first = before.deliveries[0].message.id
    assert first == after.deliveries[after.bodies.index(b"0")].message.id and bool(first) == (server == "activemq")


@on()
async def test_heartbeats_keep_an_idle_connection(kit, queue):
    async with bench_of(kit, heartbeat=0.7) as bench:
        end, ear = await bench.source(reading(queue))
        await watched_for(end, 4)
        assert ear.error is None and not end.report().is_silent


@on("activemq")
async def test_stomps(kit, queue, tmp_path):
    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def unwrap(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", kit.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    certificate, body = make_certificate(tmp_path), bytes(range(256)) * 1000
    async with serving(unwrap, certificate) as port:
        url = f"stomps://admin:admin@127.0.0.1:{port}"
        async with Bench(BareStomp, url, tls=RemoteTls(certificate[0])) as bench:
            assert (await round_trip(bench, queue, body=body)).body == body
        async with Bench(BareStomp, url) as bench:
            with pytest.raises(LinkError, match="not trusted"):
                await bench.source(reading(queue))


@on("activemq")
async def test_a_missing_permission_is_waited_for(kit, queue):
    async with Bench(BareStomp, f"stomp://guest:guest@127.0.0.1:{kit.port}") as bench:
        end, ear = await bench.destination(DestinationSpec("out", options=StompEndOptions(queue)))
        end.send([delivery(1, "k", address=queue)])
        error = await ear.failure()
        assert "not authorized" in str(error) and not isinstance(error, PoisonSuspected) and not ear.nacks
        spec = reading(queue)
        _, ear = await bench.source(spec)
        assert "not authorized" in str(await ear.failure())
        with pytest.raises(LinkError, match="not authorized"):
            await bench.source(spec)


@on("activemq")
async def test_headers_too_long_are_refused_and_timestamps_change_their_unit(kit, queue):
    kit.speaker.call([Frame("SEND", {"destination": queue}, b"x")])
    async with bench_of(kit) as bench:
        _, heard = await bench.source(reading(queue))
        await heard.expect(1)
        assert abs(properties_of(heard.deliveries[0].message).timestamp - time.time()) < 600
        end, ear = await bench.destination(DestinationSpec("out", options=StompEndOptions(queue)))
        end.send([delivery(1, "k", address=queue, headers={"long": "x" * 11_000})])
        await ear.failure()
        assert [(nack.serial, nack.reason) for nack in ear.nacks] == [(1, NackReason.REFUSED)]


@on("rabbitmq")
async def test_binary_headers_from_an_amqp_publisher_do_not_block_the_queue(kit):
    name = new_name()
    async with bench_of(kit) as bench:
        with amqp.channel(kit.server) as channel:
            channel.queue_declare(name, durable=True)
        amqp.publish(kit.server, name, [b"1"], headers={"raw": "a\0b", "long": "x" * 70_000}, correlation_id=b"\xff")
        _, ear = await bench.source(reading(f"/amq/queue/{name}"))
        await ear.expect(1)
    properties = properties_of(ear.deliveries[0].message)
    assert (properties.headers["raw"], properties.correlation_id) == ("base64:YQBi", b"\xff")


@on("rabbitmq")
async def test_a_missing_exchange_is_waited_for_and_unchecked_routing_is_a_warning(kit):
    address = f"/exchange/{new_name()}/k"
    async with bench_of(kit) as bench:
        end, ear = await bench.destination(DestinationSpec("out", options=StompEndOptions(address)))
        assert "reaches no queue" in ear.destination_info.warning
        end.send([delivery(1, "k", address=address)])
        error = await ear.failure()
        assert "no exchange" in str(error) and not isinstance(error, PoisonSuspected) and not ear.taken


@on("rabbitmq")
async def test_a_missing_queue_is_waited_for_and_a_deleted_one_is_noticed(kit, monkeypatch):
    monkeypatch.setattr("adapters.stomp.remote.destination._RECHECK_SECONDS", 0.1)
    name = new_name()
    spec = DestinationSpec("out", options=StompEndOptions(f"/amq/queue/{name}"))
    async with Bench(BareStomp, kit.url(kit.port)) as bench:
        with pytest.raises(LinkError, match="there is no queue"):
            await bench.destination(spec)
        with amqp.channel(kit.server) as channel:
            channel.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum"})
        amqp.publish(kit.server, name, [b"first"])
        end, ear = await bench.destination(spec)
        [first] = amqp.take(kit.server, name, 1)
        assert not ear.destination_info.warning and not first.headers.get("x-delivery-count")
        kit.delete_source(name)
        end.send([delivery(1, "k", address=spec.options.destination)])
        assert "has been deleted" in str(await ear.failure())
        assert bench.local_site.drops.by_cause == {"perhaps sent to a deleted queue": 1}


@on("activemq", "rabbitmq")
async def test_the_type_makes_a_bare_name_a_topic(kit):
    name = new_name()
    async with bench_of(kit) as bench:
        _, ear = await bench.source(SourceSpec(name, options=StompEndOptions(name, DestinationType.TOPIC)))
        _, other = await bench.source(reading(f"/topic/{name}"))
        end, _ = await bench.destination(DestinationSpec("out", options=StompEndOptions(name, DestinationType.TOPIC)))
        end.send([delivery(1, "k", address=name)])
        await ear.expect(1)
        await other.expect(1)


@on("rabbitmq")
async def test_what_does_not_fit_an_amqp_message_is_refused(kit, queue):
    async with bench_of(kit) as bench:
        end, ear = await bench.destination(DestinationSpec("out", options=StompEndOptions(queue)))
        unfit = [
            delivery(1, "k", address=queue, id=b"x" * 256),
            delivery(2, "k", address=queue, headers={"ü" * 128: ""}),
            delivery(3, "k", address="/topic/" + "x" * 256),
        ]
        end.send([*unfit, delivery(4, "k", address=queue, id=b"x" * 255)])
        await ear.until(lambda: ear.taken == [4])
        assert [(nack.serial, nack.reason) for nack in ear.nacks] == [(n, NackReason.REFUSED) for n in (1, 2, 3)]


@on("rabbitmq")
def test_a_full_queue_is_waited_for(kit, make_site, make_line):
    name, line = new_name(), make_line(kit.port)
    with amqp.channel(kit.server) as channel:
        channel.queue_declare(name, durable=True, arguments={"x-max-length": 3, "x-overflow": "reject-publish"})
    site = make_site(f"""
        remotes: {{far: {{url: "{kit.url(line.port)}", heartbeat: 1s, timeout: 2s}}}}
        shovels:
          move:
            from: {{queue: out}}
            to: {{remote: far, destination: /amq/queue/{name}}}
            retry: {{first: 20ms, max: 100ms, attempts: 2}}
    """)
    amqp.publish(site, "out", numbered(6))
    link_of(site, state="retrying", error=saying("queue is full"))
    enough = line.connections + 2 * 6  # more tries than `attempts`, each with a connection to check the queue
    wait_until(lambda: line.connections >= enough)
    assert site.links()["move"]["parked"] == 0
    got = set()

    def has_all():
        if count := amqp.depth(kit.server, name):
            got.update(amqp.bodies_of(amqp.take(kit.server, name, count)))
        return got == set(numbered(6))

    wait_until(has_all, 60, show=lambda: (got, site.log()))


@on()
def test_shovels_both_ways_do_not_echo(kit, make_site):
    name = new_name()
    site = make_site(f"""
        site: {name}
        remotes: {{far: "{kit.url(kit.port)}"}}
        queues: {{seen: {{bind: {{key: {name}}}}}}}
        shovels:
          out: {{from: {{key: {name}}}, to: {{remote: far, destination: "/topic/{{key}}"}}}}
          in: {{from: {{remote: far, destination: /topic/{name}}}, to: {{key: "{{key}}"}}}}
    """)
    link_of(site, "in", state="running")
    amqp.publish(site, name, [b"ours"], "amq.topic")
    link_of(site, "in", dropped=1)
    kit.speaker.call([Frame("SEND", {"destination": f"/topic/{name}"}, b"theirs")])
    link_of(site, "out", moved=1, dropped=1)
    assert amqp.bodies_of(amqp.take(site, "seen", 2)) == [b"ours", b"theirs"]
