"""Dedup whose ids are all on a disk that is too slow for the loop to wait for."""

import socket

import pytest

from tests.support import amqp, faults
from tests.support.amqp import bodies_of, numbered
from tests.support.faults import Faults
from tests.system.pairs.clients import EVERY_CLIENT, Letter

ROUTES = """
queues:
  heard: {dedup: {by: id, compare: body}, bind: [{exchange: amq.topic, key: "#"}]}
  checked: {dedup: on}
shovels:
  by-the-link: {from: {queue: a}, to: {queue: passed}}
  by-the-queue: {from: {queue: b}, to: {queue: checked}, dedup: off}
"""
OLD = numbered(4000)  # in so many rows that each test needs some that no other has read


def ids_of(bodies):
    return [body.decode() for body in bodies]


@pytest.fixture(scope="module")
def site(make_module_site):
    site = make_module_site(ROUTES, ["amqp", "mqtt", "stomp", "nats", "http"], launcher=faults.LAUNCHER, start=False)
    Faults(site).set_dedup_room(0)
    site.start()
    for source, destination in (("heard", "heard"), ("a", "passed"), ("b", "checked")):
        amqp.publish(site, source, OLD, ids=ids_of(OLD))
        assert bodies_of(amqp.take(site, destination, len(OLD))) == OLD
    site.restart()
    Faults(site).set_read_delay(0.04)
    return site


@pytest.mark.parametrize("protocol", ["amqp", "amqp10", "mqtt", "stomp", "http"])
def test_a_publisher_waits_and_is_not_refused(site, protocol):
    with EVERY_CLIENT[protocol](site) as client:
        for name in (protocol, OLD[0].decode(), f"{protocol} again"):
            client.publish("a.b", Letter(name.encode(), id=name))
    assert bodies_of(amqp.take(site, "heard", 2)) == [protocol.encode(), f"{protocol} again".encode()]


def test_a_publisher_that_leaves_at_once_loses_nothing(site):
    head = b"NATS/1.0\r\nNats-Msg-Id: left %d\r\n\r\n"
    publishes = [b"HPUB a.b %d %d\r\n%b%d\r\n" % (len(head % at), len(head % at) + 1, head % at, at) for at in range(5)]
    with socket.create_connection(("127.0.0.1", site.port("nats"))) as client:
        client.recv(4096)
        client.sendall(b'CONNECT {"headers": true, "verbose": false}\r\n' + b"".join(publishes))
    assert bodies_of(amqp.take(site, "heard", 5)) == [b"%d" % at for at in range(5)]


def test_links_wait_and_do_not_fail(site):
    for source, destination in (("a", "passed"), ("b", "checked")):
        bodies = [b"new", *OLD[:200], b"newer"]
        amqp.publish(site, source, bodies, ids=ids_of(bodies))
        assert bodies_of(amqp.take(site, destination, 2)) == [b"new", b"newer"]
    assert [(link["duplicates"], link["error"]) for link in site.links().values()] == [(200, None)] * 2
    assert "dedup waits" not in site.log()
