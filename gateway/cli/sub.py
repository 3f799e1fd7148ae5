"""`crossdock sub`."""

import base64
import json
import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any, Final

import typer

from gateway.cli.client.http import ANSWER_SECONDS, HttpClient, SiteLocator, path_to
from gateway.cli.options import VhostName, argument, option, with_option_groups
from gateway.cli.terminal import CommandError, Unreachable, note, plain_errors
from gateway.routes.problems import printable

_PULL_MESSAGES: Final = 100
_PULL_SECONDS: Final = 20
_RECONNECT_SECONDS: Final = 0.5


@with_option_groups
def sub(
    site: SiteLocator,
    topic: Annotated[str | None, argument("TOPIC", "+ stands for one level and # for the rest. Default: #")] = None,
    queue: Annotated[str | None, option("--queue -q NAME", "Take messages out of a queue.")] = None,
    exchange: Annotated[str | None, option("--exchange -e NAME", "Listen to an exchange.")] = None,
    key: Annotated[str | None, option("--key -k KEY", "A binding key, with --exchange.")] = None,
    stream: Annotated[str | None, option("--stream -s NAME", "Read a stream, which removes nothing.")] = None,
    start: Annotated[
        str | None,
        option(
            "--start POINT",
            "With --stream: first, last, next (the default), a sequence number, a time or a span such as 10m.",
        ),
    ] = None,
    count: Annotated[int | None, option("--count -n N", "End after N messages.", min=1)] = None,
    timeout: Annotated[
        float | None, option("--timeout DURATION", "End after this long; a failure if --count is not met.")
    ] = None,
    as_json: Annotated[bool, option("--json", "Print each whole message as a line of JSON.")] = False,
    raw: Annotated[bool, option("--raw", "Write only the bodies, byte for byte.")] = False,
    vhost: VhostName = None,
) -> None:
    """Print messages from a running site, until Ctrl-C.

    \b
    crossdock sub 'sensors/#'
    crossdock sub --queue jobs --count 1 --json
    crossdock sub --exchange logs --key 'app.*'
    crossdock sub --stream readings --start 10m
    """
    places = [place for place in (topic, queue, exchange, stream) if place is not None]
    if len(places) > 1 or "" in places:
        raise typer.BadParameter("name one topic, --queue, --exchange or --stream")
    if start is not None and stream is None:
        raise typer.BadParameter("--start needs --stream")
    if key is not None and exchange is None:
        raise typer.BadParameter("--key needs --exchange")
    if as_json and raw:
        raise typer.BadParameter("give only one of --json and --raw")
    if topic and {"*", ">"} & {*topic.replace(".", "/").split("/")}:
        note("warning: in a topic only + and # are wildcards, and / divides the levels")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with plain_errors(), suppress(KeyboardInterrupt):
        client = site.find(vhost)
        output = _Output(count, timeout, as_json, raw)
        if queue:
            _consume(client, path_to("queues", queue), f"queue {queue}", output)
        elif stream:
            _follow(client, stream, start, output)
        elif exchange:
            _listen(client, path_to("exchanges", exchange), key, f"exchange {exchange}", output)
        else:
            _listen(client, path_to("topics", topic or "#"), None, topic or "#", output)
        if count is not None and output.shown < count:
            raise CommandError(f"only {output.shown} of {count} messages came in time")


class _Output:
    def __init__(self, count: int | None, timeout: float | None, as_json: bool, raw: bool) -> None:
        self.shown = 0
        self._count = count or sys.maxsize
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._as_json = as_json
        self._raw = raw

    def wanted(self) -> int:
        return self._count - self.shown

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def show(self, message: dict[str, Any]) -> None:
        text = message.get("body")
        if self._raw:
            data = base64.b64decode(message["body_base64"]) if text is None else text.encode()
        elif self._as_json:
            data = json.dumps({name: value for name, value in message.items() if name != "receipt"}).encode() + b"\n"
        else:
            body = f"base64:{message['body_base64']}" if text is None else text
            line = printable(f"{message.get('topic') or message['key'] or message['exchange']} {body}")
            data = line.encode(sys.stdout.encoding, "backslashreplace") + b"\n"
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        self.shown += 1


def _events(
    client: HttpClient, path: str, query: dict[str, str | None], greeting: str, output: _Output
) -> Iterator[dict[str, str]]:
    """The fields of each whole Server-Sent Event, for as long as `output` wants more."""
    with closing(client.connect(ANSWER_SECONDS)) as connection:
        sock = connection.sock
        with client.talking():
            events = client.request(connection, "GET", path, query)
        if greeting:
            note(greeting)
        fields: dict[str, str] = {}
        while output.wanted() and (left := output.seconds_left()):
            with client.talking():
                sock.settimeout(min(left, ANSWER_SECONDS))
                try:
                    line = events.readline()
                except TimeoutError:
                    if left < ANSWER_SECONDS:
                        return
                    raise
            if not line.endswith(b"\n"):
                raise Unreachable(f"the site at {client.url} has gone away")
            if line == b"\n":
                yield fields
                fields = {}
            else:
                name, _, value = line[:-1].decode(errors="replace").partition(": ")
                fields[name] = value


def _show_event(fields: dict[str, str], output: _Output, why_dropped: str) -> None:
    if "data" not in fields:
        return
    kind, data = fields.get("event"), json.loads(fields["data"])
    if kind is None:
        output.show(data)
    elif kind == "dropped":
        note(f"warning: {data['count']} messages were {why_dropped}")
    elif kind == "reset":
        note("warning: the stream was made anew, and is read from its beginning")
    elif kind == "error":
        raise CommandError(data["error"])


def _listen(client: HttpClient, path: str, key: str | None, what: str, output: _Output) -> None:
    for fields in _events(client, path, {"key": key}, f"listening to {what} at {client.url}", output):
        _show_event(fields, output, "dropped, as they were read too slowly")


def _follow(client: HttpClient, name: str, start: str | None, output: _Output) -> None:
    """Once it has begun, it outlasts a lost connection, and goes on after the last message that it wrote."""
    query, greeting = {"start": start, "after": None}, f"reading stream {name} at {client.url}"
    has_begun = False
    while True:
        is_connected = False
        try:
            for fields in _events(client, path_to("streams", name), query, greeting, output):
                has_begun = is_connected = True
                _show_event(fields, output, "removed before they were read")
                query["after"] = fields.get("id", query["after"])
            return
        except Unreachable as error:
            if not has_begun or not output.seconds_left():
                raise
            if is_connected:
                note(f"warning: {error}; trying again")
        time.sleep(min(_RECONNECT_SECONDS, output.seconds_left()))


def _consume(client: HttpClient, path: str, what: str, output: _Output) -> None:
    is_first = True
    while output.wanted() and (is_first or output.seconds_left()):
        wait = 0 if is_first else min(output.seconds_left(), _PULL_SECONDS)
        query = {"max": min(output.wanted(), _PULL_MESSAGES), "wait": f"{wait:.3f}"}
        messages, before = client.post(f"{path}/pull", query, wait=wait)["messages"], output.shown
        try:
            if is_first:
                note(f"taking messages from {what} at {client.url}")
                is_first = False
            for message in messages:
                output.show(message)
        finally:
            # Only what was written leaves the queue.
            _settle(client, f"{path}/ack", messages[: output.shown - before])
            _settle(client, f"{path}/nack", messages[output.shown - before :])


def _settle(client: HttpClient, path: str, messages: list[dict[str, Any]]) -> None:
    if not messages:
        return
    try:
        client.post(path, {}, json.dumps({"receipts": [message["receipt"] for message in messages]}).encode())
    except CommandError as error:
        if "gone" not in error.answer:
            raise
        note(f"warning: {len(error.answer['gone'])} messages took too long to write, and will come again")
