"""`/metrics`, and the alert rules and the Grafana dashboard that read it."""

import json
import os
import re
import subprocess

import pytest
import yaml

from gateway.observe.metrics import MOST_NAMED
from tests.gateway.links.pairs import link_of, remote
from tests.gateway.observe.support import PROJECT, Scrape, leave_a_reader_behind, problems_of, status_of
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.install import UnavailableError, debian_program

MONITORING = PROJECT / "monitoring"
RULES = [rule for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
ODD_NAME = 'say "hi"\\ {é}'


@pytest.fixture(scope="module")
def busy(make_module_site, closed_port, tmp_path_factory):
    """It has one of everything that has metrics."""
    folder = tmp_path_factory.mktemp("tls")
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=a -out c.pem -keyout k.pem"
    )
    subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
    site = make_module_site(f"""
site: hub
listen:
  amqp: "${{AMQP_PORT}}"
  nats: "${{NATS_PORT}}"
  http: "${{HTTP_PORT}}"
  mqtt: {{address: "${{MQTT_PORT}}", tls: {{cert: {folder}/c.pem, key: {folder}/k.pem}}}}
limits: {{connections: 50}}
queues:
  in:
  jobs: {{dedup: {{window: 1h}}}}
{remote("gone", closed_port)}
shovels:
  down: {{from: {{key: a}}, to: {{remote: gone, queue: in}}, buffer: {{max_length: 2, overflow: drop-oldest}}}}
  move: {{from: {{queue: out}}, to: {{queue: in}}, dedup: {{window: 1h, max_ids: 10}}}}
""")
    shovel = "shovels:\n  in: {from: {remote: hub, key: b}, to: {queue: b}}"
    edge = make_module_site(f"site: edge\n{remote('hub', site.port('http'))}{shovel}")
    link_of(edge, "in", state="running")
    edge.stop()
    amqp.publish(site, "a", numbered(5), "amq.topic")
    amqp.publish(site, "b", numbered(4), "amq.topic")
    amqp.publish(site, "out", [*numbered(20), b"19"], ids=[*map(str, range(20)), "19"])
    link_of(site, moved=20, duplicates=1)
    link_of(site, "down", state="retrying")
    leave_a_reader_behind(site)
    assert site.http("GET", "/v1/backup").status == 200
    with amqp.channel(site) as channel:
        channel.queue_declare(ODD_NAME, durable=True)
        yield site


@pytest.fixture(scope="module")
def promtool():
    try:
        program = debian_program("promtool", "prometheus")
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))

    def run(*arguments, text=""):
        result = subprocess.run([program, *arguments], input=text, text=True, capture_output=True, cwd=MONITORING)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_the_figures_are_the_sites(busy):
    value = Scrape(busy)
    assert {sample.labels["site"] for sample in value.samples} == {"hub"}
    assert (value("link_down", link="down"), value("link_down", link="move")) == (1, 0)
    assert (value("link_backlog_messages", link="down"), value("link_source_dropped_total", link="down")) == (2, 3)
    assert value("link_oldest_seconds", link="down") > 0
    assert (value("link_moved_total", link="move"), value("link_duplicates_total", link="move")) == (20, 1)
    assert (value("peer_away", peer="edge"), value("peer_backlog_to_messages", peer="edge")) == (1, 4)
    assert (value("queue_ready_messages", queue="in"), value("queue_ready_messages", queue=ODD_NAME)) == (20, 0)
    assert (value("stream_messages", stream="log"), value("reader_lag_messages", stream="log", reader="slow")) == (
        10,
        7,
    )
    assert value("connections", protocol="amqp") >= 1
    assert value("messages_dropped_total", cause="maxlen") == 3
    assert 0 < value("dedup_held_seconds", name="move") < value("dedup_window_seconds", name="move") == 3600
    assert (value("dedup_cut_short", name="move"), value("dedup_cut_short", kind="queue", name="jobs")) == (1, 0)
    assert problems_of(status_of(busy)) == [
        ("error", "link", "down"),
        ("error", "site", "edge"),
        ("warning", "certificate", f"mqtt on 127.0.0.1:{busy.port('mqtt')}"),
        ("warning", "link", "down"),
        ("warning", "link", "move"),
    ]
    assert (value("problems", severity="error"), value("problems", severity="warning")) == (2, 3)
    assert value("problem_messages", severity="warning", code="link-overflow", name="down") == 3


def test_many_queues_make_no_more_series_and_the_sums_stay_true(make_site):
    site = make_site("queues: {zz-declared: }")

    def declare(channel, names):
        for name in names:
            channel.queue_declare(name)
            channel.basic_publish("", name, b"")
        channel.queue_declare(name)
        return Scrape(site)

    with amqp.channel(site) as channel:
        private = channel.queue_declare("", exclusive=True).method.queue
        few = declare(channel, [f"q{number}" for number in range(MOST_NAMED + 10)])
        many = declare(channel, [f"r{number}" for number in range(100)])
        assert len(few.samples) == len(many.samples)
        assert sum(sample.value for sample in many.all("queue_ready_messages")) == MOST_NAMED + 110
        assert many("unnamed", kind="queue") == 112
        assert many.all("queue_consumers", queue="zz-declared") and private not in many.text
        channel.queue_delete("q1")
        assert Scrape(site)("messages_queued_total") == many("messages_queued_total") == MOST_NAMED + 110


def test_every_metric_and_label_that_is_used_exists_and_every_metric_is_in_the_manual(busy):
    samples = Scrape(busy).samples
    scraped, manual = {sample.name for sample in samples}, (PROJECT / "docs/monitoring.md").read_text()
    uses = [(rule["expr"], re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) for rule in RULES]
    targets = [target for panel in PANELS for target in panel.get("targets", ())]
    uses += [(target["expr"], re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) for target in targets]
    for query, labels in uses:
        names = set(re.findall(r"\b(?:crossdock|process)_\w+", query))
        assert names and names <= scraped, query
        present = {label for sample in samples if sample.name in names for label in sample.labels}
        assert {*labels, *re.findall(r'(\w+)(?:=~?|!=)"', query)} <= present, query
    own = [name.removeprefix("crossdock_") for name in scraped if name.startswith("crossdock_")]
    assert [name for name in own + [rule["alert"] for rule in RULES] if f"`{name}`" not in manual] == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_promtool_accepts_the_metrics_the_rules_and_the_dashboards_queries(promtool, busy, tmp_path):
    promtool("check", "metrics", text=Scrape(busy).text)
    promtool("check", "rules", "alerts.yml")
    promtool("test", "rules", "alerts.test.yml")
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    assert {case["alertname"] for test in tests for case in test["alert_rule_test"]} == {
        rule["alert"] for rule in RULES
    }
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yml")
