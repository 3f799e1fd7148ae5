"""Logins, clients that misbehave, and a site under pressure."""

import re
import select

import nats
import pytest

from adapters.nats.server.connection import PING_SECONDS
from adapters.nats.server.server import NatsServer
from adapters.nats.subscriptions import MAX_SUBSCRIPTIONS, STUCK_SECONDS
from tests.adapters.nats.server.raw import CONNECT
from tests.support import faults
from tests.support.wait import wait_until

REFUSAL = b"-ERR 'Authorization Violation'\r\n"
BODY = bytes(100_000)


@pytest.fixture(scope="module")
def closed(make_module_site):
    routes = "users:\n  ann: {password: pässword, vhosts: [/, lab]}\n  bob: {password: b}\nvhosts:\n  lab: {}"
    return make_module_site(routes, ("nats",))


def login(user, password):
    return f'CONNECT {{"verbose":false,"user":"{user}","pass":"{password}"}}\r\n'.encode()


def flood(publisher, reader, subject, count):
    """`reader` gets every message, whatever other subscribers do."""
    for _ in range(count // 10):
        publisher.ask(b"PUB %b %d\r\n%b\r\n" % (subject, len(BODY), BODY) * 10)
        assert reader.ask().count(b"MSG ") == 10


async def test_nats_py_logs_in(closed):
    client = await nats.connect(f"nats://bob:b@127.0.0.1:{closed.port('nats')}", connect_timeout=20)
    assert client.is_connected
    await client.close()


@pytest.mark.parametrize("hello", [b"SUB > 1\r\n", CONNECT, login("ann", "wrong"), login("lab:bob", "b")])
def test_a_login_is_refused(closed, raw, hello):
    assert raw(closed.port("nats"), hello + b"PING\r\n").last_words() == REFUSAL


def test_the_user_name_picks_the_vhost(closed, raw):
    lab, default = (raw(closed.port("nats"), login(user, "pässword")) for user in ("lab:ann", "ann"))
    default.ask(b"SUB > 1\r\n")
    assert lab.ask(b"SUB > 1\r\nPUB a 0\r\n\r\n") == b"MSG a 1 0\r\n\r\n"
    assert default.ask() == b""


def test_silent_clients_are_dropped_but_not_one_that_only_answers(in_process, raw, name):
    in_process.serve(NatsServer)
    port, subject = in_process.port(), name.encode()
    mute, halting, stale = raw(port, b""), raw(port, b'CONNECT {"verb'), raw(port)
    listener, publisher = raw(port), raw(port)
    stale.ask()
    listener.ask(b"SUB %b 1\r\n" % subject)
    pings = 0
    while pings < 6:  # it is asked although messages flow to it
        publisher.ask(b"PUB %b 0\r\n\r\n" % subject)
        while (line := listener.file.readline()) != b"\r\n":
            assert line
            if line == b"PING\r\n":
                listener.send(b"PONG\r\n")
                pings += 1
        in_process.skip(PING_SECONDS / 6)
    assert mute.last_words() == halting.last_words() == b"-ERR 'Authentication Timeout'\r\n"
    assert re.fullmatch(rb"(PING\r\n){2,3}-ERR 'Stale Connection'\r\n", stale.last_words())
    assert listener.ask() == b""


def test_subscriptions_are_limited(nats_site, raw):
    client = raw(nats_site.port("nats"))
    assert client.ask(b"".join(b"SUB %d %d\r\n" % (sid, sid) for sid in range(MAX_SUBSCRIPTIONS))) == b""
    assert client.ask(b"SUB a more\r\n") == b"-ERR 'maximum subscriptions exceeded'\r\n"
    assert client.ask(b"UNSUB 1\r\nSUB a more\r\n") == b""


def test_a_client_that_never_reads_is_closed(in_process, raw, name, caplog):
    in_process.serve(NatsServer)
    port, subject = in_process.port(), name.encode()
    stuck, reader, publisher = raw(port, receive_buffer=4096), raw(port), raw(port)
    for client in (stuck, reader):
        client.ask(b"SUB %b 1\r\n" % subject)

    def is_closed():
        stuck.send(b"PONG\r\n")
        flood(publisher, reader, subject, 10)
        in_process.skip(STUCK_SECONDS)
        return "slow consumer" in caplog.text

    wait_until(is_closed, 60)
    assert stuck.last_words().endswith(b"\r\n-ERR 'Slow Consumer'\r\n")


def test_what_a_slow_client_loses_is_counted_and_it_can_go_on(make_site, raw):
    site = make_site("", ("nats",))
    port = site.port("nats")
    slow, reader, publisher = raw(port, receive_buffer=65536), raw(port), raw(port)
    slow.ask(b"SUB a 1\r\nSUB b group 2\r\n")
    reader.ask(b"SUB a 1\r\nSUB b group 2\r\n")
    flood(publisher, reader, b"a", 200)
    flood(publisher, reader, b"b", 20)  # the group's other member takes its share
    kept = slow.ask().count(b"MSG a ")
    assert 80 <= kept <= 150
    assert slow.ask(b"PUB a 0\r\n\r\n") == b"MSG a 1 0\r\n\r\n"
    site.stop()
    assert sum(map(int, re.findall(r"dropped (\d+) messages?: slow subscriber", site.log()))) == 200 - kept
    assert slow.last_words() == b""  # an error would keep clients from reconnecting


def test_many_clients_that_never_read_share_one_allowance(make_site, raw):
    port = make_site("limits: {memory: 128MiB}", ("nats",)).port("nats")
    stuck = [raw(port, receive_buffer=65536) for _ in range(12)]
    reader, publisher = raw(port), raw(port)
    for client in (*stuck, reader):
        client.ask(b"SUB a 1\r\n")
    flood(publisher, reader, b"a", 120)
    # Alone, each would be kept more than 80; here 16 MiB serve all, beside up to 4 MiB in each socket.
    assert sum(client.ask().count(b"MSG a ") for client in stuck) < 12 * 70


def test_a_blocked_site_keeps_publishes_in_order_and_withholds_the_pong(make_site, raw):
    site = make_site("", ("nats",), launcher=faults.LAUNCHER)
    publisher, subscriber = raw(site.port("nats")), raw(site.port("nats"))
    subscriber.ask(b"SUB a 1\r\n")
    faults.Faults(site).set_free_space(0)
    wait_until(lambda: "publishers are blocked" in site.log())
    publisher.send(b"PUB a 1\r\n1\r\nPUB a 1\r\n2\r\nSUB a 1\r\nPUB a 1\r\n3\r\nPING\r\n")
    assert subscriber.ask() == subscriber.ask() == b""  # by the second answer, the site has read the publishes
    assert not select.select([publisher.socket], [], [], 0)[0]
    faults.Faults(site).set_free_space(None)
    assert [publisher.file.readline() for _ in range(3)] == [b"MSG a 1 1\r\n", b"3\r\n", b"PONG\r\n"]
    assert subscriber.ask() == b"".join(b"MSG a 1 1\r\n%d\r\n" % number for number in (1, 2, 3))


def test_patterns_are_limited_in_depth_and_in_their_sum(nats_site, raw):
    client = raw(nats_site.port("nats"))
    assert client.ask(b"SUB a%b 1\r\nUNSUB 1\r\n" % (b".a" * 200)) == b""
    assert b"more than 201 levels" in client.ask(b"SUB a%b 1\r\n" % (b".a" * 201))
    subscriptions = [b"SUB %b %d\r\n" % (b"a" * 4000, sid) for sid in range(263)]
    assert client.ask(b"".join(subscriptions)) == b"-ERR 'maximum subscriptions exceeded'\r\n"
    assert client.ask(b"UNSUB 0\r\n" + subscriptions[-1]) == b""
