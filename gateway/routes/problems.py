"""What is wrong with a route file, and where."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from gateway.routes.inputs import Inputs

_LONGEST_QUOTE = 80
# A hint compares a word with every name, which is too slow for thousands of errors among thousands of names.
_MOST_HINTS = 100


@dataclass(frozen=True, slots=True, order=True)
class Position:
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

    def __init__(self, errors: tuple[Diagnostic, ...], warnings: tuple[Diagnostic, ...] = ()) -> None:
        super().__init__(errors, warnings)
        self.errors = errors
        self.warnings = warnings

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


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
