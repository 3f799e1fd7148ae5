"""Where the route file meets what clients and the management API have made, and the commands over TLS."""

import fcntl
import json
import os

import pytest
from typer.testing import CliRunner

from gateway.cli.commands import make_app
from tests.gateway.reload.operating import command, edit, leftovers, reload
from tests.support import amqp
from tests.support.certificates import Authority
from tests.support.mqtt import MqttClient

ADMIN = ("admin", "admin-secret")
HEAD = """\
listen: {amqp: "${AMQP_PORT}", mqtt: "${MQTT_PORT}", http: "${HTTP_PORT}"}
users:
  admin: {password: admin-secret, role: admin}
"""


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(HEAD, auth=ADMIN)


def api(site, method, path, body=None):
    answer = site.http(method, f"/api/{path}", body)
    assert answer.status < 300, answer.body
    return answer


def test_prune_keeps_what_a_client_still_feeds_and_what_it_declares_later(site):
    reload(site, HEAD + "exchanges: {old: fanout}\nqueues: {fed: {}, own.parked: {}}\nvhosts: {v: {queues: {q: {}}}}")
    api(site, "POST", "bindings/%2F/e/amq.fanout/q/fed", {})
    api(site, "POST", "bindings/v/e/amq.fanout/q/q", {})
    reload(site, HEAD)
    assert leftovers(site) == {"old": 0, "fed": 0, "own.parked": 0, "q": 0}
    assert "kept queue fed: it has bindings" in command(site, "prune", "--yes").stdout
    api(site, "PUT", "exchanges/%2F/old", {"type": "fanout"})
    api(site, "PUT", "queues/%2F/own.parked", {"durable": True})
    assert leftovers(site) == {"fed": 0}


def test_plan_says_what_the_file_takes_over_from_the_api(site):
    api(site, "PUT", "users/till", {"password": "one", "tags": ""})
    api(site, "PUT", "exchanges/%2F/theirs", {"type": "fanout"})
    api(site, "PUT", "vhosts/shop")
    site.rewrite(HEAD + "  till: {password: two}\nexchanges: {theirs: direct}\nvhosts: {shop: {}}")
    warnings = command(site, "reload").stderr
    assert "user 'till' replaces the one that was made through the management API" in warnings
    assert "exchange 'theirs' exists with the type `fanout`" in warnings
    site.rewrite(HEAD)
    planned = command(site, "plan").stdout
    assert "- vhost shop: stays" in planned
    assert "- user till: its connections end, and its stored MQTT sessions" in planned


@pytest.mark.parametrize("is_running", [True, False])
def test_permissions_do_not_pass_to_the_next_user_of_a_name(make_site, is_running):
    site = make_site(HEAD + "  temp: {password: one}", auth=ADMIN)
    api(site, "PUT", "vhosts/payroll")
    api(site, "PUT", "permissions/payroll/temp", {"configure": ".*", "write": ".*", "read": ".*"})
    site.restart()
    api(site, "GET", "permissions/payroll/temp")
    for routes in (HEAD, HEAD + "  temp: {password: two}"):
        if is_running:
            reload(site, routes)
        else:
            site.rewrite(routes)
            site.restart()
    assert site.http("GET", "/api/permissions/payroll/temp").status == 404


def test_plan_words_a_partition_as_the_file_does(site):
    remotes = "".join(f"  {name}: amqp://127.0.0.1:1\n" for name in "ab")
    shovel = "shovels: {s: {from: {queue: q}, to: {remote: [b, a], partition_by: key, queue: r}}}"
    site.rewrite(f"{HEAD}remotes:\n{remotes}{shovel}")
    planned = command(site, "plan").stdout
    assert "+ link s: from.queue: q, to.partition_by: key, to.remote: [a, b]" in planned, planned
    assert "share" not in planned


def test_a_user_that_left_while_the_site_was_down_loses_its_stored_session(site):
    reload(site, HEAD + "  gone: {password: p}\n  stays: {password: p}\n")
    for user in ("gone", "stays"):
        with MqttClient(site.port("mqtt"), f"of-{user}", clean=False, user=user, password="p") as client:
            client.subscribe("a/#")
    amqp.publish(site, "a.b", [b"1"], "amq.topic")

    def waiting():
        return {queue["name"]: queue["messages"] for queue in api(site, "GET", "queues?name=of-").json()}

    before = waiting()
    assert list(before.values()) == [1, 1]
    site.stop()
    edit(site, "  gone: {password: p}\n", "")
    site.start()
    assert waiting() == {name: 1 for name in before if "stays" in name}
    assert site.http("GET", "/v1/drops").json() == {"queue deleted": 1}


def test_the_docs_page_has_what_the_operators_routes_take(site):
    spec = site.http("GET", "/openapi.json").json()
    paths = spec["paths"]
    assert "ValidationError" not in json.dumps(spec)
    assert "queue" in [each["name"] for each in paths["/v1/parked/messages"]["get"]["parameters"]]
    assert "/api/overview" in paths
    api(site, "PUT", "queues/%2F/up.parked", {"durable": True})
    for path in ("/v1/parked/replay", "/v1/parked/drop", "/v1/prune"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert site.http("POST", path, example).status == 200


def test_the_commands_reach_a_site_over_tls(make_site, tmp_path):
    authority = Authority(tmp_path)
    served, own = authority.issue(), authority.issue("an operator")
    tls = f"{{{served.yaml}, ca: {authority.file}, verify_client: true}}"
    site = make_site(
        f'listen: {{http: {{address: "${{HTTP_PORT}}", tls: {tls}}}}}\n'
        "users: {admin: {password: admin-secret, role: admin}}\n"
        "shovels: {up: {from: {queue: a}, to: {queue: b}}}\nqueues: {old: {}}\n"
    )
    certificate = ("--tls-cert", own.cert, "--tls-key", own.key)
    by_url = ("--url", f"https://localhost:{site.port('http')}", "--user", ":".join(ADMIN))

    def run(*words):
        return CliRunner().invoke(make_app(words[:1]), list(map(str, words)), catch_exceptions=False)

    edit(site, "queues: {old: {}}\n", "")
    for words, said in [
        (["plan"], "- queue old"),
        (["reload"], "- queue old"),
        (["prune", "--yes"], "deleted 1 leftover"),
        (["pause", "up"], "is paused"),
        (["status"], "link up is paused"),
        (["parked", "list", "--json"], "[]"),
        (["trace", "none", "--json"], '"found": false'),
        (["backup", tmp_path / "backup.db"], "the backup of site"),
    ]:
        result = run(*words, "--routes", site.file, *certificate)
        assert said in result.stdout, result.output
    assert run("resume", "up", *by_url, "--tls-ca", authority.file, *certificate).exit_code == 0
    assert "is not trusted" in run("status", *by_url, *certificate).stderr
    assert "--tls-cert" in run("status", *by_url, "--tls-ca", authority.file).stderr

    # Until the reload, the site serves another certificate than its file has. A faulty one it never takes.
    renewed = authority.issue()
    for cert, key in [(b"cut off", b""), (renewed.cert.read_bytes(), renewed.key.read_bytes())]:
        served.cert.write_bytes(cert)
        served.key.write_bytes(key)
        result = run("reload", "--routes", site.file, *certificate)
        assert result.exit_code == 0, result.output
        assert ("keeps its old certificate" in result.stderr) == (not key)
        assert run("plan", "--routes", site.file, *certificate).exit_code == 0


def test_another_versions_note_does_not_keep_a_site_from_starting(make_site, tmp_path):
    notes = tmp_path / f"crossdock-{os.getuid()}"
    notes.mkdir(mode=0o700)
    with (notes / "other.json").open("w") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        print("another form", file=note, flush=True)
        make_site("site: noted", env={"TMPDIR": str(tmp_path)}, forked=False)
        assert len(list(notes.glob("*.json"))) == 2
