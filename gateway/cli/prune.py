"""`crossdock prune`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from gateway.cli.client.admin import Admin, admin_command
from gateway.cli.errors import CommandError, note
from gateway.cli.options import AsJson, Yes
from gateway.cli.terminal import confirm, print_json, say, table
from gateway.routes.units import counted


@admin_command
def prune(
    site: Admin,
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="By default all of them.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete what has left the route file. That is queues, streams, buffers and exchanges, with their messages."""
    found = [each for each in site.get("/v1/routes")["leftovers"] if not names or each["name"] in names]
    if unknown := set(names or ()) - {each["name"] for each in found}:
        raise CommandError(f"{min(unknown)!r} is not among what has left the route file; --dry-run lists that")
    outcome = {"deleted": [], "kept": found}
    if found and not (as_json and (yes or dry_run)):
        _list(found, note if as_json else say)
    if found and not dry_run:
        confirm(f"Delete {_count(found)}, for good?", yes)
        outcome = site.post("/v1/prune", found)
    asked = {(each["vhost"], each["name"]) for each in found}
    kept = [each for each in outcome["kept"] if (each["vhost"], each["name"]) in asked]
    if as_json:
        print_json({"deleted": outcome["deleted"], "kept": kept})
    elif not found:
        say("nothing has left the route file")
    elif not dry_run:
        say(f"deleted {_count(outcome['deleted'])}")
        for each in kept:
            say(f"kept {each['kind']} {each['name']}: {each['in_use'] or 'it has gained messages meanwhile'}")


def _list(leftovers: list[dict[str, Any]], write: Callable[[str], None]) -> None:
    rows = ([each[key] for key in ("vhost", "kind", "name", "messages", "in_use")] for each in leftovers)
    for line in table(("VHOST", "KIND", "NAME", "MESSAGES", "KEPT WHILE"), rows, numeric={3}):
        write(line)


def _count(leftovers: list[dict[str, Any]]) -> str:
    messages = sum(each["messages"] for each in leftovers)
    return f"{counted(len(leftovers), 'leftover')} with {counted(messages, 'message')}"
