"""Resolves shovels."""

import re
from collections.abc import Mapping
from typing import Final

from adapters.ends.specs import Remote
from broker.definitions import BUILT_IN_EXCHANGES, TOPIC_EXCHANGE, DedupSettings, ExchangeType, QueueSettings
from gateway.routes.model import (
    MAX_NAME_BYTES,
    Destination,
    Retry,
    Shovel,
    Source,
    Template,
    Unroutable,
)
from gateway.routes.names import Names
from gateway.routes.problems import BadValue, quote
from gateway.routes.schema import BufferSection, FromSection, RetrySection, ShovelSection, ToSection
from gateway.routes.template import KeyRenderer
from gateway.routes.topology import (
    RESERVED_PREFIX,
    SPELLINGS,
    check_not_reserved,
    check_one_spelling,
    resolve_dedup,
    resolve_patterns,
)
from gateway.routes.tree import Scalar
from gateway.routes.unbuilt import UNBUILT

# How other template languages spell a placeholder. Here it would give every message the same key.
_DOUBLED_BRACES: Final = re.compile(r"(?<!\{)\{\{ *(?:key|site|[0-9]+) *\}\}")


class ShovelResolver:
    def __init__(self, site: str, remotes: Mapping[str, Remote], names: Names) -> None:
        self._site = site
        self._remotes = remotes
        self._names = names
        self._findings = names.findings

    def resolve(self, name: Scalar, section: ShovelSection, vhost: str) -> Shovel | None:
        """None if an end is unusable, for a reason that is reported."""
        for end in filter(section.lacks, ("from", "to")):
            self._findings.error(name.place, f"the shovel {name.shown} needs `{end}`")
        self._check_name(name, section)
        source = self._source(section.from_, vhost) if section.from_ else None
        destination = self._destination(section.to, vhost) if section.to else None
        retry = self._retry(section.retry)
        if section.from_ and section.from_.has("queue") and section.buffer:
            cause = "`buffer` has no effect, since a shovel from a queue needs none; set limits on the queue"
            self._findings.warn(section.place_of("buffer"), cause)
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
        )

    def _check_template(self, source: FromSection, destination: ToSection) -> bool:
        """Whether the template can be rendered. This is judged even where an end's remote or vhost is not known."""
        if (template := destination.template) is None:
            return True
        place = destination.place_of(template.spelling.value)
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
                self._check_not_a_buffer(declared[0])

    def _check_not_a_buffer(self, queue: Scalar) -> None:
        shovel, _, suffix = queue.text.rpartition(".")
        if suffix == "buffer" and shovel in self._names.shovels:
            self._findings.error(queue.place, f"{queue.shown} is kept for the buffer of the shovel {quote(shovel)}")

    def _locate(self, end: FromSection | ToSection, home: str) -> tuple[Remote | None, str] | None:
        """The end's remote and vhost, or None if they are not known."""
        if end.has("remote"):
            if end.has("vhost"):
                cause = "`vhost` is for an end at this site; a remote's vhost is the path of its URL"
                self._findings.error(end.place_of("vhost"), cause)
            if not end.remote:
                return None
            self._names.check_remote(end.remote)
            remote = self._remotes.get(end.remote.text)
            return (remote, remote.urls[0].vhost) if remote else None
        if end.queue:
            self._check_not_a_buffer(end.queue)
        if end.vhost:
            self._names.check_vhost(end.vhost)
        vhost = self._names.vhosts.get(end.vhost.text if end.vhost else home)
        if vhost is None or (end.has("vhost") and not end.vhost):
            return None
        if end.exchange and self._names.lacks_exchange(end.exchange, vhost):
            if end.exchange.text.startswith(RESERVED_PREFIX):  # no client can declare it either
                self._names.check_exchange(end.exchange, vhost)
            else:
                consequence = ", so the shovel waits until a client declares it"
                self._findings.warn(end.exchange.place, self._names.missing_exchange(end.exchange, vhost, consequence))
        return None, vhost.name

    def _target(self, end: FromSection | ToSection) -> tuple[str | None, str | None]:
        """The end's queue and exchange. At most one is set, and neither if the end is unusable."""
        if end.lacks("queue", "exchange", *SPELLINGS, *UNBUILT.get(end.kind, ())):
            cause = f"`{end.kind}` needs a `queue`, an `exchange`, or a `key`, `topic` or `subject`"
            self._findings.error(end.place, cause)
        if end.has("queue"):
            for other in filter(end.has, ("exchange", *SPELLINGS)):
                self._findings.error(end.place_of(other), f"`{other}` cannot stand beside `queue`; give one of them")
            if end.queue:
                check_not_reserved(end.queue, self._findings)
            return end.queue.text if end.queue else None, None
        if end.has("exchange"):
            return None, end.exchange.text if end.exchange else None
        return None, TOPIC_EXCHANGE if any(map(end.has, SPELLINGS)) else None

    def _source(self, end: FromSection, home: str) -> Source | None:
        location = self._locate(end, home)
        queue, exchange = self._target(end)
        exchange_type: ExchangeType | None = None
        if exchange is not None:
            exchange_type = BUILT_IN_EXCHANGES.get(exchange)
            if location and location[0] is None:
                exchange_type = self._names.vhosts[location[1]].type_of(exchange)
        patterns = resolve_patterns(end, exchange_type, self._findings)
        if not location or (queue is None and exchange is None) or (not patterns and not end.lacks(*SPELLINGS)):
            return None
        return Source(*location, queue, exchange, tuple(patterns))

    def _destination(self, end: ToSection, home: str) -> Destination | None:
        location = self._locate(end, home)
        queue, exchange = self._target(end)
        check_one_spelling(end, self._findings)
        template = end.template
        if not location or (queue is None and exchange is None) or (not template and not end.lacks(*SPELLINGS)):
            return None
        unroutable = end.unroutable or (Unroutable.DROP if exchange == TOPIC_EXCHANGE else Unroutable.PARK)
        return Destination(*location, queue, exchange, template or Template(), unroutable)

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
