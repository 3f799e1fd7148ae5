"""`crossdock run`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import argument, option
from gateway.node.logs import LogFormat, configure


def run(
    file: Annotated[Path, argument("FILE", "The site's route file.")] = Path("routes.yaml"),
    rename_site: Annotated[bool, option("--rename-site", "Open a store that another site name was used with.")] = False,
    new_store: Annotated[
        bool, option("--new-store", "Start with an empty store, and leave this file's former one behind.")
    ] = False,
    watch: Annotated[
        bool, option("--watch", "Reload when the file, or one that it names, is saved or replaced.")
    ] = False,
    standby: Annotated[
        bool, option("--standby", "If another process has the store, wait and take over from it.")
    ] = False,
    log_format: Annotated[
        LogFormat,
        option("--log-format", "json is one object a line.", envvar="CROSSDOCK_LOG_FORMAT", case_sensitive=False),
    ] = LogFormat.TEXT,
) -> None:
    """Run a site until SIGTERM or Ctrl-C. SIGHUP reloads its route file."""
    import uvloop

    from gateway.node.node import Node, SiteError
    from gateway.node.open_store import RunOptions
    from gateway.routes import loader

    report = loader.check(file)
    configure(log_format, "" if report.routes is None else report.routes.site)

    def tell(level: int, text: object, prefix: str = "") -> None:
        if log_format is LogFormat.JSON:
            logging.getLogger("crossdock").log(level, "%s", text)
        else:
            print(f"{prefix}{text}", file=sys.stderr)

    for problem in sorted(report.errors + report.warnings):
        tell(logging.WARNING if problem.is_warning else logging.ERROR, problem)
    if report.routes is None:
        if not os.path.lexists(file):
            tell(logging.ERROR, "name a route file, or write one; the line `site: local` is enough", "error: ")
        raise typer.Exit(1)
    try:
        uvloop.run(Node(RunOptions(file, rename_site, watch, standby, new_store), report.routes, report.inputs).run())
    except SiteError as error:
        tell(logging.ERROR, error, "error: ")
        raise typer.Exit(1) from None
