"""The links between the sites. Their ends are the real ones, joined directly instead of by a connection."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Final, TypeVar

from adapters.kinds import kind_of
from adapters.link.contract import Delivery, DestinationInfo, EndLocation, LinkError, Nack, SourceInfo
from adapters.link.control import Control, Greeting, InterestChange
from adapters.link.descriptor import Routing
from adapters.link.local.factory import destination_here, source_here
from adapters.link.local.queue import LocalDestination, LocalSource
from adapters.link.local.stream import LocalStreamSource
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.link.steps import Step, Stop, run_steps
from broker.api import LinkSession
from broker.model.errors import Refused
from broker.model.federation import EVERYTHING, InterestPath
from broker.model.names import buffer_name
from gateway.cli.explain.files import UNKNOWN_WORD
from gateway.cli.explain.sites import SimulatedSite, match_remotes
from gateway.links.factory import destination_spec, source_spec
from gateway.links.plan import flows
from gateway.links.rewrite import Rewriter, steps_of
from gateway.routes import model
from gateway.routes.model import Routes, Shovel

_Spec = TypeVar("_Spec", SourceSpec, DestinationSpec)

_QUIET_TURNS: Final = 3  # a change of interest takes one turn of the loop through each site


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

    def _session(self, site: SimulatedSite, end: model.Source | model.Destination) -> LinkSession:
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

    def forgotten(self, serials: list[int]) -> None:
        """Nothing is settled."""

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


class Network:
    """The simulated sites and brokers, and the flows between them."""

    def __init__(self) -> None:
        self.sites: dict[str, SimulatedSite] = {}  # those with a file
        self.others: dict[tuple[str, str], SimulatedSite] = {}  # by kind and address
        self.flows: list[Flow] = []
        self.notes: list[str] = []
        self.copiers: dict[tuple[SimulatedSite, str, str], list[Flow]] = defaultdict(list)  # by vhost and exchange
        self.readers: dict[tuple[SimulatedSite, str, str], list[Flow]] = defaultdict(
            list
        )  # by vhost and queue or stream
        self._matches: dict[tuple[str, str], str] = {}

    async def build(self, files: Sequence[Routes], remotes: Mapping[str, str]) -> None:
        self._matches = match_remotes(files, remotes, self.notes)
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
