"""Resolves shovels."""

import re
from collections.abc import Mapping
from typing import Final

from adapters.ends.specs import Remote
from broker.definitions import DedupSettings
from gateway.routes.ends import EndResolver
from gateway.routes.links import check_link_name, resolve_buffer, resolve_retry
from gateway.routes.model import Shovel, Source, Template
from gateway.routes.names import Names
from gateway.routes.problems import BadValue
from gateway.routes.schema import FromSection, ShovelSection, ToSection
from gateway.routes.template import KeyRenderer
from gateway.routes.topology import SPELLINGS, resolve_dedup
from gateway.routes.tree import Scalar

# How other template languages spell a placeholder. Here it would give every message the same key.
_DOUBLED_BRACES: Final = re.compile(r"(?<!\{)\{\{ *(?:key|site|[0-9]+) *\}\}")


class ShovelResolver:
    def __init__(self, site: str, remotes: Mapping[str, Remote], names: Names) -> None:
        self._site = site
        self._ends = EndResolver(remotes, names)
        self._names = names
        self._findings = names.findings

    def resolve(self, name: Scalar, section: ShovelSection, vhost: str) -> Shovel | None:
        """None if an end is unusable, for a reason that is reported."""
        for end in filter(section.lacks, ("from", "to")):
            self._findings.error(name.place, f"the shovel {name.shown} needs `{end}`")
        is_pulled = section.from_ is not None and section.from_.has("remote")
        check_link_name(name.text, name.place, self._site if is_pulled else None, self._names)
        source = self._ends.source(section.from_, vhost) if section.from_ else None
        destination = self._ends.destination(section.to, vhost) if section.to else None
        retry = resolve_retry(section.retry, self._findings)
        if section.buffer and source and (reason := _why_no_buffer(source)):
            self._findings.warn(section.place_of("buffer"), f"`buffer` has no effect, since {reason}")
        template_fits = section.from_ and section.to and self._check_template(section.from_, section.to)
        if not source or not destination or not template_fits:
            return None
        return Shovel(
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

    def _check_template(self, source: FromSection, destination: ToSection) -> bool:
        """Whether the template can be rendered. This is judged even where an end's remote or vhost is not known."""
        if address := destination.path or destination.destination:
            template, place = Template(address.text), destination.place_of("path" if address.is_path else "destination")
        elif destination.template:
            template, place = destination.template, destination.place_of(destination.template.spelling.value)
        else:
            return True
        if _DOUBLED_BRACES.search(template.text):
            self._findings.warn(place, "doubled braces stand for themselves; a placeholder has one pair, as in `{key}`")
        if not source.patterns and not source.lacks(*SPELLINGS):
            return False
        try:
            KeyRenderer(template, [written.pattern for written in source.patterns])
        except BadValue as error:
            self._findings.error(place, str(error))
            return False
        return True


def _why_no_buffer(source: Source) -> str | None:
    if source.queue is not None:
        return "a shovel from a queue needs none; set limits on the queue"
    if source.remote and (source.stream or source.remote.kind not in ("crossdock", "amqp")):
        return "the messages wait at the remote; set limits there"
    return None
