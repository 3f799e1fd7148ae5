"""What `crossdock explain` is asked, and its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from broker.api import Session
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.properties import Properties, encode_neutral
from broker.model.settings import DEFAULT_VHOST
from gateway.cli.explain.network import Network, network_of
from gateway.cli.explain.sites import SimulatedSite
from gateway.cli.explain.steps import CannotExplain, PathStep, StepKind, StepResult
from gateway.cli.explain.walk import follow
from gateway.routes.model import Routes
from gateway.routes.problems import did_you_mean, one_of, quote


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


@dataclass(frozen=True, slots=True)
class Explanation:
    """Where the message goes, and what the files leave open."""

    root: PathStep
    notes: list[str]


async def answer(files: Sequence[Routes], remotes: Mapping[str, str], question: Question) -> Explanation:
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
        return Explanation(root, network.notes + _notes(network, root))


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
