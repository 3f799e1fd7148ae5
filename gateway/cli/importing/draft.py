"""A route file in the making, with what did not get into it."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import quote

from adapters.link.specs import join_address
from broker.model.settings import DEFAULT_VHOST
from gateway.routes.yaml.text import Unreadable, read_text

MAX_INPUT_BYTES: Final = 32 << 20

Entry = dict[str, Any]
# The originals have none, so their users may well send one id twice on purpose.
NO_DEDUP: Final[Entry] = {"dedup": False}


class CannotImport(Exception):
    """The text is for the user, and holds no secret."""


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
        raise CannotImport(f"{where}: the file {error.cause}") from None


def size(count: int) -> str | int:
    units = (("GiB", 1 << 30), ("GB", 10**9), ("MiB", 1 << 20), ("MB", 10**6), ("KiB", 1 << 10))
    return next((f"{count // each}{unit}" for unit, each in units if count and not count % each), count)


def as_template(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
