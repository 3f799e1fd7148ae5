"""Route files read without their secrets. Only a value that decides where messages go has to be known."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from adapters.link.keys import ValueType
from adapters.site.remote.descriptor import SiteKind
from gateway.cli.explain.steps import CannotExplain
from gateway.routes.loader import Files
from gateway.routes.model import Routes
from gateway.routes.problems import Findings, Position, quote
from gateway.routes.resolve.routes import resolve
from gateway.routes.schema.addresses import names_resource
from gateway.routes.schema.sections import RemoteSection, ToSection
from gateway.routes.yaml.tree import Scalar, TreeNode, YamlList, YamlMap
from gateway.routes.yaml.variables import Piece, PieceOrigin

UNKNOWN_WORD: Final = "unknown"

_SECTIONS_WITHOUT_ROUTES: Final = ("store", "listen", "auth", "limits")
_KEYS_WITHOUT_ROUTES: Final = re.compile(
    r"password.*|rate|stamp|tls|heartbeat|timeout|retry|window|buffer|ttl|ack_timeout|overflow|max_(?!hops).*"
)


@dataclass(frozen=True, slots=True)
class SiteFile:
    """One site's routes, with the position of each shovel."""

    path: Path
    routes: Routes
    shovels: Mapping[str, Position]


def read_files(paths: Sequence[Path], named_remotes: Collection[str] = ()) -> list[SiteFile]:
    """A remote whose whole URL is unknown is taken for a site if it is named like one, or is in `named_remotes`."""
    read = []
    for path in paths:
        findings = Findings()
        read.append((path, Files(path, os.environ, findings), findings))
    names = (files.tree.entries["site"][1] for _, files, _ in read if files.tree and "site" in files.tree.entries)
    sites = {name.text for name in names if isinstance(name, Scalar)} | set(named_remotes)
    found: dict[str, SiteFile] = {}
    errors: list[str] = []
    for path, files, findings in read:
        if files.tree is not None:
            filler = _Filler(sites, findings)
            tree = filler.table(files.tree, ())
            routes = resolve(tree, findings, is_complete=files.is_complete)
            file = SiteFile(path, routes, filler.shovels)
            if (first := found.setdefault(routes.site, file)) is not file and not findings.errors:
                cause = f"{first.path} is the site {quote(routes.site)} too; give each a name"
                findings.error(Position(str(path)), cause)
        errors += map(str, sorted(findings.errors))
    if errors:
        raise CannotExplain("\n".join(errors))
    return list(found.values())


class _Filler:
    """Puts stand-ins where a variable is unset and does not matter, and reports the others.

    An unknown value would be read as if it were absent, and a binding without its key takes everything.
    """

    def __init__(self, sites: Collection[str], findings: Findings) -> None:
        self.shovels: dict[str, Position] = {}
        self._sites = sites
        self._findings = findings

    def table(self, table: YamlMap, path: tuple[str, ...]) -> YamlMap:
        if path[:1] == ("vhosts",) and len(path) == 2:
            path = ()
        if path == ("shovels",):
            self.shovels |= {text: key.place for text, (key, _) in table.entries.items()}
        entries = {text: (key, self._node(value, (*path, text))) for text, (key, value) in table.entries.items()}
        return YamlMap(table.place, entries)

    def _node(self, node: TreeNode, path: tuple[str, ...]) -> TreeNode:
        if isinstance(node, YamlMap):
            return self.table(node, path)
        if isinstance(node, YamlList):
            return YamlList(node.place, [self._node(item, path) for item in node.items])
        section, key = path[0], path[2] if len(path) > 2 else ""
        if node.is_known or section in _SECTIONS_WITHOUT_ROUTES or _KEYS_WITHOUT_ROUTES.fullmatch(key):
            return node
        if section == "remotes" and key in ("", "url") and (url := self._url(node, path[1:2])):
            return url
        if key == "headers" or (section, key) == ("remotes", "user"):
            return _filled(node, UNKNOWN_WORD)
        if section == "remotes" and key in RemoteSection.kinds_by_key():
            return node
        if key == "to" and _is_url_path(path[-1]):
            return _filled(node, "/")
        for secret in self._findings.missing:
            if secret.place == node.place:
                self._findings.error(node.place, f"{secret.cause}, and this value decides where messages go")
        return node

    def _url(self, node: Scalar, name: tuple[str, ...]) -> Scalar | None:
        if "://" not in node.text:
            is_site = name and name[0] in self._sites
            return _filled(node, f"{SiteKind.schemes[0].name}://{UNKNOWN_WORD}@{UNKNOWN_WORD}") if is_site else None
        pieces: list[Piece] = []
        for index, piece in enumerate(node.pieces):
            if piece.origin is PieceOrigin.UNKNOWN:
                before = "".join(each.text for each in pieces).partition("://")[2]
                is_login = any("@" in later.text for later in node.pieces[index:])
                if not is_login and "/" in before.rpartition("@")[2] and not names_resource(node.text):
                    return None  # the vhost
                piece = Piece("1" if before.endswith(":") else UNKNOWN_WORD, PieceOrigin.FILLED)
            pieces.append(piece)
        return replace(node, pieces=tuple(pieces))


def _is_url_path(key: str) -> bool:
    kinds = ToSection.kinds_by_key().get(key, ())
    return any(kind.destination_options.declared()[key].type is ValueType.PATH_TEMPLATE for kind in kinds)


def _filled(node: Scalar, text: str) -> Scalar:
    stand_in = Piece(text, PieceOrigin.FILLED)
    return replace(
        node, pieces=tuple(stand_in if piece.origin is PieceOrigin.UNKNOWN else piece for piece in node.pieces)
    )
