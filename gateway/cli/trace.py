"""`crossdock trace`."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Annotated, Any, Final

import typer

from gateway.cli.client.http import AdminClient, admin_command, path_to
from gateway.cli.options import AsJson, argument, option
from gateway.cli.terminal import print_json, say, table
from gateway.routes.units import span

_SITES_NAMED: Final = 10
_STATES: Final = {"unreachable": "could not be reached", "busy": "did not answer in full"}


@admin_command
def trace(
    site: AdminClient,
    message_id: Annotated[str, argument("ID", "The publisher's id, or one that a site gave it.")],
    timeout: Annotated[float, option("--timeout DURATION", "How long to wait for other sites.")] = "5s",  # type: ignore[assignment]  # typer parses the default too
    as_json: AsJson = False,
) -> None:
    """Show what happened to a recent message.

    It asks this site and those linked to it, and exits with 1 if none has a record of the message.
    """
    found = site.get(path_to("trace", message_id), {"timeout": f"{timeout:.3f}"}, wait=timeout)
    if as_json:
        print_json(found)
    else:
        say(*_events(found), "", *_whereabouts(found), *_reach(found), *_gaps(found["sites"]))
    if not found["found"]:
        raise typer.Exit(1)


def _events(found: dict[str, Any]) -> list[str]:
    if not found["found"]:
        return [f"There is no record of the id {found['id']!r}."]
    has_vhosts = any(event["vhost"] != "/" for event in found["events"])
    rows = [
        (
            _moment(event["at"]),
            f"{event['site']} ({event['vhost']})" if has_vhosts else event["site"],
            event["event"].replace("_", "-"),
            event["text"] + (f" ({event['count']} times)" if "count" in event else ""),
        )
        for event in found["events"]
    ]
    return table(("TIME", "SITE", "EVENT", ""), rows)


def _whereabouts(found: dict[str, Any]) -> list[str]:
    return [
        f"It is now in queue {queue!r} at {each['site']}." for each in found["sites"] for queue in each["waiting_in"]
    ]


def _reach(found: dict[str, Any]) -> list[str]:
    """Of many sites, those that had the message, and then those whose record is the shortest."""
    involved = {event["site"] for event in found["events"]}
    answered = [each for each in found["sites"] if each["since"]]
    if len(answered) > _SITES_NAMED:
        answered.sort(key=lambda each: (each["site"] in involved, each["since"]), reverse=True)
    lines = []
    for each in answered[:_SITES_NAMED]:
        age = span(max((datetime.now(UTC) - datetime.fromisoformat(each["since"])).total_seconds(), 0))
        why = "; what is older has aged out" if each["aged_out"] else ", to its start"
        lines.append(f"The record of {each['site']} reaches back {age}{why}.")
    if more := len(answered) - len(lines):
        lines.append(f"{more} more sites answered.")
    return lines


def _gaps(sites: list[dict[str, Any]]) -> list[str]:
    by_cause: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in sites:
        if each["note"]:
            by_cause[each["state"], each["note"]].append(each["site"])
    lines = []
    for (state, note), names in by_cause.items():
        named = ", ".join(names[:_SITES_NAMED])
        if len(names) > _SITES_NAMED:
            named += f" and {len(names) - _SITES_NAMED} more"
        lines.append(f"{named} {_STATES[state]}: {note}." if state in _STATES else f"{named}: {note}.")
    return lines


def _moment(text: str) -> str:
    moment = datetime.fromisoformat(text).astimezone()
    day = "" if moment.date() == datetime.now().astimezone().date() else f"{moment:%Y-%m-%d} "
    return f"{day}{moment:%H:%M:%S}.{moment.microsecond // 1000:03}"
