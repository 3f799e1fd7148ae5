"""`${NAME}`, `${NAME:-default}` and `${file:path}` inside a value."""

import os
import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Final

from msgspec import Struct

from gateway.routes.problems import Findings, MissingSecret, Position, quote
from gateway.routes.yaml.text import Absent, Unreadable, read_text

MAX_SECRET_BYTES: Final = 64 << 10

_REFERENCE: Final = re.compile(r"\$\$\{|\$\{(?P<body>[^}]*)(?P<closed>\}?)")
_VARIABLE: Final = re.compile(r"(?s)(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>.*))?")
_LITERAL_HINT: Final = "write `$${` for the characters themselves"


class PieceOrigin(Enum):
    """Where a piece of a value comes from."""

    TYPED = auto()
    FILLED = auto()
    UNKNOWN = auto()  # could not be filled in, and the reason is reported


class Piece(Struct, frozen=True, gc=False):
    text: str
    origin: PieceOrigin


UNKNOWN: Final = Piece("", PieceOrigin.UNKNOWN)


def beside(place: Position, path: str) -> Path:
    """A path as the route file at this place means it."""
    return Path(place.file).parent / (os.path.expanduser(path) if path.startswith("~/") else path)


class Variables:
    def __init__(self, environment: Mapping[str, str], findings: Findings) -> None:
        self._environment = environment
        self._findings = findings

    def fill(self, text: str, place: Position) -> tuple[Piece, ...]:
        """Split a value into what was typed and what was filled in. What was filled in is not searched again."""
        if "${" not in text:
            return (Piece(text, PieceOrigin.TYPED),)
        pieces = []
        position = 0
        for found in _REFERENCE.finditer(text):
            pieces.append(Piece(text[position : found.start()], PieceOrigin.TYPED))
            pieces.append(Piece("${", PieceOrigin.TYPED) if found["body"] is None else self._look_up(found, place))
            position = found.end()
        return (*pieces, Piece(text[position:], PieceOrigin.TYPED))

    def _look_up(self, found: re.Match[str], place: Position) -> Piece:
        body = found["body"]
        if not found["closed"]:
            cause = f"a `${{` is never closed; {_LITERAL_HINT}"
        elif "${" in body:
            cause = "one `${...}` cannot hold another"
        elif variable := _VARIABLE.fullmatch(body):
            return self._read_variable(variable["name"], variable["default"], place)
        elif body.startswith("file:") and body != "file:" and body.isprintable():
            return self._read_file(body.removeprefix("file:"), place)
        else:
            cause = f"expected `${{NAME}}`, `${{NAME:-default}}` or `${{file:path}}`; {_LITERAL_HINT}"
        self._findings.error(place, cause)
        return UNKNOWN

    def _read_variable(self, name: str, default: str | None, place: Position) -> Piece:
        value = self._environment.get(name)
        if not value and default is not None:
            value = default
        if value is not None:
            return Piece(value, PieceOrigin.FILLED)
        self._findings.missing.add(MissingSecret(place, "variable", name, f"the variable {quote(name)} is not set"))
        return UNKNOWN

    def _read_file(self, name: str, place: Position) -> Piece:
        path = beside(place, name)
        self._findings.inputs.add(path)
        try:
            content = read_text(path, MAX_SECRET_BYTES)
        except Absent as error:
            self._findings.missing.add(MissingSecret(place, "file", str(path), f"the file `{path}` {error.cause}"))
        except Unreadable as error:
            self._findings.error(place, f"the file `{path}` {error.cause}")
        else:
            return Piece(re.sub(r"\r?\n\Z", "", content), PieceOrigin.FILLED)
        return UNKNOWN
