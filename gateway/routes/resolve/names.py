"""The names that a route file declares, and references to them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TypeVar

from adapters.link.specs import Remote
from broker.model.names import RESERVED
from broker.model.settings import BUILT_IN_EXCHANGES, DEFAULT_VHOST, ExchangeType
from gateway.routes.model import DEFAULT_SITE
from gateway.routes.problems import one_typo_from, quote
from gateway.routes.resolve.remotes import resolve_remotes
from gateway.routes.schema.sections import (
    ExchangeSection,
    FederationSection,
    QueueSection,
    RouteFile,
    ShovelSection,
    StreamSection,
    VhostSection,
)
from gateway.routes.yaml.tree import Scalar, describe_earlier

T = TypeVar("T")


def share_name(shovel: str, remote: str) -> str:
    """A partitioned shovel's link to one of its remotes."""
    return f"{shovel}.{remote}"


def link_names(name: Scalar, section: FederationSection) -> dict[str, str]:
    """A federation's link to each of its remotes, by the remote's name."""
    remotes = dict.fromkeys(remote.text for remote in section.remote)
    return {remote: name.text if len(remotes) == 1 else f"{name.text}.{remote}" for remote in remotes}


@dataclass(slots=True)
class DeclaredVhost:
    """What the file declares in one vhost, as it is written."""

    name: str
    exchanges: dict[str, tuple[Scalar, ExchangeSection]] = field(default_factory=dict)
    queues: dict[str, tuple[Scalar, QueueSection]] = field(default_factory=dict)
    streams: dict[str, tuple[Scalar, StreamSection]] = field(default_factory=dict)
    knows_all_exchanges: bool = True

    def type_of(self, exchange: str) -> ExchangeType | None:
        if exchange in BUILT_IN_EXCHANGES:
            return BUILT_IN_EXCHANGES[exchange]
        return self.exchanges[exchange][1].type if exchange in self.exchanges else None


class Names:
    """All that the file declares by name, and the checks of references to it.

    Where a file or a section could not be read, a name that might be in it is not reported as missing.
    """

    def __init__(self, file: RouteFile, is_complete: bool) -> None:
        self.findings = file.findings
        self.is_complete = is_complete
        self.site = file.site.text if file.site else DEFAULT_SITE
        self.remotes = resolve_remotes(file)  # those that are usable
        self.vhosts: dict[str, DeclaredVhost] = {}
        self.shovels: dict[str, tuple[Scalar, ShovelSection]] = {}
        self.vhost_of_shovel: dict[str, str] = {}
        self.federation: list[tuple[Scalar, FederationSection, str]] = []  # each with its vhost
        self.links: dict[str, tuple[Scalar, str]] = {}  # each with the name of its entry, and what that is
        self._file = file
        self._remotes = {name.text for name in file.remotes or ()}
        self._users = {name.text for name in file.users or ()}
        self._add(DEFAULT_VHOST, file)
        for name, section in (file.vhosts or {}).items():
            self._add(name.text, section)
        self._name_links()
        self._check_held_names()

    def _add(self, name: str, section: VhostSection) -> None:
        vhost = self.vhosts.setdefault(name, DeclaredVhost(name))
        vhost.knows_all_exchanges &= self._knows_all(section, "exchanges")
        self._collect("exchange", section.exchanges, vhost.exchanges)
        self._collect("queue", section.queues, vhost.queues)
        self._collect("stream", section.streams, vhost.streams)
        self._collect("shovel", section.shovels, self.shovels)
        for shovel in section.shovels or ():
            self.vhost_of_shovel.setdefault(shovel.text, name)
        self.federation += ((link, entry, name) for link, entry in (section.federation or {}).items())

    def _knows_all(self, section: VhostSection, key: str) -> bool:
        return self.is_complete and (getattr(section, key) is not None or section.lacks(key))

    def _name_links(self) -> None:
        self.links = {text: (name, "shovel") for text, (name, _) in self.shovels.items()}
        more = [(name, "federation", link_names(name, section).values()) for name, section, _ in self.federation]
        for name, shovel in self.shovels.values():
            if shovel.to is not None and shovel.to.partition_by is not None:
                shares = {each.text: share_name(name.text, each.text) for each in shovel.to.remote}
                more.append((name, "shovel", shares.values()))
        for name, own_kind, links in more:
            for link in links:
                other, kind = self.links.setdefault(link, (name, own_kind))
                if other is not name:
                    earlier = describe_earlier(other.place, name.place)
                    self.findings.error(name.place, f"the link name {quote(link)} is taken by the {kind} {earlier}")

    def _check_held_names(self) -> None:
        """A link from a quorum queue may make the queue `NAME.held.buffer`."""
        for link, (name, _) in self.links.items():
            if link.endswith(".held") and (other := link.removesuffix(".held")) in self.links:
                self.findings.error(name.place, f"this link's buffer would have a name that {quote(other)} needs")

    def _collect(self, kind: str, entries: dict[Scalar, T] | None, into: dict[str, tuple[Scalar, T]]) -> None:
        for name, section in (entries or {}).items():
            if name.text in into:
                earlier = describe_earlier(into[name.text][0].place, name.place)
                self.findings.error(name.place, f"the {kind} {name.shown} is declared twice; the other is {earlier}")
            else:
                into[name.text] = name, section

    def check_not_a_buffer(self, queue: Scalar) -> None:
        link, _, suffix = queue.text.rpartition(".")
        link = link if link in self.links else link.removesuffix(".held")
        if suffix == "buffer" and link in self.links:
            owner = f"the {self.links[link][1]} {quote(link)}"
            self.findings.error(queue.place, f"{queue.shown} is kept for the buffer of {owner}")

    def check_link_queues(self) -> None:
        """A link makes a queue that is missing, so a typo would make one that nothing fills or reads."""
        wanted = [(section.queue, vhost) for _, section, vhost in self.federation]
        for text, (_, shovel) in self.shovels.items():
            for end in (shovel.from_, shovel.to):
                if end is not None and end.lacks("remote"):
                    wanted.append((end.queue, end.vhost.text if end.vhost else self.vhost_of_shovel[text]))
        for queue, vhost in wanted:
            declared = self.vhosts[vhost].queues if vhost in self.vhosts and self.is_complete else {}
            if queue and queue.text not in declared and (meant := one_typo_from(queue.text, declared)):
                cause = f"the queue {queue.shown} is not declared, so the link makes it; did you mean {quote(meant)}?"
                self.findings.warn(queue.place, cause)

    def remote(self, name: Scalar) -> Remote | None:
        """None if it is unusable or not declared."""
        if name.text not in self._remotes and self._knows_all(self._file, "remotes"):
            self.findings.error(name.place, self._missing("remote", name, self._remotes))
        return self.remotes.get(name.text)

    def user(self, name: Scalar | None) -> str | None:
        if name and name.text not in self._users and self._knows_all(self._file, "users"):
            self.findings.error(name.place, self._missing("user", name, self._users, " under `users`"))
        return name.text if name else None

    def check_vhost(self, name: Scalar) -> None:
        if name.text not in self.vhosts and self._knows_all(self._file, "vhosts"):
            self.findings.error(name.place, self._missing("vhost", name, self.vhosts))

    def check_exchange(self, name: Scalar, vhost: DeclaredVhost, link_kind: str = "") -> None:
        """For a link it is only a warning, if a client could declare the exchange."""
        if name.text in vhost.exchanges or name.text in BUILT_IN_EXCHANGES or not vhost.knows_all_exchanges:
            return
        tell, more = self.findings.error, "" if len(self.vhosts) == 1 else f" in the vhost {quote(vhost.name)}"
        if link_kind and not name.text.startswith(RESERVED):
            tell, more = self.findings.warn, f"{more}, so the {link_kind} waits until a client declares it"
        tell(name.place, self._missing("exchange", name, [*vhost.exchanges, *BUILT_IN_EXCHANGES], more))

    def _missing(self, kind: str, name: Scalar, choices: Collection[str], more: str = "") -> str:
        return f"the {kind} {name.shown} is not declared{more}{self.findings.hint(name.text, choices)}"
