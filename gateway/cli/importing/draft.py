"""A route file in the making, with what did not get into it, and how it becomes YAML that the loader accepts."""

import re
import sys
import tempfile
import textwrap
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import quote

import yaml

from adapters.link.specs import join_address
from broker.model.settings import BUILT_IN_EXCHANGES, DEFAULT_VHOST
from gateway.cli.terminal import CommandError
from gateway.routes import loader
from gateway.routes.problems import printable
from gateway.routes.yaml.text import Unreadable, read_text

MAX_INPUT_BYTES: Final = 32 << 20

Entry = dict[str, Any]
# The originals have none, so their users may well send one id twice on purpose.
NO_DEDUP: Final[Entry] = {"dedup": False}

_Path = tuple[str | int, ...]
_ORDER: Final = "site listen limits auth users remotes exchanges queues streams shovels federation vhosts".split()  # noqa: SIM905
_PLAIN: Final = re.compile(
    r"(?!(?i:true|false|yes|no|on|off|null|y|n)$)(?:[A-Za-z_/][\w./-]*|[0-9]+[a-zA-Z]{1,3})", re.A
)
_TOPOLOGY: Final = ("exchanges", "queues", "streams")
_NOUNS: Final = {"listen": "listener for", "federation": "federation", "auth": "auth", "limits": "limit"}
_WIDTH: Final = 120


class LeftOut(Exception):
    """One entry cannot be carried over. The text says why, and holds no secret."""


class WithVariables(str):
    """Text whose `${...}` is meant. In any other, it is escaped."""


class Omission(NamedTuple):
    what: str
    why: str


@dataclass(slots=True)
class Draft:
    """A route file as plain dicts, with the variables that it needs and what was left out of it."""

    document: Entry = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # each with what to set it to
    omissions: dict[Omission, None] = field(default_factory=dict)
    may_be_open: bool = False

    def omit(self, what: str, why: str) -> None:
        self.omissions[Omission(what, why)] = None

    def remarks(self) -> Iterator[tuple[str, list[str]]]:
        """What the user has yet to see to, under headings."""
        for title, items in (("Set these variables:", self.variables.items()), ("Not carried over:", self.omissions)):
            if items:
                yield title, [f"{name}: {text}" for name, text in items]

    def exchange_type(self, vhost: str, name: str) -> str | None:
        if name in BUILT_IN_EXCHANGES:
            return BUILT_IN_EXCHANGES[name].value
        entry = self.section("exchanges", vhost).get(name)
        return entry["type"] if isinstance(entry, dict) else entry

    def section(self, name: str, vhost: str = DEFAULT_VHOST) -> Entry:
        parent = self.document if vhost == DEFAULT_VHOST else self.section("vhosts").setdefault(vhost, {})
        found: Entry = parent.setdefault(name, {})
        return found

    def variable(self, wanted: str, meaning: str) -> WithVariables:
        name = next((name for name, known in self.variables.items() if known == meaning), None)
        if name is None:
            plain = re.sub(r"[^A-Z0-9]+", "_", wanted.upper()).strip("_")
            name = unused(f"_{plain}" if plain[:1].isdigit() else plain, self.variables, "_")
            self.variables[name] = meaning
        return WithVariables(f"${{{name}}}")

    def url(self, remote: str, scheme: str, host: str, port: int | None, user: str, has_password: bool) -> str:
        login = quote(user, safe="")
        if has_password:
            login += ":" + self.variable(f"{remote}_password", f"the password of {user} at the remote {remote}")
        address = join_address(host, port or 0).removesuffix(":0").replace("${", "$${")
        return WithVariables(f"{scheme}://{login}{'@' * bool(login)}{address}")


def unused(wanted: str, taken: Container[str], joint: str = "-") -> str:
    name, number = wanted, 1
    while name in taken:
        name = f"{wanted}{joint}{(number := number + 1)}"
    return name


def read_input(path: Path) -> str:
    try:
        return read_text(path, MAX_INPUT_BYTES)
    except Unreadable as error:
        where = f"{path}:{error.line}" if error.line > 1 else path
        raise CommandError(f"{where}: the file {error.cause}") from None


def size(count: int) -> str | int:
    units = (("GiB", 1 << 30), ("GB", 10**9), ("MiB", 1 << 20), ("MB", 10**6), ("KiB", 1 << 10))
    return next((f"{count // each}{unit}" for unit, each in units if count and not count % each), count)


def as_template(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def finish(draft: Draft, source: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "routes.yaml")
        while True:
            if not draft.may_be_open and not draft.section("users"):
                password = draft.variable("admin_password", "a new password for the user admin")
                draft.section("users")["admin"] = {"password": password, "role": "admin"}
                draft.omit("users", "none was carried over, and a site without any is open, so admin was added")
            lines = list(_lines(draft.document, (), 0))
            body = "".join(f"{text}\n" for text, _ in lines)
            file.write_text(body, encoding="utf-8")
            report = loader.check(file, {}, needs_secrets=False)
            if not report.errors:
                break
            _take_out(draft, [(lines[error.place.line - 1][1], error.cause) for error in report.errors])
    for secret in report.missing:
        if secret.kind == "file" and "${" not in secret.name:
            draft.omit(f"file {secret.name}", "it is not on this machine, and the site needs it")
    draft.variables = {name: meaning for name, meaning in draft.variables.items() if f"${{{name}}}" in body}
    return f"{''.join(_preface(draft, source))}\n" + body.lstrip("\n")


def _preface(draft: Draft, source: str) -> Iterator[str]:
    yield f"# Imported from {printable(source)}.\n"
    for title, items in draft.remarks():
        yield f"#\n# {title}\n"
        for item in items:
            yield textwrap.fill(printable(item), _WIDTH, initial_indent="# - ", subsequent_indent="#   ") + "\n"


def _take_out(draft: Draft, errors: list[tuple[_Path, str]]) -> None:
    doomed: dict[_Path, None] = {}
    for path, cause in errors:
        home = path[:2] if path[:1] == ("vhosts",) and len(path) > 2 else ()
        inner = path[len(home) :]
        if len(inner) < 2:
            raise CommandError(f"the route file cannot be made: {cause}")
        # A binding or a setting can go by itself. A user, listener or link without one of its keys would allow more.
        is_part = (inner[0] in _TOPOLOGY and inner[2:3] != ("type",)) or inner[0] == "listen"
        path = (*home, *(inner if is_part else inner[:2]))
        what = f"{_NOUNS.get(str(inner[0]), str(inner[0]).removesuffix('s'))} {inner[1]}"
        what += f" in vhost {home[1]}" if home else ""
        if inner[0] in _TOPOLOGY and inner[2:3] == ("bind",):
            what += f", binding {_flow(_at(draft, path))}"
        elif is_part and inner[2:] and inner[0] != "listen":
            what += f", {inner[2]}"
        draft.omit(what, f"left out: {cause}")
        doomed[path] = None
    # From the last, so that a removal moves none of the others.
    for path in reversed(doomed):
        if not any(path[:length] in doomed for length in range(len(path))):
            del _at(draft, path[:-1])[path[-1]]


def _at(draft: Draft, path: _Path) -> Any:
    value: Any = draft.document
    for step in path:
        value = value[step]
    return value


def _lines(mapping: dict[str, Any], path: _Path, level: int) -> Iterator[tuple[str, _Path]]:
    """`level` is 0 among sections, 1 among their entries and 2 among an entry's keys."""
    indent = "  " * len(path)
    for key in sorted(mapping, key=_ORDER.index) if level == 0 else mapping:
        value, here = mapping[key], (*path, key)
        if (level == 0 and not value) or ((key == "bind" or path == ("listen",)) and value == []):
            continue
        if not path and key != "site":
            yield "", here
        lead = f"{indent}{_quoted(key)}:"
        if isinstance(value, dict) and level < 2:
            below = list(_lines(value, here, 0 if path == ("vhosts",) else level + 1))
            yield lead + " {}" * (not below), here
            yield from below
        elif isinstance(value, list) and (key == "bind" or path == ("listen",) or len(_flow(value)) > _WIDTH - 20):
            yield lead, here
            yield from ((f"{indent}  - {_flow(item)}", (*here, index)) for index, item in enumerate(value))
        else:
            yield f"{lead} {_flow(value)}", here


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return _flow(value[0]) if len(value) == 1 else f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str):
        return _quoted(value if isinstance(value, WithVariables) else value.replace("${", "$${"))
    return str(value).lower()


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return yaml.dump("".join(text), default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")
