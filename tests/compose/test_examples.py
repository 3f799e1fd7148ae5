"""The deployment files pass their own tools, and their route files run as plain processes with the same variables."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.build import PROJECT
from tests.support.install import debian_program, deployment_tools
from tests.support.mqtt import MqttClient
from tests.support.postgres import Postgres, programs, running
from tests.support.wait import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

COMPOSE = PROJECT / "compose"
CHART = COMPOSE / "helm" / "crossdock"
PASSWORD = "p@ss/w'rd"
ADMIN = ("admin", PASSWORD)


def tool(program, *arguments, **env):
    path = deployment_tools() / "bin" / program if isinstance(program, str) else program
    return subprocess.run([path, *arguments], capture_output=True, text=True, env=os.environ | env)


def output(*command, **env):
    done = tool(*command, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def services(example):
    file = COMPOSE / example / "compose.yaml"
    found = json.loads(output("docker-compose", "-f", file, "config", "--format=json", PASSWORD=PASSWORD))["services"]
    for service in found.values():
        mounted = [volume["source"] for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        built = [Path(build["context"], build["dockerfile"]) for build in [service.get("build")] if build]
        assert all(map(os.path.exists, mounted + built))
    assert "export PASSWORD=" in tool("docker-compose", "-f", file, "config", PASSWORD="").stderr
    return found


def as_process(make_site, routes, environment, protocols, **more):
    site = make_site("", protocols, start=False, auth=ADMIN, env={"CROSSDOCK_STORE": "store", **environment, **more})
    site.env |= {f"{protocol.upper()}_ADDRESS": f"127.0.0.1:{site.port(protocol)}" for protocol in protocols}
    site.file.write_text(routes)
    return site


def of_service(make_site, service, protocols, **more):
    folder = next(volume["source"] for volume in service["volumes"] if volume["target"] == "/etc/crossdock")
    return as_process(make_site, Path(folder, "routes.yaml").read_text(), service["environment"], protocols, **more)


def test_the_three_sites(make_site, rabbitmq):
    found = services("three-sites")
    login = found["rabbitmq"]["environment"]
    user, rights = login["RABBITMQ_DEFAULT_USER"], dict.fromkeys(("configure", "write", "read"), ".*")
    assert (
        rabbitmq.api("PUT", f"/api/users/{user}", {"password": login["RABBITMQ_DEFAULT_PASS"], "tags": ""}).status < 300
    )
    assert rabbitmq.api("PUT", f"/api/permissions/%2F/{user}", rights).status < 300
    hq = of_service(make_site, found["hq"], ("amqp", "http"), RABBITMQ_ADDRESS=f"127.0.0.1:{rabbitmq.port('amqp')}")
    hq.start()
    for name in ("plant-1", "plant-2"):
        plant = of_service(make_site, found[name], ("mqtt", "http"), HQ_ADDRESS=f"127.0.0.1:{hq.port('http')}").start()
        with MqttClient(plant.port("mqtt"), user="device", password=PASSWORD) as device:
            device.subscribe("commands/#")
            device.publish("sensors/temp", name)
            assert amqp.bodies_of(amqp.take(rabbitmq, "readings", 1)) == [name.encode()]
            link_of(plant, "commands", state="running")
            while device.messages.empty():  # until the subscription has reached headquarters
                assert hq.http("POST", f"/v1/topics/commands/{name}/valve", "open").status == 202
            assert device.receive().topic == f"commands/{name}/valve"
        assert f'site="{name}"'.encode() in plant.http("GET", "/metrics", auth=("monitor", PASSWORD)).body
    scraping = COMPOSE / "three-sites" / "prometheus.yml"
    output(debian_program("promtool", "prometheus"), "check", "config", "--syntax-only", scraping)
    targets = yaml.safe_load(scraping.read_text())["scrape_configs"][0]["static_configs"][0]["targets"]
    assert targets == [f"{name}:15672" for name in found if "build" in found[name]]


def test_the_two_nodes_on_a_database_with_a_synchronous_standby(make_site):
    found = services("high-availability")
    with running(Postgres) as primary:
        path = f"{programs()}:{os.environ['PATH']}"
        where = {"PGHOST": "127.0.0.1", "PGPORT": str(primary.port), "PGDATA": str(primary.folder / "data")}
        output(COMPOSE / "high-availability" / "primary.sh", PATH=path, **where, **found["db-1"]["environment"])
        primary.query("SELECT pg_reload_conf()")
        with running(Postgres, primary.port) as standby:
            databases = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
            first, second = (
                of_service(make_site, found[name], ("amqp", "mqtt", "http"), DB_ADDRESSES=databases)
                for name in ("node-1", "node-2")
            )
            first.start()
            second.spawn()
            wait_until(lambda: second.http("GET", "/readyz").status == 503, ignoring=OSError)
            wait_until(lambda: first.http("GET", "/v1/status").json()["store"]["replicated"])
            assert first.http("POST", "/v1/topics/sensors/temp", "21").status == 202
            assert is_healthy(second)
            first.stop()
            assert not is_healthy(first)
            wait_until(lambda: second.http("GET", "/readyz").status == 200, ignoring=OSError)
            assert amqp.bodies_of(amqp.take(second, "readings", 1)) == [b"21"]
            second.stop()


def is_healthy(site):
    """By the image's own health check."""
    _, *arguments = json.loads(re.search(r"(?s)HEALTHCHECK.*?CMD (.*?\])\n", (COMPOSE / "Dockerfile").read_text())[1])
    url = f"http://127.0.0.1:{site.port('http')}/healthz"
    return tool(Path(sys.executable), *arguments, CROSSDOCK_HEALTH_URL=url).returncode == 0


def rendered(*settings):
    arguments = [f"--set={setting}" for setting in settings]
    output("helm", "lint", "--strict", CHART, *arguments)
    documents = yaml.safe_load_all(output("helm", "template", "hq", CHART, *arguments))
    return {each["kind"]: each for each in documents}


def test_the_charts_pod_runs_with_its_own_files_arguments_and_probes(make_site):
    made = rendered(f"secrets.admin-password={PASSWORD}")
    assert made["StatefulSet"]["spec"]["volumeClaimTemplates"]
    (container,) = made["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    protocols = [port["name"] for port in container["ports"]]
    site = as_process(make_site, made["ConfigMap"]["data"]["routes.yaml"], {}, protocols)
    assert site.env.keys() == {each["name"] for each in container["env"]}
    for name, content in made["Secret"]["data"].items():
        (site.folder / name).write_bytes(base64.b64decode(content))
    site.flags = container["args"][1:-1]
    site.start()
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert site.http("GET", container[probe]["httpGet"]["path"]).status == 200
    assert site.http("GET", "/v1/status").json()["site"] == "hq"


def test_the_chart_takes_standbys_only_on_postgresql():
    spec = rendered("existingSecrets={logins}", "postgresql.existingSecret=db", "replicas=3")["StatefulSet"]["spec"]
    assert "volumeClaimTemplates" not in spec
    assert spec["updateStrategy"]["type"] == "OnDelete"
    store = spec["template"]["spec"]["containers"][0]["env"][0]
    assert store == {"name": "CROSSDOCK_STORE", "valueFrom": {"secretKeyRef": {"name": "db", "key": "uri"}}}
    for setting, cause in (("replicas=2", "needs postgresql"), ("routes=site: hq", "must have `store:")):
        assert cause in tool("helm", "template", CHART, "--set=secrets.a=b", f"--set={setting}").stderr


def test_systemd_takes_the_unit(tmp_path):
    unit = tmp_path / "crossdock.service"
    installed = shutil.which("crossdock", path=Path(sys.executable).parent)
    unit.write_text((COMPOSE / unit.name).read_text().replace("/opt/crossdock/bin/crossdock", installed))
    done = tool(debian_program("systemd-analyze", "systemd"), "verify", unit)
    assert done.returncode == 0
    assert unit.name not in done.stderr
