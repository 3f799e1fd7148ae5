"""Lets a link take over from its former name, and remembers the links that have left the route file.

Nothing can be renamed at another broker. So a link has a lasting name, which it never changes, for what it keeps at
remotes and for its state. Only its queues and claims at this site follow the name in the file.
"""

from collections.abc import Iterator
from itertools import count
from typing import Final, NamedTuple

from msgspec import Struct, field, msgpack

from adapters.kinds import kind_of
from adapters.link.descriptor import RemoteKind
from adapters.link.local.federated import reply_link
from adapters.site.frames import MOST_ABSORBED
from broker.api import Broker
from broker.model.names import PARKING_SUFFIXES, REPLAY_CLAIMANT, buffer_name, claimant_name, held_name
from gateway.links.plan import LinkPlan, StoredNames, remotes_of
from gateway.links.state import StoredCounters
from gateway.routes.model import Routes, Shovel, ShovelSource

_KIND: Final = "link name"


class KnownLink(Struct):
    """What is stored of a link under its name in the route file."""

    lasting_name: str  # at remotes
    state_name: str = field(name="ledger_name")  # of its counts and dedup ids. It differs only where `was` came late.
    absorbs: tuple[str, ...] = ()  # see `Shovel`
    took_over: str = ""  # from this name
    federates_with: str = ""  # a remote
    collects_at: str = ""  # the remote, of another kind, at which something that it made collects its messages
    route: str = ""  # its two ends, if it keeps a place at its source that another name would not have
    is_gone: bool = False
    abandoned: str = ""  # the lasting name that it had until `was` came, under which it collects there too


class Takeover(NamedTuple):
    """One link's change of name."""

    old: str
    new: str
    is_late: bool  # it has run under the new name
    keeps_own_name: bool  # as its lasting name, since the old one has nothing that cannot be brought over


class Renames:
    """Carries a link's queues and state over to its new name.

    Call `plan` for a route file, await `prepare`, and in the same step of the loop call `apply`.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.stored_counters = StoredCounters(broker)
        stored = broker.recall(_KIND).items()
        self.known = {name.decode(): msgpack.decode(value, type=KnownLink) for name, value in stored}

    def plan(self, routes: Routes) -> LinkPlan:
        plain = LinkPlan(routes)
        stored = {name: self._names(name) for name in plain.by_name if name in self.known}
        for old, new, is_late, keeps_own_name in self.takeovers(plain):
            former, own = self._names(old), self._names(new)
            if keeps_own_name:
                stored[new] = own._replace(absorbs=(former.first, *former.absorbs, *own.absorbs)[:MOST_ABSORBED])
            else:
                stored[new] = former._replace(dedup=own.dedup) if is_late else former
        every = [*stored.values(), *map(self._names, self.known)]
        taken = {name for names in every for name in (names.first, names.dedup, *names.absorbs)}
        for name in (plain.by_name.keys() - stored) & taken:  # a renamed link has kept it
            free = next(other for n in count(2) if (other := f"{name}-{n}") not in taken and other not in plain.by_name)
            stored[name] = StoredNames(free, free, ())
        return LinkPlan(routes, {name: names for name, names in stored.items() if names != (name, name, ())})

    def takeovers(self, plan: LinkPlan) -> list[Takeover]:
        found = []
        for name, flows in plan.by_name.items():
            old = next((old for old in self._former_names(name, flows[0]) if old not in plan.by_name), None)
            if old is None or (name in self.known and self.known[name].took_over == old and old not in self.known):
                continue
            has_run = self._has_run(name)
            if self._has_run(old) or not has_run:
                found.append(Takeover(old, name, has_run, has_run and any(map(_can_do_without, flows))))
        return found

    async def prepare(self, plan: LinkPlan) -> None:
        """Where `was` comes late, both names may have queues. The links must stand still."""
        pairs = [(new, old) for takeover in self.takeovers(plan) for old, new in _queue_names(takeover)]
        await self._broker.merge_queues(pairs)

    def apply(self, plan: LinkPlan) -> list[Takeover]:
        """Before the links' queues are declared."""
        takeovers = self.takeovers(plan)
        by_name = {takeover.new: takeover for takeover in takeovers}
        for takeover in takeovers:
            self._take_over(takeover)
        for name, flows in plan.by_name.items():
            shovel = next((flow for flow in flows if flow.name == name), flows[0])  # and not that of its replies
            link, before = _described(shovel), self.known.get(name)
            if before is not None:
                link.took_over, link.abandoned = before.took_over, before.abandoned
            if name in by_name:
                link.took_over = by_name[name].old
                if by_name[name].is_late and link.collects_at and link.lasting_name != self._names(name).first:
                    link.abandoned = self._names(name).first
            self._set(name, link)
        for name, link in self.known.items():
            if name not in plan.by_name and not link.is_gone:
                link.is_gone = True
                self._save(name)
        return takeovers

    def dismiss(self, name: str) -> None:
        """The operator knows what this link has left behind."""
        link = self.known[name]
        link.abandoned = ""
        if link.is_gone:
            link.collects_at = link.route = ""
        self._save(name)

    def _former_names(self, name: str, shovel: Shovel) -> Iterator[str]:
        """A federation's link gains or loses its remote's name when its entry gains or loses other remotes."""
        if shovel.federating is not None:
            remote, base = remotes_of(shovel)[0].name, shovel.was or name
            for other in {base.removesuffix(f".{remote}"), f"{base}.{remote}"} - {name}:
                if other in self.known and self.known[other].federates_with == remote:
                    yield other
        if shovel.was is not None:
            yield shovel.was

    def _has_run(self, name: str) -> bool:
        """A store of an earlier version lists no links, but has their counts and queues."""
        if name in self.known:
            return True
        if any(name in (link.lasting_name, link.state_name, *link.absorbs) for link in self.known.values()):
            return False
        has_buffer = any(admin.has_queue(buffer_name("", name)) for admin in self._broker.admins())
        return has_buffer or self.stored_counters.has(name)

    def _names(self, name: str) -> StoredNames:
        link = self.known.get(name) or KnownLink(name, name)
        return StoredNames(link.lasting_name, link.state_name, link.absorbs)

    def _take_over(self, takeover: Takeover) -> None:
        old, new, is_late, keeps_own_name = takeover
        for admin in self._broker.admins():
            for old_queue, new_queue in _queue_names(takeover):
                admin.rename_queue(old_queue, new_queue)  # `prepare` has emptied any queue of the new name
            for before, after in () if keeps_own_name else _flow_names(takeover):
                for prefix in ("", REPLAY_CLAIMANT):
                    admin.rename_claimant(prefix + claimant_name("", before), prefix + claimant_name("", after))
        if is_late:
            self.stored_counters.move(self._names(old).dedup, self._names(new).dedup)
        self._set(old, None)

    def _set(self, name: str, link: KnownLink | None) -> None:
        if self.known.get(name) != link:
            if link is None:
                del self.known[name]
            else:
                self.known[name] = link
            self._save(name)

    def _save(self, name: str) -> None:
        self._broker.remember(
            _KIND, name.encode(), lambda: msgpack.encode(self.known[name]) if name in self.known else None
        )


def _described(shovel: Shovel) -> KnownLink:
    source, to = shovel.source, shovel.destination
    link = KnownLink(shovel.lasting_name, shovel.dedup_name or shovel.name, shovel.absorbs)
    if shovel.federating is not None:
        link.federates_with = remotes_of(shovel)[0].name
    if source.remote is not None and _keeps_collecting(kind_of(source.remote), source):
        link.collects_at = source.remote.name
    if link.collects_at or source.stream is not None:
        ends = [
            (end.remote and end.remote.name, end.vhost, end.queue, end.exchange, end.stream) for end in (source, to)
        ]
        selection = (
            source.address and source.address.text,
            [pattern.text for pattern in source.patterns],
            source.start.at,
            source.start.value_ms,
        )
        link.route = repr((ends, selection))
    return link


def _can_do_without(flow: Shovel) -> bool:
    """Its former lasting name. A queue has no place for each reader, and another site can join two buffers."""
    source = flow.source
    if source.queue is not None:
        return source.share is None
    is_reply_flow = flow.federating is not None and flow.federating.only_replies
    return source.remote is not None and kind_of(source.remote).is_site and source.stream is None and not is_reply_flow


def _keeps_collecting(kind: RemoteKind, source: ShovelSource) -> bool:
    """Another site stops collecting by itself, and says what is left. So does a shared session that goes on."""
    return kind.collects(source) and not kind.is_site and not kind.shares_session


def _flow_names(takeover: Takeover) -> list[tuple[str, str]]:
    return [(takeover.old, takeover.new), (reply_link(takeover.old), reply_link(takeover.new))]


def _queue_names(takeover: Takeover) -> Iterator[tuple[str, str]]:
    for old, new in _flow_names(takeover):
        yield buffer_name("", old), buffer_name("", new)
        yield held_name(old), held_name(new)
        for suffix in PARKING_SUFFIXES:
            yield old + suffix, new + suffix
