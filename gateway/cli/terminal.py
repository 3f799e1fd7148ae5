"""Output for people. Names, errors and messages come from others, so nothing here passes a control character on."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence
from unicodedata import combining, east_asian_width

from gateway.cli.errors import CommandError
from gateway.routes.problems import printable


def say(text: str = "") -> None:
    print(fit_to_print(text))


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
