"""The sites as cores in memory, and which of them each remote is."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Self

from adapters.kinds import kind_of
from adapters.link.descriptor import RemoteKind, Routing
from adapters.link.specs import Remote
from adapters.site.remote.descriptor import SiteKind
from broker.api import Broker, LinkSession
from broker.inspect import views
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity
from broker.model.settings import ExchangeSettings, ExchangeType, Limits
from broker.store.memory import MemoryStore
from gateway.auth.identity import identity_of
from gateway.cli.explain.files import UNKNOWN_WORD
from gateway.cli.explain.steps import CannotExplain
from gateway.reload.declare import declare
from gateway.routes.model import Protocol, Routes, is_loopback
from gateway.routes.problems import did_you_mean, quote


class _NoLogins:
    async def identify(self, login: Credentials) -> Identity:
        raise Refused(Reason.LOGIN, "nobody logs in here")


class SimulatedSite:
    """A site as a core in memory.

    Without `routes`, it stands in for a broker or site that no file describes, and has only what links make.
    """

    def __init__(self, name: str, routes: Routes | None, broker: Broker, kind: RemoteKind) -> None:
        self.name = name
        self.routes = routes
        self.broker = broker
        self.kind = kind
        self.assumed: set[tuple[str, str]] = set()  # exchanges that only a link names, each after its vhost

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


def match_remotes(sites: Sequence[Routes], given: Mapping[str, str], notes: list[str]) -> dict[tuple[str, str], str]:
    """The site that each `crossdock` remote is, by the site that dials and its name for the remote."""
    names = [routes.site for routes in sites]
    remotes = [(routes.site, remote) for routes in sites for remote in routes.remotes.values()]
    remotes = [(site, remote) for site, remote in remotes if kind_of(remote).is_site]
    _check_given(given, names, [name for site, remote in remotes for name in (remote.name, f"{site}:{remote.name}")])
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


def _check_given(given: Mapping[str, str], sites: Collection[str], remotes: Collection[str]) -> None:
    for remote, site in given.items():
        if remote not in remotes:
            raise CannotExplain(f"no file has a `crossdock` remote {quote(remote)}{did_you_mean(remote, remotes)}")
        if site and site not in sites:
            raise CannotExplain(f"no file is for the site {quote(site)}{did_you_mean(site, sites)}")


def _guess(remote: Remote, sites: Sequence[Routes]) -> tuple[str, str] | None:
    def by_address(routes: Routes) -> bool:
        return any(
            listener.protocol is Protocol.HTTP
            and listener.port == url.port
            and (
                listener.host == url.host or (is_loopback(url.host) and listener.host in ("0.0.0.0", "::", "127.0.0.1"))
            )
            for listener in routes.listeners
            for url in remote.urls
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
