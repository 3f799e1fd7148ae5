"""Resolves `store`."""

from pathlib import Path

from broker.store.encryption.settings import Encryption
from broker.store.postgres.settings import Database, PostgresServer, schema_of
from gateway.routes.problems import Findings, Position
from gateway.routes.schema.store import StoreSection
from gateway.routes.yaml.variables import beside


def resolve_store(
    section: StoreSection | None, file: Position, site: str, findings: Findings
) -> Path | Database | None:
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


def resolve_encryption(store: StoreSection | None, findings: Findings) -> Encryption | None:
    if store is None or (section := store.encrypt) is None:
        return None
    if store.url == "memory":
        findings.error(store.place_of("encrypt"), "the `memory` store writes nothing to encrypt")
    if section.lacks("key"):
        findings.error(section.place, "`encrypt` needs a `key`")
    return Encryption(section.key, tuple(section.old_keys), section.cipher) if section.key else None
