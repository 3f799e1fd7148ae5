"""The harness's processes: peers carry real traffic, and nothing outlives its test."""

import socket
import subprocess
import sys

import aio_pika
import paho.mqtt.publish
import paho.mqtt.subscribe
import psutil
import pytest

from tests.support.build import PROJECT
from tests.support.wait import wait_until

ORPHAN_MAKER = """
import os, pathlib, sys, threading
from tests.support.process import Process
def start():
    print(Process(["sleep", "600"], pathlib.Path(sys.argv[1])).pid, flush=True)
thread = threading.Thread(target=start)
thread.start()
thread.join()
input()
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_outlives_its_thread_but_not_a_killed_parent(tmp_path):
    command = [sys.executable, "-c", ORPHAN_MAKER, tmp_path / "log"]
    with subprocess.Popen(command, cwd=PROJECT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert not has_ended(child)
        parent.kill()
    wait_until(lambda: has_ended(child), what="the orphan to be killed")


async def test_rabbitmq_takes_amqp_and_has_its_plugins(rabbitmq):
    async with await aio_pika.connect(rabbitmq.url) as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue(exclusive=True)
        await channel.default_exchange.publish(aio_pika.Message(b"hello"), queue.name)
        assert (await queue.get(no_ack=True)).body == b"hello"
    assert [rabbitmq.api("GET", f"/api/{path}").status for path in ("shovels", "federation-links")] == [200, 200]


@pytest.mark.parametrize("name", ["rabbitmq", "mosquitto"])
def test_mqtt_peers_retain(request, name):
    address = {"hostname": "127.0.0.1", "port": request.getfixturevalue(name).port("mqtt")}
    paho.mqtt.publish.single("harness/retained", b"hello", qos=1, retain=True, **address)
    assert paho.mqtt.subscribe.simple("harness/retained", **address).payload == b"hello"
    paho.mqtt.publish.single("harness/retained", b"", qos=1, retain=True, **address)


def test_nats_server_comes_back_on_its_port_with_jetstream(nats_server):
    before = nats_server.pid
    nats_server.restart(hard=True)
    assert nats_server.pid != before
    with socket.create_connection(("127.0.0.1", nats_server.port()), timeout=20) as client:
        assert b'"jetstream":true' in client.recv(4096)
