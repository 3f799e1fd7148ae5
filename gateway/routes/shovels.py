"""Resolves shovels."""

import re
from collections.abc import Mapping
from typing import Final

from adapters.ends.specs import Remote
from broker.definitions import DedupSettings, QueueSettings
from gateway.routes.ends import EndResolver
from gateway.routes.model import MAX_NAME_BYTES, Retry, Shovel, Source, Template
from gateway.routes.names import Names
from gateway.routes.problems import BadValue, quote
from gateway.routes.schema import BufferSection, FromSection, RetrySection, ShovelSection, ToSection
from gateway.routes.template import KeyRenderer
from gateway.routes.topology import RESERVED_PREFIX, SPELLINGS, resolve_dedup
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
        self._check_name(name, section)
        source = self._ends.source(section.from_, vhost) if section.from_ else None
        destination = self._ends.destination(section.to, vhost) if section.to else None
        retry = self._retry(section.retry)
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
            buffer=_buffer(section.buffer),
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

    def _check_name(self, name: Scalar, section: ShovelSection) -> None:
        if f"{name.text}.".startswith(RESERVED_PREFIX):
            cause = f"this shovel's queues would start with `{RESERVED_PREFIX}`, which is reserved"
            self._findings.error(name.place, cause)
        is_pulled = section.from_ is not None and section.from_.has("remote")
        longest = f"crossdock.{self._site}.NAME" if is_pulled else "NAME.parked"
        room = MAX_NAME_BYTES - len(longest) + len("NAME")
        if len(name.text.encode()) > room:
            cause = (
                f"this name may have {max(room, 0)} bytes, for the queue {quote(longest)} to fit in {MAX_NAME_BYTES}"
            )
            self._findings.error(name.place, cause)
        for vhost in self._names.vhosts.values():
            if declared := vhost.queues.get(f"{name.text}.buffer"):
                self._ends.check_not_a_buffer(declared[0])

    def _retry(self, section: RetrySection | None) -> Retry:
        default = Retry()
        if section is None:
            return default
        # A default gives way to the one bound that is written.
        first = section.first / 1000 if section.first else None
        longest = section.max / 1000 if section.max else max(default.max, first or 0)
        if first and first > longest:
            self._findings.error(section.place_of("first"), "`first` cannot be longer than `max`")
        return Retry(first or min(default.first, longest), longest, section.attempts)


def _why_no_buffer(source: Source) -> str | None:
    if source.queue is not None:
        return "a shovel from a queue needs none; set limits on the queue"
    if source.remote and (source.stream or source.remote.kind not in ("crossdock", "amqp")):
        return "the messages wait at the remote; set limits there"
    return None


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
