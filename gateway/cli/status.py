"""`crossdock status` and `acknowledge`. A status shows the problems, and then tables with the worst rows first."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Final, NamedTuple

import typer

from gateway.cli.client.http import UNREACHABLE, AdminClient, admin_command
from gateway.cli.options import AsJson, argument, option
from gateway.cli.terminal import CommandError, Unreachable, clipped, fit_to_print, plain_errors, print_json, say, table
from gateway.routes.units import counted, size, span

UNHEALTHY: Final = 1
NOT_TOLD: Final = 4  # the site was not found, or refused the login
_ANSWER_SECONDS: Final = 10.0
_SHORTEST_INTERVAL: Final = 0.1
_HOME_AND_CLEAR: Final = "\x1b[H\x1b[J"

Json = dict[str, Any]
Row = tuple[Sequence[object], str]  # its cells and its colour
_MOST_ROWS: Final = 15
_ERROR_WIDTH: Final = 48  # the whole of it is among the problems
_COLOUR_OF_STATE: Final = {"retrying": "red", "stalled": "red", "starting": "yellow", "paused": "yellow"}
_NONE: Final = "-"


class StatusLine(NamedTuple):
    """One line of `crossdock status`."""

    text: str = ""
    colour: str = ""
    is_row: bool = False


@admin_command
def status(
    site: AdminClient,
    watch: Annotated[bool, option("--watch -w", "Show it again and again, until Ctrl-C.")] = False,
    interval: Annotated[float | None, option("--interval DURATION", "With --watch. Default: 2s.")] = None,
    show_all: Annotated[bool, option("--all", "Every row of long tables, not only the worst.")] = False,
    strict: Annotated[bool, option("--strict", "Count warnings as unhealthy too.")] = False,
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
            _show(_lines_of(seen, show_all))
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
                lines = _lines_of(seen, show_all)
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
    ids: Annotated[list[str], argument("PROBLEM...", "As `crossdock status` shows it in brackets, or a glob.")],
    undo: Annotated[bool, option("--undo", "Let it count again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say that you know of a problem. It no longer counts, until it gets worse or comes anew."""
    answer = site.post("/v1/problems/acknowledge", {"ids": ids, "undo": undo})
    if as_json:
        print_json(answer)
        return
    for problem in answer["problems"]:
        say(f"{'counts again' if undo else 'acknowledged'}: {problem['text']}")


def _lines_of(seen: Json, show_all: bool) -> list[StatusLine]:
    most = None if show_all else _MOST_ROWS
    try:
        parts = [
            list(_verdict(seen, most)),
            _links(seen["links"], most),
            _sites(seen["sites"], most),
            _streams(seen["streams"], most),
            list(_summary(seen, most)),
        ]
    except KeyError as missing:
        raise CommandError(f"the site's status has no {missing}; use the site's own version of crossdock") from None
    return [line for part in parts if part for line in (*part, StatusLine())][:-1]


def _verdict(seen: Json, most: int | None) -> Iterator[StatusLine]:
    problems = seen["problems"]
    errors = sum(problem["severity"] == "error" for problem in problems)
    counts = [counted(count, noun) for count, noun in ((errors, "error"), (len(problems) - errors, "warning")) if count]
    known = seen["acknowledged"]
    counts += [f"{len(known):,} acknowledged"] if known else []
    verdict = ("healthy" if seen["healthy"] else "UNHEALTHY") + (f": {', '.join(counts)}" if counts else "")
    about = f"crossdock {seen['version']}, up {span(seen['uptime_seconds'])}"
    yield StatusLine(
        f"site {seen['site']} is {verdict} ({about})", "red" if errors else "yellow" if problems else "green"
    )
    for problem in problems[:most]:
        is_error = problem["severity"] == "error"
        yield StatusLine(
            f"  {'ERROR  ' if is_error else 'warning'}  {_sentence(problem)}", "red" if is_error else "yellow"
        )
        if problem["kind"] == "routes":
            yield from (StatusLine(f"{'':11}{error}", "red") for error in seen["route_file"]["errors"][1:most])
    yield from _rest(len(problems), most)
    yield from (StatusLine(f"  known    {_sentence(problem)}") for problem in known[:most])
    yield from _rest(len(known), most)


def _sentence(problem: Json) -> str:
    return f"{problem['text']}; {problem['advice']} [{problem['id']}]"


def _links(links: list[Json], most: int | None) -> list[StatusLine]:
    def row(link: Json) -> Row:
        cells = (
            link["name"],
            _direction(link),
            link["state"],
            _rate(link["rate"]),
            f"{link['backlog']:,}",
            _age(link["oldest_seconds"]),
            f"{link['in_parking']:,}",
            f"{link['dropped']:,}",
            _age(link["next_try_seconds"]),
            clipped(link["error"] or "", _ERROR_WIDTH),
        )
        return cells, _COLOUR_OF_STATE.get(link["state"], "")

    def urgency(link: Json) -> tuple[bool, bool, float, int, str]:
        colour = _COLOUR_OF_STATE.get(link["state"])
        return colour != "red", not colour, -(link["oldest_seconds"] // 10), -link["in_parking"], link["name"]

    headings = ("LINK", "WAY", "STATE", "RATE", "BACKLOG", "AGE", "PARKED", "DROPPED", "NEXT TRY", "ERROR")
    return _table(headings, list(map(row, sorted(links, key=urgency))), range(3, 9), most)


def _direction(link: Json) -> str:
    source, destination = link["from"]["remote"], link["to"]["remote"]
    texts = {"push": f"to {destination}", "pull": f"from {source}", "both": f"with {destination}", "local": "local"}
    return texts.get(link["direction"], f"{source} to {destination}")


def _sites(sites: list[Json], most: int | None) -> list[StatusLine]:
    def row(site: Json) -> Row:
        away = span(max(time.time() - datetime.fromisoformat(site["last_seen"]).timestamp(), 0))
        cells = [site["name"], "connected" if site["connected"] else f"away {away}"]
        for way in ("to", "from"):
            cells += [_rate(site[f"rate_{way}"]), f"{site[f'backlog_{way}']:,}", _age(site[f"oldest_seconds_{way}"])]
        colour = "" if site["connected"] else "red" if site["backlog_to"] else "yellow"
        return [*cells, f"{site['parked']:,}"], colour

    ordered = sorted(sites, key=lambda site: (site["connected"], -(site["oldest_seconds_to"] // 10), site["name"]))
    headings = ("SITE", "STATE", "RATE TO", "BACKLOG", "AGE", "RATE FROM", "BACKLOG", "AGE", "PARKED")
    return _table(headings, list(map(row, ordered)), range(2, 9), most)


def _streams(streams: list[Json], most: int | None) -> list[StatusLine]:
    pairs = [(stream, reader) for stream in streams for reader in stream["readers"] or [{}]]
    rows: list[Row] = []
    for stream, reader in sorted(pairs, key=lambda pair: (-pair[1].get("lag", 0), pair[0]["name"])):
        name = stream["name"] if stream["vhost"] == "/" else f"{stream['name']} ({stream['vhost']})"
        figures = [f"{reader[field]:,}" if reader else _NONE for field in ("lag", "unacknowledged", "missed")]
        who = f"{reader['name']} ({reader['kind']})" if reader else _NONE
        cells = [name, f"{stream['messages']:,}", size(stream["bytes"]), who, *figures]
        rows.append((cells, "yellow" if reader.get("missed") else ""))
    return _table(("STREAM", "MESSAGES", "SIZE", "READER", "LAG", "UNACKED", "MISSED"), rows, (1, 2, 4, 5, 6), most)


def _summary(seen: Json, most: int | None) -> Iterator[StatusLine]:
    room, store, totals, file = seen["flow"], seen["store"], seen["totals"], seen["route_file"]
    blocked = f"publishers are BLOCKED: {room['blocked']}" if room["blocked"] else "publishers are not blocked"
    if room["held_back"]:
        blocked = f"publishers into {counted(len(room['held_back']), 'queue')} are BLOCKED"
    clients = f"{counted(totals['connections'], 'connection')}, {counted(totals['consumers'], 'consumer')}"
    yield StatusLine(f"clients  {clients}; {blocked}", "red" if "BLOCKED" in blocked else "")
    yield StatusLine(
        f"queues   {totals['queues']:,}, with {totals['ready']:,} ready and {totals['unacked']:,} unacknowledged"
    )
    messages = f"messages take {size(room['message_bytes'])} of {size(room['message_limit_bytes'])}"
    yield StatusLine(f"memory   {size(room['memory_bytes'])} of {size(room['memory_limit_bytes'])}; {messages}")
    if (free := room["disk_free_bytes"]) is not None:
        yield StatusLine(f"disk     {size(free)} free; publishers wait below {size(room['disk_floor_bytes'])}")
    traits = [store["kind"], "replicated" if store["replicated"] else "not replicated"]
    yield StatusLine(f"store    {', '.join(traits + ['encrypted'] * store['encrypted'])}: {store['text']}")
    if store["node"]:
        yield StatusLine(
            f"nodes    {store['node']} is active; standing by: {', '.join(store['standby_nodes']) or 'none'}"
        )
    drops = [f"{count:,} {cause}" for cause, count in seen["drops"].items()]
    yield StatusLine(f"drops    {', '.join(drops[:most]) or 'none'} since the start")
    applied = f"applied {span(max(time.time() - file['applied_at'], 0))} ago"
    yield StatusLine(f"routes   {file['path']}, {applied}{'; a later one was REFUSED' if file['errors'] else ''}")


def _table(headings: Sequence[str], rows: list[Row], numeric: Collection[int], most: int | None) -> list[StatusLine]:
    if not rows:
        return []
    texts = table(headings, (cells for cells, _ in rows[:most]), numeric)
    colours = ["", *(colour for _, colour in rows[:most])]
    return [
        *(StatusLine(text, colour, True) for text, colour in zip(texts, colours, strict=True)),
        *_rest(len(rows), most),
    ]


def _rest(count: int, most: int | None) -> list[StatusLine]:
    return [StatusLine(f"  and {count - most:,} more; --all shows them")] if most is not None and count > most else []


def _rate(per_second: float) -> str:
    return f"{per_second:.1f}/s" if 0 < per_second < 10 else f"{per_second:,.0f}/s"


def _age(seconds: float | None) -> str:
    return span(seconds) if seconds else _NONE
