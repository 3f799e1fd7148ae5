"""What `crossdock check` can find only with the files of several sites: cycles, and typos in the name of a queue.

Cycles are found by sending sample messages through the simulated sites. The loader has its own search for those within
one file, in `gateway/routes/resolve/cycles.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from broker.model.message import Message
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import common_part, steps_of
from gateway.cli.explain.files import SiteFile, read_files
from gateway.cli.explain.network import Flow, Network, network_of
from gateway.cli.explain.steps import CannotExplain, PathStep, StepResult, text_of
from gateway.cli.explain.walk import follow
from gateway.routes.problems import Diagnostic, one_typo_from, printable, quote

_KEYS_TRIED: Final = 16  # for each shovel


async def warnings_between(paths: Sequence[Path]) -> list[tuple[Path, Diagnostic]]:
    """Each with its file. There are none unless the files can be read as the sites of one network."""
    try:
        by_site = {file.routes.site: file for file in read_files(paths)}
    except CannotExplain:
        return []
    if not any(file.shovels for file in by_site.values()):
        return []
    warnings = []
    async with network_of([file.routes for file in by_site.values()], {}) as network:
        for flow, cause in (*_cycles(network, by_site), *_typos(network, by_site)):
            file = by_site[flow.owner.name]
            warnings.append((file.path, Diagnostic(file.shovels[flow.shovel.name], printable(cause), is_warning=True)))
    return warnings


def _typos(network: Network, by_site: Mapping[str, SiteFile]) -> Iterator[tuple[Flow, str]]:
    """The shovels whose queue at another site is one typo from a queue in that site's file."""
    for flow in network.flows:
        shovel, file = flow.shovel, by_site[flow.owner.name]
        for end, site in ((shovel.source, flow.start), (shovel.destination, flow.goal)):
            if end.remote is None or end.queue is None or site.routes is None or shovel.name not in file.shovels:
                continue
            declared = site.routes.vhosts[end.vhost].queues if end.vhost in site.routes.vhosts else {}
            if end.queue not in declared and (meant := one_typo_from(end.queue, declared)):
                yield flow, f"site {site.name} declares no queue {quote(end.queue)}; did you mean {quote(meant)}?"


def _cycles(network: Network, by_site: Mapping[str, SiteFile]) -> Iterator[tuple[Flow, str]]:
    """The shovels whose messages come back by federation, or by another site's shovels.

    Federation alone cannot circle, but a shovel publishes a message anew. It is then delivered again where it set out,
    and only the shovel's own rule stops it there.
    """
    reported: set[frozenset[tuple[str, str]]] = set()
    patterns = dict.fromkeys(each.binding_key for flow in network.flows for each in flow.shovel.source.patterns)
    for flow in network.flows:
        if flow.shovel.federating or flow.shovel.source.share or flow.refusal or flow.start.routes is None:
            continue
        tried = (_path_back(network, flow, key) for key in _sample_keys(flow, list(patterns)))
        links = next(filter(None, tried), [])
        members = frozenset((link.site, link.name) for link in links)
        # One file's own shovels are judged by the loader.
        is_news = any(
            link.site != flow.owner.name or link.name not in by_site[link.site].routes.shovels for link in links
        )
        if is_news and members not in reported:
            reported.add(members)
            path = " -> ".join(f"{link.kind.value} {quote(link.name)} of {link.site}" for link in links)
            key = quote(text_of(links[0].key))
            yield flow, f"a message with the key {key} comes back to {flow.start.name}, and is delivered again: {path}"


def _sample_keys(flow: Flow, patterns: Sequence[bytes]) -> list[bytes]:
    """Keys that the shovel takes: any, and those that another link is particular about."""
    own = [steps_of(pattern.binding_key) for pattern in flow.shovel.source.patterns] or [[REST]]
    parts = (common_part(ours, steps_of(theirs)) for theirs in (REST, *patterns) for ours in own)
    keys = (b".".join(b"x" if step in (ONE, REST) else step for step in part) for part in parts if part is not None)
    return list(dict.fromkeys(key.replace(LITERAL, b"") for key in keys))[:_KEYS_TRIED]


def _path_back(network: Network, flow: Flow, key: bytes) -> list[PathStep]:
    source = flow.shovel.source
    name = source.queue or source.stream
    message = Message("", name.encode(), b"body") if name else Message(source.exchange or "", key, b"body")
    with suppress(CannotExplain):
        root = follow(network, flow.start, flow.start.broker.connect_site(source.vhost), message)
        for link in root.walk():
            if link.is_link and (link.site, link.name) == (flow.owner.name, flow.shovel.name) and link.parent:
                return next(_returns(link, link.parent), [])
    return []


def _returns(link: PathStep, start: PathStep) -> Iterator[list[PathStep]]:
    """With another key, it is taken for a message that was meant to come back."""
    for step in link.walk():
        is_there = all(getattr(step, part) == getattr(start, part) for part in ("kind", "site", "vhost", "name", "key"))
        if is_there and step.result not in (StepResult.REPEAT, StepResult.REFUSED):
            path = step.path()
            yield [each for each in path[path.index(link) :] if each.is_link]
