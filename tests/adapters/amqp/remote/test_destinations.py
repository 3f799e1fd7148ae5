"""Links to RabbitMQ: what it returns, refuses and blocks, and what must reach it unchanged."""

import asyncio
import struct
import time
from contextlib import suppress
from decimal import Decimal

import pytest

from adapters.amqp import content
from adapters.amqp.remote.connector import AmqpConnector
from adapters.amqp.tables import encode_value, join_table, long
from adapters.link.contract import LinkError, Pushback
from adapters.link.specs import DestinationSpec
from tests.adapters.amqp.remote.rig import RawClient, control, routes, running, there
from tests.adapters.link.kit import Letter
from tests.adapters.link.listeners import Bench, delivery
from tests.adapters.link.rig import new_name
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.line import FROM_TARGET
from tests.support.wait import wait_until

OUT = {"queue": "out"}


@pytest.fixture
def name(kit):
    """Of a queue at RabbitMQ, and of a headers exchange that routes to it what has the header `ok`."""
    name = new_name()
    kit.declare(name)
    kit.channel.exchange_declare(name, "headers", durable=True)
    kit.channel.queue_bind(name, name, "", {"ok": 1})
    return name


def test_properties_make_the_round_trip_byte_for_byte(kit, rabbitmq, make_site):
    start, end = new_name(), new_name()
    headers = [
        (b"\xff\xfe", b"S" + long(b"\xff")),
        (b"n" * 255, b"d" + struct.pack(">d", 0.1)),
        (b"single", b"f" + struct.pack(">f", 0.5)),
        (b"small", b"b\x01"),
        (b"wide", b"l" + (1).to_bytes(8)),
        (b"bytes", b"x" + long(b"\0\xff")),
        (b"microseconds", b"T" + (1_700_000_000_000_000).to_bytes(8)),
    ]
    fields = {
        content.HEADERS: join_table(sorted(headers)),  # as RabbitMQ would
        content.DELIVERY_MODE: content.PERSISTENT,
        content.CORRELATION_ID: b"\xff\x00",
        content.MESSAGE_ID: b"\xfe\x01",
        content.TIMESTAMP: (1 << 63).to_bytes(8),
    }
    sent = content.join_properties(fields)
    shovels = {"in": (there(queue=start), OUT), "out": (OUT, there(queue=end))}
    site = running(make_site(routes(rabbitmq.url, shovels)))
    with RawClient(rabbitmq) as client:
        client.publish(start, sent, b"body")
        assert wait_until(lambda: client.get(end), show=site.links) == (sent, b"body")


def test_odd_properties_do_not_stop_a_source(kit, name, rabbitmq, make_site):
    deep = encode_value(1)
    for _ in range(40):
        deep = b"A" + long(deep)
    site = make_site(routes(rabbitmq.url, {"move": (there(queue=name), {"queue": "in"})}))
    with RawClient(rabbitmq) as client:
        client.publish(name, content.join_properties({content.HEADERS: join_table([(b"deep", deep)])}), b"deep")
        client.publish(name, content.join_properties({content.EXPIRATION: b"600001"}), b"timed")
    amqp.publish(rabbitmq, name, [b"forged"], headers={"x-crossdock-path": ["here", [[1]]]})
    first, second, third = amqp.take(site, "in", 3)
    assert first.body == b"deep" and deep in first.headers["x-unreadable-properties"]
    assert 540_000 < int(second.properties.expiration) <= 600_001  # less the time that the link held it
    assert second.properties.priority is None
    assert third.headers == {"x-crossdock-path": ["here", [[1]]]}


def test_what_would_close_the_channel_or_route_copies_is_set_aside(kit, name, rabbitmq, make_site):
    other = new_name()
    kit.declare(other)
    text = routes(rabbitmq.url, {"move": (OUT, there(queue=name))}, queues={"out": {"bind": {"key": "a.b"}}})
    site = running(make_site(text))
    amqp.publish(site, "out", [b"user"], user_id="guest", expiration="600000")
    amqp.publish(site, "out", [b"copies"], headers={"CC": [other]})
    assert site.http("POST", "/v1/topics/a/b", b"foreign").status < 300
    user, copies, foreign = amqp.take(rabbitmq, name, 3)
    assert (user.properties.user_id, user.headers) == (None, {"x-user-id": "guest"})
    assert 540_000 < int(user.properties.expiration) <= 600_000
    assert copies.headers == {"x-cc": [other]} and amqp.depth(rabbitmq, other) == 0
    assert (foreign.headers["x-routing-key"], foreign.properties.delivery_mode) == ("a.b", 2)
    assert "retrying" not in site.log()


def test_properties_too_large_for_a_frame_are_parked(name, rabbitmq, make_site):
    shovel = (OUT, there(queue=name), {"headers": {"padding": "x" * 60_000}})
    site = running(make_site(routes(rabbitmq.url, {"move": shovel})))
    amqp.publish(site, "out", [b"large"], headers={"large": "x" * 100_000})
    amqp.publish(site, "out", [b"next"])
    assert bodies_of(amqp.take(rabbitmq, name, 1)) == [b"next"]
    assert "bytes of properties" in amqp.take(site, "move.parked", 1)[0].headers["x-parked-reason"]
    assert "retrying" not in site.log()


def test_a_denied_key_is_singled_out_but_a_denied_exchange_parks_nothing(kit, rabbitmq, make_line, make_site):
    name, line = new_name(), make_line(rabbitmq.port())
    kit.declare(name)
    kit.channel.exchange_declare(name, "topic", durable=True)
    kit.channel.queue_bind(name, name, "#")
    rabbitmq.api("PUT", f"/api/users/{name}", {"password": name, "tags": ""})
    rights = {"configure": "^$", "write": "^$", "read": ".*"}
    rabbitmq.api("PUT", f"/api/permissions/%2F/{name}", rights)
    rabbitmq.api("PUT", f"/api/topic-permissions/%2F/{name}", {"exchange": name, "write": "^ok$", "read": ".*"})
    shovels = {"move": ({"key": "#"}, there(exchange=name))}
    site = running(make_site(routes(f"amqp://{name}:{name}@127.0.0.1:{line.port}", shovels)))
    amqp.publish(site, "ok", numbered(20), "amq.topic")
    wait_until(lambda: line.connections > 12)
    link_of(site, state="retrying", parked=0, backlog=20, error=saying("ACCESS_REFUSED"))
    rabbitmq.api("PUT", f"/api/permissions/%2F/{name}", rights | {"write": name})
    assert bodies_of(amqp.take(rabbitmq, name, 20)) == numbered(20)

    link_of(site, backlog=0)
    amqp.publish(site, "denied", [b"poison"], "amq.topic")
    amqp.publish(site, "ok", numbered(5), "amq.topic")
    assert bodies_of(amqp.take(rabbitmq, name, 5)) == numbered(5)
    [parked] = amqp.take(site, "move.parked", 1)
    assert parked.body == b"poison" and parked.headers["x-parked-reason"].startswith("failed 3 times: ACCESS_REFUSED")


def test_a_publisher_cannot_command_the_broker_but_the_route_file_can(name, rabbitmq, make_site):
    shovel = (OUT, there(queue=name), {"headers": {"x-delay": "5"}})
    site = running(make_site(routes(rabbitmq.url, {"move": shovel, "plain": ({"queue": "plain"}, there(queue=name))})))
    amqp.publish(site, "plain", [b"commands"], headers={"x-delay": 9000, "x-deduplication-header": "same"})
    [got] = amqp.take(rabbitmq, name, 1)
    assert got.headers == {"x-original-x-delay": 9000, "x-original-x-deduplication-header": "same"}
    # RabbitMQ takes this address only from a channel that consumes from it.
    assert site.http("POST", "/v1/queues/out", b"asks", {"Reply-To": "amq.rabbitmq.reply-to"}).status < 300
    [got] = amqp.take(rabbitmq, name, 1)
    assert got.properties.reply_to is None
    assert (got.headers["x-reply-to"], got.headers["x-delay"]) == ("amq.rabbitmq.reply-to", "5")
    assert "retrying" not in site.log()


def test_a_transient_message_becomes_one_that_outlasts_the_brokers_restart(name, rabbitmq, make_site):
    site = running(make_site(routes(rabbitmq.url, {"move": (OUT, there(queue=name))})))
    for mode in (None, 1):
        amqp.publish(site, "out", [b"transient"], ids=[str(mode)], delivery_mode=mode)
    assert [got.properties.delivery_mode for got in amqp.take(rabbitmq, name, 2)] == [2, 2]


def test_a_stream_gets_the_headers_that_it_would_drop_or_choke_on(kit, rabbitmq, make_site):
    name = new_name()
    shovels = {"move": ({"key": "#"}, there(stream=name)), "back": (there(stream=name, start="first"), {"queue": "in"})}
    site = running(make_site(routes(rabbitmq.url, shovels)))
    price = Decimal("1.25")
    headers = {"list": [1, price], "table": {"a": 1}, "x-list": [2], "price": price, "x-stream-filter-value": 3}
    amqp.publish(site, "a.b", [b"one"], "amq.topic", headers=headers)
    assert amqp.take(site, "in", 1)[0].headers == {
        "x-original-list": [1, "1.25"],
        "x-original-table": {"a": 1},
        "x-list": [2],
        "price": "1.25",
        "x-original-x-stream-filter-value": 3,
        "x-original-x-routing-key": "a.b",
    }


def test_a_return_is_matched_to_its_message_although_ids_repeat(name, rabbitmq, make_site):
    site = make_site(routes(rabbitmq.url, {"move": (OUT, there(exchange=name), {"dedup": "off", "paused": True})}))
    with amqp.channel(site) as channel:
        channel.confirm_delivery()
        for number in range(30):
            headers = {"ok": number % 3}
            properties = amqp.pika.BasicProperties(headers=headers, message_id="same", delivery_mode=2)
            channel.basic_publish("", "out", b"%d" % number, properties)
    site.rewrite(site.file.read_text().replace("paused: true", "paused: false"))
    site.restart()
    link_of(site, moved=10, parked=20)
    assert bodies_of(amqp.take(rabbitmq, name, 10)) == numbered(30)[1::3]
    assert amqp.take(site, "move.parked", 1)[0].headers["x-parked-reason"].startswith("unroutable")


def test_an_exchange_and_a_route_are_waited_for(kit, rabbitmq, make_site):
    name = new_name()
    to = there(exchange=name, unroutable="wait")
    site = make_site(routes(rabbitmq.url, {"move": ({"key": "#"}, to)}))
    for key in ("a", "b", "a"):
        amqp.publish(site, key, [key.encode()], exchange="amq.topic")
    link_of(site, state="retrying", error=saying(f"no exchange '{name}'"))
    assert rabbitmq.api("GET", f"/api/exchanges/%2F/{name}").status == 404
    kit.declare(name)
    kit.channel.exchange_declare(name, "direct", durable=True)
    kit.channel.queue_bind(name, name, "a")
    link_of(site, moved=1, error=saying("matches the key 'b'"))
    kit.channel.queue_bind(name, name, "b")
    assert bodies_of(amqp.take(rabbitmq, name, 3)) == [b"a", b"b", b"a"]
    kit.channel.exchange_delete(name)
    amqp.publish(site, "a", [b"later"], exchange="amq.topic")
    link_of(site, error=saying("no exchange"), parked=0, backlog=1)


def test_a_full_queue_holds_the_rest_back_in_order(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name, max_length=10, overflow="reject-publish")
    site = running(make_site(routes(rabbitmq.url, {"move": (OUT, there(queue=name))})))
    amqp.publish(site, "out", numbered(100))
    link_of(site, state="retrying", moved=10, error=saying("refused a message"))
    got = []

    def drain():
        got.append(kit.channel.basic_get(name, auto_ack=True)[2])
        return len(list(filter(None, got))) == 100

    deadline = time.monotonic() + 60
    while not drain():
        assert time.monotonic() < deadline
        time.sleep(0.002)
    assert list(filter(None, got)) == numbered(100)
    link_of(site, moved=100, parked=0)


def test_a_deleted_queue_is_made_again_and_an_id_is_the_same_on_each_try(kit, name, rabbitmq, make_line, make_site):
    line = make_line(rabbitmq.port())
    site = running(make_site(routes(kit.url(line.port), {"move": (OUT, there(queue=name))})))
    kit.channel.queue_delete(name)
    amqp.publish(site, "out", [b"kept"])
    assert bodies_of(amqp.take(rabbitmq, name, 1)) == [b"kept"]
    link_of(site, state="running", backlog=0)
    line.hold(FROM_TARGET)
    amqp.publish(site, "out", [b"twice"])
    [first] = amqp.take(rabbitmq, name, 1)
    site.kill()
    line.reset()
    line.restore()
    site.start()
    [second] = amqp.take(rabbitmq, name, 1)
    assert first.properties.message_id and second.properties.message_id == first.properties.message_id


def test_a_memory_alarm_is_named_stops_no_source_and_repeats_nothing(kit, name, rabbitmq, make_line, make_site):
    source, line = new_name(), make_line(rabbitmq.port())
    kit.declare(source)
    kit.put(source, [Letter(body) for body in numbered(50)])
    shovels = {"move": (OUT, there(queue=name)), "back": (there(queue=source), {"queue": "in"}, {"window": 5})}
    timing = {"heartbeat": "1s", "timeout": "3s"}
    control(rabbitmq, "set_vm_memory_high_watermark", "0")
    try:
        site = make_site(routes(kit.url(line.port), shovels, timing))
        amqp.publish(site, "out", numbered(100))
        link_of(site, state="retrying", error=saying("blocks publishers: low on memory"))
        assert bodies_of(amqp.take(site, "in", 50)) == numbered(50)
    finally:
        control(rabbitmq, "set_vm_memory_high_watermark", "0.6")
    link_of(site, moved=100, parked=0)
    assert line.connections == 3
    assert amqp.depth(rabbitmq, name) == 100
    assert bodies_of(amqp.take(rabbitmq, name, 100)) == numbered(100)


async def test_a_refusal_that_comes_after_a_memory_alarm_is_told_to_the_next_attempt(kit, rabbitmq):
    name = new_name()
    kit.declare(name, max_length=1, overflow="reject-publish")
    spec = DestinationSpec("move", name)
    async with Bench(AmqpConnector, rabbitmq.url) as bench:
        await asyncio.to_thread(control, rabbitmq, "set_vm_memory_high_watermark", "0")
        try:
            end, first = await bench.destination(spec)
            end.send([delivery(serial, "key", b"x" * 4000) for serial in range(100)])
            assert "blocks publishers" in str(await first.failure())
        finally:
            await asyncio.to_thread(control, rabbitmq, "set_vm_memory_high_watermark", "0.6")
        second = None
        async with asyncio.timeout(60):
            while second is None:
                await asyncio.sleep(0.05)
                with suppress(LinkError):  # until the blocked connection has its answers
                    _, second = await bench.destination(spec)
        assert second.pushbacks == [Pushback.NO_ROOM]


def test_two_shovels_between_the_same_exchanges_do_not_echo(kit, rabbitmq, make_site):
    name = new_name()
    kit.channel.exchange_declare(name, "topic", durable=True)
    kit.declare(name)
    kit.channel.queue_bind(name, name, "#")
    kit.declare(f"{name}.log", "stream")  # RabbitMQ converts the headers for it, and must cope with our path
    kit.channel.queue_bind(f"{name}.log", name, "#")
    here, off = {"key": "t.#"}, {"dedup": "off"}
    shovels = {"up": (here, there(exchange=name, key="{key}"), off)}
    shovels["down"] = (there(exchange=name, **here), {"key": "{key}"}, off)
    site = running(make_site(routes(rabbitmq.url, shovels, queues={"seen": {"bind": here}})))
    amqp.publish(site, "t.1", [b"from here"], exchange="amq.topic")
    amqp.publish(rabbitmq, "t.1", [b"from there"], exchange=name)
    for link in shovels:
        link_of(site, link, moved=1, dropped=1, backlog=0)
    assert (amqp.depth(site, "seen"), amqp.depth(rabbitmq, name)) == (2, 2)
