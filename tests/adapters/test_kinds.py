"""A kind of remote is its descriptor and one entry in the list of kinds."""

import inspect
import json
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import yaml
from jsonschema import Draft202012Validator

from adapters.kinds import KINDS
from adapters.link.descriptor import Extra
from tests.adapters.made_up_kind import LOG
from tests.gateway.cli.commands import crossdock
from tests.gateway.reload.operating import command, edit
from tests.manual.tables import table
from tests.support.build import PROJECT
from tests.support.wait import wait_until

ROUTES = """\
site: here
remotes:
  far:
    url: log://one,two:7
    file: FILE
    sasl: scram
    token: s3cret
shovels:
  in:
    from: {remote: far, topic: [orders.eu, orders.us], group: us, start: first}
    to: {exchange: amq.topic}
  out:
    from: {key: "orders.*"}
    to:
      remote: far
      topic: "copy-{1}"
      record_key: "{site}.{key}"
      copies: 2
"""


@pytest.fixture
def registered():
    KINDS.append(LOG)
    yield
    KINDS.remove(LOG)


@pytest.fixture
def run(tmp_path, registered):
    def run(name, *options, routes=ROUTES):
        (file := tmp_path / "routes.yaml").write_text(routes)
        ran = crossdock(name, file, *options)
        return ran._replace(err=ran.err.replace(f"{file}:", ""))

    return run


def test_check_takes_its_keys(run):
    assert run("check", "--strict").code == 0


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("copies: 2", "copies: 6", "18:15: `copies`: must be at most 5"),
        ("copies: 2", "compress: maybe", "18:17: `compress`: `maybe` is not one of `true`"),
        ("copies: 2", "copys: 2", "18:7: unknown key `copys`; did you mean `copies`?"),
        ("copies: 2", "qos: 1", "18:7: `qos` has no meaning at a log; write `topic`, `record_key`, `copies` or"),
        ("{site}.{key}", "{2}", "17:7: `{2}` stands for wildcard 2, but the source's pattern has 1"),
        ("sasl: scram", "sasl: scarm", "6:11: `sasl`: `scarm` is not one of `plain` or `scram`; did you mean"),
        ("    token: s3cret\n", "", "6:5: `scram` needs a `token`"),
        ("amq.topic}", "amq.topic, copies: 2}", "11:31: `copies` has no meaning at this site"),
        (
            "remotes:",
            "remotes:\n  a: {url: 'amqp://a', sasl: plain}",
            "3:24: `sasl` is only for a remote of the kind `log`",
        ),
        ("two:7", "two:0", "4:10: `url`: the port must be a number"),
    ],
)
def test_check_names_a_mistake_in_them_with_its_line(run, old, new, error):
    first, last = run("check", routes=ROUTES.replace(old, new)).err.splitlines()
    assert first.startswith(error) and last.endswith("failed, 1 error")


def test_check_says_how_to_install_its_library(run, monkeypatch):
    monkeypatch.setattr(LOG, "extra", Extra("no_such_library", "log"))
    assert "4:10: a log needs a library that is not installed; run `pip install 'crossdock[log]'`" in run("check").err


def test_the_schema_has_its_keys(registered):
    schema = crossdock("schema").json()
    validator = Draft202012Validator(schema)
    assert validator.is_valid(yaml.safe_load(ROUTES))
    assert not validator.is_valid(yaml.safe_load(ROUTES.replace("copies: 2", "copies: 6")))
    copies = schema["$defs"]["ToSection"]["properties"]["copies"]
    assert copies["description"] == "For a log: How often a record is stored. Default: 1."


def test_the_manuals_tables_have_it(registered):
    assert "| Log | `log` 9000 | `logs` 9001 | None | No |" in table("schemes")
    assert "| Log | `sasl` | How to log in. | `plain` |" in table("own keys of remotes")
    assert "| Log | `start`, `topic`, `group` | `topic`, `record_key`, `copies`, `compress` |" in table("keys of ends")
    assert "| Log | At least once | At least once |" in table("guarantees")


def test_explain_follows_a_message_to_it(run):
    assert run("explain", "--key", "orders.eu").out.splitlines()[:3] == [
        "here: exchange amq.topic, key orders.eu",
        "└─ shovel out [key orders.*]",
        "   └─ far: topic copy-eu, key here.orders.eu",
    ]


def test_links_run_from_it_and_to_it_and_plan_names_its_keys(make_site, tmp_path, registered):
    file = tmp_path / "records"
    file.touch()
    site = make_site(ROUTES.replace("FILE", str(file)), launcher=("-m", "tests.adapters.made_up_kind"))
    wait_until(lambda: file.read_text().count("\n") == 2, show=site.log)
    assert list(map(json.loads, file.read_text().splitlines())) == [
        [f"copy-{where}", f"far.orders.{where}", "us from first", ["one:9000", "two:7"], 2] for where in ("eu", "us")
    ]
    links = {link["name"]: link for link in site.http("GET", "/v1/status").json()["links"]}
    source = links["in"]["from"]
    assert (source["kind"], source["kind_label"], source["text"]) == ("log", "Log", "topic orders.eu, orders.us")
    for old, new in (("copies: 2", "copies: 3"), ("s3cret", "n3w"), (", orders.us]", "]")):
        edit(site, old, new)
    plan = command(site, "plan", site.file).output
    for told in (
        "to.copies: 2 -> 3",
        "token changes",
        "from.topic: [orders.eu, orders.us] -> [orders.eu]",
        "stays there",
    ):
        assert told in plan
    assert "n3w" not in plan


def test_each_kind_names_a_connector_that_takes_a_remote_and_this_site():
    for kind in KINDS:
        if not kind.is_site:
            inspect.signature(resolve_name(kind.connector)).bind("remote", "local_site")


def test_reading_a_route_file_loads_no_connector_no_client_library_and_no_core(tmp_path):
    remotes = {kind.name: f"{kind.schemes[0].name}://host" for kind in KINDS}
    (file := tmp_path / "routes.yaml").write_text(yaml.dump({"site": "here", "remotes": remotes}))
    script = f"import sys; from gateway.routes import loader; loader.load({str(file)!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=PROJECT, text=True).split()
    assert {name.rpartition(".")[2] for name in loaded if ".remote." in name} == {"descriptor"}
    assert not {"aio_pika", "aiormq", "aiohttp", "nats", "paho", "stomp", "broker.api", "broker.broker"} & set(loaded)
