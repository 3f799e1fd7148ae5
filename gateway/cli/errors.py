"""How a command fails: one line on stderr, and an exit code."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
