"""The sites as cores in memory, and their links. The ends are the real ones, joined without a connection."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Final, Self, TypeVar

from adapters.kinds import kind_of
from adapters.link.contract import Delivery, DestinationInfo, EndLocation, LinkError, Nack, Pushback, SourceInfo
from adapters.link.control import Control, Greeting, InterestChange
from adapters.link.descriptor import RemoteKind, Routing
from adapters.link.local.factory import destination_here, source_here
from adapters.link.local.queue import LocalDestination, LocalSource
from adapters.link.local.stream import LocalStreamSource
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.link.steps import Step, Stop, run_steps
from adapters.site.remote.descriptor import SiteKind
from broker.api import Broker, LinkSession
from broker.inspect import views
from broker.model.errors import Reason, Refused
from broker.model.federation import EVERYTHING, InterestPath
from broker.model.identity import Credentials, Identity
from broker.model.names import buffer_name
from broker.model.settings import ExchangeSettings, ExchangeType, Limits
from broker.store.memory import MemoryStore
from gateway.auth.identity import identity_of
from gateway.cli.explain.files import UNKNOWN_WORD
from gateway.cli.explain.steps import CannotExplain
from gateway.links.factory import destination_spec, source_spec
from gateway.links.plan import flows
from gateway.links.rewrite import Rewriter, steps_of
from gateway.reload.declare import declare
from gateway.routes.model import Protocol, Routes, Shovel, ShovelDestination, ShovelSource, is_loopback
from gateway.routes.problems import did_you_mean, quote

_Spec = TypeVar("_Spec", SourceSpec, DestinationSpec)
_QUIET_TURNS: Final = 3  # a change of interest takes one turn of the loop through each site


class _NoLogins:
    async def identify(self, login: Credentials) -> Identity:
        raise Refused(Reason.LOGIN, "nobody logs in here")


@dataclass(eq=False)
class SimulatedSite:
    """A site as a core in memory.

    Without `routes`, it stands in for a broker or site that no file describes, and has only what links make.
    """

    name: str
    routes: Routes | None
    broker: Broker
    kind: RemoteKind
    assumed: set[tuple[str, str]] = field(default_factory=set)  # the vhost and name of exchanges that only a link names

    @classmethod
    async def open(cls, name: str, routes: Routes | None, kind: RemoteKind | None = None) -> Self:
        limits, vhosts = (routes.limits, list(routes.vhosts)) if routes else (Limits(), [])
        broker = await Broker.open(MemoryStore(), name, limits, vhosts, _NoLogins())
        if routes:
            declare(broker, routes)
        return cls(name, routes, broker, kind or SiteKind())

    @property
    def has_routing(self) -> bool:
        """Whether a message can be followed further inside it."""
        return self.kind.routing is not Routing.ADDRESSES

    def exchanges(self, vhost: str) -> list[str]:
        self.broker.admin(vhost)  # which makes the vhost, with its built-in exchanges
        return [view.name for view in views.exchanges(self.broker, vhost)]

    def assume_exchange(self, vhost: str, name: str) -> None:
        if name not in self.exchanges(vhost):
            self.broker.admin(vhost).define(name, ExchangeSettings(ExchangeType.TOPIC))
            self.assumed.add((vhost, name))

    def identity(self, user: str | None) -> Identity | None:
        """None where the file cannot tell its rights. Passwords are not compared."""
        routes = self.routes
        if routes is None or routes.is_open:
            return Identity(user or "")
        auth = routes.auth
        if user is None and auth.certificate:
            return None
        if (name := user or auth.anonymous) is None:
            raise Refused(Reason.LOGIN, f"{self.name} needs a login")
        if name in routes.users:
            return identity_of(name, [routes.users[name]])
        if UNKNOWN_WORD in name or auth.ldap or auth.oauth2 or auth.certificate:
            return None
        raise Refused(Reason.LOGIN, f"{self.name} has no user {quote(name)}{did_you_mean(name, routes.users)}")

    def admit(self, peer: str, remote: Remote) -> tuple[LinkSession, bool]:
        """The session that a site which dials in would get, and whether its rights are known."""
        url = remote.urls[0]
        if self.routes is None:
            return self.broker.connect_site(url.vhost), True
        known = self.identity(url.user)
        who = known or Identity("")
        if not any(fnmatchcase(peer, allowed) for allowed in who.sites):
            raise Refused(Reason.DENIED, f"user {who.user!r} may not link in as site {peer}; see `sites`")
        return self.broker.connect_link(who, url.vhost, peer), known is not None


def _match_remotes(sites: Sequence[Routes], given: Mapping[str, str], notes: list[str]) -> dict[tuple[str, str], str]:
    """The site that each `crossdock` remote is, by the site that dials and its name for the remote."""
    names = [routes.site for routes in sites]
    remotes = [(routes.site, remote) for routes in sites for remote in routes.remotes.values()]
    remotes = [(site, remote) for site, remote in remotes if kind_of(remote).is_site]
    known = [name for site, remote in remotes for name in (remote.name, f"{site}:{remote.name}")]
    for name, meant in given.items():
        if name not in known:
            raise CannotExplain(f"no file has a `crossdock` remote {quote(name)}{did_you_mean(name, known)}")
        if meant and meant not in names:
            raise CannotExplain(f"no file is for the site {quote(meant)}{did_you_mean(meant, names)}")
    matches = {}
    for site, remote in remotes:
        others = [routes for routes in sites if routes.site != site]
        match = given.get(f"{site}:{remote.name}", given.get(remote.name))
        if match is None and (guess := _guess(remote, others)):
            match, clue = guess
            if match != remote.name:
                notes.append(f"The remote {remote.name} of {site} is taken to be the site {match}, by its {clue}.")
        if match and match != site:
            matches[site, remote.name] = match
    return matches


def _guess(remote: Remote, sites: Sequence[Routes]) -> tuple[str, str] | None:
    def by_address(routes: Routes) -> bool:
        return any(
            each.host == url.host or (is_loopback(url.host) and each.host in ("0.0.0.0", "::", "127.0.0.1"))
            for each, url in product(routes.listeners, remote.urls)
            if each.protocol is Protocol.HTTP and each.port == url.port
        )

    hosts = {url.host.partition(".")[0] for url in remote.urls}
    for clue, fitting in (
        ("name", [routes for routes in sites if routes.site == remote.name]),
        ("address", list(filter(by_address, sites))),
        ("host name", [routes for routes in sites if routes.site.lower() in hosts]),
    ):
        if len(fitting) == 1:
            return fitting[0].site, clue
    return None


class Flow:
    """A shovel, or one direction of a federation. It listens to both of its ends."""

    _steps: list[Step]
    _rewriter: Rewriter

    def __init__(self, shovel: Shovel, owner: SimulatedSite, start: SimulatedSite, goal: SimulatedSite) -> None:
        self.shovel = shovel
        self.owner = owner
        self.start = start
        self.goal = goal
        self.buffer = buffer_name(owner.name, shovel.name)
        self.refusal = ""  # why its source cannot be read
        self.obstacle = ""  # why its destination takes nothing
        self.doubts: list[str] = []
        self.changes_passed = 0
        self.dedup = owner.broker.change_dedup(None, f"link {shovel.name} {start.name}", shovel.dedup)
        self._source: LocalSource | LocalStreamSource | None = None
        self._destination: LocalDestination | None = None
        self._nack: Nack | None = None

    async def open(self) -> None:
        source, to = self.shovel.source, self.shovel.destination
        try:
            source_info = await self._open_source()
        except (Refused, LinkError) as error:
            self.refusal = str(error)
            return
        destination_info = (
            DestinationInfo(_place_elsewhere(to.remote, None)) if to.remote else DestinationInfo(source_info.place)
        )
        try:
            if self.goal.has_routing:
                destination_info = await self._open_destination()
        except (Refused, LinkError) as error:
            self.obstacle = str(error)
        if source.remote and self.start.routes is None:
            source_info = SourceInfo(_place_elsewhere(source.remote, source.exchange))
        if to.remote and self.goal.routes is None:
            destination_info = DestinationInfo(_place_elsewhere(to.remote, to.exchange))
        self._steps = steps_of(self.shovel, source_info)
        self._rewriter = Rewriter(
            self.owner.name, self.shovel, source_info, destination_info, self.owner.broker.store_id
        )

    def rewrite(self, delivery: Delivery) -> Delivery | Stop:
        return self._rewriter.rewrite(delivery, run_steps(self._steps, [delivery]).get(delivery.serial, delivery))

    def send(self, delivery: Delivery) -> Nack | None:
        """Sets `obstacle` if the destination fails."""
        assert self._destination is not None
        self._nack = None
        self._destination.send([delivery])
        return self._nack

    async def _open_source(self) -> SourceInfo:
        session = self._session(self.start, self.shovel.source)
        spec = _fit(source_spec(self.shovel), self.start)
        self._source = source_here(self.start.broker, session, spec, self.owner.name)
        source_info = await self._source.open(self)
        self._source.receive_control(Greeting(self.goal.name))
        return source_info

    async def _open_destination(self) -> DestinationInfo:
        to = self.shovel.destination
        session, spec = self._session(self.goal, to), _fit(destination_spec(self.shovel), self.goal)
        if self.goal.routes is None:
            if spec.federating and spec.exchange and not self.goal.kind.is_site:  # whose bindings cannot be seen
                self.send_control(InterestChange({EVERYTHING: (InterestPath((self.goal.name,)),)}, True))
            spec = replace(spec, federating=None, waits_for_route=False)
        session.check_writable(spec.queue or spec.stream, spec.exchange)
        self._destination = destination_here(self.goal.broker, session, spec, self.owner.name)
        destination_info = await self._destination.open(self, "", [])
        self._destination.receive_control(Greeting(self.start.name))
        return destination_info

    def _session(self, site: SimulatedSite, end: ShovelSource | ShovelDestination) -> LinkSession:
        if end.remote is None:
            session = site.broker.connect_site(end.vhost)
        else:
            session, knows_rights = site.admit(self.owner.name, end.remote)
            if not knows_rights:
                self.doubts.append(f"the files do not tell the rights of this link's login at {site.name}")
        if end.exchange:
            site.assume_exchange(end.vhost, end.exchange)
        return session

    # From the ends

    def send_control(self, control: Control) -> None:
        if isinstance(control, InterestChange) and self._source is not None:
            self.changes_passed += 1
            self._source.receive_control(control)

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        self._nack = next(iter(nacks), None)

    def failed(self, error: LinkError) -> None:
        self.obstacle = str(error)

    def arrived(self, deliveries: list[Delivery]) -> None:
        """None do, since the source is never allowed any: the walk carries the message, to know where it is from."""

    def lost(self, serials: list[int]) -> None:
        """Nothing is settled."""

    def pushed_back(self, pushback: Pushback) -> None:
        """A local destination takes nothing after a refusal."""

    def warned(self, text: str) -> None:
        """A local destination has no warnings."""

    def progressed(self) -> None:
        """Nothing is timed."""


def _place_elsewhere(remote: Remote, exchange: str | None) -> EndLocation:
    return EndLocation(remote.name, remote.urls[0].vhost, exchange)


def _fit(spec: _Spec, site: SimulatedSite) -> _Spec:
    """A stream of another broker is stood in for by a queue, or by its topics where it has those."""
    if site.routes is not None or spec.stream is None:
        return spec
    return replace(spec, stream=None, queue=None if spec.exchange else spec.stream)


_FlowsFrom = dict[tuple[SimulatedSite, str, str], list[Flow]]  # by site, vhost and name


class Network:
    """The simulated sites and brokers, and the flows between them."""

    def __init__(self) -> None:
        self.sites: dict[str, SimulatedSite] = {}  # those with a file
        self.others: dict[tuple[str, str], SimulatedSite] = {}  # by kind and address
        self.flows: list[Flow] = []
        self.notes: list[str] = []
        self.copiers: _FlowsFrom = defaultdict(list)  # from exchanges
        self.readers: _FlowsFrom = defaultdict(list)  # from queues and streams
        self._matches: dict[tuple[str, str], str] = {}

    async def build(self, files: Sequence[Routes], remotes: Mapping[str, str]) -> None:
        self._matches = _match_remotes(files, remotes, self.notes)
        for routes in files:
            self.sites[routes.site] = await SimulatedSite.open(routes.site, routes)
        for routes in files:
            directions = (flow for federation in routes.federation.values() for flow in flows(federation))
            for shovel in (*routes.shovels.values(), *directions):
                if not (shovel.federating and shovel.federating.only_replies) and not shovel.source.address:
                    await self._add(self.sites[routes.site], shovel)
        passed = -1
        while passed != (passed := sum(flow.changes_passed for flow in self.flows)):
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)

    async def _add(self, owner: SimulatedSite, shovel: Shovel) -> None:
        source = shovel.source
        start, goal = await self._site_of(owner, source.remote), await self._site_of(owner, shovel.destination.remote)
        self.flows.append(flow := Flow(shovel, owner, start, goal))
        if source.exchange is not None:
            self.copiers[start, source.vhost, source.exchange].append(flow)
        else:
            self.readers[start, source.vhost, source.queue or source.stream or ""].append(flow)
        await flow.open()

    async def _site_of(self, owner: SimulatedSite, remote: Remote | None) -> SimulatedSite:
        if remote is None:
            return owner
        if match := self._matches.get((owner.name, remote.name)):
            return self.sites[match]
        url, kind = remote.urls[0], kind_of(remote)
        is_shared = kind.routing is not Routing.ADDRESSES and UNKNOWN_WORD not in url.host
        identity = kind.name, url.address if is_shared else f"{owner.name} {remote.name}"
        if identity not in self.others:
            self.others[identity] = await SimulatedSite.open(remote.name, None, kind)
        return self.others[identity]


@asynccontextmanager
async def network_of(files: Sequence[Routes], remotes: Mapping[str, str]) -> AsyncIterator[Network]:
    network = Network()
    try:
        await network.build(files, remotes)
        yield network
    finally:
        for site in (*network.sites.values(), *network.others.values()):
            await site.broker.close()
