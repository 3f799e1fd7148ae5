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

SiteFiles = Annotated[
    list[Path] | None,
    typer.Argument(metavar="FILE", help="Route files, one per site. The default is routes.yaml.", readable=False),
]
VhostName = Annotated[str | None, typer.Option("--vhost", metavar="NAME", help="By default the listener's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def seconds(text: str) -> float:
    parts = re.findall(r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|[smhd])", text)
    if not parts or "".join(map("".join, parts)) != text:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms, 30s or 5m")
    return sum(float(number) * MILLISECONDS[unit] for number, unit in parts) / 1000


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
