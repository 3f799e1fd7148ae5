"""The buffer that a link from an MQTT broker or core NATS fills at once."""

import signal
import socket

import pytest

from tests.adapters.link.kit import Letter
from tests.adapters.link.rig import new_name
from tests.adapters.mqtt.remote.support import burst, problems, pull, resume, routes, running
from tests.adapters.mqtt.server import raw
from tests.adapters.nats.remote.kit import CoreKit
from tests.gateway.links.pairs import link_of, saying
from tests.gateway.reload.operating import reload
from tests.support import amqp, faults
from tests.support.amqp import bodies_of, numbered
from tests.support.peers import NatsServer
from tests.support.wait import wait_until
from tests.system.trace.asking import told

PAUSED = f"{pull('a', 'q')}, paused: true"


@pytest.fixture
def linked(make_site, broker):
    def start(shovel):
        site = make_site(routes(broker.port, {"in": shovel}, "heartbeat: 100ms"), launcher=faults.LAUNCHER)
        return site, broker.accept().welcome().grant()

    return start


def deliver(call, bodies, **options):
    for packet_id, body in enumerate(bodies, 1):
        call.publish("a", body, 1, packet_id, **options)
        call.expect_ack(raw.PUBACK, packet_id)


def test_a_message_is_acknowledged_only_once_it_would_outlast_a_crash(linked):
    site, call = linked(PAUSED)
    with faults.Faults(site).commits_held(b"precious") as held:
        call.publish("a", b"precious", 1)
        held.wait_for_held_commit()
        call.expect_nothing()
    call.expect_ack(raw.PUBACK, 1)
    site.restart(hard=True)
    link_of(site, "in", backlog=1)


def test_the_buffer_drains_while_the_remote_is_down(linked, broker):
    site, call = linked(PAUSED)
    deliver(call, numbered(3))
    broker.close()
    site.restart()
    resume(site, "in")
    assert bodies_of(amqp.take(site, "q", 3)) == numbered(3)
    link_of(site, "in", state="retrying", error=saying("connection refused"), backlog=0, moved=3)
    assert "link in is retrying" in site.log()


def test_on_a_low_disk_messages_stay_with_the_remote(linked):
    site, call = linked(pull("a", "q"))
    faults.Faults(site).set_free_space(1 << 20)
    wait_until(lambda: "are blocked: low on disk" in site.log())
    call.publish("a", b"waits", 1)
    link_of(site, "in", state="retrying", error=saying("disk"), backlog=1)
    call.expect_nothing()
    faults.Faults(site).set_free_space(None)
    call.expect_ack(raw.PUBACK, 1)
    link_of(site, "in", state=lambda state: state != "retrying", error=None, moved=1)


def test_the_buffers_bounds_and_a_messages_expiry_apply(linked):
    site, call = linked(f"{PAUSED}, buffer: {{max_length: 2}}")
    deliver(call, [b"expires"], properties=b"\x02\0\0\0\1")
    link_of(site, "in", backlog=0, dropped=1)
    deliver(call, numbered(5), properties=b"\x02\0\0\0\x3c")
    link_of(site, "in", backlog=2, dropped=4, oldest_seconds=lambda seconds: seconds > 0.1)
    resume(site, "in")
    got = amqp.take(site, "q", 2)
    assert bodies_of(got) == [b"3", b"4"] and 0 < int(got[0].properties.expiration) < 59_950


def test_a_repeat_is_dropped_and_the_trace_tells_each_step_once(linked):
    site, call = linked(pull("a", "q"))
    with_id = b"\x26" + raw.string("message-id") + raw.string("m1")
    deliver(call, [b"x"], properties=with_id)
    told(site, "m1", "accepted routed sent accepted routed settled")
    deliver(call, [b"x"], properties=with_id)
    link_of(site, "in", moved=1, duplicates=1, backlog=0)


def test_the_buffer_is_in_the_links_vhost(make_site, broker):
    site = make_site(f"""
        remotes: {{far: "mqtt://127.0.0.1:{broker.port}"}}
        vhosts: {{shop: {{shovels: {{in: {{{PAUSED}}}}}}}}}
    """)
    deliver(broker.accept().welcome().grant(), [b"x"])
    assert (amqp.depth(site, "in.buffer", "shop"), amqp.depth(site, "in.buffer")) == (1, None)
    assert reload(site) == set()


def from_nats(url, name, more):
    shovel = f"from: {{remote: far, subject: {name}.ok}}, retry: {{first: 20ms}}, {more}"
    return f'remotes: {{far: "{url}"}}\nshovels: {{in: {{{shovel}}}}}'


@pytest.mark.slow
def test_a_link_from_core_nats_keeps_more_than_memory_holds_across_a_reload_and_a_crash(make_kit, make_line, make_site):
    kit, name = make_kit(CoreKit), new_name()
    line = make_line(kit.port)
    site = make_site(from_nats(kit.url(line.port), name, "to: {queue: old}"))
    link_of(site, "in", state="running")
    reload(site, from_nats(kit.url(line.port), name, "to: {queue: q}, paused: true"))
    bodies = [body.ljust(200_000) for body in numbered(200)]
    for sent in range(0, 200, 50):
        kit.put(name, [Letter(body) for body in bodies[sent : sent + 50]])
        link_of(site, "in", backlog=sent + 50, dropped=0)
    assert line.connections == 1
    amqp.publish(site, "q", [b"committed after them"])
    site.restart(hard=True)
    resume(site, "in")
    assert bodies_of(amqp.take(site, "q", 201))[1:] == bodies


@pytest.mark.slow
def test_it_is_shown_when_a_nats_server_drops_us_as_a_slow_consumer(make_site, tmp_path):
    with NatsServer(tmp_path, "max_pending: 2MB") as server:
        site = make_site(from_nats(server.url, "a", "to: {queue: q}"))
        link_of(site, "in", state="running", error=None)
        site.signal(signal.SIGSTOP)
        try:
            with socket.create_connection(("127.0.0.1", server.port())) as publisher:
                publisher.sendall(b'CONNECT {"verbose": false}\r\n')
                while "Slow Consumer" not in server.log():
                    publisher.sendall(b"PUB a.ok 500000\r\n%b\r\n" % bytes(500_000))
        finally:
            site.signal(signal.SIGCONT)
        link_of(site, "in", state="running", error=saying("messages may have been lost"))
        assert "away or slow" in problems(site)


@pytest.mark.slow
def test_a_stop_amid_traffic_neither_repeats_nor_loses_a_message(mosquitto, make_site):
    """MQTT 3.1.1 has no ids to know a repeat by."""
    name = new_name()
    site = running(make_site(routes(mosquitto.port(), {"in": pull(name, "q")}, "version: 3.1.1")))
    site.stop()
    burst(mosquitto.port(), name, numbered(5000))
    for _ in range(2):
        before = site.start().links()["in"]["moved"]
        link_of(site, "in", moved=lambda moved, before=before: moved > before or moved == 5000)
        site.stop()
    burst(mosquitto.port(), name, [b"end"])
    assert bodies_of(amqp.take(site.start(), "q", 5001)) == [*numbered(5000), b"end"]
