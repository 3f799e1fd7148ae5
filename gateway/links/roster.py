"""The links that a route file asks for, and which of them another file leaves as they are."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from adapters.link.specs import Remote, SourceSpec
from gateway.links.ends import source_spec
from gateway.links.federation import flows
from gateway.routes.model import Routes, Shovel


class StoredNames(NamedTuple):
    """Those of a link that has been renamed. See `Shovel`."""

    first: str
    dedup: str
    absorbs: tuple[str, ...]


class Roster:
    def __init__(self, routes: Routes, stored: Mapping[str, StoredNames] | None = None) -> None:
        self.by_name = {name: [shovel] for name, shovel in routes.shovels.items()}
        self.by_name |= {name: list(flows(federation)) for name, federation in routes.federation.items()}
        for name, names in (stored or {}).items():
            self.by_name[name] = [_with_names(flow, flow.name.removeprefix(name), names) for flow in self.by_name[name]]
        self.shovels = [shovel for shovels in self.by_name.values() for shovel in shovels]
        self.remotes = {remote.name: remote for shovel in self.shovels for remote in remotes_of(shovel)}
        self.sources: dict[str, list[SourceSpec]] = defaultdict(list)  # by remote
        for shovel in self.shovels:
            if shovel.source.remote is not None:
                self.sources[shovel.source.remote.name].append(source_spec(shovel))

    def connection(self, name: str) -> tuple[Remote, dict[str, SourceSpec]]:
        """All that goes into the connection to a remote. An MQTT session is made for all its subscriptions at once."""
        remote = self.remotes[name]
        return remote, {spec.link: spec for spec in self.sources.get(name, ())} if remote.kind == "mqtt" else {}

    def lasting_remotes(self, new: "Roster") -> set[str]:
        return {name for name in self.remotes.keys() & new.remotes if self.connection(name) == new.connection(name)}

    def lasting_links(self, new: "Roster") -> set[str]:
        remotes = self.lasting_remotes(new)
        return {
            name
            for name, shovels in self.by_name.items()
            if _unpaused(shovels) == _unpaused(new.by_name.get(name, []))
            and all(remote.name in remotes for shovel in shovels for remote in remotes_of(shovel))
        }


def remotes_of(shovel: Shovel) -> list[Remote]:
    return [end.remote for end in (shovel.source, shovel.destination) if end.remote is not None]


def _unpaused(shovels: list[Shovel]) -> list[Shovel]:
    return [replace(shovel, paused=False) for shovel in shovels]


def _with_names(flow: Shovel, suffix: str, names: StoredNames) -> Shovel:
    """The flow for a federated queue's replies has a suffix."""
    absorbs = tuple(name + suffix for name in names.absorbs)
    return replace(flow, first_name=names.first + suffix, dedup_name=names.dedup + suffix, absorbs=absorbs)
