"""From the sections as written to `Routes`, with the checks that span sections."""

from dataclasses import replace
from pathlib import Path

from adapters.kinds import kind_of
from adapters.link.specs import Remote
from adapters.transport.certificates import VerifyClient
from broker.model.settings import Limits
from broker.store.encryption.settings import Encryption
from broker.store.postgres.settings import Database, PostgresServer, schema_of
from gateway.routes.model import DEFAULT_SITE, Federation, Routes, Shovel, VhostRoutes
from gateway.routes.problems import Findings, Position, quote
from gateway.routes.resolve.auth import AuthResolver, resolve_user
from gateway.routes.resolve.cycles import find_cycles
from gateway.routes.resolve.links import ShovelResolver, former_names, resolve_federation
from gateway.routes.resolve.listeners import resolve_listeners
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.remotes import resolve_remote
from gateway.routes.resolve.topology import resolve_topology
from gateway.routes.schema.sections import RouteFile
from gateway.routes.schema.store import StoreSection
from gateway.routes.yaml.variables import beside


def resolve(file: RouteFile, findings: Findings, *, is_complete: bool) -> Routes:
    """The result leaves out whatever is unusable, so it may be run only if nothing was found wrong or missing."""
    names = Names(file, is_complete, findings)
    site = file.site.text if file.site else DEFAULT_SITE
    if file.users == {} and is_complete:
        findings.error(file.place_of("users"), "`users` has no user; add one, or leave it out for an open site")
    logins = AuthResolver(file, findings, is_complete)
    auth = logins.resolve()
    users = [resolve_user(name, section, names, logins.passwordless) for name, section in (file.users or {}).items()]
    resolved = (resolve_remote(name, section, findings) for name, section in (file.remotes or {}).items())
    remotes = {remote.name: remote for remote in resolved if remote}
    if file.lacks("site") and is_complete and any(kind_of(remote).is_site for remote in remotes.values()):
        cause = "a file with a `crossdock` remote needs `site`, the name by which the remote knows this site"
        findings.error(file.place_of("remotes"), cause)
    is_open = file.lacks("users", "auth") and is_complete
    listeners = resolve_listeners(file.listen, names, is_open=is_open)
    asks_for_certificates = any(each.tls and each.tls.verify_client is not VerifyClient.NEVER for each in listeners)
    if file.auth and auth.certificate and not asks_for_certificates and not findings.missing:
        findings.warn(file.auth.place_of("certificate"), "no listener has `verify_client`, so this has no effect")
    return Routes(
        site=site,
        listeners=listeners,
        store=_store(file.store, file.place, site, findings),
        users={user.name: user for user in users},
        is_open=is_open,
        limits=Limits(**dict(file.limits or ())),
        remotes=remotes,
        vhosts=_vhosts(site, remotes, names),
        auth=auth,
        encryption=_encryption(file.store, findings),
    )


def _store(section: StoreSection | None, file: Position, site: str, findings: Findings) -> Path | Database | None:
    """None stands for memory."""
    if section is not None:
        if section.lacks("url", "encrypt"):
            findings.error(section.place, "`store` needs a `url`: a folder, `memory` or a `postgresql://` URL")
        if isinstance(section.url, PostgresServer):
            return Database(section.url, section.db_schema or schema_of(site), section.lease)
        for key in ("lease", "db_schema"):
            if not section.lacks(key) and (section.url is not None or section.lacks("url")):
                findings.error(section.place_of(key), f"`{key}` is only for a store with a `postgresql://` URL")
        if section.url is not None:
            return section.url if isinstance(section.url, Path) else None
    return beside(file, f"data/{site}").absolute()


def _encryption(store: StoreSection | None, findings: Findings) -> Encryption | None:
    if store is None or (section := store.encrypt) is None:
        return None
    if store.url == "memory":
        findings.error(store.place_of("encrypt"), "the `memory` store writes nothing to encrypt")
    if section.lacks("key"):
        findings.error(section.place, "`encrypt` needs a `key`")
    return Encryption(section.key, tuple(section.old_keys), section.cipher) if section.key else None


def _vhosts(site: str, remotes: dict[str, Remote], names: Names) -> dict[str, VhostRoutes]:
    resolver = ShovelResolver(site, remotes, names)
    shovels: dict[str, dict[str, Shovel]] = {vhost: {} for vhost in names.vhosts}
    former = former_names(names)
    for text, (name, section) in names.shovels.items():
        for shovel in resolver.resolve(name, section, names.vhost_of_shovel[text]):
            shovels[shovel.vhost][shovel.name] = replace(shovel, was=former.get(shovel.name))
    federation: dict[str, dict[str, Federation]] = {vhost: {} for vhost in names.vhosts}
    for link in resolve_federation(site, remotes, names):
        federation[link.vhost][link.name] = replace(link, was=former.get(link.name))
    vhosts = {
        name: replace(resolve_topology(declared, names), shovels=shovels[name], federation=federation[name])
        for name, declared in names.vhosts.items()
    }
    names.check_link_queues()
    for cycle in find_cycles(site, vhosts):
        path = " -> ".join(map(quote, [*cycle, cycle[0]]))
        cause = f"a cycle of shovels can bring messages back to where they were: {path}"
        names.findings.warn(names.place_of_link(cycle[0]), cause)
    return vhosts
