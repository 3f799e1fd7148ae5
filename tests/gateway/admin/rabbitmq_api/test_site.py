"""The API and the state of the site: its store, its alarms and its TLS."""

import http.client
import json
import select
import socket
from contextlib import closing

import pytest

from gateway.auth.dashboard_sessions import PROOF_HEADER
from tests.gateway.admin.rabbitmq_api.support import EVERYTHING, Api, rabbit_hash
from tests.support.certificates import Authority
from tests.support.faults import LAUNCHER, Faults
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until

MESSAGE = {"routing_key": "q", "payload": "p", "properties": {"delivery_mode": 2}}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def api(make_module_site, authority):
    secure = f'{{address: "${{SECURE_PORT}}", tls: {{{authority.issue().yaml}}}}}'
    return Api(make_module_site(f'listen: {{http: ["${{HTTP_PORT}}", {secure}]}}', launcher=LAUNCHER))


def test_no_change_is_answered_before_its_commit(api):
    faults = Faults(api.site)
    for method, path, body in (
        ("PUT", "vhosts/v", {}),
        ("PUT", "users/u", {"password_hash": rabbit_hash("p")}),
        ("PUT", "permissions/v/u", EVERYTHING),
        ("POST", "definitions/v", {"queues": [{"name": "q", "durable": True}], "policies": [{"name": "p"}]}),
        ("POST", "exchanges/v/amq.default/publish", MESSAGE),
        ("POST", "queues/v/q/get", {"ackmode": "ack_requeue_false"}),
        ("DELETE", "users/u", {}),
        ("DELETE", "vhosts/v", {}),
    ):
        with closing(http.client.HTTPConnection("127.0.0.1", api.site.port("http"), timeout=30)) as connection:
            faults.hold_commits()
            connection.request(method, f"/api/{path}", json.dumps(body))
            faults.wait_for_held_commit()
            api.get("whoami")  # an early answer would have been written before this one
            assert select.select([connection.sock], [], [], 0)[0] == [], path
            faults.release_commits()
            assert connection.getresponse().status < 300


def test_an_alarm_fails_the_health_check_and_a_publish(api):
    faults = Faults(api.site)
    faults.set_free_space(1 << 20)
    wait_until(lambda: api.call("GET", "health/checks/alarms").status == 503)
    assert "low on disk" in api.refusal(503, "GET", "aliveness-test/%2F")
    assert "low on disk" in api.refusal(503, "POST", "exchanges/%2F/amq.topic/publish", MESSAGE)
    assert [(node["disk_free_alarm"], node["mem_alarm"]) for node in api.get("nodes")] == [(True, False)]
    faults.set_free_space(None)
    wait_until(lambda: api.call("GET", "health/checks/alarms").status == 200)


def test_tls_shows_in_connections_and_checks(api, authority):
    def secure(client):
        client.tls_set_context(authority.trusting())

    with MqttClient(api.site.port("secure"), "tab", websocket_path="/ws", prepare=secure):
        shown = api.get("connections?name=tab&columns=protocol,ssl,user_provided_name")
    assert shown == [{"protocol": "Web MQTT", "ssl": True, "user_provided_name": "tab"}]
    api.get("health/checks/protocol-listener/https,web-mqtt")
    api.get("health/checks/certificate-expiration/0/days")
    [expiring] = api.call("GET", "health/checks/certificate-expiration/1/weeks").json()["expired"]
    assert expiring["port"] == api.site.port("secure")


def test_a_site_with_little_memory_takes_the_largest_definitions(make_site):
    api = Api(make_site("limits: {memory: 128MiB}"))
    padded = json.dumps({"queues": [{"name": "late", "vhost": "/"}]}).encode().ljust(32 << 20)
    assert api.site.http("POST", "/api/definitions", padded).status == 204
    assert api.site.http("GET", "/api/queues/%2F/late").status == 200


def test_a_strangers_unfinished_login_takes_no_room_from_an_import(make_site):
    site = make_site("limits: {memory: 128MiB}\nusers: {ann: {password: p, role: admin}}", auth=("ann", "p"))
    head = f"POST /dashboard/session HTTP/1.1\r\nHost: localhost\r\n{PROOF_HEADER}: x\r\nContent-Length: 60000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", site.port("http"))) as stranger:
        stranger.sendall(head.encode() + b" " * 59_999)
        assert site.http("GET", "/").status == 200  # By this answer, the site has read the other request.
        assert site.http("POST", "/api/definitions", b"{}".ljust(32 << 20)).status == 204
        assert select.select([stranger], [], [], 0)[0] == []
