"""Resolves shovels and federation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Final

from adapters.kinds import KINDS, kind_of
from adapters.link.descriptor import PATTERN_KEYS, Routing
from adapters.link.specs import Remote
from broker.model.names import PARKED_SUFFIX, RESERVED, buffer_name
from broker.model.settings import TOPIC_EXCHANGE, DedupSettings, ExchangeType, KeepDelivered, QueueSettings
from gateway.routes.model import (
    MAX_NAME_BYTES,
    Federation,
    Partition,
    Retry,
    Share,
    Shovel,
    ShovelDestination,
    ShovelSource,
    Template,
)
from gateway.routes.problems import BadValue, Position, one_of, quote
from gateway.routes.resolve.ends import resolve_destination, resolve_source
from gateway.routes.resolve.names import DeclaredVhost, Names, link_names, share_name
from gateway.routes.resolve.topology import check_not_reserved, resolve_dedup, resolve_patterns
from gateway.routes.schema.sections import (
    BufferSection,
    FederationSection,
    FromSection,
    KeepDeliveredSection,
    LinkSection,
    RetrySection,
    ShovelSection,
    ToSection,
)
from gateway.routes.template import KeyRenderer
from gateway.routes.yaml.tree import Scalar

_FOR_AN_EXCHANGE: Final = ("remote_exchange", "max_hops", "buffer")


def resolve_links(names: Names) -> list[Shovel | Federation]:
    """Leaves out what is unusable, for a reason that is reported."""
    links: list[Shovel | Federation] = []
    for text, (name, section) in names.shovels.items():
        links += _shovels(name, section, names.vhost_of_shovel[text], names)
    for entry in names.federation:
        links += _federation(*entry, names)
    former = _former_names(names)
    return [replace(link, was=former.get(link.name)) for link in links]


def _shovels(name: Scalar, section: ShovelSection, vhost: str, names: Names) -> list[Shovel]:
    """Several if it is partitioned, and none if an end is unusable."""
    for end in filter(section.lacks, ("from", "to")):
        names.findings.error(name.place, f"the shovel {name.shown} needs `{end}`")
    is_pulled = section.from_ is not None and section.from_.has("remote")
    _check_link_name(name.text, name.place, names, is_pulled=is_pulled)
    source = resolve_source(section.from_, vhost, names) if section.from_ else None
    to = section.to
    found = [resolve_destination(to, at, vhost, section.from_, names) for at in to.remote or (None,)] if to else []
    destinations = [destination for destination in found if destination is not None]
    by = _partition_by(name, section.from_, to, names) if to else None
    settings = _link_settings(section)
    if section.buffer and source and not by and (reason := _why_no_buffer(source)):
        section.warn(f"`buffer` has no effect, since {reason}", "buffer")
    if not source or not found or None in found:
        return []
    _warn_without_site(section, [source.remote, *(end.remote for end in destinations)])
    destination = destinations[0]
    places = [(end.remote, end.vhost, end.stream) for end in (source, destination)]
    if source.stream is not None and source.exchange is None and places[0] == places[1]:
        names.findings.error(name.place, f"the shovel {name.shown} would copy a stream into itself")
    headers = {header.text: value.text for header, value in section.headers.items()}
    whole = Shovel(name.text, vhost, source, destination, headers=headers, **settings)
    return [whole] if by is None else list(_partitioned(whole, by, destinations))


def _partition_by(name: Scalar, source: FromSection | None, to: ToSection, names: Names) -> str | None:
    if len(to.remote) > 1 and to.lacks("partition_by"):
        to.error("several remotes need `partition_by`; to send everything to each, write a shovel for each", "remote")
    elif to.has("partition_by") and to.lacks("remote"):
        to.error("`partition_by` needs `remote` to list the places to spread over", "partition_by")
    if (by := to.partition_by) is None:
        return None
    listed: set[str] = set()
    for remote in to.remote:
        if remote.text in listed:
            names.findings.error(remote.place, f"the remote {remote.shown} is listed twice")
        listed.add(remote.text)
        _check_link_name(share_name(name.text, remote.text), name.place, names, is_pulled=False)
    if by.startswith("{") and source and (source.patterns or source.lacks(*PATTERN_KEYS)):
        try:
            KeyRenderer(Template(by), [written.pattern for written in source.patterns])
        except BadValue as fault:
            to.error(str(fault), "partition_by")
    return by


def _partitioned(whole: Shovel, by: str, destinations: Sequence[ShovelDestination]) -> Iterator[Shovel]:
    """One link that sorts messages into buffers, and one from each buffer to its remote.

    Dedup, headers and the rate are the sorting link's, so they hold for the shovel as a whole.
    """
    ends = {to.remote.name: to for to in destinations if to.remote is not None}
    buffers = {remote: buffer_name("", share_name(whole.name, remote)) for remote in sorted(ends)}
    yield replace(whole, destination=ShovelDestination(vhost=whole.vhost, partition=Partition(by, buffers)))
    share = Share(whole.name, whole.source.exchange is not None or whole.source.stream is not None)
    for remote, to in ends.items():
        source = ShovelSource(vhost=whole.vhost, queue=buffers[remote], patterns=whole.source.patterns, share=share)
        name = share_name(whole.name, remote)
        yield replace(whole, name=name, source=source, destination=to, dedup=None, headers={}, rate=None)


def _why_no_buffer(source: ShovelSource) -> str | None:
    if source.is_spooled:
        return None
    if source.queue is not None:
        return "a shovel from a queue needs none; set limits on the queue"
    if source.stream is not None and source.remote is None:
        return "a shovel from a stream needs none; set the stream's retention"
    if source.remote and (source.stream or kind_of(source.remote).routing is not Routing.EXCHANGES):
        return "the messages wait at the remote; set limits there"
    return None


def _federation(name: Scalar, section: FederationSection, vhost: str, names: Names) -> Iterator[Federation]:
    """One for each of its remotes."""
    links = link_names(name, section)
    for link in links.values():
        _check_link_name(link, name.place, names, is_pulled=True)
    usable = _remotes(name, section, names)
    if usable and len(usable) == len(section.remote):
        _warn_without_site(section, usable)
    queue = _queue(section, names.vhosts[vhost], names) if section.has("queue") else None
    exchange = None if section.has("queue") else _exchange(name, section, names.vhosts[vhost], names)
    patterns = () if section.has("queue") else tuple(resolve_patterns(section, ExchangeType.TOPIC))
    settings = _link_settings(section)
    other_name = section.remote_queue or section.remote_exchange
    if not (own_name := queue or exchange):
        return
    for remote in usable:
        yield Federation(
            name=links[remote.name],
            vhost=vhost,
            remote=remote,
            direction=section.direction,
            exchange=exchange,
            queue=queue,
            remote_name=other_name.text if other_name else own_name,
            patterns=patterns,
            max_hops=section.max_hops,
            **settings,
        )


def _remotes(name: Scalar, section: FederationSection, names: Names) -> list[Remote]:
    if section.lacks("remote"):
        names.findings.error(name.place, f"the federation {name.shown} needs a `remote`")
    usable: dict[str, Remote] = {}
    for written in section.remote:
        if (remote := names.remote(written)) is None:
            continue
        if not kind_of(remote).can_federate:
            able = one_of(kind.name for kind in KINDS if kind.can_federate)
            cause = f"federation needs a {able} remote; reach {written.shown} with a shovel"
            names.findings.error(written.place, cause)
        elif remote.name in usable:
            names.findings.error(written.place, f"the remote {written.shown} is listed twice")
        else:
            usable[remote.name] = remote
    return list(usable.values())


def _queue(section: FederationSection, vhost: DeclaredVhost, names: Names) -> str | None:
    findings = names.findings
    for key in filter(section.has, ("exchange", *PATTERN_KEYS)):
        section.error(f"`{key}` cannot stand beside `queue`; give one of them", key)
    for key in filter(section.has, _FOR_AN_EXCHANGE):
        advice = "write `remote_queue`" if key == "remote_exchange" else "leave it out"
        section.error(f"`{key}` is only for a federated exchange; {advice}", key)
    if section.remote_queue:
        check_not_reserved(section.remote_queue, findings)
    if (queue := section.queue) is None:
        return None
    check_not_reserved(queue, findings)
    names.check_not_a_buffer(queue)
    if queue.text in vhost.queues and vhost.queues[queue.text][1].single_consumer:
        cause = f"the queue {queue.shown} has `single_consumer`, which cannot hold across sites; use a shovel"
        findings.error(queue.place, cause)
    return queue.text


def _exchange(name: Scalar, section: FederationSection, vhost: DeclaredVhost, names: Names) -> str | None:
    if section.lacks("exchange", "queue", *PATTERN_KEYS):
        cause = f"the federation {name.shown} needs a `queue`, an `exchange`, or a `key`, `topic` or `subject`"
        names.findings.error(name.place, cause)
    elif section.has("remote_queue"):
        section.error("`remote_queue` is only for a federated queue; write `remote_exchange`", "remote_queue")
    if section.exchange:
        names.check_exchange(section.exchange, vhost, "federation")
        return section.exchange.text
    return TOPIC_EXCHANGE if not section.has("exchange") and any(map(section.has, PATTERN_KEYS)) else None


def _check_link_name(name: str, place: Position, names: Names, *, is_pulled: bool) -> None:
    """A link that pulls may have a buffer at a remote, whose name holds this site's too."""
    if f"{name}.".startswith(RESERVED):
        names.findings.error(place, f"this link's queues would start with `{RESERVED}`, which is reserved")
    longest = buffer_name(names.site, "NAME") if is_pulled else "NAME" + PARKED_SUFFIX
    room = MAX_NAME_BYTES - len(longest) + len("NAME")
    if len(name.encode()) > room:
        cause = f"this name may have {max(room, 0)} bytes, for the queue {quote(longest)} to fit in {MAX_NAME_BYTES}"
        names.findings.error(place, cause)
    for vhost in names.vhosts.values():
        if declared := vhost.queues.get(buffer_name("", name)) or vhost.streams.get(buffer_name("", name)):
            names.check_not_a_buffer(declared[0])


def _link_settings(section: LinkSection) -> dict[str, Any]:
    """The fields that a `Shovel` and a `Federation` both have."""
    return {
        "retry": _retry(section.retry),
        "dedup": resolve_dedup(section.dedup, DedupSettings()),
        "buffer": _buffer(section.buffer),
        "window": section.window,
        "priority": section.priority,
        "keep_delivered": _keep_delivered(section.keep_delivered),
        "paused": section.paused,
        "rate": section.rate,
    }


def _warn_without_site(section: LinkSection, remotes: Sequence[Remote | None]) -> None:
    if not any(remote and kind_of(remote).is_site for remote in remotes):
        for key in filter(section.has, ("priority", "keep_delivered")):
            section.warn(f"`{key}` has no effect, since neither end of this link is a `crossdock://` remote", key)


def _keep_delivered(section: KeepDeliveredSection | None) -> KeepDelivered | None:
    if section is None:
        return KeepDelivered()
    return KeepDelivered(section.max_age, section.max_bytes) if section.enabled else None


def _retry(section: RetrySection | None) -> Retry:
    default = Retry()
    if section is None:
        return default
    # A default gives way to the one bound that is written.
    first = section.first / 1000 if section.first else None
    longest = section.max / 1000 if section.max else max(default.max, first or 0)
    if first and first > longest:
        section.error("`first` cannot be longer than `max`", "first")
    return Retry(first or min(default.first, longest), longest, section.attempts)


def _buffer(section: BufferSection | None) -> QueueSettings:
    if section is None:
        return QueueSettings(keep_all=True)
    return QueueSettings(
        keep_all=True,
        ttl_ms=section.max_age,
        max_length=section.max_length,
        max_bytes=section.max_bytes,
        overflow=section.overflow,
    )


def _former_names(names: Names) -> dict[str, str]:
    """By link, the name under its `was`."""
    # The name of a link to one of several remotes is longer than that of its entry.
    links = {link: entry.text for link, (entry, _) in names.links.items()}
    entries = [(name, shovel.was) for name, shovel in names.shovels.values()]
    entries += [(name, federation.was) for name, federation, _ in names.federation]
    present = {*links, *(name.text for name, _ in entries)}
    heirs: dict[str, Scalar] = {}
    for name, was in entries:
        if was is None:
            continue
        if was.text in present:
            names.findings.error(was.place, f"{was.shown} is still a link of this file, so none can take its place")
        elif (other := heirs.setdefault(was.text, name)) is not name:
            names.findings.error(was.place, f"the link {quote(other.text)} takes the place of {was.shown} already")
    former = {name.text: was for was, name in heirs.items()}
    return {link: former[entry] + link.removeprefix(entry) for link, entry in links.items() if entry in former}
