"""Rates, the number of connections and sessions, and logins that expire."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.auth.test_tokens import ISSUER, key_set, token
from tests.support import amqp
from tests.support.faults import Faults
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, PATIENCE, TOPICS, Denied, unique
from tests.system.access.conftest import PROTOCOLS, users

KINDS = ("amqp", "amqp10", "mqtt", "mqtt-qos0", "stomp", "nats", "http", "link")
RATE = 20
BODIES = [b"%04d" % number for number in range(RATE + RATE // 2 + 2)]
# A second's worth passes at once. No machine can make the rest come sooner than this, so it is only a lower bound.
LEAST_SECONDS = 0.45


@pytest.fixture(scope="module")
def paced(make_module_site):
    settings = {f"p-{kind}": f"rate: {{publish: {RATE}/s}}" for kind in KINDS}
    settings |= {f"d-{kind}": f"rate: {{deliver: {RATE}/s}}" for kind in (*KINDS, "pull")}
    settings |= dict.fromkeys(("crowd", "testator"), f"rate: {{publish: {RATE}/s}}")
    settings |= {"d-bytes": f"rate: {{deliver: {4 * RATE}B/s}}"}
    routes = users({"admin": "role: admin", **settings}) + "queues: {jobs: {}}"
    return make_module_site(routes, PROTOCOLS, auth=("admin", PASSWORD))


@pytest.mark.parametrize("protocol", [kind for kind in KINDS if kind != "mqtt-qos0"])
def test_publishers_of_one_user_are_slowed_together_and_lose_nothing(paced, at, protocol):
    key, admin = unique(), at(paced, "stomp", "admin")
    admin.listen(TOPICS, key)
    publishers, started = [at(paced, protocol, f"p-{protocol}") for _ in range(2)], time.monotonic()
    for number, body in enumerate(BODIES):
        publishers[number % 2].publish(TOPICS, key, body)
    assert sorted(admin.hear().body for _ in BODIES) == BODIES
    assert time.monotonic() - started > LEAST_SECONDS


@pytest.mark.parametrize(("protocol", "user"), [*((kind, kind) for kind in KINDS), ("amqp", "bytes"), ("http", "pull")])
def test_deliveries_are_slowed_and_keep_their_order(paced, at, protocol, user):
    key, subscriber, started = unique(), at(paced, protocol, f"d-{user}"), time.monotonic()
    if user == "pull":
        amqp.publish(paced, "jobs", BODIES)
        subscriber.consume("jobs")
    else:
        subscriber.listen(TOPICS, key)
        amqp.publish(paced, key, BODIES, TOPICS)
    assert [subscriber.hear().body for _ in BODIES] == BODIES
    assert time.monotonic() - started > LEAST_SECONDS


def test_concurrent_posts_share_the_rate(paced, at):
    crowd, key, started = at(paced, "http", "crowd"), unique(), time.monotonic()
    with ThreadPoolExecutor(len(BODIES)) as pool:
        list(pool.map(lambda body: crowd.publish(TOPICS, key, body), BODIES))
    assert time.monotonic() - started > LEAST_SECONDS


def test_wills_count_against_the_rate(paced, at):
    key, admin, started = unique(), at(paced, "stomp", "admin"), time.monotonic()
    admin.listen(TOPICS, key)
    for body in BODIES:
        fields = (b"", key.encode(), body, b"testator", PASSWORD.encode())
        connect = b"\0\4MQTT\4\xc6\0\0" + b"".join(len(field).to_bytes(2) + field for field in fields)
        with socket.create_connection(("127.0.0.1", paced.port("mqtt")), PATIENCE) as device:
            device.sendall(bytes([0x10, len(connect)]) + connect)
            assert device.recv(4) == b"\x20\2\0\0"
    assert sorted(admin.hear().body for _ in BODIES) == BODIES
    assert time.monotonic() - started > LEAST_SECONDS


def test_connections_and_stored_sessions_are_limited(make_site, at):
    site = make_site(users({"free": ""}) + "limits: {connections: 2, mqtt_sessions: 1}", PROTOCOLS)
    at(site, "mqtt", "free", client_id="kept", clean=False)
    with pytest.raises(Denied, match="0x97"):
        at(site, "mqtt", "free", client_id="another", clean=False)
    assert at(site, "mqtt", "free", client_id="kept", clean=False).client.session_present
    second = at(site, "stomp", "free")
    for protocol in KINDS:
        with pytest.raises(Denied, match=r"limit of 2 connections|0x88"):
            at(site, protocol, "free").publish(TOPICS, "a")
    second.close()
    wait_until(lambda: at(site, "nats", "free"), ignoring=Denied)


def test_an_expired_login_is_delivered_nothing_more(make_site, at, tmp_path):
    (tmp_path / "keys.json").write_text(key_set("ES256"))
    oauth2 = f'{{issuer: "{ISSUER}", audience: dock, keys: [{tmp_path}/keys.json], algorithms: [ES256]}}'
    routes = users({"admin": "role: admin"}) + f"auth: {{oauth2: {oauth2}}}\nqueues: {{jobs: {{}}}}"
    site = make_site(routes, PROTOCOLS, launcher=("-m", "tests.support.faults"), auth=("admin", PASSWORD))
    brief, lasting = (token(sub="brief", exp=time.time() + hours * 3600) for hours in (1, 1000))
    actors = {protocol: at(site, protocol, "brief", password=brief) for protocol in KINDS}
    renewed, puller = (at(site, protocol, "brief", password=brief) for protocol in ("amqp", "http"))
    for actor in (*actors.values(), renewed):
        actor.listen(TOPICS, "a")
    amqp.publish(site, "a", [b"before"], TOPICS)
    assert {actor.hear().body for actor in (*actors.values(), renewed)} == {b"before"}
    renewed.connection.update_secret(lasting, "renewal")
    puller.consume("jobs")
    with ThreadPoolExecutor(1) as pool:
        pull = pool.submit(puller.hear)
        wait_until(lambda: site.http("GET", "/api/queues/%2F/jobs").json()["consumers"])
        Faults(site).set_clock_offset(2 * 3600)
        with pytest.raises(Denied, match="expired"):
            pull.result()
    for protocol, actor in actors.items():
        if protocol.startswith("mqtt"):
            assert actor.client.wait_for_end() == 0x87
        else:
            with pytest.raises(Denied, match=r"(?i)expired"):
                actor.hear()
    amqp.publish(site, "a", [b"after"], TOPICS)
    assert renewed.hear().body == b"after"
    with pytest.raises(Denied, match="new secret was refused"), renewed.refusals():
        renewed.connection.update_secret("wrong", "renewal")
        renewed.hear()
