"""`crossdock acknowledge`."""

from typing import Annotated

import typer

from gateway.cli.client.admin import Admin, admin_command
from gateway.cli.options import AsJson
from gateway.cli.terminal import print_json, say


@admin_command
def acknowledge(
    site: Admin,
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
