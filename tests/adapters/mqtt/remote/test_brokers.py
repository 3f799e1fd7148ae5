"""Links from the MQTT brokers that people run, each with its own default settings."""

import contextlib
import signal
import time

import pytest

from tests.adapters.link.rig import new_name
from tests.adapters.mqtt.remote.support import (
    burst,
    client_of,
    problems,
    publish_all,
    pull,
    push,
    resume,
    routes,
    running,
)
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.line import FROM_TARGET, TO_TARGET
from tests.support.mqtt import V5, MqttClient
from tests.support.peers import StockMosquitto
from tests.support.ports import free_port
from tests.support.wait import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
both_versions = pytest.mark.parametrize("version", ["5", "3.1.1"])
GUEST = ("guest", "guest")
AS_GUEST = "user: guest, password: guest"


@pytest.fixture(scope="module", params=["oldest", "newest"])
def stock(request, tmp_path_factory):
    """Only its counters come sooner than by default."""
    with StockMosquitto(tmp_path_factory.mktemp("mosquitto"), "sys_interval 1", request.param) as server:
        yield server


@pytest.fixture
def name():
    return new_name()


@contextlib.contextmanager
def frozen(site):
    site.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        site.signal(signal.SIGCONT)


@both_versions
def test_links_that_stand_still_lose_nothing_and_hold_up_no_other(stock, make_site, name, version):
    """Each gets more than the 1,000 that Mosquitto queues."""
    shovels = {
        "paused": f"{pull(f'{name}/still', 'paused')}, paused: true, window: 10",
        "slow": f"{pull(f'{name}/still', 'slow')}, rate: 1/h, window: 10",
        "down": f"from: {{remote: far, topic: {name}/still}}, to: {{remote: absent, queue: q}}, window: 10",
        "moving": f"{pull(f'{name}/moving', 'moving')}, window: 10",
    }
    absent = f'remotes: {{absent: "crossdock://127.0.0.1:{free_port()}", '
    site = make_site(routes(stock.port(), shovels, f"version: {version}").replace("remotes: {", absent))
    link_of(site, "moving", state="running")
    for sent in range(0, 1500, 500):
        burst(stock.port(), f"{name}/still", numbered(500, sent))
        link_of(site, "paused", backlog=sent + 500)
    burst(stock.port(), f"{name}/moving", [b"passes"])
    assert bodies_of(amqp.take(site, "moving", 1)) == [b"passes"]
    link_of(site, "down", backlog=1500, dropped=0)
    slow = link_of(site, "slow")
    assert slow["backlog"] + slow["moved"] == 1500
    resume(site, "paused")
    assert bodies_of(amqp.take(site, "paused", 1500)) == numbered(1500)


def test_a_burst_arrives_whole_though_the_site_reads_none_of_it_meanwhile(stock, make_site, name):
    """It overfills the socket, so Mosquitto keeps the end of it back until the next connection."""
    site = running(make_site(routes(stock.port(), {"in": pull(name, "q")})))
    bodies = [body.ljust(600) for body in numbered(20_000)]
    with frozen(site):
        burst(stock.port(), name, bodies)
    link_of(site, "in", moved=len(bodies), state="running", error=None, dropped=0)
    assert bodies_of(amqp.take(site, "q", len(bodies))) == bodies


def test_a_login_that_may_not_read_the_brokers_figures_gets_a_burst_and_is_warned_of_a_loss(make_site, tmp_path):
    (tmp_path / "acl").write_text("topic readwrite a\n")
    with StockMosquitto(tmp_path, f"acl_file {tmp_path / 'acl'}", "newest") as server:
        site = running(make_site(routes(server.port(), {"in": pull("a", "q")})))
        with frozen(site):
            burst(server.port(), "a", [bytes(2000)] * 5000)
        link_of(site, "in", moved=5000, state="running", error=None)
        site.stop()
        burst(server.port(), "a", numbered(1300))
        link_of(site.start(), "in", moved=6000)
        burst(server.port(), "a", [b"next"])
        link_of(site, "in", moved=6001, error=saying("has skipped 300 of this site's messages"))


@both_versions
def test_what_mosquitto_drops_while_the_site_is_down_is_counted(stock, make_site, name, version):
    site = running(make_site(routes(stock.port(), {"in": pull(name, "q")}, f"version: {version}")))
    site.stop()
    burst(stock.port(), name, numbered(1300))
    site.start()
    link_of(site, "in", moved=1000, dropped=300)
    wait_until(lambda: "300 messages were dropped" in problems(site), show=lambda: problems(site))
    burst(stock.port(), name, [b"next"])
    assert bodies_of(amqp.take(site, "q", 1001)) == [*numbered(1000), b"next"]
    assert site.http("GET", "/v1/drops").json() == {"dropped by the remote": 300}


def test_what_expires_at_mosquitto_is_not_counted_as_lost(make_site, tmp_path):
    with StockMosquitto(tmp_path, "sys_interval 1\nlog_type all", "newest") as server, client_of(server) as there:
        site = running(make_site(routes(server.port(), {"in": pull("a", "q")})))
        site.stop()
        publish_all(there, "a", numbered(150))
        there.publish("a", b"expires", MessageExpiryInterval=1)
        there.publish("a", b"last")
        time.sleep(2.1)  # until it has expired
        link_of(site.start(), "in", moved=151)
        wait_until(lambda: "'$SYS/broker/publish/messages/dropped'" in server.log())  # it has sent its counter
        there.publish("a", b"behind the counter")
        link_of(site, "in", moved=152, dropped=0, error=None)


def expect_one_copy_for_each_link(site, port, name, login=None):
    sent = ["a/b", "a/b", "c/d", "a/x", "x/b", "a/b"]
    for topic in sent:
        burst(port, f"{name}/{topic}", [topic.encode()], login)
    wanted = {"two": ["a/b", "a/b", "a/x", "x/b", "a/b"], "one": ["a/b"] * 3}
    burst(port, f"{name}/a/b", [b"end"], login)
    for link, topics in wanted.items():
        assert [body.decode() for body in bodies_of(amqp.take(site, link, len(topics) + 1))] == [*topics, "end"]


def overlapping(name):
    return {"two": pull([f"{name}/a/+", f"{name}/+/b"], "two"), "one": pull(f"{name}/a/b", "one")}


@both_versions
def test_overlapping_patterns_bring_one_copy_for_each_link(stock, make_site, name, version):
    site = running(make_site(routes(stock.port(), overlapping(name), f"version: {version}")))
    expect_one_copy_for_each_link(site, stock.port(), name)
    assert not problems(site)


@both_versions
@pytest.mark.parametrize("peer", ["rabbitmq", "artemis"])
def test_so_they_do_at_other_brokers(request, make_site, name, peer, version):
    port = request.getfixturevalue(peer).port("mqtt")
    site = running(make_site(routes(port, overlapping(name), f"version: {version}, {AS_GUEST}")))
    expect_one_copy_for_each_link(site, port, name, GUEST)


def test_rabbitmqs_limits_are_shown(rabbitmq, make_site, name):
    shovels = {"shared": pull(f"$share/g/{name}", "shared"), "plain": pull(name, "plain")}
    site = make_site(routes(rabbitmq.port("mqtt"), shovels, AS_GUEST))
    link_of(site, "shared", state="retrying", error=saying("has no shared subscriptions"))
    link_of(site, "plain", state="running", error=saying("session for only 86400 s"))
    assert "session for only 86400 s" in problems(site)
    burst(rabbitmq.port("mqtt"), name, numbered(10), GUEST)
    assert bodies_of(amqp.take(site, "plain", 10)) == numbered(10)


def test_a_full_queue_at_rabbitmq_holds_a_backlog_back(rabbitmq, make_site, name):
    with amqp.channel(rabbitmq) as channel:
        channel.queue_declare(name, durable=True, arguments={"x-max-length": 5, "x-overflow": "reject-publish"})
        channel.queue_bind(name, "amq.topic", name)
    site = running(make_site(routes(rabbitmq.port("mqtt"), {"out": push(name)}, AS_GUEST)))
    with client_of(site) as here:
        publish_all(here, name, numbered(20))
    tries = set()
    wait_until(lambda: tries.add(site.links()["out"]["next_try_seconds"]) or len(tries) > 15)
    link_of(site, "out", state="retrying", moved=5, parked=0)
    assert rabbitmq.api("DELETE", f"/api/queues/%2F/{name}").status == 204


def test_a_backlog_at_artemis_drains_however_often_the_line_is_cut(artemis, make_site, make_line, name):
    """Artemis counts what a dead connection held against the Receive Maximum of the next."""
    line, count = make_line(artemis.port()), 2000
    site = running(make_site(routes(line.port, {"in": f"{pull(name, 'q')}, window: 100"}, AS_GUEST)))
    line.hold(TO_TARGET)
    burst(artemis.port(), name, numbered(count), GUEST)
    for _ in range(2):
        wait_until(lambda: line.bytes[FROM_TARGET] > 1000)
        before = line.connections
        line.reset()
        line.restore()
        wait_until(lambda before=before: line.connections > before)
    got = []
    wait_until(
        lambda: got.extend(bodies_of(amqp.take(site, "q", max(amqp.depth(site, "q"), 1)))) or len(set(got)) == count
    )
    assert set(got) == set(numbered(count))  # Artemis itself can reorder a burst


def test_ids_and_headers_cross_artemis_both_ways(artemis, make_site, name):
    site = running(
        make_site(routes(artemis.port(), {"out": push(f"{name}/out"), "in": pull(f"{name}/in", "q")}, AS_GUEST))
    )
    pairs = [("message-id", "m1"), ("unit", "°C")]
    with MqttClient(artemis.port(), version=V5, user="guest", password="guest") as there, client_of(site) as here:
        there.subscribe(f"{name}/out")
        here.publish(f"{name}/out", b"out", UserProperty=pairs)
        assert sorted(there.receive().properties.UserProperty) == pairs
        for _ in range(2):
            there.publish(f"{name}/in", b"in", UserProperty=pairs)
    link_of(site, "in", moved=1, duplicates=1, error=None)
    assert amqp.take(site, "q", 1)[0].headers["unit"] == "°C"
