"""Finds shovels whose messages come back by federation, or by another site's shovels.

Federation alone cannot circle, but a shovel starts a new tour. The message is then delivered again where it set out,
and only the shovel's own rule stops it there.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final

from broker.model.message import Message
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import common_part, steps_of
from gateway.cli.explain.files import SiteFile
from gateway.cli.explain.network import Flow, Network
from gateway.cli.explain.steps import CannotExplain, Result, Step, text_of
from gateway.cli.explain.walk import follow
from gateway.routes.problems import Diagnostic, printable, quote

_KEYS_TRIED: Final = 16  # for each shovel


def cycles_between(network: Network, files: Sequence[SiteFile]) -> list[tuple[SiteFile, Diagnostic]]:
    by_site = {file.routes.site: file for file in files}
    found = []
    reported: set[frozenset[tuple[str, str]]] = set()
    patterns = dict.fromkeys(each.binding_key for flow in network.flows for each in flow.shovel.source.patterns)
    for flow in network.flows:
        if flow.shovel.federating or flow.shovel.source.share or flow.refusal or flow.start.routes is None:
            continue
        tried = (_way_back(network, flow, key) for key in _sample_keys(flow, list(patterns)))
        links = next(filter(None, tried), [])
        members = frozenset((link.site, link.name) for link in links)
        # One file's own shovels are judged by the loader.
        is_news = any(
            link.site != flow.owner.name or link.name not in by_site[link.site].routes.shovels for link in links
        )
        if is_news and members not in reported:
            reported.add(members)
            way = " -> ".join(f"{link.kind.value} {quote(link.name)} of {link.site}" for link in links)
            key = quote(text_of(links[0].key))
            cause = f"a message with the key {key} comes back to {flow.start.name}, and is delivered again: {way}"
            file = by_site[flow.owner.name]
            found.append((file, Diagnostic(file.shovels[flow.shovel.name], printable(cause), is_warning=True)))
    return found


def _sample_keys(flow: Flow, patterns: Sequence[bytes]) -> list[bytes]:
    """Keys that the shovel takes: any, and those that another link is particular about."""
    own = [steps_of(pattern.binding_key) for pattern in flow.shovel.source.patterns] or [[REST]]
    parts = (common_part(ours, steps_of(theirs)) for theirs in (REST, *patterns) for ours in own)
    keys = (b".".join(b"x" if step in (ONE, REST) else step for step in part) for part in parts if part is not None)
    return list(dict.fromkeys(key.replace(LITERAL, b"") for key in keys))[:_KEYS_TRIED]


def _way_back(network: Network, flow: Flow, key: bytes) -> list[Step]:
    source = flow.shovel.source
    name = source.queue or source.stream
    message = Message("", name.encode(), b"body") if name else Message(source.exchange or "", key, b"body")
    with suppress(CannotExplain):
        root = follow(network, flow.start, flow.start.broker.connect_site(source.vhost), message)
        for link in root.walk():
            if link.is_link and (link.site, link.name) == (flow.owner.name, flow.shovel.name) and link.parent:
                return next(_returns(link, link.parent), [])
    return []


def _returns(link: Step, start: Step) -> Iterator[list[Step]]:
    """With another key, it is taken for a message that was meant to come back."""
    for step in link.walk():
        is_there = all(getattr(step, part) == getattr(start, part) for part in ("kind", "site", "vhost", "name", "key"))
        if is_there and step.result not in (Result.REPEAT, Result.REFUSED):
            way = step.way()
            yield [each for each in way[way.index(link) :] if each.is_link]
