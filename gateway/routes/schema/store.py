"""The keys under `store`, with the parsers of their values. A URL may hold a password, so no message quotes one."""

import re
from pathlib import Path
from typing import Annotated, Final, Literal

from adapters.link.descriptor import Extra
from adapters.link.specs import join_address
from broker.store.encryption.settings import CIPHERS, MIN_KEY_LENGTH
from broker.store.postgres.settings import DEFAULT_LEASE_MS, MAX_SCHEMA_BYTES, PostgresServer
from gateway.routes import units
from gateway.routes.problems import BadValue, did_you_mean
from gateway.routes.schema import addresses, values
from gateway.routes.schema.fields import AnyNumberOf, Parsed, Section, describe, printable_text
from gateway.routes.schema.values import choice, shaped
from gateway.routes.yaml.tree import Scalar
from gateway.routes.yaml.variables import beside

_SCHEMES: Final = ("postgresql", "postgres")
_LIBRARY: Final = Extra("psycopg", "postgres")
_DEFAULT_PORT: Final = 5432
_LEAST_LEASE_MS: Final = 1000
_MOST_LEASE_MS: Final = 3_600_000
_OWN_OPTIONS: Final = {
    "application_name": "crossdock names its connections itself",
    "target_session_attrs": "crossdock always looks for the server that takes writes",
    "replication": "it is for PostgreSQL's own standbys",
}


def store_location(value: Scalar) -> Path | PostgresServer | Literal["memory"]:
    text = printable_text(value).text
    if value.is_known and value.is_null:
        raise BadValue(f"{value.shown} is an empty value in YAML; name a folder, or leave `store` out for the default")
    if is_url(text):
        return server_url(addresses.protect_login(value))
    if not value.is_known:
        raise addresses.NotKnown
    return "memory" if text.strip().lower() == "memory" else beside(value.place, text).absolute()


def is_url(text: str) -> bool:
    return addresses.SCHEME.match(text.strip()) is not None


def server_url(text: str) -> PostgresServer:
    """libpq reads the same URLs, but its errors quote them."""
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() not in _SCHEMES:
        hint = did_you_mean(scheme.lower(), _SCHEMES)
        raise BadValue(f"expected a folder, `memory` or a `postgresql://` URL, not a URL of another kind{hint}")
    if fault := _LIBRARY.fault("a store in PostgreSQL"):
        raise BadValue(fault)
    login, _, location = rest.rpartition("@")
    if re.search(r"[/?]", login):
        raise BadValue("in the URL's login write `%2F` for `/` and `%3F` for `?`; after the host, `%40` for `@`")
    location, _, query = location.partition("?")
    hosts, _, name = location.partition("/")
    user, _, password = login.partition(":")
    named = {"user": user, "password": password, "dbname": name}
    options = {key: addresses.unescape(value) for key, value in named.items() if value}
    places = [_host_and_port(host) for host in hosts.split(",")] if hosts else []
    if places:
        options["host"] = ",".join(host for host, _ in places)
        options["port"] = ",".join(str(port) for _, port in places)
    options |= _query_options(query)
    if not options.keys() & {"host", "hostaddr", "service"}:
        raise BadValue("the URL's host is missing")
    if not all(value.isprintable() for value in options.values()):
        raise BadValue("the URL cannot hold a control character")
    shown = ",".join(join_address(*place) for place in places) or options.get("host", "")
    return PostgresServer(f"postgresql://{shown}/{options.get('dbname', '')}", tuple(sorted(options.items())))


def _host_and_port(text: str) -> tuple[str, int]:
    if text.lower().startswith("%2f"):  # the folder of a Unix socket
        folder, _, written = text.partition(":")
        return addresses.unescape(folder), addresses.port_number(written) if written else _DEFAULT_PORT
    host, port = addresses.split_address(text)
    return host, _DEFAULT_PORT if port is None else addresses.port_number(port)


def _query_options(query: str) -> dict[str, str]:
    if not query:
        return {}
    from psycopg.pq import Conninfo

    known = [option.keyword.decode() for option in Conninfo.get_defaults()]
    options = {}
    for number, part in enumerate(query.split("&"), 1):
        key, equals, value = part.partition("=")
        if not equals or key not in known:
            raise BadValue(
                f"the URL's option {number} is not `NAME=VALUE` with a name of libpq's{did_you_mean(key, known)}"
            )
        if key == "target_session_attrs" and value in ("read-write", "primary"):
            continue
        if key in _OWN_OPTIONS:
            raise BadValue(f"leave `{key}` out of the URL: {_OWN_OPTIONS[key]}")
        options[key] = addresses.unescape(value)
    return options


def schema_name(text: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_SCHEMA_BYTES}}}", text) or text.startswith("pg_"):
        raise BadValue(f"expected up to {MAX_SCHEMA_BYTES} ASCII letters, digits, `-` and `_`, not starting with `pg_`")
    return text


@shaped({"type": "string"}, units.duration)
def _lease(value: Scalar) -> int:
    if not _LEAST_LEASE_MS <= (milliseconds := values.duration().parse(value)) <= _MOST_LEASE_MS:
        raise BadValue("must be from 1s to 1h")
    return milliseconds


def _encryption_key(value: Scalar) -> str:
    if len(value.text) < MIN_KEY_LENGTH:
        raise BadValue(f"needs {MIN_KEY_LENGTH} characters or more; make one with `openssl rand -base64 32`")
    return value.text


_EncryptionKey = Annotated[str, Parsed(_encryption_key)]
_Location = Annotated[Path | PostgresServer | Literal["memory"], Parsed(store_location, reads_unknown=True)]


class EncryptSection(Section):
    holds_secrets = True

    key: _EncryptionKey | None = describe(
        f"A random secret of {MIN_KEY_LENGTH} characters or more.", otherwise="Required"
    )
    old_keys: AnyNumberOf[_EncryptionKey] = describe("Earlier keys, while [rotating](storage.md#changing-the-key).", [])
    cipher: Annotated[str, choice({name: name for name in CIPHERS})] = describe(
        "`aes-256-gcm`, `chacha20-poly1305` (faster without AES instructions), or `none` to decrypt the store again.",
        CIPHERS[0],
    )


class StoreSection(Section):
    short_form = "url"

    url: _Location | None = describe(
        "A folder, `memory`, or a `postgresql://` URL for [failover](failover.md).", otherwise="`data/SITE`"
    )
    encrypt: EncryptSection | None = describe("[Encrypts the store](storage.md#encryption).", otherwise="Off")
    lease: Annotated[int, _lease] = describe(
        "For PostgreSQL: how long the active node may be silent before a standby takes over, from 1s to 1h.",
        DEFAULT_LEASE_MS,
    )
    db_schema: Annotated[str, Parsed(lambda value: schema_name(value.text), {"type": "string"})] | None = describe(
        "For PostgreSQL: the schema of the site's tables, so that sites can share a database.",
        otherwise="`crossdock_SITE`",
    )
