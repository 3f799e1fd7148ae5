"""`crossdock explain`."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from broker.model.message import MAX_KEY
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import swap_separators
from gateway.cli.options import AsJson, SiteFiles, option
from gateway.cli.terminal import note, say


def explain(
    files: SiteFiles = None,
    topic: Annotated[str | None, option("--topic -t A/B", "An MQTT topic.")] = None,
    subject: Annotated[str | None, option("--subject A.B", "A NATS subject.")] = None,
    key: Annotated[str | None, option("--key -k A.B", "A routing key.")] = None,
    exchange: Annotated[
        str | None, option("--exchange -e NAME", "Where it is published; by default amq.topic.")
    ] = None,
    queue: Annotated[str | None, option("--queue -q NAME", "Publish to a queue.")] = None,
    headers: Annotated[list[str] | None, option("--header -H NAME=VALUE", "A header.")] = None,
    message_id: Annotated[str, option("--id ID", "The publisher's id for it, for dedup.")] = "",
    retain: Annotated[bool, option("--retain", "It is a retained message.")] = False,
    site: Annotated[str | None, option("--site NAME", "The site or remote; by default the first file's site.")] = None,
    vhost: Annotated[str | None, option("--vhost NAME", "By default /.")] = None,
    user: Annotated[str | None, option("--user -u NAME", "Apply this user's grants.")] = None,
    client: Annotated[str, option("--client ID", "What {client} is in those grants.")] = "",
    remotes: Annotated[list[str] | None, option("--remote NAME=SITE", "Which site a remote is.")] = None,
    expect: Annotated[
        list[str] | None, option("--expect [SITE:]NAME[=KEY]", "Fail unless it arrives in this queue or stream.")
    ] = None,
    expect_exchange: Annotated[
        list[str] | None, option("--expect-exchange [SITE:]NAME[=KEY]", "Fail unless a subscriber there gets it.")
    ] = None,
    exact: Annotated[bool, option("--exact", "Also fail if it arrives anywhere else, or twice.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a message would go, from route files alone. No site runs and no secret is needed.

    \b
    crossdock explain edge.yaml hq.yaml --topic sensors/a/temp
    crossdock explain hq.yaml --exchange orders --key order.paid --expect billing
    """
    import asyncio

    from gateway.cli.explain.files import read_files
    from gateway.cli.explain.steps import ASCII_LINES, BOX_LINES, CannotExplain, as_lines, to_json, unmet
    from gateway.cli.explain.walk import Question, answer

    address = _address(topic, subject, key, exchange, queue)
    question = Question(*address, _pairs("--header", headers), site, vhost, user, client, message_id, retain)
    named = _pairs("--remote", remotes)
    try:
        sites = read_files(files or [Path("routes.yaml")], [name.rpartition(":")[2] for name in named])
        root, notes = asyncio.run(answer([each.routes for each in sites], named, question))
    except CannotExplain as error:
        note(*str(error).split("\n"))
        raise typer.Exit(1) from None
    failures = list(unmet(root, expect or [], expect_exchange or [], exact))
    if as_json:
        print(json.dumps({"ok": not failures, "failures": failures} | to_json(root, notes), indent=2))
    else:
        lines = BOX_LINES if "utf" in (sys.stdout.encoding or "").lower() else ASCII_LINES
        say(*as_lines(root, notes, lines))
    note(*failures)
    if failures:
        raise typer.Exit(1)


def _address(
    topic: str | None, subject: str | None, key: str | None, exchange: str | None, queue: str | None
) -> tuple[str, bytes]:
    given = [text for text in (topic, subject, key, queue) if text is not None]
    if len(given) > 1 or not (given or exchange):
        raise typer.BadParameter("give one of --topic, --subject, --key and --queue")
    if queue is not None and exchange is not None:
        raise typer.BadParameter("give only one of --queue and --exchange")
    if topic is not None and (not topic or re.search("[+#]", topic)):
        raise typer.BadParameter("--topic is that of one message, such as a/b: not empty, and without + or #")
    if subject is not None and {"", "*", ">"} & set(subject.split(".")):
        raise typer.BadParameter("--subject is that of one message, such as a.b: without an empty level, * or >")
    name = os.fsencode(given[0]) if given else b""
    if len(name) > MAX_KEY:
        raise typer.BadParameter(f"a key has at most {MAX_KEY} bytes")
    if queue is not None:
        return "", name
    return TOPIC_EXCHANGE if exchange is None else exchange, swap_separators(name) if topic else name


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if not all(name and equals and (name + value).isprintable() for name, equals, value in pairs):
        raise typer.BadParameter(f"{option} needs a name, an = and a value, as printable text")
    return {name: value for name, _, value in pairs}
