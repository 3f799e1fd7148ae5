"""An admin who is limited by `vhosts` or grants acts and reads only within them."""

import pytest
from typer.testing import CliRunner

from gateway.admin.rabbitmq_api.api import _ENDPOINTS
from gateway.cli.commands import make_app
from tests.gateway.admin.rabbitmq_api.support import ADMIN, EVERYTHING, Api
from tests.gateway.auth.test_tokens import ALL, ISSUER, key_set, token
from tests.support.wait import wait_until
from tests.support.web import request
from tests.system.access.actors import PASSWORD

# All that the limited admins must not see has `secret` in its name. `boss` has the default `vhosts`.
ROUTES = f"""
users:
  admin: {{password: {PASSWORD}, role: admin, vhosts: [/, shop, secret-vhost]}}
  boss: {{password: {PASSWORD}, role: admin}}
  by-vhost: {{password: {PASSWORD}, role: admin, vhosts: shop}}
  by-grants: {{password: {PASSWORD}, role: admin, configure: "own.*", write: "own.*", read: "own.*"}}
  secret-user: {{password: {PASSWORD}, vhosts: [/, secret-vhost]}}
auth: {{oauth2: {{issuer: "{ISSUER}", audience: dock, keys: keys.json}}}}
exchanges: {{secret-events: topic, own.events: topic, own.direct: direct}}
queues:
  secret-jobs: {{bind: {{exchange: secret-events, key: "#"}}}}
  secret-failing: {{max_length: 1, dead_letter: {{exchange: own.direct, key: dead}}}}
  own.failing: {{max_length: 1, dead_letter: {{exchange: own.direct, key: dead}}}}
  own.dead: {{bind: {{exchange: own.direct, key: dead}}}}
  own.jobs: {{}}
streams: {{secret-log: {{}}}}
shovels:
  secret-link: {{from: {{queue: secret-in}}, to: {{exchange: amq.direct}}}}
vhosts:
  shop:
    queues: {{orders: {{}}}}
    shovels:
      shop-link: {{from: {{queue: in}}, to: {{queue: orders}}}}
  secret-vhost:
    queues: {{secret-jobs: {{}}}}
"""
LIMITED = ["by-vhost", "by-grants", "stored", "token"]
TO_OWN = {"routing_key": "#"}
DEAD_LETTERS_OUT = {"arguments": {"x-dead-letter-exchange": "secret-events", "x-dead-letter-routing-key": "a"}}


def bearer(scope):
    return {"Authorization": f"Bearer {token(scope=f'dock.tag:administrator {scope}', sub='by-token')}"}


@pytest.fixture(scope="module")
def site(make_module_site):
    site = make_module_site(ROUTES, auth=ADMIN, start=False)
    (site.folder / "keys.json").write_text(key_set("ES256"))
    api = Api(site.start())
    api.user("/", "administrator", "stored", configure=r"^own\.", write=r"^own\.", read=r"^own\.")
    api.user("secret-vhost", name="secret-stored")
    api.ok("PUT", "queues/%2F/secret-made", {"durable": True})
    api.ok("PUT", "exchanges/%2F/secret-made", {"type": "fanout"})
    api.ok("POST", "bindings/%2F/e/secret-made/q/own.jobs", {"routing_key": "k"})
    for vhost, queue in (("/", "secret-jobs"), ("secret-vhost", "secret-jobs"), ("/", "secret-in")):
        api.publish(vhost, "amq.default", queue, "secret body", message_id="m-1")
    wait_until(lambda: site.links()["secret-link"]["in_parking"])
    return site


def ask(site, who, method, path, body=None):
    if who == "token":
        return request(site.port("http"), method, path, body, bearer(ALL.replace("*/*", "shop/*")))
    return site.http(method, path, body, auth=(who, PASSWORD))


@pytest.mark.parametrize("who", LIMITED)
@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("DELETE", "/api/queues/%2F/secret-jobs/contents", None),
        ("DELETE", "/api/queues/secret-vhost/secret-jobs/contents", None),
        ("DELETE", "/api/queues/%2F/secret-made", None),
        ("DELETE", "/api/exchanges/%2F/secret-made", None),
        ("PUT", "/api/queues/%2F/new", {}),
        ("PUT", "/api/queues/secret-vhost/own.new", {}),
        ("PUT", "/api/queues/%2F/own.new", DEAD_LETTERS_OUT),
        ("PUT", "/api/exchanges/%2F/new", {"type": "topic"}),
        ("PUT", "/api/exchanges/%2F/own.new", {"type": "topic", "arguments": {"alternate-exchange": "secret-events"}}),
        ("POST", "/api/bindings/%2F/e/secret-events/q/own.jobs", TO_OWN),
        ("POST", "/api/bindings/%2F/e/secret-events/e/own.events", TO_OWN),
        ("POST", "/api/bindings/%2F/e/own.events/q/secret-jobs", TO_OWN),
        ("DELETE", "/api/bindings/%2F/e/secret-made/q/own.jobs/k", None),
        ("POST", "/api/queues/%2F/secret-jobs/get", {"ackmode": "ack_requeue_true"}),
        ("POST", "/api/definitions", {"queues": [{"vhost": "secret-vhost", "name": "own.new"}]}),
        ("POST", "/api/definitions/%2F", {"queues": [{"name": "new"}]}),
        ("POST", "/api/definitions", {"users": [{"name": "new", "tags": "administrator"}]}),
        ("POST", "/api/definitions", {"permissions": [{"user": "stored", "vhost": "/", **EVERYTHING}]}),
        ("POST", "/api/definitions", {"vhosts": [{"name": "new"}]}),
        ("PUT", "/api/users/new", {"password": "p", "tags": "administrator"}),
        ("PUT", "/api/users/secret-stored", {"password": "p"}),
        ("DELETE", "/api/users/secret-stored", None),
        ("POST", "/api/users/bulk-delete", {"users": ["secret-stored"]}),
        ("PUT", "/api/permissions/%2F/stored", EVERYTHING),
        ("PUT", "/api/permissions/shop/stored", EVERYTHING),
        ("PUT", "/api/topic-permissions/%2F/secret-stored", {"exchange": "amq.topic", "write": "", "read": ""}),
        ("DELETE", "/api/permissions/secret-vhost/secret-stored", None),
        ("PUT", "/api/vhosts/new", {}),
        ("DELETE", "/api/vhosts/shop", None),
        ("GET", "/v1/parked/messages?queue=secret-link.parked", None),
        ("GET", "/v1/parked/messages/1?queue=secret-link.parked", None),
        ("POST", "/v1/parked/drop", {"queue": "secret-link.parked", "all": True}),
        ("POST", "/v1/parked/replay", {"queue": "secret-link.parked", "all": True, "to_queue": "own.jobs"}),
        ("POST", "/v1/parked/replay", {"queue": "own.dead", "all": True, "to_queue": "secret-jobs"}),
        ("POST", "/v1/parked/replay", {"queue": "own.dead", "all": True, "change": {"key": "other"}}),
        ("POST", "/v1/links/secret-link/pause", None),
        ("POST", "/v1/sites/any/forget", None),
        ("POST", "/v1/reload", None),
        ("POST", "/v1/plan", None),
        ("POST", "/v1/prune", []),
        *(("GET", f"/v1/{name}", None) for name in ("backup", "routes", "sites", "drops")),
        ("GET", "/metrics", None),
        ("GET", "/dashboard/history?seconds=60", None),
        ("GET", "/dashboard/peek?queue=secret-jobs", None),
        ("GET", "/dashboard/peek-stream?stream=secret-log", None),
    ],
)
def test_what_lies_outside_is_refused(site, who, method, path, body):
    before = Api(site).get("definitions")
    answer = ask(site, who, method, path, body)
    assert answer.status == (401 if path.startswith("/api") else 403), answer.body
    assert b"password" not in answer.body
    assert Api(site).get("definitions") == before
    assert Api(site).get("queues/%2F/secret-jobs")["messages"] == 1


@pytest.mark.parametrize("who", LIMITED)
def test_no_list_shows_what_lies_outside(site, at, who):
    at(site, "amqp", "secret-user").call("basic_consume", "secret-made", print)
    paths = {"/v1/status", "/v1/links", "/v1/parked", "/v1/trace/m-1"}
    for entry in (entry for entry in _ENDPOINTS if entry.method == "GET"):
        for vhost in ("%2F", "shop"):
            filled = {"{vhost}": vhost, "{name}": "own.jobs", "{user}": who}
            paths.add("/api/" + "/".join(filled.get(each, each.strip("{}")) for each in entry.segments))
    assert sum(b"secret" in ask(site, "boss", "GET", path).body for path in paths) > 15
    assert [path for path in paths if b"secret" in ask(site, who, "GET", path).body] == []
    assert ask(site, who, "GET", "/api/overview").json()["object_totals"]["connections"] == 0


@pytest.mark.parametrize("who", LIMITED)
def test_anothers_connection_stays(site, at, who):
    client = at(site, "amqp", "secret-user")
    (name,) = [each["name"] for each in Api(site).get("connections/username/secret-user")]
    assert ask(site, who, "DELETE", f"/api/connections/{name.replace(' ', '%20')}").status == 404
    assert ask(site, who, "DELETE", "/api/connections/username/secret-user").status == 204
    client.call("queue_declare", "secret-jobs", passive=True)


@pytest.mark.parametrize(("who", "vhost"), [("by-vhost", "shop"), ("by-grants", "%2F"), ("stored", "%2F")])
def test_what_lies_inside_works(site, who, vhost):
    api, name = Api(site, (who, PASSWORD)), f"own.{who}"
    api.ok("PUT", f"exchanges/{vhost}/{name}", {"type": "topic"})
    api.ok("POST", f"definitions/{vhost}", {"queues": [{"name": name, "durable": True}]})
    api.ok("POST", f"bindings/{vhost}/e/{name}/q/{name}", {"routing_key": "k"})
    assert api.publish(vhost.replace("%2F", "/"), name, "k")
    assert {each["name"]: each["messages"] for each in api.get("queues")}[name] == 1
    api.ok("POST", "definitions", api.get("definitions"))
    for path in (f"queues/{vhost}/{name}/contents", f"bindings/{vhost}/e/{name}/q/{name}/k"):
        api.ok("DELETE", path)
    for kind in ("queues", "exchanges"):
        api.ok("DELETE", f"{kind}/{vhost}/{name}")


def test_the_admin_of_a_vhost_runs_its_links_and_lets_users_in(site):
    api = Api(site, ("by-vhost", PASSWORD))
    for action in ("pause", "resume"):
        assert ask(site, "by-vhost", "POST", f"/v1/links/shop-link/{action}").status == 200
    api.publish("shop", "amq.default", "orders", message_id="m-1")
    assert {each["vhost"] for each in ask(site, "by-vhost", "GET", "/v1/trace/m-1").json()["events"]} == {"shop"}
    api.permit("secret-stored", "shop")
    assert [each["vhost"] for each in api.get("users/secret-stored/permissions")] == ["shop"]
    assert api.get("users/secret-stored")["password_hash"] == ""
    api.ok("DELETE", "permissions/shop/secret-stored")


def test_the_status_counts_the_problems_that_it_does_not_show(site):
    words = ["status", "--strict", "--url", f"http://by-vhost:{PASSWORD}@127.0.0.1:{site.port('http')}"]
    result = CliRunner().invoke(make_app(), words, catch_exceptions=False)
    assert result.exit_code == 1
    assert "further problems" in result.stdout
    assert "shop-link" in result.stdout
    assert "secret" not in result.stdout


def test_a_dead_letter_is_replayed_only_to_where_the_admin_may_write(site):
    for queue in ("own.failing", "secret-failing") * 2:
        Api(site).publish("/", "amq.default", queue)
    Api(site).ok("DELETE", "queues/%2F/own.failing/contents")
    Api(site).ok("DELETE", "queues/%2F/secret-failing/contents")
    result = ask(site, "by-grants", "POST", "/v1/parked/replay", {"queue": "own.dead", "all": True}).json()
    assert (result["matched"], result["done"]) == (2, 1)
    assert "write access to queue 'secret-failing'" in result["left"][0]["reason"]
    assert Api(site).get("queues/%2F/secret-failing")["messages"] == 0


def manages_the_site(site, who):
    return ask(site, who, "POST", "/v1/plan").status == 200


@pytest.mark.parametrize("who", ["boss", "admin"])
def test_an_admin_whose_limits_leave_nothing_out_manages_the_whole_site(site, who):
    api = Api(site, (who, PASSWORD))
    made = api.vhost()
    api.ok("POST", "definitions", {"vhosts": [{"name": "imported"}]})
    for vhost in (made, "imported", "shop"):
        api.ok("PUT", f"queues/{vhost}/any", {})
        api.ok("DELETE", f"queues/{vhost}/any")
    assert manages_the_site(site, who)
    for vhost in (made, "imported"):
        api.ok("DELETE", f"vhosts/{vhost}")


def test_a_token_is_limited_only_by_scopes_that_leave_something_out(site):
    for scope, status in (("", 200), (ALL, 200), ("dock.read:%2A/*", 403)):
        assert request(site.port("http"), "POST", "/v1/plan", None, bearer(scope)).status == status


def test_a_stored_admin_is_limited_for_good_once_another_sets_its_permissions(make_site):
    site = make_site(f"users: {{admin: {{password: {PASSWORD}, role: admin}}}}", auth=ADMIN)
    Api(site).ok("PUT", "users/ops", {"password": PASSWORD, "tags": "administrator"})
    own = Api(site, ("ops", PASSWORD)).vhost()
    assert manages_the_site(site, "ops")
    Api(site).permit("ops", "/")
    assert manages_the_site(site, "ops")
    for vhost in (own, "%2F"):
        Api(site).ok("DELETE", f"permissions/{vhost}/ops")
    Api(site).ok("PUT", "users/ops", {"tags": "administrator"})
    site.restart()
    assert not manages_the_site(site, "ops")
