"""Output and errors for people. Names and messages come from others, so no control character is passed on."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unicodedata import combining, east_asian_width

import typer

from gateway.routes.problems import printable


class CommandError(Exception):
    """The text is for the user. `answer` and its HTTP `status` are the site's own, if it gave one."""

    def __init__(self, text: str, answer: Mapping[str, Any] | None = None, status: int = 0) -> None:
        super().__init__(text)
        self.answer = answer or {}
        self.status = status


class Unreachable(CommandError):
    """No site answered."""


@contextmanager
def plain_errors(code: int = 1, unreachable_code: int = 1) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        note(f"error: {error}")
        raise typer.Exit(unreachable_code if isinstance(error, Unreachable) else code) from None
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        note(f"error: {error.filename or 'input or output failed'}: {error.strerror}")
        raise typer.Exit(code) from None


def note(*lines: object) -> None:
    for line in lines:
        print(printable(str(line)), file=sys.stderr, flush=True)


def say(*lines: object) -> None:
    print("".join(f"{fit_to_print(str(line))}\n" for line in lines), end="", flush=True)


def fit_to_print(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def confirm(question: str, is_agreed: bool) -> None:
    """Returns only if the user agrees, now or by `--yes`."""
    if is_agreed:
        return
    if not sys.stdin.isatty():
        raise CommandError(f"{question} There is no terminal to ask on, so nothing was changed; give --yes to go ahead")
    sys.stdout.flush()
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CommandError("nothing was changed")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[int] = ()) -> list[str]:
    """`numeric` are the columns, by index, to align on the right."""
    cells = [list(headings), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        room = " " * (widths[index] - _width(cell))
        return room + cell if index in numeric else cell + room

    return ["  ".join(padded(index, cell) for index, cell in enumerate(row)).rstrip() for row in cells]


def _width(text: str) -> int:
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)
