"""Large messages to and from clients that halt, on every protocol: what the site holds, and that all arrives."""

import base64
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from websockets.sync.client import connect

from tests.support import amqp, bare
from tests.support.wait import wait_until
from tests.system.pressure.support import KIB, MIB, SMALL, consume, post

CLIENTS = 8
OUTPUT_ROOM, INPUT_ROOM = 8 * MIB, 4 * MIB
BODY = b"~" * (2 * MIB - 100) + b"^"


@pytest.fixture
def small(make_site):
    return make_site(SMALL + bare.routes(CLIENTS), ("amqp", "mqtt", "stomp", "nats", "stream", "http"))


def metric(site, name):
    text = site.http("GET", "/metrics").body.decode()
    return int(float(re.search(rf"^crossdock_{name}\S* (\S+)", text, re.MULTILINE)[1]))


def held(site, way):
    return metric(site, f"client_{way}_bytes")


def plain(names):
    return [name for name in names if "tls" not in name]


def test_one_message_is_held_once_for_the_readers_of_all_protocols(small):
    with ExitStack() as parts:
        names = plain(bare.READERS)
        queues = iter(range(CLIENTS))
        by_queue = ("amqp", "amqp10", "stomp", "stomp-websocket", "http-pull")
        numbers = [next(queues) if name in by_queue else 100 + at for at, name in enumerate(names)]
        readers = [parts.enter_context(bare.READERS[name](small, n)) for name, n in zip(names, numbers, strict=True)]
        post(small, "/v1/topics/out", BODY)
        seen = [bare.read_until(reader, b"~") for reader in readers]
        assert len(seen) == len(names) and len(BODY) < held(small, "output") < OUTPUT_ROOM
        for reader in readers:
            bare.receive(reader, len(BODY) - 2)
        wait_until(lambda: not held(small, "output"))


def test_messages_that_cannot_be_shared_wait_for_room_while_small_ones_pass(small):
    for number in range(CLIENTS):
        post(small, f"/v1/queues/c{number}", b"%d%b" % (number, BODY))
    with ExitStack() as parts:
        readers = [parts.enter_context(bare.READERS["amqp"](small, number)) for number in range(CLIENTS)]
        wait_until(lambda: held(small, "output") > OUTPUT_ROOM // 2)
        post(small, "/v1/queues/in", b"small")
        assert amqp.take(small, "in", 1)[0].body == b"small"
        assert held(small, "output") <= OUTPUT_ROOM
        assert sum(amqp.depth(small, f"c{number}") for number in range(CLIENTS)) >= CLIENTS // 2
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda reader: bare.receive(reader, len(BODY) - 1), readers))


def test_unfinished_messages_of_all_protocols_share_one_room(small):
    names = [name for name in plain(bare.WRITERS) if name != "http"]

    def write(name):
        dial, encode, confirm = bare.WRITERS[name]
        data = encode(BODY)
        with dial(small, 0) as writer:
            writer.sendall(data[:-100])
            wait_until(lambda: goes_on, bare.PATIENCE)
            writer.sendall(data[-100:])
            bare.read_until(writer, confirm)

    goes_on = False
    with ThreadPoolExecutor(len(names)) as pool:
        writes = pool.map(write, names)
        try:
            wait_until(lambda: held(small, "input") > INPUT_ROOM * 3 // 4)
            post(small, "/v1/queues/c0", bytes(20 * KIB))
            assert held(small, "input") < INPUT_ROOM + len(BODY)
        finally:
            goes_on = True
        list(writes)
    assert consume(small, "in", len(names) - 1) == [BODY] * (len(names) - 1)
    assert [each["body"] for each in small.http("GET", "/v1/streams/in-log/messages").json()["messages"]] == [
        BODY.decode()
    ]
    wait_until(lambda: not held(small, "input"))


def test_large_bodies_arrive_whole_as_json_and_as_one_websocket_message(small):
    bodies = ['é"\n€'.encode() * 100_000, b"small", os.urandom(300 * KIB + 1)]
    with connect(f"ws://127.0.0.1:{small.port('http')}/ws", max_size=None, proxy=None) as websocket:
        websocket.send("CONNECT\naccept-version:1.2\n\n\0SUBSCRIBE\nid:0\ndestination:/amq/queue/c0\n\n\0")
        assert websocket.recv(30).startswith("CONNECTED")
        for body in bodies:
            post(small, "/v1/topics/out", body)
        text, _, binary = (websocket.recv(30) for _ in bodies)
    assert text.endswith(f"\n\n{bodies[0].decode()}\0") and binary.endswith(b"\n\n%b\0" % bodies[2])
    pulled = []
    while len(pulled) < len(bodies):
        pulled += json.loads(small.http("POST", "/v1/queues/c1/pull?max=9").body)["messages"]
    assert [
        each["body"].encode() if "body" in each else base64.b64decode(each["body_base64"]) for each in pulled
    ] == bodies


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a site measure itself")
def test_a_site_leaves_messages_what_it_does_not_take_itself(make_site):
    site = make_site("limits: {memory: 512MiB}", forked=False)
    planned = (512 - 100) * MIB * 0.7
    wait_until(lambda: 0 < metric(site, "message_memory_limit_bytes") < planned - 50 * MIB)
