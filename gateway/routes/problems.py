"""What is wrong with a route file, where it is, and what may have been meant."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Final

from msgspec import Struct

from gateway.routes.inputs import Inputs

_LONGEST_QUOTE = 80
# A hint compares a word with every name, which is too slow for thousands of errors among thousands of names.
_MOST_HINTS = 100

_SHORTEST: Final = 4
# Names that differ only in these are a series, as `jobs-1` and `jobs-2` or `shop.de` and `shop.dk` are.
_NUMBERING: Final = re.compile(r"\d+|(?<![a-z])[a-z]{1,2}(?![a-z])")


class Position(Struct, frozen=True, order=True, gc=False):
    """A place in a file, counted from 1."""

    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}:{self.column}"


@dataclass(frozen=True, slots=True, order=True)
class Diagnostic:
    """An error or a warning."""

    place: Position
    cause: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.place}: {'warning: ' if self.is_warning else ''}{self.cause}"


class RouteFileError(Exception):
    """A route file that cannot be used. Its text is every error, one a line."""


class BadValue(ValueError):
    """A value that cannot be used. The text names the cause, and the caller knows the place."""


@dataclass(frozen=True, slots=True, order=True)
class MissingSecret:
    """A variable that is unset or a file that is missing, which `check --no-secrets` allows."""

    place: Position
    kind: str  # "variable" or "file"
    name: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {printable(self.cause)}"


class Findings:
    """Collects problems, so that one run reports them all. One met again through an alias counts once."""

    def __init__(self) -> None:
        self.errors: set[Diagnostic] = set()
        self.warnings: set[Diagnostic] = set()
        self.missing: set[MissingSecret] = set()
        self.inputs = Inputs()

    def error(self, place: Position, cause: str) -> None:
        self.errors.add(Diagnostic(place, printable(cause)))

    def warn(self, place: Position, cause: str) -> None:
        self.warnings.add(Diagnostic(place, printable(cause), is_warning=True))

    def hint(self, word: str, choices: Iterable[str]) -> str:
        return did_you_mean(word, choices) if len(self.errors) + len(self.warnings) < _MOST_HINTS else ""


def printable(text: str) -> str:
    """Escape what could move a terminal's cursor, start a new log line or go unseen."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(text: str) -> str:
    """Text from the file, fit for a message. A URL in the wrong place must not give its login away."""
    text = re.sub(r"(?s)://.*", "://...", text)
    if ":" in text.rpartition("@")[0].partition("://")[0]:  # a URL that lacks its scheme
        text = text.partition(":")[0] + ":..."
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else f"`{text[:_LONGEST_QUOTE]}...`"


def one_of(choices: Iterable[str]) -> str:
    *others, last = map(quote, choices)
    return f"{', '.join(others)} or {last}" if others else last


def closest(word: str, choices: Iterable[str]) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word[:_LONGEST_QUOTE].strip().casefold(), by_folded, n=1, cutoff=0.65)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the closest choice, or nothing if none is close."""
    choice = closest(word, choices)
    return f"; did you mean {quote(choice)}?" if choice else ""


def one_typo_from(name: str, others: Iterable[str]) -> str | None:
    """The first that differs in its case, or by a letter that is missing, added, wrong or swapped with the next."""
    folded = name.casefold()
    for other in others if len(name) >= _SHORTEST else ():
        if other != name and abs(len(other) - len(name)) <= 1 and _is_near(folded, other.casefold()):
            return other
    return None


def _is_near(one: str, other: str) -> bool:
    if one == other:
        return True
    shortest = min(len(one), len(other))
    same = next((at for at in range(shortest) if one[at] != other[at]), shortest)
    a, b = one[same:], other[same:]
    is_one_edit = a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
    return is_one_edit and _NUMBERING.sub("", one) != _NUMBERING.sub("", other)


def stubs_of(name: str) -> set[str]:
    """Two names that are one typo apart have one of these in common, so they can serve as an index."""
    folded = name.casefold()
    return {folded, *(folded[:at] + folded[at + 1 :] for at in range(len(folded)))}
