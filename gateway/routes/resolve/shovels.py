"""Resolves shovels."""

import re
from collections.abc import Mapping
from typing import Final

from adapters.link.specs import Remote
from broker.model.settings import DedupSettings
from gateway.routes.model import Shovel, Source, Template
from gateway.routes.problems import BadValue
from gateway.routes.resolve.ends import EndResolver
from gateway.routes.resolve.links import check_link_name, resolve_buffer, resolve_retry
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.partitions import partitioned, share_name
from gateway.routes.resolve.topology import SYNTAXES, resolve_dedup
from gateway.routes.schema.sections import FromSection, ShovelSection, ToSection
from gateway.routes.template import KeyRenderer
from gateway.routes.yaml.tree import Scalar

# How other template languages spell a placeholder. Here it would give every message the same key.
_DOUBLED_BRACES: Final = re.compile(r"(?<!\{)\{\{ *(?:key|site|[0-9]+) *\}\}")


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
        found = [self._ends.destination(to, remote, vhost) for remote in to.remote or (None,)] if to else [None]
        destinations = [destination for destination in found if destination is not None]
        by = self._partition_by(name, section.from_, to) if to else None
        retry = resolve_retry(section.retry, self._findings)
        if section.buffer and source and not by and (reason := _why_no_buffer(source)):
            self._findings.warn(section.place_of("buffer"), f"`buffer` has no effect, since {reason}")
        template_fits = section.from_ and section.to and self._check_template(section.from_, section.to)
        if not source or len(destinations) < len(found) or not template_fits:
            return []
        destination = destinations[0]
        places = [(end.remote, end.vhost, end.stream) for end in (source, destination)]
        if source.stream is not None and source.exchange is None and places[0] == places[1]:
            self._findings.error(name.place, f"the shovel {name.shown} would copy a stream into itself")
        whole = Shovel(
            name=name.text,
            vhost=vhost,
            source=source,
            destination=destination,
            retry=retry,
            dedup=resolve_dedup(section.dedup, DedupSettings()),
            buffer=resolve_buffer(section.buffer),
            window=section.window,
            headers={header.text: value.text for header, value in section.headers.items()},
            paused=section.paused,
            rate=section.rate,
        )
        return [whole] if by is None else list(partitioned(whole, by, destinations))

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
        if by.startswith("{") and source and (source.patterns or source.lacks(*SYNTAXES)):
            try:
                KeyRenderer(Template(by), [written.pattern for written in source.patterns])
            except BadValue as fault:
                error(to.place_of("partition_by"), str(fault))
        return by

    def _check_template(self, source: FromSection, destination: ToSection) -> bool:
        """Whether the template can be rendered. This is judged even where an end's remote or vhost is not known."""
        if address := destination.path or destination.destination:
            template, place = Template(address.text), destination.place_of("path" if address.is_path else "destination")
        elif destination.template:
            template, place = destination.template, destination.place_of(destination.template.syntax.value)
        else:
            return True
        if _DOUBLED_BRACES.search(template.text):
            self._findings.warn(place, "doubled braces stand for themselves; a placeholder has one pair, as in `{key}`")
        if not source.patterns and not source.lacks(*SYNTAXES):
            return False
        try:
            KeyRenderer(template, [written.pattern for written in source.patterns])
        except BadValue as error:
            self._findings.error(place, str(error))
            return False
        return True


def is_spooled(source: Source) -> bool:
    """Whether it is at an MQTT broker or on core NATS. These cannot hold a backlog, so its buffer is at this site."""
    return source.remote is not None and source.remote.kind in ("mqtt", "nats") and source.stream is None


def _why_no_buffer(source: Source) -> str | None:
    if is_spooled(source):
        return None
    if source.queue is not None:
        return "a shovel from a queue needs none; set limits on the queue"
    if source.stream is not None and source.remote is None:
        return "a shovel from a stream needs none; set the stream's retention"
    if source.remote and (source.stream or source.remote.kind not in ("crossdock", "amqp")):
        return "the messages wait at the remote; set limits there"
    return None
