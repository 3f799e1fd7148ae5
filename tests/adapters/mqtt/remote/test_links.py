"""Links to real MQTT brokers: the shared session, retained messages, loops, limits and TLS."""

import re
import subprocess

import pytest

from tests.adapters.link.rig import new_name
from tests.adapters.mqtt.remote.support import client_of, publish_all, pull, push, routes, running
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.build import PROJECT
from tests.support.mqtt import V5, V311, MqttClient
from tests.support.peers import Mosquitto, NatsServer
from tests.support.ports import free_port, release_port
from tests.support.wait import wait_until

RECIPE = (PROJECT / "docs" / "recipes" / "mosquitto.md").read_text()
both_versions = pytest.mark.parametrize("version", ["5", "3.1.1"])


@pytest.fixture
def name():
    return new_name()


@pytest.fixture
def connect():
    clients = []
    yield lambda *args, **options: clients.append(client_of(*args, **options)) or clients[-1]
    for client in clients:
        client.close()


@pytest.fixture
def own_mosquitto(mosquitto, tmp_path):
    """`own_mosquitto(config)`."""
    servers = []

    def start(config=""):
        servers.append(Mosquitto(tmp_path / str(len(servers)), config))
        return servers[-1].start()

    yield start
    for server in servers:
        server.close()


def both_ways(topic):
    return {"out": push(topic), "in": f'from: {{remote: far, topic: "{topic}"}}, to: {{topic: "{{key}}"}}'}


def expect_one_copy_at_each(clients, topic):
    """An echo would arrive before the next message has crossed and been answered."""
    for number, publisher in enumerate(clients * 3):
        publisher.publish(topic, b"%d" % number)
        assert [client.receive().payload for client in clients] == [b"%d" % number] * len(clients)


def retained_at(broker, topic):
    with client_of(broker, f"{topic}/#") as client:
        client.publish(f"{topic}/end", b"end")
        messages = iter(client.receive, None)
        found = {}
        while (message := next(messages)).payload != b"end":
            if message.retain:
                found[message.topic.removeprefix(f"{topic}/")] = message.payload
        return found


@both_versions
def test_forwarding_both_ways_gives_one_copy_at_each(mosquitto, make_site, make_line, connect, name, version):
    line = make_line(mosquitto.port())
    site = running(make_site(routes(line.port, both_ways(f"{name}/#"), f"version: {version}")))
    clients = [connect(broker, f"{name}/#", version=V311) for broker in (site, mosquitto)]
    expect_one_copy_at_each(clients, f"{name}/x")
    link_of(site, "out", moved=3, backlog=0, error=None)
    link_of(site, "in", moved=3, backlog=0, error=None)
    assert line.connections == 1
    assert all(client.messages.empty() for client in clients)


@both_versions
def test_retained_messages_cross_once_and_clears_follow(mosquitto, make_site, make_line, connect, name, version):
    line, there = make_line(mosquitto.port()), connect(mosquitto)
    there.publish(f"{name}/old", b"1", retain=True)
    site = running(make_site(routes(line.port, both_ways(f"{name}/+/#"), f"version: {version}")))
    with client_of(site) as here:
        here.publish(f"{name}/ours", b"2", retain=True)
    there.publish(f"{name}/new", b"3", retain=True)
    link_of(site, "in", moved=2, backlog=0)
    link_of(site, "out", moved=1, backlog=0)

    line.cut()
    link_of(site, "in", state="retrying")
    line.restore()
    running(site).restart()
    there.publish(f"{name}/last", b"4", retain=True)
    wait_until(lambda: site.links()["in"]["moved"] >= 3)
    running(site)
    there.publish(f"{name}/last", b"", retain=True)
    link_of(site, "in", moved=4, backlog=0)
    assert retained_at(site, name) == retained_at(mosquitto, name) == {"old": b"1", "ours": b"2", "new": b"3"}

    line.cut()
    there.publish(f"{name}/old", b"", retain=True)
    connect(site).publish(f"{name}/new", b"", retain=True)
    line.restore()
    wait_until(lambda: retained_at(site, name) == retained_at(mosquitto, name) == {"ours": b"2"})


@both_versions
def test_each_link_gets_one_copy_of_what_it_matches(mosquitto, make_site, connect, name, version):
    shovels = {
        "all": pull(f"{name}/#", "all"),
        "same": pull(f"{name}/#", "same"),
        "two": pull([f"{name}/a/+", f"{name}/+/b"], "two"),
    }
    site = running(make_site(routes(mosquitto.port(), shovels, f"version: {version}")))
    there = connect(mosquitto)
    for topic in ("a/b", "c.d", "a/x", "x/b"):
        there.publish(f"{name}/{topic}", topic)
    for queue in ("all", "same"):
        assert bodies_of(amqp.take(site, queue, 4)) == [b"a/b", b"c.d", b"a/x", b"x/b"]
    assert bodies_of(amqp.take(site, "two", 3)) == [b"a/b", b"a/x", b"x/b"]


@both_versions
def test_the_session_follows_the_route_file(mosquitto, make_site, connect, name, version):
    def file(shovels):
        return routes(mosquitto.port(), shovels, f"version: {version}", site=name)

    kept = {"kept": pull(f"{name}/kept", "kept")}
    before = {**kept, "gone": pull(f"{name}/gone", "gone"), "changed": pull(f"{name}/changed/#", "changed")}
    site, there = running(make_site(file(before))), connect(mosquitto)
    site.stop()
    for topic in ("gone", "kept", "changed/a"):
        there.publish(f"{name}/{topic}", b"waited")
    there.publish(f"{name}/added", b"retained", retain=True)
    site.rewrite(
        file({**kept, "changed": pull(f"{name}/changed/+", "changed"), "added": pull(f"{name}/added", "added")})
    )
    running(site.start())
    assert there.publish(f"{name}/gone") == 0x10, "no matching subscribers"
    for queue, first in (("kept", b"waited"), ("changed", b"waited"), ("added", b"retained")):
        there.publish(f"{name}/{queue}" + "/a" * (queue == "changed"), b"next")
        assert bodies_of(amqp.take(site, queue, 2)) == [first, b"next"]


@both_versions
def test_a_lost_session_is_reported_and_begun_anew(mosquitto, make_site, make_line, connect, name, version):
    line = make_line(mosquitto.port())
    site = running(make_site(routes(line.port, {"in": pull(name, "q")}, f"version: {version}", site=name)))
    line.cut()
    MqttClient(mosquitto.port(), f"crossdock.{name}.far").close()
    line.restore()
    link_of(site, "in", state="running", error=saying("lost this site's session"))
    assert "remote far: the remote had lost this site's session" in site.log()
    connect(mosquitto).publish(name, b"again")
    assert bodies_of(amqp.take(site, "q", 1)) == [b"again"]


def test_properties_cross_unchanged_even_those_that_paho_cannot_read(mosquitto, make_site, connect, name):
    site = running(make_site(routes(mosquitto.port(), both_ways(f"{name}/#"))))
    here, there = connect(site, f"{name}/in"), connect(mosquitto, f"{name}/out")
    pairs = [("b", "1"), ("a", "2"), ("b", "3"), ("message-id", "m")]
    given = {"ResponseTopic": "r/1", "CorrelationData": b"\0\xff", "ContentType": "a/b", "UserProperty": pairs}
    for sender, receiver, topic in ((here, there, "out"), (there, here, "in")):
        sender.publish(f"{name}/{topic}", b"x", MessageExpiryInterval=600, **given)
        got = receiver.receive().properties
        assert {key: getattr(got, key) for key in given} == given
        assert 500 < got.MessageExpiryInterval <= 600 and not hasattr(got, "SubscriptionIdentifier")

    with amqp.channel(site) as channel:
        channel.queue_declare("q", durable=True)
        channel.queue_bind("q", "amq.topic", f"{name}.mark")
    there.publish(f"{name}/mark", b"x", UserProperty=("text", "\ufeffa"))
    assert amqp.take(site, "q", 1)[0].headers["text"] == "\ufeffa"
    amqp.publish(site, f"{name}.out", [b"x"], "amq.topic", headers={"lines": "a\nb"})
    assert ("lines", "a%0Ab") in there.receive().properties.UserProperty


@both_versions
def test_a_message_that_ends_the_connection_is_singled_out(mosquitto, make_site, connect, name, version):
    """Mosquitto hangs up on a topic of more than 201 levels."""
    shovels = {
        "bad": f'from: {{topic: "bad/#"}}, to: {{remote: far, topic: "{name}/{"x/" * 20}{{1}}"}}',
        "good": push(f"{name}/good"),
    }
    site = running(make_site(routes(mosquitto.port(), shovels, f"version: {version}")))
    there, here = connect(mosquitto, f"{name}/#"), connect(site)
    sent = [(topic, b"%d" % number) for number in range(60) for topic in ("bad/ok", f"{name}/good")]
    sent.insert(40, ("bad" + "/y" * 190, b"poison"))
    for number in [here.send(*message) for message in sent]:
        here.wait_for_answer(number)
    link_of(site, "bad", parked=1, moved=60, backlog=0)
    link_of(site, "good", parked=0, moved=60, backlog=0)
    assert bodies_of(amqp.take(site, "bad.parked", 1)) == [b"poison"]
    seen = set()
    while len(seen) < 120:
        message = there.receive()
        seen.add((message.topic, message.payload))


def test_so_is_one_whose_source_goes_down_with_it(mosquitto, make_site, connect, name):
    shovel = f'from: {{remote: far, topic: "{name}/in/#"}}, to: {{remote: far, topic: "{name}/out/{"x/" * 20}{{1}}"}}'
    site = running(make_site(routes(mosquitto.port(), {"round": shovel})))
    there = connect(mosquitto, f"{name}/out/#")
    for topic, body in (("a", b"before"), ("y/" * 190, b"poison"), ("a", b"after")):
        there.publish(f"{name}/in/{topic}", body)
    assert bodies_of(amqp.take(site, "round.parked", 1)) == [b"poison"]
    assert set(iter(lambda: there.receive().payload, b"after")) == {b"before"}


def test_mosquittos_refusals(own_mosquitto, make_site, connect, tmp_path):
    (tmp_path / "acl").write_text("topic readwrite open/#\n")
    server = own_mosquitto(f"acl_file {tmp_path / 'acl'}\nmessage_size_limit 100")
    shovels = {
        "open": push("open/#"),
        "mixed": 'from: {topic: "mixed/#"}, to: {remote: far, topic: "{1}"}',
        "waits": 'from: {topic: waits}, to: {remote: far, topic: "open/later", unroutable: wait}',
    }
    site = running(make_site(routes(server.port(), shovels)))
    there, here = connect(server, "open/a"), connect(site)

    for topic, body in (("open/a", bytes(101)), ("open/nobody", b""), ("open/a", b"small")):
        here.publish(topic, body)
    link_of(site, "open", parked=1, dropped=1, moved=1)
    assert "too large" in amqp.take(site, "open.parked", 1)[0].headers["x-parked-reason"]
    assert there.receive().payload == b"small"

    here.publish("waits", b"waited")
    link_of(site, "waits", state="retrying", error=saying("nobody at the remote subscribes to 'open/later'"))
    assert connect(server, "open/later").receive().payload == b"waited"

    here.publish("mixed/$SYS/x")
    link_of(site, "mixed", parked=1)
    here.publish("mixed/closed")
    link_of(site, "mixed", state="retrying", error=saying("'closed': not authorized"))
    here.publish("mixed/open/a", b"behind")
    tries = set()
    wait_until(lambda: tries.add(site.links()["mixed"]["next_try_seconds"]) or len(tries) > 10)
    here.publish("open/a", b"beside")
    assert there.receive().payload == b"beside"
    link_of(site, "mixed", parked=1, backlog=2)


def test_a_remote_without_retained_messages_or_qos_1(own_mosquitto, make_site, connect):
    server = own_mosquitto("retain_available false\nmax_qos 0")
    shovels = {"sure": push("a"), "quick": push("b", ", qos: 0"), "in": pull("c", "q")}
    site = make_site(routes(server.port(), shovels))
    link_of(site, "sure", state="retrying", error=saying("takes only QoS 0"))
    link_of(site, "in", state="running", error=saying("grants only QoS 0"))
    link_of(site, "quick", state="running", error=saying("keeps no retained messages"))
    there = connect(server, "b")
    publish_all(connect(site), "b", numbered(50), retain=True)
    assert there.payloads(50) == numbered(50)
    there.publish("c", b"in", qos=0)
    assert bodies_of(amqp.take(site, "q", 1)) == [b"in"]


def test_a_broker_that_speaks_only_plain_3_1_1(nats_server, make_site, tmp_path):
    port = free_port()
    with NatsServer(tmp_path, f'server_name: n\nmqtt {{listen: "127.0.0.1:{port}"}}'):
        site = make_site(routes(port, {"out": push("a"), "in": pull("b", "q")}, "client_id: gateway"))
        link_of(site, "out", state="running", error=saying("speaks only MQTT 3.1.1"))
        link_of(site, "in", state="running", error=saying("knows no bridge flag"))
        with MqttClient(port) as there, client_of(site) as here:
            there.subscribe("a")
            here.publish("a", b"out")
            there.publish("b", b"in")
            assert there.receive().payload == b"out"
            assert bodies_of(amqp.take(site, "q", 1)) == [b"in"]
    release_port(port)


def test_mqtts_checks_both_certificates(own_mosquitto, make_site, connect, tmp_path):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    server = own_mosquitto(
        f"listener {port} 127.0.0.1\ncafile {cert}\ncertfile {cert}\nkeyfile {key}\nrequire_certificate true"
    )
    site = make_site(f"""
        remotes:
          far: {{url: "mqtts://127.0.0.1:{port}", tls: {{ca: {cert}, cert: {cert}, key: {key}}}}}
          untrusted: mqtts://127.0.0.1:{port}
          nameless: {{url: "mqtts://127.0.0.1:{port}", tls: {{ca: {cert}}}}}
        shovels:
          out: {{{push("a")}}}
          in: {{{pull("b", "q")}}}
          untrusted: {{from: {{remote: untrusted, topic: c}}, to: {{queue: q}}}}
          nameless: {{from: {{remote: nameless, topic: c}}, to: {{queue: q}}}}
    """)
    link_of(site, "untrusted", state="retrying", error=saying("certificate is not trusted"))
    link_of(site, "nameless", state="retrying", moved=0)
    link_of(site, "in", state="running")
    there, bodies = connect(server, "a"), [bytes([number]) * 70_000 for number in range(20)]
    publish_all(connect(site), "a", bodies)
    publish_all(there, "b", bodies)
    assert there.payloads(20) == bodies_of(amqp.take(site, "q", 20)) == bodies
    release_port(port)


def from_recipe(language, **servers):
    blocks = re.findall(rf"```{language}\n(.*?)```", RECIPE, re.DOTALL)
    for host, server in servers.items():
        blocks = [block.replace(f"{host}.example.com:1883", f"127.0.0.1:{server.port('mqtt')}") for block in blocks]
    return blocks


def test_the_recipe_replaces_a_bridge(own_mosquitto, make_site, connect):
    hq = own_mosquitto()
    with MqttClient(hq.port(), "old-bridge", version=V5, clean=False) as old:
        old.subscribe("plant-1/#", qos=2)
    there = connect(hq)
    there.publish("plant-1/other", b"unwanted", qos=2)
    there.publish("plant-1/commands/valve", b"queued", qos=2)
    file = re.sub(r"hq: (mqtt:.*)", r'hq: {url: "\1", client_id: old-bridge}', from_recipe("yaml", hq=hq)[0])
    site = make_site(file + 'queues: {seen: {bind: {topic: "commands/#"}}}', env={"HQ_PASSWORD": "x"})
    [queued] = amqp.take(running(site), "seen", 1)
    assert (queued.key, queued.body) == ("commands.valve", b"queued")

    here = connect(site, "config/#")
    there.subscribe("plant-1/sensors/#")
    here.publish("sensors/t", b"21", qos=0)
    assert there.receive().topic == "plant-1/sensors/t"
    there.subscribe("config/#")
    expect_one_copy_at_each([here, there], "config/x")
    link_of(site, "commands", moved=1, backlog=0)


def test_the_recipe_joins_two_brokers(own_mosquitto, make_site, connect):
    hq, plant = own_mosquitto(), own_mosquitto()
    running(make_site(from_recipe("yaml", hq=hq, plant=plant)[1], env={"HQ_PASSWORD": "x"}))
    expect_one_copy_at_each([connect(hq, "config/#"), connect(plant, "config/#")], "config/x")


@pytest.mark.parametrize("dialect", ["mqttv311", "mqttv50"])
def test_mosquittos_own_bridge_works_both_ways_across_a_restart(own_mosquitto, make_site, connect, dialect):
    site = make_site()
    plant = own_mosquitto(f"{from_recipe('conf', hq=site)[-1]}bridge_protocol_version {dialect}\nrestart_timeout 1")
    here = connect(site)
    wait_until(lambda: here.publish("config/probe") == 0, what="the bridge to subscribe")
    here.subscribe("config/x")
    expect_one_copy_at_each([here, connect(plant, "config/x")], "config/x")
    plant.stop()
    here.publish("config/kept/a", b"1", retain=True)
    plant.start()
    wait_until(lambda: retained_at(plant, "config/kept") == {"a": b"1"})
