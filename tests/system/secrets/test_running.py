"""One site with every kind of secret goes through good and bad times, and shows none of them anywhere."""

import contextlib
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jwt
import pika
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519

from tests.support import amqp
from tests.support.line import Line
from tests.support.mqtt import V5, MqttClient, RefusedError
from tests.support.wait import wait_until
from tests.support.web import request
from tests.system.secrets.markers import leaks_in, marker, watch
from tests.system.secrets.peers import echo_server, web_server
from tests.system.secrets.routes import ADMIN, BROKERS, ENV, FILES, HASHED, PEER_PASSWORD, route_file

PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http")
PEER = (
    f"site: peer\nusers: {{main: {{password: {PEER_PASSWORD}, role: admin}}}}\nqueues: {{in: {{bind: {{topic: t}}}}}}\n"
)
PARKING = ("hook-400", "hook-500")
PLACES = ("log", "log of the peer", "answers to clients", "API", "parked messages", "messages at the peer", "store")
TALKATIVE = {"launcher": ("-m", "tests.system.secrets.talkative"), "forked": True}
SIGNER = ed25519.Ed25519PrivateKey.generate()


def token(name, signer=SIGNER, **claims):
    usual = {"iss": "issuer", "aud": "crossdock", "sub": "app", "exp": time.time() + 3600}
    text = jwt.encode(usual | claims, signer, "EdDSA")
    watch(f"{name} token", text.rpartition(".")[2])
    return text


def exchange(site, protocol, data, last):
    """What the site answers to these bytes, up to `last` or the connection's end."""
    answer = b""
    with socket.create_connection(("127.0.0.1", site.port(protocol)), 30) as connection:
        connection.sendall(data.encode())
        with contextlib.suppress(ConnectionError):
            while last not in answer and (more := connection.recv(65536)):
                answer += more
    return answer.decode(errors="replace")


def log_in(site, protocol, user, password):
    """Whether it worked, and all that the client was told."""
    if protocol == "http":
        options = {"auth": (user, password)} if user else {"headers": {"Authorization": f"Bearer {password}"}}
        answer = request(site.port("http"), "GET", "/v1/links", **options)
        return answer.status in (200, 403), f"{answer.headers}{answer.body}"
    if protocol == "stomp":
        answer = exchange(
            site, protocol, f"CONNECT\naccept-version:1.2\nlogin:{user}\npasscode:{password}\n\n\0", b"\0"
        )
        return answer.startswith("CONNECTED"), answer
    if protocol == "nats":
        login = {"user": user, "pass": password} if user else {"auth_token": password}
        answer = exchange(site, protocol, f"CONNECT {json.dumps(login)}\r\nPING\r\n", b"PONG")
        return "PONG" in answer, answer
    try:
        if protocol == "mqtt":
            MqttClient(site.port("mqtt"), version=V5, user=user, password=password).close()
        else:
            with amqp.channel(SimpleNamespace(port=site.port, auth=(user, password))):
                pass
    except (RefusedError, pika.exceptions.AMQPError) as error:
        return False, repr(error)
    return True, ""


def try_logins(site):
    good = token("good", scope="crossdock.read:*/*")
    right = [ADMIN, HASHED, ("narrow", marker("narrow password")), ("", good)]
    wrong = [
        ("admin", marker("wrong password")),
        ("hashed", marker("wrong password")),
        ("someone", marker("directory password")),
        ("", token("expired", exp=1)),
        ("", token("misdirected", aud="another")),
        ("", token("forged", ed25519.Ed25519PrivateKey.generate())),
        ("", marker("opaque token")),
        ("admin", good),
        (good, ""),
    ]
    tries = [(protocol, *login) for login in right + wrong for protocol in PROTOCOLS]
    with ThreadPoolExecutor(len(tries)) as pool:  # a refusal takes its time
        results = list(pool.map(lambda attempt: log_in(site, *attempt), tries))
    assert [(*attempt[:2], worked) for attempt, (worked, _) in zip(tries, results, strict=True)] == [
        (*attempt[:2], attempt[1:] in right) for attempt in tries
    ]
    return [told for _, told in results]


def send_malformed_logins(site):
    secret, end = marker("malformed login"), "Host: localhost\r\nConnection: close\r\n\r\n"
    sent = [
        ("stomp", f"CONNECT\naccept-version:1.2\npasscode {secret}\n\n\0"),
        ("stomp", f"STOMP\naccept-version:9\nlogin:admin\npasscode:{secret}\\x\n\n\0"),
        ("nats", f'CONNECT {{"user": "admin", "pass": "{secret}\r\n'),
        ("nats", f'CONNECT {{"user": "admin", "pass": ["{secret}"]}}\r\n'),
        ("nats", f'CONNECT{{"pass":"{secret}"}}\r\nPING\r\n'),
        ("http", f"GET /v1/links HTTP/1.1\r\nAuthorization: Basic {secret}\r\n{end}"),
        ("http", f"GET /v1/links HTTP/1.1\r\nAuthorization: {secret}\r\n{end}"),
        ("http", f"GET /v1/links HTTP/1.1\r\nAuthorization {secret}\r\n{end}"),
        ("http", f"GET /v1/links?access_token={secret} HTTP/1.1\r\n{end}"),
        ("http", f"GET http://admin:{secret}@localhost/v1/links HTTP/1.1\r\n{end}"),
    ]
    sent += [(port, f"GET /?token={secret} HTTP/1.1\r\n{end}") for port in ("amqp", "mqtt", "stomp", "nats")]
    with ThreadPoolExecutor(len(sent)) as pool:
        return list(pool.map(lambda attempt: exchange(site, *attempt, b"\0"), sent))


def wait_for_links(site):
    def is_settled(name, link):
        if name in PARKING:
            return link["in_parking"]
        return link["moved"] if name.endswith(("-works", "-200")) else link["error"]

    def unsettled():
        return {name: link for name, link in site.links().items() if not is_settled(name, link)}

    wait_until(lambda: not unsettled(), 40, show=unsettled)


def api_of(site):
    routes = site.http("GET", "/openapi.json").json()["paths"]
    paths = [path for path, methods in routes.items() if "get" in methods and "{" not in path]
    assert "/v1/links" in paths
    return [site.http("GET", path).body.decode(errors="replace") for path in (*paths, "/openapi.json", "/docs")]


def refused_start(site, old, new):
    site.file.write_text(site.file.read_text().replace(old, new))
    site.spawn()
    assert site.wait_for_exit() == 1


@pytest.fixture(scope="module")
def shown(make_module_site):
    """All that could be seen, by place."""
    peer = make_module_site(PEER, PROTOCOLS, auth=("main", PEER_PASSWORD))
    with echo_server() as echo, web_server() as web, contextlib.closing(Line(echo.port)) as down:
        down.cut()
        web.keys = {"keys": [jwt.algorithms.OKPAlgorithm.to_jwk(SIGNER.public_key(), as_dict=True)]}
        ports = {name: peer.port(name) for name in PROTOCOLS} | {"echo": echo.port, "web": web.port, "down": down.port}
        site = make_module_site(route_file(ports), PROTOCOLS, env=ENV, auth=ADMIN, start=False, **TALKATIVE)
        for name, content in FILES.items():
            (site.folder / name).write_text(content)
        site.start()
        assert site.http("POST", "/v1/topics/go", "hello").status == 202
        answers = try_logins(site) + send_malformed_logins(site)
        wait_for_links(site)
        web.keys = None
        site.signal(signal.SIGHUP)
        wait_until(lambda: "`jwks_url` answers HTTP 500" in site.log(), show=site.log)
        seen = {
            "answers to clients": answers,
            "API": api_of(site) + api_of(peer),
            "parked messages": [amqp.take(site, f"{name}.parked", 1) for name in PARKING],
            "messages at the peer": amqp.take(peer, "in", len(BROKERS)),
            "requests": web.heard,
        }
        site.stop()
    refused_start(site, marker("store key", 32), marker("wrong store key", 32))
    peer.stop()
    # The peer's store is plain, and so shows what a store keeps of the logins that it meets.
    seen["store"] = [path.read_bytes() for path in (peer.folder / "data").rglob("store.db*")]
    texts = {place: "\n".join(map(str, things)) for place, things in seen.items()}
    return texts | {"log": site.log(), "log of the peer": peer.log()}


@pytest.mark.parametrize("place", PLACES)
def test_no_secret_is_shown(shown, place):
    assert shown[place]
    assert leaks_in(shown[place]) == {}


def test_the_secrets_were_in_use_and_would_have_been_found(shown):
    sent = {"webhook path", "webhook query", "webhook header", "webhook password", "link header", "jwks path"}
    assert sent <= set(leaks_in(shown["requests"]))
    assert "x-parked-reason" in shown["parked messages"]
    assert "refused the login of 'admin'" in shown["log"]
    assert "a token in place of a name" in shown["log"]
    assert "its answer is not LDAP" in shown["log"]
    assert "neither `store.encrypt.key` nor" in shown["log"]
