"""`crossdock demo`."""

import dataclasses
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import option
from gateway.cli.terminal import CommandError


def demo(
    quick: Annotated[bool, option("--quick", "Shorten the pauses.")] = False,
    as_json: Annotated[bool, option("--json", "Print the counts as JSON, and the rest to stderr.")] = False,
) -> None:
    """Run two sites through a cut line and two crashes. Then count the readings that arrived."""
    import asyncio

    from rich.console import Console

    from gateway.cli.demo.scenario import run_demo

    logging.disable()  # the client libraries would report each planned fault
    console = Console(stderr=as_json, highlight=False, soft_wrap=True)
    try:
        with tempfile.TemporaryDirectory(prefix="crossdock-demo-") as folder:
            counts = asyncio.run(run_demo(Path(folder), console, 0.25 if quick else 1))
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise typer.Exit(130) from None
    figures = dataclasses.asdict(counts)
    if as_json:
        print(json.dumps(figures))
    else:
        print("\n" + ", ".join(f"{number} {name.replace('_', ' ')}" for name, number in figures.items()))
    if counts.lost or counts.repeated or counts.out_of_order or not counts.sent:
        raise typer.Exit(1)
