"""What is wrong with a route file, and where."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

_LONGEST_QUOTE = 80


@dataclass(frozen=True, slots=True, order=True)
class Place:
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}:{self.column}"


@dataclass(frozen=True, slots=True, order=True)
class Problem:
    place: Place
    cause: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.place}: {'warning: ' if self.is_warning else ''}{self.cause}"


class RouteFileError(Exception):
    """A route file that cannot be used. Its text is every error, one a line."""

    def __init__(self, errors: tuple[Problem, ...], warnings: tuple[Problem, ...] = ()) -> None:
        super().__init__(errors, warnings)
        self.errors = errors
        self.warnings = warnings

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def printable(text: str) -> str:
    """Escape what could move a terminal's cursor, start a new log line or go unseen."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(text: str) -> str:
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else f"`{text[:_LONGEST_QUOTE]}...`"


def one_of(choices: Iterable[str]) -> str:
    *others, last = map(quote, choices)
    return f"{', '.join(others)} or {last}" if others else last


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the closest choice, or nothing if none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    closest = get_close_matches(word[:_LONGEST_QUOTE].strip().casefold(), by_folded, n=1)
    return f"; did you mean {quote(by_folded[closest[0]])}?" if closest else ""
