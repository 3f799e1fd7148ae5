"""Whole files: an edge and its HQ, and the manual's examples."""

import re

import pytest

from adapters.link.specs import RemoteUrl
from broker.model.settings import Binding, DedupSettings, ExchangeSettings, ExchangeType, QueueSettings
from broker.model.topic_syntax import TopicSyntax
from gateway.routes import loader
from gateway.routes.model import Pattern, Retry, Role, ShovelDestination, ShovelSource, Template, Unroutable
from gateway.routes.schema import sections as schema
from gateway.routes.template import KeyRenderer
from tests.support.build import PROJECT

MANUAL = (PROJECT / "docs" / "route-file.md").read_text()
EXAMPLES = re.findall(r"(?ms)^```yaml\n(.*?)^```", MANUAL)

EDGE = """
site: plant-1
listen:
  mqtt: 1883
  http: 15672
remotes:
  hq: crossdock://plant-1:${HQ_PASSWORD}@127.0.0.1:25672
shovels:
  telemetry:
    from: {topic: "sensors/#"}
    to: {remote: hq, exchange: telemetry, key: "{site}.{key}"}
federation:
  commands: {remote: hq, exchange: amq.topic, topic: "commands/plant-1/#"}
"""

HQ = """
site: hq
listen:
  amqp: 5672
  stomp: 61613
  http: 25672
users:
  admin: {password: "${ADMIN_PASSWORD}", role: admin}
  plant-1: {password: "${HQ_PASSWORD}", write: telemetry, subscribe: {topic: "commands/{user}/#"}}
exchanges:
  telemetry: topic
queues:
  readings:
    bind: {exchange: telemetry, key: "*.sensors.#"}
"""


def ports(routes):
    return {listener.protocol.value: listener.port for listener in routes.listeners}


def test_the_edge(folder):
    routes = folder.load(EDGE, HQ_PASSWORD="p@ss/word")
    assert (routes.site, routes.is_open, routes.store) == ("plant-1", True, folder.path / "data/plant-1")
    assert ports(routes) == {"mqtt": 1883, "http": 15672}
    hq = routes.remotes["hq"]
    assert hq.urls == (RemoteUrl("crossdock", "127.0.0.1", 25672, "/", "plant-1", "p@ss/word"),)
    shovel = routes.shovels["telemetry"]
    assert shovel.source == ShovelSource(
        exchange="amq.topic", patterns=(Pattern("sensors/#", TopicSyntax.TOPIC, b"sensors.#"),)
    )
    assert shovel.destination == ShovelDestination(
        hq, "/", None, "telemetry", Template("{site}.{key}"), Unroutable.PARK
    )
    assert shovel.retry == Retry(first=0.2, max=30, attempts=5)
    assert shovel.dedup == DedupSettings(3_600_000, ("id", "key"), None)
    assert shovel.buffer == QueueSettings(keep_all=True)
    renderer = KeyRenderer(shovel.destination.template, shovel.source.patterns)
    assert renderer.render(b"sensors.t1", routes.site) == b"plant-1.sensors.t1"


def test_the_hq(folder):
    routes = folder.load(HQ, ADMIN_PASSWORD="one", HQ_PASSWORD="two")
    assert not routes.is_open
    assert ports(routes) == {"amqp": 5672, "stomp": 61613, "http": 25672}
    logins = [(user.name, user.password, user.role, user.vhosts) for user in routes.users.values()]
    assert logins == [("admin", "one", Role.ADMIN, ("/",)), ("plant-1", "two", None, ("/",))]
    vhost = routes.vhosts["/"]
    assert vhost.exchanges == {"telemetry": ExchangeSettings(ExchangeType.TOPIC)}
    assert vhost.queues == {"readings": QueueSettings(durable=True)}
    assert vhost.bindings == (Binding("telemetry", "readings", b"*.sensors.#"),)


def test_the_manual_has_examples():
    assert len(EXAMPLES) >= 3


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_in_the_manual_loads_without_a_warning(folder, example):
    environment = dict.fromkeys(re.findall(r"\$\{(\w+)\}", example), "secret")
    report = loader.check(folder.write(example), environment)
    assert (report.errors, report.warnings) == ((), ())


def test_the_json_schema_has_the_sections():
    assert {"site", "listen", "queues", "shovels"} <= schema.RouteFile.model_json_schema()["properties"].keys()
