"""Links from RabbitMQ's queues, exchanges and streams."""

import random

import psutil
import pytest

from tests.adapters.amqp.remote.rig import routes, running, there
from tests.adapters.link.kit import Letter
from tests.adapters.link.rig import new_name
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.line import FROM_TARGET, TO_TARGET
from tests.support.wait import wait_until

IN = {"queue": "in"}


def put(kit, key, *bodies, exchange=""):
    kit.publish(exchange, key, [Letter(body) for body in bodies])


def expect(site, *bodies, queue="in"):
    got = amqp.take(site, queue, len(bodies))
    assert bodies_of(got) == list(bodies)
    return got


@pytest.mark.parametrize("to_another_site", [False, True])
def test_twenty_cuts_deliver_no_duplicate(kit, line, make_line, make_site, to_another_site):
    name, lines, remotes, to = new_name(), [line], {}, IN
    kit.declare(name)
    if to_another_site:
        far = make_site("site: far")
        lines.append(make_line(far.port("http")))
        remotes, to = {"far": f"crossdock://127.0.0.1:{lines[1].port}"}, {"remote": "far", **IN}
    site = running(make_site(routes(kit.url(line.port), {"move": (there(queue=name), to)}, remotes=remotes)))
    target, chance = far if to_another_site else site, random.Random(5)
    for cut in range(20):
        link_of(site, state="running")
        put_ids = [Letter(body, body.decode()) for body in numbered(100, cut * 100)]
        kit.put(name, put_ids[:10])
        wait_until(lambda cut=cut: amqp.depth(target, "in") == cut * 100 + 10, 40, show=site.links)
        # What confirms the next ones is lost: the acknowledgements to RabbitMQ, or the other site's answers.
        held = chance.choice(lines)
        held.hold(TO_TARGET if held is line else FROM_TARGET)
        kit.put(name, put_ids[10:])
        wait_until(lambda cut=cut: amqp.depth(target, "in") > cut * 100 + 10, 40, show=site.links)
        for each in lines:
            each.cut()
        for each in lines:
            each.restore()
    kit.put(name, [Letter(b"2000", "last")])
    expect(target, *numbered(2001))
    link_of(site, backlog=0, parked=0, duplicates=lambda count: count >= 20)
    assert amqp.depth(target, "in") == 0


def test_a_missing_queue_is_created_and_an_existing_one_used_as_it_is(kit, rabbitmq, make_site):
    missing, odd = f"größe ({new_name()})!", new_name()
    kit.channel.queue_declare(odd, durable=True, auto_delete=True, arguments={"x-max-priority": 3})
    shovels = {"a": (there(queue=missing), IN), "b": (there(queue=odd), {"queue": "odd"})}
    site = running(make_site(routes(rabbitmq.url, shovels)))
    kit.channel.queue_declare(missing, durable=True)  # refused if it were not durable
    put(kit, missing, b"one")
    expect(site, b"one")
    # The consumer is replaced after the first message, and that must not delete this queue.
    put(kit, odd, *numbered(200))
    expect(site, *numbered(200), queue="odd")
    assert "retrying" not in site.log()


def test_a_refusal_to_consume_stands_until_it_is_lifted(kit, line, make_site):
    name = new_name()
    kit.declare(name)
    tag = kit.channel.basic_consume(name, print, exclusive=True)
    site = make_site(routes(kit.url(line.port), {"move": (there(queue=name), IN)}))
    wait_until(lambda: line.connections > 4)
    link_of(site, state="retrying", error=saying("in exclusive use"))
    assert site.log().count("is retrying") == 1
    kit.channel.basic_cancel(tag)
    put(kit, name, b"one", b"two")
    expect(site, b"one", b"two")


def test_a_dead_lettered_message_is_a_new_attempt(kit, rabbitmq, make_site):
    name, delay = new_name(), new_name()
    kit.declare(name)
    kit.declare(delay, message_ttl=0, dead_letter_exchange="", dead_letter_routing_key=name)
    site = make_site(routes(rabbitmq.url, {"move": (there(queue=name), IN)}))
    for queue in (name, delay):
        kit.put(queue, [Letter(b"job", "same")])
        expect(site, b"job")


def test_large_bodies_wait_at_the_broker_while_the_destination_is_full(kit, line, make_site):
    steady, mixed, body = new_name(), new_name(), bytes(1 << 20)
    kit.declare(steady)
    kit.declare(mixed)
    put(kit, mixed, b"a small one, which opens the window wide")
    for name in (steady, mixed):
        put(kit, name, *[body] * 120)
    full = {"max_length": 2, "overflow": "reject"}
    shovels = {name: (there(queue=name), {"queue": name}, {"paused": True}) for name in (steady, mixed)}
    text = routes(kit.url(line.port), shovels, queues={steady: full, mixed: full})
    site = make_site(text)
    idle = psutil.Process(site.pid).memory_info().rss
    site.rewrite(text.replace("paused: true", "paused: false"))
    site.restart()
    for name in (steady, mixed):
        link_of(site, name, moved=2, error=saying("is full"))
    # A link that has stood still for a second tries an exclusive consumer, and by then it has asked for all it would.
    wait_until(lambda: f"'{steady}' in vhost '/' in exclusive use" in kit.server.log(), 40)
    wait_until(lambda: line.bytes[FROM_TARGET] > 40 << 20, 40, show=lambda: line.bytes)
    assert amqp.depth(kit.server, steady) >= 100
    assert psutil.Process(site.pid).memory_info().rss - idle < 110 << 20
    site.rewrite(routes(kit.url(line.port), {mixed: shovels[mixed][:2]}, queues={mixed: {}}))
    site.restart()
    link_of(site, mixed, moved=121, backlog=0)
    for name in (steady, mixed):
        kit.channel.queue_delete(name)


def test_the_links_of_a_small_site_share_what_they_ask_for(make_site):
    """At 128MiB they have 4 MiB together, which is five of these messages for each."""
    names = [f"q{number}" for number in range(4)]
    far = make_site("site: far")
    for name in names:
        with amqp.channel(far) as channel:
            channel.queue_declare(name, durable=True)
        amqp.publish(far, name, [body.ljust(200_000) for body in numbered(20)])
    url = f"amqp://guest:guest@127.0.0.1:{far.port('amqp')}"
    shovels = {name: (there(queue=name), {"queue": name}) for name in names}
    full = {name: {"max_length": 1, "overflow": "reject"} for name in names}
    site = make_site(routes(url, shovels, queues=full, limits={"memory": "128MiB"}))

    def prefetches():
        return [consumer["prefetch_count"] for consumer in far.http("GET", "/api/consumers").json()]

    wait_until(lambda: prefetches() == [5] * 4, show=prefetches)
    for name in names:
        link_of(site, name, moved=1)


def test_a_buffer_follows_the_route_file(kit, rabbitmq, make_site):
    name = new_name()

    def written(keys, most):
        buffer = {"max_length": most, "max_bytes": "1MiB", "max_age": "1h", "overflow": "reject"}
        return routes(rabbitmq.url, {name: (there(exchange=name, key=keys), IN, {"buffer": buffer})})

    site = make_site(written(["a.*", "b.#"], 50))
    link_of(site, name, state="retrying", error=saying(f"no exchange '{name}'"))
    assert rabbitmq.api("GET", f"/api/exchanges/%2F/{name}").status == 404
    kit.channel.exchange_declare(name, "topic", durable=True)
    running(site)
    queue = rabbitmq.api("GET", f"/api/queues/%2F/crossdock.here.{name}").json()
    wanted = {"x-max-length": 50, "x-max-length-bytes": 1 << 20, "x-message-ttl": 3_600_000}
    assert queue["durable"] and queue["arguments"].items() >= (wanted | {"x-overflow": "reject-publish"}).items()

    site.stop()
    put(kit, "a.1", b"while it was down", exchange=name)
    site.rewrite(written(["b.#", "c"], 60))
    site.start()
    link_of(site, name, state="running", error=saying("keeps its old `buffer` settings"))
    for key in ("a.1", "b.1.2", "c"):
        put(kit, key, key.encode(), exchange=name)
    assert [got.key for got in expect(site, b"while it was down", b"b.1.2", b"c")] == ["a.1", "b.1.2", "c"]

    kit.channel.exchange_delete(name)
    link_of(site, name, state="retrying")
    kit.channel.exchange_declare(name, "topic", durable=True)
    link_of(site, name, state="running")
    put(kit, "c", b"bound again", exchange=name)
    expect(site, b"bound again")


def test_an_exchange_without_a_pattern_is_copied_whole(kit, rabbitmq, make_site):
    names = {kind: new_name() for kind in ("topic", "fanout", "headers", "direct")}
    for kind, name in names.items():
        kit.channel.exchange_declare(name, kind, durable=True)
    site = running(make_site(routes(rabbitmq.url, {name: (there(exchange=name), IN) for name in names.values()})))
    link_of(site, names.pop("direct"), error=saying("is a direct exchange"))
    for kind, name in names.items():
        put(kit, "any.key", kind.encode(), exchange=name)
        expect(site, kind.encode())
        link_of(site, name, error=None)


def test_a_stream_is_read_from_its_start_and_then_from_its_checkpoint(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name, "stream")
    for body in numbered(3):
        put(kit, name, body)
    starts = {"first": 0, "last": 2, "next": 3, 1: 1, "1h": 0, "2001-01-01T00:00:00Z": 0}
    shovels = {
        f"s{number}": (there(stream=name, start=start), {"queue": f"s{number}"}, {"dedup": "off"})
        for number, start in enumerate(starts)
    }
    site = running(make_site(routes(rabbitmq.url, shovels)))
    put(kit, name, b"3")
    for queue, first in zip(shovels, starts.values(), strict=True):
        got = expect(site, *numbered(4)[first:], queue=queue)
        assert "x-stream-offset" not in got[0].headers
        link_of(site, queue, backlog=0)
    site.stop()
    put(kit, name, b"4")
    site.start()
    for queue in shovels:
        expect(site, b"4", queue=queue)


def test_a_stream_loses_nothing_before_its_first_message_nor_when_it_is_made_anew(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name, "stream")
    site = running(make_site(routes(rabbitmq.url, {"move": (there(stream=name), IN)})))
    for bodies in (numbered(5), [b"new", b"1"]):
        site.stop()
        kit.channel.queue_delete(name)
        kit.declare(name, "stream")
        put(kit, name, *bodies)
        site.start()
        expect(site, *bodies)
    assert "was made anew" in site.log()


def test_what_a_stream_discarded_unread_is_counted(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name, "stream", max_length_bytes=20_000, stream_max_segment_size_bytes=10_000)
    site = running(make_site(routes(rabbitmq.url, {"move": (there(stream=name), IN)})))
    put(kit, name, b"first")
    expect(site, b"first")
    site.stop()
    for body in numbered(30):
        put(kit, name, body.ljust(6000))
    site.start()
    missed = int(amqp.take(site, "in", 1)[0].body)
    assert 0 < missed <= link_of(site, dropped=bool)["dropped"] <= 2 * missed


def test_what_a_stream_discards_ahead_of_a_slow_link_is_counted(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name, "stream", max_length_bytes=20_000, stream_max_segment_size_bytes=10_000)
    site = running(make_site(routes(rabbitmq.url, {"move": (there(stream=name), IN, {"window": 1})})))
    put(kit, name, b"first")
    expect(site, b"first")
    assert site.http("POST", "/v1/links/move/pause").status < 300
    for body in numbered(30):
        put(kit, name, body.ljust(6000))
    assert site.http("POST", "/v1/links/move/resume").status < 300
    link = wait_until(lambda: (link := site.links()["move"])["moved"] + link["dropped"] >= 31 and link, show=site.links)
    assert link["moved"] < 31 and link["dropped"] <= 2 * (31 - link["moved"])
    assert "removed before it was read" in str(site.http("GET", "/v1/drops").json())


def test_a_queue_is_not_taken_for_a_stream(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name)
    put(kit, name, b"stays")
    site = make_site(routes(rabbitmq.url, {"move": (there(stream=name), IN)}))
    link_of(site, state="retrying", moved=0, error=saying("stream"))
    site.stop()
    expect(rabbitmq, b"stays", queue=name)
