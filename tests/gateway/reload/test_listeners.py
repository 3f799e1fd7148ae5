"""Listeners are turned on and off while the site runs."""

import socket

import pytest

from tests.gateway.reload.operating import edit, reload
from tests.support import amqp
from tests.support.mqtt import V5, MqttClient
from tests.support.wait import wait_until
from tests.support.web import request

ROUTES = """\
users:
  admin: {password: secret, role: admin, vhosts: [/, other]}
vhosts:
  other:
queues:
  heard: {bind: {topic: "#"}}
listen:
  amqp: ${AMQP_PORT}
  http: ${HTTP_PORT}
# mqtt: ${MQTT_PORT}
# spare: ${SPARE_PORT}
"""
LOGIN = {"user": "admin", "password": "secret", "version": V5}
ADMINISTRATIVE_ACTION = 0x98


@pytest.fixture
def site(make_site):
    return make_site(ROUTES, auth=("admin", "secret"))


def test_a_protocol_comes_and_goes_and_other_clients_stay(site):
    port = site.port("mqtt")
    with amqp.channel(site) as bystander:
        edit(site, "# mqtt", "  mqtt")
        assert reload(site) == {("add", "listener", f"mqtt on 127.0.0.1:{port}")}
        with MqttClient(port, "device", clean=False, **LOGIN) as device:
            device.subscribe("commands")
            device.publish("readings", b"before")
            edit(site, "  mqtt", "# mqtt")
            assert reload(site) == {("remove", "listener", f"mqtt on 127.0.0.1:{port}")}
            assert device.wait_for_end() == ADMINISTRATIVE_ACTION
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        amqp.publish(site, "commands", [b"meanwhile"], "amq.topic")
        edit(site, "# mqtt", "  mqtt")
        reload(site)
        with MqttClient(port, "device", clean=False, **LOGIN) as device:
            assert device.payloads(1) == [b"meanwhile"]
        assert bystander.basic_get("heard", auto_ack=True)[2] == b"before"


def test_a_listener_keeps_its_port_through_a_new_address_and_a_new_vhost(site):
    port = site.port("mqtt")
    edit(site, "# mqtt", "  mqtt")
    reload(site)
    edit(site, "mqtt: ${MQTT_PORT}", 'mqtt: {address: "0.0.0.0:${MQTT_PORT}"}')
    assert len(reload(site)) == 2
    socket.create_connection(("127.0.0.2", port)).close()
    edit(site, 'PORT}"}', 'PORT}", vhost: other}')
    assert reload(site) == {("change", "listener", f"mqtt on 0.0.0.0:{port}")}
    with MqttClient(port, **LOGIN) as device:
        device.publish("readings", b"elsewhere")
    assert amqp.depth(site, "heard") == 0


def test_the_listener_that_is_asked_to_reload_answers_before_it_goes(site):
    old, new = site.port("http"), site.port("spare")
    with MqttClient(old, websocket_path="/ws", **LOGIN) as browser, socket.create_connection(("127.0.0.1", old)) as sse:
        sse.sendall(b"GET /v1/topics/a HTTP/1.1\r\nHost: x\r\nAuthorization: Basic YWRtaW46c2VjcmV0\r\n\r\n")
        assert sse.recv(4096).startswith(b"HTTP/1.1 200")
        edit(site, "http: ${HTTP_PORT}", "http: ${SPARE_PORT}")
        assert len(reload(site)) == 2
        assert browser.wait_for_end() == ADMINISTRATIVE_ACTION
        sse.settimeout(20)
        wait_until(lambda: not sse.recv(4096))
    assert request(new, "POST", "/v1/topics/a", "moved", auth=site.auth).status == 202
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", old))
