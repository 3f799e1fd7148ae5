"""The links that a route file asks for, and which of them another file leaves as they are."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final, NamedTuple

from adapters.kinds import kind_of
from adapters.link.local.federated import reply_link
from adapters.link.specs import Remote, SourceSpec
from broker.inspect.turns import WORKED, gathered
from broker.model.settings import Federating
from gateway.links.factory import source_spec
from gateway.routes.model import Direction, Federation, Routes, Shovel, ShovelDestination, ShovelSource, Unroutable

# Replies keep their own exchange. This one is on every site, and so can lend its name to their flow.
_REPLY_EXCHANGE: Final = "amq.direct"


def flows(federation: Federation) -> Iterator[Shovel]:
    """A federation as one shovel for each direction, and those that carry its replies back.

    Another kind of broker can take replies, but cannot send them.
    """
    directions = {True: federation.direction is not Direction.PULL, False: federation.direction is not Direction.PUSH}
    patterns = tuple(pattern.binding_key for pattern in federation.patterns)
    for is_outbound, is_asked_for in directions.items():
        if is_asked_for:
            yield _flow(federation, is_outbound, Federating(patterns, federation.max_hops))
        if not kind_of(federation.remote).is_site and not is_outbound:
            continue
        if federation.queue is None and not is_asked_for:
            yield _flow(federation, is_outbound, Federating(only_replies=True))
        elif federation.queue is not None and directions[not is_outbound]:
            name = reply_link(federation.name)
            replies = replace(federation, name=name, queue=None, exchange=_REPLY_EXCHANGE, remote_name=_REPLY_EXCHANGE)
            yield _flow(replies, is_outbound, Federating(only_replies=True))


def _flow(federation: Federation, is_outbound: bool, options: Federating) -> Shovel:
    remote, is_queue, name = federation.remote, federation.queue is not None, federation.remote_name
    here = ShovelSource(None, federation.vhost, federation.queue, federation.exchange)
    there = ShovelSource(remote, remote.urls[0].vhost, name if is_queue else None, None if is_queue else name)
    source, to = (here, there) if is_outbound else (there, here)
    return Shovel(
        name=federation.name,
        vhost=federation.vhost,
        source=replace(source, patterns=federation.patterns),
        # Unroutable here means that a binding went while the message was on its way.
        destination=ShovelDestination(to.remote, to.vhost, to.queue, to.exchange, unroutable=Unroutable.DROP),
        retry=federation.retry,
        dedup=None if options.only_replies else federation.dedup,
        buffer=federation.buffer,
        window=federation.window,
        priority=federation.priority,
        keep_delivered=federation.keep_delivered,
        paused=federation.paused,
        rate=federation.rate,
        federating=options,
        was=federation.was,
    )


class StoredNames(NamedTuple):
    """The names in the store of a link that has been renamed. See `Shovel`."""

    first: str
    dedup: str
    absorbs: tuple[str, ...]


class LinkPlan:
    """The links of one route file, each as one shovel or as the flows of a federation."""

    def __init__(self, routes: Routes, stored: Mapping[str, StoredNames] | None = None) -> None:
        self.by_name = {name: [shovel] for name, shovel in routes.shovels.items()}
        self.by_name |= {name: list(flows(federation)) for name, federation in routes.federation.items()}
        for name, names in (stored or {}).items():
            self.by_name[name] = [_with_names(flow, flow.name.removeprefix(name), names) for flow in self.by_name[name]]
        self.shovels = [shovel for shovels in self.by_name.values() for shovel in shovels]
        self.remotes = {remote.name: remote for shovel in self.shovels for remote in remotes_of(shovel)}
        self.sources: dict[str, list[SourceSpec]] = defaultdict(list)  # by remote, unless that is a site
        for shovel in self.shovels:
            if shovel.source.remote is not None and not kind_of(shovel.source.remote).is_site:
                self.sources[shovel.source.remote.name].append(source_spec(shovel))

    def connection(self, name: str) -> tuple[Remote, dict[str, SourceSpec]]:
        """All that goes into the connection to a remote. A shared session is made for all its sources at once."""
        remote = self.remotes[name]
        shared = self.sources.get(name, ()) if kind_of(remote).shares_session else ()
        return remote, {spec.link: spec for spec in shared}

    def lasting_remotes(self, new: "LinkPlan") -> set[str]:
        return {name for name in self.remotes.keys() & new.remotes if self.connection(name) == new.connection(name)}

    async def lasting_links(self, new: "LinkPlan") -> set[str]:
        remotes = self.lasting_remotes(new)

        def lasts(old: list[Shovel], now: list[Shovel]) -> bool:
            is_same = old == now or _unpaused(old) == _unpaused(now)
            return is_same and all(remote.name in remotes for shovel in old for remote in remotes_of(shovel))

        names = (name if lasts(old, new.by_name.get(name, [])) else None for name, old in self.by_name.items())
        return set(await gathered(names, WORKED))


def remotes_of(shovel: Shovel) -> list[Remote]:
    return [end.remote for end in (shovel.source, shovel.destination) if end.remote is not None]


def _unpaused(shovels: list[Shovel]) -> list[Shovel]:
    return [replace(shovel, paused=False) for shovel in shovels]


def _with_names(flow: Shovel, suffix: str, names: StoredNames) -> Shovel:
    """The flow for a federated queue's replies has a suffix."""
    absorbs = tuple(name + suffix for name in names.absorbs)
    return replace(flow, first_name=names.first + suffix, dedup_name=names.dedup + suffix, absorbs=absorbs)
