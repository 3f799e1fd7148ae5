"""Logins by OAuth2 tokens."""

import base64
import contextlib
import hmac
import json
import signal
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pika
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.gateway.auth.clients import (
    SEEN,
    WATCHER,
    WATCHER_ENTRY,
    WAYS,
    Refused,
    link_in,
    listen,
    publish,
    stamp_on,
    stomp_socket,
    taken_for,
)
from tests.support.certificates import Authority
from tests.support.wait import wait_until

ISSUER = "https://id.example.com"
KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
ALL = "dock.read:*/* dock.write:*/* dock.configure:*/*"


def token(algorithm="ES256", key=None, kid=None, **claims):
    claims = {"iss": ISSUER, "aud": ["other", "dock"], "sub": "app", "exp": time.time() + 600, "scope": ALL} | claims
    given = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(given, key or KEYS[algorithm], algorithm, {"kid": kid or algorithm})


def key_set(*algorithms):
    keys = [jwt.get_algorithm_by_name(a).to_jwk(KEYS[a].public_key(), as_dict=True) | {"kid": a} for a in algorithms]
    return json.dumps({"keys": [{"kty": "future"}, {"kty": "oct", "k": "c2VjcmV0"}, *keys]})


def public_pem(algorithm):
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return KEYS[algorithm].public_key().public_bytes(*form)


def routes(settings):
    return f"""
users: {{{WATCHER_ENTRY}, apps: {{stamp: true}}}}
auth: {{oauth2: {{issuer: "{ISSUER}", audience: dock, limits_of: apps, {settings}}}}}
vhosts: {{other: }}
exchanges: {{orders: topic}}
{SEEN}
{listen()}"""


@pytest.fixture(scope="module")
def site(make_module_site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "rsa.pem").write_bytes(public_pem("RS256"))
    (folder / "set.json").write_text(key_set("ES256", "EdDSA"))
    keys = f"keys: [{folder}/rsa.pem, {folder}/set.json], algorithms: [RS256, ES256, EdDSA]"
    return make_module_site(routes(f"{keys}, scope_claim: [scope, realm.roles]"))


def status(site, path, given, method="POST"):
    return site.http(method, path, "x" if method == "POST" else None, {"Authorization": f"Bearer {given}"}).status


def admits(site, given):
    return status(site, "/v1/topics/a", given) in (200, 202)


@pytest.mark.parametrize("way", WAYS)
def test_each_protocol(site, way):
    assert taken_for(site, way, None, token()) == "app"
    assert taken_for(site, way, "ignored", token()) == "app"
    with pytest.raises(Refused):
        publish(site, way, None, token(aud="other"))


@pytest.mark.parametrize("way", WAYS)
def test_a_token_as_large_as_real_issuers_make_them(site, way):
    groups = [f"group-{number}" for number in range(150 if way == "nats" else 600)]  # its lines have 4 KiB at most
    assert taken_for(site, way, None, token("RS256", groups=groups)) == "app"


def test_a_site_links_in(make_site, site):
    link_in(make_site, "app", f"{{url: 'crossdock://127.0.0.1:{site.port('http')}', user: token, password: {token()}}}")
    assert stamp_on(site, "from app") == "app"


@pytest.mark.parametrize("algorithm", KEYS)
def test_each_kind_of_key(site, algorithm):
    assert admits(site, token(algorithm))


def unsigned(algorithm, secret=None):
    def encoded(raw):
        return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()

    text = encoded(json.dumps({"alg": algorithm}).encode()) + "." + token().split(".")[1]
    return f"{text}.{encoded(hmac.digest(secret, text.encode(), 'sha256')) if secret else ''}"


BAD_TOKENS = {
    "has expired": lambda: token(exp=time.time() - 1),
    "has no `exp`": lambda: token(exp=None),
    "is not valid yet": lambda: token(nbf=time.time() + 300),
    "another issuer": lambda: token(iss=ISSUER[:-1]),
    "another audience": lambda: token(aud="docks"),
    "has no `aud`": lambda: token(aud=None),
    "no usable name": lambda: token(sub="a\nb"),
    "belongs to a user of the route file": lambda: token(sub="watcher"),
    "not signed by any": lambda: token(key=ec.generate_private_key(ec.SECP256R1())),
    "an algorithm": lambda: unsigned("none"),
    "with an algorithm": lambda: unsigned("HS256", public_pem("RS256")),
    "signed with an algorithm": lambda: token("RS512", KEYS["RS256"]),
    "malformed": lambda: "eyJ.a.b",
    "is malformed": lambda: token(exp=float("inf")),
    "more than 256 scopes": lambda: token(scope=[f"dock.read:*/{number}" for number in range(257)]),
}


@pytest.mark.parametrize("cause", BAD_TOKENS)
def test_a_bad_token(site, cause):
    given = BAD_TOKENS[cause]()
    with pytest.raises(Refused, match=f"401 .*{cause}"):
        publish(site, "http", None, given)
    assert given not in site.log()


@pytest.mark.parametrize(
    ("scope", "path", "is_granted"),
    [
        ("dock.write:%2F/orders", "exchanges/orders?key=a", True),
        ("dock.write:%2F/ord*", "topics/a", False),
        ("dock.read:*/* dock.configure:*/*", "topics/a", False),
        ("write:*/* elsewhere.write:*/*", "topics/a", False),
        ("dock.write:other/*", "topics/a?vhost=other", True),
        ("dock.write:other/* dock.read:*/*", "topics/a", False),
        ("dock.write:*/orders/eu.*", "exchanges/orders?key=eu.fr.paris", True),
        ("dock.write:*/orders/eu.*", "exchanges/orders?key=us.ny", False),
        ("dock.write:*/orders/eu.*", "topics/eu/fr", False),
        ("dock.write:*/orders/%23", "exchanges/orders?key=eu", False),
        ("dock.write:*/%2A dock.write:*/order?", "exchanges/orders?key=eu", False),
        ("dock.write:*/amq.topic/{sub}.*", "topics/app/a", True),
        ("dock.write:*/amq.topic/{sub}.*", "topics/other/a", False),
        ("dock.read:*/seen", "queues/seen/pull", True),
        ("dock.write:*/*", "queues/seen/pull", False),
    ],
)
def test_scopes(site, scope, path, is_granted):
    answer = site.http("POST", f"/v1/{path}", {}, {"Authorization": f"Bearer {token(scope=scope)}"})
    assert answer.status in ((200, 202) if is_granted else (403,)), answer.body


def test_another_claim_holds_the_audience(make_site, tmp_path):
    (tmp_path / "key.pem").write_bytes(public_pem("ES256"))
    site = make_site(routes(f"keys: {tmp_path}/key.pem, audience_claim: client_id"))
    assert admits(site, token(aud=None, client_id="dock"))
    assert admits(site, token(aud="other", client_id=["dock"]))
    for refused in (token(client_id="docks"), token(client_id={"dock": 1}), token()):
        assert status(site, "/v1/topics/a", refused) == 401
    assert "has no `client_id`; if another claim holds the audience, set `auth.oauth2.audience_claim`" in site.log()


def test_a_tag_and_a_nested_claim(site):
    assert status(site, "/v1/links", token(), "GET") == 403
    assert status(site, "/v1/links", token(scope=None, realm={"roles": ["dock.tag:monitoring"]}), "GET") == 200


@pytest.mark.slow
def test_expiry_ends_a_subscription_unless_the_token_is_renewed(site):
    expiry = time.time() + 5
    brief = token(exp=expiry)
    login = pika.ConnectionParameters("127.0.0.1", site.port("amqp"), credentials=pika.PlainCredentials("", brief))
    with (
        pika.BlockingConnection(login) as renewed,
        contextlib.closing(stomp_socket(site.port("http"), "", brief)) as page,
    ):
        renewed.update_secret(token(), "renewed")
        page.send("SUBSCRIBE\nid:1\ndestination:/topic/news\nreceipt:1\n\n\0")
        assert page.recv().startswith("RECEIPT")
        assert page.recv().startswith("ERROR")
        assert time.time() > expiry - 0.01
        publish(site, "http", *WATCHER, key="news")
        assert page.recv() == ""
        channel = renewed.channel()
        channel.confirm_delivery()
        channel.basic_publish("amq.topic", "a", b"still here")
    assert not admits(site, brief)


class Issuer(HTTPServer):
    def __init__(self, issued):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                self.requests += 1
                handler.wfile.write(
                    f"HTTP/1.0 200 OK\r\nContent-Length: {len(keys := self.keys)}\r\n\r\n{keys}".encode()
                )

        super().__init__(("127.0.0.1", 0), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*issued)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.keys, self.requests = key_set("ES256"), 0
        self.setting = f"jwks_url: 'https://127.0.0.1:{self.server_port}/keys'"


@pytest.fixture
def issuer(tmp_path):
    authority = Authority(tmp_path)
    with Issuer(authority.issue()) as server:
        server.trust = f"tls: {{ca: {authority.file}}}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_keys_rotate_at_a_jwks_url(make_site, issuer):
    site, old, began = make_site(routes(f"{issuer.setting}, {issuer.trust}")), token(), time.monotonic()
    assert admits(site, old)
    issuer.keys = key_set("EdDSA")
    wait_until(lambda: admits(site, token("EdDSA")))
    assert not admits(site, old)
    assert issuer.requests <= 1 + (time.monotonic() - began) / 5
    issuer.keys = "<html>"
    site.signal(signal.SIGHUP)
    wait_until(lambda: "the keys for tokens stay as they were" in site.log(), show=site.log)
    assert admits(site, token("EdDSA"))


def test_a_withdrawn_key_is_noticed_without_a_new_one(make_site, tmp_path):
    (file := tmp_path / "keys.json").write_text(key_set("ES256", "EdDSA"))
    site, given = make_site(routes(f"keys: {file}, refresh: 100ms")), token()
    assert admits(site, given)
    file.write_text(key_set("EdDSA"))
    wait_until(lambda: not admits(site, given))


def test_keys_from_an_issuer_that_is_not_trusted_are_not_used(make_site, issuer):
    site = make_site(routes(issuer.setting))
    assert status(site, "/v1/topics/a", token()) == 503
    assert "its certificate is not trusted" in site.log()


def test_a_bad_key_file_is_named_at_the_start(make_site, tmp_path):
    (file := tmp_path / "keys.json").write_text(key_set())
    site = make_site(routes(f"keys: {file}"), start=False)
    site.spawn()
    assert site.wait_for_exit() == 1
    assert f"{file} has no public key for signatures" in site.log()
