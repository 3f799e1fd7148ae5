"""`crossdock pub`."""

import base64
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Annotated, Any, Final, cast

import typer

from gateway.cli.client.http import HttpClient, SiteLocator, path_to
from gateway.cli.options import VhostName, argument, option, with_option_groups
from gateway.cli.terminal import CommandError, note, plain_errors
from gateway.routes.problems import printable

_BATCH_LINES: Final = 1000
_BATCH_BYTES: Final = 1 << 20


@with_option_groups
def pub(
    site: SiteLocator,
    words: Annotated[
        list[str] | None,
        argument(
            "TOPIC MESSAGE", "No TOPIC with --queue or --exchange. Put -- before a MESSAGE that starts with a dash."
        ),
    ] = None,
    queue: Annotated[str | None, option("--queue -q NAME", "Publish to a queue.")] = None,
    exchange: Annotated[str | None, option("--exchange -e NAME", "Publish to an exchange.")] = None,
    key: Annotated[str | None, option("--key -k KEY", "The key, with --exchange.")] = None,
    files: Annotated[list[Path] | None, option("--file -f FILE", "Send a file; - is standard input.")] = None,
    lines: Annotated[bool, option("--lines -l", "Each line of the input is one message.")] = False,
    count: Annotated[int, option("--count -n N", "Send each message N times.", min=1)] = 1,
    message_id: Annotated[str, option("--id ID", "The message's id. Several messages get ID:1, ID:2 and so on.")] = "",
    headers: Annotated[list[str] | None, option("--header -H NAME=VALUE", "A header.")] = None,
    content_type: Annotated[str, option("--content-type TYPE", "Such as application/json.")] = "",
    reply_to: Annotated[str, option("--reply-to QUEUE", "Ask for replies in this queue.")] = "",
    reply_topic: Annotated[str, option("--reply-topic TOPIC", "Ask for replies on this topic.")] = "",
    correlation_id: Annotated[str, option("--correlation-id ID", "Ties a reply to its request.")] = "",
    expiration: Annotated[float | None, option("--expiration DURATION", "How long it may wait in a queue.")] = None,
    priority: Annotated[int, option("--priority N", "For a queue with max_priority.", min=0, max=255)] = 0,
    retain: Annotated[bool, option("--retain", "Keep it for the topic's later subscribers.")] = False,
    as_json: Annotated[bool, option("--json", 'Print {"id", "routed"} for each message.')] = False,
    vhost: VhostName = None,
) -> None:
    """Publish messages to a running site. Without a MESSAGE or --file, standard input is sent.

    \b
    crossdock pub sensors/a/temp 21.5
    crossdock pub --queue jobs --id job-7 --file job.json
    tail -f app.log | crossdock pub --exchange logs --key app --lines
    """
    texts = list(words or ())
    if queue is not None and exchange is not None:
        raise typer.BadParameter("give only one of --queue and --exchange")
    if key is not None and exchange is None:
        raise typer.BadParameter("--key needs --exchange")
    if reply_to and reply_topic:
        raise typer.BadParameter("give only one of --reply-to and --reply-topic")
    topic = ""
    if queue or exchange:
        path = path_to("queues", queue) if queue else path_to("exchanges", exchange or "")
    elif texts and queue is None and exchange is None:
        path = path_to("topics", topic := texts.pop(0))
    else:
        raise typer.BadParameter("name a topic, a --queue or an --exchange")
    sources = files or ([] if texts else [Path("-")])
    shared = {
        "headers": dict(map(_header, headers or ())),
        "content_type": content_type,
        "reply_to": path_to("topics", reply_topic) if reply_topic else reply_to,
        "correlation_id": correlation_id,
        "expiration": None if expiration is None else round(expiration * 1000),
        "priority": priority,
        "retain": retain,
    }
    try:
        json.dumps([shared, message_id], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise typer.BadParameter("ids, headers and other properties must be UTF-8") from None
    is_single = count == 1 and not lines and len(texts) + len(sources) == 1
    with plain_errors():
        run = _Publisher(site.find(vhost), path, key, as_json)
        if Path("-") in sources and sys.stdin.isatty():
            note("reading standard input; end it with Ctrl-D")
        try:
            for bodies in _bodies(texts, sources, lines):
                for body in (body for body in bodies for _ in range(count)):
                    own_id = message_id if is_single or not message_id else f"{message_id}:{run.total + 1}"
                    run.add(shared | {"id": own_id, "body_base64": base64.b64encode(body).decode()})
                run.flush()
        except KeyboardInterrupt:
            note(f"interrupted after {run.confirmed} confirmed")
            raise typer.Exit(130) from None
        except CommandError as error:
            raise CommandError(
                f"{error} ({run.confirmed} confirmed before that)" if run.confirmed else str(error)
            ) from None
        if not as_json:
            print(run.summary(), flush=True)
        if run.unrouted and "." in topic and "/" not in topic:
            note("warning: in a topic / divides the levels, and a dot does not")


def _header(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(?s)([^=:]+)(?:=|: ?)(.*)", text)
    if match is None:
        raise typer.BadParameter(f"the header {text!r} must look like NAME=VALUE")
    return match[1], match[2]


def _bodies(texts: list[str], files: list[Path], by_line: bool) -> Iterator[Iterable[bytes]]:
    """In groups of what is at hand, so that a slow pipe's lines go out as they come."""
    yield map(os.fsencode, texts)
    for file in files:
        with open(sys.stdin.fileno(), "rb", closefd=False) if file == Path("-") else file.open("rb") as source:
            if by_line:
                yield from _lines(cast(BufferedIOBase, source))
            else:
                yield [source.read()]


def _lines(source: BufferedIOBase) -> Iterator[list[bytes]]:
    unfinished = bytearray()
    while chunk := source.read1(_BATCH_BYTES):
        ended, newline, rest = chunk.rpartition(b"\n")
        if newline:
            yield _split(bytes(unfinished) + ended)
            unfinished.clear()
        unfinished += rest
    yield _split(bytes(unfinished))


def _split(text: bytes) -> list[bytes]:
    return [body for line in text.split(b"\n") if (body := line.removesuffix(b"\r"))]


class _Publisher:
    """Sends whole messages in batches, as JSON carries any header, and counts the answers."""

    def __init__(self, client: HttpClient, path: str, key: str | None, as_json: bool) -> None:
        self.total = self.confirmed = self.unrouted = 0
        self._client = client
        self._path = path
        self._key = key
        self._as_json = as_json
        self._lines: list[bytes] = []
        self._size = 0
        self._last_id = ""

    def add(self, message: dict[str, Any]) -> None:
        line = json.dumps(message).encode()
        if len(self._lines) >= _BATCH_LINES or self._size + len(line) > _BATCH_BYTES:
            self.flush()
        self._lines.append(line)
        self._size += len(line)
        self.total += 1

    def flush(self) -> None:
        if not self._lines:
            return
        batch, self._lines, self._size = b"\n".join(self._lines), [], 0
        try:
            self._count(self._client.post(self._path, {"batch": "messages", "key": self._key}, batch)["messages"])
        except CommandError as error:
            self._count(error.answer.get("messages", []))
            # The user knows of no batch.
            cause = re.sub(r"^line \d+: |; the first \d+ of the batch.*", "", str(error))
            is_oversized = error.answer.get("code") == "too_large" and "line" not in error.answer
            raise CommandError(
                "the message is larger than the site's `limits.message_size`" if is_oversized else cause
            ) from None

    def summary(self) -> str:
        if self.confirmed == 1:
            return f"published {printable(self._last_id)}" + ", but no queue or subscriber wanted it" * self.unrouted
        unwanted = f", but no queue or subscriber wanted {self.unrouted} of them" if self.unrouted else ""
        return f"published {self.confirmed} messages{unwanted}"

    def _count(self, answers: list[dict[str, Any]]) -> None:
        for answer in answers:
            self.confirmed += 1
            self.unrouted += not answer["routed"]
            self._last_id = answer["id"]
        if self._as_json and answers:
            print("\n".join(map(json.dumps, answers)), flush=True)
