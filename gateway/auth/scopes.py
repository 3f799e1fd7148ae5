"""Scopes in RabbitMQ's form: `read:VHOST/NAME`, `write:VHOST/NAME/KEY`, `configure:VHOST/NAME` and `tag:ROLE`."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Final
from urllib.parse import unquote

from broker.model.identity import Grants
from broker.model.topic_syntax import LITERAL, ONE, REST

ADMIN_SCOPE: Final = "tag:administrator"
MONITOR_TAGS: Final = frozenset({ADMIN_SCOPE, "tag:monitoring"})


def grants_in(scopes: Iterable[str], user_claim: str) -> tuple[Grants, ...]:
    """A scope that has no exact counterpart grants less than on RabbitMQ, never more."""
    return tuple(grants for scope in scopes if (grants := _grants(scope.replace(f"{{{user_claim}}}", "{user}"))))


def names_rights(scopes: Iterable[str]) -> bool:
    """Also by a scope that grants nothing here."""
    return any(scope.startswith(("configure:", "write:", "read:")) for scope in scopes)


def vhosts_in(grants: Iterable[Grants], served: Collection[str]) -> tuple[str, ...]:
    globs = {glob.replace("[", "[[]") for each in grants for glob in each.vhosts}
    return tuple(vhost for vhost in served if any(fnmatchcase(vhost, glob) for glob in globs))


def _grants(scope: str) -> Grants | None:
    right, _, where = scope.partition(":")
    parts = [unquote(part) for part in where.split("/")]
    # A glob cannot say that `?` or `*` stands for itself.
    if len(parts) not in (2, 3) or "%2a" in where.lower() or "?" in parts[0] + parts[1]:
        return None
    vhosts, names = (parts[0],), (parts[1],)
    keys = None if parts[2:] in ([], ["*"]) else (_binding_key(parts[2]),)
    if right == "configure":
        return Grants(configure=names, vhosts=vhosts)
    if right == "write":
        return Grants(write=names, publish=keys, vhosts=vhosts, only_narrows=True)
    return Grants(read=names, subscribe=keys, vhosts=vhosts, only_narrows=True) if right == "read" else None


def _binding_key(pattern: str) -> bytes:
    """There `*` is any text. Here it is one level, or one and more at either end, and within a level only itself."""
    words = [LITERAL + word if word == REST else word for word in pattern.encode(errors="replace").split(b".")]
    if words[-1] == ONE:
        words.append(REST)
    if words[0] == ONE:
        words.insert(0, REST)
    return b".".join(words)
