"""Configurations that real brokers run are imported, and the site then does their work."""

import getpass
import json
import secrets

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.gateway.cli.commands import crossdock
from tests.gateway.cli.importing.test_import import SAMPLES
from tests.support import amqp
from tests.support.mqtt import V5, MqttClient, RefusedError
from tests.support.peers import Mosquitto
from tests.support.process import Process
from tests.support.wait import wait_until

NOT_AUTHORIZED = 0x87


def imported(file, *options):
    ran = crossdock("import", file, "--json", *options)
    assert ran.code == 0, ran.err
    return ran.json()


def test_definitions_exported_from_rabbitmq_run(rabbitmq, make_site, tmp_path, request):
    name = f"i{secrets.token_hex(4)}"
    old, far = f"{name}-old", f"{name}-far"

    def call(method, path, body=None):
        response = rabbitmq.api(method, f"/api/{path}", body or {})
        assert response.status < 300, response.body

    for vhost in (old, far):
        call("PUT", f"vhosts/{vhost}")
        request.addfinalizer(lambda vhost=vhost: rabbitmq.api("DELETE", f"/api/vhosts/{vhost}"))
        call("PUT", f"exchanges/{vhost}/orders", {"type": "topic", "durable": True})
    call("PUT", f"users/{name}", {"password": "p@ss/word", "tags": ""})
    request.addfinalizer(lambda: rabbitmq.api("DELETE", f"/api/users/{name}"))
    call("PUT", f"permissions/{old}/{name}", {"configure": "", "write": "^orders$", "read": r"^billing\..*"})
    call("PUT", f"permissions/{far}/guest", {"configure": ".*", "write": ".*", "read": ".*"})
    for vhost, queue in ((old, "billing.due"), (old, "outbox"), (far, "archive")):
        call("PUT", f"queues/{vhost}/{queue}", {"durable": True, "arguments": {"x-max-length": 100}})
    for queue, key in (("billing.due", "order.*"), ("outbox", "*.paid")):
        call("POST", f"bindings/{old}/e/orders/q/{queue}", {"routing_key": key})
    uri = f"amqp://guest:guest@127.0.0.1:{rabbitmq.port()}/{far}"
    shovel = {"src-uri": f"amqp:///{old}", "src-queue": "outbox", "dest-uri": uri, "dest-queue": "archive"}
    call("PUT", f"parameters/shovel/{old}/archive", {"value": shovel})
    call("PUT", f"parameters/federation-upstream/{old}/far", {"value": {"uri": uri}})
    policy = {"pattern": "^orders$", "apply-to": "exchanges", "definition": {"federation-upstream-set": "all"}}
    call("PUT", f"policies/{old}/federate", policy)
    call(
        "PUT",
        f"operator-policies/{old}/cap",
        {"pattern": "^billing", "apply-to": "queues", "definition": {"max-length": 50}},
    )

    # Other tests' things are on this broker too, and their links must not be dialled.
    exported = rabbitmq.api("GET", "/api/definitions").json()
    ours = {
        key: [each for each in items if old in json.dumps(each) or each.get("name") == name]
        for key, items in exported.items()
        if isinstance(items, list)
    }
    (file := tmp_path / "definitions.json").write_text(json.dumps(exported | ours))
    rabbitmq.api("DELETE", f"/api/vhosts/{old}")
    result = imported(file, "--site", name)
    assert "max_length: 50\n" in result["routes"]
    assert "guest:guest" not in result["routes"]
    site = make_site(
        result["routes"], ("amqp",), env=dict.fromkeys(result["variables"], "guest"), auth=(name, "p@ss/word")
    )

    def is_bound():
        found = rabbitmq.api("GET", f"/api/exchanges/{far}/orders/bindings/source").json()
        return {each["routing_key"] for each in found if each["destination"].startswith("crossdock.")} == {
            "order.*",
            "*.paid",
        }

    wait_until(is_bound, 60, "the federation to bind at RabbitMQ")
    amqp.publish(rabbitmq, "order.new", [b"federated"], "orders", vhost=far)
    assert amqp.bodies_of(amqp.take(site, "billing.due", 1, old)) == [b"federated"]
    amqp.publish(site, "order.paid", [b"shovelled"], "orders", vhost=old)
    assert amqp.bodies_of(amqp.take(rabbitmq, "archive", 1, far)) == [b"shovelled"]
    with pytest.raises(ChannelClosedByBroker, match="403"):
        amqp.publish(site, "billing.due", [b"forged"], vhost=old)


class Plant(Mosquitto):
    """It runs `plant.conf` and nothing else."""

    def _spawn(self):
        return Process([self._program, "--config-file", self.folder / "plant.conf"], self._log)


def test_a_site_does_what_mosquitto_does_with_the_same_bridge(mosquitto, make_site, tmp_path):
    name, plant = f"i{secrets.token_hex(4)}", Plant(tmp_path)
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "acl").write_text("user boiler\ntopic write sensors/#\npattern read commands/%u/#\n")
    (tmp_path / "conf.d/bridge.conf").write_text(
        f"connection hq\naddress 127.0.0.1:{mosquitto.port()}\nremote_username plant\nremote_password hunter2\n"
        f'notifications false\ntopic sensors/# out 1 "" {name}/\ntopic +/set/# in 1 commands/ {name}/to/\n'
    )
    (file := tmp_path / "plant.conf").write_text(
        f"user {getpass.getuser()}\nlistener {plant.port()} 127.0.0.1\npassword_file {SAMPLES / 'passwords'}\n"
        f"acl_file {tmp_path}/acl\ninclude_dir {tmp_path}/conf.d\n"
    )

    def observe(port, run):
        # Retained, so that neither depends on when the bridge connects.
        with (
            MqttClient(mosquitto.port()) as hq,
            MqttClient(port, version=V5, user="boiler", password="secret") as boiler,
        ):
            hq.subscribe(f"{name}/sensors/{run}/#")
            boiler.subscribe(f"commands/boiler/set/{run}")
            hq.publish(f"{name}/to/boiler/set/{run}", b"on", retain=True)
            command = boiler.receive()
            boiler.publish(f"sensors/{run}/temp", b"21")
            reading = hq.receive()
            assert boiler.publish("commands/pump/set", b"forged") == NOT_AUTHORIZED
        with pytest.raises(RefusedError):
            MqttClient(port).close()
        return [(each.topic.replace(run, "RUN"), each.payload) for each in (command, reading)]

    with plant:
        before = observe(plant.port(), "before")
        plant.stop()
        result = imported(file, "--site", name)
        site = make_site(result["routes"], env={"HQ_PASSWORD": "hunter2"})
        after = observe(plant.port(), "after")
        site.stop()
    assert before == after == [("commands/boiler/set/RUN", b"on"), (f"{name}/sensors/RUN/temp", b"21")]
