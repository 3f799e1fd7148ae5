"""Follows one message from site to site, which answers `crossdock explain`."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from adapters.link.contract import Delivery, Nack, NackReason
from adapters.link.steps import Stop, StopAction
from broker.api import Seen, Session
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.properties import Properties, encode_neutral
from broker.model.settings import DEFAULT_VHOST, Conflict
from gateway.cli.explain.network import Flow, Network, SimulatedSite, network_of
from gateway.cli.explain.publication import Crossing, Publication
from gateway.cli.explain.steps import CannotExplain, PathStep, StepKind, StepResult, text_of
from gateway.links.partition import sorter
from gateway.routes.model import Routes, Unroutable
from gateway.routes.problems import did_you_mean, one_of, quote

MAX_CROSSINGS: Final = 10_000


@dataclass(frozen=True, slots=True)
class Question:
    """A message, and where and by whom it is published."""

    exchange: str
    key: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    site: str | None = None  # by default the first
    vhost: str | None = None
    user: str | None = None
    client: str = ""
    id: str = ""
    retain: bool = False


async def answer(files: Sequence[Routes], remotes: Mapping[str, str], question: Question) -> tuple[PathStep, list[str]]:
    """Where the message goes, and notes on what the files leave open."""
    async with network_of(files, remotes) as network:
        site = _find_site(network, question.site or files[0].site)
        vhost = _find_vhost(network, site, question.vhost)
        exchanges = site.exchanges(vhost)
        if site.routes is None:
            site.assume_exchange(vhost, question.exchange)
        elif question.exchange not in exchanges:
            hint = did_you_mean(question.exchange, exchanges)
            raise CannotExplain(
                f"the file of {site.name} does not declare the exchange {quote(question.exchange)}{hint}"
            )
        properties = encode_neutral(Properties(headers=dict(question.headers)))
        message = Message(question.exchange, question.key, b"body", properties=properties, retain=question.retain)
        message.id = question.id.encode(errors="surrogateescape")
        try:
            root = follow(network, site, _session(site, vhost, question), message)
        except Refused as refusal:
            root = PathStep(StepKind.EXCHANGE, question.exchange, site.name, vhost, question.key)
            root.end(StepResult.REFUSED, refusal.text)
        return root, network.notes + _notes(network, root)


def _find_site(network: Network, name: str) -> SimulatedSite:
    sites = {site.name: site for site in network.others.values() if site.has_routing} | network.sites
    if name not in sites:
        raise CannotExplain(
            f"{quote(name)} is neither a file's site nor a broker that one links to; use {one_of(sites)}"
        )
    return sites[name]


def _find_vhost(network: Network, site: SimulatedSite, name: str | None) -> str:
    if site.routes is None:
        return name or next((flow.shovel.source.vhost for flow in network.flows if flow.start is site), DEFAULT_VHOST)
    if name and name not in site.routes.vhosts:
        raise CannotExplain(f"{site.name} has no vhost {quote(name)}{did_you_mean(name, site.routes.vhosts)}")
    return name or DEFAULT_VHOST


def _session(site: SimulatedSite, vhost: str, question: Question) -> Session:
    if question.user is None or site.routes is None:
        return site.broker.connect_site(vhost)
    if (who := site.identity(question.user)) is None:
        raise CannotExplain(f"the file of {site.name} does not tell the rights of {quote(question.user)}")
    return site.broker.connect(who, vhost, question.client)


def _notes(network: Network, root: PathStep) -> list[str]:
    steps = list(root.walk())
    reached = {step.site for step in steps if step.is_elsewhere}
    notes = [
        f"No file is known to be that of the remote {site.name}. Add it, or name its site: --remote {site.name}=SITE."
        for site in network.others.values()
        if site.kind.is_site and site.name in reached
    ]
    if any(step.kind is StepKind.EXCHANGE and not step.is_elsewhere for step in steps):
        notes.append("Subscriptions, and queues and bindings that clients make, are not in the files.")
    return notes


def follow(network: Network, site: SimulatedSite, session: Session, message: Message) -> PathStep:
    """Nothing in here waits, so no queue runs and what it holds changes only by this message."""
    publication = Publication(network, site, session.vhost_name, message)
    root = publication.draw(message.exchange, None, None)
    try:
        session.publish(message, keep=True)
    except Refused as refusal:
        root.end(StepResult.REFUSED, refusal.text)
        return root
    certain: deque[Crossing] = deque()
    possible: deque[Crossing] = deque()  # these go last, so that none makes a repeat of what surely arrives
    found = publication.conclude()
    for _ in range(MAX_CROSSINGS):
        for crossing in found:
            (possible if crossing.step.conditions else certain).append(crossing)
        if not certain and not possible:
            return root
        found = _cross(network, *(certain or possible).popleft(), has_id=bool(message.id))
    raise CannotExplain(f"the message crosses links more often than the limit of {MAX_CROSSINGS:,} times")


def _cross(network: Network, step: PathStep, flow: Flow, delivery: Delivery, *, has_id: bool) -> list[Crossing]:
    shovel, to = flow.shovel, flow.shovel.destination
    if shovel.paused or flow.obstacle:
        step.end(StepResult.WAITS, flow.obstacle or "the link is paused")
        return []
    mark = flow.dedup.mark(delivery.message, delivery.message.origin or flow.start.name) if flow.dedup else b""
    if flow.dedup and mark and _is_repeat(step, flow, flow.dedup.check(mark)):
        return []
    copy = flow.rewrite(delivery)
    if isinstance(copy, Stop) and copy.action is StopAction.PARK:
        _park(step, flow, copy.reason)
        return []
    if isinstance(copy, Stop):
        step.end(StepResult.STOPS, "a copy never goes back to where it has been, nor through one link twice")
        return []
    if flow.dedup and mark and (to.partition is not None or not flow.goal.has_routing):
        flow.dedup.add(mark)
    if to.partition is not None:
        return list(_shares(network, step, flow, copy, has_id))
    if not flow.goal.has_routing:
        last = PathStep(StepKind.REMOTE, "", flow.goal.name, to.vhost, copy.message.key, is_elsewhere=True)
        last.noun, last.notes = flow.goal.kind.nameless_end, list(flow.goal.kind.remarks(to))
        if to.address and not to.address.is_path:  # a path may hold a token
            last.noun, last.name = to.address.key, text_of(copy.address) or to.address.text
        step.add(last).result = StepResult.ARRIVES
        return []
    publication = Publication(network, flow.goal, to.vhost, copy.message)
    first = publication.draw(to.exchange, to.queue or to.stream, step)
    nack = flow.send(copy)
    if flow.obstacle:
        publication.conclude()
        first.children = []
        step.result, step.reason, first.result = StepResult.WAITS, flow.obstacle, StepResult.REFUSED
        return []
    if flow.dedup and mark and nack is None:
        flow.dedup.add(mark)
    crossings = publication.conclude()
    return crossings if nack is None or _goes_on(step, first, flow, nack) else []


def _shares(network: Network, step: PathStep, flow: Flow, copy: Delivery, has_id: bool) -> Iterator[Crossing]:
    """The link to the remote that a partitioned shovel chooses. An id that is minted on the way could give any."""
    partition, message = flow.shovel.destination.partition, copy.message
    assert partition is not None
    is_open = partition.by == "id" and not has_id
    chosen = sorter(partition, flow.shovel.source.patterns)(message)
    for remote, buffer in partition.buffers.items():
        if is_open or buffer == chosen:
            (share,) = network.readers[flow.owner, flow.shovel.vhost, buffer]
            link = PathStep(
                StepKind.SHOVEL, share.shovel.name, step.site, step.vhost, step.key, f"partition by {partition.by}"
            )
            link.condition = f"its id falls to {remote}" if is_open else ""
            yield Crossing(step.add(link), share, copy)


def _is_repeat(step: PathStep, flow: Flow, seen: Seen) -> bool:
    assert flow.shovel.dedup is not None
    conflict = flow.shovel.dedup.conflict
    if seen is Seen.REPEAT or (seen is Seen.CONFLICT and conflict is Conflict.DROP):
        step.end(StepResult.REPEAT, "this link has passed the same id")
    elif seen is Seen.CONFLICT and conflict is Conflict.PARK:
        _park(step, flow, "conflict: its id was already used at another site")
    return step.result is not StepResult.PASSES


def _goes_on(link: PathStep, first: PathStep, flow: Flow, nack: Nack) -> bool:
    if nack.reason is NackReason.DUPLICATE:
        link.end(
            StepResult.REPEAT, f"it has reached the {first.kind.value} {first.name} at {first.site} by another way"
        )
        if link.conditions and link.kind is StepKind.FEDERATION and link.parent:
            link.parent.children.remove(link)
        return False
    if nack.reason is NackReason.REFUSED:
        _park(link, flow, nack.text)
        return False
    is_known = not first.is_elsewhere and (first.vhost, first.name) not in flow.goal.assumed
    if is_known and flow.shovel.destination.unroutable is Unroutable.PARK:
        link.result, link.reason = (
            StepResult.PARKED,
            f"in {flow.shovel.name}.parked at {flow.owner.name}, as unroutable",
        )
    return True


def _park(step: PathStep, flow: Flow, reason: str) -> None:
    step.end(StepResult.PARKED, f"in {flow.shovel.name}.parked at {flow.owner.name}, for {reason}")
