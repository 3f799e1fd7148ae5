"""Options and arguments that several commands share."""

import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.routes.units import MILLISECONDS


def seconds(text: str) -> float:
    parts = re.findall(r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|[smhd])", text)
    if not parts or "".join(map("".join, parts)) != text:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms, 30s or 5m")
    return sum(float(number) * MILLISECONDS[unit] for number, unit in parts) / 1000


def option(usage: str, help: str, **more: Any) -> Any:
    """`usage` is its flags and then the name of its value, as in `--queue -q NAME`. A DURATION is read as seconds."""
    flags = usage.split()
    metavar = None if flags[-1].startswith("-") else flags.pop()
    usual: dict[str, Any] = {"readable": False, "parser": seconds if metavar == "DURATION" else None}
    return typer.Option(*flags, metavar=metavar, help=help, **usual | more)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, readable=False)


SiteFiles = Annotated[list[Path] | None, argument("FILE", "Route files, one per site. The default is routes.yaml.")]
VhostName = Annotated[str | None, option("--vhost NAME", "By default the listener's.")]
AsJson = Annotated[bool, option("--json", "Print JSON.")]
Yes = Annotated[bool, option("--yes -y", "Do not ask first.")]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass, whose fields become options. The first parameter's come last in the help."""
    first, *others = signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in (first, *others) if is_dataclass(each.annotation)}

    @wraps(command)
    def grouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{each.name: given.pop(each.name) for each in fields(group)})
        command(**given)

    flat: list[Parameter] = []
    for own in (*others, first):
        members = signature(own.annotation).parameters.values() if own.name in groups else [own]
        flat += (each.replace(kind=Parameter.KEYWORD_ONLY) for each in members)
    # Typer reads both.
    grouped.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {each.name: each.annotation for each in flat}
    return grouped
