"""`crossdock plan`."""

import os
import secrets
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from gateway.cli.client.admin import Admin, admin_command
from gateway.cli.errors import CommandError, note
from gateway.cli.options import AsJson
from gateway.cli.terminal import print_json, say

LOADING_SECONDS: Final = 120  # a file of thousands of queues takes a while to read

_SIGNS: Final = {"add": "+", "change": "~", "remove": "-", "restart": "!"}


@admin_command
def plan(
    site: Admin,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="By default the site's own file, as it is on disk now.", readable=False),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a route file would change on a running site. It changes nothing."""
    if file is not None:
        site.prefer(file)
    if file is None or _is_same(file, site.get("/v1/routes")["file"]):
        # The site has the variables that its file needs, and this shell may not.
        outcome = site.post("/v1/plan", wait=LOADING_SECONDS)
    else:
        outcome = _plan_for(site, file)
    show(outcome, as_json, "a reload would change nothing")
    if outcome["errors"]:
        raise CommandError("a reload would be refused")


def show(outcome: dict[str, Any], as_json: bool, if_none: str) -> None:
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
    for error in outcome["errors"]:
        note(error)


def _plan_for(site: Admin, file: Path) -> dict[str, Any]:
    from msgspec import json

    from gateway.reload.snapshot import outline
    from gateway.routes import loader

    report = loader.check(file)
    outcome: dict[str, Any] = {"changes": [], "warnings": [], "errors": list(map(str, report.errors))}
    if report.routes is not None:
        body = json.encode(outline(report.routes, file.parent, secrets.token_hex(16)))
        outcome = site.post("/v1/plan", body, wait=LOADING_SECONDS)
    outcome["warnings"][:0] = map(str, report.warnings)
    return outcome


def _is_same(file: Path, sites_own: str) -> bool:
    try:
        return os.path.samefile(file, sites_own)
    except OSError:
        return False
