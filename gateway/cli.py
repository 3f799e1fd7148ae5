"""The `crossdock` command."""

from typing import Annotated

import typer

from gateway.commands.check import check
from gateway.commands.demo import demo
from gateway.commands.hash_password import hash_password
from gateway.commands.pub import pub
from gateway.commands.run import run
from gateway.commands.sub import sub

# Rich would read markup in what the user typed, and its tracebacks show local variables, which hold secrets.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(run)
app.command()(check)
app.command()(pub)
app.command()(sub)
app.command()(hash_password)
app.command()(demo)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"crossdock {version('crossdock')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """A message gateway that moves messages between sites."""


def main() -> None:
    app(prog_name="crossdock")
