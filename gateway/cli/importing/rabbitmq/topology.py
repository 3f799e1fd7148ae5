"""RabbitMQ's exchanges, queues, streams and bindings, with the policies that apply to them."""

import re
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

import msgspec

from broker.model.settings import BUILT_IN_EXCHANGES, NO_DELIVERY_LIMIT, ExchangeType
from broker.model.x_arguments import QUEUE_ARGUMENTS
from gateway.cli.importing.draft import Draft, Entry, size
from gateway.cli.importing.rabbitmq.definitions import (
    Definitions,
    JsonObject,
    Policy,
    RabbitBinding,
    RabbitExchange,
    RabbitQueue,
    as_number,
)
from gateway.cli.importing.rabbitmq.regexes import matcher
from gateway.routes.units import duration

FEDERATING: Final = ("federation-upstream", "federation-upstream-set")

# Of an argument and a policy, the lower of these holds. Otherwise the argument does.
_LIMITS: Final = ("message-ttl", "max-length", "max-length-bytes", "delivery-limit", "expires", "consumer-timeout")
_AGE_SECONDS: Final = {"Y": 365 * 86_400, "M": 30 * 86_400, "D": 86_400, "h": 3600, "m": 60, "s": 1}
_TRANSIENT: Final = "what the file declares is durable and never deletes itself, so its clients must declare this one"
_WHY_NOT: Final = {
    "expires": "a queue in the file never deletes itself",
    "queue-mode": "not needed: every queue keeps only its ends in memory",
}


class Federated(NamedTuple):
    policy: Policy
    kind: str  # "exchange" or "queue"
    name: str


class TopologyImporter:
    """Turns RabbitMQ's exchanges, queues and bindings, with their policies, into those of a route file."""

    def __init__(self, definitions: Definitions, draft: Draft) -> None:
        self.federated: list[Federated] = []
        self._definitions = definitions
        self._draft = draft
        self._operator_policies: list[Policy] = []
        self._usual_types = {vhost.name: vhost.metadata.get("default_queue_type") for vhost in definitions.vhosts}
        self._applied: set[int] = set()

    def add_all(self) -> None:
        definitions, draft = self._definitions, self._draft
        self._read_operator_policies()
        listed = {(exchange.vhost, exchange.name) for exchange in definitions.exchanges}
        built_in = (
            RabbitExchange(name, kind.value, vhost=vhost)
            for vhost in dict.fromkeys(policy.vhost for policy in definitions.policies)
            for name, kind in BUILT_IN_EXCHANGES.items()
            if name and (vhost, name) not in listed
        )
        for exchange in (*definitions.exchanges, *built_in):
            self._add_exchange(exchange)
        added = [(queue, entry) for queue in definitions.queues if (entry := self._add_queue(queue)) is not None]
        for queue, entry in added:
            self._check_dead_letters(queue, entry)
        for binding in definitions.bindings:
            self._add_binding(binding)
        for vhost in ("/", *draft.section("vhosts")):
            exchanges = draft.section("exchanges", vhost)
            exchanges |= {name: entry["type"] for name, entry in exchanges.items() if list(entry) == ["type"]}
        for policy in (*definitions.policies, *self._operator_policies):
            if matcher(policy.pattern) is None:
                why = "left out: its pattern cannot be read"
            elif id(policy) in self._applied:
                why = "it is written into what it applies to now, and will not apply to what clients declare"
            else:
                why = "left out: it applies to nothing in the file"
            draft.omit(policy.called("policy", policy.name), why)

    def _read_operator_policies(self) -> None:
        for parameter in (each for each in self._definitions.parameters if each.component == "operator_policy"):
            try:
                # RabbitMQ writes the value, and the definition in it, as pairs or as an object.
                value: JsonObject = dict(parameter.value) | {"name": parameter.name, "vhost": parameter.vhost}
                policy = msgspec.convert(value | {"definition": dict(value["definition"])}, Policy)
            except (TypeError, ValueError, KeyError, msgspec.ValidationError):
                self._draft.omit(parameter.called("operator policy", parameter.name), "left out: it cannot be read")
            else:
                self._operator_policies.append(policy)

    def _settings(self, item: RabbitExchange | RabbitQueue, kinds: tuple[str, ...]) -> JsonObject:
        """By the names that policies use."""
        settings = {name.removeprefix("x-"): value for name, value in item.arguments.items()}
        settings |= {name: as_number(settings[name]) for name in (*_LIMITS, "max-priority") if name in settings}
        kind = "queue" if isinstance(item, RabbitQueue) else "exchange"
        for policies in (self._definitions.policies, self._operator_policies if kind == "queue" else ()):
            if policy := _winning(policies, item.vhost, item.name, kinds):
                self._applied.add(id(policy))
                if any(key in policy.definition for key in FEDERATING):
                    self.federated.append(Federated(policy, kind, item.name))
                for name, value in policy.definition.items():
                    value = as_number(value) if name in _LIMITS else value
                    own = settings.setdefault(name, value)
                    if name in _LIMITS and type(own) is type(value) is int:
                        settings[name] = min(own, value) if min(own, value) >= 0 else max(own, value)
        return {name: value for name, value in sorted(settings.items()) if name not in FEDERATING}

    def _add_exchange(self, exchange: RabbitExchange) -> None:
        what, omit = exchange.called("exchange", exchange.name), self._draft.omit
        if "x-internal-purpose" in exchange.arguments:
            omit(what, "left out: it belongs to a federation link, which makes it again")
        elif exchange.type not in [kind.value for kind in ExchangeType]:
            omit(what, f"left out: there is no exchange type {exchange.type}")
        elif exchange.auto_delete:
            omit(what, f"left out: {_TRANSIENT}")
        elif exchange.name:
            settings = self._settings(exchange, ("exchanges",))
            entry: Entry = {"type": exchange.type}
            if isinstance(settings.get("alternate-exchange"), str):
                entry["alternate"] = settings.pop("alternate-exchange")
            if exchange.name not in BUILT_IN_EXCHANGES or "alternate" in entry:
                self._draft.section("exchanges", exchange.vhost)[exchange.name] = entry
            # A policy for queues and exchanges alike has keys that mean nothing here in RabbitMQ either.
            for name in (name for name in exchange.arguments if name.removeprefix("x-") in settings):
                omit(f"{what}, {name}", "there is no such setting")
            if not exchange.durable:
                omit(f"{what}, durable", "it is durable now")
            if exchange.internal:
                omit(f"{what}, internal", "a user who may write to it, and so bind to it, may now also publish to it")

    def _add_queue(self, queue: RabbitQueue) -> Entry | None:
        what, omit = queue.called("queue", queue.name), self._draft.omit
        if "x-internal-purpose" in queue.arguments or queue.name.startswith("mqtt-subscription-"):
            omit(what, "left out: it belongs to a federation link or an MQTT session, which makes it again")
            return None
        if queue.auto_delete or not queue.durable:
            omit(what, f"left out: {_TRANSIENT}")
            return None
        kind = queue.arguments.get("x-queue-type") or queue.type or self._usual_types.get(queue.vhost)
        kind = kind if kind in ("quorum", "stream") else "classic"
        settings = self._settings(queue, ("queues", "streams" if kind == "stream" else f"{kind}_queues"))
        settings.pop("queue-type", None)
        if settings.pop("dead-letter-strategy", None) != "at-least-once" and "dead-letter-exchange" in settings:
            omit("at-most-once dead-lettering", "a dead letter whose queue is full or missing now waits for it")
        if kind != "classic":
            omit(f"the replicas of {kind} queues", "a site keeps one copy, in its store")
        if kind == "quorum" and "delivery-limit" not in settings:
            omit("the default delivery limit of quorum queues", "there is none unless you write `max_deliveries`")
        entry: Entry = {"type": kind} if kind == "quorum" else {}
        for name, value in settings.items():
            carried = _stream_setting(name, value) if kind == "stream" else _queue_setting(name, value)
            if carried is None:
                omit(f"{what}, {name}", _WHY_NOT.get(name, "there is no such setting, or its value is unusable"))
            for key, each in (carried or {}).items():
                entry[key] = entry.get(key, {}) | each if isinstance(each, dict) else each
        self._draft.section("streams" if kind == "stream" else "queues", queue.vhost)[queue.name] = entry
        return entry

    def _check_dead_letters(self, queue: RabbitQueue, entry: Entry) -> None:
        if (dead_letter := entry.get("dead_letter")) is not None:
            exchange, key = dead_letter.get("exchange"), dead_letter.get("key")
            is_in_file = any(key in self._draft.section(kind, queue.vhost) for kind in ("queues", "streams"))
            is_lost = exchange == "" and key is not None and not is_in_file
            if is_lost or exchange is None or self._draft.exchange_type(queue.vhost, exchange) is None:
                what = queue.called("queue", queue.name)
                self._draft.omit(f"{what}, dead-letter-exchange", "what it leads to is not in the file")
                del entry["dead_letter"]
        if entry.get("overflow") == "reject-and-dead-letter" and "dead_letter" not in entry:
            entry["overflow"] = "reject"

    def _add_binding(self, binding: RabbitBinding) -> None:
        if not binding.source:  # every queue has this one
            return
        draft, vhost, name = self._draft, binding.vhost, binding.destination
        what = binding.called("binding", f"from {binding.source} to {name} with the key {binding.routing_key!r}")
        if binding.destination_type == "queue":
            entry = draft.section("queues", vhost).get(name, draft.section("streams", vhost).get(name))
        elif name in BUILT_IN_EXCHANGES:
            entry = draft.section("exchanges", vhost).setdefault(name, {"type": BUILT_IN_EXCHANGES[name].value})
        else:
            entry = draft.section("exchanges", vhost).get(name)
        kind = self._draft.exchange_type(vhost, binding.source)
        if entry is None or kind is None:
            draft.omit(what, f"left out: {binding.source if kind is None else name} is not in the file")
        elif kind == "topic" and not binding.routing_key:
            draft.omit(what, "left out: the file cannot bind the empty key on a topic exchange")
        elif kind != "headers":
            key = {} if kind == "fanout" else {"key": binding.routing_key}
            entry.setdefault("bind", []).append({"exchange": binding.source} | key)
            if binding.arguments:
                draft.omit(f"{what}, arguments", "only a headers exchange reads them")
        elif (wanted := _headers(binding.arguments)) is None:
            draft.omit(what, "left out: the file compares only text, in headers that do not start with x-")
        else:
            entry.setdefault("bind", []).append({"exchange": binding.source} | wanted)


def _winning(policies: Iterable[Policy], vhost: str, name: str, kinds: tuple[str, ...]) -> Policy | None:
    """Only the one with the highest priority applies."""
    fitting = (
        policy
        for policy in policies
        if policy.vhost == vhost
        and policy.apply_to in ("all", *kinds)
        and (matches := matcher(policy.pattern))
        and matches(name)
    )
    return max(fitting, key=lambda policy: policy.priority, default=None)


def _headers(arguments: JsonObject) -> Entry | None:
    mode = str(arguments.get("x-match", "all"))
    wanted = {
        name: value
        for name, value in arguments.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    }
    if any(name.startswith("x-") or not isinstance(value, str) for name, value in wanted.items()):
        return None
    return ({"headers": wanted} if wanted else {}) | {"match": mode.removesuffix("-with-x")}


def _queue_setting(name: str, value: Any) -> Entry | None:
    """In the route file's keys. None if it has no such key, or the value is unusable."""
    argument = QUEUE_ARGUMENTS.get(f"x-{name}")
    if argument is None or type(value) is not argument.type or (argument.choices and value not in argument.choices):
        return None
    key, setting = argument.field, argument.to_setting(value)
    match key:
        case "ttl_ms" | "ack_timeout_ms":
            return {key.removesuffix("_ms"): duration(setting)}
        case "max_bytes":
            return {key: size(setting)}
        case "overflow":
            return {key: setting.value}
        case "dead_letter_exchange" | "dead_letter_key":
            return {"dead_letter": {key.removeprefix("dead_letter_"): value}}
        case "max_priority" | "max_deliveries" if setting in (0, NO_DELIVERY_LIMIT):
            return {}
        case "max_length" | "max_priority" | "max_deliveries" | "single_consumer":
            return {key: setting}
    return None


def _stream_setting(name: str, value: Any) -> Entry | None:
    if name == "max-age" and (age := re.fullmatch(r"([0-9]{1,12})([YMDhms])", str(value))):
        return {"max_age": duration(int(age[1]) * _AGE_SECONDS[age[2]] * 1000)}
    return _queue_setting(name, value) if name == "max-length-bytes" else None
