"""From RabbitMQ's definitions to a draft: its vhosts, shovels, federation upstreams and upstream sets."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from adapters.link.specs import MAX_WINDOW
from broker.model.settings import BUILT_IN_EXCHANGES, DEFAULT_VHOST
from gateway.cli.importing.draft import NO_DEDUP, Draft, Entry, LeftOut, WithVariables, as_template, unused
from gateway.cli.importing.rabbitmq.definitions import Definitions, JsonObject, Parameter, as_number, read_definitions
from gateway.cli.importing.rabbitmq.topology import Federated, TopologyImporter
from gateway.cli.importing.rabbitmq.users import add_users
from gateway.routes.model import is_loopback
from gateway.routes.units import duration

_READ_ELSEWHERE: Final = ("shovel", "federation-upstream", "federation-upstream-set", "operator_policy")
_TLS_FILES: Final = {"cacertfile": "ca", "certfile": "cert", "keyfile": "key"}
# Values that say what a link here does anyway.
_AS_HERE: Final[dict[str, Any]] = {
    "ack-mode": "on-confirm",
    "delete-after": "never",
    "src-delete-after": "never",
    "verify": "verify_peer",
    "resource-cleanup-mode": "default",
    "channel-use-mode": "multiple",
}
_WHY_NOT: Final = {
    "ack-mode": "a link always waits for the destination to confirm",
    "expires": "the link's queue at the upstream never deletes itself",
    "trust-user-id": "`user_id` arrives as `x-user-id`; to keep it, set `trust_user_id` on the remote",
    "verify": "a remote's certificate is always verified",
}


def from_rabbitmq(path: Path, text: str) -> Draft:
    draft = Draft()
    definitions = read_definitions(path, text, draft)
    for parameter in definitions.global_parameters:
        if parameter.name == "cluster_name" and (name := re.sub(r"[^\w-]+", "-", str(parameter.value), flags=re.A)):
            draft.document["site"] = name[:64]
        elif parameter.value and parameter.name != "internal_cluster_id":
            draft.omit(f"global parameter {parameter.name}", "there is no such setting")
    for parameter in definitions.parameters:
        if parameter.component not in _READ_ELSEWHERE:
            draft.omit(parameter.called(parameter.component or "parameter", parameter.name), "there is no such setting")
    for vhost in definitions.vhosts:
        if vhost.name != DEFAULT_VHOST:
            draft.section("vhosts").setdefault(vhost.name, {})
        if vhost.limits:
            draft.omit(f"vhost {vhost.name}, limits", "a vhost has none of its own; see `limits`")
        if vhost.metadata.get("default_queue_type") == "quorum":
            draft.omit(f"vhost {vhost.name}, default_queue_type", "queues that clients declare are classic by default")
    topology = TopologyImporter(definitions, draft)
    topology.add_all()
    _LinkImporter(definitions, draft).add_all(topology.federated)
    add_users(definitions, draft)
    draft.omit("listeners and TLS", "definitions hold none; until you add `listen`, the site serves loopback only")
    return draft


class _Server(NamedTuple):
    scheme: str
    host: str  # empty for the broker itself
    port: int | None
    user: str
    vhost: str
    options: tuple[tuple[str, str], ...]


class _LinkImporter:
    """Turns RabbitMQ's shovels and federation upstreams into remotes and links."""

    def __init__(self, definitions: Definitions, draft: Draft) -> None:
        self._parameters = definitions.parameters
        self._draft = draft
        self._remotes: dict[tuple[_Server, ...], str] = {}
        self._names: set[str] = set()
        self._used: set[int] = set()
        self._upstreams = {(each.vhost, each.name): each for each in self._of("federation-upstream")}
        self._sets = {(each.vhost, each.name): each for each in self._of("federation-upstream-set")}

    def add_all(self, federated: Sequence[Federated]) -> None:
        for shovel in self._of("shovel"):
            what = shovel.called("shovel", shovel.name)
            try:
                self._add_shovel(shovel, what)
            except LeftOut as reason:
                self._draft.omit(what, f"left out: {reason}")
        for each in federated:
            for upstream, overrides in self._upstreams_of(each):
                what = upstream.called("federation upstream", upstream.name)
                try:
                    self._add_federation(each, upstream, _table(upstream.value) | overrides, what)
                except LeftOut as reason:
                    self._draft.omit(f"{what}, for the {each.kind} {each.name}", f"left out: {reason}")
        for parameter in (*self._upstreams.values(), *self._sets.values()):
            if id(parameter) not in self._used:
                what = parameter.called(parameter.component.replace("-", " "), parameter.name)
                self._draft.omit(what, "left out: no policy applies it to anything in the file")

    def _of(self, component: str) -> list[Parameter]:
        return [each for each in self._parameters if each.component == component]

    def _name(self, wanted: str) -> str:
        self._names.add(name := unused(re.sub(r"^amq\.", "amq-", wanted), self._names))
        return name

    def _add_shovel(self, shovel: Parameter, what: str) -> None:
        settings = _table(shovel.value)
        for side in ("src", "dest"):
            if settings.pop(f"{side}-protocol", "amqp091") not in ("amqp091", "local"):
                raise LeftOut("there are no links by AMQP 1.0")
        if settings.get("src-delete-after", settings.get("delete-after", "never")) != "never":
            raise LeftOut("it deletes itself when it is done, and one in the file would go on")
        origin, goal = _servers(settings.pop("src-uri", None)), _servers(settings.pop("dest-uri", None))
        source = self._source(settings, origin[0])
        to = self._destination(settings, goal[0], source.get("exchange"))
        ends = {"from": self._place(origin, shovel, what) | source, "to": self._place(goal, shovel, what) | to}
        entry = ends | _pace(settings) | NO_DEDUP
        headers = settings.get("dest-publish-properties", {})
        if isinstance(headers, dict) and list(headers) == ["headers"] and _is_text(headers["headers"]):
            entry["headers"] = settings.pop("dest-publish-properties")["headers"]
        self._draft.section("shovels", shovel.vhost)[self._name(shovel.name)] = entry
        self._list_rest(settings, what)

    def _source(self, settings: JsonObject, server: _Server) -> Entry:
        queue, exchange = _text(settings, "src-queue"), _text(settings, "src-exchange")
        key = _text(settings, "src-exchange-key") or ""
        if queue:
            arguments = settings.get("src-consumer-args")
            start = arguments.get("x-stream-offset") if isinstance(arguments, dict) else None
            if start is None and not self._is_stream(server, queue):
                return {"queue": queue}
            if start in ("first", "last", "next") and list(settings["src-consumer-args"]) == ["x-stream-offset"]:
                del settings["src-consumer-args"]
            return {"stream": queue} | ({"start": start} if start in ("first", "last") else {})
        if not exchange:
            raise LeftOut("it has neither `src-queue` nor `src-exchange`")
        is_known = not server.host or exchange in BUILT_IN_EXCHANGES
        kind = self._draft.exchange_type(server.vhost, exchange) if is_known else None
        if kind in ("fanout", "headers") or (kind is None and not key):
            return {"exchange": exchange}
        return {"exchange": exchange, "key": key}

    def _destination(self, settings: JsonObject, server: _Server, source_exchange: str | None) -> Entry:
        queue, exchange = _text(settings, "dest-queue"), _text(settings, "dest-exchange")
        key = _text(settings, "dest-exchange-key")
        if queue := queue or (key if exchange == "" else None):
            return {"stream" if self._is_stream(server, queue) else "queue": queue}
        if (exchange := source_exchange if exchange is None else exchange) is None:
            raise LeftOut("it publishes each message to the exchange that it came by, and a link has one destination")
        return {"exchange": exchange} | ({} if key is None else {"key": as_template(key)})

    def _is_stream(self, server: _Server, name: str) -> bool:
        return not server.host and name in self._draft.section("streams", server.vhost)

    def _place(self, servers: tuple[_Server, ...], shovel: Parameter, what: str) -> Entry:
        if servers[0].host:
            return {"remote": self._remote(servers, servers[0].host, what)}
        self._list_rest(dict(servers[0].options), what)
        return {} if servers[0].vhost == shovel.vhost else {"vhost": servers[0].vhost}

    def _upstreams_of(self, federated: Federated) -> list[tuple[Parameter, JsonObject]]:
        policy = federated.policy
        name, members = policy.definition.get("federation-upstream-set"), []
        if name is None:
            members = [{"upstream": policy.definition["federation-upstream"]}]
        elif name == "all":
            members = [{"upstream": upstream} for vhost, upstream in self._upstreams if vhost == policy.vhost]
        elif (found := self._sets.get((policy.vhost, str(name)))) and isinstance(found.value, list):
            self._used.add(id(found))
            members = [dict(member) if isinstance(member, dict) else {} for member in found.value]
        upstreams = [(self._upstreams.get((policy.vhost, str(each.pop("upstream", "")))), each) for each in members]
        if not upstreams or not all(upstream for upstream, _ in upstreams):
            self._draft.omit(policy.called("policy", policy.name), "an upstream that it names is not defined")
        self._used |= {id(upstream) for upstream, _ in upstreams}
        return [(upstream, overrides) for upstream, overrides in upstreams if upstream]

    def _add_federation(self, federated: Federated, upstream: Parameter, settings: JsonObject, what: str) -> None:
        servers, kind = _servers(settings.pop("uri", None)), federated.kind
        if not servers[0].host:
            raise LeftOut("its upstream is this broker; write a shovel between the two vhosts")
        if federated.name in self._draft.section("streams", upstream.vhost) and kind == "queue":
            raise LeftOut("a stream cannot be federated; write a shovel from it")
        entry: Entry = {"remote": self._remote(servers, upstream.name, what), kind: federated.name}
        names = {each: _text(settings, each) for each in ("exchange", "queue")}
        if names[kind] and names[kind] != federated.name:
            entry[f"remote_{kind}"] = names[kind]
        hops, ttl = _number(settings, "max-hops"), _number(settings, "message-ttl")
        if kind == "exchange":  # RabbitMQ reads neither for a queue
            entry |= {"max_hops": hops or 1} | ({"buffer": {"max_age": duration(ttl)}} if ttl else {})
        name = self._name(f"{federated.name}-from-{upstream.name}")
        self._draft.section("federation", upstream.vhost)[name] = entry | _pace(settings) | NO_DEDUP
        self._list_rest(settings, what)

    def _remote(self, servers: tuple[_Server, ...], wanted: str, what: str) -> str:
        draft = self._draft
        options = dict(pair for server in servers for pair in server.options)
        if (name := self._remotes.get(servers)) is None:
            if wanted == servers[0].host and not re.fullmatch(r"[0-9.]+", wanted):
                wanted = wanted.partition(".")[0]
            wanted = re.sub(r"^(?=[0-9.]+$)", "rabbitmq-", wanted)
            name = self._remotes[servers] = unused(wanted, draft.section("remotes"))
            urls = []
            for server in servers:
                url = draft.url(name, server.scheme, server.host, server.port, server.user, bool(server.user))
                path = "" if server.vhost == DEFAULT_VHOST else f"/{quote(server.vhost, safe='')}"
                urls.append(WithVariables(url + path))
            entry: Entry = {"url": urls}
            if tls := {ours: options.pop(theirs) for theirs, ours in _TLS_FILES.items() if theirs in options}:
                entry["tls"] = tls
            for theirs, ours, unit in (("heartbeat", "heartbeat", 1000), ("connection_timeout", "timeout", 1)):
                if re.fullmatch(r"[1-9][0-9]{0,8}", options.get(theirs, "")):
                    entry[ours] = duration(int(options.pop(theirs)) * unit)
            draft.section("remotes")[name] = entry if len(entry) > 1 else urls
            self._list_rest(options, f"{what}, URI")
        return name

    def _list_rest(self, settings: JsonObject, what: str) -> None:
        for name, value in settings.items():
            is_idle = _AS_HERE[name] == value if name in _AS_HERE else value is False or value in (None, "", {}, [])
            if not is_idle:
                self._draft.omit(
                    f"{what}, {name}", _WHY_NOT.get(name, "a link has no such setting, or its value is unusable")
                )


def _table(value: Any) -> JsonObject:
    if not isinstance(value, dict):
        raise LeftOut("its value is not an object")
    return dict(value)


def _is_text(table: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(value, str) for value in table.values())


def _text(settings: JsonObject, name: str) -> str | None:
    value = settings.pop(name, None)
    if value is not None and not isinstance(value, str):
        raise LeftOut(f"`{name}` is not text")
    return value


def _number(settings: JsonObject, name: str) -> int | None:
    """One that is unusable stays, to be listed."""
    number = as_number(settings.get(name))
    if type(number) is not int or number <= 0:
        return None
    del settings[name]
    return number


def _pace(settings: JsonObject) -> Entry:
    window = _number(settings, "src-prefetch-count") or _number(settings, "prefetch-count")
    delay = _number(settings, "reconnect-delay")
    entry: Entry = {"window": min(window, MAX_WINDOW)} if window else {}
    return entry | ({"retry": {"max": duration(delay * 1000)}} if delay else {})


def _servers(uris: Any) -> tuple[_Server, ...]:
    uris = uris if isinstance(uris, list) else [uris]
    if not uris or not all(isinstance(uri, str) for uri in uris):
        raise LeftOut("it lacks a URI")
    servers = tuple(map(_server, uris))
    if len({bool(server.host) for server in servers}) > 1:
        raise LeftOut("its URIs name both this broker and another")
    return servers


def _server(uri: str) -> _Server:
    try:
        url = urlsplit(uri.strip())
        host, port = url.hostname or "", url.port
    except ValueError:
        raise LeftOut("its URI cannot be read; percent-encode the password") from None
    # With a `/`, `?` or `#` in the password, a part of that would be taken for the vhost or an option.
    if url.scheme not in ("amqp", "amqps") or uri.count("@") > url.netloc.count("@"):
        raise LeftOut("its URI is not amqp:// or amqps:// with a percent-encoded login")
    if is_loopback(host) and port in (None, 5672 if url.scheme == "amqp" else 5671):
        host = ""
    options = tuple(parse_qsl(url.query))
    user = unquote(url.username or "") or ("" if ("auth_mechanism", "external") in options else "guest")
    return _Server(url.scheme, host, port, user, unquote(url.path[1:]) or DEFAULT_VHOST, options)
