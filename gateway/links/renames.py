"""Lets a link take over from its former name, and remembers the links that have left the route file.

Nothing can be renamed at another broker. So a link has a lasting name, which it never changes, for what it keeps at
remotes and for its ledger. Only its queues and claims at this site follow the name in the file.
"""

from collections.abc import Iterator
from itertools import count
from typing import Final, NamedTuple

from msgspec import Struct, msgpack

from adapters.ends.federated import reply_link
from adapters.ends.held_queue import held_name
from adapters.ends.local import buffer_name, claimant_name
from adapters.ends.specs import DestinationType
from broker.claims import REPLAY_CLAIMANT
from broker.core import Broker
from broker.deadletter import PARKED_SUFFIX
from broker.renaming import merge, rename_claimant, rename_queue
from gateway.links.replays import REPLAY_SUFFIX
from gateway.links.roster import Roster, remotes_of
from gateway.links.status import Tallies
from gateway.routes.model import Routes, Shovel

_KIND: Final = "link name"


class KnownLink(Struct):
    lasting_name: str
    took_over: str = ""  # from this name
    federates_with: str = ""  # a remote
    collects_at: str = ""  # the remote, of another kind, at which something that it made collects its messages
    source: str = ""  # what it copies there
    is_gone: bool = False


class Takeover(NamedTuple):
    old: str
    new: str
    keeps_own_name: bool  # it has run under the new name, and the old one has nothing that it needs


class Renames:
    """Call `roster` for a route file, await `prepare`, and in the same step of the loop call `apply`."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.tallies = Tallies(broker)
        stored = broker.recall(_KIND).items()
        self.known = {name.decode(): msgpack.decode(value, type=KnownLink) for name, value in stored}

    def roster(self, routes: Routes) -> Roster:
        plain = Roster(routes)
        lasting = {name: self.known[name].lasting_name for name in plain.by_name if name in self.known}
        for old, new, keeps_own_name in self.takeovers(plain):
            lasting[new] = self._lasting_name(new if keeps_own_name else old)
        taken = {*lasting.values(), *(link.lasting_name for link in self.known.values())}
        for name in plain.by_name.keys() - lasting:
            if name in taken:  # a renamed link has kept it
                lasting[name] = next(
                    other for n in count(2) if (other := f"{name}-{n}") not in {*taken, *plain.by_name}
                )
        return Roster(routes, {name: first for name, first in lasting.items() if first != name})

    def takeovers(self, roster: Roster) -> list[Takeover]:
        found = []
        for name, (shovel, *_) in roster.by_name.items():
            old = next((old for old in self._former_names(name, shovel) if old not in roster.by_name), None)
            if old is None or (name in self.known and self.known[name].took_over == old and old not in self.known):
                continue
            has_run = self._has_run(name)
            if self._has_run(old) or not has_run:
                moves_here = shovel.source.remote is None and shovel.source.queue and shovel.source.share is None
                found.append(Takeover(old, name, has_run and bool(moves_here)))
        return found

    async def prepare(self, roster: Roster) -> None:
        """Where `was` comes late, both names may have queues. The links must stand still."""
        pairs = [
            (vhost.queues[new], vhost.queues[old])
            for takeover in self.takeovers(roster)
            for old, new in _queue_names(takeover)
            for vhost in self._broker.vhosts.values()
            if old in vhost.queues and new in vhost.queues
        ]
        await merge(self._broker.context, pairs)

    def apply(self, roster: Roster) -> list[Takeover]:
        """Before the links' queues are declared."""
        takeovers = self.takeovers(roster)
        for takeover in takeovers:
            self._take_over(takeover)
        took_over = {takeover.new: takeover.old for takeover in takeovers}
        for name, (shovel, *_) in roster.by_name.items():
            before = self.known.get(name)
            self._set(name, _described(shovel, took_over.get(name) or (before.took_over if before else "")))
        for name, link in self.known.items():
            if name not in roster.by_name and not link.is_gone:
                link.is_gone = True
                self._save(name)
        return takeovers

    def forget_remote_part(self, name: str) -> None:
        """The operator knows what this link, which has gone, left at its remote."""
        self.known[name].collects_at = ""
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
        if any(link.lasting_name == name for link in self.known.values()):
            return False
        has_buffer = any(buffer_name("", name) in vhost.queues for vhost in self._broker.vhosts.values())
        return has_buffer or self.tallies.has(name)

    def _lasting_name(self, name: str) -> str:
        return self.known[name].lasting_name if name in self.known else name

    def _take_over(self, takeover: Takeover) -> None:
        old, new, keeps_own_name = takeover
        for vhost in self._broker.vhosts.values():
            for old_queue, new_queue in _queue_names(takeover):
                if old_queue in vhost.queues and new_queue not in vhost.streams:
                    if new_queue in vhost.queues:  # `prepare` has emptied it
                        vhost.federation.close_feed(new_queue)
                        vhost.delete_queue(vhost.queues[new_queue])
                    rename_queue(self._broker.context, vhost, old_queue, new_queue)
            for before, after in () if keeps_own_name else _flow_names(takeover):
                for prefix in ("", REPLAY_CLAIMANT):
                    rename_claimant(vhost, prefix + claimant_name("", before), prefix + claimant_name("", after))
        if self._has_run(new):
            names = self._lasting_name(old), self._lasting_name(new)
            self.tallies.move(*(names if keeps_own_name else names[::-1]))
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


def _described(shovel: Shovel, took_over: str) -> KnownLink:
    link, source = KnownLink(shovel.lasting_name, took_over), shovel.source
    if shovel.federating is not None:
        link.federates_with = remotes_of(shovel)[0].name
    if source.remote is not None and _collects(shovel):
        link.collects_at = source.remote.name
        link.source = repr((source.exchange, source.stream, source.destination, [p.text for p in source.patterns]))
    return link


def _collects(shovel: Shovel) -> bool:
    """Another site stops collecting by itself, and says what is left. So does an MQTT session that goes on."""
    source = shovel.source
    match source.remote and source.remote.kind:
        case "amqp":
            return source.exchange is not None
        case "nats":
            return source.stream is not None
        case "stomp":
            is_named_so = (source.destination or "").startswith(("/topic/", "/exchange/"))
            return is_named_so or source.destination_type is DestinationType.TOPIC
    return False


def _flow_names(takeover: Takeover) -> list[tuple[str, str]]:
    return [(takeover.old, takeover.new), (reply_link(takeover.old), reply_link(takeover.new))]


def _queue_names(takeover: Takeover) -> Iterator[tuple[str, str]]:
    for old, new in _flow_names(takeover):
        yield buffer_name("", old), buffer_name("", new)
        yield held_name(old), held_name(new)
        for suffix in (PARKED_SUFFIX, REPLAY_SUFFIX, f"{REPLAY_SUFFIX}-in", f"{REPLAY_SUFFIX}-out"):
            yield old + suffix, new + suffix
