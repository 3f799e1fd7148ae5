"""From the tree of a file and its includes to `Routes`, with the checks that span sections."""

from dataclasses import replace
from pathlib import Path

from adapters.kinds import kind_of
from adapters.transport.certificates import VerifyClient
from broker.model.settings import Limits, memory_for_messages_of, usual_message_size, usual_trace
from broker.store.encryption.settings import Encryption
from broker.store.postgres.settings import Database, PostgresServer, schema_of
from gateway.routes.model import Federation, Routes, Shovel, VhostRoutes
from gateway.routes.problems import Findings, Position, quote
from gateway.routes.resolve.auth import resolve_auth, resolve_user
from gateway.routes.resolve.cycles import find_cycles
from gateway.routes.resolve.links import resolve_links
from gateway.routes.resolve.listeners import resolve_listeners
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.topology import resolve_topology
from gateway.routes.schema.sections import LimitsSection, RouteFile
from gateway.routes.schema.store import StoreSection
from gateway.routes.units import exact_size
from gateway.routes.yaml.tree import YamlMap
from gateway.routes.yaml.variables import beside


def resolve(tree: YamlMap, findings: Findings, *, is_complete: bool = False) -> Routes:
    """The result leaves out whatever is unusable, so it may be run only if nothing was found wrong or missing."""
    file = RouteFile.read(tree, findings)
    names = Names(file, is_complete)
    if file.users == {} and is_complete:
        file.error("`users` has no user; add one, or leave it out for an open site", "users")
    auth = resolve_auth(file.auth, names)
    users = {name.text: resolve_user(name, section, auth, names) for name, section in (file.users or {}).items()}
    if file.lacks("site") and is_complete and any(kind_of(remote).is_site for remote in names.remotes.values()):
        cause = "a file with a `crossdock` remote needs `site`, the name by which the remote knows this site"
        file.error(cause, "remotes")
    is_open = file.lacks("users", "auth") and is_complete
    listeners = resolve_listeners(file.listen, names, is_open=is_open)
    asks_for_certificates = any(each.tls and each.tls.verify_client is not VerifyClient.NEVER for each in listeners)
    if file.auth and auth.certificate and not asks_for_certificates and not findings.missing:
        file.auth.warn("no listener has `verify_client`, so this has no effect", "certificate")
    return Routes(
        site=names.site,
        listeners=listeners,
        store=_store(file.store, file.place, names.site),
        users=users,
        is_open=is_open,
        limits=_limits(file.limits),
        remotes=names.remotes,
        vhosts=_vhosts(names),
        auth=auth,
        encryption=_encryption(file.store),
    )


def _limits(section: LimitsSection | None) -> Limits:
    if section is None:
        return Limits()
    memory = section.memory
    given = {name: value for name, value in dict(section).items() if value is not None}
    limits = Limits(**{"message_size": usual_message_size(memory), "trace": usual_trace(memory)} | given)
    if (needed := memory_for_messages_of(limits.message_size)) > memory:
        cause = f"messages of {exact_size(limits.message_size)} can take the site past its `memory`"
        section.warn(f"{cause}; lower this, or raise that to {exact_size(needed)}", "message_size")
    return limits


def _store(section: StoreSection | None, file: Position, site: str) -> Path | Database | None:
    """None stands for memory."""
    if section is not None:
        if section.lacks("url", "encrypt"):
            section.error("`store` needs a `url`: a folder, `memory` or a `postgresql://` URL")
        if isinstance(section.url, PostgresServer):
            return Database(section.url, section.db_schema or schema_of(site), section.lease)
        for key in ("lease", "db_schema"):
            if not section.lacks(key) and (section.url is not None or section.lacks("url")):
                section.error(f"`{key}` is only for a store with a `postgresql://` URL", key)
        if section.url is not None:
            return section.url if isinstance(section.url, Path) else None
    return beside(file, f"data/{site}").absolute()


def _encryption(store: StoreSection | None) -> Encryption | None:
    if store is None or (section := store.encrypt) is None:
        return None
    if store.url == "memory":
        store.error("the `memory` store writes nothing to encrypt", "encrypt")
    if section.lacks("key"):
        section.error("`encrypt` needs a `key`")
    return Encryption(section.key, tuple(section.old_keys), section.cipher) if section.key else None


def _vhosts(names: Names) -> dict[str, VhostRoutes]:
    shovels: dict[str, dict[str, Shovel]] = {vhost: {} for vhost in names.vhosts}
    federation: dict[str, dict[str, Federation]] = {vhost: {} for vhost in names.vhosts}
    for link in resolve_links(names):
        if isinstance(link, Shovel):
            shovels[link.vhost][link.name] = link
        else:
            federation[link.vhost][link.name] = link
    vhosts = {
        name: replace(resolve_topology(declared, names), shovels=shovels[name], federation=federation[name])
        for name, declared in names.vhosts.items()
    }
    names.check_link_queues()
    for cycle in find_cycles(names.site, vhosts):
        path = " -> ".join(map(quote, [*cycle, cycle[0]]))
        cause = f"a cycle of shovels can bring messages back to where they were: {path}"
        names.findings.warn(names.links[cycle[0]][0].place, cause)
    return vhosts
