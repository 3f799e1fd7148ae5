"""Every shell command of the manual runs, and does what its page says."""

import json
import re
import shutil

import pytest

from tests.gateway.routes.test_examples import EDGE, HQ
from tests.manual import standins
from tests.manual.pages import BLOCKS, PROJECT, shown
from tests.manual.shell import Shell
from tests.support import amqp
from tests.support.install import debian_program
from tests.support.mqtt import MqttClient, retained_at
from tests.support.postgres import PASSWORD, new_name
from tests.support.wait import wait_until

TESTED_PAGES = set()
DEFINITIONS = {
    "vhosts": [{"name": "/"}],
    "queues": [{"name": "imported", "vhost": "/", "durable": True, "auto_delete": False, "arguments": {}}],
}


def page(name):
    """The test must run all of this page's commands, but those in elsewhere.py."""
    TESTED_PAGES.add(name)
    return pytest.mark.parametrize("sh", [name], indirect=True)


@pytest.fixture
def sh(request, shared):
    shell = Shell(request.param)
    shell.site = shared
    yield shell
    shell.close()
    assert [command.line for command in shell.left] == [], "the page shows these, and its test has not run them"


@pytest.fixture(scope="module")
def shared(make_module_site):
    return make_module_site("""
        exchanges: {logs: topic}
        queues: {jobs: , app: {bind: {exchange: logs, key: app}}}
        streams: {readings: }
    """)


def post(site, path, body="x", **headers):
    answer = site.http("POST", f"/v1/{path}", body, {name.replace("_", "-"): text for name, text in headers.items()})
    assert answer.status == 202


@page("amqp.md")
def test_the_projects_own_route_file_does_what_its_comment_says(sh, make_site):
    text = (PROJECT / "routes.yaml").read_text()
    sh.site = standins.start(make_site, text)
    sh.site.stop()
    sh.start("crossdock run").prints("is ready")
    publish, read = re.findall(r"(?m)^#   (crossdock .*)", text)
    sh.start_line(publish).finish()
    sh.start_line(read).prints('{"celsius": 97}')


@page("http.md")
def test_http(sh, shared):
    listening = sh.start("curl -N", after=" --include")
    listening.prints("200 OK")
    assert json.loads(sh.run("curl localhost:15672/v1/topics"))["routed"] is True
    listening.prints('"21.5"')

    post(shared, "queues/jobs", "first")
    pulled = json.loads(sh.run("curl -X POST"))
    assert [message["body"] for message in pulled["messages"]] == ["first"]
    assert json.loads(sh.run("curl localhost:15672/v1/queues", swap={"9f2c…": pulled["lease"]})) == {"settled": 1}

    post(shared, "streams/readings", "just now")
    assert json.loads(sh.run("curl 'localhost:15672/v1/streams"))["messages"] == []  # it is not ten minutes old
    sh.start("crossdock sub --stream").prints("just now")

    listening = sh.start("crossdock sub 'sensors")
    sh.run("crossdock pub sensors")
    listening.prints("sensors/a/temp 21.5")
    assert retained_at(shared, "sensors/a/#") == {"sensors/a/temp": b"21.5"}

    (shared.folder / "job.json").write_text("{}")
    sh.run("crossdock pub --queue")
    assert '"job-7"' in sh.run("crossdock sub --queue")

    (shared.folder / "app.log").write_text("one\ntwo\n")
    sh.start("tail -f")
    assert amqp.bodies_of(amqp.take(shared, "app", 2)) == [b"one", b"two"]


@pytest.mark.slow
@page("mqtt.md")
def test_mosquittos_clients(sh, shared):
    debian_program("mosquitto_sub", "mosquitto-clients")
    listening = sh.start("mosquitto_sub")
    listening.prints("sensors/probe", meanwhile=lambda: post(shared, "topics/sensors/probe"))
    sh.run("mosquitto_pub")
    listening.prints("sensors/7/temp 21.5")


@pytest.mark.slow
@page("stomp.md")
def test_the_devices_of_the_example_page(sh, shared):
    debian_program("mosquitto_sub", "mosquitto-clients")
    with MqttClient(shared.port("mqtt")) as browser:
        browser.subscribe("sensors/kiln/#")
        sh.run("mosquitto_pub")
        assert browser.payloads(1) == [b"21.5"]
        sh.start("mosquitto_sub").prints("commands/kiln off", meanwhile=lambda: browser.publish("commands/kiln", "off"))


@page("explain.md")
def test_explain(sh, shared):
    (shared.folder / "edge.yaml").write_text(EDGE)
    (shared.folder / "hq.yaml").write_text(HQ)
    for _ in shown("explain.md", "console"):
        command = sh.take("crossdock explain")
        assert command.output in sh.start_line(command.line).finish()
    assert "hq:readings" in sh.run("crossdock explain edge.yaml")
    assert "plant-1: exchange amq.topic" in sh.run("crossdock explain hq.yaml")


@page("import.md")
def test_import(sh, shared, make_site):
    (shared.folder / "definitions.json").write_text(json.dumps(DEFINITIONS))
    sh.run("crossdock import definitions.json", swap={"routes.yaml": "rabbit.yaml"})
    assert "imported" in (shared.folder / "rabbit.yaml").read_text()
    (shared.folder / "mosquitto.conf").write_text(shown("recipes/mosquitto.md", "conf")[0])
    sh.run("crossdock import /etc", swap={"/etc/mosquitto/": "", "routes.yaml": "plant.yaml"})
    assert "plant-1/commands/#" in (shared.folder / "plant.yaml").read_text()
    sh.start_line("crossdock check --no-secrets rabbit.yaml plant.yaml").finish()


@page("logins.md")
def test_hash_password(sh, shared, make_site):
    (shared.folder / "secret.txt").write_text("filed\n")
    hashes = [sh.run("crossdock hash-password <"), sh.run("crossdock hash-password", before="echo piped | ")]
    site = make_site(f"users: {{ann: {{password_hash: {json.dumps([each.strip() for each in hashes])}, role: admin}}}}")
    answers = [site.http("GET", "/v1/links", auth=("ann", password)).status for password in ("filed", "piped")]
    assert answers == [200, 200]


@page("management-api.md")
def test_the_management_api(sh, make_site):
    login = {"env": {"ADMIN_PASSWORD": "pw"}, "auth": ("admin", "pw")}
    site = sh.site = make_site("users: {admin: {password: pw, role: admin}}", **login)
    function = sh.take("api() ").line + "\n"
    for _ in range(4):
        sh.run("api PUT", before=function)
    assert json.loads(sh.run("api GET", before=function)) == [{"name": "orders", "messages": 0}]
    (site.folder / "definitions.json").write_text(json.dumps(DEFINITIONS))
    sh.run("curl -u")
    assert amqp.depth(site, "imported") == 0
    site.auth = ("till", "change me")
    amqp.publish(site, "orders", [b"sold"], vhost="shop")
    assert amqp.bodies_of(amqp.take(site, "orders", 1, vhost="shop")) == [b"sold"]


@page("operating.md")
def test_status_pause_backup_and_restore(sh, make_site):
    site = sh.site = make_site("""
        site: plant
        remotes: {erp: "amqp://127.0.0.1:${UNUSED_PORT}"}
        shovels:
          orders: {from: {topic: orders}, to: {remote: erp, queue: orders}}
          to-hq: {from: {queue: out}, to: {queue: in}}
    """)
    wait_until(lambda: site.links()["orders"]["state"] == "retrying")
    status = sh.take("crossdock status")
    first_words = [re.findall(r"(?m)^\w+", text) for text in (status.output, sh.start_line(status.line).finish(1))]
    assert set(first_words[0]) - set(first_words[1]) == {"alarms", "readings"}

    sh.run("crossdock acknowledge link")
    assert site.http("GET", "/v1/status").json()["healthy"]
    sh.run("crossdock acknowledge --undo")
    assert not site.http("GET", "/v1/status").json()["healthy"]

    sh.run("crossdock pause")
    assert site.links()["to-hq"]["state"] == "paused"
    post(site, "queues/out", "kept")
    sh.run("crossdock resume")
    wait_until(lambda: amqp.depth(site, "in") == 1)

    sh.run("crossdock backup", swap={"/backups/": ""})
    [backup] = site.folder.glob("edge-*.db")
    site.stop()
    site.wipe()
    sh.run("crossdock restore", swap={"/backups/edge-2026-12-24.db": backup})
    sh.start("crossdock run").prints("is ready")
    assert amqp.bodies_of(amqp.take(site, "in", 1)) == [b"kept"]


@page("reload.md")
def test_plan_reload_and_prune(sh, make_site):
    site = sh.site = make_site("queues: {dropped: }")
    post(site, "queues/dropped")
    site.rewrite("queues: {fresh: {ttl: 90s}}")
    assert "+ queue fresh: ttl: 90s" in sh.run("crossdock plan")
    assert amqp.depth(site, "fresh") is None
    sh.run("crossdock reload")
    assert (amqp.depth(site, "fresh"), amqp.depth(site, "dropped")) == (0, 1)
    sh.run("crossdock prune", after=" --yes")
    assert amqp.depth(site, "dropped") is None


@pytest.fixture(scope="module")
def shop(make_module_site):
    """It has parked an order with a mistyped key, and has a dead letter."""
    hq = make_module_site("site: hq\nexchanges: {orders: topic}\nqueues: {eu: {bind: {exchange: orders, key: '*.eu'}}}")
    site = make_module_site(f"""
        site: shop
        remotes: {{hq: "crossdock://127.0.0.1:{hq.port("http")}"}}
        queues: {{failed: , work: {{dead_letter: {{exchange: "", key: failed}}}}}}
        shovels: {{up: {{from: {{key: "orders.*"}}, to: {{remote: hq, exchange: orders}}}}}}
    """)
    post(site, "topics/orders/ue", "12 boxes", Idempotency_Key="o-17")
    post(site, "queues/work", Expiration="1")
    wait_until(lambda: amqp.depth(site, "up.parked") == amqp.depth(site, "failed") == 1)
    return site, hq


@page("trace.md")
def test_trace(sh, shop):
    sh.site = shop[0]
    command = sh.take("crossdock trace")
    written, printed = (
        set(re.findall(r"(?m)^[\d:.]{12} +(.*)", text))
        for text in (command.output, sh.start_line(command.line).finish())
    )
    assert written and {" ".join(line.split()) for line in written} <= {" ".join(line.split()) for line in printed}


@page("parked.md")
def test_parked(sh, shop):
    site, hq = shop
    sh.site = site
    assert {"up.parked", "failed"} <= set(sh.run("crossdock parked list").split())
    assert "o-17" in sh.run("crossdock parked list up")
    assert "12 boxes" in sh.run("crossdock parked show")
    sh.run("crossdock parked replay up")
    assert amqp.bodies_of(amqp.take(hq, "eu", 1)) == [b"12 boxes"]
    sh.run("crossdock parked drop")
    assert amqp.depth(site, "failed") == 1  # it is not a week old
    sh.run("crossdock parked replay failed")
    assert (amqp.depth(site, "failed"), amqp.depth(site, "work")) == (0, 1)


@page("storage.md")
def test_a_key_from_openssl_encrypts_the_store(sh, make_site):
    site = sh.site = make_site(shown("storage.md", "yaml")[0] + "queues: {q: }", start=False)
    sh.run("openssl rand")
    post(site.start(), "queues/q", "plain to see")
    site.stop()
    assert b"plain to see" not in (site.folder / "data/hq/store.db").read_bytes()
    assert amqp.bodies_of(amqp.take(site.start(), "q", 1)) == [b"plain to see"]


@page("failover.md")
def test_a_store_moves_to_postgresql_and_runs_there(sh, make_site, postgres):
    names = {"crossdock": new_name(), "messages": new_name()}
    for statement in shown("failover.md", "sql")[0].replace("…", PASSWORD).splitlines():
        postgres.query(re.sub("crossdock|messages", lambda name: names[name[0]], statement))
    [routes] = [block.text for block in BLOCKS if block.language == "yaml" and "postgresql://" in block.text]
    address = f"127.0.0.1:{postgres.port}/{names['messages']}"
    routes = re.sub(r"//crossdock(.*)@.*", rf"//{names['crossdock']}\1@{address}", routes)

    site = sh.site = make_site("site: hq\nqueues: {q: }", env={"DB_PASSWORD": PASSWORD, "PGPASSWORD": PASSWORD})
    post(site, "queues/q", "moved")
    site.stop()
    shutil.copy(site.file, site.folder / "old.yaml")
    (site.folder / "new.yaml").write_text("site: hq\nstore: elsewhere")
    sh.run("crossdock copy-store old.yaml")
    assert (site.folder / "elsewhere/store.db").exists()
    sh.run("crossdock copy-store data", swap={"crossdock@db1/messages": f"{names['crossdock']}@{address}"})
    site.rewrite(routes)
    site.wipe()
    assert amqp.bodies_of(amqp.take(site.start(), "q", 1)) == [b"moved"]
