"""Resolves the two ends of a shovel, each by the kind of place that it lies in."""

import re
from collections.abc import Mapping
from typing import Final, NamedTuple

from adapters.link.specs import Remote
from adapters.stomp.destinations import type_in_name
from broker.model.settings import BUILT_IN_EXCHANGES, TOPIC_EXCHANGE, ExchangeType
from gateway.routes.model import Destination, Source, Template, Unroutable
from gateway.routes.patterns import fault_at
from gateway.routes.problems import one_of
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.topology import (
    SYNTAXES,
    check_not_reserved,
    check_one_syntax,
    check_stream_name,
    resolve_patterns,
)
from gateway.routes.schema.sections import FromSection, ToSection
from gateway.routes.template import shape_of
from gateway.routes.yaml.tree import Scalar

_End = FromSection | ToSection

_HERE: Final = "here"
_WITH_QUEUES: Final = ("queue", "exchange", *SYNTAXES, "stream")
_FROM_KEYS: Final = {
    _HERE: (*_WITH_QUEUES, "start"),
    "crossdock": (*_WITH_QUEUES, "start"),
    "amqp": (*_WITH_QUEUES, "start"),
    "mqtt": (*SYNTAXES, "qos"),
    "nats": (*SYNTAXES, "stream", "start"),
    "stomp": ("destination", "destination_type"),
    "http": (),
}
_TO_KEYS: Final = {
    _HERE: (*_WITH_QUEUES, "unroutable"),
    "crossdock": (*_WITH_QUEUES, "unroutable"),
    "amqp": (*_WITH_QUEUES, "unroutable"),
    "mqtt": (*SYNTAXES, "qos", "unroutable"),
    "nats": (*SYNTAXES, "stream", "unroutable"),
    "stomp": ("destination", "destination_type"),
    "http": ("path", "parallel"),
}
_PLACES: Final = {
    _HERE: "this site",
    "crossdock": "another site",
    "amqp": "an AMQP remote",
    "mqtt": "an MQTT remote",
    "nats": "a NATS remote",
    "stomp": "a STOMP remote",
    "http": "a webhook",
}
_UNFIT_IN_NATS_STREAM: Final = re.compile(r"[\s.*>/\\]")


class _Location(NamedTuple):
    remote: Remote | None
    vhost: str


class _Target(NamedTuple):
    queue: str | None = None
    exchange: str | None = None
    stream: str | None = None


class EndResolver:
    """Each end is None if it is unusable, for a reason that is reported."""

    def __init__(self, remotes: Mapping[str, Remote], names: Names) -> None:
        self._remotes = remotes
        self._names = names
        self._findings = names.findings

    def source(self, end: FromSection, home: str) -> Source | None:
        location = self._locate(end, end.remote, home)
        kind = self._kind(end, end.remote)
        if kind == "http":
            cause = "a webhook cannot be a source; let its callers post to this site's `http` listener"
            self._findings.error(end.place_of("remote"), cause)
            return None
        if kind and not self._has_only_keys_of(kind, end):
            return None
        target = self._target(end, kind)
        exchange_type: ExchangeType | None = None
        if target and target.exchange is not None:
            exchange_type = BUILT_IN_EXCHANGES.get(target.exchange)
            if location and location.remote is None:
                exchange_type = self._names.vhosts[location.vhost].type_of(target.exchange)
        patterns = resolve_patterns(end, exchange_type, self._findings)
        for written in end.patterns if kind else ():
            if written.pattern.text and (fault := fault_at(kind, written.pattern.binding_key)):
                self._findings.error(written.value.place, f"{written.value.shown}: {fault}")
        if kind == "amqp" and exchange_type is ExchangeType.DIRECT and end.lacks(*SYNTAXES):
            self._findings.error(end.place, "an AMQP remote cannot copy all of a direct exchange; list each `key`")
        if end.has("start") and end.lacks("stream"):
            self._findings.error(end.place_of("start"), "`start` needs the `stream` in which to start")
        if not location or not target or (not patterns and not end.lacks(*SYNTAXES)):
            return None
        return Source(
            *location,
            queue=target.queue,
            exchange=target.exchange,
            patterns=tuple(patterns),
            qos=end.qos,
            destination=end.destination.text if end.destination else None,
            destination_type=end.destination_type,
            stream=target.stream,
            start=end.start,
        )

    def destination(self, end: ToSection, remote: Scalar | None, home: str) -> Destination | None:
        """At one of its remotes."""
        location = self._locate(end, remote, home)
        kind = self._kind(end, remote)
        if kind and not self._has_only_keys_of(kind, end):
            return None
        target = self._target(end, kind)
        check_one_syntax(end, self._findings)
        template = end.template
        if template and (fault := fault_at(kind, shape_of(template))):
            self._findings.error(end.place_of(template.syntax.value), fault)
        if kind == "nats" and end.has("unroutable") and end.lacks("stream"):
            cause = "core NATS does not tell whether anyone received a message; leave `unroutable` out, or add `stream`"
            self._findings.error(end.place_of("unroutable"), cause)
        if not location or not target or (not template and not end.lacks(*SYNTAXES)):
            return None
        nobody_listens = target.exchange == TOPIC_EXCHANGE and target.stream is None
        return Destination(
            *location,
            queue=target.queue,
            exchange=target.exchange,
            template=template or Template(),
            unroutable=end.unroutable or (Unroutable.DROP if nobody_listens else Unroutable.PARK),
            qos=end.qos,
            stream=target.stream,
            address=end.path or end.destination,
            destination_type=end.destination_type,
            parallel=end.parallel,
        )

    def _kind(self, end: _End, written: Scalar | None) -> str:
        """Empty where the remote is not known, as when its URL is an unset variable."""
        if not end.has("remote"):
            return _HERE
        remote = self._remotes.get(written.text) if written else None
        return remote.kind if remote else ""

    def _locate(self, end: _End, written: Scalar | None, home: str) -> _Location | None:
        if end.has("remote"):
            if end.has("vhost"):
                cause = "`vhost` is for an end at this site; a remote's vhost is the path of its URL"
                self._findings.error(end.place_of("vhost"), cause)
            if not written:
                return None
            self._names.check_remote(written)
            remote = self._remotes.get(written.text)
            return _Location(remote, remote.urls[0].vhost) if remote else None
        if name := end.queue or end.stream:
            self._names.check_not_a_buffer(name)
        if end.vhost:
            self._names.check_vhost(end.vhost)
        vhost = self._names.vhosts.get(end.vhost.text if end.vhost else home)
        if vhost is None or (end.has("vhost") and not end.vhost):
            return None
        if end.exchange:
            self._names.check_link_exchange(end.exchange, vhost, "shovel")
        if end.queue and end.queue.text in vhost.streams:
            self._findings.error(end.queue.place, f"{end.queue.shown} is a stream; write `stream` in place of `queue`")
        if end.stream and end.stream.text in vhost.queues:
            self._findings.error(end.stream.place, f"{end.stream.shown} is a queue; write `queue` in place of `stream`")
        return _Location(None, vhost.name)

    def _has_only_keys_of(self, kind: str, end: _End) -> bool:
        table = _FROM_KEYS if isinstance(end, FromSection) else _TO_KEYS
        own = table[kind]
        misplaced = {key for keys in table.values() for key in keys if end.has(key) and key not in own}
        for key in misplaced:
            choices = one_of(own) + (", or name a `remote`" if kind == _HERE else "")
            self._findings.error(end.place_of(key), f"`{key}` has no meaning at {_PLACES[kind]}; write {choices}")
        return not misplaced

    def _target(self, end: _End, kind: str) -> _Target | None:
        if kind in ("mqtt", "nats"):
            return self._topics(end, kind)
        if kind == "stomp" and end.lacks("destination"):
            self._findings.error(end.place, f"`{end.kind}` needs a `destination`, such as `/queue/orders`")
        named = type_in_name(end.destination.text) if end.destination else None
        if named and end.destination_type and end.destination_type is not named:
            cause = f"`destination` names a {named.value} by its prefix; leave out `destination_type`, or the prefix"
            self._findings.error(end.place_of("destination_type"), cause)
        if kind in ("stomp", "http"):
            return _Target()
        if kind and end.lacks(*_WITH_QUEUES):
            cause = f"`{end.kind}` needs a `queue`, a `stream`, an `exchange`, or a `key`, `topic` or `subject`"
            self._findings.error(end.place, cause)
        # Where the kind is not known, a stream may be one of NATS, which takes a pattern.
        for key, name in (("queue", end.queue), ("stream", end.stream))[: 2 if kind else 1]:
            if end.has(key):
                for other in (other for other in _WITH_QUEUES if other != key and end.has(other)):
                    self._findings.error(
                        end.place_of(other), f"`{other}` cannot stand beside `{key}`; give one of them"
                    )
                if name is None:
                    return None
                is_own_stream = key == "stream" and kind in (_HERE, "crossdock")
                (check_stream_name if is_own_stream else check_not_reserved)(name, self._findings)
                return _Target(**{key: name.text})
        if end.has("exchange"):
            return _Target(exchange=end.exchange.text) if end.exchange else None
        return _Target(exchange=TOPIC_EXCHANGE) if any(map(end.has, SYNTAXES)) else None

    def _topics(self, end: _End, kind: str) -> _Target | None:
        if isinstance(end, FromSection) and end.lacks("stream", *SYNTAXES):
            wanted = 'a `topic`, such as `"sensors/#"`' if kind == "mqtt" else "a `subject`, a `stream` or both"
            self._findings.error(end.place, f"`from` needs {wanted}")
            return None
        if end.stream and _UNFIT_IN_NATS_STREAM.search(end.stream.text):
            cause = "the name of a NATS stream cannot hold a space, `.`, `*`, `>` or a slash; subjects go in `subject`"
            self._findings.error(end.stream.place, cause)
        if kind == "nats" and end.lacks("stream"):
            self._findings.warn(end.place, "core NATS is at most once: an outage loses messages; a `stream` keeps them")
        if end.qos == 0:
            self._findings.warn(end.place_of("qos"), "QoS 0 is at most once: an outage loses messages; 1 keeps them")
        return _Target(exchange=TOPIC_EXCHANGE, stream=end.stream.text if end.stream else None)
