"""`crossdock plan`, `reload` and `prune`: changing a running site."""

import os
import secrets
from pathlib import Path
from typing import Annotated, Any, Final

from gateway.cli.client.http import AdminClient, admin_command
from gateway.cli.options import AsJson, Yes, argument, option
from gateway.cli.terminal import CommandError, confirm, note, print_json, say, table
from gateway.routes.units import counted

_LOADING_SECONDS: Final = 120  # a file of thousands of queues takes a while to read

_SIGNS: Final = {"add": "+", "change": "~", "remove": "-", "restart": "!"}


@admin_command
def plan(
    site: AdminClient,
    file: Annotated[Path | None, argument("FILE", "By default the site's own file, as it is on disk now.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a route file would change on a running site. It changes nothing."""
    if file is not None:
        site.prefer(file)
    if file is None or _is_same(file, site.get("/v1/routes")["file"]):
        # The site has the variables that its file needs, and this shell may not.
        outcome = site.post("/v1/plan", wait=_LOADING_SECONDS)
    else:
        outcome = _plan_for(site, file)
    _show(outcome, as_json, "a reload would change nothing")
    if outcome["errors"]:
        raise CommandError("a reload would be refused")


def _show(outcome: dict[str, Any], as_json: bool, if_none: str) -> None:
    if as_json:
        print_json(outcome)
        return
    for change in outcome["changes"]:
        place = "" if change["vhost"] in (None, "/") else f" in vhost {change['vhost']}"
        waiting = f"  [{change['backlog']:,} waiting]" if change["backlog"] else ""
        detail = f": {change['detail']}" if change["detail"] else ""
        say(f"{_SIGNS[change['action']]} {change['kind']} {change['name']}".rstrip() + place + detail + waiting)
    if not outcome["changes"] and not outcome["errors"]:
        say(if_none)
    for warning in outcome["warnings"]:
        note(warning if "warning: " in warning else f"warning: {warning}")
    note(*outcome["errors"])


def _plan_for(site: AdminClient, file: Path) -> dict[str, Any]:
    from msgspec import json

    from gateway.reload.snapshot import outline
    from gateway.routes import loader

    report = loader.check(file)
    outcome: dict[str, Any] = {"changes": [], "warnings": [], "errors": list(map(str, report.errors))}
    if report.routes is not None:
        body = json.encode(outline(report.routes, file.parent, secrets.token_hex(16)))
        outcome = site.post("/v1/plan", body, wait=_LOADING_SECONDS)
    outcome["warnings"][:0] = map(str, report.warnings)
    return outcome


def _is_same(file: Path, sites_own: str) -> bool:
    try:
        return os.path.samefile(file, sites_own)
    except OSError:
        return False


@admin_command
def reload(site: AdminClient, as_json: AsJson = False) -> None:
    """Have a running site apply its route file. It does so whole or not at all."""
    try:
        outcome = site.post("/v1/reload", wait=_LOADING_SECONDS)
    except CommandError as refusal:
        if "errors" in refusal.answer:
            _show({"changes": [], **{part: refusal.answer[part] for part in ("warnings", "errors")}}, as_json, "")
        raise
    _show(outcome, as_json, "nothing has changed")


@admin_command
def prune(
    site: AdminClient,
    names: Annotated[list[str] | None, argument("NAME", "By default all of them.")] = None,
    dry_run: Annotated[bool, option("--dry-run", "Only list them.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete what has left the route file. That is queues, streams, buffers and exchanges, with their messages."""
    found = [each for each in site.get("/v1/routes")["leftovers"] if not names or each["name"] in names]
    if unknown := set(names or ()) - {each["name"] for each in found}:
        raise CommandError(f"{min(unknown)!r} is not among what has left the route file; --dry-run lists that")
    outcome = {"deleted": [], "kept": found}
    if found and not (as_json and (yes or dry_run)):
        rows = ([each[key] for key in ("vhost", "kind", "name", "messages", "in_use")] for each in found)
        (note if as_json else say)(*table(("VHOST", "KIND", "NAME", "MESSAGES", "KEPT WHILE"), rows, numeric={3}))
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


def _count(leftovers: list[dict[str, Any]]) -> str:
    messages = sum(each["messages"] for each in leftovers)
    return f"{counted(len(leftovers), 'leftover')} with {counted(messages, 'message')}"
