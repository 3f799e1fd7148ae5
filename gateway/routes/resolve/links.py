"""What shovels and federation have in common: the rules for a name, `was`, and their shared settings."""

from typing import Any

from broker.model.names import PARKED_SUFFIX, RESERVED, buffer_name
from broker.model.settings import DedupSettings, QueueSettings
from gateway.routes.model import MAX_NAME_BYTES, Retry
from gateway.routes.problems import Findings, Position, quote
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.topology import resolve_dedup
from gateway.routes.schema.sections import BufferSection, LinkSection, RetrySection
from gateway.routes.yaml.tree import Scalar


def check_link_name(name: str, place: Position, pulling_site: str | None, names: Names) -> None:
    """`pulling_site` is this site's name, if the link may have a buffer at a remote."""
    if f"{name}.".startswith(RESERVED):
        names.findings.error(place, f"this link's queues would start with `{RESERVED}`, which is reserved")
    longest = buffer_name(pulling_site, "NAME") if pulling_site else "NAME" + PARKED_SUFFIX
    room = MAX_NAME_BYTES - len(longest) + len("NAME")
    if len(name.encode()) > room:
        cause = f"this name may have {max(room, 0)} bytes, for the queue {quote(longest)} to fit in {MAX_NAME_BYTES}"
        names.findings.error(place, cause)
    for vhost in names.vhosts.values():
        if declared := vhost.queues.get(buffer_name("", name)) or vhost.streams.get(buffer_name("", name)):
            names.check_not_a_buffer(declared[0])


def link_settings(section: LinkSection, findings: Findings) -> dict[str, Any]:
    """The fields that a `Shovel` and a `Federation` both have."""
    return {
        "retry": _retry(section.retry, findings),
        "dedup": resolve_dedup(section.dedup, DedupSettings()),
        "buffer": _buffer(section.buffer),
        "window": section.window,
        "paused": section.paused,
        "rate": section.rate,
    }


def _retry(section: RetrySection | None, findings: Findings) -> Retry:
    default = Retry()
    if section is None:
        return default
    # A default gives way to the one bound that is written.
    first = section.first / 1000 if section.first else None
    longest = section.max / 1000 if section.max else max(default.max, first or 0)
    if first and first > longest:
        findings.error(section.place_of("first"), "`first` cannot be longer than `max`")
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


def former_names(names: Names) -> dict[str, str]:
    """By link."""
    links = names.entries_of_links()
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
