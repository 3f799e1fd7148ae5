"""`crossdock import`."""

import io
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import argument, option
from gateway.cli.terminal import CommandError, note, plain_errors


def import_(
    file: Annotated[Path, argument("FILE", "RabbitMQ's definitions, or a mosquitto.conf.")],
    output: Annotated[
        Path | None, option("--output -o FILE", "Write the route file here, not to stdout.", readable=True)
    ] = None,
    force: Annotated[bool, option("--force", "Replace the file that --output names.")] = False,
    site: Annotated[str | None, option("--site NAME", "The new site's name.")] = None,
    as_json: Annotated[bool, option("--json", "Print {routes, variables, not_carried_over}.")] = False,
) -> None:
    """Make a route file from RabbitMQ's or Mosquitto's settings. It lists what does not carry over.

    \b
    rabbitmqctl export_definitions definitions.json
    crossdock import definitions.json -o routes.yaml
    crossdock import /etc/mosquitto/mosquitto.conf --site plant-1 -o routes.yaml
    """
    from gateway.cli.importing.draft import finish, read_input
    from gateway.cli.importing.mosquitto.convert import from_mosquitto
    from gateway.cli.importing.rabbitmq.convert import from_rabbitmq

    if site is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", site):
        raise typer.BadParameter("--site may hold up to 64 ASCII letters, digits, - and _")
    with plain_errors():
        text = read_input(file)
        is_json = file.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[", "```json"))
        draft = (from_rabbitmq if is_json else from_mosquitto)(file, text)
        if site is not None:
            draft.document["site"] = site
        routes = finish(draft, file.name)
        if output is not None:
            _write(output, routes, force)
        if as_json:
            omitted = [each._asdict() for each in draft.omissions]
            print(json.dumps({"routes": routes, "variables": draft.variables, "not_carried_over": omitted}, indent=2))
            return
        if output is None:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")  # a route file, whatever the locale
            print(routes, end="", flush=True)
        for title, items in draft.remarks():
            note(title, *(f"  {item}" for item in items))


def _write(path: Path, routes: str, may_replace: bool) -> None:
    """Only for its owner, as the file holds password hashes."""
    try:
        with open(path, "w" if may_replace else "x", encoding="utf-8", opener=partial(os.open, mode=0o600)) as out:
            out.write(routes)
    except FileExistsError:
        raise CommandError(f"{path} exists; name another file, or add --force") from None
