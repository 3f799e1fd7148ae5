"""A route file with a marker in every kind of secret."""

import base64
import hashlib

from tests.gateway.links.pairs import QUICK_RETRY
from tests.system.secrets.markers import marker, watch

ADMIN = ("admin", marker("admin password"))
HASHED = ("hashed", marker("hashed password"))
PEER_PASSWORD = marker("peer password")
ENV = {"FROM_ENV": marker("variable")}
FILES = {"secret.txt": marker("secret file")}
BROKERS = ("amqp", "mqtt", "stomp", "nats", "crossdock")
WEBHOOK_STATUSES = (200, 302, 400, 401, 500)

_ENDS = {"mqtt": "topic: t", "nats": "subject: t", "stomp": "destination: /queue/in", "http": "", "https": ""}
_SECURE = {"amqp": "amqps", "mqtt": "mqtts", "stomp": "stomps", "nats": "tls", "crossdock": "crossdocks"}


def _rabbitmq_hash(password):
    return watch("hash", base64.b64encode(b"salt" + hashlib.sha256(b"salt" + password.encode()).digest()).decode())


def _remotes(ports):
    """By name, the scheme and the lines of each remote: one that works and several that fail, of each kind."""

    def url(scheme, port, password, rest=""):
        return f"url: {scheme}://main:{password}@127.0.0.1:{port}{rest}"

    def header(name):
        return ["headers:", f"  X-Api-Key: {marker(name)}"]

    remotes = {}
    for kind in BROKERS:
        port, wrong = ports["http" if kind == "crossdock" else kind], marker(f"{kind} url password")
        extra = header("link header") if kind == "crossdock" else []
        remotes[f"{kind}-works"] = kind, [url(kind, port, PEER_PASSWORD), *extra]
        login = ["user: main", f"password: {marker(f'{kind} password')}"]
        remotes[f"{kind}-refused"] = kind, [f"url: {kind}://127.0.0.1:{port}", *login, *extra]
        remotes[f"{kind}-echo"] = kind, [url(kind, ports["echo"], wrong), *extra]
        remotes[f"{kind}-down"] = kind, [url(kind, ports["down"], "${FROM_ENV}"), *extra]
        remotes[f"{kind}-tls"] = kind, [url(_SECURE[kind], ports["echo"], "${file:secret.txt}"), *extra]
    remotes["nats-token"] = "nats", [f"url: nats://{marker('nats token')}@127.0.0.1:{ports['nats']}"]
    remotes["crossdock-web"] = "crossdock", [url("crossdock", ports["web"], PEER_PASSWORD), *header("link header")]
    hooks = {str(status): ("http", ports["web"]) for status in WEBHOOK_STATUSES}
    hooks |= {"echo": ("http", ports["echo"]), "down": ("http", ports["down"]), "tls": ("https", ports["echo"])}
    for name, (scheme, port) in hooks.items():
        rest = f"/{name}/{marker('webhook path')}?token={marker('webhook query')}"
        remotes[f"hook-{name}"] = (
            scheme,
            [url(scheme, port, marker("webhook password"), rest), *header("webhook header")],
        )
    return remotes


def route_file(ports):
    """`ports` has those of a peer site by protocol, and `echo`, `web` and `down`."""
    remotes = _remotes(ports)
    text = f"""\
site: main
store:
  url: store
  encrypt:
    key: {marker("store key", 32)}
    old_keys:
      - {marker("old store key", 32)}
users:
  admin:
    password: {ADMIN[1]}
    role: admin
  hashed:
    password_hash: {_rabbitmq_hash(HASHED[1])}
  narrow: {{password: {marker("narrow password")}, read: nothing}}
  staff:
auth:
  ldap:
    url: [ldap://127.0.0.1:{ports["down"]}, ldap://127.0.0.1:{ports["echo"]}]
    timeout: 1s
    user_base: dc=example,dc=com
    bind_dn: cn=reader,dc=example,dc=com
    bind_password: {marker("ldap password")}
    otherwise: staff
  oauth2:
    issuer: issuer
    audience: crossdock
    refresh: 1s
    jwks_url: http://main:{marker("jwks password")}@127.0.0.1:{ports["web"]}/keys/{marker("jwks path")}
remotes:
"""
    for name, (_, lines) in remotes.items():
        text += f"  {name}:\n" + "".join(f"    {line}\n" for line in lines)
    text += "shovels:\n"
    for name, (scheme, _) in remotes.items():
        to = ", ".join(filter(None, [f"remote: {name}", _ENDS.get(scheme, "queue: in")]))
        retry = QUICK_RETRY if name == "hook-500" else "retry: {first: 1h, max: 1h}"
        text += f"  {name}: {{from: {{topic: go}}, to: {{{to}}}, {retry}}}\n"
    return text
