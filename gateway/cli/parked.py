"""`crossdock parked`: list, show, replay and drop."""

import base64
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from broker.model.names import PARKED_SUFFIX
from gateway.cli.client.http import AdminClient, admin_command
from gateway.cli.options import AsJson, Yes, argument, option
from gateway.cli.terminal import CommandError, confirm, note, print_json, say, table
from gateway.routes.units import counted, size, span

# A search or a replay reads through the queue, however deep it is.
_WAIT_SECONDS: Final = 3600
_PAGE: Final = 1000

parked = typer.Typer(no_args_is_help=True, help="Look at, replay and drop parked messages and dead letters.")

_QUEUE_HELP: Final = "A parking or dead-letter queue, or the name of a link."
QueueName = Annotated[str, argument("QUEUE", _QUEUE_HELP)]
Serials = Annotated[list[int] | None, argument("SERIAL", "As `parked list QUEUE` shows them.")]
QueueVhost = Annotated[str | None, option("--vhost NAME", "Needed if several have such a queue.")]
All = Annotated[bool, option("--all", "Every parked message or dead letter in the queue.")]


@dataclass
class Criteria:
    """The options that choose messages."""

    id: Annotated[str | None, option("--id ID", "Only those with this id.")] = None
    reason: Annotated[str | None, option("--reason TEXT", "Only those whose reason has this text.")] = None
    key: Annotated[str | None, option("--key GLOB", "Only those whose key matches, as in 'orders.*'.")] = None
    origin: Annotated[str | None, option("--origin SITE", "Only those that were published there.")] = None
    older_than: Annotated[float | None, option("--older-than DURATION", "Only those that have waited so long.")] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@parked.command("list")
@admin_command
def list_(
    site: AdminClient,
    name: Annotated[str | None, argument("QUEUE", _QUEUE_HELP)] = None,
    *,
    criteria: Criteria,
    limit: Annotated[int, option("--limit N", "Show at most so many.", min=1)] = 50,
    vhost: QueueVhost = None,
    as_json: AsJson = False,
) -> None:
    """List the parking and dead-letter queues, or the messages in one."""
    wanted = criteria.given()
    if name is None:
        if wanted:
            raise CommandError("a filter needs a queue; `crossdock parked list` shows them")
        _list_queues([each for each in site.get("/v1/parked") if vhost in (None, each["vhost"])], as_json)
        return
    query, cases, more = _place(site, name, vhost) | wanted, list[dict[str, Any]](), True
    while more and len(cases) < limit:
        page = {"offset": len(cases), "limit": min(limit - len(cases), _PAGE)}
        found = site.get("/v1/parked/messages", query | page, _WAIT_SECONDS)
        cases, more = cases + found["messages"], found["more"]
    if as_json:
        print_json({"messages": cases, "more": more})
        return
    rows = [
        (c["serial"], span(c["age_seconds"]), c["id"], c["origin"], c["key"], size(c["size"]), c["reason"] or "-")
        for c in cases
    ]
    lines = table(("SERIAL", "AGE", "ID", "ORIGIN", "KEY", "SIZE", "REASON"), rows, {0, 1, 5})
    say(*(lines if rows else [f"No {'such ' if wanted else ''}message waits in {query['queue']}."]))
    if more:
        note("there are more; narrow the list with a filter, or raise --limit")


@parked.command()
@admin_command
def show(
    site: AdminClient,
    name: QueueName,
    serial: Annotated[int | None, argument("SERIAL", "As `parked list QUEUE` shows it.")] = None,
    message_id: Annotated[str | None, option("--id ID", "The one with this id.")] = None,
    only_body: Annotated[bool, option("--body", "Write only the body, byte for byte.")] = False,
    vhost: QueueVhost = None,
    as_json: AsJson = False,
) -> None:
    """Show one message, with its headers and body."""
    if (serial is None) == (message_id is None):
        raise CommandError("name the message by its serial or by --id")
    place = _place(site, name, vhost)
    serial = _only_one(site, place, {"id": message_id}) if serial is None else serial
    found = site.get(f"/v1/parked/messages/{serial}", place, _WAIT_SECONDS)
    message = found["message"]
    if as_json:
        print_json(found)
    elif only_body and not sys.stdout.isatty():
        sys.stdout.buffer.write(_body_of(message))
    else:
        if not only_body:
            say(*_description(found))
        binary = f"(binary, {size(found['size'])}; --body > FILE saves it)"
        say(*message.get("body", binary).splitlines())


@parked.command()
@admin_command
def replay(
    site: AdminClient,
    name: QueueName,
    serials: Serials = None,
    every: All = False,
    *,
    criteria: Criteria,
    body_file: Annotated[str | None, option("--body-file FILE", "A new body; - is standard input.")] = None,
    edit: Annotated[bool, option("--edit", "Correct the body in $VISUAL or $EDITOR.")] = False,
    set_key: Annotated[str | None, option("--set-key KEY", "A new key.")] = None,
    set_header: Annotated[list[str] | None, option("--set-header NAME=VALUE", "Add or replace one.")] = None,
    remove_header: Annotated[list[str] | None, option("--remove-header NAME", "Remove one.")] = None,
    to_queue: Annotated[str | None, option("--to-queue QUEUE", "Send them here, not back.")] = None,
    dry_run: Annotated[bool, option("--dry-run", "Only count them.")] = False,
    vhost: QueueVhost = None,
    as_json: AsJson = False,
) -> None:
    """Send messages again. They go through the link that parked them, or to the queue in which they died."""
    choice = _choice(serials, every, criteria.given())
    change: dict[str, Any] = {} if set_key is None else {"key": set_key}
    if set_header or remove_header:
        change["headers"] = dict.fromkeys(remove_header or ()) | dict(map(_header, set_header or ()))
    if edit and body_file is not None:
        raise CommandError("give one of --edit and --body-file")
    place, draft = _place(site, name, vhost), None
    if (edit or body_file is not None) and not serials:
        serials = [_only_one(site, place, {} if every else choice)]
        choice = {"serials": serials}
    if edit and len(serials or ()) != 1:
        raise CommandError("a new body is for one message, so name exactly one serial")
    if body_file is not None:
        change["body_base64"] = _base64(sys.stdin.buffer.read() if body_file == "-" else Path(body_file).read_bytes())
    elif edit and serials:
        draft = _edited(site.get(f"/v1/parked/messages/{serials[0]}", place, _WAIT_SECONDS)["message"])
        change["body_base64"] = _base64(draft.read_bytes())
    order = place | choice | {"change": change or None, "to_queue": to_queue, "dry_run": dry_run}
    try:
        result = site.post("/v1/parked/replay", order, wait=_WAIT_SECONDS)
        if draft is not None and result["done"]:
            draft.unlink()
    finally:
        if draft is not None and draft.exists():
            note(f"your correction is in {draft}; --body-file takes it")
    _report(result, "Would replay" if dry_run else "Replayed", result["matched" if dry_run else "done"], as_json)


@parked.command()
@admin_command
def drop(
    site: AdminClient,
    name: QueueName,
    serials: Serials = None,
    every: All = False,
    *,
    criteria: Criteria,
    yes: Yes = False,
    vhost: QueueVhost = None,
    as_json: AsJson = False,
) -> None:
    """Delete messages for good. It asks first."""
    choice = _choice(serials, every, criteria.given())
    order = _place(site, name, vhost) | choice
    if not yes:
        preview = site.post("/v1/parked/drop", order | {"dry_run": True}, wait=_WAIT_SECONDS)
        if not preview["matched"]:
            _report(preview, "Dropped", 0, as_json)
            return
        confirm(f"Drop {counted(preview['matched'], 'message')} from {order['queue']} for good?", False)
        # Only what was counted, however long the answer took.
        order["up_to"] = preview["up_to"]
    result = site.post("/v1/parked/drop", order, wait=_WAIT_SECONDS)
    _report(result, "Dropped", result["done"], as_json)


def _place(site: AdminClient, name: str, vhost: str | None) -> dict[str, Any]:
    known = [each for each in site.get("/v1/parked") if vhost in (None, each["vhost"])]
    queue = name if any(each["queue"] == name for each in known) else name + PARKED_SUFFIX
    found = [each for each in known if each["queue"] == queue]
    if len(found) > 1:
        raise CommandError(f"{', '.join(each['vhost'] for each in found)} each have such a queue; choose with --vhost")
    return {"queue": found[0]["queue"], "vhost": found[0]["vhost"]} if found else {"queue": name, "vhost": vhost or "/"}


def _only_one(site: AdminClient, place: dict[str, Any], wanted: dict[str, Any]) -> int:
    found = site.get("/v1/parked/messages", place | wanted | {"limit": 1}, _WAIT_SECONDS)
    if not found["messages"]:
        raise CommandError(f"no such message waits in {place['queue']}")
    if found["more"]:
        raise CommandError(f"several messages in {place['queue']} match; name one by its serial")
    return int(found["messages"][0]["serial"])


def _choice(serials: list[int] | None, every: bool, wanted: dict[str, Any]) -> dict[str, Any]:
    if [bool(serials), every, bool(wanted)].count(True) != 1:
        raise CommandError("choose the messages in one way: by their serials, by a filter such as --reason, or --all")
    return wanted or ({"all": True} if every else {"serials": serials})


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise CommandError(f"--set-header takes NAME=VALUE, not {text!r}")
    return name, value


def _edited(message: dict[str, Any]) -> Path:
    """The file stays until the replay has succeeded, so that no work is lost."""
    editor, before = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi", _body_of(message)
    suffix = ".json" if "json" in message.get("content_type", "") else ".txt"
    with tempfile.NamedTemporaryFile(prefix="crossdock-", suffix=suffix, delete=False) as file:
        file.write(before)
    path = Path(file.name)
    # By the shell, as other programs run it, since the variable may hold options.
    code = subprocess.run(f"{editor} {shlex.quote(file.name)}", shell=True, check=False).returncode
    after = path.read_bytes()
    if not before.endswith(b"\n"):  # editors add one
        path.write_bytes(after := after.removesuffix(b"\n"))
    if code or after == before:
        path.unlink()
        cause = f"the editor exited with {code}" if code else "the body is unchanged"
        raise CommandError(f"{cause}; nothing was replayed")
    return path


def _list_queues(queues: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(queues)
        return
    rows = [
        (q["queue"], q["vhost"], q["kind"].replace("_", "-"), q["messages"], span(q["oldest_seconds"]), q["replaying"])
        for q in queues
        if q["messages"] or q["replaying"]
    ]
    lines = table(("QUEUE", "VHOST", "KIND", "MESSAGES", "OLDEST", "REPLAYING"), rows, {3, 4, 5})
    say(*(lines if rows else ["Nothing is parked, and no dead letter waits."]))


def _description(found: dict[str, Any]) -> list[str]:
    message = found["message"]
    fields = {name: found[name] for name in ("id", "reason", "source", "origin", "exchange", "key")}
    fields |= {"age": span(found["age_seconds"]), "size": size(found["size"])}
    fields |= {name: message.get(name) for name in ("content_type", "content_encoding", "reply_to", "correlation_id")}
    lines = [f"{name.replace('_', ' ') + ':':<18}{value}" for name, value in fields.items() if value]
    return [*lines, *(f"{'header:':<18}{name}={value}" for name, value in message.get("headers", {}).items()), ""]


def _report(result: dict[str, Any], verb: str, count: int, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        say(f"{verb} {counted(count, 'message')}.")
    if not result["matched"]:
        note("nothing matched; without a serial, only parked messages and dead letters do")
    for left in result["left"]:
        note(f"error: {counted(left['count'], 'message')} left: {left['reason']}")
    if result["left"]:
        raise typer.Exit(1)


def _body_of(message: dict[str, Any]) -> bytes:
    return str(message["body"]).encode() if "body" in message else base64.b64decode(message["body_base64"])


def _base64(body: bytes) -> str:
    return base64.b64encode(body).decode()
