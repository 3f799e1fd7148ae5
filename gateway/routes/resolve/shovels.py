"""Resolves shovels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from adapters.kinds import kind_of
from adapters.link.descriptor import PATTERN_KEYS, Routing
from adapters.link.specs import Remote
from broker.model.names import buffer_name
from gateway.routes.model import Destination, Partition, Share, Shovel, Source, Template
from gateway.routes.problems import BadValue
from gateway.routes.resolve.ends import EndResolver
from gateway.routes.resolve.links import check_link_name, link_settings
from gateway.routes.resolve.names import Names, share_name
from gateway.routes.schema.sections import FromSection, ShovelSection, ToSection
from gateway.routes.template import KeyRenderer
from gateway.routes.yaml.tree import Scalar


class ShovelResolver:
    def __init__(self, site: str, remotes: Mapping[str, Remote], names: Names) -> None:
        self._site = site
        self._ends = EndResolver(remotes, names)
        self._names = names
        self._findings = names.findings

    def resolve(self, name: Scalar, section: ShovelSection, vhost: str) -> list[Shovel]:
        """Several if it is partitioned, and none if an end is unusable, for a reason that is reported."""
        for end in filter(section.lacks, ("from", "to")):
            self._findings.error(name.place, f"the shovel {name.shown} needs `{end}`")
        is_pulled = section.from_ is not None and section.from_.has("remote")
        check_link_name(name.text, name.place, self._site if is_pulled else None, self._names)
        source = self._ends.source(section.from_, vhost) if section.from_ else None
        to = section.to
        found = [self._ends.destination(to, each, vhost, section.from_) for each in to.remote or (None,)] if to else []
        destinations = [destination for destination in found if destination is not None]
        by = self._partition_by(name, section.from_, to) if to else None
        settings = link_settings(section, self._findings)
        if section.buffer and source and not by and (reason := _why_no_buffer(source)):
            self._findings.warn(section.place_of("buffer"), f"`buffer` has no effect, since {reason}")
        if not source or not found or None in found:
            return []
        destination = destinations[0]
        places = [(end.remote, end.vhost, end.stream) for end in (source, destination)]
        if source.stream is not None and source.exchange is None and places[0] == places[1]:
            self._findings.error(name.place, f"the shovel {name.shown} would copy a stream into itself")
        headers = {header.text: value.text for header, value in section.headers.items()}
        whole = Shovel(name.text, vhost, source, destination, headers=headers, **settings)
        return [whole] if by is None else list(_partitioned(whole, by, destinations))

    def _partition_by(self, name: Scalar, source: FromSection | None, to: ToSection) -> str | None:
        error, by = self._findings.error, to.partition_by
        if len(to.remote) > 1 and to.lacks("partition_by"):
            cause = "several remotes need `partition_by`; to send everything to each, write a shovel for each"
            error(to.place_of("remote"), cause)
        elif to.has("partition_by") and to.lacks("remote"):
            error(to.place_of("partition_by"), "`partition_by` needs `remote` to list the places to spread over")
        if by is None:
            return None
        listed: set[str] = set()
        for remote in to.remote:
            if remote.text in listed:
                error(remote.place, f"the remote {remote.shown} is listed twice")
            listed.add(remote.text)
            check_link_name(share_name(name.text, remote.text), name.place, None, self._names)
        if by.startswith("{") and source and (source.patterns or source.lacks(*PATTERN_KEYS)):
            try:
                KeyRenderer(Template(by), [written.pattern for written in source.patterns])
            except BadValue as fault:
                error(to.place_of("partition_by"), str(fault))
        return by


def _partitioned(whole: Shovel, by: str, destinations: Sequence[Destination]) -> Iterator[Shovel]:
    """One link that sorts messages into buffers, and one from each buffer to its remote.

    Dedup, headers and the rate are the sorting link's, so they hold for the shovel as a whole.
    """
    ends = {to.remote.name: to for to in destinations if to.remote is not None}
    buffers = {remote: buffer_name("", share_name(whole.name, remote)) for remote in sorted(ends)}
    yield replace(whole, destination=Destination(vhost=whole.vhost, partition=Partition(by, buffers)))
    share = Share(whole.name, whole.source.exchange is not None or whole.source.stream is not None)
    for remote, to in ends.items():
        source = Source(vhost=whole.vhost, queue=buffers[remote], patterns=whole.source.patterns, share=share)
        name = share_name(whole.name, remote)
        yield replace(whole, name=name, source=source, destination=to, dedup=None, headers={}, rate=None)


def _why_no_buffer(source: Source) -> str | None:
    if source.is_spooled:
        return None
    if source.queue is not None:
        return "a shovel from a queue needs none; set limits on the queue"
    if source.stream is not None and source.remote is None:
        return "a shovel from a stream needs none; set the stream's retention"
    if source.remote and (source.stream or kind_of(source.remote).routing is not Routing.EXCHANGES):
        return "the messages wait at the remote; set limits there"
    return None
