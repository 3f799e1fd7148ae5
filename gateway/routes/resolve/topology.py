"""Resolves one vhost's exchanges, queues, streams and bindings."""

from collections.abc import Iterator

from adapters.link.descriptor import PATTERN_KEYS
from broker.model.names import RESERVED
from broker.model.settings import (
    BUILT_IN_EXCHANGES,
    TOPIC_EXCHANGE,
    Binding,
    DedupSettings,
    ExchangeSettings,
    ExchangeType,
    Overflow,
    QueueSettings,
)
from broker.model.stream_settings import StreamSettings, name_fault
from broker.model.topic_syntax import ONE, REST
from gateway.routes.model import Pattern, VhostRoutes
from gateway.routes.problems import Findings
from gateway.routes.resolve.names import DeclaredVhost, Names
from gateway.routes.schema.fields import Section
from gateway.routes.schema.sections import (
    BindSection,
    DedupSection,
    ExchangeSection,
    QueueSection,
    SelectionSection,
    StreamSection,
)
from gateway.routes.schema.values import WrittenPattern, has_wildcard_within_level
from gateway.routes.yaml.tree import Scalar, describe_earlier


def resolve_topology(vhost: DeclaredVhost, names: Names) -> VhostRoutes:
    exchanges = {text: found for text, entry in vhost.exchanges.items() if (found := _exchange(*entry, vhost, names))}
    queues = {text: _queue(*entry, vhost, names) for text, entry in vhost.queues.items()}
    streams = {text: _stream(*entry, vhost, names.findings) for text, entry in vhost.streams.items()}
    bindings: list[Binding] = []
    for declared in (vhost.exchanges, vhost.queues, vhost.streams):
        for text, (_, section) in declared.items():
            for bind in section.bind:
                bindings += _bindings(bind, text, vhost, names, to_exchange=declared is vhost.exchanges)
    distinct = {(b.source, b.destination, b.key, b.to_exchange, frozenset(b.arguments.items())): b for b in bindings}
    return VhostRoutes(exchanges, queues, tuple(distinct.values()), streams=streams)


def resolve_dedup(section: DedupSection | None, default: DedupSettings | None = None) -> DedupSettings | None:
    if section is None:
        return default
    if not section.enabled:
        return None
    by = tuple(dict.fromkeys(section.by))
    return DedupSettings(section.window, by, section.max_ids, section.conflict, section.compare)


def check_not_reserved(name: Scalar, findings: Findings) -> None:
    if name.text.startswith(RESERVED):
        findings.error(name.place, f"{name.shown}: names that start with `{RESERVED}` are reserved")


def check_stream_name(name: Scalar, findings: Findings) -> None:
    if name.text and (fault := name_fault(name.text)):
        findings.error(name.place, f"{name.shown}: {fault}")


def check_one_syntax(section: Section) -> None:
    for extra in sorted(filter(section.has, PATTERN_KEYS), key=section.place_of)[1:]:
        section.error("give only one of `key`, `topic` and `subject`", extra)


def resolve_patterns(selection: SelectionSection, exchange_type: ExchangeType | None) -> list[Pattern]:
    """`exchange_type` is None where the file does not tell."""
    check_one_syntax(selection)
    if selection.exchange and not selection.exchange.text:
        selection.findings.error(selection.exchange.place, 'nothing can be bound to the default exchange `""`')
    return distinct_patterns(selection.patterns, exchange_type, selection.findings)


def distinct_patterns(
    written: list[WrittenPattern], exchange_type: ExchangeType | None, findings: Findings
) -> list[Pattern]:
    for each in written:
        place, shown, pattern = each.value.place, each.value.shown, each.pattern
        if not pattern.text and exchange_type is not ExchangeType.DIRECT:
            findings.error(place, "`key`: the value is empty; leave it out to take every message")
        elif exchange_type in (ExchangeType.FANOUT, ExchangeType.HEADERS):
            findings.warn(place, f"a {exchange_type.value} exchange does not look at keys, so {shown} has no effect")
        elif exchange_type is ExchangeType.DIRECT:
            if not {ONE, REST}.isdisjoint(pattern.binding_key.split(b".")):
                findings.warn(place, f"a direct exchange has no wildcards, so {shown} matches only itself")
        elif has_wildcard_within_level(pattern):
            findings.warn(place, f"only a whole level can be a wildcard, so a `*` in {shown} matches only itself")
    return list(dict.fromkeys(each.pattern for each in written))


def _exchange(name: Scalar, section: ExchangeSection, vhost: DeclaredVhost, names: Names) -> ExchangeSettings | None:
    findings = names.findings
    if (built_in := BUILT_IN_EXCHANGES.get(name.text)) is None:
        check_not_reserved(name, findings)
        if section.lacks("type"):
            findings.error(name.place, f"the exchange {name.shown} needs a `type`")
    elif section.type not in (None, built_in):
        section.error(f"{name.shown} is built in, and its type is `{built_in.value}`", "type")
    if alternate := section.alternate:
        names.check_exchange(alternate, vhost)
        if alternate.text == name.text:
            findings.error(alternate.place, "an exchange cannot be its own `alternate`")
    if (exchange_type := built_in or section.type) is None:
        return None
    return ExchangeSettings(
        exchange_type, alternate=alternate.text if alternate else None, dedup=resolve_dedup(section.dedup)
    )


def _queue(name: Scalar, section: QueueSection, vhost: DeclaredVhost, names: Names) -> QueueSettings:
    check_not_reserved(name, names.findings)
    exchange = key = None
    if dead_letter := section.dead_letter:
        exchange, key = dead_letter.exchange, dead_letter.key
        if exchange:
            names.check_exchange(exchange, vhost)
        elif dead_letter.lacks("exchange"):
            dead_letter.error('`dead_letter` needs an `exchange`; with `exchange: ""`, `key` names a queue')
        is_declared = key is not None and (key.text in vhost.queues or key.text in vhost.streams)
        if exchange and key and not exchange.text and not is_declared and names.is_complete:
            cause = f"the queue {key.shown} is not declared{names.findings.hint(key.text, vhost.queues)}"
            names.findings.error(key.place, cause)
    if section.overflow is Overflow.REJECT_AND_DEAD_LETTER and section.lacks("dead_letter"):
        cause = "`reject-and-dead-letter` needs a `dead_letter` beside it; without one, write `reject`"
        section.error(cause, "overflow")
    return QueueSettings(
        kind=section.type,
        ttl_ms=section.ttl,
        max_length=section.max_length,
        max_bytes=section.max_bytes,
        overflow=section.overflow,
        max_priority=section.max_priority,
        single_consumer=section.single_consumer,
        max_deliveries=section.max_deliveries,
        dead_letter_exchange=exchange.text if exchange else None,
        dead_letter_key=key.text.encode() if key else None,
        ack_timeout_ms=section.ack_timeout,
        dedup=resolve_dedup(section.dedup),
    )


def _stream(name: Scalar, section: StreamSection, vhost: DeclaredVhost, findings: Findings) -> StreamSettings:
    check_stream_name(name, findings)
    if queue := vhost.queues.get(name.text):
        earlier = describe_earlier(queue[0].place, name.place)
        findings.error(name.place, f"a stream cannot have the name of a queue, and {name.shown} is one {earlier}")
    return StreamSettings(
        max_age_ms=section.max_age,
        max_length=section.max_length,
        max_bytes=section.max_bytes,
        discard_new=section.overflow is Overflow.REJECT,
        dedup=resolve_dedup(section.dedup),
    )


def _bindings(
    bind: BindSection, destination: str, vhost: DeclaredVhost, names: Names, *, to_exchange: bool
) -> Iterator[Binding]:
    if bind.lacks("exchange", *PATTERN_KEYS):
        bind.error("a `bind` item needs an `exchange`, or a `key`, `topic` or `subject`")
        return
    if bind.exchange:
        names.check_exchange(bind.exchange, vhost)
    source = bind.exchange.text if bind.exchange else TOPIC_EXCHANGE
    source_type = vhost.type_of(source) if bind.exchange or bind.lacks("exchange") else None
    keys = [pattern.binding_key for pattern in resolve_patterns(bind, source_type)]
    if source_type is ExchangeType.DIRECT and source and bind.lacks(*PATTERN_KEYS):
        bind.warn('without a `key`, a direct exchange passes only messages with an empty key; write `key: ""` for that')
    arguments = _header_arguments(bind, source_type)
    for key in keys or [REST if source_type is ExchangeType.TOPIC else b""]:
        yield Binding(source, destination, key, to_exchange, arguments)


def _header_arguments(bind: BindSection, source_type: ExchangeType | None) -> dict[str, str]:
    if source_type is not ExchangeType.HEADERS:
        for key in filter(bind.has, ("headers", "match") if source_type else ()):
            bind.error(f"`{key}` needs an exchange of the type `headers`", key)
        return {}
    if bind.lacks("headers") and bind.match == "any":
        bind.error("`match: any` without `headers` matches nothing", "match")
    for header in bind.headers:
        if header.text.startswith("x-"):
            hint = "; use `match` beside `headers`" if header.text == "x-match" else ""
            bind.findings.error(header.place, f"a headers exchange does not compare names that start with `x-`{hint}")
    return {"x-match": bind.match} | {header.text: value.text for header, value in bind.headers.items()}
