"""Our federation links to a real RabbitMQ."""

import contextlib

import pytest
from pika import BasicProperties

from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp, mqtt
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until
from tests.system.federation.mesh import wait_until_wanted
from tests.system.federation.rabbit import Bench, wait_for_answers
from tests.system.federation.workers import worker

DIRECT_REPLY = "amq.rabbitmq.reply-to"
SHORT_GRACE = ("-c", "from adapters.link.local import federated as f; f.GRACE_MS = 0; import gateway.__main__")


@pytest.fixture
def bench(rabbitmq, make_site):
    with contextlib.ExitStack() as cleanup:
        yield Bench(rabbitmq, make_site, cleanup)


def test_pull_mirrors_bindings_within_the_pattern(bench):
    bench.declare_exchange()
    site = bench.site('key: "eu.#"')
    for key in ("eu.a", "us.a", "*.b"):
        bench.bind(site, key)
    bench.mirrored("eu.a", "*.b")
    for key in ("eu.a", "us.a", "us.b", "eu.c", "eu.b"):
        bench.publish(bench.rabbit, key, key.encode(), headers={"own": 1})
    got = bench.take(site, 2)
    assert bodies_of(got) == [b"eu.a", b"eu.b"]
    source = {"uri": f"amqp://127.0.0.1:{bench.rabbit.port()}", "exchange": bench.name, "vhost": "/"}
    assert got[0].headers == {"own": 1, "x-received-from": [{**source, "cluster-name": bench.cluster}]}
    bench.unbind(site, "*.b")
    bench.mirrored("eu.a")
    link_of(site, "link0", moved=2, backlog=0)


@pytest.mark.parametrize(
    ("here", "there", "key", "arguments", "bound", "crossing"),
    [
        ("direct", "direct", "*", None, "*", 1),
        ("fanout", "fanout", "", None, "#", 2),
        ("headers", "headers", "", {"x-match": "any", "size": 3, "colour": "red"}, "#", 1),
        ("headers", "headers", "", {"x-match": "all-with-x", "size": 3, "x-kind": "a"}, "#", 1),
        ("headers", "topic", "", {"size": 3}, "#", 2),
    ],
)
def test_pull_with_each_type_of_exchange(bench, here, there, key, arguments, bound, crossing):
    bench.declare_exchange(there)
    site = bench.site("direction: pull", kind=here)
    bench.bind(site, key, arguments)
    bench.mirrored(bound)
    bench.publish(bench.rabbit, "other", b"other", headers={"size": 4})
    bench.publish(bench.rabbit, "*", b"wanted", headers={"size": 3, "x-kind": "a"})
    wanted = [b"other", b"wanted"] if here == "fanout" else [b"wanted"]
    assert bench.bodies(site, len(wanted)) == wanted
    link_of(site, "link0", moved=len(wanted), dropped=crossing - len(wanted))


def test_a_wildcard_on_a_direct_exchange_there_is_reported(bench):
    bench.declare_exchange("direct")
    site = bench.site("direction: pull", "key: [a.x, a.y, b.x]")
    bench.bind(site, "a.*")
    link_of(site, "link0", error=saying("is a direct exchange"))
    bench.mirrored("a.x", "a.y", link="link1")
    bench.publish(bench.rabbit, "a.y", b"listed")
    assert bench.bodies(site, 1) == [b"listed"]
    bench.unbind(site, "a.*")
    link_of(site, "link0", state="running", error=None)


def test_bindings_outlast_outages_and_restarts_until_the_grace_ends(bench, make_line):
    bench.declare_exchange()
    line = make_line(bench.rabbit.port())
    site = bench.site("direction: pull", port=line.port)
    for key in ("kept", "gone", "late"):
        bench.bind(site, key)
    bench.mirrored("kept", "gone", "late")
    line.cut()
    bench.publish(bench.rabbit, "kept", *numbered(3))
    bench.unbind(site, "gone")
    site.restart(hard=True)
    bench.unbind(site, "late")
    bench.bind(site, "new")
    line.restore()
    assert bench.bodies(site, 3) == numbered(3)
    bench.mirrored("kept", "gone", "late", "new")
    bench.bind(site, "late")
    site.stop()
    site.launcher, site.forked, site.plain = SHORT_GRACE, False, True
    site.start()
    bench.mirrored("kept", "late", "new")


def test_both_ways_each_message_arrives_once_and_nothing_echoes(bench):
    bench.declare_exchange()
    site = bench.site('direction: both, key: "in.#"')
    bench.routes(site, "in.probe")
    for broker in (site, bench.rabbit):
        bench.bind(broker, "*.a")
    bench.mirrored("*.a")
    bench.publish(site, "out.a", b"stays")
    bench.publish(site, "in.a", *numbered(50))
    got = bench.take(bench.rabbit, 50)
    assert bodies_of(got) == numbered(50)
    entry = {"uri": f"crossdock://{bench.name}", "exchange": bench.name, "cluster-name": bench.name, "vhost": "/"}
    assert got[0].headers["x-received-from"] == [entry]
    bench.publish(bench.rabbit, "in.a", b"theirs")
    assert bench.bodies(site, 52) == [b"stays", *numbered(50), b"theirs"]
    bench.publish(site, "in.a", b"last")
    assert bench.bodies(bench.rabbit, 2) == [b"theirs", b"last"]
    link_of(site, "link0", moved=52, parked=0)


def test_a_message_that_rabbitmq_dead_letters_is_no_echo(bench):
    bench.declare_exchange()
    site = bench.site("direction: both")
    bench.bind(site, "dead")
    bench.mirrored("dead")
    with amqp.channel(bench.rabbit) as channel:
        onward = {"x-message-ttl": 0, "x-dead-letter-exchange": bench.name, "x-dead-letter-routing-key": "dead"}
        channel.queue_declare(bench.name, durable=True, arguments=onward)
        channel.queue_bind(bench.name, bench.name, "job")
    bench.routes(site, "probe")
    bench.publish(site, "job", b"late")
    [got] = bench.take(site, 1)
    assert (got.body, got.headers["x-death"][0]["reason"]) == (b"late", "expired")


def test_max_hops_counts_the_brokers_in_x_received_from(bench):
    bench.declare_exchange()
    site = bench.site("max_hops: 2")
    bench.bind(site)
    bench.mirrored("#")
    one, two = ({"cluster-name": name, "vhost": "/"} for name in ("one", "two"))
    for body, entries in ((b"far", [two, one]), (b"a", [one]), (b"b", [one]), (b"odd", "text"), (b"bare", [7])):
        bench.publish(bench.rabbit, "key", body, headers={"x-received-from": entries})
    got = bench.take(site, 4)
    assert bodies_of(got) == [b"a", b"b", b"odd", b"bare"]
    assert [entry["cluster-name"] for entry in got[0].headers["x-received-from"]] == [bench.cluster, "one"]
    assert got[0].properties.message_id != got[1].properties.message_id


def test_a_message_that_also_comes_by_way_of_rabbitmq_arrives_once(bench):
    bench.declare_exchange()
    first = bench.site("direction: push", suffix="a")
    second = bench.site("direction: pull", "remote: peer", suffix="b", peer=first)
    bench.bind(second, "key")
    bench.mirrored("key", suffix="b")
    wait_until_wanted(first, second, bench.name)
    before = sum(link["duplicates"] for link in second.links().values())
    bench.publish(first, "key", *numbered(20))
    wait_until(lambda: sum(link["duplicates"] for link in second.links().values()) >= before + 20)
    bench.publish(bench.rabbit, "key", b"last")
    assert bench.bodies(second, 21) == [*numbered(20), b"last"]


def test_a_retained_message_crosses_as_a_plain_one(bench):
    site = bench.site(f'topic: "{bench.name}/#", direction: push')
    bench.bind(bench.rabbit, f"{bench.name}.#", exchange="amq.topic")
    with mqtt.MqttClient(site.port("mqtt")) as device:
        device.publish(f"{bench.name}/state", b"on", retain=True)
        device.publish(f"{bench.name}/state", b"", retain=True)
    assert bench.bodies(bench.rabbit, 2) == [b"on", b""]


@pytest.mark.parametrize("kind", ["exchange", "queue"])
def test_a_caller_at_rabbitmq_gets_its_reply(bench, kind):
    bench.declare_exchange()
    site = bench.site(f"queue: {bench.name}" if kind == "queue" else "direction: pull")
    if kind == "exchange":
        bench.bind(site, bench.name)
        bench.mirrored(bench.name)
    with amqp.channel(bench.rabbit) as caller:
        address = caller.queue_declare("", exclusive=True).method.queue if kind == "queue" else DIRECT_REPLY
        replies = []
        caller.basic_consume(address, lambda *delivery: replies.append(delivery[-1]), auto_ack=True)
        exchange = bench.name if kind == "exchange" else ""
        caller.basic_publish(exchange, bench.name, b"ask", BasicProperties(reply_to=address))
        (request,) = bench.take(site, 1)
        amqp.publish(site, request.properties.reply_to, [b"answer"])
        assert wait_until(lambda: caller.connection.process_data_events(0.02) or replies) == [b"answer"]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_pull_takes_work_only_for_free_room_and_after_the_consumers_there(bench, kind):
    name, rabbit = bench.name, bench.rabbit
    with amqp.channel(rabbit) as channel:
        channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind})
    site = bench.site(f"queue: {name}")
    amqp.publish(rabbit, name, numbered(10))
    with worker(site, name, 3) as ours:
        assert ours.wait_for(3) == numbered(3)
        wait_until(lambda: bench.consumers() == 0, what="the link to stop consuming")
        assert (amqp.depth(rabbit, name), amqp.depth(site, name)) == (7, 0)
        assert ours.wait_for(10, finishing=True) == numbered(10)
        with worker(rabbit, name, 2) as theirs:
            amqp.publish(rabbit, name, [b"a", b"b", b"c"])
            assert theirs.wait_for(2) == [b"a", b"b"]
            assert ours.wait_for(11)[10:] == [b"c"]


def test_push_sends_work_only_while_a_consumer_there_keeps_up(bench, make_line):
    name, rabbit, line = bench.name, bench.rabbit, make_line(bench.rabbit.port())
    site = bench.site(f"queue: {name}, direction: push", port=line.port)
    amqp.publish(site, name, numbered(40))
    wait_for_answers(line)
    assert amqp.depth(site, name) == 40
    with worker(rabbit, name, 2) as theirs:
        theirs.wait_for(2)
        wait_until(lambda: amqp.depth(rabbit, name))
        wait_for_answers(line)
        assert amqp.depth(rabbit, name) <= 2
        assert theirs.wait_for(40, finishing=True) == numbered(40)


def test_work_does_not_bounce_and_is_no_repeat_when_it_crosses_again(bench, make_line):
    name, rabbit, line = bench.name, bench.rabbit, make_line(bench.rabbit.port())
    site = bench.site(f"queue: {name}, direction: both", port=line.port)
    amqp.publish(site, name, [b"job"], ids=["one"])
    for crossings, broker in enumerate((rabbit, site, rabbit, site), 1):
        with worker(broker, name, 5) as leaver:
            assert leaver.wait_for(1) == [b"job"]
            link_of(site, "link0", moved=crossings)
            wait_for_answers(line)
        wait_until(lambda broker=broker: amqp.depth(broker, name))
        wait_for_answers(line)
        assert amqp.depth(broker, name) == 1
    link_of(site, "link0", moved=4, duplicates=0)


@pytest.mark.parametrize("direction", ["pull", "push"])
def test_no_work_is_lost_when_the_line_breaks(bench, make_line, direction):
    name, line = bench.name, make_line(bench.rabbit.port())
    site = bench.site(f"queue: {name}, direction: {direction}", port=line.port)
    sender, receiver = (site, bench.rabbit) if direction == "push" else (bench.rabbit, site)
    amqp.publish(sender, name, numbered(600), ids=[str(number) for number in range(600)])
    with worker(receiver, name, 50) as far:
        for count in (100, 300):
            far.wait_for(count, finishing=True)
            line.reset()
        while len(set(far.bodies)) < 600:
            far.wait_for(len(far.bodies) + 1, finishing=True)
    assert direction == "push" or sorted(far.bodies) == sorted(numbered(600))
