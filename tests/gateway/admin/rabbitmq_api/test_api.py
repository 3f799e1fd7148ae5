"""Roles, what the route file owns, listings, messages, connections and definitions."""

import json
import time

import pytest

from tests.gateway.admin.rabbitmq_api.support import ADMIN, EVERYTHING, Api, rabbit_hash, segment
from tests.support import amqp
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, Denied, unique

READS = ["overview", "nodes", "vhosts", "users", "permissions", "exchanges", "queues", "bindings", "connections"]
READS += ["consumers", "topic-permissions", "policies", "health/checks/alarms", "users/without-permissions"]
PUBLISH, EMPTY = "exchanges/%2F/events/publish", {"routing_key": "", "payload": ""}
CHANGES = [
    ("PUT", "vhosts/v"),
    ("PUT", "users/u"),
    ("PUT", "permissions/%2F/watcher"),
    ("PUT", "queues/%2F/q"),
    ("DELETE", "queues/%2F/audit/contents"),
    ("POST", "bindings/%2F/e/events/q/audit"),
    ("POST", "exchanges/%2F/events/publish"),
    ("DELETE", "connections/username/app"),
    ("POST", "definitions"),
    ("GET", "definitions"),
]


def test_reading_needs_a_monitor_and_changing_an_admin(api):
    watcher, app = Api(api.site, ("watcher", PASSWORD)), Api(api.site, ("app", PASSWORD))
    for path in READS:
        watcher.get(path)
        assert "needs the role" in app.refusal(401, "GET", path)
    for method, path in CHANGES:
        assert "needs the role `admin`" in watcher.refusal(401, method, path)
    assert [each.get("whoami")["tags"] for each in (api, watcher, app)] == [["administrator"], ["monitoring"], []]
    stranger = Api(api.site, ("admin", "wrong")).call("GET", "whoami")
    assert (stranger.status, stranger.json()["error"]) == (401, "not_authorized")
    assert stranger.headers["www-authenticate"].startswith("Basic")


def test_tags_give_roles_but_no_rights(api):
    vhost = api.vhost()
    admin, monitor = (
        Api(api.site, (api.user(vhost, tag, read=""), PASSWORD)) for tag in ("administrator", "monitoring")
    )
    assert admin.ok("PUT", f"queues/{vhost}/q") == 201
    assert monitor.get(f"queues/{vhost}/q")["messages"] == 0
    monitor.refusal(401, "DELETE", f"queues/{vhost}/q")
    assert "read access" in admin.refusal(401, "POST", f"queues/{vhost}/q/get", {"ackmode": "ack_requeue_true"})


def test_bodies_need_the_right_to_read_them(api):
    name, look = f"open.{unique()}", {"ackmode": "ack_requeue_true"}
    api.ok("PUT", f"queues/%2F/{name}")
    api.publish("/", "amq.default", name, "private")
    watcher, peeker = Api(api.site, ("watcher", PASSWORD)), Api(api.site, ("peeker", PASSWORD))
    assert "access to vhost" in watcher.refusal(401, "POST", f"queues/%2F/{name}/get", look)
    assert "read access" in peeker.refusal(401, "POST", "queues/%2F/audit/get", look)
    assert "`admin`" in peeker.refusal(401, "POST", f"queues/%2F/{name}/get", {"ackmode": "ack_requeue_false"})
    assert [each["payload"] for each in peeker.take("/", name, **look)] == ["private"]


def test_what_the_route_file_owns_is_read_only(api):
    before = api.get("definitions/%2F")
    for method, path, body in (
        ("DELETE", "vhosts/%2F", None),
        ("PUT", "vhosts/%2F", {"description": "mine"}),
        ("PUT", "users/app", {"password_hash": rabbit_hash("new")}),
        ("DELETE", "users/app", None),
        ("POST", "users/bulk-delete", {"users": ["app"]}),
        ("PUT", "permissions/%2F/watcher", EVERYTHING),
        ("DELETE", "permissions/%2F/app", None),
        ("PUT", "topic-permissions/%2F/app", {"exchange": "events", "write": "", "read": ""}),
        ("DELETE", "exchanges/%2F/events", None),
        ("PUT", "exchanges/%2F/events", {"type": "fanout"}),
        ("DELETE", "queues/%2F/audit", None),
        ("PUT", "queues/%2F/audit", {"arguments": {"x-max-length": 8}}),
        ("DELETE", "queues/%2F/copy.buffer", None),
        ("DELETE", "bindings/%2F/e/events/q/audit/a.%2523", None),
        ("DELETE", "bindings/%2F/e/events/q/copy.buffer/never", None),
        ("PUT", "policies/%2F/p", {}),
    ):
        assert "route file" in api.refusal(400, method, path, body), path
    assert api.ok("PUT", "queues/%2F/audit", {"durable": True}) == api.ok("PUT", "vhosts/%2F") == 204
    assert api.ok("POST", "definitions/%2F", before) == 204
    assert api.get("definitions/%2F") == before
    assert "copy.buffer" not in json.dumps(before)
    for path in ("vhosts/%2F", "users/app", "permissions/%2F/app", "exchanges/%2F/events", "queues/%2F/audit"):
        assert api.get(path)["route_file"] is True
    assert api.get("permissions/%2F/peeker")["read"] == r"^(open\..*)$"
    assert [each["route_file"] for each in api.get("queues/%2F/audit/bindings")] == [False, True, True]


def test_no_secret_of_the_route_file_is_shown(api):
    user = unique()
    api.ok("PUT", f"users/{user}", {"password": "plain as day"})
    stored = api.get(f"users/{user}")["password_hash"]
    assert stored.startswith("scrypt$")
    assert Api(api.site, ("watcher", PASSWORD)).get(f"users/{user}")["password_hash"] == ""
    assert api.get("users/watcher")["password_hash"] == api.get("users/admin")["password_hash"] == ""
    exported = {each["name"]: each["password_hash"] for each in api.get("definitions")["users"]}
    assert exported[user] == stored
    assert not exported.keys() & {"admin", "watcher", "peeker", "app"}
    assert not any(b"plain as day" in file.read_bytes() for file in api.site.folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("status", "method", "path", "body", "cause"),
    [
        (400, "PUT", "queues/%2F/q", "{", "not the JSON"),
        (400, "PUT", "queues/%2F/q", {"durable": "perhaps"}, "$.durable"),
        (400, "PUT", "queues/%2F/q", '{"arguments":' + "[" * 5000, "not the JSON"),
        (413, "PUT", "queues/%2F/q", None, "larger than the limit"),
        (400, "PUT", "queues/%2F/" + "q" * 256, None, "1 to 255 bytes"),
        (400, "PUT", "vhosts/a%0Ab", None, "control character"),
        (400, "PUT", "vhosts/%FF", None, "not UTF-8"),
        (400, "PUT", "vhosts/v", {"default_queue_type": "quorum"}, "default_queue_type"),
        (400, "PUT", "users/u", {"password_hash": "no hash"}, "not a whole hash"),
        (400, "POST", "bindings/%2F/e/events/q/audit", {"arguments": {"n": 1 << 70}}, "64 bits"),
        (400, "POST", "bindings/%2F/e/amq.match/q/audit", {"arguments": {"x-match": []}}, "x-match"),
        (400, "POST", PUBLISH, EMPTY | {"payload": "?", "payload_encoding": "base64"}, "base64"),
        (400, "POST", PUBLISH, EMPTY | {"properties": {"user_id": "app"}}, "user_id"),
        (400, "POST", PUBLISH, EMPTY | {"properties": {"priority": 256}}, "priority"),
        (400, "POST", "queues/%2F/audit/get", {"ackmode": "keep"}, "ack_requeue_true"),
        (400, "GET", "queues?name=(&use_regex=true", None, "regular expression"),
        (404, "GET", "queues///audit", None, "%2F"),
        (405, "POST", "overview", None, "takes GET"),
        (503, "GET", "health/checks/port-listener/1", None, "No active listener"),
        (503, "GET", "health/checks/protocol-listener/amqp,amqps", None, "No active listener"),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_refusals_name_their_cause(api, status, method, path, body, cause):
    response = api.call(method, path, body, {"Content-Length": "2000000"} if status == 413 else None)
    assert response.status == status
    assert cause in response.json()["reason"]


def test_a_queue_shows_its_figures_and_its_consumers(api, at):
    vhost = api.vhost()
    api.ok("PUT", f"queues/{vhost}/q", {"arguments": {"x-single-active-consumer": True}})
    amqp.publish(api.site, "q", [b"12345"] * 4, vhost=vhost)
    client = at(api.site, "amqp", "admin", vhost)
    client.call("basic_get", "q", auto_ack=True)
    client.call("basic_qos", prefetch_count=1)
    for tag in ("first", "second"):
        client.call("basic_consume", "q", lambda *_: None, consumer_tag=tag)
    wait_until(lambda: api.get(f"queues/{vhost}/q")["oldest_age_ms"] > 0)
    queue = api.get(f"queues/{vhost}/q")
    figures = ("messages", "messages_ready", "messages_unacknowledged", "message_bytes", "consumers")
    assert [queue[name] for name in figures] == [3, 2, 1, 10, 2]
    assert queue["message_stats"] == {"publish": 4, "deliver_get": 2, "ack": 1}
    assert queue["consumer_details"] == api.get(f"consumers/{vhost}")
    fields = ("consumer_tag", "active", "prefetch_count", "messages_unacknowledged")
    assert [[each[name] for name in fields] for each in queue["consumer_details"]] == [
        ["first", True, 1, 1],
        ["second", False, 1, 0],
    ]
    assert api.get(f"vhosts/{vhost}")["messages"] == 3


def test_looking_does_not_keep_a_queue_from_expiring(api):
    path = f"queues/%2F/{unique()}"
    api.ok("PUT", path, {"arguments": {"x-expires": 300}})
    wait_until(lambda: api.call("GET", path).status == 404)


def test_get_in_each_mode(api):
    vhost = api.vhost()
    limits = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead", "x-delivery-limit": 0}
    api.ok("PUT", f"queues/{vhost}/q", {"arguments": limits | {"x-max-length": 3, "x-overflow": "reject-publish"}})
    api.ok("PUT", f"queues/{vhost}/dead")
    for payload in "abc":
        api.publish(vhost, "amq.default", "q", payload)
    assert "full" in api.refusal(400, "POST", f"exchanges/{vhost}//publish", {"routing_key": "q", "payload": "d"})
    for mode in ("ack_requeue_true", "reject_requeue_true"):
        assert [(each["payload"], each["message_count"]) for each in api.take(vhost, "q", mode, count=2)] == [
            ("a", 2),
            ("b", 1),
        ]
    api.take(vhost, "q", "reject_requeue_false", count=1)
    assert [each["payload"] for each in api.take(vhost, "q")] == ["b", "c"]
    [dead] = api.take(vhost, "dead")
    assert (dead["payload"], dead["properties"]["headers"]["x-death"][0]["reason"]) == ("a", "rejected")


def test_a_binding_with_arguments_is_deleted_at_its_location(api):
    vhost = api.vhost()
    api.ok("PUT", f"queues/{vhost}/q")
    between = f"bindings/{vhost}/e/amq.match/q"
    places = [api.call("POST", f"{between}/q", {"arguments": {"n": n}}).headers["location"] for n in (1, 2)]
    api.ok("DELETE", f"{between}/{places[0]}")
    assert [api.publish(vhost, "amq.match", "", headers={"n": n}) for n in (1, 2)] == [False, True]


def test_pages_of_ten_thousand_queues(make_site):
    api = Api(make_site("store: memory"))
    api.ok("POST", "definitions/%2F", {"queues": [{"name": f"q{number:04}"} for number in range(10_000)]})
    api.publish("/", "amq.default", "q7777")
    page = api.get("queues?page=1&page_size=2&sort=messages&sort_reverse=true&columns=name,message_stats.publish")
    assert page["items"][0] == {"name": "q7777", "message_stats": {"publish": 1}}
    assert (page["total_count"], page["page_count"], page["item_count"]) == (10_000, 5000, 2)
    page = api.get("queues/%2F?page=2&page_size=6&name=Q123&columns=name")
    assert ([each["name"] for each in page["items"]], page["filtered_count"]) == (
        ["q1236", "q1237", "q1238", "q1239"],
        10,
    )
    assert api.get("queues?name=q777&sort=message_stats.publish&columns=name")[-1] == {"name": "q7777"}
    assert api.get("bindings?page=1&name=q9999")["filtered_count"] == 1
    assert api.get("bindings?declared_only=true") == []


@pytest.mark.parametrize(
    ("protocol", "shown"),
    [
        ("amqp", "AMQP 0-9-1"),
        ("mqtt", "MQTT"),
        ("stomp", "STOMP"),
        ("nats", "NATS"),
        ("http", "HTTP"),
        ("link", "Site link"),
    ],
)
def test_a_connection_is_listed_and_closed(api, at, protocol, shown):
    vhost, began = api.vhost(), time.time()
    user = api.user(vhost)
    client = at(api.site, protocol, user, vhost)
    client.listen("amq.topic", "a")
    [found] = api.get(f"vhosts/{vhost}/connections")
    assert (found["protocol"], found["user"], found["peer_host"], found["ssl"]) == (shown, user, "127.0.0.1", False)
    assert began - 1 < found["connected_at"] / 1000 < time.time() + 1
    assert api.get(f"connections/username/{user}") == [api.get(f"connections/{segment(found['name'])}")]
    api.ok("DELETE", f"connections/{segment(found['name'])}", headers={"X-Reason": "for repairs"})
    if protocol == "mqtt":
        assert (found["user_provided_name"], client.client.wait_for_end()) == (client.client.client_id, 0x98)
    elif protocol == "nats":  # an error would keep its clients from coming back
        assert client.raw.file.readline() == b""
    else:
        with pytest.raises(Denied, match="closed by an operator: for repairs"):
            client.hear()
    wait_until(lambda: api.get(f"vhosts/{vhost}/connections") == [])
    api.refusal(404, "DELETE", f"connections/{segment(found['name'])}")


def test_an_import_that_is_refused_changes_nothing(api):
    vhost, user = unique(), unique()
    good = {
        "vhosts": [{"name": vhost}],
        "users": [{"name": user, "password_hash": rabbit_hash("p"), "tags": []}],
        "permissions": [{"user": user, "vhost": vhost, **EVERYTHING}],
        "queues": [{"name": "q", "vhost": vhost, "durable": True}],
        "bindings": [{"vhost": vhost, "source": "amq.topic", "destination": "q", "routing_key": "k"}],
    }
    before = api.get("definitions")
    for kind, entry, cause in (
        ("bindings", {"vhost": vhost, "source": "amq.topic", "destination": "none"}, "no queue 'none'"),
        ("queues", {"name": "q", "vhost": vhost, "durable": False}, "inequivalent arg 'durable'"),
        ("queues", {"name": "q", "vhost": "none"}, "no vhost 'none'"),
        ("exchanges", {"name": "events", "vhost": "/", "type": "fanout"}, "route file"),
        ("permissions", {"user": user, "vhost": vhost, **EVERYTHING, "read": r"(a)\1"}, "back-references"),
        ("policies", {"name": "ttl", "vhost": vhost}, "policy 'ttl'"),
    ):
        assert cause in api.refusal(400, "POST", "definitions?strict=true", good | {kind: [*good.get(kind, []), entry]})
        assert api.get("definitions") == before
    form = f'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n{json.dumps(good)}\r\n--b--\r\n'
    assert api.ok("POST", "definitions", form, {"Content-Type": "multipart/form-data; boundary=b"}) == 204
    assert api.get(f"permissions/{vhost}/{user}")["read"] == ".*"


def test_a_deleted_vhost_leaves_nothing_behind(api, at):
    vhost = api.vhost()
    user = api.user(vhost)
    api.ok("PUT", f"exchanges/{vhost}/x")
    api.ok("PUT", f"queues/{vhost}/s", {"durable": True, "arguments": {"x-queue-type": "stream"}})
    api.ok("POST", f"bindings/{vhost}/e/amq.topic/e/amq.fanout")
    device = at(api.site, "mqtt", user, vhost, client_id="d", clean=False)
    device.listen("amq.topic", "a")
    device.publish("amq.topic", "kept", b"old", retain=True)
    api.ok("DELETE", f"vhosts/{vhost}")
    assert device.client.wait_for_end() == 0x98
    with pytest.raises(Denied):
        at(api.site, "amqp", user, vhost)
    api.ok("PUT", f"vhosts/{vhost}")
    assert api.get(f"users/{user}/permissions") == api.get(f"queues/{vhost}") == api.get(f"bindings/{vhost}") == []
    assert api.get(f"definitions/{vhost}")["exchanges"] == []
    device = at(api.site, "mqtt", ADMIN[0], vhost)
    device.listen("amq.topic", "#")
    device.publish("amq.topic", "b", b"new")
    assert device.hear().body == b"new"
