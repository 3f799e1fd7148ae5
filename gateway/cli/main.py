"""The `crossdock` command. It imports little, since a site keeps all that it ever loads."""

import gc
import sys


def main() -> None:
    gc.set_threshold(50_000)  # reading a large route file would spend half of its time in collections
    if sys.argv[1:2] == ["run"]:
        from gateway.cli.lean_start import run_lean

        if run_lean(sys.argv[2:]):
            return
    from gateway.cli.commands import COMMANDS, make_app

    # Only the command that is asked for is loaded, since typer inspects each at every start.
    make_app(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)(prog_name="crossdock")
