"""The commands of `crossdock`, and their parser."""

import re
from collections.abc import Collection
from importlib import import_module
from typing import Annotated, Any, Final

import typer
from typer.core import TyperCommand

# Each with its module in gateway.cli, and its function or its group of commands there.
COMMANDS: Final = {
    "run": "run.run",
    "check": "check.check",
    "explain": "explain.command.explain",
    "plan": "reload.plan",
    "reload": "reload.reload",
    "prune": "reload.prune",
    "status": "status.status",
    "acknowledge": "status.acknowledge",
    "pause": "links.pause",
    "resume": "links.resume",
    "forget": "links.forget",
    "trace": "trace.trace",
    "parked": "parked.parked",
    "pub": "pub.pub",
    "sub": "sub.sub",
    "backup": "backup.backup",
    "restore": "backup.restore",
    "copy-store": "backup.copy_store",
    "import": "importing.command.import_",
    "schema": "check.schema",
    "hash-password": "check.hash_password",
    "demo": "demo.command.demo",
}


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        from broker.model import memory_cost

        build = "plain Python" if memory_cost.__file__.endswith(".py") else "compiled with mypyc"
        print(f"crossdock {version('crossdock')} ({build})")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """A message gateway that moves messages between sites."""


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Without an argument's Python type, such as `<list[Path]>`, which typer has no setting to leave out."""
        return re.sub(r"(?<=[A-Z.]) <[\w\[\]]+>", lambda found: " " * len(found[0]), super().get_help(ctx))


def make_app(names: Collection[str] = COMMANDS) -> typer.Typer:
    # Rich would read markup in what the user typed, and its tracebacks show local variables, which hold secrets.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_options)
    for name in names:
        module, _, attribute = COMMANDS[name].rpartition(".")
        command = getattr(import_module(f"gateway.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            for member in command.registered_commands:
                member.cls = _Command
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=_Command)(command)
    return app


def options_of(name: str, arguments: list[str]) -> dict[str, Any]:
    """What the command's function would be called with. Raises where it would not be called."""
    group: Any = typer.main.get_command(make_app([name]))
    return dict(
        group.commands[name].make_context(name, arguments, parent=group.make_context("crossdock", [name])).params
    )
