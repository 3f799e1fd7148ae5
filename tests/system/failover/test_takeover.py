"""Another node takes over when the active one dies, freezes, stops or loses the database."""

import asyncio
import re
import shutil
import signal

import nats
import psutil
import pytest

from tests.support.line import FROM_TARGET
from tests.support.mqtt import MqttClient
from tests.support.postgres import PASSWORD, new_name, url_for
from tests.support.wait import wait_until
from tests.system.failover.nodes import (
    PATIENCE,
    ROUND_TRIP,
    Load,
    role_of,
    routes_for,
    start_round_trip,
    store_status,
    wait_for_active,
    wait_for_role,
)
from tests.system.store.clients import drain, send
from tests.system.store.launcher import trick

QUEUES = "queues: {q: {dedup: 1h}}\n"


def test_nothing_is_lost_or_repeated_through_a_kill_a_freeze_and_a_cut(postgres, make_line, make_site):
    lines = [make_line(postgres.port), make_line(postgres.port)]
    nodes = start_round_trip(make_site, [url_for(line.port) for line in lines], "2s", ("amqp", "mqtt", "http"))

    def roles():
        load.wait_for_more()
        active = wait_for_active(nodes)
        wait_for_role(standby := nodes[1 - nodes.index(active)], "standby")
        return active, standby

    with Load(nodes) as load:
        active, standby = roles()
        active.kill()
        wait_for_role(standby, "ready")
        active.spawn()

        active, standby = roles()
        client = MqttClient(active.port("mqtt"))
        active.signal(signal.SIGSTOP)
        try:
            wait_for_role(standby, "ready")
            # With no subscriber, its answer needs no write, so the database cannot be what stops it.
            unanswered = client.send("nobody/listens", qos=1)
            load.wait_for_more()
        finally:
            active.signal(signal.SIGCONT)
        with pytest.raises(ConnectionError):
            client.wait_for_answer(unanswered)
        client.close()

        active, standby = roles()
        # The server goes on committing, and its answers never arrive.
        line = lines[nodes.index(active)]
        line.hold(FROM_TARGET)
        wait_for_role(standby, "ready")
        wait_for_role(active, "standby")
        line.restore()
        load.wait_for_more()
    load.check_round_trip(nodes)
    assert all(node.is_running and PASSWORD not in node.log() for node in nodes)


def test_a_deposed_node_serves_again_by_itself_and_frees_its_earlier_run(postgres, make_site):
    name = new_name()
    node = make_site(routes_for(name, postgres.url, "20s", QUEUES), ("amqp", "http"), **trick("counted brokers"))
    assert send(node, "http", 1)
    epoch = store_status(node)["epoch"]
    postgres.query(f"UPDATE crossdock_{name}.fence SET token = 0")
    was_confirmed = send(node, "amqp", 2)  # only if some other commit met the fence first
    wait_until(lambda: node.log().count("is ready") == 2, PATIENCE, show=node.log)
    assert store_status(node)["epoch"] == epoch + 1
    assert drain(node) == [1, *[2] * was_confirmed]

    def count_brokers():
        offset = node.log_size()
        node.signal(signal.SIGUSR1)
        return wait_until(lambda: re.search(r"brokers in memory: (\d+)", node.log(offset)), PATIENCE)[1]

    wait_until(lambda: count_brokers() == "1", PATIENCE)


def test_a_hub_keeps_to_the_successor_if_the_earlier_node_has_not_noticed(make_site):
    """With a copied folder nothing tells the earlier node, as when its whole machine was paused, clock and all."""
    hub = make_site("site: hub\nqueues: {through: {}}", ("http",))
    routes = "site: pair\n" + ROUND_TRIP.format(port=hub.port("http"))
    earlier, later = make_site(routes, ("amqp",)), make_site(routes, ("amqp",), start=False)
    assert send(earlier, "amqp", 1, "back")
    wait_until(lambda: "linked in" in hub.log(), PATIENCE)
    earlier.signal(signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(earlier.pid).status() == psutil.STATUS_STOPPED)
        shutil.copytree(earlier.folder / "data", later.folder / "data")
        offset = hub.log_size()
        later.start()
        wait_until(lambda: "linked in" in hub.log(offset), PATIENCE)
    finally:
        earlier.signal(signal.SIGCONT)
    wait_until(lambda: "two copies of the store of site pair" in hub.log(), PATIENCE, show=hub.log)
    assert hub.log(offset).count("linked in") == 1


async def test_sigterm_hands_over_all_that_a_site_keeps_without_waiting_for_the_lease(postgres, make_site):
    more = """
queues: {q: {dedup: 1h}, copies: {}}
streams: {log: {}}
shovels: {reader: {from: {stream: log, start: first}, to: {queue: copies}, dedup: off}}
"""
    routes = routes_for(new_name(), postgres.url, "1h", more)
    routes = routes.replace("1h}\n", f"1h, encrypt: {{key: {'k' * 32}}}}}\n", 1)
    first, second = (make_site(routes, ("amqp", "mqtt", "nats", "http"), start=is_first) for is_first in (True, False))
    second.spawn()
    wait_for_role(second, "standby")
    answers = [second.http("GET", path).status for path in ("/healthz", "/readyz", "/v1/status")]
    assert answers == [200, 503, 503]
    assert not send(second, "amqp", 0)
    before = store_status(first)
    assert (before["kind"], before["replicated"]) == ("postgres", False)
    assert PASSWORD not in str(before)

    assert send(first, "amqp", 1)
    assert send(first, "amqp", 10, "log")
    assert wait_until(lambda: drain(first, "copies"), PATIENCE) == [10]
    with MqttClient(first.port("mqtt"), "sleeper", clean=False) as sleeper:
        sleeper.subscribe("news")
    with MqttClient(first.port("mqtt")) as client:
        client.publish("news", b"while away")
        client.publish("state", b"kept", retain=True)
    servers = [f"nats://127.0.0.1:{node.port('nats')}" for node in (first, second)]
    roamer = await nats.connect(servers, dont_randomize=True, reconnect_time_wait=0.1, max_reconnect_attempts=-1)
    inbox = await roamer.subscribe("ping")
    await roamer.flush()

    first.stop()
    wait_for_role(second, "ready")
    assert store_status(second)["epoch"] == before["epoch"] + 1
    assert send(second, "http", 1)
    assert send(second, "http", 2)
    assert drain(second) == [1, 2]
    assert send(second, "amqp", 11, "log")
    assert wait_until(lambda: drain(second, "copies"), PATIENCE) == [11]
    with MqttClient(second.port("mqtt"), "sleeper", clean=False) as sleeper:
        assert sleeper.session_present
        assert sleeper.messages.get(timeout=PATIENCE).payload == b"while away"
        sleeper.subscribe("state")
        assert sleeper.messages.get(timeout=PATIENCE).payload == b"kept"
    async with asyncio.timeout(PATIENCE):
        while not (roamer.is_connected and roamer.connected_url.port == second.port("nats")):
            await asyncio.sleep(0.02)
    await roamer.publish("ping", b"again")
    assert (await inbox.next_msg(PATIENCE)).data == b"again"
    await roamer.close()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_nodes_on_one_machine_run_the_very_same_file(request, kind, make_site, tmp_path):
    store = request.getfixturevalue("postgres").url if kind == "postgres" else tmp_path / "store"
    options = trick("standby" if kind == "sqlite" else "")
    first = make_site(f"site: {new_name()}\nstore: {store}\n{QUEUES}", ("amqp", "http"), **options)
    others = [make_site(first.file.read_text(), start=False, **options) for _ in range(2)]
    for node in others:
        node.spawn()
    wait_until(lambda: all("stands by" in node.log() for node in others), PATIENCE)
    assert role_of(first) == "ready"
    assert send(first, "amqp", 1)
    first.stop()
    second = wait_until(lambda: next((node for node in others if "is ready" in node.log()), None), PATIENCE)
    assert drain(second) == [1]
    (third,) = (node for node in others if node is not second)
    third.stop()
    assert "is ready" not in third.log()


def test_a_start_that_no_wait_can_help_is_refused(postgres, make_site):
    foreign = new_name()
    postgres.query(f"CREATE SCHEMA {foreign} AUTHORIZATION site CREATE TABLE rows (n int)")
    causes = {
        "store: memory": "a standby needs a store that it can share",
        f"store: {url_for(postgres.port, password='hunter2-wrong')}": "password authentication failed",
        f"store: {{url: '{postgres.url}', db_schema: {foreign}}}": "is not a crossdock store",
    }
    sites = {cause: make_site(routes, ("http",), start=False, **trick("standby")) for routes, cause in causes.items()}
    for site in sites.values():
        site.spawn()
    for cause, site in sites.items():
        assert site.wait_for_exit(PATIENCE) == 1
        assert cause in site.log()
        assert "hunter2" not in site.log()
