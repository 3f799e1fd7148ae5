"""Resolves the two ends of a shovel, each with the descriptor of the kind of place that it lies in.

An unusable end is None, for a reason that is reported.
"""

import re
from typing import Final, NamedTuple

from adapters.kinds import KINDS, kind_of
from adapters.link.descriptor import PATTERN_KEYS, TARGET_KEYS, RemoteKind, Routing
from adapters.link.keys import Options, ValueType
from adapters.link.specs import End, Remote
from broker.model.settings import BUILT_IN_EXCHANGES, TOPIC_EXCHANGE, ExchangeType
from gateway.routes.model import ShovelDestination, ShovelSource, Template, Unroutable
from gateway.routes.problems import BadValue, Position, one_of
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.topology import check_not_reserved, check_one_syntax, check_stream_name, resolve_patterns
from gateway.routes.schema.sections import FromSection, ToSection
from gateway.routes.template import KeyRenderer, shape_of
from gateway.routes.yaml.tree import Scalar

_EndSection = FromSection | ToSection

_AT_EVERY_KIND: Final = ("remote", "vhost", "partition_by")
# How other template languages spell a placeholder. Here it would give every message the same key.
_DOUBLED_BRACES: Final = re.compile(r"(?<!\{)\{\{ *(?:key|site|[0-9]+) *\}\}")


class _ThisSite(RemoteKind):
    noun = "this site"
    is_site = True


_HERE: Final = _ThisSite()


class _Location(NamedTuple):
    remote: Remote | None
    vhost: str


def _starts_only_in_streams(kind: RemoteKind | None) -> bool:
    """One that is not known may be any."""
    return all("stream" in each.source_keys for each in ([kind] if kind else KINDS) if "start" in each.source_keys)


def resolve_source(written: FromSection, home: str, names: Names) -> ShovelSource | None:
    location, kind = _locate(written, written.remote, home, names), _kind(written, written.remote, names)
    if kind and kind.why_no_source:
        written.error(kind.why_no_source, "remote")
        return None
    if kind and not _has_only_keys_of(kind, written):
        return None
    options = written.read_options(kind) if kind else Options()
    end = written.without(options.declared())
    target = _target(end, kind, options)
    exchange_type: ExchangeType | None = None
    if target and target.exchange is not None:
        exchange_type = BUILT_IN_EXCHANGES.get(target.exchange)
        if location and location.remote is None:
            exchange_type = names.vhosts[location.vhost].type_of(target.exchange)
    patterns = resolve_patterns(end, exchange_type)
    for each in end.patterns:
        if kind and each.pattern.text and (fault := kind.key_fault(each.pattern.binding_key)):
            names.findings.error(each.value.place, f"{each.value.shown}: {fault}")
    if end.has("start") and end.lacks("stream") and _starts_only_in_streams(kind):
        end.error("`start` needs the `stream` in which to start", "start")
    if kind and target and not written.report(kind.check_source(target, written)):
        return None
    if not location or not target or (not patterns and not end.lacks(*PATTERN_KEYS)):
        return None
    return ShovelSource(*location, **target.end_fields(), patterns=tuple(patterns), start=end.start)


def resolve_destination(
    written: ToSection, remote: Scalar | None, home: str, source: FromSection | None, names: Names
) -> ShovelDestination | None:
    """At one of its remotes."""
    location, kind = _locate(written, remote, home, names), _kind(written, remote, names)
    if kind and not _has_only_keys_of(kind, written):
        return None
    options = written.read_options(kind) if kind else Options()
    end = written.without(options.declared())
    target = _target(end, kind, options)
    check_one_syntax(end)
    templates = {end.template.syntax.value: end.template} if end.template else {}  # by key
    if own := options.written_as(ValueType.KEY_TEMPLATE):
        templates[own[0]] = Template(own[1])
    template = next(iter(templates.values()), None)
    for key, each in templates.items():
        if kind and (fault := kind.key_fault(shape_of(each))):
            written.error(fault, key)
    if own := options.written_as(ValueType.ADDRESS_TEMPLATE, ValueType.PATH_TEMPLATE):
        templates[own[0]] = Template(own[1])
    fit = [source and _can_fill(each, written.place_of(key), source, names) for key, each in templates.items()]
    if kind and target and not written.report(kind.check_destination(target, written)):
        return None
    if not location or not target or not all(fit) or (not template and not end.lacks(*PATTERN_KEYS)):
        return None
    nobody_listens = target.exchange == TOPIC_EXCHANGE and target.stream is None
    return ShovelDestination(
        *location,
        **target.end_fields(),
        template=template or Template(),
        unroutable=end.unroutable or (Unroutable.DROP if nobody_listens else Unroutable.PARK),
    )


def _can_fill(template: Template, place: Position, source: FromSection, names: Names) -> bool:
    """Whether the source has the wildcards for it. This is judged even where a remote or vhost is not known."""
    if _DOUBLED_BRACES.search(template.text):
        names.findings.warn(place, "doubled braces stand for themselves; a placeholder has one pair, as in `{key}`")
    if kind := _kind(source, source.remote, names):
        source = source.without(kind.source_options.declared())
    if not source.patterns and not source.lacks(*PATTERN_KEYS):
        return False
    try:
        KeyRenderer(template, [each.pattern for each in source.patterns])
    except BadValue as error:
        names.findings.error(place, str(error))
        return False
    return True


def _kind(end: _EndSection, written: Scalar | None, names: Names) -> RemoteKind | None:
    """None where the remote is not known, as when its URL is an unset variable, and the keys do not tell."""
    if not end.has("remote"):
        return _HERE
    if written and (remote := names.remotes.get(written.text)):
        return kind_of(remote)
    kinds = end.implied_kinds()
    return kinds[0] if len(kinds) == 1 else None


def _locate(end: _EndSection, written: Scalar | None, home: str, names: Names) -> _Location | None:
    if end.has("remote"):
        if end.has("vhost"):
            end.error("`vhost` is for an end at this site; a remote's vhost is the path of its URL", "vhost")
        remote = names.remote(written) if written else None
        return _Location(remote, remote.urls[0].vhost) if remote else None
    if name := end.queue or end.stream:
        names.check_not_a_buffer(name)
    if end.vhost:
        names.check_vhost(end.vhost)
    vhost = names.vhosts.get(end.vhost.text if end.vhost else home)
    if vhost is None or (end.has("vhost") and not end.vhost):
        return None
    if end.exchange:
        names.check_exchange(end.exchange, vhost, "shovel")
    if end.queue and end.queue.text in vhost.streams:
        names.findings.error(end.queue.place, f"{end.queue.shown} is a stream; write `stream` in place of `queue`")
    if end.stream and end.stream.text in vhost.queues:
        names.findings.error(end.stream.place, f"{end.stream.shown} is a queue; write `queue` in place of `stream`")
    return _Location(None, vhost.name)


def _has_only_keys_of(kind: RemoteKind, end: _EndSection) -> bool:
    own = end.keys_at(kind)
    misplaced = [key for key in end.written_keys if key not in own and key not in _AT_EVERY_KIND]
    for key in misplaced:
        choices = one_of(own) + (", or name a `remote`" if kind is _HERE else "")
        end.error(f"`{key}` has no meaning at {kind.noun}; write {choices}", key)
    return not misplaced


def _target(end: _EndSection, kind: RemoteKind | None, options: Options) -> End | None:
    if kind and kind.routing is Routing.ADDRESSES:
        return End(options=options)
    if kind and kind.routing is Routing.TOPICS:
        return End(exchange=TOPIC_EXCHANGE, stream=end.stream.text if end.stream else None, options=options)
    if kind and end.lacks(*TARGET_KEYS):
        end.error(f"`{end.role}` needs a `queue`, a `stream`, an `exchange`, or a `key`, `topic` or `subject`")
    # Where the kind is not known, it may be one whose streams take a pattern.
    for key, name in (("queue", end.queue), ("stream", end.stream))[: 2 if kind else 1]:
        if end.has(key):
            for other in (other for other in TARGET_KEYS if other != key and end.has(other)):
                end.error(f"`{other}` cannot stand beside `{key}`; give one of them", other)
            if name is None:
                return None
            is_own_stream = key == "stream" and kind is not None and kind.is_site
            (check_stream_name if is_own_stream else check_not_reserved)(name, end.findings)
            return End(name.text, options=options) if key == "queue" else End(stream=name.text, options=options)
    if end.has("exchange"):
        return End(exchange=end.exchange.text, options=options) if end.exchange else None
    return End(exchange=TOPIC_EXCHANGE, options=options) if any(map(end.has, PATTERN_KEYS)) else None
