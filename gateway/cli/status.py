"""`crossdock status` and `acknowledge`."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated, Any, Final

import typer

from gateway.cli.client.admin import UNREACHABLE, AdminClient, admin_command
from gateway.cli.options import AsJson, seconds
from gateway.cli.status_text import StatusLine, lines_of
from gateway.cli.terminal import CommandError, Unreachable, clipped, fit_to_print, plain_errors, print_json, say

UNHEALTHY: Final = 1
NOT_TOLD: Final = 4  # the site was not found, or refused the login
_ANSWER_SECONDS: Final = 10.0
_SHORTEST_INTERVAL: Final = 0.1
_HOME_AND_CLEAR: Final = "\x1b[H\x1b[J"


@admin_command
def status(
    site: AdminClient,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again and again, until Ctrl-C.")] = False,
    interval: Annotated[
        float | None, typer.Option(parser=seconds, metavar="DURATION", help="With --watch. Default: 2s.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Every row of long tables, not only the worst.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Count warnings as unhealthy too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a running site's problems, links and resources.

    Exits with 0 if it is healthy, 1 if not, 3 if it cannot be reached, and 4 if it cannot be asked.
    """
    if interval is not None and (not watch or interval < _SHORTEST_INTERVAL):
        raise typer.BadParameter("--interval needs --watch, and at least 100ms")
    site.patience = _ANSWER_SECONDS
    with plain_errors(NOT_TOLD, UNREACHABLE):
        if watch:
            _watch(site, interval or 2, show_all, as_json)
            return
        seen = _ask(site)
    with plain_errors(NOT_TOLD):
        if as_json:
            print_json(seen)
        else:
            _show(lines_of(seen, show_all))
    if not seen["healthy"] or (strict and seen["problems"]):
        raise typer.Exit(UNHEALTHY)


def _ask(site: AdminClient) -> dict[str, Any]:
    seen = site.get("/v1/status")
    if not isinstance(seen, dict) or "healthy" not in seen:
        raise site.client.stranger("a site's status")
    return seen


def _watch(site: AdminClient, interval: float, show_all: bool, as_json: bool) -> None:
    """It outlasts a restart of the site. A refused login ends it, as more tries would lock the user out."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            try:
                seen = _ask(site)
                lines = lines_of(seen, show_all)
            except CommandError as error:
                if not isinstance(error, Unreachable) and error.status < 500:
                    raise
                seen, lines = {"healthy": False, "error": str(error)}, [StatusLine(f"UNREACHABLE  {error}", "red")]
                site.look_again()
            if as_json:
                print_json(seen)
            else:
                _show_frame([StatusLine(time.strftime("%Y-%m-%d %H:%M:%S")), *lines])
            time.sleep(interval)


def _show_frame(lines: list[StatusLine]) -> None:
    if not sys.stdout.isatty():
        _show([*lines, StatusLine()])
        return
    # The problems stand at the top, and must not scroll away.
    width, height = shutil.get_terminal_size()
    kept, room = [], height - 2
    for line in lines:
        text = fit_to_print(line.text)
        room -= 1 if line.is_row else -(-len(text) // width) or 1
        if room < 0:
            kept.append(StatusLine("(more does not fit)"))
            break
        kept.append(line._replace(text=clipped(text, width) if line.is_row else text))
    _show(kept, _HOME_AND_CLEAR)


def _show(lines: list[StatusLine], before: str = "") -> None:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    texts = ((fit_to_print(line.text), line.colour if has_colour else "") for line in lines)
    print(before + "\n".join(typer.style(text, fg=colour) if colour else text for text, colour in texts), flush=True)


@admin_command
def acknowledge(
    site: AdminClient,
    ids: Annotated[
        list[str], typer.Argument(metavar="PROBLEM...", help="As `crossdock status` shows it in brackets, or a glob.")
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Let it count again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say that you know of a problem. It no longer counts, until it gets worse or comes anew."""
    answer = site.post("/v1/problems/acknowledge", {"ids": ids, "undo": undo})
    if as_json:
        print_json(answer)
        return
    for problem in answer["problems"]:
        say(f"{'counts again' if undo else 'acknowledged'}: {problem['text']}")
