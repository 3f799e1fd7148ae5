"""RabbitMQ's federation plugin, with a site as its upstream."""

import contextlib

import pytest

from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until
from tests.system.federation.rabbit import Bench
from tests.system.federation.workers import worker


@pytest.fixture
def bench(rabbitmq, make_site):
    with contextlib.ExitStack() as cleanup:
        yield Bench(rabbitmq, make_site, cleanup)


def test_the_plugin_gets_what_it_binds_also_across_a_restart(bench):
    bench.declare_exchange()
    site = bench.site()
    bench.bind(bench.rabbit, "a.*")
    bench.bind(bench.rabbit, "probe", queue=f"{bench.name}-probes")
    bench.plugin(site)
    bench.routes(site, "probe")
    bench.routes(site, "probe", wanted=False, **{"x-received-from": [{"cluster-name": "other", "vhost": "/"}]})
    bench.publish(site, "b.x", b"unwanted")
    bench.publish(site, "a.x", *numbered(5))
    got = bench.take(bench.rabbit, 5)
    assert bodies_of(got) == numbered(5)
    assert [entry["cluster-name"] for entry in got[0].headers["x-received-from"]] == [bench.name]
    bench.bind(bench.rabbit, "stale", queue=f"{bench.name}-probes")
    bench.routes(site, "stale")
    site.stop()
    with amqp.channel(bench.rabbit) as channel:
        channel.queue_unbind(f"{bench.name}-probes", bench.name, "stale")
    site.start()
    bench.publish(site, "a.x", b"meanwhile")
    assert bench.bodies(bench.rabbit, 1) == [b"meanwhile"]
    bench.routes(site, "stale", wanted=False)  # it went with the exchange of the old suffix
    bench.unbind(bench.rabbit, "a.*")
    bench.routes(site, "a.x", wanted=False)
    bench.routes(site, "probe")
    bench.end_plugin()
    bench.routes(site, "probe", wanted=False)


def test_its_bindings_are_wants_further_upstream_and_a_ring_goes_quiet(bench):
    """first -> second -> the plugin -> RabbitMQ -> first."""
    bench.declare_exchange("headers")
    first = bench.site("direction: pull", suffix="a", kind="headers")
    second = bench.site("remote: peer", suffix="b", kind="headers", peer=first)
    bench.plugin(second, **{"max-hops": 5})
    bench.bind(bench.rabbit, "", {"probe": 1}, queue=f"{bench.name}-probes")
    bench.bind(bench.rabbit, "", {"size": 3})
    bench.bind(bench.rabbit, "", {"probe": 2}, queue=f"{bench.name}-probes")
    bench.routes(first, "", probe=2)
    bench.routes(first, "", wanted=False, size=4)
    bench.bind(first, "", {"size": 3})
    bench.mirrored("#", suffix="a")
    bench.publish(first, "", *numbered(10), headers={"size": 3})
    assert bench.bodies(bench.rabbit, 10) == numbered(10)
    bench.publish(bench.rabbit, "", b"theirs", headers={"size": 3})
    assert bench.bodies(first, 11) == [*numbered(10), b"theirs"]
    bench.publish(first, "", b"last", headers={"size": 3})
    assert bench.bodies(bench.rabbit, 2) == [b"theirs", b"last"]


def test_beside_our_pull_link_nothing_echoes_and_no_binding_circles(bench):
    bench.declare_exchange()
    site = bench.site("direction: pull")
    bench.plugin(site, **{"max-hops": 5})
    for broker, own in ((site, "ours"), (bench.rabbit, "theirs")):
        bench.bind(broker, "shared")
        bench.bind(broker, own, queue=f"{bench.name}-probes")
    bench.routes(site, "theirs")
    bench.routes(site, "theirs", wanted=False, **{"x-received-from": [{"cluster-name": bench.cluster, "vhost": "/"}]})
    bench.mirrored("shared", "ours")
    bench.publish(site, "shared", b"from here")
    assert bench.bodies(bench.rabbit, 1) == [b"from here"]
    bench.publish(bench.rabbit, "shared", b"from there")
    assert bench.bodies(site, 2) == [b"from here", b"from there"]
    bench.publish(site, "shared", b"last")
    assert bench.bodies(bench.rabbit, 2) == [b"from there", b"last"]
    for broker in (site, bench.rabbit):
        bench.unbind(broker, "shared")
    bench.mirrored("ours")
    bench.routes(site, "shared", wanted=False)


def test_beside_our_push_link_rabbitmq_gets_a_copy_from_each_and_no_more(bench):
    bench.declare_exchange()
    site = bench.site("direction: both")
    bench.bind(bench.rabbit, "key")
    bench.plugin(site, **{"max-hops": 5})
    bench.bind(site, "key")
    bench.mirrored("key")
    for broker, body, there in ((site, b"ours", 2), (bench.rabbit, b"theirs", 1), (site, b"last", 2)):
        bench.publish(broker, "key", body)
        assert bench.bodies(site, 1) == [body]
        assert bench.bodies(bench.rabbit, there) == [body] * there


def test_the_plugin_passes_our_bindings_on_to_its_upstream(bench):
    bench.declare_exchange()
    first, second = bench.site(suffix="a"), bench.site("direction: pull", suffix="b")
    bench.plugin(first)
    bench.bind(second, "key")
    bench.routes(first, "key")
    (got,) = bench.take(second, 1)
    assert [entry["cluster-name"] for entry in got.headers["x-received-from"]] == [bench.cluster, f"{bench.name}a"]
    bench.unbind(second, "key")
    bench.routes(first, "key", wanted=False)


def test_the_plugin_takes_work_after_our_consumers_and_our_link_takes_none_for_it(bench):
    name, rabbit = bench.name, bench.rabbit
    site = bench.site(f"queue: {name}")
    bench.plugin(site, "queues")
    with worker(rabbit, name, 100) as theirs:
        with worker(site, name, 2) as ours:
            amqp.publish(site, name, numbered(10))
            assert ours.wait_for(2) == numbered(2)
            assert theirs.wait_for(8) == numbered(8, 2)
            ours.finish()
        wait_until(lambda: bench.consumers() == 1, what="our link to stop consuming")
    link_of(site, "link0", moved=0)
