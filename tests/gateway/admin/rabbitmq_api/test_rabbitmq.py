"""The API beside RabbitMQ's own, with its definitions, and under its clients."""

import json
import subprocess
import sys

import amqpstorm
import pytest
from amqpstorm.management import ApiError, ManagementApi

from tests.gateway.admin.rabbitmq_api.support import EVERYTHING, rabbit_hash, segment
from tests.support.install import rabbitmq_prefix
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, Denied, unique

ADDED = {"route_file", "federated", "oldest_age_ms", "dropped", "messages_dlx"}
MESSAGE = {
    "routing_key": "a.b",
    "payload": "héllo",
    "payload_encoding": "string",
    "properties": {"delivery_mode": 2, "priority": 3, "message_id": "m", "timestamp": 5, "headers": {"n": [1, "x"]}},
}
GET = {"count": 5, "ackmode": "ack_requeue_false", "encoding": "auto"}
LIMITS = {"x-max-length": 5, "x-dead-letter-exchange": "", "x-overflow": "reject-publish", "x-delivery-limit": 3}
# V stands for a vhost and U for a user. Statuses must be equal, and so must every field that we give.
STEPS = [
    ("GET", "vhosts/V"),
    ("PUT", "vhosts/V", {"description": "d", "tags": "a,b"}),
    ("PUT", "vhosts/V", {"description": "e", "tags": "a,b"}),
    ("GET", "vhosts/V?columns=name,description,tags,metadata,tracing,default_queue_type"),
    ("PUT", "permissions/V/U", EVERYTHING),
    ("PUT", "users/U", {"password_hash": rabbit_hash("p"), "tags": "monitoring,x"}),
    ("GET", "users/U"),
    ("GET", "permissions/V/U"),
    ("PUT", "permissions/V/U", EVERYTHING | {"read": "("}),
    ("PUT", "permissions/V/U", EVERYTHING),
    ("PUT", "permissions/V/U", EVERYTHING | {"read": "^a"}),
    ("GET", "permissions/V/U"),
    ("GET", "users/U/permissions"),
    ("PUT", "topic-permissions/V/U", {"exchange": "amq.topic", "write": "^a", "read": "^b"}),
    ("GET", "topic-permissions/V/U"),
    ("GET", "vhosts/V/topic-permissions"),
    ("DELETE", "topic-permissions/V/U"),
    ("GET", "topic-permissions/V/U"),
    ("GET", "whoami"),
    ("PUT", "exchanges/V/x", {"type": "topic", "durable": True, "arguments": {"alternate-exchange": "y"}}),
    ("PUT", "exchanges/V/x", {"type": "topic", "durable": "true", "arguments": {"alternate-exchange": "y"}}),
    ("PUT", "exchanges/V/x", {"type": "direct"}),
    ("PUT", "exchanges/V/y", {}),
    ("PUT", "exchanges/V/amq.mine", {"type": "direct"}),
    ("PUT", "exchanges/Vnone/x", {"type": "direct"}),
    ("GET", "exchanges/V/x"),
    ("GET", "exchanges/V/y"),
    ("GET", "exchanges/V/amq.default"),
    ("DELETE", "exchanges/V/amq.topic"),
    ("DELETE", "exchanges/V/none"),
    ("PUT", "queues/V/q", {"durable": True}),
    ("PUT", "queues/V/q", {"durable": False}),
    ("PUT", "queues/V/r%2F1", {"durable": True, "arguments": {"x-queue-type": "quorum", **LIMITS}}),
    ("PUT", "queues/V/s", {"durable": True, "arguments": {"x-queue-type": "stream", "x-max-age": "7D"}}),
    ("PUT", "queues/V/bad", {"durable": True, "arguments": {"x-message-ttl": -1}}),
    ("GET", "queues/V?columns=name,vhost,type,durable,auto_delete,exclusive,arguments"),
    ("GET", "queues/V?page=2&page_size=1&sort=name&sort_reverse=true&columns=name,type"),
    ("GET", "queues/V?page=1&name=Q&columns=name"),
    ("GET", "queues/V?page=1&name=%5E%5Bqs%5D&use_regex=true&columns=name"),
    ("GET", "queues/V?page=4&page_size=1"),
    ("GET", "queues/V?page=5&page_size=1"),
    ("GET", "queues/V?page=1&page_size=501"),
    ("POST", "bindings/V/e/x/q/q", {"routing_key": "a.#"}),
    ("POST", "bindings/V/e/x/q/q", {"routing_key": "b c/~"}),
    ("POST", "bindings/V/e/x/e/y", {}),
    ("POST", "bindings/V/e/x/q/none", {}),
    ("GET", "bindings/V"),
    ("GET", "queues/V/q/bindings"),
    ("GET", "exchanges/V/y/bindings/destination"),
    ("GET", "bindings/V/e/x/q/q/a.%2523"),
    ("DELETE", "bindings/V/e/x/q/q/b%2Bc%252F%257E"),
    ("DELETE", "bindings/V/e/x/e/y/~"),
    ("DELETE", "bindings/V/e/x/e/y/~"),
    ("GET", "exchanges/V/x/bindings/source"),
    ("DELETE", "exchanges/V/x?if-unused=true"),
    ("POST", "exchanges/V/x/publish", MESSAGE),
    ("POST", "exchanges/V/x/publish", MESSAGE | {"payload": "/w==", "payload_encoding": "base64"}),
    ("POST", "exchanges/V/x/publish", MESSAGE | {"routing_key": "nowhere"}),
    ("POST", "exchanges/V/none/publish", MESSAGE),
    ("DELETE", "queues/V/q?if-empty=true"),
    ("POST", "queues/V/q/get", GET),
    ("POST", "queues/V/none/get", GET),
    ("POST", "exchanges/V/amq.default/publish", MESSAGE | {"routing_key": "q"}),
    ("POST", "queues/V/q/get", GET | {"encoding": "base64", "truncate": 3}),
    ("POST", "exchanges/V/x/publish", MESSAGE),
    ("DELETE", "queues/V/q/contents"),
    ("POST", "queues/V/q/get", GET),
    ("GET", "health/checks/alarms"),
    ("GET", "health/checks/virtual-hosts"),
    ("GET", "health/checks/certificate-expiration/1/months"),
    ("DELETE", "queues/V/s"),
    ("DELETE", "queues/V/s"),
    ("DELETE", "permissions/V/U"),
    ("DELETE", "users/U"),
    ("DELETE", "users/U"),
    ("DELETE", "vhosts/V"),
    ("GET", "queues/V"),
]


def as_far_as(ours, theirs):
    """Theirs, without the fields that ours lacks."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {name: as_far_as(ours[name], value) for name, value in theirs.items() if name in ours}
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return list(map(as_far_as, ours, theirs))
    return theirs


def without_added(value):
    if isinstance(value, dict):
        return {name: without_added(each) for name, each in value.items() if name not in ADDED}
    return list(map(without_added, value)) if isinstance(value, list) else value


def test_the_same_requests_get_the_same_answers(api, rabbitmq):
    vhost, user = unique(), unique()
    for method, step, *body in STEPS:
        path = step.replace("/V", f"/{vhost}").replace("/U", f"/{user}")
        ours, theirs = api.call(method, path, *body), rabbitmq.api(method, f"/api/{path}", *body)
        assert (ours.status, ours.headers["location"]) == (theirs.status, theirs.headers["location"]), (step, ours.body)
        if ours.status >= 400:
            assert ours.json()["error"] == theirs.json()["error"], step
        elif theirs.body:
            found, wanted = without_added(ours.json()), theirs.json()
            # Only of an exchange does RabbitMQ tell more.
            assert found == (as_far_as(found, wanted) if step.startswith("exchanges/V/") else wanted), step


def test_what_changes_with_traffic_has_the_same_fields_and_types(api, rabbitmq, at):
    vhost = unique()
    api.ok("PUT", f"vhosts/{vhost}")
    rabbitmq.api("PUT", f"/api/vhosts/{vhost}")
    for broker, password in ((api.site, PASSWORD), (rabbitmq, "admin")):
        client = at(broker, "amqp", "admin", vhost, password)
        client.call("queue_declare", "q", durable=True)
        client.consume("q")
        client.publish("", "q")
        client.hear()

    def types(value):
        if isinstance(value, dict):
            return {name: types(each) for name, each in value.items()}
        return [types(each) for each in value[:1]] if isinstance(value, list) else type(value)

    def unlike(path, *added):
        ours = types(api.get(path))
        theirs = as_far_as(ours, types(rabbitmq.api("GET", f"/api/{path}").json()))
        for each in (ours[0], *theirs) if isinstance(ours, list) else (ours, theirs):
            for name in (*ADDED, *added):
                each.pop(name, None)
        return [] if ours == theirs else [ours, theirs]

    for request in (
        (f"queues/{vhost}/q", "consumer_details"),
        (f"consumers/{vhost}", "messages_unacknowledged"),
        (f"vhosts/{vhost}/connections", "user_provided_name", "consumers"),
        ("overview", "contexts"),
    ):
        # RabbitMQ gathers these figures every few seconds.
        wait_until(lambda r=request: not unlike(*r), 60, request[0], show=lambda r=request: repr(unlike(*r)))
    rabbitmq.api("DELETE", f"/api/vhosts/{vhost}")


def test_definitions_from_rabbitmq_run_and_go_back(api, rabbitmq, at):
    vhost, user = unique(), unique()
    shovel = {"src-uri": f"amqp:///{vhost}", "src-queue": "idle", "dest-uri": f"amqp:///{vhost}", "dest-queue": "b"}
    dying = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead", "x-message-ttl": 0}
    for method, path, body in (
        ("PUT", f"vhosts/{vhost}", None),
        ("PUT", f"users/{user}", {"password": "from rabbit", "tags": ""}),
        ("PUT", f"permissions/{vhost}/{user}", {"configure": "", "write": "^orders$", "read": "^(jobs|dead)$"}),
        ("PUT", f"topic-permissions/{vhost}/{user}", {"exchange": "orders", "write": r"^{username}\.", "read": ""}),
        ("PUT", f"exchanges/{vhost}/orders", {"type": "topic", "durable": True}),
        ("PUT", f"exchanges/{vhost}/odd", {"type": "x-local-random", "durable": True}),
        ("PUT", f"queues/{vhost}/jobs", {"durable": True, "arguments": {"x-queue-type": "quorum"}}),
        ("PUT", f"queues/{vhost}/brief", {"durable": True, "arguments": dying}),
        ("PUT", f"queues/{vhost}/dead", {"durable": True}),
        ("PUT", f"queues/{vhost}/log", {"durable": True, "arguments": {"x-queue-type": "stream", "x-max-age": "1h"}}),
        ("POST", f"bindings/{vhost}/e/orders/q/jobs", {"routing_key": "*.new"}),
        ("POST", f"bindings/{vhost}/e/orders/q/brief", {"routing_key": "*.old"}),
        ("POST", f"bindings/{vhost}/e/orders/q/log", {"routing_key": "#"}),
        ("POST", f"bindings/{vhost}/e/odd/q/dead", {}),
        ("PUT", f"policies/{vhost}/short", {"pattern": "^jobs", "definition": {"max-length": 3}}),
        ("PUT", f"parameters/shovel/{vhost}/away", {"value": shovel}),
    ):
        response = rabbitmq.api(method, f"/api/{path}", body)
        assert response.status < 300, (path, response.body)
    exported = rabbitmq.api("GET", "/api/definitions").json()
    rabbitmq.api("DELETE", f"/api/vhosts/{vhost}")
    rabbitmq.api("DELETE", f"/api/users/{user}")
    for kind, entries in exported.items():  # other tests use this RabbitMQ too
        if isinstance(entries, list) and kind != "global_parameters":
            exported[kind] = [each for each in entries if each.get("vhost", each.get("name")) in (vhost, user, "admin")]
    exported["parameters"][0]["value"]["dest-uri"] = "amqp://u:hush@elsewhere"

    response = api.call("POST", "definitions", exported)
    assert {(each["kind"], each["name"]) for each in response.json()["not_imported"]} == {
        ("user", "admin"),
        ("exchange", "odd"),
        ("binding", "odd -> dead"),
        ("policy", "short"),
        ("shovel", "away"),
    }
    assert "policy 'short'" in api.site.log()
    assert "hush" not in api.site.log() + response.body.decode()
    client = at(api.site, "amqp", user, vhost, "from rabbit")
    for queue, kind in (("jobs", "new"), ("dead", "old")):
        client.publish("orders", f"{user}.{kind}", kind.encode())
        client.consume(queue)
        assert client.hear().body == kind.encode()
    with pytest.raises(Denied):
        client.publish("orders", "another.new")
    assert api.get(f"queues/{vhost}/log")["messages"] == 2

    ours = api.get(f"definitions/{vhost}")
    rabbitmq.api("PUT", f"/api/vhosts/{vhost}")
    assert rabbitmq.api("POST", f"/api/definitions/{vhost}", ours).status == 204
    theirs = rabbitmq.api("GET", f"/api/definitions/{vhost}").json()
    rabbitmq.api("DELETE", f"/api/vhosts/{vhost}")
    for kind in ("queues", "exchanges", "bindings"):
        assert sorted(json.dumps(each, sort_keys=True) for each in theirs[kind]) == sorted(
            json.dumps(each, sort_keys=True) for each in ours[kind]
        )


def test_amqpstorm_provisions_a_vhost_and_uses_it(managed):
    api = ManagementApi(f"http://127.0.0.1:{managed.port('http')}", "admin", PASSWORD)
    vhost, user = f"team/{unique()}", unique()
    api.virtual_host.create(vhost)
    api.user.create(user, "pass word")
    api.user.set_permission(user, vhost, "", "^orders$", "^jobs$")
    api.exchange.declare("orders", "topic", vhost, durable=True)
    api.queue.declare("jobs", vhost, durable=True)
    api.queue.bind("jobs", "orders", "new.*", vhost)
    assert api.basic.publish("first", "new.1", "orders", vhost) == {"routed": True}
    with amqpstorm.Connection("127.0.0.1", user, "pass word", managed.port("amqp"), virtual_host=vhost) as connection:
        channel = connection.channel()
        channel.confirm_deliveries()
        assert channel.basic.get("jobs", no_ack=True).body == "first"
        channel.basic.publish("second", "new.2", "orders")
        assert [each["vhost"] for each in api.connection.list() if each["user"] == user] == [vhost]
    assert [(each["name"], each["messages"]) for each in api.queue.list(vhost, page_size=1)] == [("jobs", 1)]
    assert [message.body for message in api.basic.get("jobs", vhost)] == ["second"]
    api.queue.unbind("jobs", "orders", "new.*", vhost)
    assert api.exchange.bindings("orders", vhost) == []
    api.user.delete(user)
    api.virtual_host.delete(vhost)
    with pytest.raises(ApiError, match="NOT-FOUND"):
        api.virtual_host.get(vhost)


@pytest.mark.slow
@pytest.mark.usefixtures("rabbitmq")  # which installs it
def test_rabbitmqadmin(api, at, tmp_path):
    script = next(rabbitmq_prefix().glob("lib/rabbitmq/plugins/rabbitmq_management-*/priv/www/cli/rabbitmqadmin"))
    vhost, user, file = unique(), unique(), tmp_path / "definitions.json"

    def run(*words):
        login = ["-H", "127.0.0.1", "-P", str(api.site.port("http")), "-u", "admin", "-p", PASSWORD, "-V", vhost]
        done = subprocess.run([sys.executable, script, *login, *words], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("declare", "vhost", f"name={vhost}")
    run("declare", "user", f"name={user}", f"password={PASSWORD}", "tags=")
    run("declare", "permission", f"vhost={vhost}", f"user={user}", "configure=", "write=", "read=jobs")
    run("declare", "queue", "name=jobs", "durable=true")
    run("declare", "binding", "source=amq.direct", "destination=jobs", "routing_key=k")
    run("publish", "exchange=amq.direct", "routing_key=k", "payload=hello")
    assert run("-f", "tsv", "list", "queues", "name", "messages").split() == ["name", "messages", "jobs", "1"]
    client = at(api.site, "amqp", user, vhost)
    client.consume("jobs")
    assert client.hear().body == b"hello"
    run("export", file)
    api.ok("DELETE", f"queues/{segment(vhost)}/jobs")
    run("import", file)
    assert api.publish(vhost, "amq.direct", "k")
